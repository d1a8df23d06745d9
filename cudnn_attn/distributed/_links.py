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
_ALIGNMENT = 16  # bytes, so that a kernel reads each part where it arrives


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

    @property
    def nearest_device(self) -> torch.device:
        """Where a message from the host goes. On a GPU, reading the answer waits for it."""
        return torch.device("cpu" if "cpu" in self.backends else next(iter(self.backends)))

    def exchange(
        self, sends: Sequence[Sequence[Tensor]], shapes: Sequence[Sequence[Shape]], like: Tensor
    ) -> Callable[[], list[list[Tensor]]]:
        """Starts sending each rank its tensors, and receiving tensors of `shapes` from each.

        All have the dtype and device of `like`. The call that is returned waits, and gives them.
        """
        outgoing = _Message([[x.shape for x in each] for each in sends], like)
        for parts, each in zip(outgoing.parts(), sends, strict=True):
            for part, x in zip(parts, each, strict=True):
                part.copy_(x)
        # gloo moves only host memory.
        staged = not like.is_cpu and self.backends.get(like.device.type, "gloo") == "gloo"
        incoming = _Message(shapes, like, staged)
        data = outgoing.data.cpu() if staged else outgoing.data
        work = dist.all_to_all_single(
            incoming.data, data, incoming.sizes, outgoing.sizes, group=self.group, async_op=True
        )

        def wait(keeps_alive: Tensor = data) -> list[list[Tensor]]:
            assert work is not None
            work.wait()
            incoming.data = incoming.data.to(like.device)
            return incoming.parts()

        return wait


class _Message:
    """Tensors for or from each rank, end to end in one buffer of bytes."""

    def __init__(
        self, shapes: Sequence[Sequence[Shape]], like: Tensor, staged: bool = False
    ) -> None:
        self.shapes, self.dtype = shapes, like.dtype
        self.sizes = [sum(map(self.room, each)) for each in shapes]
        device = "cpu" if staged else like.device
        self.data = torch.empty(sum(self.sizes), dtype=torch.uint8, device=device)

    def room(self, shape: Shape) -> int:
        return -(-math.prod(shape) * self.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT

    def parts(self) -> list[list[Tensor]]:
        rooms = [self.room(shape) // self.dtype.itemsize for each in self.shapes for shape in each]
        flat = iter(self.data.view(self.dtype).split(rooms) if rooms else ())
        return [[next(flat)[: math.prod(s)].view(tuple(s)) for s in each] for each in self.shapes]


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


def gather(links: Sequence[Link], x: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
    """Every rank's `x`, given every rank's shape."""
    held, (rank, _) = [x], place(links)
    for link in reversed(links):
        count = len(held)
        first = rank // (count * link.size) * link.size
        theirs = [shapes[(first + i) * count :][:count] for i in range(link.size)]
        held = [part for each in link.exchange([held] * link.size, theirs, x)() for part in each]
    return held
