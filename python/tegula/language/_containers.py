"""Python's lists, dicts and sets, where they meet run-time values.

A display such as `(m[0], m[1])` becomes a snapshot once it is bound or added with `+=`. Until then a loop over it, or a
macro that is passed it, reaches the variables of `m`. A list or dict made from entries, such as `[m[0], m[2]]`, holds
the same variables. A variable that has a name of its own goes into a container as the value that it has then.

A set or a dict finds a run-time key by identity, not by value, if that key is itself a member, or if the look-up is
outside a launch and the key is no scalar parameter.
"""

from __future__ import annotations

import functools
import gc
import operator
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Set
from types import GeneratorType, MethodDescriptorType
from typing import Any

import numpy as np

from tegula.language._errors import error
from tegula.language._math import if_then_else
from tegula.language._state import ABSENT, State, same
from tegula.language._trace import current
from tegula.language._values import Expr, Variable, truth

SCALARS = (Expr, int, float, np.number, np.bool_)
CONTAINERS = (list, deque, dict, OrderedDict, defaultdict, set)
# fmt: off
_CHANGING_METHODS = {
    "append", "appendleft", "extend", "extendleft", "insert", "pop", "popleft", "popitem", "remove", "reverse",
    "rotate", "sort", "clear", "update", "setdefault", "add", "discard", "__setitem__", "__delitem__",
}
# fmt: on
_READING_METHODS = {"copy", "count", "index", "items", "keys", "values"}
_JOINING = ("copy", "union")
POSITION = object()
"""The key under which an iterator's progress is noted, or a change to a whole array."""


def entry_key(owner: Any, index: Any) -> Any:
    """The key under which a list, a dict or an array keeps `owner[index]`, or None if that is no single entry."""
    if isinstance(owner, (list, deque)):
        return int(index) % len(owner) if owner and isinstance(index, (int, np.integer)) else None
    if isinstance(owner, np.ndarray):
        indices = index if isinstance(index, tuple) else (index,)
        if owner.size and len(indices) == owner.ndim and all(isinstance(part, (int, np.integer)) for part in indices):
            return tuple(int(part) % extent for part, extent in zip(indices, owner.shape, strict=True))
    return index if isinstance(owner, dict) else None


def note_write(state: State, owner: Any, key: Any, old: Any, new: Any, updates: bool = False) -> None:
    state.write(owner, key, old, new, updates, may_be_cached=not isinstance(new, Expr))


def advance(state: State, iterator: Iterator[Any], depth: int = 4) -> None:
    """Notes that an iterator moves on, and with it those that it draws from, as `zip` does."""
    state.read(iterator, POSITION)
    state.write(iterator, POSITION, object(), object())
    for held in gc.get_referents(iterator) if depth else ():
        for source in held if type(held) is tuple else (held,):
            if isinstance(source, Iterator):
                advance(state, source, depth - 1)
            elif source is held and not isinstance(iterator, GeneratorType):  # whose own reads are seen
                read_whole(state, source)


def read_deeply(state: State, value: Any, depth: int = 3) -> None:
    """Notes that code which is not observed may go through `value`, and through the containers in it."""
    read_whole(state, value)
    if depth and isinstance(value, (*CONTAINERS, tuple)):
        for item in value.values() if isinstance(value, dict) else value:
            if isinstance(item, (*CONTAINERS, tuple)):
                read_deeply(state, item, depth - 1)


def read_whole(state: State, owner: Any, only_length: bool = False) -> None:
    """Notes that a container or an iterator is about to be gone through."""
    if isinstance(owner, SCALARS):
        return
    if isinstance(owner, Iterator) and not only_length:
        advance(state, owner)
    elif isinstance(owner, CONTAINERS):
        if isinstance(owner, (list, deque)):
            state.read(owner, len)
        else:
            state.read_keys(owner)
        for member in owner if isinstance(owner, set) and not only_length else ():
            if isinstance(member, Variable) and member._named and not member._listed:
                raise error(f"a set cannot keep the value of the variable {member!r}", "use a list or a tuple")
        for key in () if only_length else range(len(owner)) if isinstance(owner, (list, deque)) else owner:
            state.read(owner, key)


# ---- The variables in them.


def keep(state: State, value: Any, owner: Any = None) -> None:
    """Notes that something holds `value`. From then on, binding a variable in it to a name takes a snapshot."""
    if isinstance(value, Variable):
        value._named = True
    elif not isinstance(value, SCALARS) and not state.has_met(value):
        state.meet(value, owner)
        for item in value.values() if isinstance(value, dict) else value if isinstance(value, (tuple, list)) else ():
            if isinstance(item, Variable) and not item._named:
                item._listed = True
            keep(state, item, value)


