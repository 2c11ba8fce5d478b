"""Rings take spare shared memory, and a loop that asks for no stages gets some."""

import numpy as np
import pytest

import tegula
import tegula.language as T
from support.devices import hopper
from tegula.ops.programs.gemm import matmul


def schedule_of(program):
    report = tegula.lower(program, "cuda:sm_90a").report
    return {entry.subject: (entry.choice, entry.reason) for entry in report.schedule}


@pytest.mark.parametrize(
    ("tile", "slots", "blocks"),
    [
        ((128, 256, 64, 2, 256), 4, 1),
        ((128, 128, 64, 2, 256), 6, 1),  # Its registers leave room for one block, whatever the shared memory.
        ((128, 128, 64, 0, 128), 3, 2),
        ((128, 128, 32, 3, 128), 5, 2),
        ((64, 64, 32, 3, 128), 3, 4),  # Other blocks already hide the latency.
    ],
)
def test_rings_grow_without_displacing_a_block(tile, slots, blocks):
    schedule = schedule_of(matmul(4096, 4096, 4096, *tile))
    assert schedule["a, b"][0] == f"ring of {slots}"
    assert schedule["registers"][1].startswith(f"{blocks} block")


@pytest.mark.parametrize("stages", [0, 1, 2])
def test_a_deepened_ring_wraps_round(stages, rng):
    a, b = (rng.integers(-2, 3, shape).astype("float16") for shape in [(256, 608), (608, 128)])
    kernel = hopper(matmul(256, 128, 608, 64, 64, 32, stages, 128))
    assert "ring of 8" in [entry.choice for entry in kernel.report.schedule]
    np.testing.assert_array_equal(kernel(a, b), a.astype("float32") @ b)


@pytest.mark.parametrize("feeds_back", [False, True])
def test_a_serial_loop_loads_ahead_unless_it_reads_what_it_wrote(feeds_back, rng):
    @T.prim_func
    def main(A: T.Tensor((13, 32, 64), "float32"), B: T.Tensor((13, 32, 64), "float32")):
        with T.Kernel(1):
            tile = T.alloc_shared((32, 64), "float32")
            for k in T.serial(12):
                T.copy((B if feeds_back else A)[k, :, :], tile)
                for i, j in T.Parallel(32, 64):
                    B[k + 1, i, j] = tile[31 - i, j] + 1

    a, b = rng.integers(-9, 9, (2, 13, 32, 64)).astype("float32")
    expected = b.copy()
    for k in range(12):
        expected[k + 1] = (expected if feeds_back else a)[k, ::-1] + 1
    kernel = tegula.compile(main, target="cuda:sm_90a", simulate=True)
    kernel(a, b)
    np.testing.assert_array_equal(b, expected)
    assert any(entry.choice.startswith("ring of") for entry in kernel.report.schedule) != feeds_back


@pytest.mark.parametrize("stages", [0, 2])
@pytest.mark.parametrize(("result", "threads"), [("1.0f", 256), ("blockDim.x", 128)])
def test_source_that_counts_the_threads_gets_no_more_of_them(stages, result, threads):
    @T.prim_func
    def main(A: T.Tensor((64, 512), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128, prelude=f"__device__ float start() {{ return {result}; }}"):
            a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(8, num_stages=stages):
                T.copy(A[0, k * 64], a)
                T.gemm(a, a, c)
            for i, j in T.Parallel(64, 64):
                C[i, j] = c[i, j] + T.call_extern("float32", "start")

    assert tegula.lower(main, "cuda:sm_90a").report.launches[0].threads == threads
