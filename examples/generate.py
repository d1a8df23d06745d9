"""Greedy generation with continuous batching over a paged cache.

Requests arrive and end at different times. Each step runs every decode beside chunks of new
prompts, in one ragged batch, and a step of decodes alone is one replay of a CUDA graph. It takes a
Llama-style model of transformers, by name or from a folder.
"""

import argparse
import itertools
import random
import time
from collections import deque
from dataclasses import dataclass, field

import torch
import transformers

import cudnn_attn as ca

PAGE, LONGEST = 16, 512  # tokens
BATCH, CHUNK = 32, 256  # the most sequences in a step, and the most tokens
TOPICS = ["the moon", "bread", "rivers", "chess", "the violin", "glaciers", "honey bees", "paper"]


@dataclass
class Request:
    tokens: list  # the prompt, and then what has been generated
    prompt_length: int
    most: int  # tokens in all
    arrival: int  # a step
    cached: int = 0
    pages: list = field(default_factory=list)


class Server:
    def __init__(self, model):
        self.model, config, on = model, model.config, {"device": model.device}
        self.d, self.free = (
            model.model.layers[0].self_attn.head_dim,
            list(range(BATCH * LONGEST // PAGE // 2)),
        )
        shape = (
            config.num_hidden_layers,
            2,
            len(self.free),
            PAGE,
            config.num_key_value_heads,
            self.d,
        )
        self.pools = torch.empty(shape, dtype=model.dtype, **on)
        angles = model.model.rotary_emb(torch.ones(1, **on), torch.arange(LONGEST, **on)[None])
        self.cos, self.sin = (x[0, :, : self.d // 2].contiguous() for x in angles)
        # Every step reads these, so that a captured one sees new values.
        self.tokens, self.lens, self.bounds = (
            torch.zeros(n, dtype=torch.int64, **on) for n in (CHUNK, BATCH, BATCH + 1)
        )
        self.table = torch.zeros(BATCH, LONGEST // PAGE, dtype=torch.int32, **on)

        self.forward(CHUNK, CHUNK), self.forward(BATCH, 1)  # builds both plans
        self.graph = torch.cuda.CUDAGraph() if model.device.type == "cuda" else None
        if self.graph:
            with torch.cuda.graph(self.graph):
                self.decoded = self.forward(BATCH, 1)

    def forward(self, tokens, max_len_q):
        """Each sequence's next token. Spare tokens and sequences cost attention nothing."""
        seqs = ca.Paged(self.table, self.lens, cu_seqlens_q=self.bounds, max_len_q=max_len_q)
        body = self.model.model
        x = body.embed_tokens(self.tokens[:tokens])
        for layer, pool in zip(body.layers, self.pools, strict=True):
            heads, normed = layer.self_attn, layer.input_layernorm(x)
            q, k, v = (
                f(normed).unflatten(1, (-1, self.d))
                for f in (heads.q_proj, heads.k_proj, heads.v_proj)
            )
            q = ca.append_kv(*pool, k, v, seqs, q=q, rotary_cos=self.cos, rotary_sin=self.sin)
            x = x + heads.o_proj(ca.attention(q, *pool, causal=True, seqs=seqs).flatten(1))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.model.lm_head(body.norm(x[self.bounds[1:] - 1])).argmax(-1)

    def step(self, running):
        running.sort(key=lambda request: len(request.tokens) - request.cached)  # decodes first
        tokens, bounds = [], [0]
        for request in running:
            new = request.tokens[request.cached :][: CHUNK - len(tokens)]
            request.cached += len(new)
            tokens += new
            bounds.append(len(tokens))
        table = [padded(request.pages, LONGEST // PAGE) for request in running]
        self.table[: len(table)] = torch.tensor(table)
        self.tokens.copy_(torch.tensor(padded(tokens, CHUNK)))
        self.lens.copy_(torch.tensor(padded([request.cached for request in running], BATCH)))
        self.bounds.copy_(torch.tensor(padded(bounds, BATCH + 1, len(tokens))))
        if any(end - start > 1 for start, end in itertools.pairwise(bounds)):
            chosen = self.forward(CHUNK, CHUNK)
        elif self.graph:
            self.graph.replay()
            chosen = self.decoded
        else:
            chosen = self.forward(BATCH, 1)
        for request, token in zip(running, chosen.tolist(), strict=False):
            if request.cached == len(request.tokens):
                request.tokens.append(token)

    def serve(self, requests, end_token):
        """A request is admitted when there are pages for all that it may grow to."""
        waiting, running = deque(requests), []
        for now in itertools.count():
            while waiting and waiting[0].arrival <= now and len(running) < BATCH:
                needed = -(-waiting[0].most // PAGE)
                if needed > len(self.free):
                    break
                running.append(waiting.popleft())
                running[-1].pages = [self.free.pop() for _ in range(needed)]
            if running:
                self.step(running)
            for request in list(running):
                ended = (
                    len(request.tokens) > request.prompt_length and request.tokens[-1] == end_token
                )
                if ended or len(request.tokens) == request.most:
                    self.free += request.pages
                    running = [other for other in running if other is not request]
            if not waiting and not running:
                return now + 1


def padded(values, length, fill=0):
    return values + [fill] * (length - len(values))


def load(name, dtype):
    """The model and its tokenizer, or seeded random weights and None."""
    if name != "random":
        try:
            model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        except OSError as error:
            print(f"{name} is not at hand: {str(error).splitlines()[0]}")
        else:
            if model.config.model_type != "llama":
                raise SystemExit(
                    f"--model: expected a Llama-style model, got {model.config.model_type}"
                )
            return model, transformers.AutoTokenizer.from_pretrained(name)
    print("using seeded random weights, so the tokens mean nothing")
    torch.manual_seed(0)
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        vocab_size=1000, num_attention_heads=8, num_key_value_heads=2, **sizes
    )
    return transformers.LlamaForCausalLM(config).to(dtype), None


def make_requests(count, new_tokens, tokenizer):
    draw, requests = random.Random(0), []
    for i in range(count):
        if tokenizer:
            topics = ", ".join(draw.sample(TOPICS, draw.randint(1, len(TOPICS))))
            prompt = tokenizer(f"Here is one surprising fact about {topics}:").input_ids
        else:
            prompt = [draw.randrange(1000) for _ in range(draw.randint(2, 400))]
        most = min(len(prompt) + draw.randint(1, new_tokens), LONGEST)
        requests.append(Request(prompt, len(prompt), most, arrival=i * 3 // 2))
    return requests


def compare(model, requests):
    """How many tokens are transformers' greedy choice too, and by how much the others fall short.

    In 16 bits, two logits can be closer than their rounding, and then either may win.
    """
    shortfalls = []
    for request in requests:
        tokens = torch.tensor(request.tokens, device=model.device)
        logits = model(tokens[None, :-1]).logits[0, request.prompt_length - 1 :].float()
        shortfalls.append(
            logits.amax(-1) - logits.gather(1, tokens[request.prompt_length :, None])[:, 0]
        )
    short = torch.cat(shortfalls)
    print(f"{int((short == 0).sum())} of {len(short)} tokens are those of transformers;", end=" ")
    print(f"the largest shortfall of a logit is {float(short.max()):.4f}")


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a name, a folder or 'random'",
    )
    parser.add_argument("--requests", type=int, default=8)
    parser.add_argument("--new-tokens", type=int, default=32, help="the most for one request")
    parser.add_argument("--compare", action="store_true", help="check the tokens with transformers")
    arguments = parser.parse_args()
    if min(arguments.requests, arguments.new_tokens) < 1:
        parser.error("--requests and --new-tokens must be at least 1")
    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    model, tokenizer = load(arguments.model, dtype)
    server = Server(model.to(device).eval())
    requests = make_requests(arguments.requests, arguments.new_tokens, tokenizer)

    builds, began = ca.cache_info().builds, time.perf_counter()
    steps = server.serve(requests, tokenizer and tokenizer.eos_token_id)
    seconds, made = (
        time.perf_counter() - began,
        sum(len(r.tokens) - r.prompt_length for r in requests),
    )
    for request in requests[:4] if tokenizer else ():
        print(repr(tokenizer.decode(request.tokens)))
    print(
        f"{len(requests)} requests, {made} new tokens, {steps} steps, {seconds:.2f} s on {device}"
    )
    print(f"builds after warm-up: {ca.cache_info().builds - builds}")
    if arguments.compare:
        compare(model, requests)


if __name__ == "__main__":
    main()
