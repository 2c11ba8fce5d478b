"""Views, overlaps, extents, negative bounds and numbers at the edges: the right value, or a clear error."""

import functools

import numpy as np
import pytest

import tegula
import tegula.language as T
from tegula import _core


def viewing(base, shape_of, dtype="uint8", wanted=lambda n, h: True):
    """Counts a view's elements in `Seen[0]`, and gives the first byte of its last row in `Seen[1]`."""
    n = T.dynamic("n")

    @T.prim_func
    def main(X: T.Tensor((*base, n), "uint8"), h: T.int32, Seen: T.Tensor(2, "int32")):
        with T.Kernel(1, threads=32):
            view = T.view(X, shape_of(n, h), dtype)
            if wanted(n, h):
                Seen[0], Seen[1] = view.shape[0] * view.shape[1], view[view.shape[0] - 1, 0] & 255

    kernel = tegula.compile(main, target="cpu")

    def run(length, h=1, kernel=kernel):
        seen = np.zeros(2, "int32")
        kernel(np.arange(np.prod((*base, length)), dtype="uint8").reshape(*base, length), h, seen)
        return seen.tolist()

    run.kernel = kernel
    return run


def test_a_view_is_checked_against_the_sizes_of_each_call(tmp_path):
    words = viewing((2,), lambda n, h: (2, n // 4), "uint32")
    assert words(8) == [4, 8]
    words.kernel.save(tmp_path / "words.tegula")
    for kernel in (words.kernel, tegula.load(tmp_path / "words.tegula")):
        with pytest.raises(
            tegula.Error, match=r"edges.py:\d+, the view `view` .* differs in size .*\(n = 6, from `X`\)"
        ):
            words(6, kernel=kernel)
    padded = viewing((), lambda n, h: (T.ceildiv(n, 4), 4))
    assert padded(8) == [8, 4]
    with pytest.raises(tegula.Error, match="differs in size"):
        padded(5)
    rows = viewing((), lambda n, h: (n // h, h))
    assert rows(176, 88) == [176, 88]
    assert rows(6, 4) == [4, 0]
    assert viewing((2,), lambda n, h: (2 * n // 4, 4))(5) == [8, 4]


def test_a_view_that_a_call_does_not_use_need_not_fit():
    words = viewing((2,), lambda n, h: (2, n // 4), "uint32", lambda n, h: h > 0)
    assert words(6, 0) == [0, 0]
    with pytest.raises(tegula.Error, match="differs in size"):
        words(6, 1)


@pytest.mark.parametrize("from_memory", [False, True])
def test_the_kernel_checks_a_view_that_the_call_cannot(from_memory):
    @T.prim_func
    def main(X: T.Tensor((2, 12), "int32"), Width: T.Tensor(1, "int32"), shift: T.int32):
        with T.Kernel(1):
            width = Width[0] if from_memory else 1 << shift
            T.reshape(X, (2, 12 // width, width))[1, 0, 0] = 1

    kernel, x = tegula.compile(main, target="cpu"), np.zeros((2, 12), "int32")
    kernel(x, np.array([4], "int32"), 2)
    assert np.flatnonzero(x).tolist() == [12]
    with pytest.raises(tegula.Error, match="differs in size"):
        kernel(x, np.array([8], "int32"), 3)


def test_tile_operations_read_before_they_write(compile_for, rng):
    @T.prim_func
    def main(X: T.Tensor((8, 64), "int32"), Y: T.Tensor((8, 8, 64), "int32"), count: T.int32):
        with T.Kernel(1, threads=32):
            s, f = T.alloc_shared((8, 64), "int32"), T.alloc_fragment((8, 64), "int32")
            steps = [
                lambda: T.copy(s[0:7, :], s[1:8, :]),
                lambda: T.copy(s[2, 0:count], s[2, 3 : 3 + count]),
                lambda: T.copy(s[0, :], T.reshape(s, (512,))[5:69]),
                lambda: T.cumsum(s[0, 0:63], s[0, 1:64], dim=1),
                lambda: T.transpose(s[0:8, 0:8], s[0:8, 2:10]),
                lambda: T.atomic_add(s[:, 1:64], s[:, 0:63]),
            ]
            for index, step in enumerate(steps):
                T.copy(X, s)
                step()
                T.copy(s, Y[index, :, :])
            T.copy(X, f)
            T.copy(f[0:7, :], f[1:8, :])
            T.copy(f, Y[6, :, :])
            T.copy(X, Y[7, :, :])
            T.copy(Y[7, 0:7, :], Y[7, count - 39 : count - 32, :])
            own = T.alloc_local(4, "int32")
            T.copy(X[0, 0:4], own)
            T.copy(own[0:3], own[1:4])
            T.copy(own, Y[0, 0, 0:4])

    x = rng.integers(0, 99, (8, 64), "int32")
    expected = np.stack([x] * 8)
    expected[[0, 6, 7], 1:] = x[:7]
    expected[1, 2, 3:43] = x[2, :40]
    expected[2].reshape(-1)[5:69] = x[0]
    expected[3, 0, 1:] = x[0, :63].cumsum()
    expected[4, :, 2:10] = x[:, :8].T
    expected[5, :, 1:] += x[:, :63]
    expected[0, 0, 1:4] = x[0, :3]
    np.testing.assert_array_equal(compile_for(main, out_idx=1)(x, 40), expected)


def test_a_long_part_of_a_tensor_moves_along_itself(compile_for):
    @T.prim_func
    def main(X: T.Tensor((2, 200), "int32"), source: T.int32, target: T.int32, count: T.int32):
        with T.Kernel(1, threads=32):
            T.copy(X[:, source : source + count], X[:, target : target + count])

    kernel = compile_for(main)
    for source, target in [(0, 3), (3, 0), (5, 5), (0, 100)]:
        x = np.arange(400, dtype="int32").reshape(2, 200)
        expected = x.copy()
        expected[:, target : target + 90] = x[:, source : source + 90]
        kernel(x, source, target, 90)
        np.testing.assert_array_equal(x, expected)


def test_rows_and_blocks_chosen_by_data_are_copied_directly():
    @T.prim_func
    def main(X: T.Tensor((64, T.dynamic("n"))), At: T.Tensor(2, "int32")):
        with T.Kernel(1):
            a, b = At[0], At[1]
            T.copy(X[a, :], X[b, :])
            T.copy(X[a * 8 : a * 8 + 8, 0:64], X[b * 8 : b * 8 + 8, 0:64])

    assert "X_copy" not in tegula.lower(main, "cuda:sm_90a").kernel_source
    assert str(main).count("if ") == 0


def test_an_extent_beyond_32_bits_is_refused_and_not_cut():
    @T.prim_func
    def main(X: T.Tensor(8, "int32"), Length: T.Tensor(1, "int64"), filled: T.int64):
        with T.Kernel(1):
            T.fill(X[0:filled], 1)
            length = Length[0]
            for _ in T.Parallel(1):
                for i in T.Parallel(length):
                    X[i] += 2

    kernel = tegula.compile(main, target="cpu")
    for length, expected in [(2, [3, 3, 1, 0]), (2 - 2**32, [1, 1, 1, 0])]:
        x = np.zeros(8, "int32")
        kernel(x, np.array([length]), 3)
        assert x[:4].tolist() == expected
    for length, filled in [(2**32 + 2, 3), (2, 2**32 + 3)]:
        with pytest.raises(tegula.Error, match="over the limit of 2147483647"):
            kernel(x, np.array([length]), filled)


def test_long_steps_reach_the_end_of_int32(compile_for):
    @T.prim_func
    def main(n: T.int32, step: T.int32, Counts: T.Tensor(3, "int32")):
        with T.Kernel(1, threads=1):
            for index, bounds in enumerate([(0, n, 1 << 28), (n, 0, -(1 << 28)), (0, n, step)]):
                count = T.alloc_var("int32")
                for _ in range(*bounds):
                    count += 1
                Counts[index] = count

    kernel, counts = compile_for(main), np.zeros(3, "int32")
    for n in (2**31 - 5, 2**29, 1, 0, -7):
        kernel(n, 1 << 28, counts)
        assert counts.tolist() == [len(range(0, n, 1 << 28))] * 3


def test_products_of_data_index_a_huge_tensor():
    m, n = T.dynamic("m, n")

    @T.prim_func
    def main(X: T.Tensor((m, n), "uint8"), Row: T.Tensor(1, "int32"), Found: T.Tensor(3, "int32")):
        with T.Kernel(1, threads=32):
            line, row = T.reshape(X, (m * n,)), Row[0]
            Found[0] = line[Row[0] * n]
            T.copy(line[row * n + 1], Found[1:3])

    x = np.zeros((70_000, 32_768), "uint8")
    x[-1, :3] = 5, 6, 7
    assert tegula.compile(main, -1, target="cpu")(x, np.array([69_999], "int32")).tolist() == [5, 6, 7]


def test_offsets_into_a_huge_tensor_are_no_hashes():
    rows, length = 16_384, 151_655

    @T.prim_func
    def main(X: T.Tensor(rows * length, "uint8"), Label: T.Tensor(rows, "int32"), Found: T.Tensor((rows, 2), "uint8")):
        with T.Kernel(rows, threads=1) as row:
            place = row * length + Label[row]
            Found[row, 0] = X[place]
            Found[row, 1] = X[T.min(row * length + Label[row], rows * length - 1)]

    x = np.zeros(rows * length, "uint8")
    x[5 - length] = 7
    assert tegula.compile(main, -1, target="cpu")(x, np.full(rows, 5, "int32"))[-1].tolist() == [7, 7]


@pytest.mark.parametrize("blocks", [1, 2])
def test_provably_negative_bounds_count_from_the_end(blocks):
    @T.prim_func
    def main(X: T.Tensor(12, "int32"), Y: T.Tensor((2, 4, 4), "int32")):
        with T.Kernel(blocks, threads=32) as block:
            middle = X[4:8]
            for k in T.Parallel(4):
                Y[block, 0, k] = middle[-1 - k]
            for k in range(2):
                T.copy(X[-(k + 3) :], Y[block, 1, :])
                T.copy(X[: -(k + 3)], Y[block, 2, :])
            T.copy(X[(block - 1) * 4 : block * 4], Y[block, 3, :])

    y = tegula.compile(main, -1, target="cpu")(np.arange(12, dtype="int32"))
    assert y[0].tolist() == [[7, 6, 5, 4], [8, 9, 10, 11], [0, 1, 2, 3], [0, 0, 0, 0]]


def divisions(dtype, count):
    @T.prim_func
    def main(X: T.Tensor(count, dtype), Y: T.Tensor(count, dtype), Z: T.Tensor((2, count), dtype)):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(count):
                Z[0, i], Z[1, i] = X[i] % Y[i], X[i] // Y[i]

    return main


def check_divisions(compile_it, dtype):
    sizes = np.array([0, 0.1, 1, 5, 7, 1e4, min(1e9, float(np.finfo(dtype).max)), np.finfo(dtype).max, np.inf])
    x, y = (grid.ravel().astype(dtype) for grid in np.meshgrid(*[[*sizes, *-sizes, np.nan]] * 2))
    rest, quotient = compile_it(divisions(dtype, x.size), out_idx=-1)(x, y)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(rest, x % y)
        expected = np.where(np.isinf(x), x / y, x // y)
    np.testing.assert_allclose(quotient, expected, rtol=np.finfo(dtype).eps * 2)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_floats_divide_as_in_python(compile_for, dtype):
    check_divisions(compile_for, dtype)


def test_floats_divide_by_a_constant_as_in_python(compile_for, rng):
    divisors = [1.0, 4.0, 0.25, 0.1, 7.0, -2.0]

    @T.prim_func
    def main(X: T.Tensor(512), Z: T.Tensor((len(divisors), 2, 512))):
        with T.Kernel(1):
            for i in T.Parallel(512):
                for row, divisor in enumerate(divisors):
                    Z[row, 0, i], Z[row, 1, i] = X[i] % divisor, X[i] // divisor

    x = (rng.standard_normal(512) * 10.0 ** rng.integers(-9, 12, 512)).astype("float32")
    x[:4] = 0, -1e-45, -4, 4
    found, by = compile_for(main, out_idx=-1)(x), np.float32(divisors)[:, None]
    np.testing.assert_array_equal(found[:, 0], x % by)
    np.testing.assert_allclose(found[:, 1], x // by, rtol=2.0**-22)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_vulkan_computes_exact_remainders(dtype):
    try:
        _core.device_name("vulkan", False, None)
    except tegula.Error:
        pytest.skip("there is no Vulkan device")
    check_divisions(functools.partial(tegula.compile, target="vulkan"), dtype)


def test_a_running_maximum_keeps_a_leading_nan(compile_for):
    @T.prim_func
    def main(X: T.Tensor(5)):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared(5, "float32")
            T.copy(X, tile)
            T.cummax(tile)
            T.copy(tile, X)

    x = np.array([np.nan, np.nan, 1, np.nan, 2], "float32")
    compile_for(main)(x)
    np.testing.assert_array_equal(x, [np.nan, np.nan, 1, 1, 2])


def test_what_follows_a_certain_jump_is_not_out_of_range():
    @T.prim_func
    def main(Y: T.Tensor(2, "int32")):
        with T.Kernel(1):
            tile = T.alloc_shared(1, "int32")
            for k in range(1):
                if k == 0:
                    break
                tile[k + 1] = tile[k]
            for i in T.Parallel(2):
                Y[i] = 3
                continue
                tile[1] = 0

    assert tegula.compile(main, target="cpu", out_idx=0)().tolist() == [3, 3]


def test_each_side_of_a_branch_finalises_its_own_reducer(compile_for):
    def program(first, second):
        @T.prim_func
        def main(Y: T.Tensor((2, 4), "int32")):
            with T.Kernel(2, threads=64) as block:
                total = T.alloc_reducer(4, "int32", replication="all")
                T.clear(total)
                if block == 0:
                    for _, j in T.Parallel(16, 4):
                        total[j] += 1
                    if first:
                        T.finalize_reducer(total)
                else:
                    for _, j in T.Parallel(16, 4):
                        total[j] += 2
                    if second:
                        T.finalize_reducer(total)
                T.copy(total, Y[block, :])

        return main

    y = np.zeros((2, 4), "int32")
    compile_for(program(True, True))(y)
    assert y.tolist() == [[16] * 4, [32] * 4]
    for sides in [(True, False), (False, True)]:
        with pytest.raises(tegula.Error, match="only partial results"):
            program(*sides)


def test_a_later_branch_may_read_a_reducer_that_one_side_finalised():
    @T.prim_func
    def main(Y: T.Tensor((2, 4), "int32")):
        with T.Kernel(2, threads=64) as block:
            total = T.alloc_reducer(4, "int32", replication="all")
            T.clear(total)
            for _, j in T.Parallel(16, 4):
                total[j] += 1
            if block == 0:
                T.finalize_reducer(total)
            else:
                T.fill(Y[1, :], -1)
            if block == 0:
                T.copy(total, Y[0, :])

    assert tegula.compile(main, target="cpu", out_idx=0)().tolist() == [[16] * 4, [-1] * 4]


def test_a_view_is_checked_only_where_it_is_used():
    m, n = T.dynamic("m, n")

    @T.prim_func
    def main(A: T.Tensor((m, n)), rounds: T.int32, Y: T.Tensor(1)):
        with T.Kernel(1, threads=1):
            B = T.reshape(A, (m, n // 4, 4))
            Y[0] = B[1, 0, 0] if n % 4 == 0 else A[1, 0]
            for k in range(rounds):
                Y[0] += B[0, k, 0]

    kernel, a = tegula.compile(main, target="cpu", out_idx=-1), np.arange(12, dtype="float32").reshape(2, 6)
    assert kernel(a, 0)[0] == 6
    with pytest.raises(tegula.Error, match="differs in size"):
        kernel(a, 1)


def test_large_parts_of_two_views_may_interleave():
    @T.prim_func
    def main(A: T.Tensor((256, 512), "int32")):
        with T.Kernel(1):
            T.copy(A[:, 0:256], T.reshape(A, (256, 2, 256))[:, 1, :])

    a = np.arange(256 * 512, dtype="int32").reshape(256, 512)
    left = a[:, :256].copy()
    tegula.compile(main, target="cpu")(a)
    np.testing.assert_array_equal(a, np.hstack([left, left]))


def test_the_last_round_of_a_loop_may_finalise_a_reducer(compile_for):
    @T.prim_func
    def main(Y: T.Tensor(4, "int32")):
        with T.Kernel(1, threads=64):
            total = T.alloc_reducer(4, "int32", replication="all")
            T.clear(total)
            for k in range(3):
                if k == 2:
                    T.finalize_reducer(total)
                else:
                    for _, j in T.Parallel(16, 4):
                        total[j] += 1
            T.copy(total, Y)

    y = np.zeros(4, "int32")
    compile_for(main)(y)
    assert y.tolist() == [32] * 4


def test_a_narrow_reducer_ignores_wider_values_that_lose(compile_for):
    @T.prim_func
    def main(X: T.Tensor(4, "int32"), Ends: T.Tensor(2, "uint8")):
        with T.Kernel(1, threads=32):
            most, least = T.alloc_reducer(1, "uint8", op="max"), T.alloc_reducer(1, "uint8", op="min")
            T.fill(most, 0)
            T.fill(least, 255)
            for i in T.Parallel(4):
                most[0] = T.max(most[0], X[i])
                least[0] = T.min(least[0], 255 - X[i])
            T.finalize_reducer(most)
            T.finalize_reducer(least)
            Ends[0], Ends[1] = most[0], least[0]

    assert compile_for(main, -1)(np.array([-1, 3, 5, -2], "int32")).tolist() == [5, 250]


def test_a_wide_atomic_reads_its_source_first(compile_for):
    @T.prim_func
    def main(X: T.Tensor(8, "float32")):
        with T.Kernel(1, threads=1):
            T.atomic_addx4(X[1], X[0])

    compile_for(main)(x := np.arange(1, 9, dtype="float32"))
    assert x.tolist() == [1, 3, 5, 7, 9, 6, 7, 8]
