"""Models for vLLM that need no download: configs, and random weights that make attention matter."""

import json
import zlib
from pathlib import Path

import torch

VOCABULARY = 16384
_COMMON = {
    "num_hidden_layers": 2, "hidden_size": 1024, "intermediate_size": 2048,
    "vocab_size": VOCABULARY, "max_position_embeddings": 131072, "dtype": "bfloat16",
    "rms_norm_eps": 1e-5, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
_GEMMA = {
    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 256,
    "layer_types": ["sliding_attention", "full_attention"],
    "hidden_activation": "gelu_pytorch_tanh",
}  # fmt: skip


def _model(model_type, architecture, **config):
    return _COMMON | {"model_type": model_type, "architectures": [architecture]} | config


def _heads(h, hg, d):
    return {"num_attention_heads": h, "num_key_value_heads": hg, "head_dim": d}


MODELS = {
    "llama": _model("llama", "LlamaForCausalLM", **_heads(8, 2, 128)),
    "qwen3": _model("qwen3", "Qwen3ForCausalLM", **_heads(10, 2, 128)),
    "gemma2": _model(
        "gemma2", "Gemma2ForCausalLM", **_GEMMA, query_pre_attn_scalar=256,
        attn_logit_softcapping=5.0, final_logit_softcapping=30.0,  # a cap that scores reach
    ),
    # It has no vision tower. `vllm_engines.mark_images` says which of its tokens are images.
    "gemma3": _model(
        "gemma3_text", "Gemma3ForCausalLM", **_GEMMA | {"head_dim": 128},
        query_pre_attn_scalar=128, is_mm_prefix_lm=True,
    ),
    "gemma4": _model(
        "gemma4_text", "Gemma4ForCausalLM", **_GEMMA, global_head_dim=512,
        hidden_size_per_layer_input=0, vocab_size_per_layer_input=VOCABULARY,
    ),
    "gpt_oss": _model(
        "gpt_oss", "GptOssForCausalLM", **_heads(64, 8, 64), hidden_size=2880,
        intermediate_size=1024, sliding_window=128, num_local_experts=4, num_experts_per_tok=4,
        experts_per_token=4,
    ),
    "deepseek": _model(
        "deepseek_v3", "DeepseekV3ForCausalLM", num_attention_heads=16, num_key_value_heads=16,
        kv_lora_rank=512, q_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64,
        v_head_dim=128, first_k_dense_replace=2, n_routed_experts=8, n_group=1, topk_group=1,
        moe_intermediate_size=256,
    ),
    # Convolutions and attention in turn, whose states and pages share one pool.
    "hybrid": _model(
        "lfm2", "Lfm2ForCausalLM", num_attention_heads=16, num_key_value_heads=4,
        num_hidden_layers=4, layer_types=["conv", "full_attention"] * 2, block_dim=1024,
        conv_dim=1024,
    ),
    "bert": _model("bert", "BertModel", num_attention_heads=16, max_position_embeddings=4096),
}  # fmt: skip
# Both have a small vocabulary, and gpt-oss only as many experts as one token uses.
MODELS["llama_8b"] = MODELS["llama"] | _heads(32, 8, 128) | {
    "num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336, "rope_theta": 5e5,
}  # fmt: skip
MODELS["gpt_oss_20b"] = MODELS["gpt_oss"] | {"num_hidden_layers": 24, "intermediate_size": 2880}


def save(config, folder, with_tokenizer=False):
    """The tokenizer's words are the tokens' numbers."""
    if with_tokenizer:
        import tokenizers
        import transformers

        words = {str(i): i for i in range(config["vocab_size"])}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "0"))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    Path(folder, "config.json").write_text(json.dumps(config))
    return str(folder)


def import_class(config):
    """vLLM would otherwise start another Python to look at it."""
    from vllm import ModelRegistry

    (name,) = config["architectures"]
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())


@torch.no_grad()
def draw_weights(model, model_type):
    """The same in every process. Under vLLM's own tiny ones, attention moves no logit."""
    for name, weight in model.named_parameters():
        if name.endswith("_scale") or not weight.is_floating_point():
            continue
        seeded = {
            "generator": torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
        }
        if "sinks" in name:
            weight.normal_(4, 2, **seeded)
        elif "norm" in name.lower() and name.endswith("weight"):
            weight.fill_(_gain(name, model_type))
            if name in ("model.norm.weight", "model.embedding_norm.weight"):
                weight[::2] *= -1  # or a tied embedding would make each token predict itself
            weight -= int(model_type in ("gemma2", "gemma3_text"))  # their norms add 1
        elif weight.dim() == 1 or "bias" in name:
            weight.normal_(0, 0.02, **seeded)
        elif "embed" in name and not model_type.startswith(("gemma", "lfm2")):  # those tie theirs
            weight.normal_(0, 1, **seeded)
        else:
            is_sharp = any(part in name for part in ("qkv", "q_b", "kv_b", "lm_head"))
            weight.normal_(0, (1.5 if is_sharp else 1) * weight.shape[-1] ** -0.5, **seeded)
        weight.copy_(weight.bfloat16())  # so that a model in fp32 has the same ones


def _gain(name, model_type):
    """The norms of q and k decide how sharp attention is. Gemma 4 does not scale its scores."""
    if name.endswith(
        ("q_norm.weight", "k_norm.weight", "q_layernorm.weight", "k_layernorm.weight")
    ):
        return 0.35 if model_type == "gemma4_text" else 1.5
    return 1
