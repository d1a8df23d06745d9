"""The choice of an engine, and the trial calls that compile its kernels before any request."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs

import cudnn_attn as ca

# Packed tokens run on the decode kernels or on the training forward, by their lengths.
_PACKED_LENGTHS = (1, 128)


def start_layers(spec: Any, names: list[str], config: Any, device: torch.device) -> list[Any]:
    """The layers of a metadata builder, after each has made its trial calls."""
    layers = [config.compilation_config.static_forward_context[name] for name in names]
    for layer in layers:
        layer.impl.start_up(layer, spec, config.model_config.dtype, device)
    return layers


def engine_options(device: torch.device) -> dict[str, Any]:
    """Our own kernels serve every size once compiled, while cuDNN builds graphs as sizes grow."""
    options: dict[str, Any] = {"batch_invariant": True} if envs.VLLM_BATCH_INVARIANT else {}
    if device.type == "cuda":
        options["engine"] = "sm90" if torch.cuda.get_device_capability(device)[0] == 9 else "sm80"
    return options


def trial_cache(spec: Any, heads: int, device: torch.device) -> Tensor:
    """Two pages of zeros, shaped like the cache that `spec` describes."""
    row = spec.state_content_size_bytes // spec.dtype.itemsize
    shape = 2, spec.block_size, heads, row
    return torch.zeros(shape, dtype=spec.dtype, device=device).transpose(1, 2)


def trial_pages(device: torch.device) -> ca.Paged:
    """One sequence of one token. A call over pages compiles the kernels for a step of any size."""
    table, lens, bounds = (_column(x, device) for x in ([[0]], [1], [0, 1]))
    return ca.Paged(table, lens, cu_seqlens_q=bounds, max_len_q=1)


def trial_batches(device: torch.device) -> dict[int, ca.Packed]:
    """Batches of one sequence, by its length."""
    return {n: ca.Packed(_column([0, n], device), max_len_q=n) for n in _PACKED_LENGTHS}


def _column(values: list[Any], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=device)
