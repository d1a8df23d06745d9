import dataclasses
import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import cudnn_attn as ca
from cudnn_attn.api import op_arguments
from cudnn_attn.api.call import checked_call
from tests.engines.test_native_masks import check_a_key_mask_beside_a_bias
from tests.support.cases import (
    CAUSAL,
    NATIVE,
    Case,
    Inputs,
    check_forward,
    packed,
    padded,
    sample,
    small,
)
from tests.support.graphs import backend_for, compiled
from tests.support.programs import code_blocks

pytestmark = pytest.mark.usefixtures("fresh_compiler")

CASES = {
    "dense": Case(mask={"window": (40, 0)}, layout="bhsd_bhsd_bhsd", scale=0.2, dlse=True),
    "padded": padded([128, 70], [100, 128], mask=CAUSAL, bias="hq"),
    "packed": packed([70, 130], mask=CAUSAL, dropout_p=0.2, maxima=True),
}
SCORE_CASES = {
    "scores": Case(
        softcap=1.7,
        alibi="usual",
        sink_logits=True,
        dlse=True,
        mask={"window": (40, 0), "sink_tokens": 4},
    ),
    "mask": padded([128, 70], pattern="one_range", sink_logits=True),
    "bool": Case(pattern="bool", pattern_axes="g", bias="hq"),
}


def run(function, inputs):
    leaves = inputs.leaves()
    return inputs.differentiate(leaves, *function(**leaves, **inputs.options, return_lse=True))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", sample(CASES | SCORE_CASES, len(CASES)))
def test_fullgraph(name, dynamic, each_engine):
    case = (CASES | SCORE_CASES)[name]
    if each_engine.name in NATIVE:  # they have no dropout
        case = dataclasses.replace(case, dropout_p=0.0)
    inputs = Inputs(case, each_engine.device)
    backend = "inductor" if dynamic else backend_for(each_engine.device)
    got = run(torch.compile(ca.attention, fullgraph=True, dynamic=dynamic, backend=backend), inputs)
    assert [record.direction for record in ca.cached_plans()] == ["forward", "backward"]
    assert ca.cached_plans() == ca.cached_plans(all_threads=True)
    inputs.compare(got)


@pytest.mark.parametrize("made_inside", [False, True])
def test_packed_batches_of_changing_size_compile_once(made_inside, each_engine):
    device = each_engine.device
    counter, counts = CompileCounterWithBackend(backend_for(device)), set()

    @torch.compile(fullgraph=True, dynamic=True, backend=counter)
    def layer(q, k, v, seqs, longest):
        seqs = ca.Packed(seqs, max_len_q=longest) if made_inside else seqs
        return ca.attention(q, k, v, causal=True, seqs=seqs, return_lse=True)

    for lengths in ([70, 130], [5, 9, 300], [33, 44, 55, 66, 77], [200, 17], [8] * 9):
        inputs = Inputs(packed(lengths, mask=CAUSAL, maxima=True), device)
        leaves, seqs = inputs.leaves(), inputs.seqs.cu_seqlens_q if made_inside else inputs.seqs
        inputs.compare(inputs.differentiate(leaves, *layer(*leaves.values(), seqs, max(lengths))))
        counts.add(counter.frame_count)
    assert len(counts) == 1


def test_a_compiled_checkpoint_with_merge_under_autocast(each_engine):
    device = each_engine.device
    inputs = Inputs(Case(), device)
    leaves = inputs.leaves(torch.float32)

    def layer(q, k, v):
        halves = zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)
        return ca.merge(*(x for half in halves for x in ca.attention(q, *half, return_lse=True)))

    def model(q, k, v):
        with torch.autocast(device, torch.bfloat16):
            return checkpoint(layer, q, k, v, use_reentrant=False)

    inputs.compare(inputs.differentiate(leaves, *compiled(model, device)(**leaves)))


def test_compiled_dropout_draws_anew(device):
    q, k, v = small(device)
    layer = torch.compile(lambda: ca.attention(q, k, v, dropout_p=0.5), fullgraph=True)
    assert not torch.equal(layer(), layer())


@pytest.mark.parametrize("make", [packed, padded])
def test_reduce_overhead_sees_new_lengths(make, each_gpu_engine):
    layer = torch.compile(ca.attention, fullgraph=True, mode="reduce-overhead")
    torch._dynamo.utils.counters.clear()
    for first in (64, 100, 1, 28, 127):
        inputs = Inputs(make([first, 128 - first], mask=CAUSAL), "cuda")
        torch.compiler.cudagraph_mark_step_begin()
        inputs.compare({name: x.detach().clone() for name, x in run(layer, inputs).items()})
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    assert ca.cached_plans()[0].hits < 4  # the later steps were replays


def test_reduce_overhead_inference_keeps_nothing_in_the_graphs_pool(flexible_only, each_gpu_engine):
    layer = torch.compile(ca.attention, fullgraph=True, mode="reduce-overhead")
    for s, options in [(1, {})] * 3 + [(64, {"deterministic": True})] * 3:
        q, k, v = small("cuda", s=s, s_kv=64)
        check_forward(layer(q, k, v, **options), q, k, v)


