"""TensorRT-LLM's packed bit mask. docs/masks.md gives the place of each bit."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cudnn_attn.checks import tensors as tensor_checks
from cudnn_attn.checks import values
from cudnn_attn.checks.ranges import Fault
from cudnn_attn.checks.values import round_up
from cudnn_attn.errors import invalid
from cudnn_attn.kernels.masks import pack_mask
from cudnn_attn.kernels.padding import running_sums
from cudnn_attn.kernels.ranges import checked_indices
from cudnn_attn.runtime import settings
from cudnn_attn.sequences import lengths
from cudnn_attn.sequences.lengths import INT32_MAX, Lengths

_KINDS = ("padding", "causal", "sliding_window", "custom")
_DTYPES = (torch.bool, torch.int32, torch.float16, torch.bfloat16, torch.float32)
_ROWS, _COLUMNS = 128, 256  # each sequence's rows, and the columns, are multiples of these


@dataclass(frozen=True, eq=False)
class PackedMask:
    """What `pack` returns. As `mask=`, its tensors are read afresh at each call.

    Attributes:
        words: int32 `(rows, up(max_len_kv, 256) / 32)`. Any rows past `cu_mask_rows[-1]` are 0.
        cu_mask_rows: int32 `(b + 1,)`: each sequence's first row.
    """

    words: Tensor
    cu_mask_rows: Tensor
    max_len_q: int
    max_len_kv: int

    def to_dense(self) -> Tensor:
        """bool `(b, 1, max_len_q, max_len_kv)`, True where a bit is set."""
        words, starts = self.words, self.cu_mask_rows.long()[:, None]
        shape = (starts.shape[0] - 1, 1, self.max_len_q, self.max_len_kv)
        if not words.numel():
            return words.new_zeros(shape, dtype=torch.bool)
        row = starts[:-1] + torch.arange(self.max_len_q, device=words.device)
        real, row = row < starts[1:], row.clamp(0, words.shape[0] - 1)
        # The axes: tile row, tile column, sixteen rows, row out of eight, pair of columns.
        tiles = words.view(-1, words.shape[1] // 2, 4, 8, 4)
        held = (
            tiles[row // 64, :, row % 64 // 16, row % 8]
            >> (row % 16 // 8 * 2).int()[..., None, None]
        )
        eights, pair = (torch.arange(n, dtype=torch.int32, device=words.device) for n in (8, 2))
        bits = held[..., None, :, None] & (1 << (4 * eights[:, None, None] + pair))
        return ((bits != 0).flatten(2)[..., : self.max_len_kv] & real[..., None])[:, None]


def pack(
    lens_q: Lengths,
    lens_kv: Lengths,
    *,
    kind: str | None = None,
    window: int | None = None,
    mask: Tensor | None = None,
    valid_value: float = True,
    max_len_q: int | None = None,
    max_len_kv: int | None = None,
    out: Tensor | None = None,
) -> PackedMask:
    """Packs a mask into TensorRT-LLM's bits.

    Args:
        lens_q: Each sequence's number of queries.
        lens_kv: Each sequence's number of keys.
        kind: "padding", "causal" (top-left), "sliding_window" or "custom". By default it is custom
            with a `mask`, and causal without.
        window: How many keys a row sees in a sliding window, its own among them.
        mask: `(b, max_len_q, max_len_kv)`, or `(tokens, max_len_kv)` with the queries packed, in
            bool, int32, float16, bfloat16 or float32.
        valid_value: What `mask` holds where a key is visible.
        max_len_q: The longest length. When both maxima are given, here or by the shape of `mask`,
            nothing is read back from a GPU, and `words` has room for every sequence to be longest.
        max_len_kv: The same for keys.
        out: A contiguous int32 tensor to hold `words`. It may have more rows than needed.
    """
    bounds = _bounds(kind, window, mask)
    number = _valid_number(valid_value, mask)
    given = [x for x in (mask, out, lens_q, lens_kv) if isinstance(x, Tensor)]
    device = given[0].device if given else torch.device("cpu")
    column_q = lengths.as_column("lens_q", lens_q, device)
    column_kv, b = lengths.as_column("lens_kv", lens_kv, device), column_q.shape[0]
    if column_kv.shape[0] != b:
        raise invalid("lens_kv", column_kv.shape[0], f"{b} entries, like lens_q")
    if mask is not None:
        max_len_q, max_len_kv = _maxima_of(mask, b, max_len_q, max_len_kv)
    max_len_q, known = _longest("q", lens_q, max_len_q)
    max_len_kv, _ = _longest("kv", lens_kv, max_len_kv)
    rows = b * round_up(max_len_q, _ROWS)
    if known is not None:
        rows = sum(round_up(length, _ROWS) for length in known)
        if mask is not None and mask.dim() == 2 and len(mask) < sum(known):
            raise invalid("mask", f"{len(mask)} rows", f"a row for each of {sum(known)} queries")
    if rows > INT32_MAX:
        raise invalid("max_len_q", max_len_q, f"at most {INT32_MAX} rows in the whole batch")
    width = round_up(max_len_kv, _COLUMNS) // 32
    if out is None:
        out = torch.empty((rows, width), dtype=torch.int32, device=device)
    else:
        tensor_checks.tensor("out", out, None, torch.int32, device)
        if out.dim() != 2 or out.shape[1] != width or out.shape[0] < rows or out.shape[0] % 64:
            expected = f"shape ({rows}, {width}), or more rows in a multiple of 64"
            raise invalid("out", f"shape {tuple(out.shape)}", expected)
        if not out.is_contiguous():
            raise invalid("out", f"strides {out.stride()}", "a contiguous tensor")
    mask = None if mask is None else mask.detach()
    cu_mask_rows = _pack(out, column_q, column_kv, max_len_q, max_len_kv, *bounds, mask, number)
    return PackedMask(out, cu_mask_rows, max_len_q, max_len_kv)


def _bounds(kind: object, window: object, mask: object) -> tuple[int, int]:
    """The least and the most `column - row` of a set bit."""
    if kind is None:
        kind = "causal" if mask is None else "custom"
    if not isinstance(kind, str) or kind.lower() not in _KINDS:
        hint = values.suggestion(str(kind).lower(), _KINDS)
        raise invalid("kind", f"{kind!r}{hint}", "one of " + ", ".join(_KINDS))
    kind = kind.lower()
    for name, value, user in (("mask", mask, "custom"), ("window", window, "sliding_window")):
        if value is None and kind == user:
            raise invalid(name, None, f"a value, since kind is {kind!r}")
        if value is not None and kind != user:
            raise invalid(name, type(value).__name__, f"None, unless kind is {user!r}")
    if kind == "sliding_window":
        return 1 - min(values.integer("window", window, 1), INT32_MAX), 0
    return -INT32_MAX, 0 if kind == "causal" else INT32_MAX


def _valid_number(value: object, mask: Tensor | None) -> float:
    number = float(value) if isinstance(value, bool) else values.real("valid_value", value)
    if mask is None:
        if number != 1:
            raise invalid("valid_value", value, "the default, as there is no mask")
    elif tensor_checks.plain_tensor("mask", mask).dtype not in _DTYPES:
        raise invalid("mask", mask.dtype, "dtype bool, int32, float16, bfloat16 or float32")
    elif not mask.is_floating_point():
        least, most = (0, 1) if mask.dtype is torch.bool else (-INT32_MAX - 1, INT32_MAX)
        if number != int(number) or not least <= number <= most:
            raise invalid("valid_value", value, f"a value that {mask.dtype} can hold")
    return number


def _maxima_of(
    mask: Tensor, b: int, max_q: int | None, max_kv: int | None
) -> tuple[int | None, int]:
    if mask.dim() not in (2, 3) or (mask.dim() == 3 and mask.shape[0] != b):
        expected = f"shape (b = {b}, max_len_q, max_len_kv) or (tokens, max_len_kv)"
        raise invalid("mask", f"shape {tuple(mask.shape)}", expected)
    rows = mask.shape[1] if mask.dim() == 3 else max_q
    for name, size, held in (("max_len_q", max_q, rows), ("max_len_kv", max_kv, mask.shape[-1])):
        if size is not None and size != held:
            raise invalid(name, size, f"{held}, as in the shape of mask")
    return rows, mask.shape[-1]


def _longest(side: str, lens: Lengths, given: int | None) -> tuple[int, list[int] | None]:
    """The longest length, and all the lengths if they were read."""
    most = None if given is None else values.size(f"max_len_{side}", given)
    if most is not None and not settings.reads_back(lens):
        return most, None
    known = lengths.on_host(f"lens_{side}", lens, most)
    return max(known, default=0) if most is None else most, known


@torch.library.custom_op("cudnn_attn::pack_mask", mutates_args=("words",))
def _pack(
    words: Tensor,
    lens_q: Tensor,
    lens_kv: Tensor,
    max_len_q: int,
    max_len_kv: int,
    low: int,
    high: int,
    mask: Tensor | None,
    valid_value: float,
) -> Tensor:
    cu_mask_rows = running_sums(
        lens_q, max_len_q, _ROWS, len(words), Fault.MASK_LENS_Q, Fault.MASK_ROWS
    )
    lens_kv = checked_indices(lens_kv, max_len_kv + 1, Fault.MASK_LENS_KV)
    fill = pack_mask if words.is_cuda else _pack_in_pytorch
    lens, maxima = (lens_q, lens_kv), (max_len_q, max_len_kv)
    fill(words, cu_mask_rows, lens, maxima, (low, high), mask, valid_value)
    return cu_mask_rows


_pack.register_fake(lambda words, lens_q, *_: words.new_empty(lens_q.shape[0] + 1))


def _pack_in_pytorch(
    words: Tensor,
    cu_mask_rows: Tensor,
    lens: tuple[Tensor, Tensor],
    maxima: tuple[int, int],
    bounds: tuple[int, int],
    mask: Tensor | None,
    valid_value: float,
) -> None:
    if mask is not None and mask.dim() == 2:
        checked_indices(lens[0].sum(), len(mask) + 1, Fault.MASK_ROWS)
    words.zero_()
    lens_q, lens_kv = (x.tolist() for x in lens)
    weights, token = 1 << torch.arange(32, device=words.device), 0
    for i, (start, len_q, len_kv) in enumerate(
        zip(cu_mask_rows.tolist(), lens_q, lens_kv, strict=False)
    ):
        for top in range(0, len_q if len_kv else 0, 64):
            rows = min(64, len_q - top)
            if mask is None:
                seen = words.new_ones((rows, len_kv), dtype=torch.bool)
                seen = seen.triu(top + bounds[0]).tril(top + bounds[1])
            else:
                source = mask[i] if mask.dim() == 3 else mask[token:]
                seen = source[top : top + rows, :len_kv] == mask.new_tensor(valid_value)
            bits = seen.new_zeros((64, words.shape[1] * 32))
            bits[: len(seen), :len_kv] = seen
            # Rows split as 4 x 2 x 8 and a tile's columns as 8 x 4 x 2; a word takes 8 x 2 x 2.
            by_word = (
                bits.view(4, 2, 8, -1, 8, 4, 2).permute(3, 0, 2, 5, 4, 1, 6).reshape(64, -1, 32)
            )
            words[start + top : start + top + 64] = (by_word * weights).sum(-1)
        token += len_q
