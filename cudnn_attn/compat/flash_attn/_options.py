"""flash-attn's arguments as those of `attention`."""

import numbers
from typing import Any

from torch import Tensor

from .._arguments import invalid, tensor

NAMES = {"scale": "softmax_scale", "window": "window_size", "page_table": "block_table"}


def score_options(
    softmax_scale: Any, causal: Any, window_size: Any, softcap: Any, alibi_slopes: Any
) -> dict[str, Any]:
    """A negative side of the window is unbounded, and a softcap of 0 is none."""
    if not isinstance(window_size, tuple | list) or len(window_size) != 2:
        raise invalid("window_size", repr(window_size), "a pair (left, right)")
    return {
        "scale": softmax_scale,
        "causal": causal,
        "window": tuple(
            None if isinstance(side, int | numbers.Integral) and side < 0 else side
            for side in window_size
        ),
        "softcap": None if softcap == 0 else softcap,
        "alibi_slopes": None if alibi_slopes is None else tensor("alibi_slopes", alibi_slopes),
    }


def in_pages(k: Tensor, v: Tensor, block_table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Views whose pages are a power of 2. flash-attn takes any multiple of 256, such as 768."""
    size = tensor("k", k, "blocks, block size, heads, d").shape[1]
    tensor("v", v, "blocks, block size, heads, d")
    table, page = tensor("block_table", block_table, "batch, blocks"), size & -size
    if page == size:
        return k, v, table
    for name, x in (("k", k), ("v", v)):
        if x.shape[1] != size or (len(x) > 1 and x.stride(0) != size * x.stride(1)):
            expected = f"blocks of {size} that lie end to end, or a block size that is a power of 2"
            raise invalid(name, f"shape {tuple(x.shape)} and strides {x.stride()}", expected)
    parts = size // page
    k, v = (x.unflatten(1, (parts, page)).flatten(0, 1) for x in (k, v))
    return k, v, (table[..., None] * parts + table.new_ones(parts).cumsum(0) - 1).flatten(1)
