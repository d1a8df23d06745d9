"""What `tune` has found, in memory and in the disk store. A process reads the store once."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from cudnn_attn.descriptor import FADescriptor, resolve
from cudnn_attn.descriptor.buckets import Sizes
from cudnn_attn.descriptor.summary import summary
from cudnn_attn.engines.base import Choice
from cudnn_attn.engines.cudnn.cache import setting
from cudnn_attn.engines.spec import Pin
from cudnn_attn.runtime import store
from cudnn_attn.runtime.target import Site

_FORMAT = 1  # an entry of another is passed over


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


_known: dict[tuple[Path | None, int], _Known] = {}


def find(desc: FADescriptor, backward: bool, site: Site) -> Tuning | None:
    known = None if site.index is None else _on(site.index).tunings
    return known.get(_name(desc, backward)) if known else None


def sizes_on(index: int) -> set[Sizes]:
    return _on(index).sizes


def keep(desc: FADescriptor, backward: bool, site: Site, tuning: Tuning) -> None:
    assert site.index is not None
    name, sizes, known = _name(desc, backward), Sizes.of(resolve(desc)), _on(site.index)
    known.tunings[name] = tuning
    known.sizes.add(sizes)
    winner = next(timing for timing in tuning.timings if timing.chosen)
    about = {"problem": summary(resolve(desc)), "direction": "backward" if backward else "forward"}
    about |= {"kernel": f"tuned: {winner.kernel}", "site": str(site), "setting": _setting(site)}
    payload = json.dumps([name, sizes, tuning], default=dataclasses.asdict)
    store.save(f"{_setting(site)}; {name}", about, payload.encode(), store.TUNING)


def forget() -> None:
    _known.clear()


def _name(desc: FADescriptor, backward: bool) -> str:
    if desc.flexible:  # its room for tokens sizes only a workspace
        desc = dataclasses.replace(desc, tokens_q=None, tokens_kv=None)
    return repr((backward, desc.key()))


def _setting(site: Site) -> str:
    return f"tuning {_FORMAT}; {setting(site)}"


def _on(index: int) -> _Known:
    key = store.folder(), index
    if (known := _known.get(key)) is None:
        known = _Known({}, set())
        for entry, _ in store.entries(store.TUNING):
            if entry.about.get("setting") == _setting(Site.of_gpu(index)):
                name, sizes, ((engine, composite, pin, graph), timings) = json.loads(entry.payload)
                pin = pin and Pin(pin[0], tuple(map(tuple, pin[1])), pin[2])
                choice = Choice(engine, composite, pin, graph)
                known.tunings[name] = Tuning(choice, tuple(Timing(**each) for each in timings))
                known.sizes.add(Sizes(*sizes))
        known = _known.setdefault(key, known)
    return known
