"""`attend` with a score_mod whose program Dynamo does not know yet. See functions/dynamo.py."""

from typing import Any

import torch
from torch import Tensor

from cudnn_attn.api import op_arguments, operators


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def attend(traced: Any, q: Tensor, k: Tensor, v: Tensor, *encoded: Any) -> Any:
    named = op_arguments.decode(*encoded)
    if isinstance(traced, Tensor):  # Dynamo asks only for the results' shapes and `requires_grad`
        results = operators.attend(q, k, v, named)
        return tuple(x + traced.sum().to(x) for x in results) if traced.requires_grad else results
    named |= op_arguments.of_score_mod(traced)
    return operators.attend(q, k, v, named | ({"training": True} if traced.learns else {}))
