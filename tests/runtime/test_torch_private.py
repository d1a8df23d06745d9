"""Each private name of PyTorch does what the library takes it to. CI runs this on every stack."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from cudnn_attn.runtime import torch_private as private


def test_a_tensor_guard_tells_tensors_apart(device):
    def like(*shape, **options):
        return torch.zeros(shape, device=device, **options)

    other = like(5)
    fits = private.tensor_guard([like(2, 3, 4), other], [[None, 3, 4], [5]], [[None, 4, 1], [1]])
    assert fits(like(2, 3, 4), other) and fits(like(7, 6, 4)[:, :3], like(5))
    for unlike in (
        like(2, 4, 4),
        like(2, 3, 8)[..., :4],
        like(3, 4),
        like(2, 3, 4, dtype=torch.float16),
        like(2, 3, 4, requires_grad=True),
        torch._neg_view(like(2, 3, 4)),
        like(2, 3, 4).to("meta" if device == "cpu" else "cpu"),
        like(2, 3, 4).as_subclass(type("Own", (torch.Tensor,), {})),
        None,
    ):
        assert not fits(unlike, other)
    x = like(2, 3, 4)
    for mode in (torch.autocast(device, torch.bfloat16), FlopCounterMode(display=False)):
        with mode:
            assert not fits(x, other)
    assert not torch.vmap(lambda y: y + fits(x, other))(other).any()
    fits = private.tensor_guard([like(5), other], [[5], [5]], [[1], [1]])
    assert fits(other, like(5)) and not fits(other, other)


def test_a_bare_apply_makes_an_autograd_node():
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, gradient: 3 * gradient)

    x = torch.ones((), requires_grad=True)
    assert torch.autograd.grad(private.bare_apply(Twice)(x), x) == (3,)


def test_below_autograd_records_nothing():
    with private.below_autograd():
        assert not (2 * torch.ones(2, requires_grad=True)).requires_grad


def test_each_kind_of_tracer_is_seen():
    seen = []

    def note(x):
        seen.append(private.is_traced())
        return x + 1

    x = torch.ones(2)
    with FlopCounterMode(display=False):
        note(x)
    with forward_ad.dual_level():
        note(x)
    torch.vmap(note)(x), torch.compile(note, backend="eager")(x), note(x)
    assert seen == [True] * 4 + [False]


def test_dynamo_names_the_node_that_it_is_computing():
    seen = []

    @torch.compiler.allow_in_graph
    def note(x):
        seen.append(getattr(private.node_in_dynamo(), "target", None))
        return x + 1

    torch.compile(lambda x: note(x), backend="aot_eager", fullgraph=True)(torch.ones(2))
    assert seen[0] is note and set(seen[1:]) == {None}


def test_checkpointed_code_may_enter_a_mode():
    class Negating(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return -func(*args)

    def negated(x):
        with Negating():
            return x.exp()

    @torch.compile(backend="eager", fullgraph=True)
    def model(x):
        return checkpoint(lambda y: private.with_side_effects(negated, y), x, use_reentrant=False)

    assert model(torch.zeros(())) == -1


def test_a_mode_sees_what_a_core_operator_is_made_of():
    seen = []

    class Noting(private.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.overloadpacket.__name__)
            return func(*args, **kwargs or {})

    x = torch.tensor(-2.0)
    with Noting():
        found = private.decomposition_of(torch.ops.aten.leaky_relu.default)(x, 0.25)
    assert found == -0.5 and "where" in seen


def test_a_backward_and_the_profiler_are_seen():
    x, seen = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: seen.append((private.is_in_backward(), private.is_profiling())))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        (2 * x).backward()
    assert seen == [(True, True)] and not (private.is_in_backward() or private.is_profiling())


@pytest.mark.gpu
def test_the_quick_ways_to_a_gpu_agree_with_the_public_ones():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert private.current_stream(private.current_device()) == stream.cuda_stream
    before = torch.cuda.memory_allocated()
    x = private.empty_on_current_gpu((4, 256), (1, 4), torch.float16)
    assert (x.shape, x.stride(), x.dtype, x.device) == (
        (4, 256),
        (1, 4),
        torch.float16,
        stream.device,
    )
    assert torch.cuda.memory_allocated() - before == 2048
