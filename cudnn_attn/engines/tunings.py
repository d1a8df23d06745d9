"""What `tune` has found, in memory and in the disk store. A process reads the store once."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from cudnn_attn.descriptor import FADescriptor, resolve
from cudnn_attn.descriptor.buckets import Sizes, without_token_capacity
from cudnn_attn.descriptor.summary import summary
from cudnn_attn.engines.base import Choice, Config
from cudnn_attn.engines.registry import ENGINES
from cudnn_attn.runtime import settings, store
from cudnn_attn.runtime.target import Target

_FORMAT = 2  # an entry of another is passed over


@dataclass(frozen=True, kw_only=True)
class Timing:
    """One candidate for a pass. One that failed has no times."""

    engine: str
    kernel: str
    microseconds: float | None = None  # on the GPU, from a cold cache
    host_microseconds: float | None = None
    workspace_bytes: int = 0
    failure: str | None = None
    chosen: bool = False

    def __str__(self) -> str:
        times = f"{self.microseconds:.0f} us" if self.failure is None else self.failure
        return f"{self.engine}, {self.kernel}: {times}" + " (chosen)" * self.chosen


class Tuning(NamedTuple):
    choice: Choice
    timings: tuple[Timing, ...]


class _Known(NamedTuple):
    tunings: dict[str, Tuning]
    sizes: set[Sizes]


_known: dict[tuple[Path | None, int | None], _Known] = {}


def find(desc: FADescriptor, backward: bool, target: Target) -> Tuning | None:
    known = None if target.index is None else _on(target).tunings
    return known.get(_name(desc, backward)) if known else None


def sizes_on(target: Target) -> set[Sizes]:
    """Of every tuned descriptor. It is quicker to look in than a descriptor is to make."""
    return _on(target).sizes


def keep(desc: FADescriptor, backward: bool, target: Target, tuning: Tuning) -> None:
    name, sizes, known = _name(desc, backward), Sizes.of(resolve(desc)), _on(target)
    known.tunings[name] = tuning
    known.sizes.add(sizes)
    winner = next(timing for timing in tuning.timings if timing.chosen)
    about = {"problem": summary(resolve(desc)), "direction": "backward" if backward else "forward"}
    about |= {"kernel": f"tuned: {winner.kernel}", "site": str(target), "setting": _setting(target)}
    version = ENGINES[tuning.choice.engine].version
    payload = json.dumps([name, sizes, version, tuning], default=dataclasses.asdict)
    store.save(f"{_setting(target)}; {name}", about, payload.encode(), store.TUNING)


def forget() -> None:
    _known.clear()


def _name(desc: FADescriptor, backward: bool) -> str:
    return repr((backward, without_token_capacity(desc).key()))


def _setting(target: Target) -> str:
    return f"tuning {_FORMAT}; {target.setting}"


def _on(target: Target) -> _Known:
    key = settings.store_folder(), target.index
    return _known.get(key) or _known.setdefault(key, _read(target))


def _read(target: Target) -> _Known:
    known = _Known({}, set())
    for entry, _ in store.entries(store.TUNING):
        if entry.about.get("setting") == _setting(target):
            name, sizes, version, ((engine, (family, knobs)), timings) = json.loads(entry.payload)
            if engine in ENGINES and ENGINES[engine].version == version:
                choice = Choice(engine, Config(family, tuple(map(tuple, knobs))))
                known.tunings[name] = Tuning(choice, tuple(Timing(**each) for each in timings))
                known.sizes.add(Sizes(*sizes))
    return known
