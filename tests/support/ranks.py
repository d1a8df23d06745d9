"""Runs a function in several real processes that gloo joins."""

import datetime
import faulthandler
import os
import tempfile
import time

import torch
from torch import distributed as dist
from torch import multiprocessing

# Each rank is forked from one process that has done the slow imports.
multiprocessing.set_forkserver_preload(
    ["cudnn_attn.distributed", "torch.distributed.tensor", "tests.support.cases"]
)


def start(size, function, *arguments, timeout=120, backend="gloo"):
    folder = tempfile.mkdtemp(dir=os.path.dirname(os.environ["CUDNN_ATTN_CACHE_DIR"]))
    given = size, folder, dict(os.environ), timeout, backend, function, arguments
    return multiprocessing.start_processes(
        _rank, given, size, join=False, start_method="forkserver"
    )


def run(size, function, *arguments, **options):
    """Raises what any rank raises, and fails if they hang."""
    ranks, deadline = start(size, function, *arguments, **options), time.monotonic() + 300
    try:
        while not ranks.join(timeout=1):
            assert time.monotonic() < deadline, "the ranks hang"
    finally:
        for process in ranks.processes:
            process.kill()


def _rank(rank, size, folder, environment, timeout, backend, function, arguments):
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    faulthandler.dump_traceback_later(timeout)
    store = dist.FileStore(os.path.join(folder, "store"), size)
    limit = datetime.timedelta(seconds=timeout)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit)
    function(*arguments)
    dist.barrier()
    dist.destroy_process_group()
