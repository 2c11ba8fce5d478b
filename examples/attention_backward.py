"""Flash attention, backward: three launches in one function, with atomics on a workspace."""

import math

import numpy as np

import tegula
import tegula.language as T


def attention_backward(heads, length, dim, causal, block_M=128, block_N=64, stages=2, threads=256):
    """Each block owns `block_M` keys and walks over the queries. `LogTotal` is the forward pass's log-sum-exp.

    Its rounding is in every weight, so scores beyond some thousands need tegula.ops, which saves more for each row.
    """
    scale = 1 / math.sqrt(dim)
    log2e = math.log2(math.e)
    matrices = T.Tensor((heads, length, dim), "float16")
    rows = T.Tensor((heads, length), "float32")

    @T.prim_func
    def backward(
        Q: matrices,
        K: matrices,
        V: matrices,
        Out: matrices,
        dOut: matrices,
        LogTotal: rows,
        dQ: matrices,
        dK: matrices,
        dV: matrices,
    ):
        Delta = T.alloc_global((heads, length), "float32")
        Sum = T.alloc_global((heads, length, dim), "float32")

        with T.Kernel(T.ceildiv(length, 32), heads) as (x, h):
            products = T.alloc_fragment((32, dim), "float32")
            delta = T.alloc_fragment((32,), "float32")
            for i, j in T.Parallel(32, dim):
                products[i, j] = T.float32(Out[h, x * 32 + i, j]) * dOut[h, x * 32 + i, j]
                Sum[h, x * 32 + i, j] = 0
            T.reduce_sum(products, delta)
            T.copy(delta, Delta[h, x * 32])

        with T.Kernel(T.ceildiv(length, block_M), heads, threads=threads) as (x, h):
            k = T.alloc_shared((block_M, dim), "float16")
            v = T.alloc_shared((block_M, dim), "float16")
            q = T.alloc_shared((block_N, dim), "float16")
            dout = T.alloc_shared((block_N, dim), "float16")
            log_total = T.alloc_shared((block_N,), "float32")
            deltas = T.alloc_shared((block_N,), "float32")
            dscores_shared = T.alloc_shared((block_M, block_N), "float16")
            scores = T.alloc_fragment((block_M, block_N), "float32")
            dweights = T.alloc_fragment((block_M, block_N), "float32")
            weights = T.alloc_fragment((block_M, block_N), "float16")
            dscores = T.alloc_fragment((block_M, block_N), "float16")
            dk = T.alloc_fragment((block_M, dim), "float32")
            dv = T.alloc_fragment((block_M, dim), "float32")
            dq = T.alloc_fragment((block_N, dim), "float32")
            top = x * block_M

            T.copy(K[h, top, 0], k)
            T.copy(V[h, top, 0], v)
            T.clear(dk)
            T.clear(dv)
            for t in T.Pipelined(top // block_N if causal else 0, T.ceildiv(length, block_N), num_stages=stages):
                T.copy(Q[h, t * block_N, 0], q)
                T.copy(dOut[h, t * block_N, 0], dout)
                T.copy(LogTotal[h, t * block_N], log_total)
                T.copy(Delta[h, t * block_N], deltas)
                T.gemm(k, q, scores, transpose_B=True, clear_accum=True)
                T.gemm(v, dout, dweights, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(block_M, block_N):
                    weight = T.exp2(scores[i, j] * (scale * log2e) - log_total[j] * log2e)
                    scores[i, j] = weight if not causal or top + i <= t * block_N + j else 0
                T.copy(scores, weights)
                T.gemm(weights, dout, dv)
                for i, j in T.Parallel(block_M, block_N):
                    dscores[i, j] = scores[i, j] * (dweights[i, j] - deltas[j]) * scale
                T.copy(dscores, dscores_shared)
                T.gemm(dscores, q, dk)
                T.gemm(dscores_shared, k, dq, transpose_A=True, clear_accum=True)
                T.atomic_add(Sum[h, t * block_N, 0], dq)
            T.copy(dk, dK[h, top, 0])
            T.copy(dv, dV[h, top, 0])

        with T.Kernel(T.ceildiv(length, 32), heads) as (x, h):
            T.copy(Sum[h, x * 32 : x * 32 + 32, :], dQ[h, x * 32 : x * 32 + 32, :])

    return backward


def main():
    heads, length, dim = 2, 200, 64
    q, k, v, dout = np.random.default_rng(0).standard_normal((4, heads, length, dim)).astype("float16")
    scores = q.astype("float32") @ k.swapaxes(1, 2) / math.sqrt(dim)
    scores = np.where(np.tri(length, dtype=bool), scores, -np.inf)
    log_total = np.logaddexp.reduce(scores, axis=-1)
    weights = np.exp(scores - log_total[..., None])
    out = weights @ v
    dscores = weights * (dout.astype("float32") @ v.swapaxes(1, 2) - (out * dout).sum(-1, keepdims=True))
    dscores /= math.sqrt(dim)
    expected = [dscores @ k, dscores.swapaxes(1, 2) @ q, weights.swapaxes(1, 2) @ dout]

    kernel = tegula.compile(attention_backward(heads, length, dim, causal=True), out_idx=[-3, -2, -1])
    for found, wanted in zip(kernel(q, k, v, out.astype("float16"), dout, log_total), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=5e-3, atol=5e-3)
    print("The three gradients match NumPy.")


if __name__ == "__main__":
    main()
