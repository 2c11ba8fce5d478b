"""The values outside a function that its trace depends on."""

from __future__ import annotations

import ast
import builtins
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from tegula.language._source import find_definition, find_lambdas
from tegula.language._state import same

_MISSING = object()
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_TEGULA = os.path.dirname(__file__) + os.sep

_METADATA = ("shape", "dtype", "ndim", "device")

_Reader = Callable[[], object]
_Values = Mapping[str, object]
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


def _description(read: _Reader, name: str) -> object:
    return _MISSING if (array := read()) is _MISSING else str(getattr(array, name, None))


def _is_installed(file: str) -> bool:
    """Whether it is a library's, which nobody edits while it runs."""
    return file.startswith((_STANDARD_LIBRARY, _TEGULA)) or "site-packages" in file or "dist-packages" in file


def _bound_names(nodes: list[ast.AST]) -> set[str]:
    names = {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
    names |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    return names | {node.name for node in nodes if isinstance(node, ast.FunctionDef)}


def _outer_names(nodes: list[ast.AST]) -> set[str]:
    return {name for node in nodes if isinstance(node, (ast.Global, ast.Nonlocal)) for name in node.names}


def _classes(value: object) -> list[type]:
    """The user's classes in which its attributes are looked for."""
    kinds = value.__mro__ if issubclass(type(value), type) else type(value).__mro__  # type: ignore[attr-defined]
    files = (_attributes(sys.modules.get(kind.__module__)).get("__file__") or "" for kind in kinds)
    own = (kind for kind, file in zip(kinds, files, strict=True) if not _is_installed(str(file)))
    return [kind for kind in own if kind.__module__ != "builtins"]


class Surroundings:
    """The globals and closure values that a function names, with those of the user's macros and functions among them.

    It follows `name.attribute` and `name["key"]`. Other changes inside an object are not seen. What those functions
    assign themselves, such as a count of traces, is left out: each trace would outdate itself.
    """

    def __init__(
        self, function: FunctionType, arguments: _Values | None = None, known: Surroundings | None = None
    ) -> None:
        """What is `known` already is not watched again."""
        self._function = function
        self._watched: dict[tuple[int, object], tuple[_Reader, object]] = {}
        self._assigned: set[tuple[int, object]] = {*known._watched} if known else set()
        self._visited: dict[tuple[int, int], object] = {}
        self._described: dict[ast.AST, str] = {}
        """The expressions of which only such an attribute is read. A new array may take their place."""
        self._visit(function, arguments or {})
        for value in (arguments or {}).values():
            self._enter(value)
        self._readings = [reading for place, reading in self._watched.items() if place not in self._assigned]

    def of_arguments(self, arguments: _Values) -> Surroundings | None:
        """What compile-time arguments add, if anything: their attributes, and what their functions name."""
        if all(value is None or isinstance(value, (int, float, str)) for value in arguments.values()):
            return None
        added = Surroundings(self._function, arguments, self)
        return added if added._readings else None

    def have_changed(self) -> bool:
        """A deleted name is no change, since the function could not be traced again."""
        for read, value in self._readings:
            if (now := read()) is not value and now is not _MISSING and not same(now, value):
                return True
        return False

    def settle(self) -> None:
        """Comes after a trace, so that what the trace itself changed does not outdate it."""
        self._readings = [(read, read()) for read, _ in self._readings]

    def _enter(self, value: Any, instance: object = _MISSING) -> None:
        """Visits the functions that may run when `value` is used, as an attribute of `instance` if there is one."""
        kind = type(value)
        if value is _MISSING or kind in (int, float, str) or (id(value), id(instance)) in self._visited:
            return
        self._visited[id(value), id(instance)] = value
        if kind is FunctionType:
            self._visit(
                value, dict.fromkeys(value.__code__.co_varnames[: min(1, value.__code__.co_argcount)], instance)
            )
        elif kind is MethodType:
            self._enter(value.__func__, value.__self__)
        elif kind in (staticmethod, classmethod):
            self._enter(value.__func__, instance if kind is classmethod else _MISSING)
        elif kind is property:
            self._enter(value.fget, instance)
        elif kind is partial:
            self._enter((value.func, *value.args, *value.keywords.values()))
        elif kind in (tuple, list, dict):
            for item in filter(callable, list(value.values() if kind is dict else value)):
                self._enter(item)
        else:
            for owner in _classes(value):
                self._enter(vars(owner).get("__call__", _MISSING), value)
                if issubclass(kind, type):
                    self._enter(vars(owner).get("__init__", _MISSING))
        self._enter(_attributes(value).get("__wrapped__", _MISSING), instance)  # Macros, jit functions and decorators.

    def _visit(self, function: FunctionType, arguments: _Values) -> None:
        file = function.__code__.co_filename
        if file != self._function.__code__.co_filename and _is_installed(file):
            return
        is_lambda = function.__code__.co_name == "<lambda>"
        found: Sequence[Any] = find_lambdas(function) if is_lambda else [find_definition(function)]
        for definition in filter(None, found):
            parts = definition.args, *([definition.body] if is_lambda else definition.body)
            nodes = [node for part in parts for node in ast.walk(part)]
            own = {name: arguments.get(name, _MISSING) for name in _bound_names(nodes) - _outer_names(nodes)}
            self._described |= {n.value: n.attr for n in nodes if isinstance(n, ast.Attribute) and n.attr in _METADATA}
            for node in nodes:
                self._enter(self._follow(node, function, own))

    def _follow(self, node: ast.AST, function: FunctionType, own: _Values) -> object:
        """The value of an expression that only looks something up, which is watched from now on."""
        if isinstance(node, ast.Name):
            if node.id in own:
                return own[node.id]
            if node.id in function.__code__.co_freevars and function.__closure__:
                cell = function.__closure__[function.__code__.co_freevars.index(node.id)]
                return self._watch(node, cell, None, partial(_contents, cell))
            if node.id in function.__globals__ or not hasattr(builtins, node.id):
                return self._entry(node, function.__globals__, node.id)
        elif isinstance(node, ast.Attribute):
            owner = self._follow(node.value, function, own)
            if isinstance(owner, ModuleType) and _is_installed(vars(owner).get("__file__") or _STANDARD_LIBRARY):
                return _MISSING
            return self._attribute(node, owner)
        elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
            owner = self._follow(node.value, function, own)
            if isinstance(owner, dict):
                return self._entry(node, owner, node.slice.value)
        elif isinstance(node, ast.Call):  # A class stands for its new instance.
            called = self._follow(node.func, function, own)
            return called if issubclass(type(called), type) else _MISSING
        return _MISSING

    def _attribute(self, node: ast.Attribute, owner: object) -> object:
        """Watches the object and its classes, as far as the one that has the attribute."""
        holders = [owner, *_classes(owner)]
        place = next((place for place, holder in enumerate(holders) if node.attr in _attributes(holder)), None)
        if place is None or type(_attributes(holders[place])[node.attr]) is cached_property:
            return _MISSING
        for holder in holders[: place + 1]:
            value = self._entry(node, _attributes(holder), node.attr, holder)
        for holder in holders[1:]:  # Its bases' too, for super().
            self._enter(vars(holder).get(node.attr, _MISSING), owner)
        return value

    def _entry(self, node: _Lookup, entries: Mapping[Any, object], key: object, owner: object = None) -> object:
        return self._watch(node, entries if owner is None else owner, key, partial(entries.get, key, _MISSING))

    def _watch(self, node: _Lookup, owner: object, key: object, read: _Reader) -> object:
        if not isinstance(node.ctx, ast.Load):
            self._assigned.add((id(owner), key))
        value = read()
        if (name := self._described.get(node)) and hasattr(type(value), "__dlpack__"):
            key, read = (key, name), partial(_description, read, name)
        self._watched.setdefault((id(owner), key), (read, read()))
        return value
