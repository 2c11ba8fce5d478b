"""Regions, copies, reductions, scans, atomics, views and layouts."""

import numpy as np
import pytest

import tegula
import tegula.language as T
from tegula import layout


def numbers(*shape, dtype="float32"):
    return np.arange(1, np.prod(shape) + 1).astype(dtype).reshape(shape)


def test_copy_extents(compile_for):
    @T.prim_func
    def main(X: T.Tensor((2, 6, 3, 8)), Ends: T.Tensor(2, "int32"), Y: T.Tensor((8, 4, 8))):
        with T.Kernel(1, threads=32):
            tile, held = T.alloc_shared((4, 8), "float32", scope="shared"), T.alloc_fragment((4, 8), "float16")
            T.copy(X[1, 1:5, 2, :], tile, disable_tma=True, eviction_policy="evict_last", prefer_instruction="sync")
            T.copy(tile, Y[0, 0, 0])
            T.copy(X[0, 1, 1, 0], held, coalesced_width=2)
            T.copy(held, Y[1, :, :])
            T.copy(X[0, 0:2, 0, :], tile)
            T.copy(tile, Y[2, :, :])
            T.copy(tile, Y[3, 0:3, :])
            T.copy(held, Y[4, 0 : Ends[0], :])
            T.copy(X[0, Ends[0] : Ends[0] + 4, 0, -4:], Y[5, :, :-4])
            T.copy(X[0, 0, 0, 0 : Ends[1]], Y[6, 0, 0])
            T.copy(X[1, 1, 1, 1], Y[6, 1, 1])
            T.fill(Y[7, 1 : Ends[0] + 1, 2:4], Ends[1])

    x, y = numbers(2, 6, 3, 8), np.zeros((8, 4, 8), "float32")
    compile_for(main)(x, np.array([2, 5], "int32"), y)
    expected = np.zeros_like(y)
    expected[0], expected[1, :2], expected[2] = x[1, 1:5, 2], x[0, 1, 1:], x[0, :4, 0]
    expected[3, :3], expected[4, :2], expected[5, :, :4] = x[0, :3, 0], x[0, 1, 1:], x[0, 2:, 0, 4:]
    expected[6, 0, :5], expected[6, 1, 1], expected[7, 1:3, 2:4] = x[0, 0, 0, :5], x[1, 1, 1, 1], 5
    np.testing.assert_array_equal(y, expected)


def test_gemm_options(rng):
    @T.prim_func
    def main(A: T.Tensor((16, 8), "float16"), B: T.Tensor((2, 8, 16), "float16"), C: T.Tensor((8, 8))):
        with T.Kernel(1, threads=32):
            total = T.alloc_fragment((8, 8), "float32", scope="metal.simdgroup")
            for k in range(2):
                T.gemm(A, B[k, :, :], total, True, True, T.GemmWarpPolicy.FullRow, clear_accum=k == 0, k_pack=2)
            T.copy(total, C)

    a, b = rng.integers(-4, 5, (16, 8)).astype("float16"), rng.integers(-4, 5, (2, 8, 16)).astype("float16")
    np.testing.assert_array_equal(tegula.compile(main, 2, target="cpu")(a, b), a.T @ b.sum(0).T)


@pytest.mark.parametrize("allocate", [T.alloc_fragment, T.alloc_local])
def test_reductions(allocate, rng):
    folds = {"sum": np.add, "max": np.maximum, "min": np.minimum, "abssum": np.add, "absmax": np.maximum}
    folds |= {"bitand": np.bitwise_and, "bitor": np.bitwise_or, "bitxor": np.bitwise_xor}

    @T.prim_func
    def main(X: T.Tensor((4, 6), "int32"), Y: T.Tensor((len(folds) + 1, 4), "int32")):
        with T.Kernel(1, threads=1):
            tile, out, column = allocate((4, 6), "int32"), allocate(4, "int32"), allocate((4, 1), "int32")
            T.copy(X, tile)
            for row, name in enumerate(folds):
                getattr(T, f"reduce_{name}")(tile, out)
                T.copy(out, Y[row, :])
            T.fill(column, 100)
            T.reduce_sum(tile, column, dim=1, clear=False, batch=1)
            T.copy(column, Y[-1, :])

    x = rng.integers(-50, 50, (4, 6)).astype("int32")
    expected = [fold.reduce(abs(x) if "abs" in name else x, axis=1) for name, fold in folds.items()]
    np.testing.assert_array_equal(tegula.compile(main, 1, target="cpu")(x), [*expected, x.sum(1) + 100])


