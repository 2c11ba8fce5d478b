"""Branches and loops that threads take separately get their barriers too, as if the threads ran in lockstep."""

import functools

import numpy as np
import pytest

import tegula
import tegula.language as T

N = 128
Line = T.Tensor((N,), "int32")


@pytest.fixture(params=["cpu", "cuda:sm_80", "metal"])
def compile_on(request):
    return functools.partial(tegula.compile, target=request.param, simulate=request.param != "cpu")


def test_a_range_of_threads_with_warp_operations_and_atomics(compile_for, rng):
    @T.prim_func
    def main(X: Line, Y: T.Tensor((2, N), "int32")):
        with T.Kernel(1, threads=2 * N):
            thread = T.get_thread_binding()
            least, taken = T.alloc_shared((4,), "int32"), T.alloc_shared((1,), "int32")
            with T.ws(1):
                own = T.warp_reduce_min(X[thread - N])
                if thread % 32 == 7:
                    least[thread // 32 - 4] = own
                Y[0, thread - N] = least[(thread // 32 + 1) % 4]
            if thread % 2 == 1:
                if thread == 255:
                    taken[0] = 1000
                ticket = T.atomic_add(taken[0], 1, return_prev=True)
                Y[1, ticket - 1000] = taken[0]

    x = rng.integers(-999, 999, N, "int32")
    minima = np.roll(x.reshape(4, 32).min(axis=1), -1).repeat(32)
    np.testing.assert_array_equal(compile_for(main, out_idx=1)(x), [minima, np.full(N, 1000 + N)])


def test_a_fragment_that_threads_fill_for_themselves_is_each_ones_own(compile_on, rng):
    @T.prim_func
    def main(X: Line, Y: Line):
        with T.Kernel(1, threads=N):
            thread = T.get_thread_binding()
            own, common = T.alloc_fragment((2,), "int32"), T.alloc_fragment((1,), "int32")
            if X[thread] == 7:
                common[0] = thread
            if thread >= 32:
                for slot in T.serial(2):
                    own[slot] = X[thread - slot]
                Y[thread] = own[0] - own[1] + common[0]

    x, y = rng.permutation(N).astype("int32"), np.zeros(N, "int32")
    compile_on(main)(x, y)
    np.testing.assert_array_equal(y[32:], np.diff(x)[31:] + np.argmax(x == 7))


def rotated(x, rounds):
    """Each element takes its right neighbour's value plus one, as often as `rounds` says."""
    for step in range(rounds.max()):
        x = np.where(step < rounds, np.roll(x, -1) + 1, x)
    return x


def test_loops_that_threads_leave_at_different_rounds(compile_on, rng):
    @T.prim_func
    def main(X: Line, Rounds: Line, Y: T.Tensor((4, N), "int32"), length: T.int32):
        with T.Kernel(1, threads=N):
            thread = T.get_thread_binding()
            tile = T.alloc_shared((4, N), "int32")
            for row in T.serial(4):
                tile[row, thread] = X[thread]
            done = T.alloc_var("int32")
            while done < Rounds[thread]:
                tile[0, thread] = tile[0, (thread + 1) % N] + 1
                done += 1
            for step in T.serial(1 << 30):
                if step == Rounds[thread]:
                    break
                tile[1, thread] = tile[1, (thread + 1) % N] + 1
            for _ in T.serial(thread, length, N):
                tile[2, thread] = tile[2, (thread + 1) % N] + 1
            for _ in T.serial(thread, length, N):
                right = tile[3, (thread + 1) % N]
                T.sync_threads()
                tile[3, thread] = right + 1
                T.sync_threads()
            T.copy(tile, Y)

    x, rounds = rng.integers(0, 999, N, "int32"), rng.integers(0, 6, N, "int32")
    strided = 2 + (np.arange(N) < 44)
    expected = [rotated(x, rounds), rotated(x, rounds), rotated(x, strided), rotated(x, strided)]
    np.testing.assert_array_equal(compile_on(main, out_idx=2)(x, rounds, 2 * N + 44), expected)


def test_a_team_loops_for_as_long_as_its_data_says(compile_on, rng):
    @T.prim_func
    def main(X: Line, Rounds: T.Tensor((2,), "int32"), Y: T.Tensor((2, N), "int32")):
        with T.Kernel(1, threads=2 * N):
            tiles = [T.alloc_shared((N,), "int32") for _ in range(2)]
            for group in (0, 1):
                with T.ws(group):
                    place = T.get_thread_binding() % N
                    T.copy(X, tiles[group])
                    for step in T.serial(Rounds[group]):
                        if step == 4:
                            break
                        tiles[group][place] = tiles[group][(place + 1) % N] + 1
                    T.copy(tiles[group], Y[group, :])

    x = rng.integers(0, 999, N, "int32")
    y = compile_on(main, out_idx=2)(x, np.array([2, 9], "int32"))
    np.testing.assert_array_equal(y, [np.roll(x, -2) + 2, np.roll(x, -4) + 4])


@pytest.mark.parametrize("by_hand", [False, True])
def test_warps_that_keep_to_themselves_never_wait_for_the_block(by_hand, rng):
    @T.prim_func
    def main(X: Line, Rounds: T.Tensor((4,), "int32"), Y: Line):
        with T.Kernel(1, threads=N):
            thread = T.get_thread_binding()
            warp, lane = thread // 32, thread % 32
            rows = T.alloc_shared((N,), "int32")
            rows[thread] = X[thread]
            for _ in T.serial(Rounds[warp]):
                right = rows[warp * 32 + (lane + 1) % 32]
                if by_hand:
                    T.sync_warp()
                rows[thread] = right + 1
                if by_hand:
                    T.sync_warp()
            Y[thread] = rows[thread]

    x, rounds = rng.integers(0, 999, N, "int32"), np.array([3, 0, 1, 5], "int32")
    kernel = tegula.compile(main, out_idx=2, target="cuda:sm_80", simulate=True)
    expected = [np.roll(row, -count) + count for row, count in zip(x.reshape(4, 32), rounds, strict=True)]
    np.testing.assert_array_equal(kernel(x, rounds), np.ravel(expected))
    assert "tg::sync_block();" not in kernel.kernel_source


def test_a_strided_loop_over_a_threads_own_elements_needs_no_barrier():
    @T.prim_func
    def main(X: T.Tensor((8, 512), "int32"), length: T.int32):
        with T.Kernel(1, threads=N):
            thread = T.get_thread_binding()
            line, tile = T.alloc_shared((4096,), "int32"), T.alloc_shared((32, 128), "int32")
            for at in T.serial(thread, T.min(length, 4096), N):
                line[at] = X[0, at]
                line[at] += line[at]
            for row, part in T.grid(2, 2):
                for lane in T.vectorized(8):
                    tile[row * 16 + thread // 8, part * 64 + thread % 8 * 8 + lane] = X[row, lane]
            X[1, thread] = line[thread]

    assert "tg::sync_" not in tegula.lower(main, "cuda:sm_80").kernel_source


def test_a_triangular_solve_stays_in_the_registers_of_its_threads(compile_on, rng):
    @T.prim_func
    def main(X: T.Tensor((4, 8, 8), "int32"), Y: T.Tensor((4, 8, 8), "int32")):
        with T.Kernel(1, threads=N):
            tile = T.alloc_shared((4, 8, 8), "int32")
            row, sums = T.alloc_fragment((4, 8), "int32"), T.alloc_fragment((4, 8), "int32")
            T.copy(X, tile)
            for last in T.unroll(1, 8):
                T.copy(tile[:, last, :], row)
                T.clear(sums)
                for earlier in T.unroll(last):
                    for block, column in T.Parallel(4, 8):
                        sums[block, column] += tile[block, earlier, column] * row[block, earlier]
                T.copy(sums, tile[:, last, :])
            T.copy(tile, Y)

    x = rng.integers(-1, 2, (4, 8, 8), "int32")
    kernel, expected = compile_on(main, out_idx=1), x.copy()
    for last in range(1, 8):
        expected[:, last] = np.einsum("be,bec->bc", expected[:, last, :last], expected[:, :last])
    np.testing.assert_array_equal(kernel(x), expected)
    assert kernel.report.conversions == []


def between_a_wait_and_its_signal(takes_part):
    @T.prim_func
    def main(X: Line, Y: Line):
        with T.Kernel(1, threads=2 * N):
            thread = T.get_thread_binding()
            tile, full = T.alloc_shared((2 * N,), "int32"), T.alloc_barrier(N)
            with T.ws(0):
                T.barrier_wait(full, 0)
                Y[thread] = tile[N + thread]
            if takes_part(thread):
                tile[thread] = X[thread - N]
                tile[thread] = tile[thread ^ (N - 1)]
            with T.ws(1):
                T.barrier_arrive(full)

    return main


def test_a_barrier_leaves_out_the_threads_that_wait_for_a_signal(rng):
    x = rng.integers(0, 999, N, "int32")
    program = between_a_wait_and_its_signal(lambda thread: thread >= N)
    np.testing.assert_array_equal(tegula.compile(program, out_idx=1, target="cpu")(x), x[::-1])


def test_a_barrier_that_would_hold_them_up_is_refused():
    with pytest.raises(tegula.Error, match=r"(?s)test_divergence.py:\d+.*`tile` needs a barrier.*T.ws"):
        tegula.lower(between_a_wait_and_its_signal(lambda thread: thread % 64 != 3), "cuda:sm_90a")


def test_teams_that_do_not_signal_are_ordered_in_a_kernel_with_phase_barriers(rng):
    @T.prim_func
    def main(X: Line, Y: Line):
        with T.Kernel(1, threads=2 * N):
            first, second, full = T.alloc_shared((N,), "int32"), T.alloc_shared((N,), "int32"), T.alloc_barrier(2 * N)
            T.tma_copy(X, first, barrier=full)
            T.barrier_arrive(full)
            T.barrier_wait(full, 0)
            with T.ws(1):
                T.copy(first, second)
            with T.ws(0):
                T.copy(second, Y)

    x = rng.integers(0, 999, N, "int32")
    np.testing.assert_array_equal(tegula.compile(main, out_idx=1, target="cuda:sm_90a", simulate=True)(x), x)


def test_threads_that_order_themselves_by_a_flag_are_left_alone(rng):
    @T.prim_func
    def main(X: Line, Y: Line):
        with T.Kernel(1, threads=N):
            thread = T.get_thread_binding()
            tile, flags = T.alloc_shared((N,), "int32"), T.alloc_shared((N,), "int32")
            T.clear(flags)
            if thread // 32 % 2 == 0:
                while T.atomic_load(flags[thread + 32], memory_order="acquire") == 0:
                    pass
                Y[thread] = tile[thread + 32]
            else:
                tile[thread] = X[thread]
                T.atomic_store(flags[thread], 1, memory_order="release")

    x, y = rng.integers(1, 999, N, "int32"), np.zeros(N, "int32")
    tegula.compile(main, target="cuda:sm_80", simulate=True)(x, y)
    np.testing.assert_array_equal(y.reshape(4, 32)[::2], x.reshape(4, 32)[1::2])
