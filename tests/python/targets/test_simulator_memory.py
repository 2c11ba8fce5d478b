"""The simulator finds races in global memory and reads of what nothing wrote, and lets their benign kin pass."""

import numpy as np
import pytest

import tegula
import tegula.language as T
from support.reports import marked, report_of

THREADS = 64
TARGETS = ["cuda:sm_80", "cuda:sm_90a", "metal"]


def simulated(func, target="cuda:sm_80", **options):
    return tegula.compile(func, target=target, simulate=True, **options)


@pytest.mark.parametrize("target", TARGETS)
def test_split_k_races_unless_it_adds_atomically(target, rng):
    @T.prim_func
    def main(
        A: T.Tensor((64, 128), "float16"),
        B: T.Tensor((128, 64), "float16"),
        C: T.Tensor((64, 64), "float32"),
        atomically: T.int32,
    ):
        with T.Kernel(2, threads=128) as part:
            a = T.alloc_shared((64, 32), "float16")
            b = T.alloc_shared((32, 64), "float16")
            sums = T.alloc_fragment((64, 64), "float32")
            T.clear(sums)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[0, part * 64 + k * 32], a)
                T.copy(B[part * 64 + k * 32, 0], b)
                T.gemm(a, b, sums)
            if atomically != 0:
                T.atomic_add(C[0:64, 0:64], sums)
            else:
                for i, j in T.Parallel(64, 64):
                    C[i, j] += sums[i, j]  # fault

    kernel = simulated(main, target)
    a, b = (rng.integers(-4, 5, shape).astype("float16") for shape in [(64, 128), (128, 64)])
    c = np.zeros((64, 64), "float32")
    kernel(a, b, c, 1)
    np.testing.assert_array_equal(c, a.astype("float32") @ b)
    report = report_of(kernel, a, b, c, 0)
    assert "global-memory race" in report and "nothing orders the two blocks" in report
    assert "reads `C[" in report and "T.atomic_add" in report
    assert report.startswith(marked())


def test_threads_of_a_block_race_in_global_memory_unless_they_agree_or_meet():
    @T.prim_func
    def main(values: T.Tensor((THREADS,), "int32"), cells: T.Tensor((2, THREADS), "int32"), meets: T.int32):
        with T.Kernel(2, threads=THREADS) as block:
            thread = T.get_thread_binding()
            cells[0, 0] = values[thread]  # store
            if block == 0:
                cells[1, thread] = thread
                if meets != 0:
                    T.sync_threads()
                values_seen = cells[1, THREADS - 1 - thread]  # load
                T.device_assert(meets == 0 or values_seen == THREADS - 1 - thread)

    kernel = simulated(main)
    equal, cells = np.full(THREADS, 7, "int32"), np.zeros((2, THREADS), "int32")
    kernel(equal, cells, 1)
    assert cells[0, 0] == 7
    report = report_of(kernel, np.arange(THREADS, dtype="int32"), cells, 1)
    assert report.startswith(f"{marked('store')}: global-memory race: thread 1 of block 0 writes `cells[0, 0]`")
    report = report_of(kernel, equal, np.full_like(cells, -1), 0)
    assert marked("load") in report and "with no barrier in between" in report


@pytest.mark.parametrize("order", ["acq_rel", "relaxed", "fenced"])
def test_the_last_block_may_read_what_the_others_released(order):
    @T.prim_func
    def main(parts: T.Tensor((5, THREADS), "int32"), done: T.Tensor((1,), "int32"), out: T.Tensor((THREADS,), "int32")):
        with T.Kernel(5, threads=THREADS) as block:
            ticket = T.alloc_shared((1,), "int32")
            thread = T.get_thread_binding()
            parts[block, thread] = block * thread
            if order == "fenced":
                T.call_extern("handle", "__threadfence")
            T.sync_threads()
            if thread == 0:
                ticket[0] = T.atomic_add(done[0], 1, memory_order=order.replace("fenced", "relaxed"), return_prev=True)
            T.sync_threads()
            if ticket[0] == 4:
                total = T.alloc_var("int32", init=0)
                for other in T.serial(5):
                    total += parts[other, THREADS - 1 - thread]  # fault
                out[THREADS - 1 - thread] = total

    arrays = np.full((5, THREADS), -1, "int32"), np.zeros(1, "int32"), np.zeros(THREADS, "int32")
    if order == "relaxed":
        assert report_of(simulated(main), *arrays).startswith(f"{marked()}: global-memory race")
    else:
        simulated(main)(*arrays)
        np.testing.assert_array_equal(arrays[2], 10 * np.arange(THREADS))


@pytest.mark.parametrize("target", ["cuda:sm_80", "metal"])
def test_a_vector_that_is_loaded_ahead_of_its_condition_does_not_race(target):
    @T.prim_func
    def main(data: T.Tensor((256,), "float32"), owners: T.Tensor((256,), "int32")):
        with T.Kernel(2, threads=THREADS) as block:
            own = T.alloc_fragment((256,), "float32")
            for i in T.Parallel(256):
                own[i] = T.if_then_else(owners[i] == block, data[i], 0)
            for i in T.Parallel(256):
                if owners[i] == block:
                    data[i] = own[i] + 1

    kernel, data = simulated(main, target), np.arange(256, dtype="float32")
    assert "Loaded early" in kernel.get_kernel_source()
    kernel(data, np.arange(256, dtype="int32") % 2)
    np.testing.assert_array_equal(data, np.arange(256) + 1)


