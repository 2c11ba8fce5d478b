"""Python's lists, dicts and sets, where they meet run-time values.

A display such as `(m[0], m[1])` becomes a snapshot once it is bound or added with `+=`. Until then a loop over it, or a
macro that is passed it, reaches the variables of `m`. A list or dict made from entries, such as `[m[0], m[2]]`, holds
the same variables. A property's setter is a plain function, so it stores nothing by itself.

A set or a dict finds a run-time key by identity, not by value, if that key is itself a member, or if the look-up is
outside a launch and the key is no scalar parameter.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any

import numpy as np

from tegula.language._errors import error
from tegula.language._math import if_then_else
from tegula.language._state import State
from tegula.language._trace import current
from tegula.language._values import Expr, Variable, truth

SCALARS = (Expr, int, float, np.number, np.bool_)
_CHANGING_METHODS = {"append", "extend", "insert", "pop", "remove", "reverse", "sort", "clear", "update", "setdefault"}


def entry_key(owner: Any, index: Any) -> Any:
    """The key under which a list or a dict keeps `owner[index]`, or None if that is no single entry."""
    if isinstance(owner, list):
        return int(index) % len(owner) if owner and isinstance(index, (int, np.integer)) else None
    return index if isinstance(owner, dict) else None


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


def check_key(key: Any, owner: Any) -> None:
    if _hidden_matches(key, owner):
        raise error(f"a dict cannot be indexed by the run-time value {key!r}", "use .get(key, default)")


def contains(item: Any, owner: Any, is_set_display: bool = False) -> Any:
    """`item in owner`. A set that is written out there comes as a tuple, which keeps its order."""
    if type(owner) in (tuple, list) and _is_run_time((item, *owner)):
        matches = _matches(item, owner)
    elif not (matches := _hidden_matches(item, owner)):
        return item in (set(owner) if is_set_display else owner)
    conditions = [equal for equal, _ in matches]
    if not conditions or any(equal is True for equal in conditions):
        return bool(conditions)
    return truth(functools.reduce(operator.or_, conditions))


def _get(state: State, owner: Mapping[Any, Any], key: Any, default: Any = None) -> Any:
    result = owner.get(key, default)
    state.read(owner, key)
    keep(state, owner.get(key), owner)
    for equal, member in _hidden_matches(key, owner):
        state.read(owner, member)
        result = owner[member] if equal is True else if_then_else(equal, owner[member], result)
    return result


# ---- Methods that change them.


def _entries(owner: Any, keys: Iterable[Any]) -> dict[Any, Any]:
    return {key: owner[key] for key in keys if (key < len(owner) if isinstance(owner, list) else key in owner)}


def _keys_at_risk(owner: Any, name: str, arguments: tuple[Any, ...], length: int) -> Iterable[Any]:
    """Those whose entries a method may assign. `length` is what the list had before the call."""
    if isinstance(owner, list):
        return range(length if name in ("append", "extend") or (name == "pop" and not arguments) else 0, len(owner))
    return list(arguments[0]) if name == "update" else arguments[:1]


def change(state: State, owner: Any, name: str, /, *arguments: Any, **keywords: Any) -> Any:
    """Calls a method of a list or a dict, and notes the entries that it assigns."""
    if name in ("pop", "setdefault") and arguments:
        check_key(arguments[0], owner)
    if name == "update":
        arguments, keywords = (dict(*arguments, **keywords),), {}
    length = len(owner)
    before = _entries(owner, _keys_at_risk(owner, name, arguments, length))
    result = getattr(owner, name)(*arguments, **keywords)
    after = _entries(owner, _keys_at_risk(owner, name, arguments, length))
    for key, new in after.items():
        if new is not before.get(key):
            keep(state, [new])
            state.write(owner, key, before.get(key), owner[key])
    if isinstance(owner, list):
        if name != "clear":
            state.read(owner, len, updates=name != "pop")
        state.write(owner, len, length, len(owner), updates=name != "clear")
    return result


def method(state: State, owner: Any, name: str) -> Any:
    """`owner.name`, for a list or a dict."""
    found = getattr(owner, name)
    if name in _CHANGING_METHODS:
        return functools.partial(change, state, owner, name)
    return functools.partial(_get, state, owner) if name == "get" else found
