"""The formula in place of a dense cuDNN graph, so that a CPU can check the workarounds."""

import math

import torch

from .stubs import UnbuiltGraph


class FormulaGraph(UnbuiltGraph):
    """As cuDNN does, it takes a tensor's address, and its sizes and strides from the graph."""

    def execute(self, tensors, workspace, handle, tensor_uids):
        super().execute(tensors, workspace, handle, tensor_uids)
        spec, declared = self.spec, map(self.tensors.get, tensor_uids)
        assert not (spec.ragged or spec.page_size or spec.dropout or spec.mask or spec.score_mod)
        given = {
            wanted.name: x.detach().as_strided(wanted.dim, wanted.stride)
            for x, wanted in zip(tensors, declared, strict=True)
        }
        with torch.enable_grad():
            results = self.backward(given) if spec.backward else self.forward(given)
        for name, x in results.items():
            given[name].copy_(x.detach())

    def for_each_head(self, x):
        return x.repeat_interleave(self.spec.h // self.spec.hg, dim=1)

    def scores(self, given, q, k):
        spec = self.spec
        rows, keys = (given.get(name) for name in ("lens_q", "lens_kv"))
        assert rows is None or ((rows == spec.s_q).all() and (keys == spec.s_kv).all())
        scores = q @ self.for_each_head(k).mT * spec.scale
        if spec.softcap:
            scores = spec.softcap * torch.tanh(scores / spec.softcap)
        band, key = spec.band.fixed(spec.s_q, spec.s_kv), torch.arange(spec.s_kv)
        past = key - torch.arange(spec.s_q)[:, None]
        scores = scores + given.get("bias", 0)
        if spec.slopes_b:
            scores = scores - given["alibi_slopes"] * (past - band.origin).abs()
        if band.high is not None:
            scores = scores.masked_fill(past > band.high, -math.inf)
        if band.low is not None:
            scores = scores.masked_fill((past < band.low) & (key >= band.sinks), -math.inf)
        return scores

    def forward(self, given):
        q, k, v = (given[name].double() for name in "qkv")
        scores = self.scores(given, q, k)
        out = scores.softmax(-1).nan_to_num() @ self.for_each_head(v)
        return {"out": out} | ({"lse": scores.logsumexp(-1, True)} if self.spec.lse else {})

    def backward(self, given):
        """From the output and the LSE that it is handed, which some workarounds change."""
        q, k, v = (given[name].double().requires_grad_() for name in "qkv")
        scores, dout = self.scores(given, q, k), given["dout"].double()
        weights = (scores.detach() - given["lse"]).exp().where(scores != -math.inf, 0)
        values = self.for_each_head(v)
        dscores = weights * (dout @ values.detach().mT - (dout * given["out"]).sum(-1, True))
        found = torch.autograd.grad([scores, weights @ values], [q, k, v], [dscores, dout])
        dbias = {"dbias": dscores.sum_to_size(given["dbias"].shape)} if self.spec.dbias else {}
        return dict(zip(("dq", "dk", "dv"), found, strict=True)) | dbias
