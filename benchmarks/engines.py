"""`sm90` beside `cudnn`, on the calls that decide the rule between them."""

import functools

import torch

import cudnn_attn as ca

from . import kernels, peers
from .rows import noise, require_close
from .training import key_mask

CAUSAL = {"causal": True}
# The batch, queries, keys, query heads, key heads and head size, and the options.
CALLS = {
    "d32": ((8, 2048, 2048, 16, 16, 32), lambda: CAUSAL),
    "d96": ((4, 4096, 4096, 16, 16, 96), lambda: CAUSAL),
    "d160": ((2, 4096, 4096, 16, 16, 160), lambda: CAUSAL),
    "d192": ((2, 4096, 4096, 16, 16, 192), lambda: CAUSAL),
    "one_key_head": ((1, 4096, 4096, 8, 1, 128), lambda: CAUSAL),
    "few_queries": ((16, 32, 4096, 32, 8, 128), lambda: CAUSAL),
    "alibi": ((2, 4096, 4096, 32, 8, 128), lambda: CAUSAL | {"alibi_slopes": True}),
    "key_mask": ((32, 512, 512, 12, 12, 64), lambda: {"mask": key_mask(32, 512)}),
    "scattered_keys": (
        (32, 512, 512, 12, 12, 64),
        lambda: {"mask": torch.rand(32, 1, 1, 512, device="cuda") < 0.8},
    ),
    "bias_d64": ((16, 512, 512, 12, 12, 64), lambda: {"bias": noise(1, 12, 512, 512)}),
    "bias_d128": ((4, 2048, 2048, 16, 16, 128), lambda: {"bias": noise(4, 1, 2048, 2048)}),
    "bias_causal": (
        (4, 2048, 2048, 16, 4, 128),
        lambda: CAUSAL | {"bias": noise(4, 16, 2048, 2048)},
    ),
    "padded": (
        (16, 2048, 2048, 16, 4, 128),
        lambda: CAUSAL | {"seqs": ca.Padded(torch.randint(2049, (16,), device="cuda"))},
    ),
}


def measure(sizes, options, repeats):
    b, s_q, s_kv, h, hg, d = sizes
    inputs, dout = (
        [noise(b, s_q, h, d), noise(b, s_kv, hg, d), noise(b, s_kv, hg, d)],
        noise(b, s_q, h, d),
    )
    given, calls = options(), {}
    for engine in ("sm90", "cudnn"):
        attend = functools.partial(ca.attention, **given, engine=engine)
        calls[engine] = peers.differentiated(attend, inputs, dout)
    for got, wanted in zip(
        *((out(), *gradients()) for out, gradients in calls.values()), strict=True
    ):
        require_close(got, wanted)
    return {
        direction: kernels.microseconds({name: each[i] for name, each in calls.items()}, repeats)
        for i, direction in enumerate(kernels.PASSES)
    }


ROWS = {f"engines_{name}": functools.partial(measure, *call) for name, call in CALLS.items()}
