"""Loads whose indices are 64 bits wide, come from a fragment, or fill a tile that is read through a view."""

import numpy as np
import pytest

import tegula
import tegula.language as T


def report_of(program):
    return str(tegula.lower(program, "cuda:sm_90a").report)


def test_indices_of_64_bits_still_give_vectors(compile_for, rng):
    @T.prim_func
    def program(X: T.Tensor((4, 2048), "float16"), Starts: T.Tensor((2,), "int64"), Y: T.Tensor((4, 2048), "float16")):
        with T.Kernel(4, 2, threads=128) as (row, part):
            start = (Starts[part] - Starts[0]) * 1024
            for i in T.Parallel(1024):
                Y[row, T.int64(part) * 1024 + i] = X[T.int64(row), start + i]

    assert "load X: 16 bytes" in report_of(program)
    assert "store Y: 16 bytes" in report_of(program)
    x = rng.standard_normal((4, 2048)).astype("float16")
    np.testing.assert_array_equal(compile_for(program, out_idx=2)(x, np.array([2**31 - 1, 2**31])), x)


def row_sums(scope, shifts):
    allocate = T.alloc_fragment if scope == "fragment" else T.alloc_shared

    @T.prim_func
    def program(X: T.Tensor((50, 64), "float16"), Rows: T.Tensor((90,), "int32"), Y: T.Tensor((32, 64), "float32")):
        with T.Kernel(threads=64):
            rows, wanted = allocate((32,), "int32"), allocate((32,), "bool")
            tile, total = T.alloc_shared((32, 64), "float16"), T.alloc_fragment((32, 64), "float32")
            T.clear(total)
            for step in T.Pipelined(3, num_stages=2):
                for i in T.Parallel(32):
                    rows[i] = T.if_then_else(step * 32 + i < 90, Rows[step * 32 + i], -1)
                    wanted[i] = rows[i] % 3 != 0
                for _ in T.serial(shifts):
                    for i in T.Parallel(32):
                        rows[i] += 1
                for i, j in T.Parallel(32, 64):
                    tile[i, j] = T.if_then_else(rows[i] > 0 and wanted[i], X[rows[i], j], 0)
                for i, j in T.Parallel(32, 64):
                    total[i, j] += tile[31 - i, j]
            T.copy(total, Y)

    return program


@pytest.mark.parametrize(("scope", "shifts"), [("fragment", 0), ("fragment", 2), ("shared", 0)])
def test_a_gather_through_a_table_of_rows(scope, shifts, compile_for, rng):
    report = report_of(row_sums(scope, shifts))
    assert "load X: 16 bytes" in report
    assert ("tile: ring of" in report) == (scope == "fragment" and not shifts)
    x, rows = rng.integers(-9, 9, (50, 64)).astype("float16"), rng.integers(-4, 48, 90, dtype="int32")
    padded = np.append(rows, [-1] * 6)
    picked = x[padded + shifts] * ((padded + shifts > 0) & (padded % 3 != 0))[:, None]
    found = compile_for(row_sums(scope, shifts), out_idx=2)(x, rows)
    np.testing.assert_array_equal(found, picked.reshape(3, 32, 64).sum(0)[::-1])


@pytest.mark.parametrize("offset", [0, 1])
def test_a_tile_of_bytes_that_is_read_through_a_view(offset, compile_for, rng):
    @T.prim_func
    def program(
        Pages: T.Tensor((3, 4160), "uint8"), Q: T.Tensor((32, 32), "float16"), Y: T.Tensor((64, 32), "float32")
    ):
        with T.Kernel(threads=128):
            raw, q = T.alloc_shared((4096,), "uint8"), T.alloc_shared((32, 32), "float16")
            total = T.alloc_fragment((64, 32), "float32")
            T.copy(Q, q)
            T.clear(total)
            for page in T.Pipelined(4, num_stages=2):
                T.copy(Pages[page, 64:], raw)
                T.gemm(T.view(raw, (64, 32), "float16"), q, total)
            T.copy(total, Y)

    assert "wgmma.m64" in report_of(program)
    assert "ring of" in report_of(program)
    pages = np.zeros(3 * 4160 + offset, "uint8")[offset:].reshape(3, 4160)
    pages.view("float16")[:] = rng.integers(-4, 4, (3, 2080))
    q = rng.integers(-4, 4, (32, 32)).astype("float16")
    keys = pages.view("float16")[:, 32:].reshape(3, 64, 32)
    np.testing.assert_array_equal(compile_for(program, out_idx=2)(pages, q), keys.sum(0) @ q)


