"""Top-k attention whose v is the first columns of k, as in MLA, where one gradient serves both.

Only the autograd graph can tell: two tensors with the same memory may still be two variables.
"""

from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from cudnn_attn.runtime.torch_private import leading_slice_of


def is_v_in_k(ctx: Any, k: Tensor) -> bool:
    """In the backward of a function whose first tensors are q, k and v."""
    of_k, of_v = ctx.next_functions[1:3]
    if of_k[0] is None or of_v[0] is None:
        return False
    return bool(of_k == of_v or of_k == leading_slice_of(of_v[0], k.dim()))


def with_one_gradient(gradients: tuple[Any, ...], at: int) -> tuple[Any, ...]:
    """dk is `at` this place, and dv after it. v gets none, as a kernel may have put it in dk."""
    dk, dv = gradients[at : at + 2]
    both = dk + pad(dv, (0, dk.shape[-1] - dv.shape[-1]))
    return *gradients[:at], both, None, *gradients[at + 2 :]