def by_value(value: Any, depth: int = 2) -> Any:
    """What a container takes of `value`: for a variable that has a name of its own, the value that it has now."""
    if isinstance(value, Variable):
        return +value if value._named and not value._listed else value
    if type(value) not in (tuple, list, dict) or depth == 0:
        return value
    old = list(value.values() if isinstance(value, dict) else value)
    new = [by_value(item, depth - 1) for item in old]
    if all(map(operator.is_, old, new)):
        return value
    return dict(zip(value, new, strict=True)) if isinstance(value, dict) else type(value)(new)


def map_new(state: State, function: Callable[[Any], Any], value: Any) -> Any:
    """Replaces the items of a tuple, a list or a dict that has just been built. Any other value is left alone."""
    if type(value) not in (tuple, list, dict) or state.has_met(value):
        return value
    if isinstance(value, tuple):
        return tuple(map(function, value))
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        value[key] = function(value[key])
    return value


# ---- Looking for a run-time value.


def _is_run_time(key: Any) -> bool:
    """Outside a launch, a symbolic size is a key like any other object."""
    if isinstance(key, tuple):
        return any(map(_is_run_time, key))
    return isinstance(key, Expr) and (key._is_parameter or current().builder.in_launch)


def _equal(first: Any, second: Any) -> Any:
    if isinstance(first, tuple) and isinstance(second, tuple) and len(first) == len(second):
        parts = list(map(_equal, first, second))
        unknown = [part for part in parts if isinstance(part, Expr)]
        return all(part is not False for part in parts) and (not unknown or functools.reduce(operator.and_, unknown))
    if first is second:
        return True
    if isinstance(first, Expr) or isinstance(second, Expr):
        if not (isinstance(first, SCALARS) and isinstance(second, SCALARS)):
            return False
        equal: Any = first == second
        return equal if (known := equal._known()) is None else bool(known)
    return bool(first == second)


def _matches(key: Any, members: Iterable[Any]) -> list[tuple[Any, Any]]:
    """The members that may equal `key`, each after the condition that it does."""
    return [(equal, member) for member in members if (equal := _equal(key, member)) is not False]


def _hidden_matches(key: Any, owner: Any) -> list[tuple[Any, Any]]:
    """Those that a hash cannot find. A run-time value that is itself a member, as in a cache, is only itself."""
    if not isinstance(owner, (Mapping, Set)) or not _is_run_time(key) or key in owner:
        return []
    return _matches(key, [member for member in owner if not _is_run_time(member)])


def _look_up(state: State, owner: Any, key: Any) -> None:
    """A run-time key may equal any other."""
    state.read(owner, key, may_be_absent=True)
    if _is_run_time(key) and key not in owner:
        state.read_keys(owner)


def compared(value: Any) -> Any:
    """Refuses a set that is about to compare its members, if a hash cannot do that."""
    for member in filter(_is_run_time, value) if isinstance(value, (set, frozenset)) else ():
        raise error(
            f"a set cannot compare its member {member!r}, which is known only at run time",
            "test each value by itself, as in `x in {1, 2}`",
        )
    return value


def check_key(key: Any, owner: Any) -> None:
    if _hidden_matches(key, owner):
        raise error(f"a dict cannot be indexed by the run-time value {key!r}", "use .get(key, default)")


def contains(state: State, item: Any, owner: Any, is_set_display: bool = False) -> Any:
    """`item in owner`. A set that is written out there comes as a tuple, which keeps its order."""
    if isinstance(owner, (dict, set)) and isinstance(item, Hashable):
        _look_up(state, owner, item)
    else:
        read_whole(state, owner)
    is_by_value = type(owner) in (tuple, list) or (type(owner) in (set, frozenset) and isinstance(item, (int, float)))
    if is_by_value and _is_run_time((item, *owner)):
        matches = _matches(item, owner)
    elif not (matches := _hidden_matches(item, owner)):
        return item in (set(owner) if is_set_display else owner)
    conditions = [equal for equal, _ in matches]
    if not conditions or any(equal is True for equal in conditions):
        return bool(conditions)
    return truth(functools.reduce(operator.or_, conditions))


def _get(state: State, owner: Mapping[Any, Any], key: Any, default: Any = None) -> Any:
    result = owner.get(key, default)
    _look_up(state, owner, key)
    state.check_default(owner, key, default)
    if key not in owner and default is not None:
        state.stand_in(owner, key, default)
    keep(state, owner.get(key), owner)
    for equal, member in _hidden_matches(key, owner):
        state.read(owner, member)
        result = owner[member] if equal is True else if_then_else(equal, owner[member], result)
    return result


# ---- Methods that change them.


