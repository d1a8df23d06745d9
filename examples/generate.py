"""Greedy generation with continuous batching over a paged cache.

Requests arrive and end at different times. Each step runs every decode beside chunks of new
prompts, in one ragged batch, and a step of decodes alone is one replay of a CUDA graph. With
`--drafts`, such a step also checks a tree of guesses at the next token. It takes a Llama-style
model of transformers, by name or from a folder.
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
MOST_DRAFTS = CHUNK // BATCH - 1
TOPICS = ["the moon", "bread", "rivers", "chess", "the violin", "glaciers", "honey bees", "paper"]


@dataclass
class Request:
    tokens: list  # the prompt, and then what has been generated
    prompt_length: int
    most: int  # tokens in all
    arrival: int  # a step
    cached: int = 0
    pages: list = field(default_factory=list)

    def slot(self, position):
        return self.pages[position // PAGE] * PAGE + position % PAGE

    def guesses(self, count):
        """The tokens that have followed its last one before, the latest first."""
        pairs = reversed(list(itertools.pairwise(self.tokens)))
        followers = dict.fromkeys(after for token, after in pairs if token == self.tokens[-1])
        return padded(list(followers)[:count], count)


class Server:
    def __init__(self, model, drafts, fp8, batch_invariant):
        self.model, self.drafts, self.batch_invariant = model, drafts, batch_invariant
        config, on = model.config, {"device": model.device}
        self.d, key_heads = model.model.layers[0].self_attn.head_dim, config.num_key_value_heads
        self.free = list(range(BATCH * LONGEST // PAGE // 2))
        shape = config.num_hidden_layers, 2, len(self.free), PAGE, key_heads, self.d
        self.pools = torch.empty(shape, dtype=torch.float8_e4m3fn if fp8 else model.dtype, **on)
        self.scales = (
            ca.Scales(k=torch.ones(key_heads, **on), v=torch.ones(key_heads, **on)) if fp8 else None
        )
        self.out = torch.empty(CHUNK, config.num_attention_heads, self.d, dtype=model.dtype, **on)
        angles = model.model.rotary_emb(torch.ones(1, **on), torch.arange(LONGEST, **on)[None])
        self.cos, self.sin = (x[0, :, : self.d // 2].contiguous() for x in angles)
        # Each guess sees itself and the last real token, which comes first.
        visible = torch.eye(1 + drafts, dtype=torch.bool, **on)
        visible[:, 0] = True
        self.tree = ca.masks.tree(visible[None]) if drafts else None
        # Every step reads these, so that a captured one sees new values.
        self.tokens, self.positions, self.slots, self.lens, self.bounds = (
            torch.zeros(n, dtype=torch.int64, **on) for n in (CHUNK, CHUNK, CHUNK, BATCH, BATCH + 1)
        )
        self.table = torch.zeros(BATCH, LONGEST // PAGE, dtype=torch.int32, **on)

        self.forward(decodes=False), self.forward(decodes=True)  # builds both plans
        self.graph = torch.cuda.CUDAGraph() if model.device.type == "cuda" else None
        if self.graph:
            with torch.cuda.graph(self.graph):
                self.decoded = self.forward(decodes=True)

    def forward(self, decodes):
        """The choice after each token, or in a mixed step after each sequence's last one.

        Spare tokens and sequences cost attention nothing.
        """
        longest, tree = (1 + self.drafts, self.tree) if decodes else (CHUNK, None)
        count, body = BATCH * longest if decodes else CHUNK, self.model.model
        seqs = ca.Paged(self.table, self.lens, cu_seqlens_q=self.bounds, max_len_q=longest)
        stored = {"scales": self.scales, "slot_mapping": self.slots[:count]}
        options = {"mask": tree, "scales": self.scales, "batch_invariant": self.batch_invariant}
        x = body.embed_tokens(self.tokens[:count])
        for layer, pool in zip(body.layers, self.pools, strict=True):
            heads, normed = layer.self_attn, layer.input_layernorm(x)
            q, k, v = (
                f(normed).unflatten(1, (-1, self.d))
                for f in (heads.q_proj, heads.k_proj, heads.v_proj)
            )
            if tree:  # the guesses share one position, which their slots do not tell
                q, k = (ca.rotate(y, self.positions[:count], self.cos, self.sin) for y in (q, k))
                ca.append_kv(*pool, k, v, seqs, **stored)
            else:
                q = ca.append_kv(
                    *pool, k, v, seqs, q=q, rotary_cos=self.cos, rotary_sin=self.sin, **stored
                )
            out = ca.attention(q, *pool, causal=True, seqs=seqs, out=self.out[:count], **options)
            x = x + heads.o_proj(out.flatten(1))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.model.lm_head(body.norm(x if decodes else x[self.bounds[1:] - 1])).argmax(-1)

    def step(self, running, end_token):
        running.sort(key=lambda request: len(request.tokens) - request.cached)  # decodes first
        decodes = len(running[-1].tokens) - running[-1].cached == 1
        tokens, positions, slots, lens, bounds = [], [], [], [], [0]
        for request in running:
            new, first = request.tokens[request.cached :][: CHUNK - len(tokens)], request.cached
            request.cached += len(new)
            new += request.guesses(self.drafts) if decodes else []
            tokens += new
            positions += [min(first + i, request.cached) for i in range(len(new))]
            slots += [request.slot(first + i) for i in range(len(new))]
            lens.append(first + len(new))
            bounds.append(len(tokens))
        table = [padded(request.pages, LONGEST // PAGE) for request in running]
        self.table[: len(table)] = torch.tensor(table)
        for buffer, values, fill in (
            (self.tokens, tokens, 0),
            (self.positions, positions, 0),
            (self.slots, slots, -1),
            (self.lens, lens, 0),
            (self.bounds, bounds, len(tokens)),
        ):
            buffer.copy_(torch.tensor(padded(values, len(buffer), fill)))
        if decodes and self.graph:
            self.graph.replay()
        chosen = (self.decoded if decodes and self.graph else self.forward(decodes)).tolist()
        for i, (request, (first, past)) in enumerate(
            zip(running, itertools.pairwise(bounds), strict=True)
        ):
            if request.cached == len(request.tokens):
                request.tokens.append(token := chosen[first if decodes else i])
            goes_on = decodes and token != end_token and len(request.tokens) < request.most
            if goes_on and token in tokens[first + 1 : past]:
                self.accept(request, slots[right := tokens.index(token, first + 1)], chosen[right])

    def accept(self, request, slot, following):
        """A guess was right, so its key and value move into place. The next token is known too."""
        by_slot = self.pools.flatten(2, 3)
        by_slot[:, :, request.slot(request.cached)] = by_slot[:, :, slot].clone()
        request.cached += 1
        request.tokens.append(following)

    def serve(self, requests, end_token):
        """A request is admitted when there are pages for all that it may grow to."""
        waiting, running = deque(requests), []
        for now in itertools.count():
            while waiting and waiting[0].arrival <= now and len(running) < BATCH:
                needed = -(-(waiting[0].most + self.drafts) // PAGE)
                if needed > len(self.free):
                    break
                running.append(waiting.popleft())
                running[-1].pages = [self.free.pop() for _ in range(needed)]
            if running:
                self.step(running, end_token)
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
        most = min(len(prompt) + draw.randint(1, new_tokens), LONGEST - MOST_DRAFTS)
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
    parser.add_argument(
        "--drafts", type=int, default=0, choices=range(MOST_DRAFTS + 1), help="guesses"
    )
    parser.add_argument("--fp8", action="store_true", help="keep the cache in FP8")
    parser.add_argument(
        "--batch-invariant", action="store_true", help="needs an Ampere or later GPU"
    )
    arguments = parser.parse_args()
    if min(arguments.requests, arguments.new_tokens) < 1:
        parser.error("--requests and --new-tokens must be at least 1")
    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    model, tokenizer = load(arguments.model, dtype)
    server = Server(
        model.to(device).eval(), arguments.drafts, arguments.fp8, arguments.batch_invariant
    )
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
