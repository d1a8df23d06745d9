"""Gets us what transformers gives only to an implementation with "flash" in its name.

Such a name would also make it load flash-attn and drop masks. So the name stays, and only the
modules below are told otherwise, through their own `is_flash_attention_requested`. Each is asked
as before about any other implementation.
"""

import copy
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from ._names import NAME, PAGED_NAME, is_ours

_QUESTION = "is_flash_attention_requested"


def in_tower(family: ModuleType) -> None:
    """Vision and audio layers then hand on their `cu_seqlens`, and do not loop over the windows."""
    if hasattr(family, _QUESTION):
        _answer_yes(family, in_text_models=False)


@functools.cache
def in_continuous_batching() -> None:
    """`generate_batch` then keeps us, captures CUDA graphs, and hands decode steps its pages."""
    from transformers import masking_utils
    from transformers.generation.continuous_batching import cache, continuous_api, initialization

    for module in (cache, continuous_api, initialization):
        if hasattr(module, _QUESTION):
            _answer_yes(module, in_text_models=True)
    # It loads flash-attn only to see that this has a function for pages. Two versions, two forms.
    forms = {"paged_flash_attention": (True, True), "flash_attention": ((True,) * 3,)}
    for kind, found in forms.items():
        if load := getattr(initialization, f"lazy_import_{kind}", None):
            setattr(initialization, f"lazy_import_{kind}", _unless_ours(load, found))
    resolve = continuous_api.resolve_continuous_batching_config
    continuous_api.resolve_continuous_batching_config = _synchronous_by_default(resolve)
    runner = continuous_api.ModelRunner
    runner.compute_batch = _after_its_inputs(runner.compute_batch)
    if not hasattr(masking_utils, "PagedAttentionCache"):
        runner.compute_batch = _with_no_mask(runner.compute_batch)


def _synchronous_by_default(resolve: Callable[..., Any]) -> Callable[..., Any]:
    """Flash also turns on asynchronous batching, whose streams race on a busy GPU."""

    @functools.wraps(resolve)
    def resolved(config: Any, cb_config: Any, *args: Any, **kwargs: Any) -> Any:
        if is_ours(config) and cb_config.use_async_batching is None:
            cb_config = copy.copy(cb_config)
            cb_config.use_async_batching = False
        return resolve(config, cb_config, *args, **kwargs)

    return resolved


def _after_its_inputs(compute: Callable[..., Any]) -> Callable[..., Any]:
    """A step's inputs are written on the current stream, and a graph reads them on another."""

    @functools.wraps(compute)
    def ordered(runner: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        stream = runner.inputs_and_outputs.compute_stream
        if stream is not None and is_ours(model.config):
            stream.wait_stream(torch.get_device_module(stream.device).current_stream(stream.device))
        return compute(runner, model, *args, **kwargs)

    return ordered


def _with_no_mask(compute: Callable[..., Any]) -> Callable[..., Any]:
    """From 5.19 to 5.23 a model would make one, even in a CUDA graph, unless it is given one."""
    empty = torch.empty(0, 0, 0, 0)

    @functools.wraps(compute)
    def unmasked(runner: Any, model: Any, batch_data: dict[str, Any]) -> Any:
        if model.config._attn_implementation == NAME:
            batch_data = batch_data | {"attention_mask": empty}
        return compute(runner, model, batch_data)

    return unmasked


def _answer_yes(module: ModuleType, in_text_models: bool) -> None:
    asked = getattr(module, _QUESTION)

    def answer(config: Any = None, *args: Any, **kwargs: Any) -> bool:
        name = kwargs.get("requested_attention_implementation")
        name = name if config is None else config._attn_implementation
        if name in (NAME, PAGED_NAME) and (in_text_models or not hasattr(config, "vocab_size")):
            return True
        return bool(asked(config, *args, **kwargs))

    setattr(module, _QUESTION, answer)


def _unless_ours(load: Callable[..., Any], found: Any) -> Callable[..., Any]:
    return lambda name, *args, **kwargs: (
        found if name in (NAME, PAGED_NAME) else load(name, *args, **kwargs)
    )
