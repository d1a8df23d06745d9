"""The `cudnn-attn` command. It uses only the library's public interface."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Sequence
from typing import Any

import torch
from tqdm import tqdm

import cudnn_attn as ca

from .doctor import examine
from .outcome import Outcome


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 on success, 1 when a check or a build fails, and 2 for bad input."""
    arguments = _parser().parse_args(argv)
    try:
        outcome = arguments.run(arguments)
    except (ca.AttentionError, OSError) as error:
        print(f"cudnn-attn: {error}", file=sys.stderr)
        if arguments.json:
            print(json.dumps({"error": str(error)}))
        return 2 if isinstance(error, ca.InvalidInputError | OSError) else 1
    print(json.dumps(outcome.data, indent=2, default=_plain) if arguments.json else outcome.text)
    return 0 if outcome.ok else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="cudnn-attn", description="Attention on NVIDIA's cuDNN.")
    parser.add_argument("--version", action="version", version=ca.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, run, purpose in (
        ("doctor", lambda _: examine(), "check the installation, and say what to fix"),
        ("explain", _explain, "show what each descriptor would run on; needs no GPU"),
        ("warm", _warm, "build each descriptor's plans into the disk store"),
        ("tune", _tune, "time each descriptor's candidates, and store the fastest"),
        ("plans", _plans, "list the disk store"),
        ("clear", _clear, "empty the disk store"),
    ):
        command = commands.add_parser(name, help=purpose, description=purpose)
        command.set_defaults(run=run)
        command.add_argument("--json", action="store_true", help="print JSON")
        if name in ("explain", "warm", "tune"):
            command.add_argument("files", nargs="+", metavar="FILE", help="a descriptor file")
        if name == "explain":
            command.add_argument("--target", help="such as a100; by default this GPU, or else h100")
        if name in ("warm", "tune"):
            command.add_argument("--device", help="such as cuda:1; by default the first GPU")
    return parser


def _read(files: Sequence[str]) -> list[tuple[str, ca.FADescriptor]]:
    return [(file, desc) for file in files for desc in ca.load_descriptors(file)]


def _explain(arguments: argparse.Namespace) -> Outcome:
    target = arguments.target or (None if torch.cuda.is_available() else "h100")
    answers = [(file, ca.explain(desc, target=target)) for file, desc in _read(arguments.files)]
    text = "\n\n".join(f"{file}\n{answer}" for file, answer in answers)
    return Outcome([{"file": file} | _plain(answer) for file, answer in answers], text)


def _warm(arguments: argparse.Namespace) -> Outcome:
    records, failures = [], []
    wanted = _read(arguments.files)
    for file, desc in tqdm(wanted, desc="building", unit="plan", disable=arguments.json):
        try:
            ca.warm(desc, device=arguments.device)
        except ca.UnsupportedError as error:
            failures.append({"file": file, "descriptor": desc, "error": str(error)})
        else:
            records += [record for record in ca.cached_plans() if record.descriptor == desc]
    lines = [str(ca.cached_plans()), *(f"{f['file']}: {f['error']}" for f in failures)]
    if ca.store_path() is None:
        lines.append("the disk store is off, so nothing was kept")
    elif all(record.engine in ("torch", "reference") for record in records):
        lines.append("no plan compiles a kernel here, so nothing was stored")
    data = {"store": ca.store_path(), "plans": records, "failures": failures}
    return Outcome(data, "\n".join(lines), ok=not failures)


def _tune(arguments: argparse.Namespace) -> Outcome:
    wanted, answers, failures = _read(arguments.files), [], []
    if not torch.cuda.is_available():
        raise ca.AttentionError("torch sees no GPU, so there is nothing to tune")
    if ca.store_path() is None:
        raise ca.AttentionError("the disk store is off, so no result would be kept")
    for file, desc in tqdm(wanted, desc="tuning", unit="plan", disable=arguments.json):
        try:
            if desc.mask_b is not None or desc.score_mod:
                raise ca.UnsupportedError(
                    {"tune": "a file has no mask or score_mod: call ca.tune with it"}
                )
            answers.append((file, ca.tune(desc, device=arguments.device)))
        except (ca.UnsupportedError, torch.OutOfMemoryError) as error:
            failures.append({"file": file, "descriptor": desc, "error": str(error)})
    lines = [f"{file}\n{answer}" for file, answer in answers]
    lines += [f"{failure['file']}: {failure['error']}" for failure in failures]
    tuned = [{"file": file} | _plain(answer) for file, answer in answers]
    data = {"store": ca.store_path(), "tuned": tuned, "failures": failures}
    return Outcome(data, "\n\n".join(lines), ok=not failures)


def _plans(_: argparse.Namespace) -> Outcome:
    path, plans = ca.store_path(), ca.stored_plans()
    return Outcome({"store": path, "plans": plans}, f"disk store: {path or 'off'}\n{plans}")


def _clear(_: argparse.Namespace) -> Outcome:
    path, removed = ca.store_path(), ca.clear_store()
    left = len(ca.stored_plans())
    text = f"removed {removed} entries from {path}" if path else "the disk store is off"
    return Outcome({"store": path, "removed": removed}, text, ok=not left)


def _plain(value: Any) -> Any:
    """What JSON gets for a value that it has no form for."""
    if not dataclasses.is_dataclass(value):
        return str(value)
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
