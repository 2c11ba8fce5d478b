"""Traces the user's score and mask functions, and writes them into a kernel.

They run at each call, on stand-ins, so that what they capture is never stale. The result is a text, which names the
kernel and can pass through PyTorch's operators. It lists steps, each an operation and the numbers of earlier steps:

    lambda b, h, q, k: q >= k      =>      score;batch;head;query;key;ge 3 4

Each operation means what PyTorch's does on tensors, where the positions are int64. Any other call is refused.
"""

from __future__ import annotations

import math
import operator
import sys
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
_UNARY = (
    *("neg", "abs", "invert", "logical_not", "floor", "relu", "tanh", "sigmoid", "sqrt", "rsqrt"),
    *("exp", "exp2", "log", "log2", "log1p", "bool", "int", "long", "float", "double"),
)
_BINARY = (*_ARITHMETIC, *_TESTS, "minimum", "maximum", "logical_and", "logical_or", "logical_xor")
_OPERANDS = {**dict.fromkeys(_UNARY, 1), **dict.fromkeys(_BINARY, 2), "where": 3}  # Of what the user may call.
_SPELLINGS = {
    "subtract": "sub",
    "multiply": "mul",
    "div": "truediv",
    "divide": "truediv",
    "floor_divide": "floordiv",
    "remainder": "mod",
    "absolute": "abs",
    "clip": "clamp",
    "min": "minimum",
    "max": "maximum",
    "bitwise_not": "invert",
    **{f"bitwise_{name}": name for name in ("and", "or", "xor")},
}
_BOUNDS = {"min": 0, "a_min": 0, "max": 1, "a_max": 1}
_CASTS = {"bool": "bool", "int32": "int", "int64": "long", "float32": "float", "float64": "double"}
_WHERE_METHOD = "Tensor.where"  # Its test comes second.
_MOST_SOFT_CAP = 100


def _dtype(x: Any) -> str:
    """A Python number has none, and takes that of the other operand."""
    return str(getattr(x, "dtype", ""))


def _is_real(x: Any) -> bool:
    return isinstance(x, float) or "float" in _dtype(x)


def _real(x: Any) -> Any:
    return x if _dtype(x) == "float64" else T.float32(x)


def _rough_tanh(x: Any) -> Any:
    """Its error is small beside 1, which is enough under a low soft cap."""
    return 1 - 2 / (T.exp2(_real(x) * (2 / math.log(2))) + 1)


def _tanh(x: Any) -> Any:
    x = _real(x)
    return T.where(T.abs(x) < 0.125, x * (1 + x * x * (x * x * (2 / 15) - 1 / 3)), _rough_tanh(x))


def _power(x: Any, y: Any) -> Any:
    if not _is_real(x) and not _is_real(y) and not (isinstance(y, int) and y < 0):
        return _integer_power(T.int64(x), y)
    x = _real(x)
    if not _dtype(y) and y in range(-4, 5):
        product = math.prod([x] * abs(int(y)), start=T.float32(1))
        return 1 / product if y < 0 else product
    if not _dtype(y) and y % 1 > 0:
        return T.pow(x, y)
    # Under fast math T.pow is an exponential of a logarithm, which has no value for these.
    size = T.where(y == 0, 1.0, T.pow(T.abs(x), _real(y)))
    return T.where(x < 0, T.where(y % 2 == 0, size, T.where(y % 2 == 1, -size, math.nan)), size)


def _integer_power(x: Any, y: Any) -> Any:
    if isinstance(y, int) and y < 64:
        return T.pow(x, y)
    product = math.prod(T.where((y >> bit) & 1 != 0, T.pow(x, 1 << bit), 1) for bit in range(6))
    return T.where((T.abs(x) == 1) | ((y >= 0) & (y < 64)), product, 0)


def _chosen(is_second: Any, x: Any, y: Any) -> Any:
    """Unlike T.min and T.max, it keeps a NaN."""
    return T.where(is_second | T.isnan(y) if _is_real(y) else is_second, y, x)


def _share(is_chosen: Any, x: Any, y: Any) -> Any:
    return T.where(x == y, 0.5, _real(is_chosen))


