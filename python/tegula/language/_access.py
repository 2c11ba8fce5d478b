"""What the reads, stores and calls of a rewritten function become.

A plain function gets no more than this. It runs as Python, but what it does to variables and to Python's own state is
seen, so that nothing is lost in silence. A traced function gets a `Scope`, which adds names and control flow.
"""

from __future__ import annotations

import abc
import copy
import dataclasses
import functools
import inspect
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from types import BuiltinFunctionType, FunctionType, MethodType, MethodWrapperType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from tegula._core import Error, UnsupportedError
from tegula.language import _containers, _mistakes
from tegula.language._containers import (
    CONTAINERS,
    POSITION,
    SCALARS,
    by_value,
    entry_key,
    map_new,
    note_write,
    read_whole,
)
from tegula.language._errors import WrongName, core, error
from tegula.language._math import Select, if_then_else, where
from tegula.language._plain import observed
from tegula.language._state import ABSENT, Choice
from tegula.language._trace import Trace, builder
from tegula.language._values import Buffer, Expr, Op, Point, Variable, folded, node, store, truth


class _Index:
    def __getitem__(self, index: object) -> object:
        return index


def home(read: Any) -> object:
    """The cell or the globals where `read`, which is `lambda: name`, finds it."""
    return read.__closure__[0] if read.__closure__ else read.__globals__


def _is_run_time_bool(value: object) -> bool:
    return isinstance(value, Expr) and value.dtype == "bool"


def _is_record(kind: object) -> bool:
    """Whether it is a class whose instances only hold what they are given."""
    if not isinstance(kind, type):
        return False
    return kind in (dict, deque, SimpleNamespace) or dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")


class _Managed:
    """A context manager of the user's. If it swallows an exception, `on_swallow` is called while that is current."""

    def __init__(self, manager: Any, on_swallow: Callable[[], None]) -> None:
        self._manager, self._on_swallow = manager, on_swallow

    def __enter__(self) -> Any:
        return self._manager.__enter__()

    def __exit__(self, kind: object, *details: object) -> Any:
        swallows = self._manager.__exit__(kind, *details)
        if kind is not None and swallows:
            self._on_swallow()
        return swallows


