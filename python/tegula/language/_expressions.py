"""TVM's spellings of operators as calls, and scalar functions that are made of others."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Mapping
from typing import Any

from tegula.language import _math
from tegula.language._dtype import DType
from tegula.language._errors import core, error, shown, unsupported
from tegula.language._memory import Var
from tegula.language._values import Expr, converted, node

# fmt: off
__all__ = [
    "EQ",
    "GE",
    "GT",
    "LE",
    "LT",
    "NE",
    "Add",
    "Div",
    "FloatImm",
    "FloorDiv",
    "FloorMod",
    "IntImm",
    "Let",
    "Max",
    "Min",
    "Mod",
    "Mul",
    "StringImm",
    "Sub",
    "boolean",
    "call_intrin",
    "fabs",
    "fast_rcp",
    "fma",
    "fmul",
    "ignore_loop_partition",
    "isnullptr",
    "likely",
    "nextafter",
    "tvm_thread_invariant",
]
# fmt: on


def _node_of(operation: Callable[[Any, Any], Any], meaning: str) -> Callable[..., Any]:
    def function(a: Any, b: Any, span: None = None) -> Any:
        return operation(a, b)

    function.__doc__ = meaning
    return function


def _is_float(value: Any) -> bool:
    return "float" in node(value).type


Add, Sub = _node_of(operator.add, "`a + b`."), _node_of(operator.sub, "`a - b`.")
Mul = _node_of(operator.mul, "`a * b`.")
Div = _node_of(lambda a, b: a / b if _is_float(a) or _is_float(b) else _math.truncdiv(a, b), "C's `a / b`.")
Mod = _node_of(lambda a, b: (_math.fmod if _is_float(a) or _is_float(b) else _math.truncmod)(a, b), "C's `a % b`.")
FloorDiv, FloorMod = _node_of(_math.floordiv, "`a // b`."), _node_of(_math.floormod, "`a % b`.")
Min, Max = _node_of(_math.min, "T.min."), _node_of(_math.max, "T.max.")
EQ, NE = _node_of(operator.eq, "`a == b`."), _node_of(operator.ne, "`a != b`.")
LT, LE = _node_of(operator.lt, "`a < b`."), _node_of(operator.le, "`a <= b`.")
GT, GE = _node_of(operator.gt, "`a > b`."), _node_of(operator.ge, "`a >= b`.")
fabs = _math.abs
StringImm = str


class _Constants(type):
    """Makes a class whose call gives a constant, and of which every such constant is an instance."""

    field: str

    def __call__(cls, dtype: Any, value: Any, span: None = None) -> Expr:
        return converted(value, dtype)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Expr) and getattr(value._node(), cls.field) is not None


class IntImm(metaclass=_Constants):
    """`T.IntImm(dtype, value)`: an integer constant, whose `.value` is a Python int."""

    field = "constant"


class FloatImm(metaclass=_Constants):
    """`T.FloatImm(dtype, value)`: a float constant, whose `.value` is a Python float."""

    field = "real"


def Let(expr: Any, where: Mapping[Any, Any]) -> Expr:
    """`expr`, with each T.Var among the keys of `where` replaced by its value."""
    result = node(expr)
    for variable, value in where.items():
        if not isinstance(variable, Var):
            raise error(f"T.Let binds a T.Var, not {shown(variable)}")
        result = core.substitute(result, node(variable), node(converted(value, node(variable).type)))
    return Expr(result)


def call_intrin(dtype: Any, func_name: Any, *args: Any, span: None = None) -> Any:
    """Calls the function of T that a name such as "tirx.exp" stands for, and converts its result."""
    name = str(func_name).rpartition(".")[2]
    function = vars(sys.modules["tegula.language"]).get(name)
    if not callable(function):
        raise unsupported(f"T.call_intrin knows no {shown(func_name)}", "use T.call_extern with source of your own")
    result = function(*args)
    return converted(result, dtype) if isinstance(result, (Expr, int)) and dtype not in ("handle", "void") else result


def boolean(expr: Any) -> Expr:
    """T.bool."""
    return converted(expr, "bool")


def likely(cond: Any, span: None = None) -> Any:
    """`cond` itself."""
    return cond


tvm_thread_invariant = ignore_loop_partition = likely


def isnullptr(x: Any, span: None = None) -> Any:
    """Whether an address is 0."""
    return x == 0


def fma(x: Any, y: Any, z: Any) -> Expr:
    """`x * y + z`, rounded once."""
    return _math.ieee_fmaf(x, y, z)


def fmul(x: Any, y: Any) -> Expr:
    """`x * y`, never fused with an addition."""
    return _math.ieee_mul(x, y)


def fast_rcp(x: Any) -> Any:
    """`1 / x`, which may be approximate."""
    return 1 / Expr(node(x))


def nextafter(x1: Any, x2: Any) -> Expr:
    """The float of `x1`'s type that is next to it in the direction of `x2`."""
    start = Expr(node(x1))
    if start.dtype not in ("float16", "bfloat16", "float32", "float64"):
        raise error(f"T.nextafter takes a float of 16 bits or more, but {start!r} is a {start.dtype}")
    goal, word = converted(x2, start.dtype), DType(f"uint{start.dtype.bits}")
    bits, one = _math.reinterpret(start, word), word(1)
    outward = _math.if_then_else((goal > start) == (start > 0), bits + one, bits - one)
    # The least magnitude, with the sign of the goal.
    first = _math.reinterpret(goal, word) & word(1 << (start.dtype.bits - 1)) | one
    moved = _math.reinterpret(_math.if_then_else(start == 0, first, outward), start.dtype)
    stays = _math.isnan(start) | _math.isnan(goal)
    return _math.if_then_else(stays, start + goal, _math.if_then_else(start == goal, goal, moved))  # type: ignore[no-any-return]
