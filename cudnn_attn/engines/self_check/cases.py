"""Small cases that between them launch each kernel of a pass, with their seeded inputs."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from cudnn_attn import masks
from cudnn_attn.checks.tensors import E4M3
from cudnn_attn.descriptor import FADescriptor
from cudnn_attn.engines.args import Args, Tensors
from cudnn_attn.engines.native.kernels import has_wide_bias
from cudnn_attn.engines.native.serving.layout import MOST_INLINE
from cudnn_attn.engines.native.serving.scope import serves
from cudnn_attn.engines.spec import Bias, PassKind, Spec
from cudnn_attn.functions.program import Traced, learned
from cudnn_attn.functions.tracing import trace_score_mod
from cudnn_attn.masks.info import MaskInfo
from cudnn_attn.masks.ranges import MaskKey
from cudnn_attn.scales import Scales
from cudnn_attn.sequences import Padded, Paged
from cudnn_attn.sequences.seqlen_info import SeqlenInfo

CPU = torch.device("cpu")
_HEADS, _KEY_HEADS, _PAGE, _DRAFTS = 4, 2, 16, 2

# Each sequence's queries and keys. Serving has one kernel for few rows, and another for many.
Batch = tuple[tuple[int, int], ...]
_TRAINING: Batch = (150, 200), (37, 65)
_DECODE: Batch = (2, 304), (2, 41)
# It takes the scheduling kernel, and has too many queries for the decode kernel.
_MIXED: Batch = (MOST_INLINE, 608), (2, 41), *((0, 0),) * (MOST_INLINE - 1)


class Case(NamedTuple):
    """All that selects a pass's kernels. A known `score_mod` stands in for the caller's."""

    d: int
    d_v: int
    dtype: torch.dtype = torch.bfloat16
    backward: bool = False
    tangent: bool = False
    serving: bool = False
    fp8_cache: bool = False
    softcap: bool = False
    alibi: bool = False
    bias: bool = False
    bias_rows: bool = False
    wide_bias: bool = False
    dbias: bool = False
    mask: bool = False
    score_mod: bool = False
    learns: bool = False
    tree: bool = False
    tree_window: bool = False
    deterministic: bool = False
    batch_invariant: bool = False
    dropout: bool = False
    max_scores: bool = False
    token_scales: bool = False

    @staticmethod
    def of(s: Spec) -> "Case":
        bias = s.bias, s.bias and not s.bias.one_row, has_wide_bias(s), s.dbias
        score_mod = s.score_mod, s.score_mod and s.backward and learned(s.score_mod)
        tree = s.tree_drafts, s.tree_drafts and s.band.low is not None
        flags = s.backward, s.tangent, serves(s), s.has_scales, s.softcap, s.slopes_b, *bias, s.mask
        rest = *score_mod, *tree, s.deterministic, s.batch_invariant, s.dropout, s.max_scores
        return Case._make((s.d, s.d_v, s.dtype, *map(bool, (*flags, *rest, s.token_scales))))

    @property
    def bias_dtype(self) -> torch.dtype:
        return torch.float32 if self.wide_bias else self.dtype

    def __str__(self) -> str:
        flags = [name for name, value in self._asdict().items() if value is True]
        return ", ".join((f"heads of {self.d}/{self.d_v}", str(self.dtype)[6:], *flags))


# One of each kernel.
SAMPLE = (
    Case(128, 128),
    Case(128, 128, backward=True),
    Case(64, 64, torch.float16, mask=True, softcap=True),
    Case(256, 256, backward=True, mask=True),
    Case(128, 128, serving=True, fp8_cache=True),
)


def specs(engine: str, case: Case) -> Iterator[tuple[Batch, Spec]]:
    for batch in (_DECODE, _MIXED) if case.serving else (_TRAINING,):
        descriptor = FADescriptor(
            b=len(batch),
            h=_HEADS,
            hg=_KEY_HEADS,
            s_q=batch[0][0],
            s_kv=batch[0][1],
            d=case.d,
            d_v=case.d_v,
            fwd_tensor_type=case.dtype,
            is_training=not case.serving,
            mask_type="padding_causal_bottom_right",
            window_size_left=90 if case.tree_window else -1,
            bias_type="alibi" if case.alibi else "no_bias",
            deterministic=case.deterministic,
            engine=engine,
            layout="thd_thd_thd" if case.serving else "bshd_bshd_bshd",
            page_size=_PAGE if case.serving else None,
        )
        bias = Bias(1, _HEADS, not case.bias_rows, case.bias_dtype, False)
        spec = Spec.of(
            descriptor, PassKind(case.backward, dbias=case.dbias, tangent=case.tangent)
        ).replace(
            kv_dtype=E4M3 if case.fp8_cache else case.dtype,
            token_scales=case.token_scales,
            softcap=3.0 * case.softcap,
            bias=bias if case.bias else None,
            mask=MaskKey(1, 1, 0, 0, False) if case.mask else None,
            score_mod=_score_mod(case).text if case.score_mod else "",
            tree_drafts=_DRAFTS * case.tree,
            batch_invariant=case.batch_invariant,
            dropout=0.25 * case.dropout,
            max_scores=case.max_scores,
        )
        yield batch, spec


def _score_mod(case: Case) -> Traced:
    table = torch.linspace(-2, 2, 16, dtype=torch.float32, device=CPU, requires_grad=case.learns)
    return trace_score_mod(lambda score, b, h, i, j: 0.9 * score + table[(i + j) % 16], CPU)


def arguments(case: Case, batch: Batch, spec: Spec, device: torch.device, v_in_k: bool) -> Args:
    """The same on each device, with NaN in the results."""
    generator, (b, h, s_q, s_kv) = torch.Generator().manual_seed(0), (spec.b, spec.h, *batch[0])

    def noise(*shape: int, dtype: torch.dtype = case.dtype) -> Tensor:
        return torch.randn(shape, generator=generator, device=CPU).to(dtype).to(device)

    keys = (s_kv // _PAGE, _PAGE, spec.hg) if case.serving else (b, s_kv, spec.hg)
    rows = (sum(n for n, _ in batch),) if case.serving else (b, s_q)
    q, dout = noise(*rows, h, case.d), noise(*rows, h, case.d_v)
    k, v = (noise(*keys, d, dtype=spec.kv_dtype) for d in (case.d, case.d_v))
    args = Args(q, k, k[..., : case.d_v] if v_in_k else v, torch.full_like(dout, math.nan))
    args.lse = q.new_full((*rows[:-1], h, rows[-1]), math.nan, dtype=torch.float32)
    lens_q, lens_kv = torch.tensor(batch, dtype=torch.int32, device=device).T.contiguous()
    pages = torch.arange(keys[0], dtype=torch.int32, device=device).flip(0).repeat(b, 1)
    bounds = pad(lens_q.cumsum(0), (1, 0))
    seqs = Paged(pages, lens_kv, cu_seqlens_q=bounds) if case.serving else Padded(lens_q, lens_kv)
    args.seqlens = SeqlenInfo.of(q, k, seqs, spec.order)
    args.scales = Scales() if case.fp8_cache else None
    if case.token_scales:
        args.scales = Scales(None, *(noise(*keys, dtype=torch.float32).tanh() for _ in "kv"))
    if case.alibi:
        args.alibi_slopes = noise(h, dtype=torch.float32).abs() / 64
    if case.bias:
        args.bias = noise(1, h, s_q if case.bias_rows else 1, s_kv, dtype=case.bias_dtype)
    if case.dropout:
        args.rng = torch.tensor([1, 2], device=device)
    if case.max_scores:
        args.max_scores = torch.full_like(args.lse, -math.inf)
    if case.tree:
        args.tree = torch.eye(_DRAFTS, dtype=torch.bool, device=device)[None]
    if case.mask:
        queries, columns = (torch.arange(n, device=CPU) for n in (s_q, s_kv))
        shown = (queries[:, None] // 70 + columns // 90) % 3 != 1
        args.mask = MaskInfo(masks.from_dense(shown[None, None]).to(device)._form)
    if case.score_mod:
        traced = _score_mod(case)
        args.score_mod = traced._replace(tensors=(table := traced.tensors[0].detach().to(device),))
        args.dcaptured = {0: torch.zeros_like(table)} if case.learns else {}
    if case.tangent:
        args.dq, args.dk, args.dv = (noise(*x.shape) for x in (q, k, v))
        args.dout, args.dlse = torch.zeros_like(dout), torch.zeros_like(args.lse)
    if not case.backward:
        return args
    of: Tensors = {"dq": q, "dk": k, "dv": v}
    of |= {"dbias": args["bias"]} if case.dbias else {}
    return args | {"dout": dout} | {name: torch.full_like(x, math.nan) for name, x in of.items()}
