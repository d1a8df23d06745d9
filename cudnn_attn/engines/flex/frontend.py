"""Imports `cudnn.flex_attention`, with its compiled kernels kept in the disk store.

Its own disk cache neither checks a file nor writes one in a single step. So it gets a folder that
lasts as long as the process, which is filled from the store and copied back to it.
"""

import atexit
import contextlib
import functools
import importlib
import importlib.util
import logging
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import cudnn
import torch

from cudnn_attn.runtime import settings, store
from cudnn_attn.runtime.cute import hide_cute_warnings

NAME = "cudnn.flex_attention"
_ENABLED, _FOLDER = (f"FLEX_ATTENTION_CUTE_DSL_CACHE_{name}" for name in ("ENABLED", "DIR"))
_PREFIX = "cudnn_attn-kernels-"
_lent: list[Path] = []
_stored: set[str] = set()


def is_installed() -> bool:
    return all(map(importlib.util.find_spec, (NAME, "cutlass", "tvm_ffi")))


@functools.cache
def module() -> Any:
    """With its compiler's warnings hidden, and what it prints sent to our log."""
    imported, log = _import(), logging.getLogger("cudnn_attn")
    hide_cute_warnings()
    for name in ("dispatch", "plan.builder"):
        vars(importlib.import_module(f"{NAME}.{name}"))["print"] = log.info
    for name in ("FlexAttentionFwd", "FlexAttentionBwd"):  # each says that it is experimental
        logging.getLogger(name).setLevel(logging.ERROR)
    return imported


def _import() -> Any:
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
        for file in folder.rglob("*.o"):
            if (path := file.relative_to(folder).as_posix()) not in _stored:
                about = {"problem": "interval kernels", "direction": "both", "path": path}
                about |= {"kernel": file.parent.name, "site": _setting()}
                with contextlib.suppress(OSError):
                    store.save(
                        f"{_setting()}; {path}", about, file.read_bytes(), store.INTERVAL_KERNEL
                    )
                _stored.add(path)


def _filled_folder() -> str:
    folder = _own_folder()
    for entry, _ in store.entries(store.INTERVAL_KERNEL):
        if entry.about["site"] == _setting():
            file = folder / entry.about["path"]
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(entry.payload)
            _stored.add(entry.about["path"])
    _lent.append(folder)
    return str(folder)


def _own_folder() -> Path:
    """It is locked while this process lives. Those that killed processes left are removed."""
    for left in Path(tempfile.gettempdir()).glob(f"{_PREFIX}{os.geteuid()}-*/"):
        with contextlib.suppress(OSError):
            os.close(_lock(left))
            shutil.rmtree(left)
    folder, pid = Path(tempfile.mkdtemp(prefix=f"{_PREFIX}{os.geteuid()}-")), os.getpid()
    _lock(folder)

    @atexit.register
    def remove() -> None:
        if os.getpid() == pid:  # and not a forked child
            shutil.rmtree(folder, ignore_errors=True)

    return folder


def _lock(folder: Path) -> int:
    """Holds it until the descriptor that is returned is closed. Raises if another process does."""
    import fcntl  # only POSIX has it, and only there is the store on

    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _setting() -> str:
    """The paths hold a hash of the compiler's version, but not all of them one of the GPU."""
    major, minor = torch.cuda.get_device_capability()
    return f"sm_{major}{minor}, {os.uname().machine}, frontend {cudnn.__version__}"
