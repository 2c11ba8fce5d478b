"""Split-KV decoding: blocks attend to parts of a cache of any length, and a second launch merges the parts."""

import math

import numpy as np

import tegula
import tegula.language as T


def decode(heads, dim, splits, block_N=64):
    """One token's query heads against the one key and value head that they share."""
    length = T.dynamic("length")
    scale = math.log2(math.e) / math.sqrt(dim)
    queries = T.Tensor((heads, dim), "float16")
    cache = T.Tensor((length, dim), "float16")

    @T.prim_func
    def split_kv(Q: queries, K: cache, V: cache, Out: queries):
        Parts = T.alloc_global((splits, heads, dim), "float32")
        Peaks = T.alloc_global((splits, heads), "float32")
        Totals = T.alloc_global((splits, heads), "float32")

        with T.Kernel(splits, threads=32) as split:
            q = T.alloc_shared((heads, dim), "float16")
            k = T.alloc_shared((block_N, dim), "float16")
            v = T.alloc_shared((block_N, dim), "float16")
            scores = T.alloc_fragment((heads, block_N), "float32")
            weights = T.alloc_fragment((heads, block_N), "float16")
            out = T.alloc_fragment((heads, dim), "float32")
            peak, before, total = (T.alloc_fragment((heads,), "float32") for _ in range(3))

            T.copy(Q, q)
            T.clear(out)
            T.clear(total)
            T.fill(peak, -T.infinity("float32"))
            for t in T.Pipelined(T.ceildiv(T.ceildiv(length, block_N) - split, splits), num_stages=2):
                start = (t * splits + split) * block_N
                T.copy(K[start, 0], k)
                T.copy(V[start, 0], v)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(heads, block_N):
                    scores[i, j] = scores[i, j] * scale if start + j < length else -T.infinity("float32")
                T.copy(peak, before)
                T.reduce_max(scores, peak, clear=False)
                for i in T.Parallel(heads):
                    total[i] *= T.exp2(before[i] - peak[i])
                for i, j in T.Parallel(heads, dim):
                    out[i, j] *= T.exp2(before[i] - peak[i])
                for i, j in T.Parallel(heads, block_N):
                    scores[i, j] = T.exp2(scores[i, j] - peak[i])
                T.reduce_sum(scores, total, clear=False)
                T.copy(scores, weights)
                T.gemm(weights, v, out)
            T.copy(out, Parts[split, :, :])
            T.copy(peak, Peaks[split, :])
            T.copy(total, Totals[split, :])

        with T.Kernel(heads, threads=64) as h:
            highest = T.alloc_var("float32", init=-T.infinity("float32"))
            for part in T.serial(splits):
                highest = T.max(highest, Peaks[part, h])
            for j in T.Parallel(dim):
                merged, weight = T.alloc_var("float32"), T.alloc_var("float32")
                for part in T.serial(splits):
                    share = T.exp2(Peaks[part, h] - highest)
                    merged += share * Parts[part, h, j]
                    weight += share * Totals[part, h]
                Out[h, j] = merged / weight

    return split_kv


def main():
    heads, dim = 16, 64
    kernel = tegula.compile(decode(heads, dim, splits=4), out_idx=-1)
    rng = np.random.default_rng(0)
    for length in (1, 150, 700):  # One compile serves them all.
        q = rng.standard_normal((heads, dim)).astype("float16")
        k, v = rng.standard_normal((2, length, dim)).astype("float16")
        weights = np.exp(q.astype("float32") @ k.T / math.sqrt(dim))
        expected = weights / weights.sum(axis=1, keepdims=True) @ v
        np.testing.assert_allclose(kernel(q, k, v), expected, rtol=3e-3, atol=3e-3)
    print("Decoding matches NumPy.")


if __name__ == "__main__":
    main()
