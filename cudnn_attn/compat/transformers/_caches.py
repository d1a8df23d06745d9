"""Keeps a model from going on with a cache whose rows are several documents.

Neither a mask function nor an attention function is shown the cache, or always the position ids.
So they are read from the helper that each of transformers' mask makers calls first.
"""

import functools
import threading
from typing import Any

import torch
from torch import Tensor

from .._arguments import invalid
from ._names import is_ours


class _Holder:
    """The compiler can follow a write to a plain class, and not to a thread's."""

    step: tuple[Any, Tensor | None] | None = None


_of_thread, _of_compiler = threading.local(), _Holder()
_SEE_ALL = "To attend across restarts, give every step an attention_mask"


@functools.cache
def watch() -> None:
    from transformers import masking_utils

    prepare = masking_utils._preprocess_mask_arguments

    def watched(
        config: Any, embeds: Any, mask: Any, cache: Any, positions: Any, *args: Any, **kwargs: Any
    ) -> Any:
        found = prepare(config, embeds, mask, cache, positions, *args, **kwargs)
        if is_ours(config) and not found[0]:
            q_length, kv_length, q_offset = found[3:6]
            if cache is not None:
                is_alone = not isinstance(q_offset, Tensor) and q_length == kv_length
                check_step(cache, q_offset, positions if mask is None else None, is_alone)
            _holder().step = cache, positions
        return found

    masking_utils._preprocess_mask_arguments = watched


def take_step() -> tuple[Any, Tensor | None]:
    """The cache and the position ids of the mask that is being made."""
    holder = _holder()
    step, holder.step = getattr(holder, "step", None), None
    return (None, None) if step is None else step


def _holder() -> Any:
    return _of_compiler if torch.compiler.is_compiling() else _of_thread


def cannot_read_back(device: torch.device) -> bool:
    if torch.compiler.is_compiling():
        return True
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def restarts(positions: Tensor) -> Tensor:
    """For each token but a row's first, whether it begins a document."""
    earlier, later = positions[:, :-1], positions[:, 1:]
    return (later < earlier) | (later == 0)


def note_documents(cache: Any, begins: Tensor) -> None:
    if cache is not None:
        cache.cudnn_attn_begins = begins


def check_step(cache: Any, held: int | Tensor, positions: Tensor | None, is_alone: bool) -> None:
    """Before a step on `held` tokens. Only one that `is_alone` in its cache can be parted."""
    if (begins := getattr(cache, "cudnn_attn_begins", None)) is not None:
        cache.cudnn_attn_checked = _one_document(begins[:, 1:held])  # so a graph keeps the check
        cache.cudnn_attn_begins = None
    if positions is None or positions.dim() != 2 or cannot_read_back(positions.device):
        return
    held = int(held)
    count, last = getattr(cache, "cudnn_attn_last", (-1, positions))
    cache.cudnn_attn_last = held + positions.shape[1], positions[:, -1:].clone()
    if held == 0 and is_alone:
        return
    if held:
        is_known = count == held and len(last) in (1, len(positions))  # not cropped or regrouped
        last = last.expand(len(positions), 1) if is_known else torch.zeros_like(positions[:, :1])
        positions = torch.cat([last.to(positions.device), positions], 1)
    if restarts(positions).any():
        expected = "none that restart beside cached tokens or in a static cache"
        raise invalid("position_ids", f"a restart. {_SEE_ALL}", expected)


@torch.library.custom_op("cudnn_attn::one_document", mutates_args=())
def _one_document(begins: Tensor) -> Tensor:
    """An operator, so that compiled code makes this check too."""
    if begins.any():
        got = f"one that position_ids or cu_seq_lens_q have parted into several. {_SEE_ALL}"
        raise invalid("past_key_values", got, "a cache with one document in each row")
    return begins.new_ones(())


_one_document.register_fake(lambda begins: begins.new_empty(()))
