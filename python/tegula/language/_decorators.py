"""Runs the decorators under T.macro, T.prim_func or an eager jit around the traced body.

A wrapper calls the function as Python compiled it, which cannot be traced. So a copy of the wrapper runs instead, whose
closure holds the traced body in that function's place.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

from tegula._immutable import Immutable
from tegula.language._errors import error
from tegula.language._source import closure_values, place_of

_Callable = Callable[..., Any]
_TRANSPARENT = (Immutable, staticmethod, type(functools.lru_cache(len)))


def wrappers(func: Any) -> list[Any]:
    """Those around a plain function that may change what a call of it does, outermost first."""
    found = []
    while hasattr(func, "__wrapped__"):
        if not isinstance(func, _TRANSPARENT):
            found.append(func)
        func = func.__wrapped__
    return found


def _holds(holder: object, wanted: object) -> bool:
    """Whether it is a function with `wanted` in its closure, or in that of a function there."""
    seen: set[FunctionType] = set()
    waiting = [holder]
    while waiting:
        if isinstance(function := waiting.pop(), FunctionType) and function not in seen:
            seen.add(function)
            waiting += (values := closure_values(function).values())
            if any(value is wanted for value in values):
                return True
    return False


def _redirected(function: FunctionType, wrapped: object, copies: dict[int, _Callable]) -> _Callable:
    """A copy that reaches what `copies` has for `wrapped`. It shares its attributes and its other cells."""
    values = closure_values(function)
    leading = {name: value for name, value in values.items() if value is wrapped or _holds(value, wrapped)}
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    cells |= {name: CellType() for name in leading}
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, tuple(cells.values()))
    copies[id(function)] = functools.update_wrapper(copy, function)
    copy.__kwdefaults__, copy.__dict__ = function.__kwdefaults__, function.__dict__
    for name, value in leading.items():
        cells[name].cell_contents = copies.get(id(value)) or _redirected(value, wrapped, copies)
    return copy


def decorated(func: _Callable, body: _Callable) -> _Callable | None:
    """`body` in place of the plain function in `func`, or None if there is no wrapper to run."""
    function = inspect.unwrap(func)

    @functools.wraps(function)
    def traced(*arguments: Any, **keywords: Any) -> Any:
        return body(*arguments, **keywords)

    outermost: _Callable = traced
    for wrapper in reversed(wrappers(func)):
        if not _holds(wrapper, wrapper.__wrapped__):
            name = wrapper.__code__.co_name if isinstance(wrapper, FunctionType) else type(wrapper).__name__
            raise error(
                f"the wrapper `{name}` around `{function.__name__}` cannot be run round its traced body",
                "write it as an inner function that calls the decorator's parameter, under functools.wraps; a macro "
                "can also go under the decorator instead of over it",
                where=place_of(function),
            )
        outermost = _redirected(wrapper, wrapper.__wrapped__, {id(wrapper.__wrapped__): outermost})
    if outermost is traced:
        return None

    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            inspect.signature(outermost, follow_wrapped=False).bind(*arguments, **keywords)
        except TypeError:  # The wrapper lacks the function's names or defaults, so it is given everything by position.
            bound = inspect.signature(function).bind(*arguments, **keywords)
            bound.apply_defaults()
            arguments, keywords = bound.args, bound.kwargs
        return outermost(*arguments, **keywords)

    return call
