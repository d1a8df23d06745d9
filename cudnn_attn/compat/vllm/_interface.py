"""The parts of vLLM 0.36 that the backend relies on, and their check in another version."""

import inspect
import pkgutil

import vllm

_BASE = "vllm.v1.attention.backend:"
_MLA = "vllm.model_executor.layers.attention.mla_attention:"
_SPARSE = "vllm.model_executor.layers.attention.sparse_mla_attention:SparseMLACommonImpl."
_PREFILL = "vllm.v1.attention.backends.mla.prefill.base:MLAPrefillBackend."

# The parameters of each. One more may be a feature that the backend would ignore.
PARAMETERS = {
    _BASE + "CommonAttentionMetadata": """
        query_start_loc query_start_loc_cpu seq_lens num_reqs num_actual_tokens max_query_len
        max_seq_len block_table_tensor slot_mapping causal logits_indices_padded num_logits_indices
        max_logits_per_req encoder_seq_lens encoder_seq_lens_cpu dcp_local_seq_lens
        dcp_local_seq_lens_cpu_upper_bound positions is_prefilling seq_lens_cpu_upper_bound req_idx
        mm_req_doc_ranges rswa_prefix_lens mamba_prefill_checkpoints""",
    _BASE + "AttentionBackend.validate_configuration": """
        head_size dtype kv_cache_dtype block_size use_mla has_sink use_sparse use_mm_prefix
        use_per_head_quant_scales device_capability attn_type has_sliding_window use_non_causal
        use_batch_invariant use_kv_connector use_pcp use_adaptive_verification use_dcp use_rswa
        use_hisparse""",
    _BASE + "AttentionBackend.customize_spec": "spec",
    _BASE + "AttentionMetadataBuilder": "kv_cache_spec layer_names vllm_config device",
    _BASE + "AttentionMetadataBuilder.build": "common_prefix_len common_attn_metadata fast_build",
    _BASE + "AttentionImpl.__init__": """
        num_heads head_size scale num_kv_heads alibi_slopes sliding_window kv_cache_dtype
        logits_soft_cap attn_type kv_sharing_target_layer_name""",
    _BASE + "AttentionImpl.forward": """
        layer query key value kv_cache attn_metadata output output_scale output_block_scale""",
    _BASE + "MLAAttentionImpl.forward_mqa": "q kv_c_and_k_pe_cache attn_metadata layer",
    _MLA + "MLACommonMetadataBuilder._build_decode": """
        block_table_tensor seq_lens_device max_seq_len query_start_loc_cpu query_start_loc_device
        num_decode_tokens max_query_len dcp_tot_seq_lens_device""",
    _SPARSE + "_forward_mqa_kernel": """
        q kv_cache topk_indices valid_counts layer block_size is_decode""",
    _PREFILL + "run_prefill_new_tokens": "q k v return_softmax_lse out output_scale",
    _PREFILL + "run_prefill_context_chunk": "chunk q k v out",
}


def require_known_interface() -> None:
    """vLLM reports an `ImportError` as the reason why a backend cannot be selected."""
    found = [_difference(name, set(expected.split())) for name, expected in PARAMETERS.items()]
    if differences := "; ".join(filter(None, found)):
        raise ImportError(
            f"cudnn_attn's backend is for vLLM 0.36, and the interface of vLLM {vllm.__version__}"
            f" differs: {differences}. Install vllm==0.36.*, or choose another backend"
        )


def _difference(path: str, expected: set[str]) -> str | None:
    name = path.partition(":")[2]
    try:
        parameters = inspect.signature(pkgutil.resolve_name(path)).parameters
    except (ImportError, AttributeError) as error:
        return f"{name} is missing ({error})"
    found = {each for each in parameters if each != "self" and not each.startswith("_")}
    changes = {"adds": found - expected, "lacks": expected - found}
    words = [f"{verb} {', '.join(sorted(names))}" for verb, names in changes.items() if names]
    return f"{name} {' and '.join(words)}" if words else None
