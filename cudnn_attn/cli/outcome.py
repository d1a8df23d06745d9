from typing import Any, NamedTuple


class Outcome(NamedTuple):
    """What a command found: as data for `--json`, as text, and whether all went well."""

    data: Any
    text: str
    ok: bool = True
