import dataclasses
import pickle
import random

import numpy as np
import pytest
import torch

import cudnn_attn as ca
from tests.support.cases import small

BASE = {"b": 2, "h": 8, "s_q": 64, "s_kv": 96, "d": 32}
BIASED = BASE | {"bias_type": "post_scale_bias", "mask_type": "padding"}
FIELDS = [field.name for field in dataclasses.fields(ca.FADescriptor)]


def test_key_holds_every_field_in_the_fixed_order():
    assert " ".join(FIELDS[:19]) == (
        "b h hg s_q s_kv d bias_b bias_h attn_scale is_training dropout_probability layout"
        " mask_type window_size_left window_size_right deterministic bias_type fwd_tensor_type"
        " bwd_tensor_type"
    )
    key = ca.FADescriptor(**BASE).key()
    assert len(key) == len(FIELDS)
    assert key[:19] == (
        *(2, 8, 8, 64, 96, 32, 0, 0, 32**-0.5, True, 0.0, "bshd_bshd_bshd", "no_mask", -1, -1),
        *(False, "no_bias", "bfloat16", "bfloat16"),
    )


CHANGES = {
    "score_mod": "neg:float 0",
    "b": 3,
    "h": 16,
    "hg": 2,
    "s_q": 65,
    "s_kv": 97,
    "d": 64,
    "bias_b": 2,
    "bias_h": 1,
    "attn_scale": 0.5,
    "is_training": False,
    "dropout_probability": 0.1,
    "layout": "sbhd_sb2hd",
    "mask_type": "causal",
    "window_size_left": 0,
    "window_size_right": 0,
    "deterministic": True,
    "bias_type": "pre_scale_bias",
    "fwd_tensor_type": "fp16",
    "d_v": 16,
    "align": 3,
    "b_kv": 5,
    "engine": "cudnn",
    "bias_s_q": 1,
    "bias_tensor_type": "fp32",
    "bias_requires_grad": False,
    "q_strides": (32768, 512, 64, 1),
    "k_strides": (49152, 512, 64, 1),
    "v_strides": (49152, 512, 64, 1),
    "flexible": True,
    "sink_tokens": 4,
    "softcap": 30.0,
    "alibi_b": 2,
    "has_sink_logits": True,
    "sm_margin": 8,
    "mask_b": 2,
    "mask_h": 8,
    "mask_row_ranges": 1,
    "mask_key_edges": 2,
    "mask_causal": True,
    "batch_invariant": True,
    "has_max_scores": True,
    "bias_never_learns": True,
}


def test_every_field_tells_keys_apart_and_all_keys_sort():
    assert set(FIELDS) - set(CHANGES) == {
        *(
            "bwd_tensor_type",
            "tokens_q",
            "tokens_kv",
            "page_size",
            "kv_tensor_type",
            "out_tensor_type",
            "tree_drafts",
            "has_token_scales",
            "top_k",
            "top_k_h",
        )
    }
    changes = [{}, *({name: value} for name, value in CHANGES.items())]
    changes += [{"layout": "thd_thd_thd", name: 50} for name in ("tokens_q", "tokens_kv")]
    changes += [
        {"is_training": False} | change
        for change in ({"page_size": 8}, {"page_size": 16}, {"kv_tensor_type": "e4m3"})
    ]
    pool = {"is_training": False, "page_size": 12, "kv_tensor_type": "e4m3"}
    changes += [pool | {"has_token_scales": flag} for flag in (False, True)]
    changes += [{"fwd_tensor_type": "e4m3", "out_tensor_type": name} for name in ("bf16", "e4m3")]
    changes += [{"is_training": False, "mask_b": None, "tree_drafts": n} for n in (0, 4)]
    changes += [{"mask_b": None, "top_k": 9, "top_k_h": n} for n in (1, BIASED["h"])]
    descs = [ca.FADescriptor(**BIASED | {"mask_b": 1} | change) for change in changes]
    assert len(set(descs)) == len(descs)
    random.Random(0).shuffle(descs)
    assert [desc.key() for desc in sorted(descs)] == sorted(desc.key() for desc in descs)


