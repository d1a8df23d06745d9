"""Recognises the mask functions that transformers composes, from their names and closures."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ._closures import held_by


@dataclass
class Pattern:
    """A band, within runs of tokens on which every one of `groups`, each `(b, s)`, is constant.

    Each of `chunks` cuts those runs further. It has a length, and where each row starts to count.
    """

    causal: bool = False
    left: int | None = None
    right: int | None = None
    groups: list[Tensor] = field(default_factory=list)
    chunks: list[tuple[int, Tensor]] = field(default_factory=list)

    @property
    def band(self) -> dict[str, Any]:
        return {"causal": self.causal, "window": (self.left, self.right)}

    @property
    def bounded(self) -> bool:
        return self.causal or self.left is not None

    @property
    def has_runs(self) -> bool:
        return len(self.groups) + len(self.chunks) > 0

    def shows(self, s: int, device: torch.device) -> Tensor:
        """The band alone, as `(s, s)` bools."""
        shown = torch.ones((s, s), dtype=torch.bool, device=device)
        shown = shown if self.left is None else shown.triu(-self.left)
        right = 0 if self.causal else self.right
        return shown if right is None else shown.tril(right)


def recognise(function: Callable[..., Any]) -> Pattern | None:
    """None unless every part is known."""
    pattern = Pattern()
    own_file = sys.modules["transformers.masking_utils"].and_masks.__code__.co_filename
    parts: list[tuple[Callable[..., Any], Tensor | None]] = [(function, None)]
    while parts:
        function, positions = parts.pop()
        if not hasattr(function, "__code__") or function.__code__.co_filename != own_file:
            return None
        match function.__code__.co_qualname.partition(".")[0], held_by(function):
            case "and_masks", {"mask_functions": functions}:
                parts += [(each, positions) for each in functions]
            case "remap_positions_for_packed_sequence", {"mask_function": f, "position_ids": ids}:
                parts.append((f, ids))  # they rise by 1 within a document, so its band stands
            case "causal_mask_function", _:
                pattern.causal = True
            case "bidirectional_mask_function", _:
                pass
            case "sliding_window_overlay", {"sliding_window": keys} if pattern.left is None:
                pattern.left = keys - 1
            case "sliding_window_bidirectional_overlay", {"sliding_window": side} if (
                pattern.left is None
            ):
                pattern.left = pattern.right = side
            case "chunked_overlay", {"chunk_size": size} if positions is not None:
                pattern.groups.append(positions // size)
            case "chunked_overlay", {"chunk_size": size, "left_padding": pads}:
                pattern.chunks.append((size, pads[:, None]))
            case "packed_sequence_mask_function", {"packed_sequence_mask": documents}:
                pattern.groups.append(documents)
            case _:
                return None
    return pattern