_Function = Callable[..., Any]
# Each function, and for each operand its derivative, from the result and the operands. Those left out are 0.
_FUNCTIONS: dict[str, tuple[_Function, ...]] = {
    **{name: (getattr(operator, f"__{name}__"),) for name in (*_ARITHMETIC, *_TESTS, "invert")},
    "add": (operator.add, lambda *_: 1, lambda *_: 1),
    "sub": (operator.sub, lambda *_: 1, lambda *_: -1),
    "mul": (operator.mul, lambda _, x, y: y, lambda _, x, y: x),
    "truediv": (lambda x, y: _real(x) / y, lambda _, x, y: 1 / _real(y), lambda z, x, y: -z / y),
    "mod": (operator.mod, lambda *_: 1, lambda z, x, y: (z - x) / y),
    "pow": (
        _power,
        lambda _, x, y: T.where(y == 0, 0.0, y * _power(x, y - 1)),
        lambda z, x, y: T.where(x == 0, 0.0, z * T.log(_real(x))),
    ),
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
    "rough_tanh": (_rough_tanh, lambda z, x: 1 - z * z),
    "sigmoid": (lambda x: 1 / (1 + T.exp(-_real(x))), lambda z, x: z * (1 - z)),
    "relu": (lambda x: _chosen(x < 0, x, 0), lambda _, x: _real(x > 0)),
    "floor": (lambda x: T.floor(x) if _is_real(x) else x,),
    "minimum": (
        lambda x, y: _chosen(y < x, x, y),
        lambda _, x, y: _share(x < y, x, y),
        lambda _, x, y: _share(y < x, x, y),
    ),
    "maximum": (
        lambda x, y: _chosen(y > x, x, y),
        lambda _, x, y: _share(x > y, x, y),
        lambda _, x, y: _share(y > x, x, y),
    ),
    "at_most": (lambda x, y: _chosen(y < x, x, y), lambda _, x, y: _real(x <= y), lambda _, x, y: _real(x > y)),
    "at_least": (lambda x, y: _chosen(y > x, x, y), lambda _, x, y: _real(x >= y), lambda _, x, y: _real(x < y)),
    "where": (lambda test, x, y: T.where(test, x, y),),
    "logical_not": (lambda x: x == 0,),
    "logical_and": (lambda x, y: (x != 0) & (y != 0),),
    "logical_or": (lambda x, y: (x != 0) | (y != 0),),
    "logical_xor": (lambda x, y: (x != 0) != (y != 0),),
    "float": (T.float32, lambda *_: 1),
    "double": (T.float64, lambda *_: 1),
    "int": (T.int32,),
    "long": (T.int64,),
    "bool": (lambda x: x != 0,),
    "like": (lambda x, model: T.cast(x, model.dtype),),
}


def _refusal(what: str, hint: str = "") -> UnsupportedError:
    return UnsupportedError(f"a score or mask function cannot use {what}" + (f"\n  hint: {hint}" if hint else ""))


def _checked_name(name: str) -> str:
    """The name in `_OPERANDS` of what PyTorch or NumPy calls `name`, or else "clamp"."""
    known = _SPELLINGS.get(name, name)
    if known not in _OPERANDS and known != "clamp":
        raise _refusal(f"`{name}`", "return a new value, and change nothing in place" if name.endswith("_") else "")
    return known


