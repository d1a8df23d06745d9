"""Trains a small byte-level transformer on packed documents: Python's own standard library.

Each batch has a new number of documents and of tokens. With --compare, the same model trains on
the same batches with PyTorch's scaled_dot_product_attention, and the two losses are compared.
"""

import argparse
import copy
import itertools
import random
import re
import sysconfig
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

import cudnn_attn as ca

HEAD_SIZE = 64


def read_documents(longest):
    """Each top-level function and class is one document."""
    documents = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        parts = re.split(rb"\n(?=def |class )", path.read_bytes())
        documents += [part[: longest + 1] for part in parts if len(part) > 32]
    return documents


def batches(documents, budget, device):
    """Whole documents, end to end, up to a budget of tokens."""
    draw = random.Random(0)
    while True:
        chosen, room = [], budget
        while len(document := draw.choice(documents)) - 1 <= room:
            chosen.append(torch.tensor(list(document)))
            room -= len(document) - 1
        lengths = [len(document) - 1 for document in chosen]
        inputs = torch.cat([document[:-1] for document in chosen]).to(device)
        targets = torch.cat([document[1:] for document in chosen]).to(device)
        positions = torch.cat([torch.arange(length) for length in lengths]).to(device)
        yield inputs, targets, positions, ca.Packed.from_lengths(lengths, device=device)


def with_cudnn_attn(seqs):
    return lambda q, k, v: ca.attention(q, k, v, causal=True, seqs=seqs)


def with_sdpa(seqs):
    lengths = seqs.cu_seqlens_q.diff()
    document = torch.repeat_interleave(lengths.long())
    visible = (document[:, None] == document[None, :]).tril()

    def attend(q, k, v):
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
        with nn.attention.sdpa_kernel(SDPA_KERNELS):
            return F.scaled_dot_product_attention(q, k, v, attn_mask=visible)[0].transpose(0, 1)

    return attend


# Those of PyTorch's kernels that take a mask and are not cuDNN's, so the check is independent.
SDPA_KERNELS = [nn.attention.SDPBackend.EFFICIENT_ATTENTION, nn.attention.SDPBackend.MATH]


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x, attend):
        q, k, v = self.qkv(x).view(len(x), 3, -1, HEAD_SIZE).unbind(1)  # views, not copies
        x = x + self.project(attend(q, k, v).flatten(1))
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self, width, layers, longest):
        super().__init__()
        self.byte, self.position = nn.Embedding(256, width), nn.Embedding(longest, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))
        for embedding in (self.byte, self.position):
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, inputs, positions, attend):
        x = self.byte(inputs) + self.position(positions)
        for block in self.blocks:
            x = block(x, attend)
        return self.head(x)


def train(model, data, attention_for):
    """Prints the mean loss and the speed over each tenth of the run, and returns those losses."""
    device = data[0][0].device.type
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    means, stride = [], max(len(data) // 10, 1)
    for first in range(0, len(data), stride):
        began, losses, tokens = time.perf_counter(), [], 0
        for inputs, targets, positions, seqs in data[first : first + stride]:
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                loss = F.cross_entropy(model(inputs, positions, attention_for(seqs)), targets)
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            losses.append(loss.detach())
            tokens += len(inputs)
        means.append(torch.stack(losses).mean().item())
        speed = tokens / (time.perf_counter() - began)
        print(f"step {first + len(losses):4}  loss {means[-1]:.4f}  {speed:12,.0f} tokens/s")
    return means


def main():
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200 if gpu else 40)
    parser.add_argument("--compare", action="store_true", help="train on PyTorch's SDPA as well")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    device = "cuda" if gpu else "cpu"
    width, layers, longest, budget = (512, 4, 2048, 16384) if gpu else (128, 2, 256, 1024)

    documents = read_documents(longest)
    data = list(itertools.islice(batches(documents, budget, device), arguments.steps))
    torch.manual_seed(0)
    model = Model(width, layers, longest).to(device)
    print(f"{len(documents)} documents, up to {budget} tokens a batch, on {device}\n\ncudnn_attn")
    ours = train(copy.deepcopy(model), data, with_cudnn_attn)
    print(f"\n{ca.cached_plans()}\n\n{ca.cache_info()}")
    if arguments.compare:
        print("\nPyTorch's SDPA, with a dense mask")
        theirs = train(model, data, with_sdpa)
        gap = max(abs(a - b) / b for a, b in zip(ours, theirs, strict=True))
        print(f"\nthe losses differ by at most {gap:.2%}")


if __name__ == "__main__":
    main()
