"""A tile GEMM: compiles it for the best device present, checks it against NumPy, and reports its speed."""

import numpy as np

import tegula
import tegula.language as T


def matmul(M, N, K, block_M=128, block_N=256, block_K=64, stages=4, threads=256, dtype="float16"):
    @T.prim_func
    def gemm(A: T.Tensor((M, K), dtype), B: T.Tensor((K, N), dtype), C: T.Tensor((M, N), dtype)):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (x, y):
            a = T.alloc_shared((block_M, block_K), dtype)
            b = T.alloc_shared((block_K, block_N), dtype)
            c = T.alloc_fragment((block_M, block_N), "float32")
            T.clear(c)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A[y * block_M, k * block_K], a)
                T.copy(B[k * block_K, x * block_N], b)
                T.gemm(a, b, c)
            T.copy(c, C[y * block_M, x * block_N])

    return gemm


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
