"""One tensor that a call passes as an input and as an output gives the result that two would."""

import re

import numpy as np
import pytest

import tegula
import tegula.language as T

BLOCKS, STEPS, TILE = 2, 6, 64
Tiles = T.Tensor((BLOCKS, STEPS, TILE, TILE), "float16")
Sums = T.Tensor((BLOCKS, TILE, TILE), "float32")


def small(rng, *shape):
    return rng.integers(-3, 4, shape).astype("float16")


def test_a_branch_overwrites_what_it_tested(compile_for, rng):
    @T.prim_func
    def main(X: T.Tensor((128,), "float16"), Y: T.Tensor((128,), "float16"), Kept: T.Tensor((128,), "int8")):
        with T.Kernel(1):
            for i in T.Parallel(128):
                if X[i] < 0:
                    Y[i] = 0
                    Kept[i] = 0
                else:
                    Y[i] = X[i]
                    Kept[i] = 1

    both = small(rng, 128)
    x = both.copy()
    np.testing.assert_array_equal(compile_for(main, 2)(both, both), x >= 0)
    np.testing.assert_array_equal(both, np.maximum(x, 0))


@pytest.mark.parametrize("target", ["cuda:sm_90a", "hip:gfx942", "metal"])
def test_the_devices_compiler_is_not_told_that_one_tensor_is_two(target, rng):
    """It could else put the read off until its use, which comes after the store."""
    Row = T.Tensor((256,), "float16")

    @T.prim_func
    def main(X: Row, Y: Row, Old: T.Tensor((256,), "float32")):
        with T.Kernel(1):
            old = T.alloc_fragment((256,), "float16")
            T.copy(X, old)
            T.fill(Y, 1)
            T.copy(old, Old)

    kernel = tegula.compile(main, target=target, simulate=True)
    x, y, old = small(rng, 256), small(rng, 256), np.zeros(256, "float32")
    for arguments, is_restricted in [((x, y, old), True), ((x, x, old), False)]:
        source = kernel._kernel.plan(arguments)[0]
        assert bool(re.search(r"(Input<\S+>|__restrict) X\b", source)) == is_restricted
    expected = x.copy()
    kernel(x, x, old)
    np.testing.assert_array_equal([x, old], [np.ones(256), expected])
    assert [entry.choice for entry in kernel.report.call] == ["is passed twice"]


def test_a_serial_loop_uses_a_value_that_was_replaced_before_it(compile_for, rng):
    Row = T.Tensor((1024,), "int32")

    @T.prim_func
    def main(X: Row, Y: Row, W: T.Tensor((40, 1024), "int16"), Totals: T.Tensor((1024,), "int64")):
        with T.Kernel(1):
            for i in T.Parallel(1024):
                old, total = X[i], T.alloc_var("int32")
                Y[i] = old + 1
                for k in T.serial(40):
                    total += W[k, i] * old
                Totals[i] = total

    both, w = rng.integers(1, 9, 1024, dtype="int32"), rng.integers(1, 9, (40, 1024), dtype="int16")
    expected = w.sum(0) * both
    np.testing.assert_array_equal(compile_for(main, 3)(both, both, w), expected)


def test_a_row_is_read_in_one_order_and_written_in_another(compile_for, rng):
    @T.prim_func
    def main(X: T.Tensor((2, 256), "float16"), Y: T.Tensor((2, 256), "float16")):
        with T.Kernel(2) as row:
            pairs = T.alloc_fragment((128, 2), "float16")
            for i, half in T.Parallel(128, 2):
                pairs[i, half] = X[row, half * 128 + i]
            for i, half in T.Parallel(128, 2):
                Y[row, i * 2 + half] = pairs[i, half]

    both = small(rng, 2, 256)
    expected = both.reshape(2, 2, 128).swapaxes(1, 2).reshape(2, 256)
    compile_for(main)(both, both)
    np.testing.assert_array_equal(both, expected)


