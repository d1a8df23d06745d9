"""A `Mask` from PyTorch's `BlockMask`."""

import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from cudnn_attn.checks import values
from cudnn_attn.errors import invalid
from cudnn_attn.functions import program
from cudnn_attn.functions.tracing import trace_mask_mod
from cudnn_attn.masks.forms import may_read_back
from cudnn_attn.masks.functions import from_blocks, from_function
from cudnn_attn.masks.mask import Mask
from cudnn_attn.runtime.torch_private import version_of

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

_PARTIAL, _FULL = 1, 2


class _Source(NamedTuple):
    """All that a `BlockMask` shows depends on. Holding the tensors keeps their addresses theirs."""

    planes: tuple[int, int]
    facts: object  # None if a tensor can change unnoticed
    tensors: tuple[Tensor, ...]


_converted = weakref.WeakKeyDictionary[Any, tuple[_Source, Mask]]()


def from_block_mask(block_mask: "BlockMask", b: int, h: int) -> Mask:
    """What FlexAttention shows with this `BlockMask`, to a batch of `b` with `h` query heads.

    The result is kept, until a tensor or a number that its `mask_mod` captures has changed.
    """
    from torch.nn.attention.flex_attention import BlockMask  # it brings in dynamo

    if not isinstance(block_mask, BlockMask):
        raise invalid("block_mask", type(block_mask).__name__, "a BlockMask")
    b, h, device = (
        values.integer("b", b, 1),
        values.integer("h", h, 1),
        block_mask.kv_indices.device,
    )
    if (planes := _planes(block_mask))[0] not in (1, b) or planes[1] not in (1, h):
        raise invalid("block_mask", f"sizes {planes}", f"a batch of 1 or {b}, and 1 or {h} heads")
    source, known = _source(block_mask, b, h, device), _converted.get(block_mask)
    if not may_read_back(device):  # a CUDA graph must follow its tensors
        return _convert(block_mask, source.planes, device)
    if known is None or source.facts is None or known[0][:2] != source[:2]:
        known = _converted[block_mask] = source, _convert(block_mask, source.planes, device)
    return known[1]


def _planes(given: "BlockMask") -> tuple[int, ...]:
    return (1, 1, *given.kv_num_blocks.shape[:-1])[-2:]


def _source(given: "BlockMask", b: int, h: int, device: torch.device) -> _Source:
    """In its partial blocks, a `BlockMask` that broadcasts still gives the function each index."""
    traced = trace_mask_mod(given.mask_mod, device)
    inputs = program.dependencies(program.parse(traced.text))[-1]
    own = _planes(given)
    planes = b if 1 in inputs else own[0], h if 2 in inputs else own[1]
    lists = given.kv_num_blocks, given.kv_indices, given.full_kv_num_blocks, given.full_kv_indices
    tensors = (*traced.tensors, *(x for x in lists if x is not None))
    states = [(version_of(x), x.data_ptr(), x.shape, x.stride()) for x in tensors]
    unversioned = any(state[0] is None for state in states[: len(traced.tensors)])
    return _Source(planes, None if unversioned else (traced[:2], states), tensors)


def _convert(given: "BlockMask", planes: tuple[int, int], device: torch.device) -> Mask:
    from torch.nn.attention.flex_attention import noop_mask

    (s_q, s_kv), (rows, keys) = given.seq_lengths, given.BLOCK_SIZE
    over = -(-s_kv // keys)
    kinds = given.kv_indices.new_zeros((*given.kv_num_blocks.shape, over + 1), dtype=torch.int8)
    for kind, counts, indices in (
        (_PARTIAL, given.kv_num_blocks, given.kv_indices),
        (_FULL, given.full_kv_num_blocks, given.full_kv_indices),
    ):
        if counts is not None and indices is not None:
            listed = torch.arange(indices.shape[-1], device=device) < counts[..., None]
            kinds.scatter_(
                -1, indices.long().where(listed & (indices >= 0), over).clamp(max=over), kind
            )
    kinds = kinds[(None,) * (4 - kinds.dim())][:, :, : -(-s_q // rows), :over]
    if given.mask_mod is noop_mask:
        return from_blocks(kinds > 0, (rows, keys), s_q=s_q, s_kv=s_kv)

    def shows(b: Any, h: Any, q: Any, k: Any) -> Any:
        """An axis of 1 broadcasts, since indices are clamped."""
        kind = kinds[b, h, q // rows, k // keys]
        return (kind == _FULL) | ((kind == _PARTIAL) & given.mask_mod(b, h, q, k))

    return from_function(shows, *planes, s_q, s_kv, device=device)
