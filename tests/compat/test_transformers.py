"""Small random models under "cudnn_attn", beside the same under "eager"."""

import functools
import itertools
import random
from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import masking_utils

import cudnn_attn as ca
from cudnn_attn.compat import transformers as adapter
from tests.support import families, formula
from tests.support.cases import sample, small
from tests.support.models import (
    DECODERS,
    NO_DROPOUT,
    SIZES,
    VOCAB,
    S,
    build,
    check,
    eager_works_in_fp64,
    results,
    variant,
    working_dtype,
)
from tests.support.programs import ROOT, python

pytestmark = pytest.mark.usefixtures(eager_works_in_fp64.__name__)


def batch(kind, device):
    """A model's inputs, which of its tokens are real, and what eager needs in their place."""
    inputs = {"input_ids": torch.randint(1, VOCAB, (3, S), device=device)}
    column = torch.arange(S, device=device)
    lens = torch.tensor([[S], [23], [1]], device=device)
    real = {"right": column < lens, "left": column >= S - lens, "gaps": column % 7 < lens}.get(kind)
    if real is not None:
        return inputs | {"attention_mask": real.long()}, real, None
    if kind == "plain":
        return inputs, ..., None
    rows = [[12, 1, 1, 26], [S], [17, 23]]
    positions = torch.stack([torch.cat([column[:n] for n in row]) for row in rows])
    inputs |= {"position_ids": positions}
    apart = column < torch.tensor([[n] for row in rows for n in row], device=device)
    ids = torch.zeros_like(apart, dtype=torch.int64).masked_scatter(apart, inputs["input_ids"])
    for_eager = {"input_ids": ids, "attention_mask": apart.long()}, apart
    if kind == "bounds":
        bounds = ca.Packed.from_lengths(
            [n for row in rows for n in row], device=device
        ).cu_seqlens_q
        inputs |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds.clone()}
    return inputs | {"use_cache": kind == "packed_with_cache"}, ..., for_eager


def dense_masks_forbidden(monkeypatch):
    real = masking_utils.sdpa_mask

    def only_for_eager(*args, **kwargs):
        assert "config" in kwargs, "the adapter made a dense mask"
        return real(*args, **kwargs)

    monkeypatch.setattr(masking_utils, "sdpa_mask", only_for_eager)


KINDS = ["plain", "right", "left", "packed", "packed_with_cache", "bounds", "gaps"]


@pytest.mark.parametrize("kind", sample(KINDS, every=2))
@pytest.mark.parametrize("name", sample(DECODERS, 3))
def test_a_decoder_trains_as_under_eager(name, kind, device, monkeypatch):
    dense_masks_forbidden(monkeypatch)
    check(build(DECODERS[name](), device), *batch(kind, device))
    if kind != "gaps":
        assert all(record.descriptor.bias_type == "no_bias" for record in ca.cached_plans())


@pytest.mark.parametrize("kind", sample(["right", "plain", "left", "gaps"], 1))
def test_bert(kind, device, monkeypatch):
    dense_masks_forbidden(monkeypatch)
    config = hf.BertConfig(**SIZES, **NO_DROPOUT, vocab_size=VOCAB)
    check(build(config, device), *batch(kind, device))


