"""RMS normalisation, one row for each block, with the number of rows read at the call."""

import numpy as np

import tegula
import tegula.language as T


def rms_norm(width, threads=256, epsilon=1e-6):
    matrix = T.Tensor((T.dynamic("rows"), width), "float16")

    @T.prim_func
    def normalise(X: matrix, Gain: T.Tensor((width,), "float16"), Y: matrix):
        with T.Kernel(X.shape[0], threads=threads) as row:
            x = T.alloc_fragment((width,), "float32")
            squares = T.alloc_fragment((width,), "float32")
            total = T.alloc_fragment((1,), "float32")
            T.copy(X[row, :], x)
            for j in T.Parallel(width):
                squares[j] = x[j] * x[j]
            T.reduce_sum(squares, total)
            for j in T.Parallel(width):
                Y[row, j] = x[j] * T.rsqrt(total[0] / width + epsilon) * Gain[j]

    return normalise


def main():
    rng = np.random.default_rng(0)
    x, gain = rng.standard_normal((7, 3000)).astype("float16"), rng.standard_normal(3000).astype("float16")
    expected = x / np.sqrt(np.mean(x.astype("float32") ** 2, axis=1, keepdims=True) + 1e-6) * gain
    np.testing.assert_allclose(tegula.compile(rms_norm(3000), out_idx=-1)(x, gain), expected, rtol=2e-3, atol=2e-3)
    print("RMS normalisation matches NumPy.")


if __name__ == "__main__":
    main()
