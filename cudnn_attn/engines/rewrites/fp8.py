"""FP8 for an engine whose kernels take none: it runs on copies that are widened again.

The inputs are quantised first, so both passes see the same values, but for `keeps_wide`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudnn_attn.checks.tensors import E4M3, E5M2, widened
from cudnn_attn.descriptor import layouts
from cudnn_attn.engines.args import CACHES, INPUTS, KEY_SIDE, Args, Name, Names, Tensors
from cudnn_attn.engines.base import A, Runner
from cudnn_attn.engines.rewrites.base import Kind, Lower, Quirk, S
from cudnn_attn.engines.rewrites.unseen import may_hide_keys
from cudnn_attn.engines.spec import Spec
from cudnn_attn.kernels.casts import RECAST, fitting_scale, largest, recast
from cudnn_attn.kernels.ranges import checked_pages
from cudnn_attn.scales import AMAX, Scales, along_keys
from cudnn_attn.sequences.spans import Spans, seen_keys


class Quantised(NamedTuple):
    """A pass's inputs, contiguous and in FP8, but for the q over an FP8 cache."""

    stored: Tensors
    scale: Tensors  # of each of those, and of the output
    given: Scales

    @staticmethod
    def of(spec: Spec, args: Args, keeps_wide: bool = False) -> "Quantised":
        """With `keeps_wide`, only a tensor whose scale is given is quantised."""
        assert args.scales is not None
        found = Quantised({}, {}, args.scales)
        names: Names = (*INPUTS, "dout") if spec.backward else INPUTS
        for name in names:
            x, scale, dtype = args[name], found.given_for(name), E5M2 if name == "dout" else E4M3
            if x.dtype is dtype or not spec.fp8 or (keeps_wide and scale is None):
                found.stored[name] = x.contiguous()
                scale = x.new_ones((), dtype=torch.float32) if scale is None else scale
            else:
                if scale is None:
                    scale = fitting_scale(_without_padding(spec, args, name), dtype)
                found.stored[name] = recast(x, dtype, to_scale=scale)
            found.scale[name] = scale
        # An output is a weighted mean of values, so their scale holds it.
        for_out = found.given_for("out")
        found.scale["out"] = found.scale["v"] if for_out is None else for_out
        return found

    def given_for(self, name: str) -> Tensor | None:
        scale: Tensor | None = getattr(self.given, name)
        return scale

    def report(self, largest: dict[str, Tensor]) -> None:
        """Writes each largest magnitude that the pass has found, if the caller wants them."""
        for i, name in enumerate(AMAX):
            if self.given.amax is not None and name in largest:
                self.given.amax[i].copy_(largest[name])


def _without_padding(spec: Spec, args: Args, name: Name) -> Tensor:
    """With zeros for padding and for unseen keys, whose values must not set a scale."""
    if args.seqlens is None and not (name in KEY_SIDE and may_hide_keys(spec)):
        return args[name]
    info = args.batch(spec.order)
    read = seen_keys(info, spec.band) if name in KEY_SIDE else Spans.of_queries(info).real()
    return layouts.as_bhsd(args[name], spec.order).where(read[:, None, :, None], 0)


def widen(
    spec: S, lower: Lower[S, A], keeps_wide: Callable[[Args], bool] = lambda _: False
) -> Runner[A]:
    dtype = widened(spec.dtype)
    inner = lower(spec.replace(dtype=dtype, kv_dtype=dtype).copied(*INPUTS))

    def run(args: A) -> None:
        args = _with_named_pages(spec, args)
        found, wide = Quantised.of(spec, args, keeps_wide(args)), Tensors()
        if spec.backward:
            found.stored["out"] = args.out
        for name, x in found.stored.items():
            scale = along_keys(found.scale[name], spec.order_of(name)) if x.itemsize == 1 else None
            wide[name] = x if x.dtype == dtype else recast(x, dtype, from_scale=scale)
        for name in spec.results:
            x = args[name]
            wide[name] = x if x.dtype == dtype else x.new_empty(x.shape, dtype=dtype)
        inner(args | wide)
        for name in spec.results:
            if wide[name] is not args[name]:
                to_scale = found.scale.get(name, found.given_for(name))
                to_scale = to_scale if args[name].itemsize == 1 else None
                recast(wide[name], args[name].dtype, to_scale=to_scale, out=args[name])
        if found.given.amax is not None:
            found.report({name: largest(wide[name]) for name in spec.results})

    return run


def _with_named_pages(spec: Spec, args: A) -> A:
    """With pools of only the pages that the table names, where those are fewer."""
    info = args.seqlens
    if info is None or info.page_table is None or not spec.key_order.startswith("b"):
        return args
    if (count := info.page_table.numel()) >= info.batch_kv or spec.token_scales:
        return args
    pages = checked_pages(info, spec.band).flatten()
    table = torch.arange(count, dtype=torch.int32, device=info.device).view(info.b, -1)
    pools: Tensors = {
        n: args[n].view(torch.uint8).index_select(0, pages).view(E4M3) for n in CACHES
    }
    return (args | pools).with_seqlens(info._replace(page_table=table, batch_kv=count))


def widen_queries(spec: S, lower: Lower[S, A]) -> Runner[A]:
    inner = lower(spec.replace(dtype=torch.bfloat16).copied("q"))

    def run(args: A) -> None:
        scales: Any = args.scales
        q, out = recast(args.q, torch.bfloat16, from_scale=scales.q), args.out
        wide = out if out.dtype is q.dtype else q.new_empty(out.shape)
        inner(args | {"q": q, "out": wide})
        write_output(wide, out, scales)

    return run


def write_output(wide: Tensor, out: Tensor, scales: Any) -> None:
    """From a kernel's bf16 output, which may be `out` itself."""
    if wide is not out:
        to_scale = scales.v if scales.out is None else scales.out
        recast(wide, out.dtype, to_scale=to_scale if out.itemsize == 1 else None, out=out)
    if scales.amax is not None:
        scales.amax[AMAX.index("out")].copy_(largest(wide))


WIDEN_QUERIES: Quirk[Any, Any] = Quirk(
    "it reads only a cache in FP8",
    "q is widened",
    kind=Kind.REFUSED,
    applies=lambda s: s.fp8,
    remedy=widen_queries,
    kernels=(RECAST,),
    test="fp8",
)
WIDEN_FP8: Quirk[Any, Any] = Quirk(
    "it has no FP8 kernels",
    "it runs on widened copies",
    kind=Kind.REFUSED,
    applies=lambda s: s.has_scales,
    remedy=widen,
    kernels=(RECAST,),
    test="fp8",
)