@pytest.mark.parametrize("grad", [False, True])
def test_the_loss_over_right_padding_is_eagers(grad, device):
    model = build(DECODERS["llama"](), device, hf.AutoModelForCausalLM)
    inputs, dtype = batch("right", device)[0], working_dtype(device)
    with torch.set_grad_enabled(grad):
        got, exact, rough = (
            variant(model, *each)(**inputs, labels=inputs["input_ids"])
            for each in (("cudnn_attn", dtype), ("eager", torch.float64), ("eager", dtype))
        )
    formula.assert_close("logits", got.logits, exact.logits, rough.logits, dtype)
    assert got.loss.item() == pytest.approx(exact.loss.item(), rel=10 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_right_padding_has_eagers_gradients(name, device):
    bert = hf.BertConfig(**SIZES, **NO_DROPOUT, vocab_size=VOCAB)
    check(build(bert if name == "bert" else DECODERS[name](), device), batch("right", device)[0])


@pytest.mark.exhaustive
def test_distilgpt2s_loss_over_right_padding_is_eagers():
    name = "distilbert/distilgpt2"
    try:
        tokenizer = hf.AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
        model = hf.AutoModelForCausalLM.from_pretrained(name)
    except OSError:
        pytest.skip("the model cannot be downloaded")
    texts = ["The river rose through the night and covered the lower fields.", "It rained."]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    got, wanted = (
        variant(model, each, torch.float32)(**inputs, labels=inputs["input_ids"]).loss
        for each in ("cudnn_attn", "eager")
    )
    assert got.requires_grad
    torch.testing.assert_close(got, wanted)


def test_vit(device):
    model = build(hf.ViTConfig(**SIZES, **NO_DROPOUT, image_size=24, patch_size=4), device)
    with torch.backends.cudnn.flags(enabled=False):  # a JIT-only cuDNN has no convolutions
        check(model, {"pixel_values": torch.randn(2, 3, 24, 24, device=device).bfloat16()})


@pytest.mark.thorough
def test_t5_with_its_position_bias_and_cross_attention(device):
    config = hf.T5Config(
        vocab_size=VOCAB, d_model=64, d_kv=32, d_ff=64, num_layers=2, num_heads=4, dropout_rate=0.0
    )
    inputs, _, _ = batch("left", device)
    # As long as the encoder's, so the lengths cannot tell cross-attention from self-attention.
    inputs["decoder_input_ids"] = torch.randint(1, VOCAB, (3, S), device=device)
    check(build(config, device), inputs)


@pytest.mark.parametrize("kind", ["right", "packed_with_cache"])
def test_checkpointed_layers(kind):
    def checkpointed(model):
        model.gradient_checkpointing_enable()
        return model.train()

    check(build(DECODERS["gemma2"](), "cpu"), *batch(kind, "cpu"), prepare=checkpointed)


@pytest.mark.parametrize("kind", sample(KINDS, 1))
@pytest.mark.parametrize("name", sample(["llama", "gemma2"], 1))
def test_a_model_compiles_into_one_graph(name, kind, device):
    def compiled(model):
        torch.compiler.reset()
        model.compile(backend=backend, fullgraph=True)
        return model

    backend = CompileCounterWithBackend("aot_eager")
    check(build(DECODERS[name](), device), *batch(kind, device), prepare=compiled)
    assert backend.frame_count == 1
    for descriptor in (record.descriptor for record in ca.cached_plans()):
        assert descriptor.bias_type == "no_bias" or descriptor.bias_s_q == 1


@pytest.mark.long
@pytest.mark.thorough
def test_a_full_graph_takes_any_count_of_documents(device):
    model = variant(build(DECODERS["llama"](), device), "cudnn_attn", working_dtype(device))
    torch.compiler.reset()
    backend = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for lens in ([S], [1, S - 1], [8] * 5):
        inputs = {"input_ids": torch.randint(1, VOCAB, (1, S), device=device), "use_cache": False}
        inputs["position_ids"] = torch.cat([torch.arange(n, device=device) for n in lens])[None]
        got, wanted = (each(**inputs).last_hidden_state for each in (compiled, model))
        got.sum().backward()
        assert (got - wanted).norm() < 0.02 * wanted.norm()
    assert backend.frame_count == 1


@pytest.mark.parametrize("additive", [False, True])
def test_a_users_own_mask(additive, device):
    inputs, _, _ = batch("plain", device)
    shown = (torch.rand(3, 1, S, S, device=device) < 0.5) | torch.eye(S, device=device).bool()
    bias = torch.zeros(shown.shape, device=device, dtype=torch.bfloat16)
    bias.masked_fill_(~shown, torch.finfo(bias.dtype).min)
    model = build(DECODERS["llama"](), device)
    ours = inputs | {"attention_mask": bias if additive else shown}
    check(model, ours, for_eager=(inputs | {"attention_mask": bias}, ...))


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_model_takes_our_masks(name, device):
    inputs, _, _ = batch("plain", device)
    mask = ca.masks.shared_question([[20, 12, 8]], device=device)
    bias = torch.zeros((3, 1, S, S), device=device, dtype=torch.bfloat16)
    bias.masked_fill_(~mask.to_dense(), torch.finfo(bias.dtype).min)
    model = build(DECODERS[name](), device)
    ours = inputs | {"attention_mask": adapter.attention_mask(mask)}
    check(model, ours, for_eager=(inputs | {"attention_mask": bias}, ...))


def test_a_bare_mask_is_told_the_way_in():
    model = variant(build(DECODERS["llama"](), "cpu"), "cudnn_attn", torch.float32)
    mask, message = ca.masks.shared_question([[20, 12, 8]]), r"adapter\.attention_mask\(mask\)"
    with pytest.raises(ca.InvalidInputError, match=f"^attention_mask.*{message}"):
        attend(LAYER, *(x.transpose(1, 2) for x in small("cpu", s=S)), mask)
    with pytest.raises(ca.InvalidInputError, match=message):
        model(**batch("plain", "cpu")[0], mask=mask)
    with pytest.raises(ca.InvalidInputError, match=r"^mask: "):
        adapter.attention_mask(mask.to_dense())


def test_shared_queries_and_a_mask_of_three_axes_broadcast():
    q, k, v = (x.transpose(1, 2) for x in small("cpu", s=9, hg=4, dtype=torch.float32))
    bias = torch.randn(4, 9, 9)
    wanted = torch.nn.functional.scaled_dot_product_attention(q[:1], k, v, bias)
    torch.testing.assert_close(attend(LAYER, q[:1], k, v, bias)[0], wanted.transpose(1, 2))


def test_mllamas_cross_attention_with_no_mask_is_not_causal():
    from transformers.models.mllama import modeling_mllama as mllama

    sizes = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    layer = mllama.MllamaTextCrossAttention(hf.MllamaTextConfig(**sizes), layer_idx=0)
    text, image, outs = torch.randn(2, 7, 128), torch.randn(2, 11, 128), []
    for name in ("cudnn_attn", "eager"):
        layer.config._attn_implementation = name
        outs.append(layer(text, cross_attention_states=image)[0])
    assert ca.cached_plans()
    torch.testing.assert_close(*outs)


def generated(model, inputs, cache, **options):
    return model.generate(
        **inputs,
        **({"cache_implementation": "static"} if cache == "static" else {}),
        **({"disable_compile": True} | options),
        do_sample=False,
        max_new_tokens=12,
        min_new_tokens=12,
        output_logits=True,
        return_dict_in_generate=True,
    )


def check_generation(model, inputs, cache, **options):
    """Eager scores the same tokens in one pass, so that a near tie cannot part the two."""
    dtype = working_dtype(model.device.type)
    output = generated(variant(model, "cudnn_attn", dtype), inputs, cache, **options)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 11), value=1)
    again = {"input_ids": output.sequences[:, :-1], "attention_mask": mask}
    again["position_ids"] = (mask.cumsum(-1) - 1).clamp(min=0)
    with torch.no_grad():
        exact, rough = (
            variant(model, "eager", each)(**again).logits[:, -12:]
            for each in (torch.float64, dtype)
        )
    formula.assert_close("logits", torch.stack(output.logits, 1), exact, rough, dtype)


