"""Types, promotion, operators and mathematical functions."""

import math

import ml_dtypes
import numpy as np
import pytest

import tegula
import tegula.language as T

N = 16


def tabulate(functions, x, y, result="float64"):
    """One row for each function of (x[i], y[i])."""

    @T.prim_func
    def main(X: T.Tensor(len(x), x.dtype), Y: T.Tensor(len(x), y.dtype), Z: T.Tensor((len(functions), len(x)), result)):
        with T.Kernel(1):
            for i in T.Parallel(len(x)):
                for row, function in enumerate(functions):
                    Z[row, i] = function(X[i], Y[i])

    return tegula.compile(main, out_idx=-1, target="cpu")(x, y)


def check(pairs, x, y, result="float64", tolerance=0):
    rows = tabulate([ours for ours, _ in pairs], x, y, result)
    for index, (row, (_, reference)) in enumerate(zip(rows, pairs, strict=True)):
        np.testing.assert_allclose(row, reference(x, y), tolerance, tolerance, err_msg=f"function {index}")


def test_a_dtype_is_its_name():
    for name in "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64".split():
        dtype = getattr(T, name)
        assert dtype == name and hash(dtype) == hash(name) and T.dtype(np.dtype(name)) == dtype
        assert dtype.bytes == np.dtype(name).itemsize and dtype.bits == 8 * dtype.bytes
    aliases = [T.half, T.float, T.double, T.short, T.int, T.uint, T.long]
    assert aliases == ["float16", "float32", "float64", "int16", "int32", "uint32", "int64"]
    assert [T.dtype(kind) for kind in (int, float, bool, ml_dtypes.bfloat16)] == [
        T.int32,
        T.float32,
        T.bool,
        T.bfloat16,
    ]
    assert [T.float8_e4m3.bits, T.float8_e8m0fnu.bits, T.int4.bits, T.float4_e2m1fn.bits] == [8, 8, 4, 4]
    assert T.tfloat32(1.5).dtype == T.float32 and T.float8_e4m3(1).dtype == T.float8_e4m3fn


def test_dtypes_convert_to_and_from_torch():
    torch = pytest.importorskip("torch")
    assert T.bfloat16.as_torch() is torch.bfloat16 and T.dtype(torch.int8) == T.int8


@pytest.mark.parametrize(
    "left, right, result",
    [
        (T.half(1), 0.5, "float32"),
        (T.half(1), 2, "float16"),
        (T.int8(1), 1, "int32"),
        (T.int8(1), T.int8(1), "int8"),
        (T.int32(1), 2**31, "int64"),
        (T.int32(1), T.uint32(1), "uint32"),
        (T.uint16(1), T.int32(1), "int32"),
        (T.int64(1), T.float8_e5m2(1), "float8_e5m2"),
        (T.half(1), T.bfloat16(1), "float16"),
        (T.float8_e4m3fn(1), T.bfloat16(1), "bfloat16"),
        (T.bool(True), T.uint8(1), "uint8"),
        (T.double(1), np.float32(1), "float64"),
    ],
)
def test_promotion(left, right, result):
    assert (
        (left * right).dtype == (right + left).dtype == T.if_then_else(T.dynamic("n") > 0, left, right).dtype == result
    )


def test_integer_constants_stay_python_values():
    values = [T.ceildiv(100, 32), T.cdiv(2**31 - 1, 2), T.floordiv(-7, 2), T.truncdiv(-7, 2), T.truncmod(-7, 2)]
    values += [T.floormod(-7, 2), T.min(3, 4), T.max(3, 4), T.abs(-2), T.shift_left(1, 4), T.clamp(9, 0, 5)]
    assert values == [4, 2**30, -4, -3, -1, 1, 3, 4, 2, 16, 5] and all(type(value) is int for value in values)
    assert T.index_to_coordinates(23, (2, 3, 4)) == [1, 2, 3] and [10, 20][T.int32(1)] == 20


