"""An attention backend for diffusers. docs/diffusers.md lists every difference."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import cudnn_attn as ca

from .._arguments import invalid, renaming, tensor
from ..sdpa import scaled_dot_product_attention

__all__ = ["register"]


def register() -> None:
    """After this, models take `set_attention_backend("cudnn_attn")`, or `"cudnn_attn_8bit"`."""
    try:
        from diffusers.models import attention_dispatch
    except ImportError as error:
        raise ImportError("this needs the `diffusers` extra of cudnn-attn") from error
    names: Any = attention_dispatch.AttentionBackendName
    for name, scales in (("cudnn_attn", None), ("cudnn_attn_8bit", ca.Scales())):
        if name not in names._value2member_map_:  # diffusers has no way in but its enum of names
            member: Any = str.__new__(names, name)
            member._name_, member._value_ = name.upper(), name
            names._member_map_[member._name_] = names._value2member_map_[name] = member
            names._member_names_.append(member._name_)
        attention_dispatch._AttentionBackendRegistry.register(names(name))(_backend(scales))


def _backend(scales: ca.Scales | None) -> Callable[..., Any]:
    """diffusers reads its signature, and passes only the arguments that it names."""

    @renaming(q="query", k="key", v="value", mask="attn_mask", bias="attn_mask", causal="is_causal")
    def attend(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | ca.masks.Mask | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
        return_lse: bool = False,
        _parallel_config: object = None,
    ) -> Any:
        """The native backend's function, on `(b, s, h, d)`. It also takes a `Mask`."""
        if _parallel_config is not None:
            raise invalid("parallel_config", "one", "None, as context parallelism is not supported")
        if return_lse:
            raise invalid("return_lse", True, "False, as under the native backend")
        mask: Any = attn_mask
        is_dense = not isinstance(mask, ca.masks.Mask | None)
        if is_dense and tensor("attn_mask", mask).shape == (len(query), key.shape[1]):
            mask = mask[:, None, None]
        fits = mask is None or (len(mask.shape) == 4 and mask.shape[3] == key.shape[1])
        agree = query.shape[::2] == key.shape[::2] == value.shape[::2]
        if (fits and agree and dropout_p != 1) or isinstance(mask, ca.masks.Mask):
            is_bias = is_dense and mask.dtype is not torch.bool
            options = {
                "causal": is_causal,
                "scale": scale,
                "dropout_p": dropout_p,
                "scales": scales,
            }
            options["bias" if is_bias else "mask"] = mask
            return ca.attention(query, key, value, align="top_left", **options)  # type: ignore[arg-type]
        q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        out = scaled_dot_product_attention(q, k, v, mask, dropout_p, is_causal, scale, enable_gqa)
        return out.transpose(1, 2)

    return attend
