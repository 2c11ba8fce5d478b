"""RMS normalisation, a few rows for each block, with the number of rows read at the call."""

import tegula
import tegula.language as T


def rms_norm(
    width,
    threads=256,
    epsilon=1e-6,
    *,
    block_rows=1,
    block_width=None,
    dtype="float16",
    gain_dtype=None,
    residual=False,
):
    """A row longer than `block_width` is read twice, in pieces. One that fits stays in registers.

    With `residual`, the program normalises the sum of two matrices, and gives that sum too.
    """
    matrix = T.Tensor((T.dynamic("rows"), width), dtype)
    block_width = block_width or width
    pieces = tegula.cdiv(width, block_width)
    gains = T.Tensor((width,), gain_dtype or dtype)

    @T.macro
    def load(X, Residual, x, top, left):
        T.copy(X[top, left], x)
        if residual:
            for i, j in T.Parallel(block_rows, block_width):
                x[i, j] = T.cast(x[i, j] + Residual[top + i, left + j], dtype)

    @T.macro
    def launch(X, Gain, Y, Residual=None, Sum=None):
        with T.Kernel(T.ceildiv(X.shape[0], block_rows), threads=threads) as block:
            x = T.alloc_fragment((block_rows, block_width), "float32")
            squares = T.alloc_fragment((block_rows, block_width), "float32")
            total = T.alloc_fragment((block_rows,), "float32")
            top = block * block_rows
            T.clear(total)
            for piece in T.serial(pieces):
                load(X, Residual, x, top, piece * block_width)
                for i, j in T.Parallel(block_rows, block_width):
                    squares[i, j] = x[i, j] * x[i, j]
                T.reduce_sum(squares, total, clear=False)
            for piece in T.serial(pieces):
                left = piece * block_width
                if pieces > 1:
                    load(X, Residual, x, top, left)
                if residual:
                    T.copy(x, Sum[top, left])
                for i, j in T.Parallel(block_rows, block_width):
                    Y[top + i, left + j] = x[i, j] * T.rsqrt(total[i] / width + epsilon) * Gain[left + j]

    if residual:

        @T.prim_func
        def add_and_normalise(X: matrix, Gain: gains, Residual: matrix):
            Y, Sum = T.empty(X.shape, dtype), T.empty(X.shape, dtype)
            launch(X, Gain, Y, Residual, Sum)
            return Y, Sum

        return add_and_normalise

    @T.prim_func
    def normalise(X: matrix, Gain: gains, Y: matrix):
        launch(X, Gain, Y)

    return normalise
