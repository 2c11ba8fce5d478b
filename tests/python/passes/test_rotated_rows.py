"""Long rows that start between two vectors move as vectors, apart from their heads and tails."""

import numpy as np
import pytest

import tegula
import tegula.language as T

ROWS = 5


def is_rotated(program):
    report = tegula.lower(program, "cuda:sm_90a").report
    if not any(entry.subject == "rows" for entry in report.schedule):
        return False
    return {entry.choice for entry in report.accesses if entry.subject == "load X"} == {"16 bytes for each thread"}


def centre(width, rows, piece, dtype, weighted=False):
    """Subtracts each row's peak and adds the column, and finds the row's sum weighted by columns."""

    @T.prim_func
    def main(
        X: T.Tensor((ROWS, width), dtype), W: T.Tensor((width,), dtype), Y: T.Tensor((ROWS, width), "int32"),
        Sums: T.Tensor((ROWS,), "int32"),
    ):  # fmt: skip
        with T.Kernel(T.ceildiv(ROWS, rows), threads=64) as block:
            x, terms = T.alloc_fragment((rows, piece), dtype), T.alloc_fragment((rows, piece), "int32")
            peak, total = T.alloc_fragment((rows,), dtype), T.alloc_fragment((rows,), "int32")
            T.fill(peak, -100)
            T.clear(total)
            for step in T.serial(T.ceildiv(width, piece)):
                T.copy(X[block * rows, step * piece], x)
                for i, j in T.Parallel(rows, piece):
                    column = step * piece + j
                    terms[i, j] = T.int32(x[i, j]) * (T.int32(W[column]) if weighted else column)
                    x[i, j] = x[i, j] if column < width else -100
                T.reduce_max(x, peak, clear=False)
                T.reduce_sum(terms, total, clear=False)
            T.copy(total, Sums[block * rows])
            for step in T.serial(T.ceildiv(width, piece)):
                for i, j in T.Parallel(rows, piece):
                    row, column = block * rows + i, step * piece + j
                    if column < width:
                        Y[row, column] = T.int32(X[row, column]) - T.int32(peak[i]) + column

    return main


@pytest.mark.parametrize(
    ("width", "rows", "piece", "dtype", "weighted"),
    [
        (4099, 1, 2048, "float16", False),
        (4091, 2, 4091, "int8", False),
        (1014, 1, 1024, "float32", False),
        (2047, 1, 2048, "float16", True),
    ],
)
def test_each_element_is_visited_once(compile_for, width, rows, piece, dtype, weighted, rng):
    x, w = rng.integers(-50, -1, (ROWS, width)), rng.integers(1, 9, width)
    y, sums = np.zeros((ROWS, width), "int32"), np.zeros(ROWS, "int32")
    compile_for(centre(width, rows, piece, dtype, weighted))(x.astype(dtype), w.astype(dtype), y, sums)
    np.testing.assert_array_equal(y, x - x.max(1, keepdims=True) + np.arange(width))
    np.testing.assert_array_equal(sums, x @ (w if weighted else np.arange(width)))


def test_a_dynamic_width_is_rotated_in_the_call_that_needs_it(rng):
    kernel = tegula.compile(centre(T.dynamic("width"), 2, 2048, "float16"), target="cuda:sm_90a", simulate=True)
    for width, rotates in [(2056, False), (2059, True), (3, True)]:
        x, y = rng.integers(-50, -1, (ROWS, width)), np.zeros((ROWS, width), "int32")
        kernel(x.astype("float16"), np.zeros(width, "float16"), y, np.zeros(ROWS, "int32"))
        np.testing.assert_array_equal(y, x - x.max(1, keepdims=True) + np.arange(width))
        assert any(entry.subject == "rows" for entry in kernel.report.schedule) == rotates


def test_rows_are_rotated_only_where_that_gains():
    assert is_rotated(centre(2047, 1, 2048, "float16"))
    assert is_rotated(centre(4091, 2, 4091, "int8"))
    assert not is_rotated(centre(2048, 1, 2048, "float16"))
    assert not is_rotated(centre(1023, 1, 1024, "float16"))  # Too few warps share the row.
    assert not is_rotated(centre(2057, 1, 2057, "float16"))  # A last round of vectors would be nearly empty.


@pytest.mark.parametrize("source", ["variable", "masked", "acquired"])
def test_a_load_stays_behind_what_it_depends_on(source, rng):
    @T.prim_func
    def main(X: T.Tensor((4, 2048), "float16"), Rows: T.Tensor((4,), "int32"), Y: T.Tensor((4, 2048), "float16")):
        with T.Kernel(4) as block:
            row, table = T.alloc_var("int32"), T.alloc_shared((4,), "int32")
            T.copy(Rows, table)
            for j in T.Parallel(2040):
                if source == "variable":
                    row = Rows[block]
                    Y[block, j + 1] = X[row, j + 1] * 2
                elif source == "masked":
                    if block + Rows[0] < 4:
                        Y[block, j + 1] = X[table[block + Rows[0]], j + 1] * 2
                elif T.atomic_load(Rows[block], memory_order="acquire") > 0:
                    Y[block, j + 1] = X[block, j + 1] * 2

    x, rows = rng.integers(-9, 9, (4, 2048)).astype("float16"), np.array([2, 0, 3, 1], "int32")
    y, expected = np.zeros((2, 4, 2048), "float16")
    for block, row in {"variable": enumerate(rows), "masked": [(0, 3), (1, 1)], "acquired": [(0, 0), (2, 2), (3, 3)]}[
        source
    ]:
        expected[block, 1:2041] = x[row, 1:2041] * 2
    kernel = tegula.compile(main, target="cuda:sm_90a", simulate=True)
    kernel(x, rows, y)
    np.testing.assert_array_equal(y, expected)


def test_a_row_is_changed_in_place(compile_for, rng):
    @T.prim_func
    def main(X: T.Tensor((ROWS, 2045), "float16")):
        with T.Kernel(ROWS) as row:
            for j in T.Parallel(2044):
                X[row, j + 1] = X[row, j + 1] * 2 + j % 3

    x = rng.integers(-9, 9, (ROWS, 2045)).astype("float16")
    expected = np.hstack([x[:, :1], x[:, 1:] * 2 + np.arange(2044) % 3])
    compile_for(main)(x)
    np.testing.assert_array_equal(x, expected)
    assert is_rotated(main)
