"""Context parallelism on one GPU: each rank's work in turn, with its messages played back.

Ranks run again and again, each taking what the others last sent, until every message is the true
one. So the results are checked, and the times have all of a rank's kernels and no transfer.
"""

import functools
import random
import statistics
import time
from unittest import mock

import torch
from torch import distributed as dist
from torch.testing._internal.distributed import fake_pg

import cudnn_attn as ca
from cudnn_attn.distributed import context_parallel_attention, shard

from .rows import noise, require_close

RANKS, TOKENS, DOCUMENTS = 8, 131072, 32
# A message is true one round after those that it depends on.
ROUNDS = {"ring": 3, "all_to_all": 5}


class Playback:
    """Stands in for `all_to_all_single`."""

    def __init__(self):
        self.sent, self.received, self.settled = {}, {}, False

    def become(self, rank):
        if dist.is_initialized():
            dist.destroy_process_group()
        dist.init_process_group("fake", rank=rank, world_size=RANKS, store=fake_pg.FakeStore())
        self.rank, self.count = rank, 0

    def __call__(self, output, data, sizes_in, sizes_out, **_):
        self.count += 1
        key = self.rank, self.count
        if output.is_cpu:  # the ranks' sizes and options, which are all alike
            output.copy_(data)
        elif self.settled:
            output.set_(self.received[key])
        else:
            self.sent[key] = data.split(sizes_out)
            for source, part in enumerate(output.split(sizes_in)):
                known = self.sent.get((source, self.count))
                part.copy_(known[self.rank]) if known else part.zero_()
            self.received[key] = output
        return self

    def wait(self):
        pass


def both_passes(attend, tensors):
    """The results, the milliseconds from an idle GPU to the last kernel's end, and the host's."""
    leaves = [x.detach().requires_grad_() for x in tensors[:3]]
    began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    began.record()
    clock = time.perf_counter()
    out = attend(*leaves)
    gradients = torch.autograd.grad(out, leaves, tensors[3])
    on_host = 1000 * (time.perf_counter() - clock)
    ended.record()
    ended.synchronize()
    return [out.detach(), *gradients], began.elapsed_time(ended), on_host


def measure(packed, target, repeats):
    cuts = sorted(random.Random(0).sample(range(1, TOKENS), DOCUMENTS - 1))
    seqs = ca.Packed(torch.tensor([0, *cuts, TOKENS], device="cuda")) if packed else None
    tensors = [noise(*[1] * (not packed), TOKENS, heads, 128) for heads in (32, 8, 8, 32)]
    alone = functools.partial(ca.attention, causal=True, seqs=seqs)
    mine = functools.partial(shard, dim=int(not packed), seqs=seqs)
    wanted, result = both_passes(alone, tensors)[0], {}
    for strategy, rounds in ROUNDS.items():
        attend = functools.partial(context_parallel_attention, strategy=strategy, **alone.keywords)
        link, times, single = Playback(), [[] for _ in range(RANKS)], []
        host, draw = [[] for _ in range(RANKS)], random.Random(0)
        ca.clear_cache()
        with mock.patch.object(dist, "all_to_all_single", link):
            for number in range(rounds + (15 if packed else 3)):
                link.settled = number >= rounds
                if number >= rounds - 1:
                    single.append(both_passes(alone, tensors)[1])
                # The clock is still low after that long pass, so the ranks follow it in turn.
                for rank in draw.sample(range(RANKS), RANKS):
                    link.become(rank)
                    got, took, on_host = both_passes(attend, [mine(x) for x in tensors])
                    times[rank].append(took)
                    host[rank].append(on_host)
                    for part, whole in zip(got, wanted, strict=True) if number == rounds else ():
                        require_close(part, mine(whole), f"rank {rank}'s result")
        dist.destroy_process_group()
        eighth = statistics.median(single[1:]) / RANKS
        each = [round(statistics.median(runs[rounds:]), 2) for runs in times]
        result[f"{strategy}: ms of each rank"] = each
        busiest = max(statistics.median(runs[rounds:]) for runs in host)
        result[f"{strategy}: ms on the busiest host"] = round(busiest, 1)
        result[f"{strategy}: an eighth of one GPU's"] = round(eighth, 2)
        result[f"{strategy}: slowest over that (target: at most {target})"] = round(
            max(each) / eighth, 3
        )
    return result


ROWS = {
    "ranks_causal": functools.partial(measure, False, 1.1),
    "ranks_packed": functools.partial(measure, True, 1.25),
}
