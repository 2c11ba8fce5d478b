"""Scalar functions. On Python integers, the integer ones give Python integers."""

from __future__ import annotations

import builtins
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tegula.language._dtype import DType
from tegula.language._errors import annotated, core, error, one_of, unsupported
from tegula.language._values import Expr, Op, converted, is_vector, node, nodes, operated
from tegula.language._vectors import on_lanes, with_same_bits

# fmt: off
__all__ = [
    "And",
    "Cast",
    "Not",
    "Or",
    "Select",
    "__cos",
    "__exp",
    "__exp10",
    "__ffs",
    "__fns",
    "__ldg",
    "__log",
    "__log2",
    "__log10",
    "__sin",
    "__tan",
    "abs",
    "acos",
    "acosh",
    "align_up",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "bitwise_and",
    "bitwise_not",
    "bitwise_or",
    "bitwise_xor",
    "cast",
    "cdiv",
    "ceil",
    "ceildiv",
    "clamp",
    "clamp_symmetric",
    "clz",
    "copysign",
    "cos",
    "cosh",
    "erf",
    "exp",
    "exp2",
    "exp10",
    "floor",
    "floordiv",
    "floormod",
    "fmod",
    "hypot",
    "ieee_add",
    "ieee_fdiv",
    "ieee_fmaf",
    "ieee_frcp",
    "ieee_frsqrt",
    "ieee_fsqrt",
    "ieee_mul",
    "ieee_sub",
    "if_then_else",
    "index_to_coordinates",
    "infinity",
    "isfinite",
    "isinf",
    "isnan",
    "ldexp",
    "log",
    "log1p",
    "log2",
    "log10",
    "max",
    "max_value",
    "min",
    "min_value",
    "nearbyint",
    "popcount",
    "pow",
    "reinterpret",
    "round",
    "rsqrt",
    "shift_left",
    "shift_right",
    "sigmoid",
    "sin",
    "sinh",
    "sqrt",
    "tan",
    "tanh",
    "trunc",
    "truncdiv",
    "truncmod",
    "where",
]
# fmt: on


def _is_python_integer(value: object) -> bool:
    return isinstance(value, (int, np.integer))


def _binary(op: Any, on_integers: Callable[[Any, Any], Any], doc: str = "") -> Callable[[Any, Any], Any]:
    def function(a: Any, b: Any, *, dtype: object = None) -> Any:
        if is_vector(a) or is_vector(b):
            return on_lanes(function, a, b, packed={Op.Min: "min", Op.Max: "max"}.get(op, ""))
        if _is_python_integer(a) and _is_python_integer(b):
            try:
                return on_integers(a, b)
            except (ZeroDivisionError, ValueError):
                pass  # the builder words the error
        return operated(op, a, b)

    function.__doc__ = doc
    return function


def _toward_zero(a: int, b: int) -> int:
    return a // b if (a < 0) == (b < 0) else -(-a // b)


floordiv = _binary(Op.FloorDivide, operator.floordiv, "`a // b`, which rounds down.")
floormod = _binary(Op.FloorModulo, operator.mod, "`a % b`, which has the sign of `b`.")
truncdiv = _binary(Op.TruncDivide, _toward_zero, "The quotient rounded toward zero.")
truncmod = _binary(Op.TruncModulo, lambda a, b: a - _toward_zero(a, b) * b, "The remainder with the sign of `a`.")
bitwise_and = _binary(Op.BitAnd, operator.and_, "`a & b`.")
bitwise_or = _binary(Op.BitOr, operator.or_, "`a | b`.")
bitwise_xor = _binary(Op.BitXor, operator.xor, "`a ^ b`.")
shift_left = _binary(Op.ShiftLeft, operator.lshift, "`a << b`.")
shift_right = _binary(Op.ShiftRight, operator.rshift, "`a >> b`, which keeps a signed type's sign.")
And = _binary(Op.And, lambda a, b: bool(a and b), "Whether both are true.")
Or = _binary(Op.Or, lambda a, b: bool(a or b), "Whether either is true.")
_minimum = _binary(Op.Min, builtins.min)
_maximum = _binary(Op.Max, builtins.max)


def min(a: Any, b: Any, *others: Any) -> Any:
    """The least operand. NaN is skipped."""
    return functools.reduce(_minimum, (b, *others), a)


