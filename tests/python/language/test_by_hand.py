"""Schedules that a program writes out: asynchronous copies, named barriers, register counts and waits for products."""

import functools
import re

import numpy as np
import pytest

import tegula
import tegula.language as T
from tegula.layout import make_swizzled_layout

N = 128
HOPPER = "cuda:sm_90a"
Line = T.Tensor((N,), "int32")


def compiler(target):
    return functools.partial(tegula.compile, target=target, simulate=target != "cpu")


def double_buffered(pending):
    @T.prim_func
    def main(X: T.Tensor((5, 4 * N), "int32"), Y: T.Tensor((5, 4 * N), "int32")):
        with T.Kernel(1, threads=N):
            rows = T.alloc_shared((2, 4 * N), "int32")
            T.async_copy(X[0, :], rows[0, :])
            for step in T.serial(5):
                T.async_copy(X[step + 1, 0], rows[(step + 1) % 2, :])
                T.prefetch_l2(X[step, 0])
                T.ptx_wait_group(pending)
                for i in T.Parallel(4 * N):
                    Y[step, i] = rows[step % 2, 4 * N - 1 - i]

    return main


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80", "metal"])
def test_an_asynchronous_copy_is_complete_after_its_wait(target, rng):
    x = rng.integers(0, 999, (5, 4 * N), "int32")
    kernel = compiler(target)(double_buffered(1), out_idx=1)
    np.testing.assert_array_equal(kernel(x), x[:, ::-1])
    if target.startswith("cuda"):
        assert {copy.choice for copy in kernel.report.copies if "X ->" in copy.subject} == {"cp.async of 16 bytes"}
        assert kernel.kernel_source.count("tg::sync_block();") == 2


