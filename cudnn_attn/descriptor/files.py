"""The TOML form of descriptors: a format version, then the fields of one or tables of several."""

import codecs
import json
import os
import re
import tomllib
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from cudnn_attn.checks.values import integer, suggestion
from cudnn_attn.errors import InvalidInputError, invalid

FORMAT_VERSION = 1


T = TypeVar("T")


def read(
    path: str | os.PathLike[str], required: Mapping[str, bool], make: Callable[..., T]
) -> list[T]:
    """`make` of each descriptor's fields. `required` says of every field if it must be there."""
    where = os.fspath(path)
    try:
        top = _parse(_decode(Path(path).read_bytes()))
        version = integer("format_version", top.pop("format_version", 1), 1)
        if version > FORMAT_VERSION:
            expected = f"at most {FORMAT_VERSION} (a newer cudnn_attn wrote this file)"
            raise invalid("format_version", version, expected)
        if "descriptors" not in top:
            return [make(**_known(top, required))]
        tables = top.pop("descriptors")
        if top or not isinstance(tables, list) or not all(isinstance(t, dict) for t in tables):
            expected = "[[descriptors]] tables, with only format_version above them"
            raise invalid("descriptors", ", ".join(top) or repr(tables), expected)
        made = []
        for number, fields in enumerate(tables, 1):
            where = f"{os.fspath(path)}, descriptor {number}"
            made.append(make(**_known(fields, required)))
        return made
    except InvalidInputError as error:
        raise InvalidInputError(f"{where}: {str(error)[:600]}") from None


def _known(fields: dict[str, Any], required: Mapping[str, bool]) -> dict[str, Any]:
    for name in fields:
        if name not in required:
            hint = suggestion(name, [*required, "format_version", "descriptors"], cutoff=0)
            raise InvalidInputError(f"unknown field {name[:80]!r}{hint}")
    missing = [name for name, needed in required.items() if needed and name not in fields]
    if missing:
        raise InvalidInputError("missing fields: " + ", ".join(missing))
    return fields


def write(path: str | os.PathLike[str], fields: Mapping[str, Any]) -> None:
    _replace(path, _lines(fields))


def write_many(path: str | os.PathLike[str], tables: Sequence[Mapping[str, Any]]) -> None:
    text = "".join(f"\n[[descriptors]]\n{_lines(fields)}" for fields in tables)
    _replace(path, text or "descriptors = []\n")


def _lines(fields: Mapping[str, Any]) -> str:
    # JSON spells numbers, booleans, strings and arrays as TOML does.
    return "".join(f"{name} = {json.dumps(value)}\n" for name, value in fields.items())


def _replace(path: str | os.PathLike[str], body: str) -> None:
    """Replaces the file in one step, so that a failed write leaves the old one whole."""
    text = _lines({"format_version": FORMAT_VERSION}) + body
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
    return re.sub(r"\r+\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " ")


def _parse(text: str) -> dict[str, Any]:
    if re.search(r"(?:\.[^.=,\n]*){50}", re.sub("#.*", "", text)):  # tomllib would take seconds
        raise InvalidInputError("a key of more than 50 dotted parts; no field's name has a dot")
    # Letter case means nothing anywhere in the file, and TOML itself would refuse `True`.
    try:
        return tomllib.loads(text.lower())
    except tomllib.TOMLDecodeError as error:
        where = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(where[1]) - 1] if where else text.rstrip().rpartition("\n")[2]
        raise InvalidInputError(f"not valid TOML: {error}: {line.strip()[:80]!r}") from None
    except (RecursionError, ValueError):
        raise InvalidInputError("a value is nested too deeply, or has too many digits") from None
