"""A GEMM scheduled by hand for Hopper: a producer group, a consumer group, and phase barriers between them.

The compiler derives this schedule from the plain program in gemm.py. Write it out when you want a different one.
"""

import numpy as np

import tegula
import tegula.language as T


def matmul_by_hand(M, N, K, block_M=128, block_N=128, block_K=64, stages=4):
    @T.prim_func
    def gemm(A: T.Tensor((M, K), "float16"), B: T.Tensor((K, N), "float16"), C: T.Tensor((M, N), "float16")):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=256) as (x, y):
            a = T.alloc_shared((stages, block_M, block_K), "float16")
            b = T.alloc_shared((stages, block_K, block_N), "float16")
            c = T.alloc_fragment((block_M, block_N), "float32")
            full = T.alloc_barrier([128] * stages)
            free = T.alloc_barrier([128] * stages)

            with T.ws(1):
                for k in T.serial(T.ceildiv(K, block_K)):
                    slot, lap = k % stages, k // stages
                    T.barrier_wait(free[slot], (lap + 1) % 2)  # On a fresh barrier, parity 1 passes at once.
                    T.tma_copy(A[y * block_M, k * block_K], a[slot, :, :], barrier=full[slot])
                    T.tma_copy(B[k * block_K, x * block_N], b[slot, :, :], barrier=full[slot])
                    T.barrier_arrive(full[slot])

            with T.ws(0):
                T.clear(c)
                for k in T.serial(T.ceildiv(K, block_K)):
                    slot, lap = k % stages, k // stages
                    T.barrier_wait(full[slot], lap % 2)
                    T.wgmma_gemm(a[slot, :, :], b[slot, :, :], c)
                    T.wait_wgmma(0)
                    T.barrier_arrive(free[slot])
                T.copy(c, C[y * block_M, x * block_N])

    return gemm


def main():
    M, N, K = 200, 136, 448
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((M, K)).astype("float16"), rng.standard_normal((K, N)).astype("float16")
    try:
        kernel = tegula.compile(matmul_by_hand(M, N, K), out_idx=-1)
    except tegula.UnsupportedError as error:
        print(f"{error}\nSimulating a Hopper GPU instead.")
        kernel = tegula.compile(matmul_by_hand(M, N, K), out_idx=-1, target="cuda:sm_90a", simulate=True)
    np.testing.assert_allclose(kernel(a, b), a.astype("float32") @ b, rtol=2e-3, atol=2e-3)
    print("The hand-scheduled GEMM matches NumPy.")


if __name__ == "__main__":
    main()
