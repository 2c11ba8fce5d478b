"""Flash attention, forward: causal or not, with grouped key and value heads."""

import math

import tegula.language as T


def attention(
    batch,
    heads,
    kv_heads,
    length,
    dim,
    causal,
    block_M=128,
    block_N=128,
    stages=2,
    threads=256,
    *,
    block_D=None,
    kv_length=None,
    scale=None,
    dtype="float16",
    tensor=T.Tensor,
):
    """The queries are the last `length` of `kv_length` positions. `tensor` makes the inputs' types."""
    scale = math.log2(math.e) * (scale or dim**-0.5)  # Scores are kept in base 2.
    round_scale = 2.0 ** round(math.log2(scale))
    earlier, kv_length = (0, length) if kv_length is None else (kv_length - length, kv_length)
    queries, keys = (batch, heads, length, dim), (batch, kv_heads, kv_length, dim)
    block_D = block_D or dim  # It may be more, since reads past a tensor's edge give zero.

    @T.prim_func
    def forward(
        Q: tensor(queries, dtype), K: tensor(keys, dtype), V: tensor(keys, dtype), Out: T.Tensor(queries, dtype)
    ):
        with T.Kernel(T.ceildiv(length, block_M), heads, batch, threads=threads) as (x, h, b):
            q = T.alloc_shared((block_M, block_D), dtype)
            k = T.alloc_shared((block_N, block_D), dtype)
            v = T.alloc_shared((block_N, block_D), dtype)
            scores = T.alloc_fragment((block_M, block_N), "float32")
            weights = T.alloc_fragment((block_M, block_N), dtype)
            out = T.alloc_fragment((block_M, block_D), "float32")
            peak = T.alloc_fragment((block_M,), "float32")
            shrink = T.alloc_fragment((block_M,), "float32")
            total = T.alloc_fragment((block_M,), "float32")
            top = x * block_M
            reach = earlier + top + block_M if causal else kv_length
            kv_head = h // (heads // kv_heads)

            T.copy(Q[b, h, top, 0], q)
            T.clear(out)
            T.clear(total)
            T.fill(peak, -T.infinity("float32"))
            for t in T.Pipelined(T.ceildiv(reach, block_N), num_stages=stages):
                T.copy(K[b, kv_head, t * block_N, 0], k)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(block_M, block_N):
                    visible = t * block_N + j <= (earlier + top + i if causal else kv_length - 1)
                    scores[i, j] = scores[i, j] if visible else -T.infinity("float32")

                # The online softmax: what was summed under the old maximum shrinks to fit the new one.
                T.copy(peak, shrink)
                T.reduce_max(scores, peak, clear=False)
                for i in T.Parallel(block_M):
                    shrink[i] = T.exp2((shrink[i] - peak[i]) * scale)
                    total[i] *= shrink[i]
                for i, j in T.Parallel(block_M, block_N):
                    # This is one fused operation, which leaves the rounding error of the second product in the
                    # exponent. Where that could be large, the scores' own error is too, and an exact factor serves.
                    factor = scale if T.abs(peak[i]) < 2**24 / scale else round_scale
                    scores[i, j] = T.exp2(scores[i, j] * factor - peak[i] * factor)
                T.reduce_sum(scores, total, clear=False)
                for i, j in T.Parallel(block_M, block_D):
                    out[i, j] *= shrink[i]

                T.copy(scores, weights)
                T.copy(V[b, kv_head, t * block_N, 0], v)
                T.gemm(weights, v, out)
            for i, j in T.Parallel(block_M, block_D):
                Out[b, h, top + i, j] = out[i, j] / total[i]

    return forward