@pytest.mark.parametrize("target", TARGETS)
def test_a_workspace_may_be_loaded_but_not_used_where_nothing_wrote(target):
    @T.prim_func
    def main(out: T.Tensor((8, 64), "float32"), written: T.int32, used: T.int32):
        parts = T.alloc_global((8, 64), "float32")
        with T.Kernel(8, threads=THREADS) as row:
            for j in T.Parallel(64):
                if row < written:
                    parts[row, j] = row
        with T.Kernel(1, threads=THREADS):
            tile = T.alloc_fragment((8, 64), "float32")
            T.copy(parts, tile)  # fault
            for i, j in T.Parallel(8, 64):
                if i < used:
                    out[i, j] = tile[i, j] + 1

    kernel, out = simulated(main, target), np.zeros((8, 64), "float32")
    kernel(out, 5, 5)
    np.testing.assert_array_equal(out[:, 9], [1, 2, 3, 4, 5, 0, 0, 0])
    report = report_of(kernel, out, 5, 6)
    assert report.startswith(f"{marked()}: read of uninitialised global memory") and "`parts[5, " in report


@pytest.mark.parametrize("target", TARGETS)
def test_an_unwritten_row_of_an_operand_spoils_only_its_own_sums(target):
    @T.prim_func
    def main(out: T.Tensor((64, 64), "float32"), rows: T.int32, columns: T.int32):
        factors = T.alloc_global((64, 32), "float16")
        with T.Kernel(1):
            T.fill(factors[0:41, :], 1)
        with T.Kernel(1):
            tile = T.alloc_shared((64, 32), "float16")
            sums = T.alloc_fragment((64, 64), "float32")
            T.copy(factors, tile)  # fault
            T.gemm(tile, tile, sums, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(64, 64):
                if i < rows and j < columns:
                    out[i, j] = sums[i, j]

    kernel, out = simulated(main, target), np.zeros((64, 64), "float32")
    kernel(out, 41, 41)
    assert out.sum() == 41 * 41 * 32
    for extents in [(42, 41), (41, 42)] if target != "metal" else []:
        assert report_of(kernel, out, *extents).startswith(f"{marked()}: read of uninitialised global memory")


def test_an_allocated_output_and_a_fragment_start_unwritten():
    @T.prim_func
    def main(out: T.Tensor((THREADS,), "float32"), filled: T.int32, adds: T.int32):
        with T.Kernel(1, threads=THREADS):
            tile = T.alloc_fragment((THREADS,), "float32")
            for i in T.Parallel(THREADS):
                if i < filled:
                    tile[i] = i
            if adds != 0:
                for i in T.Parallel(THREADS):
                    tile[i] *= out[i]  # output
            T.copy(tile, out)  # fragment

    kernel = simulated(main, out_idx=0)
    np.testing.assert_array_equal(kernel(THREADS, 0), np.arange(THREADS))
    assert report_of(kernel, THREADS, 1).startswith(f"{marked('output')}: read of uninitialised global memory")
    report = report_of(kernel, THREADS - 1, 0)
    assert report.startswith(f"{marked('fragment')}: read of uninitialised registers: thread 63") and "`tile`" in report


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90a"])
def test_a_bad_page_number_is_reported_on_request(target):
    @T.prim_func
    def main(
        cache: T.Tensor((60, 16), "float32"), pages: T.Tensor((3,), "int32"), out: T.Tensor((2, 16, 16), "float32")
    ):
        with T.Kernel(1, threads=THREADS):
            tile = T.alloc_shared((16, 16), "float32")
            for k in T.Pipelined(2, num_stages=2):
                T.copy(cache[pages[k] * 16, 0], tile)  # page
                for i, j in T.Parallel(16, 16):
                    out[k, i, j] = tile[i, j] + T.if_then_else(pages[2] >= 0, cache[pages[2], j], 0)  # row

    options = {"target": target, "simulate": target != "cpu"}
    kernel = tegula.compile(main, pass_configs={tegula.PassConfigKey.CHECK_INDICES: True}, **options)
    cache, out = np.ones((60, 16), "float32"), np.zeros((2, 16, 16), "float32")
    # The last page is ragged, and the program itself tests for a negative row.
    kernel(cache, np.array([0, 3, -1], "int32"), out)
    assert out.sum() == (16 + 12) * 16
    for pages, mark in [([0, 4, 0], "page"), ([-1, 0, 0], "page"), ([0, 1, 60], "row")]:
        report = report_of(kernel, cache, np.array(pages, "int32"), out)
        assert marked(mark) in report and "outside axis 0 of `cache`" in report
    tegula.compile(main, **options)(cache, np.array([0, 4, 60], "int32"), out)
    assert out.sum() == 16 * 16


def test_a_product_whose_operand_is_one_variable_beside_an_unwritten_read(rng):
    """Each thread holds one float64 of `b`, which is a plain variable. Half of `spare` is moved and never used."""

    @T.prim_func
    def main(A: T.Tensor((32, 64), "float64"), B: T.Tensor((64, 8), "float64"), C: T.Tensor((32, 8), "float64")):
        with T.Kernel(1, threads=32):
            a, b = T.alloc_shared((32, 64), "float64"), T.alloc_shared((64, 8), "float64")
            spare, moved = T.alloc_fragment((64,), "float64"), T.alloc_shared((64,), "float64")
            c = T.alloc_fragment((32, 8), "float64")
            for i in T.Parallel(64):
                if A[0, 0] + i < 32:
                    spare[i] = 1
            T.copy(spare, moved)
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, c, clear_accum=True)
            for i, j in T.Parallel(32, 8):
                C[i, j] = c[i, j] + moved[j]

    a, b = (rng.integers(-9, 9, shape).astype("float64") for shape in [(32, 64), (64, 8)])
    kernel = tegula.compile(main, -1, target="cuda:sm_90a", simulate=True)
    assert "tg::view<double>(&" in kernel.get_kernel_source()
    np.testing.assert_array_equal(kernel(a, b), a @ b + 1)
