"""Which specs an FP8 graph takes, and the names of its scalars."""

from cudnn_attn.engines.args import CACHES
from cudnn_attn.engines.cudnn.graph.spec import GraphSpec
from cudnn_attn.engines.rewrites.operands import SMALLEST_SCALE
from cudnn_attn.engines.spec import GRID_LIMIT

FORWARD_SCALES = ("descale_q", "descale_k", "descale_v", "descale_s", "scale_s", "scale_o")
BACKWARD_SCALES = (
    *("descale_q", "descale_k", "descale_v", "descale_o", "descale_do", "descale_s", "descale_dp"),
    *("scale_s", "scale_dq", "scale_dk", "scale_dv", "scale_dp"),
)
BACKWARD_AMAX = ("amax_dq", "amax_dk", "amax_dv", "amax_dp")


def refusal(spec: GraphSpec) -> str | None:
    """Why no FP8 kernel serves it, or none whose faults the table of workarounds covers."""
    band, cache = spec.band, spec.kv_dtype != spec.dtype
    lacks: dict[str, object] = {
        "bias, mask, score_mod or dropout": spec.bias
        or spec.mask
        or spec.score_mod
        or spec.dropout,
        "softcap, ALiBi or sink tokens": spec.softcap or spec.slopes_b or band.sinks,
        "scale near 0 or below": spec.scale < SMALLEST_SCALE,
        f"batch or heads beyond {GRID_LIMIT}": max(spec.b, spec.h) > GRID_LIMIT,
        "diagonal with an offset": not band.holds_diagonal,
    }
    if cache:
        steps = [step for name in CACHES for step in spec.stride(name)[:3]]
        lacks |= {
            "layout but bshd over a cache": spec.order not in ("bshd", "thd") and not spec.flexible,
            "cache but pages of 8 or more": spec.page_size < 8,
            "head size but 64 and 128": (spec.d, spec.d_v) not in ((64, 64), (128, 128)),
            "stride but multiples of 16": any(step % 16 for step in steps)
            or spec.stride("k").element + spec.stride("v").element != 2,
        }
    else:
        whole = range(spec.s_q), range(spec.s_kv)
        lacks |= {
            "diagonal but the top-left one": band.per_sequence_offset or band.high,
            "idle rows or keys": not (spec.ragged or spec.flexible)
            and band.live(spec.s_q, spec.s_kv) != whole,
            "sink logits": spec.sink_logits,
            "pages": spec.page_size,
            "single query": spec.s_q == 1,
            "head size but multiples of 16": spec.d % 16 or spec.d_v % 16,
        }
    if spec.backward:
        lacks |= {
            "ragged or flexible backward": spec.ragged or spec.flexible,
            "head size but 128 in a backward": (spec.d, spec.d_v) != (128, 128),
            "gradient for the LSE": spec.dlse,
            "backward of 2**31 elements": spec.most_elements >= 2**31,
        }
    reason = next((name for name, present in lacks.items() if present), None)
    return reason and f"its FP8 kernels take no {reason}"
