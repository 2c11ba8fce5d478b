"""Races tegula.ops, with its own choice of tiles, against PyTorch on a CUDA GPU: python benchmarks/ops.py [NAME...]

The method is that of harness.py. Both sides allocate their results. Names are regular expressions.
"""

import re
import statistics
import sys
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import rms_norm, scaled_dot_product_attention

from benchmarks import harness
from tegula import ops

ROUNDS = 3
normal = partial(harness.normal, dtype=torch.bfloat16)


def matmul(*sizes, transposed=""):
    *batch, M, N, K = sizes
    a = normal(*batch, K, M).mT if "a" in transposed else normal(*batch, M, K)
    b = normal(*batch, N, K).mT if "b" in transposed else normal(*batch, K, N)
    return (a, b), ops.matmul, torch.matmul


def attention(batch, heads, kv_heads, length, kv_length, dim, causal=False):
    q, (k, v) = normal(batch, heads, length, dim), normal(2, batch, kv_heads, kv_length, dim)

    def peer(q, k, v):
        if q.dtype == torch.float32:
            k, v = (x.repeat_interleave(heads // kv_heads, 1) for x in (k, v))
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION if q.dtype == torch.float32 else SDPBackend.CUDNN_ATTENTION):
            return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=k.shape[1] != heads)

    return (q, k, v), partial(ops.attention, causal=causal), peer


def rms(rows, width):
    return (normal(rows, width), normal(width)), ops.rms_norm, lambda x, weight: rms_norm(x, [width], weight, 1e-6)


def softmax(rows, width):
    return (normal(rows, width),), ops.softmax, lambda x: x.softmax(-1)


CASES = [
    ("matmul", matmul, [(4096, 4096, 4096), (1024, 1024, 1024), (2900, 4608, 3072), (32, 512, 512, 512)]),
    ("matmul a.T", partial(matmul, transposed="a"), [(4096, 4096, 3000)]),
    ("matmul b.T", partial(matmul, transposed="b"), [(rows, 4096, 4096) for rows in (1, 64, 300, 1500, 8000)]),
    ("matmul b.T", partial(matmul, transposed="b"), [(16, 1024, 8192), (2048, 11008, 4096), (512, 50257, 768)]),
    ("attention", attention, [(4, 16, 16, 4096, 4096, 128), (16, 12, 12, 500, 500, 64), (2, 16, 16, 1024, 3000, 80)]),
    ("attention causal", partial(attention, causal=True), [(2, 32, 8, 4096, 4096, 128), (1, 32, 8, 700, 700, 128)]),
    ("attention causal", partial(attention, causal=True), [(8, 16, 16, 2048, 2048, 64), (2, 8, 8, 4096, 4096, 256)]),
    ("attention", attention, [(1, 32, 8, 1, 8192, 128), (32, 32, 8, 1, 2048, 128), (8, 12, 12, 1, 1000, 64)]),
    ("rms_norm", rms, [(65536, 128), (16384, 768), (8192, 5120)]),
    ("softmax", softmax, [(65536, 128), (8192, 4096), (512, 50257), (512, 131072)]),
]


def race(inputs, ours, peer, clock=harness.device_seconds):
    """The ratio of the peer's time to ours, and ours."""
    expected = peer(*(tensor.float() for tensor in inputs))
    error = ((ours(*inputs) - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()
    if not error < 1e-2:
        sys.exit(f"wrong result: a row's relative error is {error:.3g}")
    rounds = [[clock(partial(side, *inputs)) for side in (ours, peer)] for _ in range(ROUNDS)]
    return statistics.median(theirs / mine for mine, theirs in rounds), statistics.median(mine for mine, _ in rounds)


def main():
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n\n| Case | Ratio | µs |\n| --- | --- | --- |")
    cases = [
        (f"{name} {'x'.join(map(str, shape))}", partial(make, *shape), harness.device_seconds)
        for name, make, shapes in CASES
        for shape in shapes
    ]
    cases.append(("host time of matmul", partial(matmul, 64, 64, 64), harness.host_seconds))
    cases.append(("host time of matmul b.T", partial(matmul, 64, 64, 64, transposed="b"), harness.host_seconds))
    for name, make, clock in cases:
        if any(re.search(pattern, name) for pattern in sys.argv[1:] or [""]):
            ratio, seconds = race(*make(), clock)
            print(f"| {name} | {ratio:.2f} | {seconds * 1e6:.1f} |", flush=True)


if __name__ == "__main__":
    main()
