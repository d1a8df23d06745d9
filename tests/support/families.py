"""Makes a tiny model of any family in transformers, from its default config, and inputs for it."""

import copy
import inspect
import re
from pathlib import Path

import torch
import transformers as hf
from transformers.models.auto import configuration_auto, modeling_auto

from cudnn_attn.compat import transformers as adapter

adapter.register()

S, VOCAB, WINDOW, LAYERS, MOST_WEIGHTS = 14, 128, 5, 2, 20_000_000
DEPTH = r"(.*_)?(hidden_layers|n_layers?|num_layers|encoder_layers|decoder_layers)|depth"
SIZES = {
    r"indexer_kv_heads|index_num_heads": 1,
    r"index(er)?_n_heads": 16,  # with fewer, an indexer's ReLU ties keys at 0
    r"num_conv_pos_embeddings|num_conv_pos_embedding_groups|conv_pos_kernel_size": 4,
    r"codebook_dim|codevector_dim|condition_dim|upsample_groups|num_filters": 32,
    r"adapter_(in_dim|out_dim|input_size)": 32,
    r"codebook_size|encoder_hash_byte_group_vocab|num_codevectors_per_group": VOCAB,
    r"(.*_)?(intermediate_size|ffn_dim|d_ff|n_inner|ffn_hidden_size|mlp_dim|d_inner).*": 32,
    r"(.*_)?(hidden_size|embed_dim|embedding_size|hidden_dim|d_model|n_embd|emb_dim)|dim": 32,
    r"(.*_)?(projection_dim|output_dim|embedding_dim|hidden_size_per_layer_input)": 32,
    r"(.*_)?(attention_heads|num_heads|n_heads?|(key|value)_heads|kv_heads|query_groups)": 2,
    r"qk_(no|ro)pe_head_dim|rotary_dim": 8,
    r"(.*_)?(head_dim|d_kv|head_size|kv_channels|lora_rank)": 16,
    r"(.*_)?(num_experts|local_experts|routed_experts)": 4,
    r"(.*_)?sliding_window(_size)?|attention_chunk_size|index_topk|local_attention": WINDOW,
    r"(.*_)?(experts_per_tok|top_?k|top_k_experts|moe_k)|o_groups": 2,
    r"n_groups?|mamba_n_groups|topk_group|first_k_dense_replace": 1,
    r"(.*_)?vocab_size.*": VOCAB,
    r"(mamba|ssm)_(d_state|state_size|chunk_size)|chunk_size|state_size": 8,
    r"indexer_budget|index_pool_size": 8,
    r"index(er)?_(compression|compress_ratio|block_size|num_(local|sink)_tokens|topk_blocks)": 2,
    r"base_channels|latent_channels|image_token_embed_dim": 32,
    r"lru_width|mamba_d_ssm": 32,
    r"max_source_positions": 32,
    DEPTH: LAYERS,
}
UNSET = "head_dim|num_key_value_heads|sliding_window|vocab_size|moe_intermediate_size|.*experts.*"
UNSET += "|indexer_.*"
MIXED = ["linear_attention", "full_attention"]
ZAMBA = {"num_hidden_layers": 4, "layers_block_type": ["hybrid", "mamba"] * 2}
CHANGES = {  # to the configs of these types, wherever they are nested
    "bamba": {"attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_head": 16},
    "chameleon": {"vocabulary_map": {"<image>": 3}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8}},
    "diffusion_gemma": {
        "vision_config": {
            "model_type": "gemma4_vision",
            "num_hidden_layers": 0,
            "position_embedding_size": 8,
        }
    },
    "dots1": {"n_shared_experts": 1},
    "esm": {"pad_token_id": 1},
    "kolibri1_1": {"index_layers": None, "kv_source_layers": None},
    "layoutlmv3": {"coordinate_size": 4, "shape_size": 8, "input_size": 32},
    "lilt": {"hidden_size": 48},
    "minimax_m3_vl_text": {
        "layer_types": None,
        "index_n_heads": 2,
        "sparse_attention_config": {"sparse_attention_freq": [0, 1]},
    },
    "esmc": {"vocab_size": VOCAB},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "glm5_next_text": {"index_topk": 4, "index_kpool": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": WINDOW},
    "granitemoehybrid": {"layer_types": MIXED, "mamba_n_heads": 4, "mamba_d_head": 16},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 8},
    "moonshine_streaming": {"num_key_value_heads": 2},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "recurrent_gemma": {"block_types": ["attention", "recurrent"]},
    "swin": {"depths": [2, 2], "num_heads": [2, 2], "out_features": None, "image_size": 56},
    "xmod": {"default_language": "en_XX"},
    "zamba": ZAMBA | {"attention_hidden_size": 64, "attention_head_dim": 32},
    "zamba2": ZAMBA,
}
WIDTHS = "num_mel_bins", "feature_size", "input_dim", "feature_projection_input_dim"
CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


class NotTinyError(Exception):
    pass


def code(folder):
    return "".join(path.read_text() for path in folder.glob("modeling_*.py"))


def concerned():
    """The model types whose code makes a mask or asks which attention to use."""
    root = Path(hf.__file__).parent / "models"
    for kind in sorted(modeling_auto.MODEL_MAPPING_NAMES | CAUSAL):
        text = code(root / configuration_auto.model_type_to_module_name(kind))
        if "masking_utils" in text or "_attn_implementation" in text:
            yield kind


