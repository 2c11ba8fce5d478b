"""The gradients of masked_attention.py. Each block owns a tile of keys, and walks over the queries that see them."""

import math

import tegula.language as T
from tegula.ops.programs.masks import Walk

LOG2E = math.log2(math.e)


def attention_backward(
    heads, kv_heads, dim, sight, block_M=64, block_N=128, stages=2, threads=256, block_D=None, *, fold=None,
    scale=None, through_log_total=False, dtype="float16", tensor=T.Tensor,
):  # fmt: skip
    """A block takes `block_N` keys and `fold` query heads, so dK and dV have a head for each such run of those.

    By default that is all that share a key head, and 1 if their masks differ. Fewer make more blocks, and leave a
    sum to the caller.
    """
    batch, length, kv_length = T.dynamic("batch, length, kv_length")
    queries, keys = (batch, heads, length, dim), (batch, kv_heads, kv_length, dim)
    offsets, tables = sight.parameters()
    block_D, scale = block_D or dim, scale or dim**-0.5
    fold = 1 if sight.masks_heads else fold or heads // kv_heads
    rows = T.Tensor(queries[:3], "float32")
    has_whole_rows = block_N >= 16 * (threads // 32)  # Only then can a warp's scores stay in its registers.
    is_late = block_M > 64 and not sight.score  # So many scores leave no registers for dV until they are spent.

    @T.prim_func
    def attention_gradients(
        Q: tensor(queries, dtype), K: tensor(keys, dtype), V: tensor(keys, dtype), Out: tensor(queries, dtype),
        LogTotal: rows, dOut: tensor(queries, dtype), dLogTotal: rows, Offsets: offsets, KeyOffsets: offsets,
        A: tables[0], B: tables[1], C: tables[2], D: tables[3],
    ):  # fmt: skip
        dQ = T.empty(queries, dtype)
        dK, dV = (T.empty((batch, heads // fold, kv_length, dim), dtype) for _ in range(2))
        tiles = T.ceildiv(length, block_M)
        # Each tile of dQ is summed in strips of eight columns, in which what a warp adds at once lies together.
        Sum = T.alloc_global((batch, heads, tiles, T.ceildiv(block_D, 8), block_M, 8), "float32")
        Rows = T.alloc_global((batch, heads, 2, tiles * block_M), "float32")  # Whole tiles, so that all are aligned.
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
                log_total = LogTotal[b, h, top + i]
                Rows[b, h, 0, top + i] = (
                    math.inf if log_total == -math.inf else log_total * (1 if sight.score else LOG2E)
                )
                Rows[b, h, 1, top + i] = means[i] - dLogTotal[b, h, top + i] if through_log_total else means[i]

        with T.Kernel(T.ceildiv(kv_length, block_N), heads // fold, batch, threads=threads) as (x, run, b):
            k, v = T.alloc_shared((block_N, block_D), dtype), T.alloc_shared((block_N, block_D), dtype)
            q, dout = T.alloc_shared((block_M, block_D), dtype), T.alloc_shared((block_M, block_D), dtype)
            of_rows = T.alloc_shared((2, block_M), "float32")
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
                    if sight.score:
                        score, slope = sight.score(walk.tables, scores[i, j] * scale, b, h, top + j, left + i)
                        exponent = (score - of_rows[0, j]) * LOG2E
                    else:
                        exponent = scores[i, j] * (scale * LOG2E) - of_rows[0, j]
                    weight = T.exp2(T.min(exponent, 0))  # A huge score may round up further than it did going forward.
                    seen = walk.sees(b, h, left + i, top + j) if hides else True
                    if not is_late:
                        weights[i, j] = T.where(seen, weight, 0.0)
                    scores[i, j] = T.where(seen, weight * slope if sight.score else weight, 0.0)

            T.copy(K[b, kv_head, left, 0], k)
            T.copy(V[b, kv_head, left, 0], v)
            T.clear(dk)
            T.clear(dv)
            first, stop = walk.steps(b, run, x)
            for step in T.Pipelined(first * fold, stop * fold, num_stages=stages):
                h, (top, is_cut) = run * fold + step % fold, walk.visit(b, run, x, step // fold)
                T.copy(Q[b, h, top, 0], q)
                T.copy(dOut[b, h, top, 0], dout)
                T.copy(Rows[b, h, 0, top], of_rows)
                T.gemm(k, q, scores, transpose_B=True, clear_accum=True)
                T.gemm(v, dout, dweights, transpose_B=True, clear_accum=True)
                if is_cut:
                    weigh(h, top, True)
                else:
                    weigh(h, top, False)
                if not is_late:
                    T.gemm(weights, dout, dv)
                for i, j in T.Parallel(block_N, block_M):
                    dscores[i, j] = scores[i, j] * (dweights[i, j] - of_rows[1, j])
                    if is_late:
                        weights[i, j] = scores[i, j]
                if has_whole_rows:
                    T.copy(dscores, dscores_shared)
                if is_late:
                    T.gemm(weights, dout, dv)
                T.gemm(dscores_shared, k, dq, transpose_A=True, clear_accum=True)
                T.gemm(dscores, q, dk)
                for i, j in T.Parallel(block_M, block_D):
                    T.atomic_add(Sum[b, h, top // block_M, j // 8, i, j % 8], dq[i, j])
            T.copy(dv, dV[b, run, left, 0])
            for i, j in T.Parallel(block_N, block_D):
                dK[b, run, left + i, j] = dk[i, j] * scale

        with T.Kernel(tiles, heads, batch, threads=threads, name="round_sums") as (x, h, b):
            for i, j in T.Parallel(block_M, block_D):
                dQ[b, h, x * block_M + i, j] = Sum[b, h, x, j // 8, i, j % 8] * scale
        return dQ, dK, dV

    return attention_gradients
