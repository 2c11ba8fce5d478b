"""Steps that keep a thread from waiting: each gives the same values, and leaves its mark in the code."""

import re

import numpy as np
import pytest

import tegula
import tegula.language as T
from support.devices import hopper
from tegula.ops.programs.attention import attention
from tegula.ops.programs.gemm import matmul


def kernel_text(program, target="cuda"):
    return tegula.lower(program, target).kernel_source.partition("---- Kernels ----")[2]


def handover(steps, stages, reads_tile_again=False):
    @T.prim_func
    def main(A: T.Tensor((64, steps * 32), "float16"), B: T.Tensor((steps * 32, 64), "float16"), C: T.Tensor((64, 64))):
        with T.Kernel(1, threads=256):
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            full, free = T.alloc_barrier(128), T.alloc_barrier(128)
            with T.ws(0):
                T.clear(c)
            for k in T.Pipelined(steps, num_stages=stages):
                with T.ws(1):
                    T.barrier_wait(free, (k + 1) % 2)
                    T.tma_copy(A[0, k * 32], a, barrier=full)
                    T.tma_copy(B[k * 32, 0], b, barrier=full)
                    T.barrier_arrive(full)
                with T.ws(0):
                    T.barrier_wait(full, k % 2)
                    T.gemm(a, b, c)
                    T.barrier_arrive(free)
            with T.ws(0):
                if reads_tile_again:
                    T.gemm(a, b, c)
                T.copy(c, C)

    return main


@pytest.mark.parametrize(("steps", "stages", "again"), [(7, 2, False), (8, 3, False), (2, 4, False), (5, 2, True)])
def test_a_handover_between_teams_gets_its_stages(steps, stages, again, rng):
    a, b = (rng.integers(-2, 3, shape).astype("float16") for shape in [(64, steps * 32), (steps * 32, 64)])
    kernel = hopper(handover(steps, stages, again))
    wide = a.astype("float32")
    np.testing.assert_array_equal(kernel(a, b), wide @ b + again * (wide[:, -32:] @ b[-32:]))
    assert any(entry.choice == f"ring of {stages}" for entry in kernel.report.schedule) != again


@pytest.mark.parametrize("target", ["cuda:sm_80", "cuda:sm_90a"])
@pytest.mark.parametrize(
    ("width", "pitch", "fillers"), [(128, 128, 128), (128, 129, 128), (20, 20, 128), (128, 128, 1)]
)
def test_a_handover_with_stages_keeps_its_fallbacks_and_its_order(target, width, pitch, fillers, rng):
    @T.prim_func
    def main(A: T.Tensor((3, pitch)), C: T.Tensor((width,))):
        with T.Kernel(1, threads=256):
            a, doubled = T.alloc_shared((width,), "float32"), T.alloc_shared((3, width), "float32")
            full, free = T.alloc_barrier(fillers), T.alloc_barrier(128)
            thread = T.get_thread_binding()
            for k in T.Pipelined(3, num_stages=3):
                if thread == 128 if fillers == 1 else thread >= 128:
                    T.barrier_wait(free, (k + 1) % 2)
                    T.tma_copy(A[k, :width], a, barrier=full)
                    T.barrier_arrive(full)
                with T.ws(0):
                    T.barrier_wait(full, k % 2)
                    for i in T.Parallel(width):
                        doubled[k, i] = a[i] * 2
                    T.barrier_arrive(free)
            if thread == 128:  # It has waited for the end of round 1.
                for i in T.serial(width):
                    C[i] = doubled[1, i]

    a = rng.standard_normal((3, pitch), "float32")
    kernel = tegula.compile(main, out_idx=1, target=target, simulate=True)
    np.testing.assert_array_equal(kernel(a), a[1, :width] * 2)
    assert ("tg::bulk_load" in kernel_text(main, target)) == (target == "cuda:sm_90a" and width == pitch == 128)


