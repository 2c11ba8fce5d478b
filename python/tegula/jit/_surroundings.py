"""The values outside a function that its trace depends on."""

from __future__ import annotations

import ast
import builtins
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from functools import cached_property, partial
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from tegula.jit import _readers
from tegula.jit._readers import MISSING, Reader, attributes, weakly
from tegula.jit._scopes import Names, lookups
from tegula.language._decorators import wrappers
from tegula.language._source import STANDARD_LIBRARY, class_of, find_definition, find_lambdas, is_installed
from tegula.language._state import same

_METADATA = ("shape", "dtype", "ndim", "device")
_GROWING = ("append", "extend", "add", "setdefault")
_MEASURES = (*_METADATA, "size", "stride", "strides", "numel", "dim", "element_size", "is_contiguous")
_CONSUMING = {"float", "int", "bool", "sum", "min", "max", "any", "all", "list", "tuple", "sorted", "zip", "enumerate"}
_MOST_ITEMS = 4096
"""Of the containers that a function does not itself index or look into, since each call compares them."""

_Values = Mapping[str, object]
_Lookup = ast.Name | ast.Attribute | ast.Subscript
_ANY_LOOKUP = ast.Attribute(ast.Name("owner", ast.Load()), "name", ast.Load())


def _key(node: ast.expr) -> object:
    """The value of a subscript that is written out, such as `"rows"`, `-1` or `0, 1`."""
    try:
        hash(key := ast.literal_eval(node))
    except (ValueError, TypeError):
        return MISSING
    return key


def _positional(function: FunctionType) -> tuple[str, ...]:
    return function.__code__.co_varnames[: function.__code__.co_argcount]


def _defaults(function: FunctionType) -> _Values:
    pairs = zip(reversed(_positional(function)), reversed(function.__defaults__ or ()), strict=False)
    return dict(pairs) | (function.__kwdefaults__ or {})


def _classes(value: object) -> list[type]:
    """The user's classes in which its attributes are looked for."""
    kinds = value.__mro__ if issubclass(type(value), type) else type(value).__mro__  # type: ignore[attr-defined]
    files = (attributes(sys.modules.get(kind.__module__)).get("__file__") or "" for kind in kinds)
    own = (kind for kind, file in zip(kinds, files, strict=True) if not is_installed(str(file)))
    return [kind for kind in own if kind.__module__ != "builtins"]


def _is_record(value: object) -> bool:
    """Whether its attributes are the user's to set."""
    if isinstance(value, ModuleType):
        return not is_installed(vars(value).get("__file__") or STANDARD_LIBRARY)
    is_namespace = isinstance(value, SimpleNamespace) or type(value).__module__ == "argparse"
    return is_namespace or is_dataclass(value) or bool(_classes(value))


def _name_of(node: ast.AST) -> str | None:
    return getattr(node, "attr", getattr(node, "id", None))


def _strings(lists: Iterable[Sequence[ast.AST]]) -> Iterator[str]:
    nodes = (node for nodes in lists for node in nodes)
    return (node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))


def _environment_names(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """Those written out in `os.environ["NAME"]`, `os.environ.get("NAME")` or `os.getenv("NAME")`."""
    for node in nodes:
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load) and _name_of(node.value) == "environ":
            yield from _strings([[node.slice]])
        elif isinstance(node, ast.Call):
            owner, name = _name_of(getattr(node.func, "value", node)), _name_of(node.func)
            yield from _strings([node.args[:1]] if name == "getenv" or (owner, name) == ("environ", "get") else [])


def _reflects(node: ast.AST) -> bool:
    """Whether it may read attributes that the source does not name."""
    if not isinstance(node, ast.Call):
        return getattr(node, "attr", None) == "__dict__"
    name = _name_of(node.func)
    is_computed = name == "getattr" and not any(isinstance(each, ast.Constant) for each in node.args[1:2])
    return is_computed or name in ("vars", "asdict", "astuple")


def _kept(value: object) -> Reader:
    """A value to compare with later. One that is compared by identity is not kept alive."""
    if value is None or isinstance(value, (int, float, str, tuple)):
        return lambda: value
    held = weakly(value)
    return lambda: MISSING if (found := held()) is None else found


