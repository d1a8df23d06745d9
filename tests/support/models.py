"""Small random transformers models, and their check against "eager"."""

import copy
import inspect

import pytest
import torch
import transformers as hf
from transformers import masking_utils

import cudnn_attn as ca
from cudnn_attn.compat import transformers as adapter
from tests.support import formula
from tests.support.cases import FAST_ENGINES

adapter.register()

S, VOCAB = 40, 99
SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "initializer_range": 0.06}
DECODER = SIZES | {"num_key_value_heads": 2, "head_dim": 64, "vocab_size": VOCAB, "pad_token_id": 0}
DECODERS = {
    "llama": lambda: hf.LlamaConfig(**DECODER),
    "gemma2": lambda: hf.Gemma2Config(
        **DECODER, sliding_window=9, attn_logit_softcapping=2.0, query_pre_attn_scalar=16
    ),
    "gpt_oss": lambda: hf.GptOssConfig(
        **DECODER, sliding_window=9, num_local_experts=2, num_experts_per_tok=2
    ),
    "mistral": lambda: hf.MistralConfig(**DECODER, sliding_window=9),
    "qwen3": lambda: hf.Qwen3Config(**DECODER),
}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


@pytest.fixture
def eager_works_in_fp64(monkeypatch):
    """Its softmax is in fp32, where the least fp64 number would make a row of padding NaN."""

    def mask(dtype, **arguments):
        made = masking_utils.eager_mask(dtype=dtype, **arguments)
        return made if made is None else made.clamp(min=torch.finfo(torch.bfloat16).min)

    monkeypatch.setitem(hf.AttentionMaskInterface._global_mapping, "eager", mask)


def build(config, device, kind=hf.AutoModel):
    """With weights that bf16 holds exactly, so that every dtype has the same model."""
    options = {"experts_implementation": "eager"} if hasattr(config, "num_local_experts") else {}
    model = kind.from_config(config, attn_implementation="eager", **options)
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            torch.nn.init.normal_(parameter, std=2)
    return model.to(device, torch.bfloat16)


def variant(model, name, dtype):
    model = copy.deepcopy(model).to(dtype)
    for module in model.modules():
        if isinstance(module, hf.PreTrainedModel):
            module.set_attn_implementation(name)
    return model


def working_dtype(device):
    return torch.bfloat16 if device == "cuda" else torch.float32


def results(model, inputs, real):
    inputs = {
        n: x.to(model.dtype) if n in ("pixel_values", "hidden_states") else x
        for n, x in inputs.items()
    }
    out = model(**inputs).last_hidden_state[real].flatten(0, -2)
    seed = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
    out.backward(seed.bfloat16().to(out))
    gradients = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    sinks = [p.grad for name, p in model.named_parameters() if name.endswith("sinks")]
    return {"out": out, "dweights": torch.cat(gradients)} | (
        {"dsinks": torch.cat(sinks)} if sinks else {}
    )


def check(model, inputs, real=..., for_eager=None, prepare=lambda model: model):
    """The project's one rule, with eager as the formula."""
    device, for_eager = model.device.type, for_eager or (inputs, real)
    dtype = working_dtype(device)
    got = results(prepare(variant(model, "cudnn_attn", dtype)), inputs, real)
    engines = {record.engine for record in ca.cached_plans()}
    assert engines and engines <= (FAST_ENGINES if device == "cuda" else {"reference"})
    exact = results(variant(model, "eager", torch.float64), *for_eager)
    rough = results(variant(model, "eager", dtype), *for_eager)
    for name in exact:
        formula.assert_close(name, got[name], exact[name], rough[name], dtype)


def batch_generated(model, prompts, new, page, step, **options):
    """The requests that `generate_batch` finishes, with `step` tokens at a time."""
    settings = inspect.signature(hf.ContinuousBatchingConfig).parameters
    options["page_size" if "page_size" in settings else "block_size"] = page
    finished = model.generate_batch(
        prompts,
        hf.GenerationConfig(max_new_tokens=new, do_sample=False, eos_token_id=-1, pad_token_id=0),
        continuous_batching_config=hf.ContinuousBatchingConfig(
            num_blocks=64, max_batch_tokens=step, **options
        ),
        progress_bar=False,
    )
    return list(finished.values())
