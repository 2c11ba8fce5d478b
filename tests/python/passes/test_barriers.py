"""Barriers are the compiler's job. The simulator reports any that is missing."""

import numpy as np
import pytest

import tegula
import tegula.language as T

N = 64
Line = T.Tensor((N,), "int32")


def test_a_barrier_that_moves_up_in_a_loop_leaves_nothing_unordered(compile_for, rng):
    @T.prim_func
    def main(X: Line, Y: Line):
        with T.Kernel(1, threads=N):
            p, q, r, s, t = (T.alloc_shared((N,), "int32") for _ in range(5))
            total = T.alloc_fragment((N,), "int32")
            T.clear(total)
            for tile in (p, q, r, s, t):
                T.copy(X, tile)
            for k in T.serial(3):
                for i in T.Parallel(N):
                    total[i] += p[N - 1 - i] + q[N - 1 - i]
                for i in T.Parallel(N):
                    total[i] += r[N - 1 - i] + s[N - 1 - i]
                for i in T.Parallel(N):
                    p[i] = k + i
                for i in T.Parallel(N):
                    q[i] = k - i
                    r[i] = k * i
                for i in T.Parallel(N):
                    s[i] = p[N - 1 - i]
            T.copy(total, Y)

    x, i = rng.integers(100, 999, N, "int32"), np.arange(N)
    expected = 4 * x + sum((k + i) + (k - i) + k * i + (k + i)[::-1] for k in range(2))
    np.testing.assert_array_equal(compile_for(main, out_idx=1)(x), expected[::-1])


def test_atomics_whose_order_shows_are_kept_in_order(compile_for, rng):
    @T.prim_func
    def main(X: Line, Y: T.Tensor((2, N), "int32")):
        with T.Kernel(1, threads=N):
            tile = T.alloc_shared((N,), "int32")
            T.clear(tile)
            for i in T.Parallel(N):
                T.atomic_add(tile[i], X[i])
            for i in T.Parallel(N):
                T.atomic_max(tile[N - 1 - i], 0)
            for i in T.Parallel(N):
                T.atomic_add(tile[i], 5)
            for i in T.Parallel(N):
                Y[0, N - 1 - i] = T.atomic_add(tile[N - 1 - i], 1, return_prev=True)
            T.copy(tile, Y[1, :])

    x = rng.integers(-9, 9, N, "int32")
    np.testing.assert_array_equal(compile_for(main, out_idx=1)(x), [x.clip(0) + 5, x.clip(0) + 6])


def test_a_statement_of_every_thread_reads_its_neighbours_before_they_store(compile_for, rng):
    @T.prim_func
    def main(X: Line, Y: Line):
        with T.Kernel(1, threads=N):
            thread = T.get_thread_binding()
            tile = T.alloc_shared((N,), "int32")
            T.copy(X, tile)
            for _ in T.serial(2):
                tile[thread] = tile[(thread + 1) % N]
            T.copy(tile, Y)

    x = rng.integers(-99, 99, N, "int32")
    np.testing.assert_array_equal(compile_for(main, out_idx=1)(x), np.roll(x, -2))


def test_no_barrier_stands_after_a_continue_that_only_some_threads_take(compile_for, rng):
    @T.prim_func
    def main(X: T.Tensor((3, N), "int32"), Y: T.Tensor((3, N), "int32")):
        with T.Kernel(1, threads=N):
            thread = T.get_thread_binding()
            tile = T.alloc_shared((N,), "int32")
            for k in T.serial(3):
                T.copy(X[k, :], tile)
                if thread % 3 == k:
                    continue
                Y[k, thread] = tile[N - 1 - thread]

    x, y = rng.integers(1, 99, (3, N), "int32"), np.zeros((3, N), "int32")
    compile_for(main)(x, y)
    np.testing.assert_array_equal(y, x[:, ::-1] * (np.arange(N) % 3 != np.arange(3)[:, None]))


def test_a_branch_on_a_range_of_threads_is_cut_around_its_barriers(compile_for, rng):
    @T.prim_func
    def main(X: T.Tensor((2 * N,), "int32"), Y: T.Tensor((2 * N,), "int32")):
        with T.Kernel(1, threads=2 * N):
            thread = T.get_thread_binding()
            low, high = T.alloc_shared((N,), "int32"), T.alloc_shared((N,), "int32")
            if thread < N:
                low[thread] = X[thread]
                Y[thread] = low[N - 1 - thread]
            else:
                high[thread - N] = X[thread]
                for _ in T.serial(3):
                    high[thread - N] = high[(thread + 1) % N]
                Y[thread] = high[thread - N]

    x = rng.integers(-99, 99, 2 * N, "int32")
    np.testing.assert_array_equal(compile_for(main, out_idx=1)(x), [*x[:N][::-1], *np.roll(x[N:], -3)])


def test_so_is_one_that_depends_on_data(compile_for, rng):
    @T.prim_func
    def main(X: Line, Limit: T.Tensor((1,), "int32"), Y: Line):
        with T.Kernel(1, threads=N):
            thread = T.get_thread_binding()
            tile = T.alloc_shared((N,), "int32")
            if thread < Limit[0]:
                value = X[thread]
                tile[thread] = value
                for step in T.serial(5):
                    if thread >= 1 << step:
                        tile[thread] += tile[thread - (1 << step)]
                Y[thread] = tile[thread] - value

    x, y = rng.integers(1, 99, N, "int32"), np.zeros(N, "int32")
    compile_for(main)(x, np.array([27], "int32"), y)
    np.testing.assert_array_equal(y, (x.cumsum() - x) * (np.arange(N) < 27))


