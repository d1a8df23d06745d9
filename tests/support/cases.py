"""Builds the inputs of a case, runs the library on them, and compares with the formula."""

import contextlib
import itertools
import math
import sys
from dataclasses import dataclass, field

import pytest
import torch

import cudnn_attn as ca
from cudnn_attn.plans import executor
from cudnn_attn.plans.cache import caches
from cudnn_attn.runtime.launches import forget_all, placeholders

from . import formula, patterns, score_mods

NATIVE = "sm90", "sm80"
FAST_ENGINES = {"cudnn", "cudnn_intervals", *NATIVE}
CAUSAL = {"causal": True}


@contextlib.contextmanager
def poison():
    """Fills all fresh memory with NaN: outputs, staging buffers and workspaces alike."""

    def poisoned(allocate):
        def wrapper(*args, **kwargs):
            result = allocate(*args, **kwargs)
            return result.fill_(math.nan if result.is_floating_point() else -1)

        return wrapper

    allocators = [(torch, name) for name in ("empty", "empty_like", "empty_strided")]
    with pytest.MonkeyPatch.context() as patch:
        allocators += [(torch.Tensor, "new_empty"), (placeholders, "empty_on_current_gpu")]
        for owner, name in allocators:
            patch.setattr(owner, name, poisoned(getattr(owner, name)))
        yield


@contextlib.contextmanager
def _own_launches():
    """A launch holds the functions that it was recorded with."""

    def forget():
        forget_all()
        for cache in caches(all_threads=True):
            cache.forget_launches()

    forget()
    try:
        yield
    finally:
        forget()


@contextlib.contextmanager
def reported(message, device):
    """Expects a range error: from the call on a CPU, and from `synchronize` on a GPU.

    There the calls inside run to their end, so their results can be looked at.
    """
    with pytest.raises(ca.InvalidInputError, match=message):
        with pytest.MonkeyPatch.context() as patch, _own_launches():
            for module in (executor, sys.modules["cudnn_attn.api.append_kv"]):
                patch.setattr(module, "raise_earlier", lambda device: None)
            yield
        if device == "cuda":
            ca.synchronize()


@dataclass(frozen=True)
class Case:
    """Spans are a (start, length) for each sequence; giving any makes the batch ragged."""

    b: int = 2
    h: int = 4
    hg: int = 2
    s_q: int = 128  # the token count, when packed
    s_kv: int | None = None
    d: int = 64
    d_v: int | None = None
    dtype: torch.dtype = torch.bfloat16
    layout: str = "bshd_bshd_bshd"
    mask: dict = field(default_factory=dict)  # causal, window, sink_tokens and align
    pattern: str | None = None  # the name of one in patterns.py
    pattern_axes: str = ""  # "b", and "g" for each key head or "h" for each query head
    spans_q: list | None = None
    spans_kv: list | None = None
    kv_batch_index: list | None = None
    maxima: bool = False
    bias: str | None = None  # its axes that are not broadcast, out of "bhq"
    bias_dtype: torch.dtype | None = None
    bias_grad: bool = True
    hidden_rows: bool = False  # the bias hides every key from some rows
    score_mod: str | None = None  # the name of one in score_mods.py
    softcap: float | None = None
    alibi: str | None = None  # "usual", "h" or "bh"
    sink_logits: bool = False
    sm_margin: int = 0
    page_size: int | None = None  # makes it inference over a paged copy of k and v
    inference: bool = False
    tree: int = 0  # drafts
    top_k: int = 0  # indices for each query, with a head for each key head if `pattern_axes` is "g"
    batch_invariant: bool = False
    fp8_cache: bool = False
    head_scales: bool = False  # the FP8 cache has a scale for each key head
    token_scales: bool = False  # and for each token of a pool
    fp8: bool = False  # the call quantises q, k and v. api/test_fp8.py has the rule for its results
    scale: float | None = None
    dropout_p: float = 0.0
    deterministic: bool = False
    dlse: bool = False
    max_scores: bool = False
    logit: float | None = None  # every score lies near this
    engine: str | None = None
    stale: bool = False  # the keys that the band hides from every query hold NaN too
    spare_columns: int = 0  # the inputs are cut from wider tensors

    @property
    def order(self):
        return self.layout.split("_")[0].replace("3", "")


