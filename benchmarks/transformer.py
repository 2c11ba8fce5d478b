"""Races each part of a transformer in tegula.ops against PyTorch's best: python benchmarks/transformer.py [NAME...]

Names are regular expressions. All is in bfloat16, with no tuning. Each result is checked, and then the sides take turns
with a cold cache. A ratio is the quickest peer's time over Tegula's. `--small` only checks small cases, on the host.
"""

import argparse
import re
import statistics
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
import torch._functorch.config
from torch.nn import functional
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

from benchmarks import harness
from tegula import ops

SMALL = "--small" in sys.argv
DEVICE = "cpu" if SMALL else "cuda"
COPIES = 8  # Of the weights of a product so short that one call cannot be timed.
HEAD_START_CYCLES = 800_000  # For each run, which may go through autograd.


class Race(NamedTuple):
    ours: Callable
    peers: dict[str, Callable]
    expected: object = None  # By default, what the first peer gives.
    calls: int = 1
    part: str = ""
    tolerance: float = 1e-2


def normal(*shape, scale=1.0, grad=False):
    return torch.empty(shape, device=DEVICE, dtype=torch.bfloat16).normal_(0, scale).requires_grad_(grad)


def scaled_down(size, least=1):
    return max(least, size // 32) if SMALL else size


def compiled(function):
    return torch.compile(function, fullgraph=True, dynamic=False, backend="aot_eager" if SMALL else "inductor")


def forward_and_backward(ours, peers, inputs):
    """Two races. Each side's backward pass is repeated on one forward pass."""
    yield Race(partial(ours, *inputs), {name: partial(peer, *inputs) for name, peer in peers.items()}, part="forward")
    seed = torch.randn_like(ours(*inputs))

    def backward(function):
        result = function(*inputs)
        return partial(torch.autograd.grad, result, inputs, seed.to(result.dtype), retain_graph=True)

    yield Race(backward(ours), {name: backward(peer) for name, peer in peers.items()}, part="backward")


def heads(batch, query_heads, kv_heads, length, dim):
    batch, length = scaled_down(batch), scaled_down(length)
    return [normal(batch, count, length, dim, grad=True) for count in (query_heads, kv_heads, kv_heads)]


def attention(*sizes, causal):
    def peer(q, k, v):
        with sdpa_kernel(SDPBackend.MATH if SMALL else SDPBackend.CUDNN_ATTENTION):
            return functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=sizes[1] != sizes[2])

    yield from forward_and_backward(partial(ops.attention, causal=causal), {"cuDNN": peer}, heads(*sizes))


def variant(kind):
    """All are causal. FlexAttention is given its block mask, while Tegula's time includes finding the tiles."""
    inputs = heads(2, 16, 16, 8192 if kind in ("window", "documents") else 4096, 128)
    batch, count, length, _ = inputs[0].shape
    slopes = 2 ** (-8 * torch.arange(1, count + 1, device=DEVICE) / count)
    documents = (torch.rand(batch, length, generator=torch.Generator().manual_seed(0)) < 6 / length).cumsum(1).int()
    documents, window = documents.to(DEVICE), length // 8
    score_mod = {
        "ALiBi": lambda score, b, h, q, k: score + slopes[h] * (k - q),
        "soft cap": lambda score, b, h, q, k: 30 * torch.tanh(score / 30),
    }.get(kind)
    mask_mod = {
        "window": lambda b, h, q, k: (q >= k) & (q - k < window),
        "documents": lambda b, h, q, k: (q >= k) & (documents[b, q] == documents[b, k]),
    }.get(kind, lambda b, h, q, k: q >= k)
    options = (
        {"mask_mod": mask_mod}
        if kind == "documents"
        else {"causal": True, "window": window * (kind == "window") or None}
    )
    block_mask = flex_attention.create_block_mask(mask_mod, batch, None, length, length, DEVICE)

    def plainly(q, k, v):  # FlexAttention has no backward pass on the host.
        place = torch.meshgrid(*map(torch.arange, (batch, count, length, length)), indexing="ij")
        scores = q.float() @ k.float().mT / 128**0.5
        return (score_mod(scores, *place) if score_mod else scores).where(mask_mod(*place), -torch.inf).softmax(
            -1
        ) @ v.float()

    peer = (
        plainly
        if SMALL
        else partial(compiled(flex_attention.flex_attention), score_mod=score_mod, block_mask=block_mask)
    )
    yield from forward_and_backward(
        partial(ops.attention, score_mod=score_mod, **options), {"FlexAttention": peer}, inputs
    )