def prompts(lens, device):
    mask = torch.arange(5, device=device) >= 5 - torch.tensor(lens, device=device)[:, None]
    tokens = torch.randint(3, VOCAB, mask.shape, device=device)
    return {"input_ids": tokens * mask, "attention_mask": mask.long()}


@pytest.mark.parametrize("lens", sample([(5, 2, 1), (5,)], 1), ids=str)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", sample(DECODERS, 1))
def test_generate(name, cache, lens, device, monkeypatch):
    dense_masks_forbidden(monkeypatch)
    model = build(DECODERS[name](), device, hf.AutoModelForCausalLM)
    check_generation(model, prompts(lens, device), cache)
    assert all(record.descriptor.bias_type == "no_bias" for record in ca.cached_plans())


@pytest.mark.gpu
@pytest.mark.long
@pytest.mark.thorough
def test_generate_compiled_into_cuda_graphs():
    model = build(DECODERS["llama"](), "cuda", hf.AutoModelForCausalLM)
    compiling = {"disable_compile": False, "compile_config": hf.CompileConfig(fullgraph=True)}
    check_generation(model, prompts((5, 2, 1), "cuda"), "static", **compiling)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_after_right_padding_gives_eagers_logits(cache):
    model = build(DECODERS["llama"](), "cpu", hf.AutoModelForCausalLM)
    inputs = {name: x.flip(1) for name, x in prompts((5, 2, 1), "cpu").items()}
    got, wanted = (
        generated(variant(model, name, torch.float32), inputs, cache).logits
        for name in ("cudnn_attn", "eager")
    )
    torch.testing.assert_close(got, wanted)