@pytest.mark.parametrize("source", ["tile", "fragment", "scalar"])
def test_a_call_in_place_waits_for_every_thread_that_reads(compile_for, source, rng):
    @T.prim_func
    def main(X: T.Tensor((8,)), W: T.Tensor((8, 256)), Y: T.Tensor((8,))):
        with T.Kernel(8 if source == "scalar" else 1, threads=256) as block:
            if source == "scalar":
                value = X[block]
                for j in T.Parallel(256):
                    W[block, j] *= value
                Y[block] = value + 1
            else:
                tile, x = T.alloc_shared((8,), "float32"), T.alloc_fragment((8,), "float32")
                if source == "tile":
                    T.copy(X, tile)
                T.copy(tile if source == "tile" else X, x)
                for i, j in T.Parallel(8, 256):
                    W[i, j] *= x[i]
                for i in T.Parallel(8):
                    Y[i] = x[i] + 1

    x, w = rng.standard_normal(8, "float32"), rng.standard_normal((8, 256), "float32")
    expected = x + 1, w * x[:, None]
    compile_for(main)(x, w, x)
    np.testing.assert_array_equal(x, expected[0])
    np.testing.assert_array_equal(w, expected[1])


@pytest.mark.parametrize(("step", "shift", "is_early"), [(256, 0, True), (128, 0, False), (256, 256, False)])
def test_a_slice_that_its_own_round_updates_is_loaded_ahead(compile_for, step, shift, is_early, rng):
    @T.prim_func
    def main(X: T.Tensor((1280,))):
        with T.Kernel(1, threads=64):
            tile, x = T.alloc_shared((256,), "float32"), T.alloc_fragment((256,), "float32")
            for k in T.Pipelined(4, num_stages=3):
                T.copy(X[k * step], tile)
                for i in T.Parallel(256):
                    x[i] = tile[255 - i] + 1
                T.copy(x, X[k * step + shift])

    x = rng.standard_normal(1280, "float32")
    expected = x.copy()
    for k in range(4):
        expected[k * step + shift :][:256] = expected[k * step :][:256][::-1] + 1
    compile_for(main)(x)
    np.testing.assert_array_equal(x, expected)
    assert any(entry.choice == "ring of 3" for entry in tegula.lower(main, "cuda").report.schedule) == is_early


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_magnitude_is_taken_after_widening(compile_for, dtype):
    @T.prim_func
    def main(X: T.Tensor((4,)), Y: T.Tensor((4,))):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(4):
                Y[i] = T.abs(T.cast(X[i], dtype))

    y = compile_for(main, out_idx=1)(np.array([-1.5, -0.0, -np.inf, 3], "float32"))
    assert y.tobytes() == np.array([1.5, 0, np.inf, 3], "float32").tobytes()
    assert "32767" not in kernel_text(main)


@pytest.mark.parametrize(("lines", "length"), [(16, 256), (1, 1024), (3, 96), (2, 100)])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_in_equal_chunks_is_right(compile_for, lines, length, reverse, rng):
    @T.prim_func
    def main(X: T.Tensor((lines, length), "int32"), Y: T.Tensor((lines, length), "int32")):
        with T.Kernel(1, threads=256):
            x = T.alloc_fragment((lines, length), "int32")
            T.copy(X, x)
            T.cumsum(x, dim=1, reverse=reverse)
            T.copy(x, Y)

    x, order = rng.integers(-9, 9, (lines, length), "int32"), slice(None, None, -1 if reverse else 1)
    np.testing.assert_array_equal(compile_for(main, out_idx=1)(x), x[:, order].cumsum(1)[:, order])


def test_tiles_that_only_carry_a_fragment_are_dropped(compile_for, rng):
    @T.prim_func
    def main(X: T.Tensor((6, 250), "float16"), Y: T.Tensor((6, 250), "float16")):
        with T.Kernel(2, threads=64) as block:
            staged, x = T.alloc_shared((4, 256), "float16"), T.alloc_fragment((4, 256), "float32")
            T.copy(X[block * 4, 0], staged)
            T.copy(staged, x)
            for i, j in T.Parallel(4, 256):
                x[i, j] *= j % 3
            T.copy(x, staged)
            T.copy(staged, Y[block * 4, 0])

    x = rng.integers(-9, 9, (6, 250)).astype("float16")
    np.testing.assert_array_equal(compile_for(main, out_idx=-1)(x), x * (np.arange(250) % 3))
    assert "staged" not in kernel_text(main)


