"""Sums that nothing cleared, or that several iterations of a parallel loop add into."""

import numpy as np
import pytest

import tegula
import tegula.language as T


def choices(program, target="cuda:sm_80"):
    return {entry.subject: entry.choice for entry in tegula.lower(program, target).report.schedule}


def test_accumulators_that_nothing_set_start_afresh_in_each_block(compile_for, rng):
    @T.prim_func
    def main(A: T.Tensor((64, 32), "float16"), Products: T.Tensor((64, 16)), Rows: T.Tensor((5, 64))):
        with T.Kernel(4, threads=32) as block:
            a = T.alloc_shared((16, 16), "float16")
            c = T.alloc_fragment((16, 16), "float32")
            peak = T.alloc_fragment((16,), "float32")
            shared = T.alloc_shared((16,), "float32")
            maybe = T.alloc_fragment((16,), "float32")
            own = T.alloc_local((2,), "float32")
            if block == 1:
                T.fill(maybe, 100)
            for k in T.serial(2):
                fresh = T.alloc_fragment((16,), "float32")
                T.copy(A[block * 16, k * 16], a)
                T.gemm(a, a, c)
                T.reduce_max(a, peak, dim=1, clear=False)
                own[k] += 3
                for i in T.Parallel(16):
                    old = shared[i]
                    shared[i] = old + a[i, 0]
                    fresh[i] += a[i, 1]
                    maybe[i] += 1
                T.copy(fresh, Rows[2, block * 16])
            T.copy(c, Products[block * 16, 0])
            T.copy(peak, Rows[0, block * 16])
            T.copy(shared, Rows[1, block * 16])
            T.copy(maybe, Rows[3, block * 16])
            T.fill(Rows[4, block * 16 : block * 16 + 16], own[0] + own[1])

    a = rng.integers(-5, 0, (64, 32)).astype("float16")
    products, rows = compile_for(main, out_idx=[1, 2])(a)
    tiles = a.astype("float32").reshape(4, 16, 2, 16).transpose(2, 0, 1, 3)
    np.testing.assert_array_equal(products, (tiles @ tiles).sum(0).reshape(64, 16))
    maybe = np.repeat([2, 102, 2, 2], 16)
    np.testing.assert_array_equal(rows, [a.max(1), a[:, 0] + a[:, 16], a[:, 17], maybe, [6] * 64])


def test_a_program_that_sets_its_accumulators_gets_no_fill():
    @T.prim_func
    def main(A: T.Tensor((16, 16), "float16"), flag: T.int32, rounds: T.int32, Out: T.Tensor((4, 16, 16))):
        with T.Kernel(1, threads=32):
            a = T.alloc_shared((16, 16), "float16")
            tiles = [T.alloc_fragment((16, 16), "float32") for _ in range(4)]
            T.copy(A, a)
            if flag > 0:
                T.copy(A, tiles[0])
            if flag <= 0:
                T.clear(tiles[0])
            for k in T.serial(3, rounds):
                T.gemm(a, a, tiles[0])
                T.gemm(a, a, tiles[1], clear_accum=k == 3)
                if k > 3:
                    T.gemm(a, a, tiles[2])
                else:
                    T.clear(tiles[2])
                for i, j in T.Parallel(16, 16):
                    tiles[3][i, j] = T.if_then_else(k == 3, 0, tiles[3][i, j]) + 1
            for index, tile in enumerate(tiles):
                T.copy(tile, Out[index, :, :])

    assert "cleared first" not in choices(main).values()


