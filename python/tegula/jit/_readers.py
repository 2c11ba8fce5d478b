"""Ways to read a value again at each call, without running any of the user's code."""

from __future__ import annotations

import gc
import math
import weakref
import zlib
from collections import ChainMap, UserDict, deque
from collections.abc import Callable, Mapping
from functools import partial
from types import CellType, MappingProxyType, MemberDescriptorType
from typing import Any

import numpy as np

MISSING = object()
CONTAINERS = (dict, list, UserDict, ChainMap, MappingProxyType)
Reader = Callable[[], object]


def weakly(value: object) -> Reader:
    """Gives `value` back, or None once it has been freed."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


def cell_contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return MISSING


def attributes(value: object) -> Mapping[str, object]:
    """Its own."""
    try:
        return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def is_slot(owner: object, name: str) -> bool:
    """Whether the attribute is one of its `__slots__`, or a namedtuple's field."""
    members = next((vars(kind) for kind in type(owner).__mro__ if name in vars(kind)), None)
    if members is None or "__slots__" not in members:
        return False
    is_field = issubclass(type(owner), tuple) and name in members.get("_fields", ())
    return is_field or type(members[name]) is MemberDescriptorType


def slot(owner: Reader, name: str) -> object:
    try:
        return object.__getattribute__(owner(), name)
    except AttributeError:  # not assigned yet
        return MISSING


def attribute(owner: Reader, name: str) -> object:
    return attributes(owner()).get(name, MISSING)


def entry(owner: Reader, holder: str, key: str) -> object:
    """An item of the dict that is the attribute `holder`."""
    return item(attribute(owner, holder), key)


def item(owner: Any, key: Any) -> object:
    """What a tuple or one of the `CONTAINERS` stores under a key."""
    kind = type(owner)
    if issubclass(kind, dict):
        return dict.get(owner, key, MISSING)
    if issubclass(kind, (list, tuple)):
        try:
            return list.__getitem__(owner, key) if issubclass(kind, list) else tuple.__getitem__(owner, key)
        except (IndexError, TypeError):
            return MISSING
    for layer in layers(owner):
        if (value := item(layer, key)) is not MISSING:
            return value
    return MISSING


def layers(owner: object) -> list[object]:
    """The mappings that it is a front for."""
    kind = type(owner)
    if kind is MappingProxyType:  # It may show any mapping, which only the collector gives away.
        return gc.get_referents(owner)
    if issubclass(kind, UserDict):
        return [attributes(owner).get("data")]
    return list(owner.maps) if isinstance(owner, ChainMap) else []


def _items(owner: Any) -> tuple[object, ...]:
    if isinstance(owner, dict):
        return *dict.keys(owner), *dict.values(owner)
    for kind in (list, set, deque):
        if isinstance(owner, kind):
            return tuple(kind.__iter__(owner))  # type: ignore[arg-type]
    return tuple(layers(owner))


def _checksum(array: Reader) -> object:
    found = array()
    if isinstance(found, np.ndarray):
        return found.shape, found.tobytes() if found.nbytes <= 256 else zlib.crc32(found.tobytes())
    try:
        return found._version  # type: ignore[attr-defined]
    except (AttributeError, RuntimeError):  # PyTorch counts a tensor's changes, except in inference mode.
        return MISSING


def contents(value: Any) -> tuple[Reader, float] | None:
    """For a container or an array that can change: a reader of all that it holds, and how many items that is."""
    kind = type(value)
    if issubclass(kind, (*CONTAINERS, set, deque)):
        return partial(_items, value), len(_items(value))
    if hasattr(kind, "__dlpack__"):
        # A tensor that is only passed on is most likely a weight, which changes at every step.
        return partial(_checksum, weakly(value)), value.size if isinstance(value, np.ndarray) else math.inf
    return None


def description(read: Reader, name: str) -> object:
    return MISSING if (array := read()) is MISSING else str(getattr(array, name, None))