def test_scans_nan_and_transposition(rng):
    @T.prim_func
    def main(X: T.Tensor((4, 4)), Y: T.Tensor((4, 4, 4))):
        with T.Kernel(1, threads=32):
            tile, out = T.alloc_shared((2, 4, 4), "float32"), T.alloc_shared((4, 4), "float32")
            peak = T.alloc_fragment(4, "float32")
            T.copy(X, tile[1, :, :])
            T.transpose(tile[1, :, :], out)
            T.copy(out, Y[0, :, :])
            T.cummax(tile[1, :, :], out, dim=-1, reverse=True)
            T.copy(out, Y[1, :, :])
            T.copy(X, out)
            T.cumsum(out)
            T.copy(out, Y[2, :, :])
            T.copy(X, out)
            out[0, 0] = float("nan")
            for row, propagates in enumerate([False, True, False, True]):
                (T.reduce_max if row < 2 else T.reduce_min)(out, peak, nan_propagate=propagates)
                T.copy(peak, Y[3, row, :])

    x = rng.integers(-9, 9, (4, 4)).astype("float32")
    holed = np.where(numbers(4, 4) == 1, np.nan, x)
    peaks = [fold(holed, axis=1) for fold in (np.nanmax, np.max, np.nanmin, np.min)]
    expected = [x.T, np.maximum.accumulate(x[:, ::-1], 1)[:, ::-1], x.cumsum(0), peaks]
    np.testing.assert_array_equal(tegula.compile(main, 1, target="cpu")(x), expected)


def test_atomics(compile_for):
    @T.prim_func
    def main(X: T.Tensor((3, 8), "int32"), Y: T.Tensor((8, 8), "int32")):
        with T.Kernel(3, threads=32) as block:
            row = T.alloc_fragment(8, "int32")
            T.copy(X[block, :], row)
            T.atomic_add(Y[0, 0], row, use_tma=True, loop_layout=T.Fragment(8, lambda i: (7 - i, 0)))
            T.atomic_max(Y[1, :], row, memory_order="acq_rel")
            T.atomic_min(Y[2, 2:], -block)
            for i in T.Parallel(8):
                T.atomic_or(Y[3, i], 1 << block)
                T.atomic_store(Y[4, i], T.atomic_load(X[0, i], "acquire"), "release")
            for i in T.Parallel(2):
                T.atomic_addx4(Y[5, i * 4], X[block, i * 4])
                T.atomic_addx2(Y[6, i * 2], X[block, i * 2])

    x, y = numbers(3, 8, dtype="int32"), np.zeros((8, 8), "int32")
    compile_for(main)(x, y)
    half = x.sum(0) * (np.arange(8) < 4)
    np.testing.assert_array_equal(y, [x.sum(0), x[2], [0, 0] + [-2] * 6, [7] * 8, x[0], x.sum(0), half, [0] * 8])


def test_reducers_in_both_spellings(compile_for):
    @T.prim_func
    def main(X: T.Tensor((4, 24), "int32"), Y: T.Tensor((3, 4), "int32")):
        with T.Kernel(1, threads=32):
            peak, result = T.alloc_reducer(4, "int32", op="max"), T.alloc_fragment(4, "int32")
            total = T.alloc_reducer(4, "int32", replication="all")
            T.reducer_init(peak, 30)
            T.clear(total)
            for i, j in T.Parallel(4, 24):
                T.reducer_update(peak[i], X[i, j])
                total[i] += X[i, j]
                total[i] = 3 + total[i] - 1
            T.finalize_reducer(peak, result)
            T.finalize_reducer(total)
            T.copy(result, Y[0, :])
            T.copy(total, Y[1, :])
            for i in T.Parallel(4):
                total[i] += 1
            T.copy(total, Y[2, :])

    x = numbers(4, 24, dtype="int32")
    expected = [np.maximum(x.max(1), 30), x.sum(1) + 48, x.sum(1) + 49]
    np.testing.assert_array_equal(compile_for(main, out_idx=1)(x), expected)


