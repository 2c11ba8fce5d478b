"""GEMMs whose left operand has 2:4 sparsity."""

import ml_dtypes
import numpy as np
import pytest

import tegula
import tegula.language as T
from tegula import sparse

TYPES = {"bfloat16": ml_dtypes.bfloat16, "float8_e4m3fn": ml_dtypes.float8_e4m3fn}


def operands(rng, rows, columns, depth, dtype, meta):
    """A in full and compressed, with positions drawn at random, and B. It shares nothing with `sparse.compress`."""
    group = 2 if dtype == "float32" else 4
    places = np.sort(rng.random((rows, depth // group, group)).argsort()[..., : group // 2])
    kept = rng.integers(-3, 4, places.shape)
    dense = np.zeros((rows, depth // group, group), "int64")
    np.put_along_axis(dense, places, kept, axis=-1)
    nibbles = places[..., 0] + 4 * places[..., 1] if group == 4 else np.where(places[..., 0], 0b1110, 0b0100)
    pattern = (nibbles[:, ::2] + 16 * nibbles[:, 1::2]).astype("uint8").view(meta)
    b = rng.integers(-3, 4, (depth, columns))
    element = TYPES.get(dtype, dtype)
    return dense.reshape(rows, depth), kept.reshape(rows, -1).astype(element), pattern, b.astype(element)


def product(M, N, K, dtype, meta, tile, flipped="", in_fragments="", threads=128, multiply=T.gemm_sp):
    """`flipped` and `in_fragments` name some of the operands "a", "e" and "b"."""
    rows, columns, step = tile
    span = sparse.get_e_factor(dtype, meta)
    sums = "int32" if "int" in dtype else "float32"

    def turned(name, first, second):
        return (second, first) if name in flipped else (first, second)

    @T.prim_func
    def main(
        A: T.Tensor(turned("a", M, K // 2), dtype),
        E: T.Tensor(turned("e", M, K // span), meta),
        B: T.Tensor(turned("b", K, N), dtype),
        C: T.Tensor((M, N), sums),
    ):
        with T.Kernel(T.ceildiv(N, columns), T.ceildiv(M, rows), threads=threads) as (x, y):
            a, e, b = (
                (T.alloc_fragment if name in in_fragments else T.alloc_shared)(turned(name, *shape), element)
                for name, shape, element in [
                    ("a", (rows, step // 2), dtype),
                    ("e", (rows, step // span), meta),
                    ("b", (step, columns), dtype),
                ]
            )
            c = T.alloc_fragment((rows, columns), sums)
            T.clear(c)
            for k in T.Pipelined(T.ceildiv(K, step), num_stages=2):
                T.copy(A[turned("a", y * rows, k * (step // 2))], a)
                T.copy(E[turned("e", y * rows, k * (step // span))], e)
                T.copy(B[turned("b", k * step, x * columns)], b)
                multiply(a, e, b, c, "a" in flipped, "e" in flipped, "b" in flipped)
                if multiply is T.wgmma_gemm_sp:
                    T.wait_wgmma(0)
            T.copy(c, C[y * rows, x * columns])

    return main


def check(compile_for, rng, dtype, meta, tile, flipped="", **options):
    M, N, K = tile[0] + 16, tile[1], 5 * tile[2] // 2
    dense, *arrays = operands(rng, M, N, K, dtype, meta)
    kernel = compile_for(product(M, N, K, dtype, meta, tile, flipped, **options), out_idx=-1)
    given = (
        np.ascontiguousarray(array.T if name in flipped else array) for name, array in zip("aeb", arrays, strict=True)
    )
    np.testing.assert_array_equal(kernel(*given), dense @ arrays[2].astype("float32"))
    return kernel


@pytest.mark.parametrize(
    "dtype, meta, tile, flipped, options, on_hopper, on_ampere",
    [
        ("float16", "int16", (128, 64, 128), "", {"multiply": T.wgmma_gemm_sp}, "wgmma.sp", "mma.sp"),
        ("bfloat16", "int8", (64, 32, 64), "aeb", {}, "wgmma.sp", "mma.sp"),
        ("float16", "int32", (64, 24, 64), "b", {"in_fragments": "ae"}, "wgmma.sp", "mma.sp"),
        ("float32", "int16", (64, 16, 32), "b", {}, "wgmma.sp", "mma.sp"),
        ("int8", "int32", (64, 32, 128), "b", {}, "wgmma.sp", "mma.sp"),
        ("int8", "uint16", (32, 32, 128), "a", {"in_fragments": "b"}, "mma.sp", "mma.sp"),
        ("float8_e4m3fn", "int32", (64, 16, 128), "b", {}, "wgmma.sp", "fma"),
        ("float16", "uint8", (16, 8, 16), "", {"threads": 32}, "mma.sync", "mma.sync"),
    ],
)
def test_a_sparse_product_equals_the_dense_one(
    compile_for, rng, dtype, meta, tile, flipped, options, on_hopper, on_ampere
):
    kernel = check(compile_for, rng, dtype, meta, tile, flipped, **options)
    if unit := {"cuda:sm_90a": on_hopper, "cuda:sm_80": on_ampere}.get(kernel.target):
        assert kernel.report.gemms[0].choice.startswith(unit)


def test_a_target_with_no_sparse_unit_multiplies_the_zeros_too(rng):
    def compile_for(program, **options):
        return tegula.compile(program, target="metal", simulate=True, **options)

    kernel = check(compile_for, rng, "float16", "int16", (32, 32, 32))
    assert kernel.report.gemms[0].choice.startswith("simdgroup") and "with its zeros" in str(kernel.report)


@pytest.mark.parametrize("dtype, meta", [("float16", "int16"), ("int8", "int32"), ("float32", "int8")])
def test_a_compressed_matrix_multiplies_as_it_did(dtype, meta, rng):
    @T.prim_func
    def main(
        A: T.Tensor((9, 32), dtype),
        E: T.Tensor((9, 64 // sparse.get_e_factor(dtype, meta)), meta),
        B: T.Tensor((64, 5), dtype),
        C: T.Tensor((9, 5), "int32" if dtype == "int8" else "float32"),
    ):
        with T.Kernel(1):
            T.gemm_sp(A, E, B, C, clear_accum=True)

    dense, *_, b = operands(rng, 9, 5, 64, dtype, meta)
    values, pattern = sparse.compress(dense.astype(dtype), meta)
    places = pattern.view("uint8")[..., None] >> np.array([0, 2, 4, 6]) & 3
    assert (places[..., ::2] < places[..., 1::2]).all()
    kernel = tegula.compile(main, out_idx=-1, target="cuda:sm_80", simulate=True)
    np.testing.assert_array_equal(kernel(values, pattern, b), dense @ b.astype("int64"))
    with pytest.raises(tegula.Error, match=r"has over \d nonzeros"):
        sparse.compress(np.ones((9, 64), dtype), meta)


def test_a_count_may_stand_past_the_array_that_it_has_filled(compile_for):
    @T.prim_func
    def main(X: T.Tensor((2, 4), "float32"), Places: T.Tensor((2, 2), "uint8")):
        with T.Kernel(2, threads=32) as row:
            places = T.alloc_local((2,), "uint8")
            count = T.alloc_var("uint8", init=0)
            for i in T.unroll(4):
                places[count] = T.if_then_else(X[row, i] != 0, i, places[count])
                count = T.if_then_else(X[row, i] != 0, count + 1, count)
            for i in T.serial(2):
                Places[row, i] = places[i]

    found = compile_for(main, out_idx=-1)(np.array([[1, 1, 0, 0], [0, 1, 0, 1]], "float32"))
    assert found.tolist() == [[0, 1], [1, 3]]


def test_metadata_of_the_wrong_size_is_refused():
    with pytest.raises(tegula.Error, match=r"`E` describes \(16, 32\) elements, but `A` stands for \(16, 64\)"):

        @T.prim_func
        def main(A: T.Tensor((16, 32), "half"), E: T.Tensor((16, 2), "int16"), B: T.Tensor((64, 8), "half")):
            with T.Kernel(1):
                T.gemm_sp(A, E, B, T.alloc_fragment((16, 8), "float32"))
