"""What the disk store holds."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from cudnn_attn.engines import tunings
from cudnn_attn.plans.tables import byte_size, table
from cudnn_attn.runtime import settings, store


@dataclass(frozen=True, kw_only=True)
class StoredPlan:
    """One entry of the disk store: a built plan, a compiled kernel or a tuning result."""

    problem: str  # a summary of the descriptor that it was first built for
    direction: str
    kernel: str
    built_for: str  # the GPU and the cuDNN version
    size_bytes: int
    last_used: datetime


class StoredPlans(list[StoredPlan]):
    def __repr__(self) -> str:
        rows = [
            [
                *(plan.problem, plan.direction, plan.kernel, plan.built_for),
                *(byte_size(plan.size_bytes), f"{plan.last_used.astimezone():%Y-%m-%d %H:%M}"),
            ]
            for plan in self
        ]
        header = ["problem", "direction", "kernel", "built for", "size", "last used"]
        return table(header, rows) if rows else "no stored plans"


def store_path() -> Path | None:
    """The folder that holds the disk store's entries, or None when the store is off."""
    return settings.store_folder()


def stored_plans() -> list[StoredPlan]:
    """The sound entries of the disk store, the most recently used first."""
    plans = (
        StoredPlan(
            problem=entry.about["problem"],
            direction=entry.about["direction"],
            kernel=entry.about["kernel"],
            built_for=entry.about["site"],
            size_bytes=status.st_size,
            last_used=datetime.fromtimestamp(status.st_mtime, UTC),
        )
        for entry, status in store.entries(*store.KINDS)
    )
    return StoredPlans(sorted(plans, key=lambda plan: plan.last_used, reverse=True))


def clear_store() -> int:
    """Empties the disk store, and returns how many entries it held."""
    tunings.forget()
    return store.clear()
