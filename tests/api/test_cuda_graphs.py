import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import cudnn_attn as ca
from tests.support.cases import CAUSAL, Case, Inputs, check_forward, packed, padded, small
from tests.support.graphs import capture

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("flexible", [False, True])
@pytest.mark.parametrize("make", [packed, lambda lens, **f: padded(lens, s_q=1024, **f)])
def test_replay_sees_new_lengths_after_its_plan_has_gone(make, flexible, request, each_gpu_engine):
    if flexible:
        request.getfixturevalue("flexible_only")
    first, second = (Inputs(make(lens, mask=CAUSAL), "cuda") for lens in ([512, 512], [1000, 24]))
    graph, got = capture(first.run)
    ca.clear_cache(all_threads=True)
    gc.collect()
    ca.attention(*small("cuda", d=32))  # so that other code may take the place of what was freed
    for name in ("q", "k", "v", "dout"):
        getattr(first, name).copy_(getattr(second, name))
    torch.utils._pytree.tree_map(torch.Tensor.copy_, first.seqs, second.seqs)
    graph.replay()
    second.compare(got)


@pytest.mark.parametrize("case", [Case(s_q=90, d=48), packed([70, 130], d=48)])
def test_a_build_during_capture_works_even_on_a_new_thread(case, each_gpu_engine):
    inputs = Inputs(case, "cuda")
    torch.cuda.synchronize()
    with ThreadPoolExecutor(1) as thread:
        warm_up = each_gpu_engine.name == "torch"  # which builds nothing, but may start cuBLAS
        graph, got = thread.submit(capture, inputs.run, warm_up).result()
    graph.replay()
    inputs.compare(got)


def test_a_flexible_decode_step_replays(flexible_only, each_gpu_engine):
    q, k, v = small("cuda", b=3, s=1, s_kv=700)
    graph, out = capture(lambda: ca.attention(q, k, v))
    q.normal_()
    graph.replay()
    check_forward(out, q, k, v)


@pytest.mark.parametrize("engine", ["cudnn", "torch"])
def test_each_replay_draws_a_new_dropout_mask(engine, lenient):
    q, k, v = small("cuda")
    graph, out = capture(lambda: ca.attention(q, k, v, dropout_p=0.5, engine=engine))
    graph.replay()
    first = out.clone()
    graph.replay()
    assert out.isfinite().all() and not torch.equal(out, first)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_read_back_during_capture_says_what_to_pass():
    inputs = Inputs(packed([70, 130], deterministic=True), "cuda")
    with pytest.raises(ca.InvalidInputError, match="max_len_q"):
        capture(inputs.run)


@pytest.mark.parametrize("sm_margin", [0, pytest.param(8, marks=pytest.mark.thorough)])
def test_score_options_follow_their_tensors(sm_margin, each_gpu_engine):
    options = {"softcap": 1.7, "alibi": "bh", "sink_logits": True, "sm_margin": sm_margin}
    first, second = (
        Inputs(padded(*lens, mask={"window": (40, 0), "sink_tokens": 4}, **options), "cuda")
        for lens in (([128, 70], [100, 128]), ([5, 128], [128, 60]))
    )
    leaves = first.leaves()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = first.differentiate(leaves, *ca.attention(**leaves, **first.options, return_lse=True))
    for name in ("q", "k", "v", "dout", "slopes", "sink_logits"):
        getattr(first, name).copy_(getattr(second, name))
    first.seqs.lens_q.copy_(second.seqs.lens_q)
    first.seqs.lens_kv.copy_(second.seqs.lens_kv)
    graph.replay()
    second.compare(got)
