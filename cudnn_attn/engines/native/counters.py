"""The tile scheduler's atomic counters, from which a persistent kernel's CTAs draw tickets.

A kernel leaves its counter at zero, so the launches of one stream can all share one.
"""

import functools
import itertools
from collections import defaultdict

import torch
from cuda.bindings import driver
from torch import Tensor

from cudnn_attn.runtime.driver import DEFAULT_STREAM, checked, ensure_context, setting_up
from cudnn_attn.runtime.launches import assumed
from cudnn_attn.runtime.torch_private import current_stream

_STREAMS, _APART = 256, 128  # bytes, so that each has a cache line
_IDLE = 2048


class Counters:
    """One GPU's. They are outside PyTorch's allocator, which may be serving a CUDA graph's pool."""

    def __init__(self, index: int) -> None:
        self._index = index
        self._numbers: defaultdict[int, int] = defaultdict(itertools.count().__next__)
        with setting_up(index):
            ensure_context(index)
            memory = checked(driver.cuMemAlloc(_STREAMS * _APART + _IDLE))
            stream = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
            checked(driver.cuMemsetD8Async(memory, 0, _STREAMS * _APART, stream))
            checked(driver.cuStreamSynchronize(stream))
            checked(driver.cuStreamDestroy(stream))
        self._first = int(memory)
        self.idle = self._first + _STREAMS * _APART  # bytes that nothing writes; see operands.py

    def take(self, beside: Tensor, held: list[Tensor]) -> int:
        """A counter's address, for the current stream. `held` gets its tensor, if it has one.

        A captured launch gets its own, since it may be replayed on any stream.
        """
        number = self._numbers[stream := assumed(current_stream, self._index)]
        captured = stream != DEFAULT_STREAM and assumed(torch.cuda.is_current_stream_capturing)
        if number < _STREAMS and not captured:
            return self._first + number * _APART
        held.append(beside.new_zeros((1,), dtype=torch.int32))
        return held[-1].data_ptr()


counters_of = functools.cache(Counters)
