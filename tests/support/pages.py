"""The pages of docs/ that come from the code. `python -m tests.support.pages` writes them again."""

import enum
import inspect
import re
import textwrap

from cudnn_attn.engines.cudnn.quirks import QUIRKS
from cudnn_attn.engines.rewrites.base import Kind
from tests.contracts.record import public_objects
from tests.support.programs import ROOT

API_INTRODUCTION = """# API reference

Every public name, from its docstring. The other pages explain how they work together.
"""


def api():
    parts, classes = [API_INTRODUCTION], set()
    for name, value in public_objects():
        owner = name.rpartition(".")[0]
        if owner in classes:
            if not (callable(value) or isinstance(value, property)):
                continue  # a field, which the signature of its class shows
        elif f"\n## `{owner}`\n" not in parts:
            parts.append(f"\n## `{owner}`\n")
        if inspect.isclass(value):
            classes.add(name)
        short = ".".join(name.split(".")[-2 if owner in classes else -1 :])
        assert value.__doc__ and not value.__doc__.startswith(f"{short}("), (
            f"{name} has no docstring"
        )
        parts.append(f"\n{'#' * (3 + (owner in classes))} `{short}`\n\n")
        parts += [_signature(short, value), _markdown(inspect.cleandoc(value.__doc__)), "\n"]
    return "".join(parts)


def _signature(name, value):
    if isinstance(value, enum.EnumType):
        return textwrap.fill(", ".join(f"`{each}`" for each in value), 100) + "\n\n"
    made_by_us = name in ("Plan", "PlanManager", "Mask")
    if not callable(value) or made_by_us or not _has_signature(value):
        return ""
    given = inspect.signature(value).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in given if p.name != "self"]
    text = textwrap.fill(f"{name}{inspect.Signature(bare)}", 100, subsequent_indent="    ")
    return f"```python\n{text}\n```\n\n"


def _has_signature(value):
    return not (inspect.isclass(value) and issubclass(value, Exception)) or "__init__" in vars(
        value
    )


def _markdown(doc):
    doc = re.sub(r"^(Args|Attributes):\n", "", doc, flags=re.MULTILINE)
    doc = re.sub(
        r"^Returns:\n    (.)", lambda m: f"Returns {m[1].lower()}", doc, flags=re.MULTILINE
    )
    doc = re.sub(r"^    (\w+): ", r"- `\1`: ", doc, flags=re.MULTILINE)
    doc = re.sub(r"^ {8}", "  ", doc, flags=re.MULTILINE)
    return re.sub(r"^ {4}", "", doc, flags=re.MULTILINE)


def workarounds():
    """The page as it stands, with its three tables written anew."""
    kinds, page = iter(Kind), (ROOT / "docs" / "workarounds.md").read_text()

    def table(match):
        kind = next(kinds)
        return match[1] + "".join(_row(quirk) for quirk in QUIRKS if quirk.kind is kind)

    page = re.sub(r"(\| In cuDNN .*\n.*\n)(\|.*\n)*", table, page)
    assert next(kinds, None) is None
    return page


def _row(quirk):
    bounds = {"from": quirk.since, "below": quirk.below}
    versions = ", ".join(f"{word} {x[0]}.{x[1]}" for word, x in bounds.items() if x) or "all"
    gpus = ", ".join(f"sm_{major}x" for major in quirk.gpus or ()) or "all"
    return f"| {quirk.reason} | {quirk.fix} | {versions} | {gpus} |\n"


PAGES = {"api.md": api, "workarounds.md": workarounds}

if __name__ == "__main__":
    for file, make in PAGES.items():
        (ROOT / "docs" / file).write_text(make())
