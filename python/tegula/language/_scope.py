"""What the statements of a rewritten function call. Each runs as Python if it can, and is traced otherwise."""

from __future__ import annotations

import builtins
import copy
import inspect
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

from tegula import _core
from tegula.language._containers import SCALARS, change, check_key, contains, entry_key, keep, map_new, method
from tegula.language._control import Loop, ThreadIndex, serial
from tegula.language._errors import core, error, plain_text
from tegula.language._math import Select, if_then_else
from tegula.language._trace import Block, Trace, builder
from tegula.language._values import Buffer, Expr, Op, Variable, folded, node, store, truth

_MOST_UNROLLED = 100_000
_MOST_UNROLLED_IN_ALL = 1_000_000


class _FailedAssertion(_core.Error, AssertionError):
    """An `assert` that failed while tracing."""


class _Index:
    def __getitem__(self, index: object) -> object:
        return index


def _home(read: Any) -> object:
    """The cell or the globals where `read`, which is `lambda: name`, finds it."""
    return read.__closure__[0] if read.__closure__ else read.__globals__


class _Branch:
    def __init__(self, trace: Trace, condition: Any) -> None:
        self._trace = trace
        self._condition = truth(condition)

    def then(self) -> bool:
        if isinstance(self._condition, bool):
            return self._condition
        if self._trace.signature.is_locating_sizes:
            raise error(
                f"`if` tests {self._condition!r} before its T.const sizes are known", "annotate the tensors first"
            )
        core.open_if(builder(), self._condition._node())
        self._trace.open("branch", None)
        return True

    def otherwise(self) -> bool:
        if isinstance(self._condition, bool):
            return not self._condition
        core.open_else(builder())
        self._trace.end()
        self._trace.open("branch", None)
        return True

    def close(self) -> None:
        if not isinstance(self._condition, bool):
            self._trace.close()


class _Iteration:
    """One `for` or `while` statement. A run-time loop runs its body once; any other is unrolled."""

    def __init__(self, trace: Trace, source: Any = (), names: tuple[str, ...] = ()) -> None:
        self._trace = trace
        self._source = source
        self._names = names
        self._depth = len(trace.blocks)
        self._opened = 0
        self._rounds = 0

    def _open(self, count: int, rounds: range | None = None) -> None:
        self._opened = count
        for _ in range(count):
            self._trace.open("loop", rounds)

    def _count_round(self) -> None:
        self._rounds += 1
        self._trace.rounds += 1
        if self._trace.rounds > _MOST_UNROLLED_IN_ALL:
            raise error(
                f"loops on Python values have been unrolled {_MOST_UNROLLED_IN_ALL} times in all", "use range()"
            )
        if self._rounds > _MOST_UNROLLED:
            raise error(
                f"this loop on Python values has been unrolled {_MOST_UNROLLED} times",
                "for a run-time loop, use range() or test a T.alloc_var",
            )

    def values(self) -> Iterator[Any]:
        source = self._source
        if isinstance(source, range):
            source = serial(source.start, source.stop, source.step)
        if isinstance(source, Loop) and (source.constant is None or self._trace.builder.in_launch):
            values = source.open(builder(), list(self._names))
            self._open(source.depth, source.constant)
            return iter([values[0] if len(values) == 1 else tuple(values)])
        if isinstance(source, ThreadIndex):
            return iter([source])
        if isinstance(source, Expr):
            raise error(f"a loop cannot run over the scalar {source!r}", "write range(...) round it")
        return self._unrolled(source.constant if isinstance(source, Loop) else source)

    def _unrolled(self, source: Any) -> Iterator[Any]:
        for value in source:
            self._count_round()
            yield value

    def test(self, condition: Callable[[], Any]) -> bool:
        if self._opened:
            return False
        known: list[bool] = []

        def make() -> Any:
            value = truth(condition())
            if isinstance(value, Expr):
                return value._node()
            known.append(value)
            return None

        if core.open_while(builder(), make):
            self._open(1)
            return True
        self._count_round()
        return known[0]

    def jump(self, breaks: bool) -> bool:
        """Whether Python should jump too."""
        guarded = len(self._trace.blocks) > self._depth + self._opened
        if self._opened:
            if breaks and self._opened > 1:
                raise error("`break` would leave only the last axis of T.grid", "write the loops one inside another")
            core.jump(builder(), breaks)
            self._trace.state.jump()
        elif guarded:
            raise error("an unrolled loop cannot be left under a run-time condition", "loop over range() instead")
        return not guarded

    def otherwise(self) -> None:
        if self._opened:
            raise error("a run-time loop cannot have an `else`")

    def close(self) -> None:
        for _ in range(self._opened):
            self._trace.close()


