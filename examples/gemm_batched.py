"""A batch of GEMMs whose operands may be stored transposed, as a linear layer's weights are."""

import numpy as np

import tegula
import tegula.language as T


def matmul_batched(batch, M, N, K, transpose_A, transpose_B, block_M, block_N, block_K, stages, threads, dtype):
    left = T.Tensor((batch, K, M) if transpose_A else (batch, M, K), dtype)
    right = T.Tensor((batch, N, K) if transpose_B else (batch, K, N), dtype)

    @T.prim_func
    def batched_gemm(A: left, B: right, C: T.Tensor((batch, M, N), dtype)):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), batch, threads=threads) as (x, y, z):
            a = T.alloc_shared((block_K, block_M) if transpose_A else (block_M, block_K), dtype)
            b = T.alloc_shared((block_N, block_K) if transpose_B else (block_K, block_N), dtype)
            c = T.alloc_fragment((block_M, block_N), "float32")
            row, column = y * block_M, x * block_N
            T.clear(c)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A[z, k * block_K, row] if transpose_A else A[z, row, k * block_K], a)
                T.copy(B[z, column, k * block_K] if transpose_B else B[z, k * block_K, column], b)
                T.gemm(a, b, c, transpose_A=transpose_A, transpose_B=transpose_B)
            T.copy(c, C[z, row, column])

    return batched_gemm


def main():
    batch, M, N, K = 3, 100, 72, 136
    program = matmul_batched(T.dynamic("batch"), M, N, K, False, True, 64, 64, 32, 2, 128, "float16")
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, (batch, rows, K)).astype("float16") for rows in (M, N))
    np.testing.assert_array_equal(tegula.compile(program, out_idx=-1)(a, b), a.astype("float32") @ b.swapaxes(1, 2))
    print("The batch of products matches NumPy.")


if __name__ == "__main__":
    main()