def test_so_is_one_in_a_team_that_others_signal(rng):
    @T.prim_func
    def main(X: Line, Y: Line):
        with T.Kernel(1, threads=256):
            thread = T.get_thread_binding()
            tile, full = T.alloc_shared((N,), "int32"), T.alloc_barrier(128)
            with T.ws(1):
                T.copy(X, tile)
                T.barrier_arrive(full)
            with T.ws(0):
                T.barrier_wait(full, 0)
                if thread < N - 1:
                    tile[thread + 1] = tile[thread]
                T.copy(tile, Y)

    x = rng.integers(1, 999, N, "int32")
    kernel = tegula.compile(main, out_idx=1, target="cuda:sm_90a", simulate=True)
    np.testing.assert_array_equal(kernel(x), [x[0], *x[:-1]])


def test_a_thread_needs_no_barrier_for_its_own_element():
    @T.prim_func
    def main(X: T.Tensor((8, N), "int32"), Y: Line):
        with T.Kernel(1, threads=N):
            thread = T.get_thread_binding()
            tile = T.alloc_shared((N,), "int32")
            tile[thread] = 0
            for k in T.serial(8):
                tile[thread] += X[k, thread]
            Y[thread] = tile[thread]

    assert "sync_block" not in tegula.lower(main, "cuda:sm_80").kernel_source


def test_an_update_that_all_threads_make_alike_counts_once(compile_for):
    @T.prim_func
    def main(Y: T.Tensor((2, N), "int32")):
        with T.Kernel(1, threads=N):
            in_memory, in_registers = T.alloc_shared((N,), "int32"), T.alloc_fragment((N,), "int32")
            T.clear(in_memory)
            T.clear(in_registers)
            lanes = T.warp_reduce_sum(1)
            in_memory[1] += lanes
            in_registers[2] += lanes
            T.copy(in_memory, Y[0, :])
            T.copy(in_registers, Y[1, :])

    y = np.full((2, N), -1, "int32")
    compile_for(main)(y)
    np.testing.assert_array_equal(y, np.eye(N)[1:3] * 32)


def test_a_scan_of_shared_memory_needs_no_second_tile(compile_for, rng):
    Tile = T.Tensor((96, 256), "int32")

    @T.prim_func
    def main(X: Tile, Y: Tile):
        with T.Kernel(1, threads=256):
            tile = T.alloc_shared((96, 256), "int32")
            T.copy(X, tile)
            T.cumsum(tile, dim=1, reverse=True)
            T.cummax(tile[8:40, 3:19], dim=0)
            T.copy(tile, Y)

    x = rng.integers(-9, 9, (96, 256), "int32")
    expected = x[:, ::-1].cumsum(axis=1)[:, ::-1].copy()
    expected[8:40, 3:19] = np.maximum.accumulate(expected[8:40, 3:19])
    kernel = compile_for(main, out_idx=1)
    np.testing.assert_array_equal(kernel(x), expected)
    assert kernel.report.shared_bytes < 1.1 * x.nbytes


@pytest.mark.parametrize("axis", [0, 1])
def test_a_scan_of_a_fragment_goes_in_groups_where_shared_memory_is_short(axis, rng):
    Tile = T.Tensor((70, 256), "int32")

    @T.prim_func
    def main(X: Tile, Y: Tile):
        with T.Kernel(1, threads=256):
            tile = T.alloc_fragment((70, 256), "int32")
            T.copy(X, tile)
            T.cumsum(tile, dim=axis)
            T.copy(tile, Y)

    x = rng.integers(-9, 9, (70, 256), "int32")
    np.testing.assert_array_equal(tegula.compile(main, out_idx=1, target="metal", simulate=True)(x), x.cumsum(axis))


def test_a_global_element_that_all_threads_read_and_store_changes_once(compile_for):
    @T.prim_func
    def main(Counter: T.Tensor((1,), "int32"), Y: Line):
        with T.Kernel(1, threads=N):
            for k in T.serial(3):
                old = Counter[0]
                Counter[0] = old + 10
                if k == 2:
                    Y[T.get_thread_binding()] = old

    counter = np.array([5], "int32")
    np.testing.assert_array_equal(compile_for(main, out_idx=1)(counter), 25)
    assert counter[0] == 35


@pytest.mark.parametrize("consumer_copies", [False, True])
def test_groups_that_signal_each_other_need_no_tile_operation(consumer_copies, rng):
    Rows = T.Tensor((4, 128), "int32")

    @T.prim_func
    def main(X: Rows, Y: Rows):
        with T.Kernel(1, threads=256):
            thread = T.get_thread_binding()
            row, full, free = T.alloc_shared((128,), "int32"), T.alloc_barrier(128), T.alloc_barrier(128)
            with T.ws(0):
                for k in T.serial(4):
                    T.barrier_wait(free, (k + 1) % 2)
                    row[127 - thread] = X[k, thread]
                    T.barrier_arrive(full)
            with T.ws(1):
                for k in T.serial(4):
                    T.barrier_wait(full, k % 2)
                    if consumer_copies:
                        T.copy(row, Y[k, :])
                    else:
                        Y[k, thread - 128] = row[thread - 128]
                    T.barrier_arrive(free)

    x = rng.integers(1, 999, (4, 128), "int32")
    np.testing.assert_array_equal(tegula.compile(main, out_idx=1, target="cuda:sm_90a", simulate=True)(x), x[:, ::-1])
