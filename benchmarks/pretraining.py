"""A compiled pre-training step through the FlexAttention adapter, and through FlexAttention.

As in torchtitan, each block is compiled whole, and each batch has a `BlockMask` of its documents.
"""

import torch
from torch import nn
from torch.nn.attention import flex_attention as pytorch
from torch.nn.functional import rms_norm, silu

from cudnn_attn.compat.flex_attention import flex_attention

from .models import OURS, race
from .rows import noise

LAYERS, TOKENS, WIDTH, HEADS, KEY_HEADS, DOCUMENTS = 4, 8192, 1024, 8, 2, 4
CONTENDERS = {OURS: flex_attention, "flex": pytorch.flex_attention}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, WIDTH // HEADS * (HEADS + 2 * KEY_HEADS), bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 6 * WIDTH, bias=False)
        self.down = nn.Linear(3 * WIDTH, WIDTH, bias=False)

    def forward(self, x, attend, block_mask):
        heads = self.qkv(rms_norm(x, (WIDTH,))).unflatten(2, (-1, WIDTH // HEADS)).transpose(1, 2)
        q, k, v = heads.split([HEADS, KEY_HEADS, KEY_HEADS], 1)
        out = attend(q, k, v, block_mask=block_mask, enable_gqa=True)
        x = x + self.out(out.transpose(1, 2).flatten(2))
        gate, up = self.up(rms_norm(x, (WIDTH,))).chunk(2, 2)
        return x + self.down(silu(gate) * up)


def documents(device):
    of = (torch.rand(1, TOKENS, device=device) < (DOCUMENTS - 1) / TOKENS).cumsum(1)
    shows = pytorch.and_masks(lambda b, h, i, j: j <= i, lambda b, h, i, j: of[b, i] == of[b, j])
    return pytorch.create_block_mask(shows, 1, None, TOKENS, TOKENS, device)


def compiled_step(repeats):
    """Both passes and fused AdamW, on four batches."""
    blocks, chosen = nn.ModuleList(Block() for _ in range(LAYERS)).cuda().bfloat16(), {}
    optimizer = torch.optim.AdamW(blocks.parameters(), lr=0.0, fused=True)
    torch.compiler.reset()
    for block in blocks:
        block.compile(fullgraph=True)

    def step(batch):
        x, block_mask = batch
        x = x.detach().requires_grad_()  # as an embedding's output does
        for block in blocks:
            x = block(x, chosen["attend"], block_mask)
        loss = x.float().square().mean()
        loss.backward()
        optimizer.step()
        size = blocks[0].qkv.weight.grad.float().norm()
        optimizer.zero_grad()
        return loss.detach(), size

    def switch(name):
        chosen["attend"] = CONTENDERS[name]

    batches = [(noise(1, TOKENS, WIDTH), documents("cuda")) for _ in range(4)]

    def steps(several):
        return [step(batch) for batch in several][-1]

    rest = 1.08, repeats, tuple(CONTENDERS)
    return {
        "a step from an idle GPU": race(switch, step, batches, *rest),
        "eight steps with no wait between them": race(switch, steps, [batches * 2], *rest),
    }


ROWS = {"compiled_flex_step": compiled_step}
