"""Whatever Inductor recomputes, a backward has its forward's dropout mask."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import cudnn_attn as ca
from tests.support.graphs import capture

pytestmark = pytest.mark.usefixtures("fresh_compiler")
exhaustive = pytest.mark.exhaustive


def two_layers(q, v, w):
    """With the zeros and identities of `operands`, each output is its layer's mask."""
    return [ca.attention(q, q, x, dropout_p=0.5) for x in (v, w)]


def operands(device):
    q = torch.zeros(1, 64, 2, 64, dtype=torch.bfloat16, device=device)
    eye = torch.eye(64, dtype=q.dtype, device=device)[None, :, None]
    return q, *(eye.repeat(1, 1, 2, 1).requires_grad_() for _ in range(2))


def masks_of_a_step(outs, values):
    torch.autograd.backward(outs, [v.detach() for v in values])
    for out, v in zip(outs, values, strict=True):
        assert torch.equal(v.grad != 0, out.transpose(1, 3) != 0)
        v.grad = None
    return [out != 0 for out in outs]


def assert_all_differ(masks):
    assert len(torch.stack(masks).flatten(1).byte().unique(dim=0)) == len(masks)


@pytest.mark.parametrize(
    "budget", [0.0, 1e-6, *(pytest.param(x, marks=exhaustive) for x in (0.5, 1.0))]
)
def test_under_a_memory_budget(budget, device, all_engines):
    (q, *values), layers = operands(device), torch.compile(two_layers, fullgraph=True)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        layers(q, *values)
        torch.manual_seed(1)
        pending = [layers(q, *values) for _ in range(2)]
        masks = [mask for outs in pending for mask in masks_of_a_step(outs, values)]
        assert_all_differ(masks)
        torch.manual_seed(1)
        assert torch.equal(layers(q, *values)[0] != 0, masks[0])
        masks_of_a_step(checkpoint(layers, q, *values, use_reentrant=False), values)
        outs = checkpoint(lambda *x: tuple(layers(*x)), q, *values, use_reentrant=True)
        masks_of_a_step(outs, values)


@exhaustive
@pytest.mark.parametrize("budget", [0.0, 0.5, 1.0])
def test_in_a_compiled_checkpoint(budget, device, all_engines):
    q, *values = operands(device)
    layers = torch.compile(
        lambda *x: checkpoint(two_layers, *x, use_reentrant=False), fullgraph=True
    )
    with torch._functorch.config.patch(activation_memory_budget=budget):
        assert_all_differ(
            [x for _ in range(2) for x in masks_of_a_step(layers(q, *values), values)]
        )


@exhaustive
def test_under_the_budget_of_a_region(device, all_engines):
    if not hasattr(torch.autograd.graph, "region_activation_memory_budget"):
        pytest.skip("this PyTorch has no budgets for regions")

    @torch.compile(fullgraph=True)
    def layers(*x):
        with torch.autograd.graph.region_activation_memory_budget(0.0):
            return two_layers(*x)

    q, *values = operands(device)
    assert_all_differ(masks_of_a_step(layers(q, *values), values))


@pytest.mark.gpu
@pytest.mark.parametrize("budget", [0.0, 1.0])
def test_with_reduce_overhead(budget, all_engines):
    (q, *values), masks = operands("cuda"), []
    layers = torch.compile(two_layers, fullgraph=True, mode="reduce-overhead")
    with torch._functorch.config.patch(activation_memory_budget=budget):
        for _ in range(4):
            torch.compiler.cudagraph_mark_step_begin()
            masks += masks_of_a_step(layers(q, *values), values)
    assert_all_differ(masks)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_capture_cannot_bake_in_a_draw_of_the_cpu(all_engines):
    given, layers = operands("cuda"), torch.compile(two_layers, fullgraph=True)
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        layers(*given)
        with pytest.raises(ca.InvalidInputError, match=r"^rng: .*activation_memory_budget"):
            capture(lambda: layers(*given), warm_up=False)
