"""The real engine and server on a GPU, beside vLLM's own backends."""

import contextlib
import hashlib
import importlib.util
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock

import cudnn_attn as ca
from benchmarks import vllm_engines as engines
from benchmarks import vllm_models
from benchmarks.vllm_engines import OURS, Engine, prompts_of
from benchmarks.vllm_models import MODELS
from cudnn_attn.runtime.jit import Kernel
from tests.support.vllm_plugin import environment_with_plugin

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.thorough,
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM"),
]

SIZES = [16, 64, 256, 512], [1, 8, 64]
OPTIONS = {
    "max_model_len": 4096,
    "max_num_batched_tokens": 1024,  # so longer prompts are prefilled in chunks
    "max_num_seqs": 64,
    "kv_cache_memory_bytes": 2**29,
    "compilation_config": engines.graphs(*SIZES),
    "kernel_config": {"enable_jit_warmup": False},  # the backend must not rely on vLLM's
}
LENGTHS, SHARED, MANY, NEW_TOKENS = [1, 2, 15, 16, 17, 100, 257, 700, 1500, 3000], 1100, 80, 16
FULL = {"compilation_config": engines.graphs(*SIZES, cudagraph_mode="FULL")}
FA4 = {"attention_config": {"flash_attn_version": 4}}  # the one that takes images, or d = 512
SPARSE = {"model_type": "deepseek_v32", "architectures": ["DeepseekV32ForCausalLM"]}
SPARSE |= {"index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}


@dataclass
class Case:
    """Only our backend and Triton's get the `features`, so an FP8 cache is held against bf16."""

    model: str
    features: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)
    images: tuple = ()


CASES = {
    "gemma3_images": Case("gemma3", options=FA4, images=((4, 67), (70, 90), (900, 1155))),
    "gemma4": Case("gemma4", options=FA4),
    "gpt_oss": Case("gpt_oss"),
    "deepseek": Case("deepseek"),
    "deepseek_fp8_full_graphs": Case("deepseek", {"kv_cache_dtype": "fp8"} | FULL),
    "deepseek_v32": Case("deepseek", options={"block_size": 64}, config=SPARSE),
    "deepseek_v32_fp8_rows": Case(
        "deepseek", {"kv_cache_dtype": "fp8_ds_mla"}, {"block_size": 64}, SPARSE
    ),
    "hybrid": Case("hybrid", options={"block_size": 528}),
    "gemma2": Case("gemma2"),
    "qwen3_full_graphs": Case("qwen3", FULL),
    "llama_ngram": Case(  # a model of few tokens repeats itself, so some drafts are right
        "llama",
        {"speculative_config": NGRAM | {"prompt_lookup_max": 2}, "disable_log_stats": False},
        config={"vocab_size": 64},
    ),
    "llama": Case("llama"),
    "llama_fp8": Case("llama", {"kv_cache_dtype": "fp8"}),
    "llama_fp8_per_token": Case("llama", {"kv_cache_dtype": "fp8_per_token_head"}),
}


@pytest.fixture(autouse=True)
def one_store(fresh_and_strict, shared_folder, monkeypatch):
    """The engines' processes compile each kernel once between them."""
    monkeypatch.setenv("CUDNN_ATTN_CACHE_DIR", str(shared_folder / "vllm_store"))


@contextlib.contextmanager
def noting_compiles():
    """Yields the kernels that are compiled, or loaded from the store."""
    noted, cubin = [], Kernel.cubin
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Kernel, "cubin", lambda x, sm: noted.append(x.entry) or cubin(x, sm))
        yield noted
    ca.synchronize()


def serve_waves(llm, images):
    """In the engine's process: prompts of many lengths, hits of a prefix, and a crowd."""
    config, found = llm.llm_engine.vllm_config, SimpleNamespace(results=[], cached=0, accepted=0)
    vocabulary = config.model_config.get_vocab_size()
    shared, *first = prompts_of([SHARED, *LENGTHS], 0, vocabulary)
    hits = [shared + x for x in prompts_of([1, 3, 9, 40, 200, 300, 600], 1, vocabulary)]
    crowd = prompts_of([1 + 7 * i % 120 for i in range(MANY)], 2, vocabulary)
    if images:
        engines.mark_images(llm, list(images))
    with noting_compiles() as found.compiled:
        for wave in ([shared, *first], hits, hits[1:2], crowd):
            if config.model_config.runner_type == "pooling":
                outputs = llm.embed([{"prompt_token_ids": x} for x in wave], use_tqdm=False)
                found.results += [x.outputs.embedding for x in outputs]
            else:
                outputs = engines.generate(llm, wave, [NEW_TOKENS] * len(wave), logprobs=5)
                found.results += engines.logprobs(outputs)
                found.cached += sum(x.num_cached_tokens for x in outputs)
    if config.speculative_config:
        counts = [x for x in llm.get_metrics() if x.name.endswith("num_accepted_tokens")]
        found.accepted = sum(x.value for x in counts)
    found.graphs = config.compilation_config.cudagraph_mode.name
    found.engines = {plan.engine for plan in ca.cached_plans()}
    return found


def served(folder, config, backend, options, images):
    """Cases that need the same run of a peer share it."""
    path = folder / hashlib.sha256(repr((config, backend, options, images)).encode()).hexdigest()
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            with Engine(config, backend, **options) as engine:
                path.write_bytes(pickle.dumps(engine.run(serve_waves, images)))
        return pickle.loads(path.read_bytes())


def distance(a, b):
    if isinstance(a.results[0][0], float):
        return float((torch.tensor(a.results) - torch.tensor(b.results)).abs().mean())
    return engines.distance(a.results, b.results)


