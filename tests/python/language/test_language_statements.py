"""Python inside a kernel: bindings, branches, loops, macros and launches."""

import numpy as np

import tegula
import tegula.language as T


def run(program, *inputs, **options):
    """Runs on the cpu, and gives the last parameter."""
    return tegula.compile(program, out_idx=-1, target="cpu", **options)(*inputs)


def test_bindings_are_snapshots_and_variables_are_not():
    @T.prim_func
    def main(X: T.Tensor[4, T.int32], Y: T.Buffer((10,), "int32")):
        with T.Kernel(1, threads=1) as (block,):
            first: T.int64 = X[block]
            held = [X[1], X[2] + 1]
            row = X[X[3] : X[3] + 2]
            X[0], X[1] = X[1], X[0]
            X[2] = X[3] = 0
            a, b = T.alloc_var("int32", init=7), T.alloc_var("int32")
            before = a
            pair = (a, b)
            a, b = b, a
            a += 2
            b[0] *= 3
            cells = [T.alloc_var("int32", k) for k in range(2)]
            for cell in cells:
                cell += 10
            cells[1] += 100
            for index, value in enumerate([first, *held, row[0], before, pair[0], a, b, *cells]):
                Y[index] = value
            assert first.dtype == "int32"

    assert run(main, np.array([5, 6, 7, 1], "int32")).tolist() == [5, 6, 8, 5, 7, 7, 2, 21, 10, 111]


def test_a_read_keeps_the_value_that_it_had_when_python_made_it():
    @T.macro
    def reset(X, index):
        X[index] = 0
        return 100

    @T.prim_func
    def main(X: T.Tensor(4, "int32"), Y: T.Tensor(5, "int32")):
        with T.Kernel(1, threads=1):
            Y[0] = X[0] + reset(X, 0)
            X[1] += reset(X, 1)
            kept = []
            kept.append(X[2] * 2)
            for i in range(2):
                Y[1 + i] = kept[0]
                X[2] += 1
            for index, value in zip((3, 4), (X[1], X[3]), strict=True):
                reset(X, 3)
                Y[index] = value

    assert run(main, np.array([1, 2, 3, 4], "int32")).tolist() == [101, 6, 6, 102, 4]


