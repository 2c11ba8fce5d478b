"""Advice for what people bring along from NumPy and PyTorch."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np

from tegula.language import _math
from tegula.language._errors import WrongType, error
from tegula.language._values import Buffer, Expr

_SPELLINGS = {
    "absolute": "abs",
    "arccos": "acos",
    "arcsin": "asin",
    "arctan": "atan",
    "arctan2": "atan2",
    "clip": "clamp",
    "fabs": "abs",
    "maximum": "max",
    "minimum": "min",
    "power": "pow",
    "rint": "round",
    "where": "if_then_else",
}


def _is_unknown(value: object) -> bool:
    if not isinstance(value, Expr):
        return isinstance(value, Buffer)
    return value._known() is None and value._node().real is None


def check_index(owner: object, index: Any) -> None:
    parts = index if isinstance(index, tuple) else (index,)
    if any(map(_is_unknown, parts)) and hasattr(type(owner), "__dlpack__"):
        raise error(
            f"an array on the host cannot be indexed by {next(filter(_is_unknown, parts))!r}, a run-time value",
            "pass the array to the kernel as a parameter, annotated with T.Tensor(shape, dtype)",
        )


def _library_of(function: Any) -> str | None:
    name = str(getattr(function, "__name__", ""))
    libraries = math, np, sys.modules.get("torch")
    return next((each.__name__ for each in libraries if each and vars(each).get(name) is function), None)


def checked(function: Any) -> Any:
    """`function`, which says what to write instead if it is a library's own for one of the language's."""
    library = _library_of(function)
    name = library and _SPELLINGS.get(function.__name__, function.__name__)
    if name not in _math.__all__:
        return function

    def call(*arguments: Any, **keywords: Any) -> Any:
        for value in filter(_is_unknown, arguments):
            advice = f"write T.{name}" + (" on its elements, in a T.Parallel loop" if isinstance(value, Buffer) else "")
            problem = f"{library}.{function.__name__} runs on the host, where {value!r} has no value"
            raise error(problem, advice, kind=WrongType)
        return function(*arguments, **keywords)

    return call
