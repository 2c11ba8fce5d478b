"""What the statements of a rewritten function call. Each runs as Python if it can, and is traced otherwise."""

from __future__ import annotations

import builtins
import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tegula import _core
from tegula.language._access import Access, home
from tegula.language._containers import SCALARS, keep, map_new
from tegula.language._control import Loop, ThreadIndex, serial
from tegula.language._errors import core, error, plain_text
from tegula.language._names import Names
from tegula.language._trace import Trace, builder
from tegula.language._values import Buffer, Expr, Variable, node, store, truth

_MOST_UNROLLED = 100_000
_MOST_UNROLLED_IN_ALL = 1_000_000


class _FailedAssertion(_core.Error, AssertionError):
    """An `assert` that failed while tracing."""


class _Branch:
    def __init__(self, trace: Trace, condition: Any, tested: Sequence[object] = ()) -> None:
        self._trace = trace
        self._tested = tested
        self._condition = truth(condition)

    def then(self) -> bool:
        if isinstance(self._condition, bool):
            return self._condition
        if self._trace.signature.is_locating_sizes:
            raise error(
                f"`if` tests {self._condition!r} before its T.const sizes are known", "annotate the tensors first"
            )
        core.open_if(builder(), condition := self._condition._node())
        self._trace.open("branch", None, self._tested)
        self._trace.blocks[-1].condition = condition
        return True

    def otherwise(self) -> bool:
        if isinstance(self._condition, bool):
            return not self._condition
        core.open_else(builder())
        first = self._trace.blocks[-1]
        self._trace.end()
        self._trace.open_else(first)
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
            self._trace.blocks[-1].is_parallel = source.is_parallel
            self._trace.blocks[-source.depth].counters = [value._node() for value in values]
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

        self._trace.open("loop")  # Every round reads what the condition does.
        if core.open_while(builder(), make):
            self._opened = 1
            self._trace.describe(None)
            return True
        self._trace.dissolve()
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


class Scope(Access):
    """The names and the control flow of one call of a traced function."""

    _folds_choices = True

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self._depth = len(trace.blocks)
        self._names = Names(trace)
        self.given: dict[str, Any] = {}
        """The arguments of a macro that it took by value."""

    def _for_plain_functions(self) -> Access:
        return Access(self._trace)

    # ---- Names.

    def expect(self, *names: str) -> None:
        self._trace.names = names

    def snapshot(self, name: str, value: Any, copies: bool = True) -> Any:
        """`value` as it is now: later stores do not change it."""
        if isinstance(value, Variable) and not value._named:
            value._named = True
            return value
        if isinstance(value, Expr):
            bound = value._bound(name)
            if bound is not value and type(bound) is Expr:
                self._trace.blocks[-1].loaded.append(bound._node())
            return bound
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

    def introduce(self, name: str, value: Any, may_carry: bool = False) -> Any:
        """Binds a name without storing to what it was. A variable stays one."""
        self._names.bind(name, value, may_carry)
        if not isinstance(value, SCALARS):
            self._state.meet(value)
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
        old = self._names.value(name)
        return old if self._stored(old, value) else self.introduce(name, self.snapshot(name, value), may_carry=True)

    def assign_parameter(self, name: str, value: Any, is_dead: bool) -> Any:
        return self.lost(name, self.given.get(name), self.assign(name, value), is_dead)

    def recall(self, value: Any, updates: bool, *names: str) -> Any:
        """A read of the first name, and of the others by the inner function that it stands for."""
        for name in names:
            self._names.read(name, updates)
        return value

    def renew(self, value: Any, read: Callable[[], Any]) -> Any:
        """Comes before a function binds a name of its own that an inner one declares nonlocal."""
        self._state.renew(home(read))
        return value

    def unpack(self, value: Any, snapshots: bool, starred: bool, *names: str) -> list[Any]:
        values = [value] if isinstance(value, Expr) else list(self.whole(value))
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
        return self._names.expire(name)

    def declare(self, name: str, value: Any, annotation: Any) -> Any:
        return self.introduce(name, self._trace.signature.declare(value, annotation))

    def _found(self, value: Any, owner: Any, key: Any) -> Any:
        if key is not None:
            # A variable is not held in `v = make().total`.
            if not isinstance(value, Variable) or self._state.has_met(owner):
                keep(self._state, value, owner)
            self._state.meet(owner)
        if isinstance(value, Variable) and value._listed:
            value = copy.copy(value)
            value._picked = True
        return value

    # ---- Control flow.

    def count_reads(self) -> int:
        return len(self._trace.reads)

    def branch(self, reads_before: int, condition: Any) -> _Branch:
        return _Branch(self._trace, self.whole(condition, True), self._trace.reads[reads_before:])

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
        then, otherwise = ((lambda side=side: node(self._perhaps(side))) for side in sides)
        chosen = core.choose_lazily(builder(), condition._node(), then, otherwise)
        self._trace.lazy_operands -= 1
        return Expr(chosen)

    def choose(self, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        condition = truth(self.whole(condition, True))
        if isinstance(condition, bool):
            return then() if condition else otherwise()
        return self._either(condition, then, otherwise)

    def chain(self, conjunction: bool, tested: bool, first: Any, *rest: Callable[[], Any]) -> Any:
        """`first and ...`, or `first or ...`. Where it is only `tested`, a bool does as well as Python's value."""
        if not rest:
            return first
        condition = truth(self.whole(first, True))
        if isinstance(condition, bool):
            return self.chain(conjunction, tested, rest[0](), *rest[1:]) if condition == conjunction else first

        def remainder() -> Any:
            value = self.chain(conjunction, tested, rest[0](), *rest[1:])
            if not tested and isinstance(value, SCALARS) and not (type(value) is int and value in (0, 1)):
                return value
            value = truth(value)
            return value.astype("bool") if isinstance(value, Expr) else value

        if conjunction:
            return self._either(condition, remainder, lambda: False)
        return self._either(condition, lambda: True if tested or condition.dtype == "bool" else condition, remainder)

    def compare(self, left: Any, test: Callable[[Any, Any], Any], make: Callable[[], Any], *links: Any) -> Any:
        left, right = self.hold(left), self.release(make(), 1)
        rest = [lambda: self.compare(right, *links)] if links else []
        return self.chain(True, True, test(left, right), *rest)
