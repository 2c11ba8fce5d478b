"""Loops that are written for one thread at a time stay right, and still get wide or concurrent accesses."""

import re

import numpy as np
import pytest

import tegula
import tegula.language as T


def lowered(program):
    return tegula.lower(program, "cuda:sm_90a")


def kernel_text(program):
    return lowered(program).kernel_source.rpartition("__global__")[2]


def test_a_while_that_counts_needs_no_guard(compile_for, rng):
    n = T.dynamic("n")

    @T.prim_func
    def program(X: T.Tensor((n,), "int32"), Lengths: T.Tensor((4,), "int32"), Y: T.Tensor((4, 2, 32), "int32")):
        with T.Kernel(4, threads=32) as row:
            lane, wanted = T.get_thread_binding(), Lengths[row]
            length = T.if_then_else(wanted < n, wanted, n)
            at, total = T.alloc_var("int32", init=lane), T.alloc_var("int32")
            while at < length:
                total += X[at] ^ at * 1000000007
                at += 32
            Y[row, 0, lane], Y[row, 1, lane] = total, at

    assert "while" not in kernel_text(program)
    assert "? X[" not in kernel_text(program)
    x, lengths = rng.integers(0, 99, 2000, dtype="int32"), np.array([-(2**31), 5, 1500, 2**31 - 1], "int32")
    terms = x ^ np.arange(2000, dtype="int32") * np.int32(1000000007)
    for found, length in zip(compile_for(program, out_idx=2)(x, lengths), lengths.clip(0, 2000), strict=True):
        np.testing.assert_array_equal(found[0], [terms[lane:length:32].sum(dtype="int32") for lane in range(32)])
        np.testing.assert_array_equal(found[1], [lane + 32 * len(range(lane, length, 32)) for lane in range(32)])


@pytest.mark.parametrize("start", [-1_100_000_000, 0])
def test_a_while_may_count_across_more_than_an_int32_holds(start, compile_for):
    @T.prim_func
    def program(Y: T.Tensor((1,), "int32"), bound: T.int32):
        with T.Kernel(threads=32):
            at, rounds = T.alloc_var("int32", init=start), T.alloc_var("int32")
            while at < bound:
                rounds += 1
                at += 50_000
            Y[0] = rounds

    kernel = compile_for(program, out_idx=0)
    for bound in (1_100_000_001, 2_147_449_999):
        assert kernel(bound)[0] == len(range(start, bound, 50_000))


def test_threads_stay_in_lockstep_where_some_count_from_below_zero(compile_for, rng):
    @T.prim_func
    def program(X: T.Tensor((150,), "int32"), Y: T.Tensor((256,), "int32"), bound: T.int32):
        with T.Kernel(threads=64):
            tile, at = T.alloc_shared((256,), "int32"), T.alloc_var("int32", init=T.get_thread_binding() - 5)
            T.clear(tile)
            while at < bound:
                tile[at + 5] = tile[(at + 33) % 256] + X[at]
                at += 64
            T.copy(tile, Y)

    x, expected = rng.integers(1, 99, 150, dtype="int32"), np.zeros(256, "int32")
    for at in np.split(np.arange(-5, 150), [64, 128]):
        expected[at + 5] = expected[at + 33] + np.where(at < 0, 0, x[at])
    np.testing.assert_array_equal(compile_for(program, out_idx=1)(x, 150), expected)


def test_a_light_loop_of_unknown_length_goes_in_chunks(compile_for, rng):
    n = T.dynamic("n")

    @T.prim_func
    def program(X: T.Tensor((n, 32), "int32"), Y: T.Tensor((32,), "int32")):
        with T.Kernel(threads=32):
            total = T.alloc_fragment((32,), "int32")
            T.clear(total)
            for row in T.serial(n - 2):
                for j in T.Parallel(32):
                    total[j] += X[row, j] * row
            T.copy(total, Y)

    assert "chunk" in kernel_text(program)
    kernel = compile_for(program, out_idx=1)
    for rows in (1, 9, 34, 103):
        x = rng.integers(0, 99, (rows, 32), dtype="int32")
        np.testing.assert_array_equal(kernel(x), np.arange(rows - 2) @ x[:-2])


