"""The state of the trace that this thread is making."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from tegula.language._errors import core, error
from tegula.language._state import State


@dataclass(eq=False)
class Block:
    """The body of a launch, a run-time loop or a run-time branch. Names bound in it end with it."""

    kind: str
    ended: bool = False


class Signature:
    """What the body of a trace tells and asks about its parameters. This one has none; a program's is an Interface."""

    @property
    def is_locating_sizes(self) -> bool:
        """Whether some T.const size is still a symbol, until an annotation says where to read it."""
        return False

    def declare(self, value: Any, annotation: Any) -> Any:
        """What a parameter's name stands for once it is annotated."""
        return value

    def reach_launch(self) -> None:
        """From here on, every T.const size must be known."""


@dataclass
class Trace:
    builder: Any
    signature: Signature = field(default_factory=Signature)
    blocks: list[Block] = field(default_factory=lambda: [Block("function")])
    names: tuple[str, ...] = ()
    """What the user is about to call the next buffer or loop variables."""
    lazy_operands: int = 0
    rounds: int = 0
    """Of all loops that have been unrolled."""
    expired: dict[str, str] = field(default_factory=dict)
    """For each name that ended with its block, where it was bound."""
    pass_configs: dict[Any, object] = field(default_factory=dict)
    state: State = field(default_factory=State)

    def open(self, kind: str, rounds: range | None = range(1)) -> None:
        """`rounds` has one value for each time that the block runs, if that is known."""
        self.blocks.append(Block(kind))
        self.state.open(rounds, kind == "loop")

    def end(self) -> None:
        self.blocks.pop().ended = True
        self.state.close()

    def close(self) -> None:
        self.end()
        self.builder.close()


_active: ContextVar[Trace | None] = ContextVar("trace", default=None)


@contextlib.contextmanager
def tracing(trace: Trace) -> Iterator[Trace]:
    token = _active.set(trace)
    try:
        yield trace
    finally:
        _active.reset(token)


def aside() -> contextlib.AbstractContextManager[Trace]:
    """A trace that is part of no program, for functions that only build expressions."""
    return tracing(Trace(core.Builder("", "", 0)))


def is_tracing() -> bool:
    return _active.get() is not None


def current() -> Trace:
    trace = _active.get()
    if trace is None:
        raise error(
            "this can be used only while a kernel is traced",
            "put it in a T.prim_func, or in a jit function that has `with T.Kernel(...)` in its own body",
        )
    return trace


def builder() -> Any:
    """The builder, told which line of the user's is running."""
    active = current().builder
    active.locate()
    return active


def next_name(default: str) -> str:
    names = current().names
    return names[0] if len(names) == 1 else default
