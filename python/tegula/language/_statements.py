"""TVM's spellings of statements as calls and `with` blocks, which plain functions can use too."""

from __future__ import annotations

import contextlib
from typing import Any

from tegula.language._control import loop_break, thread_binding
from tegula.language._errors import core, error, plain_text, shown, unsupported
from tegula.language._trace import Block, builder, current, next_name
from tegula.language._values import Buffer, Expr, Variable, node

# fmt: off
__all__ = [
    "Assert", "Else", "If", "Then", "While", "bind", "break_loop", "buffer_store", "continue_loop", "evaluate",
    "launch_thread", "reads", "sblock", "thread_return", "writes",
]
# fmt: on


class If:
    """`with T.If(condition):` holds `with T.Then():`, and may hold `with T.Else():` after it."""

    def __init__(self, condition: Any) -> None:
        self._condition = Expr(node(condition))
        self._sides: list[Block] = []

    def __enter__(self) -> None:
        current().choices.append(self)

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            current().choices.pop()
            if not self._sides:
                raise error("T.If needs a `with T.Then():` in it")
            current().builder.close()


class Then:
    """The side of a T.If that runs if its condition holds."""

    _place = 0

    def __enter__(self) -> None:
        trace = current()
        if not trace.choices or len(trace.choices[-1]._sides) != self._place:
            hint = "write `with T.If(c):`, and in it one T.Then and at most one T.Else"
            raise error(f"T.{type(self).__name__} is out of place", hint)
        choice = trace.choices[-1]
        if self._place:
            core.open_else(builder())
            trace.open_else(choice._sides[0])
        else:
            core.open_if(builder(), choice._condition._node())
            trace.open("branch", None)
        choice._sides.append(trace.blocks[-1])

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            current().end()


class Else(Then):
    """The side of a T.If that runs if its condition does not hold."""

    _place = 1


class While:
    """`with T.While(condition):` repeats its body. The variables and elements in `condition` are read at each test."""

    def __init__(self, condition: Any) -> None:
        self._condition = node(condition)

    def __enter__(self) -> None:
        core.open_while(builder(), lambda: self._condition)
        current().open("loop", None)

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            current().close()


def Assert(condition: Any, message: Any, error_kind: str = "RuntimeError") -> contextlib.AbstractContextManager[None]:
    """T.device_assert, which may also head a `with` block."""
    parts = message if isinstance(message, (list, tuple)) else [message]
    core.require(builder(), node(condition), "".join(map(plain_text, parts)))
    return contextlib.nullcontext()


def evaluate(value: Any) -> None:
    """Has no effect: a call has done its work by the time that it is an argument."""


def bind(value: Any, type_annotation: object = None, *, var: object = None) -> Expr:
    """A snapshot of a scalar, as `name = value` takes."""
    if var is not None:
        raise unsupported("T.bind cannot define a variable that was made before", "use the value that it returns")
    return Expr(builder().bind(next_name("value"), node(value)))


def buffer_store(buffer: Any, value: Any, indices: Any, predicate: Any = None) -> None:
    """`buffer[indices] = value`, if `predicate` holds."""
    if not isinstance(buffer, (Buffer, Variable)):
        raise error(f"T.buffer_store takes a buffer, not {shown(buffer)}")
    is_single = isinstance(indices, (list, tuple)) and len(indices) == 1
    place = indices[0] if is_single else indices
    if predicate is None:
        buffer[place] = value
    else:
        with If(predicate), Then():
            buffer[place] = value


break_loop = loop_break


def continue_loop() -> None:
    """`continue`, in the innermost run-time loop."""
    core.jump(builder(), False)
    current().state.jump()


def thread_return() -> None:
    """The threads that get here do nothing more in this launch. The others can still pass its barriers."""
    core.thread_return(builder())


def launch_thread(thread: str, extent: Any) -> Expr:
    """T.thread_binding, in a T.Kernel that has that extent."""
    if not current().builder.in_launch:
        raise unsupported("T.launch_thread cannot start a launch", "write `with T.Kernel(blocks, threads=...)`")
    return thread_binding(0, extent, thread)


def sblock(name: str = "", no_realize: bool = False) -> contextlib.AbstractContextManager[None]:
    """A `with` block that only groups statements."""
    return contextlib.nullcontext()


def reads(*regions: Any) -> None:
    """Has no effect: the compiler finds what a block reads and writes."""


writes = reads
