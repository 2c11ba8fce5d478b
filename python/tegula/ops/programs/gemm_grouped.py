"""Grouped GEMMs, as in a mixture of experts: runs of rows of A, of any lengths, each meet a matrix of their own."""

import tegula.language as T

PANEL = 8  # This many tiles of rows run together, so that the cache holds what they share.


def matmul_grouped(
    groups, N, K, transpose_B, block_M=128, block_N=256, block_K=64, stages=4, threads=256, dtype="float16",
    index_dtype="int32",
):  # fmt: skip
    """Group g has the rows from `Ends[g - 1]` up to `Ends[g]`. Rows after the last group give zeros."""
    M, columns = T.dynamic("M"), T.ceildiv(N, block_N)
    most_tiles = M // block_M + groups  # Each group's last tile may be short.

    @T.prim_func
    def grouped_gemm(
        A: T.Tensor((M, K), dtype),
        B: T.Tensor((groups, N, K) if transpose_B else (groups, K, N), dtype),
        Ends: T.Tensor((groups,), index_dtype),
        C: T.Tensor((M, N), dtype),
    ):
        Tiles = T.alloc_global((most_tiles, 3), "int32")  # The group, first row and last row plus 1 of each.
        Count = T.alloc_global((1,), "int32")

        with T.Kernel(groups, threads=128, name="list_tiles") as g:
            first, end = rows_of(Ends, g, M)
            assert first <= Ends[g] <= M, "the groups' ends must rise, and stay within the rows"
            counts, total = T.alloc_fragment((groups,), "int32"), T.alloc_fragment((1,), "int32")
            for other in T.Parallel(groups):
                counts[other] = tiles_of(Ends, other, M, block_M) if other < g else 0
            T.reduce_sum(counts, total)
            before = total[0]
            for tile in T.serial(tiles_of(Ends, g, M, block_M)):
                Tiles[before + tile, 0] = g
                Tiles[before + tile, 1] = first + tile * block_M
                Tiles[before + tile, 2] = end
            if g == groups - 1:
                Count[0] = before + tiles_of(Ends, g, M, block_M)
            for row in T.serial(rows_of(Ends, groups - 1, M)[1] + g, M, groups):
                for left in T.serial(0, N, 1024):
                    T.clear(C[row, left : left + 1024])

        with T.Kernel(most_tiles * columns, threads=threads) as block:
            a = T.alloc_shared((block_M, block_K), dtype)
            b = T.alloc_shared((block_N, block_K) if transpose_B else (block_K, block_N), dtype)
            c = T.alloc_fragment((block_M, block_N), "float32")
            count = Count[0]
            if block < count * columns:
                panel, place = block // (PANEL * columns), block % (PANEL * columns)
                height = T.clamp(count - panel * PANEL, 1, PANEL)
                tile, left = panel * PANEL + place % height, place // height % columns * block_N
                g, top, end = Tiles[tile, 0], Tiles[tile, 1], Tiles[tile, 2]
                T.assume(top >= 0)
                T.assume(top < M)
                T.clear(c)
                for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                    T.copy(A[top, k * block_K], a)
                    T.copy(B[g, left, k * block_K] if transpose_B else B[g, k * block_K, left], b)
                    T.gemm(a, b, c, transpose_B=transpose_B)
                for i, j in T.Parallel(block_M, block_N):
                    if top + i < end:
                        C[top + i, left + j] = c[i, j]

    return grouped_gemm


def sum_groups(groups, K, N, block_M, block_N, block_K, stages, threads, dtype, index_dtype):
    """`A[rows].T @ B[rows]` for the rows of each group, which is the gradient of the matrices above."""
    M = T.dynamic("M")

    @T.prim_func
    def group_sums(
        A: T.Tensor((M, K), dtype),
        B: T.Tensor((M, N), dtype),
        Ends: T.Tensor((groups,), index_dtype),
        C: T.Tensor((groups, K, N), dtype),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(K, block_M), groups, threads=threads) as (x, y, g):
            a, last_a = T.alloc_shared((block_K, block_M), dtype), T.alloc_shared((block_K, block_M), dtype)
            b, last_b = T.alloc_shared((block_K, block_N), dtype), T.alloc_shared((block_K, block_N), dtype)
            c = T.alloc_fragment((block_M, block_N), "float32")
            first, end = rows_of(Ends, g, M)
            rest = end - T.max(end - first, 0) % block_K
            for Source, tile, left in [(A, last_a, y * block_M), (B, last_b, x * block_N)]:
                for i, j in T.Parallel(*tile.shape):
                    tile[i, j] = Source[rest + i, left + j] if rest + i < end else 0
            T.gemm(last_a, last_b, c, transpose_A=True, clear_accum=True)
            for k in T.Pipelined((end - first) // block_K, num_stages=stages):
                T.copy(A[first + k * block_K, y * block_M], a)
                T.copy(B[first + k * block_K, x * block_N], b)
                T.gemm(a, b, c, transpose_A=True)
            T.copy(c, C[g, y * block_M, x * block_N])

    return group_sums


def rows_of(Ends, g, M):
    return T.int32(T.where(g > 0, T.clamp(Ends[T.max(g - 1, 0)], 0, M), 0)), T.int32(T.clamp(Ends[g], 0, M))


def tiles_of(Ends, g, M, block_M):
    first, end = rows_of(Ends, g, M)
    return T.ceildiv(T.max(end - first, 0), block_M)
