"""What holds for both forms of a mask, and the operators that make a `Tiled`."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from cudnn_attn.checks.ranges import Fault
from cudnn_attn.checks.tensors import tensor
from cudnn_attn.checks.values import round_up
from cudnn_attn.errors import invalid
from cudnn_attn.functions.evaluation import Evaluation
from cudnn_attn.functions.program import Pending, Traced
from cudnn_attn.functions.strays import strays_of_program
from cudnn_attn.kernels.mask_tiles import WORDS, MaskSource, Planes, find_patterns, tiles_of
from cudnn_attn.kernels.programs import ProgramParams
from cudnn_attn.kernels.ranges import check_strays
from cudnn_attn.masks.tiled import Tiled
from cudnn_attn.masks.toggles import Toggles
from cudnn_attn.runtime import settings
from cudnn_attn.runtime.faults import checking_now
from cudnn_attn.runtime.launches import recorded, stop_recording
from cudnn_attn.runtime.torch_private import is_traced
from cudnn_attn.sequences.lengths import is_capturing

Form = Toggles | Tiled
_SCHEMA = (
    "Tensor {0}, SymInt {0}_size, bool {0}_by_row, bool {0}_causal,"
    " Tensor? {0}_patterns, SymInt {0}_rows"
)


def may_read_back(device: torch.device) -> bool:
    return not (is_traced() or is_capturing(device))


def is_transient(form: Form | None) -> bool:
    return isinstance(form, Tiled) and form.transient


def flatten(form: Form) -> tuple[Any, ...]:
    """As an operator's arguments."""
    if isinstance(form, Toggles):
        return *form, None, 0
    return form.index, form.keys, True, False, form.patterns, form.rows


def unflatten(
    data: Tensor, size: int, by_row: bool, causal: bool, patterns: Tensor | None, rows: int
) -> Form:
    """Checked, since an operator can be called directly."""
    fits = data.dtype is torch.int32 and data.dim() == 4 and data.numel()
    if fits and patterns is not None:
        fits = data.shape == tiles_of((*data.shape[:2], rows, size)) and patterns.shape[0] > 1
        fits = fits and (patterns.shape[1:], patterns.dtype) == ((WORDS,), data.dtype)
        fits = fits and patterns.device == data.device
    if not fits:
        raise invalid("mask", f"{data.dtype} {tuple(data.shape)}", "a Mask's toggles or tiles")
    return (
        Toggles(data, size, by_row, causal)
        if patterns is None
        else Tiled(data, patterns, rows, size)
    )


def source_of(form: Form, query_heads: int, held: list[Tensor]) -> MaskSource:
    """For a kernel. `held` gets any copies."""

    def address(x: Tensor) -> int:
        if not x.is_contiguous() or x.data_ptr() % 16:
            held.append(x := x.clone(memory_format=torch.contiguous_format))
        return x.data_ptr()

    planes = Planes.of(form.shape, query_heads)
    if isinstance(form, Tiled):
        return MaskSource(
            address(form.index), address(form.patterns), planes, form.patterns.shape[0]
        )
    width = round_up(form.at.shape[3], 4)
    if width > form.at.shape[3]:
        held.append((form := form.widened(width)).at)
    return MaskSource(address(form.at), 0, planes, width, form.by_row, form.causal)


def of_function(
    traced: Traced | Pending,
    shape: Sequence[int],
    device: torch.device,
    known: Tensor | None,
    may_wait: bool = True,
) -> Tiled:
    """`known` spares a kernel work: 0 for tiles that are empty, 1 for full ones, and else 2."""
    if isinstance(traced, Pending):
        from cudnn_attn.masks import dynamo

        found = dynamo.tiles_of_function(traced.handle, shape, device, known)
        return Tiled(found[0], found[1], shape[2], shape[3])
    if not is_traced():
        return _of_function(traced, shape, device, known, may_wait and may_read_back(device))
    numbers, integers = traced.encoded_numbers()
    tensors = [x if x.dim() else x.to(device) for x in traced.tensors]
    given = traced.text, numbers, tensors, list(shape), device, integers or None, known
    return Tiled(*torch.ops.cudnn_attn.mask_of_function(*given), *shape[2:])


