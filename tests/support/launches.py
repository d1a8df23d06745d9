"""Watches the table of launches."""

import contextlib
import math
from collections import Counter

import pytest
import torch
from torch.overrides import TorchFunctionMode

from cudnn_attn.api import call
from cudnn_attn.plans.executor import Executor
from cudnn_attn.runtime.launches import is_recording, placeholders, table
from cudnn_attn.runtime.memo import Memo


@contextlib.contextmanager
def slow_work():
    """Counts what a hit leaves out: recordings, checks, and passes that are worked out."""

    def counted(name, function):
        def run(*args, **named):
            counts[name] += 1
            return function(*args, **named)

        return run

    counts = Counter()
    with pytest.MonkeyPatch.context() as patch:
        for owner, name in ((table, "_miss"), (call, "checked_options"), (Executor, "_run")):
            patch.setattr(owner, name, counted(name, getattr(owner, name)))
        yield counts


@contextlib.contextmanager
def empty_table():
    """The thread's own comes back afterwards."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(table._table, "launches", Memo(64))
        yield


class Arena:
    """Gives each call's allocations the same addresses."""

    def __init__(self):
        self.memory, self.used = torch.empty(2**29, dtype=torch.uint8), 0

    def allocate(self, device, shape, strides, dtype):
        first, size = self.used, math.prod(shape) * dtype.itemsize
        self.used += -(-size // 256) * 256
        self.layouts.append((shape, strides, dtype))
        return self.memory[first : first + size].view(dtype).as_strided(shape, strides).data

    @contextlib.contextmanager
    def serving(self):
        """For launches that are recorded inside."""
        self.layouts = []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(placeholders, "_on", self.allocate)
            yield self

    def reset(self):
        self.used, self.layouts = 0, []


class NoRealTensors(TorchFunctionMode):
    """A tensor that recorded code made for real would be baked into its launch, and then freed."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        is_new = type(result) is torch.Tensor and not (args and result is args[0])
        assert not (is_new and is_recording()), func
        return result
