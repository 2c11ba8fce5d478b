"""The values outside a function that its trace depends on."""

from __future__ import annotations

import ast
import builtins
import contextlib
import importlib.util
import inspect
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from functools import cached_property, lru_cache, partial
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, ClassVar

from tegula.jit import _readers, _special
from tegula.jit._readers import MISSING, Reader, attributes, weakly
from tegula.jit._scopes import Names, lookups
from tegula.language._decorators import wrappers
from tegula.language._source import STANDARD_LIBRARY, class_of, find_definition, find_lambdas, is_installed
from tegula.language._state import same

_METADATA = ("shape", "dtype", "ndim", "device")
_GROWING = ("append", "extend", "add", "setdefault")
_MEASURES = (*_METADATA, "size", "stride", "strides", "numel", "dim", "element_size", "is_contiguous")
_CONSUMING = {"float", "int", "bool", "sum", "min", "max", "any", "all", "list", "tuple", "sorted", "zip", "enumerate"}
_INSPECTING = ("isinstance", "getattr", "hasattr", "type", "id")
_ENVIRONMENT = ("environ", "environb", "getenv", "getenvb")
_CACHED = type(lru_cache(len))
_MAKING = ("__new__", "__init__", "__post_init__")
_UNTRACED = ("__init_subclass__", "__del__", "__eq__", "__hash__", "__repr__", "__getstate__", "__setstate__")

_Values = Mapping[str, object]
_Lookup = ast.Name | ast.Attribute | ast.Subscript
_ANY_LOOKUP = ast.Attribute(ast.Name("owner", ast.Load()), "name", ast.Load())


@lru_cache(maxsize=256)
def _looked_up(definition: Any, owner: str) -> list[tuple[ast.AST, Names]]:
    return [pair for pair in lookups(definition, owner) if not isinstance(pair[0], (ast.expr_context, ast.operator))]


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


def _is_from_library(named: Any) -> bool:
    """Whether a class or a function is."""
    file = attributes(sys.modules.get(named.__module__)).get("__file__") or ""
    return named.__module__ == "builtins" or is_installed(str(file))


def _classes(value: object) -> list[type]:
    """The user's classes in which its attributes are looked for."""
    kinds = value.__mro__ if issubclass(type(value), type) else type(value).__mro__  # type: ignore[attr-defined]
    return [kind for kind in kinds if not _is_from_library(kind)]


def _is_record(value: object) -> bool:
    """Whether its attributes are the user's to set."""
    if isinstance(value, ModuleType):
        return not is_installed(vars(value).get("__file__") or STANDARD_LIBRARY)
    is_namespace = isinstance(value, (SimpleNamespace, threading.local)) or type(value).__module__ == "argparse"
    return is_namespace or is_dataclass(value) or bool(_classes(value))


def _name_of(node: ast.AST) -> str | None:
    return getattr(node, "attr", getattr(node, "id", None))


def _text(node: ast.AST | None) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def _keys_asked(nodes: Iterable[ast.AST]) -> dict[ast.AST, ast.expr]:
    """The key, by its owner, in each `owner[key]`, `key in owner`, `owner.get(key)` and `owner(key)`."""
    keys: dict[ast.AST, ast.expr] = {}
    for node in nodes:
        if isinstance(node, ast.Subscript):
            keys[node.value] = node.slice
        elif isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.In, ast.NotIn)):
            keys[node.comparators[0]] = node.left
        elif isinstance(node, ast.Call) and node.args:
            is_look_up = getattr(node.func, "attr", None) in ("get", "setdefault")
            keys[node.func.value if is_look_up else node.func] = node.args[0]  # type: ignore[attr-defined]
    return keys


def _is_environment(node: ast.AST, value: object) -> bool:
    name = node.name if isinstance(node, ast.alias) and node.asname else _name_of(node)
    return name in _ENVIRONMENT or value is os.environ or value is os.getenv


