"""Rows of several documents, in families with sparse attention and beside a cache."""

import pytest
import torch
import transformers as hf
from transformers import masking_utils

import cudnn_attn as ca
from tests.support import families
from tests.support.families import tokens

RESTARTING = torch.tensor([[*range(10), *range(5, 15)]])
needs_counts = pytest.mark.skipif(
    not hasattr(masking_utils, "build_attention_mask_from_topk"),
    reason="in this version of transformers, an indexer of blocks knows no padding and no bounds",
)
BLOCKS = pytest.param("minimax_m3_vl_text", marks=needs_counts)


def close(got, wanted):
    assert (got - wanted).norm() < 1e-5 * wanted.norm()


def packed(rows, by):
    given = {"input_ids": tokens(len(rows), sum(rows[0]))}
    given["position_ids"] = torch.tensor([[i for n in row for i in range(n)] for row in rows])
    if by == "bounds":
        bounds = ca.Packed.from_lengths([n for row in rows for n in row]).cu_seqlens_q
        given |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
    return given


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("rows", [[[9, 1, 12]], [[9, 13], [22]]], ids=["one row", "two rows"])
@pytest.mark.parametrize("by", ["positions", "bounds"])
@pytest.mark.parametrize("kind", ["deepseek_v32", "glm_moe_dsa", "llama4_text", BLOCKS])
def test_indexers_and_chunks_keep_to_each_document(kind, by, rows, use_cache):
    (ours, eager), given = families.pair(kind), packed(rows, by)
    documents = given["input_ids"].flatten().split([n for row in rows for n in row])
    wanted = torch.cat([eager(ids[None]).logits[0] for ids in documents])
    got = ours(**given, use_cache=use_cache).logits
    close(got, wanted.view(len(rows), 22, -1))


@needs_counts
@pytest.mark.parametrize("cache", [None, "static"])
def test_blocks_of_keys_beside_padding_and_a_cache(cache):
    real = torch.arange(14) >= torch.tensor([[0], [3]])
    given = {"input_ids": tokens(2, 14), "attention_mask": real.long(), "max_new_tokens": 3}
    given |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    got, wanted = (
        torch.stack(model.generate(**given, cache_implementation=cache, pad_token_id=0).logits)
        for model in families.pair("minimax_m3_vl_text")
    )
    close(got, wanted)
    assert any(record.descriptor.top_k_h == 2 for record in ca.cached_plans())


@pytest.mark.parametrize("kind", ["deepseek_v32", "minimax_m3_vl_text"])
def test_a_compiled_model_with_an_indexer(kind, fresh_compiler):
    (ours, eager), ids = families.pair(kind), tokens(2, 14)
    ours.set_experts_implementation("batched_mm")
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    close(compiled(ids, use_cache=False).logits, eager(ids).logits)


@pytest.mark.parametrize("padding", [0, 3])
def test_deepseek_v4_sees_its_compressed_keys_as_under_eager(padding):
    ours, eager = families.pair("deepseek_v4")
    real = torch.arange(140) < torch.tensor([[140], [140 - padding]])
    given = {"input_ids": tokens(2, 140), "attention_mask": real.long() if padding else None}
    got, wanted = ours(**given), eager(**given)
    close(got.logits[real], wanted.logits[real])
    step = {"input_ids": tokens(2, 1)}
    step["attention_mask"] = torch.nn.functional.pad(real.long(), (0, 1), value=1)
    close(
        ours(**step, past_key_values=got.past_key_values).logits,
        eager(**step, past_key_values=wanted.past_key_values).logits,
    )


@pytest.mark.parametrize(
    ("by", "name"), [("positions", "position_ids"), ("bounds", "cu_seq_lens_q")]
)
def test_compressed_keys_cannot_be_parted(by, name):
    ours, _ = families.pair("deepseek_v4")
    with pytest.raises(ca.InvalidInputError, match=f"^{name}: .*one document in each row"):
        ours(**packed([[9, 13]], by))


@pytest.mark.parametrize("by", ["positions", "bounds"])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2", "deepseek_v32"])
def test_a_cache_of_several_documents_takes_no_more_tokens(kind, by):
    ours, _ = families.pair(kind)
    given = packed([[10, 10]], by) | {"position_ids": RESTARTING}
    cache = ours(**given, use_cache=True).past_key_values
    for _ in range(2):
        with pytest.raises(ca.InvalidInputError, match=r"^past_key_values: .*one document"):
            ours(tokens(1, 1), position_ids=torch.tensor([[15]]), past_key_values=cache)


def test_a_cache_that_is_cropped_to_its_first_document_goes_on():
    (ours, eager), ids = families.pair("llama"), tokens(1, 20)
    cache = ours(ids, position_ids=RESTARTING, use_cache=True).past_key_values
    cache.crop(-12)
    got = ours(ids[:, 8:9], position_ids=torch.tensor([[8]]), past_key_values=cache)
    close(got.logits, eager(ids[:, :9]).logits[:, 8:])


@pytest.mark.parametrize(("held", "static"), [(6, False), (10, False), (0, True)])
def test_a_restart_beside_a_cache_raises(held, static):
    (ours, _), ids = families.pair("llama"), tokens(1, 20)
    cache = hf.StaticCache(config=ours.config, max_cache_len=32) if static else hf.DynamicCache()
    if held:
        ours(ids[:, :held], past_key_values=cache)
    with pytest.raises(ca.InvalidInputError, match=r"^position_ids: .*restart"):
        ours(ids[:, held:], position_ids=RESTARTING[:, held:], past_key_values=cache)


def test_with_a_mask_restarts_part_nothing_in_any_step():
    (ours, eager), ids, real = families.pair("llama"), tokens(1, 20), torch.ones(1, 20).long()
    cache, got = hf.DynamicCache(), []
    for first, end in ((0, 8), (8, 19), (19, 20)):
        step = {"position_ids": RESTARTING[:, first:end], "attention_mask": real[:, :end]}
        got.append(ours(ids[:, first:end], **step, past_key_values=cache).logits)
    close(torch.cat(got, 1), eager(ids, position_ids=RESTARTING, attention_mask=real).logits)
