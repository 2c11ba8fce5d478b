"""The local names of a traced function.

A name that is bound in a run-time block ends with that block. So a round of a run-time loop cannot hand a name's value
to the next, and a loop that reads a name and then rebinds it is refused. The exception is a block inside the loop that
plainly reuses the name for a run-time value of its own, as real kernels do by accident.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tegula.language._dtype import DType
from tegula.language._errors import core, error
from tegula.language._state import CARRY_HINT, same
from tegula.language._trace import Block, Trace
from tegula.language._values import Buffer, Expr, Op, Variable


@dataclass(eq=False)
class _Binding:
    """What a name stands for in one block."""

    value: Any
    block: Block
    last_read: int = -1
    last_use: int = -1
    """The last read that did more than update the name."""
    source: _Binding | None = None
    """The binding of which it is an update."""


def _is_variable(expression: Any) -> bool:
    return str(expression).isidentifier() and expression.constant is None and expression.real is None


def _is_final(side: Block, blocks: list[Block]) -> bool:
    """Whether a loop that has taken this `else` takes it in all later rounds. `blocks` run from that loop inwards."""
    if side.condition is None or side.condition.reads_memory:
        return False
    around = blocks[: blocks.index(side)]
    counters = [value for block in around for value in block.counters]
    if not all(map(_is_variable, counters)):
        return False
    later = side.condition
    if around[0].counters:
        counter = counters.pop(0)
        later = core.substitute(later, counter, (Expr(counter) + 1)._node())
    for value in (*counters, *(value for block in around for value in block.loaded if _is_variable(value))):
        later = core.substitute(later, value, core.variable("later", DType(value.type)._code))
    return bool(core.binary(Op.Or, core.unary(Op.Not, later), side.condition).simplified().constant)


class Names:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._bindings: dict[str, _Binding] = {}

    def value(self, name: str) -> Any:
        return self._bindings[name].value if name in self._bindings else None

    def read(self, name: str, updates: bool) -> None:
        binding, reads = self._bindings.get(name), self._trace.reads
        if binding is None:
            return
        binding.last_read = len(reads)
        reads.append(binding)
        while binding is not None and not updates:
            binding.last_use = len(reads) - 1
            binding = binding.source

    def bind(self, name: str, value: Any, may_carry: bool) -> None:
        """`may_carry` is false for a loop's variable and the like, which hide an outer name on purpose."""
        old, block = self._bindings.get(name), self._trace.blocks[-1]
        self._trace.expired.pop(name, None)
        if old is not None and old.block is block:
            old.value = value
            return
        self._bindings[name] = new = _Binding(value, block)
        if old is not None and may_carry and old.block in self._trace.blocks:
            new.source = old if old.last_read > old.last_use else None
            self._watch(name, old, new)

    def _watch(self, name: str, old: _Binding, new: _Binding) -> None:
        inside = self._trace.blocks[self._trace.blocks.index(old.block) + 1 :]
        loop = next((block for block in inside if block.repeats), None)
        if loop is None or old.last_read < loop.start:
            return
        is_fresh = old.last_read < new.block.start and not any(old in block.tested for block in inside)
        may_be_own = is_fresh and self._is_reuse(old, new.value, inside[inside.index(loop) :])
        where = core.user_line()

        def check() -> None:
            is_used = new.last_use >= 0
            if same(old.value, new.value) or (may_be_own if is_used else old.last_use < loop.start):
                return
            raise error(
                f"a run-time loop reads `{name}` and then rebinds it, but its next round would not see the new value",
                f"{CARRY_HINT}. If each round should start from the old value, give the new one another name",
                where=where,
            )

        loop.checks.append(check)

    def _is_reuse(self, old: _Binding, value: Any, blocks: list[Block]) -> bool:
        """Whether `value` is evidently not meant for later rounds. `blocks` run from the loop to where it is bound."""
        if not isinstance(old.value, (Expr, Buffer)):
            return False
        is_buffer = isinstance(value, Buffer)
        is_allocation = isinstance(value, Variable) or (
            is_buffer and value._written.is_whole and not self._trace.state.has_met(value)
        )
        if is_allocation or is_buffer != isinstance(old.value, Buffer) or any(block.is_parallel for block in blocks):
            return True
        reads = self._trace.reads
        places = (place for place in range(blocks[0].start, len(reads)) if reads[place] is old)
        final = [block for block in blocks if block.other_side and _is_final(block, blocks)]
        return all(any(place in block.other_side for block in final) for place in places)

    def expire(self, name: str) -> bool:
        """Forgets a name if its block has ended."""
        binding = self._bindings.get(name)
        if binding is None or not binding.block.ended:
            return False
        del self._bindings[name]
        self._trace.expired[name] = binding.block.kind
        return True
