"""GEMMs whose rows are misaligned, or split the cache's lines."""

import numpy as np
import pytest

import tegula
import tegula.language as T
from support.devices import hopper
from tegula.ops.programs.gemm import matmul
from tegula.ops.programs.gemm_batched import matmul_batched

SHARING = {"tegula.schedule": 5}


def small(rng, *shape):
    return rng.integers(-1, 2, shape).astype("float16")


def choices(kernel):
    return {(entry.subject, entry.choice) for entry in kernel.report.schedule}


@pytest.mark.parametrize("sizes", [(T.dynamic("M"), 263, 131), T.dynamic("M, N, K")])
def test_operands_with_odd_rows_are_copied_first_and_then_load_in_bulk(sizes, rng):
    kernel, a, b = hopper(matmul(*sizes, 64, 64, 64, 2, 128)), small(rng, 260, 131), small(rng, 131, 263)
    np.testing.assert_array_equal(kernel(a, b), a.astype("float32") @ b)
    assert choices(kernel) >= {("A", "copied first"), ("B", "copied first")}
    assert {entry.subject for entry in kernel.report.copies if entry.choice == "tma"} == {
        "A_aligned -> a",
        "B_aligned -> b",
    }
    (store,) = (entry for entry in kernel.report.accesses if entry.subject == "store C")
    assert store.reason in {f"a warp touches {count} sectors for 64 bytes" for count in (2, 3)}


def test_each_matrix_of_a_batch_is_realigned(compile_for, rng):
    kernel = compile_for(
        matmul_batched(2, *T.dynamic("M, N"), 35, False, True, 64, 64, 32, 2, 128, "float16"), out_idx=-1
    )
    a, b = small(rng, 2, 256, 35), small(rng, 2, 256, 35)
    np.testing.assert_array_equal(kernel(a, b), a.astype("float32") @ b.swapaxes(1, 2))


@pytest.mark.parametrize(("M", "N", "is_copied"), [(64, 4095, False), (512, 63, False), (512, 4095, True)])
def test_only_a_large_operand_that_is_loaded_often_is_copied(M, N, is_copied):
    lowered = tegula.lower(matmul(M, N, 1024, 64, 64, 64, 2, 128), "cuda")
    assert (("B", "copied first") in choices(lowered)) == is_copied


@pytest.mark.parametrize(
    ("sizes", "tile", "axis"),
    [
        ((512, 384, 200), (64, 128, 64, 3, 128), "y"),
        ((192, 512, 136), (64, 64, 32, 2, 128), "x"),
        ((250, 72, 64), (128, 8, 16, 2, 256), "y"),  # The tile that they share has no halves.
    ],
)
def test_neighbouring_blocks_share_their_loads(sizes, tile, axis, rng):
    (M, N, K), kernel = sizes, hopper(matmul(*sizes, *tile), SHARING)
    a, b = small(rng, M, K), small(rng, K, N)
    np.testing.assert_array_equal(kernel(a, b), a.astype("float32") @ b)
    assert (axis, "in clusters of 2") in choices(kernel)


@pytest.mark.parametrize(("K", "shares"), [(4096, False), (4104, True)])
def test_loads_are_shared_where_rows_split_lines(K, shares):
    program = matmul_batched(1, 4096, 4096, K, False, True, 256, 128, 64, 4, 256, "float16")
    assert any(choice == "in clusters of 2" for _, choice in choices(tegula.lower(program, "cuda"))) == shares


@pytest.mark.parametrize("then", ["nothing", "reads", "writes"])
def test_a_store_to_odd_rows_keeps_its_place_in_the_loop(then, rng):
    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 65), "float16"), D: T.Tensor((64, 64))):
        with T.Kernel(1, threads=128):
            a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.gemm(a, a, c, clear_accum=True)
            for i, j in T.Parallel(64, 64):
                C[i, j] = c[i, j]
                D[i, j] = C[i, j] if then == "reads" else c[i, j]
                if then == "writes":
                    C[i, j] += 1

    a = rng.integers(-2, 3, (64, 64)).astype("float16")
    c = np.zeros((64, 65), "float16")
    d = hopper(main)(a, c)
    np.testing.assert_array_equal(c[:, :64], a @ a + (then == "writes"))
    np.testing.assert_array_equal(d, a @ a)


def test_blocks_that_share_loads_are_not_also_paired(rng):
    @T.prim_func
    def main(A: T.Tensor((384, 64), "float16"), B: T.Tensor((64, 192), "float16"), C: T.Tensor((384, 192))):
        with T.Kernel(3, 6, threads=128) as (x, y):
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            c, staged = T.alloc_fragment((64, 64), "float32"), T.alloc_shared((64, 64), "float32")
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[y * 64, k * 32], a)
                T.copy(B[k * 32, x * 64], b)
                T.gemm(a, b, c, clear_accum=k == 0)
            T.copy(c, staged)
            if y != 1:
                T.tma_copy(staged, C[y * 64, x * 64])
                T.tma_store_wait()

    a, b = (rng.integers(-2, 3, shape).astype("float16") for shape in [(384, 64), (64, 192)])
    stored = np.arange(384) // 64 != 1
    np.testing.assert_array_equal(hopper(main, {"tegula.schedule": 5})(a, b)[stored], (a @ b)[stored])
