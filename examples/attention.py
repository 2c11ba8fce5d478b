"""Checks flash attention against NumPy, with and without the causal mask."""

import math

import numpy as np

import tegula
from tegula.ops.programs.attention import attention


def probabilities(q, k, causal):
    """The softmax of the scaled scores, and the logarithm of each row's sum."""
    scores = q.astype("float32") @ k.astype("float32").swapaxes(-1, -2) / math.sqrt(q.shape[-1])
    if causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    log_total = np.logaddexp.reduce(scores, axis=-1)
    return np.exp(scores - log_total[..., None]), log_total


def main():
    batch, heads, kv_heads, length, dim = 1, 4, 2, 300, 64
    rng = np.random.default_rng(0)
    q = rng.standard_normal((batch, heads, length, dim)).astype("float16")
    k, v = rng.standard_normal((2, batch, kv_heads, length, dim)).astype("float16")
    for causal in (False, True):
        program = attention(batch, heads, kv_heads, length, dim, causal)
        kernel = tegula.compile(program, out_idx=-1, pass_configs={"tl.enable_fast_math": True})
        weights, _ = probabilities(q, k.repeat(heads // kv_heads, axis=1), causal)
        expected = weights @ v.repeat(heads // kv_heads, axis=1)
        np.testing.assert_allclose(kernel(q, k, v), expected, rtol=3e-3, atol=3e-3)
    print(f"{kernel.report}\nAttention matches NumPy.")


if __name__ == "__main__":
    main()