def test_iterations_that_update_one_element_all_count(compile_for, rng):
    @T.prim_func
    def main(A: T.Tensor((4, 64), "int32"), Rows: T.Tensor((5, 4), "int32"), Groups: T.Tensor((16,), "int32")):
        with T.Kernel(1, threads=128):
            sums = T.alloc_fragment((4,), "int32")
            least = T.alloc_shared((4,), "int32")
            best = T.alloc_shared((4,), "int32")
            place = T.alloc_fragment((4,), "int32")
            groups = T.alloc_fragment((16,), "int32")
            T.fill(sums, 7)
            T.fill(least, 999)
            T.fill(best, -1)
            T.clear(groups)
            for i, j in T.Parallel(4, 64):
                sums[i] += A[i, j]
                least[i] = T.min(least[i], A[i, j])
                Rows[2, i] -= A[i, j]
                group = j // 4
                groups[group] += A[i, j]
            for i, j in T.Parallel(4, 64):
                if A[i, j] > best[i]:
                    best[i] = A[i, j]
                    place[i] = j
            T.copy(sums, Rows[0, :])
            T.copy(least, Rows[1, :])
            T.copy(best, Rows[3, :])
            T.copy(place, Rows[4, :])
            T.copy(groups, Groups)

    a, rows = rng.permutation(256).astype("int32").reshape(4, 64), np.zeros((5, 4), "int32")
    groups = compile_for(main, out_idx=-1)(a, rows)
    np.testing.assert_array_equal(rows, [a.sum(1) + 7, a.min(1), -a.sum(1), a.max(1), a.argmax(1)])
    np.testing.assert_array_equal(groups, a.reshape(4, 16, 4).sum((0, 2)))


def test_a_histogram_in_a_tile_counts_every_iteration(compile_for, rng):
    @T.prim_func
    def main(Keys: T.Tensor((256,), "int32"), Counts: T.Tensor((2, 8), "int32")):
        with T.Kernel(1, threads=64):
            for row, counts in enumerate([T.alloc_shared((8,), "int32"), T.alloc_fragment((8,), "int32")]):
                for i in T.Parallel(256):
                    counts[Keys[i]] += 1
                T.copy(counts, Counts[row, :])

    keys = rng.integers(0, 8, 256).astype("int32")
    np.testing.assert_array_equal(compile_for(main, out_idx=-1)(keys), [np.bincount(keys)] * 2)


