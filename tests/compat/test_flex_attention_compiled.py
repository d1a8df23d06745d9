"""The FlexAttention adapter under `torch.compile`, with a new `BlockMask` at each step."""

import functools

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.nn.attention import flex_attention as pytorch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import cudnn_attn as ca
from cudnn_attn.compat.flex_attention import create_block_mask, flex_attention
from tests.compat.test_flex_attention import BHSD, attend
from tests.support.cases import Case, Inputs, check_forward, small
from tests.support.graphs import backend_for, compiled

pytestmark = pytest.mark.usefixtures("fresh_compiler")
LENGTH, OPERATORS = 300, torch.ops.cudnn_attn


def batch(device, create=pytorch.create_block_mask, **options):
    """Inputs with documents of their own, and a `BlockMask` like torchtitan's."""
    inputs = Inputs(Case(s_q=LENGTH, layout=BHSD, **options), device)
    of = (torch.rand(2, LENGTH, device=device) < 0.005).cumsum(1)
    function = pytorch.and_masks(lambda b, h, q, k: k <= q, lambda b, h, q, k: of[b, q] == of[b, k])
    inputs.shown = pytorch.create_mask(function, 2, 1, LENGTH, LENGTH, device)
    return inputs, create(function, 2, None, LENGTH, LENGTH, device)


def layer(q, k, v, block_mask):
    request = pytorch.AuxRequest(lse=True)
    out, aux = flex_attention(q.clone(), k, v, None, block_mask, None, True, return_aux=request)
    return out, aux.lse


def checkpointed(*arguments):
    policy = functools.partial(create_selective_checkpoint_contexts, [OPERATORS.attend.default])
    return checkpoint(layer, *arguments, use_reentrant=False, context_fn=policy)


def step(model, inputs, block_mask):
    leaves = inputs.leaves()
    return inputs.differentiate(leaves, *model(*leaves.values(), block_mask))


@pytest.mark.parametrize(
    ("model", "backend"),
    [
        (layer, "aot_eager"),
        (checkpointed, "inductor"),
        pytest.param(layer, "inductor", marks=pytest.mark.exhaustive),
    ],
)
def test_a_new_block_mask_at_each_step_compiles_once(model, backend, device):
    counter = CompileCounterWithBackend(backend)
    model = torch.compile(model, fullgraph=True, backend=counter)
    for _ in range(3):
        inputs, block_mask = batch(device)
        inputs.compare(step(model, inputs, block_mask))
    assert counter.frame_count == 1
    assert ca.cache_info()[:2] == (2, 1)  # no forward has run twice


def test_a_selective_checkpoint_with_no_compiler(device):
    inputs, block_mask = batch(device)
    policy = functools.partial(create_selective_checkpoint_contexts, [OPERATORS.attend.uncaptured])
    model = functools.partial(checkpoint, layer, use_reentrant=False, context_fn=policy)
    inputs.compare(step(model, inputs, block_mask))
    assert ca.cache_info()[:2] == (0, 1)


def test_layers_share_one_conversion_and_cuda_graphs_may_hold_all():
    called = []

    def note(graph, _):
        called.extend(x.target for x in graph.graph.nodes if "cudnn_attn" in str(x.target))
        return graph

    def model(q, k, v, block_mask):
        return layer(layer(q, k, v, block_mask)[0], k, v, block_mask)

    backend = aot_autograd(fw_compiler=note, partition_fn=min_cut_rematerialization_partition)
    step(torch.compile(model, fullgraph=True, backend=backend), *batch("cpu"))
    wanted = [OPERATORS.mask_of_function, *[OPERATORS.attend] * 2, *[OPERATORS.attend_backward] * 2]
    assert called == [x.default for x in wanted]


def test_a_write_to_a_block_mask_counts(device):
    (q, k, v), limit = small(device, s=256), torch.tensor(200, device=device)
    counts = torch.ones((1, 1, 2), dtype=torch.int32, device=device)
    blocks = counts.new_tensor([[[[0, 1], [0, 1]]]])
    plain, limited = (
        pytorch.BlockMask.from_kv_blocks(counts, blocks, mask_mod=function)
        for function in (None, lambda b, h, q, k: k < limit)
    )
    model = compiled(attend, device)

    def check(mask, keys):
        check_forward(model(q, k, v, mask), q, k[:, :keys], v[:, :keys])

    check(plain, 128), check(limited, 128)
    counts.data.fill_(2)
    check(plain, 256), check(limited, 200)
    limit.data.fill_(150)
    check(limited, 150)


@pytest.mark.parametrize(
    ("function", "planes"),
    [
        (pytorch.and_masks(lambda b, h, q, k: k <= q), (1, 1)),
        (lambda b, h, q, k: k % 4 <= h, (1, 4)),
        (lambda b, h, q, k: k % 2 == b, (2, 1)),
    ],
)
def test_a_block_mask_that_broadcasts_gives_its_function_each_index(function, planes, device):
    block_mask = pytorch.create_block_mask(function, None, None, 100, 100, device)
    mask = compiled(lambda x: ca.masks.from_block_mask(x, 2, 4), device)(block_mask)
    assert torch.equal(mask.to_dense(), pytorch.create_mask(function, *planes, 100, 100, device))


def test_a_block_mask_made_in_the_graph_beside_a_score_mod(device):
    inputs, given = batch(device, score_mod="learned_positions")

    def model(leaves):
        block_mask = create_block_mask(given.mask_mod, 2, None, LENGTH, LENGTH, device)
        operands = map(leaves.get, "qkv")
        return flex_attention(*operands, inputs.score_mod(leaves), block_mask, None, True, True)

    leaves = inputs.leaves()
    inputs.compare(inputs.differentiate(leaves, *compiled(model, device)(leaves)))


@pytest.mark.thorough
@pytest.mark.exhaustive
def test_changing_lengths_compile_once(device):
    counter, counts = CompileCounterWithBackend(backend_for(device)), set()
    model = torch.compile(attend, fullgraph=True, dynamic=True, backend=counter)
    for length in (300, 420, 700):
        q, k, v = small(device, s=length)
        mask = create_block_mask(lambda b, h, q, k: k <= q, None, None, length, length, device)
        check_forward(model(q, k, v, mask), q, k, v, causal=True)
        counts.add(counter.frame_count)
    assert len(counts) == 1


@pytest.mark.gpu
def test_a_step_does_not_wait_for_the_gpu():
    model = torch.compile(layer, fullgraph=True)
    for mode in ("default", "default", "error"):
        inputs, block_mask = batch("cuda")
        torch.cuda.set_sync_debug_mode(mode)
        try:
            found = step(model, inputs, block_mask)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        inputs.compare(found)


@pytest.mark.gpu
@pytest.mark.parametrize("model", [layer, checkpointed])
def test_reduce_overhead_replays_with_each_steps_block_mask(model):
    model = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    torch._dynamo.utils.counters.clear()
    for _ in range(6):
        inputs, block_mask = batch("cuda", create_block_mask)
        torch.compiler.cudagraph_mark_step_begin()
        inputs.compare({n: x.detach().clone() for n, x in step(model, inputs, block_mask).items()})
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    assert ca.cached_plans()[0].hits < 4  # the later steps were replays