def shrunk(config):
    given, values = {}, vars(config)
    accepted = inspect.signature(type(config).__init__).parameters
    depths = {n for name, n in values.items() if re.fullmatch(DEPTH, name) and type(n) is int}
    kinds = values.get("layer_types") or []
    kept = sorted({0, *map(kinds.index, kinds)} | ({1} if len(set(kinds)) < 2 else set()))
    for name, value in values.items():
        size = next((n for pattern, n in SIZES.items() if re.fullmatch(pattern, name)), None)
        if name not in accepted:
            continue
        if isinstance(value, hf.PreTrainedConfig):
            given[name] = shrunk(value)
        elif type(value) is int and size is not None and value > 0:
            given[name] = len(kept) if re.fullmatch(DEPTH, name) else min(size, value)
        elif value is None and size is not None and re.fullmatch(UNSET, name):
            given[name] = size
        elif type(value) is int and re.search("token_(id|index)$", name) and value >= VOCAB:
            given[name] = 0 if name.startswith("pad") else VOCAB - 1 - len(given) % 20
        elif name == "vision_feature_layer" and isinstance(value, list):
            given[name] = [min(layer, 1) for layer in value]
        elif name == "conv_dim":
            given[name] = [16] * len(value)
        elif isinstance(value, list) and len(value) in depths and len(value) > kept[-1]:
            given[name] = [value[i] for i in kept]
    if type(values.get("image_size")) is type(values.get("patch_size")) is int:
        given |= {"image_size": 4 * config.patch_size}
    rope, family = values.get("rope_parameters"), Path(inspect.getfile(type(config))).parent
    if rope and "rope_type" in rope and "vocab_size" in values and "mrope_section" in code(family):
        half = int(given.get("qk_rope_head_dim", 16 * rope.get("partial_rotary_factor", 1))) // 2
        third = half // 3
        given["rope_parameters"] = rope | {"mrope_section": [third, third, half - 2 * third]}
    return type(config)(**given | copy.deepcopy(CHANGES.get(config.model_type, {})))


def pair(kind, other="eager"):
    """The same model under "cudnn_attn" and under `other`. Noise opens gates that start shut."""
    auto = hf.AutoModelForCausalLM if kind in CAUSAL else hf.AutoModel

    def made(name):
        torch.manual_seed(0)
        return auto.from_config(copy.deepcopy(config), attn_implementation=name).float().eval()

    try:
        config = shrunk(hf.AutoConfig.for_model(kind))
        with torch.device("meta"):
            weights = sum(x.numel() for x in made("eager").state_dict().values())
        if weights > MOST_WEIGHTS:
            raise ValueError(f"{weights} weights")
        eager = made(other)
    except Exception as error:
        raise NotTinyError(f"{type(error).__name__}: {error}"[:200]) from error
    for weight in eager.parameters():
        if weight.is_floating_point() and weight.numel():
            noise = (
                torch.randn_like(weight) * (weight[0].numel() if weight.dim() > 1 else 99) ** -0.5
            )
            weight.data = weight.data.nan_to_num().clamp(-1, 1) + noise
    ours = made("cudnn_attn")
    ours.load_state_dict(eager.state_dict())
    return ours, eager


def tokens(b=2, s=S):
    return torch.randint(4, 100, (b, s))


def arguments(model):
    return inspect.signature(model.forward).parameters.keys()


def inputs_of(model):
    """Guesses, from the names of its arguments. Some of them will not suit the model."""
    names, config = arguments(model), model.config
    patch, side = (getattr(config, name, None) for name in ("patch_size", "image_size"))
    if "grid_thw" in names and type(patch) is int:
        width = 3 * patch**2 * getattr(config, "temporal_patch_size", 1)
        first, grids = next(iter(names)), torch.tensor([[1, 4, 6], [1, 2, 4]])
        shapes = (32, width), (32, 3, patch, patch)
        return [{first: torch.randn(shape), "grid_thw": grids} for shape in shapes]
    if "spatial_shapes" in names and type(patch) is int:
        real = torch.arange(16) < torch.tensor([[16], [6]])
        given = {"pixel_values": torch.randn(2, 16, 3 * patch**2), "pixel_attention_mask": real}
        return [given | {"spatial_shapes": torch.tensor([[4, 4], [2, 3]])}]
    found = []
    side = getattr(getattr(config, "vision_config", None), "image_size", side) or 64
    for name in ("pixel_values", "pixel_values_videos"):
        sides = side if isinstance(side, list | tuple) else (side, side)
        if name in names and max(sides) <= 512:
            shape = getattr(config, "num_channels", 3), *sides
            frames = getattr(config, "num_frames", None)
            found.append({name: torch.randn(2, *([frames] if frames else []), *shape)})
    if "input_values" in names:
        found += [{"input_values": torch.randn(shape)} for shape in ((2, 4000), (2, 1, 4000))]
    if "input_features" in names:
        widths = (getattr(config, name, 0) for name in WIDTHS)
        width = next(filter(None, widths), 80)
        length = 2 * getattr(config, "max_source_positions", 32)
        for shape, frames in (((2, width, length), length), ((2, 64, width), 64)):
            found.append({"input_features": torch.randn(shape)})
            if "input_features_mask" in names:
                found[-1]["input_features_mask"] = torch.arange(frames) < torch.tensor(
                    [[frames], [40]]
                )
    if "input_ids" in names:
        text = {"input_ids": tokens()}
        found = [text] + [text | each for each in found]
    if "decoder_input_ids" in names:
        found = [each | {"decoder_input_ids": tokens()} for each in found]
    return found