def test_a_row_is_read_by_a_rotated_loop_and_written_by_another(compile_for, rng):
    Rows = T.Tensor((3, 4099), "float16")

    @T.prim_func
    def main(X: Rows, Y: Rows, Old: T.Tensor((3, 4099), "float32")):
        with T.Kernel(3) as row:
            for j in T.Parallel(4096):
                Old[row, j] = X[row, j]
            for j in T.Parallel(4096, coalesced_width=8):
                Y[row, j] = j % 100

    both, old = small(rng, 3, 4099), np.zeros((3, 4099), "float32")
    expected = both[:, :4096].copy()
    compile_for(main)(both, both, old)
    np.testing.assert_array_equal(old[:, :4096], expected)
    assert (both[:, :4096] == np.arange(4096) % 100).all()


@pytest.mark.parametrize("target", ["cuda:sm_80", "cuda:sm_90a", "metal4"])
@pytest.mark.parametrize("stages", [0, 2])
def test_a_tile_is_loaded_then_overwritten_and_then_used(target, stages, rng):
    @T.prim_func
    def main(X: Tiles, W: Tiles, Y: Tiles, C: Sums):
        with T.Kernel(BLOCKS) as block:
            tile, sums = T.alloc_shared((TILE, TILE), "float16"), T.alloc_fragment((TILE, TILE), "float32")
            weights = T.alloc_shared((TILE, TILE), "float16")
            T.clear(sums)
            for step in T.Pipelined(STEPS, num_stages=stages):
                T.copy(X[block, step, :, :], tile)
                T.copy(W[block, step, :, :], weights)
                T.fill(Y[block, step, :, :], 1)
                T.gemm(tile, weights, sums)
            T.copy(sums, C[block, :, :])

    both, w = small(rng, 2, BLOCKS, STEPS, TILE, TILE)
    expected = (both.astype("float32") @ w).sum(1)
    np.testing.assert_array_equal(tegula.compile(main, 3, target=target, simulate=True)(both, w, both), expected)
    assert (both == 1).all()


@pytest.mark.parametrize("through_tile", [False, True])
def test_a_length_is_read_then_advanced_and_then_steers_the_loads(through_tile, compile_for, rng):
    Lengths = T.Tensor((BLOCKS, 2), "int32")

    @T.prim_func
    def main(X: Tiles, Old: Lengths, New: Lengths, C: Sums):
        with T.Kernel(BLOCKS) as block:
            tile, sums = T.alloc_shared((TILE, TILE), "float16"), T.alloc_fragment((TILE, TILE), "float32")
            if through_tile:
                bounds = T.alloc_shared((2,), "int32")
                T.copy(Old[block, :], bounds)
                for i in T.Parallel(2):
                    New[block, i] = bounds[i] + 1
                length = bounds[1]
            else:
                length = Old[block, 1]
                New[block, 1] = length + 1
            T.clear(sums)
            for step in T.Pipelined(length, num_stages=2):
                T.copy(X[block, step, :, :], tile)
                T.gemm(tile, tile, sums)
            T.copy(sums, C[block, :, :])

    x, both = small(rng, BLOCKS, STEPS, TILE, TILE), np.array([[0, 4], [0, 0]], "int32")
    products = x.astype("float32") @ x
    np.testing.assert_array_equal(compile_for(main, 3)(x, both, both), [products[0, :4].sum(0), 0 * products[1, 0]])
    assert both[:, 1].tolist() == [5, 1]


def test_a_product_is_stored_over_what_other_warps_read(compile_for, rng):
    Squares = T.Tensor((BLOCKS, TILE, TILE), "float16")

    @T.prim_func
    def main(A: Squares, X: Squares, Y: Squares, Old: Sums):
        with T.Kernel(BLOCKS) as block:
            tile, sums = T.alloc_shared((TILE, TILE), "float16"), T.alloc_fragment((TILE, TILE), "float32")
            T.copy(A[block, :, :], tile)
            T.gemm(tile, tile, sums, clear_accum=True)
            T.copy(X[block, :, :], Old[block, :, :])
            T.copy(sums, Y[block, :, :])

    a, both = small(rng, 2, BLOCKS, TILE, TILE)
    expected = both.copy()
    np.testing.assert_array_equal(compile_for(main, 3)(a, both, both), expected)
    np.testing.assert_array_equal(both, a.astype("float32") @ a)