def _modules(node: ast.AST, package: str | None) -> list[str]:
    """The names of those that it may import, as `importlib.import_module` does with a string."""
    if isinstance(node, ast.Import):
        return [name for alias in node.names for name in (alias.name, alias.name.partition(".")[0])]
    if isinstance(node, ast.ImportFrom):
        with contextlib.suppress(ImportError):
            return [importlib.util.resolve_name("." * node.level + (node.module or ""), package)]
    return [text] if (text := _text(node)) else []


def _reflects(node: ast.AST) -> bool:
    """Whether it may read attributes that the source does not name."""
    if not isinstance(node, ast.Call):
        return getattr(node, "attr", None) == "__dict__"
    name = _name_of(node.func)
    is_computed = name == "getattr" and not any(isinstance(each, ast.Constant) for each in node.args[1:2])
    return is_computed or name in ("vars", "asdict", "astuple")


def _is_plain(node: ast.AST, values: Mapping[ast.AST, object]) -> bool:
    """Whether the expression is surely none of the user's objects. A name may have been assigned anew."""
    if isinstance(node, ast.Call):
        module = values.get(getattr(node.func, "value", node))
        is_language = isinstance(module, ModuleType) and module.__name__ == "tegula.language"
        return is_language or _name_of(node.func) in ("range", "isinstance", "hasattr")
    if isinstance(node, ast.Attribute):
        return type(values.get(node, MISSING)) in (bool, int, float, str, type(None))
    return isinstance(node, (ast.Constant, ast.Compare))


def _kept(value: object) -> Reader:
    """A value to compare with later. One that is compared by identity is not kept alive."""
    if value is None or isinstance(value, (int, float, str, tuple)):
        return itertools.repeat(value).__next__  # Quicker to call than a lambda.
    held = weakly(value)
    return lambda: MISSING if (found := held()) is None else found


