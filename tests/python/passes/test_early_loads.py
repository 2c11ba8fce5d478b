"""Every way to load a tile can run ahead, and a masked store is staged like a whole one."""

import numpy as np
import pytest

import tegula
import tegula.language as T
from support.devices import ring_of

ROWS, STEPS = 256, 3


def product(style):
    """Each block multiplies 64 rows of `A`, in runs of 16 that `Pages` names, and stores those before `end`."""

    @T.prim_func
    def main(
        A: T.Tensor((ROWS, STEPS * 64), "float16"),
        B: T.Tensor((64, STEPS * 64), "float16"),
        Pages: T.Tensor((8,), "int32"),
        end: T.int32,
        C: T.Tensor((128, 64), "float16"),
    ):
        with T.Kernel(2) as block:
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(STEPS, num_stages=2):
                if style == "gather":
                    for i, j in T.Parallel(64, 64):
                        a[i, j] = A[Pages[block * 4 + i // 16] * 16 + i % 16, k * 64 + j]
                else:
                    for run in T.serial(4) if style == "loop" else [0, 1, 2, 3]:
                        page = Pages[block * 4 + run]
                        T.copy(A[page * 16 : page * 16 + 16, k * 64 : k * 64 + 64], a[run * 16 : run * 16 + 16, :])
                if k != 1:
                    T.copy(B[0, k * 64], b)
                elif style == "pieces":
                    T.copy(B[0, 0], b)
                else:
                    T.clear(b)
                T.gemm(a, b, c, transpose_B=True)
            for i, j in T.Parallel(64, 64):
                if block * 64 + i < end:
                    C[block * 64 + i, j] = c[i, j]

    return main


@pytest.mark.parametrize("target", ["cuda:sm_90a", "cuda:sm_80"])
@pytest.mark.parametrize("style", ["pieces", "loop", "gather"])
def test_tiles_that_are_gathered_or_loaded_in_pieces_or_branches_become_rings(style, target, rng):
    a, b = (rng.integers(-2, 3, (rows, STEPS * 64)).astype("float16") for rows in (ROWS, 64))
    pages, c = rng.permutation(ROWS // 16)[:8].astype("int32"), np.full((128, 64), 7, "float16")
    kernel = tegula.compile(product(style), target=target, simulate=True, pass_configs={"tegula.schedule": 1})
    kernel(a, b, pages, 100, c)

    b[:, 64:128] = b[:, :64] if style == "pieces" else 0
    expected = a.reshape(-1, 16, STEPS * 64)[pages].reshape(128, -1).astype("float32") @ b.T
    expected[100:] = 7
    np.testing.assert_array_equal(c, expected)
    [ring] = [entry for entry in kernel.report.schedule if entry.choice == ring_of(kernel, 2)]
    assert ring.subject == "a, b" and not kernel.report.skipped
    if target == "cuda:sm_90a":
        assert "producer team" in ring.reason
        assert ("C_staging -> C", "tma") in [(entry.subject, entry.choice) for entry in kernel.report.copies]


def test_pieces_that_leave_a_gap_keep_the_tiles_old_contents(rng):
    @T.prim_func
    def main(A: T.Tensor((STEPS, 32, 64)), Out: T.Tensor((64, 64))):
        with T.Kernel(1):
            a, total = T.alloc_shared((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            T.fill(a, 1)
            T.clear(total)
            for k in T.Pipelined(STEPS, num_stages=2):
                for half in T.serial(2):
                    T.copy(A[k, :, :], a[half * 16 : half * 16 + 32, :])
                for i, j in T.Parallel(64, 64):
                    total[i, j] += a[i, j]
            T.copy(total, Out)

    a = rng.integers(-4, 5, (STEPS, 32, 64)).astype("float32")
    sums = a.sum(axis=0)
    out = tegula.compile(main, out_idx=-1, target="cuda:sm_90a", simulate=True)(a)
    np.testing.assert_array_equal(out, np.concatenate([sums[:16], sums, np.full((16, 64), STEPS)]))


def test_a_grid_that_looks_up_its_tiles_still_runs_in_panels():
    @T.prim_func
    def main(
        A: T.Tensor((8192, 512), "float16"),
        W: T.Tensor((4, 4096, 512), "float16"),
        Tiles: T.Tensor((64, 2), "int32"),
        C: T.Tensor((8192, 4096)),
    ):
        with T.Kernel(32, 64) as (x, tile):
            a, w, c = (
                T.alloc_shared((128, 64), "float16"),
                T.alloc_shared((128, 64), "float16"),
                T.alloc_fragment((128, 128), "float32"),
            )
            T.clear(c)
            for k in T.Pipelined(8, num_stages=2):
                T.copy(A[Tiles[tile, 0], k * 64], a)
                T.copy(W[Tiles[tile, 1], x * 128, k * 64], w)
                T.gemm(a, w, c, transpose_B=True)
            T.copy(c, C[Tiles[tile, 0], x * 128])

    assert "in panels of" in str(tegula.lower(main, "cuda:sm_90a").report)


@pytest.mark.parametrize("limit, is_copy", [(100, True), (90, False)])
def test_a_loop_that_only_copies_is_a_copy_unless_its_mask_hides_something(limit, is_copy, rng):
    @T.prim_func
    def main(A: T.Tensor((100, 192), "float16"), Steps: T.Tensor((2, 4), "int32"), C: T.Tensor((100, 64), "float16")):
        with T.Kernel(2) as block:
            a, c = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            steps, total = T.alloc_shared(4, "int32"), T.alloc_fragment((64, 64), "float32")
            T.copy(Steps[block, :], steps)
            T.clear(total)
            for k in T.Pipelined(steps[3], num_stages=2):
                T.copy(A[0, 0], a)
                left = steps[k] * 64
                for i, j in T.Parallel(64, 64):
                    a[i, j] = A[block * 64 + i, left + T.min(j, 63)] if block * 64 + i < limit else 0
                for i, j in T.Parallel(64, 64):
                    total[i, j] += a[i, j]
            T.copy(total, c)
            for i, j in T.Parallel(64, 64):
                if block * 64 + i < limit:
                    C[block * 64 + i, j] = c[i, j]

    a, c = rng.integers(-4, 5, (100, 192)).astype("float16"), np.full((100, 64), 7, "float16")
    kernel = tegula.compile(main, target="cuda:sm_90a", simulate=True, pass_configs={"tegula.schedule": 1})
    kernel(a, np.array([[2, 0, 9, 2]] * 2, "int32"), c)
    np.testing.assert_array_equal(c[:limit], (a[:, :64] + a[:, 128:])[:limit])
    assert (c[limit:] == 7).all()
    assert (("A -> a", "tma") in [(entry.subject, entry.choice) for entry in kernel.report.copies]) == is_copy


@pytest.mark.parametrize("width, method", [(16, "tma"), (12, "cp.async of 16 bytes")])
def test_a_convolutions_tile_is_a_few_boxes_if_it_holds_whole_rows_of_the_image(width, method, rng):
    @T.prim_func
    def main(
        X: T.Tensor((2, 16, width, 64), "float16"), W: T.Tensor((576, 64), "float16"), Y: T.Tensor((32 * width, 64))
    ):
        with T.Kernel(32 * width // 64) as block:
            x, w = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            y = T.alloc_fragment((64, 64), "float32")
            T.clear(y)
            for k in T.Pipelined(9, num_stages=2):
                T.im2col(X, x, block, k, 3, 1, 1, 1)
                T.copy(W[k * 64, 0], w)
                T.gemm(x, w, y)
            T.copy(y, Y[block * 64, 0])

    x, w = (rng.integers(-2, 3, shape).astype("float16") for shape in [(2, 16, width, 64), (576, 64)])
    kernel = tegula.compile(main, -1, target="cuda:sm_90a", simulate=True, pass_configs={"tegula.schedule": 1})
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]).astype("float32")
    columns = np.concatenate([padded[:, i : i + 16, j : j + width] for i in range(3) for j in range(3)], axis=3)
    np.testing.assert_array_equal(kernel(x, w), columns.reshape(-1, 576) @ w)
    assert ("X -> x", method) in [(entry.subject, entry.choice) for entry in kernel.report.copies]


@pytest.mark.parametrize("target", ["cuda:sm_90a", "cuda:sm_80"])
def test_two_tiles_that_one_loop_fills_become_rings(target, rng):
    @T.prim_func
    def main(A: T.Tensor((256, 64), "float16"), B: T.Tensor((256, 64), "float16"), end: T.int32, C: T.Tensor((64, 64))):
        with T.Kernel(1):
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(T.ceildiv(end, 64), num_stages=2):
                if k * 64 + 64 <= end:
                    T.copy(A[k * 64, 0], a)
                    T.copy(B[k * 64, 0], b)
                else:
                    for i, j in T.Parallel(64, 64):
                        row = k * 64 + i
                        if row < end:
                            a[i, j] = A[row, j]
                            b[i, j] = B[row, j]
                        else:
                            a[i, j] = 0
                            b[i, j] = 0
                T.gemm(a, b, c, transpose_A=True)
            T.copy(c, C)

    a, b = rng.integers(-2, 3, (2, 256, 64)).astype("float16")
    kernel = tegula.compile(main, -1, target=target, simulate=True)
    np.testing.assert_array_equal(kernel(a, b, 150), a[:150].T.astype("float32") @ b[:150])
    assert [entry.subject for entry in kernel.report.schedule if entry.choice.startswith("ring of")] == ["a, b"]
