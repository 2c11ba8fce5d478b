"""An fp8 GEMM with a scale for each 128 elements of a row of A, and for each 128 x 128 block of B."""

import tegula.language as T

GROUP = 128


def matmul_scaled(
    N, K, block_M=128, block_N=256, stages=4, threads=256, *, operands=("float8_e4m3fn",) * 2, dtype="bfloat16",
    scales_by_columns=True,
):  # fmt: skip
    """B is stored (N, K). `scales_by_columns` says that the scales of A are stored (K / 128, M), which is quicker."""
    M, steps = T.dynamic("M"), T.ceildiv(K, GROUP)
    width = min(block_N, GROUP)
    pieces = list(range(block_N // width))
    strides = T.dynamic("stride_0, stride_1, stride_2")

    @T.prim_func
    def scaled_gemm(
        A: T.Tensor((M, K), operands[0]),
        B: T.Tensor((N, K), operands[1]),
        ScaleA: T.StridedTensor((steps, M), (strides[0], 1) if scales_by_columns else (1, steps), "float32"),
        ScaleB: T.StridedTensor((steps, T.ceildiv(N, GROUP)), strides[1:], "float32"),
        C: T.Tensor((M, N), dtype),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (x, y):
            a = T.alloc_shared((block_M, GROUP), operands[0])
            b = T.alloc_shared((block_N, GROUP), operands[1])
            of_rows = T.alloc_shared((block_M,), "float32")
            of_pieces = T.alloc_shared((len(pieces), steps), "float32")
            scales = T.alloc_fragment((block_M,), "float32")
            part = T.alloc_fragment((block_M, width), "float32")
            sums = [T.alloc_fragment((block_M, width), "float32") for _ in pieces]
            top, left = y * block_M, x * block_N

            for piece, k in T.Parallel(len(pieces), steps):
                of_pieces[piece, k] = ScaleB[k, left // GROUP + piece]
            for c in sums:
                T.clear(c)
            for k in T.Pipelined(steps, num_stages=stages):
                T.copy(A[top, k * GROUP], a)
                T.copy(B[left, k * GROUP], b)
                T.copy(ScaleA[k, top], of_rows)
                for piece in pieces:
                    for i in T.Parallel(block_M):
                        scales[i] = of_rows[i] * of_pieces[piece, k]
                    T.gemm(a, b[piece * width : (piece + 1) * width, :], part, transpose_B=True, clear_accum=True)
                    for i, j in T.Parallel(block_M, width):
                        sums[piece][i, j] += part[i, j] * scales[i]
            for piece in pieces:
                T.copy(sums[piece], C[top, left + piece * width])

    return scaled_gemm
