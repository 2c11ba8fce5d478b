"""Programs that several test files run."""

import tegula.language as T


def biased_gemm(M, N, K):
    @T.prim_func
    def main(
        A: T.Tensor((M, K), "float16"),
        B: T.Tensor((K, N), "float16"),
        Bias: T.Tensor((N,), "float32"),
        C: T.Tensor((M, N), "float32"),
    ):
        with T.Kernel(T.ceildiv(N, 64), T.ceildiv(M, 64), threads=64) as (x, y):
            a = T.alloc_shared((64, 32), "float16")
            b = T.alloc_shared((32, 64), "float16")
            bias = T.alloc_fragment((64,), "float32")
            c = T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(T.ceildiv(K, 32), num_stages=2):
                T.copy(A[y * 64, k * 32], a)
                T.copy(B[k * 32, x * 64], b)
                T.gemm(a, b, c)
            T.copy(Bias[x * 64], bias)
            for i, j in T.Parallel(64, 64):
                c[i, j] = T.max(c[i, j] + bias[j], 0) + (y * 64 + i)
            T.copy(c, C[y * 64, x * 64])

    return main
