"""Ways of writing a kernel that are common in TileLang's programs stay right, and take the fast path."""

import numpy as np
import pytest

import tegula
import tegula.language as T

HOPPER = {"target": "cuda:sm_90a", "simulate": True}


def integers(rng, *shape):
    return rng.integers(-2, 3, shape).astype("float16")


def choices(program, target="cuda:sm_90a"):
    return [entry.choice for entry in tegula.lower(program, target).report.schedule]


def two_products(names_threads=False):
    @T.prim_func
    def main(A: T.Tensor((128, 32), "float16"), B: T.Tensor((2, 32, 128), "float16"), C: T.Tensor((128, 128))):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((128, 32), "float16"), T.alloc_shared((32, 128), "float16")
            gate, up = T.alloc_fragment((128, 128), "float32"), T.alloc_fragment((128, 128), "float32")
            T.copy(A, a)
            for index, sums in enumerate([gate, up]):
                T.copy(B[index, :, :], b)
                T.gemm(a, b, sums, clear_accum=True)
            for i, j in T.Parallel(128, 128):
                C[i, j] = gate[i, j] * up[i, j] + (T.get_thread_binding() if names_threads else 0)

    return main


def test_fragments_that_would_spill_get_more_threads(compile_for, rng):
    a, b = integers(rng, 128, 32), integers(rng, 2, 32, 128)
    np.testing.assert_array_equal(compile_for(two_products(), -1)(a, b), (a.astype("float32") @ b).prod(axis=0))
    assert "256 instead of 128" in choices(two_products())
    assert tegula.lower(two_products(names_threads=True), "cuda:sm_90a").report.launches[0].threads == 128


def test_source_that_asks_for_its_thread_keeps_them_all():
    @T.prim_func
    def main(X: T.Tensor((8,), "int32"), Y: T.Tensor((128,), "int32")):
        with T.Kernel(threads=128, prelude="__device__ int own_thread() { return threadIdx.x; }"):
            tile = T.alloc_shared((8,), "int32")
            T.copy(X, tile)
            thread = T.call_extern("int32", "own_thread")
            Y[thread] = tile[thread % 8]

    x, y = np.arange(1, 9, dtype="int32"), np.zeros(128, "int32")
    tegula.compile(main, target="cuda:sm_80", simulate=True)(x, y)
    np.testing.assert_array_equal(y, np.tile(x, 16))


def test_fragments_that_take_turns_keep_their_threads():
    @T.prim_func
    def main(A: T.Tensor((2, 128, 128)), B: T.Tensor((2, 128, 128))):
        with T.Kernel(1, threads=128):
            for index in [0, 1]:
                tile = T.alloc_fragment((128, 128), "float32")
                T.copy(A[index, :, :], tile)
                T.copy(tile, B[index, :, :])

    assert choices(main) == []


