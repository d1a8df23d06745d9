"""The values that can be out of range in a tensor, and the error for each."""

from enum import Enum

from cudnn_attn.errors import InvalidInputError, invalid

_BOUNDS = "cumulative lengths that never decrease, from 0 to at most the number of {}"
_HINT = "no sequence with more {} than this bound, or than the plan's {}"
_TABLE = "room for the {} of every sequence"


class Fault(Enum):
    """Each is an argument's name, what is expected of it, and how to show a value `x` at `i`."""

    CU_SEQLENS_Q = "cu_seqlens_q", _BOUNDS.format("queries")
    CU_SEQLENS_KV = "cu_seqlens_kv", _BOUNDS.format("keys")
    USED_Q = "used_q", "lengths from 0 to the room in cu_seqlens_q"
    USED_KV = "used_kv", "lengths from 0 to the room in cu_seqlens_kv"
    STARTS_Q = "starts_q", "rows from 0 to the padded length"
    STARTS_KV = "starts_kv", "rows from 0 to the padded length"
    LENS_Q = "lens_q", "lengths from 0 to the rows from each sequence's start on"
    LENS_KV = "lens_kv", "lengths from 0 to the room in k, or in a row of page_table"
    MAX_LEN_Q = "max_len_q", _HINT.format("queries", "s_q"), "{x} in sequence {i}"
    MAX_LEN_KV = "max_len_kv", _HINT.format("keys", "s_kv"), "{x} in sequence {i}"
    BIAS_ROWS = "bias or mask", _TABLE.format("queries"), "{x} in sequence {i}"
    BIAS_KEYS = "bias or mask", _TABLE.format("keys"), "{x} in sequence {i}"
    KV_BATCH_INDEX = "kv_batch_index", "batch entries of k"
    PAGE_TABLE = "page_table", "a page of the pool for each key that is used", "{x}"
    NEW_TOKENS = "lens_kv", "lengths that count the new tokens, and that the cache has room for"
    SLOT_MAPPING = "slot_mapping", "slots of the cache, or negative ones"
    ROTARY_COS = "rotary_cos", "a row for each position", "position {x}"
    LENS = "lens", "lengths from 0 to max_len"
    TOTAL = "total", "at least the sum of lens", "a sum of {x}"
    MASK_LENS_Q = "lens_q", "lengths from 0 to max_len_q"
    MASK_LENS_KV = "lens_kv", "lengths from 0 to max_len_kv"
    MASK_ROWS = "mask", "a row for each query", "{x} queries"
    LENGTHS = "lengths", "values from 0 to length"
    LENGTH = "length", "at least the sum of lengths", "a sum of {x}"
    ROW_INDICES = "startend_row_indices", "rows from 0 to s_q"
    SCORE_MOD = "score_mod", "indices within its tensors, for each visible score", "{x}"
    MASK_MOD = "mask_mod", "indices within its tensors", "{x}"
    TOP_K = "indices", "keys of each query's own sequence, or negative ones", "{x}"
    TOP_K_TWICE = "indices", "distinct keys for each query", "{x} twice"

    def error(self, value: int, index: int = 0, suffix: str = "") -> InvalidInputError:
        name, expected, shown = (*self.value, "{x} at index {i}")[:3]
        return invalid(name, shown.format(x=value, i=index) + suffix, expected)
