"""Softmax over rows, in the eager style: the function takes arrays and returns one."""

import numpy as np

import tegula
import tegula.language as T


@tegula.jit(pass_configs={"tl.enable_fast_math": True})
def softmax(X, block_rows=1, threads=256):
    rows, width = T.const("rows, width")
    X: T.Tensor((rows, width), "float16")
    Y = T.empty((rows, width), "float16")

    with T.Kernel(T.ceildiv(rows, block_rows), threads=threads) as block:
        x = T.alloc_fragment((block_rows, width), "float32")
        peak = T.alloc_fragment((block_rows,), "float32")
        total = T.alloc_fragment((block_rows,), "float32")
        T.copy(X[block * block_rows, 0], x)
        T.reduce_max(x, peak)
        for i, j in T.Parallel(block_rows, width):
            x[i, j] = T.exp(x[i, j] - peak[i])
        T.reduce_sum(x, total)
        for i, j in T.Parallel(block_rows, width):
            Y[block * block_rows + i, j] = x[i, j] / total[i]
    return Y


def main():
    x = (np.random.default_rng(0).standard_normal((10, 1000)) * 4).astype("float16")
    powers = np.exp(x.astype("float32"))
    np.testing.assert_allclose(softmax(x, block_rows=4), powers / powers.sum(axis=1, keepdims=True), 2e-3, 1e-6)
    print("Softmax matches NumPy.")


if __name__ == "__main__":
    main()
