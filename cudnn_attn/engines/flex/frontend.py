"""Imports `cudnn.flex_attention`, with its compiled kernels kept in the disk store.

Its own disk cache neither checks a file nor writes one in a single step. So it gets a folder that
lasts as long as the process, which is filled from the store and copied back to it.
"""

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import cudnn
import torch

from cudnn_attn.runtime import settings, store

NAME = "cudnn.flex_attention"
_ENABLED, _FOLDER = (f"FLEX_ATTENTION_CUTE_DSL_CACHE_{name}" for name in ("ENABLED", "DIR"))
_lent: list[tempfile.TemporaryDirectory[str]] = []
_stored: set[str] = set()


def is_installed() -> bool:
    return all(map(importlib.util.find_spec, (NAME, "cutlass", "tvm_ffi")))


@functools.cache
def module() -> Any:
    """It reads its variables at import. A user who has set them, or imported it, is left alone."""
    if (
        settings.store_folder() is None
        or NAME in sys.modules
        or {_ENABLED, _FOLDER} & os.environ.keys()
    ):
        return importlib.import_module(NAME)
    try:
        os.environ.update({_ENABLED: "1", _FOLDER: _filled_folder()})
    except OSError:
        return importlib.import_module(NAME)
    try:
        return importlib.import_module(NAME)
    finally:
        del os.environ[_ENABLED], os.environ[_FOLDER]


def keep_kernels() -> None:
    for folder in _lent:
        for file in Path(folder.name).rglob("*.o"):
            if (path := file.relative_to(folder.name).as_posix()) not in _stored:
                about = {"problem": "interval kernels", "direction": "both", "path": path}
                about |= {"kernel": file.parent.name, "site": _setting()}
                with contextlib.suppress(OSError):
                    store.save(
                        f"{_setting()}; {path}", about, file.read_bytes(), store.INTERVAL_KERNEL
                    )
                _stored.add(path)


def _filled_folder() -> str:
    folder = tempfile.TemporaryDirectory(prefix="cudnn_attn-", ignore_cleanup_errors=True)
    for entry, _ in store.entries(store.INTERVAL_KERNEL):
        if entry.about["site"] == _setting():
            file = Path(folder.name, entry.about["path"])
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(entry.payload)
            _stored.add(entry.about["path"])
    _lent.append(folder)
    return folder.name


def _setting() -> str:
    """The paths hold a hash of the compiler's version, but not all of them one of the GPU."""
    major, minor = torch.cuda.get_device_capability()
    return f"sm_{major}{minor}, {os.uname().machine}, frontend {cudnn.__version__}"
