"""Dropout's `rng`."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from cudnn_attn.runtime.launches import empty, is_recording, step
from cudnn_attn.runtime.torch_private import activation_memory_budget
from cudnn_attn.sequences.lengths import refuse_capture

_LARGE_ODD_NUMBER = 0x1B873593A4093823


def draw_rng(device: torch.device) -> Tensor:
    """Drawn on the device, so that each replay of a captured graph draws anew.

    Under a memory budget, compiled code may repeat the draw in the backward. Inductor then takes
    new seeds for PyTorch's own random operators, so one of ours draws instead.
    """
    budget = activation_memory_budget() if torch.compiler.is_dynamo_compiling() else 1
    if budget == 1:
        return _draw(device)
    # At 0 nothing is saved but a checkpoint's generator. On a GPU that would be a private one,
    # which neither `manual_seed` nor a checkpoint around the compiled code could set back.
    source = device if budget else torch.device("cpu")
    options: dict[str, Any] = {"context_fn": _SAVING} if budget else {}
    rng: Tensor = checkpoint(_opaque_draw, source, use_reentrant=False, **options)
    if source.type != device.type:
        rng = torch.ops.cudnn_attn.upload_rng(rng, device)
    return rng


def for_share(rng: Tensor, number: int) -> Tensor:
    """Ranks that were seeded alike must still draw a mask of their own for each share of a call."""
    return rng + number * _LARGE_ODD_NUMBER % 2**62


def _draw(device: torch.device) -> Tensor:
    if not is_recording():
        return torch.randint(2**62, (2,), device=device)
    step(Tensor.random_, rng := empty((2,), torch.int64, device), 0, 2**62)
    return rng


def _opaque_draw(device: torch.device) -> Any:
    """The compiler merges calls with the same arguments, but never two of `empty`."""
    return torch.ops.cudnn_attn.draw_rng(torch.empty(2, dtype=torch.int64, device=device))


def _save_the_draw(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    is_draw = operator is torch.ops.cudnn_attn.draw_rng.default
    return CheckpointPolicy.MUST_SAVE if is_draw else CheckpointPolicy.PREFER_RECOMPUTE


_SAVING = functools.partial(create_selective_checkpoint_contexts, _save_the_draw)


@torch.library.custom_op(
    "cudnn_attn::draw_rng", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,)
)
def _draw_rng(like: Tensor) -> Tensor:
    return _draw(like.device)


@torch.library.custom_op(
    "cudnn_attn::upload_rng", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _upload_rng(rng: Tensor, device: torch.device) -> Tensor:
    refuse_capture("rng", device, "a tensor, if compiled with an activation_memory_budget of 0")
    return rng.to(device, non_blocking=True, copy=True)


_draw_rng.register_fake(lambda like: like.new_empty(2, dtype=torch.int64))
_upload_rng.register_fake(lambda rng, device: torch.empty_like(rng, device=device))