def test_im2col_gathers_padded_patches():
    assert T.c2d_im2col is T.im2col

    @T.prim_func
    def main(Image: T.Tensor((2, 7, 6, 2)), Patches: T.Tensor((16, 24))):
        with T.Kernel(2, 3) as (m, k):
            tile = T.alloc_shared((8, 8), "float32")
            T.im2col(Image, tile, m, k, 3, 2, 2, 1)
            T.copy(tile, Patches[m * 8, k * 8])

    image = numbers(2, 7, 6, 2)
    padded = np.pad(image, ((0, 0), (1, 1), (1, 1), (0, 0)))
    rows = [padded[n, y : y + 5 : 2, x : x + 5 : 2].ravel() for n in range(2) for y in (0, 2, 4) for x in (0, 2)]
    np.testing.assert_array_equal(tegula.compile(main, 1, target="cpu")(image), np.pad(rows, ((0, 4), (0, 6))))


def test_views_addresses_safe_values_and_tests(compile_for):
    @T.prim_func
    def main(X: T.Tensor((4, 8), "int32"), Flags: T.Tensor((2, 40), "bool"), Y: T.Tensor((5, 8), "int32")):
        with T.Kernel(1, threads=32):
            T.annotate_safe_value({X: -1})
            tile = T.alloc_shared((4, 8), "int32")
            T.copy(X, tile)
            flat, halves = T.reshape(tile, 32), T.view(X, (4, 16), "int16")
            older = T.Tensor((8, 4), "int32", tile.data)
            for i in T.Parallel(8):
                Y[0, i] = flat[i * 4]
                Y[1, i] = halves[1, i]
                Y[2, i] = older[i, 3]
                Y[3, i] = X[i, 0]
                Y[4, i] = T.any_of(Flags[i % 2, :]) + 2 * T.all_of(Flags[0, i * 4 : i * 4 + 4])

    x, flags = numbers(4, 8, dtype="int32"), np.zeros((2, 40), bool)
    flags[0, 4:10] = True
    expected = [
        x.ravel()[::4],
        x.view("int16")[1, :8],
        x.ravel()[3::4],
        [*x[:, 0], -1, -1, -1, -1],
        [1, 2, 1, 0, 1, 0, 1, 0],
    ]
    np.testing.assert_array_equal(compile_for(main, out_idx=2)(x, flags), expected)


def test_tensors_at_addresses_and_overlapping_tensors():
    @T.prim_func
    def main(Table: T.Tensor(2, T.ptr), out: T.ptr, A: T.Tensor(4), B: T.Tensor(4)):
        Y = T.make_tensor(out, (2, 3), "float32")
        with T.Kernel(2, threads=1) as block:
            row = T.make_tensor(Table[block], 3, "float32", strides=[2])
            T.copy(row, Y[block, :])
        with T.Kernel(1, threads=1):
            T.annotate_restrict_buffers(A, B)
            for i in range(4):
                B[i] = A[i] + 1

    x, y, chain = numbers(2, 6), np.zeros((2, 3), "float32"), np.zeros(5, "float32")
    table = np.array([x[1].ctypes.data, x[0].ctypes.data], "int64")
    tegula.compile(main, target="cpu")(table, y.ctypes.data, chain[:4], chain[1:])
    np.testing.assert_array_equal(y, x[::-1, ::2])
    np.testing.assert_array_equal(chain, range(5))


