"""A descriptor in one short line, for tables and logs."""

from collections.abc import Iterator

from cudnn_attn.descriptor import layouts
from cudnn_attn.descriptor.resolved import Resolved


def summary(desc: Resolved) -> str:
    def pair(a: int, b: int) -> str:
        return str(a) if a == b else f"{a}/{b}"

    sign = "<=" if desc.flexible else "="
    words = [f"b{sign}{desc.b} h={pair(desc.h, desc.hg)} s{sign}{pair(desc.s_q, desc.s_kv)}"]
    words.append(f"d={pair(desc.d, desc.d_v)}")
    if desc.is_training if desc.flexible else desc.packed:
        words.append(f"tokens{sign}{pair(desc.tokens_q, desc.tokens_kv)}")
    plain = desc.layout is layouts.layouts_in(desc.order)[0]
    words += [desc.fwd_tensor_type, desc.order if plain else desc.layout, desc.mask_type]
    window = desc.window_size_left, desc.window_size_right
    windowed = window[0] >= 0 or (window[1] >= 0 and "causal" not in desc.mask_type)
    optional = {
        f"window={window[0]},{window[1]}": windowed,
        f"offset={desc.align[1]}": desc.align[1],
        f"scale={desc.attn_scale:g}": desc.attn_scale != desc.d**-0.5,
        f"dropout={desc.dropout_probability:g}": desc.dropout_probability,
        f"sink_tokens={desc.sink_tokens}": desc.sink_tokens,
        f"page={desc.page_size}": desc.page_size,
        f"{'pages' if desc.page_size else 'b_kv'}={desc.b_kv}": desc.b_kv,
        **dict.fromkeys(_unusual_strides(desc), True),
        f"kv={desc.kv_tensor_type}": desc.has_scales and not desc.fp8,
        "token_scales": desc.has_token_scales,
        "mask": desc.has_mask,
        "score_mod": desc.score_mod,
        f"tree={desc.tree_drafts}": desc.tree_drafts,
        f"top_k={desc.top_k}" + f"x{desc.top_k_h}" * (desc.top_k_h > 1): desc.top_k,
        f"softcap={desc.softcap:g}": desc.softcap,
        desc.bias_type: desc.has_bias,
        "alibi": desc.alibi_b,
        "sink_logits": desc.has_sink_logits,
        "max_scores": desc.has_max_scores,
        f"sm_margin={desc.sm_margin}": desc.sm_margin,
        "deterministic": desc.deterministic,
        "batch_invariant": desc.batch_invariant,
        f"engine={desc.engine}": desc.engine,
        "inference": not desc.is_training,
    }
    return " ".join(words + [word for word, shown in optional.items() if shown])


def _unusual_strides(desc: Resolved) -> Iterator[str]:
    for name, usual in desc.usual_strides.items():
        if (strides := getattr(desc, name)) != usual:
            yield f"{name}=" + ",".join(map(str, strides))
