"""The TOML form of a descriptor: a format version, then one line for each field."""

import codecs
import json
import os
import re
import tomllib
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .errors import InvalidInputError, invalid
from .values import integer, suggestion

FORMAT_VERSION = 1


def read(path: str | os.PathLike[str], required: Mapping[str, bool]) -> dict[str, Any]:
    """The fields in a file. `required` names every field, and says whether it must be there."""
    fields = _parse(_decode(Path(path).read_bytes()))
    version = fields.pop("format_version", None)
    if version is not None and integer("format_version", version, 1) > FORMAT_VERSION:
        raise invalid("format_version", version, f"at most {FORMAT_VERSION} (upgrade cudnn_attn)")
    for name in fields:
        if name not in required:
            hint = suggestion(name, [*required, "format_version"], cutoff=0)
            raise InvalidInputError(f"unknown field '{name}'{hint}")
    missing = [name for name, needed in required.items() if needed and name not in fields]
    if missing:
        raise InvalidInputError("missing fields: " + ", ".join(missing))
    return fields


def write(path: str | os.PathLike[str], fields: Mapping[str, Any]) -> None:
    """Replaces the file in one step, so that a failed write leaves the old one whole."""
    # JSON spells numbers, booleans, strings and arrays as TOML does.
    entries = {"format_version": FORMAT_VERSION, **fields}
    text = "".join(f"{name} = {json.dumps(value)}\n" for name, value in entries.items())
    target = Path(path).resolve()
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(target)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def _decode(data: bytes) -> str:
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Only a comment can hold more than ASCII, so a legacy code page loses nothing.
    text = data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    return re.sub(r"\r+\n?", "\n", text)


def _parse(text: str) -> dict[str, Any]:
    # Letter case means nothing anywhere in the file, and TOML itself would refuse `True`.
    try:
        return tomllib.loads(text.lower())
    except tomllib.TOMLDecodeError as error:
        where = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(where[1]) - 1] if where else text.rstrip().rpartition("\n")[2]
        raise InvalidInputError(f"not valid TOML: {error}: {line.strip()[:80]!r}") from None
