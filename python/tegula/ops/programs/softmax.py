"""Softmax over rows, in the eager style: the function takes arrays and returns one."""

import tegula
import tegula.language as T


@tegula.jit(pass_configs={"tl.enable_fast_math": True})
def softmax(X, block_rows=1, threads=256, block_width=None, dtype="float16", rows=None, any_width=False):
    """A row longer than `block_width` is read twice, in pieces.

    Without `rows`, one kernel serves any number of them. With `any_width` and a `block_width`, it serves any width.
    """
    width = T.dynamic("width") if any_width else T.const("width")
    height = T.dynamic("rows") if rows is None else rows
    X: T.Tensor((height, width), dtype)
    Y = T.empty((height, width), dtype)
    columns = block_width or width
    pieces = tegula.cdiv(width, columns)

    with T.Kernel(T.ceildiv(height, block_rows), threads=threads) as block:
        x = T.alloc_fragment((block_rows, columns), "float32")
        peak = T.alloc_fragment((block_rows,), "float32")
        before = T.alloc_fragment((block_rows,), "float32")
        total = T.alloc_fragment((block_rows,), "float32")
        top = block * block_rows
        T.fill(peak, T.min_value("float32"))  # Finite, so that a piece that is all masked adds nothing.
        T.clear(total)
        for piece in T.serial(pieces):
            T.copy(X[top, piece * columns], x)
            for i, j in T.Parallel(block_rows, columns):
                x[i, j] = x[i, j] if piece * columns + j < width else -T.infinity("float32")
            T.copy(peak, before)
            T.reduce_max(x, peak, clear=False)
            for i in T.Parallel(block_rows):
                total[i] *= T.exp(before[i] - peak[i])
            for i, j in T.Parallel(block_rows, columns):
                x[i, j] = T.exp(x[i, j] - peak[i])
            T.reduce_sum(x, total, clear=False)
        for piece in T.serial(pieces):
            if pieces > 1:
                T.copy(X[top, piece * columns], x)
            for i, j in T.Parallel(block_rows, columns):
                power = x[i, j] if pieces == 1 else T.exp(x[i, j] - peak[i])
                Y[top + i, piece * columns + j] = power / total[i]
    return Y