def _entries(owner: Any, keys: Iterable[Any]) -> dict[Any, Any]:
    if isinstance(owner, (list, deque)):
        return {key: owner[key] for key in keys if key < len(owner)}
    return {key: isinstance(owner, set) or owner[key] for key in keys if key in owner}


def _only_appends(owner: Any, name: str) -> bool:
    return name in ("append", "extend") and getattr(owner, "maxlen", None) is None


def _keys_at_risk(owner: Any, name: str, arguments: tuple[Any, ...], length: int) -> Iterable[Any]:
    """Those whose entries a method may assign. `length` is what the container had before the call."""
    if isinstance(owner, (list, deque)):
        if name == "pop" and not arguments:
            return range(max(length - 1, 0), len(owner))
        return range(length if _only_appends(owner, name) else 0, len(owner))
    if name == "update":
        return [key for keys in arguments for key in keys]
    return arguments[:1] or list(owner)


def change(state: State, owner: Any, name: str, /, *arguments: Any, **keywords: Any) -> Any:
    """Calls a method of a container, and notes the entries that it assigns."""
    is_sequence = isinstance(owner, (list, deque))
    if name in ("pop", "setdefault") and arguments and not is_sequence:
        check_key(arguments[0], owner)
        state.read(owner, arguments[0], may_be_absent=True)
        state.check_default(owner, arguments[0], arguments[1] if arguments[1:] else None)
    elif name in ("pop", "popitem") and not is_sequence:
        read_whole(state, owner)
    for argument in arguments if name in ("extend", "extendleft", "update") else ():
        read_whole(state, argument)
    if name == "update" and isinstance(owner, dict):
        arguments, keywords = (dict(*arguments, **keywords),), {}
    elif name in ("extend", "extendleft", "update"):
        arguments = tuple(map(list, arguments))
    arguments = tuple(map(by_value, arguments))
    length = len(owner)
    before = _entries(owner, _keys_at_risk(owner, name, arguments, length))
    result = getattr(owner, name)(*arguments, **keywords)
    after = _entries(owner, _keys_at_risk(owner, name, arguments, length))
    if is_sequence and name != "clear" and not (name == "__setitem__" and len(owner) == length):
        for key in before:  # It has been returned, compared or moved.
            state.read(owner, key)
    for key, new in after.items():
        if new is not before.get(key, ABSENT):
            keep(state, [new])
            note_write(state, owner, key, before.get(key, ABSENT), new)
    if name == "setdefault" and not before:
        state.read(owner, arguments[0])
        if isinstance(result, CONTAINERS):
            state.inherit_age(result, owner)
    if is_sequence:
        if name != "clear":
            state.read(owner, len, updates=not name.startswith("pop"))
        state.write(owner, len, length, len(owner), updates=name != "clear")
    for key in before.keys() - after.keys():
        state.write(owner, key, before[key], ABSENT)
    return result


def _all_entries(owner: Any) -> dict[Any, Any]:
    if isinstance(owner, (list, deque)):
        return {**dict(enumerate(owner)), len: len(owner)}
    return dict.fromkeys(owner, True) if isinstance(owner, set) else dict(dict.items(owner))


def call(state: State, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Calls what cannot be looked into. It is taken to read all that it is given, and what it changes is noted."""
    given = [*arguments, *keywords.values()]
    if isinstance(owner := getattr(function, "__self__", None), (set, frozenset)) and function.__name__ not in _JOINING:
        given = [compared(value) for value in (owner, *given)]
    held = {id(value): (value, _all_entries(value)) for value in given if isinstance(value, CONTAINERS)}
    for value in given:
        if id(value) not in held:
            read_deeply(state, value)
    result = function(*arguments, **keywords)
    for owner, before in held.values():
        after = _all_entries(owner)
        changed = [key for key in before | after if not same(before.get(key, ABSENT), after.get(key, ABSENT))]
        if not changed or not (result is None or result is owner):  # Else its entries went only into their new values.
            read_deeply(state, owner)
        for key in changed:
            state.read(owner, key, updates=True)
            state.write(owner, key, before.get(key, ABSENT), after.get(key, ABSENT), updates=True, may_be_cached=False)
    return result


def inherits(owner: Any, name: str) -> bool:
    """Whether `owner.name` is a method of one of the `CONTAINERS`, which a subclass has left as it is."""
    member = getattr(type(owner), name, None) if isinstance(owner, CONTAINERS) else None
    return type(member) is MethodDescriptorType


def method(state: State, owner: Any, name: str) -> Any:
    """`owner.name`, for one of the `CONTAINERS`."""
    found = getattr(owner, name)
    if name in _CHANGING_METHODS:
        return functools.partial(change, state, owner, name)
    if name in _READING_METHODS:
        read_whole(state, owner)
    return functools.partial(_get, state, owner) if name == "get" else found