def decode(batch, query_heads, kv_heads, dim, page, dtype=torch.bfloat16, value_dim=None):
    """Sequences have 1k to 8k keys. The peer is a copy that reads and writes as many bytes as their keys and values."""
    batch, most = scaled_down(batch, 2), scaled_down(8192)
    lengths = torch.randint(most // 8, most + 1, (batch,), generator=torch.Generator().manual_seed(1))
    caches = [normal(batch * most // page, page, kv_heads, dim).to(dtype) for _ in range(1 if value_dim else 2)]
    q, table = normal(batch, query_heads, 1, dim), torch.randperm(len(caches[0]), device=DEVICE).view(batch, -1)
    expected = []
    for one, pages, length in zip(q, table, lengths.tolist(), strict=True):
        own = [
            cache.view(torch.uint8)[pages].view(dtype).flatten(0, 1)[:length].float().transpose(0, 1)
            for cache in caches
        ]
        weights = (one.float().view(kv_heads, -1, dim) @ own[0].mT * dim**-0.5).softmax(-1)
        expected.append((weights @ own[-1][..., :value_dim]).view(query_heads, 1, -1))
    source = caches[0].view(torch.uint8).flatten()[: int(lengths.sum()) * caches[0][0, 0].nbytes * len(caches) // 2]
    arguments = q, *caches, table.int(), lengths.int().to(DEVICE)
    ours = (
        partial(ops.latent_attention, *arguments, value_dim) if value_dim else partial(ops.paged_attention, *arguments)
    )
    yield Race(ours, {"a copy": partial(torch.empty_like(source).copy_, source)}, torch.stack(expected))


def each(function, weights):
    return lambda: [function(weight) for weight in weights][-1]


def scaled(M, N, K):
    M, N, K = scaled_down(M), scaled_down(N), scaled_down(K) // 128 * 128
    a, b = (normal(rows, K).to(torch.float8_e4m3fn) for rows in (M, N))
    scales = [torch.rand(shape, device=DEVICE).T + 0.5 for shape in [(K // 128, M), (N // 128, K // 128)]]
    left = a.float() * scales[0].repeat_interleave(128, 1)
    expected = left @ (b.T.float() * scales[1].repeat_interleave(128, 0).repeat_interleave(128, 1))
    weights = [b.clone().T for _ in range(COPIES if M <= 512 else 1)]
    peer = each(lambda b: torch._scaled_mm(a, b, *scales, out_dtype=torch.bfloat16), weights)
    yield Race(
        each(lambda b: ops.scaled_matmul(a, b, *scales), weights), {"`_scaled_mm`": peer}, expected, len(weights)
    )


def grouped(groups, M, N, K):
    M, N, K = map(scaled_down, (M, N, K))
    a, b = normal(M, K), normal(groups, N, K).mT
    choices = torch.randint(groups, (M,), generator=torch.Generator().manual_seed(0))
    ends = choices.bincount(minlength=groups).cumsum(0).int().to(DEVICE)
    yield Race(partial(ops.grouped_matmul, a, b, ends), {"`_grouped_mm`": partial(torch._grouped_mm, a, b, ends)})


def int4(M, N, K):
    N, K = scaled_down(N), scaled_down(K) // 128 * 128
    a, levels = normal(M, K), torch.randint(16, (N, K), device=DEVICE, dtype=torch.uint8)
    scales = normal(K // 128, N, scale=0.05)
    expected = a.float() @ ((levels.T - 8.0) * scales.repeat_interleave(128, 0))
    mine = ops.pack_int4(levels)
    theirs = (
        mine if SMALL else torch._convert_weight_to_int4pack((levels[:, ::2] << 4 | levels[:, 1::2]).contiguous(), 8)
    )
    both = torch.stack([scales, torch.zeros_like(scales)], -1)
    ours = each(lambda w: ops.int4_matmul(a, w, scales), [mine.clone() for _ in range(COPIES)])
    peer = each(lambda w: torch._weight_int4pack_mm(a, w, 128, both), [theirs.clone() for _ in range(COPIES)])
    yield Race(ours, {"`_weight_int4pack_mm`": peer}, expected, COPIES)


def linear(M, N, K):
    M, N, K = map(scaled_down, (M, N, K))
    a, weights = normal(M, K), [normal(N, K).T for _ in range(COPIES if M <= 512 else 1)]
    yield Race(each(partial(ops.matmul, a), weights), {"cuBLAS": each(a.matmul, weights)}, calls=len(weights))


def eager_and_compiled(function):
    return {"PyTorch": function, "`torch.compile`": compiled(function)}


def norm(rows, width):
    peers = eager_and_compiled(lambda x, gain: functional.rms_norm(x, (width,), gain, 1e-6))
    inputs = [normal(scaled_down(rows), width, grad=True), normal(width, grad=True)]
    yield from forward_and_backward(ops.rms_norm, peers, inputs)


def loss(rows, words):
    rows, words = scaled_down(rows), scaled_down(words)
    labels = torch.randint(words, (rows,), device=DEVICE)
    peers = eager_and_compiled(lambda x: functional.cross_entropy(x.float(), labels))
    yield from forward_and_backward(partial(ops.cross_entropy, labels=labels), peers, [normal(rows, words, grad=True)])


def training(compiles):
    """Two layers of a Llama of width 2048, on 4 x 2048 tokens, forward and backward."""
    width, hidden, words, length = scaled_down(2048, 512), *map(scaled_down, (5632, 32000, 2048))
    count = width // 128

    def weight(*shape):
        return normal(*shape, scale=shape[-1] ** -0.5, grad=True) if shape else (normal(width) * 0 + 1).requires_grad_()

    shapes = [(), (width * 3 // 2, width), (width, width), (), (2 * hidden, width), (width, hidden)]
    layers = [[weight(*shape) for shape in shapes] for _ in range(2)]
    ends = embedding, last_gain, head = weight(words, width), weight(), weight(words, width)
    tokens = torch.randint(words, (4, length), device=DEVICE)

    def step(linear, norm, attend, cross_entropy):
        def model():
            x = functional.embedding(tokens, embedding)
            for first_gain, qkv, out, second_gain, up, down in layers:
                projected = linear(norm(x, first_gain), qkv).unflatten(-1, (-1, 128)).transpose(1, 2)
                x = x + linear(
                    attend(*projected.split([count, count // 4, count // 4], 1)).transpose(1, 2).flatten(2), out
                )
                gate, value = linear(norm(x, second_gain), up).chunk(2, -1)
                x = x + linear(functional.silu(gate) * value, down)
            return cross_entropy(linear(norm(x, last_gain), head).flatten(0, 1), tokens.roll(-1, 1).flatten())

        forward = compiled(model) if compiles else model
        return lambda: torch.autograd.grad(forward(), [*ends, *layers[0], *layers[1]])

    def their_loss(logits, labels):
        return functional.cross_entropy(logits.float(), labels)

    sdpa = partial(functional.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    peers = {
        "PyTorch": step(
            functional.linear, lambda x, gain: functional.rms_norm(x, (width,), gain, 1e-6), sdpa, their_loss
        )
    }
    ours = partial(step, lambda x, w: ops.matmul(x, w.T), ops.rms_norm, partial(ops.attention, causal=True))
    for part, last in [("with PyTorch's loss", their_loss), ("with `ops.cross_entropy`", ops.cross_entropy)]:
        yield Race(ours(last), peers, part=part, tolerance=3e-2)  # Each side rounds to 8 bits some thirty times.


def host():
    x, weight, q = normal(64, 64), normal(64, 64).T, normal(1, 2, 64, 64)
    gain = weight[:, 0]
    for part, ours, peer, arguments in [
        ("matmul", ops.matmul, torch.matmul, (x, weight)),
        ("rms_norm", ops.rms_norm, lambda x, gain: functional.rms_norm(x, (64,), gain, 1e-6), (x, gain)),
        ("attention", ops.attention, functional.scaled_dot_product_attention, (q, q, q)),
    ]:
        yield Race(partial(ours, *arguments), {"PyTorch": partial(peer, *arguments)}, part=part)


def named(name, make, shapes, **keywords):
    return {f"{name} {'x'.join(map(str, shape))}": partial(make, *shape, **keywords) for shape in shapes}


HEADS = [(2, 32, 8, 4096, 128), (4, 16, 16, 4096, 128), (8, 16, 16, 2048, 64), (2, 32, 8, 4096, 64)]
CASES = {
    **named("attention causal", attention, [*HEADS, (1, 32, 8, 4095, 128)], causal=True),
    **named("attention full", attention, HEADS, causal=False),
    **named("variant", variant, [("ALiBi",), ("soft cap",), ("window",), ("documents",)]),
    **named("paged", decode, [(32, 32, 8, 128, 64), (32, 32, 8, 128, 16)]),
    **named("paged fp8", decode, [(32, 32, 8, 128, 64), (32, 32, 8, 128, 16)], dtype=torch.float8_e4m3fn),
    **named("latent", decode, [(128, 16, 1, 576, 64)], value_dim=512),
    **named("scaled", scaled, [(4096, 4096, 7168), (128, 4096, 7168)]),
    **named("grouped", grouped, [(8, 8192, 14336, 4096), (128, 32768, 1536, 2048), (128, 512, 1536, 2048)]),
    **named("int4", int4, [(1, 14336, 4096), (16, 14336, 4096), (16, 4096, 14336)]),
    **named(
        "linear", linear, [(1, 14336, 4096), (1, 4096, 14336), (16, 1024, 8192), (300, 4096, 4096), (4096, 4096, 4104)]
    ),
    **named("norm", norm, [(16384, 4096), (16384, 768)]),
    **named("loss", loss, [(4096, 128256), (4096, 50257)]),
    "training eager": partial(training, False),
    "training compiled": partial(training, True),
    "host": host,
}


@cache
def _flush_buffer():
    return torch.zeros(harness.FLUSH_BYTES // 8, device="cuda")


def device_seconds(run):
    """The cache is flushed by reading, since lines that wait to be written would slow a short kernel."""

    def times(count):
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
        torch.cuda._sleep(count * HEAD_START_CYCLES)
        for start, end in events:
            _flush_buffer().sum()
            start.record()
            run()
            end.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) * 1e-3 for start, end in events]

    return statistics.median(times(min(12, max(2, int(0.015 / times(1)[0])))))


def check(race):
    """The largest relative error of any result. A copy aside, each peer must be right too."""
    peers = [peer for name, peer in race.peers.items() if name != "a copy" and not SMALL]
    expected = next(iter(race.peers.values()))() if race.expected is None else race.expected
    errors = []
    for side in (race.ours, *peers):
        results = [result if isinstance(result, tuple) else (result,) for result in (side(), expected)]
        errors.append([((a.float() - b).norm() / b.float().norm()).item() for a, b in zip(*results, strict=True)])
        if not all(error < race.tolerance for error in errors[-1]):
            raise AssertionError(f"wrong result: the relative errors, Tegula's first, are {errors}")
    return max(errors[0])


def row(name, race):
    clock, sides = harness.host_seconds if name == "host" else device_seconds, [race.ours, *race.peers.values()]
    rounds = [[clock(side) for side in sides[::way]][::way] for way in (1, -1, 1)]
    ours, *peers = (statistics.median(times) * 1e6 / race.calls for times in zip(*rounds, strict=True))
    others = ", ".join(f"{peer} {time:.1f}" for peer, time in zip(race.peers, peers, strict=True))
    return f"| {name} {race.part} | {min(peers) / ours:.2f} | {ours:.1f} | {others} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=[""])
    parser.add_argument("--small", action="store_true")
    patterns = parser.parse_args().names
    print("| Case | Ratio | Tegula, µs | Peers, µs |\n| --- | --- | --- | --- |")
    for name, make in CASES.items():
        for race in make() if any(re.search(pattern, name) for pattern in patterns) else ():
            error = check(race)
            print(f"{name} {race.part}: an error of {error:.1e}" if SMALL else row(name, race), flush=True)


torch._functorch.config.donated_buffer = False  # It forbids a second backward pass.
if __name__ == "__main__":
    main()
