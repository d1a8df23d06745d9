"""Second derivatives raise, and `torch.func` works."""

import pytest
import torch
from torch.autograd import forward_ad, functional
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.flop_counter import FlopCounterMode

import cudnn_attn as ca
from cudnn_attn.compat import flash_attn, sdpa
from tests.support import formula
from tests.support.cases import small


def plain(q, k, v, **options):
    return torch.stack([formula.attend(*x, **options)[0] for x in zip(q, k, v, strict=True)])


class Layer(torch.nn.Module):
    def forward(self, x):
        return ca.attention(x, x, x)


def make(way, x):
    if way == "compiled":
        torch.compiler.reset()
        return torch.compile(Layer(), backend="eager", fullgraph=True)
    return {
        "eager": Layer,
        "exported": lambda: torch.export.export(Layer(), (x,)).module(),
        "flash_attn": lambda: lambda x: flash_attn.flash_attn_func(x, x, x),
        "sdpa": lambda: lambda x: sdpa.scaled_dot_product_attention(x, x, x),
    }[way]()


def penalty(loss, x):
    (gradient,) = torch.autograd.grad(loss(x.requires_grad_()), x, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), x)


SECOND = {
    "penalty": penalty,
    "hvp": lambda loss, x: functional.hvp(loss, x, torch.ones_like(x)),
    "jvp": lambda loss, x: functional.jvp(loss, x, torch.ones_like(x)),
}


@pytest.mark.parametrize("kind", SECOND)
@pytest.mark.parametrize("way", ["eager", "compiled", "exported", "flash_attn", "sdpa"])
def test_a_second_derivative_raises(way, kind, device):
    x = small(device, b=1, s=16, h=2)[0]
    attend = make(way, x)
    with pytest.raises(ca.UnsupportedError, match="second derivative"):
        SECOND[kind](lambda x: (x + attend(x)).square().sum(), x)


def test_a_second_derivative_raises_when_only_the_inputs_carry_it(device):
    x = small(device, b=1, s=16, h=2)[0]
    with pytest.raises(ca.UnsupportedError, match="second derivative"):
        penalty(lambda x: (x * x + ca.attention(x, x, x)).sum(), x)
    with pytest.raises(ca.UnsupportedError, match="second derivative"):
        first = torch.func.grad(lambda x: (x * x + ca.attention(x, x, x)).sum())
        torch.func.grad(lambda x: first(x).sum())(x.detach())


def test_a_second_derivative_through_a_compiled_backward_raises():
    torch.compiler.reset()
    attend = torch.compile(Layer(), backend="aot_eager", fullgraph=True)
    with pytest.raises(RuntimeError, match=r"double backward|create_graph"):
        penalty(lambda x: (x * x + attend(x)).sum(), small("cpu", b=1, s=16, h=2)[0])


def test_create_graph_alone_still_works(device):
    q, k, v = small(device, grad=True)
    out = ca.attention(q, k, v, deterministic=True).sum()
    recorded, usual = (
        torch.autograd.grad(out, q, create_graph=flag, retain_graph=True)[0]
        for flag in (True, False)
    )
    assert torch.equal(recorded, usual)


def test_forward_mode_raises_where_an_operator_would_drop_it(device):
    x = small(device, b=1, s=16, h=2)[0]
    attend = make("exported", x)
    with forward_ad.dual_level(), pytest.raises(ca.UnsupportedError, match="forward-mode"):
        attend(forward_ad.make_dual(x, torch.ones_like(x)))


def test_a_tangent_that_enters_the_backward_raises(device):
    q, k, v = small(device, grad=True)
    out = ca.attention(q, k, v)
    with forward_ad.dual_level(), pytest.raises(ca.UnsupportedError, match="second derivative"):
        torch.autograd.grad(out, q, forward_ad.make_dual(out.detach(), torch.ones_like(out)))


def test_padding_and_merging_carry_tangents(device):
    offset = ca.padding.offsets(torch.tensor([2, 1], device=device), 3, total=4)[0]
    x, tangent = torch.randn(2, 2, 3, 8, device=device)

    def there_and_back(x):
        return ca.padding.rebuild(ca.padding.remove(x, offset), offset, 2, 3)

    out, moved = torch.func.jvp(there_and_back, (x,), (tangent,))
    assert torch.equal(out, there_and_back(x)) and torch.equal(moved, there_and_back(tangent))
    gradient = torch.func.grad(lambda x: (there_and_back(x) * tangent).sum())(x)
    assert torch.equal(gradient, moved)
    a, b, tangent = small(device, hg=4)
    lse = torch.zeros(2, 4, 64, device=device)
    with forward_ad.dual_level():
        ca.merge_(a, lse.clone(), forward_ad.make_dual(b, tangent), lse)
        assert torch.equal(forward_ad.unpack_dual(a).tangent, tangent / 2)


@pytest.mark.parametrize("extra", ["none", "bias", "sink_logits", "seqs"])
@pytest.mark.parametrize("layout", ["bshd", "sbhd"])
def test_vmap_and_gradients_for_each_sample(layout, extra, device):
    q, k, v = small(device, b=16, s=16)
    many_q, many_v = (torch.stack([x, -x, x.flip(1)], 2) for x in (q, v))
    given = {
        "bias": torch.randn(1, 4, 16, 16, device=device).to(q.dtype),
        "sink_logits": torch.randn(4, device=device),
    }
    learned = {extra: given[extra]} if extra in given else {}
    seqs = ca.Padded(torch.arange(16, device=device)) if extra == "seqs" else None

    def loss(q, k, v, learned):
        out = ca.attention(q, k, v, causal=True, layout=layout, seqs=seqs, **learned)
        return out.float().square().sum(), out

    each = torch.func.grad(loss, (0, 1, 2, 3), has_aux=True)
    (*got, dlearned), outs = torch.vmap(each, (2, None, 2, None))(many_q, k, many_v, learned)
    for i in range(3):
        leaves = [x.detach().requires_grad_() for x in (many_q[:, :, i], k, many_v[:, :, i])]
        own = {name: x.detach().requires_grad_() for name, x in learned.items()}
        total, out = loss(*leaves, own)
        wanted = out, *torch.autograd.grad(total, [*leaves, *own.values()])
        for a, b in zip((outs, *got, *dlearned.values()), wanted, strict=True):
            assert (a[i] - b).norm() <= torch.finfo(q.dtype).eps * b.norm()


def test_autograd_through_vmap():
    q, k, v = (torch.stack([x, -x]).requires_grad_() for x in small("cpu", dtype=torch.float64))
    got, wanted = (
        torch.autograd.grad(f(q, k, v).square().sum(), (q, k, v))
        for f in (torch.vmap(ca.attention), torch.vmap(plain))
    )
    torch.testing.assert_close(got, wanted)


def test_flops_are_counted_as_for_sdpa(device):
    def count(attend, tensors):
        with FlopCounterMode(display=False) as counter:
            attend(*tensors).sum().backward()
        return counter.get_total_flops()

    tensors, scores = small(device, hg=4, s_kv=128, grad=True), 2 * 4 * 64 * 128
    assert count(ca.attention, tensors) == 2 * scores * 7 * 64
    if device == "cuda":
        by_head = [x.transpose(1, 2) for x in tensors]
        assert count(scaled_dot_product_attention, by_head) == 2 * scores * 7 * 64
    seqs = ca.Packed.from_lengths([10, 54], device=device)
    tokens = [x[0, :64] for x in tensors]
    counted = count(lambda *x: ca.attention(*x, seqs=seqs), tokens)
    assert counted == 2 * 4 * (10**2 + 54**2) * 7 * 64