def end_to_end(*lengths):
    return [(sum(lengths[:i]), length) for i, length in enumerate(lengths)]


def packed(lens_q, lens_kv=None, *, spare=0, layout="thd_thd_thd", **fields):
    return Case(
        b=len(lens_q),
        s_q=sum(lens_q) + spare,
        s_kv=sum(lens_kv or lens_q) + spare,
        spans_q=end_to_end(*lens_q),
        spans_kv=lens_kv and end_to_end(*lens_kv),
        layout=layout,
        **fields,
    )


def padded(lens_q, lens_kv=None, **fields):
    spans_q, spans_kv = (lens and [(0, n) for n in lens] for lens in (lens_q, lens_kv))
    return Case(b=len(lens_q or lens_kv), spans_q=spans_q, spans_kv=spans_kv, **fields)


class Inputs:
    """The tensors of a case. Everything outside the sequences holds NaN."""

    def __init__(self, case, device):
        self.case, self.device, self.order = case, device, case.order
        self.is_packed = self.order == "thd"
        self.s_kv, self.d_v = case.s_kv or case.s_q, case.d_v or case.d
        self.spans_q = case.spans_q or [(0, case.s_q)] * case.b
        self.spans_kv = case.spans_kv or case.spans_q or [(0, self.s_kv)] * case.b
        self.kv_entries = case.kv_batch_index or list(range(case.b))
        self.longest_q, self.longest_kv = case.s_q, self.s_kv
        if self.is_packed:
            self.longest_q, self.longest_kv = (
                max(length for _, length in spans) for spans in (self.spans_q, self.spans_kv)
            )
        self.q, self.k, self.v = self.make_operands()
        self.dout = self.random(*self.q.shape[:-1], self.d_v)
        lse_shape = (case.h, case.s_q) if self.is_packed else (case.b, case.h, case.s_q)
        self.dlse = self.random(*lse_shape, dtype=torch.float32) if case.dlse else None
        self.scales = ca.Scales(k=2.0**-5, v=2.0**-4) if case.fp8_cache else None
        if case.head_scales:
            steps = 2.0 ** (torch.arange(case.hg, device=device) % 3)
            self.scales = ca.Scales(k=steps / 64, v=1 / steps / 8)
        if case.token_scales:  # up to 2**14 apart for v, and of either sign
            self.token_scales = {
                name: 2.0 ** torch.randint(least, most, x[..., :1].shape, device=device)
                * torch.randn(x[..., :1].shape, device=device).sign()
                for name, x, least, most in (("k", self.k, -6, 0), ("v", self.v, -12, 3))
            }
            self.v *= self.token_scales["v"].abs() * 2
        self.scales = ca.Scales() if case.fp8 else self.scales
        if case.fp8_cache:  # values that it holds exactly
            for x, scale in ((self.k, self.cache_scale("k")), (self.v, self.cache_scale("v"))):
                x.copy_((x / scale).to(torch.float8_e4m3fn).to(x.dtype) * scale)
        self.tree = None
        if case.tree:
            self.mask, self.shown = self.make_tree()
        elif case.top_k:
            self.mask, self.shown = self.make_top_k()
        else:
            self.mask, self.shown = self.make_mask() if case.pattern else (None, None)
        self.poison_padding()
        self.bias = None if case.bias is None else self.make_bias()
        self.seqs = self.make_seqs() if case.spans_q or case.spans_kv else None
        self.sink_logits = (
            3 * self.random(case.h, dtype=torch.float32) if case.sink_logits else None
        )
        self.slopes, self.table = None, None
        if case.score_mod:
            self.table = self.random(case.h, score_mods.WIDTH, dtype=torch.float32)
        if case.alibi in ("h", "bh"):
            self.slopes = 0.2 * torch.rand((case.b, case.h)[-len(case.alibi) :], device=device)
        self.rng = torch.tensor([1234, 56], device=device) if case.dropout_p else None

    def cache_scale(self, name):
        if self.case.token_scales:
            return self.token_scales[name]
        scale = getattr(self.scales, name)
        after_heads = [1] * (len(self.order) - 1 - self.order.index("h"))
        return scale.view(-1, *after_heads) if self.case.head_scales else scale

    def random(self, *shape, dtype=None):
        return torch.randn(shape, device=self.device).to(dtype or self.case.dtype)

    def make_operands(self):
        case, parts = self.case, self.case.layout.split("_")

        def views(axes, b, s, h, d):
            sizes = {"b": b, "s": s, "t": s, "h": h, "d": d + case.spare_columns, "2": 2, "3": 3}
            whole = self.random(*(sizes[axis] for axis in axes))[..., :d]
            digits = [i for i, axis in enumerate(axes) if axis.isdigit()]
            return list(whole.unbind(digits[0])) if digits else [whole]

        tensors = views(parts[0], case.b, case.s_q, case.h, case.d)
        for axes, d in zip(parts[1:], (case.d, self.d_v), strict=False):
            tensors += views(axes, max(self.kv_entries) + 1, self.s_kv, case.hg, d)
        if case.logit is not None:
            size = math.sqrt(abs(case.logit) / math.sqrt(case.d))
            tensors[0].mul_(0.1).add_(math.copysign(size, case.logit))
            tensors[1].mul_(0.1).add_(size)
        return tensors

    def rows(self, tensor, entry, span):
        """One sequence of a tensor, as a (tokens, heads, d) view."""
        if not self.is_packed:
            tensor = tensor.permute([self.order.index(axis) for axis in "bshd"])[entry]
        return tensor[span[0] : span[0] + span[1]]

    def lse_rows(self, lse, entry, span):
        return (lse if self.is_packed else lse[entry])[:, span[0] : span[0] + span[1]]

    def padding(self, tensor, keys):
        outside = torch.ones_like(tensor, dtype=torch.bool)
        for i, span in enumerate(self.spans_kv if keys else self.spans_q):
            rows = self.rows(outside, self.kv_entries[i] if keys else i, span)
            rows[self.seen(i) if keys and self.case.stale else slice(None)] = False
        return outside

    def seen(self, i):
        lengths = self.spans_q[i][1], self.spans_kv[i][1]
        tree = None if self.tree is None else self.tree[i]
        seen = formula.visible(*lengths, device=self.device, tree=tree, **self.case.mask).any(0)
        if tree is not None:  # a draft's key must be finite, like any that a mask hides
            seen[-len(tree) :] = True
        return seen

    def poison_padding(self):
        for tensor, keys in ((self.q, False), (self.dout, False), (self.k, True), (self.v, True)):
            tensor.masked_fill_(self.padding(tensor, keys), math.nan)

    def make_bias(self):
        case = self.case
        sizes = {"b": case.b, "h": case.h, "q": self.longest_q}
        shape = [size if axis in case.bias else 1 for axis, size in sizes.items()]
        bias = self.random(*shape, self.longest_kv, dtype=case.bias_dtype)
        if case.hidden_rows:
            bias[:, :, 3::7] = -math.inf
            bias[..., 1::5] = -math.inf
        for i in range(case.b if "b" in case.bias else 0):
            bias[i, :, :, self.spans_kv[i][1] :] = math.nan
            if "q" in case.bias:
                bias[i, :, self.spans_q[i][1] :] = math.nan
        return bias

    def make_mask(self):
        case, axes = self.case, self.case.pattern_axes
        heads = case.h if "h" in axes else case.hg if "g" in axes else 1
        shape = case.b if "b" in axes else 1, heads, self.longest_q, self.longest_kv
        return patterns.make(case.pattern, shape, self.device)

    def make_tree(self):
        case = self.case
        visible = torch.rand(case.b, case.tree, case.tree, device=self.device) < 0.5
        self.tree = visible
        shown = visible.new_ones(case.b, 1, self.longest_q, self.longest_kv)
        for i, ((_, rows), (_, keys)) in enumerate(zip(self.spans_q, self.spans_kv, strict=True)):
            n, m = min(rows, case.tree), min(keys, case.tree)
            corner = visible[i, case.tree - n :, case.tree - m :]
            shown[i, 0, rows - n : rows, keys - m : keys] = corner
        return ca.masks.tree(visible), shown

    def make_top_k(self):
        """A fifth of the slots name no key, nor does every ninth query. Padding names any."""
        case, heads = self.case, self.case.hg if self.case.pattern_axes == "g" else 1
        indices = torch.randint(2**30, (case.b, heads, case.s_q, case.top_k), dtype=torch.int32)
        indices = indices[:1] if self.is_packed else indices
        shown = torch.zeros(case.b, heads, self.longest_q, self.longest_kv, dtype=torch.bool)
        for i, (first, rows) in enumerate(self.spans_q):
            keys = self.spans_kv[i][1]
            own = torch.rand(heads, rows, max(keys, case.top_k)).argsort()[..., : case.top_k]
            own = own.where((own < keys) & (torch.rand(own.shape) < 0.8), -1 - own)
            own[:, 4::9] = -1
            indices[i % len(indices), :, first : first + rows] = own
            shown[i, :, :rows, :keys] = (own[..., None] == torch.arange(keys)).any(2)
        indices = indices[0].transpose(0, 1) if self.is_packed else indices
        return ca.masks.top_k(indices.to(self.device)), shown.to(self.device)

    def make_seqs(self):
        case, given = self.case, {}

        def column(values):
            return torch.tensor(list(values), dtype=torch.int32, device=self.device)

        for side, spans in (("q", case.spans_q), ("kv", case.spans_kv)):
            if not spans:
                continue
            starts, lens = zip(*spans, strict=True)
            if self.is_packed:
                given[f"cu_seqlens_{side}"] = column([*starts, starts[-1] + lens[-1]])
                gaps = any(sum(spans[i]) != starts[i + 1] for i in range(len(spans) - 1))
                given[f"used_{side}"] = column(lens) if gaps else None
                given[f"max_len_{side}"] = max(lens) if case.maxima else None
            else:
                given[f"lens_{side}"] = column(lens)
                given[f"starts_{side}"] = column(starts) if any(starts) else None
        if case.kv_batch_index:
            given["kv_batch_index"] = column(case.kv_batch_index)
        return (ca.Packed if self.is_packed else ca.Padded)(**given)

    @property
    def options(self):
        case = self.case
        return (
            case.mask
            | {
                "seqs": self.seqs,
                "mask": self.mask,
                "softcap": case.softcap,
                "alibi_slopes": True if case.alibi == "usual" else self.slopes,
                "sm_margin": case.sm_margin,
                "engine": case.engine,
                "scale": case.scale,
                "dropout_p": case.dropout_p,
                "rng": self.rng,
                "deterministic": case.deterministic,
                "batch_invariant": case.batch_invariant,
                "layout": "bshd" if self.is_packed else self.order,
            }
            | ({} if self.scales is None else {"scales": self.scales})
        )

    def leaves(self, dtype=None):
        given = {"q": self.q, "k": self.k, "v": self.v, "bias": self.bias}
        given["sink_logits"] = self.sink_logits
        given["table"] = self.table if "learned" in (self.case.score_mod or "") else None
        return {
            name: x.detach()
            .to(dtype or x.dtype)
            .requires_grad_(name != "bias" or self.case.bias_grad)
            for name, x in given.items()
            if x is not None
        }

    def differentiate(self, leaves, out, lse):
        wanted = {f"d{name}": x for name, x in leaves.items() if x.requires_grad}
        outputs, seeds = [out], [self.dout.to(out.dtype)]
        if self.dlse is not None:
            outputs, seeds = [out, lse], [*seeds, self.dlse.to(lse.dtype)]
        gradients = torch.autograd.grad(outputs, list(wanted.values()), seeds)
        return {"out": out, "lse": lse} | dict(zip(wanted, gradients, strict=True))

    def pool(self, *others):
        """k, v and the like as shuffled pages, and their table. All else is NaN or out of range."""
        case, size = self.case, self.case.page_size
        entries = -(-self.longest_kv // size)
        pages = torch.randperm(case.b * entries + 1, device=self.device)
        table, pools = pages[1:].view(case.b, entries).int(), []
        for x in (self.k, self.v, *others):
            pool = x.new_full((len(pages), size, case.hg, x.shape[-1]), math.nan)
            for i, span in enumerate(self.spans_kv):
                key = torch.arange(span[1], device=self.device)
                pool[table[i, key // size], key % size] = self.rows(x, i, span)
            order = "bshd" if self.is_packed else self.order
            pools.append(pool.permute(["bshd".index(axis) for axis in order]).contiguous())
        lens = torch.tensor([length for _, length in self.spans_kv], device=self.device)
        unused = torch.arange(entries, device=self.device) * size >= lens[:, None]
        table = table.where(~unused, torch.randint_like(table, -(2**31), 2**31 - 1))
        queries = {}
        if self.is_packed:
            queries = {"cu_seqlens_q": self.seqs.cu_seqlens_q, "max_len_q": self.seqs.max_len_q}
        return *pools, ca.Paged(table, lens, **queries)

    def score_mod(self, leaves):
        return score_mods.ALL[self.case.score_mod](leaves.get("table", self.table))

    def arguments(self, leaves):
        given = {name: x for name, x in leaves.items() if name != "table"} | self.options
        return given | {"score_mod": self.score_mod(leaves)} if self.case.score_mod else given

    def for_inference(self):
        """Every argument of the call, with no gradient, and the cache as the case wants it."""
        given = self.arguments({name: x.detach() for name, x in self.leaves().items()})
        if self.case.token_scales:
            scales = (
                x.where(~self.k[..., :1].isnan(), math.nan) for x in self.token_scales.values()
            )
            k, v, *scales, given["seqs"] = self.pool(*scales)
            given["k"], given["v"] = (
                x.to(torch.float8_e4m3fn) for x in (k / scales[0], v / scales[1])
            )
            axes = [("bshd" if self.is_packed else self.order).index(axis) for axis in "bshd"]
            return given | {"scales": ca.Scales(None, *(x.permute(axes)[..., 0] for x in scales))}
        if self.case.page_size:
            given["k"], given["v"], given["seqs"] = self.pool()
        if self.case.fp8_cache:
            for name in "kv":
                given[name] = (given[name] / self.cache_scale(name)).to(torch.float8_e4m3fn)
        return given

    def for_latent_inference(self):
        """The same, once v has become a view of k's first 512 columns, as in MLA."""
        self.v = self.k[..., :512]
        self.scales = self.scales and ca.Scales(k=self.scales.k, v=self.scales.k)
        given = self.for_inference()
        return given | {"v": given["k"][..., :512]}

    def per_row(self, value, dtype=torch.float32):
        shape = (self.case.h, self.case.s_q)
        shape = shape if self.is_packed else (self.case.b, *shape)
        return torch.full(shape, value, dtype=dtype, device=self.device)

    def run(self):
        buffers = {"max_scores": self.per_row(math.nan)} if self.case.max_scores else {}
        if self.case.page_size or self.case.fp8_cache or self.case.inference:
            given = self.for_inference()
            with poison():
                out, lse = ca.attention(**given, return_lse=True, **buffers)
            return {"out": out, "lse": lse} | buffers
        leaves = self.leaves()
        with poison():
            out, lse = ca.attention(**self.arguments(leaves), return_lse=True, **buffers)
            return self.differentiate(leaves, out, lse) | buffers

    def check_repeats(self, first, runs):
        """Each of so many runs has the bits of `first`."""
        for _ in range(runs):
            assert all(map(torch.equal, self.run().values(), first.values()))

    def dropout_factors(self):
        """Each sequence's mask, read through values that are one-hot over a block of keys."""
        case, blocks = self.case, []
        q, k = torch.zeros_like(self.q), torch.zeros_like(self.k)
        bias = None if self.bias is None else torch.zeros_like(self.bias)
        options = dict(self.options)
        if case.alibi:  # so that no weight rounds to 0
            options["alibi_slopes"] = (
                q.new_zeros(case.h) if self.slopes is None else 0 * self.slopes
            )
        eye = torch.eye(self.longest_kv, self.longest_kv + self.d_v, device=self.device)
        for first in range(0, self.longest_kv, self.d_v):
            blocks.append([])
            for i, span in enumerate(self.spans_kv):
                if i == 0 or case.kv_batch_index:  # sequences that share keys take turns
                    v = torch.zeros_like(self.v)
                    for j in [i] if case.kv_batch_index else range(case.b):
                        rows = self.rows(v, self.kv_entries[j], self.spans_kv[j])
                        rows.copy_(eye[: len(rows), None, first : first + self.d_v])
                    out = ca.attention(q, k, v, bias=bias, **options)
                blocks[-1].append(
                    self.rows(out, i, self.spans_q[i])[..., : max(span[1] - first, 0)]
                )
        kept = [
            torch.cat(parts, dim=-1).transpose(0, 1) != 0 for parts in zip(*blocks, strict=True)
        ]
        return [mask.double() / (1 - case.dropout_p) for mask in kept]

    def expected(self, dtype, factors=None, **extra):
        leaves = self.leaves(dtype)
        out, lse, maxima = self.formula(leaves, factors, **extra)
        return self.differentiate(leaves, out, lse) | (
            {"max_scores": maxima} if self.case.max_scores else {}
        )

    def formula(self, leaves, factors=None, **extra):
        """The output, the LSE and the largest scores."""
        dtype = leaves["q"].dtype
        out = torch.zeros_like(self.dout, dtype=dtype)
        lse, maxima = (self.per_row(-math.inf, dtype) for _ in range(2))
        for i, (span_q, span_kv) in enumerate(zip(self.spans_q, self.spans_kv, strict=True)):
            q = self.rows(leaves["q"], i, span_q)
            k, v = (self.rows(leaves[name], self.kv_entries[i], span_kv) for name in "kv")
            if self.case.stale:
                k, v = (x.where(self.seen(i)[:, None, None], 0) for x in (k, v))
            bias = leaves.get("bias")
            if bias is not None:
                bias = bias[i % len(bias), :, : len(q), : len(k)]
            keep = factors and factors[i]
            options = self.case.mask | self.score_options(i, len(q), len(k)) | extra
            if self.case.score_mod:
                entry, function = torch.tensor(i, device=self.device), self.score_mod(leaves)
                options["score_mod"] = lambda x, *place, b=entry, f=function: f(x, b, *place)
            options["sinks"] = leaves.get("sink_logits")
            options["maxima"] = self.lse_rows(maxima, i, span_q)
            part = formula.attend(q, k, v, scale=self.case.scale, bias=bias, keep=keep, **options)
            self.rows(out, i, span_q).copy_(part[0])
            self.lse_rows(lse, i, span_q).copy_(part[1])
        return out, lse, maxima

    def score_options(self, i, len_q, len_kv):
        case, slopes, shown = self.case, self.slopes, self.shown
        if case.alibi in ("usual", "bh"):
            slopes = slopes[i] if case.alibi == "bh" else formula.usual_slopes(case.h)
        if shown is not None:
            shown = shown[i % len(shown), :, :len_q, :len_kv]
        tree = None if self.tree is None else self.tree[i]
        return {"softcap": case.softcap, "slopes": slopes, "shown": shown, "tree": tree}

    def cancelled_terms(self, name, out):
        """Where one key has all of a row's weight, `dout @ v` cancels `sum(dout * out)`.

        This is the size of those terms by the time they reach the named gradient.
        """
        rows = (self.dout.nan_to_num() * out).norm(dim=-1)
        scale = abs(self.case.d**-0.5 if self.case.scale is None else self.case.scale)
        q, k = (x.nan_to_num().abs().max() * scale for x in (self.q, self.k))
        return {"dq": rows.max() * k, "dk": rows.norm() * q, "dbias": rows.norm()}.get(name, 0.0)

    def compare(self, got, **extra):
        factors = self.dropout_factors() if self.case.dropout_p else None
        exact = self.expected(torch.float64, factors, **extra)
        rough = self.expected(self.case.dtype, factors, **extra)
        for name, tensor in got.items():
            lone_keys = self.longest_kv <= 2 or not exact[name].any()
            terms = self.cancelled_terms(name, exact["out"]) if lone_keys else 0.0
            formula.assert_close(
                name, tensor, exact[name], rough[name], self.case.dtype, terms, self.case.softcap
            )
            if name in ("out", "dq", "dk", "dv"):
                outside = self.padding(tensor, keys=name in ("dk", "dv"))
                assert not tensor[outside].any(), f"{name} is not zero in the padding"


def sample(names, count=None, *, every=1):
    """Parameters, of which `make test` runs only the first `count`, or `every` nth."""
    names = list(names)
    usual, later = names[:count:every], [pytest.mark.thorough, pytest.mark.exhaustive]
    return [name if name in usual else pytest.param(name, marks=later) for name in names]


def instantiations(head_classes, options):
    """The fields of a case for each head class, dtype and set of `options`, plainest first."""
    return {
        f"{heads.d}-{str(dtype)[6:]}-{''.join(letters)}": {
            "d": heads.d,
            "d_v": heads.d_v,
            "dtype": dtype,
        }
        | {name: value for letter in letters for name, value in options[letter].items()}
        for count in range(len(options) + 1)
        for letters in itertools.combinations(options, count)
        for dtype in (torch.bfloat16, torch.float16)
        for heads in head_classes
    }


def small(device, b=2, s=64, h=4, hg=2, d=64, *, s_kv=None, dtype=torch.bfloat16, grad=False):
    """Plain q, k and v."""
    shapes = (b, s, h, d), (b, s_kv or s, hg, d), (b, s_kv or s, hg, d)
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=grad) for shape in shapes]


def check_forward(out, q, k, v, **options):
    """Compares a dense (b, s, h, d) output with the formula."""
    exact, rough = (
        torch.stack([formula.attend(*entry, **options)[0] for entry in zip(*x, strict=True)])
        for x in ([x.double() for x in (q, k, v)], (q, k, v))
    )
    formula.assert_close("out", out, exact, rough, q.dtype)


def check(case, device, engine="cudnn"):
    inputs = Inputs(case, device)
    got = inputs.run()
    assert got["out"].is_contiguous() and got["out"].dtype == case.dtype
    assert got["lse"].is_contiguous() and got["lse"].dtype == torch.float32
    inputs.compare(got)
    usual = engine if device == "cuda" else "reference"
    assert {r.engine for r in ca.cached_plans()} == {case.engine or usual}
