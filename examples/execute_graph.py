"""Builds the `cudnn.pygraph` of a descriptor, runs it on torch tensors, and checks the result."""

import sys

import cudnn
import torch
from torch.nn.functional import scaled_dot_product_attention

import cudnn_attn as ca

desc = ca.FADescriptor(b=2, h=8, s_q=512, s_kv=512, d=64, mask_type="causal", is_training=False)

if not torch.cuda.is_available():
    print("tensors:", *ca.build_graph(desc, target="h100").tensors)
    print("executing the graph needs a GPU")
    sys.exit()

graph = ca.build_graph(desc)
graph.build([cudnn.heur_mode.A])

q, k, v = torch.randn(3, 2, 512, 8, 64, dtype=torch.bfloat16, device="cuda")
out = torch.empty_like(q)
workspace = torch.empty(graph.get_workspace_size() + 1, dtype=torch.uint8, device="cuda")
graph.execute({"q": q, "k": k, "v": v, "out": out}, workspace, ca.plan_manager().handle())

by_head = (x.double().transpose(1, 2) for x in (q, k, v))
exact = scaled_dot_product_attention(*by_head, is_causal=True).transpose(1, 2)
error = float((out - exact).norm() / exact.norm())
print(f"relative error against fp64: {error:.1e}")
sys.exit(0 if error < 0.01 else "that is too large for bf16")
