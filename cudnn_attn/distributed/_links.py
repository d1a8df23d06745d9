"""All that is sent goes through one collective, `all_to_all_single`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ..compat._arguments import invalid

Group = dist.ProcessGroup | DeviceMesh | None
Shape = Sequence[int]


@dataclass(frozen=True)
class Link:
    """One process group."""

    group: Any
    rank: int
    size: int
    backends: dict[str, str]  # by type of device

    @staticmethod
    def of(group: Any) -> "Link":
        backends = dict(each.split(":") for each in dist.get_backend_config(group).split(","))
        return Link(group, dist.get_rank(group), dist.get_world_size(group), backends)

    def nearest_device(self, beside: object) -> torch.device:
        """Where a message from the host goes. On a GPU, reading the answer waits for it."""
        if "cpu" in self.backends:
            return torch.device("cpu")
        if isinstance(beside, Tensor) and beside.device.type in self.backends:
            return beside.device
        return torch.device(next(iter(self.backends)))

    def exchange(
        self, data: Tensor, going: Sequence[int], coming: Sequence[int], row: int = 1
    ) -> Callable[[], Tensor]:
        """Starts sending each rank so many rows of a contiguous tensor, and receiving others.

        A row has `row` elements. The call that is returned waits, and gives them in a flat tensor.
        """
        dtype, device = data.dtype, data.device
        data, size = data.view(-1), row
        # gloo moves only host memory. No backend knows every dtype, but bytes can carry them.
        is_gloo = data.is_cpu or self.backends.get(device.type, "gloo") == "gloo"
        if as_bytes := is_gloo or dtype not in (torch.bfloat16, torch.float16, torch.float32):
            data, size = data.cpu() if is_gloo else data, row * dtype.itemsize
            data = data.view(torch.uint8) if data.numel() else data.new_empty(0, dtype=torch.uint8)
        coming, going = [n * size for n in coming], [n * size for n in going]
        received = data.new_empty(sum(coming))
        work = dist.all_to_all_single(
            received, data, coming, going, group=self.group, async_op=True
        )

        def wait(keeps_alive: Tensor = data) -> Tensor:
            assert work is not None
            work.wait()
            return received.to(device).view(dtype) if as_bytes else received

        return wait


def flat(tensors: Sequence[Tensor], like: Tensor) -> Tensor:
    """End to end, in one launch if they are contiguous."""
    return torch.cat([x.reshape(-1) for x in tensors]) if tensors else like.new_empty(0)


def shaped(data: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
    """The inverse of `flat`, as views."""
    parts = data.split([math.prod(shape) for shape in shapes]) if shapes else ()
    return [part.view(tuple(shape)) for part, shape in zip(parts, shapes, strict=True)]


def links_of(group: object) -> list[Link]:
    """One for each axis of a mesh, the outer first."""
    if not dist.is_initialized():
        expected = "a process group, from torch.distributed.init_process_group under torchrun"
        raise invalid("group", "none that is initialised", expected)
    if isinstance(group, DeviceMesh):
        if group.ndim > 2 or group.get_coordinate() is None:
            raise invalid("group", group, "a mesh of one or two axes that has this rank")
        return [Link.of(each) for each in group.get_all_groups()]
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise invalid("group", repr(group), "None, a DeviceMesh or a process group with this rank")
    return [Link.of(group)]


def place(links: Sequence[Link]) -> tuple[int, int]:
    """This rank's number among all that the links join, and how many they are."""
    rank, size = 0, 1
    for link in links:
        rank, size = rank * link.size + link.rank, size * link.size
    return rank, size


def gather(links: Sequence[Link], x: Tensor, counts: Sequence[int]) -> Tensor:
    """Every rank's elements in one flat tensor, given how many each has."""
    x, rank, joined = x.reshape(-1), place(links)[0], 1
    for link in reversed(links):
        first = rank - rank % (joined * link.size)
        coming = [sum(counts[first + i * joined :][:joined]) for i in range(link.size)]
        x = link.exchange(torch.cat([x] * link.size), [len(x)] * link.size, coming)()
        joined *= link.size
    return x