@pytest.mark.parametrize("mask_inside", [False, True])
def test_steps_over_a_static_cache_compile_once_with_no_break(mask_inside):
    model = variant(build(DECODERS["llama"](), "cpu"), "cudnn_attn", torch.float32)
    tokens, graphs = torch.randint(1, VOCAB, (2, 9)), []
    real = torch.arange(32) >= torch.tensor([[0], [2]])

    def count(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    step = torch.compile(model, backend=count, fullgraph=True)
    cache = hf.StaticCache(config=model.config, max_cache_len=32)
    with torch.no_grad():
        model(tokens[:, :5], attention_mask=real, past_key_values=cache)
        for i in range(5, 9):
            like = torch.empty(2, 1, 0)
            mask = (
                real
                if mask_inside
                else masking_utils.create_causal_mask(model.config, like, real, cache)
            )
            got = step(tokens[:, i : i + 1].clone(), attention_mask=mask, past_key_values=cache)
        wanted = variant(model, "eager", torch.float32)(tokens, attention_mask=real[:, :9])
    torch.testing.assert_close(got.last_hidden_state, wanted.last_hidden_state[:, -1:])
    assert len(graphs) == 1


attend = hf.AttentionInterface()["cudnn_attn"]
make_mask = hf.AttentionMaskInterface()["cudnn_attn"]
LAYER = torch.nn.Module()


def random_mask(draw):
    s_q, held, dropped = draw.choice([1, 7, 19]), draw.choice([0, 0, 6]), draw.choice([0, 0, 3])
    spare, dropped = draw.choice([0, 0, 5]), min(dropped, held)
    total, keys = held + s_q, None
    if draw.random() < 0.7:
        edges = torch.tensor([sorted(draw.choices(range(total + 1), k=2)) for _ in range(3)])
        starts, ends = edges[:, :1] * draw.randint(0, 1), draw.choice([edges[:, 1:], total])
        keys = (starts <= torch.arange(total)) & (torch.arange(total) < ends)
        keys[:, total // 2] &= draw.random() < 0.8
    ids = torch.randint(0, 2, (3, total + spare)).cumsum(-1)
    functions = [
        masking_utils.causal_mask_function,
        masking_utils.bidirectional_mask_function,
        masking_utils.sliding_window_causal_mask_function(4),
        masking_utils.sliding_window_bidirectional_mask_function(2),
        masking_utils.chunked_causal_mask_function(4, torch.tensor([0, 1, 6])),
    ]
    function = draw.choice(functions)
    if draw.random() < 0.15:
        function = masking_utils.and_masks(
            function, masking_utils.packed_sequence_mask_function(ids)
        )
    if draw.random() < 0.1:
        function = masking_utils.or_masks(function, masking_utils.blockwise_overlay(ids))
    return {
        "batch_size": 3,
        "q_length": s_q,
        "kv_length": total + spare - dropped,
        "q_offset": torch.tensor(held) if spare else held,
        "kv_offset": dropped,
        "mask_function": function,
        "attention_mask": keys,
    }


@pytest.mark.parametrize("grad", [False, True])
def test_random_masks_show_what_the_dense_ones_do(grad):
    draw = random.Random(0)
    for _ in range(300):
        given = random_mask(draw)
        shown = masking_utils.sdpa_mask(**given, allow_is_causal_skip=False)
        s_q, s_kv = shown.shape[2:]
        q, k, v = (
            x.transpose(1, 2) for x in small("cpu", 3, s_q, s_kv=s_kv, d=8, dtype=torch.float64)
        )
        bias = torch.randn(1, 4, s_q, s_kv, dtype=q.dtype) if draw.random() < 0.2 else None
        with torch.set_grad_enabled(grad):
            got = attend(LAYER, q, k, v, make_mask(**given), position_bias=bias)[0]
        wanted = ca.attention(q, k, v, mask=shown, bias=bias, layout="bhsd").transpose(1, 2)
        torch.testing.assert_close(got, wanted, msg=f"with {given}")


def test_position_ids_of_three_axes_are_one_sequence():
    q, k, v = small("cpu", 1, 256, dtype=torch.float32)
    mask = make_mask(1, 256, 256, mask_function=masking_utils.causal_mask_function)
    positions = (torch.arange(256) % 16).expand(3, 1, 256)
    got = attend(LAYER, *(x.transpose(1, 2) for x in (q, k, v)), mask, position_ids=positions)[0]
    torch.testing.assert_close(got, ca.attention(q, k, v, causal=True))


def cut_by(rows, **extras):
    """Checks two rows of 6 tokens. `rows` numbers the document that each token should be in."""
    q, k, v = small("cpu", 2, 6, dtype=torch.float32)
    mask = make_mask(2, 6, 6, mask_function=masking_utils.causal_mask_function)
    got = attend(LAYER, *(x.transpose(1, 2) for x in (q, k, v)), mask, **extras)[0]
    ids = torch.tensor(rows)
    shown = (ids[:, None, :, None] == ids[:, None, None]).tril()
    torch.testing.assert_close(got, ca.attention(q, k, v, mask=shown))
    assert torch.equal(mask.visible(), shown)


@pytest.mark.parametrize(
    ("positions", "documents"),
    [
        ([0, 1, 2, 3, 4, 5], [0, 0, 0, 0, 0, 0]),
        ([4, 5, 9, 10, 11, 30], [0, 0, 0, 0, 0, 0]),
        ([0, 1, 1, 1, 2, 3], [0, 0, 0, 0, 0, 0]),
        ([0, 0, 1, 2, 1, 2], [0, 1, 1, 1, 2, 2]),
    ],
)
def test_positions_part_documents_where_they_fall_or_are_zero(positions, documents):
    cut_by([documents] * 2, position_ids=torch.tensor([positions]))


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("with_mask", [False, True])
def test_a_rows_positions_never_depend_on_another_row(with_mask, use_cache):
    model, draw = (
        variant(build(DECODERS["gemma2"](), "cpu"), "cudnn_attn", torch.float32),
        random.Random(0),
    )
    rising = list(range(12))
    rows = [
        rising,
        rising[:5] + rising[:7],
        [0, 1, 1, 1, *rising[2:10]],
        [n * 3 + 4 for n in rising],
    ]
    for positions in map(torch.tensor, itertools.product(rows, repeat=2)):
        inputs = {"input_ids": torch.randint(1, VOCAB, (2, 12)), "position_ids": positions}
        if with_mask:
            inputs["attention_mask"] = (
                torch.arange(12) < torch.tensor([[12], [draw.randint(9, 12)]])
            ).long()
        together, alone = (
            model(**{name: x[:b] for name, x in inputs.items()}, use_cache=use_cache)
            for b in (2, 1)
        )
        torch.testing.assert_close(together.last_hidden_state[:1], alone.last_hidden_state)


@pytest.mark.parametrize("kind", ["plain", "left"])
def test_deepseek_sees_only_the_keys_that_its_indexer_picks(kind):
    sizes = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32}
    sizes |= {"v_head_dim": 32, "index_head_dim": 32, "index_n_heads": 8, "index_topk": 7}
    config = hf.DeepseekV32Config(
        **SIZES, **sizes, num_key_value_heads=4, vocab_size=VOCAB, pad_token_id=0
    )
    model, (inputs, real, _) = build(config, "cpu"), batch(kind, "cpu")
    got, wanted = (
        results(variant(model, name, torch.float32), inputs, real)
        for name in ("cudnn_attn", "eager")
    )
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-3)
    assert {(x.descriptor.top_k, x.descriptor.bias_b) for x in ca.cached_plans()} == {(128, None)}


