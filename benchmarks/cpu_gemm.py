"""Races the example's GEMM in float32 on `cpu` against NumPy's BLAS, and prints ratios: above 1, Tegula is faster.

    python benchmarks/cpu_gemm.py

Both use every processor, unless TEGULA_THREADS and OPENBLAS_NUM_THREADS say otherwise. With threadpoolctl installed, it
also prints which kernel the BLAS runs.
"""

import argparse
import importlib.util
import os
import statistics
import sys
import time
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
# These would hold OpenBLAS back from its best kernel.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)

import numpy as np

import tegula
from examples.gemm import matmul

TILES = [(128, 256, 64), (192, 256, 128), (384, 384, 128), (384, 256, 256)]


def best_seconds(run):
    time.sleep(0.15)  # The other side's idle threads spin for a while.
    times = []
    for _ in range(6):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=int, default=1536)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    size = options.size

    print(f"{tegula._core.device_name('cpu', False, None)}, NumPy {np.__version__}")
    if importlib.util.find_spec("threadpoolctl"):
        for blas in importlib.import_module("threadpoolctl").threadpool_info():
            print(*(blas.get(fact) for fact in ("internal_api", "version", "architecture", "num_threads")))

    a, b, c = np.random.default_rng(0).standard_normal((3, size, size), "float32")
    expected = a.astype("float64") @ b
    for tile in TILES:
        kernel = tegula.compile(matmul(size, size, size, *tile, dtype="float32"), target="cpu")
        c.fill(np.nan)
        kernel(a, b, c)
        np.testing.assert_allclose(c, expected, rtol=0, atol=1e-6 * size)
        sides = partial(kernel, a, b, c), partial(np.matmul, a, b, out=c)
        rounds = [[best_seconds(run) for run in sides] for _ in range(options.rounds)]
        ours, theirs = (2e-9 * size**3 / statistics.median(times) for times in zip(*rounds, strict=True))
        ratio = statistics.median(blas / mine for mine, blas in rounds)
        print(f"{'/'.join(map(str, tile)):12} {ratio:.3f} of NumPy, {ours:.0f} / {theirs:.0f} GFLOP/s", flush=True)


if __name__ == "__main__":
    main()
