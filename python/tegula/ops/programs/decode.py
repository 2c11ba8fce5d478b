"""Split-KV decoding: blocks attend to parts of a cache of any length, and a second launch merges the parts."""

import math

import tegula
import tegula.language as T


def decode(
    heads, dim, splits, block_N=64, *, block_D=None, length=None, batch=(), scale=None, dtype="float16", tensor=T.Tensor
):
    """One token's query heads against the one key and value head that they share.

    `batch` has up to two more axes, such as sequences and key heads. `tensor` makes the inputs' types.
    """
    length = T.dynamic("length") if length is None else length
    scale = math.log2(math.e) * (scale or dim**-0.5)
    queries, cache = (*batch, heads, dim), (*batch, length, dim)
    block_M, block_D = tegula.cdiv(heads, 16) * 16, block_D or dim  # Reads past a tensor's edge give zero.

    @T.prim_func
    def split_kv(
        Q: tensor(queries, dtype), K: tensor(cache, dtype), V: tensor(cache, dtype), Out: T.Tensor(queries, dtype)
    ):
        Parts = T.alloc_global((*batch, splits, heads, dim), "float32")
        Peaks = T.alloc_global((*batch, splits, heads), "float32")
        Totals = T.alloc_global((*batch, splits, heads), "float32")

        with T.Kernel(splits, *batch, threads=32) as (split, *z):
            q = T.alloc_shared((block_M, block_D), dtype)
            k = T.alloc_shared((block_N, block_D), dtype)
            v = T.alloc_shared((block_N, block_D), dtype)
            scores = T.alloc_fragment((block_M, block_N), "float32")
            weights = T.alloc_fragment((block_M, block_N), dtype)
            out = T.alloc_fragment((block_M, block_D), "float32")
            peak, before, total = (T.alloc_fragment((block_M,), "float32") for _ in range(3))

            T.copy(Q[(*z, 0, 0)], q)
            T.clear(out)
            T.clear(total)
            T.fill(peak, T.min_value("float32"))  # Finite, so that a tile past the end adds nothing.
            for t in T.Pipelined(T.ceildiv(T.ceildiv(length, block_N), splits), num_stages=2):
                start = (t * splits + split) * block_N
                T.copy(K[(*z, start, 0)], k)
                T.copy(V[(*z, start, 0)], v)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(block_M, block_N):
                    scores[i, j] = scores[i, j] * scale if start + j < length else -T.infinity("float32")
                T.copy(peak, before)
                T.reduce_max(scores, peak, clear=False)
                for i in T.Parallel(block_M):
                    total[i] *= T.exp2(before[i] - peak[i])
                for i, j in T.Parallel(block_M, block_D):
                    out[i, j] *= T.exp2(before[i] - peak[i])
                for i, j in T.Parallel(block_M, block_N):
                    scores[i, j] = T.exp2(scores[i, j] - peak[i])
                T.reduce_sum(scores, total, clear=False)
                T.copy(scores, weights)
                T.gemm(weights, v, out)
            T.copy(out, Parts[(*z, split, 0, 0)])
            T.copy(peak, Peaks[(*z, split, 0)])
            T.copy(total, Totals[(*z, split, 0)])

        with T.Kernel(heads, *batch, threads=128) as (h, *z):
            highest = T.alloc_var("float32", init=-T.infinity("float32"))
            for part in T.serial(splits):
                highest = T.max(highest, Peaks[(*z, part, h)])
            for j in T.Parallel(dim):
                merged, weight = T.alloc_var("float32"), T.alloc_var("float32")
                for part in T.serial(splits):
                    share = T.exp2(Peaks[(*z, part, h)] - highest)
                    merged += share * Parts[(*z, part, h, j)]
                    weight += share * Totals[(*z, part, h)]
                Out[(*z, h, j)] = merged / weight

    return split_kv