class _Trace:
    def __init__(self, tables: list[Any]) -> None:
        self.tables, self.steps = tables, list(_ARGUMENTS)

    def add(self, step: str) -> _Value:
        self.steps.append(step)
        return _Value(self, len(self.steps) - 1)

    def step(self, name: str, *operands: Any) -> _Value:
        return self.add(" ".join([name, *[str(self.lift(operand).number) for operand in operands]]))

    def lift(self, value: Any) -> _Value:
        if isinstance(value, _Value):
            if value.trace is not self:
                raise _refusal("a value that it kept from another function or call")
            return value
        for kind in (bool, int, float):
            if isinstance(value, kind):
                return self.add(f"#{kind.__name__} {kind(value)}")
        if is_torch(value) or isinstance(value, _Slice):
            return self.lift(self.load(value, ()) if is_torch(value) else value.refuse())
        if getattr(value, "shape", None) == ():
            return self.lift(value.item())
        raise Error(f"a score or mask function computes with numbers, but got {value!r}")

    def apply(self, name: str, *operands: Any, **keywords: Any) -> Any:
        """Records a call that the user wrote."""
        if name == _WHERE_METHOD:
            name, operands = "where", (*operands[1:2], *operands[:1], *operands[2:])
        known = _checked_name(name)
        if known == "clamp":
            return self.clamp(name, operands, keywords)
        if keywords:
            raise _refusal(f"`{name}` with the keyword `{next(iter(keywords))}`")
        if len(operands) != _OPERANDS[known]:
            raise _refusal(f"`{name}` with {len(operands)} operands, only with {_OPERANDS[known]}")
        if name in ("min", "max") and not isinstance(operands[1], _Value) and not is_torch(operands[1]):
            raise _refusal(f"`{name}` along an axis", "to compare with a number, use clamp")
        return self.step(known, *operands)

    def clamp(self, name: str, operands: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if not 1 <= len(operands) <= 3:
            raise _refusal(f"`{name}` with {len(operands)} operands, only with 1 to 3")
        x, *bounds = (*operands, None, None)[:3]
        for keyword, bound in keywords.items():
            if keyword not in _BOUNDS or bounds[_BOUNDS[keyword]] is not None:
                raise _refusal(f"`{name}` with the keyword `{keyword}`")
            bounds[_BOUNDS[keyword]] = bound
        for step, bound in zip(("at_least", "at_most"), bounds, strict=True):
            x = x if bound is None else self.step(step, x, bound)
        return x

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
        return self.step(f"@{places[0]}", *(indices or (0,)))


class _Slice:
    """A tensor with some of its indices."""

    def __init__(self, trace: _Trace, table: Any, indices: tuple[Any, ...]) -> None:
        self.trace, self.table, self.indices = trace, table, indices

    def __getitem__(self, more: Any) -> Any:
        return self.trace.load(self.table, self.indices + (more if isinstance(more, tuple) else (more,)))

    def refuse(self, *_: Any) -> Any:
        raise Error(f"a score or mask function gives {len(self.indices)} indices to a tensor of {self.table.ndim} axes")

    __eq__ = __ne__ = __bool__ = refuse


def _torch_name(function: Any) -> str:
    name = str(function.__name__)
    if function is sys.modules["torch"].Tensor.where:
        return _WHERE_METHOD
    return name[2:-2] if name.startswith("__") else name


# torch.compile cannot read the name of every function, but with this mark it calls the one above as it is.
_torch_name._dynamo_marked_constant = True  # type: ignore[attr-defined]


class _Value:
    """Stands for a number that only the kernel knows."""

    def __init__(self, trace: _Trace, number: int) -> None:
        self.trace, self.number = trace, number

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, operands: Any = (), keywords: Any = None) -> Any:
        given = [*operands, *(keywords or {}).values()]
        flat = [one for operand in given for one in (operand if isinstance(operand, (tuple, list)) else (operand,))]
        traces, name = [one.trace for one in flat if isinstance(one, _Value)], _torch_name(function)
        if not traces:
            raise _refusal(f"`{name}` on a slice or a nested list")
        if name == "getitem":
            return traces[0].load(operands[0], operands[1] if isinstance(operands[1], tuple) else (operands[1],))
        return traces[0].apply(name, *operands, **(keywords or {}))

    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **keywords: Any) -> Any:
        name = function.__name__ if method == "__call__" else f"{function.__name__}.{method}"
        return self.trace.apply(name, *operands, **keywords)

    def __array_function__(self, function: Any, _types: Any, operands: Any, keywords: Any) -> Any:
        return self.trace.apply(function.__name__, *operands, **keywords)

    def __bool__(self) -> bool:
        raise Error("a score or mask function cannot branch on its arguments\n  hint: use &, |, ~ and torch.where")

    def __hash__(self) -> int:
        raise _refusal("its arguments to look in a set or a dict", "compare with == and |, or index a tensor")

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise UnsupportedError("a score or mask function can index only PyTorch's tensors")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        _checked_name(name)  # Or else `score.is_cuda` would be a function, and so true.
        name = _WHERE_METHOD if name == "where" else name
        return lambda *operands, **keywords: self.trace.apply(name, self, *operands, **keywords)

    def to(self, dtype: Any) -> Any:
        if type(dtype).__name__ == "device" or (isinstance(dtype, str) and dtype.startswith(("cpu", "cuda", "mps"))):
            return self
        if (name := str(dtype).removeprefix("torch.")) not in _CASTS:
            raise UnsupportedError(f"a score or mask function cannot convert to {dtype}, only to {', '.join(_CASTS)}")
        return self.trace.step(_CASTS[name], self)

    # FlexAttention's `and_masks` and `or_masks` start from these.
    def new_ones(self, shape: Any, dtype: Any = None) -> Any:
        return self._new(True, shape, dtype)

    def new_zeros(self, shape: Any, dtype: Any = None) -> Any:
        return self._new(False, shape, dtype)

    def _new(self, value: bool, shape: Any, dtype: Any) -> Any:
        if shape not in ((), [], 1, (1,), [1]):
            raise _refusal(f"a new tensor of shape {shape}")
        return self.trace.step("like", value, self) if dtype is None else self.trace.lift(value).to(dtype)


