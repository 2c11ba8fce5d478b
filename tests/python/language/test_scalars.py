"""Scalar operations and conversions against NumPy and ml_dtypes, on every target."""

import functools
import itertools
import math
import operator
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import tegula.language as T

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
SMALL_FLOATS = ["float8_e4m3fn", "float8_e5m2", "float16", "bfloat16"]
FLOATS = [*SMALL_FLOATS, "float32", "float64"]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def unsigned(dtype):
    return f"uint{8 * np.dtype(dtype).itemsize}"


def to_bits(value):
    return T.cast(T.reinterpret(value, unsigned(str(value.dtype))), "uint64")


def from_bits(bits, dtype):
    return T.reinterpret(T.cast(bits, unsigned(dtype)), dtype)


def apply_all(compile_for, cases):
    """Runs each (function, arrays, result dtype) elementwise, all in one kernel. Values travel as their bits."""
    count, length = len(cases), max(len(arrays[0]) for _, arrays, _ in cases)
    operands = np.zeros((count, 2, length), "uint64")
    for row, (_, arrays, _) in zip(operands, cases, strict=True):
        for place, array in zip(row, arrays, strict=False):
            place[: len(array)] = array.view(unsigned(array.dtype))

    def result(X, index, i):
        function, arrays, dtype = cases[index]
        value = function(*(from_bits(X[index, side, i], array.dtype.name) for side, array in enumerate(arrays)))
        assert value.dtype == dtype
        return T.cast(value, "uint64") if dtype == "bool" else to_bits(value)

    @T.prim_func
    def main(X: T.Tensor(operands.shape, "uint64"), Y: T.Tensor((count, length), "uint64")):
        with T.Kernel(T.ceildiv(length, 128), threads=128) as block:
            for i in T.Parallel(128):
                for index, _ in enumerate(cases):
                    Y[index, block * 128 + i] = result(X, index, block * 128 + i)

    results = np.full((count, length), 0x5555, "uint64")
    compile_for(main)(operands, results)
    return [
        row[: len(arrays[0])].astype(unsigned(dtype)).view(dtype)
        for row, (_, arrays, dtype) in zip(results, cases, strict=True)
    ]


def check_all(compile_for, cases):
    """Each (name, function, arrays, expected) must match exactly, the sign of zero included."""
    results = apply_all(compile_for, [(function, arrays, wanted.dtype.name) for _, function, arrays, wanted in cases])
    for (name, _, arrays, wanted), found in zip(cases, results, strict=True):
        bits = unsigned(wanted.dtype)
        wrong = (found.view(bits) != wanted.view(bits)) & ~((found != found) & (wanted != wanted))
        assert not wrong.any(), (
            f"{name} of {[a[wrong][:4] for a in arrays]}: {found[wrong][:4]}, not {wanted[wrong][:4]}"
        )


def round_exactly(values, dtype):
    """Python numbers rounded once, to nearest even, with float8 saturating."""
    info = ml_dtypes.finfo(dtype)

    def one(value):
        if value == 0 or not math.isfinite(value):
            return value
        step = max(math.frexp(value)[1] - 1, info.minexp) - info.nmant
        if isinstance(value, int):
            step = abs(value).bit_length() - 1 - info.nmant
            units, rest = divmod(value, 1 << max(step, 0))
            return value if step <= 0 else (units + (2 * rest + units % 2 > 1 << step)) << step
        return math.copysign(np.ldexp(float(round(math.ldexp(value, -step))), step), value)

    return narrow(np.array([one(value) for value in values], "float64"), dtype)


def narrow(values, dtype):
    limit = float(ml_dtypes.finfo(dtype).max) if dtype.startswith("float8") else np.inf
    return np.clip(values, -limit, limit).astype(dtype)


