"""The gradient of a softmax over rows, from its result."""

import tegula
import tegula.language as T


def softmax_backward(width, block_rows=1, block_width=None, threads=256, dtype="float16"):
    """A row longer than `block_width` is read twice, in pieces."""
    matrix = T.Tensor((T.dynamic("rows"), width), dtype)
    shape = (block_rows, block_width or width)
    pieces = tegula.cdiv(width, shape[1])

    @T.prim_func
    def softmax_gradient(Y: matrix, dY: matrix, dX: matrix):
        with T.Kernel(T.ceildiv(Y.shape[0], block_rows), threads=threads) as block:
            y, dy = T.alloc_fragment(shape, dtype), T.alloc_fragment(shape, dtype)
            terms, mean = T.alloc_fragment(shape, "float32"), T.alloc_fragment((block_rows,), "float32")
            top = block * block_rows
            T.clear(mean)
            for piece in T.serial(pieces):
                T.copy(Y[top, piece * shape[1]], y)
                T.copy(dY[top, piece * shape[1]], dy)
                for i, j in T.Parallel(*shape):
                    terms[i, j] = T.float32(y[i, j]) * dy[i, j]
                T.reduce_sum(terms, mean, clear=False)
            for piece in T.serial(pieces):
                if pieces > 1:
                    T.copy(Y[top, piece * shape[1]], y)
                    T.copy(dY[top, piece * shape[1]], dy)
                for i, j in T.Parallel(*shape):
                    dX[top + i, piece * shape[1] + j] = y[i, j] * (dy[i, j] - mean[i])

    return softmax_gradient