@pytest.mark.parametrize("zero_first", [False, True])
def test_a_load_under_if_and_else_runs_ahead(zero_first, compile_for, rng):
    @T.prim_func
    def main(A: T.Tensor((96, 64), "float16"), rows: T.int32, C: T.Tensor((64, 64))):
        with T.Kernel(1):
            a, c = T.alloc_shared((32, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(3, num_stages=2):
                for i, j in T.Parallel(32, 64):
                    if zero_first:
                        if k * 32 + i >= rows:
                            a[i, j] = 0
                        else:
                            a[i, j] = A[k * 32 + i, j]
                    elif k * 32 + i < rows:
                        a[i, j] = A[k * 32 + i, j]
                    else:
                        a[i, j] = 0
                T.gemm(a, a, c, transpose_A=True)
            T.copy(c, C)

    a = integers(rng, 96, 64)
    np.testing.assert_array_equal(compile_for(main, -1)(a, 75), a[:75].T.astype("float32") @ a[:75])
    assert "ring of 2" in choices(main) and "copy_async" in tegula.lower(main, "cuda:sm_80").kernel_source


def test_a_branch_that_changes_its_own_condition_stays_a_branch(compile_for):
    @T.prim_func
    def main(X: T.Tensor(64, "int32"), Y: T.Tensor(64, "int32")):
        with T.Kernel(1):
            for i in T.Parallel(64):
                if X[i] > 0:
                    X[i] = 0
                    Y[i] = 1
                else:
                    X[i] = 5
                    Y[i] = 2

    x, y = np.arange(64, dtype="int32") % 2, np.zeros(64, "int32")
    compile_for(main)(x, y)
    np.testing.assert_array_equal([x, y], [[5, 0] * 32, [2, 1] * 32])


def test_an_accumulator_read_in_slices_stays_in_registers(compile_for, rng):
    @T.prim_func
    def main(A: T.Tensor((32, 16), "float16"), B: T.Tensor((16, 64), "float16"), C: T.Tensor((16, 64))):
        with T.Kernel(1):
            c, total = T.alloc_fragment((32, 64), "float32"), T.alloc_fragment((16, 64), "float32")
            T.gemm(A, B, c, clear_accum=True, policy=T.GemmWarpPolicy.FullCol)
            T.clear(total)
            for half in range(2):
                for i, j in T.Parallel(16, 64):
                    total[i, j] += c[half * 16 + i, j] * (half + 1)
            T.copy(total, C)

    a, b = integers(rng, 32, 16), integers(rng, 16, 64)
    np.testing.assert_array_equal(compile_for(main, -1)(a, b), (a[:16] + 2 * a[16:]).astype("float32") @ b)
    assert tegula.lower(main, "cuda:sm_90a").report.conversions == []


def test_a_persistent_kernel_keeps_all_its_blocks(rng):
    @T.prim_func
    def main(A: T.Tensor((5, 64, 64), "float16"), C: T.Tensor((5, 64, 64))):
        with T.Kernel(2) as block:
            a, c = T.alloc_shared((32, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            for tile in T.Persistent([5], 2, block):
                T.clear(c)
                for k in T.Pipelined(2, num_stages=2):
                    T.copy(A[tile, k * 32, 0], a)
                    T.gemm(a, a, c, transpose_A=True)
                T.copy(c, C[tile, :, :])

    a = integers(rng, 5, 64, 64)
    np.testing.assert_array_equal(tegula.compile(main, -1, **HOPPER)(a), a.transpose(0, 2, 1).astype("float32") @ a)
    assert "teams" in choices(main) and "paired" not in choices(main)


def test_packed_rows_load_as_vectors_and_read_zero_outside(compile_for, rng):
    @T.prim_func
    def main(A: T.Tensor((30, 64), "int4"), B: T.Tensor((32, 128), "int8")):
        with T.Kernel(1):
            for i, j in T.Parallel(32, 128):
                B[i, j] = A[i - 1, j - 32]

    values = rng.integers(-8, 8, (30, 64))
    packed = (values[:, ::2] & 15 | (values[:, 1::2] & 15) << 4).astype("uint8")
    np.testing.assert_array_equal(compile_for(main, -1)(packed), np.pad(values, [(1, 1), (32, 32)]))
    assert "move<8>" in tegula.lower(main, "cuda:sm_90a").kernel_source


def test_products_by_hand_run_on_across_an_unrolled_loop_and_need_no_room_for_a_fixed_operand(rng):
    @T.prim_func
    def main(Q: T.Tensor((64, 64), "float16"), K: T.Tensor((1792, 64), "float16"), S: T.Tensor((64, 64))):
        with T.Kernel(1):
            keys, q = T.alloc_shared((1792, 64), "float16"), T.alloc_fragment((64, 64), "float16")
            s = T.alloc_fragment((64, 64), "float32")
            T.copy(K, keys)
            T.copy(Q, q)
            T.clear(s)
            for k in T.serial(2):
                for part in T.unroll(3):
                    T.wgmma_gemm(keys[part * 64 : part * 64 + 64, :], keys[1728:, :], s, transpose_B=True)
                T.wgmma_gemm(q, keys[k * 64 : k * 64 + 64, :], s, transpose_B=True)
                T.wait_wgmma(0)
            T.copy(s, S)

    q, k = integers(rng, 64, 64), integers(rng, 28, 64, 64)
    kernel = tegula.compile(main, -1, **HOPPER)
    wide = k.astype("float32")
    np.testing.assert_array_equal(
        kernel(q, k.reshape(-1, 64)), 2 * wide[:3].sum(0) @ wide[27].T + q @ wide[:2].sum(0).T
    )
    assert [entry.choice[:5] for entry in kernel.report.gemms] == ["wgmma", "mma.s"]
    body = kernel.kernel_source.partition("__global__")[2]
    assert (body.count("commit_matrix"), body.count("wait_matrix")) == (3, 1)


@pytest.mark.parametrize("stages", [0, 2])
def test_a_gather_reads_its_indices_first_and_a_scatter_adds_vectors(stages, compile_for, rng):
    @T.prim_func
    def main(A: T.Tensor((40, 64)), Rows: T.Tensor(90, "int32"), B: T.Tensor((40, 64))):
        with T.Kernel(1):
            a = T.alloc_shared((32, 64), "float32")
            for k in T.Pipelined(3, num_stages=stages):
                for i, j in T.Parallel(32, 64):
                    a[i, j] = A[Rows[k * 32 + i], j]
                for i, j in T.Parallel(32, 16):
                    T.atomic_addx4(B[Rows[k * 32 + i] - 1, j * 4], a[i, j * 4])

    a, b = integers(rng, 40, 64).astype("float32"), np.zeros((40, 64), "float32")
    rows = rng.integers(-3, 44, 90).astype("int32")
    compile_for(main)(a, rows, b)
    counts = np.array([(rows == row).sum() for row in range(1, 40)])
    np.testing.assert_array_equal(b, np.pad(a[1:] * counts[:, None], [(0, 1), (0, 0)]))
    body = tegula.lower(main, "cuda:sm_90a").kernel_source.partition("__global__")[2]
    assert "Rows_read" in body and "tg::atomic<" not in body and "lane * 16" not in body
