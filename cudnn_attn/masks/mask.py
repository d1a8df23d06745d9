"""`Mask`: which keys each query sees, held as ranges or as tiles."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from cudnn_attn.checks import values
from cudnn_attn.errors import invalid
from cudnn_attn.kernels.mask_tiles import TILE
from cudnn_attn.masks import arguments, forms, pictures
from cudnn_attn.masks.forms import Form
from cudnn_attn.masks.tiled import Tiled, stacked
from cudnn_attn.masks.toggles import USUAL_WIDTH, Toggles, combined, concatenated
from cudnn_attn.masks.transpose import transposed
from cudnn_attn.runtime.torch_private import is_traced
from cudnn_attn.sequences.lengths import on_host


class Mask:
    """An immutable mask, with no entry for each score. The functions of `ca.masks` make one.

    `a & b` shows what both show, and `a | b` what either does. A mask is prepared at its first
    use, so make it once for all layers. `print(mask)` draws it, and so does a notebook.
    """

    _recorded = ("_form",)
    _transient: Tiled | None = None  # the same tiles, as compiled code has made them

    def __init__(self, toggles: Form) -> None:
        if not isinstance(toggles, Toggles | Tiled):
            raise invalid("Mask", "a direct call", "one of the functions of ca.masks to make it")
        form = toggles.widened(USUAL_WIDTH) if isinstance(toggles, Toggles) else toggles
        self._form = _with_data(form, forms.in_new_storage(form[0])) if is_traced() else form
        self._parts: dict[tuple[int, ...], Mask] = {}
        if torch.compiler.is_compiling() and isinstance(form, Tiled):
            self._transient = Tiled(form.index, form.patterns, form.rows, form.keys, True)

    @property
    def _compiled_form(self) -> Form:
        """Compiled code that reads only this one drops `in_new_storage`, and so stays whole."""
        is_compiling = torch.compiler.is_compiling()
        return self._transient if is_compiling and self._transient is not None else self._form

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 0.1 pickled the form as `_toggles`."""
        self._form, self._parts = state.get("_form") or state["_toggles"], state["_parts"]

    @property
    def shape(self) -> torch.Size:
        """`(b, h, s_q, s_kv)`. The first two broadcast when they are 1."""
        return torch.Size(self._form.shape)

    @property
    def device(self) -> torch.device:
        """Where it is held."""
        return self._form.device

    @property
    def density(self) -> float:
        """The share of pairs that are visible."""
        return self._form.count_visible() / max(self.shape.numel(), 1)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Mask":
        """The mask on another device, or itself if it is there already."""
        form: Any = self._form
        options = {"device": device, "non_blocking": values.flag("non_blocking", non_blocking)}
        moved = form._make(x.to(**options) if isinstance(x, Tensor) else x for x in form)  # type: ignore[call-overload]
        return self if moved[0] is form[0] else Mask(moved)

    def select(self, axis: int, indices: Iterable[int]) -> "Mask":
        """These batch entries, for `axis` 0, or heads. A part is kept, and so prepared once."""
        if values.integer("axis", axis, 0) > 1:
            raise invalid("axis", axis, "0 for the batch, or 1 for the heads")
        picked = on_host("indices", indices)
        if not picked or max(picked) >= self.shape[axis]:
            raise invalid("indices", picked, f"one or more indices below {self.shape[axis]}")
        if (key := (axis, *picked)) not in self._parts:
            data = self._form[0].index_select(axis, torch.tensor(picked, device=self.device))
            self._parts[key] = Mask(_with_data(self._form, data))
        return self._parts[key]

    def to_dense(self) -> Tensor:
        """A bool tensor of this shape, True where visible."""
        return self._form.dense()

    def blocks(self, block: int | Sequence[int]) -> tuple[Tensor, Tensor]:
        """Which blocks are partial and which full, as two bool `(b, h, row blocks, key blocks)`.

        `block` is one size or `(queries, keys)`, in multiples of 64. As in FlexAttention, a block
        that the lengths cut short is never full.
        """
        rows, keys = arguments.per_axis("block", block, 2)
        if rows % TILE or keys % TILE:
            raise invalid("block", repr(block), f"multiples of {TILE}")
        return forms.as_tiled(self._compiled_form).blocks(rows // TILE, keys // TILE)

    def picture(self, cells: int = 32, *, batch: int = 0, head: int = 0) -> str:
        """One batch entry and head as text, at most `cells` rows tall, with queries downward."""
        for name, index, size in (("batch", batch, self.shape[0]), ("head", head, self.shape[1])):
            if values.integer(name, index, 0) >= size:
                raise invalid(name, index, f"an index below {size}")
        cells = values.integer("cells", cells, 1)
        return pictures.as_text(pictures.coverage(self._form, batch, head, cells))

    def __and__(self, other: "Mask") -> "Mask":
        return _joined(self, other, False) if isinstance(other, Mask) else NotImplemented

    def __or__(self, other: "Mask") -> "Mask":
        return _joined(self, other, True) if isinstance(other, Mask) else NotImplemented

    def __bool__(self) -> bool:
        raise invalid("mask", "`and`, `or` or `if`", "masks to be combined with & and |")

    def __repr__(self) -> str:
        return f"Mask(shape={tuple(self.shape)}, device='{self.device}')"

    def __str__(self) -> str:
        return f"{self!r}, {self.density:.1%} visible\n{self.picture()}"

    def _repr_png_(self) -> bytes:
        return pictures.as_png(pictures.coverage(self._form, 0, 0, pictures.PIXELS))


def stack(masks: Iterable[Mask]) -> Mask:
    """Masks of the same lengths, one after another along the batch."""
    given = list(masks) if isinstance(masks, Iterable) else []
    if not given or not all(isinstance(mask, Mask) for mask in given):
        raise invalid("masks", repr(given or masks), "one or more masks")
    parts = _on_one_axis(given, broadcast=(1,))
    if parts is None:
        return Mask(stacked([forms.as_tiled(mask._form) for mask in given]))
    if not all(part.causal for part in parts):
        parts = [part.explicit() for part in parts]
    heads = max(part.shape[1] for part in parts)
    return Mask(concatenated([p._replace(at=p.at.expand(-1, heads, -1, -1)) for p in parts], 0))


def _with_data(form: Form, data: Tensor) -> Form:
    """Compiled code in PyTorch 2.11 cannot return what `_replace` makes."""
    return Toggles(data, *form[1:]) if isinstance(form, Toggles) else Tiled(data, *form[1:])


def _joined(first: Mask, second: Mask, either: bool) -> Mask:
    both = _on_one_axis([first, second], broadcast=(0, 1))
    if both is None or not forms.may_read_back(first.device):
        return Mask(forms.joined(first._compiled_form, second._compiled_form, either))
    a, b = both
    causal = (a.causal and b.causal) if either else (a.causal or b.causal)
    return Mask(combined(a, b, operator.or_ if either else operator.and_, causal))


def _on_one_axis(masks: list[Mask], broadcast: tuple[int, ...]) -> list[Toggles] | None:
    """Their toggles, along whichever axis is the more compact for them all.

    None if one is tiled, or if finding that axis would read the device where that cannot be done.
    """
    first = masks[0]
    for mask in masks:
        if mask.device != first.device:
            raise invalid("mask", f"one on {mask.device}", f"a mask on {first.device}")
        clash = any(len({1, *(m.shape[axis] for m in masks)}) > 2 for axis in broadcast)
        if clash or mask.shape[2:] != first.shape[2:]:
            shapes = " and ".join(str(tuple(m.shape)) for m in masks)
            raise invalid("mask", f"shapes {shapes}", "equal lengths, and other sizes equal or 1")
    limit, given = USUAL_WIDTH, [mask._form for mask in masks if isinstance(mask._form, Toggles)]
    if len(given) < len(masks):
        return None
    if all(x.by_row == given[0].by_row for x in given):
        return given
    if not forms.may_read_back(first.device):
        return None
    while True:
        for by_row in (given[0].by_row, not given[0].by_row):
            flipped = [x if x.by_row == by_row else transposed(x, limit) for x in given]
            if all(flipped):
                return list(filter(None, flipped))
        limit *= 8