class Scope:
    """The names of one call of a traced function."""

    index = _Index()
    contains = staticmethod(contains)

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._depth = len(trace.blocks)
        self._names: dict[str, tuple[Any, Block]] = {}
        self._state = trace.state
        self._held: list[Callable[[], None]] = []

    # ---- Names.

    def expect(self, *names: str) -> None:
        self._trace.names = names

    def snapshot(self, name: str, value: Any, copies: bool = True) -> Any:
        """`value` as it is now: later stores do not change it."""
        if isinstance(value, Variable) and not value._named:
            value._named = True
            return value
        if isinstance(value, Expr):
            expression = value._node()
            bound = builder().bind(name, expression)
            return value if type(value) is Expr and bound.same(expression) else Expr(bound)
        if isinstance(value, Buffer) and not value._written.is_whole:
            return Buffer(core.pinned(builder(), value._operand), value.dtype)
        return self._snapshot_items(name, value, copies)

    def _snapshot_items(self, name: str, items: Any, copies: bool) -> Any:
        """A new container keeps the variables of another. With `copies`, a tuple takes the values of picked ones."""

        def held(item: Any) -> Any:
            if isinstance(item, Variable) and not item._named:
                item._named = item._listed = True
            elif isinstance(item, Variable) and item._listed:
                return self.snapshot(name, item) if copies and item._picked and type(items) is tuple else item
            elif isinstance(item, (Variable, Buffer)):
                return self.snapshot(name, item)
            return item if isinstance(item, Expr) else self._snapshot_items(name, item, copies)

        result = map_new(self._state, held, items)
        keep(self._state, result)
        return result

    def added(self, name: str, owner: Any, value: Any) -> Any:
        """The right side of `owner += value` or the like, whose items a list or a dict takes as they are now."""
        is_merged = type(owner) in (list, dict) and isinstance(value, Iterable)
        return self.snapshot(name, type(owner)(value)) if is_merged else value

    def introduce(self, name: str, value: Any) -> Any:
        """Binds a name without storing to what it was. A variable stays one."""
        self._names[name] = (value, self._trace.blocks[-1])
        if not isinstance(value, SCALARS):
            self._state.meet(value)
        self._trace.expired.pop(name, None)
        self._trace.names = ()
        return value

    def _stored(self, old: Any, value: Any) -> bool:
        """Stores `value` if `old` is a variable, unless `value` is a new variable or a buffer."""
        if not isinstance(old, Variable) or isinstance(value, Buffer):
            return False
        if isinstance(value, Variable) and not value._named:
            return False
        store(old, value)
        return True

    def assign(self, name: str, value: Any) -> Any:
        old = self._names.get(name, (None,))[0]
        return old if self._stored(old, value) else self.introduce(name, self.snapshot(name, value))

    def assign_outer(self, name: str, value: Any, read: Callable[[], Any], updates: bool) -> Any:
        try:
            old = read()
        except NameError:
            old = None
        if self._stored(old, value):
            return old
        value = self.snapshot(name, value)
        self._state.write(_home(read), name, old, value, updates)
        return value

    def renew(self, value: Any, read: Callable[[], Any]) -> Any:
        """Comes before a function binds a name of its own that an inner one declares nonlocal."""
        self._state.renew(_home(read))
        return value

    def store(self, value: Any, owner: Any, index: Any, updates: bool) -> None:
        if isinstance(owner, (Buffer, Expr)):
            owner[index] = value
            return
        if isinstance(owner, list) and isinstance(index, slice):
            change(self._state, owner, "__setitem__", index, self.snapshot("value", list(value)))
            return
        present = index in owner if isinstance(owner, Mapping) else isinstance(owner, Sequence)
        old = owner[index] if present else None
        if not self._stored(old, value):
            owner[index] = value = self.snapshot("value", value)
            if (key := entry_key(owner, index)) is not None:
                self._state.write(owner, key, old, value, updates)

    def store_attribute(self, value: Any, owner: Any, name: str, updates: bool) -> None:
        old = inspect.getattr_static(owner, name, None)
        if inspect.ismemberdescriptor(old) or isinstance(owner, tuple):
            old = getattr(owner, name, None)
        if isinstance(value, SCALARS) and self._stored(old, value):
            return
        value = self.snapshot("value", value)
        setattr(owner, name, value)
        self._state.write(owner, name, None if isinstance(old, property) else old, value, updates)

    def unpack(self, value: Any, snapshots: bool, starred: bool, *names: str) -> list[Any]:
        values = [value] if isinstance(value, Expr) else list(value)
        for place in builtins.range(len(value)) if isinstance(value, list) else ():
            self._state.read(value, place)
        if len(values) != len(names) and not starred:
            raise error(f"{len(names)} names are bound to {len(values)} {'value' if len(values) == 1 else 'values'}")
        if not snapshots:
            return values
        labels = names if len(names) == len(values) else ("value",) * len(values)
        return [self._unpacked(label, item) for label, item in zip(labels, values, strict=True)]

    def _unpacked(self, name: str, item: Any, is_entry: bool = False) -> Any:
        """A variable's value, taken before the statement stores to any. A list goes on holding another's."""
        if isinstance(item, Variable) and item._listed and is_entry:
            return item
        if isinstance(item, Variable) and item._named:
            return self.snapshot(name, item)
        return map_new(self._state, lambda part: self._unpacked(name, part, type(item) is not tuple), item)

    def expired(self, name: str) -> bool:
        block = self._names[name][1] if name in self._names else None
        if block is None or not block.ended:
            return False
        del self._names[name]
        self._trace.expired[name] = block.kind
        return True

    def declare(self, name: str, value: Any, annotation: Any) -> Any:
        return self.introduce(name, self._trace.signature.declare(value, annotation))

    # ---- Reads. With `updates`, the value goes only into an augmented assignment to the same place.

    def _found(self, value: Any, owner: Any, key: Any, updates: bool) -> Any:
        if key is not None and not isinstance(value, ModuleType):
            is_held = self._state.has_met(owner)  # as it is not in `v = make().total`
            self._state.read(owner, key, updates)
            if is_held or not isinstance(value, Variable):
                keep(self._state, value, owner)
        if isinstance(value, Variable) and value._listed:
            value = copy.copy(value)
            value._picked = True
        return value

    def outer(self, name: str, value: Any, read: Callable[[], Any], updates: bool) -> Any:
        return self._found(value, _home(read), name, updates)

    def item(self, owner: Any, index: Any, updates: bool) -> Any:
        if isinstance(owner, (Buffer, Expr)):
            return owner[index]
        check_key(index, owner)
        return self._found(owner[index], owner, entry_key(owner, index), updates)

    def attribute(self, owner: Any, name: str, updates: bool) -> Any:
        if type(owner) in (list, dict, OrderedDict, defaultdict):
            return method(self._state, owner, name)
        return self._found(getattr(owner, name), owner, name, updates)

    def whole(self, value: Any, only_length: bool = False) -> Any:
        """A value that is about to be gone through."""
        if isinstance(value, list):
            self._state.check(value, *([len] if only_length else []))
        return value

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

    def release(self, last: Any, count: int) -> Any:
        for _ in builtins.range(count):
            self._held.pop()()
        return last

    # ---- Control flow.

    def branch(self, condition: Any) -> _Branch:
        return _Branch(self._trace, condition)

    def range(self, function: Any) -> Any:
        return serial if function is builtins.range else function

    def loop(self, source: Iterable[Any] | Loop, *names: str) -> _Iteration:
        self.whole(source)
        if type(source) in (tuple, list):
            source = self._snapshot_items("item", source, copies=False)
        return _Iteration(self._trace, source, names)

    def while_loop(self, endless: bool) -> _Iteration:
        if endless:
            raise error("`while True` has no condition for the kernel to test", "loop on a T.alloc_var, and clear it")
        return _Iteration(self._trace)

    def result(self, value: Any) -> Any:
        if any(block.kind != "T.Kernel" for block in self._trace.blocks[self._depth :]):
            raise error("`return` cannot be inside a run-time branch or loop", "keep the result in a T.alloc_var")
        return value

    def check(self, text: str, condition: Any, message: Callable[[], Any] | None) -> None:
        condition = truth(condition)
        if isinstance(condition, Expr):
            if not self._trace.signature.is_locating_sizes:  # the next trace has them as numbers
                core.require(builder(), condition._node(), plain_text(message() if message else text))
        elif not condition:
            raise error(f"assertion failed: {message() if message else text}", kind=_FailedAssertion)

    # ---- Lazy operators.

    def _either(self, condition: Expr, *sides: Callable[[], Any]) -> Expr:
        self._trace.lazy_operands += 1
        then, otherwise = ((lambda side=side: node(side())) for side in sides)
        chosen = core.choose_lazily(builder(), condition._node(), then, otherwise)
        self._trace.lazy_operands -= 1
        return Expr(chosen)

    def choose(self, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        condition = truth(condition)
        if isinstance(condition, bool):
            return then() if condition else otherwise()
        return self._either(condition, then, otherwise)

    def chain(self, conjunction: bool, first: Any, *rest: Callable[[], Any]) -> Any:
        """`first and ...`, or `first or ...`."""
        if not rest:
            return first
        condition = truth(first)
        if isinstance(condition, bool):
            return self.chain(conjunction, rest[0](), *rest[1:]) if condition == conjunction else first

        def remainder() -> Any:
            value = truth(self.chain(conjunction, rest[0](), *rest[1:]))
            return value.astype("bool") if isinstance(value, Expr) else value

        sides = (remainder, lambda: False) if conjunction else (lambda: True, remainder)
        return self._either(condition, *sides)

    def negate(self, value: Any) -> Any:
        condition = truth(value)
        return Expr(core.unary(Op.Not, condition._node())) if isinstance(condition, Expr) else not condition

    def compare(self, left: Any, test: Callable[[Any, Any], Any], make: Callable[[], Any], *links: Any) -> Any:
        left, right = self.hold(left), self.release(make(), 1)
        rest = [lambda: self.compare(right, *links)] if links else []
        return self.chain(True, test(left, right), *rest)

    def call_lazily(self, function: Any, ready: tuple[Any, ...], /, *later: Callable[[], Any], **named: Any) -> Any:
        """A call that may be of T.if_then_else, where an atomic or a macro in the side not taken must not run."""
        if function is not if_then_else and function is not Select:
            values = [*map(self.hold, ready), *(self.hold(make()) for make in later)]
            keywords = {name: self.hold(make()) for name, make in named.items()}
            self.release(None, len(values) + len(keywords))
            return function(*values, **keywords)
        condition, then, otherwise = inspect.signature(function).bind(*ready, *later, **named).args
        values = [condition if ready else condition()]

        def side(make: Callable[[], Any]) -> Any:
            values.append(make())
            return node(values[-1])

        chosen = core.choose_lazily(builder(), node(values[0]), lambda: side(then), lambda: side(otherwise))
        if function is if_then_else and not named:
            return folded(chosen) if chosen.type == "int32" else Expr(chosen)
        return Expr(chosen) if any(isinstance(value, Expr) for value in values) else function(*values)
