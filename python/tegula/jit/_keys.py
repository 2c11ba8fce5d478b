"""The keys under which a jit function keeps what it has made for its compile-time arguments."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Hashable, Iterator, Set
from dataclasses import fields, is_dataclass
from types import MemberDescriptorType, MethodType
from typing import Any, TypeVar

import numpy as np

from tegula._core import Error
from tegula.language._errors import error
from tegula.language._values import Expr

_Value = TypeVar("_Value")
_STATELESS = {tuple, list, dict, set, frozenset}


@functools.lru_cache(maxsize=256)
def _members(kind: Any) -> tuple[tuple[str, ...] | None, frozenset[str]]:
    """The fields that it compares, if it is a dataclass that does, and its slots."""
    members = (pair for base in kind.__mro__ for pair in vars(base).items())
    slots = frozenset(name for name, member in members if type(member) is MemberDescriptorType)
    if is_dataclass(kind) and "__eq__" in vars(kind):
        return tuple(entry.name for entry in fields(kind) if entry.compare), slots
    return None, slots


def key_of(name: str, value: Any, read: Set[str] = frozenset(), is_field: bool = False) -> object:
    """Equal for values that give the same program. `1`, `1.0` and `True` differ. It keeps no object alive.

    `read` names the attributes that the program may depend on. They count even where `==` ignores them.
    """
    kind: Any = type(value)
    if kind is int or value is None or isinstance(value, str):
        return value
    if kind is bool or kind is float:
        return kind, value.hex() if kind is float else value
    if kind in _STATELESS:
        return _compared(name, value, read, is_field, None)
    compared, slots = _members(kind)
    key = _compared(name, value, read, is_field, compared)
    if type(key) is weakref.ref or not (kind.__dictoffset__ or slots):
        return key
    ignored = [
        each for each in (*slots, *getattr(value, "__dict__", ())) if each in read and each not in (compared or ())
    ]
    if not ignored:
        return key
    return key, frozenset((each, _ignored(name, getattr(value, each, None), read - {each})) for each in ignored)


def _ignored(name: str, value: object, read: Set[str]) -> object:
    try:
        return key_of(name, value, read, True)
    except Error:
        return MethodType(id, value)  # A method hashes and compares its object by identity.


def _compared(name: str, value: Any, read: Set[str], is_field: bool, compared: tuple[str, ...] | None) -> object:
    """The key of what `==` looks at."""
    kind: Any = type(value)
    if isinstance(value, (tuple, list)):
        return kind, *[key_of(name, item, read, is_field) for item in value]
    if isinstance(value, (float, np.floating)):
        return kind, float(value).hex()
    if isinstance(value, dict):
        return kind, *[(key_of(name, label, read), key_of(name, item, read, is_field)) for label, item in value.items()]
    if isinstance(value, (set, frozenset)):
        return kind, frozenset(key_of(name, item, read) for item in value)
    if isinstance(value, Expr):
        return kind, value.dtype, str(value)
    if kind is MethodType:
        return value.__func__, key_of(name, value.__self__, read, True)
    if compared is not None:
        return kind, *[key_of(name, getattr(value, entry), read, True) for entry in compared]
    is_array = hasattr(kind, "__dlpack__")
    if kind.__hash__ is None or (is_array and not is_field):
        raise error(
            f"the compile-time argument `{name}` is a {kind.__name__}, which cannot be a cache key",
            "pass numbers, strings or tuples, or annotate it with T.Tensor(...) to pass it at run time",
        )
    if is_array or kind.__eq__ is object.__eq__:
        return weakref.ref(value) if kind.__weakrefoffset__ else (kind, value)
    return kind, value


def _objects_in(key: object) -> Iterator[object]:
    if isinstance(key, weakref.ref):
        yield key()
    for part in key if isinstance(key, (tuple, frozenset)) else ():
        yield from _objects_in(part)


class Table(dict[Hashable, _Value]):
    """An entry that `put` makes lasts only as long as every object that its key refers to weakly."""

    def __init__(self) -> None:
        super().__init__()
        self._watches: dict[Hashable, list[object]] = {}

    def put(self, key: Hashable, value: _Value) -> _Value:
        """Keeps `value`, unless another thread has just put one there. Gives the one that is kept."""

        def forget(_: object) -> None:
            self.pop(key, None)
            self._watches.pop(key, None)

        self._watches[key] = [weakref.ref(each, forget) for each in _objects_in(key) if each is not None]
        return self.setdefault(key, value)
