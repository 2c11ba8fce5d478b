"""Checks split-KV decoding against NumPy, on caches of several lengths."""

import math

import numpy as np

import tegula
from tegula.ops.programs.decode import decode


def main():
    heads, dim = 16, 64
    kernel = tegula.compile(decode(heads, dim, splits=4), out_idx=-1)
    rng = np.random.default_rng(0)
    for length in (1, 150, 700):  # One compile serves them all.
        q = rng.standard_normal((heads, dim)).astype("float16")
        k, v = rng.standard_normal((2, length, dim)).astype("float16")
        weights = np.exp(q.astype("float32") @ k.T / math.sqrt(dim))
        expected = weights / weights.sum(axis=1, keepdims=True) @ v
        np.testing.assert_allclose(kernel(q, k, v), expected, rtol=3e-3, atol=3e-3)
    print("Decoding matches NumPy.")


if __name__ == "__main__":
    main()
