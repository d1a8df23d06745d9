"""What transformers otherwise gives only to flash-attn: towers' bounds, and continuous batching."""

import inspect
from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from transformers.generation.continuous_batching import (
    continuous_api,
    initialization,
    input_outputs,
)
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as qwen

import cudnn_attn as ca
from cudnn_attn.compat.transformers import _layer
from tests.support.cases import sample
from tests.support.models import (
    DECODER,
    DECODERS,
    VOCAB,
    batch_generated,
    build,
    check,
    variant,
    working_dtype,
)
from tests.support.programs import python


def tower(device):
    sizes = {"depth": 2, "hidden_size": 160, "num_heads": 2, "intermediate_size": 64}
    config = qwen.Qwen2_5_VLVisionConfig(
        **sizes, out_hidden_size=32, patch_size=2, window_size=8, fullatt_block_indexes=[1]
    )
    config.initializer_range = 0.1
    model = qwen.Qwen2_5_VisionTransformerPretrainedModel._from_config(config)
    grids = torch.tensor([[1, 10, 6], [1, 4, 4]], device=device)
    patches = torch.randn(76, 24, device=device).bfloat16()
    return model.to(device, torch.bfloat16), {"hidden_states": patches, "grid_thw": grids}


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_vision_tower_makes_one_call_for_all_its_windows(checkpointed, device, monkeypatch):
    def prepare(model):
        if checkpointed:
            model.gradient_checkpointing_enable()
        return model.train()

    def counted(*args, **kwargs):
        counts.append(len(kwargs["seqs"].cu_seqlens_q) - 1)
        return attention(*args, **kwargs)

    counts, attention = [], _layer.attention_by_head
    monkeypatch.setattr(_layer, "attention_by_head", counted)
    with torch.backends.cudnn.flags(enabled=False):  # a JIT-only cuDNN has no convolutions
        check(*tower(device), prepare=prepare)
    assert counts == [7, 2] + [2, 7] * checkpointed


def test_a_tower_is_found_whether_it_is_imported_before_or_after():
    program = """
from transformers.models.qwen2_vl import modeling_qwen2_vl as early
from cudnn_attn.compat import transformers as adapter
adapter.register(), adapter.register()
from transformers.models.qwen3_vl import modeling_qwen3_vl as late
late.Qwen3VLVisionBlock(late.Qwen3VLVisionConfig(hidden_size=32, intermediate_size=8, num_heads=2))
for module, kind in (early, early.Qwen2VLVisionConfig), (late, late.Qwen3VLVisionConfig):
    for name in "cudnn_attn", "sdpa", "flash_attention_2":
        print(module.is_flash_attention_requested(kind(attn_implementation=name)), end=" ")
print(early.is_flash_attention_requested(early.Qwen2VLTextConfig(attn_implementation="cudnn_attn")))
"""
    assert python("-c", program).split()[-7:] == ["True", "False", "True"] * 2 + ["False"]


BATCHED = DECODERS | {
    "exaone4": lambda: hf.Exaone4Config(
        **DECODER, sliding_window=9, layer_types=["sliding_attention", "full_attention"]
    ),
    "phimoe": lambda: hf.PhimoeConfig(**DECODER, sliding_window=9, num_local_experts=2),
}


def check_batching(model, exact, **options):
    """Prompts are cut into chunks and share steps with decodes. A near tie may go either way."""
    prompts = [torch.randint(3, VOCAB, (n,)).tolist() for n in (45, 3, 17, 1, 30)]
    finished = batch_generated(model, prompts, new=12, page=16, step=32, **options)
    assert sorted(each.prompt_ids for each in finished) == sorted(prompts)
    for each in finished:
        assert len(each.generated_tokens) == 12
        tokens = torch.tensor([each.prompt_ids + each.generated_tokens], device=model.device)
        with torch.no_grad():
            logits = exact(tokens[:, :-1]).logits[0, -12:]
        behind = logits.amax(-1) - logits.gather(1, tokens[0, -12:, None])[:, 0]
        assert behind.max() <= 4 * torch.finfo(model.dtype).eps * logits.abs().max()


def for_batching(name, device):
    original = build(BATCHED[name](), device, hf.AutoModelForCausalLM).eval()
    ours = variant(original, "cudnn_attn", working_dtype(device))
    return ours, variant(original, "eager", torch.float64)


@pytest.mark.parametrize(
    "name", sample(["llama", "gemma2", "exaone4", "mistral", "gpt_oss", "phimoe"], 3)
)
def test_generate_batch_gives_eagers_greedy_tokens(name, device, monkeypatch):
    def noted(*args, **kwargs):
        kinds.add(type(kwargs.get("seqs")))
        return attention(*args, **kwargs)

    kinds, attention = set(), ca.attention
    monkeypatch.setattr(ca, "attention", noted)
    model, exact = for_batching(name, device)
    reads_back = name in ("gpt_oss", "phimoe")  # in their eager experts
    check_batching(model, exact, use_cuda_graph=False if reads_back else None)
    assert ca.Packed in kinds and (ca.Paged in kinds) == (name == "llama" and device == "cuda")
    assert model.config._attn_implementation == "cudnn_attn"


