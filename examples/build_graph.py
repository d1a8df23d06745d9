"""Turns a descriptor into a cuDNN graph, and asks what would run it. No GPU is needed."""

import cudnn_attn as ca

desc = ca.FADescriptor(b=2, h=32, hg=8, s_q=4096, s_kv=4096, d=128, mask_type="causal")

graph = ca.build_graph(desc, target="h100")
for name, tensor in graph.tensors.items():
    print(f"{name:4} dims {list(tensor.dim)} strides {list(tensor.stride)}")

print()
print(ca.explain(desc, target="h100"))
