"""Gets the plan for a descriptor, and runs its forward and backward on torch tensors."""

import torch

import cudnn_attn as ca

desc = ca.FADescriptor(b=2, h=8, hg=2, s_q=512, s_kv=512, d=64, mask_type="causal")
plan = ca.plan_manager().get(desc)  # on the GPU if there is one

q = torch.randn(2, 512, 8, 64, dtype=torch.bfloat16, device=plan.device)
k, v = torch.randn(2, 2, 512, 2, 64, dtype=torch.bfloat16, device=plan.device)

out, lse = plan.forward(q, k, v)
dq, dk, dv = plan.backward(torch.ones_like(out), q, k, v, out, lse)

for name, tensor in {"out": out, "lse": lse, "dq": dq, "dk": dk, "dv": dv}.items():
    print(f"{name:4}{tuple(tensor.shape)} {tensor.dtype} on {tensor.device}")
print("the one call gives the same:", torch.allclose(out, ca.attention(q, k, v, causal=True)))
