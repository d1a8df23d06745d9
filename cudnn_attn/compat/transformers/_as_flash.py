"""Gets us what transformers gives only to an implementation with "flash" in its name.

Such a name would also make it load flash-attn and drop masks. So the name stays, and only the
modules below are told otherwise, through their own `is_flash_attention_requested`. Each is asked
as before about any other implementation.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook

NAME = "cudnn_attn"
PAGED_NAME = f"paged|{NAME}"  # in continuous batching, on older versions
_QUESTION = "is_flash_attention_requested"


@functools.cache
def in_towers() -> None:
    """Vision and audio layers then hand on their `cu_seqlens`, and do not loop over the windows."""
    for kind in torch.nn.Module.__subclasses__():
        _open_tower(kind)
    register_module_module_registration_hook(lambda _, __, layer: _open_tower(type(layer)))


def _open_tower(kind: Any) -> None:
    if kind.__module__.startswith("transformers.models.") and kind.__name__.endswith("Attention"):
        module = sys.modules[kind.__module__]
        if (
            hasattr(module, _QUESTION)
            and "cu_seqlens" in inspect.signature(kind.forward).parameters
        ):
            _answer_yes(module, in_text_models=False)


@functools.cache
def in_continuous_batching() -> None:
    """`generate_batch` then keeps us, captures CUDA graphs, and hands decode steps its pages."""
    from transformers.generation.continuous_batching import cache, continuous_api, initialization

    for module in (cache, continuous_api, initialization):
        if hasattr(module, _QUESTION):
            _answer_yes(module, in_text_models=True)
    # It loads flash-attn only to see that this has a function for pages. Two versions, two forms.
    forms = {"paged_flash_attention": (True, True), "flash_attention": ((True,) * 3,)}
    for kind, found in forms.items():
        if load := getattr(initialization, f"lazy_import_{kind}", None):
            setattr(initialization, f"lazy_import_{kind}", _unless_ours(load, found))


@functools.cache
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
