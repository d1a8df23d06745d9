"""`flex_attention`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask

import cudnn_attn as ca
from cudnn_attn.runtime.launches import entry_point, stop_recording

from .._arguments import invalid, renaming, tensor


@entry_point
@renaming(q="query", k="key", v="value", mask="block_mask")
def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: BlockMask | ca.masks.Mask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: dict[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """As in PyTorch, on `(b, h, s, d)` tensors. `block_mask` may also be one of `ca.masks`.

    `kernel_options` only steer PyTorch's kernels, and change nothing here.
    """
    for name, x in (("query", query), ("key", key), ("value", value)):
        tensor(name, x, "batch, heads, tokens, size")
    for name, flag in (("enable_gqa", enable_gqa), ("return_lse", return_lse)):
        if not isinstance(flag, bool):
            raise invalid(name, repr(flag), "True or False")
    b, h = query.shape[:2]
    if not enable_gqa and key.shape[1] != h:
        raise invalid("key", f"{key.shape[1]} heads", f"query's {h}, unless enable_gqa is True")
    if kernel_options is not None and not isinstance(kernel_options, dict):
        raise invalid("kernel_options", type(kernel_options).__name__, "a dict or None")
    if return_aux is not None and (return_lse or not isinstance(return_aux, AuxRequest)):
        raise invalid("return_aux", repr(return_aux), "an AuxRequest, and then no return_lse")
    key, value = (x.expand(b, -1, -1, -1) if x.shape[0] == 1 != b else x for x in (key, value))
    mask = block_mask
    if mask is not None and not isinstance(mask, ca.masks.Mask):
        stop_recording()
        mask = ca.masks.from_block_mask(mask, max(b, 1), h)
    with_lse = return_lse or bool(return_aux and return_aux.lse)
    options: dict[str, Any] = {"mask": mask, "score_mod": score_mod, "scale": scale}
    if return_aux is not None and return_aux.max_scores:
        options["max_scores"] = query.new_empty(query.shape[:3], dtype=torch.float32)
    # As in PyTorch, the output has the query's order in memory, which saves the caller a copy.
    by_token = query.stride(1) < query.stride(2)
    q, k, v = (x.transpose(1, 2) if by_token else x for x in (query, key, value))
    found = ca.attention(
        q, k, v, layout="bshd" if by_token else "bhsd", return_lse=with_lse, **options
    )
    out, lse = found if with_lse else (found, None)
    out = out.transpose(1, 2) if by_token else out
    if return_aux is None:
        return (out, lse) if with_lse else out
    return out, AuxOutput(lse=lse, max_scores=options.get("max_scores"))
