"""Score and mask functions under `torch.compile`: one graph, which follows what they capture."""

import functools
import io
import math

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import cudnn_attn as ca
from tests.functions.test_tracing import EXPRESSIONS
from tests.support import score_mods
from tests.support.cases import CAUSAL, Case, Inputs, check_forward, packed, sample, small
from tests.support.graphs import backend_for, compiled

pytestmark = pytest.mark.usefixtures("fresh_compiler", "all_engines")
SAVED = [torch.ops.cudnn_attn.attend.default, torch.ops.cudnn_attn.attend.uncaptured]


def attend(inputs, leaves):
    return ca.attention(**inputs.arguments(leaves), return_lse=True)


def check(out, q, k, v, score_mod):
    check_forward(out, q, k, v, score_mod=lambda x, *place: score_mod(x, 0, *place))


def modified(q, k, v, score_mod):
    return ca.attention(q, k, v, score_mod=score_mod)


@pytest.mark.parametrize("name", sample(score_mods.ALL, 3))
def test_each_function_in_both_passes(name, device):
    inputs = Inputs(Case(score_mod=name, mask=CAUSAL, dlse=True), device)
    leaves = inputs.leaves()
    inputs.compare(inputs.differentiate(leaves, *compiled(attend, device)(inputs, leaves)))


@pytest.mark.thorough
@pytest.mark.parametrize(("backend", "dynamic"), [("eager", None), ("inductor", True)])
def test_on_other_backends(backend, dynamic, device):
    inputs = Inputs(packed([70, 130], mask=CAUSAL, score_mod="learned_buckets"), device)
    leaves, options = inputs.leaves(), inputs.options

    @torch.compile(fullgraph=True, backend=backend, dynamic=dynamic)
    def layer(q, k, v, table):
        score_mod = score_mods.learned_buckets(table)
        return ca.attention(q, k, v, score_mod=score_mod, **options, return_lse=True)

    inputs.compare(inputs.differentiate(leaves, *layer(**leaves)))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_new_numbers_and_tensors_count_and_need_no_new_graph(backend, device):
    (q, k, v), counter, counts = small(device), CompileCounterWithBackend(backend), []
    layer = torch.compile(modified, fullgraph=True, backend=counter)

    def function(cap, shift):
        table = torch.randn(4, 33, device=device)
        return lambda x, b, h, i, j: (
            cap * (x / cap).tanh()
            + table[h, (j - i + shift).clamp(-16, 16) + 16]
            + (cap - x) / shift
        )

    for numbers in ((0.5, 2), (0.75, 3), (3.0, 9), (1.25, 30), (0.5, 2)):
        check(layer(q, k, v, score_mod := function(*numbers)), q, k, v, score_mod)
        counts.append(counter.frame_count)
    assert len(set(counts[1:])) == 1  # the second call has made them symbols


