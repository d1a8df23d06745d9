"""The usual masks, from a few lengths. Each is for one batch entry; `stack` makes a batch."""

import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from cudnn_attn.checks import tensors as tensor_checks
from cudnn_attn.checks import values
from cudnn_attn.checks.ranges import Fault
from cudnn_attn.checks.values import Device, Window
from cudnn_attn.descriptor.band import Band
from cudnn_attn.errors import invalid
from cudnn_attn.kernels.ranges import checked_indices
from cudnn_attn.masks import arguments, forms
from cudnn_attn.masks.mask import Mask
from cudnn_attn.masks.toggles import Toggles
from cudnn_attn.sequences.lengths import Lengths, on_host, refuse_capture


def documents(
    lengths: Lengths, *, causal: bool = False, length: int | None = None, device: Device = None
) -> Mask:
    """Documents of these lengths, end to end. Each token sees its own document.

    Tokens after the last document, up to a `length` in all, see nothing. Compiled code and a CUDA
    graph take `lengths` as a tensor, if `length` is given.
    """
    if (
        isinstance(lengths, Tensor)
        and length is not None
        and not forms.may_read_back(lengths.device)
    ):
        total, where = arguments.length("length", length), arguments.device(device, lengths)
        column = tensor_checks.column("lengths", lengths).to(where)
        ends = checked_indices(column, total + 1, Fault.LENGTHS).cumsum(0)
        ends = checked_indices(ends, total + 1, Fault.LENGTH)
        ends = pad(pad(ends, (1, 0)), (0, 1), value=total)
        after = torch.searchsorted(ends, torch.arange(total, device=where), right=True)
        starts = ends[after - 1].where(after < len(ends) - 1, total)
        return _square(torch.stack([starts, ends[after]], -1), values.flag("causal", causal))
    sizes = on_host("lengths", lengths)
    spans = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    bounds = _by_segment("lengths", sizes, list(spans), length, arguments.device(device, lengths))
    return _square(bounds, values.flag("causal", causal))


def prefix_lm(
    prefix: int | Lengths,
    lengths: int | Lengths,
    *,
    length: int | None = None,
    device: Device = None,
) -> Mask:
    """Causal, except that every token sees the whole of the first `prefix` tokens.

    Give two integers for one text, or two sequences for documents that each have a prefix.
    """
    single = not isinstance(lengths, Iterable)
    sizes = on_host("lengths", [lengths] if single else lengths)
    prefixes = on_host("prefix", [prefix] if single else prefix)
    if len(prefixes) != len(sizes) or any(p > n for p, n in zip(prefixes, sizes, strict=True)):
        raise invalid("prefix", prefixes, f"one within each of the lengths {sizes}")
    starts = itertools.accumulate(sizes, initial=0)
    spans = [(start, start + n) for start, n in zip(starts, prefixes, strict=False)]
    bounds = _by_segment("lengths", sizes, spans, length, arguments.device(device, lengths))
    ends = bounds[: sum(sizes), 1]
    ends.clamp_(min=positions(len(ends), ends.device) + 1)
    return _square(bounds, causal=False)


def chunked(length: int, chunk: int, *, causal: bool = False, device: Device = None) -> Mask:
    """Each token sees its own chunk of `chunk` tokens. The last chunk may be shorter."""
    length = arguments.length("length", length)
    chunk = min(values.integer("chunk", chunk, 1), length)
    starts = positions(length, arguments.device(device)) // chunk * chunk
    bounds = torch.stack([starts, (starts + chunk).clamp(max=length)], -1)
    return _square(bounds, values.flag("causal", causal))


def shared_question(
    groups: Iterable[Lengths], *, length: int | None = None, device: Device = None
) -> Mask:
    """Causal. Each group lists the length of a question, and then those of its answers.

    An answer sees the question and itself, but no other answer.
    """
    if not isinstance(groups, Iterable):
        raise invalid("groups", repr(groups), "a sequence of sequences of lengths")
    sizes: list[int] = []
    spans, end = [], 0
    for i, group in enumerate(groups):
        parts, first = on_host(f"groups[{i}]", group), end
        for j, size in enumerate(parts):
            start, end = end, end + size
            spans.append((first, first + parts[0], start if j else end, end))
        sizes += parts
    return _square(
        _by_segment("groups", sizes, spans, length, arguments.device(device, groups)), True
    )


def global_window(
    length: int, global_tokens: int, window: Window, *, causal: bool = False, device: Device = None
) -> Mask:
    """A `(left, right)` window, where the first `global_tokens` see all and are seen by all."""
    length, (left, right) = arguments.length("length", length), values.window("window", window)
    count = min(values.integer("global_tokens", global_tokens, 0), length)
    local = Band.of_window(left, right).within(length, length)
    bounds = local.bounds(length, length, arguments.device(device)).clamp(min=count)
    bounds[:count, 0], bounds[:count, 1] = count, length
    leading = (positions(2, bounds.device) * count).expand(length, 2)
    return _square(torch.cat([leading, bounds], -1), values.flag("causal", causal))


def band(
    s_q: int,
    s_kv: int | None = None,
    *,
    causal: bool = False,
    window: Window | None = None,
    sink_tokens: int = 0,
    align: str | int = "bottom_right",
    device: Device = None,
) -> Mask:
    """What these arguments of `attention` show, as a mask to combine with others."""
    s_q = arguments.length("s_q", s_q)
    s_kv = s_q if s_kv is None else arguments.length("s_kv", s_kv)
    left, right = values.window("window", window)
    right = 0 if values.flag("causal", causal) else right
    align = values.alignment("align", align)
    offset = align if isinstance(align, int) else 0 if align == "top_left" else s_kv - s_q
    sinks = values.integer("sink_tokens", sink_tokens, 0)
    given = Band.of_window(left, right, sinks).shifted(offset)
    bounds = given.within(s_q, s_kv).bounds(s_q, s_kv, arguments.device(device))[None, None]
    return _of_rows(bounds, s_kv, causal=given.high is not None and given.high <= 0)


def _by_segment(
    name: str,
    sizes: list[int],
    bounds: Sequence[Sequence[int]],
    length: object,
    device: torch.device,
) -> Tensor:
    """Each token's bounds, from those of the segments that have these sizes."""
    refuse_capture(name, device, "lengths that need no copy from the host")
    used = sum(sizes)
    total = (
        arguments.length(f"sum({name})", used)
        if length is None
        else arguments.length("length", length)
    )
    if total < used:
        raise invalid("length", total, f"at least the {used} tokens in {name}")
    idle = [total] * (len(bounds[0]) if bounds else 2)
    rows = zip([*sizes, total - used], [*bounds, idle], strict=True)
    table = torch.tensor([[size, *row] for size, row in rows], dtype=torch.int32, device=device)
    return table[:, 1:].repeat_interleave(table[:, 0], 0, output_size=total)


def _square(bounds: Tensor, causal: bool) -> Mask:
    return _of_rows(bounds[None, None], len(bounds), causal)


def _of_rows(bounds: Tensor, size: int, causal: bool) -> Mask:
    return Mask(Toggles.of_bounds(bounds, size, by_row=True, causal=causal))


def positions(length: int, device: torch.device) -> Tensor:
    return torch.arange(length, dtype=torch.int32, device=device)
