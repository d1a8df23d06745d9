"""cuDNN handles. No two threads may use one at once, so each thread has its own for each GPU."""

import json
import threading
import weakref
from collections import defaultdict
from typing import Any

import cudnn

from cudnn_attn.runtime.driver import setting_up
from cudnn_attn.runtime.profiles import PROFILES
from cudnn_attn.runtime.target import Target

# A graph keeps a pointer to the handle that built it and may outlive that thread. So a handle is
# never destroyed: when its thread ends, it waits here for the next one.
_spare: defaultdict[int, list[cudnn.Handle]] = defaultdict(list)
_local = threading.local()


class Handles:
    def __init__(self) -> None:
        self._held: dict[int, cudnn.Handle] = {}
        weakref.finalize(self, _give_back, self._held)

    def get(self, index: int) -> cudnn.Handle:
        if index not in self._held:
            try:
                self._held[index] = _spare[index].pop()
            except IndexError:
                with setting_up(index):
                    self._held[index] = cudnn.create_handle()
        return self._held[index]

    def on_stream(self, index: int, stream: int) -> cudnn.Handle:
        handle = self.get(index)
        cudnn.set_stream(handle, stream)
        return handle


def of_this_thread() -> Handles:
    try:
        handles: Handles = _local.handles
    except AttributeError:
        handles = _local.handles = Handles()
    return handles


def graph_arguments(target: Target) -> dict[str, Any]:
    """What tells a `pygraph` its device."""
    if target.driverless:  # given no handle, the frontend would make one
        return {"handle": cudnn.Handle(0), "sm_version": target.sm}
    if target.profile is not None:
        properties = cudnn.create_device_properties(json.dumps(PROFILES[target.profile]))
        return {"device_property": properties, "sm_version": target.sm}
    assert target.index is not None
    return {"handle": of_this_thread().get(target.index)}


def _give_back(held: dict[int, cudnn.Handle]) -> None:
    for index, handle in held.items():
        _spare[index].append(handle)
