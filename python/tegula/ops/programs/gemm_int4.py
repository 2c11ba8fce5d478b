"""A GEMM whose weights are 4-bit integers, eight to a word, unpacked in registers on their way to the matrix unit."""

import tegula.language as T

RUN = 128  # Weights are rearranged within runs of this length.


def place_of(k):
    """The word of a row that holds weight k, and its first bit there.

    Any order would do. In this one, a thread of NVIDIA's matrix units finds its weights side by side, and one mask
    takes two of them.
    """
    return k // RUN * 16 + k % 8 // 2 * 4 + k % RUN // 32, k % 32 // 8 * 4 + k % 2 * 16


def matmul_int4(
    N, K, group, block_M=16, block_N=64, block_K=256, stages=4, threads=128, *, zeros=False, dtype="float16"
):
    """C = A @ W.T, where W[n, k] is (nibble - Zero[k // group, n]) * Scale[k // group, n]. Without `zeros`, Zero is 8.

    It sums C.T, so that M may be small. One of `block_K` and `group` must divide the other.
    """
    M, groups = T.dynamic("M"), max(1, block_K // group)
    each_group = T.Tensor((K // group, N), dtype)

    @T.prim_func
    def int4_gemm(
        A: T.Tensor((M, K), dtype), W: T.Tensor((N, K // 8), "int32"), Scale: each_group, Zero: each_group,
        C: T.Tensor((M, N), dtype),
    ):  # fmt: skip
        with T.Kernel(T.ceildiv(M, block_M), T.ceildiv(N, block_N), threads=threads) as (y, x):
            a = T.alloc_shared((block_M, block_K), dtype)
            packed = T.alloc_shared((block_N, block_K // 8), "int32")
            scale, zero = T.alloc_shared((groups, block_N), dtype), T.alloc_shared((groups, block_N), dtype)
            w = T.alloc_fragment((block_N, block_K), dtype)
            c = T.alloc_fragment((block_N, block_M), "float32")
            T.clear(c)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A[y * block_M, k * block_K], a)
                T.copy(W[x * block_N, k * (block_K // 8)], packed)
                T.copy(Scale[k * block_K // group, x * block_N], scale)
                if zeros:
                    T.copy(Zero[k * block_K // group, x * block_N], zero)
                for i, j in T.Parallel(block_N, block_K):
                    word, bit = place_of(j)
                    nibble = (packed[i, word] >> bit) & 15
                    level = T.cast(nibble, dtype) - zero[j // group, i] if zeros else T.cast(nibble - 8, dtype)
                    w[i, j] = level * scale[j // group, i]
                T.gemm(w, a, c, transpose_B=True)
            for i, j in T.Parallel(block_N, block_M):
                C[y * block_M + j, x * block_N + i] = c[i, j]

    return int4_gemm