@pytest.mark.parametrize("form", ["band", "padding", "bools", "by head", "additive", "bounds"])
@pytest.mark.parametrize("name", ["indices", "block_indices"])
def test_indices_pick_among_the_keys_that_the_mask_shows(name, form):
    q, k, v = (x.transpose(1, 2) for x in small("cpu", s=30, dtype=torch.float64))
    size, place = 4 if name == "block_indices" else 1, torch.arange(30)
    layer = SimpleNamespace(indexer=SimpleNamespace(block_size=size))
    picked = torch.rand(2, 2, 30, -(-30 // size) + 1).argsort()[..., :5] - 1
    real, first = place >= torch.tensor([[0], [7]]), (place >= 11) * 11 * (form == "bounds")
    shown = (place <= place[:, None]) & (place >= first[:, None])
    shown = shown & real[:, None, None] if form not in ("band", "bounds") else shown
    shown = shown & (torch.rand(2, 4, 30, 30) < 0.7) if form == "by head" else shown
    causal = functools.partial(
        make_mask, 2, 30, 30, mask_function=masking_utils.causal_mask_function
    )
    masks = {"band": causal(), "padding": causal(attention_mask=real), "bounds": None}
    mask = (masks | {"additive": torch.where(shown, 0.0, -torch.inf)}).get(form, shown)
    given = {name: picked}
    given |= {"cu_seq_lens_q": torch.tensor([0, 11, 30, 41, 60])} if form == "bounds" else {}
    units = place if size == 1 else (place - first[:, None, None]) // size
    named = ((picked[..., None] == units) & (picked[..., None] >= 0)).any(3)
    wanted = ca.attention(q, k, v, mask=shown & named.repeat_interleave(2, 1), layout="bhsd")
    torch.testing.assert_close(attend(layer, q, k, v, mask, **given)[0], wanted.transpose(1, 2))
    with pytest.raises(ca.InvalidInputError, match=f"^{name}: "):
        attend(layer, q, k, v, mask, **given | {name: picked[:, :, :5]})
    if name == "indices":
        with pytest.raises(ca.InvalidInputError, match=r"^indices: .*own sequence"):
            attend(layer, q, k, v, mask, **given | {name: picked + 1})


@pytest.mark.parametrize(
    ("bounds", "rows"),
    [
        ([0, 6, 12], [[0] * 6] * 2),
        ([0, 2, 6, 6, 11, 12], [[0, 0, 1, 1, 1, 1], [0, 0, 0, 0, 0, 1]]),
        ([0, 4], [[0, 0, 0, 0, 1, 1], [0] * 6]),
    ],
)
def test_bounds_count_through_the_rows(bounds, rows):
    cut_by(rows, cu_seq_lens_q=torch.tensor(bounds, dtype=torch.int32))


@pytest.mark.parametrize(
    ("of_q", "of_k", "message"),
    [
        ([0, 4, 8, 12], [0, 4, 8, 12], "^cu_seq_lens_q: .*one row of 6.*from 4 to 8"),
        ([0, 6, 13], [0, 6, 13], "^cu_seq_lens_q: .*from 0 to 12"),
        ([0, 6, 3], [0, 6, 3], "^cu_seq_lens_q: .*ascending"),
        ([0, 6, 12], [0, 5, 12], "^cu_seq_lens_k: "),
    ],
)
def test_bounds_that_cannot_be_honoured_are_refused(of_q, of_k, message):
    with pytest.raises(ca.InvalidInputError, match=message):
        cut_by(None, cu_seq_lens_q=torch.tensor(of_q), cu_seq_lens_k=torch.tensor(of_k))


def test_with_no_mask_the_layers_arguments_hold():
    q, k, v = small("cpu", 1, 20, dtype=torch.float32)
    seqs = ca.Packed.from_lengths([8, 12])
    bounds = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), seqs.cu_seqlens_q)
    inputs = [x.transpose(1, 2) for x in (q, k, v)]
    got = attend(LAYER, *inputs, None, is_causal=False, sliding_window=3, **bounds)[0]
    torch.testing.assert_close(got[0], ca.attention(q[0], k[0], v[0], window=(2, 2), seqs=seqs))
    torch.testing.assert_close(attend(LAYER, *inputs, None)[0], ca.attention(q, k, v, causal=True))


