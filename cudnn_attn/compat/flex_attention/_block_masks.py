"""PyTorch's `BlockMask`, to and from a `Mask`."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as pytorch
from torch.nn.attention.flex_attention import BlockMask
from torch.nn.functional import pad

import cudnn_attn as ca
from cudnn_attn.errors import invalid
from cudnn_attn.functions import program
from cudnn_attn.functions.tracing import trace_mask_mod
from cudnn_attn.kernels.mask_tiles import TILE
from cudnn_attn.masks.forms import may_read_back
from cudnn_attn.runtime.torch_private import version_of

_PARTIAL, _FULL = 1, 2


class _Source(NamedTuple):
    """All that a `BlockMask` shows depends on. Holding the tensors keeps their addresses theirs."""

    planes: tuple[int, int]
    facts: object  # None if a tensor can change unnoticed
    tensors: tuple[Tensor, ...]


_converted = weakref.WeakKeyDictionary[BlockMask, tuple[_Source, ca.masks.Mask]]()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def create_block_mask(
    mask_mod: Callable[..., Any],
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Any = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    **options: Any,
) -> BlockMask:
    """PyTorch's own `BlockMask`, made with no entry for each score. `_compile` changes nothing.

    With a `BLOCK_SIZE` that is no multiple of 64, or further `options`, PyTorch makes it.
    """
    sizes = tuple(BLOCK_SIZE) if isinstance(BLOCK_SIZE, tuple | list) else (BLOCK_SIZE,) * 2
    if len(sizes) != 2 or not all(type(size) is int and size > 0 for size in sizes):
        raise invalid("BLOCK_SIZE", repr(BLOCK_SIZE), "a positive integer, or two")
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    if options or sizes[0] % TILE or sizes[1] % TILE:
        return pytorch.create_block_mask(
            mask_mod, B, H, Q_LEN, KV_LEN, device, BLOCK_SIZE, **options
        )
    mask = ca.masks.from_function(mask_mod, B, H, Q_LEN, KV_LEN, device=device)
    tiles = mask._form[0]
    full = tiles[:, :, : Q_LEN // TILE, : KV_LEN // TILE] == 1  # as in PyTorch, no cut block is
    blocks = -(-Q_LEN // sizes[0]), -(-KV_LEN // sizes[1])
    full = _by_block(full, blocks, sizes).all((3, 5))
    partial = _by_block(tiles != 0, blocks, sizes).any((3, 5)) & ~full
    lists = *_listed(partial), *_listed(full)
    made = BlockMask.from_kv_blocks(*lists, (sizes[0], sizes[1]), mask_mod, (Q_LEN, KV_LEN))
    if may_read_back(mask.device):
        _converted[made] = _source(made, B or 1, H or 1, mask.device), mask
    return made


def _by_block(tiles: Tensor, blocks: tuple[int, int], sizes: tuple[int, ...]) -> Tensor:
    down, over = (size // TILE for size in sizes)
    margins = 0, blocks[1] * over - tiles.shape[3], 0, blocks[0] * down - tiles.shape[2]
    return pad(tiles, margins).reshape(*tiles.shape[:2], blocks[0], down, blocks[1], over)


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    order = blocks.byte().argsort(dim=-1, descending=True, stable=True)
    return blocks.sum(-1, dtype=torch.int32), order.int()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def mask_of(given: object, shape: tuple[int, int, int, int], device: torch.device) -> ca.masks.Mask:
    """It is made again whenever what the `mask_mod` captures has changed, as in PyTorch."""
    if isinstance(given, ca.masks.Mask):
        return given
    if not isinstance(given, BlockMask):
        raise invalid("block_mask", type(given).__name__, "a BlockMask, a Mask or None")
    planes = (1, 1, *given.kv_num_blocks.shape[:-1])[-2:]
    if tuple(given.seq_lengths) != shape[2:] or any(
        n not in (1, m) for n, m in zip(planes, shape, strict=False)
    ):
        expected = f"shape (1 or {shape[0]}, 1 or {shape[1]}, {shape[2]}, {shape[3]})"
        raise invalid("block_mask", f"shape {(*planes, *given.seq_lengths)}", expected)
    if given.kv_indices.device != device:
        raise invalid("block_mask", f"one on {given.kv_indices.device}", f"a mask on {device}")
    source, known = _source(given, *shape[:2], device), _converted.get(given)
    if not may_read_back(device):  # a CUDA graph must follow its tensors
        return _convert(given, source.planes, device)
    if known is None or source.facts is None or known[0][:2] != source[:2]:
        known = _converted[given] = source, _convert(given, source.planes, device)
    return known[1]


def _source(given: BlockMask, b: int, h: int, device: torch.device) -> _Source:
    """In its partial blocks, a `BlockMask` that broadcasts still gives the function each index."""
    traced = trace_mask_mod(given.mask_mod, device)
    inputs = program.dependencies(program.parse(traced.text))[-1]
    own = (1, 1, *given.kv_num_blocks.shape[:-1])[-2:]
    planes = b if 1 in inputs else own[0], h if 2 in inputs else own[1]
    lists = given.kv_num_blocks, given.kv_indices, given.full_kv_num_blocks, given.full_kv_indices
    tensors = (*traced.tensors, *(x for x in lists if x is not None))
    states = [(version_of(x), x.data_ptr(), x.shape, x.stride()) for x in tensors]
    unversioned = any(state[0] is None for state in states[: len(traced.tensors)])
    return _Source(planes, None if unversioned else (traced[:2], states), tensors)


def _convert(given: BlockMask, planes: tuple[int, int], device: torch.device) -> ca.masks.Mask:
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
    if given.mask_mod is pytorch.noop_mask and max(rows, keys) < 2**30:
        return ca.masks.from_blocks(kinds > 0, (rows, keys), s_q=s_q, s_kv=s_kv)

    def shows(b: Any, h: Any, q: Any, k: Any) -> Any:
        kind = kinds[
            b, h, q // rows, k // keys
        ]  # an axis of 1 broadcasts, since indices are clamped
        return (kind == _FULL) | ((kind == _PARTIAL) & given.mask_mod(b, h, q, k))

    return ca.masks.from_function(shows, *planes, s_q, s_kv, device=device)
