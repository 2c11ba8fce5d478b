"""Matrix operations by hand."""

import runpy
import textwrap

import numpy as np
import pytest

import tegula
import tegula.language as T


@T.prim_func
def three_spellings(X: T.Tensor((64, 32), "float16"), Y: T.Tensor((3, 2, 32, 32), "float32")):
    with T.Kernel(1, threads=64):
        warp = T.get_thread_binding() // 32
        x = T.alloc_shared((64, 32), "float16")
        y = T.alloc_shared((2, 32, 32), "float32")
        T.copy(X, x)
        T.clear(y)

        a = T.alloc_local((2 * 256,), "float16", scope="wmma.matrix_a")
        b = T.alloc_local((256,), "float16", scope="wmma.matrix_b")
        c = T.alloc_local((3 * 256,), "float32", scope="wmma.accumulator")
        T.tvm_fill_fragment(c.data, 16, 16, 16, 2, 0.5)
        T.tvm_load_matrix_sync(b.data, 16, 16, 16, 0, T.address_of(x[warp * 16, 16]), 32, "col_major")
        for i in T.serial(2):
            T.tvm_load_matrix_sync(a.data, 16, 16, 16, i, T.address_of(x[i * 16, 0]), 32, "row_major")
            T.tvm_mma_sync(c.data, i, a.data, i, b.data, 0, c.data, 2)
            T.tvm_store_matrix_sync(c.data, 16, 16, 16, i, T.address_of(y[warp, 0, i * 16]), 32, "col_major")
        T.copy(y, Y[0, :, :, :])

        # A stride that is not the tensor's own: every second row.
        d = T.alloc_local((64,), "float16", scope="metal.simdgroup")
        e = T.alloc_local((64,), "float16", scope="metal.simdgroup")
        f = T.alloc_local((64,), "float32", scope="metal.simdgroup")
        T.simdgroup_load(d.data, 0, T.access_ptr(X[warp, 0], "r"), 64)
        T.simdgroup_load(e.data, 0, T.access_ptr(x[0, 8], "r"), 64, transpose_matrix=True)
        T.simdgroup_load(f.data, 0, T.access_ptr(Y[1, warp, 0, 0], "r"), 32)
        T.simdgroup_multiply_accumulate(f.data, 0, d.data, 0, e.data, 0, f.data, 0)
        T.simdgroup_store(f.data, 0, T.access_ptr(Y[1, warp, 0, 0], "w"), 32)

        g = T.alloc_local((256,), "float16", scope="metal.cooperative_tensor")
        h = T.alloc_local((512,), "float16", scope="metal.cooperative_tensor")
        s = T.alloc_local((512,), "float32", scope="metal.cooperative_tensor")
        T.cooperative_tensor_fill(s.data, 0, warp, 16, 32)
        T.cooperative_tensor_load(g.data, 0, T.access_ptr(X[warp * 16, 0], "r"), 32, 16, 16)
        T.cooperative_tensor_load(h.data, 0, T.access_ptr(X[32, 0], "r"), 32, 16, 32, True, 16, 32, 16, 1)
        T.cooperative_tensor_multiply_accumulate(s.data, 0, g.data, 0, h.data, 0, s.data, 0, trans_b=True)
        T.cooperative_tensor_store(s.data, 0, T.access_ptr(Y[2, warp, 0, 0], "w"), 32, 16, 32)


@pytest.mark.parametrize(
    "target, units",
    [
        ("cpu", ["fma", "fma", "fma"]),
        ("cuda:sm_90a", ["mma", "fma", "mma"]),
        ("metal4", ["simdgroup", "simdgroup", "matmul2d"]),
    ],
)
def test_every_spelling_runs_on_every_target(target, units, rng):
    x = rng.integers(-4, 5, (64, 32)).astype("float16")
    y, expected = np.ones((2, 3, 2, 32, 32), "float32")
    expected[0] = 0
    for warp in range(2):
        rows = x[warp * 16 : warp * 16 + 16]
        expected[0, warp, :16] = rows[:, 16:] @ x[:32, :16].T + 0.5
        expected[1, warp, :8, :8] += x[warp : 16 + warp : 2, :8] @ x[:16:2, 8:16].T
        expected[2, warp, :16] = rows[:, :16] @ x[32:, :16].T + warp
    kernel = tegula.compile(three_spellings, target=target, simulate=True)
    kernel(x, y)
    np.testing.assert_array_equal(y, expected)
    assert [gemm.choice.partition(".")[0] for gemm in kernel.report.gemms] == units


