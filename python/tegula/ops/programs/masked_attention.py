"""Flash attention with any `Sight`, forward. It also gives each row's log-sum-exp, and its `weighing`."""

import math

import tegula.language as T
from tegula.ops.programs.masks import Sequence, Walk, count_spoilt, load, walk_apart, within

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

    def exponent(score, peak):
        """As in attention.py, a huge peak takes a factor that leaves no rounding error behind."""
        factor = T.where(T.abs(peak) < 2**24 / to_base_2, to_base_2, exact_factor)
        return T.fma(score, factor, -finite(peak) * factor)

    def weighing(peak, total):
        """What the backward pass subtracts from a row's scores, and the log2 of the row's largest weight.

        A log-sum-exp would not do, since beside a huge peak the logarithm of the total is rounded away. With a score
        function the first is the peak. Otherwise it is the log-sum-exp in base 2, rounded so that the peak's exponent
        reaches the second, which then caps it.
        """
        if sight.score:
            return peak, -T.log2(total)
        cap = exponent(peak, peak) - T.log2(total)
        shift = T.fma(peak, to_base_2, -cap)
        return T.where(T.fma(peak, to_base_2, -shift) < cap, shift - T.abs(shift) * 2**-23, shift), cap

    @T.prim_func
    def attend(
        Q: tensor(queries, dtype), K: tensor(keys, dtype), V: tensor(keys, dtype), Offsets: offsets,
        KeyOffsets: offsets, A: tables[0], B: tables[1], C: tables[2], D: tables[3],
    ):  # fmt: skip
        Out, LogTotal = T.empty(queries, dtype), T.empty(queries[:3], "float32")
        Weighing = T.empty((*queries[:3], 2), "float32")
        walk = Walk(sight, batch, heads, (length, kv_length), (block_M, block_N), (Offsets, KeyOffsets), [A, B, C, D])

        @T.macro
        def attend_tile(x, h, b, sequence):
            q = T.alloc_shared((block_M, block_D), dtype)
            k, v = T.alloc_shared((block_N, block_D), dtype), T.alloc_shared((block_N, block_D), dtype)
            scores = T.alloc_fragment((block_M, block_N), "float32")
            weights = T.alloc_fragment((block_M, block_N), dtype)
            out = T.alloc_fragment((block_M, block_D), "float32")
            peak, shrink, total = (T.alloc_fragment((block_M,), "float32") for _ in range(3))
            top, kv_head = x * block_M, h // (heads // kv_heads)

            T.copy(Q[b, h, top, 0], q)
            T.clear(out)
            T.clear(total)
            T.fill(peak, -T.infinity("float32"))
            for step in T.Pipelined(*sequence.steps(*walk.steps(b, h, x)), num_stages=stages):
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
                    else:
                        scores[i, j] = T.exp2(exponent(scores[i, j], peak[i]))
                T.reduce_sum(scores, total, clear=False)
                for i, j in T.Parallel(block_M, block_D):
                    out[i, j] *= shrink[i]

                T.copy(scores, weights)
                load(V, b, kv_head, left, v, sequence.other)
                T.gemm(weights, v, out)
            for i in T.Parallel(block_M):
                if sequence.own is None:  # These do not depend on the values.
                    LogTotal[b, h, top + i] = peak[i] * (to_base_2 / LOG2E) + T.log(total[i])
                    shift, cap = weighing(peak[i], total[i])
                    Weighing[b, h, top + i, 0] = math.inf if total[i] == 0 else shift
                    Weighing[b, h, top + i, 1] = 0 if total[i] == 0 else cap
                total[i] = 1 if total[i] == 0 else total[i]
            for i, j in T.Parallel(block_M, block_D):
                if within(sequence.own, top + i):
                    Out[b, h, top + i, j] = out[i, j] / total[i]

        with T.Kernel(T.ceildiv(length, block_M), heads, batch, threads=threads) as (rank, h, b):
            # Under most masks the last queries see the most keys, so they start first.
            x = T.ceildiv(length, block_M) - 1 - rank if sight.mask or sight.offsets else rank
            attend_tile(x, h, b, Sequence())

        if sight.offsets:
            Spoilt = T.alloc_global((batch, heads), "int32")
            with T.Kernel(heads, batch, threads=256, name="find_spoilt") as (h, b):
                count = T.alloc_var("int32")
                count_spoilt(count, Out, b, h, block_M)
                Spoilt[b, h] = count
            walk_apart(walk, Spoilt, threads, attend_tile)
        return Out, LogTotal, Weighing

    return attend


def finite(peak):
    """What to subtract from a row's scores, which may all be hidden so far."""
    return T.where(peak == -math.inf, 0.0, peak)
