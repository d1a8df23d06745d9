"""`Padded`, `Packed` and `Paged`: where each sequence's tokens are.

They only refer to the caller's tensors, whose values are read on the device at each call.
"""

import dataclasses
import itertools
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from cudnn_attn.checks import values
from cudnn_attn.errors import invalid
from cudnn_attn.sequences.lengths import on_host


class _Movable:
    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Self:
        """With its tensors on another device."""
        seqs: Any = self
        given, later = columns(seqs), values.flag("non_blocking", non_blocking)
        # A tensor that both sides read stays one, since that marks self-attention.
        distinct = {id(x): x for x in given.values()}
        moved = {key: x.to(device=device, non_blocking=later) for key, x in distinct.items()}
        result: Self = dataclasses.replace(seqs, **{n: moved[id(x)] for n, x in given.items()})
        return result


@dataclass(frozen=True, eq=False)
class Padded(_Movable):
    """One sequence in each batch entry, with padding on either side of it.

    Each argument is an int32 or int64 tensor of shape `(b,)`.

    Args:
        lens_q: How many queries are real. None means every row from the start on.
        lens_kv: How many keys are real. None copies `lens_q`, and `starts_q` with it.
        starts_q: The row of the first real query, for left padding. None means 0.
        starts_kv: The row of the first real key.
        kv_batch_index: The batch entry of k and v that each sequence reads.
    """

    lens_q: Tensor | None = None
    lens_kv: Tensor | None = None
    _: KW_ONLY
    starts_q: Tensor | None = None
    starts_kv: Tensor | None = None
    kv_batch_index: Tensor | None = None

    def __post_init__(self) -> None:
        _check(self)


@dataclass(frozen=True, eq=False)
class Packed(_Movable):
    """Sequences laid end to end along the token axis of `(tokens, h, d)` tensors.

    Args:
        cu_seqlens_q: `(b + 1,)` int32 or int64. Sequence `i` owns the queries from entry `i` up to
            entry `i + 1`.
        cu_seqlens_kv: The same for keys. None copies the query side, with `used_q` and `max_len_q`.
        used_q: `(b,)`. How many of the queries that a sequence owns are real. None means all.
        used_kv: The same for keys.
        max_len_q: The longest query length, as a hint. A longer sequence is never cut: it is
            computed in full, or is an error on an engine that needs the bound.
        max_len_kv: The same for keys.
    """

    cu_seqlens_q: Tensor
    cu_seqlens_kv: Tensor | None = None
    _: KW_ONLY
    used_q: Tensor | None = None
    used_kv: Tensor | None = None
    max_len_q: int | None = None
    max_len_kv: int | None = None

    def __post_init__(self) -> None:
        if self.cu_seqlens_q is None:
            raise invalid("cu_seqlens_q", None, "a tensor")
        _check(self)

    @classmethod
    def from_lengths(
        cls, lengths: Iterable[int] | Tensor, *, device: torch.device | str | int | None = None
    ) -> Self:
        """A self-attention batch of sequences with these lengths, which are read on the host."""
        if device is None and isinstance(lengths, Tensor):
            device = lengths.device
        sizes = on_host("lengths", lengths)
        bounds = torch.tensor([0, *itertools.accumulate(sizes)], dtype=torch.int32, device=device)
        return cls(bounds, max_len_q=max(sizes, default=0))


@dataclass(frozen=True, eq=False)
class Paged(_Movable):
    """Keys and values in a pool of pages, `(pages, page size, hg, d)` or as `layout` orders them.

    Args:
        page_table: `(b, entries)` int32 or int64: each sequence's pages, in order. Sequences may
            share pages. Entries beyond a sequence's length may hold anything.
        lens_kv: `(b,)`. How many keys each sequence has, those of its queries among them.
        cu_seqlens_q: `(b + 1,)`, when q is packed as `(tokens, h, d)`. None means that every row
            of a dense q is a query.
        max_len_q: The longest length in `cu_seqlens_q`, as a hint like that of `Packed`.
    """

    page_table: Tensor
    lens_kv: Tensor
    _: KW_ONLY
    cu_seqlens_q: Tensor | None = None
    max_len_q: int | None = None

    def __post_init__(self) -> None:
        for name in ("page_table", "lens_kv"):
            if getattr(self, name) is None:
                raise invalid(name, None, "a tensor")
        if self.max_len_q is not None and self.cu_seqlens_q is None:
            raise invalid("max_len_q", self.max_len_q, "None, unless cu_seqlens_q is given")
        _check(self)


