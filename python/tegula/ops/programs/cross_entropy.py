"""Cross-entropy from logits, and its gradient. Each reads the logits once, and neither stores the probabilities."""

import math

import tegula
import tegula.language as T


def cross_entropy(width, block_rows, block_width, threads, *, reduction, ignored, dtype, index_dtype):
    """Gives the loss, each row's peak and the logarithm of its sum under that, and how many rows count."""
    rows = T.dynamic("rows")

    @T.prim_func
    def losses(X: T.Tensor((rows, width), dtype), Labels: T.Tensor((rows,), index_dtype)):
        Loss = T.empty((rows,) if reduction == "none" else (1,), "float32")
        Sums, Count = T.empty((rows, 2), "float32"), T.empty((1,), "float32")
        Each = Loss if reduction == "none" else T.alloc_global((rows,), "float32")

        with T.Kernel(T.ceildiv(rows, block_rows), threads=threads) as block:
            x = T.alloc_fragment((block_rows, block_width), "float32")
            peak, before, total = (T.alloc_fragment((block_rows,), "float32") for _ in range(3))
            top = block * block_rows
            T.fill(peak, T.min_value("float32"))
            T.clear(total)
            for piece in T.serial(tegula.cdiv(width, block_width)):
                left = piece * block_width
                for i, j in T.Parallel(block_rows, block_width):
                    x[i, j] = X[top + i, left + j]
                for i, j in T.Parallel(block_rows, block_width):
                    x[i, j] = x[i, j] if left + j < width else -math.inf
                T.copy(peak, before)
                T.reduce_max(x, peak, clear=False)
                for i, j in T.Parallel(block_rows, block_width):
                    x[i, j] = T.exp(x[i, j] - peak[i])
                for i in T.Parallel(block_rows):
                    total[i] *= T.exp(before[i] - peak[i])
                T.reduce_sum(x, total, clear=False)
            for i in T.Parallel(block_rows):
                label = Labels[top + i]
                assert label == ignored or 0 <= label < width, "a label is no class, and is not `ignore_index`"
                Each[top + i] = 0 if label == ignored else peak[i] - X[top + i, label] + T.log(total[i])
                Sums[top + i, 0] = peak[i]
                Sums[top + i, 1] = T.log(total[i])

        with T.Kernel(1, threads=256, name="sum_losses"):
            terms, totals = T.alloc_fragment((2, 2048), "float32"), T.alloc_fragment((2,), "float32")
            T.clear(terms)
            for piece in T.serial(T.ceildiv(rows, 2048) if reduction != "none" else 0):
                for i, j in T.Parallel(2, 2048):
                    row = piece * 2048 + j
                    terms[i, j] += Each[row] if i == 0 else T.float32(row < rows and Labels[row] != ignored)
            T.reduce_sum(terms, totals)
            Count[0] = totals[1] if reduction == "mean" else 1
            if reduction != "none":
                Loss[0] = totals[0] / totals[1] if reduction == "mean" else totals[0]
        return Loss, Sums, Count

    return losses


def cross_entropy_backward(width, block_rows, block_width, threads, *, reduction, ignored, dtype, index_dtype):
    rows = T.dynamic("rows")
    matrix = T.Tensor((rows, width), dtype)

    @T.prim_func
    def loss_gradient(
        X: matrix, Labels: T.Tensor((rows,), index_dtype), Sums: T.Tensor((rows, 2), "float32"),
        Count: T.Tensor((1,), "float32"), dLoss: T.Tensor((rows,) if reduction == "none" else (1,), "float32"),
        dX: matrix,
    ):  # fmt: skip
        with T.Kernel(T.ceildiv(width, block_width), T.ceildiv(rows, block_rows), threads=threads) as (piece, block):
            x = T.alloc_fragment((block_rows, block_width), dtype)
            top, left = block * block_rows, piece * block_width
            T.copy(X[top, left], x)
            for i, j in T.Parallel(block_rows, block_width):
                label = Labels[top + i]
                chance = T.exp(x[i, j] - Sums[top + i, 0] - Sums[top + i, 1])
                factor = dLoss[top + i if reduction == "none" else 0] / Count[0]
                x[i, j] = T.where(
                    label == ignored, 0.0, (chance - 1 if left + j == T.int32(label) else chance) * factor
                )
            T.copy(x, dX[top, left])

    return loss_gradient
