"""The values outside a function that its trace depends on."""

from __future__ import annotations

import ast
import builtins
import gc
import inspect
import os
import sys
from collections import ChainMap, UserDict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from types import CellType, FunctionType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from tegula.jit._scopes import Names, lookups
from tegula.language._decorators import wrappers
from tegula.language._source import class_of, find_definition, find_lambdas
from tegula.language._state import same

_MISSING = object()
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_TEGULA = os.path.dirname(os.path.dirname(__file__)) + os.sep

_METADATA = ("shape", "dtype", "ndim", "device")
_CONTAINERS = (dict, list, UserDict, ChainMap, MappingProxyType)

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


def _is_slot(owner: object, name: str) -> bool:
    """Whether the attribute is one of its `__slots__`, or a namedtuple's field."""
    members = next((vars(kind) for kind in type(owner).__mro__ if name in vars(kind)), None)
    if members is None or "__slots__" not in members:
        return False
    is_field = issubclass(type(owner), tuple) and name in members.get("_fields", ())
    return is_field or type(members[name]) is MemberDescriptorType


def _slot(owner: object, name: str) -> object:
    try:
        return object.__getattribute__(owner, name)
    except AttributeError:  # not assigned yet
        return _MISSING


def _item(owner: Any, key: Any) -> object:
    """What a tuple or one of the `_CONTAINERS` stores under a key, found without running a subclass's code."""
    kind = type(owner)
    if issubclass(kind, dict):
        return dict.get(owner, key, _MISSING)
    if issubclass(kind, (list, tuple)):
        try:
            return list.__getitem__(owner, key) if issubclass(kind, list) else tuple.__getitem__(owner, key)
        except (IndexError, TypeError):
            return _MISSING
    if kind is MappingProxyType:  # It may show any mapping, which only the collector gives away.
        return _item(gc.get_referents(owner)[0], key)
    if issubclass(kind, UserDict):
        return _item(_attributes(owner).get("data"), key)
    if issubclass(kind, ChainMap):
        for layer in owner.maps:
            if (value := _item(layer, key)) is not _MISSING:
                return value
    return _MISSING


def _key(node: ast.expr) -> object:
    """The value of a subscript that is written out, such as `"rows"`, `-1` or `0, 1`."""
    try:
        hash(key := ast.literal_eval(node))
    except (ValueError, TypeError):
        return _MISSING
    return key


def _description(read: _Reader, name: str) -> object:
    return _MISSING if (array := read()) is _MISSING else str(getattr(array, name, None))


def _is_installed(file: str) -> bool:
    """Whether it is a library's, which nobody edits while it runs."""
    return file.startswith((_STANDARD_LIBRARY, _TEGULA)) or "site-packages" in file or "dist-packages" in file


def _positional(function: FunctionType) -> tuple[str, ...]:
    return function.__code__.co_varnames[: function.__code__.co_argcount]


def _defaults(function: FunctionType) -> _Values:
    pairs = zip(reversed(_positional(function)), reversed(function.__defaults__ or ()), strict=False)
    return dict(pairs) | (function.__kwdefaults__ or {})


def _classes(value: object) -> list[type]:
    """The user's classes in which its attributes are looked for."""
    kinds = value.__mro__ if issubclass(type(value), type) else type(value).__mro__  # type: ignore[attr-defined]
    files = (_attributes(sys.modules.get(kind.__module__)).get("__file__") or "" for kind in kinds)
    own = (kind for kind, file in zip(kinds, files, strict=True) if not _is_installed(str(file)))
    return [kind for kind in own if kind.__module__ != "builtins"]


