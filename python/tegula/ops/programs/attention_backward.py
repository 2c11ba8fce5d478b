"""The gradients of masked_attention.py. Each block owns a tile of keys, and walks over the queries that see them."""

import math

import tegula.language as T
from tegula.ops.programs.masks import Sequence, Walk, count_spoilt, load, walk_apart, within

LOG2E = math.log2(math.e)


def attention_backward(
    heads, kv_heads, dim, sight, block_M=64, block_N=128, stages=2, threads=256, block_D=None, *, fold=None,
    scale=None, through_log_total=False, lanes=2, dtype="float16", tensor=T.Tensor,
):  # fmt: skip
    """A block takes `block_N` keys and `fold` query heads, so dK and dV have a head for each such run of those.

    By default that is all that share a key head, and 1 if their masks differ. Fewer make more blocks, and leave a
    sum to the caller. A thread works on `lanes` neighbouring queries at once.
    """
    batch, length, kv_length = T.dynamic("batch, length, kv_length")
    queries, keys = (batch, heads, length, dim), (batch, kv_heads, kv_length, dim)
    offsets, tables = sight.parameters()
    block_D, scale = block_D or dim, scale or dim**-0.5
    fold = 1 if sight.masks_heads else fold or heads // kv_heads
    rows = T.Tensor(queries[:3], "float32")
    has_whole_rows = block_N >= 16 * (threads // 32)  # Only then can a warp's scores stay in its registers.
    is_late = block_M > 64 and not sight.score  # So many scores leave no registers for dV until they are spent.

    def place_of(row, part):
        """Where a tile of `Rows` has a row's shift, cap, mean or padding."""
        return (row // lanes * 4 + part) * lanes + row % lanes

    @T.prim_func
    def attention_gradients(
        Q: tensor(queries, dtype), K: tensor(keys, dtype), V: tensor(keys, dtype), Out: tensor(queries, dtype),
        Weighing: T.Tensor((*queries[:3], 2), "float32"), dOut: tensor(queries, dtype), dLogTotal: rows,
        Offsets: offsets, KeyOffsets: offsets, A: tables[0], B: tables[1], C: tables[2], D: tables[3],
    ):  # fmt: skip
        dQ = T.empty(queries, dtype)
        dK, dV = (T.empty((batch, heads // fold, kv_length, dim), dtype) for _ in range(2))
        tiles = T.ceildiv(length, block_M)
        # Each tile of dQ is summed in strips of eight columns, in which what a warp adds at once lies together.
        Sum = T.alloc_global((batch, heads, tiles, T.ceildiv(block_D, 8), block_M, 8), "float32")
        # The weighings and means, with those of a thread's lanes side by side. Whole tiles keep all aligned.
        Rows = T.alloc_global((batch, heads, tiles, block_M * 4), "float32")
        sizes = (length, kv_length), (block_M, block_N)
        walk = Walk(sight, batch, heads, *sizes, (Offsets, KeyOffsets), [A, B, C, D], by_keys=True)

        with T.Kernel(tiles, heads, batch, threads=threads, name="prepare_rows") as (x, h, b):
            products, means = T.alloc_fragment((block_M, block_D), "float32"), T.alloc_fragment((block_M,), "float32")
            top = x * block_M
            for i, j in T.Parallel(block_M, block_D):
                products[i, j] = T.float32(Out[b, h, top + i, j]) * dOut[b, h, top + i, j]
            T.clear(Sum[b, h, x, :, :, :])
            T.reduce_sum(products, means)
            for i in T.Parallel(block_M):
                mean = means[i] - dLogTotal[b, h, top + i] if through_log_total else means[i]
                for part, value in enumerate((Weighing[b, h, top + i, 0], Weighing[b, h, top + i, 1], mean, 0)):
                    Rows[b, h, x, place_of(i, part)] = value

        @T.macro
        def sum_tile(x, run, b, sequence):
            k, v = T.alloc_shared((block_N, block_D), dtype), T.alloc_shared((block_N, block_D), dtype)
            q, dout = T.alloc_shared((block_M, block_D), dtype), T.alloc_shared((block_M, block_D), dtype)
            of_rows = T.alloc_shared((block_M * 4,), "float32")
            scores = T.alloc_fragment((block_N, block_M), "float32")
            dweights = T.alloc_fragment((block_N, block_M), "float32")
            alloc_operand = T.alloc_fragment if has_whole_rows else T.alloc_shared
            weights, dscores = alloc_operand((block_N, block_M), dtype), alloc_operand((block_N, block_M), dtype)
            dscores_shared = T.alloc_shared((block_N, block_M), dtype) if has_whole_rows else dscores
            dk, dv = T.alloc_fragment((block_N, block_D), "float32"), T.alloc_fragment((block_N, block_D), "float32")
            dq = T.alloc_fragment((block_M, block_D), "float32")
            left, kv_head = x * block_N, run * fold // (heads // kv_heads)

            @T.macro
            def weigh(h, top, hides):
                """Finds the softmax's weights again, and leaves in `scores` their derivatives by the products."""
                for i, j in T.Parallel(block_N, block_M):
                    shift, cap = of_rows[place_of(j, 0)], of_rows[place_of(j, 1)]
                    if sight.score:
                        score, slope = sight.score(walk.tables, scores[i, j] * scale, b, h, top + j, left + i)
                        exponent = T.fma(score - shift, LOG2E, cap)
                    else:
                        exponent = T.fma(scores[i, j], scale * LOG2E, -shift)
                    weight = T.exp2(T.min(exponent, cap))
                    seen = walk.sees(b, h, left + i, top + j) if hides else True
                    if not is_late:
                        weights[i, j] = T.where(seen, weight, 0.0)
                    scores[i, j] = T.where(seen, weight * slope if sight.score else weight, 0.0)

            load(K, b, kv_head, left, k, sequence.own)
            T.copy(V[b, kv_head, left, 0], v)
            T.clear(dk)
            T.clear(dv)
            first, stop = sequence.steps(*walk.steps(b, run, x))
            for step in T.Pipelined(first * fold, stop * fold, num_stages=stages):
                h, (top, is_cut) = run * fold + step % fold, walk.visit(b, run, x, step // fold)
                load(Q, b, h, top, q, sequence.other)
                load(dOut, b, h, top, dout, sequence.other)
                T.copy(Rows[b, h, top // block_M, 0], of_rows)
                T.gemm(k, q, scores, transpose_B=True, clear_accum=True)
                T.gemm(v, dout, dweights, transpose_B=True, clear_accum=True)
                if is_cut:
                    weigh(h, top, True)
                else:
                    weigh(h, top, False)
                if not is_late:
                    T.gemm(weights, dout, dv)
                for i, j in T.Parallel(block_N, block_M):
                    dscore = scores[i, j] * (dweights[i, j] - of_rows[place_of(j, 2)])
                    dscores[i, j] = dscore if within(sequence.own, left + i) & within(sequence.other, top + j) else 0
                    if is_late:
                        weights[i, j] = scores[i, j]
                if has_whole_rows:
                    T.copy(dscores, dscores_shared)
                if is_late:
                    T.gemm(weights, dout, dv)
                T.gemm(dscores_shared, k, dq, transpose_A=True, clear_accum=True)
                T.gemm(dscores, q, dk)
                for i, j in T.Parallel(block_M, block_D):
                    if within(sequence.other, top + i):
                        T.atomic_add(Sum[b, h, top // block_M, j // 8, i, j % 8], dq[i, j])
            for i, j in T.Parallel(block_N, block_D):
                if within(sequence.own, left + i):
                    dV[b, run, left + i, j] = dv[i, j]
            for i, j in T.Parallel(block_N, block_D):
                if within(sequence.own, left + i):
                    dK[b, run, left + i, j] = dk[i, j] * scale

        with T.Kernel(T.ceildiv(kv_length, block_N), heads // fold, batch, threads=threads) as (x, run, b):
            sum_tile(x, run, b, Sequence())

        if sight.offsets:
            Spoilt = T.alloc_global((batch, heads // fold), "int32")
            with T.Kernel(heads // fold, batch, threads=256, name="find_spoilt") as (run, b):
                count = T.alloc_var("int32")
                count_spoilt(count, dK, b, run, block_N)
                count_spoilt(count, dV, b, run, block_N)
                for h, x, j in T.Parallel(fold, tiles, block_D):
                    count += T.int32(not T.isfinite(Sum[b, run * fold + h, x, j // 8, 0, j % 8]))
                Spoilt[b, run] = count
                if count > 0:
                    for h, x in T.grid(fold, tiles):
                        T.clear(Sum[b, run * fold + h, x, :, :, :])
            walk_apart(walk, Spoilt, threads, sum_tile)

        with T.Kernel(tiles, heads, batch, threads=threads, name="round_sums") as (x, h, b):
            for i, j in T.Parallel(block_M, block_D):
                dQ[b, h, x * block_M + i, j] = Sum[b, h, x, j // 8, i, j % 8] * scale
        return dQ, dK, dV

    return attention_gradients
