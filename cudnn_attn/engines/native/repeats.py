"""Makes a call's launches again, on other tensors that are laid out alike."""

import math

from torch import Tensor

from cudnn_attn.engines.args import Again
from cudnn_attn.engines.native.counters import Counters
from cudnn_attn.engines.native.operands import UNIT
from cudnn_attn.runtime.recordings import Recording
from cudnn_attn.runtime.torch_private import current_stream

_ADDRESS = Tensor.data_ptr


def repeating(
    recording: Recording,
    workspace_bytes: int,
    counters: Counters | None,
    numbers: tuple[int, ...] = (),
) -> Again:
    """The recording takes these numbers, a workspace, a counter, and then the tensors."""
    size, index = (workspace_bytes // 2,), recording.index

    def again(*tensors: Tensor, numbers: tuple[int, ...] = numbers) -> bool:
        addresses = tuple(map(_ADDRESS, tensors))
        if math.gcd(*addresses) % UNIT:
            return False
        stream = current_stream(index)
        held = [tensors[0].new_empty(size=size)] if workspace_bytes else []
        workspace = held[0].data_ptr() if held else 0
        counter = counters.take(stream, held) if counters else 0
        recording.launch(stream, (*numbers, workspace, counter, *addresses))
        return True

    return again