def max(a: Any, b: Any, *others: Any) -> Any:
    """The greatest operand. NaN is skipped."""
    return functools.reduce(_maximum, (b, *others), a)


def clamp(x: Any, min_val: Any, max_val: Any) -> Any:
    """`x` held between the two bounds."""
    return min(max(x, min_val), max_val)


def ceildiv(a: Any, b: Any) -> Any:
    """`(a + b - 1) // b`: the quotient rounded up, for a positive `b`."""
    a, b = (value if _is_python_integer(value) else Expr(node(value)) for value in (a, b))
    return floordiv(a + b - 1, b)


cdiv = ceildiv


def align_up(x: Any, y: Any) -> Any:
    """The least multiple of `y` that is at least `x`."""
    return ceildiv(x, y) * y


def Not(x: Any) -> Any:
    """Logical negation."""
    return not x if _is_python_integer(x) else Expr(core.unary(Op.Not, node(x)))


def bitwise_not(x: Any) -> Any:
    """`~x`, which on a bool is its negation."""
    if isinstance(x, bool):
        return not x
    return ~x if _is_python_integer(x) else ~Expr(node(x))


def abs(x: Any) -> Any:
    """The absolute value."""
    return builtins.abs(x if _is_python_integer(x) or is_vector(x) else Expr(node(x)))


def if_then_else(cond: Any, t: Any, f: Any, *, dtype: object = None) -> Any:
    """`t` if `cond` holds, else `f`, promoted to one type. Only the chosen one is evaluated."""
    if all(map(_is_python_integer, (cond, t, f))):
        return t if cond else f
    if any(map(is_vector, (cond, t, f))):
        return on_lanes(if_then_else, cond, t, f)
    return Expr(core.choose(node(cond), node(t), node(f)))


def Select(condition: Any, true_value: Any, false_value: Any) -> Any:
    """T.if_then_else."""
    return if_then_else(condition, true_value, false_value)


def where(condition: Any, x: Any, y: Any) -> Any:
    """T.if_then_else."""
    return if_then_else(condition, x, y)


# The bits of fraction, and the least normal number unless it is float32's.
_FLOAT_GRIDS = {
    "bfloat16": (7, 0.0),
    "float16": (10, 2.0**-14),
    "float8_e4m3": (3, 2.0**-6),
    "float8_e4m3fn": (3, 2.0**-6),
    "float8_e4m3fnuz": (3, 2.0**-7),
    "float8_e5m2": (2, 2.0**-14),
    "float8_e5m2fnuz": (2, 2.0**-15),
    "float4_e2m1fn": (1, 1.0),
}


def _rounded_at_random(value: Any, random_bits: Any, *, target: DType, saturates: bool) -> Expr:
    """Adds random bits below the last place, and cuts them off. Subnormals are first lifted into the lowest binade."""
    fraction_bits, least_normal = _FLOAT_GRIDS[target]
    dropped = 23 - fraction_bits
    value = converted(value, "float32")
    size = abs(value)
    lift = if_then_else(size < least_normal, least_normal, 0.0) if least_normal else 0.0
    bits = reinterpret(size + lift, "uint32") + (converted(random_bits, "uint32") & (1 << dropped) - 1)
    size = reinterpret(bits >> dropped << dropped, "float32") - lift
    if saturates:
        size = _minimum(size, converted(max_value(target), "float32"))
    return converted(if_then_else(isnan(value), value, copysign(size, value)), target)


def cast(value: Any, dtype: Any, round: str = "", sat: bool = True, rbits: Any = None) -> Expr:
    """Converts: to the nearest even float, toward zero to an integer, and wrapping between integers.

    With `round="rn"`, a tfloat32 keeps only its own 10 bits of fraction. With `round="rs"`, a float of at most 16 bits
    is rounded away from zero with a chance that grows with its remainder, as the low bits of `rbits` decide.
    """
    target = DType(dtype)
    if (round == "rs") != (rbits is not None):
        raise error('T.cast takes round="rs" and `rbits` together, or neither')
    is_random = round == "rs" and target._element in _FLOAT_GRIDS
    if not is_random and (round not in ("", "rn") or (round and "float" not in target)):
        raise unsupported(f"T.cast to {target} has no rounding {round!r}", "round the value before the cast")
    if not sat and target.bits <= 8 and "float" in target:
        raise unsupported(f"T.cast to {target} always saturates", "leave `sat` out")
    if is_random:
        each = functools.partial(_rounded_at_random, target=target._element, saturates=sat)
        return converted(on_lanes(each, value, rbits), target) if is_vector(value) else each(value, rbits)
    result = converted(value, target)
    if not round or target != "tfloat32":
        return result
    bits, highest = reinterpret(result, "uint32"), (2 - 2**-10) * 2.0**127
    nearest = reinterpret((bits + 0xFFF + (bits >> 13 & 1)) >> 13 << 13, target)
    return converted(if_then_else(isnan(result), result, clamp(nearest, -highest, highest) if sat else nearest), target)


