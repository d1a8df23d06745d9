"""The default engines on Hopper, for more calls than the table in docs/gpus.md has."""

import pytest
import torch

import cudnn_attn as ca
from tests.support import patterns
from tests.support.cases import small

S = 2048
SINKS = {"window": (99, 0), "sink_tokens": 4}
PADDED = {"seqs": ca.Padded(torch.tensor([9]))}
SCORES = {"softcap": 30.0, "alibi_slopes": True, "bias": torch.zeros(1, 1, 1, S), "dropout_p": 0.1}
SINK_LOGITS = {"sink_logits": torch.zeros(4)}
FEW = {"mask": ca.masks.global_window(S, 9, (40, 40))}


def pattern(name):
    return {"mask": patterns.make(name, (1, 1, S, S), "cpu")[0]}


CALLS = {
    "Causal or windowed, dense or with `seqs`": lambda: [
        {"causal": True},
        {"window": (9, 9)} | PADDED,
    ],
    "Softcap, ALiBi, sink tokens, sink logits or `deterministic=True`": lambda: [
        {"softcap": 30.0, "alibi_slopes": True} | SINKS | SINK_LOGITS,
        {"deterministic": True},
    ],
    "Any bias, bool tensor or `PackedMask`": lambda: [
        {"mask": torch.ones(1, 1, 1, S, dtype=torch.bool)},
        {"bias": SCORES["bias"].bfloat16().requires_grad_()},
        {"bias": torch.zeros(1, 1, S, S, requires_grad=True)},
        pattern("bool"),
        {"mask": ca.masks.pack([S], [S])},
    ],
    "Dropout or `max_scores`, beside any of these": lambda: [
        SCORES | SINK_LOGITS | {"seqs": ca.Packed.from_lengths([S])},
        {"max_scores": torch.empty(1, 4, S), "causal": True},
    ],
    "Any `Mask`, also with a band, `seqs` or the score options above": lambda: [
        FEW | SINKS | SINK_LOGITS | PADDED | {"sm_margin": 8, "softcap": 30.0},
        pattern("noise") | SCORES,
        *map(pattern, ("eviction", "noise", "dilated")),
    ],
    "A `score_mod`": lambda: [{"score_mod": lambda score, b, h, q, k: score + q % 3}],
    "Head size over 256, up to 512": lambda: [{"d": 512}, {"d": 512, "dropout_p": 0.1}],
    "A bias beside both dropout and `deterministic=True`": lambda: [
        {"bias": SCORES["bias"].bfloat16(), "dropout_p": 0.1, "deterministic": True}
    ],
    "fp32": lambda: [FEW | {"dtype": torch.float32}],
    "fp64": lambda: [{"dtype": torch.float64}],
}


NOT_ON_SM90 = {
    "A bias beside both dropout and `deterministic=True`": "cudnn",
    "fp32": "torch",
    "fp64": "reference",
}


@pytest.mark.parametrize("row", CALLS)
def test_row(row, device, all_engines):
    for options in CALLS[row]():
        shape = {name: options.pop(name) for name in options.keys() & ("d", "dtype")}
        tensors = small("cpu", b=1, s=S, grad=True, **shape)
        if isinstance(options.get("seqs"), ca.Packed):
            tensors = [x[0] for x in tensors]
        answer = ca.explain(
            ca.describe(*tensors, **options), target="h100" if device == "cpu" else None
        )
        assert answer.forward.engine == answer.backward.engine == NOT_ON_SM90.get(row, "sm90")
        assert (
            answer.backward.engine not in ("torch", "reference")
            or answer.backward.refusals["cudnn"]
        )


@pytest.mark.parametrize(
    ("name", "engine"),
    [
        *((x, "cudnn_intervals") for x in ("three_ranges", "dropped", "noise", "blocks")),
        ("eviction", "cudnn"),
    ],
)
def test_masks_without_our_kernels(name, engine):
    desc = ca.describe(*small("cpu", b=1, s=S, grad=True), **pattern(name))
    assert ca.explain(desc, target="h100").backward.engine == engine


@pytest.mark.parametrize(
    ("fields", "engine", "kernel"),
    [
        ({}, "sm90", "forward"),
        ({"s_q": 1}, "sm90", "serving"),
        ({"s_q": 200, "s_kv": 65536}, "sm90", "serving"),
        ({"s_q": 8, "mask_type": "padding_causal_bottom_right"}, "sm90", "serving"),
        ({"layout": "thd_thd_thd", "mask_type": "causal_bottom_right"}, "sm90", "serving"),
        ({"page_size": 16}, "sm90", "serving"),
        ({"kv_tensor_type": "e4m3"}, "sm90", "serving"),
        ({"tree_drafts": 8}, "sm90", "serving"),
        ({"d": 576, "d_v": 512}, "sm90", "serving"),
        (
            {"b": 4096, "h": 128, "hg": 1, "s_q": 65536, "layout": "thd_thd_thd", "flexible": True}
            | {"page_size": 16},
            "sm90",
            "serving",
        ),
        ({"page_size": 16, "d": 36}, "cudnn", ""),
        ({"s_q": 1, "bias_type": "post_scale_bias"}, "sm90", "serving"),
        ({"page_size": 16, "mask_b": 1}, "sm90", "serving"),
        ({"mask_b": 1}, "sm90", "forward"),
        ({"fwd_tensor_type": "e4m3"}, "sm90", "forward in eight bits"),
        ({"fwd_tensor_type": "e4m3", "s_q": 1}, "sm90", "serving forward in FP8"),
    ],
    ids=str,
)
def test_who_serves_inference(fields, engine, kernel, all_engines):
    sizes = {"b": 2, "h": 8, "s_q": 512, "s_kv": 1024, "d": 128, "is_training": False}
    desc = ca.FADescriptor(**sizes | fields)
    answer = ca.explain(desc, target="h100").forward
    assert answer.engine == engine and answer.kernel.startswith(kernel)
    assert desc.flexible or ca.explain(desc, target="a100").forward.engine in ("cudnn", "sm80")


@pytest.mark.parametrize("fields", [{"d": 192}, {"d": 128, "bias_type": "alibi"}], ids=str)
def test_long_rows_of_one_shape_run_on_sm90(fields, all_engines):
    desc = ca.FADescriptor(b=2, h=16, s_q=4096, s_kv=4096, mask_type="causal", **fields)
    answer = ca.explain(desc, target="h100")
    assert answer.forward.engine == answer.backward.engine == "sm90"
