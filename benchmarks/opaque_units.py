"""Times the plain GEMM on Vulkan and WMMA against cuBLAS, on one NVIDIA GPU: python benchmarks/opaque_units.py

Switching between Vulkan and CUDA is slow, so each side runs a burst back to back, with a warm L2 cache, and the two
take turns. The ratio is the median of the rounds'.
"""

import statistics
import sys
import time
from pathlib import Path

import numpy as np
import torch

import tegula

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from gemm import matmul

SIZE, ROUNDS, BURST = 4096, 5, 100
# block_M, block_N, block_K, stages, threads
TILES = {
    "vulkan": [(128, 256, 32, 2, 256), (128, 128, 32, 2, 128)],
    "vulkan+nv": [(128, 256, 32, 2, 256), (128, 128, 32, 2, 128)],
    "cuda+wmma": [(128, 256, 64, 3, 256), (128, 128, 32, 4, 128)],
}


def cublas_seconds(a, b, c):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(BURST):
        torch.mm(a, b, out=c)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / BURST


def main():
    a, b, c = torch.randn(3, SIZE, SIZE, device="cuda").half()
    expected = (a.float() @ b.float()).cpu().numpy()
    cublas_seconds(a, b, c)
    print(torch.cuda.get_device_name())
    for target, tiles in TILES.items():
        inputs = [tegula.to_device(matrix.cpu().numpy(), target) for matrix in (a, b)]
        for tile in tiles:
            kernel = tegula.compile(matmul(SIZE, SIZE, SIZE, *tile), target=target)
            output = tegula.to_device(np.full((SIZE, SIZE), np.nan, "float16"), target)
            rounds = [(kernel.time(*inputs, output, repeats=BURST), cublas_seconds(a, b, c)) for _ in range(ROUNDS)]
            if not (abs(output.numpy() - expected) <= 0.1 + 2e-3 * abs(expected)).all():
                sys.exit(f"{target} with the tile {tile} gives a wrong result")
            ours, theirs = (2e-12 * SIZE**3 / statistics.median(side) for side in zip(*rounds, strict=True))
            ratio = statistics.median(peer / own for own, peer in rounds)
            print(f"{target:10} {tile!s:24} {ours:4.0f} TFLOP/s, cuBLAS {theirs:4.0f}: {ratio:.2f}", flush=True)


if __name__ == "__main__":
    main()
