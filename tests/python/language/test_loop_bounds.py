"""Loops from a start to a stop, anywhere in their type, against Python's `range`."""

import itertools

import numpy as np
import pytest

import tegula
import tegula.language as T

MOST_ROUNDS = 50


def edges(dtype):
    limits = np.iinfo(dtype)
    return [limits.min, limits.min + 2, limits.min // 2 - 9, -7, 0, 30, limits.max // 2 + 9, limits.max - 2, limits.max]


@T.macro
def record(Out, row, start, stop, step):
    """The number of rounds and the last value, of a loop that is left early if it is long."""
    for i in T.serial(start, stop, step):
        Out[row, 0] += 1
        Out[row, 1] = i
        if Out[row, 0] == MOST_ROUNDS:
            break


def expected(start, stop, step):
    values = range(start, stop, step)[:MOST_ROUNDS]
    return [len(values), values[-1] if values else 0]


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_bounds_from_memory(compile_for, dtype):
    far = np.iinfo(dtype).max // 5
    fixed = [1, -1, 3, -4, far, -far]
    rows = np.array(list(itertools.product(edges(dtype), edges(dtype), [2, -3, far, -far])), dtype)

    @T.prim_func
    def main(Bounds: T.Tensor(rows.shape, dtype), Out: T.Tensor((len(rows) * 7, 2), dtype)):
        with T.Kernel(1, threads=32):
            for row in T.Parallel(len(rows)):
                for place, step in enumerate([*fixed, Bounds[row, 2]]):
                    record(Out, row * 7 + place, Bounds[row, 0], Bounds[row, 1], step)

    out = np.zeros((len(rows) * 7, 2), dtype)
    compile_for(main)(rows, out)
    assert out.tolist() == [expected(a, b, step) for a, b, given in rows.tolist() for step in [*fixed, given]]


def test_bounds_from_parameters_and_constants(compile_for):
    def loops(a, b, step):
        low, high = -(2**31), 2**31 - 1
        return [(a, b, 1), (a, b, 10**8), (a, high, 4), (low, b, 1), (0, b, 64), (high, b, -1), (low, high, step)]

    @T.prim_func
    def main(Out: T.Tensor((8, 2), "int32"), a: T.int32, b: T.int32, step: T.int32):
        with T.Kernel(1, threads=1):
            for row, bounds in enumerate([*loops(a, b, step), (-(2**30) - 9, 2**30 + 9, 10**8)]):
                record(Out, row, *bounds)

    kernel = compile_for(main)
    for a, b in itertools.product(edges("int32"), repeat=2):
        out = np.zeros((8, 2), np.int32)
        kernel(out, a, b, 10**9)
        assert out.tolist() == [expected(*bounds) for bounds in [*loops(a, b, 10**9), (-(2**30) - 9, 2**30 + 9, 10**8)]]


def test_a_pipelined_loop_between_the_extremes_of_no_values_is_empty(compile_for, rng):
    @T.prim_func
    def main(A: T.Tensor((64, 256), "float16"), Ends: T.Tensor((3, 2), "int32"), C: T.Tensor((3, 64, 64), "float32")):
        with T.Kernel(3, threads=128) as b:
            tile = T.alloc_shared((64, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            T.clear(total)
            for k in T.Pipelined(Ends[b, 0], Ends[b, 1], num_stages=2):
                T.copy(A[0, k * 64], tile)
                T.gemm(tile, tile, total, transpose_B=True)
            T.copy(total, C[b, 0, 0])

    a = rng.integers(-2, 3, (64, 256)).astype(np.float16)
    c = np.ones((3, 64, 64), np.float32)
    compile_for(main)(a, np.array([[1, 4], [2**31 - 1, -(2**31)], [2, -(2**31)]], np.int32), c)
    part = a[:, 64:].astype(np.float32)
    np.testing.assert_array_equal(c, [part @ part.T, np.zeros((64, 64)), np.zeros((64, 64))])


def test_a_step_of_zero_is_refused_at_the_call():
    @T.prim_func
    def main(Out: T.Tensor((1, 2), "int32"), stop: T.int32, step: T.int32):
        with T.Kernel(1, threads=1):
            record(Out, 0, 0, stop, step)

    kernel, out = tegula.compile(main, target="cpu"), np.zeros((1, 2), np.int32)
    with pytest.raises(tegula.Error, match="step `step` is 0"):
        kernel(out, 9, 0)
    kernel(out, 0, 0)
    assert not out.any()


def test_quarters_of_an_empty_tensor_are_no_rounds(compile_for):
    n = T.dynamic("n")

    @T.prim_func
    def main(A: T.Tensor((n,), "int32"), Out: T.Tensor((1, 2), "int32")):
        with T.Kernel(1, threads=1):
            record(Out, 0, 0, n, T.ceildiv(n, 4))

    for length, rounds in [(0, [0, 0]), (10, [4, 9])]:
        out = np.zeros((1, 2), np.int32)
        compile_for(main)(np.zeros(length, np.int32), out)
        assert out.tolist() == [rounds]
