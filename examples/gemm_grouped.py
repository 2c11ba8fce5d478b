"""A grouped GEMM, as in a mixture of experts: runs of rows of A, of any lengths, each meet weights of their own."""

import numpy as np

import tegula
import tegula.language as T


def matmul_grouped(experts, N, K, block_M=64, block_N=128, block_K=64, stages=3, threads=128):
    """Rows `Starts[e]` to `Starts[e + 1]` belong to expert e."""
    M = T.dynamic("M")

    @T.prim_func
    def gemm(
        A: T.Tensor((M, K), "float16"),
        W: T.Tensor((experts, K, N), "float16"),
        Starts: T.Tensor((experts + 1,), "int32"),
        C: T.Tensor((M, N), "float16"),
    ):
        # Each expert's last tile may be short, so this many tiles are always enough.
        with T.Kernel(T.ceildiv(N, block_N), M // block_M + experts, threads=threads) as (x, tile):
            a = T.alloc_shared((block_M, block_K), "float16")
            w = T.alloc_shared((block_K, block_N), "float16")
            c = T.alloc_fragment((block_M, block_N), "float32")
            expert = T.alloc_var("int32")
            rest = T.alloc_var("int32", init=tile)
            while expert < experts and rest * block_M >= Starts[expert + 1] - Starts[expert]:
                rest -= T.ceildiv(Starts[expert + 1] - Starts[expert], block_M)
                expert += 1

            if expert < experts:
                top, end = Starts[expert] + rest * block_M, Starts[expert + 1]
                T.clear(c)
                for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                    T.copy(A[top, k * block_K], a)
                    T.copy(W[expert, k * block_K, x * block_N], w)
                    T.gemm(a, w, c)
                for i, j in T.Parallel(block_M, block_N):
                    if top + i < end:
                        C[top + i, x * block_N + j] = c[i, j]

    return gemm


def main():
    sizes, N, K = [70, 0, 5, 128], 160, 128
    rng = np.random.default_rng(0)
    a = rng.standard_normal((sum(sizes), K)).astype("float16")
    w = rng.standard_normal((len(sizes), K, N)).astype("float16")
    kernel = tegula.compile(matmul_grouped(len(sizes), N, K), out_idx=-1)
    found = kernel(a, w, np.cumsum([0, *sizes], dtype="int32"))
    expected = np.einsum("mk,mkn->mn", a.astype("float32"), w.repeat(sizes, axis=0))
    np.testing.assert_allclose(found, expected, rtol=2e-3, atol=2e-3)
    print("The grouped GEMM matches NumPy.")


if __name__ == "__main__":
    main()
