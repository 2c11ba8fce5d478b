"""Layouts are chosen by what they cost, and every candidate gives the same values."""

import numpy as np
import pytest

import tegula
import tegula.language as T


def mixed_rows(width=512, block=256):
    """The copies are the largest loops, but each thread's arithmetic needs a whole column."""

    @T.prim_func
    def main(X: T.Tensor((4, width), "float16"), Mix: T.Tensor((4,)), Out: T.Tensor((width,)), Dots: T.Tensor((4,))):
        with T.Kernel(1):
            x, out, mix = (
                T.alloc_fragment((4, block), "float32"),
                T.alloc_fragment(block, "float32"),
                T.alloc_fragment(4, "float32"),
            )
            dots = T.alloc_reducer(4, "float32")
            T.copy(Mix, mix)
            T.clear(dots)
            for step in T.serial(width // block):
                T.copy(X[0, step * block], x)
                T.clear(out)
                for row in T.serial(4):
                    for j in T.Parallel(block):
                        out[j] += mix[row] * x[row, j]
                for row, j in T.Parallel(4, block):
                    dots[row] += out[j] * x[row, j]
                T.copy(out, Out[step * block])
            T.finalize_reducer(dots)
            T.copy(dots, Dots)

    return main


@pytest.mark.parametrize("target", ["cuda:sm_80", "metal", "vulkan"])
def test_a_cheap_copy_does_not_force_a_conversion_on_the_arithmetic(target):
    assert tegula.lower(mixed_rows(), target, pass_configs={"tegula.layouts": 1}).report.conversions
    report = tegula.lower(mixed_rows(), target).report
    assert report.conversions == []
    assert any("cycles predicted" in entry.reason for entry in report.schedule)


@pytest.mark.parametrize("candidate", [0, 1, 4, 9, 14])
def test_every_candidate_gives_the_same_values(candidate, rng):
    x, mix = rng.integers(-3, 4, (4, 512)).astype("float16"), rng.integers(-3, 4, 4).astype("float32")
    forced = {"tegula.layouts": candidate}
    out, dots = tegula.compile(mixed_rows(), [2, 3], target="cuda:sm_80", simulate=True, pass_configs=forced)(x, mix)
    np.testing.assert_array_equal(out, mix @ x)
    np.testing.assert_array_equal(dots, x @ (mix @ x))


def doubled_rows(width):
    @T.prim_func
    def main(X: T.Tensor((8, width), "float16"), Y: T.Tensor((8, width), "float16")):
        with T.Kernel(8) as row:
            for step in T.serial(T.ceildiv(width, 1024)):  # Longer pieces would be rotated.
                for j in T.Parallel(1024):
                    Y[row, step * 1024 + j] = X[row, step * 1024 + j] * 2

    return tegula.lower(main, "cuda:sm_80").report


def test_rows_move_in_vectors_if_they_are_aligned_and_else_still_coalesce():
    assert [entry.choice for entry in doubled_rows(5000).accesses] == ["16 bytes for each thread"] * 2
    odd = doubled_rows(5001)
    assert [entry.subject for entry in odd.accesses] == ["load X", "store Y"]
    assert {entry.reason for entry in odd.accesses} == {"a warp touches 3 sectors for 64 bytes"} and not odd.skipped


def test_the_report_names_an_access_that_cannot_coalesce():
    @T.prim_func
    def main(X: T.Tensor((128, 64)), Y: T.Tensor((128,))):
        with T.Kernel(1):
            for i in T.Parallel(128):
                Y[i] = X[i, 0]

    [skipped] = tegula.lower(main, "cuda:sm_80").report.skipped
    assert (skipped.subject, skipped.choice, skipped.bytes) == ("load X", "not coalesced", 128 * 32)


def test_a_conversion_leaves_a_loop_that_does_not_change_its_fragment(rng):
    @T.prim_func
    def main(X: T.Tensor((256,)), W: T.Tensor((256, 128)), Y: T.Tensor((128,))):
        with T.Kernel(1):
            x, y = T.alloc_fragment(256, "float32"), T.alloc_fragment(128, "float32")
            T.copy(X, x)
            T.clear(y)
            for k in T.serial(256):
                for j in T.Parallel(128):
                    y[j] += x[k] * W[k, j]
            T.copy(y, Y)

    x, w = (rng.integers(-3, 4, shape).astype("float32") for shape in [256, (256, 128)])
    kernel = tegula.compile(main, -1, target="cuda:sm_80", simulate=True, pass_configs={"tegula.layouts": 1})
    np.testing.assert_array_equal(kernel(x, w), x @ w)
    assert "sync_block" not in kernel.kernel_source.partition("k < 256")[2]