def test_a_window_may_be_a_pair():
    q, k, v = small("cpu", 1, 20, dtype=torch.float32)
    inputs = [x.transpose(1, 2) for x in (q, k, v)]
    got = attend(LAYER, *inputs, None, is_causal=False, sliding_window=(5, 2))[0]
    shown = torch.ones(1, 1, 20, 20).bool().triu(-5).tril(2)
    torch.testing.assert_close(got, ca.attention(q, k, v, mask=shown))


@pytest.mark.parametrize("masked", [False, True])
def test_moonshine_streaming_keeps_its_windows(masked):
    """Eager has them only beside a mask, and older versions tell the layers nothing else."""
    ours, eager = (model.encoder for model in families.pair("moonshine_streaming"))
    audio = torch.randn(2, 12800)
    real = torch.ones_like(audio, dtype=torch.int64)
    is_told = masked or hasattr(ours.layers[0].self_attn, "sliding_window")
    got, wanted = ours(audio, real if masked else None), eager(audio, real if is_told else None)
    torch.testing.assert_close(got.last_hidden_state, wanted.last_hidden_state)


def test_diffusion_gemmas_canvas_sees_all_that_the_cache_has_kept():
    given = {"input_ids": families.tokens(), "decoder_input_ids": families.tokens()}
    got, wanted = (model(**given).last_hidden_state for model in families.pair("diffusion_gemma"))
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("form", ["ours", "2-D", "4-D", "one key"])
def test_keys_that_the_mask_does_not_cover_raise(form):
    q, k, v = (x.transpose(1, 2) for x in small("cpu", 2, 6, s_kv=9, dtype=torch.float32))
    masks = {"2-D": torch.ones(2, 6), "4-D": torch.zeros(2, 1, 6, 6)}
    for name, count in (("ours", 6), ("one key", 1)):
        masks[name] = make_mask(2, 6, count, mask_function=masking_utils.causal_mask_function)
    with pytest.raises(ca.InvalidInputError, match=r"^attention_mask: .*6 queries and 9 keys"):
        attend(LAYER, q, k, v, masks[form])


