"""The mask itself. test_attention.py checks the results and gradients that follow from it."""

import dataclasses

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import cudnn_attn as ca
from cudnn_attn.kernels.dropout import DropoutParams, kept_weights
from tests.support.cases import Case, Inputs, packed, small
from tests.support.stubs import stubbed_launches


@pytest.mark.parametrize("case", [Case(), Case(s_q=100), packed([100, 100])])
def test_masks_have_the_rate_and_are_independent(case, device):
    inputs = Inputs(dataclasses.replace(case, dropout_p=0.3), device)
    masks = []
    for rng in ([1, 0], [2, 0], [1, 1], [1, 32]):
        inputs.rng = torch.tensor(rng, device=device)
        masks += [(factors != 0).flatten(1) for factors in inputs.dropout_factors()]
    masks = torch.cat(masks).double()  # one for each rng, sequence and head
    draws = masks.shape[1] / 4  # cuDNN shares each random number between four weights
    assert (masks.mean(1) - 0.7).abs().max() < 5 * (0.3 * 0.7 / draws) ** 0.5
    assert masks.corrcoef().fill_diagonal_(0).abs().max() < 5 / draws**0.5


@pytest.mark.parametrize("p", [0.1, 0.5, 0.7])
def test_no_draw_follows_from_another(p, device):
    """At any distance along the queries and the keys, in one head or across two."""
    rows = torch.arange(512, device=device) * torch.tensor([0, 1, 0], device=device)[:, None, None]
    kept = kept_weights(p, torch.tensor([7, 0], device=device), rows, 2, 512)[0]
    assert torch.equal(kept.cpu(), kept_weights(p, torch.tensor([7, 0]), rows.cpu(), 2, 512)[0])
    spectra = torch.fft.rfft2((kept.double() - (1 - p)) / (p * (1 - p)) ** 0.5)
    scores = torch.fft.irfft2(spectra * spectra[0].conj()) / 512  # standard normal, if so
    scores[0, 0, 0] = 0
    assert scores.abs().max() < 6


@pytest.mark.parametrize("p", [2**-16, 0.1, 0.484375, 0.49, 0.5, 0.51, 0.9, 0.99, 1 - 2**-16])
def test_the_share_of_all_draws_that_drop_is_p(p):
    params = DropoutParams.of(p, torch.zeros(2))
    draws = torch.arange(2**16).short().view(torch.float16)
    is_kept = (draws < draws[params.threshold & 0xFFFF]) ^ bool(params.flip)
    assert (~is_kept).sum() == round(p * 2**16)


def test_the_default_rng_follows_torchs_generator(device):
    q, k, v = small(device)
    outs = []
    for seed in (1, None, 1):
        if seed:
            torch.manual_seed(seed)
        outs.append(ca.attention(q, k, v, dropout_p=0.5))
    assert torch.equal(outs[0], outs[2]) and not torch.equal(outs[0], outs[1])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("case", [Case(s_q=100), packed([70, 130])])
def test_a_checkpointed_layer_draws_the_same_mask_again(case, reentrant, device):
    inputs = Inputs(dataclasses.replace(case, dropout_p=0.3), device)
    leaves = inputs.leaves()

    def layer(q, k, v):
        return ca.attention(q, k, v, **inputs.options | {"rng": None})

    torch.manual_seed(5)
    out = checkpoint(layer, *leaves.values(), use_reentrant=reentrant)
    out.backward(inputs.dout)
    torch.manual_seed(5)
    inputs.rng = torch.randint(2**62, (2,), device=device)
    inputs.compare({"out": out} | {f"d{name}": leaf.grad for name, leaf in leaves.items()})
    assert ca.cached_plans() == ca.cached_plans(all_threads=True)


@pytest.mark.parametrize("option", [{"dropout_p": 0.3}, {"deterministic": True}])
def test_the_plan_does_not_depend_on_history(option, device):
    q, k, v = small(device, s=100)
    options = option | {"rng": torch.tensor([1, 2], device=device)}
    first = ca.attention(q, k, v, **options)
    ca.clear_cache()
    for length in range(90, 96):
        ca.attention(*small(device, s=length), **options)
    assert torch.equal(ca.attention(q, k, v, **options), first)
    assert ca.describe(q, k, v, **options) in [record.descriptor for record in ca.cached_plans()]


@pytest.mark.gpu
def test_new_lengths_with_dropout_build_nothing():
    for length in range(130, 160):
        ca.attention(*small("cuda", s=length, grad=True), dropout_p=0.1).sum().backward()
    assert ca.cache_info().builds <= 2


@pytest.mark.parametrize(("target", "plans"), [("h100", 4), ("a100", 8)])
def test_new_lengths_share_a_plan_unless_cudnn_may_draw(target, plans, monkeypatch):
    with stubbed_launches(target):
        monkeypatch.setenv("CUDNN_ATTN_ENGINES", "sm90,sm80")
        for length in range(130, 138):
            ca.attention(*small("cpu", s=length, grad=True), dropout_p=0.1)
    assert ca.cache_info().size == plans