def test_integer_operators(rng):
    x = rng.integers(-1000, 1000, N).astype("int32")
    y = rng.choice([-7, -2, 3, 5], N).astype("int32")
    operators = [lambda a, b: a // b, lambda a, b: a % b, lambda a, b: 3 - a * b, lambda a, b: (a & b) | (~a ^ 5)]
    operators += [lambda a, b: a >> abs(b), lambda a, b: 3 << abs(b), lambda a, b: -(b**3), lambda a, b: +a]
    operators += [lambda a, b: (a < b) ^ (a >= 0), lambda a, b: (a == b) | (a != 4) & ~(a <= b), lambda a, b: 7 > a]
    named = [
        (T.floordiv, np.floor_divide),
        (T.floormod, np.mod),
        (T.truncmod, np.fmod),
        (T.truncdiv, lambda a, b: np.trunc(a / b)),
        (T.ceildiv, lambda a, b: (a + b - 1) // b),
        (T.bitwise_and, np.bitwise_and),
        (T.bitwise_or, np.bitwise_or),
        (T.bitwise_xor, np.bitwise_xor),
        (T.min, np.minimum),
        (T.max, np.maximum),
        (lambda a, b: T.bitwise_not(a), lambda a, b: ~a),
        (lambda a, b: T.shift_right(T.shift_left(a, 3), 1), lambda a, b: a * 4),
        (lambda a, b: T.Or(T.And(a > 0, b > 0), T.Not(a)), lambda a, b: (a > 0) & (b > 0) | (a == 0)),
        (lambda a, b: T.clamp(a, -5, T.abs(b)), lambda a, b: np.clip(a, -5, abs(b))),
        (lambda a, b: T.Select(a > b, a, b), np.maximum),
        (lambda a, b: T.popcount(a), lambda a, b: [(int(value) % 2**32).bit_count() for value in a]),
        (lambda a, b: T.clz(a), lambda a, b: [32 - (int(value) % 2**32).bit_length() for value in a]),
        (lambda a, b: T.int8(a) * T.int8(b), lambda a, b: a.astype("int8") * b.astype("int8")),
        (lambda a, b: T.Cast("uint8", a), lambda a, b: a % 256),
        (lambda a, b: (a > 0) + (b > 0), lambda a, b: (a > 0).astype(int) + (b > 0)),
    ]
    check([(function, function) for function in operators] + named, x, y, "int64")


def test_mathematical_functions(rng):
    x, y = rng.uniform(0.1, 0.9, (2, N)).astype("float32")
    same = "exp exp2 log log2 log10 log1p sqrt sin cos tan tanh sinh cosh".split()
    unary = {name: getattr(np, name) for name in same} | {f"a{name}": getattr(np, f"arc{name}") for name in same[7:12]}
    unary |= {"exp10": lambda a: 10**a, "rsqrt": lambda a: a**-0.5, "erf": np.vectorize(math.erf)}
    unary |= {"sigmoid": lambda a: 1 / (1 + np.exp(-a)), "ieee_frcp": np.reciprocal, "ieee_fsqrt": np.sqrt}
    unary |= {f"__{name}": unary[name] for name in "exp exp10 log log2 log10 sin cos tan".split()}
    unary["ieee_frsqrt"] = unary["rsqrt"]
    pairs = [(lambda a, b, n=name: getattr(T, n)(a), lambda a, b, f=f: f(a)) for name, f in unary.items()]
    pairs += [(T.pow, np.power), (T.fmod, np.fmod), (T.atan2, np.arctan2), (T.hypot, np.hypot)]
    pairs += [(T.ieee_add, np.add), (T.ieee_sub, np.subtract), (T.ieee_mul, np.multiply), (T.ieee_fdiv, np.divide)]
    pairs += [
        (lambda a, b: T.ieee_fmaf(a, b, 2.0), lambda a, b: a * b + 2),
        (lambda a, b: T.acosh(a + 1), lambda a, b: np.arccosh(a + 1)),
        (lambda a, b: T.ldexp(a, 3), lambda a, b: a * 8),
        (lambda a, b: T.copysign(a, -b), lambda a, b: -a),
        (lambda a, b: -a // b + -a % b + a**2 + 2**a, lambda a, b: -a // b + -a % b + a**2 + 2**a),
    ]
    check(pairs, x, y, tolerance=1e-5)


def test_rounding_limits_and_special_values():
    x = np.array([-2.5, -0.5, 0.5, 1.5, 2.7, 1e4, -1e4, 0], "float32")
    y = np.array([np.nan, np.inf, -np.inf, 0, 1, 2, 3, 4], "float32")
    pairs = [
        (lambda a, b, n=n: getattr(T, n)(a), lambda a, b, n=n: getattr(np, n)(a))
        for n in ("floor", "ceil", "trunc", "round")
    ]
    pairs += [
        (lambda a, b, n=n: getattr(T, n)(b), lambda a, b, n=n: getattr(np, n)(b))
        for n in ("isnan", "isinf", "isfinite")
    ]
    pairs += [
        (lambda a, b: T.nearbyint(a), lambda a, b: np.rint(a)),
        (lambda a, b: a.astype("int32"), lambda a, b: np.trunc(a)),
        (
            lambda a, b: T.cast(a, T.float8_e4m3fn),
            lambda a, b: np.clip(a, -448, 448).astype(ml_dtypes.float8_e4m3fn).astype("f8"),
        ),
        (lambda a, b: T.sigmoid(T.half(a * 1e3)), lambda a, b: (np.sign(a) + 1) / 2),
        (lambda a, b: T.reinterpret(a, "int32"), lambda a, b: a.view("int32")),
        (lambda a, b: T.reinterpret("uint32", a), lambda a, b: a.view("uint32")),
        (lambda a, b: T.double(a) * 0.1, lambda a, b: a.astype("f8") * 0.1),
        (lambda a, b: T.ieee_add(1.0, a * 1e-30, "ru"), lambda a, b: np.where(a > 0, 1 + 2.0**-23, 1)),
        (lambda a, b: -T.infinity("float16"), lambda a, b: -np.inf),
        (lambda a, b: T.float32("-inf"), lambda a, b: -np.inf),
    ]
    for name in ("int8", "uint16", "int64", "uint64", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float32"):
        limits = (ml_dtypes.finfo if "float" in name else ml_dtypes.iinfo)(np.dtype(name))
        pairs.append((lambda a, b, name=name: T.max_value(name), lambda a, b, limits=limits: float(limits.max)))
        pairs.append((lambda a, b, name=name: T.min_value(name), lambda a, b, limits=limits: float(limits.min)))
    check(pairs, x, y)


def test_packed_types_are_read_rounded_and_stored(compile_for):
    levels = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], "float32")
    levels = np.concatenate([levels, -levels])
    codes = np.arange(16, dtype="uint8")
    packed = (codes[::2] | codes[1::2] << 4).reshape(2, 4)
    values = np.array([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 99, -0.3, -1.1, -2.6, -4.9, -5.1, -7, 0.5, 3], "float32")

    @T.prim_func
    def main(
        Integers: T.Tensor((2, 8), T.int4),
        Floats: T.Tensor((2, 8), T.float4_e2m1fn),
        Values: T.Tensor((2, 8), T.tfloat32),
        Read: T.Tensor((2, 3, 8), T.float32),
        Rounded: T.Tensor((2, 8), T.float4_e2m1fn),
    ):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((3, 8), T.int4)
            T.copy(Integers[0, 0], tile)
            T.copy(tile, Read[0, :, :])
            for i, j in T.Parallel(3, 8):
                Read[1, i, j] = Floats[i, j]
            T.copy(Values, Rounded)

    read, rounded = np.full((2, 3, 8), np.nan, "float32"), np.full((2, 4), 0xA5, "uint8")
    compile_for(main)(packed, packed, values.reshape(2, 8), read, rounded)
    np.testing.assert_array_equal(read.reshape(2, 24), np.pad([(np.arange(16) ^ 8) - 8, levels], ((0, 0), (0, 8))))
    stored = levels[np.stack([rounded & 15, rounded >> 4], -1).ravel()]
    np.testing.assert_array_equal(stored, values.astype(ml_dtypes.float4_e2m1fn).astype("float32"))
