"""Every family of the installed transformers that can be made tiny, beside "eager".

Whatever runs under "eager" must give the same under "cudnn_attn", but for the documented refusals.
"""

import contextlib
import functools
import re

import pytest
import torch
import transformers as hf
from packaging.version import Version
from torch.utils import _pytree as pytree

import cudnn_attn as ca
from tests.support import families
from tests.support.families import S
from tests.support.models import batch_generated

pytestmark = [pytest.mark.exhaustive, pytest.mark.filterwarnings("ignore")]

COLUMN = torch.arange(S)
RIGHT = torch.tensor([[S], [10]]) > COLUMN
LEFT = RIGHT.flip(1)
REFUSALS = {
    "doge": "cu_seq_lens_q: .* custom mask|attention_mask: .* continuous batching",
    "inkling2.*": "sinks: ",
    "(deepseek_v4|glm5_next|kolibri1_1|qwen4).*": ".* attention to key blocks",
}
AS_SDPA = {  # eager itself leaks hidden tokens in these
    "moshi",  # older versions make no causal mask by default
    "recurrent_gemma",  # a recurrence reads left padding, which has averaged every value
    "seamless_m4t_v2",  # it adds a mask of bools to the scores
    "zaya",  # as in recurrent_gemma
}
# There OPT and others hide their positions from the mask, and Moshi drops its bounds.
IS_OLDER = Version(hf.__version__) < Version("5.27")
REFUSALS |= {"minimax_m3.*": ".* attention to key blocks"} if IS_OLDER else {}
# So that a change in transformers cannot turn the whole sweep into skips.
NEVER_SKIPPED = {"bart", "bert", "clip", "deepseek_v4", "gemma3", "gpt2", "jamba", "llama", "t5"}
NEVER_SKIPPED |= {"moonshine_streaming", "qwen2_5_vl", "qwen3_next", "vit", "wav2vec2", "whisper"}


def first_output(model, **inputs):
    torch.manual_seed(0)  # some draw noise, or the patches to hide
    leaves = pytree.tree_leaves(model(**inputs))
    return next(x for x in leaves if torch.is_tensor(x) and x.is_floating_point() and x.dim())


def attempt(run, model):
    """None for a guess at the inputs that does not suit the model."""
    with contextlib.suppress(Exception):
        out = run(model)
        return out if out.isfinite().all() else None


def calling(inputs):
    return functools.partial(first_output, **inputs)


def padded(eager, inputs, real):
    """Padding counts too, unless it sees no key: eager then averages all values, hidden or not."""
    inputs = inputs | {"attention_mask": real.long()}
    if eager.config.model_type == "diffusion_gemma":  # its decoder reads the prompt's keys too
        inputs["decoder_attention_mask"] = torch.cat([real, real | True], 1).long()
    other = inputs["input_ids"].clone()
    other[1, -1 if real is RIGHT else 0] += 1
    outs = [
        attempt(calling(inputs | {"input_ids": x}), eager) for x in (inputs["input_ids"], other)
    ]
    if outs[0] is None or "decoder_input_ids" in inputs or outs[0].shape[:2] != real.shape:
        return calling(inputs)
    counts = real | (outs[0] == outs[1]).view(*real.shape, -1).all(-1)
    return lambda model: first_output(model, **inputs)[counts]


def generating(ids, **options):
    options |= {"max_new_tokens": 2, "do_sample": False, "num_beams": 1, "pad_token_id": 0}
    options |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    options |= {"input_ids": ids, "attention_mask": LEFT.long()}
    return lambda model: torch.stack(model.generate(**options).logits)


