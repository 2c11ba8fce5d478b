"""Measures compiling: Tegula's own share, a cold compile against Triton's and TileLang's, and a load from the cache.

    python benchmarks/compile_time.py

The rows that need a GPU, or another compiler, are left out where there is none. Each sample is a new process.
"""

import argparse
import importlib.util
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import tegula
from examples.attention import attention
from examples.gemm import matmul

CUBE = (4096, 4096, 4096)
# Compiled first in a cold process, so that what a compiler does once in a process is not counted.
SMALL_TILES = {"block_M": 64, "block_N": 64, "block_K": 32, "stages": 2}
PROGRAMS = {
    "gemm": lambda: matmul(*CUBE),
    "attention": lambda: attention(4, 16, 16, 4096, 128, True),
}
FAST_MATH = {"tl.enable_fast_math": True}


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def own_share(name):
    return seconds(lambda: tegula.lower(PROGRAMS[name](), "cuda:sm_90a", pass_configs=FAST_MATH))


def tegula_cold(target):
    tegula.compile(matmul(*CUBE, **SMALL_TILES, threads=128), target=target)
    return seconds(lambda: tegula.compile(matmul(*CUBE), target=target))


def tegula_warm(target, is_first):
    """Tracing is counted; starting the GPU's driver is not."""
    tegula._core.gpu_present()
    if not is_first:
        tegula.compile(matmul(*CUBE, **SMALL_TILES, threads=128), target=target)
    kernels = []
    taken = seconds(lambda: kernels.append(tegula.compile(matmul(*CUBE), target=target)))
    assert kernels[0].from_cache
    return taken


def triton_cold():
    import torch

    from benchmarks.triton_kernels import GEMM_TILES, Gemm

    tensors = [torch.empty(CUBE[:2], dtype=torch.float16, device="cuda") for _ in range(3)]
    Gemm(**SMALL_TILES, warps=4)(*tensors, compile_only=True)
    return seconds(lambda: Gemm(**GEMM_TILES[0])(*tensors, compile_only=True))


def tilelang_cold():
    from benchmarks.compilers import under_tilelang

    twin = under_tilelang("examples.gemm")
    twin.tegula.compile(twin.matmul(*CUBE, **SMALL_TILES, threads=128), target="cuda")
    return seconds(lambda: twin.tegula.compile(twin.matmul(*CUBE), target="cuda"))


def sample(folder, measure, *arguments):
    for variable in ("TEGULA_CACHE_DIR", "TRITON_CACHE_DIR", "TILELANG_CACHE_DIR", "CUDA_CACHE_PATH"):
        os.environ[variable] = os.path.join(folder, variable)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--samples", type=int, default=3)
    options = parser.parse_args()

    has_gpu = tegula._core.gpu_present()
    rows = {f"tracing and passes, {name}": (own_share, name) for name in PROGRAMS}
    for target in ("cpu", "cuda")[: 1 + has_gpu]:
        rows[f"cold gemm, {target}"] = (tegula_cold, target)
        rows[f"cached gemm, {target}"] = (tegula_warm, target, False)
        rows[f"cached gemm, {target}, first in its process"] = (tegula_warm, target, True)
    for name, measure in [("triton", triton_cold), ("tilelang", tilelang_cold)]:
        if has_gpu and importlib.util.find_spec(name):
            rows[f"cold gemm, {name}"] = (measure,)

    with tempfile.TemporaryDirectory() as folder:
        for name, row in rows.items():
            times = [1e3 * sample(os.path.join(folder, str(index)), *row) for index in range(options.samples)]
            print(f"{name:42} {statistics.median(times):8.1f} ms ({min(times):.1f} to {max(times):.1f})", flush=True)


if __name__ == "__main__":
    main()
