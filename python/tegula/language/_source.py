"""Finds a function's source, and the values that its annotations name."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import sys
import warnings
from collections.abc import Callable, Iterable
from types import CodeType, FrameType, FunctionType
from typing import Any

from tegula.language._errors import error, shown


def plain_function(function: Callable[..., Any], decorator: str) -> FunctionType:
    """The function under any decorators."""
    inner = inspect.unwrap(function) if callable(function) else function
    if not isinstance(inner, FunctionType):
        raise error(f"{decorator} takes a Python function, not {shown(function)}")
    return inner


def place_of(function: FunctionType) -> str:
    return f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}"


@functools.lru_cache(maxsize=32)
def _definitions(text: str) -> dict[tuple[str, int], ast.FunctionDef]:
    """The functions of a file, by name and first line."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python gave them when it first read the file
            tree = ast.parse(text.removeprefix("\ufeff"))
    except (SyntaxError, ValueError):
        return {}
    found = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    return {(node.name, (node.decorator_list[0] if node.decorator_list else node).lineno): node for node in found}


def find_definition(function: FunctionType) -> ast.FunctionDef | None:
    code = function.__code__
    linecache.checkcache(code.co_filename)
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    return _definitions(text).get((code.co_name, code.co_firstlineno))


def definition_of(function: FunctionType) -> ast.FunctionDef:
    definition = find_definition(function)
    if definition is None:
        raise error(
            f"Python has no source for `{function.__name__}`, or its file has changed, so it cannot be traced",
            "write it with `def` in a file or a notebook cell, not in `python -c`, exec() or the plain prompt",
            where=place_of(function),
        )
    return definition


def _encloses(outer: CodeType, inner: CodeType) -> bool:
    if outer.co_filename != inner.co_filename:
        return False
    return any(isinstance(part, CodeType) and (part == inner or _encloses(part, inner)) for part in outer.co_consts)


def enclosing_values(function: FunctionType, names: Iterable[str]) -> dict[str, Any]:
    """The values of these names in the running functions that `function` is written in.

    An annotation that Python keeps as text leaves no trace in the closure.
    """
    wanted = set(names) - set(function.__code__.co_freevars)
    values: dict[str, Any] = {}
    frame: FrameType | None = sys._getframe()
    while frame is not None and wanted:
        if frame.f_locals is not frame.f_globals and _encloses(frame.f_code, function.__code__):
            found = {name: value for name, value in frame.f_locals.items() if name in wanted}
            values.update(found)
            wanted -= found.keys()
        frame = frame.f_back
    return values


def closure_values(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    return values