Seqs = Padded | Packed | Paged

_KINDS = (Padded, Packed, Paged)
_FIELDS = {kind: [field.name for field in dataclasses.fields(kind)] for kind in _KINDS}
_MAXIMA = {kind: [name for name in _FIELDS[kind] if name.startswith("max_")] for kind in _KINDS}
_COLUMNS = {kind: [name for name in _FIELDS[kind] if name not in _MAXIMA[kind]] for kind in _KINDS}


def _kind(seqs: Seqs) -> type[Seqs]:
    return Packed if isinstance(seqs, Packed) else Paged if isinstance(seqs, Paged) else Padded


def columns(seqs: Seqs) -> dict[str, Tensor]:
    """The tensors that were given, by argument name."""
    names = _COLUMNS[_kind(seqs)]
    return {name: getattr(seqs, name) for name in names if getattr(seqs, name) is not None}


def query_bounds(seqs: Seqs | None) -> Tensor | None:
    """`cu_seqlens_q`, when the queries are packed."""
    return seqs.cu_seqlens_q if isinstance(seqs, Packed | Paged) else None


def sequence_count(name: str, column: Tensor) -> int:
    return column.shape[0] - int(name.startswith("cu_"))


def _check(seqs: Seqs) -> None:
    for name in _MAXIMA[_kind(seqs)]:
        if getattr(seqs, name) is not None:
            object.__setattr__(seqs, name, values.size(name, getattr(seqs, name)))
    given = columns(seqs)
    for name, column in given.items():
        if not isinstance(column, Tensor):
            raise invalid(name, type(column).__name__, "a tensor")
        if column.dtype not in (torch.int32, torch.int64):
            raise invalid(name, column.dtype, "torch.int32 or torch.int64")
        if name == "page_table":
            if column.dim() != 2 or column.shape[1] == 0:
                raise invalid(name, f"shape {tuple(column.shape)}", "shape (b, 1 or more entries)")
        elif column.dim() != 1 or sequence_count(name, column) < 0:
            raise invalid(name, f"shape {tuple(column.shape)}", "one axis, over the sequences")
        lead = next(iter(given))
        count = sequence_count(lead, given[lead])
        if sequence_count(name, column) != count:
            expected = f"entries for {count} sequences, like {lead}"
            raise invalid(name, f"shape {tuple(column.shape)}", expected)


def _register(kind: type[Seqs]) -> None:
    def flatten(seqs: Seqs) -> tuple[list[Tensor], Any]:
        given = columns(seqs)
        maxima = [getattr(seqs, name) for name in _MAXIMA[kind]]
        return list(given.values()), [list(given), maxima]

    def flatten_with_keys(seqs: Seqs) -> tuple[list[tuple[Any, Tensor]], Any]:
        keyed = [(pytree.GetAttrKey(name), column) for name, column in columns(seqs).items()]
        return keyed, flatten(seqs)[1]

    def unflatten(leaves: Iterable[Any], context: Any) -> Seqs:
        # The leaves of a mapped tree need not be tensors, so this goes around the checks.
        seqs = object.__new__(kind)
        fields = [(name, None) for name in _COLUMNS[kind]]
        fields += [
            *zip(context[0], leaves, strict=True),
            *zip(_MAXIMA[kind], context[1], strict=True),
        ]
        for name, value in fields:
            object.__setattr__(seqs, name, value)
        return seqs

    pytree.register_pytree_node(
        kind,
        flatten,
        unflatten,
        serialized_type_name=f"cudnn_attn.{kind.__name__}",
        flatten_with_keys_fn=flatten_with_keys,
    )


_register(Padded)
_register(Packed)
_register(Paged)
