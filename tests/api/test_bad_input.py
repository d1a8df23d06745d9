"""Bad input raises an error that names the argument, before anything is built or written."""

import dataclasses

import pytest
import torch

import cudnn_attn as ca
from tests.support.cases import small

Q, K, V = small("cpu")
LENS, CU = torch.tensor([64, 10]), torch.tensor([0, 10, 64])
PACKED = {"q": Q[0], "k": K[0], "v": V[0], "seqs": ca.Packed(CU)}
DESC = ca.FADescriptor(b=2, h=4, hg=2, s_q=64, s_kv=64, d=64)


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"q": Q[0]}, "q"),
        ({"q": Q.tolist()}, "q"),
        ({"q": Q.int()}, "q"),
        ({"q": Q.to_sparse()}, "q"),
        ({"k": K.half()}, "k"),
        ({"k": K.to("meta")}, "k"),
        ({"k": K[..., :32]}, "k"),
        ({"k": K[:1], "v": V[:1]}, "k"),
        ({"q": Q[:, :, :3]}, "k"),
        ({"v": V[:, :9]}, "v"),
        ({"causal": "yes"}, "causal"),
        ({"window": 5}, "window"),
        ({"window": (-1, 0)}, r"window\[0\]"),
        ({"window": [3, 0.5]}, r"window\[1\]"),
        ({"align": "left"}, "align"),
        ({"scale": float("inf")}, "scale"),
        ({"scale": torch.tensor(1.0)}, "scale"),
        ({"dropout_p": 1.0}, "dropout_p"),
        ({"dropout_p": 0.1, "rng": torch.zeros(2)}, "rng"),
        ({"layout": "hbsd"}, "layout"),
        ({"return_lse": None}, "return_lse"),
        ({"bias": torch.zeros(64, 64)}, "bias"),
        ({"bias": torch.zeros(1, 2, 64, 64)}, "bias"),
        ({"bias": torch.zeros(1, 1, 64, 1)}, "bias"),
        ({"bias": torch.zeros(1, 1, 64, 64, dtype=torch.bool)}, "bias"),
        ({"seqs": LENS}, "seqs"),
        ({"seqs": ca.Padded(LENS[:1])}, "seqs.lens_q"),
        ({"seqs": ca.Padded(LENS.to("meta"))}, "seqs.lens_q"),
        ({"seqs": ca.Packed(CU)}, "q"),
        (PACKED | {"layout": "bhsd"}, "layout"),
        (PACKED | {"seqs": ca.Packed(CU, max_len_q=54), "bias": torch.zeros(1, 1, 9, 9)}, "bias"),
    ],
)
def test_attention(changes, name):
    ca.attention(Q, K, V)  # a good call first, so that no shortcut for repeats lets a bad one by
    for function in (ca.attention, ca.describe):
        with pytest.raises(ca.InvalidInputError, match=f"^{name}: expected .* got "):
            function(**{"q": Q, "k": K, "v": V} | changes)
    assert ca.cache_info().builds == 1


@pytest.mark.parametrize(
    ("fields", "changes", "name"),
    [
        ({}, {"q": Q[:, :32]}, "q"),
        ({}, {"q": Q.half()}, "q"),
        ({}, {"k": K.to("meta")}, "k"),
        ({}, {"v": torch.cat([V, V], -1)[..., :64]}, "v"),
        ({}, {"seqs": ca.Padded(LENS)}, "seqs"),
        ({}, {"bias": torch.zeros(1, 4, 64, 64)}, "bias"),
        ({}, {"rng": LENS}, "rng"),
        ({}, {"lse": torch.zeros(2, 64, 4)}, "lse"),
        ({}, {"lse": torch.zeros(1).expand(2, 4, 64)}, "lse"),
        ({"mask_type": "padding"}, {}, "seqs"),
        ({"mask_type": "padding"}, {"seqs": ca.Packed(CU)}, "seqs"),
        ({"mask_type": "padding"}, {"seqs": ca.Padded(kv_batch_index=LENS)}, "seqs.kv_batch_index"),
        ({"dropout_probability": 0.1}, {}, "rng"),
        ({"bias_type": "post_scale_bias"}, {"bias": torch.zeros(1, 4, 64, 64)}, "bias"),
        ({"layout": "thd_thd_thd", "tokens_q": 63}, PACKED, "q"),
        ({"layout": "thd_thd_thd", "b": 1}, PACKED, "seqs.cu_seqlens_q"),
        (
            {"layout": "thd_thd_thd", "s_q": 32},
            PACKED | {"seqs": ca.Packed(CU, max_len_q=54)},
            "seqs.max_len_q",
        ),
        ({"flexible": True, "s_kv": 63}, {}, "k"),
        ({"flexible": True, "tokens_q": 127}, {}, "q"),
        ({"flexible": True}, {"q": Q[:1]}, "k"),
    ],
)
def test_plan_forward(fields, changes, name):
    plan = ca.plan_manager().get(dataclasses.replace(DESC, **fields), "cpu")
    arguments = {"q": Q, "k": K, "v": V} | changes
    out = torch.full_like(arguments["q"], 7)
    with pytest.raises(ca.InvalidInputError, match=f"^{name}: expected .* got "):
        plan.forward(**arguments, out=out)
    assert (out == 7).all()


def test_plan_backward():
    plan = ca.plan_manager().get(DESC, "cpu")
    out, lse = plan.forward(Q, K, V)
    good, shared = {"dout": out, "q": Q, "k": K, "v": V, "out": out, "lse": lse}, K.clone()
    for changes, name in (
        ({"dout": out.float()}, "dout"),
        ({"lse": None}, "lse"),
        ({"dlse": lse[0]}, "dlse"),
        ({"dbias": lse}, "dbias"),
        ({"dk": shared, "dv": shared}, "dv"),
    ):
        with pytest.raises(ca.InvalidInputError, match=f"^{name}: "):
            plan.backward(**good | changes)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: ca.Padded([1, 2]), "lens_q"),
        (lambda: ca.Padded(LENS.float()), "lens_q"),
        (lambda: ca.Padded(LENS, CU), "lens_kv"),
        (lambda: ca.Packed(None), "cu_seqlens_q"),
        (lambda: ca.Packed(CU[:0]), "cu_seqlens_q"),
        (lambda: ca.Packed(CU, used_q=CU), "used_q"),
        (lambda: ca.Packed(CU, max_len_kv=-1), "max_len_kv"),
        (lambda: ca.Packed.from_lengths([3, -1]), r"lengths\[1\]"),
        (lambda: ca.plan_manager().get("causal"), "desc"),
        (lambda: ca.plan_manager().get(DESC, "cuda:99"), "device"),
        (lambda: ca.plan_manager().handle("cpu"), "device"),
        (lambda: ca.set_cache_capacity(-1), "n"),
        (lambda: ca.warm([DESC, "model.toml"]), r"descs\[1\]"),
        (lambda: ca.merge(Q, torch.zeros(2, 64, 4), Q, torch.zeros(2, 4, 64)), "lse_a"),
        (lambda: ca.merge(Q, torch.zeros(2, 4, 64), K, torch.zeros(2, 4, 64)), "out_b"),
    ],
)
def test_the_rest(call, name):
    with pytest.raises(ca.InvalidInputError, match=f"^{name}: ") as caught:
        call()
    assert isinstance(caught.value, ValueError) and isinstance(caught.value, ca.AttentionError)
    assert ca.cache_info().builds == 0