@pytest.mark.parametrize("carries", [False, True])
def test_a_serial_store_is_shared_out_unless_a_round_reads_another(carries, compile_for, rng):
    @T.prim_func
    def program(X: T.Tensor((64,), "int32"), Y: T.Tensor((67,), "int32")):
        with T.Kernel(threads=64):
            tile = T.alloc_shared((64,), "int32")
            T.copy(X, tile)
            for shift in T.serial(3):
                for i in T.serial(64):
                    at = shift + i + 1
                    if i != 7:
                        Y[at] = tile[63 - i] + (Y[at - 1] if carries else shift)

    assert ("for (int i = 0" in kernel_text(program)) == carries
    x, y, expected = rng.integers(0, 99, 64, dtype="int32"), np.zeros(67, "int32"), np.zeros(67, "int32")
    for shift, i in np.ndindex(3, 64):
        if i != 7:
            expected[shift + i + 1] = x[63 - i] + (expected[shift + i] if carries else shift)
    compile_for(program)(x, y)
    np.testing.assert_array_equal(y, expected)


def test_bytes_move_between_a_threads_arrays_in_words(compile_for, rng):
    @T.prim_func
    def program(X: T.Tensor((32, 8), "uint8"), Y: T.Tensor((32, 8), "uint8"), Z: T.Tensor((32, 8), "float32")):
        with T.Kernel(threads=32):
            lane, own = T.get_thread_binding(), T.alloc_local((8,), "uint8")
            for j in T.vectorized(8):
                own[j] = X[lane, j]
                Y[lane, j] = own[j]
            for j in T.vectorized(8):
                Z[lane, j] = T.reinterpret(own[j], "int8")

    assert "tg::view<tg::u32>(own)" in kernel_text(program)
    x = rng.integers(0, 120, (32, 8), dtype="uint8")
    y, z = compile_for(program, out_idx=[1, 2])(x)
    np.testing.assert_array_equal(y, x)
    np.testing.assert_array_equal(z, x)


def test_a_tile_smaller_than_a_warp_is_worked_on_without_parting_it(compile_for, rng):
    @T.prim_func
    def program(X: T.Tensor((4, 4), "float32"), Y: T.Tensor((4, 4), "float32")):
        with T.Kernel(threads=32):
            tile, sums = T.alloc_fragment((4, 4), "float32"), T.alloc_fragment((4,), "float32")
            T.copy(X, tile)
            for axis in [1, 0, 1]:
                T.reduce_sum(tile, sums, dim=axis)
                for i, j in T.Parallel(4, 4):
                    tile[i, j] /= sums[i if axis else j]
            T.copy(tile, Y)

    assert kernel_text(program).count("if (") <= 4  # Only where it meets memory.
    expected = x = rng.uniform(1, 2, (4, 4)).astype("float32")
    for axis in [1, 0, 1]:
        expected = expected / expected.sum(axis, keepdims=True)
    np.testing.assert_allclose(compile_for(program, out_idx=1)(x), expected, rtol=1e-5)


def test_a_division_of_data_that_guards_repeat_is_made_once(compile_for):
    @T.prim_func
    def program(Sizes: T.Tensor((2,), "int32"), Y: T.Tensor((6, 5, 4), "int32"), by: T.int32):
        with T.Kernel(4, threads=32) as block:
            task, width = Sizes[0], Sizes[1]
            for i in T.unroll(3):
                if T.get_thread_binding() == i:
                    Y[task // width + i, task % width, block] = 1 + block // T.max(by, 0) + block % T.max(by, 0) * 10

    assert kernel_text(program).count("floor_div(") == 1
    kernel = compile_for(program)
    for task, width, by in [(13, 5, 3), (-3, 4, 0), (7, 0, 1)]:
        y, expected = np.zeros((6, 5, 4), "int32"), np.zeros((6, 5, 4), "int32")
        kernel(np.array([task, width], "int32"), y, by)
        row, column = divmod(task, width) if width else (0, 0)
        expected[max(row, 0) : row + 3, column] = [1 + (by and block // by + block % by * 10) for block in range(4)]
        np.testing.assert_array_equal(y, expected)


def test_a_while_is_unrolled_only_where_its_rounds_can_be_counted(compile_for):
    @T.prim_func
    def program(Y: T.Tensor((1,), "int32"), start: T.int32, bound: T.int32):
        with T.Kernel(threads=32):
            at, rounds = T.alloc_var("int32", init=start), T.alloc_var("int32")
            while at < bound:
                rounds += 1
                at += 50_000
            Y[0] = rounds

    kernel = compile_for(program, out_idx=0)
    for start, bound in [(-1_100_000_000, 1_100_000_001), (7, 2_000_000_000), (9, -2_147_483_648)]:
        assert kernel(start, bound)[0] == len(range(start, bound, 50_000))
    source = tegula.lower(program, "cuda:sm_90a").kernel_source
    assert re.search(r"for \(int round .*#pragma unroll 1\s+(//[^\n]*\s+)?while", source, re.DOTALL)
