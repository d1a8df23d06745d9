"""Small random models under "cudnn_attn", beside the same under the native backend."""

import copy
import pickle

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import cudnn_attn as ca
from cudnn_attn.compat import diffusers as adapter
from tests.support import formula
from tests.support.cases import FAST_ENGINES, small

diffusers = pytest.importorskip("diffusers")
dispatch = pytest.importorskip("diffusers.models.attention_dispatch")
adapter.register()


def flux():
    sizes = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 2, "in_channels": 8}
    sizes |= {"attention_head_dim": 64, "axes_dims_rope": (16, 24, 24)}
    model = diffusers.FluxTransformer2DModel(
        **sizes, joint_attention_dim=32, pooled_projection_dim=32
    )
    shapes = {"hidden_states": (2, 48, 8), "encoder_hidden_states": (2, 9, 32)}
    inputs = {n: torch.randn(s) for n, s in (shapes | {"pooled_projections": (2, 32)}).items()}
    inputs |= {"img_ids": torch.randint(8, (48, 3)).float(), "txt_ids": torch.zeros(9, 3)}
    return model, inputs | {"timestep": torch.tensor([0.5, 0.25])}


def wan():
    sizes = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 64, "ffn_dim": 64}
    model = diffusers.WanTransformer3DModel(**sizes, in_channels=4, out_channels=4, text_dim=32)
    shapes = {"hidden_states": (2, 4, 3, 8, 10), "encoder_hidden_states": (2, 9, 32)}
    return model, {n: torch.randn(s) for n, s in shapes.items()} | {
        "timestep": torch.tensor([5, 90])
    }


def masks(kind, device):
    """Over Flux's 57 tokens: ours, and the same for the native backend."""
    if kind == "mask":
        mask = ca.masks.documents([20, 37], device=device)
        return mask, mask.to_dense()
    keys = torch.arange(57, device=device) >= torch.tensor([[0], [4]], device=device)
    dense = (torch.rand(2, 1, 57, 57, device=device) < 0.5) | torch.eye(57, device=device).bool()
    return [{"keys": keys, "dense": dense}[kind]] * 2


def results(model, inputs, backend, dtype, device, mask=None):
    model = copy.deepcopy(model).bfloat16().to(device, dtype)
    model.set_attention_backend(backend)
    inputs = {
        name: x.bfloat16().to(device, dtype) if x.is_floating_point() else x.to(device)
        for name, x in inputs.items()
    }
    inputs |= {} if mask is None else {"joint_attention_kwargs": {"attention_mask": mask}}
    # A JIT-only cuDNN has no convolutions, and PyTorch's SDPA on it gives NaN under these masks.
    with torch.backends.cudnn.flags(enabled=False), sdpa_kernel(SDPBackend.MATH):
        out = model(**inputs).sample
        seed = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
        out.backward(seed.bfloat16().to(out))
    layers = [p.grad.flatten() for name, p in model.named_parameters() if ".to_" in name]
    return {"out": out, "dweights": torch.cat(layers)}


@pytest.mark.parametrize(
    ("make", "kind"), [(flux, None), (flux, "keys"), (flux, "dense"), (flux, "mask"), (wan, None)]
)
def test_a_model_trains_as_under_the_native_backend(make, kind, device):
    given, (ours, theirs) = make(), masks(kind, device) if kind else (None, None)
    got = results(*given, "cudnn_attn", torch.bfloat16, device, ours)
    engines = {record.engine for record in ca.cached_plans()}
    assert engines and engines <= (FAST_ENGINES if device == "cuda" else {"reference"})
    exact, rough = (
        results(*given, "native", dtype, device, theirs)
        for dtype in (torch.float64, torch.bfloat16)
    )
    for name in exact:
        formula.assert_close(name, got[name], exact[name], rough[name], torch.bfloat16)


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True},
        {"scale": 0.3, "attn_mask": torch.randn(2, 11)},
        {"attn_mask": torch.randn(7, 11)},
        {"attn_mask": torch.randn(2, 4, 1, 11)},
    ],
    ids=["causal", "keys", "rows", "heads"],
)
def test_each_argument_means_what_it_does_natively(options):
    given = small("cpu", s=7, s_kv=11, dtype=torch.float32)
    with dispatch.attention_backend("cudnn_attn"):
        got = dispatch.dispatch_attention_fn(*given, enable_gqa=True, **options)
    assert ca.cached_plans()
    torch.testing.assert_close(
        got, dispatch.dispatch_attention_fn(*given, enable_gqa=True, **options)
    )


def test_only_the_8bit_backend_quantises(device):
    q, k, v = small(device, s=200, hg=4)
    exact = dispatch.dispatch_attention_fn(q, k, v, backend="cudnn_attn")
    assert torch.equal(exact, ca.attention(q, k, v))
    rough = dispatch.dispatch_attention_fn(q, k, v, backend="cudnn_attn_8bit")
    assert torch.equal(rough, ca.attention(q, k, v, scales=ca.Scales()))
    assert 0 < (rough - exact).norm() < 0.06 * exact.norm()


def test_what_cannot_be_honoured_is_refused():
    given = small("cpu", hg=4)
    for name, options in (
        ("parallel_config", {"parallel_config": object()}),
        ("return_lse", {"attention_kwargs": {"return_lse": True}}),
    ):
        with pytest.raises(ca.InvalidInputError, match=f"^{name}: "):
            dispatch.dispatch_attention_fn(*given, backend="cudnn_attn", **options)


def test_a_model_is_pickled_and_compiled_with_its_backend():
    adapter.register()
    model, inputs = flux()
    model.set_attention_backend("cudnn_attn")
    torch.compiler.reset()
    compiled = torch.compile(pickle.loads(pickle.dumps(model)), fullgraph=True, backend="aot_eager")
    got = compiled(**inputs).sample
    assert ca.cached_plans()
    torch.testing.assert_close(got, model(**inputs).sample)
