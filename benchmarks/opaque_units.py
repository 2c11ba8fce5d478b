"""Times Vulkan and WMMA against cuBLAS and cuDNN, on one NVIDIA GPU: python benchmarks/opaque_units.py

Switching between Vulkan and CUDA is slow, so the two sides take turns at whole bursts. Each runs once to absorb the
switch, then back to back with a warm L2 cache, under the host's clock. The ratio is the median of the rounds'.
"""

import statistics
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import tegula

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from attention import attention
from gemm import matmul

SIZE, ROUNDS = 4096, 5
BATCH, HEADS, DIM = 2, 16, 64
# block_M, block_N, block_K, stages, threads
GEMM_TILES = {
    "vulkan": [(128, 256, 32, 2, 256), (128, 128, 32, 2, 128)],
    "vulkan+nv": [(128, 256, 32, 2, 256)],
    "cuda+wmma": [(128, 256, 64, 3, 256), (128, 128, 64, 3, 128)],
}
# block_M, block_N, stages, threads
ATTENTION_TILES = {"vulkan": [(128, 64, 2, 128)], "vulkan+nv": [(128, 64, 2, 128)], "cuda+wmma": [(128, 64, 2, 256)]}


def burst_seconds(run, repeats):
    run()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def compare(name, make_kernel, all_tiles, inputs, peer, expected, tolerance, flops, repeats):
    burst_seconds(peer, repeats)
    for target, tiles in all_tiles.items():
        arrays = [tegula.to_device(tensor.cpu().numpy(), target) for tensor in inputs]
        for tile in tiles:
            kernel = make_kernel(tile, target)
            output = tegula.to_device(np.full(expected.shape, np.nan, "float16"), target)
            rounds = [
                (kernel.time(*arrays, output, repeats=repeats), burst_seconds(peer, repeats)) for _ in range(ROUNDS)
            ]
            if not (abs(output.numpy() - expected) <= tolerance + 2e-3 * abs(expected)).all():
                sys.exit(f"{name} on {target} with the tile {tile} gives a wrong result")
            ours, theirs = (1e-12 * flops / statistics.median(side) for side in zip(*rounds, strict=True))
            ratio = statistics.median(other / own for own, other in rounds)
            print(f"{name:10} {target:10} {tile!s:24} {ours:4.0f} TFLOP/s of {theirs:4.0f}: {ratio:.3f}", flush=True)


def main():
    print(torch.cuda.get_device_name())
    a, b, c = torch.randn(3, SIZE, SIZE, device="cuda").half()
    compare(
        "gemm",
        lambda tile, target: tegula.compile(matmul(SIZE, SIZE, SIZE, *tile), target=target),
        GEMM_TILES,
        (a, b),
        lambda: torch.mm(a, b, out=c),
        expected=(a.float() @ b.float()).cpu().numpy(),
        tolerance=0.1,
        flops=2 * SIZE**3,
        repeats=100,
    )

    q, k, v = torch.randn(3, BATCH, HEADS, SIZE, DIM, device="cuda").half()
    expected = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float()).cpu().numpy()
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        compare(
            "attention",
            lambda tile, target: tegula.compile(
                attention(BATCH, HEADS, HEADS, SIZE, DIM, False, *tile),
                target=target,
                pass_configs={"tl.enable_fast_math": True},
            ),
            ATTENTION_TILES,
            (q, k, v),
            lambda: torch.nn.functional.scaled_dot_product_attention(q, k, v),
            expected=expected,
            tolerance=2e-3,
            flops=4 * BATCH * HEADS * SIZE**2 * DIM,
            repeats=50,
        )


if __name__ == "__main__":
    main()