PROGRAM = """\
import tegula, tegula.language as T
@T.prim_func
def main(X: T.Tensor((32, 32), "float16"), n: T.int32):
    with T.Kernel(1, threads=32):
        a = T.alloc_local((128,), "float16", scope="metal.simdgroup")
        b = T.alloc_local((128,), "float16", scope="metal.simdgroup")
        c = T.alloc_local((128,), "float32", scope="metal.simdgroup")
        x = T.address_of(X[0, 0])
        T.simdgroup_load(a.data, 0, x, 32)
"""
LOAD_B = "T.simdgroup_load(b.data, 0, x, 32)\n"
MISTAKES = [
    ("T.simdgroup_load(a.data, 0, x, 32, 16, 8)", r"10: .*`a` disagree on its shape: 16 columns .* 8 columns at .*:9"),
    ("T.simdgroup_multiply_accumulate(c, 0, a, 0, a, 1, c, 0)", r"10: .*`a` disagree on its role: a right operand"),
    (
        LOAD_B
        + "T.simdgroup_load(a.data, 1, x, 32, 8, 8, True)\nT.simdgroup_multiply_accumulate(c, 0, a, 0, b, 0, c, 0)",
        r"11: .*`a` disagree on its major order: column-major here, but row-major at .*:9",
    ),
    (
        LOAD_B + "T.cooperative_tensor_multiply_accumulate(c, 0, a, 0, b, 0, c, 0, trans_a=True)",
        r"11: .*`a` disagree on its major order",
    ),
    (
        "T.simdgroup_load(b.data, 0, x, 32, 8, 16)\nT.simdgroup_multiply_accumulate(c, 0, a, 0, b, 0, c, 0)",
        r"11: the 8x8 tiles of `a` do not fit the 16x8 tiles of `b`",
    ),
    ("T.simdgroup_load(a.data, 2, x, 32)", r"10: `a` has 2 tiles"),
    ("T.simdgroup_load(a.data, n % 2, x, 32)", r"10: the tile index .* is no constant"),
    ("T.simdgroup_load(c.data, 0, x, 32)", r"10: `c` holds float32 and `X` holds float16"),
    ("T.make_filled_simdgroup_matrix(b.data, 0, 0, 8, 24)", r"10: `b` has 128 elements, which is no whole number"),
    ("T.simdgroup_load(X.data, 0, x, 32)", r"10: .*array of tiles, which `X` is not"),
    ("X[0, 0] = a[0]", r"10: `a` is an array of matrix tiles"),
    ("X[0, 0] = x", r"10: T.address_of gives a pointer"),
]


@pytest.mark.parametrize("body, message", MISTAKES)
def test_mistakes_name_the_array_and_the_lines(body, message, tmp_path):
    path = tmp_path / "kernel.py"
    path.write_text(PROGRAM + textwrap.indent(body, " " * 8) + "\ntegula.lower(main, 'cpu')\n")
    with pytest.raises(tegula.Error, match=rf"kernel\.py:{message}"):
        runpy.run_path(str(path))


@pytest.mark.parametrize("dtypes", [("float8_e4m3fn",) * 2, ("float8_e5m2", "float8_e4m3fn"), ("float8_e5m2",) * 2])
@pytest.mark.parametrize("constant", [None, 0, 1.5])
def test_a_float8_operand_of_one_warp_may_be_a_constant(dtypes, constant, compile_for, rng):
    """On Hopper, ptxas 13.0 miscompiles a float8 mma.sync whose operand it knows."""

    @T.prim_func
    def main(A: T.Tensor((16, 64), dtypes[0]), B: T.Tensor((8, 64), dtypes[1]), C: T.Tensor((16, 8), "float32")):
        with T.Kernel(1, threads=32):
            a, b = T.alloc_fragment((16, 64), dtypes[0]), T.alloc_shared((8, 64), dtypes[1])
            c = T.alloc_fragment((16, 8), "float32")
            if constant is None:
                T.copy(A, a)
            else:
                T.fill(a, constant)
            T.copy(B, b)
            T.gemm(a, b, c, transpose_B=True, clear_accum=True)
            T.copy(c, C)

    a, b = (rng.integers(-4, 5, (rows, 64)).astype("float32") for rows in (16, 8))
    found = compile_for(main, out_idx=-1)(a.astype(dtypes[0]), b.astype(dtypes[1]))
    np.testing.assert_array_equal(found, (a if constant is None else np.full_like(a, constant)) @ b.T)
