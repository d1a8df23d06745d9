"""GPT-2 from transformers on cudnn_attn: greedy text for a padded batch, checked against eager."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from cudnn_attn.compat import transformers as adapter

NAME = "openai-community/gpt2"
PROMPTS = ["The capital of France is", "Hello", "In a shocking finding, scientists discovered that"]
device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)

adapter.register()
tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left")
tokenizer.pad_token = tokenizer.eos_token
batch = tokenizer(PROMPTS, padding=True, return_tensors="pt").to(device)


def generate(implementation):
    model = AutoModelForCausalLM.from_pretrained(
        NAME, attn_implementation=implementation, dtype=dtype
    )
    return model.to(device).generate(
        **batch, max_new_tokens=20, do_sample=False, pad_token_id=tokenizer.pad_token_id
    )


ours, eager = generate("cudnn_attn"), generate("eager")
for text in tokenizer.batch_decode(ours, skip_special_tokens=True):
    print(repr(text))
same = (ours == eager)[:, batch.input_ids.shape[1] :]
print(f"{same.sum()} of {same.numel()} tokens are eager's")
sys.exit(not same.all())
