"""Every pass agrees on which statements order which, since all of them ask one table of traits."""

import numpy as np
import pytest

import tegula
import tegula.language as T
from support.devices import PERSISTENT

STEPS, SIDE = 4, 64


def sums_of_products(before=None, inside=None, blocks=1):
    """`before` and `inside` are macros of the flags, which run ahead of the pipelined loop and in each of its steps."""

    @T.prim_func
    def main(
        A: T.Tensor((STEPS, SIDE, SIDE), "float16"),
        Flags: T.Tensor((2,), "int32"),
        C: T.Tensor((blocks, SIDE, SIDE), "float32"),
    ):
        with T.Kernel(blocks, threads=128) as block:
            a, c = T.alloc_shared((SIDE, SIDE), "float16"), T.alloc_fragment((SIDE, SIDE), "float32")
            T.clear(c)
            if before:
                before(Flags)
            for k in T.Pipelined(STEPS, num_stages=2):
                T.copy(A[k, :, :], a)
                T.gemm(a, a, c)
                if inside:
                    inside(Flags)
            T.copy(c, C[block, :, :])

    return main


def run(program, target, rng):
    """The report's choices, once the result has been checked."""
    a = rng.integers(-2, 3, (STEPS, SIDE, SIDE)).astype("float16")
    kernel = tegula.compile(program, out_idx=-1, target=target, simulate=True)
    np.testing.assert_array_equal(kernel(a, np.array([1, 0], "int32"))[0], (a.astype("float32") @ a).sum(axis=0))
    return [entry.choice for entry in kernel.report.schedule + kernel.report.skipped], kernel.kernel_source


def spin(order):
    @T.macro
    def wait(Flags):
        seen = T.alloc_var("int32")
        while seen == 0:
            seen = T.atomic_add(Flags[0], 0, memory_order=order, return_prev=True)

    return wait


def count(order):
    @T.macro
    def add(Flags):
        T.atomic_add(Flags[1], 1, memory_order=order)

    return add


@pytest.mark.parametrize(
    "wait", [spin("acquire"), spin("relaxed"), count("acq_rel")], ids=["acquire", "relaxed", "once"]
)
def test_no_producer_loads_ahead_of_an_atomic_that_may_wait(wait, rng):
    choices, _ = run(sums_of_products(before=wait), "cuda:sm_90a", rng)
    assert "teams" not in choices and "no bulk ring" in choices


def test_loads_run_ahead_of_an_atomic_that_only_releases(rng):
    assert "ring of 2" in run(sums_of_products(inside=count("release")), "cuda:sm_80", rng)[0]
    assert "ring of 2" not in run(sums_of_products(inside=count("acquire")), "cuda:sm_80", rng)[0]


def test_a_release_comes_after_the_products_that_read_before_it(rng):
    _, source = run(sums_of_products(inside=count("release")), "cuda:sm_90a", rng)
    kernel = source[source.rindex("__global__") :]
    assert "wait_matrix<1>" not in kernel and kernel.index("wait_matrix<0>") < kernel.index("atomic")


def test_an_assertion_is_checked_once_for_all_replicas_of_an_iteration():
    everywhere = T.Fragment((4,), lambda i, replica: (replica, i), replicate=32)

    @T.prim_func
    def main(X: T.Tensor((4,), "int32"), Y: T.Tensor((4,), "int32")):
        with T.Kernel(1, threads=32):
            x = T.alloc_fragment((4,), "int32")
            for i in T.Parallel(4, loop_layout=everywhere):
                x[i] = X[i] * 2
                T.device_assert(x[i] < 100, "too large")
            T.copy(x, Y)

    kernel = tegula.compile(main, out_idx=1, target="cuda:sm_80", simulate=True)
    np.testing.assert_array_equal(kernel(np.arange(4, dtype="int32")), [0, 2, 4, 6])
    with pytest.raises(tegula.Error, match="too large"):
        kernel(np.array([0, 0, 0, 50], "int32"))


def test_a_block_that_acquires_at_its_end_is_not_run_in_a_tile_loop():
    def choices(order):
        @T.prim_func
        def main(
            A: T.Tensor((STEPS, SIDE, SIDE), "float16"),
            Flags: T.Tensor((2,), "int32"),
            C: T.Tensor((999, SIDE, SIDE), "float32"),
        ):
            with T.Kernel(999, threads=128) as block:
                a, c = T.alloc_shared((SIDE, SIDE), "float16"), T.alloc_fragment((SIDE, SIDE), "float32")
                for k in T.Pipelined(STEPS, num_stages=2):
                    T.copy(A[k, :, :], a)
                    T.gemm(a, a, c, clear_accum=k == 0)
                T.copy(c, C[block, :, :])
                count(order)(Flags)

        return {entry.choice for entry in tegula.lower(main, "cuda:sm_90a", pass_configs=PERSISTENT).report.schedule}

    assert choices("release") - choices("acq_rel") == {"persistent"}