@pytest.mark.parametrize("signals_apart", [False, True])
def test_a_tile_that_another_team_reads_is_kept(signals_apart, rng):
    tile = T.Tensor((64, 64), "float32")

    @T.prim_func
    def handed(A: T.Tensor((64, 64), "float16"), C: tile, D: tile):
        with T.Kernel(1, threads=256):
            a = T.alloc_shared((64, 64), "float16")
            staged = T.alloc_shared((64, 64), "float32")
            c = T.alloc_fragment((64, 64), "float32")
            ready = T.alloc_barrier(128)
            with T.ws(0):  # The reader stands first in the text.
                T.barrier_wait(ready, 0)
                T.copy(staged, D)
            with T.ws(1):
                T.copy(A, a)
                T.gemm(a, a, c, clear_accum=True)
                T.copy(c, staged)
                T.copy(staged, C)
                if not signals_apart:
                    T.barrier_arrive(ready)
            if signals_apart:
                with T.ws(1):
                    T.barrier_arrive(ready)

    a = rng.integers(-2, 3, (64, 64)).astype("float16")
    np.testing.assert_array_equal(tegula.compile(handed, [1, 2], target="cuda:sm_90a", simulate=True)(a), [a @ a] * 2)


def test_teams_side_by_side_meet_before_either_starts(compile_for):
    @T.prim_func
    def main(X: T.Tensor((32,), "int32"), Y: T.Tensor((2, 32), "int32")):
        with T.Kernel(1, threads=64):
            x = T.alloc_shared((32,), "int32")
            T.copy(X, x)
            if T.get_thread_binding() < 32:
                for i in T.Parallel(32):
                    Y[0, i] = x[i] + 100
            else:
                for i in T.Parallel(32):
                    Y[1, i] = x[i] + 200

    x = np.arange(32, dtype="int32")
    np.testing.assert_array_equal(compile_for(main, out_idx=-1)(x), [x + 100, x + 200])
    assert re.findall(r"sync_block|Y\[", kernel_text(main)) == ["sync_block", "Y[", "Y["]


def test_a_serial_scan_reads_vectors(compile_for, rng):
    @T.prim_func
    def main(Counts: T.Tensor((384,), "int32"), Sums: T.Tensor((385,), "int64")):
        with T.Kernel(1, threads=64):
            counts, sums = T.alloc_shared((384,), "int32"), T.alloc_shared((385,), "int64")
            T.copy(Counts, counts)
            if T.get_thread_binding() == 0:
                sums[0] = 0
                for i in T.serial(384):
                    sums[i + 1] = sums[i] + counts[i]
            T.copy(sums, Sums)

    counts = rng.integers(0, 99, 384, "int32")
    np.testing.assert_array_equal(compile_for(main, out_idx=-1)(counts), [0, *counts.cumsum()])
    assert "tg::move<16>(counts_part" in kernel_text(main)