def test_iterations_with_elements_of_their_own_are_left_alone():
    n = T.dynamic("n")

    @T.prim_func
    def main(Labels: T.Tensor((64,), "int32"), Y: T.Tensor((n,)), Z: T.Tensor((64, 64))):
        with T.Kernel(4, threads=128) as block:
            for i, j in T.Parallel(8, 64):
                Y[(block * 8 + i) * (n // 32) + j] += 1
                Z[Labels[i], j] *= 2
                if j == 0:
                    Z[i, 1] += 1
                if Labels[i] == j:
                    Z[i, 2] += 1

    assert not {"Y", "Z"} & set(choices(main))


@pytest.mark.parametrize("names_threads", [False, True])
def test_a_variable_summed_in_parallel_holds_the_whole_sum(compile_for, names_threads, rng):
    @T.prim_func
    def main(A: T.Tensor((256,), "int32"), Out: T.Tensor((2,), "int32"), Rest: T.Tensor((256,), "int32")):
        with T.Kernel(1, threads=64):
            total, peak = T.alloc_var("int32", init=5), T.alloc_var("int32")
            for half in T.serial(2):
                for i in T.Parallel(128):
                    total += A[half * 128 + i]
                    peak = T.max(peak, A[half * 128 + i])
            if T.get_thread_binding() == 0 if names_threads else True:
                Out[0] = total * 2
            Out[1] = peak
            for i in T.Parallel(256):
                Rest[i] = total - A[i]

    a = rng.integers(0, 1000, 256).astype("int32")
    out, rest = compile_for(main, out_idx=[1, 2])(a)
    assert out.tolist() == [2 * (a.sum() + 5), a.max()]
    np.testing.assert_array_equal(rest, a.sum() + 5 - a)


def test_each_thread_may_keep_its_share_of_a_variable(compile_for, rng):
    @T.prim_func
    def main(A: T.Tensor((4, 64), "int32"), Columns: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            column = T.alloc_var("int32")
            for k in T.serial(4):
                for i in T.Parallel(64):
                    column += A[k, i]
            for i in T.Parallel(64):
                Columns[i] = column

    a = rng.integers(0, 1000, (4, 64)).astype("int32")
    np.testing.assert_array_equal(compile_for(main, out_idx=-1)(a), a.sum(0))


@pytest.mark.parametrize("in_parallel", [False, True])
def test_a_variable_that_threads_disagree_on_cannot_be_the_result(in_parallel):
    @T.prim_func
    def main(A: T.Tensor((256,)), Out: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=64):
            place = T.alloc_var("int32")
            for i in T.Parallel(256):
                if A[i] < 0:
                    place = i
            for j in T.Parallel(256) if in_parallel else T.serial(1):
                Out[j] = place

    with pytest.raises(tegula.Error, match=r"(?s)threads disagree on `place`.*T.alloc_reducer"):
        tegula.lower(main, "cuda:sm_80")


@pytest.mark.parametrize("later, is_legal", [(lambda a, b: a > 5, True), (lambda a, b: b > 0, False)])
def test_a_reducer_is_read_only_where_it_was_finalised(later, is_legal):
    def trace():
        @T.prim_func
        def main(first: T.int32, second: T.int32, Y: T.Tensor(1, "int32")):
            with T.Kernel(1, threads=64):
                total = T.alloc_reducer(1, "int32")
                T.clear(total)
                for _ in T.Parallel(100):
                    total[0] += 1
                if first > 0:
                    T.finalize_reducer(total)
                if later(first, second):
                    Y[0] = total[0]

        return main

    if is_legal:
        assert tegula.compile(trace(), target="cpu", out_idx=-1)(6, 0).tolist() == [100]
    else:
        with pytest.raises(tegula.Error, match="`total` holds only partial results here unless `0 < first`"):
            trace()


def test_a_sum_is_whole_where_it_chooses_a_place_or_a_branch(compile_for, rng):
    @T.prim_func
    def main(X: T.Tensor(200, "int32"), Marks: T.Tensor(201, "int32"), Large: T.Tensor(1, "int32")):
        with T.Kernel(1, threads=64):
            count, total, large = T.alloc_var("int32"), T.alloc_var("int32"), T.alloc_var("int32")
            for i in T.Parallel(200):
                count += T.int32(X[i] > 0)
                total += X[i]
                large += T.int32(X[i] > 2)
            Marks[count] = total
            if large > 10:
                Large[0] = large

    x, marks, large = rng.integers(-3, 5, 200, "int32"), np.zeros(201, "int32"), np.zeros(1, "int32")
    compile_for(main)(x, marks, large)
    np.testing.assert_array_equal(marks, x.sum() * (np.arange(201) == (x > 0).sum()))
    assert large[0] == (x > 2).sum()


@pytest.mark.parametrize("dtype", ["int32", "int64", "float16"])
def test_a_histogram_counts_every_iteration_wherever_it_is_kept(compile_for, dtype, rng):
    @T.prim_func
    def main(Keys: T.Tensor((64,), "int32"), Counts: T.Tensor((5, 128), dtype)):
        with T.Kernel(1, threads=64):
            for row, counts in enumerate([T.alloc_shared((128,), dtype), T.alloc_fragment((128,), dtype)]):
                for i in T.Parallel(64):
                    if Keys[i] >= 0:
                        counts[Keys[i]] += 1
                T.copy(counts, Counts[row, :])
            for i in T.Parallel(64):
                Counts[2, Keys[i]] += 1
            for i in T.Parallel(64):
                key = Keys[i]
                old = Counts[3, key]
                Counts[3, key] = old + 1
            for i in T.Parallel(64):
                place = T.alloc_var("int32", init=Keys[i])
                Counts[4, place] += 1

    keys, counts = rng.integers(-1, 8, 64).astype("int32"), np.zeros((5, 128), dtype)
    compile_for(main)(keys, counts)
    np.testing.assert_array_equal(counts, [np.bincount(keys[keys >= 0], minlength=128)] * 5)


def test_iterations_that_meet_through_a_size_a_loop_or_two_statements_all_count(compile_for, rng):
    @T.prim_func
    def main(A: T.Tensor((128,), "int32"), n: T.int32, length: T.int32, Out: T.Tensor((7, 136), "int32")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_fragment((136,), "int32")
            for i in T.Parallel(128):
                Out[0, i % n] += A[i]
            for i in T.Parallel(128):
                Out[1, T.min(i, n)] += A[i]
            for i in T.Parallel(length):
                Out[2, i % 100] += A[i]
            for i in T.Parallel(128):
                for j in T.serial(3):
                    Out[3, i + j] += A[i]
                    tile[i + j] += A[i]
            T.copy(tile, Out[4, :])
            for i in T.Parallel(32):
                for j in T.serial(n):
                    Out[5, i * 4 + j] += A[i]
            for i in T.Parallel(128):
                Out[6, i] += A[i]
                Out[6, i + 1] += A[i]

    a, i = rng.integers(1, 99, 128, "int32"), np.arange(128)
    out, expected = np.zeros((2, 7, 136), "int32")
    places = [[i % 5], [np.minimum(i, 5)], [i % 100], *[[i, i + 1, i + 2]] * 2, [i[:32] * 4 + j for j in range(5)]]
    for row, statements in zip(expected, [*places, [i, i + 1]], strict=True):
        for at in statements:
            np.add.at(row, at, a[: len(at)])
    compile_for(main)(a, 5, 128, out)
    np.testing.assert_array_equal(out, expected)


def test_loops_and_sizes_that_keep_iterations_apart_cost_nothing():
    n = T.dynamic("n")

    @T.prim_func
    def main(Labels: T.Tensor((128,), "int32"), width: T.int32, Y: T.Tensor((n,)), Z: T.Tensor((n, n))):
        with T.Kernel(1, threads=128):
            base = T.alloc_var("int32", init=Labels[0])
            for i in T.Parallel(128):
                Z[i // width, i % width] += 1
            for i in T.Parallel(128):
                for j in T.serial(n):
                    Y[base + j * 128 + i] += 1
            for i in T.Parallel(128):
                for j in T.serial(width):
                    Y[i * width + j] += 1
            for i in T.Parallel(128):
                Y[2 * i] += 1
                Y[2 * i + 1] += 2
            for i in T.Parallel(128):
                Y[i * width + Labels[i]] += 1
            for i, j in T.Parallel(128, 256):
                Y[i * 256 + j] += 1

    assert not {"Y", "Z"} & set(choices(main))


@pytest.mark.parametrize("threads", [32, 64, 128])
def test_a_sum_that_one_thread_hands_on_is_whole_for_any_number_of_threads(compile_for, threads, rng):
    @T.prim_func
    def main(X: T.Tensor((256,), "int32"), Rest: T.Tensor((64,), "int32"), Total: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=threads):
            first, added = T.alloc_var("int32"), T.alloc_var("int32")
            for chunk in T.serial(4):
                for j in T.Parallel(64):
                    added += X[chunk * 64 + j]
            for _ in T.serial(1):
                for j in T.Parallel(64):
                    first += X[j]
            for j in T.Parallel(64):
                Rest[j] = first - X[j]
            if T.shuffle_elect(0):
                T.atomic_add(Total[0], added)

    x = rng.integers(0, 1000, 256, "int32")
    rest, total = compile_for(main, out_idx=[1, 2])(x)
    np.testing.assert_array_equal(rest, x[:64].sum() - x[:64])
    assert total[0] == x.sum()


def test_a_stencil_with_a_residual_keeps_a_sum_for_each_column(compile_for, rng):
    @T.prim_func
    def main(X: T.Tensor((66,), "int32"), Y: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            total = T.alloc_var("int32")
            for k in T.serial(3):
                for j in T.Parallel(64):
                    total += X[j + k]
            for j in T.Parallel(64):
                Y[j] = total + X[j + 2]

    x = rng.integers(0, 1000, 66, "int32")
    np.testing.assert_array_equal(compile_for(main, out_idx=1)(x), x[:64] + x[1:65] + 2 * x[2:])


def test_shares_stay_apart_for_columns_and_for_atomics_of_every_thread(compile_for, rng):
    @T.prim_func
    def main(A: T.Tensor((4, 64), "int32"), Bias: T.Tensor((64,), "int32"), Out: T.Tensor((3, 64), "int32")):
        with T.Kernel(1, threads=64):
            column, share, pair = T.alloc_var("int32"), T.alloc_var("int32"), T.alloc_local((2,), "int32")
            for k in T.serial(4):
                for j in T.Parallel(64):
                    column += A[k, j]
                    share += A[k, j]
                    pair[k % 2] += A[k, j]
            for j in T.Parallel(64):
                Out[0, j] = column + Bias[j]
                Out[1, j] = pair[1]
            T.atomic_add(Out[2, 0], share)

    a, bias, out = rng.integers(0, 99, (4, 64), "int32"), rng.integers(0, 99, 64, "int32"), np.zeros((3, 64), "int32")
    compile_for(main)(a, bias, out)
    np.testing.assert_array_equal(out[:2], [a.sum(0) + bias, a[1] + a[3]])
    assert out[2, 0] == a.sum()


def test_sums_in_a_local_array_are_whole(compile_for, rng):
    @T.prim_func
    def main(A: T.Tensor((2, 128), "int32"), Out: T.Tensor((3, 4), "int32")):
        with T.Kernel(1, threads=64):
            moments, rows, counts = (T.alloc_local((4,), "int32") for _ in range(3))
            T.fill(moments, 1)
            for j in T.Parallel(128):
                moments[0] += A[0, j]
                moments[1] += A[0, j] * A[0, j]
                moments[2] = T.max(moments[2], A[0, j])
                counts[A[0, j] % 4] += 1
                for k in T.serial(2):
                    rows[k] += A[k, j]
            for row, local in enumerate([moments, rows, counts]):
                T.copy(local, Out[row, :])

    a = rng.integers(0, 99, (2, 128), "int32")
    moments = [a[0].sum() + 1, a[0] @ a[0] + 1, a[0].max(), 1]
    np.testing.assert_array_equal(compile_for(main, out_idx=-1)(a), [moments, [*a.sum(1), 0, 0], np.bincount(a[0] % 4)])


def test_a_buffer_that_nothing_writes_holds_zeros(compile_for):
    @T.prim_func
    def main(Out: T.Tensor((3, 64), "int32")):
        with T.Kernel(1, threads=64):
            T.copy(T.alloc_fragment((64,), "int32"), Out[0, :])
            T.copy(T.alloc_shared((64,), "int32"), Out[1, :])
            T.copy(T.alloc_local((64,), "int32"), Out[2, :])

    out = np.ones((3, 64), "int32")
    compile_for(main)(out)
    assert not out.any()


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_sum_under_a_test_of_the_tiles_bounds_counts_every_iteration(compile_for, is_dynamic, rng):
    rows = T.dynamic("rows") if is_dynamic else 50

    @T.prim_func
    def main(X: T.Tensor((rows, 100), "int32"), Sums: T.Tensor((rows,), "int32")):
        with T.Kernel(T.ceildiv(rows, 32), threads=128) as block:
            sums = T.alloc_fragment((32,), "int32")
            T.clear(sums)
            for step in range(2):
                for i, j in T.Parallel(32, 64):
                    if block * 32 + i < rows and step * 64 + j < 100:
                        sums[i] += X[block * 32 + i, step * 64 + j]
            T.copy(sums, Sums[block * 32])

    x = rng.integers(-9, 9, (50, 100), "int32")
    np.testing.assert_array_equal(compile_for(main, out_idx=1)(x), x.sum(axis=1))
    assert "gathered as a reducer" in str(tegula.lower(main, "cuda:sm_90a").report)
