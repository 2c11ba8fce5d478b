"""Runs a Llama on Tegula's operations and on PyTorch's.

pip install torch transformers
python examples/pytorch/llama.py "What is a compiler?"   # A pretrained model: both must write the same text.
python examples/pytorch/llama.py --speed                 # Random weights of 8B on a GPU: tokens per second.
"""

import argparse
import statistics
from typing import NamedTuple

import torch
from torch.nn import functional

import tegula
import tegula.language as T
from tegula import ops


class Sizes(NamedTuple):
    layers: int = 32
    width: int = 4096
    hidden: int = 14336
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    words: int = 128256
    eps: float = 1e-5
    theta: float = 500000.0


class OnPyTorch:
    """The steps of a layer. A cache has the shape (2, batch, kv_heads, capacity, dim)."""

    linear = staticmethod(functional.linear)

    def norm(self, x, residual, gain, eps):
        total = x + residual
        return functional.rms_norm(total, gain.shape, gain, eps), total

    def gate(self, x):
        gate, up = x.chunk(2, -1)
        return functional.silu(gate) * up

    def attend(self, heads, turns, positions, cache):
        kv_heads, (cos, sin) = cache.shape[2], turns
        rotated, v = heads.transpose(1, 2).split([heads.shape[2] - kv_heads, kv_heads], 1)
        low, high = rotated.chunk(2, -1)
        q, k = torch.cat([low * cos - high * sin, high * cos + low * sin], -1).tensor_split([-kv_heads], 1)
        cache[0].index_copy_(2, positions, k)
        cache[1].index_copy_(2, positions, v)
        if len(positions) > 1:
            return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        # The heads that share a key head go in as the rows of one query, so that the cache is read once.
        rows = q.reshape(len(q), kv_heads, -1, q.shape[-1])
        return functional.scaled_dot_product_attention(rows, *cache, self.seen).reshape(q.shape)

    def begin(self, positions, batch, capacity):
        self.seen = torch.arange(capacity, device=positions.device)[None] <= positions[-1]


@tegula.jit(pass_configs={"tl.enable_fast_math": True})
def swiglu(X, dtype):
    rows, width = T.dynamic("rows"), T.const("width")
    X: T.Tensor((rows, 2, width), dtype)
    Y = T.empty((rows, width), dtype)
    with T.Kernel(T.ceildiv(width, 1024), rows) as (x, row):
        for j in T.Parallel(1024):
            gate = T.float32(X[row, 0, x * 1024 + j])
            Y[row, x * 1024 + j] = gate / (1 + T.exp(-gate)) * X[row, 1, x * 1024 + j]
    return Y