def test_layout_objects():
    padded = T.Layout((4, 6), lambda i, j: [j // 2, i * 3 + j % 2])
    assert (padded.get_input_shape(), padded.get_output_shape(), padded(3, 5)) == ([4, 6], [3, 11], [2, 10])
    assert T.Layout((64, 4096, 32, 128), lambda b, s, h, d: [b, s // 8, h, d, s % 8]).get_output_shape()[1] == 512
    pairs = T.Fragment((2, 4), forward_thread_fn=lambda i, j: i * 2 + j // 2)
    assert (pairs.get_thread_size(), pairs.map_forward_thread([1, 3]), pairs.replicate(3).get_thread_size()) == (
        4,
        3,
        12,
    )
    assert pairs.repeat([2, 3]).map_forward_thread([3, 11]) == 3
    assert pairs.repeat([2, 3], repeat_on_thread=True).map_forward_thread([2, 4]) == 16
    assert pairs.repeat([2, 3], repeat_on_thread=True, lower_dim_first=False).map_forward_thread([2, 4]) == 12
    assert layout.Layout is T.Layout and layout.Fragment is T.Fragment


def test_layouts_on_shared_buffers_and_global_tensors(compile_for):
    makers = [layout.make_swizzled_layout, layout.make_wgmma_swizzled_layout, layout.make_linear_layout]
    makers += [getattr(layout, f"make_{part}_bank_swizzled_layout") for part in ("full", "half", "quarter")]
    makers.append(lambda tile: lambda i, j: j * 9 + i)
    starts = []

    @T.prim_func
    def main(X: T.Tensor((8, 32)), Y: T.Tensor((8, 32))):
        with T.Kernel(1, threads=32):
            held = T.alloc_fragment((8, 32), "float32")
            T.annotate_layout({held: layout.make_fully_replicated_layout_fragment(held, 32)})
            T.copy(X, held)
            for make in makers:
                tile = T.alloc_shared((8, 32), "float32")
                T.annotate_layout({tile: make(tile)})
                starts.append(make(tile)(5, 0))
                T.copy(held, tile)
                for i, j in T.Parallel(8, 32):
                    held[i, j] = tile[i, 31 - j] + 1
            T.copy(held[:4, :], Y[4, 0])
            T.copy(held[4:, :], Y[:4, :])
            T.copy(held, Y[8, 0])
            T.annotate_layout({Y: T.Layout((8, 32), lambda i, j: [j, i])})

    assert starts == [[180], [180], [160], [180], [88], [44], 5]
    x = numbers(8, 32)
    np.testing.assert_array_equal(compile_for(main, out_idx=1)(x).reshape(32, 8).T, np.roll(x[:, ::-1], 4, 0) + 7)


def test_views_of_dynamic_sizes_are_compared_as_products():
    def program(shape_of):
        sizes = T.dynamic("a, b, c, other")

        @T.prim_func
        def main(A: T.Tensor((*sizes[:3], 8)), B: T.Tensor((sizes[3],))):
            with T.Kernel(1):
                view = T.reshape(A, shape_of(*sizes))
                B[0] = view[(5,) * len(view.shape)]

        return main

    a, b = np.arange(240, dtype="float32").reshape(2, 3, 5, 8), np.zeros(1, "float32")
    tegula.compile(program(lambda a, b, c, other: (a * b * c * 8,)), target="cpu")(a, b)
    assert b[0] == 5
    for _ in range(8):  # The answer must not depend on how many variables were made before.
        program(lambda a, b, c, other: (c * a, 8 * b))
        with pytest.raises(tegula.Error, match="differs in size"):
            program(lambda a, b, c, other: (a * b * other, 8))


def test_the_largest_magnitude_is_never_negative(compile_for):
    @T.prim_func
    def main(X: T.Tensor((2, 32), "float32"), Out: T.Tensor((2,), "float32")):
        with T.Kernel(1, threads=32):
            tile, largest = T.alloc_fragment((2, 32), "float32"), T.alloc_fragment((2,), "float32")
            T.copy(X, tile)
            T.reduce_absmax(tile, largest)
            T.copy(largest, Out)

    x = np.full((2, 32), np.nan, np.float32)
    x[1, 7] = -3
    assert compile_for(main, out_idx=1)(x).tolist() == [0, 3]