def cases(eager, is_whole):
    for inputs in families.inputs_of(eager):
        if "moonshine_streaming" not in eager.config.model_type:  # eager would drop its windows
            yield " and ".join(inputs), calling(inputs)
        if is_whole and set(inputs) <= {"input_ids", "decoder_input_ids"}:
            yield "right padding", padded(eager, inputs, RIGHT)
            # That indexer may pick only padding, and eager then averages all values.
            if IS_OLDER and eager.config.model_type.startswith("minimax_m3"):
                continue
            yield "left padding", padded(eager, inputs, LEFT)
            for name in {"token_type_ids", "mm_token_type_ids"} & families.arguments(eager):
                yield name, calling(inputs | {name: (COLUMN // 4 % 2).expand(2, S)})
            if eager.can_generate():
                yield "generate", generating(inputs["input_ids"])
                yield "static cache", generating(inputs["input_ids"], cache_implementation="static")
        for audio in {"input_values", "input_features"} & set(inputs):
            for length in set(inputs[audio].shape[1:]) - {1}:
                real = torch.arange(length) < torch.tensor([[length], [length * 3 // 4]])
                yield "padded audio", calling(inputs | {"attention_mask": real.long()})


def is_close(got, wanted):
    return wanted is not None and (got - wanted).norm() <= 1e-4 * wanted.norm()


def documents(ours, eager):
    """Each is as if alone. Where other layers mix them, attention alone keeps them apart."""
    ids, positions = families.tokens(1), torch.cat([COLUMN[:8], COLUMN[:6]])[None]
    given = {"input_ids": ids, "position_ids": positions, "use_cache": False}
    shown = ((COLUMN[:, None] < 8) == (COLUMN < 8)).tril()[None, None]
    apart = torch.zeros(shown.shape).masked_fill(~shown, torch.finfo().min)

    def alone(model):
        parts = zip(ids.split(8, 1), positions.split(8, 1), strict=True)
        return torch.cat([first_output(model, input_ids=x, position_ids=p) for x, p in parts], 1)

    bounds = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, 8, S]).int())
    right = [attempt(run, eager) for run in (alone, calling(given | {"attention_mask": apart}))]
    own, whole = (attempt(calling(given | {"attention_mask": x}), eager) for x in (None, ids > 0))
    eager_parts = own is not None and not is_close(own, whole)
    right += [own] * eager_parts
    ways = {} if IS_OLDER and eager.config.model_type == "moshi" else {"bounds": bounds}
    if "position_ids" in families.arguments(eager) and (eager_parts or not IS_OLDER):
        ways |= {"positions": {}, "positions and a cache": {"use_cache": True}}
    for name, more in ways.items():
        if right[0] is not None and attempt(calling(given | more), eager) is not None:
            yield f"documents by {name}", calling(given | more), ours, right


def batching(ours, eager):
    """The tokens of a plain forward, or of eager's own batching where its cache drops keys."""
    prompts = [families.tokens(1, n) for n in (S, 3)]

    def run(model):
        found = batch_generated(model, [x[0].tolist() for x in prompts], new=3, page=4, step=8)
        if errors := [each.error for each in found if each.error]:
            raise ca.InvalidInputError(errors[0])
        found.sort(key=lambda each: -len(each.prompt_ids))
        return torch.tensor([each.generated_tokens for each in found]).view(2, 3).float()

    def greedy(model):
        rows = prompts
        for _ in range(3):
            rows = [torch.cat([x, model(x).logits[:, -1:].argmax(-1)], 1) for x in rows]
        return torch.cat([x[:, -3:] for x in rows]).float()

    if (got := attempt(run, ours)) is None:
        if (wanted := attempt(run, eager)) is not None:
            yield "generate_batch", run, ours, [wanted]
    elif not is_close(got, attempt(greedy, eager)):
        yield "generate_batch", run, ours, [attempt(run, eager)]


def comparisons(kind, ours, eager):
    """A name, a function, the part of our model that it takes, and the results that are right."""
    for path, part in eager.named_modules():
        if isinstance(part, hf.PreTrainedModel) and (not path or part.config is not eager.config):
            for name, run in cases(part, is_whole=not path):
                if (wanted := attempt(run, part)) is not None:
                    yield f"{path} {name}", run, ours.get_submodule(path), [wanted]
    ca.clear_cache()
    attempt(calling({"input_ids": families.tokens()}), ours)
    if kind in families.CAUSAL and ca.cached_plans():  # some keep their own attention
        yield from documents(ours, eager)
        yield from batching(ours, eager)


@pytest.mark.parametrize("kind", list(families.concerned()))
@torch.no_grad()
def test_a_family_agrees_with_eager(kind):
    leave = pytest.fail if kind in NEVER_SKIPPED else pytest.skip
    try:
        ours, eager = families.pair(kind, "sdpa" if kind in AS_SDPA else "eager")
    except families.NotTinyError as error:
        leave(f"cannot be made tiny: {error}")
    refusals = [text for kinds, text in REFUSALS.items() if re.fullmatch(kinds, kind)]
    faults, count = [], 0
    for name, run, model, right in comparisons(kind, ours, eager):
        count += 1
        try:
            got = run(model)
        except Exception as error:
            is_ours = isinstance(error, ca.InvalidInputError)
            if not (is_ours and any(re.match(text, str(error)) for text in refusals)):
                faults.append(f"{name}: {error!r:.200}")
        else:
            if not any(is_close(got, wanted) for wanted in right):
                faults.append(f"{name}: differs")
    assert not faults, "; ".join(faults)
    if not count:
        leave("none of the guessed inputs runs under eager")