def samples(dtype, rng, count=96):
    """The awkward values of a type, then random ones."""
    if dtype in INTEGERS:
        info = np.iinfo(dtype)
        # Just past a tie of a narrower float, so that rounding twice goes the wrong way.
        ties = [(1 << top) + (1 << top - fraction) + 1 for top in (30, 62) for fraction in (8, 24)]
        edges = [info.min, info.min + 1, info.max, -7, -2, -1, 0, 1, 2, 3, 7, *ties, *(-tie for tie in ties)]
        edges = np.array([edge for edge in edges if info.min <= edge <= info.max], dtype)
        random = rng.integers(info.min, info.max, count, dtype) >> rng.integers(0, info.bits, count).astype(dtype)
    else:
        ties = [1 + 2.0**-fraction + 2.0**-40 for fraction in (3, 4, 8, 11)]
        edges = np.array([0, -0.0, np.inf, -np.inf, np.nan, 0.5, -1.5, 2.5, 449, 65520, 1e-7, 1e-40, 1e39, *ties])
        random = rng.standard_normal(count) * 4.0 ** rng.integers(-3, 4, count)
    return np.concatenate([edges.astype(dtype), random.astype(dtype)])[:count]


def pairs(dtype, rng):
    values = samples(dtype, rng, 24)
    return np.repeat(values, len(values)), np.tile(values, len(values))


def caster(dtype):
    return lambda x: T.cast(x, dtype)


def test_every_cast(compile_for, rng):
    cases = []
    for source, target in itertools.permutations(INTEGERS + FLOATS, 2):
        values = samples(source, rng)
        if target in FLOATS:
            wanted = round_exactly((values if source in INTEGERS else values.astype("float64")).tolist(), target)
        elif source in INTEGERS:
            wanted = values.astype(target)
        else:
            whole = np.trunc(values.astype("float64"))
            fits = (whole >= np.iinfo(target).min) & (whole < np.iinfo(target).max)
            values, wanted = values[fits], whole[fits].astype(target)
        cases.append((f"{source} to {target}", caster(target), [values], wanted))
    for source in INTEGERS + FLOATS:
        values = samples(source, rng)
        cases.append((f"{source} to bool", caster("bool"), [values], values != 0))
    check_all(compile_for, cases)


def test_every_small_float_and_every_tie_between_two(compile_for):
    cases = []
    for dtype in SMALL_FLOATS:
        values = np.arange(256 ** np.dtype(dtype).itemsize).astype(unsigned(dtype)).view(dtype)
        cases.append((f"from {dtype}", caster("float32"), [values], values.astype("float32")))
        ties = (values.astype("float64") / 2 + np.roll(values, 1).astype("float64") / 2).astype("float32")
        for near in (ties, np.nextafter(ties, np.float32(np.inf)), np.nextafter(ties, np.float32(-np.inf))):
            cases.append((f"to {dtype}", caster(dtype), [near], narrow(near, dtype)))
    check_all(compile_for, cases)