class Surroundings:
    """The globals and closure values that a function names, with those of the user's macros and functions among them.

    It follows `name.attribute`, `name["key"]` and `name[0]`. A value that is used in any other way escapes: all the
    items of such a container are watched, and those attributes of such an object that any of the functions name.

    It is taken again after each trace, which may have imported a module or made a value on first use. A place that the
    functions both read and assign may change during any trace, or two that share a cache would outdate each other.
    """

    _assigning: ClassVar[set[weakref.ref[Surroundings]]] = set()
    """Those that watch such a place."""

    def __init__(
        self, func: Callable[..., Any], arguments: _Values | None = None, known: Surroundings | None = None
    ) -> None:
        """`func` may be under decorators. What is `known` already is not watched again, and gains `attributes`."""
        self._func = func
        self._function: FunctionType = inspect.unwrap(func)
        self._watched: dict[tuple[int, object], Reader] = {}
        self._assigned: set[tuple[int, object]] = {*known._assigned} if known else set()
        self._escaped: list[tuple[object, bool]] = []
        """Each with whether a function looks into it on the spot."""
        self._mentioned: set[str] = set()
        """The strings in the functions, and the attributes that they read of what cannot be followed."""
        self.attributes: set[str] = set()
        """The names of all that the functions may read, of any object."""
        self._optional: set[str] = set()
        """The attributes that the functions ask about, which may be made later."""
        self._reflects = False
        self._waiting: list[tuple[str, FunctionType, object]] = []
        """The special methods that nothing has been seen to call, each with its name and its object."""
        self._called: set[str | int] = set()
        """The names of those that the functions may call, and the ids of the objects that they give to a library."""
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
        self._waiting.clear()
        self.attributes |= self._mentioned
        if known:  # Arguments must be free to go. Other objects stay, so that their ids mean them to `of_arguments`.
            self._visited.clear()
            known.attributes |= self.attributes
        self._places = [place for place in self._watched if not known or place not in known._watched]
        self._readings = [(read, _kept(read())) for read in map(self._watched.__getitem__, self._places)]
        if not self._assigned.isdisjoint(self._places):
            self._assigning.add(weakref.ref(self, self._assigning.discard))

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

    def again(self) -> Surroundings:
        """Those of the function as they are now."""
        renewed = Surroundings(self._func)
        renewed.attributes |= self.attributes
        return renewed

    @classmethod
    @contextlib.contextmanager
    def tracing(cls) -> Iterator[None]:
        """What changes inside it outdates no function that assigns that place itself."""
        intact = [each for held in cls._assigning.copy() if (each := held()) and not each.have_changed()]
        try:
            yield
        finally:
            for each in intact:
                pairs = zip(each._places, each._readings, strict=True)
                each._readings = [
                    (read, _kept(read()) if place in each._assigned else kept) for place, (read, kept) in pairs
                ]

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
        elif kind is _CACHED and not _is_from_library(value):
            entries = _readers.memory_of(value)
            results = [each for each in entries.values() if _is_record(each) or _readers.contents(each)]
            self._watch_cache(value, partial(_readers.replaced_results, value, entries), results)
        else:
            for owner in _classes(value):  # Operators and calls run the special methods, and name none.
                for name, member in list(vars(owner).items()):
                    if name in _MAKING:
                        self._enter(member if issubclass(kind, type) else MISSING)
                    elif type(member) is FunctionType and name in _special.ON_DEMAND:
                        self._waiting.append((name, member, value))
                    elif type(member) is FunctionType and name.endswith("__") and name not in _UNTRACED:
                        self._enter(member, value)
        self._enter(attributes(value).get("__wrapped__", MISSING), instance)  # Macros, jit functions and decorators.

    def _visit(self, function: FunctionType, arguments: _Values) -> None:
        file = function.__code__.co_filename
        if file != self._function.__code__.co_filename and is_installed(file):
            return
        is_lambda = function.__code__.co_name == "<lambda>"
        found: Sequence[Any] = find_lambdas(function) if is_lambda else [find_definition(function)]
        arguments = {**_defaults(function), **arguments}
        for definition in filter(None, found):
            nodes = _looked_up(definition, class_of(function))
            members = (node for node, _ in nodes if isinstance(node, ast.Attribute))
            self._described |= {node.value: node.attr for node in members if node.attr in _METADATA}
            values = {node: self._follow(node, names, function, arguments) for node, names in nodes}
            for value in values.values():
                self._enter(value)
            outer = {node for node, names in nodes if isinstance(node, ast.Name) and node.id not in names.own}
            self._note_escapes(values, Names(class_of(function)), outer)
            self._note_special_calls(values)
            for node in values:
                found_modules = map(sys.modules.get, _modules(node, function.__globals__.get("__package__")))
                self._escaped += [(module, False) for module in found_modules if module]

    def _note_special_calls(self, values: Mapping[ast.AST, object]) -> None:
        for node in values:
            methods, operands = _special.called_by(node)
            if not all(_is_plain(operand, values) for operand in operands):
                self._called.update(methods)
            if isinstance(node, ast.Call) and _name_of(node.func) not in _INSPECTING:
                called: Any = values.get(node.func)
                if type(called) is not FunctionType or _is_from_library(called):
                    given = [*node.args, *(keyword.value for keyword in node.keywords)]
                    self._called.update(id(values.get(each)) for each in given)

    def _enter_special_methods(self) -> None:
        """Those that may be called, which may call more."""
        while due := [each for each in self._waiting if each[0] in self._called or id(each[2]) in self._called]:
            entered = set(map(id, due))
            self._waiting = [each for each in self._waiting if id(each) not in entered]
            for _, method, instance in due:
                self._enter(method, instance)

    def _watch_cache(self, cache: object, read: Reader, results: Sequence[object]) -> None:
        if results:
            self._watched[id(cache), _readers.first_entries] = read
            self._assigned.add((id(cache), _readers.first_entries))
            self._escaped += [(result, False) for result in results]

    def _note_escapes(self, values: Mapping[ast.AST, object], names: Names, outer: Container[object]) -> None:
        """`values` has what each node of one function stands for. The `outer` ones name globals and closure values."""
        parents = {node.value: node for node in values if isinstance(node, (ast.Attribute, ast.Subscript))}
        calls = [node for node in values if isinstance(node, ast.Call)]
        consumed = {each for call in calls if _name_of(call.func) in _CONSUMING for each in call.args}
        asked = (call.args[1] for call in calls if _name_of(call.func) in ("getattr", "hasattr") and call.args[1:])
        self._optional.update(filter(None, map(_text, asked)))
        keys = _keys_asked(values)
        stores = {
            node
            for node, parent in parents.items()
            if getattr(parent, "attr", None) in _GROWING or not isinstance(parent.ctx, ast.Load)
        }
        self._assigned.update((id(values.get(node)), _readers.contents) for node in stores)
        filled = {(id(values.get(node)), ast.dump(keys[node])) for node in stores if node in keys}
        for node, value in values.items():
            self._reflects |= _reflects(node)
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
                (self._mentioned if value is MISSING else self.attributes).add(names.mangled(node.attr))
            elif isinstance(node, ast.alias):
                self._mentioned.add(node.name)
            elif text := _text(node):
                self._mentioned.add(text)
            parent = parents.get(node)  # type: ignore[call-overload]
            member = getattr(parent, "attr", None)
            if _is_environment(node, value):
                named = values[keys[node]] if keys.get(node) in outer else None
                variable = named if type(named) is str else _text(keys.get(node))
                read = partial(os.environ.get, variable) if variable else _readers.environment
                self._watched[id(os.environ), variable] = read
            elif (node in stores and member != "setdefault") or values.get(parent, MISSING) is not MISSING:
                continue
            elif isinstance(value, dict) and node in keys and (id(value), ast.dump(keys[node])) in filled:
                self._watch_cache(value, partial(_readers.first_entries, value, len(value)), list(dict.values(value)))
            elif value is not MISSING and member not in _MEASURES:
                self._escaped.append((value, parent is not None or node in consumed))

    def _watch_escaped(self) -> None:
        """What is watched may lead to more functions, and so to more values and names."""
        seen: dict[tuple[int, bool], object] = {}
        done: set[tuple[int, str]] = set()
        records: list[object] = []
        room: float = _readers.MOST_ITEMS
        self._enter_special_methods()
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
                        self.attributes.add(name)
                        done.add((id(record), name))
                        self._enter(value := self._attribute(_ANY_LOOKUP, record, name))
                        self._escaped.append((value, False))
            self._enter_special_methods()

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
                    return self._watch(
                        node, owner, name, partial(_readers.entry, _readers.attribute(owner, member), name)
                    )
        if place is None and name in self._optional:
            self._watch(node, owner, name, _readers.attribute(owner, name, has_default=True))
        if place is None or type(attributes(holders[place])[name]) is cached_property:
            return MISSING
        has_default = name in self._optional or any(name in attributes(holder) for holder in holders[place + 1 :])
        for holder in holders[: place + 1]:
            value = self._watch(node, holder, name, _readers.attribute(holder, name, has_default))
        for holder in holders[1:]:  # Its bases' too, for super().
            self._enter(vars(holder).get(name, MISSING), owner)
        return value

    def _watch(self, node: _Lookup, owner: object, key: object, read: Reader) -> object:
        value = read()
        if not isinstance(node.ctx, ast.Load):  # A count of traces is watched only if something else reads it.
            self._assigned.add((id(owner), key))
            return value
        if (name := self._described.get(node)) and hasattr(type(value), "__dlpack__"):
            key, read = (key, name), partial(_readers.description, read, name)
        self._watched.setdefault((id(owner), key), read)
        return value
