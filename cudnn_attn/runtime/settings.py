"""Environment variables. They are read when needed, so a running program may change them."""

import functools
import os
from pathlib import Path

import torch
from torch import Tensor

from cudnn_attn.descriptor.enums import EngineName, engine_name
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
    """Whether a pass on a GPU may not run on the `torch` or the `reference` engine."""
    return _flag("CUDNN_ATTN_STRICT")


def checking() -> bool:
    """Whether a call waits for its kernels, so that it raises their range errors itself."""
    return _flag("CUDNN_ATTN_CHECK")


def engines() -> tuple[str, ...]:
    """The engines that the automatic choice may take."""
    return _engines(os.environ.get("CUDNN_ATTN_ENGINES", ""))


@functools.lru_cache(maxsize=8)
def _engines(listed: str) -> tuple[str, ...]:
    names = listed.replace(",", " ").split() or EngineName
    return tuple(engine_name("CUDNN_ATTN_ENGINES", name) for name in names)


def reads_back(lengths: object) -> bool:
    """Whether to read these lengths on the host: it is free, or `CUDNN_ATTN_CHECK` asks for it."""
    if not isinstance(lengths, Tensor):
        return True
    if torch.compiler.is_compiling() or lengths.is_meta:
        return False
    return lengths.is_cpu or checking()


def store_folder() -> Path | None:
    """Where the disk store's entries go, or None when it is off."""
    return _store_folder(os.environ.get("CUDNN_ATTN_CACHE_DIR"), os.environ.get("XDG_CACHE_HOME"))


@functools.lru_cache(maxsize=8)
def _store_folder(configured: str | None, cache_home: str | None) -> Path | None:
    """The store relies on POSIX file ownership. The configured folder may hold other things."""
    if os.name != "posix" or (configured is not None and configured.strip().lower() in _OFF):
        return None
    root = configured or os.path.join(cache_home or "~/.cache", "cudnn_attn")
    return Path(os.path.expanduser(root), "plans")


def cache_bytes() -> int:
    """The most that the disk store holds."""
    value = os.environ.get("CUDNN_ATTN_CACHE_MB", "").strip() or "1024"
    if not value.isdecimal():
        raise invalid("CUDNN_ATTN_CACHE_MB", repr(value), "a whole number of megabytes")
    return int(value) * 2**20
