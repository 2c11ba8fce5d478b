"""Ways to read a value again at each call, without running any of the user's code."""

from __future__ import annotations

import gc
import marshal
import math
import os
import threading
import weakref
import zlib
from collections import ChainMap, UserDict, deque
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import partial
from itertools import islice
from types import CellType, MappingProxyType, MemberDescriptorType
from typing import Any

import numpy as np

from tegula.language._state import same

MISSING = object()
CONTAINERS = (dict, list, UserDict, ChainMap, MappingProxyType)
Reader = Callable[[], object]
MOST_ITEMS = 4096
"""Of a tensor whose elements are compared, and of all the containers that a function only passes on."""
_UNSET = object()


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


def _plain_look_up(value: object) -> Any:
    return threading.local.__getattribute__ if issubclass(type(value), threading.local) else object.__getattribute__


def attributes(value: object) -> Mapping[str, object]:
    """Its own, which for a `threading.local` are this thread's."""
    try:
        return _plain_look_up(value)(value, "__dict__")  # type: ignore[no-any-return]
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


def attribute(owner: object, name: str, has_default: bool = False) -> Reader:
    """Reads one of its own. To delete one that has a default is a change."""
    held, look_up, absent = weakly(owner), _plain_look_up(owner), _UNSET if has_default else MISSING

    def read() -> object:
        try:
            return look_up(held(), "__dict__").get(name, absent)
        except (AttributeError, TypeError):  # It has been freed.
            return MISSING

    return read


def environment() -> int:
    variables: Any = attributes(os.environ).get("_data", os.environ)  # To decode them would take far longer.
    return hash((*variables, *variables.values()))


def entry(holder: Reader, key: str) -> object:
    return item(holder(), key)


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
    if isinstance(owner, ContextVar):
        try:
            return (owner.get(),)
        except LookupError:
            return ()
    for kind in (list, set, deque):
        if isinstance(owner, kind):
            return tuple(kind.__iter__(owner))  # type: ignore[arg-type]
    return tuple(layers(owner))


def first_entries(owner: dict[Any, Any], count: int) -> tuple[object, ...]:
    """What a cache held at one time. Later entries are for other keys."""
    return *islice(dict.keys(owner), count), *islice(dict.values(owner), count)


def memory_of(cached: Any) -> dict[Any, object]:
    """The results of a function under `functools.lru_cache`, by their keys."""
    held = gc.get_referents(cached)
    entries = next(each for each in reversed(held) if type(each) is dict and each is not attributes(cached))
    if cached.cache_info().maxsize is None:
        return entries.copy()
    keys, rest = set(map(id, entries)), iter(held)  # The collector gives each key, and then its result.
    return {each: next(rest, None) for each in rest if id(each) in keys}


def _parts(value: object) -> tuple[object, ...] | None:
    """All that a container or a plain object holds, or None if that cannot be told."""
    own = tuple(attributes(value).items())
    if isinstance(value, tuple):
        return *tuple.__iter__(value), *own
    if isinstance(value, (dict, list, set, deque)):
        return *_items(value), *own
    is_opaque = callable(value) or hasattr(type(value), "__slots__") or hasattr(type(value), "__dlpack__")
    return None if is_opaque else own or None


def _are_alike(first: object, second: object, depth: int = 8) -> bool:
    if same(first, second):
        return True
    if depth == 0 or type(first) is not type(second):
        return False
    ours, theirs = _parts(first), _parts(second)
    if ours is None or theirs is None or len(ours) != len(theirs):
        return False
    return all(map(partial(_are_alike, depth=depth - 1), ours, theirs))


def replaced_results(cached: Any, known: dict[Any, object]) -> tuple[object, ...]:
    """What an `lru_cache` has instead of those `known`. A full one may drop a result, and make its like again."""
    now = memory_of(cached)
    is_full = len(now) == cached.cache_info().maxsize
    pairs = ((result, now.get(key, result if is_full else MISSING)) for key, result in known.items())
    return tuple(new for old, new in pairs if new is not old and not (is_full and _are_alike(old, new)))


def _checksum(array: Reader) -> object:
    found: Any = array()
    if isinstance(found, np.ndarray):
        return found.shape, found.tobytes() if found.nbytes <= 256 else zlib.crc32(found.tobytes())
    try:
        if found.is_cpu and found.numel() <= MOST_ITEMS:
            return marshal.dumps(found.tolist(), 2)
        # To read a GPU's memory would wait for it. PyTorch counts changes, but not in inference mode or through .data.
        return found.data_ptr(), found.is_inference() or found._version
    except (AttributeError, RuntimeError):
        return MISSING


def contents(value: Any) -> tuple[Reader, float] | None:
    """For a container or an array that can change: a reader of all that it holds, and how many items that is."""
    kind = type(value)
    if issubclass(kind, (*CONTAINERS, set, deque, ContextVar)):
        return partial(_items, value), len(_items(value))
    if hasattr(kind, "__dlpack__"):
        # A tensor of several elements that is only passed on is most likely a weight, which changes at every step.
        size = math.prod(getattr(value, "shape", ()))
        return partial(_checksum, weakly(value)), size if isinstance(value, np.ndarray) or size == 1 else math.inf
    return None


def description(read: Reader, name: str) -> object:
    return MISSING if (array := read()) is MISSING else str(getattr(array, name, None))
