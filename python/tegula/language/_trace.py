"""The state of the trace that this thread is making."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from tegula.language._errors import core, error
from tegula.language._state import State


@dataclass(eq=False)
class Block:
    """The body of a launch, a run-time loop or a run-time branch. Names bound in it end with it."""

    kind: str
    start: int = 0
    """How many reads of names came before it."""
    tested: Sequence[object] = ()
    """The reads in its condition."""
    condition: Any = None
    """Of a branch, as the builder's expression."""
    counters: Sequence[Any] = ()
    """The values of a loop's variables, likewise."""
    loaded: list[Any] = field(default_factory=list)
    """The builder's variables for the values that have been named in it."""
    other_side: range = range(0)
    """For an `else`, the numbers of the reads in the side before it."""
    repeats: bool = False
    is_parallel: bool = False
    ended: bool = False
    checks: list[Callable[[], None]] = field(default_factory=list)
    """Called when it ends."""
    is_part_of: Block | None = None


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
    reducer: Any = None
    """That of the enclosing T.attr."""
    state: State = field(default_factory=State)
    reads: list[object] = field(default_factory=list)
    """The bindings of the local names that have been read, in order."""
    choices: list[Any] = field(default_factory=list)
    """The T.If blocks that are open."""
    unstored: tuple[object, Exception] | None = None
    """The value that a function last gave to a parameter in place of a store, and the error if that is dropped."""
    answer: Exception | None = None
    """The error that `int(x)` or the like last gave, which a program may catch."""

    def open(self, kind: str, rounds: range | None = range(1), tested: Sequence[object] = ()) -> None:
        """`rounds` has one value for each time that the block runs, if that is known."""
        self.blocks.append(Block(kind, len(self.reads), tested))
        self.state.open()
        self.describe(rounds)

    def open_else(self, first: Block) -> None:
        """Comes after `first`, the other side of the branch, has ended."""
        self.open("branch", None, first.tested)
        self.blocks[-1].condition = first.condition
        self.blocks[-1].other_side = range(first.start, len(self.reads))

    def describe(self, rounds: range | None) -> None:
        block = self.blocks[-1]
        block.repeats = block.kind == "loop" and (rounds is None or bool(rounds[1:]))
        self.state.describe(block.kind == "loop", block.repeats, not rounds)

    def end(self) -> None:
        block = self.blocks.pop()
        block.ended = True
        while block.checks:
            block.checks.pop(0)()
        self.state.close()

    def dissolve(self) -> None:
        """Ends a block that has turned out to be none. What was made in it belongs to the enclosing one."""
        self.blocks.pop().is_part_of = self.blocks[-1]
        self.state.close()

    def is_open(self, block: Block) -> bool:
        return self.is_open(block.is_part_of) if block.is_part_of else block in self.blocks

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