def test_a_loop_runs_along_the_axis_whose_stride_is_one(compile_for, rng):
    n = T.dynamic("n")

    @T.prim_func
    def program(X: T.StridedTensor((n, 32), (1, 64), "float16"), Y: T.Tensor((32, 64), "float16")):
        with T.Kernel(threads=64):
            for i, j in T.Parallel(32, 64):
                Y[i, j] = X[j, i]

    assert "load X: 16 bytes" in report_of(program)
    x = rng.standard_normal((32, 64)).astype("float16")
    np.testing.assert_array_equal(compile_for(program, out_idx=1)(x.T[:43]), x * (np.arange(64) < 43))


@pytest.mark.parametrize("extra", [0, 1])
def test_a_grid_that_is_a_multiple_of_a_size_needs_no_guard(extra, compile_for):
    n = T.dynamic("n")

    @T.prim_func
    def program(X: T.Tensor((n, 3), "int32"), Y: T.Tensor((16,), "int32")):
        with T.Kernel(n * 3 + extra, threads=32) as block:
            Y[block] = X[block // 3, block % 3]

    assert ("< n ?" in tegula.lower(program, "cuda:sm_90a").kernel_source) == bool(extra)
    x, y = np.arange(1, 16, dtype="int32").reshape(5, 3), np.full(16, -1, "int32")
    compile_for(program)(x[:4], y)
    np.testing.assert_array_equal(y, [*range(1, 13), extra - 1, -1, -1, -1])


def test_blocks_find_their_place_in_a_dynamic_grid_and_share_a_wide_guard(compile_for):
    m, sides, n = T.dynamic("m"), T.dynamic("sides"), T.dynamic("n", "int64")

    @T.prim_func
    def program(Y: T.Tensor((m, sides, n), "int32")):
        with T.Kernel(m, 3, sides, threads=32) as (row, part, side):
            T.assume(n % 8 == 0)
            for i in T.Parallel(256, coalesced_width=8):
                Y[row, side, T.int64(part) * 256 + i] += row * 10000 + side * 1000 + part * 256 + i

    guards = [line for line in tegula.lower(program, "cuda:sm_90a").kernel_source.splitlines() if "< n" in line]
    assert guards
    assert not any("(tg::i64)group" in guard for guard in guards)
    y = np.zeros((7, 2, 520), "int32")
    compile_for(program)(y)
    np.testing.assert_array_equal(y, np.tensordot([10000, 1000, 1], np.indices(y.shape), 1))


@pytest.mark.parametrize("use", ["read", "write", "other view"])
def test_a_tile_that_a_parallel_loop_uses_beside_its_view_stays_one_tile(use, compile_for, rng):
    @T.prim_func
    def program(X: T.Tensor((32, 16), "int32"), Y: T.Tensor((16, 32), "int32"), Z: T.Tensor((32, 16), "int32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((32, 16), "int32")
            T.copy(X, tile)
            for i, j in T.Parallel(32, 16):
                if use == "read":
                    Z[i, j] = tile[i, j]
                elif use == "write":
                    tile[i, j] = -X[i, j]
                else:
                    Z[i, j] = T.reshape(tile, (512,))[i * 16 + j]
            T.copy(T.reshape(tile, (16, 32)), Y)

    x = rng.integers(1, 99, (32, 16), "int32")
    y, z = np.zeros((16, 32), "int32"), np.zeros_like(x)
    compile_for(program)(x, y, z)
    np.testing.assert_array_equal(y, x.reshape(16, 32) * (-1 if use == "write" else 1))
    np.testing.assert_array_equal(z, x * (use != "write"))


@pytest.mark.parametrize("source", ["tensor", "name", "variable"])
def test_rows_that_differ_between_lanes_are_not_loaded_as_matrices(compile_for, source, rng):
    """Each lane gives such a load the address of a row that other lanes receive, so it must know their indices."""

    @T.prim_func
    def main(A: T.Tensor((32, 64), "float16"), Rows: T.Tensor((16,), "int32"), B: T.Tensor((16, 64), "float16")):
        with T.Kernel(1, threads=32):
            a = T.alloc_shared((32, 64), "float16")
            b = T.alloc_fragment((16, 64), "float16")
            pairs = T.Fragment((16, 64), lambda i, j: (i % 8 * 4 + j % 8 // 2, j % 2 + i // 8 * 2 + j // 8 * 4))
            T.annotate_layout({b: pairs})
            own = Rows[T.get_thread_binding() // 4]
            held = T.alloc_var("int32", init=own)
            T.copy(A, a)
            for i, j in T.Parallel(16, 64):
                b[i, j] = a[
                    (Rows[i % 8] if source == "tensor" else own if source == "name" else held) % 16 + i // 8 * 16, j
                ]
            T.copy(b, B)

    a, rows = rng.standard_normal((32, 64)).astype("float16"), rng.permutation(16).astype("int32")
    np.testing.assert_array_equal(compile_for(main, -1)(a, rows), a[[*rows[:8], *rows[:8] + 16]])
