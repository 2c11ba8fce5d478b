"""Conversions on a GPU take short routes, two elements at a time, and stay exact."""

import ml_dtypes
import numpy as np
import pytest

import tegula
import tegula.language as T

FLOAT4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], "float32")
PLACES = [{"target": "cuda:sm_80", "simulate": True}, {"target": "metal", "simulate": True}]
BYTES = np.tile(np.arange(256, dtype="uint8"), 2)
CODES = np.stack([BYTES & 15, BYTES >> 4], axis=1).ravel()[:512]
SOURCES = {
    "int4": (CODES ^ 8).astype("int32") - 8,
    "uint4": CODES,
    "float4_e2m1fn": FLOAT4[CODES],
    "int8": BYTES.view("int8"),
    "uint8": BYTES,
    **{name: BYTES.view(getattr(ml_dtypes, name)) for name in ("float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu")},
}


@T.prim_func
def widen(
    X: T.Tensor(512, "uint8"),
    H: T.Tensor((9, 512), "float16"),
    B: T.Tensor((9, 512), "bfloat16"),
    F: T.Tensor((9, 512)),
):
    with T.Kernel(1, threads=32):
        for Y in (H, B, F):
            for row, name in enumerate(SOURCES):
                source = T.view(X, (512 * 8 // T.dtype(name).bits,), name)
                for i in T.Parallel(512):
                    Y[row, i] = source[i]
            for i in T.Parallel(512):
                code = T.int32(X[i // 2]) >> i % 2 * 4 & 15
                Y[8, i] = T.cast(code - 3, Y.dtype) * T.cast(X[i] & 3, Y.dtype)


@pytest.mark.parametrize("options", PLACES, ids=lambda options: options["target"])
def test_every_narrow_value_widens_exactly(options):
    expected = np.array([*(values.astype("float32") for values in SOURCES.values()), (CODES - 3.0) * (BYTES & 3)])
    for found in tegula.compile(widen, out_idx=[1, 2, 3], **options)(BYTES):
        with np.errstate(over="ignore", invalid="ignore"):
            rounded = expected.astype(found.dtype).astype("float32")
        np.testing.assert_array_equal(found.astype("float32"), rounded)
        np.testing.assert_array_equal(np.signbit(found[:5].astype("float32")), np.signbit(expected[:5]))


def test_they_go_in_pairs_and_through_no_float64():
    body = tegula.lower(widen, "cuda:sm_90a").get_kernel_source().split("__global__")[-1]
    assert "double" not in body and "tg::pair_from_float8" in body and "tg::pair_subtract<tg::bfloat16>" in body


def test_narrowing_rounds_once(rng):
    @T.prim_func
    def main(
        X: T.Tensor(512),
        N: T.Tensor(512, "int32"),
        Packed: T.Tensor(512, "float4_e2m1fn"),
        Kept: T.Tensor(512),
        Bytes: T.Tensor((2, 512), "uint8"),
        B: T.Tensor((3, 512), "bfloat16"),
    ):
        with T.Kernel(1, threads=32):
            T.copy(X, Packed)
            for i in T.Parallel(512):
                Kept[i] = T.cast(X[i], "float4_e2m1fn")
            T.copy(X, T.view(Bytes, dtype="float8_e4m3fn")[0, :])
            T.copy(X, T.view(Bytes, dtype="float8_e5m2")[1, :])
            for i in T.Parallel(512):
                B[0, i], B[1, i], B[2, i] = N[i], T.uint32(N[i]), T.int16(N[i])

    quarters = np.arange(-32, 32, dtype="float32") / 4
    x = np.concatenate([quarters, np.nextafter(quarters, 9), np.nextafter(quarters, -9), rng.normal(0, 3, 320)]).astype(
        "float32"
    )
    # Halfway between two bfloat16 values, and one to either side.
    n = ((rng.integers(128, 256, 512) * 2 + 1 << rng.integers(0, 23, 512)) + rng.integers(-1, 2, 512)) * rng.choice(
        [-1, 1], 512
    )
    n = n.astype("int32")
    packed, kept, as_bytes, b = tegula.compile(main, out_idx=[2, 3, 4, 5], target="cuda:sm_80", simulate=True)(x, n)
    nearest = np.clip(x, -6, 6).astype(ml_dtypes.float4_e2m1fn)
    np.testing.assert_array_equal(np.stack([packed & 15, packed >> 4], axis=1).ravel(), nearest.view("uint8"))
    np.testing.assert_array_equal(kept, nearest.astype("float32"))
    np.testing.assert_array_equal(
        as_bytes, [x.astype(kind).view("uint8") for kind in (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)]
    )
    fraction, exponent = np.frexp(np.array([n, n.view("uint32"), n.astype("int16")], "float64"))
    np.testing.assert_array_equal(b.astype("float64"), np.ldexp(np.rint(fraction * 256), exponent - 8))
