"""Calls attention on forty lengths, and shows how few plans that took."""

import torch

import cudnn_attn as ca

device = "cuda" if torch.cuda.is_available() else "cpu"

for length in range(64, 384, 8):
    x = torch.randn(2, length, 4, 64, dtype=torch.bfloat16, device=device, requires_grad=True)
    ca.attention(x, x, x, causal=True).sum().backward()

print("the last call was", ca.describe(x, x, x, causal=True), end="\n\n")
print(ca.cached_plans(), end="\n\n")
print(ca.cache_info())
