"""Flash attention with any `Sight`, forward. It also gives each row's log-sum-exp, which the backward pass needs."""

import math

import tegula.language as T
from tegula.ops.programs.masks import Walk

LOG2E = math.log2(math.e)


def masked_attention(
    heads, kv_heads, dim, sight, block_M=128, block_N=128, stages=2, threads=256, block_D=None, *, scale=None,
    dtype="float16", tensor=T.Tensor,
):  # fmt: skip
    """A query that sees no key gives zeros, and minus infinity. `tensor` makes the inputs' types."""
    batch, length, kv_length = T.dynamic("batch, length, kv_length")
    queries, keys = (batch, heads, length, dim), (batch, kv_heads, kv_length, dim)
    offsets, tables = sight.parameters()
    block_D, scale = block_D or dim, scale or dim**-0.5
    to_base_2 = LOG2E if sight.score else LOG2E * scale
    exact_factor = 2.0 ** round(math.log2(to_base_2))

    @T.prim_func
    def attend(
        Q: tensor(queries, dtype), K: tensor(keys, dtype), V: tensor(keys, dtype), Offsets: offsets,
        KeyOffsets: offsets, A: tables[0], B: tables[1], C: tables[2], D: tables[3],
    ):  # fmt: skip
        Out, LogTotal = T.empty(queries, dtype), T.empty(queries[:3], "float32")
        walk = Walk(sight, batch, heads, (length, kv_length), (block_M, block_N), (Offsets, KeyOffsets), [A, B, C, D])

        with T.Kernel(T.ceildiv(length, block_M), heads, batch, threads=threads) as (rank, h, b):
            q = T.alloc_shared((block_M, block_D), dtype)
            k, v = T.alloc_shared((block_N, block_D), dtype), T.alloc_shared((block_N, block_D), dtype)
            scores = T.alloc_fragment((block_M, block_N), "float32")
            weights = T.alloc_fragment((block_M, block_N), dtype)
            out = T.alloc_fragment((block_M, block_D), "float32")
            peak, shrink, total = (T.alloc_fragment((block_M,), "float32") for _ in range(3))
            # Under most masks the last queries see the most keys, so they start first.
            x = T.ceildiv(length, block_M) - 1 - rank if sight.mask or sight.offsets else rank
            top, kv_head = x * block_M, h // (heads // kv_heads)

            T.copy(Q[b, h, top, 0], q)
            T.clear(out)
            T.clear(total)
            T.fill(peak, -T.infinity("float32"))
            for step in T.Pipelined(*walk.steps(b, h, x), num_stages=stages):
                left, is_cut = walk.visit(b, h, x, step)
                T.copy(K[b, kv_head, left, 0], k)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
                if sight.score:
                    for i, j in T.Parallel(block_M, block_N):
                        scores[i, j] = sight.score(walk.tables, scores[i, j] * scale, b, h, top + i, left + j)[0]
                if is_cut:
                    for i, j in T.Parallel(block_M, block_N):
                        scores[i, j] = T.where(walk.sees(b, h, top + i, left + j), scores[i, j], -math.inf)

                T.copy(peak, shrink)
                T.reduce_max(scores, peak, clear=False)
                for i in T.Parallel(block_M):
                    shrink[i] = T.exp2((shrink[i] - finite(peak[i])) * to_base_2)
                    total[i] *= shrink[i]
                for i, j in T.Parallel(block_M, block_N):
                    if sight.score:  # It may give the lowest float, which no factor must meet.
                        scores[i, j] = T.exp2((scores[i, j] - finite(peak[i])) * LOG2E)
                    else:  # As in attention.py, a huge peak takes a factor that leaves no rounding error behind.
                        factor = to_base_2 if T.abs(peak[i]) < 2**24 / to_base_2 else exact_factor
                        scores[i, j] = T.exp2(scores[i, j] * factor - finite(peak[i]) * factor)
                T.reduce_sum(scores, total, clear=False)
                for i, j in T.Parallel(block_M, block_D):
                    out[i, j] *= shrink[i]

                T.copy(scores, weights)
                T.copy(V[b, kv_head, left, 0], v)
                T.gemm(weights, v, out)
            for i in T.Parallel(block_M):
                LogTotal[b, h, top + i] = peak[i] * (to_base_2 / LOG2E) + T.log(total[i])
                total[i] = 1 if total[i] == 0 else total[i]
            for i, j in T.Parallel(block_M, block_D):
                Out[b, h, top + i, j] = out[i, j] / total[i]
        return Out, LogTotal

    return attend


def finite(peak):
    """What to subtract from a row's scores, which may all be hidden so far."""
    return T.where(peak == -math.inf, 0.0, peak)