def test_derived_fields_follow_a_replace():
    desc = ca.FADescriptor(**BASE)
    assert desc.hg is None and desc.attn_scale is None and desc.d_v is None
    wider = dataclasses.replace(desc, h=16, d=64)
    assert wider == ca.FADescriptor(**BASE | {"h": 16, "hg": 16, "d": 64, "attn_scale": 0.125})


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"mask_type": "CAUSAL"}, {"mask_type": ca.MaskType.CAUSAL, "window_size_right": 0}),
        ({"fwd_tensor_type": torch.float16}, {"fwd_tensor_type": "Half"}),
        ({"layout": "THD_T2HD"}, {"layout": ca.Layout.THD_T2HD, "mask_type": "padding"}),
        ({"window_size_left": 4}, {"window_size_left": np.int64(4), "align": "Bottom_Right"}),
        ({"align": "top_left"}, {"align": 0}),
        ({}, {"q_strides": [16384, 256, 32, 1]}),
    ],
)
def test_spellings_of_one_descriptor_are_equal(one, other):
    a, b = (ca.FADescriptor(**BASE | fields) for fields in (one, other))
    assert a == b and hash(a) == hash(b) and a <= b


def test_is_frozen_and_survives_pickle_and_repr():
    desc = ca.FADescriptor(**BIASED)
    with pytest.raises(dataclasses.FrozenInstanceError):
        desc.b = 3
    assert {pickle.loads(pickle.dumps(desc)), eval(repr(desc), vars(ca))} == {desc}


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"b": -1}, "b"),
        ({"b": None}, "b"),
        ({"h": 0}, "h"),
        ({"d": 1.5}, "d"),
        ({"s_q": True}, "s_q"),
        ({"hg": 3}, "hg"),
        ({"attn_scale": float("nan")}, "attn_scale"),
        ({"dropout_probability": 1.0}, "dropout_probability"),
        ({"is_training": "yes"}, "is_training"),
        ({"layout": "bshd"}, "layout"),
        ({"layout": "bs3hd"}, "s_kv"),
        ({"layout": "bshd_bs2hd", "d_v": 8}, "d_v"),
        ({"mask_type": "casual"}, "mask_type"),
        ({"window_size_left": -2}, "window_size_left"),
        ({"mask_type": "causal", "window_size_right": 3}, "window_size_right"),
        ({"mask_type": "causal", "align": "bottom_right"}, "align"),
        ({"mask_type": "causal_bottom_right", "align": 2}, "align"),
        ({"fwd_tensor_type": torch.int8}, "fwd_tensor_type"),
        ({"bwd_tensor_type": "fp16"}, "bwd_tensor_type"),
        ({"bias_h": 8}, "bias_h"),
        ({"bias_type": "post_scale_bias", "bias_h": 4}, "bias_h"),
        ({"tokens_q": 5}, "tokens_q"),
        ({"b_kv": 5}, "b_kv"),
        ({"q_strides": (1, 2)}, "q_strides"),
    ],
)
def test_bad_field_is_named(fields, name):
    with pytest.raises(ca.InvalidInputError, match=f"^{name}: expected"):
        ca.FADescriptor(**BASE | fields)


def test_describe_gives_the_descriptor_that_one_would_write():
    q, k, v = small("cpu", grad=True)
    written = ca.FADescriptor(b=2, h=4, hg=2, s_q=64, s_kv=64, d=64, mask_type="causal")
    assert ca.describe(q, k, v, causal=True) == written
    with torch.no_grad():
        assert not ca.describe(q, k, v).is_training
    assert ca.describe(q[:, 1:], k, v, causal=True).mask_type == "causal_bottom_right"


def test_self_attention_is_described_as_top_left():
    q, k, v = (x[0] for x in small("cpu"))
    cu = torch.tensor([0, 10, 64])
    for seqs, mask_type in (
        (ca.Packed(cu), "padding_causal"),
        (ca.Packed(cu, cu), "padding_causal"),
        (ca.Packed(cu, cu.clone()), "padding_causal_bottom_right"),
    ):
        assert ca.describe(q, k, v, causal=True, seqs=seqs).mask_type == mask_type
