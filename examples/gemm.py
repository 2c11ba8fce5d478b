"""A tile GEMM: compiles it for the best device present, checks it against NumPy, and reports its speed."""

import numpy as np

import tegula
from tegula.ops.programs.gemm import matmul


def main():
    size = 1024
    kernel = tegula.compile(matmul(size, size, size, block_N=128, stages=3, threads=128), out_idx=-1)
    if kernel.target == "cuda:sm_90a":  # Hopper wants a larger problem and larger tiles.
        size = 4096
        kernel = tegula.compile(matmul(size, size, size), out_idx=-1)
    print(f"{kernel}\n{kernel.report}\n")

    a, b = np.random.default_rng(0).standard_normal((2, size, size), "float32").astype("float16")
    np.testing.assert_allclose(kernel(a, b), a.astype("float32") @ b.astype("float32"), rtol=1e-2, atol=1e-2)
    seconds = kernel.time(a, b)
    print(f"{size} x {size} x {size} matches NumPy: {seconds * 1e3:.3f} ms, {2e-9 * size**3 / seconds:,.0f} GFLOP/s")


if __name__ == "__main__":
    main()