def _method(name: str, reflected: bool = False) -> _Function:
    return lambda self, *other: self.trace.apply(name, *((*other, self) if reflected else (self, *other)))


def _in_place(name: str) -> _Function:
    """As with a tensor, every name for the value sees the change."""

    def change(self: _Value, other: Any) -> _Value:
        self.number = self.trace.step(name, self, other).number
        return self

    return change


for _name in (*_ARITHMETIC, *_TESTS, "neg", "abs", "invert"):
    setattr(_Value, f"__{_name}__", _method(_name))
for _name in _ARITHMETIC:
    setattr(_Value, f"__r{_name}__", _method(_name, reflected=True))
    setattr(_Value, f"__i{_name}__", _in_place(_name))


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
        record.step("bool" if first else "float", result)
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
    steps = [step.split() for step in text.split(";")]
    values: list[Any] = [arguments[0], *map(T.int32, arguments[1:])]
    slopes: dict[int, Any] = {0: 1.0}  # Of the steps that depend on the score.
    long = set(range(1, len(_ARGUMENTS)))  # The steps that PyTorch has in int64. They are kept narrow while they fit.
    for name, *words in steps[len(_ARGUMENTS) :]:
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
        function, *derivatives = _FUNCTIONS["rough_tanh" if _is_soft_cap(steps, len(values)) else name]
        first = 1 if name == "where" else 0  # The operands from here on decide the type.
        types = {_dtype(x) for x in operands[first:]}
        if name in ("sub", "neg") and types == {"bool"}:
            raise _refusal("`-` on bools", "convert them with .int(), or use ^ and ~")
        is_integer = not any(map(_is_real, operands[first:]))
        is_long = not long.isdisjoint(numbers[first:]) or types in ({""}, {"", "bool"})
        if is_integer and is_long and _may_outgrow(name, operands):
            operands = list(map(T.int64, operands))
        result = function(*operands)
        if _dtype(result).startswith(("int", "uint")) and name not in _CASTS.values():
            if is_long:
                long.add(len(values))
            elif len(types - {""}) == 1:  # The language would widen bools, and bytes that meet a number.
                result = T.cast(result, max(types))
        terms = [
            derivative(result, *operands) * slopes[number]
            for derivative, number in zip(derivatives, numbers, strict=False)
            if number in slopes
        ]
        if name == "where" and any(number in slopes for number in numbers[1:]):  # The side not chosen may be infinite.
            terms = [T.where(operands[0], *(slopes.get(number, 0.0) for number in numbers[1:]))]
        if terms:
            slopes[len(values)] = sum(terms[1:], terms[0])
        values.append(result)
    return values[-1], slopes.get(len(values) - 1, 0.0)


def _may_outgrow(name: str, operands: list[Any]) -> bool:
    """Whether an operation on positions could pass 32 bits."""
    is_large = any((isinstance(x, int) and abs(x) >= 1 << 24) or _dtype(x) == "uint32" for x in operands)
    return name in ("mul", "lshift") or (name in ("add", "sub") and is_large)


def _is_soft_cap(steps: list[list[str]], number: int) -> bool:
    """Whether a step is a tanh that is only multiplied by small numbers."""

    def is_small(step: list[str]) -> bool:
        return step[0] in ("#int", "#float") and abs(float(step[1])) <= _MOST_SOFT_CAP

    uses = [step for step in steps if not step[0].startswith("#") and str(number) in step[1:]]
    return steps[number][0] == "tanh" and all(
        name == "mul" and any(is_small(steps[int(word)]) for word in words) for name, *words in uses
    )


def _read(table: Any, numbers: list[int], indices: list[Any]) -> Any:
    """A negative index counts from the end. The function's own arguments are never negative."""
    if any(_is_real(index) or _dtype(index) == "bool" for index in indices):
        raise _refusal("a float or a bool as an index", "convert it with .long()")
    element = table[
        tuple(
            index if number < len(_ARGUMENTS) else T.where(index < 0, index + extent, index)
            for number, index, extent in zip(numbers, indices, table.shape, strict=True)
        )
    ]
    return _real(element) if "float" in table.dtype else element
