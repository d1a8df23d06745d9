"""Whole models with random weights, on the wall clock, under "cudnn_attn" and under SDPA.

SDPA runs with and without its cuDNN backend, and the faster counts.
"""

import contextlib
import functools
import itertools
import random
import statistics
import time

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import cudnn_attn as ca
from cudnn_attn import compat

OURS, WITHOUT_CUDNN = "cudnn_attn", "sdpa without cuDNN"
CONTENDERS = OURS, "sdpa", WITHOUT_CUDNN
VOCABULARY = 32000


def decoder(kind, layers, width, inner, h, hg, **more):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": h, "num_key_value_heads": hg, "vocab_size": VOCABULARY}
    return kind, sizes | {"max_position_embeddings": 16384} | more


TINY_LLAMA = decoder("llama", 22, 2048, 5632, 32, 4)
LLAMA_1B = decoder("llama", 16, 2048, 8192, 32, 8)
QWEN_3 = decoder("qwen3", 14, 1024, 3072, 16, 8, head_dim=128)
GEMMA_4 = decoder("gemma4_text", 6, 2560, 10240, 8, 2, hidden_size_per_layer_input=0)
DEEPSEEK_V32 = decoder(
    "deepseek_v32", 4, 2048, 5632, 32, 32, first_k_dense_replace=4, index_n_heads=8, index_topk=2048
)


def transformers():
    compat.transformers.register()
    return __import__("transformers")


def built(kind, sizes):
    hf = transformers()
    with torch.device("cuda"):
        config = hf.AutoConfig.for_model(kind, **sizes)
        return hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def race(switch, step, batches, target, repeats, contenders=CONTENDERS):
    """`step(batch)` gives numbers that must agree. The first round of each is not timed."""
    ca.clear_cache()
    order, times = list(contenders), {name: [[] for _ in batches] for name in contenders}
    for _, (i, batch) in itertools.product(range(1 + repeats), enumerate(batches)):
        results, order = {}, order[1:] + order[:1]
        for name in order:
            switch(name.split()[0])
            others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
            with sdpa_kernel(others) if name == WITHOUT_CUDNN else contextlib.nullcontext():
                torch.cuda.synchronize()
                began = time.perf_counter()
                results[name] = step(batch)
                torch.cuda.synchronize()
            times[name][i].append(1000 * (time.perf_counter() - began))
        torch.testing.assert_close(results[OURS], results[contenders[-1]], rtol=0.03, atol=0)
    means = {
        name: round(statistics.mean(statistics.median(each[1:]) for each in rounds), 2)
        for name, rounds in times.items()
    }
    best = min(took for name, took in means.items() if name != OURS)
    return {
        "milliseconds": means,
        f"speed (target: at least {target})": round(best / means[OURS], 3),
        "engines": sorted({record.engine for record in ca.cached_plans()}),
    }


def tokens(*shape):
    return torch.randint(VOCABULARY, shape, device="cuda")


def unpadded(b, s, _):
    return {"input_ids": (ids := tokens(b, s)), "labels": ids}


def padded(shortest, longest, draw):
    lens = torch.tensor([draw.randint(shortest, longest) for _ in range(4)], device="cuda")
    ids = tokens(len(lens), int(lens.max()))
    real = torch.arange(ids.shape[1], device="cuda") < lens[:, None]
    return {"input_ids": ids, "attention_mask": real.long(), "labels": ids.where(real, -100)}


def padding_free(documents, total, draw):
    bounds = [0, *sorted(draw.sample(range(1, total), documents - 1)), total]
    ids, rising = tokens(1, total), [torch.arange(b - a) for a, b in itertools.pairwise(bounds)]
    positions = torch.cat(rising).cuda()[None]
    return {"input_ids": ids, "position_ids": positions, "labels": ids.where(positions > 0, -100)}


