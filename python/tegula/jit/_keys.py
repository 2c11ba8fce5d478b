"""The keys under which a jit function keeps what it has made for its compile-time arguments."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Hashable, Iterator
from dataclasses import fields, is_dataclass
from types import MethodType
from typing import Any, TypeVar

import numpy as np

from tegula.language._errors import error
from tegula.language._values import Expr

_Value = TypeVar("_Value")


def key_of(name: str, value: Any, is_field: bool = False) -> object:
    """Equal for values that give the same program. `1`, `1.0` and `True` differ. It keeps no object alive."""
    kind: Any = type(value)
    if kind is int or value is None or isinstance(value, str):
        return value
    if isinstance(value, (float, np.floating)):
        return kind, float(value).hex()
    if isinstance(value, (tuple, list)):
        return kind, *(key_of(name, item, is_field) for item in value)
    if isinstance(value, dict):
        return kind, *((key_of(name, label), key_of(name, item, is_field)) for label, item in value.items())
    if isinstance(value, (set, frozenset)):
        return kind, frozenset(key_of(name, item) for item in value)
    if isinstance(value, Expr):
        return kind, value.dtype, str(value)
    if kind is MethodType:
        return value.__func__, key_of(name, value.__self__, True)
    if is_dataclass(value) and not isinstance(value, type) and "__eq__" in vars(kind):
        return kind, *(key_of(name, getattr(value, entry.name), True) for entry in fields(value) if entry.compare)
    is_array = hasattr(kind, "__dlpack__")
    if not isinstance(value, Hashable) or (is_array and not is_field):
        raise error(
            f"the compile-time argument `{name}` is a {kind.__name__}, which cannot be a cache key",
            "pass numbers, strings or tuples, or annotate it with T.Tensor(...) to pass it at run time",
        )
    if is_array or kind.__eq__ is object.__eq__:
        with contextlib.suppress(TypeError):  # Not every object can be referred to weakly.
            return weakref.ref(value)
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
