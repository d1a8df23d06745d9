"""FP8's scales: a tensor's real values are its stored ones times its scale."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from cudnn_attn.checks import tensors as tensor_checks
from cudnn_attn.checks import values
from cudnn_attn.checks.tensors import E4M3, E5M2, FLOATS
from cudnn_attn.errors import invalid
from cudnn_attn.kernels import casts
from cudnn_attn.sequences import Padded, Paged, Seqs

SCALED = ("q", "k", "v", "out", "dout", "dp", "dq", "dk", "dv")
AMAX = ("out", "dp", "dq", "dk", "dv")

Scale = Tensor | float | None


@dataclass(frozen=True, eq=False)
class Scales:
    """The scale of each tensor of an FP8 call: one fp32 number on the device, or a float.

    Tensors are read at each call. A scale left at None is 1 for a tensor that comes or goes in FP8,
    and is chosen by the call for one that it quantises itself. `out` defaults to `v`.

    Args:
        dp: The scale of the scores' gradient, inside the backward.
        amax: fp32 `(5,)`, which receives the largest magnitude of out, dp, dq, dk and dv.
    """

    q: Scale = None
    k: Scale = None
    v: Scale = None
    _: KW_ONLY
    out: Scale = None
    dout: Scale = None
    dp: Scale = None
    dq: Scale = None
    dk: Scale = None
    dv: Scale = None
    amax: Tensor | None = None

    def __post_init__(self) -> None:
        for name in SCALED:
            _check_scale(f"scales.{name}", getattr(self, name))
        if self.amax is not None:
            amax = tensor_checks.plain_tensor("amax", self.amax)
            tensor_checks.tensor("amax", amax, (len(AMAX),), torch.float32, amax.device)

    def _of_forward(self) -> list[Tensor]:
        return [x for x in (self.q, self.k, self.v, self.out) if isinstance(x, Tensor)]


def check_scales(scales: object, q: Tensor, k: Tensor, seqs: Seqs | None) -> Scales:
    """The scales of a call with this q and k, with every float made a tensor."""
    if not isinstance(scales, Scales):
        expected = "a Scales" + ", since k is in FP8" * (k.dtype is E4M3)
        raise invalid("scales", type(scales).__name__, expected)
    if k.dtype is not E4M3:
        if q.dtype is torch.float64:
            raise invalid("q", q.dtype, "dtype bfloat16, float16 or float32, to quantise")
        if isinstance(seqs, Paged):
            raise invalid("k", k.dtype, f"dtype {E4M3}, as a pool is not quantised at each call")
        indexed = isinstance(seqs, Padded) and seqs.kv_batch_index is not None
        if indexed and (scales.k is None or scales.v is None):
            raise invalid("scales", "no k or no v", "both, with a kv_batch_index")
    on_device = {}
    for name in (*SCALED, "amax"):
        scale = getattr(scales, name)
        if scale is not None and k.dtype != q.dtype and name not in ("k", "v"):
            raise invalid(f"scales.{name}", "a value", "None, since only k and v are in FP8")
        if isinstance(scale, Tensor):
            tensor_checks.on_device(f"scales.{name}", scale, q.device)
        on_device[name] = scale if name == "amax" else _as_tensor(scale, q.device)
    return Scales(**on_device)


def quantize(x: Tensor, dtype: torch.dtype = E4M3, *, scale: Scale = None) -> tuple[Tensor, Tensor]:
    """`(stored, scale)`: `x / scale` in FP8, contiguous, and that scale as an fp32 tensor.

    Values beyond the dtype's range saturate. By default the scale puts the largest finite one just
    at its end. Nothing is read back, and no gradient flows.
    """
    if tensor_checks.plain_tensor("x", x).dtype not in FLOATS[:3]:
        raise invalid("x", x.dtype, "dtype bfloat16, float16 or float32")
    if dtype not in (E4M3, E5M2):
        raise invalid("dtype", dtype, f"{E4M3} or {E5M2}")
    _check_scale("scale", scale)
    if isinstance(scale, Tensor):
        tensor_checks.on_device("scale", scale, x.device)
    given = _as_tensor(scale, x.device)
    chosen: Tensor = _fitting_scale(x.detach(), dtype) if given is None else given
    return _quantize(x.detach(), dtype, chosen), chosen


def _check_scale(name: str, scale: object) -> None:
    if isinstance(scale, Tensor):
        if scale.dtype is not torch.float32 or scale.numel() != 1:
            raise invalid(
                name, f"{scale.dtype} of shape {tuple(scale.shape)}", "one float32 number"
            )
    elif scale is not None:
        values.positive(name, scale)


def _as_tensor(scale: Any, device: torch.device) -> Tensor | None:
    if isinstance(scale, Tensor):
        return scale.detach().view(()).resolve_neg()
    return None if scale is None else torch.full((), scale, dtype=torch.float32, device=device)


@torch.library.custom_op("cudnn_attn::fitting_scale", mutates_args=())
def _fitting_scale(x: Tensor, dtype: torch.dtype) -> Tensor:
    return casts.fitting_scale(x, dtype)


@torch.library.custom_op("cudnn_attn::quantize", mutates_args=())
def _quantize(x: Tensor, dtype: torch.dtype, scale: Tensor) -> Tensor:
    return casts.recast(
        x, dtype, to_scale=tensor_checks.tensor("scale", scale, (), torch.float32, x.device)
    )


_fitting_scale.register_fake(lambda x, dtype: x.new_empty((), dtype=torch.float32))
_quantize.register_fake(lambda x, dtype, scale: x.new_empty(x.shape, dtype=dtype))

torch.export.register_dataclass(Scales, serialized_type_name="cudnn_attn.Scales")