def training(sizes, make_batch, first, second, target, repeats):
    """Both passes and fused AdamW, on two batches."""
    model, draw = built(*sizes), random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
    of_keys = "kv_b_proj" if sizes is DEEPSEEK_V32 else "k_proj"

    def step(batch):
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        size = model.model.layers[0].self_attn.get_submodule(of_keys).weight.grad.float().norm()
        optimizer.zero_grad()
        return loss.detach(), size

    batches = [make_batch(first, second, draw) for _ in range(2)]
    rounds = 2 * repeats if sizes is QWEN_3 else max(repeats // 4, 2)
    return race(model.set_attn_implementation, step, batches, target, rounds)


def bert(repeats):
    """A step with dropout, on a padded batch of 32 x 128."""
    hf, lens = transformers(), torch.randint(32, 129, (32, 1), device="cuda")
    with torch.device("cuda"):
        model = hf.AutoModel.from_config(hf.BertConfig(), dtype=torch.bfloat16).train()
    batch = {"input_ids": tokens(32, 128) % model.config.vocab_size}
    batch["attention_mask"] = (torch.arange(128, device="cuda") < lens).long()

    def step(batch):
        return both_passes(model, **batch)

    return race(model.set_attn_implementation, step, [batch], 0.98, repeats)


def both_passes(model, **inputs):
    out = model(**inputs)
    out = out[-1] if isinstance(out, tuple) else out.pooler_output
    out.float().square().mean().backward()
    model.zero_grad()
    return out.detach().float().norm()


def vision_tower(repeats):
    """Four layers of Qwen2.5-VL's, on one image of 896 x 896 pixels."""
    hf = transformers()
    sizes = {"depth": 4, "hidden_size": 1280, "fullatt_block_indexes": [3]}
    config = hf.Qwen2_5_VLConfig(vision_config=sizes).vision_config
    kind = hf.models.qwen2_5_vl.modeling_qwen2_5_vl.Qwen2_5_VisionTransformerPretrainedModel
    with torch.device("cuda"):
        model = kind._from_config(config)
        model.patch_embed = torch.nn.Linear(1176, 1280)  # the same sums, with no convolution
        batch = {"hidden_states": torch.randn(4096, 1176).bfloat16()}
        batch["grid_thw"] = torch.tensor([[1, 64, 64]])
    model.bfloat16()
    return race(
        model.set_attn_implementation, lambda x: both_passes(model, **x), [batch], 1.8, repeats
    )


def flux_block(repeats):
    """A double-stream block of FLUX.1, on 1024 x 1024 pixels and 512 tokens of text."""
    from diffusers.models.transformers.transformer_flux import FluxTransformerBlock

    compat.diffusers.register()
    with torch.device("cuda"):
        block = FluxTransformerBlock(3072, 24, 128).bfloat16()
        shapes = {"hidden_states": (1, 4096), "encoder_hidden_states": (1, 512), "temb": (1,)}
        batch = {name: torch.randn(*shape, 3072).bfloat16() for name, shape in shapes.items()}
        angles = torch.randn(4608, 64).repeat_interleave(2, 1)
    batch["image_rotary_emb"] = angles.cos(), angles.sin()

    def switch(name):
        block.attn.set_attention_backend(name.replace("sdpa", "native"))

    return race(switch, lambda x: both_passes(block, **x), [batch], 1.0, 2 * repeats)


def generating(lens, repeats):
    """32 tokens after these prompts. SDPA on cuDNN builds a plan for each, and so is left out."""
    model, builds = built(*LLAMA_1B).eval(), []
    real = torch.arange(max(lens)).flip(0).cuda() < torch.tensor(lens).cuda()[:, None]
    batch = {"input_ids": tokens(*real.shape), "attention_mask": real.long()}
    options = {"max_new_tokens": 32, "min_new_tokens": 32, "do_sample": False, "pad_token_id": 0}
    options |= {"output_logits": True, "return_dict_in_generate": True}

    def step(batch):
        return model.generate(**batch, **options).logits[0].float().norm()

    ca.clear_cache(), model.set_attn_implementation(OURS)
    hook = model.register_forward_hook(lambda *_: builds.append(ca.cache_info().builds))
    step(batch), hook.remove()
    contenders = OURS, WITHOUT_CUDNN
    result = race(model.set_attn_implementation, step, [batch], 0.98, repeats, contenders)
    return result | {"builds after the second token (target: 0)": builds[-1] - builds[1]}


ROWS = {
    "qwen3_unpadded": functools.partial(training, QWEN_3, unpadded, 4, 500, 0.98),
    "qwen3_padded": functools.partial(training, QWEN_3, padded, 250, 500, 0.98),
    "qwen3_padding_free": functools.partial(training, QWEN_3, padding_free, 4, 2000, 0.98),
    "llama_fixed": functools.partial(training, TINY_LLAMA, unpadded, 1, 8192, 1.05),
    "llama_padded": functools.partial(training, TINY_LLAMA, padded, 256, 4096, 1.6),
    "llama_padding_free": functools.partial(training, TINY_LLAMA, padding_free, 8, 16384, 3.2),
    "gemma4_layers": functools.partial(training, GEMMA_4, unpadded, 1, 4096, 1.4),
    "deepseek_v32_16k": functools.partial(training, DEEPSEEK_V32, unpadded, 1, 16384, 3),
    "bert_step": bert,
    "vision_tower": vision_tower,
    "generate_b1": functools.partial(generating, [110]),
    "generate_b8": functools.partial(generating, [110, 20, 64, 90, 33, 100, 7, 51]),
    "flux_block": flux_block,
}
