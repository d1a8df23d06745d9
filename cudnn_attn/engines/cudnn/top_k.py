"""MLA's backward over top-k keys, on the frontend's `cudnn.deepseek_sparse_attention`."""

import functools
import importlib
import importlib.util
import logging
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cudnn_attn.descriptor import layouts
from cudnn_attn.engines.args import Args
from cudnn_attn.engines.base import Pass
from cudnn_attn.engines.rewrites.operands import SMALLEST_SCALE
from cudnn_attn.engines.spec import Feature, Spec
from cudnn_attn.errors import UnsupportedError
from cudnn_attn.kernels.top_k import LIST_ROWS, RowSteps, list_rows
from cudnn_attn.runtime.cute import hide_cute_warnings
from cudnn_attn.runtime.target import Target

_MODULE = "cudnn.deepseek_sparse_attention"
_GPUS, _HEADS, _HEAD_SIZES = (90, 100, 103), (16, 32, 64, 96, 128), ((512, 512), (576, 512))
_FEATURES = {Feature.BF16, Feature.FP16, Feature.TOP_K, Feature.VARLEN, Feature.SHARED_KEYS}
_FEATURES |= {Feature.SINK_TOKENS, Feature.SINK_LOGITS}


def refusals(spec: Spec, target: Target) -> list[str]:
    if not (spec.backward and spec.kind.v_in_k):
        return ["takes top-k keys only in a backward whose v is k[..., :512]"]
    others = [feature for feature in spec.features if feature not in _FEATURES]
    is_mla = spec.hg == 1 and spec.h in _HEADS and (spec.d, spec.d_v) in _HEAD_SIZES
    faults = {
        f"has no top-k kernel for sm_{target.sm}": target.sm not in _GPUS,
        "takes top-k keys only with 16, 32, 64, 96 or 128 heads on one key head of 512 or 576": (
            not is_mla
        ),
        f"takes top-k keys with no {' and no '.join(others)}": others,
        "takes top-k keys only with a positive scale": spec.scale < SMALLEST_SCALE,
        f"needs {_MODULE} and its compiler for top-k keys": not all(
            map(importlib.util.find_spec, (_MODULE, "cutlass", "tvm_ffi"))
        ),
    }
    return [reason for reason, holds in faults.items() if holds]


@functools.cache
def frontend_backward() -> Callable[..., Any]:
    hide_cute_warnings()
    logging.getLogger("SparseAttentionBackward").setLevel(logging.ERROR)  # "it is experimental"
    return importlib.import_module(_MODULE).sparse_attention_backward_wrapper  # type: ignore[no-any-return]


def build(engine: str, spec: Spec, target: Target, dry: bool) -> Pass:
    if not dry and target.index is not None:
        try:
            frontend_backward()
        except (ImportError, AttributeError, OSError) as error:
            raise UnsupportedError({engine: f"cannot import {_MODULE}: {error}"}) from None
        LIST_ROWS.load(target.index)
    queries, keys = (spec.b * spec.s_q, spec.b * spec.s_kv)
    queries, keys = (spec.tokens_q, spec.tokens_kv) if spec.by_tokens else (queries, keys)
    return Pass(
        engine=engine,
        kernel="the frontend's sparse attention backward",
        run=functools.partial(_backward, spec),
        workspace_bytes=4 * (queries * (spec.top_k + 3 * spec.h) + keys * spec.d),
        launched=(spec,),
        needs_bounds=False,
        checks_lengths=True,
    )


def _backward(spec: Spec, args: Args) -> None:
    """The kernel takes contiguous rows, and has one accumulator for the gradients of k and v."""
    order, info = spec.order, args.batch(spec.order)

    def rows(x: Tensor, axes: str = order) -> Tensor:
        x = layouts.by_token(x, axes)
        return layouts.as_plain(x if spec.packed else x.flatten(0, 1))

    steps = RowSteps(1, info.batch_kv, 0) if order == "sbhd" else RowSteps(info.keys, 1, 0)
    lists = list_rows(args["indices"], info, spec.band, steps, finds_repeats=False)
    q, out, dout = rows(args.q), rows(args.out), rows(args["dout"])
    # Our LSE already counts any sink logit. A row with no key needs only a finite one.
    lse = rows(args["lse"], layouts.lse_axes(order)).nan_to_num(math.nan, math.inf, 0)
    no_sinks = torch.full((spec.h,), -math.inf, dtype=torch.float32, device=q.device)
    by_token = layouts.by_token(args["dq"], order)
    dq = by_token.view(q.shape) if by_token.is_contiguous() else torch.empty_like(q)
    frontend_backward()(
        *(q, layouts.as_plain(args.k).view(-1, spec.d), out, dout, lse, no_sinks, lists.rows),
        softmax_scale=spec.scale,
        topk_length=lists.lengths,
        dq=dq,
        dkv=args["dk"].view(-1, spec.d),
    )
    if not by_token.is_contiguous():
        by_token.copy_(dq.view(by_token.shape))
    args["dv"].zero_()
