"""The values outside a function that its trace depends on."""

from __future__ import annotations

import ast
import builtins
import os
from collections.abc import Callable, Mapping
from functools import partial
from types import CellType, FunctionType, ModuleType
from typing import Any

from tegula.language._source import find_definition

_MISSING = object()
_MOST_WRAPPERS = 8
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_TEGULA = os.path.dirname(__file__) + os.sep

_Reader = Callable[[], object]
_Lookup = ast.Name | ast.Attribute | ast.Subscript


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return _MISSING


def _attributes(value: object) -> Mapping[str, object]:
    """Its own, found without running any of its code."""
    try:
        return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def _is_installed(file: str) -> bool:
    """Whether it is a library's, which nobody edits while it runs."""
    return file.startswith((_STANDARD_LIBRARY, _TEGULA)) or "site-packages" in file or "dist-packages" in file


def _bound_names(nodes: list[ast.AST]) -> set[str]:
    names = {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
    names |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    return names | {node.name for node in nodes if isinstance(node, ast.FunctionDef)}


def _outer_names(nodes: list[ast.AST]) -> set[str]:
    return {name for node in nodes if isinstance(node, (ast.Global, ast.Nonlocal)) for name in node.names}


class Surroundings:
    """The globals and closure values that a function names, with those of the user's macros and functions among them.

    It follows `name.attribute` and `name["key"]`. Other changes inside an object are not seen. What those functions
    assign themselves, such as a count of traces, is left out: each trace would outdate itself.
    """

    def __init__(self, function: FunctionType) -> None:
        self._file = function.__code__.co_filename
        self._watched: dict[tuple[int, object], tuple[_Reader, object]] = {}
        self._assigned: set[tuple[int, object]] = set()
        self._visited: set[FunctionType] = set()
        self._visit(function)
        self._readings = [reading for place, reading in self._watched.items() if place not in self._assigned]

    def have_changed(self) -> bool:
        """A deleted name is no change, since the function could not be traced again."""
        for read, value in self._readings:
            if (now := read()) is not value and now is not _MISSING:
                return True
        return False

    def _visit(self, function: FunctionType) -> None:
        file = function.__code__.co_filename
        if function in self._visited or (file != self._file and _is_installed(file)):
            return
        self._visited.add(function)
        if (definition := find_definition(function)) is None:
            return
        nodes = [node for part in (definition.args, *definition.body) for node in ast.walk(part)]
        own = _bound_names(nodes) - _outer_names(nodes)
        for node in nodes:
            value = self._follow(node, function, own)
            for _ in range(_MOST_WRAPPERS):  # Macros, jit functions and decorators.
                if value is _MISSING:
                    break
                if isinstance(value, FunctionType):
                    self._visit(value)
                value = _attributes(value).get("__wrapped__", _MISSING)

    def _follow(self, node: ast.AST, function: FunctionType, own: set[str]) -> object:
        """The value of an expression that only looks something up, which is watched from now on."""
        if isinstance(node, ast.Name) and node.id not in own:
            if node.id in function.__code__.co_freevars and function.__closure__:
                cell = function.__closure__[function.__code__.co_freevars.index(node.id)]
                return self._watch(node, cell, None, partial(_contents, cell))
            if node.id in function.__globals__ or not hasattr(builtins, node.id):
                return self._entry(node, function.__globals__, node.id)
        elif isinstance(node, ast.Attribute):
            owner = self._follow(node.value, function, own)
            if isinstance(owner, ModuleType) and _is_installed(vars(owner).get("__file__") or _STANDARD_LIBRARY):
                return _MISSING
            if node.attr in _attributes(owner):
                return self._entry(node, _attributes(owner), node.attr, owner)
        elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
            owner = self._follow(node.value, function, own)
            if isinstance(owner, dict):
                return self._entry(node, owner, node.slice.value)
        return _MISSING

    def _entry(self, node: _Lookup, entries: Mapping[Any, object], key: object, owner: object = None) -> object:
        return self._watch(node, entries if owner is None else owner, key, partial(entries.get, key, _MISSING))

    def _watch(self, node: _Lookup, owner: object, key: object, read: _Reader) -> object:
        if not isinstance(node.ctx, ast.Load):
            self._assigned.add((id(owner), key))
        return self._watched.setdefault((id(owner), key), (read, read()))[1]
