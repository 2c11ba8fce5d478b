"""Tile operations as the cpu target lowers them: loops, guards, atomics and the vector kernel."""

import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np
import pytest

import tegula
import tegula.language as T


def run(program, *arguments):
    kernel = tegula.compile(program, target="cpu")
    kernel(*arguments)
    return kernel


def test_loops_that_leave_a_tensor_keep_their_guards(rng):
    rows, columns = T.dynamic("rows, columns")
    indices = [lambda j: j, lambda j: 40 - 3 * j, lambda j: j // 4 - 2, lambda j: j * j, lambda j: (j * 7) % 16]

    @T.prim_func
    def main(X: T.Tensor((rows, columns), "int32"), Y: T.Tensor((len(indices), 96, 3, 16), "int32"), count: T.int32):
        with T.Kernel(96) as block:
            for which, index in enumerate(indices):
                for i, j in T.Parallel(3, count):
                    column = block - 20 + index(j)
                    Y[which, block, i, j] = X[i, column]

    x = rng.integers(1, 100, (2, 50), "int32")
    padded = np.pad(x, [(0, 1), (100, 400)])
    kernel = tegula.compile(main, target="cpu")
    for count in (16, 5, 0):
        y = np.full((len(indices), 96, 3, 16), -1, "int32")
        wanted = y.copy()
        kernel(x, y, count)
        for which, index in enumerate(indices):
            wanted[which, :, :, :count] = padded[:, np.arange(96)[:, None] + 80 + index(np.arange(count))].swapaxes(
                0, 1
            )
        np.testing.assert_array_equal(y, wanted)


@pytest.mark.parametrize("shape", [(3, 5, 200), (70, 1, 7)])
def test_reductions_and_scans_along_every_axis(shape, rng):
    largest = max(np.prod(shape) // extent for extent in shape)

    @T.prim_func
    def main(X: T.Tensor(shape, "float16"), R: T.Tensor((3, 2, largest), "float32"), S: T.Tensor((3, 2, *shape))):
        with T.Kernel(1):
            tile = T.alloc_fragment(shape, "float16")
            scanned = T.alloc_shared(shape, "float32")
            T.copy(X, tile)
            for axis in (0, 1, 2):
                folded = T.alloc_fragment(shape[:axis] + shape[axis + 1 :], "float32")
                flat = T.reshape(folded, (int(np.prod(shape)) // shape[axis],))
                T.fill(folded, 1000)
                T.reduce_sum(tile, folded, dim=axis, clear=False)
                T.copy(flat, R[axis, 0, 0])
                T.reduce_absmax(tile, folded, dim=axis)
                T.copy(flat, R[axis, 1, 0])
                T.copy(tile, scanned)
                T.cumsum(scanned, dim=axis)
                T.copy(scanned, S[axis, 0, :, :, :])
                T.copy(tile, scanned)
                T.cummax(scanned, dim=axis, reverse=True)
                T.copy(scanned, S[axis, 1, :, :, :])

    x = rng.integers(-99, 50, shape).astype("float32")
    folds, scans = np.full((3, 2, largest), np.nan, "float32"), np.full((3, 2, *shape), np.nan, "float32")
    run(main, x.astype("float16"), folds, scans)
    for axis in range(3):
        count = x.size // shape[axis]
        np.testing.assert_array_equal(folds[axis, 0, :count], x.sum(axis).ravel() + 1000)
        np.testing.assert_array_equal(folds[axis, 1, :count], abs(x).max(axis).ravel())
        np.testing.assert_array_equal(scans[axis, 0], x.cumsum(axis))
        np.testing.assert_array_equal(scans[axis, 1], np.flip(np.maximum.accumulate(np.flip(x, axis), axis), axis))


@pytest.mark.parametrize(
    "m, n, k, dtype, sum_dtype, transpose_a, transpose_b",
    [
        (13, 95, 9, "float32", "float32", False, False),
        (1, 3, 1, "float32", "float32", True, True),
        (20, 35, 600, "float16", "float16", True, False),
        (9, 40, 300, "int8", "int32", False, True),
        (7, 43, 12, "float64", "float64", True, True),
    ],
)
def test_gemm_on_tiles_and_on_ragged_tensors(m, n, k, dtype, sum_dtype, transpose_a, transpose_b, rng):
    a_shape, b_shape = (k, m) if transpose_a else (m, k), (n, k) if transpose_b else (k, n)
    (a_rows, a_columns), (b_rows, b_columns) = a_shape, b_shape

    @T.prim_func
    def main(A: T.Tensor(a_shape, dtype), B: T.Tensor(b_shape, dtype), C: T.Tensor((2, m, n), sum_dtype), s: T.int32):
        with T.Kernel(1):
            a = T.alloc_shared((2, a_rows + 1, a_columns + 1), dtype)
            b = T.alloc_fragment(b_shape, dtype)
            c = T.alloc_shared((m + 1, n + 1), sum_dtype)
            inner_a, inner_c = a[s, s : s + a_rows, s : s + a_columns], c[s : s + m, s : s + n]
            T.copy(A, inner_a)
            T.copy(B, b)
            T.fill(c, 7 if sum_dtype == "int32" else float("nan"))
            for step in T.serial(2):
                T.gemm(inner_a, b, inner_c, transpose_a, transpose_b, clear_accum=step == 0)
            T.copy(inner_c, C[0, :, :])
            past_a, past_b = A[0 : a_rows + 2, 0 : a_columns + 2], B[0 : b_rows + 2, 0 : b_columns + 2]
            T.gemm(past_a, past_b, C[1, 0 : m + 2, 0 : n + 2], transpose_a, transpose_b)

    a, b = (rng.integers(-2, 3, shape) for shape in (a_shape, b_shape))
    c = np.ones((2, m, n), sum_dtype)
    kernel = run(main, a.astype(dtype), b.astype(dtype), c, 1)
    product = (a.T if transpose_a else a) @ (b.T if transpose_b else b)
    np.testing.assert_array_equal(c, [2 * product, product + 1])
    assert "vector kernel" in str(kernel.report)


def test_gemm_may_overwrite_its_own_operand(rng):
    @T.prim_func
    def main(X: T.Tensor((80, 80))):
        with T.Kernel(1):
            x = T.alloc_shared((80, 80), "float32")
            T.copy(X, x)
            T.gemm(x[:, 8:80], x[8:80, :], x)
            T.copy(x, X)

    x = rng.integers(-3, 4, (80, 80)).astype("float32")
    wanted = x + x[:, 8:] @ x[8:]
    run(main, x)
    np.testing.assert_array_equal(x, wanted)


@pytest.mark.parametrize("dtype", ["int64", "float32", "float16", "bfloat16"])
def test_atomics_from_many_blocks_lose_nothing(dtype):
    blocks, width = 250, 4096

    @T.prim_func
    def main(X: T.Tensor((3, width), dtype), Tickets: T.Tensor((blocks, width), dtype)):
        with T.Kernel(blocks) as block:
            for i in T.Parallel(width):
                Tickets[block, i] = T.atomic_add(X[0, i], 1, return_prev=True)
                T.atomic_max(X[1, i], block)
                T.atomic_min(X[2, i], -block, memory_order="acq_rel")

    x, tickets = np.zeros((3, width), dtype), np.zeros((blocks, width), dtype)
    run(main, x, tickets)
    assert (x.astype("int64").T == [blocks, blocks - 1, 1 - blocks]).all()
    assert (np.sort(tickets.astype("int64"), axis=0).T == np.arange(blocks)).all()


def test_large_tiles_and_arrays_stay_off_the_stack():
    count = 4 << 20

    @T.prim_func
    def main(Y: T.Tensor((2,), "int32")):
        with T.Kernel(2) as block:
            tile = T.alloc_shared((count,), "int32")
            own = T.alloc_local((4096,), "int32")
            for i in T.Parallel(count):
                tile[i] = i + block
            for i in T.serial(4096):
                own[i] = tile[count - 1 - i]
            Y[block] = own[block * 4095]

    y = np.zeros(2, "int32")
    run(main, y)
    assert y.tolist() == [count - 1, count - 4095]


def test_printed_text_stays_text_and_assertions_name_their_line(capfd):
    text = '100%s "é" \\ ??/ */'

    @T.prim_func
    def main(X: T.Tensor((1,), "float16")):
        with T.Kernel(1):
            T.print(X[0], msg=text)
            T.device_assert(X[0] > 0, msg=text)

    kernel = run(main, np.array([1.5], "float16"))
    printed = capfd.readouterr().out
    assert text in printed and "1.5" in printed
    with pytest.raises(tegula.Error, match=r"test_cpu\.py:\d+") as failure:
        kernel(np.array([-1], "float16"))
    assert text in str(failure.value)


def test_deep_and_shared_expressions(compile_for, rng):
    def mix(x, select):
        for step in range(4):
            x = select(x > step, x // 3 + x % 5, x * 2 - step)
        for step in range(300):
            x = (x ^ step) + 1
        return x

    @T.prim_func
    def main(X: T.Tensor((64,), "int32")):
        with T.Kernel(1):
            for i in T.Parallel(64):
                X[i] = mix(X[i], T.if_then_else)

    x = rng.integers(0, 1000, 64, "int32")
    wanted = mix(x, np.where)
    compile_for(main)(x)
    np.testing.assert_array_equal(x, wanted)


def test_grid_extents_may_use_any_integer_arithmetic():
    def extent(n, select, truncdiv, absolute):
        return select(n < 3, absolute(n) >> 1, truncdiv(-n, 2) + (n << 1)) + (n & 3) + select(n == 5, 2, 0) - 1

    @T.prim_func
    def main(Y: T.Tensor((32,), "int32"), n: T.int32):
        with T.Kernel(extent(n, T.if_then_else, T.truncdiv, T.abs)) as block:
            Y[block] = 1

    kernel = tegula.compile(main, target="cpu")
    for n in range(-9, 10):
        y = np.zeros(32, "int32")
        kernel(y, n)
        assert y.sum() == max(extent(n, np.where, lambda a, b: int(a / b), abs), 0)


def test_any_name_is_safe(compile_for):
    @T.prim_func
    def main(NULL: T.Tensor((4,), "int32"), __global__: T.Tensor((4,), "int32"), threadIdx: T.int32):
        with T.Kernel(1) as tg:
            M_PI = T.alloc_shared((4,), "int32")
            for größe in T.Parallel(4):
                double = NULL[größe] + threadIdx
                double_ = double * NULL[größe]
                変数 = double_ - NULL[tg]
                _ = 変数 + NULL[1]
                M_PI[größe] = _ + double + double_ + 変数
            T.copy(M_PI, __global__)

    x, y = np.array([2, 3, 5, 7], "int32"), np.zeros(4, "int32")
    compile_for(main)(x, y, 10)
    np.testing.assert_array_equal(y, 3 * (x + 10) * x + x + 10 - 2 * x[0] + x[1])
