"""An attention backend for vLLM. docs/vllm.md has the command and the limits."""

import importlib.util
import logging

__all__ = ["register"]

_BACKEND = f"{__name__}._selection.Backend"
_logger = logging.getLogger("cudnn_attn")


def register() -> None:
    """After this, vLLM takes `--attention-backend CUSTOM`. vLLM calls it itself, as a plugin.

    The backend is imported only when it is asked for. If another one is registered as `CUSTOM`
    already, that stays, and a warning is logged.
    """
    if importlib.util.find_spec("vllm") is None:
        raise ImportError("this needs the `vllm` extra of cudnn-attn")
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

        custom = AttentionBackendEnum.CUSTOM
        taken = custom.is_overridden() and custom.get_path()
    except (ImportError, AttributeError) as error:  # a plugin that raises would stop vLLM
        _logger.warning("cudnn_attn's backend needs vLLM 0.36, and is not registered: %s", error)
        return
    if not taken:
        register_backend(custom, _BACKEND)
    elif taken != _BACKEND:
        _logger.warning("cudnn_attn's backend is not registered, as vLLM's CUSTOM is %s", taken)