def test_branches_and_lazy_operators(rng):
    never = None

    @T.prim_func
    def main(X: T.Tensor(32, "int32"), Count: T.Tensor(1, "int32"), Y: T.Tensor((4, 32), "int32")):
        with T.Kernel(1):
            for i in T.Parallel(32):
                x = X[i]
                if never and never[0]:
                    Y[0, i] = never.missing
                elif x > 5:
                    Y[0, i] = 1
                elif -3 < x <= 2 and not x == 0:
                    Y[0, i] = 2
                else:
                    Y[0, i] = 3
                Y[1, i] = 100 // x if x != 0 else -1
                Y[2, i] = x == 0 or 10 % x == 0 or never
                Y[3, i] = T.if_then_else(x > 0, T.atomic_add(Count[0], 1, return_prev=True) >= 0, False)

    x, count = np.arange(-16, 16, dtype="int32"), np.zeros(1, "int32")
    safe = np.where(x == 0, 1, x)
    kinds = np.select([x > 5, (x > -3) & (x <= 2) & (x != 0)], [1, 2], 3)
    expected = [kinds, np.where(x == 0, -1, 100 // safe), 10 % safe == 0, x > 0]
    np.testing.assert_array_equal(run(main, x, count), expected)
    assert count[0] == 15


def test_loops_visit_what_python_would():
    def digits(values):
        return sum(value * 3**place for place, value in enumerate(reversed(list(values))))

    @T.prim_func
    def main(n: T.int32, step: T.int32, Y: T.Tensor(14, "int32")):
        with T.Kernel(1, threads=1):
            T.clear(Y)
            loops = [T.serial(n), T.Serial(n, 1, -2), T.serial(9, n, step), T.unroll(2, 9, 3, explicit=True)]
            loops += [T.Unroll(n, unroll_factor=2), T.vectorized(2, 6), T.Vectorized(-3), T.Pipelined(2, n, 2)]
            for row, loop in enumerate(loops):
                for i in loop:
                    Y[row] = Y[row] * 3 + i
            for i in range(n * 2):
                if i % 2:
                    continue
                if i > n:
                    break
                Y[8] = Y[8] * 3 + i
            for i, j in T.grid(2, n):
                Y[9] += i * j
            left = T.alloc_var("int32", init=n)
            while left > 0:
                left -= 1
                Y[10] += 1
                if left == 2:
                    T.loop_break()
            while T.atomic_add(Y[11], 1, return_prev=True) < n:
                Y[12] += 1
            width = 8
            while width > 1:
                width //= 2
                if width == 2:
                    continue
                Y[13] += width

    ranges = [
        range(5),
        range(5, 1, -2),
        range(9, 5, -3),
        range(2, 9, 3),
        range(5),
        range(2, 6),
        [],
        range(2, 5),
        [0, 2, 4],
    ]
    assert run(main, 5, -3).tolist() == [*map(digits, ranges), 10, 3, 6, 5, 5]


def test_parallel_loops_nest_skip_and_take_run_time_extents(compile_for):
    @T.prim_func
    def main(n: T.int32, Y: T.Tensor((3, 5, 7), "int32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(5, coalesced_width=1, prefer_async=False):
                for j in T.parallel(2, 7):
                    Y[0, i, j] = i * j
            for i, j in T.Parallel(n, 7):
                if j > i:
                    continue
                Y[1, i, j] = 1
            for (j,) in T.Parallel(7):
                Y[-1, -2, j - 7] = j

    y = np.zeros((3, 5, 7), "int32")
    compile_for(main)(4, y)
    i, j = np.indices((5, 7))
    np.testing.assert_array_equal(y, [i * j * (j >= 2), (j <= i) & (i < 4), j * (i == 3)])


def test_persistent_blocks_take_each_tile_once_in_groups():
    @T.prim_func
    def main(Visits: T.Tensor((3, 5), "int32"), Owner: T.Tensor((3, 5), "int32")):
        with T.Kernel(4, threads=1) as block:
            for x, y in T.Persistent([3, 5], 4, block, group_size=2):
                Visits[x, y] += 1
                Owner[x, y] = block

    visits = np.zeros((3, 5), "int32")
    assert run(main, visits).tolist() == [[0, 1, 2, 3, 0], [2, 3, 0, 1, 1], [0, 1, 2, 3, 2]]
    assert (visits == 1).all()


def test_manual_schedules_set_the_depth_and_change_no_result(compile_for):
    def build(order, stage):
        @T.prim_func
        def main(X: T.Tensor((6, 64), "float32"), Y: T.Tensor(64, "float32")):
            with T.Kernel(1, threads=32):
                tile, total = T.alloc_shared(64, "float32"), T.alloc_fragment(64, "float32")
                T.clear(total)
                for k in T.Pipelined(6, order=order, stage=stage):
                    row = 5 - k
                    T.copy(X[row, :], tile)
                    for i in T.Parallel(64):
                        total[i] = total[i] * 2 + tile[i]
                T.copy(total, Y)

        return main

    assert str(build([1, 0], [0, 2])) == str(build([0, 2, 1], [0, 0, 2])) != str(build([1, 0], [0, 1]))
    x = np.arange(6 * 64, dtype="float32").reshape(6, 64)
    np.testing.assert_array_equal(compile_for(build([1, 0], [0, 2]), out_idx=1)(x), 2.0 ** np.arange(6) @ x)


@T.macro
def power(base, exponent):
    if exponent == 0:
        return 1
    return base * power(base, exponent - 1)


def test_macros_take_snapshots_references_and_regions():
    @T.macro
    def exchange(cell: T.Ref, value):
        old = cell
        cell = value
        return old, value

    @T.macro
    def double(row: T.SharedBuffer([4], "int32"), spare: T.FragmentBuffer = None, other: T.LocalBuffer = None):
        held = T.alloc_fragment(row.shape, row.dtype)
        T.copy(row, held)
        for i in T.Parallel(4):
            if held[i] > 0:
                row[i] = held[i] * 2

    @T.prim_func
    def main(X: T.Tensor((2, 4), "int32"), Y: T.Tensor(4, "int32")):
        with T.Kernel(1, threads=1):
            double(X[1, :])
            variable = T.alloc_var("int32", init=3)
            Y[0], Y[1] = exchange(X[0, 0], X[0, 0] + 1)
            exchange(variable, power(variable, 3))
            Y[2] = variable
            Y[3] = X[0, 0]

    x = np.array([[5, 0, 0, 0], [1, -2, 3, -4]], "int32")
    assert run(main, x).tolist() == [5, 6, 27, 6] and x[1].tolist() == [2, -2, 6, -4]
    assert power(2, 5) == 32


def test_launches_share_scratch_and_dynamic_sizes(compile_for):
    rows, columns = T.dynamic("rows, columns")
    pitch = T.symbolic("pitch")

    @T.prim_func
    def main(X: T.StridedTensor((rows, columns), (pitch, 1)), scale: T.float32, Y: T.Tensor((rows + 1, columns))):
        first, second = T.alloc_global((rows, columns), "float32"), T.alloc_buffer((rows, columns))
        twice = scale * 2
        assert rows > 0
        for source, target in [(X, first), (first, second)]:
            with T.Kernel(rows, T.ceildiv(columns, 4), threads=32) as (row, part):
                T.use_swizzle(2, order="column")
                T.assume(columns > 0)
                for j in T.Parallel(4):
                    target[row, part * 4 + j] = source[row, part * 4 + j] * twice
        with T.Kernel(rows + 1, threads=32):
            T.copy(second[T.get_block_binding() - 1, 0], Y[T.get_block_bindings()[0], :])
            assert T.get_block_extent(1) == 1 and T.get_block_extents() == [rows + 1]

    x = np.arange(24, dtype="float32").reshape(3, 8)[:, :6]
    np.testing.assert_array_equal(compile_for(main, out_idx=2)(x, 1.5), np.pad(x * 9, ((1, 0), (0, 0))))


def test_hints_without_effect_leave_the_program_as_it_is():
    def build(hinted):
        @T.prim_func
        def main(X: T.Tensor(8)):
            with T.Kernel(1):
                if hinted:
                    T.annotate_min_blocks_per_sm(2)
                    T.annotate_l2_hit_ratio({X: 0.5})
                    T.disable_warp_group_reg_alloc()
                    T.no_set_max_nreg()
                    T.annotate_producer_reg_dealloc(24)
                    T.annotate_consumer_reg_alloc(240)
                    T.set_max_nreg(24, 0)
                    T.fence_proxy_async()
                    T.use_swizzle(4, enable=False)
                    T.annotate_pass_configs({"tl.enable_fast_math": True})
                T.clear(X)

        return main

    assert build(True).script() == build(False).script()
    assert build(True).pass_configs == {"tl.enable_fast_math": True} and isinstance(build(False), T.PrimFunc)
