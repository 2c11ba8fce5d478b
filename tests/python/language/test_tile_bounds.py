"""Accesses at and beyond the edges of shared buffers, fragments and local arrays."""

import numpy as np
import pytest

import tegula
import tegula.language as T


@pytest.mark.parametrize("names_threads", [False, True])
def test_cpu_refuses_an_index_from_memory_that_leaves_a_tile(names_threads):
    @T.prim_func
    def main(Keys: T.Tensor((4,), "int32"), Out: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            table = T.alloc_shared((32,), "int32")
            values = T.alloc_fragment((32,), "int32")
            own = T.alloc_local((4,), "int32")
            T.fill(own, 1)
            T.fill(values, 2)
            for i in T.Parallel(32):
                table[i] = T.get_thread_binding() // 32 + i if names_threads else i
            own[Keys[0]] = 1
            T.clear(table[Keys[1] : Keys[1] + 2])
            for i in T.Parallel(32):
                at = Keys[3]
                masked = table[at]
                Out[i] = values[Keys[2]] + table[i] + own[0] + T.if_then_else(at < 40, masked, 0)

    kernel = tegula.compile(main, target="cpu", out_idx=-1)
    assert kernel(np.array([3, 30, 31, 1 << 30], "int32")).tolist() == [*range(3, 33), 3, 3]
    for name, keys in {"own": [4, 0, 0, 0], "table": [0, 31, 0, 0], "values": [0, 0, -1, 0]}.items():
        with pytest.raises(tegula.Error, match=f"test_tile_bounds.py.*leaves axis 0 of `{name}`"):
            kernel(np.array(keys, "int32"))
    with pytest.raises(tegula.Error, match="`at` leaves axis 0 of `table`"):
        kernel(np.array([0, 0, 0, 39], "int32"))


def test_a_call_whose_size_overruns_a_tile_is_refused(compile_for):
    n = T.dynamic("n")

    @T.prim_func
    def main(A: T.Tensor((n,)), B: T.Tensor((n,))):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((64,), "float32")
            for i in T.Parallel(n):
                tile[i] = A[i]
            for i in T.Parallel(n):
                B[i] = tile[n - 1 - i]

    kernel, a = compile_for(main, out_idx=-1), np.arange(68, dtype="float32")
    np.testing.assert_array_equal(kernel(a[:64]), a[63::-1])
    with pytest.raises(
        tegula.Error, match=r"main\(\): at test_tile_bounds.py:\d+, the index `i` leaves axis 0 of `tile`"
    ):
        kernel(a)


def test_a_read_past_a_tile_may_be_masked_afterwards(compile_for):
    @T.prim_func
    def main(A: T.Tensor((40,)), Padded: T.Tensor((2, 64)), Short: T.Tensor((40,))):
        with T.Kernel(1, threads=32):
            values = T.alloc_fragment((40,), "float32")
            tile = T.alloc_shared((40,), "float32")
            T.copy(A, values)
            T.copy(A, tile)
            for i in T.Parallel(64):
                value = values[i] * 2
                Padded[0, i] = T.if_then_else(i < 40, value, -1)
                Padded[1, i] = (tile[i] > 9) & (i < 40)
                Short[i] = tile[i]

    a = np.arange(40, dtype="float32")
    padded, short = compile_for(main, out_idx=[1, 2])(a)
    assert padded.tolist() == [[*(2 * a), *[-1] * 24], [0] * 10 + [1] * 30 + [0] * 24]
    np.testing.assert_array_equal(short, a)


def test_a_fragment_that_only_loops_use_grows_to_fit_them(compile_for):
    @T.prim_func
    def main(A: T.Tensor((4, 48)), B: T.Tensor((4, 48))):
        with T.Kernel(1, threads=32):
            small = T.alloc_fragment((1, 2), "float32")
            for i, j in T.Parallel(4, 48):
                small[i, j] = A[i, j]
            for i, j in T.Parallel(4, 48):
                B[i, j] = small[3 - i, j]

    a = np.arange(192, dtype="float32").reshape(4, 48)
    np.testing.assert_array_equal(compile_for(main, out_idx=-1)(a), a[::-1])


def test_a_scan_stops_at_a_length_that_the_kernel_reads(compile_for, rng):
    @T.prim_func
    def main(X: T.Tensor((3, 50), "int32"), Length: T.Tensor((1,), "int32"), Y: T.Tensor((2, 3, 50), "int32")):
        with T.Kernel(threads=64):
            tile = T.alloc_shared((3, 50), "int32")
            peaks = T.alloc_fragment((3, 50), "int32")
            T.copy(X, tile)
            T.fill(peaks, 1)
            T.cummax(tile[:, 0 : Length[0]], peaks[:, 0 : Length[0]], dim=1, reverse=True)
            T.cumsum(tile[1, 5 : 5 + Length[0]], dim=1)
            T.copy(tile, Y[0, :, :])
            T.copy(peaks, Y[1, :, :])

    kernel, x = compile_for(main, out_idx=-1), rng.integers(-99, 0, (3, 50)).astype("int32")
    for length in (0, 17, 45):
        sums, peaks = x.copy(), np.ones_like(x)
        sums[1, 5 : 5 + length] = x[1, 5 : 5 + length].cumsum()
        peaks[:, :length] = np.maximum.accumulate(x[:, :length][:, ::-1], axis=1)[:, ::-1]
        np.testing.assert_array_equal(kernel(x, np.array([length], "int32")), [sums, peaks])


def test_large_overlapping_parts_of_two_views_are_read_first(compile_for):
    @T.prim_func
    def main(A: T.Tensor((2 * 192, 192), "int32")):
        with T.Kernel(2) as block:
            narrow = T.reshape(A, (2, 384, 96))
            T.copy(narrow[block, 0:192, :], A[block * 192 : block * 192 + 192, 0:96])

    a = np.arange(2 * 192 * 192, dtype="int32").reshape(384, 192)
    expected = np.hstack([a.reshape(2, 384, 96)[:, :192].reshape(384, 96), a[:, 96:]])
    compile_for(main)(a)
    np.testing.assert_array_equal(a, expected)