def truncating_quotient(a, b):
    return ((a - np.fmod(a, b)) // b).astype(a.dtype)


def test_integer_operations_wrap_and_never_trap(compile_for, rng):
    shared = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.and_, operator.or_]
    shared += [operator.xor, operator.lt, operator.ge, operator.eq]
    shared += [lambda a, b: -a - (b - ~a), lambda a, b: (a + b) // b, lambda a, b: a * b < a]
    operations = [(function, function) for function in shared]
    operations += [(T.min, np.minimum), (T.max, np.maximum), (T.truncmod, np.fmod), (T.truncdiv, truncating_quotient)]
    cases = []
    for dtype in INTEGERS:
        a, b = pairs(dtype, rng)
        distance = b & np.array(np.iinfo(dtype).bits - 1, dtype)
        cases += [(f"{dtype} {theirs}", ours, [a, b], theirs(a, b)) for ours, theirs in operations]
        cases += [(f"{dtype} {f}", f, [a, distance], f(a, distance)) for f in (operator.lshift, operator.rshift)]
        cases.append((f"{dtype} abs", T.abs, [a], np.abs(a)))
        for function, divisor in itertools.product((operator.floordiv, operator.mod), (8, 7)):
            wanted = function(a, np.array(divisor, dtype))
            cases.append(
                (f"{dtype} by {divisor}", lambda x, f=function, d=divisor: f(x, T.cast(d, x.dtype)), [a], wanted)
            )
    check_all(compile_for, cases)


def test_float_operations_round_to_their_type(compile_for, rng):
    cases = []
    for dtype in FLOATS:
        a, b = pairs(dtype, rng)
        x, y = (values.astype("float64" if dtype == "float64" else "float32") for values in (a, b))
        for function in (operator.add, operator.sub, operator.mul, operator.truediv):
            cases.append((f"{dtype} {function}", function, [a, b], narrow(function(x, y), dtype)))
        for function in (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne):
            cases.append((f"{dtype} {function}", function, [a, b], function(x, y)))
        first_sum = narrow(x + y, dtype).astype(x.dtype)
        cases.append((f"{dtype} two steps", lambda a, b: a + b - a, [a, b], narrow(first_sum - x, dtype)))
        keep = (x != 0) | (y != 0)  # Either zero may be the lesser.
        for ours, theirs in [(T.min, np.fmin), (T.max, np.fmax)]:
            cases.append((f"{dtype} {theirs}", ours, [a[keep], b[keep]], narrow(theirs(x, y), dtype)[keep]))
        for name, theirs in {
            "floor": np.floor,
            "ceil": np.ceil,
            "round": np.rint,
            "abs": np.abs,
            "sqrt": np.sqrt,
        }.items():
            cases.append((f"{dtype} {name}", getattr(T, name), [a], narrow(theirs(x), dtype)))
        for name in ("isnan", "isinf", "isfinite"):
            cases.append((f"{dtype} {name}", getattr(T, name), [a], getattr(np, name)(x)))
    check_all(compile_for, cases)


def test_constants_are_exact(compile_for):
    floats = [0.1, -0.0, 1 / 3, 1e-7, 1e-40, 447.0, 65519.0, 3e38, 1e22, math.nan]
    constants = [(value, round_exactly([value], dtype)) for dtype in FLOATS for value in floats]
    constants += [(-math.inf, np.array([-math.inf], dtype)) for dtype in FLOATS[2:]]
    constants += [
        (end, np.array([end], dtype)) for dtype in INTEGERS for end in (np.iinfo(dtype).min, np.iinfo(dtype).max)
    ]
    cases = [
        (f"{wanted.dtype} {value}", lambda x, value=value: T.dtype(x.dtype)(value), [wanted], wanted)
        for value, wanted in constants
    ]
    check_all(compile_for, cases)


def test_float32_functions_are_accurate(compile_for, rng):
    names = ["exp", "exp2", "log", "log2", "log10", "log1p", "tanh", "sin", "cos"]
    references = {name: getattr(np, name) for name in names}
    references |= {"exp10": lambda x: 10.0**x, "erf": np.vectorize(math.erf), "rsqrt": lambda x: 1 / np.sqrt(x)}
    edges = np.array([0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 1e-45, 88.7, 88.8, -103.9, 127.9, 128, -149], "float32")
    anything = rng.integers(0, 2**32, 2000, "uint32").view("float32")
    x = np.concatenate([edges, anything, *(rng.uniform(-size, size, 2000).astype("float32") for size in (2, 8, 160))])
    results = apply_all(compile_for, [(getattr(T, name), [x], "float32") for name in references])
    for (name, reference), found in zip(references.items(), results, strict=True):
        exact = reference(x.astype("float64"))
        nearest = exact.astype("float32")
        finite = np.isfinite(nearest)
        np.testing.assert_array_equal(found[~finite], nearest[~finite], name)
        # CUDA's own functions are within two units in the last place of the nearest float.
        assert (abs(found - exact) / np.spacing(abs(nearest)))[finite].max() <= 2.5, name


def test_bit_counts_and_directed_rounding(compile_for, rng):
    cases = []
    for dtype in INTEGERS:
        values = samples(dtype, rng)
        words = values.view(unsigned(dtype)).tolist()
        ones, zeros = [w.bit_count() for w in words], [8 * values.itemsize - w.bit_length() for w in words]
        cases.append((f"{dtype} popcount", lambda x: T.cast(T.popcount(x), "int32"), [values], np.array(ones, "int32")))
        cases.append((f"{dtype} clz", lambda x: T.cast(T.clz(x), "int32"), [values], np.array(zeros, "int32")))
    operations = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "fdiv": operator.truediv}
    for dtype, (name, function) in itertools.product(["float32", "float64"], operations.items()):
        a, b = rng.standard_normal((2, 96)).astype(dtype)
        nearest = function(a, b)
        lost = np.array([function(*map(Fraction, row[:2])) - Fraction(row[2]) for row in np.c_[a, b, nearest].tolist()])
        up = np.where(lost > 0, np.nextafter(nearest, nearest + 1 + abs(nearest)), nearest)
        down = np.where(lost < 0, np.nextafter(nearest, nearest - 1 - abs(nearest)), nearest)
        for mode, wanted in {"rn": nearest, "ru": up, "rd": down, "rz": np.where(nearest < 0, up, down)}.items():
            exact = functools.partial(getattr(T, f"ieee_{name}"), rounding_mode=mode)
            cases.append((f"{dtype} {name} {mode}", exact, [a, b], wanted))
    check_all(compile_for, cases)


