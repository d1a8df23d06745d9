"""A `Mask` from PyTorch's `BlockMask`."""

import operator
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from cudnn_attn.checks import values
from cudnn_attn.errors import invalid
from cudnn_attn.functions.program import TENSOR_SLOTS, Pending, Traced
from cudnn_attn.functions.tracing import trace_mask_mod, with_trace
from cudnn_attn.kernels.mask_tiles import TILE, tiles_of
from cudnn_attn.masks.forms import may_read_back
from cudnn_attn.masks.functions import by_tile, evaluated, from_blocks
from cudnn_attn.masks.mask import Mask

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

_FULL, _PARTIAL = 1, 2


class _Converted(NamedTuple):
    """A `Mask`, with all that it was made from."""

    facts: tuple[Any, ...]
    contents: Tensor  # the bytes of the block lists and of the captured tensors
    mask: Mask


_converted = weakref.WeakKeyDictionary[Any, _Converted]()


def from_block_mask(block_mask: "BlockMask", b: int, h: int) -> Mask:
    """What FlexAttention shows with this `BlockMask` now, to a batch of `b` with `h` query heads.

    The result is kept, with a copy of the block lists and of what the `mask_mod` captures. A later
    call compares them, which waits for the GPU, and converts anew only if they differ. Compiled
    code and CUDA graphs convert it each time, on the GPU.
    """
    from torch.nn.attention.flex_attention import BlockMask  # it brings in dynamo

    if not isinstance(block_mask, BlockMask):
        raise invalid("block_mask", type(block_mask).__name__, "a BlockMask")
    b, h, device = (
        values.integer("b", b, 1),
        values.integer("h", h, 1),
        block_mask.kv_indices.device,
    )
    planes = _planes(block_mask)
    if any(size != 1 and size != most for size, most in zip(planes, (b, h), strict=True)):
        raise invalid("block_mask", f"sizes {planes}", f"a batch of 1 or {b}, and 1 or {h} heads")
    if not may_read_back(device):  # a graph must follow its tensors
        return _convert(block_mask, b, h)
    traced = trace_mask_mod(block_mask.mask_mod, device)
    planes = _shared(traced, b, h, planes)
    lists = [x for _, *pair in _lists(block_mask) for x in pair]
    tensors = [(x.shape, _without_repeats(x)) for x in (*traced.tensors, *lists)]
    forms = [(shape, x.shape, x.dtype) for shape, x in tensors]
    kinds = [kind for kind, *_ in _lists(block_mask)]
    sizes = planes, block_mask.seq_lengths, block_mask.BLOCK_SIZE
    facts = traced.text, repr(traced.numbers), device, sizes, kinds, forms
    # No version counter sees a write through `.data`, by a CUDA graph, or in inference mode.
    contents = torch.cat([_bytes(x) for _, x in tensors])
    known = _converted.get(block_mask)
    if known is None or known.facts != facts or not torch.equal(known.contents, contents):
        known = _Converted(facts, contents, _convert(block_mask, b, h))
        _converted[block_mask] = known
    return known.mask


def _planes(given: "BlockMask") -> tuple[int, ...]:
    return (1, 1, *given.kv_num_blocks.shape[:-1])[-2:]


def _shared(traced: Traced | Pending, b: int, h: int, planes: Sequence[int]) -> tuple[int, int]:
    """In its partial blocks, a `BlockMask` that broadcasts still gives the function each index."""
    by_entry, by_head = traced.varies
    return b if by_entry else planes[0], h if by_head else planes[1]


def _lists(given: "BlockMask") -> list[tuple[int, Tensor, Tensor]]:
    """Each kind of block that it has, with their counts and indices."""
    lists = [(_PARTIAL, given.kv_num_blocks, given.kv_indices)]
    if given.full_kv_num_blocks is not None and given.full_kv_indices is not None:
        lists.append((_FULL, given.full_kv_num_blocks, given.full_kv_indices))
    return lists


def _without_repeats(x: Tensor) -> Tensor:
    return x[tuple(slice(None if step else 1) for step in x.stride())] if 0 in x.stride() else x


def _bytes(x: Tensor) -> Tensor:
    flat = x.detach().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


def _convert(given: "BlockMask", b: int, h: int) -> Mask:
    from torch.nn.attention.flex_attention import noop_mask

    (s_q, s_kv), device = given.seq_lengths, given.kv_indices.device
    rows, keys = (operator.index(size) for size in given.BLOCK_SIZE)  # never symbols
    over = -(-s_kv // keys)
    kinds = given.kv_indices.new_zeros((*given.kv_num_blocks.shape, over + 1), dtype=torch.int8)
    for kind, counts, indices in _lists(given):
        listed = torch.arange(indices.shape[-1], device=device) < counts[..., None]
        places = indices.long().where(listed & (indices >= 0), over).clamp(max=over)
        # In torch 2.11, Inductor can turn the scatter of a Python int into an int64 tensor.
        kinds.scatter_(-1, places, kinds.new_full(places.shape, kind))
    kinds = kinds[(None,) * (4 - kinds.dim())][:, :, : -(-s_q // rows), :over]
    if given.mask_mod is noop_mask:
        return from_blocks(kinds > 0, (rows, keys), s_q=s_q, s_kv=s_kv)

    def shows(entry: Any, head: Any, q: Any, k: Any) -> Any:
        plane = entry if kinds.shape[0] > 1 else 0, head if kinds.shape[1] > 1 else 0
        kind = kinds[plane[0], plane[1], q // rows, k // keys]
        return (kind == _FULL) | ((kind == _PARTIAL) & given.mask_mod(entry, head, q, k))

    def made(traced: Traced | Pending) -> Mask:
        shape = *_shared(traced, b, h, kinds.shape), s_q, s_kv
        if rows % TILE or keys % TILE:
            return evaluated(traced, shape, device)
        known = by_tile(kinds, (rows, keys), (s_q, s_kv)).expand(tiles_of(shape))
        return evaluated(traced, shape, device, known)

    return with_trace(made, shows, "mask_mod", device, TENSOR_SLOTS)
