"""The remedy that runs a pass on cuDNN's FP8 kernels, which read and write only FP8."""

import functools

import torch
from torch import Tensor

from cudnn_attn.checks.tensors import E4M3, E5M2
from cudnn_attn.descriptor import layouts
from cudnn_attn.engines.args import GRADIENTS, INPUTS, Tensors
from cudnn_attn.engines.cudnn.graph import fp8_support
from cudnn_attn.engines.cudnn.graph.spec import GraphSpec
from cudnn_attn.engines.cudnn.remedies import GraphArgs, Lower, Runner
from cudnn_attn.engines.rewrites.fp8 import Quantised
from cudnn_attn.errors import UnsupportedError
from cudnn_attn.kernels.casts import largest, recast

_WEIGHT_SCALE = 256.0  # attention weights are at most 1

# The tensor cores cut off each FP8 sum at about 14 bits. With terms of one sign, an H100 loses 1.4%
# over 1024 of them, up to 4% over 2048 and up to 27% over 8192.
MOST_TERMS = 1024


def sums_too_many(spec: GraphSpec) -> bool:
    """A row sums over the keys that it sees, and a key's gradient over all its group's queries."""
    band, keys = spec.band, spec.s_kv
    if band.low is not None and band.high is not None:
        keys = min(keys, band.high - band.low + 1)
    return spec.fp8 and max(keys, spec.backward * spec.s_q * spec.h // spec.hg) > MOST_TERMS


def run_in_fp8(spec: GraphSpec, lower: Lower) -> Runner:
    """Every copy is contiguous, and only a pool is read in place."""
    spec = spec.copied(*INPUTS) if spec.fp8 else spec.copied("q")
    if reason := fp8_support.refusal(spec):
        raise UnsupportedError({"cudnn": reason})
    adapt = _over_cache if not spec.fp8 else _backward if spec.backward else _forward
    return functools.partial(adapt, spec, lower(spec))


def _over_cache(spec: GraphSpec, inner: Runner, args: GraphArgs) -> None:
    """That kernel takes its scales only from the host, so they go into q and the output."""
    assert args.scales is not None
    q, (for_k, for_v) = args.q, (_by_query_head(spec, x) for x in (args.scales.k, args.scales.v))
    scaled = q.contiguous() if for_k is None else recast(q, q.dtype, from_scale=for_k)
    inner(args | {"q": scaled})
    if for_v is not None:
        recast(args.out, q.dtype, from_scale=for_v, out=args.out)


def _by_query_head(spec: GraphSpec, scale: object) -> Tensor | None:
    if not isinstance(scale, Tensor):
        return None
    each = scale.repeat_interleave(spec.h // spec.hg) if scale.dim() else scale
    return layouts.along_heads(each, spec.order)


def _forward(spec: GraphSpec, inner: Runner, args: GraphArgs) -> None:
    found, out = Quantised.of(spec, args), args.out
    amax = _zeros(out, ("amax_s", "amax_out"))
    stored = out if out.dtype is E4M3 else out.new_empty(out.shape, dtype=E4M3)
    scalars = _input_scalars(found.scale) | {"scale_o": found.scale["out"].reciprocal()}
    inner((args | found.stored | {"out": stored}).bind(amax | scalars))
    if stored is not out:
        recast(stored, out.dtype, from_scale=found.scale["out"], out=out)
    found.report({"out": amax["amax_out"]})


def _backward(spec: GraphSpec, inner: Runner, args: GraphArgs) -> None:
    stored, scale, _ = found = Quantised.of(spec, args)
    amax, out = _zeros(args.q, fp8_support.BACKWARD_AMAX), args.out
    stored["out"] = out if out.dtype is E4M3 else recast(out, E4M3, to_scale=scale["out"])

    def chosen(name: str, otherwise: Tensor) -> Tensor:
        given = found.given_for(name)
        return otherwise.clamp(min=2.0**-120) if given is None else given

    # Bounds on each gradient, in units of its scale. e5m2's range is wide enough for loose ones.
    # A given scale need not fill its tensor's range, so they start from the largest values.
    q, k, v = (scale[name] * largest(stored[name]) for name in INPUTS)
    dout = scale["dout"] * largest(stored["dout"]) / torch.finfo(E5M2).max
    dp, added = dout * v * (spec.d_v * spec.scale), spec.s_q * spec.h // spec.hg
    bounds = dp * k, dp * q * added**0.5, dout * added
    for name, bound in zip(GRADIENTS, bounds, strict=True):
        x = args[name]
        scale[name] = chosen(name, torch.ones_like(bound) if x.dtype is E5M2 else bound)
        stored[name] = x if x.dtype is E5M2 else x.new_empty(x.shape, dtype=E5M2)
    dp = chosen("dp", dp)
    scalars = _input_scalars(scale) | {f"scale_{n}": scale[n].reciprocal() for n in GRADIENTS}
    scalars |= {"scale_dp": dp.reciprocal(), "descale_dp": layouts.as_plain(dp)}
    scalars["descale_o"] = layouts.as_plain(scale["out"])
    scalars["descale_do"] = layouts.as_plain(scale["dout"])
    inner((args | stored).bind(amax | scalars))
    for name in GRADIENTS:
        if stored[name] is not args[name]:
            recast(stored[name], args[name].dtype, from_scale=scale[name], out=args[name])
    found.report({name.removeprefix("amax_"): x for name, x in amax.items()})


def _input_scalars(scale: Tensors) -> dict[str, Tensor]:
    scalars = {f"descale_{name}": layouts.as_plain(scale[name]) for name in INPUTS}
    weights = torch.full_like(scale["q"], _WEIGHT_SCALE)
    return scalars | {"scale_s": weights, "descale_s": weights.reciprocal()}


def _zeros(like: Tensor, names: tuple[str, ...]) -> dict[str, Tensor]:
    """An fp32 number for each name, 16 bytes apart."""
    return dict(zip(names, like.new_zeros((len(names), 4), dtype=torch.float32)[:, 0], strict=True))