@pytest.mark.parametrize("divisor", [0, 3])
def test_a_division_of_sizes_is_made_once(compile_for, divisor):
    n = T.dynamic("n")

    @T.prim_func
    def main(X: T.Tensor((n,), "int32"), by: T.int32, Y: T.Tensor((n,), "int32")):
        with T.Kernel(1, threads=1):
            for i in T.serial(n):
                Y[i] = X[i] + n // by if X[i] > 2 else 0

    x = np.arange(8, dtype="int32")
    np.testing.assert_array_equal(compile_for(main, out_idx=-1)(x, divisor), (x > 2) * (x + (divisor and 8 // divisor)))
    assert re.findall(r"_div\(|for \(", kernel_text(main)) == ["_div(", "for (", "for (", "for ("]


def test_registers_that_rounds_fill_in_turn_stay_apart(compile_for, rng):
    @T.prim_func
    def main(X: T.Tensor((8, 32, 16), "int32"), rounds: T.int32, Y: T.Tensor((32, 8, 16), "int32")):
        with T.Kernel(1, threads=32):
            tile, held = T.alloc_shared((32, 16), "int32"), T.alloc_local((8, 16), "int32")
            thread = T.get_thread_binding()
            for turn in T.serial(rounds):
                T.copy(X[turn, 0, 0], tile)
                for piece in T.unroll(8):
                    if piece == turn:
                        for j in T.unroll(16):
                            held[piece, j] = tile[31 - thread, j]
            for piece in T.unroll(8):
                for j in T.unroll(16):
                    Y[thread, piece, j] = held[piece, j] * 3

    x = rng.integers(0, 99, (8, 32, 16), "int32")
    np.testing.assert_array_equal(compile_for(main, out_idx=-1)(x, 8), x[:, ::-1].swapaxes(0, 1) * 3)
    assert "held TG_DEFINED;" in kernel_text(main)


def test_a_sigmoid_is_right_out_to_its_limits(compile_for):
    x = np.array([-np.inf, -104, -88.5, -87, -20, -0.0, 1e-40, 3, 88, np.inf, np.nan], "float32")

    @T.prim_func
    def main(X: T.Tensor(x.shape), Y: T.Tensor((2, *x.shape))):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(len(x)):
                Y[0, i] = T.sigmoid(X[i])
                Y[1, i] = 1e30 / (1 + T.exp(-X[i]))

    with np.errstate(over="ignore"):
        divisor = 1 + np.exp(-x)
    np.testing.assert_allclose(compile_for(main, out_idx=-1)(x), [1 / divisor, 1e30 / divisor], rtol=1e-5, atol=2e-38)


def test_blocks_that_all_run_at_once_are_not_paired():
    def is_paired(heads):
        report = tegula.lower(attention(1, heads, heads, 512, 128, True, 128, 128, 2, 256), "cuda").report
        return any(entry.choice == "paired" for entry in report.schedule)

    assert is_paired(64) and not is_paired(16)


def test_sums_that_outgrow_the_registers_are_right(rng):
    a, b = (rng.integers(-1, 2, shape).astype("float16") for shape in [(128, 64), (64, 256)])
    np.testing.assert_array_equal(hopper(matmul(128, 256, 64, 128, 256, 32, 2, 128))(a, b), a.astype("float32") @ b)


@pytest.mark.parametrize(("names_threads", "threads"), [(False, 32), (True, 128)])
def test_warps_that_would_only_repeat_the_first_are_dropped(compile_for, names_threads, threads, rng):
    @T.prim_func
    def main(X: T.Tensor((9, 4, 4), "int32"), Y: T.Tensor((9, 4, 4), "int32")):
        with T.Kernel(9, threads=128) as block:
            x, sums = T.alloc_fragment((4, 4), "int32"), T.alloc_fragment((4,), "int32")
            T.copy(X[block, :, :], x)
            T.reduce_sum(x, sums)
            for i, j in T.Parallel(4, 4):
                Y[block, i, j] = x[i, j] - sums[i] + (T.get_thread_binding() // 128 if names_threads else 0)

    x = rng.integers(-99, 99, (9, 4, 4)).astype("int32")
    np.testing.assert_array_equal(compile_for(main, -1)(x), x - x.sum(2, keepdims=True))
    assert tegula.lower(main, "cuda:sm_90a").report.launches[0].threads == threads


def test_a_gather_that_names_its_values_has_all_its_loads_in_flight():
    @T.prim_func
    def main(X: T.Tensor((9999,), "float16"), Y: T.Tensor((64, 64), "float16")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((64, 64), "float16")
            for i, j in T.Parallel(64, 64, coalesced_width=1):
                at = i // 9 * 700 + i % 9 * 50 + j * 2
                tile[i, j] = X[at]
            T.copy(tile, Y)

    assert re.search(r"#pragma unroll\s+for \(int slot = 0; slot < 32;", tegula.lower(main, "cuda:sm_80").kernel_source)