@pytest.mark.parametrize("dtype", ["int4", "float4_e2m1fn"])
def test_packed_types_through_a_tile(compile_for, dtype, rng):
    @T.prim_func
    def main(X: T.Tensor((256,), "float32"), Packed: T.Tensor((256,), dtype), Y: T.Tensor((256,), "float32")):
        with T.Kernel(2) as block:
            tile = T.alloc_shared((128,), dtype)
            T.copy(X[block * 128], tile)
            T.copy(tile, Packed[block * 128])
            T.copy(tile, Y[block * 128])

    x = rng.integers(-31, 32, 256).astype("float32") / 4
    packed, y = np.full(128, 0x55, "uint8"), np.full(256, np.nan, "float32")
    compile_for(main)(x, packed, y)
    wanted = (x.astype("int8") if dtype == "int4" else x).astype(dtype)
    np.testing.assert_array_equal(y, wanted.astype("float32"))
    np.testing.assert_array_equal(np.c_[packed & 15, packed >> 4].ravel(), wanted.view("uint8") & 15)


def test_bare_exponents(compile_for, rng):
    every = np.arange(256, dtype="uint8").view("float8_e8m0fnu")
    x = np.concatenate([every.astype("float32"), np.array([1.49, 1.5, 3, 0.75], "float32")])
    widening = ("from e8m0", caster("float32"), [every], every.astype("float32"))
    check_all(compile_for, [widening, ("to e8m0", caster("float8_e8m0fnu"), [x], x.astype("float8_e8m0fnu"))])


@pytest.mark.parametrize("offset", [-1025, -1024, 0, 511, 1024, 1025])
def test_integers_of_known_range_convert_exactly_to_float16(offset, compile_for):
    @T.prim_func
    def main(X: T.Tensor((1023,), "int32"), Y: T.Tensor((1023,), "float16")):
        with T.Kernel(1):
            for i in T.Parallel(1023):
                Y[i] = X[i] % 1023 - offset

    x = np.arange(1023, dtype="int32")
    found = compile_for(main, out_idx=1)(x)
    np.testing.assert_array_equal(found.view("uint16"), (x - offset).astype("float16").view("uint16"))


def test_data_that_cannot_be_negative_still_wraps(compile_for):
    def formulas(read, as_type, maximum):
        v = long = read()
        for _ in range(16):  # So long that it stays a variable.
            long = (long ^ 1) & 0xFFFF
        return [
            lambda: v * v % 7,
            lambda: v * v < 0,
            lambda: maximum(v * v, 0),
            lambda: read() * read(),
            lambda: read() * 100_003 >> 8,
            lambda: as_type(read(), "int64") * 2**48 >> 40,
            lambda: long * 100_003,
            lambda: as_type((v & 255) * 2**28 >> 28, "float16"),
        ]

    @T.prim_func
    def main(A: T.Tensor((64,), "uint16"), Out: T.Tensor((8, 2, 64), "int32")):
        with T.Kernel(1):
            for i in T.Parallel(64):
                for row, formula in enumerate(formulas(lambda i=i: T.cast(A[i], "int32"), T.cast, T.max)):
                    value = formula()
                    Out[row, 0, i], Out[row, 1, i] = value, value < 0

    a, out = np.arange(65_400, 65_464, dtype="uint16"), np.zeros((8, 2, 64), "int32")
    compile_for(main)(a, out)
    values = [formula() for formula in formulas(lambda: a.astype("int32"), np.ndarray.astype, np.maximum)]
    np.testing.assert_array_equal(out, [[value, value < 0] for value in values])


