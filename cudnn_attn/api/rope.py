"""`rotate`: RoPE at positions of the caller's choosing."""

from typing import Any

from torch import Tensor

from cudnn_attn.checks import tensors as tensor_checks
from cudnn_attn.checks import values
from cudnn_attn.checks.ranges import Fault
from cudnn_attn.errors import invalid
from cudnn_attn.kernels.ranges import checked_indices
from cudnn_attn.kernels.rope import apply_rope


def rotate(
    x: Tensor,
    positions: Tensor,
    rotary_cos: Tensor,
    rotary_sin: Tensor,
    *,
    rotary_interleaved: bool = False,
) -> Tensor:
    """Applies RoPE to `(..., heads, d)` as `append_kv` does, but at positions of your own.

    `positions` holds integers, and broadcasts to the axes before the heads. It is differentiable.
    """
    if tensor_checks.floats("x", x).dim() < 2:
        raise invalid("x", f"shape {tuple(x.shape)}", "the axes (..., heads, d)")
    check_angles(rotary_cos, rotary_sin, x)
    tensor_checks.on_device("positions", tensor_checks.integers("positions", positions), x.device)
    sizes = zip(reversed(positions.shape), reversed(x.shape[:-2]), strict=False)
    if positions.dim() > x.dim() - 2 or any(got not in (1, size) for got, size in sizes):
        expected = f"a shape that broadcasts to {tuple(x.shape[:-2])}"
        raise invalid("positions", f"shape {tuple(positions.shape)}", expected)
    interleaved = values.flag("rotary_interleaved", rotary_interleaved)
    rows = checked_indices(positions, rotary_cos.shape[0], Fault.ROTARY_COS)
    return apply_rope(x, rows, rotary_cos, rotary_sin, interleaved).to(x.dtype)


def check_angles(cos: Any, sin: Any, x: Tensor) -> None:
    tensor_checks.on_device("rotary_cos", tensor_checks.floats("rotary_cos", cos), x.device)
    if cos.dim() != 2 or not cos.numel() or 2 * cos.shape[1] > x.shape[-1]:
        expected = f"shape (positions, 1 to {x.shape[-1] // 2} pairs)"
        raise invalid("rotary_cos", f"shape {tuple(cos.shape)}", expected)
    tensor_checks.tensor("rotary_sin", sin, cos.shape, cos.dtype, x.device)
