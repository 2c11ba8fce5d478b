"""Checks a batch of GEMMs with a transposed operand against NumPy."""

import numpy as np

import tegula
import tegula.language as T
from tegula.ops.programs.gemm_batched import matmul_batched


def main():
    batch, M, N, K = 3, 100, 72, 136
    program = matmul_batched(T.dynamic("batch"), M, N, K, False, True, 64, 64, 32, 2, 128, "float16")
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, (batch, rows, K)).astype("float16") for rows in (M, N))
    np.testing.assert_array_equal(tegula.compile(program, out_idx=-1)(a, b), a.astype("float32") @ b.swapaxes(1, 2))
    print("The batch of products matches NumPy.")


if __name__ == "__main__":
    main()
