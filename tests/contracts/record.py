"""Records a release's interface and the files that it writes: `python -m tests.contracts.record`.

Run it once, on the release itself. Every later version is tested against what it leaves.
"""

import argparse
import datetime
import enum
import functools
import importlib
import inspect
import json
import pickle
from pathlib import Path

import torch

import cudnn_attn as ca
from cudnn_attn import cli

MODULES = (
    *("", ".masks", ".padding", ".distributed"),
    *(".compat", ".compat.flash_attn", ".compat.sdpa", ".compat.transformers"),
    *(".compat.flash_attn_interface", ".compat.flex_attention", ".compat.diffusers"),
    *(".compat.varlen", ".compat.vllm"),
)


def parameters(function):
    return [[p.name, p.kind.name, _default(p)] for p in _signature(function)]


def _signature(function):
    try:
        return inspect.signature(function).parameters.values()
    except ValueError:  # an exception with no constructor of its own
        return []


def _default(parameter):
    return None if parameter.default is parameter.empty else repr(parameter.default)


def public_objects():
    """Every name in an `__all__`, and every public member that our classes define."""
    for suffix in MODULES:
        module = importlib.import_module(f"cudnn_attn{suffix}")
        for name in module.__all__:
            value = getattr(module, name)
            yield f"{module.__name__}.{name}", value
            for owner in value.__mro__ if inspect.isclass(value) else ():
                for member in vars(owner) if owner.__module__.startswith("cudnn_attn") else ():
                    if not member.startswith("_"):
                        yield f"{module.__name__}.{name}.{member}", getattr(value, member)


def names():
    def describe(value):
        if isinstance(value, enum.EnumType):
            return {"values": {name: str(x) for name, x in value.__members__.items()}}
        found = {"parameters": parameters(value)} if callable(value) else {}
        if inspect.isclass(value):
            found["bases"] = [base.__name__ for base in value.__mro__[1:]]
        return found

    return {name: describe(value) for name, value in public_objects()}


def operators():
    prefix = "cudnn_attn::"
    for adapter in ("transformers", "flash_attn_interface"):  # each has an operator of its own
        importlib.import_module(f"cudnn_attn.compat.{adapter}")
    return sorted(str(s) for s in torch._C._jit_get_all_schemas() if s.name.startswith(prefix))


def flags(parser=None, command="cudnn-attn"):
    found = []
    for action in (parser or cli._parser())._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, each in action.choices.items():
                found += flags(each, f"{command} {name}")
        else:
            for flag in action.option_strings or [action.metavar]:
                found.append(f"{command} {flag}, nargs={action.nargs}, required={action.required}")
    return found


def descriptors():
    plain = functools.partial(ca.FADescriptor, b=2, h=4, hg=2, s_q=64, s_kv=128, d=32)
    return [
        plain(mask_type="causal_bottom_right", layout="bshd_bs2hd", fwd_tensor_type="fp16"),
        plain(layout="thd_thd_thd", tokens_q=100, tokens_kv=200, deterministic=True, d_v=16),
        plain(bias_type="pre_scale_bias", bias_b=2, bias_h=1, bias_s_q=1, bias_tensor_type="fp32"),
        plain(page_size=16, b_kv=40, is_training=False, kv_tensor_type="e4m3", flexible=True),
        plain(mask_b=1, mask_h=2, mask_row_ranges=1, mask_key_edges=2, mask_causal=True),
        plain(window_size_left=9, window_size_right=3, align=-2, sink_tokens=4, softcap=30.0),
        plain(alibi_b=2, has_sink_logits=True, sm_margin=8, dropout_probability=0.1),
        plain(fwd_tensor_type="e4m3", out_tensor_type="fp32", q_strides=(16384, 256, 32, 1)),
    ]


def objects():
    """One of each public type that can be pickled."""
    lengths, desc = torch.tensor([0, 3, 8]), descriptors()[0]
    ca.clear_cache()
    ca.warm(desc, device="cpu")
    about = dict.fromkeys(("problem", "direction", "kernel", "built_for"), "text")
    then = datetime.datetime(2026, 1, 1, tzinfo=datetime.UTC)
    stored = ca.StoredPlan(**about, size_bytes=1, last_used=then)
    return {
        "descriptors": descriptors(),
        "enums": [ca.Layout.T3HD, ca.MaskType.PADDING, ca.BiasType.ALIBI, ca.TensorType.FP16],
        "mask": ca.masks.shared_question([[4, 2, 2]]) | ca.masks.band(8, window=(1, 1)),
        "packed_mask": ca.masks.pack([3, 5], [4, 5]),
        "other_masks": [  # since 0.3
            ca.masks.from_blocks(torch.eye(2, dtype=torch.bool)[None, None], 4),
            ca.masks.top_k(torch.arange(16, dtype=torch.int32).view(1, 1, 8, 2) % 7),
            ca.masks.tree(torch.ones(1, 3, 3, dtype=torch.bool).tril()),
        ],
        "seqs": [
            ca.Padded(lengths, starts_q=lengths),
            ca.Packed(lengths, max_len_q=5),
            ca.Paged(lengths[:, None], lengths),
        ],
        "scales": ca.Scales(0.5, torch.tensor(2.0), dp=3.0),
        "explanation": ca.explain(desc, target="h100"),
        "timing": ca.Timing(engine="cudnn", kernel="eng0", microseconds=1.5, chosen=True),
        "records": ca.cached_plans(),
        "info": ca.cache_info(),
        "stored": type(ca.stored_plans())([stored]),
        "errors": [ca.UnsupportedError({"cudnn": "no"}), ca.InvalidInputError("q")],
        "functions": {name: x for name, x in public_objects() if inspect.isfunction(x)},
    }


