"""What score options, preparing a mask, and moving padding and bits cost."""

import functools
import math
import statistics
import time

import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

import cudnn_attn as ca
from cudnn_attn.masks.info import MaskInfo, on_gpu

from . import kernels, peers
from .families import FAMILIES, Documents, indices_of
from .rows import KERNEL_ROWS, Problem, noise, require_close


def score_options(repeats):
    problem = Problem(KERNEL_ROWS["causal"])
    inputs, logits = (problem.q, problem.k, problem.v), torch.randn(32, device="cuda")
    options = {
        "plain": {},
        "softcap": {"softcap": 5.0},
        "ALiBi": {"alibi_slopes": True},
        "sink logits": {"sink_logits": logits.requires_grad_()},
        "sm_margin=8": {"sm_margin": 8},
    }
    calls = {}
    for name, given in options.items():
        attend = functools.partial(ca.attention, causal=True, **given)
        calls[name] = peers.differentiated(attend, inputs, problem.dout)
        last_rows = problem.q[-1:, -64:], problem.k[-1:], problem.v[-1:]
        require_close(
            calls[name][0]()[-1:, -64:],
            attend(*(x.cpu().float() for x in last_rows), **on_cpu(given)).cuda(),
        )
    times = kernels.timed("2 x 8192, causal", calls, {}, repeats)
    both = {name: sum(times[d][name] for d in kernels.PASSES) for name in calls}
    ratios = {name: round(both[name] / both["plain"], 3) for name in list(calls)[1:]}
    return {d: times[d] for d in kernels.PASSES} | {
        "time over plain (target: at most 1.35)": ratios
    }


def on_cpu(options):
    return {name: x.detach().cpu() if torch.is_tensor(x) else x for name, x in options.items()}


def wall_microseconds(call, repeats):
    times = []
    for _ in range(repeats + 2):
        torch.cuda.synchronize()
        began = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return round(1e6 * statistics.median(times[2:]))


