"""Each contender, as a function from a problem to its `(forward, backward)` calls.

One that cannot serve a row raises `NotImplementedError`, and one that is missing `ImportError`.
"""

import functools

import cudnn
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import cudnn_attn as ca

from . import raw


def operands(problem):
    tensors = problem.q, problem.k, problem.v
    return [x[0] for x in tensors] if problem.row.is_packed else tensors


def differentiated(attend, inputs, dout):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = attend(*leaves)
    dout = dout.view(out.shape)
    backward = functools.partial(torch.autograd.grad, out, leaves, dout, retain_graph=True)
    return functools.partial(attend, *leaves), backward


def by_head(attend):
    return lambda *inputs: attend(*(x.transpose(1, 2) for x in inputs)).transpose(1, 2)


def our_options(problem):
    row, cu_seqlens, seqs = problem.row, problem.cu_seqlens, None
    if row.is_packed:
        seqs = ca.Packed(cu_seqlens, cu_seqlens.clone() if row.separate_offsets else None)
    mask = {"causal": True} if row.window == (None, 0) else {"window": row.window}
    return mask | {"seqs": seqs, "softcap": row.softcap}


def ours(problem, **more):
    attend = functools.partial(ca.attention, **our_options(problem), **more)
    return differentiated(attend, operands(problem), problem.dout)


def on_cudnn(problem):
    return ours(problem, engine="cudnn")


def raw_unified(problem):
    forward = raw.forward(problem, cudnn.attention_implementation.AUTO)
    return lambda: forward()[0], raw.backward(problem, *forward())


def raw_composite(problem):
    forward = raw.forward(problem, cudnn.attention_implementation.COMPOSITE)
    return lambda: forward()[0], None


def flash_3(problem):
    """The build with a backward has no softcap, and the one with softcap only a forward."""
    if problem.row.softcap:
        import fa3_fwd_interface as fa3

        options = {"causal": True, "softcap": problem.row.softcap}
        return lambda: first(fa3.flash_attn_func(*operands(problem), **options)), None
    import flash_attn_interface as fa3

    return flash(fa3, problem)


def flash_4(problem):
    from flash_attn import cute as fa4

    return flash(fa4, problem)


def flash(module, problem):
    row = problem.row
    options = {"causal": row.window[1] == 0}
    options |= {} if row.window[0] is None else {"window_size": row.window}
    options |= {"softcap": row.softcap} if row.softcap else {}
    function = module.flash_attn_varlen_func if row.is_packed else module.flash_attn_func
    if row.is_packed:
        options |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), problem.cu_seqlens)
        options |= dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), problem.longest)
    return differentiated(
        lambda *x: first(function(*x, **options)), operands(problem), problem.dout
    )


def first(result):
    return result[0] if isinstance(result, tuple) else result


def flash_2_call(q, k, v, cu_seqlens, longest, window=(None, 0), dropout_p=0.0):
    """The operator behind SDPA's flash backend, which also takes windows and packed batches."""
    causal, (left, right) = window[1] == 0, window
    window = {} if left is None else {"window_size_left": left, "window_size_right": right}
    return torch.ops.aten._flash_attention_forward(
        q, k, v, cu_seqlens, cu_seqlens, longest, longest, dropout_p, causal, False, **window
    )[0]


def flash_2(problem):
    row = problem.row
    arguments = problem.cu_seqlens if row.is_packed else None, problem.longest, row.window
    return differentiated(lambda *x: flash_2_call(*x, *arguments), operands(problem), problem.dout)


def sdpa_call(backend, causal=True):
    def attend(q, k, v):
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=causal, enable_gqa=True
            )

    return by_head(attend)


def sdpa_cudnn(problem):
    if problem.row.is_packed or problem.row.window[0] is not None:
        raise NotImplementedError("SDPA takes this mask only as a dense tensor")
    attend = sdpa_call(SDPBackend.CUDNN_ATTENTION, problem.row.window[1] == 0)
    return differentiated(attend, operands(problem), problem.dout)


def flex(problem):
    row, left = problem.row, problem.row.window[0]
    document = torch.repeat_interleave(problem.cu_seqlens.diff().long())

    def visible(b, h, i, j):
        seen = j <= i if left is None else (j <= i) & (j >= i - left)
        return seen & (document[i] == document[j]) if row.is_packed else seen

    return flex_calls(visible, (problem.q, problem.k, problem.v), problem.dout)


def flex_calls(visible, inputs, dout, score_mod=None):
    torch.compiler.reset()
    mask = create_block_mask(visible, None, None, dout.shape[1], dout.shape[1])
    torch.cuda.empty_cache()  # it has evaluated every score
    compiled = torch.compile(flex_attention, dynamic=False)
    attend = by_head(lambda q, k, v: compiled(q, k, v, score_mod, mask, enable_gqa=True))
    with torch._functorch.config.patch(donated_buffer=False):  # the backward runs many times
        forward, backward = differentiated(attend, inputs, dout)
        backward()
    return forward, backward


OURS = "cudnn_attn"
PEERS = {
    "raw": {"raw cuDNN": raw_unified, "raw cuDNN, composite": raw_composite},
    "cudnn": {"cudnn_attn on cudnn": on_cudnn},
    "fa3": {"FlashAttention-3": flash_3},
    "fa4": {"FlashAttention-4": flash_4},
    "fa2": {"SDPA flash (FA2)": flash_2},
    "sdpa-cudnn": {"SDPA cuDNN": sdpa_cudnn},
    "flex": {"FlexAttention": flex},
}
