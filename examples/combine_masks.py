"""Combines masks, draws the result, and trains through it with learned sink logits."""

import torch

import cudnn_attn as ca

device = "cuda" if torch.cuda.is_available() else "cpu"

# Within each of three documents, a token sees the last 256 tokens and the whole opening prompt.
prompts = ca.masks.from_dense((torch.arange(2048, device=device) % 768 < 128).expand(2048, -1))
recent = ca.masks.band(2048, window=(255, 0), device=device)
mask = ca.masks.documents([768, 768, 512], causal=True, device=device) & (prompts | recent)
print(mask)

q, k, v = torch.randn(3, 1, 2048, 4, 64, dtype=torch.bfloat16, device=device)
sink_logits = torch.zeros(4, device=device, requires_grad=True)
out = ca.attention(q, k, v, mask=mask, sink_logits=sink_logits)
out.square().sum().backward()
print("the sink logits' gradient:", sink_logits.grad.tolist())
print(ca.cached_plans())

dense = ca.attention(q, k, v, mask=mask.to_dense(), sink_logits=sink_logits)
print("the dense mask gives the same:", torch.allclose(out, dense, atol=0.02))
