"""The simulator finds planted faults and says where they are, and it notices when emitted text loses a wait."""

import re

import numpy as np
import pytest

import tegula
import tegula.language as T
from support.devices import PERSISTENT
from support.reports import marked, report_of
from tegula import _debug

THREADS = 64


def simulated(func):
    return tegula.compile(func, target="cuda:sm_80", simulate=True)


def edited(func, target, pattern, replacement=""):
    source, changes = re.subn(pattern, replacement, tegula.lower(func, target, pass_configs=PERSISTENT).kernel_source)
    assert changes > 0
    return _debug.compile_edited(func, source, target, pass_configs=PERSISTENT)


def test_threads_that_write_different_values_to_one_element_race():
    @T.prim_func
    def main(values: T.Tensor((THREADS,), "int32"), out: T.Tensor((THREADS,), "int32")):
        with T.Kernel(1, threads=THREADS):
            register = T.alloc_shared((1,), "int32")
            thread = T.get_thread_binding()
            register[0] = values[thread]  # fault
            out[thread] = register[0]

    kernel = simulated(main)
    out = np.zeros(THREADS, "int32")
    kernel(np.full(THREADS, 7, "int32"), out)
    assert (out == 7).all()
    report = report_of(kernel, np.arange(THREADS, dtype="int32"), out)
    assert report.startswith(f"{marked()}: shared-memory race: thread 1 of block 0 writes `register`")


def test_an_index_from_data_that_leaves_a_buffer_is_reported():
    @T.prim_func
    def main(picks: T.Tensor((2,), "int32"), out: T.Tensor((THREADS,), "int32")):
        with T.Kernel(1, threads=THREADS):
            table = T.alloc_shared((16,), "int32")
            own = T.alloc_local((4,), "int32")
            T.fill(table, 1)
            for i in T.serial(4):
                own[i] = table[picks[0]] + i  # shared
            out[T.get_thread_binding()] = own[picks[1]]  # local

    kernel = simulated(main)
    out = np.zeros(THREADS, "int32")
    kernel(np.array([15, 3], "int32"), out)
    assert (out == 4).all()
    for picks, name, mark in [([16, 0], "table", "shared"), ([-1, 0], "table", "shared"), ([0, 4], "own", "local")]:
        report = report_of(kernel, np.array(picks, "int32"), out)
        assert report.startswith(f"{marked(mark)}: access out of range")
        assert f"`{name}`" in report


def test_a_read_of_shared_memory_that_nothing_wrote_is_reported():
    @T.prim_func
    def main(out: T.Tensor((THREADS,), "float32"), count: T.int32):
        with T.Kernel(1, threads=THREADS):
            tile = T.alloc_shared((THREADS,), "float32")
            for i in T.Parallel(count):
                tile[i] = i
            for i in T.Parallel(THREADS):
                out[i] = tile[THREADS - 1 - i]  # fault

    kernel = simulated(main)
    out = np.zeros(THREADS, "float32")
    kernel(out, THREADS)
    np.testing.assert_array_equal(out, np.arange(THREADS)[::-1])
    report = report_of(kernel, out, THREADS - 1)
    assert report.startswith(f"{marked()}: read of uninitialised shared memory")
    assert "`tile` at byte 252" in report


@pytest.mark.parametrize(("shift", "fault"), [(1, "misaligned access"), (4, "access out of range")])
def test_a_shifted_vector_is_reported(shift, fault):
    @T.prim_func
    def main(source: T.Tensor((1024,), "float32"), out: T.Tensor((1024,), "float32")):
        with T.Kernel(1, threads=THREADS):
            held = T.alloc_fragment((1024,), "float32")
            T.copy(source, held)  # fault
            T.copy(held, out)

    kernel = edited(main, "cuda:sm_80", r"(tg::move<16>\(.*, source \+ )(.*)\);", rf"\1(\2 + {shift}));")
    report = report_of(kernel, np.zeros(1024, "float32"), np.zeros(1024, "float32"))
    assert report.startswith(f"{marked()}: {fault}")
    assert "`source`" in report


def test_a_deadlock_says_who_waits_where():
    @T.prim_func
    def main(out: T.Tensor((THREADS,), "int32")):
        with T.Kernel(1, threads=THREADS):
            ready = T.alloc_barrier(THREADS + 1)
            T.barrier_arrive(ready)
            T.barrier_wait(ready, 0)  # fault
            out[T.get_thread_binding()] = 1

    report = report_of(tegula.compile(main, target="cuda:sm_90a", simulate=True), np.zeros(THREADS, "int32"))
    assert report.startswith(f"{marked()}: deadlock")
    assert f"threads 0 to 63 of block 0: waiting for a phase of `ready` (byte 0) at {marked()}" in report


def test_a_block_may_poll_for_a_later_one_but_not_for_ever():
    @T.prim_func
    def main(flag: T.Tensor((1,), "int32"), out: T.Tensor((1,), "int32"), setter: T.int32):
        with T.Kernel(3, threads=32) as block:
            seen = T.alloc_var("int32")
            if T.get_thread_binding() == 0:
                if block == setter:
                    T.atomic_store(flag[0], 5, memory_order="release")
                if block == 0:
                    while seen == 0:
                        seen = T.atomic_load(flag[0], memory_order="acquire")  # fault
                    out[0] = seen

    kernel = simulated(main)
    out = np.zeros(1, "int32")
    kernel(np.zeros(1, "int32"), out, 2)
    assert out[0] == 5
    assert f"a change of `flag` (byte 0) at {marked()}" in report_of(kernel, np.zeros(1, "int32"), out, 3)


def product(halve_a=False):
    @T.prim_func
    def main(A: T.Tensor((128, 256), "float16"), B: T.Tensor((256, 64), "float16"), C: T.Tensor((128, 64), "float32")):
        with T.Kernel(2, threads=128) as block:
            a = T.alloc_shared((64, 64), "float16")
            b = T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(4, num_stages=2):
                if halve_a:
                    for i, j in T.Parallel(64, 64):
                        a[i, j] = A[block * 64 + i, k * 64 + j] * 0.5
                else:
                    T.copy(A[block * 64, k * 64], a)
                T.copy(B[k * 64, 0], b)
                T.gemm(a, b, c)
            T.copy(c, C[block * 64, 0])

    return main


@pytest.mark.parametrize(
    ("target", "halve_a", "call", "missing"),
    [
        ("cuda:sm_80", False, r"sync_block\(", "no barrier|no wait"),
        ("cuda:sm_80", False, "wait_loads<", "an asynchronous copy .* no wait"),
        ("cuda:sm_90a", False, r"await_phase\(", "race|arrives on|uninitialised"),
        ("cuda:sm_90a", False, "wait_matrix<", "a matrix product"),
        ("cuda:sm_90a", True, r"fence_async_proxy\(", "`a` .* no proxy fence"),
    ],
)
def test_a_product_fails_without_any_one_kind_of_wait(target, halve_a, call, missing, rng):
    a, b = (rng.integers(-4, 5, shape).astype("float16") for shape in [(128, 256), (256, 64)])
    c = np.full((128, 64), np.nan, "float32")
    func = product(halve_a)
    tegula.compile(func, target=target, simulate=True)(a, b, c)
    np.testing.assert_array_equal(c, a.astype("float32") @ b / (2 if halve_a else 1))
    assert re.search(missing, report_of(edited(func, target, rf"tg::{call}.*;"), a, b, c))