class Layer(torch.nn.Module):
    def forward(self, q, k, v, seqs):
        return ca.attention(q, k, v, causal=True, seqs=seqs, return_lse=True)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("make", [packed, padded])
def test_export_save_load_and_train_on_another_size(make, strict, device):
    traced, other = (Inputs(make(lens, mask=CAUSAL), device) for lens in ([70, 9], [5, 128, 60]))
    free = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(
        Layer(),
        (traced.q, traced.k, traced.v, traced.seqs),
        dynamic_shapes=(free, free, free, [free]),
        strict=strict,
    )
    program.example_inputs = None
    torch.export.save(program, saved := io.BytesIO())
    loaded, leaves = torch.export.load(io.BytesIO(saved.getvalue())).module(), other.leaves()
    other.compare(other.differentiate(leaves, *loaded(*leaves.values(), other.seqs)))


def test_an_exported_layer_keeps_its_mask():
    inputs = Inputs(Case(pattern="causal_gap", alibi="usual", sink_logits=True), "cpu")

    class Masked(torch.nn.Module):
        def forward(self, q, k, v, sink_logits):
            return ca.attention(q, k, v, sink_logits=sink_logits, **inputs.options, return_lse=True)

    leaves = inputs.leaves()
    torch.export.save(torch.export.export(Masked(), tuple(leaves.values())), saved := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(saved.getvalue())).module()
    inputs.compare(inputs.differentiate(leaves, *loaded(*leaves.values())))


@pytest.mark.parametrize("name", CASES)
def test_opcheck(name, device):
    inputs = Inputs(CASES[name], device)
    q, k, v, *bias = (x.detach().nan_to_num().requires_grad_() for x in inputs.leaves().values())
    given = inputs.options | {"bias": bias[0] if bias else None, "deterministic": True}
    encoded = op_arguments.encode(op_arguments.flatten(checked_call(q, k, v, given), True))
    results = torch.library.opcheck(torch.ops.cudnn_attn.attend.default, (q, k, v, *encoded))
    arguments = q.detach(), k.detach(), v.detach(), [x.detach() for x in encoded[0]], *encoded[1:]
    out, lse = torch.ops.cudnn_attn.attend(*arguments)
    backward, learned = torch.ops.cudnn_attn.attend_backward.default, "bias" * len(bias)
    results |= torch.library.opcheck(backward, (out, None, out, lse, *arguments, learned))
    assert set(results.values()) == {"SUCCESS"}


def test_other_tracers_see_the_operator(device):
    first, second = small(device), small(device)
    traced = make_fx(lambda *x: ca.attention(*x))(*first)
    check_forward(traced(*second), *second)
    assert ca.attention(*(x.to("meta") for x in first)).shape == first[0].shape


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("has_mask", [False, True])
def test_the_docs_save_list_keeps_a_checkpoint_from_running_it_again(has_mask, is_compiled, device):
    (code,) = (block for block in code_blocks("docs/compile.md") if "context_fn" in block)
    exec(code, names := {"torch": torch})
    inputs = Inputs(Case(pattern="causal_gap" if has_mask else None), device)

    def model(q, k, v):
        def layer(q):
            return ca.attention(q.clone(), k, v, **inputs.options, return_lse=True)

        return checkpoint(layer, q, use_reentrant=False, context_fn=names["context_fn"])

    inputs.compare(
        run(
            lambda q, k, v, **_: (compiled(model, device) if is_compiled else model)(q, k, v),
            inputs,
        )
    )
    assert ca.cache_info()[:2] == (0, 1)


def test_the_operator_holds_only_what_the_call_has():
    traced = make_fx(lambda *x: ca.attention(*x, causal=True, window=(9, 0)))(*small("cpu"))
    (node,) = traced.graph.find_nodes(
        op="call_function", target=torch.ops.cudnn_attn.attend.default
    )
    assert node.args[3:] == ([], [9, 0], "{'causal': True, 'integers': 'left right'}")


def test_a_float_that_the_compiler_holds_as_a_symbol():
    layer, (q, k, v) = (
        torch.compile(ca.attention, fullgraph=True, dynamic=True, backend="aot_eager"),
        small("cpu"),
    )
    for scale in (0.1, 0.3, 0.1):
        check_forward(layer(q, k, v, scale=scale), q, k, v, scale=scale)


def test_a_tensor_subclass_sees_the_operator(device):
    first, second = small(device), small(device)
    ca.attention(*first)
    out = ca.attention(*map(TwoTensor, first, second))
    check_forward(out.a, *first)
    check_forward(out.b, *second)


def test_a_key_mask_stays_apart_from_a_bias(all_engines, fresh_compiler):
    check_a_key_mask_beside_a_bias(None, "cpu", torch.compile(ca.attention, fullgraph=True))
