"""An fp8 GEMM with one scale for the result. B is stored (N, K), the order in which matrix units read 8-bit tiles."""

import ml_dtypes
import numpy as np

import tegula
import tegula.language as T


def matmul_fp8(M, N, K, block_M=128, block_N=256, block_K=128, stages=4, threads=256):
    fp8 = T.float8_e4m3fn

    @T.prim_func
    def gemm(A: T.Tensor((M, K), fp8), B: T.Tensor((N, K), fp8), scale: T.float32, C: T.Tensor((M, N), "bfloat16")):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (x, y):
            a = T.alloc_shared((block_M, block_K), fp8)
            b = T.alloc_shared((block_N, block_K), fp8)
            c = T.alloc_fragment((block_M, block_N), "float32")
            T.clear(c)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A[y * block_M, k * block_K], a)
                T.copy(B[x * block_N, k * block_K], b)
                T.gemm(a, b, c, transpose_B=True)
            for i, j in T.Parallel(block_M, block_N):
                C[y * block_M + i, x * block_N + j] = c[i, j] * scale

    return gemm


def main():
    M, N, K = 100, 136, 256
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal((rows, K)).astype(ml_dtypes.float8_e4m3fn) for rows in (M, N))
    kernel = tegula.compile(matmul_fp8(M, N, K, block_M=64, block_N=64, threads=128), out_idx=-1)
    expected = a.astype("float32") @ b.astype("float32").T * 0.125
    np.testing.assert_allclose(kernel(a, b, 0.125).astype("float32"), expected, rtol=1e-2, atol=1e-2)
    print("The fp8 GEMM matches NumPy.")


if __name__ == "__main__":
    main()