@tegula.jit
def rotate_and_store(Heads, Turns, Positions, Cache, dtype):
    """Rotates the queries and keys, gives the queries, and puts the keys and values in the cache."""
    batch, length, capacity = T.dynamic("batch, length, capacity")
    count, kv_heads, dim = T.const("count, kv_heads, dim")
    Heads: T.Tensor((batch, length, count, dim), dtype)
    Cache: T.Tensor((2, batch, kv_heads, capacity, dim), dtype)
    Turns: T.Tensor((2, length, dim // 2), dtype)
    Positions: T.Tensor((length,), "int64")
    heads, half = count - 2 * kv_heads, dim // 2
    Q = T.empty((batch, length, heads, dim), dtype)
    with T.Kernel(length, batch) as (t, b):
        rotated = T.alloc_shared((heads + kv_heads, dim), dtype)
        for h, j in T.Parallel(heads + kv_heads, half):
            low, high = T.float32(Heads[b, t, h, j]), T.float32(Heads[b, t, h, half + j])
            rotated[h, j] = low * Turns[0, t, j] - high * Turns[1, t, j]
            rotated[h, half + j] = high * Turns[0, t, j] + low * Turns[1, t, j]
        T.copy(rotated[:heads, :], Q[b, t, :, :])
        T.copy(rotated[heads:, :], Cache[0, b, :, Positions[t], :])
        T.copy(Heads[b, t, heads + kv_heads :, :], Cache[1, b, :, Positions[t], :])
    return Q


class OnTegula:
    def linear(self, x, weight):
        return ops.matmul(x, weight.T)

    def norm(self, x, residual, gain, eps):
        return ops.rms_norm(x, gain, eps, residual=residual)

    def gate(self, x):
        return swiglu(x.view(-1, 2, x.shape[-1] // 2), T.dtype(x.dtype)).view(*x.shape[:-1], -1)

    def attend(self, heads, turns, positions, cache):
        q = rotate_and_store(heads, turns, positions, cache, T.dtype(heads.dtype)).transpose(1, 2)
        if len(positions) > 1:
            return ops.attention(q, *cache[:, :, :, : len(positions)], causal=True)
        return ops.paged_attention(q, *cache.transpose(2, 3), self.table, self.lengths)

    def begin(self, positions, batch, capacity):
        """Each sequence has one long page. Its length stays on the device, so a CUDA graph serves every step."""
        self.table = torch.arange(batch, device=positions.device)[:, None]
        self.lengths = (positions[-1] + 1).repeat(batch)


class Llama:
    def __init__(self, sizes, weights, steps, batch, capacity):
        self.sizes, self.steps, (self.embedding, self.layers, self.gain, self.head) = sizes, steps, weights
        self.caches = self.head.new_zeros(sizes.layers, 2, batch, sizes.kv_heads, capacity, sizes.dim)
        angles = torch.arange(capacity)[:, None] * sizes.theta ** -(torch.arange(0, sizes.dim, 2) / sizes.dim)
        self.turns = torch.stack([angles.cos(), angles.sin()]).to(self.head)

    def __call__(self, tokens, positions):
        """The next token's logits, after a whole prompt or after one more token."""
        steps, eps, turns = self.steps, self.sizes.eps, self.turns.index_select(1, positions)
        steps.begin(positions, len(tokens), self.caches.shape[-2])
        x = functional.embedding(tokens, self.embedding)
        residual = torch.zeros_like(x)
        for (first_gain, qkv, out, second_gain, up, down), cache in zip(self.layers, self.caches, strict=True):
            x, residual = steps.norm(x, residual, first_gain, eps)
            heads = steps.linear(x, qkv).unflatten(-1, (-1, self.sizes.dim))
            x = steps.linear(steps.attend(heads, turns, positions, cache).transpose(1, 2).flatten(2), out)
            x, residual = steps.norm(x, residual, second_gain, eps)
            x = steps.linear(steps.gate(steps.linear(x, up)), down)
        return steps.linear(steps.norm(x[:, -1], residual[:, -1], self.gain, eps)[0], self.head)

    def generate(self, prompt, count):
        tokens, positions, found = prompt, torch.arange(prompt.shape[1], device=prompt.device), []
        for _ in range(count):
            tokens, positions = self(tokens, positions).argmax(-1, keepdim=True), positions[-1:] + 1
            found.append(tokens)
        return torch.cat(found, 1)


def weights_of(model):
    """The sizes and weights of a Hugging Face Llama with plain rotary positions."""
    config, body = model.config, model.model
    rope = getattr(config, "rope_parameters", None) or config.rope_scaling or {"rope_theta": config.rope_theta}
    if rope.get("rope_type", "default") != "default" or config.attention_bias or config.mlp_bias:
        raise ValueError("this example has no biases, and only plain rotary positions")
    counts = config.num_hidden_layers, config.hidden_size, config.intermediate_size, config.num_attention_heads
    rest = config.num_key_value_heads, config.head_dim, config.vocab_size, config.rms_norm_eps, rope["rope_theta"]
    layers = [
        [
            torch.cat([part.weight for part in parts])
            for parts in (
                [layer.input_layernorm],
                [layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj],
                [layer.self_attn.o_proj],
                [layer.post_attention_layernorm],
                [layer.mlp.gate_proj, layer.mlp.up_proj],
                [layer.mlp.down_proj],
            )
        ]
        for layer in body.layers
    ]
    return Sizes(*counts, *rest), (body.embed_tokens.weight, layers, body.norm.weight, model.lm_head.weight)


def random_weights(sizes, device):
    def matrix(rows, columns):
        return torch.empty(rows, columns, device=device, dtype=torch.bfloat16).normal_(0, columns**-0.5)

    width, gain = sizes.width, torch.ones(sizes.width, device=device, dtype=torch.bfloat16)
    attention = [((sizes.heads + 2 * sizes.kv_heads) * sizes.dim, width), (width, sizes.heads * sizes.dim)]
    shapes = [None, *attention, None, (2 * sizes.hidden, width), (width, sizes.hidden)]
    layers = [[matrix(*shape) if shape else gain for shape in shapes] for _ in range(sizes.layers)]
    return matrix(sizes.words, width) * width**0.5, layers, gain, matrix(sizes.words, width)


def captured(model, tokens, positions):
    """A CUDA graph of one call, and the logits that it writes."""
    model(tokens, positions)  # Compiles.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = model(tokens, positions)
    graph.replay()
    graph.inputs = model, tokens, positions  # It needs their memory.
    return graph, logits


def phases(sizes, weights, batch, length):
    """For prefill and for decoding: a name, the number of tokens, and Tegula's and PyTorch's graphs, both checked."""
    models = [Llama(sizes, weights, steps, batch, length + 64) for steps in (OnTegula(), OnPyTorch())]
    tokens = torch.randint(sizes.words, (batch, length + 1), device="cuda")
    positions = torch.arange(length + 1, device="cuda")
    for name, part in [("prefill", slice(length)), ("decode", slice(length, None))]:
        (ours, found), (theirs, expected) = (captured(model, tokens[:, part], positions[part]) for model in models)
        error = (found.float() - expected).norm() / expected.float().norm()
        assert error < 0.2, f"the logits differ by {error:.2f}"  # Each side rounds to 8 bits hundreds of times.
        yield f"{name}, {batch} x {length}, logits within {error:.1%}", tokens[:, part].numel(), ours, theirs


def seconds(graph):
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e-3


def report(name, count, *graphs):
    rounds = [[seconds(graph) for graph in graphs] for _ in range(5)]
    ours, theirs = (count / statistics.median(times) for times in zip(*rounds, strict=True))
    print(f"{name}: {ours:,.0f} tokens per second on Tegula, {theirs:,.0f} on PyTorch, a ratio of {ours / theirs:.2f}")


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("question", nargs="?", default="What is a compiler?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--speed", action="store_true")
    options = parser.parse_args()
    if options.speed:
        weights = random_weights(Sizes(), "cuda")
        for batch, length in [(1, 2048), (16, 512)]:
            for phase in phases(Sizes(), weights, batch, length):
                report(*phase)
        return

    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    original = transformers.LlamaForCausalLM.from_pretrained(options.model).to(options.device, torch.float32)
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": options.question}], tokenize=False, add_generation_prompt=True
    )
    prompt = tokenizer(chat, return_tensors="pt").to(options.device)
    length = prompt.input_ids.shape[1]
    expected = original.generate(**prompt, max_new_tokens=options.tokens, do_sample=False)[:, length:]
    sizes, weights = weights_of(original)
    for name, steps in [("PyTorch", OnPyTorch()), ("Tegula", OnTegula())]:
        found = Llama(sizes, weights, steps, 1, length + options.tokens).generate(prompt.input_ids, expected.shape[1])
        print(f"{name}: {tokenizer.decode(found[0])}")
        assert torch.equal(found, expected), f"Hugging Face's own model wrote: {tokenizer.decode(expected[0])}"
    print("Both are what Hugging Face's own model writes.")


if __name__ == "__main__":
    main()
