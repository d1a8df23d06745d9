"""Environment variables. They are read when needed, so a running program may change them."""

import os

from .errors import invalid


def _flag(name: str) -> bool:
    value = os.environ.get(name, "").strip().lower()
    if value in ("", "0", "false", "no", "off"):
        return False
    if value in ("1", "true", "yes", "on"):
        return True
    raise invalid(name, repr(value), "0 or 1")


def strict() -> bool:
    """Whether falling to the reference engine on a GPU is an error."""
    return _flag("CUDNN_ATTN_STRICT")


def checking() -> bool:
    """Whether lengths are read back from the device and checked on each call."""
    return _flag("CUDNN_ATTN_CHECK")
