"""`tegula.jit`, in its lazy and eager styles."""

import numpy as np
import pytest

import tegula
import tegula.language as T


def filler(value):
    @T.prim_func
    def main(Y: T.Tensor(4)):
        with T.Kernel(1):
            T.fill(Y, value)

    return main


@tegula.jit(target="cpu")
def affine(A, scale: T.float32, Bias=None, block=8, dtype: T.dtype = T.float32):
    rows, columns = T.const("rows, columns")
    assert columns % 2 == 0
    A: T.Tensor((rows, columns), dtype)
    if Bias is not None:
        Bias: T.Tensor(columns, dtype)
    Sign = T.empty(rows, columns, dtype="bool")
    C = T.empty((rows, columns), dtype)
    with T.Kernel(rows, T.ceildiv(columns, block)) as (row, part):
        for j in T.Parallel(block):
            column = part * block + j
            C[row, column] = A[row, column] * scale + (0 if Bias is None else Bias[column])
            Sign[row, column] = A[row, column] < 0
    return C, Sign


def test_a_lazy_function_gives_one_kernel_for_each_set_of_arguments():
    calls = []

    @tegula.jit(out_idx=[0], target="cpu")
    def constant(value, unused=(1, [2])):
        calls.append(value)
        return filler(value)

    kernel = constant(3)
    assert isinstance(kernel, tegula.JITKernel) and kernel().tolist() == [3] * 4
    assert constant(value=3) is constant.compile(3, (1, [2])) is kernel and calls == [3]
    assert len({id(constant.get_tir(value)) for value in (1, 1.0, True, 0.0, -0.0, 1)}) == 5
    assert constant.__name__ == "constant" and constant.get_kernel_source(3) == kernel.kernel_source


def test_an_eager_function_runs_and_returns_its_outputs(rng):
    a, bias = rng.standard_normal((3, 10)).astype("float32"), np.ones(10, "float32")
    c, sign = affine(a, 2.0)
    np.testing.assert_array_equal(c, a * 2)
    np.testing.assert_array_equal(sign, a < 0)
    np.testing.assert_array_equal(affine(Bias=bias, scale=4, A=a)[0], a * 4 + 1)

    kernel = affine.compile(rows=3, columns=10)
    assert kernel is affine.compile(a, 0.5) is affine.compile(T.Tensor((3, 10)))
    np.testing.assert_array_equal(kernel(a, 8.0)[0], a * 8)
    assert affine.get_tir(a[:2]) is not affine.get_tir(a) is not affine.get_tir(a, block=4)


def test_sizes_come_from_strides_and_from_several_calls_of_const():
    seen = []

    @tegula.jit
    def strided(A, B, count):
        rows, pitch = T.const("rows pitch")
        A: T.StridedTensor((rows, 2), (pitch, 1), "int16")
        length = T.const("length") if rows > 1 else 1
        B: T.Tensor((length,))
        count: T.int32
        with T.Kernel(count):
            seen.append((rows, pitch, length))

    assert strided.get_tir(np.zeros((3, 5), "int16")[:, :2], np.zeros(7)).out_idx is None
    assert seen == [(3, 5, 7)]


def test_par_compile_keeps_the_order_and_may_skip_failures():
    good, bad = {"rows": 3, "columns": 10}, {"rows": 3, "columns": 9}
    assert affine.par_compile([bad, good], ignore_error=True) == [None, affine.compile(**good)]
    with pytest.raises(tegula.Error, match="columns % 2 == 0"):
        affine.par_compile([bad])


@pytest.mark.parametrize(
    "call, words",
    [
        (lambda: affine(np.zeros(4, "float32"), 1.0), "`columns` is read from axis 1 of `A`"),
        (lambda: affine(np.zeros((3, 10), "float32")), "`scale` is missing"),
        (lambda: affine(np.zeros((3, 10), "float32"), 1.0, size=3), "size"),
        (lambda: affine.compile(rows=3), "the size `columns` is unknown"),
        (lambda: affine.compile(rows=3, columns=2, colums=2), "no parameter or T.const size `colums`"),
        (lambda: affine.compile(rows=3, columns=2, block=np.zeros(2)), "`block` is a ndarray"),
        (lambda: tegula.jit(out_idx=0)(affine.func), "cannot have out_idx"),
        (lambda: tegula.jit(lambda: 3)(), "must return a T.prim_func"),
    ],
)
def test_wrong_calls(call, words):
    with pytest.raises(tegula.Error, match=f"test_jit.py.*{words}"):
        call()


@pytest.mark.parametrize(
    "mistake, words",
    [
        ("early", "`A` is used before its annotation"),
        ("derived", "`n` cannot be read from the arguments"),
        ("dropped", "`B` must be returned"),
        ("input", "only tensors from T.empty"),
    ],
)
def test_wrong_eager_functions(mistake, words):
    @tegula.jit
    def eager(A):
        n = A.shape[0] if mistake == "early" else T.const("n")
        A: T.Tensor(n * 2 if mistake == "derived" else n)
        B = T.empty(n)
        with T.Kernel(1):
            T.clear(B)
        return {"dropped": None, "input": (B, A)}[mistake]

    with pytest.raises(tegula.Error, match=f"test_jit.py.*{words}"):
        eager(np.zeros(4, "float32"))
