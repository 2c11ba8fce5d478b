"""What threads do with each other: atomics, shuffles and grid barriers. A GPU runs these too, if there is one."""

import ml_dtypes
import numpy as np
import pytest

import tegula
import tegula.language as T

BLOCKS = 3
THREADS = 48
CELLS = 5


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "int64", "float16", "bfloat16", "float32", "float64"])
def test_atomics_in_shared_and_global_memory_lose_nothing(compile_for, dtype, rng):
    @T.prim_func
    def main(values: T.Tensor((BLOCKS, THREADS), dtype), out: T.Tensor((3, CELLS), dtype)):
        with T.Kernel(BLOCKS, threads=THREADS) as block:
            sums = T.alloc_shared((CELLS,), dtype)
            thread = T.get_thread_binding()
            T.clear(sums)
            T.atomic_add(sums[thread % CELLS], values[block, thread])
            T.atomic_max(out[1, thread % CELLS], values[block, thread], memory_order="acq_rel")
            T.atomic_min(out[2, thread % CELLS], values[block, thread], memory_order="release")
            T.sync_threads()
            if thread < CELLS:
                T.atomic_add(out[0, thread], sums[thread])

    element = ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype
    values = rng.integers(1, 5, (BLOCKS, THREADS))
    out = np.full((3, CELLS), 2).astype(element)
    compile_for(main)(values.astype(element), out)
    cells = [values[:, cell::CELLS] for cell in range(CELLS)]
    np.testing.assert_array_equal(
        out.astype("int64").T, [[2 + c.sum(), max(2, c.max()), min(2, c.min())] for c in cells]
    )


@pytest.mark.parametrize("dtype", ["int8", "float16", "int64"])
def test_shuffles_stay_within_their_width(compile_for, dtype, rng):
    @T.prim_func
    def main(values: T.Tensor((64,), dtype), out: T.Tensor((4, 64), dtype)):
        with T.Kernel(1, threads=64):
            thread = T.get_thread_binding()
            out[0, thread] = T.shfl_xor(values[thread], 5)
            out[1, thread] = T.shfl_up(values[thread], 3, width=8)
            out[2, thread] = T.shfl_down(values[thread], 3, width=16)
            out[3, thread] = T.shfl_sync(values[thread], thread + 5, width=4)

    values = (rng.permutation(64) - 32).astype(dtype)
    out = np.zeros((4, 64), dtype)
    compile_for(main)(values, out)
    t = np.arange(64)
    sources = [t ^ 5, np.where(t % 8 < 3, t, t - 3), np.where(t % 16 > 12, t, t + 3), t // 4 * 4 + (t + 5) % 4]
    np.testing.assert_array_equal(out, values[np.array(sources)])


def test_a_grid_barrier_shows_each_block_the_others_writes(compile_for):
    @T.prim_func
    def main(passed: T.Tensor((4, BLOCKS, THREADS), "int32")):
        with T.Kernel(BLOCKS, threads=THREADS) as block:
            for turn in T.serial(3):
                for i in T.Parallel(THREADS):
                    passed[turn + 1, block, i] = passed[turn, (block + 1) % BLOCKS, THREADS - 1 - i] + 1
                T.sync_grid()

    passed = np.full((4, BLOCKS, THREADS), -99, "int32")
    passed[0] = np.arange(BLOCKS * THREADS).reshape(BLOCKS, THREADS)
    compile_for(main)(passed)
    np.testing.assert_array_equal(passed[3], passed[0, :, ::-1] + 3)


def test_a_simulated_kernel_prints_and_fails_assertions(capfd):
    @T.prim_func
    def main(values: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            thread = T.get_thread_binding()
            if thread == 3:
                T.print(values[thread], msg="100%s")
            T.device_assert(values[thread] < 40, 'not "small"')

    kernel = tegula.compile(main, target="cuda:sm_80", simulate=True)
    kernel(np.full(32, 37, "int32"))
    printed = capfd.readouterr().out
    assert printed.count("100%s") == 1
    assert "37" in printed
    with pytest.raises(tegula.Error, match=r'test_threads.py:\d+: assertion failed: not "small" \(thread 20 of'):
        kernel(np.arange(32, dtype="int32") * 2)