@pytest.mark.parametrize(
    ("name", "asked", "wanted"),
    [("cudnn_attn", None, False), ("cudnn_attn", True, True), ("flash_attention_2", None, True)],
)
def test_batching_is_asynchronous_only_on_request(name, asked, wanted, monkeypatch):
    def as_on_a_gpu(cb_config, *args, **kwargs):
        cb_config.use_cuda_graph = (True, True)

    monkeypatch.setattr(initialization, "decide_use_cuda_graphs", as_on_a_gpu)
    given = hf.ContinuousBatchingConfig(use_async_batching=asked, max_blocks_per_request=0)
    resolve = continuous_api.resolve_continuous_batching_config
    last = torch.device("cpu") if "device" in inspect.signature(resolve).parameters else False
    resolved = resolve(hf.LlamaConfig(attn_implementation=name), given, None, last)
    assert (resolved.use_async_batching, given.use_async_batching) == (wanted, asked)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_generate_batch_waits_for_inputs_that_are_written_late(name, monkeypatch):
    """As on a busy GPU, each step's tokens arrive some milliseconds after the host has gone on."""

    def delayed(inputs, *args, **kwargs):
        prepare(inputs, *args, **kwargs)
        assert inputs.input_ids.is_cuda, "only asynchronous batching prepares them on the host"
        tokens = inputs.input_ids.clone()
        inputs.input_ids.zero_()
        torch.cuda._sleep(10**7)
        inputs.input_ids.copy_(tokens)

    prepare = input_outputs.ContinuousBatchingIOs.prepare_batch_tensors
    monkeypatch.setattr(input_outputs.ContinuousBatchingIOs, "prepare_batch_tensors", delayed)
    check_batching(*for_batching(name, "cuda"))


@pytest.mark.parametrize("way", ["by the model", "5.17", "5.18", "5.19"])
def test_a_decode_step_reads_and_writes_the_pages(way):
    """Only a GPU gets such steps from transformers. The last sequence is padding."""
    pools = [torch.randn(24, 2, 8) for _ in "kv"]
    q, k, v = (torch.randn(1, h, 3, 8) for h in (4, 2, 2))
    table = torch.tensor([[4, 1], [2, -1], [-1, -1]], dtype=torch.int32)
    given = {"cu_seq_lens_q": torch.tensor([0, 1, 2, 2]), "write_index": []}
    given["cu_seq_lens_k"] = torch.tensor([0, 6, 9, 9])
    layer, pages = torch.nn.Module(), [x.view(6, 4, 2, 8) for x in pools]
    layer.config, layer.layer_idx = hf.LlamaConfig(), 0
    if way == "by the model":
        given |= {"block_table": table, "k_cache": pages[0], "v_cache": pages[1]}
    elif way == "5.19":

        def update(k, v, layer, kwargs):
            kwargs.update(block_table=table, k_cache=pages[0], v_cache=pages[1])
            return k, v

        given |= {"max_length_k": 6, "cache": SimpleNamespace(update=update)}
    elif way == "5.18":
        cache = SimpleNamespace(get_cache_for_block_table=lambda layer: (0, *pages))
        given |= {"block_table": table[None], "cache": cache}
    else:
        cache = torch.nn.Module()
        vars(cache).update(key_cache=pools[:1], value_cache=pools[1:], block_size=4)
        vars(cache).update(layer_index_to_group_indices={0: (0, 0)})
        given |= {"block_table": table[None], "cache": cache}
    out = hf.AttentionInterface()["cudnn_attn"](layer, q, k, v, None, **given)[0]
    for i, slots in enumerate(([16, 17, 18, 19, 4, 5], [8, 9, 10])):
        assert torch.equal(pools[0][slots[-1]], k[0, :, i])
        wanted = ca.attention(q[:, None, :, i], *(x[None, slots] for x in pools))
        torch.testing.assert_close(out[0, i], wanted[0, 0])


@pytest.mark.parametrize("name", ["attention_mask", "position_bias", "indices", "block_indices"])
def test_a_layers_own_mask_raises_in_continuous_batching(name):
    q = torch.zeros(1, 2, 3, 8)
    given = {"attention_mask": None, "write_index": [], name: torch.zeros(1, 1, 3, 3)}
    with pytest.raises(ca.InvalidInputError, match=f"^{name}: .*continuous batching"):
        hf.AttentionInterface()["cudnn_attn"](torch.nn.Module(), q, q, q, **given)


def test_the_paged_name_serves_only_continuous_batching():
    q = torch.zeros(1, 2, 3, 8)
    with pytest.raises(ca.InvalidInputError, match=r"^attn_implementation: "):
        hf.AttentionInterface()["paged|cudnn_attn"](torch.nn.Module(), q, q, q, None)
