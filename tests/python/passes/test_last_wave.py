"""Splitting the sums of a part-empty last wave. The simulator launches three blocks, so few tiles show every case."""

import numpy as np
import pytest

import tegula
import tegula.language as T
from support.devices import hopper

HOPPER = "cuda:sm_90a"
ROWS, COLUMNS, STEP = 64, 64, 64
DEPTH = 64 * STEP - 24


def product(M, N=COLUMNS, rows=ROWS, columns=COLUMNS, stages=3, threads=128, variant="plain"):
    @T.prim_func
    def main(
        A: T.Tensor((M, DEPTH), "float16"),
        B: T.Tensor((DEPTH, N), "float16"),
        Bias: T.Tensor((M, N), "float32"),
        C: T.Tensor((M, N), "float32"),
    ):
        with T.Kernel(T.ceildiv(N, columns), T.ceildiv(M, rows), threads=threads) as (x, y):
            a = T.alloc_shared((rows, STEP), "float16")
            b = T.alloc_shared((STEP, columns), "float16")
            bias = T.alloc_shared((rows, columns), "float32")
            c = T.alloc_fragment((rows, columns), "float32")
            if variant == "starts from memory":
                T.copy(Bias[y * rows, x * columns], c)
            elif variant != "clears on the first step":
                T.clear(c)
            if variant == "loads before":
                T.copy(Bias[y * rows, x * columns], bias)
            if variant == "writes before":
                T.copy(c, C[y * rows, x * columns])
            for k in T.Pipelined(T.ceildiv(DEPTH, STEP), num_stages=stages):
                T.copy(A[y * rows, k * STEP], a)
                T.copy(B[k * STEP, x * columns], b)
                T.gemm(a, b, c, clear_accum=k == 0 if variant == "clears on the first step" else False)
                if variant == "clamps each step":
                    for i, j in T.Parallel(rows, columns):
                        c[i, j] = T.min(c[i, j], 1e9)
            if variant == "loads after":
                T.copy(Bias[y * rows, x * columns], bias)
            for i, j in T.Parallel(rows, columns):
                if variant in ("loads before", "loads after"):
                    c[i, j] += bias[i, j]
                elif variant != "starts from memory":
                    c[i, j] += Bias[y * rows + i, x * columns + j]
                c[i, j] = T.max(c[i, j], 0)
            T.copy(c, C[y * rows, x * columns])

    return main


def steps_of(kernel):
    return {entry.subject: entry.choice for entry in kernel.report.schedule}


def check(kernel, rng, M, N=COLUMNS):
    a, b = (rng.integers(-2, 3, shape).astype("float16") for shape in [(M, DEPTH), (DEPTH, N)])
    bias = rng.integers(-50, 50, (M, N)).astype("float32")
    np.testing.assert_array_equal(kernel(a, b, bias), np.maximum(a.astype("float32") @ b.astype("float32") + bias, 0))


def test_any_number_of_tiles_gives_the_whole_sum(rng):
    kernel = hopper(product(T.dynamic("M")))
    assert steps_of(kernel)["last wave"] == "split"
    for tiles in (1, 2, 3, 4, 5):  # Two helpers for one owner, one for two, and none; then after a whole wave.
        check(kernel, rng, tiles * ROWS - 7)


@pytest.mark.parametrize(
    "variant, splits",
    [
        ("starts from memory", True),
        ("clears on the first step", True),
        ("loads after", True),
        ("loads before", False),
        ("writes before", False),
        ("clamps each step", False),
    ],
)
def test_only_a_sum_that_any_block_could_add_to_is_split(rng, variant, splits):
    kernel = hopper(product(2 * ROWS, variant=variant))
    assert ("last wave" in steps_of(kernel)) == splits
    check(kernel, rng, 2 * ROWS)


def test_a_helper_sends_the_stores_that_it_had_deferred(rng):
    kernel = hopper(product(5 * ROWS, stages=8))
    assert (steps_of(kernel)["last wave"], steps_of(kernel)["stores"]) == ("split", "deferred")
    check(kernel, rng, 5 * ROWS)


def test_a_tile_too_short_for_wgmma_is_split(rng):
    kernel = hopper(product(9, 40, rows=16))
    assert (steps_of(kernel)["last wave"], kernel.report.gemms[0].choice) == ("split", "mma.sync.m16n8k16")
    check(kernel, rng, 9, 40)


def test_full_waves_are_left_alone_and_the_user_may_forbid_a_split():
    assert "last wave" not in steps_of(tegula.lower(product(132 * ROWS), HOPPER))
    forbidden = {tegula.PassConfigKey.DISABLE_SPLIT_SUMS: True}
    assert "last wave" not in steps_of(tegula.lower(product(ROWS), HOPPER, pass_configs=forbidden))
