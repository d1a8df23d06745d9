"""The `torch` engine: what cuDNN refuses, at about the speed of PyTorch's own attention."""

from collections.abc import Sequence
from typing import Any

import torch

from cudnn_attn.engines.args import Args
from cudnn_attn.engines.base import DEFAULT, Config, Pass, Runner
from cudnn_attn.engines.rewrites.base import Launch, Lowering, Quirk
from cudnn_attn.engines.rewrites.filled_rows import may_have_filled_rows, renormalised
from cudnn_attn.engines.rewrites.fp8 import WIDEN_FP8
from cudnn_attn.engines.rewrites.operands import HEADS_OF_EIGHT, SMALLEST_SCALE
from cudnn_attn.engines.rewrites.trees import TREE_AS_BIAS
from cudnn_attn.engines.spec import GRID_LIMIT, Feature, Spec
from cudnn_attn.engines.torch import varlen
from cudnn_attn.engines.torch.blocks import in_blocks, whole
from cudnn_attn.engines.torch.matmul import Matmul
from cudnn_attn.engines.torch.operators import Efficient, Flash
from cudnn_attn.runtime.target import Target


class TorchEngine:
    name = "torch"
    version = 1
    ignores_declared_sizes = False
    needs_mask_ranges = True
    features = frozenset(Feature) - {
        Feature.FP64,
        Feature.TOKEN_SCALES,
        Feature.BATCH_INVARIANT,
        Feature.SCORE_MOD,
        Feature.MAX_SCORES,
        Feature.TANGENT,
    }
    rewrites: Sequence[Quirk[Any, Any]] = (TREE_AS_BIAS, WIDEN_FP8, HEADS_OF_EIGHT)

    def refusals(self, spec: Spec, target: Target) -> list[str]:
        return []

    def needs_maxima(self, target: Target) -> bool:
        return False

    def configs(self, spec: Spec, target: Target) -> Sequence[Config]:
        return [DEFAULT]

    def build(self, spec: Spec, target: Target, config: Config, *, dry: bool) -> Pass:
        lowering = Lowering[Spec, Args](target, lambda s, _: _launch(s, target), dry=dry)
        run = lowering.lower(spec, self.rewrites)
        is_varlen = all(each.kernel.startswith(varlen.NAME) for each in lowering.launches)
        return lowering.finish(self.name, run, needs_bounds=False, checks_lengths=is_varlen)


def _launch(spec: Spec, target: Target) -> Launch[Args]:
    if not _can_fuse(spec, target):
        return Launch(spec, f"{Matmul.name} in blocks", in_blocks(spec, Matmul(), True))

    def efficient(name: str, run: Runner[Args]) -> Launch[Args]:
        return Launch(spec, name, renormalised(spec, run) if may_have_filled_rows(spec) else run)

    blocks = efficient(f"{Efficient.name} in blocks", in_blocks(spec, Efficient(), False))
    band, lengths = spec.band, (spec.s_q, spec.s_kv)
    plain = not (spec.mask or spec.top_k or spec.slopes_b or spec.sink_logits or band.sinks)
    if spec.ragged or spec.flexible:
        if plain and _suits_flash(spec, target) and varlen.takes(spec):
            return varlen.launch(spec, blocks)
    elif plain and band.live(*lengths) == tuple(map(range, lengths)):
        if _suits_flash(spec, target) and Flash.takes(band, *lengths):
            return Launch(spec, Flash.name, whole(spec, Flash()))
        bias_fits = spec.bias and not (band.bounded or spec.bias.pre_scale) and spec.scores < 2**31
        if (bias_fits or not spec.bias) and Efficient.takes(band, *lengths):
            return efficient(Efficient.name, whole(spec, Efficient()))
    return blocks


def _can_fuse(spec: Spec, target: Target) -> bool:
    """The fused kernels draw dropout from PyTorch's generator, and not from the call's `rng`."""
    if not target.sm or spec.softcap or spec.dropout or spec.dlse:
        return False
    if not SMALLEST_SCALE <= spec.scale <= 1 / SMALLEST_SCALE or max(spec.b, spec.h) > GRID_LIMIT:
        return False
    if spec.dtype is torch.float32:
        return True
    # They would round what is added to the scores to 16 bits.
    rounds = spec.slopes_b or (spec.bias and (spec.bias.pre_scale or spec.bias.dtype != spec.dtype))
    slow = max(spec.d, spec.d_v) > 256
    return not (rounds or slow or (spec.dtype is torch.bfloat16 and target.sm < 80))


def _suits_flash(spec: Spec, target: Target) -> bool:
    fits = spec.dtype.itemsize == 2 and spec.d == spec.d_v and not (spec.bias or spec.deterministic)
    if spec.backward and 192 < spec.d <= 224 and target.sm not in (80, 90, 100):
        return False  # that kernel needs more shared memory than the other GPUs have
    return fits and target.sm >= 80 and torch.backends.cuda.is_flash_attention_available()
