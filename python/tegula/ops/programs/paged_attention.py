"""Decoding from a paged cache. The tiles of all sequences are laid end to end, and each block takes an equal share.

The keys are the rows of each product and the few queries its columns, so that the matrix unit wastes little.
"""

import math

import tegula.language as T

LOG2E = math.log2(math.e)
LEAST_SHARE = 2  # In tiles. Shorter shares would only lengthen the merge.


def paged_attention(
    heads, kv_heads, dim, page, blocks, block_M=8, block_N=64, stages=2, threads=128, step=16, *, value_dim=None,
    window=None, dtype="float16", cache_dtype=None, index_dtypes=("int32", "int32"), tensor=T.Tensor,
):  # fmt: skip
    """The queries are the last positions of their sequences, and see no later key. About `blocks` blocks run.

    With a `value_dim`, the values are the first columns of the keys, as in latent attention, and V may be None.
    """
    batch, length, pages, most_pages = T.dynamic("batch, length, pages, most_pages")
    group, out_dim, cache_dtype = heads // kv_heads, value_dim or dim, cache_dtype or dtype
    block_D, block_V = T.align_up(dim, step), T.align_up(out_dim, step)
    cache = (pages, page, kv_heads, dim)
    converts = cache_dtype != dtype
    operand = "float16" if converts else dtype  # 8-bit floats become this in the fewest instructions.

    @T.macro
    def load(Cache, tile, Table, b, h, start, first, oldest):
        if page % block_N == 0:
            top = first % page + start - first
            T.copy(Cache[Table[b, first // page], top : top + block_N, h, 0 : tile.shape[1]], tile)
        else:
            for i, j in T.Parallel(*tile.shape):
                at = T.max(start + i, T.max(first, oldest) if window else first)
                tile[i, j] = Cache[Table[b, at // page], at % page, h, j]

    @T.prim_func
    def decode_pages(
        Q: tensor((batch, heads, length, dim), dtype), K: tensor(cache, cache_dtype), V: tensor(cache, cache_dtype),
        Table: T.Tensor((batch, most_pages), index_dtypes[0]), Lengths: T.Tensor((batch,), index_dtypes[1]),
        scale: T.float32, value_scale: T.float32,
    ):  # fmt: skip
        Out, LogTotal = T.empty((batch, heads, length, out_dim), dtype), T.empty((batch, heads, length), "float32")
        runs = T.ceildiv(group * length, block_M)
        workers = T.max(blocks // T.max(kv_heads * runs, 1), 1)
        # A worker's result for sequence b is part `worker + b`, which no other pair has.
        Parts = T.alloc_global((workers + batch, kv_heads, runs * block_M, out_dim), "float32")
        Peaks, Totals = (T.alloc_global((workers + batch, kv_heads, runs * block_M), "float32") for _ in range(2))
        Owners = T.alloc_global((batch, 2), "int32")

        def keys_of(b):
            """The span that some query sees. The pages outside it may be another sequence's."""
            end = T.clamp(T.int32(Lengths[b]), 0, most_pages * page)
            return T.max(end - length + 1 - window, 0) if window else 0, end

        def tiles_of(b):
            oldest, end = keys_of(b)
            return oldest // block_N, T.ceildiv(end, block_N)

        def count_of(b):
            low, high = tiles_of(b)
            return high - low

        with T.Kernel(kv_heads, runs, workers, threads=threads) as (h, run, worker):
            q = T.alloc_shared((block_M, block_D), operand)
            k = T.alloc_shared((block_N, block_D), cache_dtype)
            v = k if value_dim else T.alloc_shared((block_N, block_V), cache_dtype)
            weights = T.alloc_shared((block_M, block_N), operand)
            keys = T.alloc_fragment((block_N, block_D), operand) if converts else k
            values = T.alloc_shared((block_N, block_V), operand) if converts else v
            queries = T.alloc_fragment((block_M, block_D), "float32")
            scores, sums = (T.alloc_fragment((block_N, block_M), "float32") for _ in range(2))
            out = T.alloc_fragment((block_V, block_M), "float32")
            size, peak, shrink, total = (T.alloc_fragment((block_M,), "float32") for _ in range(4))
            top = run * block_M

            tiles, before, passed, lowest, highest = (T.alloc_var("int32") for _ in range(5))
            for b in T.serial(batch):
                tiles += count_of(b)
            share = T.max(T.ceildiv(tiles, workers), LEAST_SHARE)
            for b in T.serial(batch):  # Finds the sequences that this worker has a part of.
                highest += T.int32(before < (worker + 1) * share)
                before += count_of(b)
                lowest += T.int32(before <= worker * share)
                passed = T.where(before <= worker * share, before, passed)
            for b in T.serial(lowest, highest):
                (low, high), oldest = tiles_of(b), keys_of(b)[0]
                end, ahead = T.int32(Lengths[b]), passed - worker * share
                passed += high - low
                begin, stop = low + T.max(-ahead, 0), T.min(low + share - ahead, high)
                if begin < stop:
                    if h + run == 0:
                        if begin == low:
                            Owners[b, 0] = worker
                        if stop == high:
                            Owners[b, 1] = worker + 1
                    for i, j in T.Parallel(block_M, block_D):
                        queries[i, j] = Q[b, h * group + (top + i) % group, (top + i) // group, j]
                    if converts:  # bfloat16 has more range than float16, so each query is brought to one size.
                        T.reduce_absmax(queries, size)
                    for i, j in T.Parallel(block_M, block_D):
                        q[i, j] = queries[i, j] * T.exp2(8 - power(size[i])) if converts else queries[i, j]
                    factors = T.alloc_fragment((block_M,), "float32")
                    for j in T.Parallel(block_M):
                        factors[j] = scale * LOG2E * (T.exp2(power(size[j]) - 8) if converts else 1)
                    T.clear(out)
                    T.clear(sums)
                    T.fill(peak, T.min_value("float32"))  # Finite, so that a tile that is all hidden adds nothing.
                    for t in T.Pipelined(begin, stop, num_stages=stages):
                        # The last tile moves back to end with the sequence, since the rest of its page may hold NaN.
                        first = t * block_N
                        start = T.min(first, end - block_N)
                        load(K, k, Table, b, h, start, first, oldest)
                        if not value_dim:
                            load(V, v, Table, b, h, start, first, oldest)
                        if converts:
                            T.copy(k, keys)
                            T.copy(v[:, :block_V], values)
                        T.gemm(keys, q, scores, transpose_B=True, clear_accum=True)
                        for i, j in T.Parallel(block_N, block_M):
                            distance = end - length + (top + j) // group - (start + i)
                            seen = (start + i >= first) & (distance >= 0) & (distance < window if window else True)
                            scores[i, j] = T.where(seen, scores[i, j] * factors[j], -math.inf)
                        T.copy(peak, shrink)
                        T.reduce_max(scores, peak, dim=0, clear=False)
                        for j in T.Parallel(block_M):
                            shrink[j] = T.exp2(shrink[j] - peak[j])
                        for i, j in T.Parallel(block_N, block_M):
                            weight = T.exp2(scores[i, j] - peak[j])
                            sums[i, j] = sums[i, j] * shrink[j] + weight
                            weights[j, i] = weight
                        for i, j in T.Parallel(block_V, block_M):
                            out[i, j] *= shrink[j]
                        T.gemm(values[:, :block_V], weights, out, transpose_A=True, transpose_B=True)
                    T.reduce_sum(sums, total, dim=0)
                    for i, j in T.Parallel(block_V, block_M):
                        Parts[worker + b, h, top + j, i] = out[i, j]
                    T.copy(peak, Peaks[worker + b, h, top])
                    T.copy(total, Totals[worker + b, h, top])

        with T.Kernel(heads, length, batch, threads=128, name="merge_parts") as (head, position, b):
            assert 0 <= Lengths[b] <= most_pages * page, "a length is negative, or more than its pages hold"
            oldest, end = keys_of(b)
            checked = oldest // page + head  # The heads take turns.
            for i in T.Parallel(T.max(T.ceildiv(T.ceildiv(end, page) - checked, heads), 0)):
                assert 0 <= Table[b, checked + i * heads] < pages, "the page table names a page that the cache lacks"
            h, row = head // group, position * group + head % group
            begin, stop = (T.where(count_of(b) > 0, Owners[b, side] + b, 0) for side in range(2))
            for j in T.Parallel(out_dim):
                highest = T.alloc_var("float32", init=T.min_value("float32"))
                merged, weight = T.alloc_var("float32"), T.alloc_var("float32")
                for part in T.serial(begin, stop):
                    old = +highest
                    highest = T.max(old, Peaks[part, h, row])
                    kept, added = T.exp2(old - highest), T.exp2(Peaks[part, h, row] - highest)
                    merged = merged * kept + added * Parts[part, h, row, j]
                    weight = weight * kept + added * Totals[part, h, row]
                Out[b, head, position, j] = 0 if weight == 0 else merged / weight * value_scale
                if j == 0:
                    LogTotal[b, head, position] = highest / LOG2E + T.log(weight)
        return Out, LogTotal

    return decode_pages


def power(size):
    """The exponent of a power of two near `size`, kept where its reciprocal is a normal number too."""
    return T.clamp(T.ceil(T.log2(size)), -100.0, 128.0)