class Surroundings:
    """The globals and closure values that a function names, with those of the user's macros and functions among them.

    It follows `name.attribute`, `name["key"]` and `name[0]`. A value that is used in any other way escapes: all the
    items of such a container are watched, and those attributes of such an object that any of the functions name. What
    those functions assign themselves, such as a count of traces, is left out: each trace would outdate itself.
    """

    def __init__(
        self, func: Callable[..., Any], arguments: _Values | None = None, known: Surroundings | None = None
    ) -> None:
        """`func` may be under decorators. What is `known` already is not watched again."""
        self._func = func
        self._function: FunctionType = inspect.unwrap(func)
        self._watched: dict[tuple[int, object], Reader] = {}
        self._assigned: set[tuple[int, object]] = {*known._watched} if known else set()
        self._escaped: list[tuple[object, bool]] = []
        """Each with whether a function looks into it on the spot."""
        self._mentioned: set[str] = set()
        """The strings in the functions, and the attributes that they read of what cannot be followed."""
        self._optional: set[str] = set()
        """The attributes that the functions ask about, which may be made later."""
        self._reflects = False
        self._visited: dict[tuple[int, int], object] = {}
        self._described: dict[ast.AST, str] = {}
        """The expressions of which only such an attribute is read. A new array may take their place."""
        arguments = arguments or {}
        self._visit(self._function, arguments)
        for wrapper in wrappers(func):
            self._enter(wrapper)
            if arguments and isinstance(wrapper, FunctionType):  # It may have its own names for them.
                pairs = zip(_positional(wrapper), _positional(self._function), strict=False)
                self._visit(wrapper, {**arguments, **{own: arguments.get(name, MISSING) for own, name in pairs}})
        for value in arguments.values():
            self._enter(value)
        self._watch_escaped()
        if known:  # Arguments must be free to go. Other objects stay, so that their ids mean them to `of_arguments`.
            self._visited.clear()
        self._readings = [(read, _kept(read())) for place, read in self._watched.items() if place not in self._assigned]

    def of_arguments(self, arguments: _Values) -> Surroundings | None:
        """What compile-time arguments add, if anything: their attributes, and what their functions name."""
        if all(value is None or isinstance(value, (int, float, str)) for value in arguments.values()):
            return None
        added = Surroundings(self._func, arguments, self)
        return added if added._readings else None

    def have_changed(self) -> bool:
        """A deleted name is no change, since the function could not be traced again."""
        for read, kept in self._readings:
            now, value = read(), kept()
            if now is not value and now is not MISSING and not same(now, value):
                return True
        return False

    def settle(self) -> None:
        """Comes after a trace, so that what the trace itself changed does not outdate it."""
        self._readings = [(read, _kept(read())) for read, _ in self._readings]

    def _enter(self, value: Any, instance: object = MISSING) -> None:
        """Visits the functions that may run when `value` is used, as an attribute of `instance` if there is one."""
        kind = type(value)
        if value is MISSING or kind in (int, float, str) or (id(value), id(instance)) in self._visited:
            return
        self._visited[id(value), id(instance)] = value
        if kind is FunctionType:
            self._visit(value, {} if instance is MISSING else dict.fromkeys(_positional(value)[:1], instance))
        elif kind is MethodType:
            self._enter(value.__func__, value.__self__)
        elif kind in (staticmethod, classmethod):
            self._enter(value.__func__, instance if kind is classmethod else MISSING)
        elif kind is property:
            self._enter(value.fget, instance)
        elif kind is partial:
            self._enter((value.func, *value.args, *value.keywords.values()))
        elif kind in (tuple, list, dict):
            for item in filter(callable, list(value.values() if kind is dict else value)):
                self._enter(item)
        else:
            for owner in _classes(value):
                self._enter(vars(owner).get("__call__", MISSING), value)
                if issubclass(kind, type):
                    self._enter(vars(owner).get("__init__", MISSING))
        self._enter(attributes(value).get("__wrapped__", MISSING), instance)  # Macros, jit functions and decorators.

    def _visit(self, function: FunctionType, arguments: _Values) -> None:
        file = function.__code__.co_filename
        if file != self._function.__code__.co_filename and is_installed(file):
            return
        is_lambda = function.__code__.co_name == "<lambda>"
        found: Sequence[Any] = find_lambdas(function) if is_lambda else [find_definition(function)]
        arguments = {**_defaults(function), **arguments}
        for definition in filter(None, found):
            nodes = list(lookups(definition, class_of(function)))
            members = (node for node, _ in nodes if isinstance(node, ast.Attribute))
            self._described |= {node.value: node.attr for node in members if node.attr in _METADATA}
            values = {node: self._follow(node, names, function, arguments) for node, names in nodes}
            for value in values.values():
                self._enter(value)
            self._note_escapes(values, Names(class_of(function)))

    def _note_escapes(self, values: Mapping[ast.AST, object], names: Names) -> None:
        """`values` has what each node of one function stands for."""
        parents = {node.value: node for node in values if isinstance(node, (ast.Attribute, ast.Subscript))}
        calls = [node for node in values if isinstance(node, ast.Call)]
        consumed = {each for call in calls if _name_of(call.func) in _CONSUMING for each in call.args}
        self._optional.update(
            _strings(call.args[1:2] for call in calls if _name_of(call.func) in ("getattr", "hasattr"))
        )
        for name in _environment_names(values):
            self._watched[id(os.environ), name] = partial(os.environ.get, name)
        for node, value in values.items():
            self._reflects |= _reflects(node)
            if isinstance(node, ast.Attribute) and value is MISSING:
                self._mentioned.add(names.mangled(node.attr))
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                self._mentioned.add(node.value)
            parent = parents.get(node)  # type: ignore[call-overload]
            member = getattr(parent, "attr", None)
            if parent is not None and (member in _GROWING or not isinstance(parent.ctx, ast.Load)):
                self._assigned.add((id(value), _readers.contents))
            elif value is not MISSING and values.get(parent, MISSING) is MISSING and member not in _MEASURES:
                self._escaped.append((value, parent is not None or node in consumed))

    def _watch_escaped(self) -> None:
        """What is watched may lead to more functions, and so to more values and names."""
        seen: dict[tuple[int, bool], object] = {}
        done: set[tuple[int, str]] = set()
        records: list[object] = []
        room: float = _MOST_ITEMS
        while self._escaped:
            while self._escaped:
                value, is_read = self._escaped.pop()
                if isinstance(value, (int, float, str)) or (id(value), is_read) in seen:
                    continue
                seen[id(value), is_read] = value
                if _is_record(value):
                    records.append(value)
                items = value if isinstance(value, tuple) else ()
                if (found := _readers.contents(value)) and (is_read or found[1] <= room):
                    room -= 0 if is_read else found[1]
                    self._watched.setdefault((id(value), _readers.contents), found[0])
                    items = () if hasattr(value, "__dlpack__") else found[0]()  # type: ignore[assignment]
                self._escaped += [(item, False) for item in items]
            for record in records:
                reflects = self._reflects and not isinstance(record, ModuleType)
                for name in self._mentioned.union(attributes(record) if reflects else ()):
                    if (id(record), name) not in done and not name.startswith("__"):
                        done.add((id(record), name))
                        self._enter(value := self._attribute(_ANY_LOOKUP, record, name))
                        self._escaped.append((value, False))

    def _follow(self, node: ast.AST, names: Names, function: FunctionType, arguments: _Values) -> object:
        """The value of an expression that only looks something up, which is watched from now on."""
        if isinstance(node, ast.Name):
            name = names.mangled(node.id)
            if node.id in names.own:  # An inner function's parameter is often given the argument of the same name.
                default = names.own[node.id]
                value = self._follow(*default, function, arguments) if default else MISSING
                return arguments.get(name, MISSING) if value is MISSING else value
            if name in function.__code__.co_freevars and function.__closure__:
                cell = function.__closure__[function.__code__.co_freevars.index(name)]
                return self._watch(node, cell, None, partial(_readers.cell_contents, cell))
            if name in function.__globals__ or not hasattr(builtins, name):
                return self._watch(node, function.__globals__, name, partial(function.__globals__.get, name, MISSING))
        elif isinstance(node, ast.Attribute):
            owner = self._follow(node.value, names, function, arguments)
            if isinstance(owner, ModuleType) and is_installed(vars(owner).get("__file__") or STANDARD_LIBRARY):
                return MISSING
            return self._attribute(node, owner, names.mangled(node.attr))
        elif isinstance(node, ast.Subscript) and (key := _key(node.slice)) is not MISSING:
            owner = self._follow(node.value, names, function, arguments)
            if issubclass(type(owner), tuple):  # Its items stay, so they cost no check.
                return _readers.item(owner, key)
            if issubclass(type(owner), _readers.CONTAINERS):
                read = (
                    partial(owner.get, key, MISSING) if isinstance(owner, dict) else partial(_readers.item, owner, key)
                )
                return self._watch(
                    node, owner, (_readers.item, key), read
                )  # Not the place of an attribute of that name.
        elif isinstance(node, ast.Call):  # A class stands for its new instance.
            called = self._follow(node.func, names, function, arguments)
            return called if issubclass(type(called), type) else MISSING
        return MISSING

    def _attribute(self, node: ast.Attribute, owner: object, name: str) -> object:
        """Watches the object and its classes, as far as the one that has the attribute."""
        if _readers.is_slot(owner, name):
            return self._watch(node, owner, name, partial(_readers.slot, weakly(owner), name))
        holders = [owner, *_classes(owner)]
        place = next((place for place, holder in enumerate(holders) if name in attributes(holder)), None)
        if place is None and hasattr(type(owner), "__getattr__"):  # It may keep them in dicts, as PyTorch's modules do.
            for member, entries in attributes(owner).items():
                if isinstance(entries, dict) and dict.__contains__(entries, name):
                    return self._watch(node, owner, name, partial(_readers.entry, weakly(owner), member, name))
        if place is None and name in self._optional:
            return self._watch(node, owner, name, partial(_readers.attribute, weakly(owner), name))
        if place is None or type(attributes(holders[place])[name]) is cached_property:
            return MISSING
        for holder in holders[: place + 1]:
            value = self._watch(node, holder, name, partial(_readers.attribute, weakly(holder), name))
        for holder in holders[1:]:  # Its bases' too, for super().
            self._enter(vars(holder).get(name, MISSING), owner)
        return value

    def _watch(self, node: _Lookup, owner: object, key: object, read: Reader) -> object:
        if not isinstance(node.ctx, ast.Load):
            self._assigned.add((id(owner), key))
        value = read()
        if (name := self._described.get(node)) and hasattr(type(value), "__dlpack__"):
            key, read = (key, name), partial(_readers.description, read, name)
        self._watched.setdefault((id(owner), key), read)
        return value
