"""Environment variables. They are read when needed, so a running program may change them."""

import os
from pathlib import Path

from cudnn_attn.errors import invalid

_OFF = ("", "0", "false", "no", "off", "none")


def _flag(name: str) -> bool:
    value = os.environ.get(name, "").strip().lower()
    if value in _OFF:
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


def cache_dir() -> Path | None:
    """The disk store's folder, or None when it is off. It relies on POSIX file ownership."""
    value = os.environ.get("CUDNN_ATTN_CACHE_DIR")
    if os.name != "posix" or (value is not None and value.strip().lower() in _OFF):
        return None
    if value is None:
        value = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "cudnn_attn")
    return Path(os.path.expanduser(value))


def cache_bytes() -> int:
    """The most that the disk store holds."""
    value = os.environ.get("CUDNN_ATTN_CACHE_MB", "").strip() or "1024"
    if not value.isdecimal():
        raise invalid("CUDNN_ATTN_CACHE_MB", repr(value), "a whole number of megabytes")
    return int(value) * 2**20
