"""Families with sparse attention, whose layers pick or compress keys before they call us."""

import functools
import inspect
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._arguments import invalid
from . import _caches, _top_k
from ._documents import add_documents, at_bounds, at_positions, given_bounds
from ._names import is_ours
from ._visibility import Visibility

Forward = Callable[..., Any]
_PARTS = ("indexer", "compressor")
_OF_TOKENS = ("input_ids", "inputs_embeds", "position_ids")


def adapt(family: ModuleType, kinds: list[Any]) -> None:
    """An indexer of single tokens reads the mask on older versions, and bounds on newer ones.

    One that picks blocks of keys is given each document alone, if it is handed the bounds. Any
    other compresses keys, and cannot keep documents apart.
    """
    if build := getattr(family, "build_attention_mask_from_topk", None):
        vars(family)["build_attention_mask_from_topk"] = _top_k.selecting(build)
    layers = [kind for kind in kinds if set(_PARTS) & set(_code(kind).co_names)]
    layers = [kind for kind in layers if kind.__name__.endswith("Attention")]
    if not layers:
        return
    reads_mask = all("sparse_indices" in _code(kind).co_varnames for kind in layers)
    of_blocks = bool(build) and all("block_indices" in _code(kind).co_varnames for kind in layers)
    for kind in kinds:
        names = list(inspect.signature(kind.forward).parameters)[1:]
        if kind in layers:
            kind.forward = _layer(kind.forward, names, of_blocks)
        elif of_blocks and kind.__name__.endswith("Indexer"):
            kind.forward = _top_k.by_document(kind.forward)
        elif not reads_mask and set(_OF_TOKENS) <= set(names) and "layers" in _code(kind).co_names:
            reads_bounds = hasattr(family, "select_indexer_tokens")
            kind.forward = _stack(kind.forward, names, tuple(layers), reads_bounds, of_blocks)


def _code(kind: Any) -> CodeType:
    code: CodeType = inspect.unwrap(kind.forward).__code__
    return code


def _by_name(names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(**dict(zip(names[: len(args)], args, strict=True)), **kwargs)


def _layer(forward: Forward, names: list[str], of_blocks: bool) -> Forward:
    """An indexer reads the mask before we do, and only a true tensor gets compressed keys added."""

    @functools.wraps(forward)
    def adapted(layer: Any, *args: Any, **kwargs: Any) -> Any:
        given = _by_name(names, args, kwargs)
        if not isinstance(mask := given.get("attention_mask"), Visibility):
            has_counts = of_blocks and layer.indexer is not None and is_ours(layer.config)
            return forward(layer, *args, **kwargs, **({_top_k.COUNTS: mask} if has_counts else {}))
        add_documents(mask, given)
        if getattr(layer, "compressor", None) is not None:
            given["attention_mask"] = mask.additive()
        return forward(layer, **given)

    return adapted


def _stack(
    forward: Forward, names: list[str], kinds: tuple[Any, ...], reads_bounds: bool, of_blocks: bool
) -> Forward:
    """Such a model makes no mask of ours, so its documents and its cache are looked at here."""

    @functools.wraps(forward)
    def adapted(model: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_ours(model.config) or "write_index" in kwargs or not _is_sparse(model, kinds):
            return forward(model, *args, **kwargs)
        given = _by_name(names, args, kwargs)
        positions = given.get("position_ids") if given.get("attention_mask") is None else None
        if (cache := _cache_in(given)) is not None:
            _caches.check_step(cache, cache.get_seq_length(), positions, not cache.is_compileable)
        parts = reads_bounds or (of_blocks and not torch.compiler.is_compiling())
        begins = _documents(given, positions, cache, parts)
        if begins is None or (len(begins) == 1 and given_bounds(given) is not None):
            output = forward(model, **given)
        else:
            output = _in_one_row(functools.partial(forward, model), given, begins)
        made = _cache_in(dict(enumerate(output)) if isinstance(output, tuple) else output)
        if made is not None and cache is None:
            _caches.check_step(made, 0, positions, is_alone=True)
        if begins is not None:
            _caches.note_documents(made, begins.reshape(1, -1))
        return output

    return adapted


def _is_sparse(model: torch.nn.Module, kinds: tuple[Any, ...]) -> bool:
    """A config may leave every layer dense."""
    layers = (layer for layer in model.modules() if isinstance(layer, kinds))
    return any(getattr(layer, name, None) is not None for layer in layers for name in _PARTS)


def _cache_in(values: dict[Any, Any]) -> Any:
    return next((value for value in values.values() if hasattr(value, "get_seq_length")), None)


def _documents(
    given: dict[str, Any], positions: Tensor | None, cache: Any, reads_bounds: bool
) -> Tensor | None:
    """Marks the first token of each, if the model is to part any."""
    tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    if tokens is None:
        return None
    b, s = tokens.shape[:2]
    if (bounds := given_bounds(given)) is not None:
        is_padded = (mask := given.get("attention_mask")) is not None and not mask.all()
        if is_padded or (cache is not None and (cache.is_compileable or cache.get_seq_length())):
            raise invalid("cu_seq_lens_q", "a tensor", "None beside padding or a cache")
        name, begins = "cu_seq_lens_q", at_bounds(bounds, b, s)
        if reads_bounds:
            return begins
    elif s > 1 and (restarts := at_positions(positions, s)) is not None:
        name, begins = "position_ids", restarts.expand(b, s)
        if reads_bounds and not torch.compiler.is_compiling():  # a graph cannot count documents
            return begins
    else:
        return None
    where = "a compiled model with no cu_seq_lens_q" if reads_bounds else "attention to key blocks"
    first = "inputs_embeds" if given.get("input_ids") is None else "input_ids"
    given[first] = tokens + _none_in(begins[:, 1:], name, where).to(tokens.device)
    return None


@torch.library.custom_op("cudnn_attn::no_documents", mutates_args=())
def _none_in(begins: Tensor, name: str, where: str) -> Tensor:
    """An operator, so that compiled code makes this check too. Using its 0 keeps it in a graph."""
    if begins.any():
        raise invalid(name, "several", f"one document in each row, for {where}")
    return begins.new_zeros(())


_none_in.register_fake(lambda begins, *_: begins.new_empty(()))


def _in_one_row(forward: Forward, given: dict[str, Any], begins: Tensor) -> Any:
    """The model takes bounds only for a batch of one."""
    b, s = begins.shape
    if given.get("position_ids") is None:
        given["position_ids"] = torch.arange(s, device=begins.device)[None]
    for name in _OF_TOKENS:
        if (x := given.get(name)) is not None:
            given[name] = x.expand(b, *x.shape[1:]).flatten(0, 1)[None]
    bounds = pad(begins.flatten(), (0, 1), value=True).nonzero()[:, 0].int()
    given |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "attention_mask": None}

    def in_rows(x: Any) -> Any:
        if isinstance(x, tuple):
            return tuple(map(in_rows, x))
        is_flat = isinstance(x, Tensor) and x.shape[:2] == (1, b * s)
        return x[0].unflatten(0, (b, s)) if is_flat else x

    output = forward(**given)
    if isinstance(output, tuple):
        return in_rows(output)
    return type(output)(**{name: in_rows(x) for name, x in output.items()})
