"""Flexible plans give the right results, and few of them serve any run of shapes."""

import random
import threading

import pytest
import torch

import cudnn_attn as ca
from tests.api import test_attention as base
from tests.support import workaround_cases
from tests.support.cases import (
    CAUSAL,
    Case,
    Inputs,
    check,
    check_forward,
    packed,
    padded,
    poison,
    sample,
    small,
)

FEATURES = """d_192_128 decode left_padding padded_bhsd padded_sbhd padded_two_sided used
many_sequences bias_one_row bias_offset_causal bias_padded bias_packed bias_packed_cross dlse_packed
negative_logits_causal"""
CASES = {name: base.FEATURES[name] for name in FEATURES.split()} | {
    name: workaround_cases.CASES[name]
    for name in ("any_length", "odd_head_size", "odd_strides", "shared_keys", "idle_rows")
}
CASES |= {
    "fused": Case(s_q=77, hg=4, layout="bs3hd", mask=CAUSAL),
    "packed_fused": packed([70, 130, 9], layout="thd_th2d", mask=CAUSAL),
    "window": Case(s_q=77, mask={"window": (20, 0)}),
    "padded_keys": padded(None, [32, 64], s_q=30, s_kv=128, mask=CAUSAL),
}


@pytest.mark.parametrize("name", sample(CASES, every=3))
def test_feature_on_a_flexible_plan(name, device, flexible_only):
    check(CASES[name], device)
    assert all(record.descriptor.flexible for record in ca.cached_plans())


@pytest.mark.parametrize("seed", sample(range(100, 112), 3))
def test_random_combination_on_a_flexible_plan(seed, device, flexible_only):
    check(base.random_case(seed), device)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["dense", "padded", "packed"])
def test_changing_batches_take_few_builds(kind, device):
    draw = random.Random(0)
    for _ in range(30):
        lengths = [draw.randint(2, 300) for _ in range(draw.randint(1, 16))]
        fields = {"h": 2, "hg": 1, "mask": CAUSAL}
        case = {
            "dense": Case(b=len(lengths), s_q=lengths[0], **fields),
            "padded": padded(lengths, s_q=max(lengths), **fields),
            "packed": packed(lengths, **fields),
        }[kind]
        inputs = Inputs(case, device)
        inputs.compare(inputs.run())
    assert ca.cache_info().builds <= 12
    assert sum(not record.descriptor.flexible for record in ca.cached_plans()) == 2 * 3


