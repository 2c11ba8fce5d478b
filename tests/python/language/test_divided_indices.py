"""Indices that lie inside a small tensor, though a product on the way to them needs more than 32 bits."""

import numpy as np
import pytest

import tegula
import tegula.language as T

POINTS = 100


def sampled(index, length):
    """A kernel that reads `A[index(i, n, step, Given[0])]`."""

    @T.prim_func
    def main(
        A: T.Tensor((length,), "int32"),
        Given: T.Tensor((1,), "int32"),
        step: T.int32,
        Out: T.Tensor((POINTS,), "int32"),
    ):
        with T.Kernel(POINTS, threads=32) as b:
            place = T.alloc_var("int32", init=index(b * 1000, length, step, Given[0]))
            Out[b] = A[place] + A[index(b * 1000, length, step, Given[0])]

    return main


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize(
    "index",
    [
        lambda i, n, step, given: i * n // 100_000,
        lambda i, n, step, given: (i * step + 99_999) // 100_000,
        lambda i, n, step, given: i * given // (step + n),
        lambda i, n, step, given: (i + given) * 44_100 // 480_000,
        lambda i, n, step, given: i * 70_001 // 100_000,
        lambda i, n, step, given: i * step % n,
        lambda i, n, step, given: i * step >> 17,
    ],
)
def test_a_divided_product_is_exact(compile_for, index, is_dynamic):
    length, step, given = 90_000, 80_021, 60_013
    kernel = compile_for(sampled(index, T.dynamic("n") if is_dynamic else length), out_idx=-1)
    found = kernel(np.arange(length, dtype=np.int32), np.array([given], np.int32), step)
    assert found.tolist() == [2 * index(b * 1000, length, step, given) for b in range(POINTS)]


def shares():
    n = T.dynamic("n")

    @T.prim_func
    def main(Out: T.Tensor((n,), "int32"), parts: T.int32):
        with T.Kernel(parts, threads=1) as b:
            for i in T.serial(b * n // parts, (b + 1) * n // parts):
                Out[i] = b

    return main


@pytest.mark.parametrize("length", [1000, 3_000_001])
def test_blocks_share_out_a_tensor(length):
    memory = np.full(3 * length, -1, np.int32)
    tegula.compile(shares(), target="cpu")(memory[length:-length], 1500)
    expected = np.repeat(np.arange(1500), np.diff(np.arange(1501) * length // 1500))
    np.testing.assert_array_equal(memory, np.pad(expected, length, constant_values=-1))


def test_the_usual_variant_divides_in_32_bits():
    source = tegula.lower(shares(), "cuda:sm_90a").kernel_source
    assert "i64" not in source[source.index("__global__") :]


def test_a_product_of_narrow_integers_is_an_exact_index(compile_for):
    @T.prim_func
    def main(A: T.Tensor((100_000,), "int32"), Sides: T.Tensor((2,), "int16"), Out: T.Tensor((2,), "int32")):
        with T.Kernel(1, threads=2):
            for j in T.Parallel(2):
                Out[j] = A[Sides[0] * Sides[1] + j]

    found = compile_for(main, out_idx=-1)(np.arange(100_000, dtype=np.int32), np.array([300, 301], np.int16))
    assert found.tolist() == [90_300, 90_301]


def test_a_named_offset_with_a_large_odd_stride_is_exact_in_a_huge_tensor(compile_for):
    width, row, n = 151_665, 14_200, T.dynamic("n", "int64")

    @T.prim_func
    def main(Logits: T.Tensor((n,), "int8"), Rows: T.Tensor((1,), "int32"), Out: T.Tensor((2, 4), "int8")):
        with T.Kernel(1, threads=32):
            named = Rows[0] * width
            held = T.alloc_var("int32", init=Rows[0] * width)
            for j in T.Parallel(4):
                Out[0, j] = Logits[named + j]
                Out[1, j] = Logits[held + j]

    logits = np.zeros(row * width + 4, np.int8)
    logits[-4:] = [1, 2, 3, 4]
    assert compile_for(main, out_idx=-1)(logits, np.array([row], np.int32)).tolist() == [[1, 2, 3, 4]] * 2