def Cast(dtype: Any, value: Any, annotations: object = None) -> Expr:
    """T.cast, with the type first. `annotations` may hold its keywords."""
    return cast(value, dtype, *annotated(annotations, round="", sat=True, rbits=None))


def reinterpret(value: Any, dtype: Any) -> Expr:
    """The same bits as another type of that width. The arguments may come in either order."""
    if isinstance(value, str):
        value, dtype = dtype, value
    if is_vector(value) or DType(dtype).lanes > 1:
        return with_same_bits(value, DType(dtype))
    if isinstance(value, Expr) and value._stands_for and DType(dtype).bits < 32:
        value = converted(value, value._stands_for)
    return Expr(core.same_bits(node(value), DType(dtype)._code))


def infinity(dtype: Any) -> Expr:
    """Positive infinity, in a float type that has it."""
    return Expr(core.limit(DType(dtype)._code, core.Limit.Infinity))


def max_value(dtype: Any) -> Expr:
    """The highest finite value."""
    return Expr(core.limit(DType(dtype)._code, core.Limit.Highest))


def min_value(dtype: Any) -> Expr:
    """The lowest finite value."""
    return Expr(core.limit(DType(dtype)._code, core.Limit.Lowest))


def index_to_coordinates(index: Any, shape: Sequence[Any]) -> list[Any]:
    """The coordinates of a row-major position."""
    coordinates = []
    for extent in reversed(shape):
        coordinates.append(floormod(index, extent))
        index = floordiv(index, extent)
    return coordinates[::-1]


# The functions that C's <math.h> lacks.
_MEANINGS = {
    "exp10": "`10 ** x`.",
    "rsqrt": "`1 / sqrt(x)`.",
    "sigmoid": "`1 / (1 + exp(-x))`.",
    "popcount": "The number of set bits of an integer.",
    "clz": "The number of leading zero bits of an integer.",
    "ieee_frsqrt": "`1 / sqrt(x)`, computed in float64 and then rounded.",
}


def _function(name: str, count: int = 1) -> Callable[..., Expr]:
    def function(*operands: Any, dtype: object = None) -> Expr:
        if len(operands) != count:
            raise error(f"T.{name} takes {count} {'operand' if count == 1 else 'operands'}, not {len(operands)}")
        if any(map(is_vector, operands)):
            return on_lanes(function, *operands)
        return Expr(core.function(name, nodes(operands)))

    function.__name__ = function.__qualname__ = name
    usual = f"A fast approximation of T.{name[2:]}." if name.startswith("__") else f"C's `{name}`, on scalars."
    function.__doc__ = _MEANINGS.get(name, usual)
    return function


exp, exp2, exp10 = map(_function, ["exp", "exp2", "exp10"])
log, log2, log10, log1p = map(_function, ["log", "log2", "log10", "log1p"])
sqrt, rsqrt, sigmoid, erf = map(_function, ["sqrt", "rsqrt", "sigmoid", "erf"])
sin, cos, tan, asin, acos, atan = map(_function, ["sin", "cos", "tan", "asin", "acos", "atan"])
sinh, cosh, tanh, asinh, acosh, atanh = map(_function, ["sinh", "cosh", "tanh", "asinh", "acosh", "atanh"])
floor, ceil, trunc, nearbyint = map(_function, ["floor", "ceil", "trunc", "nearbyint"])
isnan, isinf, isfinite, popcount, clz = map(_function, ["isnan", "isinf", "isfinite", "popcount", "clz"])
pow, fmod, copysign = (_function(name, 2) for name in ["pow", "fmod", "copysign"])
atan2, hypot, ldexp = (_function(name, 2) for name in ["atan2", "hypot", "ldexp"])
__exp, __exp10, __log, __log2, __log10 = map(_function, ["__exp", "__exp10", "__log", "__log2", "__log10"])
__sin, __cos, __tan, ieee_frsqrt = map(_function, ["__sin", "__cos", "__tan", "ieee_frsqrt"])