@pytest.mark.parametrize(
    ("device", "dropout_p"),
    [("cpu", 0.0), *(pytest.param("cuda", p, marks=pytest.mark.gpu) for p in (0.0, 0.25))],
)
def test_a_budget_of_tokens_with_a_key_mask_takes_few_builds(device, dropout_p):
    builds = []
    for length in range(65, 128, 4):
        fields = {"bias": "b", "bias_grad": False, "hidden_rows": True, "dropout_p": dropout_p}
        inputs = Inputs(Case(b=1024 // length, h=2, hg=1, s_q=length, **fields), device)
        inputs.compare(inputs.run())
        builds.append(ca.cache_info().builds)
    assert builds[-1] - builds[3] <= 3


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("layout", "window", "concatenated"),
    [("bshd", None, False), ("bhsd", None, True), ("bhsd", (100, 0), False), ("sbhd", None, True)],
)
def test_a_growing_cache_takes_few_builds(layout, window, concatenated, device):
    q, k, v = small(device, b=3, s=1, h=8, d=128, s_kv=4096)
    axes = ["bshd".index(axis) for axis in layout]
    back = [layout.index(axis) for axis in "bshd"]
    laid_out = [x.permute(axes).contiguous() for x in (q, k, v)]
    for length in [*range(1, 12), *range(12, 4096, 127), 4096]:
        cache = [x.narrow(layout.index("s"), 0, length) for x in laid_out[1:]]
        if concatenated:
            cache = [x.contiguous() for x in cache]
        else:  # with NaN beyond the length
            cache = [
                torch.full_like(whole, torch.nan).narrow(layout.index("s"), 0, length).copy_(x)
                for whole, x in zip(laid_out[1:], cache, strict=True)
            ]
        with poison():
            out = ca.attention(laid_out[0], *cache, causal=True, window=window, layout=layout)
        check_forward(out.permute(back), q, k[:, :length], v[:, :length], window=window)
    assert ca.cache_info().builds <= 12


@pytest.mark.parametrize(("s_q", "s_kv"), [(1, 4333), (3, 333), (20, 2100)])
def test_a_step_over_a_head_major_cache(s_q, s_kv, device, flexible_only):
    check(
        Case(b=3, s_q=s_q, s_kv=s_kv, mask=CAUSAL, layout="bhsd_bhsd_bhsd", inference=True), device
    )


@pytest.mark.parametrize("b", [1, 3, 4])
def test_decode_takes_any_strides_and_gives_the_lse(b, device, flexible_only):
    for length in (1, 2, 300, 301):
        inputs = Inputs(Case(b=b, s_q=1, s_kv=length, d_v=32, mask={"window": (200, 0)}), device)
        if length == 301:
            inputs.q = torch.cat([inputs.q] * 2, -1)[..., :64]
            inputs.k = inputs.k.mT.contiguous().mT
            inputs.v = inputs.v[:, :, :1].expand_as(inputs.v)
        for _ in range(2):
            with poison():
                got = ca.attention(inputs.q, inputs.k, inputs.v, window=(200, 0), return_lse=True)
            inputs.compare(dict(zip(("out", "lse"), got, strict=True)))


@pytest.mark.gpu
def test_decode_reaches_keys_past_two_to_the_31(flexible_only, much_memory):
    q, k, _ = small("cuda", s=1, s_kv=500)
    far = torch.empty_strided(k.shape, (2**31 + 128, *k.stride()[1:]), dtype=k.dtype, device="cuda")
    check_forward(ca.attention(q, far.copy_(k), far), q, k, k)


def test_fixed_shapes_stay_exact_and_warmed_ones_are_used(device):
    def exact_hits():
        return sum(r.hits for r in ca.cached_plans() if not r.descriptor.flexible)

    for length in (64, 65, 66, 67, 68, 64):
        ca.attention(*small(device, s=length))
    assert exact_hits() == 1 and ca.cache_info().size == 4
    inputs = small(device, s=68)
    (plan,) = ca.warm(ca.describe(*inputs), device=device)
    assert not plan.descriptor.flexible
    check_forward(ca.attention(*inputs), *inputs)
    assert exact_hits() == 2


@pytest.mark.gpu
def test_plans_stay_exact_where_cudnn_refuses_the_flexible_one(lenient, flexible_only):
    ca.attention(*small("cuda", d=320, grad=True))
    assert not ca.cached_plans()[0].descriptor.flexible


def test_saved_flexible_plans_serve_the_next_program_from_its_first_call(device, tmp_path):
    for length in range(60, 66):
        ca.attention(*small(device, s=length, grad=True)).sum().backward()
    ca.save_descriptors(tmp_path / "plans.toml")
    ca.clear_cache()
    ca.warm(ca.load_descriptors(tmp_path / "plans.toml"), device=device)
    before = ca.cache_info()
    ca.attention(*small(device, b=3, s=99, grad=True)).sum().backward()
    assert ca.cache_info()[1:] == before[1:]


def test_a_flexible_descriptor_written_out(device):
    fields = {"h": 4, "hg": 2, "d": 64, "mask_type": "causal_bottom_right", "flexible": True}
    plan = ca.plan_manager().get(ca.FADescriptor(b=4, s_q=256, s_kv=512, **fields), device)
    for b, s, s_kv in ((4, 256, 512), (1, 1, 7), (3, 90, 40)):
        q, k, v = small(device, b, s, s_kv=s_kv)
        k = torch.cat([k, k], -1)[..., :64]
        check_forward(plan.forward(q, k, v)[0], q, k, v, causal=True)


def test_threads_that_come_and_go_leave_nothing(each_engine):
    device, right = each_engine.device, []

    def work(lengths):
        for length in lengths:
            q, k, v = (x[0] for x in small(device, b=1, s=length))
            out = ca.attention(q, k, v, seqs=ca.Packed.from_lengths([length], device=device))
            check_forward(out[None], q[None], k[None], v[None])
            right.append(length)

    for wave in (0, 4):
        shares = [range(2 + wave + i, 82, 8) for i in range(4)]
        threads = [threading.Thread(target=work, args=(share,)) for share in shares]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert ca.cache_info(all_threads=True).size == 0
    assert sorted(right) == list(range(2, 82))


def test_a_plan_with_no_room_lends_no_forward(device):
    sizes = {"b": 2, "h": 4, "hg": 2, "s_q": 64, "s_kv": 64, "d": 64, "flexible": True}
    ca.plan_manager().get(ca.FADescriptor(**sizes, tokens_q=0), device)
    q, k, v = small(device)
    out, _ = ca.plan_manager().get(ca.FADescriptor(**sizes), device).forward(q, k, v)
    check_forward(out, q, k, v)


def test_plan_for_gives_the_plans_of_attention():
    plans = [ca.plan_for(*small("cpu", s=s), causal=True) for s in (8, 9, 10, 11, 12)]
    assert [plan.descriptor.flexible for plan in plans] == [False] * 3 + [True] * 2
    assert plans[3] is plans[4]
    tensors = small("cpu", s=13, grad=True)
    assert torch.equal(plans[4].forward(*tensors)[0], ca.attention(*tensors, causal=True))
    assert ca.cache_info().size == 4
    with pytest.raises(TypeError, match="casual"):
        ca.plan_for(*tensors, casual=True)
