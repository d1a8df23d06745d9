"""Packed documents on the engines that GPUs other than Hopper get, beside PyTorch's varlen FA2."""

import functools
import os
from unittest import mock

import cudnn_attn as ca

from . import kernels, peers
from .rows import Problem, Row

_PEER = "varlen FA2"


def lenient():
    return mock.patch.dict(os.environ, CUDNN_ATTN_STRICT="0")


def measure(row, engine, dropouts, repeats):
    problem, result = Problem(row), {}
    operands, cu_seqlens = peers.operands(problem), problem.cu_seqlens
    batches = {
        "no max_len_q": ca.Packed(cu_seqlens),
        "max_len_q": ca.Packed(cu_seqlens, max_len_q=problem.longest),
    }
    for dropout_p in dropouts:
        ca.clear_cache()
        ours = functools.partial(ca.attention, causal=True, engine=engine, dropout_p=dropout_p)
        contenders = {name: functools.partial(ours, seqs=seqs) for name, seqs in batches.items()}
        contenders[_PEER] = functools.partial(
            peers.flash_2_call, cu_seqlens=cu_seqlens, longest=problem.longest, dropout_p=dropout_p
        )
        with lenient():
            calls = {
                name: peers.differentiated(attend, operands, problem.dout)
                for name, attend in contenders.items()
            }
            for forward, backward in () if dropout_p else calls.values():
                problem.check(forward(), *backward())
            times = kernels.timed(f"{row.title}, dropout {dropout_p}", calls, {}, repeats)
        both = {name: sum(times[way][name] for way in kernels.PASSES) for name in calls}
        for name in batches:
            result[f"speed over FA2, {name}, dropout {dropout_p}"] = round(
                both[_PEER] / both[name], 3
            )
    return result


def documents(count, **fields):
    return Row(f"16k tokens, {count} documents", 1, 16384, documents=count, **fields)


ROWS = {
    f"varlen_{count}": functools.partial(measure, documents(count), "cudnn", (0.0, 0.1))
    for count in (32, 64, 128)
}
ROWS["varlen_mha"] = functools.partial(
    measure, documents(64, h=12, hg=12, d=64), "cudnn", (0.0, 0.1)
)
ROWS["varlen_d256"] = functools.partial(measure, documents(64, h=16, d=256), "torch", (0.0,))
