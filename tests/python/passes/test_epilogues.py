"""A costly epilogue runs under the next block's products, where the registers and its reads allow."""

import numpy as np
import pytest

import tegula
import tegula.language as T
from support.devices import PERSISTENT, hopper


def activated(M, N, K, block_N, spelling="in place"):
    stages = 4 if block_N == 256 else 5

    @T.prim_func
    def gemm(
        A: T.Tensor((M, K), "float16"),
        B: T.Tensor((K, N), "float16"),
        Bias: T.Tensor((N,), "float32"),
        Old: T.Tensor((M, N), "float16"),
        C: T.Tensor((M, N), "float16"),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, 128), threads=256) as (x, y):
            a = T.alloc_shared((128, 64), "float16")
            b = T.alloc_shared((64, block_N), "float16")
            c = T.alloc_fragment((128, block_N), "float32")
            gain = Bias[y]
            T.clear(c)
            for k in T.Pipelined(T.ceildiv(K, 64), num_stages=stages):
                T.copy(A[y * 128, k * 64], a)
                T.copy(B[k * 64, x * block_N], b)
                T.gemm(a, b, c)
            for i, j in T.Parallel(128, block_N):
                c[i, j] = c[i, j] * gain + Bias[x * block_N + j]
            for i, j in T.Parallel(128, block_N):
                value = c[i, j] + Old[y * 128 + i, x * block_N + j] if spelling == "residual" else c[i, j]
                if spelling == "stored":
                    C[y * 128 + i, x * block_N + j] = value * T.sigmoid(value)
                else:
                    c[i, j] = value * T.sigmoid(value)
            if spelling != "stored":
                T.copy(c, C[y * 128, x * block_N])

    return gemm


def waits(report):
    return any(entry.choice == "deferred with their epilogue" for entry in report.schedule)


def problem(M, N, K, rng):
    a, b, old = (rng.integers(-1, 2, shape).astype("float16") for shape in [(M, K), (K, N), (M, N)])
    bias = rng.integers(-4, 5, N).astype("float32") / 8
    return a, b, bias, old, a.astype("float32") @ b.astype("float32") * bias[np.arange(M) // 128, None] + bias


def silu(values):
    return values / (1 + np.exp(-values.astype("float64")))


@pytest.mark.parametrize("spelling", ["in place", "stored"])
@pytest.mark.parametrize("block_N", [192, 256])
def test_an_activation_is_right_however_few_steps_cover_it(block_N, spelling, rng):
    kernel = hopper(activated(500, 400, T.dynamic("K"), block_N, spelling))
    assert waits(kernel.report)
    for K in (64, 320, 1024):
        *arguments, sums = problem(500, 400, K, rng)
        np.testing.assert_allclose(kernel(*arguments), silu(sums), rtol=2e-3, atol=1e-6)


def test_a_read_of_what_may_be_the_output_does_not_wait(compile_for, rng):
    program = activated(500, 400, 128, 192, "residual")
    assert not waits(tegula.lower(program, "cuda:sm_90a", pass_configs=PERSISTENT).report)
    a, b, bias, old, sums = problem(500, 400, 128, rng)
    expected = silu(sums + old)
    compile_for(program, pass_configs=PERSISTENT)(a, b, bias, old, old)
    np.testing.assert_allclose(old, expected, rtol=2e-3, atol=1e-6)