class Surroundings:
    """The globals and closure values that a function names, with those of the user's macros and functions among them.

    It follows `name.attribute`, `name["key"]` and `name[0]`. Other changes inside an object are not seen. What those
    functions assign themselves, such as a count of traces, is left out: each trace would outdate itself.
    """

    def __init__(
        self, func: Callable[..., Any], arguments: _Values | None = None, known: Surroundings | None = None
    ) -> None:
        """`func` may be under decorators. What is `known` already is not watched again."""
        self._func = func
        self._function: FunctionType = inspect.unwrap(func)
        self._watched: dict[tuple[int, object], tuple[_Reader, object]] = {}
        self._assigned: set[tuple[int, object]] = {*known._watched} if known else set()
        self._visited: dict[tuple[int, int], object] = {}
        self._described: dict[ast.AST, str] = {}
        """The expressions of which only such an attribute is read. A new array may take their place."""
        arguments = arguments or {}
        self._visit(self._function, arguments)
        for wrapper in wrappers(func):
            self._enter(wrapper)
            if arguments and isinstance(wrapper, FunctionType):  # It may have its own names for them.
                pairs = zip(_positional(wrapper), _positional(self._function), strict=False)
                self._visit(wrapper, {**arguments, **{own: arguments.get(name, _MISSING) for own, name in pairs}})
        for value in arguments.values():
            self._enter(value)
        self._readings = [reading for place, reading in self._watched.items() if place not in self._assigned]

    def of_arguments(self, arguments: _Values) -> Surroundings | None:
        """What compile-time arguments add, if anything: their attributes, and what their functions name."""
        if all(value is None or isinstance(value, (int, float, str)) for value in arguments.values()):
            return None
        added = Surroundings(self._func, arguments, self)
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
            self._visit(value, {} if instance is _MISSING else dict.fromkeys(_positional(value)[:1], instance))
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
        arguments = {**_defaults(function), **arguments}
        for definition in filter(None, found):
            nodes = list(lookups(definition, class_of(function)))
            attributes = (node for node, _ in nodes if isinstance(node, ast.Attribute))
            self._described |= {node.value: node.attr for node in attributes if node.attr in _METADATA}
            for node, names in nodes:
                self._enter(self._follow(node, names, function, arguments))

    def _follow(self, node: ast.AST, names: Names, function: FunctionType, arguments: _Values) -> object:
        """The value of an expression that only looks something up, which is watched from now on."""
        if isinstance(node, ast.Name):
            name = names.mangled(node.id)
            if node.id in names.own:  # An inner function's parameter is often given the argument of the same name.
                default = names.own[node.id]
                value = self._follow(*default, function, arguments) if default else _MISSING
                return arguments.get(name, _MISSING) if value is _MISSING else value
            if name in function.__code__.co_freevars and function.__closure__:
                cell = function.__closure__[function.__code__.co_freevars.index(name)]
                return self._watch(node, cell, None, partial(_contents, cell))
            if name in function.__globals__ or not hasattr(builtins, name):
                return self._entry(node, function.__globals__, name)
        elif isinstance(node, ast.Attribute):
            owner = self._follow(node.value, names, function, arguments)
            if isinstance(owner, ModuleType) and _is_installed(vars(owner).get("__file__") or _STANDARD_LIBRARY):
                return _MISSING
            return self._attribute(node, owner, names.mangled(node.attr))
        elif isinstance(node, ast.Subscript) and (key := _key(node.slice)) is not _MISSING:
            owner = self._follow(node.value, names, function, arguments)
            if issubclass(type(owner), tuple):  # Its items stay, so they cost no check.
                return _item(owner, key)
            if issubclass(type(owner), _CONTAINERS):
                read = partial(owner.get, key, _MISSING) if isinstance(owner, dict) else partial(_item, owner, key)
                return self._watch(node, owner, (_item, key), read)  # Not the place of an attribute of that name.
        elif isinstance(node, ast.Call):  # A class stands for its new instance.
            called = self._follow(node.func, names, function, arguments)
            return called if issubclass(type(called), type) else _MISSING
        return _MISSING

    def _attribute(self, node: ast.Attribute, owner: object, name: str) -> object:
        """Watches the object and its classes, as far as the one that has the attribute."""
        if _is_slot(owner, name):
            return self._watch(node, owner, name, partial(_slot, owner, name))
        holders = [owner, *_classes(owner)]
        place = next((place for place, holder in enumerate(holders) if name in _attributes(holder)), None)
        if place is None or type(_attributes(holders[place])[name]) is cached_property:
            return _MISSING
        for holder in holders[: place + 1]:
            value = self._entry(node, _attributes(holder), name, holder)
        for holder in holders[1:]:  # Its bases' too, for super().
            self._enter(vars(holder).get(name, _MISSING), owner)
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