class Access:
    index = _Index()
    _folds_choices = False

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._state = trace.state
        self._held: list[Callable[[], None]] = []
        self._lent: list[tuple[Variable, Any]] = []
        """The variables that plain functions have read from entries and attributes, and when."""

    # ---- Stores.

    def snapshot(self, name: str, value: Any, copies: bool = True) -> Any:
        """What an entry or an attribute takes of `value`."""
        return by_value(value, depth=0)

    def _stored(self, old: Any, value: Any) -> bool:
        """Stores `value` if `old` is a variable, unless `value` is a new variable or no scalar."""
        if not isinstance(old, Variable) or not isinstance(value, SCALARS) or not self._trace.is_open(old._block):
            return False
        if isinstance(value, Variable) and not value._named:
            return False
        store(old, value)
        for lent, moment in self._lent:  # As in Python, the assignment does not change what was read before it.
            if lent._written is old._written and lent._moment is None:
                lent._moment, lent._named, lent._listed = moment, True, False
        self._lent = [pair for pair in self._lent if pair[0]._moment is None]
        return True

    def assign_outer(self, name: str, value: Any, read: Callable[[], Any], updates: bool) -> Any:
        try:
            old = read()
        except NameError:
            old = ABSENT
        if self._stored(old, value):
            return old
        value = self.snapshot(name, value)
        note_write(self._state, home(read), name, old, value, updates)
        return value

    def store(self, value: Any, owner: Any, index: Any, updates: bool, is_literal: bool) -> None:
        if isinstance(owner, (Buffer, Expr)):
            owner[index] = value
            return
        if isinstance(owner, list) and isinstance(index, slice):
            _containers.change(
                self._state, owner, "__setitem__", index, self.snapshot("value", list(self.whole(value)))
            )
            return
        if not isinstance(owner, (dict, list)) and (method := self._special(owner, "__setitem__")):
            method(index, self.snapshot("value", value))
            return
        _mistakes.check_index(owner, index)
        present = index in owner if isinstance(owner, Mapping) else isinstance(owner, (Sequence, np.ndarray))
        old = owner[index] if present else ABSENT
        if not self._stored(old, value):
            owner[index] = value = self.snapshot("value", value)
            if (key := entry_key(owner, index)) is not None:
                note_write(self._state, owner, key, old, value, updates)
                if is_literal:
                    self._state.flag(owner, key)

    def store_attribute(self, value: Any, owner: Any, name: str, updates: bool, is_literal: bool = False) -> None:
        old = inspect.getattr_static(owner, name, ABSENT)
        if isinstance(old, property) and old.fset:
            self.callee(old.fset)(owner, self.snapshot("value", value))
            return
        if inspect.ismemberdescriptor(old) or isinstance(owner, tuple):
            old = getattr(owner, name, ABSENT)
        if isinstance(value, SCALARS) and self._stored(old, value):
            return
        value = self.snapshot("value", value)
        setattr(owner, name, value)
        note_write(self._state, owner, name, old, value, updates)
        if is_literal:
            self._state.flag(owner, name)

    def delete(self, owner: Any, index: Any) -> None:
        if isinstance(owner, CONTAINERS):
            _containers.change(self._state, owner, "__delitem__", index)
        else:
            del owner[index]

    def updated(self, operation: str, name: str, old: Any, value: Any) -> Any:
        """`old` after `old += value`, where `operation` is "iadd", or the like."""
        if method := self._special(old, f"__{operation}__"):
            return method(value)
        if isinstance(old, np.ndarray):
            self._state.read(old, POSITION, updates=True)
            self._state.write(old, POSITION, object(), object(), updates=True)
        if operation in ("iand", "isub", "ixor"):
            old, value = _containers.compared(old), _containers.compared(value)
        if isinstance(old, CONTAINERS) and (type(old) not in (list, dict) or operation == "imul"):
            return _containers.call(self._state, getattr(operator, operation), old, value)
        return getattr(operator, operation)(old, self._added(name, old, value))

    def _added(self, name: str, owner: Any, value: Any) -> Any:
        """The right side of `owner += value` or the like, whose items a list or a dict takes as they are now."""
        if type(owner) not in (list, dict) or not isinstance(value, Iterable):
            return value
        items = by_value(self.snapshot(name, type(owner)(self.whole(value))))
        if isinstance(owner, list):
            self._state.read(owner, len, updates=True)
            self._state.write(owner, len, len(owner), len(owner) + len(items), updates=True)
        else:
            for key, item in items.items():
                note_write(self._state, owner, key, owner.get(key, ABSENT), item)
        return items

    def values(self, items: Iterable[Any]) -> list[Any]:
        """What is about to be stored to several places, taken before the first store."""
        return [+item if isinstance(item, Variable) and item._named else item for item in items]

    def lost(self, name: str, old: Any, value: Any, is_dead: bool) -> Any:
        """Comes before a function rebinds a name that stood for `old`. `is_dead` if nothing reads it later."""
        if isinstance(old, Point) and isinstance(value, SCALARS):
            failure = error(
                f"this only rebinds the name `{name}`, and does not store to {old!r}",
                "decorate the function with @T.macro and annotate such a parameter with T.Ref, or return the value",
            )
            if is_dead:
                raise failure
            self._trace.unstored = value, failure
        elif self._trace.unstored is not None and self._trace.unstored[0] is old:
            self._trace.unstored = value, self._trace.unstored[1]
        return value

    def discard(self, value: Any) -> None:
        """The result of a call that is a statement."""
        unstored = self._trace.unstored
        if unstored is not None and isinstance(value, Expr) and value is unstored[0]:
            raise unstored[1]

    # ---- Reads. With `updates`, the value goes only into an augmented assignment to the same place.

    def _found(self, value: Any, owner: Any, key: Any) -> Any:
        if not isinstance(value, Variable):
            if not isinstance(value, (*SCALARS, str)):
                self._state.date(value, owner)
            return value
        lent = copy.copy(value)
        self._lent.append((lent, self._trace.builder.now()))
        return lent

    def outer(self, name: str, value: Any, read: Callable[[], Any], updates: bool) -> Any:
        if isinstance(value, ModuleType):
            return value
        owner = home(read)
        self._state.date(owner, self._state)
        self._state.read(owner, name, updates)
        return self._found(value, owner, name)

    def item(self, owner: Any, index: Any, updates: bool) -> Any:
        if isinstance(owner, (Buffer, Expr)):
            return owner[index]
        _mistakes.check_index(owner, index)
        _containers.check_key(index, owner)
        key = entry_key(owner, index)
        if key is not None:
            self._state.read(owner, key, updates, may_be_absent=hasattr(type(owner), "__missing__"))
            # Which entry an index means depends on the length, unless it counts back to one that this round added.
            if isinstance(owner, list) and (index < 0) != self._state.is_new_in_round(owner, key):
                self._state.read(owner, len)
        elif isinstance(index, slice):
            read_whole(self._state, owner, only_length=True)
            for place in range(len(owner))[index] if isinstance(owner, list) else ():
                self._state.read(owner, place)
        if isinstance(owner, np.ndarray):
            self._state.read(owner, POSITION)
        value = (self._special(owner, "__getitem__") or functools.partial(operator.getitem, owner))(index)
        if isinstance(owner, dict) and key not in owner:
            self._state.stand_in(owner, key, value)
        return self._found(value, owner, key)

    def attribute(self, owner: Any, name: str, updates: bool) -> Any:
        if isinstance(owner, (Buffer, Expr)):
            return getattr(owner, name)
        if type(owner) in CONTAINERS or _containers.inherits(owner, name):
            return _containers.method(self._state, owner, name)
        if isinstance(owner, ModuleType):
            self._state.date(owner, self._state)
        self._state.read(owner, name, updates)
        member = getattr(type(owner), name, None)
        if type(member) is property and member.fget and (getter := self._observed(member.fget)) is not member.fget:
            return self._found(getter(owner), owner, name)
        return self._found(getattr(owner, name), owner, name)

    def whole(self, value: Any, only_length: bool = False) -> Any:
        """A value that is about to be gone through."""
        read_whole(self._state, value, only_length)
        return value

    def entire(self, value: Any) -> Any:
        """The same, with the containers in it."""
        _containers.read_deeply(self._state, value)
        return value

    def compared(self, value: Any) -> Any:
        """An operand, whose members are compared with the other's if it is a set."""
        return _containers.compared(value)

    def identical(self, left: Any, right: Any) -> Any:
        """`left is right`. Python has only one True and one False, so a run-time bool is one of them."""
        for value, other in ((left, right), (right, left)):
            if _is_run_time_bool(value) and type(other) is bool:
                return truth(value) if other else self.negate(value)
        return left is right

    def matched(self, subject: Any) -> Any:
        """That of a `match` with `True` or `False` among its patterns."""
        if _is_run_time_bool(subject):
            raise error(f"`match` cannot choose by {subject!r}, which is known only at run time", "use `if`")
        for part in subject if isinstance(subject, (tuple, list)) else ():
            self.matched(part)
        return subject

    def contains(self, item: Any, owner: Any, is_set_display: bool = False) -> Any:
        return _containers.contains(self._state, item, owner, is_set_display)

    def negate(self, value: Any) -> Any:
        condition = truth(self.whole(value, True))
        return Expr(core.unary(Op.Not, condition._node())) if isinstance(condition, Expr) else not condition

    def hold(self, value: Any) -> Any:
        """An operand. If a later one stores to a variable in it before `release`, that keeps the value it has now."""
        on_store = {"_moment": self._trace.builder.now(), "_listed": False}
        self._held.append(on_store.clear)
        return self._watched(value, on_store)

    def _watched(self, value: Any, on_store: dict[str, Any]) -> Any:
        if isinstance(value, slice):
            return slice(*self._watched((value.start, value.stop, value.step), on_store))
        if not isinstance(value, Variable) or not value._named or value._moment is not None:
            return map_new(self._state, lambda item: self._watched(item, on_store), value)
        held = copy.copy(value)
        value._watchers.append(lambda: vars(held).update(on_store))
        return held

    def captured(self, value: Any) -> Any:
        """An argument for a later call. A variable keeps the value it has now, but can still be a T.Ref."""
        if not isinstance(value, Variable) or by_value(value) is value or value._moment is not None:
            return value
        kept = copy.copy(value)
        kept._moment = self._trace.builder.now()
        return kept

    def release(self, last: Any, count: int) -> Any:
        for _ in range(count):
            self._held.pop()()
        return last

    # ---- Calls.

    def _for_plain_functions(self) -> Access:
        return self

    def _special(self, owner: Any, name: str) -> Any:
        """The method that an operator calls, if it is written in Python and can be observed."""
        found = None if isinstance(owner, (Expr, Buffer)) else getattr(type(owner), name, None)
        function: Any = self._observed(found)
        return None if function is found else MethodType(function, owner)

    def _observed(self, function: Any) -> Any:
        is_observable = type(function) is FunctionType and self._trace.builder.in_launch
        return observed(function, self._for_plain_functions) if is_observable else function

    def _unobserved(self, function: Any) -> Any:
        """What cannot be looked into is taken to read all that it is given. Tegula's own functions note their reads."""
        module = function.__module__ if type(function) in (FunctionType, type) else type(function).__module__
        if str(module).startswith("tegula."):
            return function
        return lambda *arguments, **keywords: _containers.call(self._state, function, *arguments, **keywords)

    def callee(self, function: Any) -> Any:
        """What to call in place of `function`."""
        kind = type(function)
        if not self._trace.builder.in_launch:
            return function
        if kind is FunctionType:
            return found if (found := self._observed(function)) is not function else self._unobserved(function)
        if kind is MethodType:
            return MethodType(self.callee(function.__func__), function.__self__)
        if kind is functools.partial and function.func is _containers.change:
            return function
        if kind is functools.partial:
            return functools.partial(self.callee(function.func), *function.args, **function.keywords)
        if _is_record(function):
            function = self._unobserved(function) if function in (dict, deque) else function
            return lambda *arguments, **keywords: function(*by_value(arguments), **by_value(keywords))
        if function is functools.partial:
            return self._partial
        if (
            kind in (type, abc.ABCMeta)
            and function.__new__ is object.__new__
            and type(function.__init__) is FunctionType
        ):
            return functools.partial(self._construct, function)
        if function is map:
            return lambda applied, *sources: map(self.callee(applied), *map(self.whole, sources))
        if kind is BuiltinFunctionType:
            stand_ins = {next: self._next, getattr: self._getattr, hasattr: self._hasattr, setattr: self._setattr}
            if function in stand_ins:
                return stand_ins[function]
        if kind is MethodWrapperType and function.__name__ == "__next__":
            return functools.partial(self._next, function.__self__)
        return self._special(function, "__call__") or self._unobserved(_mistakes.checked(function))

    def _partial(self, /, *arguments: Any, **keywords: Any) -> Any:
        function, *held = map(self.captured, arguments)
        return functools.partial(function, *held, **{k: self.captured(v) for k, v in keywords.items()})

    def _construct(self, kind: Any, /, *arguments: Any, **keywords: Any) -> Any:
        """A constructor that is given a variable is observed, so that an attribute takes its value."""
        if all(by_value(value) is value for value in (*arguments, *keywords.values())):
            return kind(*arguments, **keywords)
        instance = object.__new__(kind)
        self.callee(kind.__init__)(instance, *arguments, **keywords)
        return instance

    def convert(self, function: Any, /, *arguments: Any) -> Any:
        """`int(x)` or the like, with which a `try` may ask whether `x` is known."""
        try:
            return function(*arguments)
        except Error as failure:
            self._trace.answer = failure
            raise

    def catch(self) -> None:
        """Starts an `except`. To go on after a refusal would give a kernel that does what Python never would."""
        failure = sys.exc_info()[1]
        is_answer = isinstance(failure, (WrongName, UnsupportedError, AssertionError)) or failure is self._trace.answer
        if isinstance(failure, Error) and not is_answer and self._trace.builder.in_launch:
            raise failure

    def managed(self, manager: Any) -> Any:
        """That of a `with`, which may end an exception as `except` does."""
        is_foreign = not type(manager).__module__.startswith("tegula.")
        return _Managed(manager, self.catch) if is_foreign and isinstance(manager, AbstractContextManager) else manager

    def _next(self, iterator: Iterator[Any], *default: Any) -> Any:
        _containers.advance(self._state, iterator)
        return next(iterator, *default)

    def _hasattr(self, owner: Any, name: str) -> bool:
        self._state.read(owner, name, may_be_absent=True)
        return hasattr(owner, name)

    def _getattr(self, owner: Any, name: str, *default: Any) -> Any:
        self._state.check_default(owner, name, default[0] if default else None)
        if not default or self._hasattr(owner, name):
            return self.attribute(owner, name, False)
        if default[0] is not None:
            self._state.stand_in(owner, name, default[0])
        return default[0]

    def _setattr(self, owner: Any, name: str, value: Any) -> None:
        self.store_attribute(value, owner, name, False)

    def choice(self) -> Choice:
        return Choice(self._state, lambda: self._trace.builder.now().changes)

    def _perhaps(self, make: Callable[[], Any]) -> Any:
        """An operand that the kernel may skip. To Python's state, it is a run-time branch."""
        self._state.open()
        self._state.describe(is_loop=False, repeats=False, skippable=True)
        value = make()
        self._state.close()
        return value

    def call_lazily(self, function: Any, ready: tuple[Any, ...], /, *later: Callable[[], Any], **named: Any) -> Any:
        """A call that may be of T.if_then_else, where an atomic or a macro in the side not taken must not run."""
        if not any(function is choice for choice in (if_then_else, Select, where)):
            values = [*map(self.hold, ready), *(self.hold(make()) for make in later)]
            keywords = {name: self.hold(make()) for name, make in named.items()}
            self.release(None, len(values) + len(keywords))
            return self.callee(function)(*values, **keywords)
        condition, then, otherwise = inspect.signature(function).bind(*ready, *later, **named).args
        values = [condition if ready else condition()]

        def side(make: Callable[[], Any]) -> Any:
            values.append(self._perhaps(make) if isinstance(values[0], Expr) else make())
            return node(values[-1])

        chosen = core.choose_lazily(builder(), node(values[0]), lambda: side(then), lambda: side(otherwise))
        if self._folds_choices and function is if_then_else and not named:
            return folded(chosen) if chosen.type == "int32" else Expr(chosen)
        return Expr(chosen) if any(isinstance(value, Expr) for value in values) else function(*values)
