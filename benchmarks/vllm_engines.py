"""The real vLLM engine on a random model, each in a process of its own, offline."""

import multiprocessing
import os
import random
import signal
import statistics
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor

from . import vllm_models

OURS = "CUSTOM"
OFFLINE = {
    "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo",
}  # fmt: skip
# CUDA graphs without torch.compile, and no kernels built for what these models lack.
QUICK = {
    "VLLM_USE_BREAKABLE_CUDAGRAPH": "1", "VLLM_DEEP_GEMM_WARMUP": "skip",
    "VLLM_USE_FLASHINFER_SAMPLER": "0", "OMP_NUM_THREADS": "1",
}  # fmt: skip
_llm = None  # in an engine's process


class Engine:
    """It starts in the background, with the `options` of `vllm.LLM`. None lets vLLM choose."""

    def __init__(self, config, backend, environment=None, **options):
        self._folder = tempfile.TemporaryDirectory()
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._pid = self._process.submit(os.getpid)
        given = config, self._folder.name, backend, environment or {}, options
        self._started = self._submit(_start, *given)

    def run(self, function, *arguments, timeout=300):
        """`function(llm, *arguments)` in its process. An error brings its traceback along."""
        self._started.result(timeout)
        return self._submit(_on_llm, function, *arguments).result(timeout)

    def _submit(self, *call):
        return self._process.submit(_with_traceback, *call)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pid = self._pid.result()
        if any(child.pid == pid for child in multiprocessing.active_children()):
            os.kill(pid, signal.SIGKILL)  # it may hang, and a clean exit takes seconds
        self._process.shutdown()
        self._folder.cleanup()


def _with_traceback(function, *arguments):
    try:
        return function(*arguments)
    except Exception:  # not all of vLLM's can be pickled
        raise RuntimeError(traceback.format_exc()) from None


def _on_llm(function, *arguments):
    return function(_llm, *arguments)


def _start(config, folder, backend, environment, options):
    global _llm
    os.dup2(1, 2)
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    os.environ |= OFFLINE | QUICK | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | environment
    from vllm import LLM
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    from cudnn_attn.compat.vllm import register

    def load_weights(loader, model, _):
        vllm_models.draw_weights(model, config["model_type"])

    register()  # a checkout that is not installed has no entry point
    DummyModelLoader.load_weights = load_weights
    vllm_models.import_class(config)
    options["attention_config"] = options.get("attention_config", {}) | {"backend": backend}
    # The cache has a fixed size, so vLLM needs only to find this share of the GPU's memory free.
    options = {"gpu_memory_utilization": 0.02, "disable_log_stats": True, "seed": 0} | options
    pools = options.get("runner") == "pooling"  # that does not start without a tokenizer
    model = vllm_models.save(config, folder, with_tokenizer=pools)
    _llm = LLM(model, load_format="dummy", skip_tokenizer_init=not pools, **options)


def graphs(prefills, decodes, **more):
    """A `compilation_config` that captures these token counts and these batches of decodes."""
    sizes = {"prefill_cudagraph_capture_token_sizes": prefills}
    return sizes | {"decode_cudagraph_capture_request_sizes": decodes} | more


def mark_images(llm, ranges):
    """From now on, these ranges of positions in every prompt count as images."""
    from vllm.v1.worker.gpu.model_states import default

    default.compute_mm_prefix_ranges = lambda *_, **__: {0: ranges}
    llm.collective_rpc(
        lambda worker: setattr(worker.model_runner.model_state, "mm_prefix_ranges", {})
    )


def prompts_of(lengths, seed, vocabulary=vllm_models.VOCABULARY):
    rng = random.Random(seed)
    return [rng.choices(range(3, vocabulary), k=n) for n in lengths]


def greedy(count, **more):
    from vllm import SamplingParams

    return SamplingParams(
        temperature=0, max_tokens=count, ignore_eos=True, detokenize=False, **more
    )


def generate(llm, prompts, counts, **more):
    given = [{"prompt_token_ids": prompt} for prompt in prompts]
    return llm.generate(given, [greedy(n, **more) for n in counts], use_tqdm=False)


def logprobs(outputs):
    """For each request and new token: that token, and the logprobs of the likeliest ones."""
    return [
        [(token, {t: x.logprob for t, x in top.items()}) for token, top in steps]
        for steps in (
            zip(x.outputs[0].token_ids, x.outputs[0].logprobs, strict=True) for x in outputs
        )
    ]


def distance(first, second):
    """The mean difference of two runs' `logprobs`, each sequence's for as long as it is the same.

    A token that only one run has among its likeliest is at most as likely as the other's last.
    """
    differences = []
    for ones, others in zip(first, second, strict=True):
        for (token, top), (other_token, other_top) in zip(ones, others, strict=True):
            floor = min(other_top.values())
            differences += [abs(x - other_top.get(t, min(floor, x))) for t, x in top.items()]
            if token != other_token:
                break
    return statistics.fmean(differences)