@pytest.mark.thorough
@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)]
)
def test_a_number_that_shapes_the_program_is_guarded(backend, device):
    q, k, v = small(device)
    layer = torch.compile(modified, fullgraph=True, backend=backend)

    def function(size, power, slope, flag):
        def score_mod(x, b, h, i, j):
            x = x if flag else -x
            return torch.nn.functional.leaky_relu(x, slope) + (j // size % 2 + 0.5) ** power

        return score_mod

    for numbers in (
        *((2, 2, 0.1, True), (3, 3, 0.5, True), (5, 3, 0.5, True)),
        *((5, 2, 0.5, True), (5, 2, -2.0, True), (5, 2, -2.0, False)),
    ):
        check(layer(q, k, v, score_mod := function(*numbers)), q, k, v, score_mod)


@pytest.mark.thorough
@pytest.mark.exhaustive
def test_the_compilers_cache_keeps_no_number_of_a_checkpointed_function(device):
    q, k, v = small(device, grad=True)

    def model(score_mod):
        return checkpoint(lambda q: modified(q, k, v, score_mod), q, use_reentrant=False)

    def function(slope):
        return lambda x, b, h, i, j: torch.nn.functional.leaky_relu(x * 4, slope)

    for slope in (0.1, 0.9):
        torch.compiler.reset()
        layer = torch.compile(model, fullgraph=True, dynamic=True)
        check(layer(score_mod := function(slope)), q, k, v, score_mod)


def reflected(x, w, i, j):
    integers = 90 // (i + 1) + 90 % (j + 1) + (1 << j % 5) + (64 >> i % 5) + (5 & i | (6 ^ j))
    flags = (3 < i) ^ (20 >= j) ^ (True & (7 != i))  # noqa: SIM300
    return x + integers + flags + (2 - j) + 2.5 % w + 7.5 // w


def augmented(x, w, i, j):
    y, n = x.clone(), i + 1
    y += w
    y -= 2
    y *= x
    y /= w
    y **= 2
    n <<= 3
    n |= j
    n ^= 5
    n &= 255
    n >>= 1
    n //= 3
    n %= 7
    return x + y + n


IN_DYNAMO = {"reflected": reflected, "augmented": augmented} | EXPRESSIONS


@pytest.mark.parametrize("name", sample(IN_DYNAMO, 2))
def test_dynamo_keeps_the_meaning_of_each_operation(name):
    expression = IN_DYNAMO[name]
    table, scores = torch.rand(40) + 0.5, torch.randn(40, 40)
    i, j = torch.meshgrid(*[torch.arange(40)] * 2, indexing="ij")
    wanted = expression(scores, table[j], i, j)

    def is_near(b, h, q, k):
        error = expression(scores[q, k], table[k], q, k) - wanted[q, k]
        return error.abs() <= 1e-4 * (1 + wanted[q, k].abs())

    make = compiled(lambda: ca.masks.from_function(is_near, None, None, 40, 40), "cpu")
    assert make().to_dense().all()


def test_a_module_whose_parameter_alone_needs_a_gradient(device):
    inputs = Inputs(Case(score_mod="learned_positions"), device)

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.half_table, self.reach = torch.nn.Parameter(inputs.table / 2), 32

        def bias(self, score, b, h, q, k):
            return score + (self.half_table * 2)[h, (k - q).clamp(-self.reach, self.reach) + 32]

        def forward(self, q, k, v):
            return ca.attention(q, k, v, score_mod=self.bias)

    compiled(layer := Layer(), device)(inputs.q, inputs.k, inputs.v).backward(inputs.dout)
    inputs.compare({"dtable": layer.half_table.grad / 2})


@pytest.mark.thorough
def test_captured_tensors_with_no_axes(device):
    (q, k, v), tables = small(device), torch.randn(3, 64, device=device)
    row, factor = torch.tensor(0, device=device), torch.tensor(0.5)  # the second is on the CPU

    def score_mod(x, b, h, i, j):
        return x * factor + tables[row][j]

    layer = compiled(modified, device)
    for _ in range(2):
        check(layer(q, k, v, score_mod), q, k, v, score_mod)
        row.add_(2), factor.mul_(3)


@pytest.mark.thorough
def test_a_number_from_item(device):
    (q, k, v), reach = small(device), torch.tensor(5)

    def score_mod(x, b, h, i, j):
        return x + 2 * (i - j < reach.item())

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        layer = compiled(modified, device)
        for _ in range(2):
            check(layer(q, k, v, score_mod), q, k, v, score_mod)
            reach.add_(20)


def test_under_a_selective_checkpoint(device):
    inputs = Inputs(Case(score_mod="learned_positions"), device)
    context_fn = functools.partial(create_selective_checkpoint_contexts, SAVED)

    def layer(q, k, v, table):
        score_mod = score_mods.learned_positions(table * 1)
        return ca.attention(q.clone(), k, v, score_mod=score_mod, return_lse=True)

    def model(*leaves):
        return checkpoint(layer, *leaves, use_reentrant=False, context_fn=context_fn)

    leaves = inputs.leaves()
    inputs.compare(inputs.differentiate(leaves, *compiled(model, device)(*leaves.values())))
    assert ca.cache_info()[:2] == (0, 1)


@pytest.mark.thorough
def test_a_function_that_dynamo_cannot_trace_breaks_the_graph(device):
    (q, k, v), limit = small(device), torch.tensor(1.0, device=device)

    def score_mod(x, b, h, i, j):
        doubled = 2 * x
        return doubled if limit > 0 else doubled + j / 8

    layer = compiled(modified, device, fullgraph=False)
    for _ in range(2):
        check(layer(q, k, v, score_mod), q, k, v, score_mod)
        limit.neg_()


@pytest.mark.parametrize(
    ("message", "function"),
    [
        ("score_mod: cannot use the operation `lgamma`", lambda x, b, h, q, k: x.lgamma()),
        ("score_mod: cannot use a traced value in `if`", lambda x, b, h, q, k: x if q > k else -x),
        ("score_mod: cannot use .*in-place", lambda x, b, h, q, k: (x.add_(1), x)[1]),
        ("score_mod: expected a function", 5),
    ],
)
def test_what_is_wrong_is_named(message, function):
    with pytest.raises(Exception, match=message):
        compiled(modified, "cpu", fullgraph=False)(*small("cpu"), function)


def test_a_strict_export():
    inputs = Inputs(Case(score_mod="learned_positions"), "cpu")

    class Layer(torch.nn.Module):
        def forward(self, q, k, v, table):
            mask = ca.masks.from_function(lambda b, h, i, j: table[0, 0] < math.inf, 1, 1, 128, 128)
            return ca.attention(q, k, v, mask=mask, score_mod=score_mods.learned_positions(table))

    given = inputs.q, inputs.k, inputs.v, inputs.table
    program = torch.export.export(Layer(), tuple(2 * x for x in given), strict=True)
    torch.export.save(program, saved := io.BytesIO())
    inputs.compare({"out": torch.export.load(io.BytesIO(saved.getvalue())).module()(*given)})


def test_a_mask_function_follows_its_numbers_and_the_length(device):
    counter, counts = CompileCounterWithBackend(backend_for(device)), []

    @torch.compile(fullgraph=True, dynamic=True, backend=counter)
    def layer(q, k, v, weights, reach, least):
        def shows(b, h, i, j):
            return ((i - j).abs() < reach) & (weights[j] > least) | (i == j)

        length = q.shape[1]
        return ca.attention(q, k, v, mask=ca.masks.from_function(shows, 1, 1, length, length))

    for length, reach, least in ((150, 20, 0.25), (200, 90, 0.5), (170, 7, 0.125)):
        (q, k, v), weights = small(device, s=length), torch.rand(length, device=device)
        i = torch.arange(length, device=device)
        shown = ((i[:, None] - i).abs() < reach) & (weights > least) | (i[:, None] == i)
        check_forward(layer(q, k, v, weights, reach, least), q, k, v, shown=shown[None])
        counts.append(counter.frame_count)
    assert len(set(counts)) == 1


@pytest.mark.gpu
def test_reduce_overhead_replays_a_score_mod():
    @torch.compile(fullgraph=True, mode="reduce-overhead")
    def layer(q, k, v, table):
        score_mod = score_mods.learned_periods(table)
        return ca.attention(q, k, v, score_mod=score_mod, return_lse=True)

    torch._dynamo.utils.counters.clear()
    for _ in range(6):
        inputs = Inputs(Case(score_mod="learned_periods"), "cuda")
        torch.compiler.cudagraph_mark_step_begin()
        leaves = inputs.leaves()
        found = inputs.differentiate(leaves, *layer(**leaves))
        inputs.compare({name: x.detach().clone() for name, x in found.items()})
        del found
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    assert ca.cached_plans()[0].hits < 4  # the later steps were replays
