"""The gradients of rms_norm.py. Each block takes a share of the rows, and keeps its part of the gain's gradient."""

import tegula
import tegula.language as T


def rms_norm_backward(
    width, blocks, block_rows=1, block_width=None, threads=256, stages=3, *, epsilon=1e-6, dtype="float16",
    gain_dtype=None, residual=False,
):  # fmt: skip
    """With `residual`, X is the sum that was normalised, and its own gradient dSum is added to dX."""
    rows, block_width = T.dynamic("rows"), block_width or width
    matrix, gains = T.Tensor((rows, width), dtype), T.Tensor((width,), gain_dtype or dtype)
    shape, pieces = (block_rows, block_width), tegula.cdiv(width, block_width)
    is_whole = isinstance(pieces, int) and pieces == 1

    @T.macro
    def add_up(x, dy, gain, squares, products):
        terms = T.alloc_fragment(shape, "float32")
        for i, j in T.Parallel(*shape):
            terms[i, j] = T.float32(x[i, j]) * x[i, j]
        T.reduce_sum(terms, squares, clear=is_whole)
        for i, j in T.Parallel(*shape):
            terms[i, j] = T.float32(dy[i, j]) * gain[j] * x[i, j]
        T.reduce_sum(terms, products, clear=is_whole)

    @T.prim_func
    def norm_gradients(X: matrix, Gain: gains, dY: matrix, dSum: matrix):
        dX, dGain = T.empty((rows, width), dtype), T.empty((width,), gain_dtype or dtype)
        tiles = T.ceildiv(rows, block_rows)
        shares = T.clamp(tiles, 1, T.ceildiv(blocks, pieces))
        Parts = T.alloc_global((shares * block_rows, width), "float32")

        if not is_whole:  # A long row needs a pass of its own for its two sums.
            Sums = T.alloc_global((2, rows), "float32")
            with T.Kernel(tiles, threads=threads, name="sum_rows") as tile:
                x, dy = T.alloc_fragment(shape, dtype), T.alloc_fragment(shape, dtype)
                gain = T.alloc_fragment((block_width,), "float32")
                squares, products = (T.alloc_fragment((block_rows,), "float32") for _ in range(2))
                T.clear(squares)
                T.clear(products)
                for piece in T.serial(pieces):
                    T.copy(X[tile * block_rows, piece * block_width], x)
                    T.copy(dY[tile * block_rows, piece * block_width], dy)
                    T.copy(Gain[piece * block_width], gain)
                    add_up(x, dy, gain, squares, products)
                T.copy(squares, Sums[0, tile * block_rows])
                T.copy(products, Sums[1, tile * block_rows])

        with T.Kernel(shares, pieces, threads=threads) as (share, piece):
            x, dy, dsum = ((T.alloc_shared if stages else T.alloc_fragment)(shape, dtype) for _ in range(3))
            gain, dgain = T.alloc_fragment((block_width,), "float32"), T.alloc_fragment(shape, "float32")
            squares, products = (T.alloc_fragment((block_rows,), "float32") for _ in range(2))
            left = piece * block_width
            T.copy(Gain[left], gain)
            T.clear(dgain)
            for step in T.Pipelined(T.ceildiv(tiles, shares), num_stages=stages):
                top = (step * shares + share) * block_rows
                T.copy(X[top, left], x)
                T.copy(dY[top, left], dy)
                if residual:
                    T.copy(dSum[top, left], dsum)
                if is_whole:
                    add_up(x, dy, gain, squares, products)
                else:
                    T.copy(Sums[0, top], squares)
                    T.copy(Sums[1, top], products)
                for i, j in T.Parallel(*shape):
                    factor = T.rsqrt(squares[i] / width + epsilon) if top + i < rows else 0
                    unit = x[i, j] * factor
                    dgain[i, j] += dy[i, j] * unit
                    change = factor * (dy[i, j] * gain[j] - unit * (products[i] * factor / width))
                    dX[top + i, left + j] = change + dsum[i, j] if residual else change
            T.copy(dgain, Parts[share * block_rows, left])

        with T.Kernel(T.ceildiv(width, 32), threads=256, name="sum_parts") as column:
            sums, total = T.alloc_fragment((256, 32), "float32"), T.alloc_fragment((32,), "float32")
            T.clear(sums)
            for step in T.serial(T.ceildiv(shares * block_rows, 256)):
                for i, j in T.Parallel(256, 32):
                    sums[i, j] += Parts[step * 256 + i, column * 32 + j]
            T.reduce_sum(sums, total, dim=0)
            T.copy(total, dGain[column * 32])
        return dX, dGain

    return norm_gradients