class Model(torch.nn.Module):
    """Calls every operator that a forward could in 0.1."""

    def __init__(self):
        super().__init__()
        self.mask = ca.masks.documents([5, 3], causal=True)

    def forward(self, q, bias, sinks, packed, padded, paged, cache):
        scores = {"softcap": 5.0, "alibi_slopes": True, "sink_logits": sinks}
        offset, _ = ca.padding.offsets(padded.lens_q, 8, total=11)
        tokens = ca.padding.remove(q, offset)
        cache, step = cache.clone(), q[:, :1].detach()
        ca.append_kv(cache, cache.clone(), step, step, paged)
        return (
            *ca.attention(q, q, q, window=(3, 0), bias=bias, return_lse=True, **scores),
            ca.attention(q, q, q, seqs=padded, causal=True),
            ca.padding.rebuild(ca.attention(tokens, tokens, tokens, seqs=packed), offset, 2, 8),
            ca.attention(q, q, q, mask=self.mask),
            ca.attention(step, cache, cache, seqs=paged),
            ca.attention(q, q, q, scales=ca.Scales(0.1, 0.1, 0.1)),
            ca.quantize(q)[0].float(),
            ca.masks.pack(padded.lens_q, padded.lens_q, max_len_q=8, max_len_kv=8).words,
        )


class LaterModel(torch.nn.Module):
    """Takes the same inputs, and has the options that exported programs can hold since 0.3."""

    def forward(self, q, bias, sinks, packed, padded, paged, cache):
        largest, step = q.new_empty(2, 2, 8), q[:, :1].detach()
        pool, scales = cache.to(torch.float8_e4m3fn), torch.ones_like(cache[..., 0])
        pools, scales = (pool, pool.clone()), ca.Scales(k=scales, v=scales.clone())
        new = step.bfloat16()
        ca.append_kv(*pools, new, new, paged, scales=scales)
        return (
            ca.attention(q, q, q, score_mod=lambda x, b, h, i, j: x * sinks[h] + (j - i)),
            ca.attention(q, q, q, mask=ca.masks.top_k(q.transpose(1, 2).topk(3).indices.int())),
            ca.attention(q, q, q, dropout_p=0.5, rng=torch.tensor([7, 0])),
            ca.attention(q, q, q, causal=True, max_scores=largest),
            ca.attention(q[..., :6], q, q, q_rope=q[..., 6:]),
            largest,
            ca.attention(new, *pools, seqs=paged, scales=scales),
        )


# By the end of their files' names.
MODELS = {"": Model, "_later": LaterModel}


def model_inputs():
    def wave(*shape):
        return torch.arange(torch.Size(shape).numel()).view(shape).sin()

    lens = torch.tensor([8, 3])
    seqs = ca.Packed(torch.tensor([0, 8, 11])), ca.Padded(lens)
    paged = ca.Paged(torch.tensor([[2, 0], [1, 3]]), lens.clone())
    return wave(2, 8, 2, 8), wave(1, 2, 8, 8), wave(2), *seqs, paged, wave(4, 4, 2, 8)


def record(folder):
    folder.mkdir(exist_ok=True)
    interface = {"names": names(), "operators": operators(), "flags": flags()}
    interface |= {"torch": torch.__version__, "keys": [repr(d.key()) for d in descriptors()]}
    lines = [
        f"{json.dumps(part)}: " + json.dumps(content).replace('}, "cudnn_attn', '},\n"cudnn_attn')
        for part, content in interface.items()
    ]
    (folder / "interface.json").write_text("{" + ",\n".join(lines) + "}\n")
    (folder / "objects.pickle").write_bytes(pickle.dumps(objects()))
    descriptors()[0].to_file(folder / "one.toml")
    ca.warm(descriptors(), device="cpu")
    ca.save_descriptors(folder / "many.toml")
    for suffix, model in MODELS.items():
        program = torch.export.export(model(), model_inputs())
        program.example_inputs = None
        for node in program.graph.nodes:  # they would hold absolute paths
            node.meta.pop("stack_trace", None)
        torch.export.save(program, folder / f"model{suffix}.pt2")
        torch.save(model()(*model_inputs()), folder / f"results{suffix}.pt")


if __name__ == "__main__":
    record(Path(__file__).parent / ca.__version__)
