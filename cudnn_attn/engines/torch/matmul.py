"""A block as matrix products, with its scores in memory. It takes what no fused kernel does."""

import math

import torch
from torch import Tensor

from cudnn_attn.engines.rewrites.filled_rows import has_lost_its_sum
from cudnn_attn.engines.spec import Spec
from cudnn_attn.engines.torch.operators import Block, Gradients, Results


class Matmul:
    name = "matmul"

    def forward(self, spec: Spec, block: Block) -> tuple[Tensor, Tensor]:
        scores = _scores(spec, block)[0]
        top = scores.amax(-1, keepdim=True)
        weights = scores.sub_(top.where(top != -math.inf, 0)).exp_()
        total = weights.sum(-1, keepdim=True)
        if block.kept is not None:
            weights.mul_(block.kept)
        mixed = _product(_grouped(spec, weights.to(block.v.dtype)), block.v)
        out = mixed.view(*scores.shape[:3], -1).div_(total * (1 - spec.dropout))
        return out.masked_fill_(total == 0, 0), top + total.log()

    def backward(self, spec: Spec, block: Block, results: Results) -> Gradients:
        (q, k, v), (scores, tanh) = block[:3], _scores(spec, block)
        weights, dout = _weights(spec, scores, results.lse), _grouped(spec, results.dout)
        delta = (results.dout.float() * results.out).sum(-1, keepdim=True)
        if results.dlse is not None:
            delta -= results.dlse
        dweights = _product(dout, v.mT).view(scores.shape)
        if block.kept is not None:
            dweights.mul_(block.kept).div_(1 - spec.dropout)
        dscores = dweights.sub_(delta).mul_(weights)
        if block.kept is not None:
            weights.mul_(block.kept)
        dv = _product(_grouped(spec, weights.to(q.dtype)).mT, dout).div_(1 - spec.dropout)
        before_cap = dscores if tanh is None else tanh.square_().neg_().add_(1).mul_(dscores)
        before_cap = _grouped(spec, before_cap.to(q.dtype))
        dq = _product(before_cap, k).view(q.shape).mul_(spec.scale)
        dk = _product(before_cap.mT, _grouped(spec, q)).mul_(spec.scale)
        return Gradients(dq, dk, dv, dscores)


def _weights(spec: Spec, scores: Tensor, lse: Tensor) -> Tensor:
    """In place. A block has all the keys of its rows."""
    if not spec.bias:
        return scores.sub_(lse).exp_()
    top = scores.amax(-1, keepdim=True)
    is_filled = has_lost_its_sum(lse, top)
    weights = scores.sub_(top.where(is_filled, lse)).exp_()
    return weights.div_(weights.sum(-1, keepdim=True).where(is_filled, 1))


def _scores(spec: Spec, block: Block) -> tuple[Tensor, Tensor | None]:
    """The final scores, and softcap's tanh."""
    products = _product(_grouped(spec, block.q), block.k.mT).view(*block.q.shape[:3], -1)
    tanh = products.mul_(spec.scale).div_(spec.softcap).tanh_() if spec.softcap else None
    factor = spec.softcap or spec.scale
    if block.added is None:
        return products * factor, tanh
    return torch.add(block.added, products, alpha=factor), tanh


def _grouped(spec: Spec, x: Tensor) -> Tensor:
    """A group's heads as more rows of one head, so that k and v need no copies."""
    return x.reshape(len(x), spec.hg, -1, x.shape[-1])


def _product(a: Tensor, b: Tensor) -> Tensor:
    """In fp32, whatever the operands are in."""
    if a.is_cuda and a.element_size() == 2:
        flat = torch.bmm(a.flatten(0, 1), b.flatten(0, 1), out_dtype=torch.float32)
        return flat.view(*a.shape[:2], *flat.shape[1:])
    return a.float() @ b.float()
