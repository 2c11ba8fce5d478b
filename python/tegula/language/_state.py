"""Python's own state in a trace: entries, attributes and outer names.

The body of a run-time loop or branch runs once as Python, however often the kernel takes it. So what it changes has no
single value after it, nor in the loop's next round. Only reading it then is an error.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tegula.language._errors import core, error

CARRY_HINT = "to carry a value, use T.alloc_var or a buffer; a loop over a list, such as list(range(n)), is unrolled"
ABSENT = object()
"""What a place holds before it is made, and after it is deleted."""
_SEVERAL = object()
_Place = tuple[int, Any]


def same(first: Any, second: Any) -> bool:
    """Whether they are one object, or numbers, strings or tuples that nothing tells apart."""
    if first is second or type(first) is not type(second):
        return first is second
    if type(first) is tuple:
        return len(first) == len(second) and (all(map(operator.is_, first, second)) or all(map(same, first, second)))
    if isinstance(first, (float, np.floating)):
        return float(first).hex() == float(second).hex()
    return isinstance(first, (int, str, bytes, np.integer, np.bool_)) and bool(first == second)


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
    listed: dict[int, set[Any]] = field(default_factory=dict)
    """The dicts and sets of which it asks what keys they have, each with the keys that it had assigned by then."""

    def note_listing(self, owner: int, assigned: Iterable[Any] = ()) -> None:
        if owner not in self.listed:
            self.listed[owner] = {*assigned, *(key for holder, key in self.before if holder == owner)}


class _Write(NamedTuple):
    value: Any
    where: str
    may_be_cached: bool


class _Unknown(NamedTuple):
    """A place with no single value."""

    where: str
    only_presence: bool
    """Whether it has one value if it exists at all."""


def _changed(where: str) -> Exception:
    return error(f"this reads a Python value that a run-time loop or branch changes at {where}", CARRY_HINT)


class State:
    def __init__(self) -> None:
        self._clock = itertools.count()
        self._made: dict[int, tuple[int, object]] = {}
        """When each object was made, or -1 if before the trace. Each is held, so that its id stays its own."""
        self._met: set[int] = set()
        """The objects that a traced function holds."""
        self._bodies = [_Body(0)]
        self._latest: dict[_Place, _Write] = {}
        self._unknown: dict[int, dict[Any, _Unknown]] = {}
        self._defaults: dict[_Place, Any] = {}
        self._flags: set[_Place] = set()
        """The places set to True or a literal, of which nothing has asked more since than whether they exist."""
        self._cached: dict[_Place, _Write] = {}
        """The places that a body which may be skipped has filled, as a cache does."""
        self._log: list[_Place] = []
        """Every read, in order."""

    def date(self, value: object, owner: object = None) -> None:
        """An object is taken to be as old as the `owner` that it is first found in, and new if it has none."""
        if id(value) not in self._made:
            made = next(self._clock) if owner is None else self._made.get(id(owner), (-1,))[0]
            self._made[id(value)] = made, value

    def meet(self, value: object, owner: object = None) -> None:
        self.date(value, owner)
        self._met.add(id(value))

    def has_met(self, value: object) -> bool:
        return id(value) in self._met

    def renew(self, owner: object) -> None:
        self._made[id(owner)] = next(self._clock), owner
        self._unknown.pop(id(owner), None)

    def read(self, owner: object, key: Any, updates: bool = False, may_be_absent: bool = False) -> None:
        self.date(owner)
        body, place = self._bodies[-1], (id(owner), key)
        self._log.append(place)
        if not updates:
            unknown = self._unknown.get(id(owner), {}).get(key)
            if unknown and (may_be_absent or not unknown.only_presence):
                raise _changed(unknown.where)
            body.read.add(place)
            if not may_be_absent:
                self._flags.discard(place)
        if place not in body.before:
            (body.updated if updates else body.used).add(place)

    def is_new_in_round(self, owner: object, key: Any) -> bool:
        """Whether the open loops have made this place."""
        inside = itertools.dropwhile(lambda body: not body.repeats, self._bodies)
        return any(body.before.get((id(owner), key)) is ABSENT for body in inside)

    def inherit_age(self, value: object, owner: object) -> None:
        """For an object that only the first round would make, and that `owner` keeps for the others."""
        self.date(owner)
        self._made[id(value)] = self._made[id(owner)][0], value

    def stand_in(self, owner: object, key: Any, default: Any) -> None:
        """Comes after a read that took `default` for a missing entry, as a count does that starts from 0."""
        self._defaults[id(owner), key] = default

    def check_default(self, owner: object, key: Any, default: Any) -> None:
        """Comes with a read that takes `default` for a missing entry. For a cache, that would be the same value."""
        cached = self._cached.get((id(owner), key))
        if cached and isinstance(default, (int, float, str, np.number)) and not same(default, cached.value):
            raise _changed(cached.where)

    def read_keys(self, owner: object) -> None:
        """A read of which entries it has, which is wrong if one of them may not exist."""
        self._bodies[-1].note_listing(id(owner))
        for key, unknown in self._unknown.get(id(owner), {}).items():
            if unknown.only_presence or self._latest[id(owner), key].value is ABSENT:
                self.read(owner, key, may_be_absent=True)

    def write(
        self, owner: object, key: Any, old: Any, new: Any, updates: bool = False, may_be_cached: bool = True
    ) -> None:
        self.date(owner)
        unknown = self._unknown.get(id(owner), {})
        old = self._defaults.pop((id(owner), key), old) if old is ABSENT else old
        self._bodies[-1].before.setdefault((id(owner), key), _SEVERAL if key in unknown else old)
        self._latest[id(owner), key] = _Write(new, core.user_line(), may_be_cached)
        self._cached.pop((id(owner), key), None)
        self._flags.discard((id(owner), key))
        if new is True:
            self.flag(owner, key)
        if not updates:
            unknown.pop(key, None)

    def flag(self, owner: object, key: Any) -> None:
        """Comes after a write that may only say "not the first time". A cache's value would be used."""
        if self._made[id(owner)][0] >= 0:  # An object from before the trace more likely lists the warnings given.
            self._flags.add((id(owner), key))

    def open(self) -> None:
        self._bodies.append(_Body(next(self._clock)))

    def describe(self, is_loop: bool, repeats: bool, skippable: bool) -> None:
        """Says how often the innermost body runs."""
        body = self._bodies[-1]
        body.is_loop, body.repeats, body.skippable = is_loop, repeats, skippable

    def jump(self) -> None:
        next(body for body in reversed(self._bodies) if body.is_loop).skippable = True

    def close(self) -> None:
        body, outer = self._bodies.pop(), self._bodies[-1]
        outer.read |= body.read
        outer.used |= body.used - outer.before.keys()
        outer.updated |= body.updated - outer.before.keys()
        for owner, assigned in body.listed.items():
            outer.note_listing(owner, assigned)
        for place, old in body.before.items():
            (owner, key), new = place, self._latest[place]
            outer.before.setdefault(place, old)
            # A cache fills a place that it has found empty, and every later look-up would make the same value.
            is_cached = (old is None or old is ABSENT) and place in body.used and new.may_be_cached
            if same(old, new.value) or self._made[owner][0] >= body.start:
                continue
            if is_cached and place not in self._flags:
                if body.skippable:
                    self._cached[place] = new
                continue
            was_listed = (old is ABSENT or new.value is ABSENT) and key not in body.listed.get(owner, (key,))
            if body.repeats and (was_listed or place in body.used or (place in body.updated and place in body.read)):
                raise error(
                    "a run-time loop cannot carry this Python value to its next round", CARRY_HINT, where=new.where
                )
            accumulates = body.repeats and place in body.updated
            if body.skippable or accumulates:
                self._unknown.setdefault(owner, {})[key] = _Unknown(new.where, old is ABSENT and not accumulates)


class Choice:
    """One `if`. A place that it tests and then fills is no cache if it also does something in the kernel."""

    def __init__(self, state: State, count_effects: Callable[[], int]) -> None:
        self._state = state
        self._count_effects = count_effects
        self._start = len(state._log)

    def test(self, condition: Any) -> Any:
        self._effects = self._count_effects()
        self._tested = {place: self._state._latest.get(place) for place in self._state._log[self._start :]}
        return condition

    def end(self) -> None:
        latest = self._state._latest
        filled = [place for place, earlier in self._tested.items() if latest.get(place) is not earlier]
        for place in filled if filled and self._count_effects() != self._effects else ():
            latest[place] = latest[place]._replace(may_be_cached=False)
