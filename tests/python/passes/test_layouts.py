"""Layouts in the user's hands, and what inference makes of the rest."""

import inspect
import math

import numpy as np
import pytest

import tegula
import tegula.language as T

CUDA = ["cuda:sm_80", "cuda:sm_90a"]


def integers(rng, shape, dtype="int32"):
    return rng.integers(-3, 4, shape).astype(dtype)


def marked_line(function, mark):
    lines, first = inspect.getsourcelines(function)
    return first + next(index for index, line in enumerate(lines) if line.rstrip().endswith(f"# {mark}"))


def draw_layout(rng, shape, threads):
    """A function from (index, replica) to (thread, slot), which works on NumPy's integers too, and its replicas."""
    replicas = int(rng.choice([copies for copies in (1, 1, 2, 3) if copies <= threads]))
    owners = max(threads // replicas // int(rng.choice([1, 1, 2, 3])), 1)
    idle = int(rng.integers(threads - owners * replicas + 1)) * int(rng.integers(2))
    order, run, size = rng.permutation(len(shape)).tolist(), int(rng.choice([1, 2, 3, 4])), math.prod(shape)
    # Multiplying by a number that shares no factor with the size shuffles the positions, and leaves no digits.
    factor = next(n for n in range(int(rng.integers(2, 9)), 99) if math.gcd(n, size) == 1) if rng.integers(2) else 1
    interleaves = rng.integers(2)

    def place(*arguments):
        position, replica = 0, arguments[-1] if replicas > 1 else 0
        for axis in order:
            position = position * shape[axis] + arguments[axis]
        position = position * factor % size
        owner = position // run % owners
        thread = owner * replicas + replica if interleaves else replica * owners + owner
        return idle + thread, position // (run * owners) * run + position % run

    return place, replicas


@pytest.mark.parametrize("seed", range(8))
def test_random_loop_layouts_run_each_iteration_once_on_their_thread(compile_for, seed):
    rng = np.random.default_rng([seed, *compile_for.keywords["target"].encode()])
    threads = int(rng.choice([1, 7, 32, 48, 64, 100, 128, 160]))
    loops = []
    for _ in range(3):
        shape = tuple(int(rng.choice([1, 2, 3, 4, 8, 12, 16])) for _ in range(3))
        covered = tuple(extent + int(rng.choice([0, 0, 0, 1, 4])) for extent in shape)
        loops.append((shape, covered, *draw_layout(rng, covered, threads)))
    Cube = T.Tensor((len(loops), 16, 16, 16), "int32")

    @T.prim_func
    def main(X: Cube, Owner: Cube, Runs: Cube, Kept: Cube, Holder: Cube, Sums: T.Tensor((3, 16, 16), "int32")):
        with T.Kernel(1, threads=threads):
            for n, (shape, covered, place, replicas) in enumerate(loops):
                layout = T.Fragment(covered, forward_fn=place, replicate=replicas)
                tile = T.alloc_fragment(shape, "int32")
                sums = T.alloc_fragment(shape[:2], "int32")
                for i, j, k in T.Parallel(*shape, loop_layout=layout):
                    tile[i, j, k] = X[n, i, j, k] * 2
                    Owner[n, i, j, k] = T.get_thread_binding()
                for i, j, k in T.Parallel(*shape, loop_layout=layout):
                    tile[i, j, k] += 1
                for i, j, k in T.Parallel(*shape, loop_layout=layout):
                    X[n, i, j, k] += 1
                    T.atomic_add(Runs[n, i, j, k], 1)
                for i, j, k in T.Parallel(*shape):
                    Kept[n, i, j, k] = tile[i, j, k]
                    Holder[n, i, j, k] = T.get_thread_binding()
                T.reduce_sum(tile, sums, dim=2)
                for i, j in T.Parallel(*shape[:2]):
                    Sums[n, i, j] += sums[i, j]

    x = integers(rng, (3, 16, 16, 16))
    found = [x.copy(), *(np.zeros_like(x) for _ in range(4)), np.zeros((3, 16, 16), "int32")]
    expected = [array.copy() for array in found]
    for n, (shape, _, place, _) in enumerate(loops):
        inside = (n, *(slice(extent) for extent in shape))
        owner, kept = place(*np.indices(shape), 0)[0], x[inside] * 2 + 1
        for array, value in zip(expected, [x[inside] + 1, owner, 1, kept, owner], strict=False):
            array[inside] = value
        expected[5][inside[:3]] = kept.sum(axis=2)
    compile_for(main)(*found)
    for name, actual, wanted in zip(["X", "Owner", "Runs", "Kept", "Holder", "Sums"], found, expected, strict=True):
        np.testing.assert_array_equal(actual, wanted, err_msg=name)


def by_rows(i, j):
    return i, j


def by_columns(i, j):
    return j, i


def test_a_loop_layout_wins_over_a_buffer_s_which_wins_over_a_free_choice(compile_for, rng):
    rows, columns = T.Fragment((16, 16), forward_fn=by_rows), T.Fragment((16, 16), forward_fn=by_columns)

    @T.prim_func
    def main(X: T.Tensor((16, 16), "int32"), Y: T.Tensor((16, 16), "int32"), Owner: T.Tensor((4, 16, 16), "int32")):
        with T.Kernel(1, threads=32):
            fixed, free, other = (T.alloc_fragment((16, 16), "int32") for _ in range(3))
            T.annotate_layout({fixed: rows, other: columns})
            T.copy(X, fixed)
            for i, j in T.Parallel(16, 16):  # `free` is spoken for, by a loop further down.
                free[i, j] = fixed[i, j] + 1
                Owner[0, i, j] = T.get_thread_binding()
            for i, j in T.Parallel(16, 16, loop_layout=columns):
                free[i, j] += fixed[i, j]
                Owner[1, i, j] = T.get_thread_binding()
            for i, j in T.Parallel(16, 16):  # The written fragment leads.
                other[i, j] = fixed[i, j] + free[i, j]
                Owner[2, i, j] = T.get_thread_binding()
            for i, j in T.Parallel(16, 16):
                fixed[i, j] = other[i, j]
                Owner[3, i, j] = T.get_thread_binding()
            T.copy(fixed, Y)

    x = integers(rng, (16, 16))
    y, owner = compile_for(main, out_idx=[1, 2])(x)
    row, column = np.indices((16, 16))
    np.testing.assert_array_equal(y, 3 * x + 1)
    np.testing.assert_array_equal(owner, [column, column, column, row])


def test_copies_that_no_digit_shows_still_count_once(compile_for, rng):
    grid = T.Fragment((4, 8), forward_fn=lambda i, j: (i * 8 + j, 0))
    twice_in_a_thread = T.Fragment((8,), forward_fn=lambda i, replica: (i, replica), replicate=2)
    taller = T.Fragment((4, 8), forward_thread_fn=lambda i, j: i * 8 + j)

    @T.prim_func
    def main(X: T.Tensor((4, 8), "int32"), Y: T.Tensor((3, 11), "int32"), Z: T.Tensor((4, 8), "int32")):
        with T.Kernel(1, threads=32):
            diagonals = T.alloc_reducer((11,), "int32")
            sums = T.alloc_fragment((11,), "int32")
            T.reducer_init(diagonals)
            for i, j in T.Parallel(4, 8, loop_layout=grid):
                T.reducer_update(diagonals[i + j], X[i, j])
            T.finalize_reducer(diagonals, sums)
            T.atomic_add(Y[0, :], sums)

            doubled = T.alloc_fragment((8,), "int32")
            T.copy(X[0, :], doubled)
            for i in T.Parallel(8, loop_layout=twice_in_a_thread):
                doubled[i] += 1
            T.copy(doubled, Y[1, :8])

            row = T.alloc_fragment((1, 8), "int32")
            for _, j in T.Parallel(1, 8, loop_layout=taller):
                row[0, j] = X[1, j]
            for i, j in T.Parallel(4, 8, loop_layout=grid):
                Z[i, j] = row[0, j]

    x, y, z = integers(rng, (4, 8)), np.zeros((3, 11), "int32"), np.zeros((4, 8), "int32")
    compile_for(main)(x, y, z)
    np.testing.assert_array_equal(y[0], np.bincount(np.indices((4, 8)).sum(axis=0).ravel(), x.ravel()))
    np.testing.assert_array_equal(y[1, :8], x[0] + 1)
    np.testing.assert_array_equal(z, [x[1]] * 4)


def test_variables_count_the_user_s_replicas_but_not_inferred_ones(compile_for, rng):
    pairs = T.Fragment((8,), forward_thread_fn=lambda i, replica: i + 16 * replica, replicate=2)

    @T.prim_func
    def main(X: T.Tensor((4, 64), "int32"), Total: T.Tensor((5,), "int32"), Ran: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            tile, sums = T.alloc_fragment((4, 64), "int32"), T.alloc_fragment((4,), "int32")
            mine, ran = T.alloc_var("int32"), T.alloc_var("int32")
            T.copy(X, tile)
            T.reduce_sum(tile, sums)
            for i in T.Parallel(4):
                sums[i] += 100
                mine += sums[i]
            T.atomic_add(Total[4], mine)
            T.copy(sums, Total[:4])
            for i in T.Parallel(8, loop_layout=pairs):
                ran += i + 1
            Ran[T.get_thread_binding()] = ran

    x, total, ran = integers(rng, (4, 64)), np.zeros(5, "int32"), np.zeros(64, "int32")
    compile_for(main)(x, total, ran)
    np.testing.assert_array_equal(total, [*(x.sum(axis=1) + 100), x.sum() + 400])
    np.testing.assert_array_equal(ran, ([*range(1, 9)] + [0] * 8) * 2 + [0] * 32)


def test_layouts_count_from_the_first_thread_of_their_team(compile_for, rng):
    layout = T.Fragment((16, 16), forward_fn=by_columns)

    @T.prim_func
    def main(X: T.Tensor((16, 16), "int32"), Y: T.Tensor((16, 16), "int32"), Owner: T.Tensor((2, 16, 16), "int32")):
        with T.Kernel(1, threads=256), T.ws(1):
            tile = T.alloc_fragment((16, 16), "int32")
            T.annotate_layout({tile: layout})
            T.copy(X, tile)
            for i, j in T.Parallel(16, 16):
                Y[i, j] = tile[i, j]
                Owner[0, i, j] = T.get_thread_binding()
            for i, j in T.Parallel(16, 16, loop_layout=layout):
                Owner[1, i, j] = T.get_thread_binding()

    x = integers(rng, (16, 16))
    y, owner = compile_for(main, out_idx=[1, 2])(x)
    np.testing.assert_array_equal(y, x)
    np.testing.assert_array_equal(owner, [128 + np.indices((16, 16))[1]] * 2)


def test_a_team_can_work_on_an_accumulator_of_the_whole_block(compile_for, rng):
    Square = T.Tensor((32, 32), "float16")

    @T.prim_func
    def main(A: Square, B: Square, C: T.Tensor((2, 32, 32), "float32")):
        with T.Kernel(1, threads=128):
            c = T.alloc_fragment((32, 32), "float32")
            T.gemm(A, B, c, clear_accum=True)
            if T.get_thread_binding() < 32:
                T.copy(c, C[0, :, :])
                for i in T.Parallel(32):
                    c[i, i] = 0
            T.copy(c, C[1, :, :])

    a, b = integers(rng, (32, 32), "float16"), integers(rng, (32, 32), "float16")
    product = a.astype("float32") @ b
    np.testing.assert_array_equal(compile_for(main, out_idx=2)(a, b), [product, product * (1 - np.eye(32))])


def test_teams_that_use_one_fragment_apart_each_get_their_own(compile_for, rng):
    @T.prim_func
    def main(A: T.Tensor((32, 32), "float16"), C: T.Tensor((32, 32), "float32")):
        with T.Kernel(1, threads=256):
            c, doubled = T.alloc_fragment((16, 32), "float32"), T.alloc_fragment((16, 32), "float32")
            for group in [0, 1]:
                with T.ws(group):
                    T.clear(c)
                    T.gemm(A[group * 16 : group * 16 + 16, :], A, c)
                    for i, j in T.Parallel(16, 32):
                        doubled[i, j] = c[i, j] * 2
                    T.copy(doubled, C[group * 16, 0])

    a = integers(rng, (32, 32), "float16")
    kernel = compile_for(main, out_idx=1)
    np.testing.assert_array_equal(kernel(a), a.astype("float32") @ a * 2)
    assert kernel.report.conversions == []


def test_fragments_outside_parallel_loops(compile_for, rng):
    @T.prim_func
    def main(X: T.Tensor((64,), "int32"), Y: T.Tensor((3, 64), "int32"), last: T.int32):
        with T.Kernel(1, threads=64):
            thread = T.get_thread_binding()
            tile = T.alloc_fragment((64,), "int32")
            T.copy(X, tile)
            Y[0, thread] = tile[63 - thread] + tile[5]
            for k in T.serial(1, 64):
                tile[k] += tile[k - 1]
            T.copy(tile, Y[1, :])
            for k in T.serial(4):
                for i in T.Parallel(64):
                    tile[i] += 1
                if k == last:
                    tile[(thread + 1) % 64] *= 2
                    break
            T.copy(tile, Y[2, :])

    x = integers(rng, 64)
    expected = [x[::-1] + x[5], x.cumsum(), (x.cumsum() + 2) * 2]
    np.testing.assert_array_equal(compile_for(main, out_idx=1)(x, 1), expected)


@pytest.mark.parametrize("target", CUDA)
def test_conversions_are_listed_with_their_line_and_cost(target, rng):
    def build():
        @T.prim_func
        def main(X: T.Tensor((32, 32), "float32"), Y: T.Tensor((32, 32), "float32")):
            with T.Kernel(1, threads=64):
                tile = T.alloc_fragment((32, 32), "float32")
                T.copy(X, tile)
                for i, j in T.Parallel(32, 32):  # conflict
                    Y[i, j] = tile[i, j] - tile[j, i]

        return main

    kernel = tegula.compile(build(), out_idx=1, target=target, simulate=True)
    x = integers(rng, (32, 32), "float32")
    np.testing.assert_array_equal(kernel(x), x - x.T)
    [entry] = kernel.report.conversions
    assert (entry.subject, entry.line, entry.bytes) == ("tile", marked_line(build, "conflict"), 32 * 32 * 4)
    assert f"test_layouts.py:{entry.line}" in str(kernel.report)


@pytest.mark.parametrize("target", CUDA)
@pytest.mark.parametrize("rows, columns, threads", [(64, 64, 128), (48, 80, 96), (128, 32, 256), (16, 48, 32)])
def test_an_accumulator_feeds_a_reduction_a_broadcast_and_a_product_in_registers(target, rows, columns, threads, rng):
    @T.prim_func
    def main(
        A: T.Tensor((rows, 32), "float16"),
        B: T.Tensor((32, columns), "float16"),
        D: T.Tensor((columns, 32), "float16"),
        C: T.Tensor((rows, 32), "float32"),
    ):
        with T.Kernel(1, threads=threads):
            scores, weights = (T.alloc_fragment((rows, columns), dtype) for dtype in ("float32", "float16"))
            peak, result = T.alloc_fragment((rows,), "float32"), T.alloc_fragment((rows, 32), "float32")
            T.gemm(A, B, scores, clear_accum=True)
            T.reduce_max(scores, peak)
            for i, j in T.Parallel(rows, columns):
                weights[i, j] = scores[i, j] - peak[i]
            T.gemm(weights, D, result, clear_accum=True)
            for i, j in T.Parallel(rows, 32):
                row = i
                C[row, j] = result[row, j] + peak[row]

    a, b, d = (integers(rng, shape, "float16") for shape in [(rows, 32), (32, columns), (columns, 32)])
    kernel = tegula.compile(main, out_idx=3, target=target, simulate=True)
    scores = a.astype("float32") @ b
    peak = scores.max(axis=1, keepdims=True)
    np.testing.assert_array_equal(kernel(a, b, d), (scores - peak) @ d + peak)
    assert kernel.report.conversions == []
    assert "fma" not in [entry.choice for entry in kernel.report.gemms]


@pytest.mark.parametrize("target", CUDA)
def test_consecutive_elements_of_a_thread_move_together(target):
    fours = T.Fragment((16, 64), forward_fn=lambda i, j: (i % 8 * 16 + j // 4, i // 8 * 4 + j % 4))

    @T.prim_func
    def main(X: T.Tensor((16, 64), "float32"), Y: T.Tensor((4, 16, 64), "float32")):
        with T.Kernel(1, threads=128):
            for i, j in T.Parallel(16, 64, loop_layout=fours):
                Y[0, i, j] = X[i, j]
            T.copy(X, Y[1, :, :], loop_layout=fours)
            tile = T.alloc_fragment((16, 64), "float32")
            T.copy(X, tile)  # It follows the hint of the next copy.
            T.copy(tile, Y[2, :, :], coalesced_width=2)
            T.copy(X, Y[3, :, :], coalesced_width=64)

    widths = [entry.choice for entry in tegula.lower(main, target).report.copies]
    assert widths == [f"vector of {size} bytes" for size in (16, 16, 8, 8, 16)]


def test_an_annotated_copy_is_never_a_bulk_or_matrix_copy():
    def methods(annotated):
        def accumulator(i, j):
            return i // 16 * 32 + i % 8 * 4 + j % 8 // 2, j // 8 * 4 + i % 16 // 8 * 2 + j % 2

        layout = T.Fragment((64, 64), forward_fn=accumulator) if annotated else None

        @T.prim_func
        def main(A: T.Tensor((256, 64), "float16"), C: T.Tensor((2, 64, 64), "float16")):
            with T.Kernel(1, threads=128):
                a, staged = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
                c = T.alloc_fragment((64, 64), "float32")
                T.clear(c)
                for k in T.Pipelined(4, num_stages=2):
                    T.copy(A[k * 64, 0], a, loop_layout=layout)
                    T.gemm(a, a, c)
                T.copy(c, C[0, :, :], loop_layout=layout)
                T.copy(c, staged, loop_layout=layout)
                T.gemm(staged, staged, c)
                T.copy(c, C[1, :, :], loop_layout=layout)

        report = tegula.lower(main, "cuda:sm_90a").report
        assert report.conversions == []
        return {entry.choice.split()[0] for entry in report.copies}

    assert methods(annotated=False) >= {"tma", "stmatrix"}
    assert methods(annotated=True) <= {"vector", "cp.async", "scalar"}


def test_lanes_that_hold_no_row_fold_nothing(compile_for, rng):
    @T.prim_func
    def program(X: T.Tensor((8, 8), "float32"), Y: T.Tensor((8,), "float32"), rounds: T.int32):
        with T.Kernel(1, threads=128):
            tile = T.alloc_fragment((8, 8), "float32")
            most = T.alloc_fragment((8,), "float32")
            T.annotate_layout({tile: T.Fragment((8, 8), forward_fn=lambda i, j: (i, j))})
            T.copy(X, tile)
            T.clear(most)
            for _ in T.serial(rounds):
                T.reduce_max(tile, most, dim=1, clear=False)
            T.copy(most, Y)

    x, y = rng.standard_normal((8, 8), "float32"), np.zeros(8, "float32")
    compile_for(program)(x, y, 2)
    np.testing.assert_array_equal(y, x.max(1, initial=0))