def test_hashes_wrap_in_values_conditions_and_indices(compile_for):
    @T.prim_func
    def main(Keys: T.Tensor((64,), "int32"), Table: T.Tensor((1000,), "int32"), Out: T.Tensor((5, 64), "int32")):
        with T.Kernel(1):
            for i in T.Parallel(64):
                key = Keys[i] & 0xFFFFF
                Out[0, i] = Table[(key * 1_103_515_245 + 12_345) % 1000]
                Out[1, i] = Table[key * key % 999]
                Out[2, i] = T.if_then_else((i + 1) * 1_103_515_245 < 0, 1, 0)
                Out[3, i] = T.if_then_else(Keys[i] + 2_000_000_000 < Keys[i], 1, 0)
                Out[4, i] = T.cast(Keys[i], "uint16") * T.cast(Keys[i], "uint16")

    keys = np.random.default_rng(0).integers(0, 2**31, 64, dtype="int32")
    key, i, out = keys & 0xFFFFF, np.arange(64, dtype="int32"), np.zeros((5, 64), "int32")
    compile_for(main)(keys, np.arange(1000, dtype="int32"), out)
    short = keys.astype("uint16")
    hashes = [(key * 1_103_515_245 + 12_345) % 1000, key * key % 999]
    np.testing.assert_array_equal(
        out, [*hashes, (i + 1) * 1_103_515_245 < 0, keys + 2_000_000_000 < keys, short * short]
    )