def test_a_missing_wait_is_a_race(rng):
    with pytest.raises(tegula.Error, match=r"race.*`rows`.*asynchronous copy.*no wait"):
        compiler("cuda:sm_80")(double_buffered(2), out_idx=1)(rng.integers(0, 999, (5, 4 * N), "int32"))


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80", "metal"])
def test_threads_start_copies_of_their_own(target, rng):
    @T.prim_func
    def main(X: T.Tensor((N, 4), "int32"), Y: T.Tensor((3, N, 4), "int32")):
        with T.Kernel(1, threads=N):
            thread = T.get_thread_binding()
            tiles = T.alloc_shared((3, N, 4), "int32")
            T.ptx_cp_async(T.access_ptr(tiles[0, thread, 0], "w"), T.access_ptr(X[thread ^ 1, 0]), 4, thread % 3 != 0)
            for row, half in T.Parallel(N, 2):
                T.ptx_cp_async(T.address_of(tiles[1, row, 2 * half]), T.address_of(X[row, 2 - 2 * half]), 2)
            T.ptx_commit_group()
            for row, column in T.Parallel(N, 4, annotations={"parallel_async_without_async_commit_wait": True}):
                tiles[2, row, column] = X[N - 1 - row, column]
            T.ptx_commit_group()
            T.ptx_wait_group(0)
            T.tvm_storage_sync("shared")
            T.copy(tiles, Y)

    x, rows = rng.integers(1, 999, (N, 4), "int32"), np.arange(N)
    kernel = compiler(target)(main, out_idx=1)
    np.testing.assert_array_equal(kernel(x), [x[rows ^ 1] * (rows % 3 != 0)[:, None], x[:, [2, 3, 0, 1]], x[::-1]])
    assert not target.startswith("cuda") or kernel.kernel_source.count("tg::copy_async<") == 3


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80", HOPPER])
def test_a_producer_arrives_when_its_copies_land(target, rng):
    @T.prim_func
    def main(A: T.Tensor((3, 64, 16), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=2 * N):
            tiles, sums = T.alloc_shared((2, 64, 16), "float16"), T.alloc_fragment((64, 64), "float32")
            full, free = T.alloc_barrier([N, N]), T.alloc_barrier([N, N])
            with T.WarpSpecialize(1):
                row, column = (T.get_thread_binding() - N) // 2, T.get_thread_binding() % 2 * 8
                for step in T.serial(3):
                    T.barrier_wait(free[step % 2], step // 2 + 1)
                    T.ptx_cp_async(T.access_ptr(tiles[step % 2, row, column]), T.access_ptr(A[step, row, column]), 8)
                    T.cp_async_barrier_noinc(full[step % 2])
            with T.ws(0):
                T.clear(sums)
                for step in T.serial(3):
                    T.barrier_wait(full[step % 2], step // 2)
                    T.gemm(tiles[step % 2, :, :], tiles[step % 2, :, :], sums, transpose_B=True)
                    T.ptx_arrive_barrier(free[step % 2])
                T.copy(sums, C)

    a = rng.integers(-3, 4, (3, 64, 16)).astype("float16")
    kernel = compiler(target)(main, out_idx=1)
    np.testing.assert_array_equal(kernel(a), np.einsum("sik,sjk->ij", a, a, dtype="float32"))
    assert target == "cpu" or "tg::arrive_after_loads(" in kernel.kernel_source


def relay():
    @T.prim_func
    def main(X: Line, Y: T.Tensor((2, N), "int32")):
        with T.Kernel(1, threads=3 * N):
            thread = T.get_thread_binding()
            tiles = T.alloc_shared((2, N), "int32")
            if thread >= 2 * N:
                for group in T.serial(2):
                    tiles[group, thread - 2 * N] = X[thread - 2 * N] + group
                    T.named_barrier_arrive(100 + group, 2 * N)
            else:
                T.sync_threads(100 + thread // N, 2 * N)
                Y[thread // N, thread % N] = tiles[thread // N, N - 1 - thread % N]

    return main


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80"])
def test_teams_meet_at_named_barriers(target, rng):
    x = rng.integers(0, 999, N, "int32")
    kernel = compiler(target)(relay(), out_idx=1)
    np.testing.assert_array_equal(kernel(x), [x[::-1], x[::-1] + 1])
    assert "tg::sync_block();" not in kernel.kernel_source


def test_a_target_without_named_barriers_says_so():
    with pytest.raises(tegula.UnsupportedError, match=r"test_by_hand.py:\d+: metal has no named barriers"):
        tegula.lower(relay(), "metal")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda X, tile: T.named_barrier_arrive(1, 2 * N), "whole warps of the block's 128 threads, not 256"),
        (lambda X, tile: T.sync_threads(1, 48), "not 48 threads"),
        (lambda X, tile: T.named_barrier_arrive(-1, 64), "none of them negative"),
        (lambda X, tile: T.async_copy(tile, X), "from global to shared memory, not from `tile` to `X`"),
        (lambda X, tile: T.ptx_wait_group(-1), "cannot leave -1"),
        (lambda X, tile: T.mbarrier_expect_tx(tile[0], 16), "`tile` is not one"),
    ],
)
def test_mistakes_are_refused(mistake, message):
    with pytest.raises(tegula.Error, match=message):

        @T.prim_func
        def main(X: Line):
            with T.Kernel(1, threads=N):
                tile = T.alloc_shared((N,), "int32")
                mistake(X, tile)


@pytest.mark.parametrize("target", ["cpu", HOPPER])
def test_a_load_by_descriptor_brings_the_bytes_that_a_barrier_expects(target, rng):
    @T.prim_func
    def main(X: T.Tensor((20, 64), "int32"), Y: T.Tensor((2, 8, 32), "int32")):
        with T.Kernel(1, threads=N):
            plain, swizzled = T.alloc_shared((8, 32), "int32"), T.alloc_shared((8, 32), "int32")
            T.annotate_layout({swizzled: make_swizzled_layout(swizzled)})
            full = T.alloc_barrier(1)
            T.ptx_fence_barrier_init()
            boxes = [
                T.create_tma_descriptor(3, 2, X.data, 64, 20, 4, 256, 32, 8, 1, 1, 0, mode, 0, 0) for mode in (0, 3)
            ]
            if T.get_thread_binding() == 5:
                T.mbarrier_expect_tx(full[0], 1024)
                T.mbarrier_arrive_expect_tx(full[0], 1024)
                T.tma_load(boxes[0], full[0], T.access_ptr(plain[0, 0], "w"), 32, 2, 0)
                T.tma_load(boxes[1], full[0], T.access_ptr(swizzled[0, 0], "w"), 0, 16, 1)
            T.barrier_wait(full, 0)
            T.copy(plain, Y[0, :, :])
            T.tma_copy(swizzled, Y[1, :, :])
            T.tma_store_arrive()
            T.tma_store_wait(1, read=False)

    x = rng.integers(1, 999, (20, 64), "int32")
    expected = [x[2:10, 32:], np.pad(x[16:, :32], [(0, 4), (0, 0)])]
    np.testing.assert_array_equal(compiler(target)(main, out_idx=1)(x), expected)


@pytest.mark.parametrize("target", ["cpu", HOPPER])
def test_a_warp_that_stores_tiles_hands_them_to_the_bulk_engine(target, rng):
    @T.prim_func
    def main(X: T.Tensor((8, 32), "int32"), Starts: T.Tensor((3, 2), "int32"), Y: T.Tensor((24, 36), "int32")):
        with T.Kernel(1, threads=2 * N):
            thread = T.get_thread_binding()
            tile, full, free = T.alloc_shared((8, 32), "int32"), T.alloc_barrier(N), T.alloc_barrier(32)
            if thread < N:
                for step in T.serial(3):
                    T.barrier_wait(free, step + 1)
                    with T.attr("default", "async_scope", 1):
                        T.copy(X, tile)
                    T.ptx_cp_async_barrier(full[0])
                    T.barrier_arrive(full)
            elif thread < N + 32:
                for step in T.serial(3):
                    T.barrier_wait(full, step)
                    T.copy(tile, Y[Starts[step, 0], Starts[step, 1]])
                    T.barrier_arrive(free)

    x, y = rng.integers(1, 999, (8, 32), "int32"), np.zeros((24, 36), "int32")
    kernel = compiler(target)(main)
    kernel(x, np.array([[-3, 0], [20, 4], [8, 1]], "int32"), y)
    expected = np.zeros_like(y)
    expected[:5, :32], expected[8:16, 1:33], expected[20:, 4:] = x[3:], x, x[:4]
    np.testing.assert_array_equal(y, expected)
    assert target == "cpu" or {"tma", "cp.async"} <= {copy.choice.split()[0] for copy in kernel.report.copies}


def test_teams_reuse_shared_memory_where_barriers_order_its_uses(rng):
    size = 10240  # Two such tiles fit.

    @T.macro
    def reverse(Y, row, tile):
        T.copy(Y[row, :], tile)
        for i in T.Parallel(size):
            Y[row, i] = tile[size - 1 - i] + 1

    @T.prim_func
    def main(Y: T.Tensor((2, size), "int32")):
        with T.Kernel(1, threads=2 * N):
            tiles, full = [T.alloc_shared((size,), "int32") for _ in range(4)], T.alloc_barrier(N)
            with T.ws(0):
                reverse(Y, 0, tiles[0])
                reverse(Y, 0, tiles[1])
            with T.ws(1):
                reverse(Y, 1, tiles[2])
            T.sync_threads()
            with T.ws(0):
                T.barrier_wait(full, 0)
                T.copy(tiles[3], Y[1, :])
            with T.ws(1):
                T.copy(Y[0, :], tiles[3])
                T.barrier_arrive(full)

    y = rng.integers(0, 999, (2, size), "int32")
    expected = [y[0] + 2] * 2
    compiler("cuda:sm_89")(main)(y)
    np.testing.assert_array_equal(y, expected)


def specialised_gemm(consumer_registers, goes_on):
    @T.prim_func
    def main(A: T.Tensor((N, 5 * 16), "float16"), C: T.Tensor((N, N), "float32")):
        with T.Kernel(1, threads=3 * N):
            thread = T.get_thread_binding()
            tiles, sums = T.alloc_shared((3, N, 16), "float16"), T.alloc_fragment((N, N), "float32")
            full, free = T.alloc_barrier([32] * 3), T.alloc_barrier([2 * N] * 3)
            if thread >= 2 * N:
                T.dec_max_nreg(24)
            if thread >= 2 * N and thread < 2 * N + 32:
                for step in T.serial(5):
                    T.barrier_wait(free[step % 3], step // 3 + 1)
                    T.tma_copy(A[0, step * 16], tiles[step % 3, :, :], barrier=full[step % 3])
                    T.barrier_arrive(full[step % 3])
            with T.ws(0, 1):
                T.set_max_nreg(consumer_registers, 1)
                for step in T.serial(5):
                    tile = tiles[step % 3, :, :]
                    T.barrier_wait(full[step % 3], step // 3)
                    T.warpgroup_arrive()
                    T.wgmma_gemm(tile, tile, sums, transpose_B=True, clear_accum=step == 0)
                    if step > 0:
                        T.warpgroup_wait(1)
                        T.barrier_arrive(free[(step - 1) % 3])
                T.warpgroup_commit_batch()
                T.wait_wgmma(1)
                T.warpgroup_fence_operand(sums, num_regs=64)
                T.copy(sums, C)
            if goes_on:
                T.clear(C[0, :])

    return main


@pytest.mark.parametrize(
    ("target", "registers", "goes_on", "trades"),
    [
        ("cpu", 240, True, []),
        (HOPPER, 240, False, ["168, 240", "168, 24"]),
        (HOPPER, 240, True, ["168, 240", "240, 168", "168, 24", "24, 168"]),
        (HOPPER, 248, False, []),
    ],
)
def test_registers_and_waits_for_products_are_as_written(target, registers, goes_on, trades, rng):
    a = rng.integers(-3, 4, (N, 80)).astype("float16")
    expected = a.astype("float32") @ a.T
    expected[0] *= not goes_on
    kernel = compiler(target)(specialised_gemm(registers, goes_on), out_idx=1)
    np.testing.assert_array_equal(kernel(a), expected)
    assert re.findall(r"tg::set_registers<(.*)>", kernel.kernel_source) == trades
    assert target == "cpu" or re.findall(r"tg::wait_matrix<(\d)>", kernel.kernel_source) == ["1", "1"]


def test_a_named_barrier_may_serve_again_after_the_block_has_met(compile_for):
    @T.macro
    def hand_over(thread, tile, Y, row):
        if thread < 32:
            tile[thread] = thread + row
            T.named_barrier_arrive(3, 64)
        else:
            T.sync_threads(3, 64)
            Y[row, thread] = tile[thread - 32]
        T.sync_threads()

    @T.prim_func
    def main(Mask: T.Tensor(64, "int32"), turns: T.int32, Y: T.Tensor((3, 64), "int32")):
        with T.Kernel(1, threads=64):
            thread = T.get_thread_binding()
            tile, ring = T.alloc_shared(32, "int32"), T.alloc_shared(64, "int32")
            ring[thread] = thread
            hand_over(thread, tile, Y, 0)
            if Mask[thread] > 0:
                for _ in T.serial(turns):
                    ring[thread] = ring[(thread + 1) % 64]
            hand_over(thread, tile, Y, 1)
            Y[2, thread] = ring[thread]

    found = np.zeros((3, 64), "int32")
    compile_for(main)(np.ones(64, "int32"), 5, found)
    np.testing.assert_array_equal(found[:2, 32:], np.arange(32) + np.arange(2)[:, None])
    np.testing.assert_array_equal(found[2], (np.arange(64) + 5) % 64)