def round(x: Any, rounding_mode: str | None = "ties-to-even") -> Expr:
    """The nearest whole number; of two, the even one, or with "ties-away-from-zero" the larger."""
    x = Expr(node(x))
    mode = one_of(rounding_mode or "ties-to-even", "rounding_mode", ("ties-to-even", "ties-away-from-zero"))
    if mode == "ties-to-even" or "float" not in x.dtype:
        return nearbyint(x)
    wide = x if x.dtype.bits >= 32 else x.astype("float32")
    size = abs(wide)
    return copysign(floor(size) + (size - floor(size) >= 0.5), wide).astype(x.dtype)


def clamp_symmetric(x: Any, limit: Any) -> Expr:
    """`x` held between `-limit` and `limit`. NaN in either gives NaN."""
    x = Expr(node(x))
    limit = converted(limit, x.dtype)
    return converted(if_then_else(Or(isnan(x), isnan(limit)), x + limit, copysign(min(abs(x), limit), x)), x.dtype)


def __ffs(value: Any) -> Expr:
    """The place of the lowest set bit, counted from 1, or 0 if there is none."""
    bits = converted(value, "uint64" if Expr(node(value)).dtype.bits == 64 else "uint32")
    return converted(bits.dtype.bits - clz(bits & -bits), "int32")


def __fns(mask: Any, base: Any, offset: Any) -> Expr:
    """The place of the `offset`-th set bit from `base` up, or for a negative one down. All ones if there is none."""
    mask, base, offset = converted(mask, "uint32"), converted(base, "int32"), converted(offset, "int32")
    ones = converted(0xFFFFFFFF, "uint32")
    below = converted(popcount(mask & ~(ones << base)), "int32")
    is_set = converted(mask >> base & 1, "int32")
    rank = if_then_else(offset > 0, below + offset - 1, below + offset + is_set - (offset == 0))
    place = sum(converted(popcount(mask & ones >> shift), "int32") <= rank for shift in range(32))
    return converted(if_then_else((rank < 0) | (place == 32) | ((offset == 0) & (is_set == 0)), -1, place), "uint32")


def __ldg(load_or_buf: Any, index: Any = None) -> Expr:
    """The element's value. Tegula itself finds the tensors that a kernel only reads."""
    value = load_or_buf if index is None else load_or_buf[index]
    return +value if is_vector(value) else Expr(node(value))


def _exact(name: str, rounding_mode: str, *operands: Any) -> Expr:
    modes = ("rn", "rz", "ru", "rd")
    return Expr(core.function(name, nodes([*operands, modes.index(one_of(rounding_mode, "rounding_mode", modes))])))


def ieee_add(x: Any, y: Any, rounding_mode: str = "rn") -> Expr:
    """`x + y`, exactly rounded and never fused."""
    return _exact("ieee_add", rounding_mode, x, y)


def ieee_sub(x: Any, y: Any, rounding_mode: str = "rn") -> Expr:
    """`x - y`, exactly rounded and never fused."""
    return _exact("ieee_sub", rounding_mode, x, y)


def ieee_mul(x: Any, y: Any, rounding_mode: str = "rn") -> Expr:
    """`x * y`, exactly rounded and never fused."""
    return _exact("ieee_mul", rounding_mode, x, y)


def ieee_fdiv(x: Any, y: Any, rounding_mode: str = "rn") -> Expr:
    """`x / y`, exactly rounded."""
    return _exact("ieee_fdiv", rounding_mode, x, y)


def ieee_fmaf(x: Any, y: Any, z: Any, rounding_mode: str = "rn") -> Expr:
    """`x * y + z`, rounded once."""
    return _exact("ieee_fmaf", rounding_mode, x, y, z)


def ieee_frcp(x: Any, rounding_mode: str = "rn") -> Expr:
    """`1 / x`, exactly rounded."""
    return _exact("ieee_fdiv", rounding_mode, 1, x)


def ieee_fsqrt(x: Any, rounding_mode: str = "rn") -> Expr:
    """The square root, exactly rounded."""
    return _exact("ieee_fsqrt", rounding_mode, x)
