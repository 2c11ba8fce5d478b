"""Python's own state in a trace: entries, attributes and outer names.

The body of a run-time loop or branch runs once as Python, however often the kernel takes it. So what it changes has no
single value after it, nor in the loop's next round. Reading it then gives a warning: plain functions assign unseen, so
it may have been set again.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import Any

from tegula.language._errors import core, warn

_HINT = "to carry a value, use T.alloc_var or a buffer; a loop over a list, such as list(range(n)), is unrolled"
_SEVERAL = object()
_Place = tuple[int, Any]


def same(first: Any, second: Any) -> bool:
    """Whether they are one object, or numbers, strings or tuples that nothing tells apart."""
    if type(first) is type(second) is tuple:
        return len(first) == len(second) and all(map(same, first, second))
    if type(first) is type(second) is float:
        return bool(first.hex() == second.hex())
    return first is second or (type(first) is type(second) and isinstance(first, (int, str)) and first == second)


@dataclass
class _Body:
    """What a run-time loop or branch has done so far."""

    start: int
    is_loop: bool = False
    repeats: bool = False
    skippable: bool = False
    before: dict[_Place, Any] = field(default_factory=dict)
    """The old value of each place that it assigns."""
    used: set[_Place] = field(default_factory=set)
    """The places whose old value it reads."""
    read: set[_Place] = field(default_factory=set)
    """The places that it reads, before or after it assigns them."""
    updated: set[_Place] = field(default_factory=set)
    """Those whose old value goes only into their new one, as with a count of traces."""


class State:
    def __init__(self) -> None:
        self._clock = itertools.count()
        self._met: dict[int, tuple[int, object]] = {}
        """When each object was made, or -1 if before the trace. Each is held, so that its id stays its own."""
        self._bodies = [_Body(0)]
        self._latest: dict[_Place, tuple[Any, str]] = {}
        self._unknown: dict[int, dict[Any, str]] = {}
        """The keys of each object that have no single value, and the lines that changed them."""

    def meet(self, value: object, owner: object = None) -> None:
        """An object is taken to be as old as the `owner` that it is first found in, and new if it has none."""
        if id(value) not in self._met:
            made = next(self._clock) if owner is None else self._met.get(id(owner), (-1,))[0]
            self._met[id(value)] = made, value

    def has_met(self, value: object) -> bool:
        return id(value) in self._met

    def renew(self, owner: object) -> None:
        self._met[id(owner)] = next(self._clock), owner
        self._unknown.pop(id(owner), None)

    def check(self, owner: object, *keys: Any) -> None:
        """Warns of a read of these keys, or without any of the whole object, if it has no single value."""
        unknown = self._unknown.get(id(owner), {})
        for key in keys or unknown:
            if key in unknown:
                warn(f"this reads a Python value that a run-time loop or branch changes at {unknown[key]}", _HINT)

    def read(self, owner: object, key: Any, updates: bool = False) -> None:
        self.meet(owner, self)
        body, place = self._bodies[-1], (id(owner), key)
        if not updates:
            self.check(owner, key)
            body.read.add(place)
        if place not in body.before:
            (body.updated if updates else body.used).add(place)

    def write(self, owner: object, key: Any, old: Any, new: Any, updates: bool = False) -> None:
        self.meet(owner, self)
        unknown = self._unknown.get(id(owner), {})
        self._bodies[-1].before.setdefault((id(owner), key), _SEVERAL if key in unknown else old)
        self._latest[id(owner), key] = new, core.user_line()
        if not updates:
            unknown.pop(key, None)

    def open(self, rounds: range | None, is_loop: bool) -> None:
        """`rounds` has a loop's values, if they are known."""
        repeats = is_loop and (rounds is None or bool(rounds[1:]))
        self._bodies.append(_Body(next(self._clock), is_loop, repeats, not rounds))

    def jump(self) -> None:
        next(body for body in reversed(self._bodies) if body.is_loop).skippable = True

    def close(self) -> None:
        body, outer = self._bodies.pop(), self._bodies[-1]
        outer.read |= body.read
        outer.used |= body.used - outer.before.keys()
        outer.updated |= body.updated - outer.before.keys()
        for place, old in body.before.items():
            (owner, key), (new, where) = place, self._latest[place]
            outer.before.setdefault(place, old)
            # To fill an empty place changes nothing that could have been used. Caches do that.
            if old is None or same(old, new) or self._met[owner][0] >= body.start:
                continue
            if body.repeats and (place in body.used or (place in body.updated and place in body.read)):
                warn("a run-time loop cannot carry this Python value to its next round", _HINT, where)
            if body.skippable or (body.repeats and place in body.updated):
                self._unknown.setdefault(owner, {})[key] = where