@pytest.mark.parametrize("name", CASES)
def test_results_are_as_near_to_flash_attention_as_tritons(name, hopper, shared_folder):
    case = CASES[name]
    config, options = MODELS[case.model] | case.config, OPTIONS | case.options
    peers = (
        ("FLASH_ATTN_MLA", "TRITON_MLA")
        if "kv_lora_rank" in config
        else ("FLASH_ATTN", "TRITON_ATTN")
    )
    peers = ("FLASH_ATTN_MLA_SPARSE", "FLASHMLA_SPARSE") if "index_topk" in config else peers
    runs = {OURS: options | case.features, peers[1]: options | case.features, peers[0]: options}
    with ThreadPoolExecutor() as threads:
        started = [
            threads.submit(served, shared_folder, config, backend, given, case.images)
            for backend, given in runs.items()
        ]
    ours, triton = (run.result() for run in started[:2])
    print(f"{name}: from {peers[1]}, ours is {distance(ours, triton):.5f}")
    flash = started[2].result()
    near, allowed = distance(flash, ours), distance(flash, triton)
    print(f"{name}: from {peers[0]}, ours is {near:.5f} and {peers[1]} {allowed:.5f}")
    # Two backends may round alike, where a third that is as exact is up to sqrt(2) times as far.
    assert near <= 1.5 * allowed
    assert ours.engines == {"sm90"} and not ours.compiled
    assert ours.cached >= SHARED
    assert ours.accepted or "speculative_config" not in case.features
    assert ours.graphs == "FULL" or "compilation_config" not in case.features


def test_an_encoder_is_as_exact_as_on_flash_attention(hopper, shared_folder):
    """Against the model in fp32. On short prompts vLLM's two backends round alike, so their
    distance says nothing about the error of either."""
    options = OPTIONS | {"runner": "pooling", "max_num_batched_tokens": 4096}
    runs = {OURS: options, "FLASH_ATTN": options, "TRITON_ATTN": options | {"dtype": "float32"}}
    with ThreadPoolExecutor() as threads:
        ours, flash, exact = threads.map(
            lambda name: served(shared_folder, MODELS["bert"], name, runs[name], ()), runs
        )
    error, theirs = distance(exact, ours), distance(exact, flash)
    print(f"from fp32, ours is {error:.3g} and FLASH_ATTN {theirs:.3g}")
    assert error <= 1.05 * theirs
    assert ours.engines == {"sm90"} and not ours.compiled


def alone_and_among_others(llm):
    prompts = prompts_of([7, 300, LENGTHS[-1]], 0)
    others = prompts_of([1 + 37 * i % SHARED // 4 for i in range(60)], 1)

    def run(batch):
        assert llm.reset_prefix_cache()
        return engines.logprobs(engines.generate(llm, batch, [NEW_TOKENS] * len(batch), logprobs=5))

    with noting_compiles() as compiled:
        return [run([x])[0] for x in prompts], run(others + prompts)[len(others) :], compiled


@pytest.mark.parametrize("model", ["llama", "deepseek"])
def test_invariant_logprobs_have_the_same_bits_among_60_others(model):
    with Engine(MODELS[model], OURS, {"VLLM_BATCH_INVARIANT": "1"}, **OPTIONS) as engine:
        alone, among, compiled = engine.run(alone_and_among_others)
    assert [len(x) for x in alone] == [NEW_TOKENS] * 3
    assert alone == among and not compiled


@pytest.fixture
def server(tmp_path):
    """The URL of `vllm serve`, which finds the backend as a plugin and does its own warm-up."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = {
        "host": "127.0.0.1", "port": port, "attention-backend": OURS, "load-format": "dummy",
        "served-model-name": "random", "max-model-len": 4096, "max-num-seqs": 64,
        "kv-cache-memory-bytes": 2**29, "gpu-memory-utilization": 0.02,
        "compilation-config": json.dumps(engines.graphs(*SIZES)),
    }  # fmt: skip
    model = vllm_models.save(MODELS["llama"], tmp_path / "model", with_tokenizer=True)
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model]
    command += [f"--{name}={value}" for name, value in flags.items()]
    environment = environment_with_plugin(tmp_path) | engines.QUICK
    process = subprocess.Popen(
        command, env=environment, stderr=subprocess.STDOUT, start_new_session=True
    )
    try:
        url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 300
        while not is_healthy(url):
            assert process.poll() is None and time.monotonic() < deadline, "see the captured output"
            time.sleep(0.5)
        yield url
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def request(url, body=None):
    data = None if body is None else json.dumps(body).encode()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    message = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with direct.open(message, timeout=120) as answer:
        return answer.read()


def is_healthy(url):
    try:
        request(f"{url}/health")
    except OSError:
        return False
    return True


@pytest.mark.long
def test_the_server_answers_100_requests(server):
    def complete(prompt):
        body = {"model": "random", "prompt": " ".join(map(str, prompt)), "max_tokens": NEW_TOKENS}
        body |= {"temperature": 0, "ignore_eos": True, "logprobs": 1}
        return json.loads(request(f"{server}/v1/completions", body))

    prompts = prompts_of([1 + 37 * i % SHARED for i in range(100)], 0)
    with ThreadPoolExecutor(32) as threads:
        answers = list(threads.map(complete, prompts))
    assert [x["usage"]["prompt_tokens"] for x in answers] == list(map(len, prompts))
    logprobs = torch.tensor([x["choices"][0]["logprobs"]["token_logprobs"] for x in answers])
    assert logprobs.shape == (100, NEW_TOKENS)
    assert (logprobs >= -torch.tensor(vllm_models.VOCABULARY).log() - 1e-3).all()  # the likeliest