def test_wrapped_values_mislead_no_guard_branch_or_loop(compile_for):
    large, longs = 1_103_515_245, 6_364_136_223_846_793_005

    @T.prim_func
    def main(Keys: T.Tensor(64, "int32"), Table: T.Tensor(100, "int32"), Out: T.Tensor((7, 64), "int32")):
        with T.Kernel(1, threads=64):
            i = T.get_thread_binding()
            key, other = Keys[i], Keys[63 - i]
            Out[0, i] = Table[((key & 0xFFFF) * large) >> 24]
            Out[1, i] = Table[(T.cast(key, "int64") * longs + 5) % 100]
            if i * large + 12_345 < 10**9:
                for _ in range(i):
                    Out[2, i] += 1
            for _ in range((i * large + 2**30) >> 28):
                Out[3, i] += 1
            if key - other < 0:
                Out[4, i] = T.min(key, other)
            if key > 0:
                Out[5, i] = (key - 1) // 32 + Table[(key - 1) % 10]
            Out[6, i] = Table[(T.atomic_add(Out[6, i], 0, return_prev=True) * 40_503 + 7) // 3 % 100]

    keys, i = np.random.default_rng(0).integers(-(2**31), 2**31, 64, dtype="int32"), np.arange(64, dtype="int32")
    keys[0], out = 2**31 - 1, np.zeros((7, 64), "int32")
    out[6] = keys
    compile_for(main)(keys, np.arange(-200, 200, dtype="int32")[200:300], out)
    slots = ((keys & 0xFFFF) * large) >> 24
    expected = [
        np.where((slots >= 0) & (slots < 100), slots, 0),
        (keys.astype("int64") * longs + 5) % 100,
        np.where(i * large + 12_345 < 10**9, i, 0),
        np.maximum((i * large + 2**30) >> 28, 0),
        np.where(keys - keys[::-1] < 0, np.minimum(keys, keys[::-1]), 0),
        np.where(keys > 0, (keys - 1) // 32 + (keys - 1) % 10, 0),
        (keys * 40_503 + 7) // 3 % 100,
    ]
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("dtype", ["int32", "uint32"])
def test_a_factor_stays_outside_a_choice_of_the_greater(compile_for, dtype, rng):
    @T.prim_func
    def main(X: T.Tensor((2, 64), dtype), Out: T.Tensor(64, dtype)):
        with T.Kernel(1):
            for i in T.Parallel(64):
                a, b = X[0, i], X[1, i]
                Out[i] = T.if_then_else(a * 6 < b * 10, b * 10, a * 6) * 1000

    x = rng.integers(0, 2**32, (2, 64), "uint32").astype(dtype)
    np.testing.assert_array_equal(compile_for(main, -1)(x), np.maximum(x[0] * 6, x[1] * 10) * 1000)


def test_a_test_for_overflow_is_not_decided_in_advance(compile_for):
    @T.prim_func
    def main(A: T.Tensor((4,), "int32"), B: T.Tensor((4,), "int32"), Out: T.Tensor((3, 4), "int32")):
        with T.Kernel(1):
            for i in T.Parallel(4):
                a, b = A[i], B[i]
                if a + b < a:
                    Out[0, i] = T.if_then_else(b > 0, 1, 2)
                if a * 2 < 0:
                    Out[1, i] = T.if_then_else(a < 0, 1, 2)
            first = A[0]
            if first + 1 < first:
                for i in T.Parallel(4):
                    Out[2, i] = 1

    a, b, out = np.int32([2**31 - 1, 5, -5, 2**30]), np.int32([1, -1, 1, 2**30]), np.zeros((3, 4), "int32")
    compile_for(main)(a, b, out)
    np.testing.assert_array_equal(out, [[1, 2, 0, 1], [2, 0, 1, 2], [1, 1, 1, 1]])


def test_a_loop_may_end_near_the_largest_integer(compile_for):
    @T.prim_func
    def main(Out: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=1):
            for value in T.serial(0, 2_000_000_000, 2**28):
                Out[0] = value

    assert compile_for(main, out_idx=0)()[0] == 7 * 2**28


def test_the_largest_of_some_bare_exponents(compile_for):
    @T.prim_func
    def main(A: T.Tensor((4, 32), "float8_e8m0fnu"), Out: T.Tensor((4,), "float8_e8m0fnu")):
        with T.Kernel(1, threads=32):
            a, peak = T.alloc_fragment((4, 32), "float8_e8m0fnu"), T.alloc_fragment(4, "float8_e8m0fnu")
            T.copy(A, a)
            T.reduce_max(a, peak, dim=1)
            T.copy(peak, Out)

    a = 2.0 ** np.random.default_rng(0).integers(-40, 0, (4, 32))
    out = np.ones(4, "float8_e8m0fnu")
    compile_for(main)(a.astype("float8_e8m0fnu"), out)
    np.testing.assert_array_equal(out.astype("float64"), a.max(axis=1))


def test_casts_of_casts_are_not_read_as_a_declaration(compile_for):
    @T.prim_func
    def main(A: T.Tensor((32,), "int32"), Out: T.Tensor((2, 32), "int32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared(32, "int32")
            T.copy(A, tile)
            for i in T.Parallel(32):
                Out[0, i] = (T.cast(T.cast(tile[i], "uint32"), "int32") & 7) * 3
                Out[1, i] = tile[(tile[i] + i // 32) % 8]

    a = np.arange(-16, 16, dtype="int32")
    np.testing.assert_array_equal(compile_for(main, out_idx=-1)(a), [(a & 7) * 3, a[a % 8]])


@pytest.mark.parametrize("dtype", ["int32", "int64", "int8", "uint32"])
def test_a_constant_infinity_is_the_end_of_an_integer_type(compile_for, dtype):
    @T.prim_func
    def main(Out: T.Tensor((2, 4), dtype)):
        with T.Kernel(1, threads=32):
            T.fill(Out[0, :], T.infinity("float32"))
            T.fill(Out[1, :], -T.infinity("float16"))

    assert compile_for(main, out_idx=0)().tolist() == [[np.iinfo(dtype).max] * 4, [np.iinfo(dtype).min] * 4]
