"""One attention layer over packed documents that are spread across ranks.

torchrun --standalone --nproc-per-node 2 examples/context_parallel.py
"""

import argparse
import os

import torch
from torch import distributed as dist

import cudnn_attn as ca
from cudnn_attn.distributed import context_parallel_attention, shard, unshard

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tokens", type=int, default=4096)
tokens = parser.parse_args().tokens

# NCCL wants a GPU for each rank. With gloo beside it, comparing sizes does not wait for the GPU.
own_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
if own_gpus:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("cpu:gloo,cuda:nccl" if own_gpus else "gloo")
device = "cuda" if torch.cuda.is_available() else "cpu"

torch.manual_seed(0)  # every rank has the same weights, and reads the same batch
lengths = [tokens // 2 + 1, tokens // 7, tokens - tokens // 2 - tokens // 7 - 1]
seqs = ca.Packed.from_lengths(lengths, device=device)
positions = torch.cat([torch.arange(n, device=device) for n in lengths])
hidden = torch.randn(tokens, 256, device=device)
project = torch.nn.Linear(256, (8 + 2 + 2) * 64, device=device)
angles = torch.arange(tokens)[:, None] * 10000 ** -(torch.arange(32) / 32)
cos, sin = angles.cos().to(device), angles.sin().to(device)


def layer(attend, hidden, positions, **options):
    """Returns the output, and the gradient of the weights."""
    q, k, v = project(hidden).bfloat16().unflatten(-1, (-1, 64)).split([8, 2, 2], 1)
    q, k = (ca.rotate(x, positions, cos, sin) for x in (q, k))
    out = attend(q, k, v, causal=True, seqs=seqs, **options)
    return out.detach(), torch.autograd.grad(out.float().square().sum(), project.weight)[0]


wanted = layer(ca.attention, hidden, positions)
mine = [shard(x, dim=0, seqs=seqs) for x in (hidden, positions)]
for strategy in ("all_to_all", "ring"):
    out, gradient = layer(context_parallel_attention, *mine, strategy=strategy)
    dist.all_reduce(gradient)
    pairs = zip((unshard(out, dim=0, seqs=seqs), gradient), wanted, strict=True)
    error = max(float((a - b).float().norm() / b.float().norm()) for a, b in pairs)
    if dist.get_rank() == 0:
        verdict = "matches" if error < 0.01 else "differs from"
        print(f"{strategy} on {len(out)} tokens of {tokens} {verdict} one process ({error:.1e})")
dist.destroy_process_group()
