"""A batch of GEMMs whose operands may be stored transposed, as a linear layer's weights are."""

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
