"""Checks RMS normalisation against NumPy."""

import numpy as np

import tegula
from tegula.ops.programs.rms_norm import rms_norm


def main():
    rng = np.random.default_rng(0)
    x, gain = rng.standard_normal((7, 3000)).astype("float16"), rng.standard_normal(3000).astype("float16")
    expected = x / np.sqrt(np.mean(x.astype("float32") ** 2, axis=1, keepdims=True) + 1e-6) * gain
    np.testing.assert_allclose(tegula.compile(rms_norm(3000), out_idx=-1)(x, gain), expected, rtol=2e-3, atol=2e-3)
    print("RMS normalisation matches NumPy.")


if __name__ == "__main__":
    main()
