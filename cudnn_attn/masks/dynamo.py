"""The tiles of a mask_mod whose program Dynamo does not know yet. See functions/dynamo.py."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cudnn_attn.masks import forms


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def tiles_of_function(
    traced: Any, shape: Sequence[int], device: torch.device, known: Tensor | None
) -> tuple[Tensor, Tensor]:
    if isinstance(traced, Tensor):  # Dynamo asks for the results' shapes
        return forms.empty_tiles(shape, device)
    return forms.of_function(traced, shape, device, known)[:2]
