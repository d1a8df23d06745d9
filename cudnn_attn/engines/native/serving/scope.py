"""Which passes take the serving kernels."""

from cudnn_attn.descriptor.buckets import is_decode_step
from cudnn_attn.engines.native.serving.kernels import cache_class
from cudnn_attn.engines.spec import Spec

_FEW_TILES, _LONG_CACHE = 66, 2048  # of 128 queries, which leave half an H100 idle; keys


def serves(spec: Spec) -> bool:
    """A forward over a cache."""
    if spec.backward or spec.tangent or spec.dropout:
        return False
    # Odd heads cost a padded copy of the cache, which pays only where no other kernel would do.
    if not cache_class(spec.d, spec.d_v) or (has_odd_heads(spec) and not spec.batch_invariant):
        return False
    if spec.fp8 and spec.batch_invariant and not spec.page_size:
        return False
    if spec.batch_invariant or spec.descriptor.is_training:
        return spec.batch_invariant
    is_fp8_cache = spec.has_scales and not spec.fp8
    if spec.page_size or is_fp8_cache or spec.tree_drafts or spec.d > 512:
        return True
    if spec.bias or spec.mask or spec.score_mod:  # the training kernels skip more empty tiles
        return is_decode_step(spec.b, spec.s_q, spec.s_kv)
    few_tiles = spec.b * spec.h * -(-spec.s_q // 128) <= _FEW_TILES and spec.s_kv >= _LONG_CACHE
    return few_tiles or may_decode(spec) or spec.band.per_sequence_offset


def has_odd_heads(spec: Spec) -> bool:
    return bool((spec.d | spec.d_v) * spec.kv_dtype.itemsize % 16)


def may_decode(spec: Spec) -> bool:
    """Whether some sequence may have few queries, as in a mixed batch over a packed cache."""
    if spec.backward or spec.descriptor.is_training:
        return not spec.backward and is_decode_step(spec.b, spec.s_q, 0)
    is_mixed = spec.packed and spec.band.per_sequence_offset
    return is_mixed or is_decode_step(spec.b, spec.s_q, spec.s_kv)
