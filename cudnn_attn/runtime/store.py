"""The disk store: built plans and compiled kernels, kept from one process to the next.

An entry is a magic line, the SHA-256 of the rest, a line of JSON and the payload. Payloads are
native code, so a folder or a file is read only if none but this user or root may write it. What
goes wrong here costs a rebuild and at most a warning.
"""

import contextlib
import hashlib
import json
import math
import os
import stat
import time
import uuid
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from cudnn_attn.errors import StoreWarning
from cudnn_attn.runtime import settings

_MAGIC = b"cudnn_attn store 1\n"
# The kinds of entries, by the suffix of their files.
PLAN, INTERVAL_KERNEL, TUNING = KINDS = ".plan", ".intervals", ".tuning"
_DRAFT, _LOCK = ".draft", ".lock"
_ABANDONED_AFTER_SECONDS = 3600
_warned: set[str] = set()


class Entry(NamedTuple):
    about: dict[str, Any]
    payload: bytes


@contextlib.contextmanager
def locked(key: str) -> Iterator[None]:
    """Makes processes take turns at one entry, so that the first builds it and the rest load it."""
    path = settings.store_folder()
    with contextlib.ExitStack() as held:
        with _opened(create=True) as directory:
            if path is not None and directory is not None:
                held.enter_context(FileLock(path / _name(key, _LOCK), mode=0o600))
        yield


def load(key: str) -> Entry | None:
    with _opened(create=False) as directory:
        found = None if directory is None else _read(directory, _name(key))
        if found is None or found[0] != key:
            return None
        with contextlib.suppress(OSError):  # marks it as recently used
            os.utime(_name(key), dir_fd=directory)
        return found[1]
    return None


def save(key: str, about: Mapping[str, Any], payload: bytes, kind: str = PLAN) -> None:
    """Readers see the old entry or the new one whole, since it is renamed into place."""
    body = json.dumps({"key": key, "about": about}).encode() + b"\n" + payload
    limit = settings.cache_bytes()
    with _opened(create=True) as directory:
        if directory is None:
            return
        draft = uuid.uuid4().hex + _DRAFT
        try:
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            with open(os.open(draft, flags, _mode(0o644), dir_fd=directory), "wb") as file:
                file.write(_MAGIC + hashlib.sha256(body).digest() + body)
            os.replace(draft, _name(key, kind), src_dir_fd=directory, dst_dir_fd=directory)
        finally:
            _remove(directory, draft)
        _shrink(directory, limit)


def entries(*kinds: str) -> Iterator[tuple[Entry, os.stat_result]]:
    """Each sound entry of these kinds, and its file's status."""
    with _opened(create=False) as directory:
        if directory is not None:
            for name, status in _files(directory, *kinds):
                if found := _read(directory, name):
                    yield found[1], status


def clear() -> int:
    """Removes every entry, sound or not, and returns how many there were."""
    with _opened(create=False) as directory:
        if directory is not None:
            _shrink(directory, math.inf)  # a draft may have a writer, so only old ones go
            return sum(_remove(directory, name) for name, _ in list(_files(directory, *KINDS)))
    return 0


@contextlib.contextmanager
def _opened(*, create: bool) -> Iterator[int | None]:
    """The folder's file descriptor, or None. Turns an `OSError` in the block into a warning."""
    path, directory = settings.store_folder(), None
    try:
        if path is not None and (create or path.exists()):
            path.mkdir(mode=_mode(0o755), parents=True, exist_ok=True)
            directory = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            if not _is_trusted(os.fstat(directory)):
                raise PermissionError("it belongs to another user, or others may write to it")
    except OSError as error:
        _warn(path, error)
        if directory is not None:
            os.close(directory)
        directory = None
    try:
        yield directory
    except OSError as error:
        _warn(path, error)
    finally:
        if directory is not None:
            os.close(directory)


def _warn(path: Path | None, error: OSError) -> None:
    message = (
        f"cannot use the disk store in {path} ({error.strerror or error}), so plans will be built"
        " again in each process; set CUDNN_ATTN_CACHE_DIR to another folder, or to 'off'"
    )
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, StoreWarning, stacklevel=2)


def _mode(shared: int) -> int:
    """What root stores is for every user to read, as when it builds a container's image."""
    return shared & 0o700 if os.geteuid() else shared


def _is_trusted(status: os.stat_result) -> bool:
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _name(key: str, kind: str = PLAN) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:40] + kind


def _read(directory: int, name: str) -> tuple[str, Entry] | None:
    try:
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(os.open(name, flags, dir_fd=directory), "rb") as file:
            status = os.fstat(file.fileno())
            data = file.read() if stat.S_ISREG(status.st_mode) and _is_trusted(status) else b""
    except OSError:
        return None
    digest, body = data[len(_MAGIC) : len(_MAGIC) + 32], data[len(_MAGIC) + 32 :]
    if not data.startswith(_MAGIC) or hashlib.sha256(body).digest() != digest:
        return None
    line, _, payload = body.partition(b"\n")
    header = json.loads(line)
    return header["key"], Entry(header["about"], payload)


def _files(directory: int, *suffixes: str) -> Iterator[tuple[str, os.stat_result]]:
    for name in os.listdir(directory):
        if name.endswith(suffixes):
            with contextlib.suppress(FileNotFoundError):  # another process removed it
                yield name, os.stat(name, dir_fd=directory, follow_symlinks=False)


def _remove(directory: int, name: str) -> bool:
    try:
        os.unlink(name, dir_fd=directory)
    except FileNotFoundError:
        return False
    return True


def _shrink(directory: int, limit: float) -> None:
    """Removes the least recently used entries beyond the limit, and what writers left behind.

    Tuning results stay, since no build would bring them back.
    """
    total = 0
    files = _files(directory, PLAN, INTERVAL_KERNEL, _DRAFT, _LOCK)
    for name, status in sorted(files, key=lambda file: -file[1].st_mtime):
        if name.endswith((_DRAFT, _LOCK)):
            stale = time.time() - status.st_mtime > _ABANDONED_AFTER_SECONDS
        else:
            total += status.st_size
            stale = total > limit
        if stale:
            _remove(directory, name)
