"""Traces the user's score and mask functions, and writes them into a kernel.

They run at each call, on stand-ins, so that what they capture is never stale. The result is a text, which names the
kernel and can pass through PyTorch's operators. It lists steps, each an operation and the numbers of earlier steps:

    lambda b, h, q, k: q >= k      =>      score;batch;head;query;key;ge 3 4
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tegula.language as T
from tegula._core import Error, UnsupportedError
from tegula.interop._arrays import is_torch
from tegula.ops._views import records_gradients
from tegula.ops.programs.masks import MOST_TABLES

_ARGUMENTS = ("score", "batch", "head", "query", "key")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_TESTS = ("lt", "le", "gt", "ge", "eq", "ne")
_SPELLINGS = {
    "subtract": "sub",
    "multiply": "mul",
    "div": "truediv",
    "divide": "truediv",
    "floor_divide": "floordiv",
    "remainder": "mod",
    "absolute": "abs",
    "min": "minimum",
    "max": "maximum",
    "bitwise_not": "invert",
    **{f"bitwise_{name}": name for name in ("and", "or", "xor")},
}
_CASTS = {"bool": "bool", "int32": "int", "int64": "long", "float32": "float", "float64": "float"}


def _real(x: Any) -> Any:
    return T.float32(x)


def _tanh(x: Any) -> Any:
    """Its error is small beside 1, which is what matters in a score."""
    return 1 - 2 / (T.exp2(_real(x) * (2 / math.log(2))) + 1)


def _power(x: Any, y: Any) -> Any:
    return math.prod([x] * y) if isinstance(y, int) and 0 < y <= 4 else T.pow(_real(x), _real(y))


_Function = Callable[..., Any]
# Each function, and for each operand its derivative, from the result and the operands. Those left out are 0.
_FUNCTIONS: dict[str, tuple[_Function, ...]] = {
    **{name: (getattr(operator, f"__{name}__"),) for name in (*_ARITHMETIC, *_TESTS, "invert")},
    "add": (operator.add, lambda *_: 1, lambda *_: 1),
    "sub": (operator.sub, lambda *_: 1, lambda *_: -1),
    "mul": (operator.mul, lambda _, x, y: y, lambda _, x, y: x),
    "truediv": (lambda x, y: _real(x) / y, lambda _, x, y: 1 / _real(y), lambda z, x, y: -z / y),
    "mod": (operator.mod, lambda *_: 1, lambda z, x, y: (z - x) / y),
    "pow": (_power, lambda _, x, y: y * _power(x, y - 1), lambda z, x, y: z * T.log(_real(x))),
    "neg": (operator.neg, lambda *_: -1),
    "abs": (T.abs, lambda _, x: _real(x > 0) - _real(x < 0)),
    "exp": (T.exp, lambda z, x: z),
    "exp2": (T.exp2, lambda z, x: z * math.log(2)),
    "log": (T.log, lambda _, x: 1 / x),
    "log2": (T.log2, lambda _, x: math.log2(math.e) / x),
    "log1p": (T.log1p, lambda _, x: 1 / (1 + x)),
    "sqrt": (T.sqrt, lambda z, x: 0.5 / z),
    "rsqrt": (T.rsqrt, lambda z, x: -0.5 * z / x),
    "tanh": (_tanh, lambda z, x: 1 - z * z),
    "sigmoid": (lambda x: 1 / (1 + T.exp(-_real(x))), lambda z, x: z * (1 - z)),
    "relu": (lambda x: T.max(x, 0), lambda _, x: _real(x > 0)),
    "floor": (T.floor,),
    "minimum": (T.min, lambda _, x, y: _real(x <= y), lambda _, x, y: _real(x > y)),
    "maximum": (T.max, lambda _, x, y: _real(x >= y), lambda _, x, y: _real(x < y)),
    "where": (lambda test, x, y: T.where(test, x, y),),
    "logical_not": (lambda x: x == 0,),
    "logical_and": (lambda x, y: (x != 0) & (y != 0),),
    "logical_or": (lambda x, y: (x != 0) | (y != 0),),
    "logical_xor": (lambda x, y: (x != 0) != (y != 0),),
    "float": (_real, lambda *_: 1),
    "int": (T.int32,),
    "long": (T.int64,),
    "bool": (lambda x: x != 0,),
}


class _Trace:
    def __init__(self, tables: list[Any]) -> None:
        self.tables, self.steps = tables, list(_ARGUMENTS)

    def add(self, step: str) -> _Value:
        self.steps.append(step)
        return _Value(self, len(self.steps) - 1)

    def lift(self, value: Any) -> _Value:
        if isinstance(value, _Value):
            return value
        if isinstance(value, (bool, int, float)):
            return self.add(
                f"#{'bool' if isinstance(value, bool) else 'int' if isinstance(value, int) else 'float'} {value}"
            )
        if is_torch(value) or isinstance(value, _Slice):
            return self.lift(self.load(value, ()) if is_torch(value) else value.refuse())
        if getattr(value, "shape", None) == ():
            return self.lift(value.item())
        raise Error(f"a score or mask function computes with numbers, but got {value!r}")

    def apply(self, name: str, *operands: Any, **keywords: Any) -> Any:
        name = name.strip("_")
        if name == "getitem":
            return self.load(operands[0], operands[1] if isinstance(operands[1], tuple) else (operands[1],))
        if name in ("clamp", "clip"):
            given = dict(zip(("input", "min", "max"), operands, strict=False), **keywords)
            x, low, high = given["input"], given.get("min"), given.get("max")
            x = x if low is None else self.apply("maximum", x, low)
            return x if high is None else self.apply("minimum", x, high)
        name = _SPELLINGS.get(name, name)
        if name not in _FUNCTIONS or keywords:
            raise UnsupportedError(
                f"a score or mask function cannot use `{name}`{' with keywords' if keywords else ''}"
            )
        return self.add(" ".join([name, *[str(self.lift(operand).number) for operand in operands]]))

    def load(self, table: Any, indices: tuple[Any, ...]) -> Any:
        if len(indices) != table.ndim:
            return _Slice(self, table, indices)
        if records_gradients((table,)):
            raise UnsupportedError("a tensor that a score or mask function reads gets no gradient, so detach() it")
        places = [place for place, known in enumerate(self.tables) if known is table]
        if not places:
            if len(self.tables) == MOST_TABLES:
                raise UnsupportedError(f"the score and mask functions may read at most {MOST_TABLES} tensors")
            places.append(len(self.tables))
            self.tables.append(table)
        return self.add(" ".join([f"@{places[0]}", *[str(self.lift(index).number) for index in indices or (0,)]]))


class _Slice:
    """A tensor with some of its indices."""

    def __init__(self, trace: _Trace, table: Any, indices: tuple[Any, ...]) -> None:
        self.trace, self.table, self.indices = trace, table, indices

    def __getitem__(self, more: Any) -> Any:
        return self.trace.load(self.table, self.indices + (more if isinstance(more, tuple) else (more,)))

    def refuse(self) -> Any:
        raise Error(f"a score or mask function gives {len(self.indices)} indices to a tensor of {self.table.ndim} axes")


def _torch_name(function: Any) -> str:
    return str(function.__name__)


# torch.compile cannot read the name of every function, but with this mark it calls the one above as it is.
_torch_name._dynamo_marked_constant = True  # type: ignore[attr-defined]


class _Value:
    """Stands for a number that only the kernel knows."""

    def __init__(self, trace: _Trace, number: int) -> None:
        self.trace, self.number = trace, number

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, operands: Any = (), keywords: Any = None) -> Any:
        flat = [one for operand in operands for one in (operand if isinstance(operand, tuple) else (operand,))]
        trace = next(one.trace for one in flat if isinstance(one, _Value))
        return trace.apply(_torch_name(function), *operands, **(keywords or {}))

    def __array_ufunc__(self, function: Any, _method: str, *operands: Any, **keywords: Any) -> Any:
        return self.trace.apply(function.__name__, *operands, **keywords)

    def __array_function__(self, function: Any, _types: Any, operands: Any, keywords: Any) -> Any:
        return self.trace.apply(function.__name__, *operands, **keywords)

    def __bool__(self) -> bool:
        raise Error("a score or mask function cannot branch on its arguments\n  hint: use &, |, ~ and torch.where")

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise UnsupportedError("a score or mask function can index only PyTorch's tensors")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *operands, **keywords: self.trace.apply(name, self, *operands, **keywords)

    def to(self, dtype: Any) -> Any:
        if isinstance(dtype, str) or type(dtype).__name__ == "device":
            return self
        if (name := str(dtype).removeprefix("torch.")) not in _CASTS:
            raise UnsupportedError(f"a score or mask function cannot convert to {dtype}, only to {', '.join(_CASTS)}")
        return self.trace.apply(_CASTS[name], self)

    # FlexAttention's `and_masks` and `or_masks` start from these.
    def new_ones(self, _shape: Any, dtype: Any = None) -> Any:
        return self.trace.lift(True)

    def new_zeros(self, _shape: Any, dtype: Any = None) -> Any:
        return self.trace.lift(False)


def _method(name: str, reflected: bool = False) -> _Function:
    return lambda self, *other: self.trace.apply(name, *((*other, self) if reflected else (self, *other)))


for _name in (*_ARITHMETIC, *_TESTS, "neg", "abs", "invert"):
    setattr(_Value, f"__{_name}__", _method(_name))
for _name in _ARITHMETIC:
    setattr(_Value, f"__r{_name}__", _method(_name, reflected=True))


def trace(score_mod: _Function | None, mask_mod: _Function | None) -> tuple[str, str, list[Any]]:
    """The text of each function, empty if there is none, and the tensors that they read, filled up with None."""
    tables: list[Any] = []
    texts = []
    for name, function, first in [("score_mod", score_mod, 0), ("mask_mod", mask_mod, 1)]:
        if function is None:
            texts.append("")
            continue
        if not callable(function):
            raise Error(
                f"`{name}` must be a function of ({', '.join(_ARGUMENTS[first:])}), but got {type(function).__name__}"
            )
        record = _Trace(tables)
        result = function(*[_Value(record, number) for number in range(first, len(_ARGUMENTS))])
        record.apply("bool" if first else "float", result)
        texts.append(";".join(record.steps))
    return texts[0], texts[1], tables + [None] * (MOST_TABLES - len(tables))


@dataclass(frozen=True)
class Formula:
    """A traced function, in the forms that a `Sight` takes."""

    text: str

    def uses(self, argument: str) -> bool:
        number = str(_ARGUMENTS.index(argument))
        return any(number in step.split()[1:] for step in self.text.split(";") if not step.startswith("#"))


class Score(Formula):
    def __call__(self, tables: list[Any], *arguments: Any) -> tuple[Any, Any]:
        return _evaluate(self.text, tables, arguments)


class Mask(Formula):
    def __call__(self, tables: list[Any], *arguments: Any) -> Any:
        return _evaluate(self.text, tables, (0.0, *arguments))[0]


def _evaluate(text: str, tables: list[Any], arguments: tuple[Any, ...]) -> tuple[Any, Any]:
    """The value in the kernel that is being traced, and its derivative by the score."""
    values: list[Any] = [arguments[0], *map(T.int32, arguments[1:])]
    slopes: dict[int, Any] = {0: 1.0}  # Of the steps that depend on the score.
    for step in text.split(";")[len(_ARGUMENTS) :]:
        name, *words = step.split()
        if name.startswith("#"):
            values.append(
                T.bool(words[0] == "True") if name == "#bool" else (int if name == "#int" else float)(words[0])
            )
            continue
        numbers = list(map(int, words))
        operands = [values[number] for number in numbers]
        if name.startswith("@"):
            values.append(_read(tables[int(name[1:])], numbers, operands))
            continue
        function, *derivatives = _FUNCTIONS[name]
        result = function(*operands)
        terms = [
            derivative(result, *operands) * slopes[number]
            for derivative, number in zip(derivatives, numbers, strict=False)
            if number in slopes
        ]
        if name == "where":  # The side that is not chosen may be infinite.
            terms = [T.where(operands[0], *(slopes.get(number, 0.0) for number in numbers[1:]))]
        if terms:
            slopes[len(values)] = sum(terms[1:], terms[0])
        values.append(result)
    return values[-1], slopes.get(len(values) - 1, 0.0)


def _read(table: Any, numbers: list[int], indices: list[Any]) -> Any:
    """A negative index counts from the end. The function's own arguments are never negative."""
    element = table[
        tuple(
            index if number < len(_ARGUMENTS) else T.where(index < 0, index + extent, index)
            for number, index, extent in zip(numbers, indices, table.shape, strict=True)
        )
    ]
    return _real(element) if "float" in table.dtype else element
