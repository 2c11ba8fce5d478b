"""A GEMM whose weights are 4-bit integers, two to a byte, unpacked in registers on their way to the matrix unit."""

import numpy as np

import tegula
import tegula.language as T


def matmul_int4(M, N, K, group=128, block_M=16, block_N=64, stages=4, threads=128):
    """C = A @ W.T, where W[n, k] is (nibble - 8) * Scale[k // group, n]. It sums C.T, so that M may be small."""

    @T.prim_func
    def gemm(
        A: T.Tensor((M, K), "float16"),
        W: T.Tensor((N, K // 2), "uint8"),
        Scale: T.Tensor((K // group, N), "float16"),
        C: T.Tensor((M, N), "float16"),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (x, y):
            a = T.alloc_shared((block_M, group), "float16")
            packed = T.alloc_shared((block_N, group // 2), "uint8")
            scale = T.alloc_shared((block_N,), "float16")
            w = T.alloc_fragment((block_N, group), "float16")
            c = T.alloc_fragment((block_N, block_M), "float32")
            T.clear(c)
            for k in T.Pipelined(K // group, num_stages=stages):
                T.copy(A[y * block_M, k * group], a)
                T.copy(W[x * block_N, k * (group // 2)], packed)
                T.copy(Scale[k, x * block_N], scale)
                for i, j in T.Parallel(block_N, group):
                    nibble = (T.int32(packed[i, j // 2]) >> (j % 2 * 4)) & 15
                    w[i, j] = T.float16(nibble - 8) * scale[i]
                T.gemm(w, a, c, transpose_B=True)
            for i, j in T.Parallel(block_N, block_M):
                C[y * block_M + j, x * block_N + i] = c[i, j]

    return gemm


def main():
    M, N, K, group = 10, 128, 512, 128
    rng = np.random.default_rng(0)
    a = rng.standard_normal((M, K)).astype("float16")
    nibbles = rng.integers(0, 16, (N, K), "uint8")
    scale = rng.uniform(0.01, 0.1, (K // group, N)).astype("float16")
    weights = (nibbles.astype("float16") - 8) * scale.T.repeat(group, axis=1)
    kernel = tegula.compile(matmul_int4(M, N, K, group), out_idx=-1)
    found = kernel(a, nibbles[:, ::2] | nibbles[:, 1::2] << 4, scale)
    np.testing.assert_allclose(found, a.astype("float32") @ weights.T, rtol=2e-3, atol=2e-3)
    print("The int4 GEMM matches NumPy.")


if __name__ == "__main__":
    main()