def preparing(repeats, s=32768):
    """Making a mask, and mapping its tiles as its first call would."""
    lengths, makers = Documents(s).of.bincount().tolist(), {}
    for name in ("causal_document", "global_window"):
        (causal, vectors), visible = FAMILIES[name](s)
        make = functools.partial(ca.masks.from_flashmask, indices_of(vectors, s), causal)
        makers[f"from_flashmask, {name}"] = make, visible
        make = functools.partial(ca.masks.from_function, visible, None, None, s, s, device="cuda")
        makers[f"from_function, {name}"] = make, visible
    build = functools.partial(ca.masks.documents, lengths, causal=True, device="cuda")
    makers["documents"] = build, makers["from_flashmask, causal_document"][1]
    blocks = torch.rand(1, 1, s // 128, s // 128, device="cuda") < 0.1
    make = functools.partial(ca.masks.from_blocks, blocks, 128)
    makers["from_blocks"] = make, lambda b, h, i, j: blocks[0, 0, i // 128, j // 128]

    def ours(make):
        return wall_microseconds(lambda: on_gpu(MaskInfo(make()._form), 32, []), repeats)

    @functools.cache
    def theirs(visible):
        torch.compiler.reset()
        compiled = torch.compile(create_block_mask, dynamic=False)
        return wall_microseconds(lambda: compiled(visible, None, None, s, s), repeats)

    return {
        f"{name}, microseconds (target: below the peer)": {
            peers.OURS: ours(make),
            "create_block_mask": theirs(visible),
        }
        for name, (make, visible) in makers.items()
    }


def top_k(repeats, s=16384, h=8):
    """Both passes with a new mask, in which each block of 128 queries sees 12 of the 128 blocks."""
    *inputs, dout = (noise(1, h, s, 128).requires_grad_() for _ in range(4))
    picked = torch.rand(1, h, s // 128, s // 128, device="cuda").argsort(-1).int()
    counts = torch.full_like(picked[..., 0], 12)
    torch.compiler.reset()
    compiled = torch.compile(flex_attention, dynamic=False)

    def ours():
        visible = torch.zeros_like(picked, dtype=torch.bool).scatter_(
            3, picked[..., :12].long(), True
        )
        out = ca.attention(*inputs, mask=ca.masks.from_blocks(visible, 128), layout="bhsd")
        return out, *torch.autograd.grad(out, inputs, dout)

    def theirs():
        mask = BlockMask.from_kv_blocks(torch.zeros_like(counts), picked, counts, picked)
        out = compiled(*inputs, block_mask=mask)
        return out, *torch.autograd.grad(out, inputs, dout)

    for got, wanted in zip(ours(), theirs(), strict=True):
        require_close(got, wanted)
    times = [wall_microseconds(step, repeats) for step in (ours, theirs)]
    return {
        "microseconds on the wall clock, ours and FlexAttention's": times,
        "speed (target: at least 1.2)": round(times[1] / times[0], 2),
    }


def neighborhood(repeats, shape=(26, 45, 80), box=(13, 23, 41)):
    """A video of 93,600 tokens. The memory is the peak of making the mask and preparing it."""
    torch.cuda.reset_peak_memory_stats()
    before, make = (
        torch.cuda.memory_allocated(),
        functools.partial(ca.masks.neighborhood, shape, box, device="cuda"),
    )
    on_gpu(MaskInfo((mask := make())._form), 8, [])
    peak = torch.cuda.max_memory_allocated() - before
    q, k, v, dout = (noise(1, math.prod(shape), 8, 128) for _ in range(4))
    calls = peers.differentiated(functools.partial(ca.attention, mask=mask), (q, k, v), dout)
    seen = (
        x.view(*shape, 8, 128)[: box[0], : box[1], : box[2]].reshape(1, -1, 8, 128) for x in (k, v)
    )
    require_close(calls[0]()[:, :1], ca.attention(q[:, :1], *seen))
    return {
        "MB (target: under 200)": round(peak / 1e6),
        "microseconds to make it": wall_microseconds(make, repeats),
        "and for 8 heads of 128": kernels.microseconds(
            dict(zip(kernels.PASSES, calls, strict=True)), repeats
        ),
    }


def bandwidth(repeats):
    """Each input has 256 MiB. Bandwidth counts the bytes that must be read and written."""
    padded, lens = noise(16, 2048, 32, 128), torch.randint(1024, 2049, (16,), device="cuda")
    offset, _ = ca.padding.offsets(lens, 2048)
    tokens, copy = ca.padding.remove(padded, offset), torch.empty_like(padded)
    real = torch.arange(2048, device="cuda") < lens[:, None]
    require_close(tokens, padded[real])
    require_close(ca.padding.rebuild(tokens, offset, 16, 2048), padded * real[..., None, None])
    work = {
        "copy": (lambda: copy.copy_(padded), 2 * padded.nbytes),
        "remove": (lambda: ca.padding.remove(padded, offset), 2 * tokens.nbytes),
        "rebuild": (
            lambda: ca.padding.rebuild(tokens, offset, 16, 2048),
            tokens.nbytes + padded.nbytes,
        ),
    }
    for dtype in (torch.bool, torch.bfloat16, torch.float32):
        mask = (torch.rand(16 // dtype.itemsize, 4096, 4096, device="cuda") < 0.5).to(dtype)
        full = torch.full((len(mask),), 4096, device="cuda")
        pack = functools.partial(ca.masks.pack, full, full, mask=mask)
        if not torch.equal(pack().to_dense()[:, 0], mask.bool()):
            raise ArithmeticError(f"the packed {dtype} mask is wrong")
        work[f"pack, {dtype}"] = pack, mask.nbytes + pack().words.nbytes
    times = kernels.microseconds({name: call for name, (call, _) in work.items()}, repeats)
    rates = {name: size / times[name] for name, (_, size) in work.items()}
    return {
        "microseconds": times,
        "the copy's TB/s": round(rates["copy"] / 1e6, 2),
        "share of that (target: at least 0.7)": {
            n: round(r / rates["copy"], 2) for n, r in list(rates.items())[1:]
        },
    }


def mask_memory(repeats):
    """Causal documents of 4096 tokens. The peak is of both passes, beyond their inputs."""
    held, peaks = {}, {}
    for s in (16384, 32768, 65536, 131072):
        *inputs, dout = (noise(1, s, heads, 128).requires_grad_() for heads in (32, 8, 8, 32))
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        mask = ca.masks.documents([4096] * (s // 4096), causal=True, device="cuda")
        out = ca.attention(*inputs, mask=mask)
        dq = torch.autograd.grad(out, inputs, dout)[0]
        peaks[s] = round((torch.cuda.max_memory_allocated() - before) / 2**20)
        held[s] = round(
            (torch.cuda.memory_allocated() - before - out.nbytes - dq.nbytes) / 2**20, 1
        )
        last = ca.attention(*(x[:, -4096:] for x in inputs), causal=True)
        require_close(out[:, -4096:], last)
        del mask, out, dq, last
    return {"MiB of the prepared mask (target: linear)": held, "peak MiB (target: linear)": peaks}


ROWS = {
    row.__name__: row
    for row in (score_options, preparing, top_k, neighborhood, bandwidth, mask_memory)
}