def _of_function(
    traced: Traced, shape: Sequence[int], device: torch.device, known: Tensor | None, reads: bool
) -> Tiled:
    if device.type == "cuda":
        held: list[Tensor] = []
        program = traced.text, ProgramParams.of(traced, Fault.MASK_MOD, held)
        waits = reads and traced.tensors and settings.checking()
        with checking_now(device) if waits else contextlib.nullcontext():
            found = find_patterns(shape, device, reads, program=program, known=known)
            return Tiled(*found, shape[2], shape[3])
    stop_recording()
    steps, strays = strays_of_program(traced.text)
    score = torch.zeros((), dtype=torch.float32, device=device)

    def shows(*place: Tensor) -> Tensor:
        values = Evaluation(steps, traced, (score, *place))
        if strays[-1]:
            check_strays(values[strays[-1]], Fault.MASK_MOD)
        return values[len(strays) - 1]

    return Tiled.in_pytorch(shows, shape, device)


def joined(a: Form, b: Form, either: bool) -> Tiled:
    """What either shows, or else what both do."""
    if not is_traced():
        return _joined(a, b, either, may_read_back(a.device))
    found = torch.ops.cudnn_attn.join_masks(*flatten(a), *flatten(b), either)
    return Tiled(*found, *a.shape[2:])  # type: ignore[call-arg]


def as_tiled(form: Form) -> Tiled:
    return form if isinstance(form, Tiled) else joined(form, form, False)


def _joined(a: Form, b: Form, either: bool, reads: bool) -> Tiled:
    shape = _joint_shape(a, b)
    if a.device.type == "cuda":
        held: list[Tensor] = []
        masks = either, source_of(a, shape[1], held), source_of(b, shape[1], held)
        return Tiled(*find_patterns(shape, a.device, reads, masks=masks), *shape[2:])

    def shows(entry: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        x, y = (m.shows(entry % m.shape[0], head % m.shape[1], query, key) for m in (a, b))
        return x | y if either else x & y

    return Tiled.in_pytorch(shows, shape, a.device)


def _joint_shape(a: Form, b: Form) -> tuple[int, int, int, int]:
    return max(a.shape[0], b.shape[0]), max(a.shape[1], b.shape[1]), a.shape[2], a.shape[3]


def _with_room_for_all(made: Tiled) -> tuple[Tensor, Tensor]:
    """In traced code no size may depend on values."""
    spare = 2 + made.index.numel() - made.patterns.shape[0]
    return made.index, pad(made.patterns, (0, 0, 0, spare)) if spare else made.patterns


def empty_tiles(shape: Sequence[int], device: torch.device) -> tuple[Tensor, Tensor]:
    index = torch.empty(tiles_of(shape), dtype=torch.int32, device=device)
    return index, index.new_empty((2 + index.numel(), WORDS))


@torch.library.custom_op("cudnn_attn::mask_of_function", mutates_args=())
@recorded
def _mask_of_function(
    program: str,
    numbers: str,
    tensors: list[Tensor],
    shape: list[int],
    device: torch.device,
    integers: list[int] | None = None,
    known: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    traced = Traced.checked("mask_mod", program, numbers, tensors, device, integers or ())
    if known is not None:
        tensor("known", known, tiles_of(shape), torch.int8, device)
    return _with_room_for_all(_of_function(traced, shape, device, known, False))


_mask_of_function.register_fake(lambda *x: empty_tiles(*x[3:5]))

torch.library.custom_op(
    "cudnn_attn::join_masks",
    lambda *x: _with_room_for_all(_joined(unflatten(*x[:6]), unflatten(*x[6:12]), x[12], False)),
    mutates_args=(),
    schema=f"({_SCHEMA.format('a')}, {_SCHEMA.format('b')}, bool either) -> (Tensor, Tensor)",
).register_fake(
    lambda *x: empty_tiles(_joint_shape(unflatten(*x[:6]), unflatten(*x[6:12])), x[0].device)
)


@torch.library.custom_op(
    "cudnn_attn::new_mask", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def in_new_storage(data: Tensor) -> Tensor:
    """What is prepared of a mask is found by its storage, which compiled code would use again."""
    return data.clone(memory_format=torch.contiguous_format)


in_new_storage.register_fake(lambda data: data.new_empty(data.shape))
