"""The profiler's count of a kernel's work, and the limits that it sets that against."""

import numpy as np
import pytest

import tegula
import tegula.language as T
from support.programs import biased_gemm
from tegula import _core

LIMITS = {"memory": 1e10, "matrix": 1e12, "arithmetic": 1e11}
QUICK = {"warmup": 0, "rep": 1}


@T.prim_func
def ragged_sums(X: T.Tensor((4, T.dynamic("n"))), Lengths: T.Tensor(4, "int32"), stop: T.int32, Y: T.Tensor(4)):
    with T.Kernel(4, threads=32) as row:
        total = T.alloc_var("float32")
        if row < stop:
            for k in range(Lengths[row]):
                total += X[row, k]
        Y[row] = total


def test_a_product_is_counted_and_is_nearest_the_limit_that_takes_longest():
    profiler = tegula.compile(biased_gemm(128, 192, 64), -1, target="cpu").get_profiler()
    roofline = profiler.roofline(limits=LIMITS, **QUICK)
    moved = 2 * 64 * (128 + 192) + 4 * 192 * (1 + 128)
    assert roofline.work == {"memory": moved, "matrix": 2 * 128 * 192 * 64, "arithmetic": 3 * 128 * 192}
    assert roofline.nearest == "memory" and "nearest to the memory limit" in str(roofline) and "140 kB" in str(roofline)
    assert roofline.fractions["memory"] == pytest.approx(moved / 1e10 / (roofline.milliseconds / 1e3))
    assert profiler.roofline(limits=LIMITS | {"matrix": 1e9}, **QUICK).nearest == "matrix"


def test_counts_follow_sizes_scalars_and_tables_and_limits_are_measured():
    profiler = tegula.compile(ragged_sums, -1, target="cpu").get_profiler()
    roofline = profiler.roofline([np.ones((4, 500), "float32"), np.array([10, 200, 40, 500], "int32"), 3], **QUICK)
    assert roofline.work == {"memory": 4 * (250 + 3 + 4), "arithmetic": 250}
    assert roofline.limits.keys() == roofline.work.keys() and min(roofline.limits.values()) > 0


def test_work_that_differs_between_blocks_or_threads_is_sampled():
    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), Y: T.Tensor(256)):
        with T.Kernel(100, threads=256) as block:
            a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            with T.ws(0):
                T.copy(A, a)
                for k in range(100):
                    if k <= block:
                        T.gemm(a, a, c, clear_accum=True)
            if T.get_thread_binding() % 4 == 0:
                Y[T.get_thread_binding()] *= 2

    work = _core.count_work(main.program, {}, {})
    assert work.matrix_operations == pytest.approx(5050 * 2 * 64**3, rel=0.03) and not work.uncounted
    assert (work.other_operations, work.copied_bytes, work.bytes) == (6400, 100 * 8192, 8192 + 2 * 1024)


def test_work_that_only_the_kernel_knows_must_be_given(tmp_path):
    @T.prim_func
    def halving(X: T.Tensor(1)):
        with T.Kernel(1, threads=1):
            while X[0] > 1:
                X[0] *= 0.5

    profiler = tegula.compile(halving, target="cpu").get_profiler()
    with pytest.raises(tegula.Error, match=r"test_roofline.py:\d+: only the kernel knows"):
        profiler.roofline(limits=LIMITS)
    roofline = profiler.roofline(work={"memory": 8, "arithmetic": 400}, limits=LIMITS, **QUICK)
    assert roofline.nearest == "arithmetic"

    pytest.importorskip("matplotlib")
    roof, point = roofline.plot(tmp_path / "roofline.svg").axes[0].lines
    assert roof.get_xydata()[1].tolist() == [10, 1e11] and (tmp_path / "roofline.svg").stat().st_size > 0
    assert point.get_xydata().tolist() == [[50, roofline.rates["arithmetic"]]]
