"""Checks a softmax against NumPy. It is in the eager style: the function takes arrays and returns one."""

import numpy as np

from tegula.ops.programs.softmax import softmax


def main():
    x = (np.random.default_rng(0).standard_normal((10, 1000)) * 4).astype("float16")
    powers = np.exp(x.astype("float32"))
    np.testing.assert_allclose(softmax(x, block_rows=4), powers / powers.sum(axis=1, keepdims=True), 2e-3, 1e-6)
    print("Softmax matches NumPy.")


if __name__ == "__main__":
    main()
