"""Made-up inputs that fit a descriptor, to time and check its kernels on."""

import math
import random
from typing import Any

import torch
from torch import Tensor

from cudnn_attn.checks.values import round_up
from cudnn_attn.descriptor import layouts
from cudnn_attn.descriptor.resolved import Resolved
from cudnn_attn.masks import tree
from cudnn_attn.scales import Scales
from cudnn_attn.sequences import Packed, Padded, Paged, Seqs

_USUAL_LENGTH = 4096  # of a flexible descriptor's sequences, which may declare far more


class Sample:
    """It draws from generators of its own, so that the program's random numbers do not move."""

    def __init__(self, desc: Resolved, device: torch.device, given: dict[str, Any]) -> None:
        """`given` has the inputs that the caller would rather choose."""
        self.desc, self.device = desc, device
        self.generator, self.draw = torch.Generator(device).manual_seed(0), random.Random(0)
        self.b, self.s_q, self.s_kv = desc.b, desc.s_q, desc.s_kv
        if "mask" in given and desc.flexible and not desc.tree_drafts:
            self.s_q, self.s_kv = given["mask"].shape[2:]
        elif desc.flexible and not desc.has_table:
            self.s_q = min(desc.s_q, _USUAL_LENGTH, desc.tokens_q)
            self.s_kv = min(desc.s_kv, round_up(_USUAL_LENGTH, desc.page_size or 1), desc.tokens_kv)
            self.b = min(desc.b, desc.tokens_q // self.s_q, desc.tokens_kv // self.s_kv)
        elif desc.flexible and not desc.packed:
            self.s_q = min(desc.s_q, desc.tokens_q // desc.b)
            self.s_kv = min(desc.s_kv, desc.tokens_kv // desc.b)
        self.tokens_q, self.tokens_kv = desc.tokens_q, desc.tokens_kv
        if desc.flexible and not desc.is_training:
            self.tokens_q = min(desc.tokens_q, self.b * self.s_q)
            self.tokens_kv = min(desc.tokens_kv, self.b * self.s_kv)
        self.q, self.k, self.v = (self.operand(name) for name in "qkv")
        self.dout = self.noise((*self.q.shape[:-1], desc.d_v), desc.out_dtype)
        self.inputs = self.other_inputs() | given

    def noise(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        wide = torch.bfloat16 if dtype.itemsize == 1 else dtype
        return torch.randn(shape, generator=self.generator, dtype=wide, device=self.device).to(
            dtype
        )

    def operand(self, name: str) -> Tensor:
        desc = self.desc
        dtype = desc.dtype if name == "q" else desc.kv_tensor_type.dtype
        shape, strides = getattr(desc, f"{name}_shape"), getattr(desc, f"{name}_strides")
        if desc.flexible and (name == "q" or not desc.page_size):
            rows, tokens = (self.s_q, self.tokens_q) if name == "q" else (self.s_kv, self.tokens_kv)
            heads = desc.h if name == "q" else desc.hg
            sizes = {"b": self.b, "s": tokens if desc.packed else rows, "h": heads, "d": shape[-1]}
            return self.noise(layouts.shape_in(desc.order, **sizes), dtype)
        span = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        return self.noise((span,), dtype).as_strided(shape, strides)

    def lower_scores(self) -> None:
        """Moves every score near -120, where some kernels give NaN."""
        size = math.sqrt(120 / (self.desc.d * (abs(self.desc.attn_scale) or 1)))
        for x, mean in ((self.q, -size), (self.k, size)):
            span = x.untyped_storage().nbytes() // x.element_size()
            whole = x.as_strided((span,), (1,))
            whole.copy_(whole.float() * 0.1 + mean)

    def other_inputs(self) -> dict[str, Any]:
        desc, inputs = self.desc, dict[str, Any]()
        if desc.has_lengths:
            inputs["seqs"] = self.seqs()
        if desc.has_bias:
            shape = desc.bias_b, desc.bias_h, 1 if desc.bias_s_q == 1 else self.s_q, self.s_kv
            inputs["bias"] = self.noise(shape, desc.bias_tensor_type.dtype)
        if drafts := desc.tree_drafts:
            inputs["mask"] = tree(self.noise((1, drafts, drafts), torch.float32).tril() > 0)
        if desc.has_sink_logits:
            inputs["sink_logits"] = self.noise((desc.h,), torch.float32)
        if desc.dropout_probability:
            inputs["rng"] = self.column([1, 2]).long()
        if desc.has_scales:
            inputs["scales"] = Scales()
        return inputs

    def seqs(self) -> Seqs:
        desc, b = self.desc, self.b
        bounds = self.bounds(self.tokens_q, self.s_q) if desc.packed else None
        lens = self.column([self.draw.randint(-(-self.s_kv // 2), self.s_kv) for _ in range(b)])
        if desc.page_size:
            pages = torch.arange(b * (self.s_kv // desc.page_size), device=self.device) % desc.b_kv
            return Paged(pages.view(b, -1), lens, cu_seqlens_q=bounds)
        same = self.s_q == self.s_kv and self.tokens_q == self.tokens_kv
        if bounds is not None:
            return Packed(bounds, None if same else self.bounds(self.tokens_kv, self.s_kv))
        entries = self.k.shape[desc.order.index("b")]
        index = self.column([i % entries for i in range(b)]) if desc.b_kv else None
        return Padded(lens if same else None, None if same else lens, kv_batch_index=index)

    def bounds(self, tokens: int, longest: int) -> Tensor:
        """Cuts at random points, moved so that no sequence is too long."""
        tokens, bounds = min(tokens, self.b * longest), [0]
        cuts = sorted(self.draw.randint(0, tokens) for _ in range(self.b - 1))
        for left, cut in zip(range(self.b - 1, -1, -1), [*cuts, tokens], strict=True):
            bounds.append(min(max(cut, tokens - left * longest, bounds[-1]), bounds[-1] + longest))
        return self.column(bounds)

    def column(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)