def test_a_model_that_computes_with_the_mask_gets_eagers():
    given = {"batch_size": 2, "q_length": 4, "kv_length": 4, "dtype": torch.bfloat16}
    given["mask_function"] = masking_utils.causal_mask_function
    given["attention_mask"] = torch.tensor([[1, 1, 1, 0], [0, 1, 1, 1]]).bool()
    mask, wanted = make_mask(**given), masking_utils.eager_mask(**given)
    for use in (
        lambda m: torch.zeros(4) + m,
        lambda m: m[:, 0, :, :2] != 0,
        lambda m: m.to(torch.float32).squeeze(1) == 0,
        lambda m: torch.cat([m, m], -1),
        lambda m: torch.ones(2, 1, 4, 4).masked_fill(m.to(torch.bool), 0),
    ):
        assert torch.equal(use(mask), use(wanted))


@pytest.mark.parametrize("name", ["output_attentions", "head_mask", "sinks"])
def test_what_cannot_be_honoured_is_refused(name):
    value = True if name == "output_attentions" else torch.zeros(1)
    with pytest.raises(ca.InvalidInputError, match=f"^{name}: .*eager"):
        attend(LAYER, *(x.transpose(1, 2) for x in small("cpu")), None, **{name: value})


def test_asking_a_model_for_its_weights_raises():
    model = variant(build(DECODERS["llama"](), "cpu"), "cudnn_attn", torch.float32)
    with pytest.raises(ca.InvalidInputError, match="output_attentions"):
        model(**batch("plain", "cpu")[0], output_attentions=True)


@pytest.mark.exhaustive
def test_the_gpt2_example_gives_eagers_tokens(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    try:
        hf.AutoConfig.from_pretrained("openai-community/gpt2")
    except OSError:
        pytest.skip("the model cannot be downloaded")
    assert "60 of 60 tokens are eager's" in python(ROOT / "examples" / "gpt2.py")
