"""A kernel's parameters, with sizes that can be worked out from PyTorch's symbolic integers."""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tegula import _core
from tegula._core import Error


@dataclass(frozen=True)
class Formula:
    """A postfix program over a kernel's dynamic sizes and integer scalars, which are numbered."""

    steps: Sequence[tuple[str, int]]

    @property
    def symbols(self) -> set[int]:
        return {operand for step, operand in self.steps if step == "symbol"}

    def __call__(self, values: Mapping[int, Any]) -> Any:
        stack: list[Any] = []
        for step, operand in self.steps:
            if step in ("constant", "symbol"):
                stack.append(operand if step == "constant" else values[operand])
            elif step in ("min", "max") and all(type(each) is int for each in stack[-2:]):
                stack[-2:] = [(min if step == "min" else max)(stack[-2:])]
            elif step in ("min", "max"):
                stack[-2:] = [getattr(sys.modules["torch"], f"sym_{step}")(*stack[-2:])]
            else:
                stack[-2:] = [getattr(operator, step)(*stack[-2:])]
        return stack[0]


@dataclass(frozen=True)
class Parameter:
    name: str
    dtype: str
    written: bool
    packed: bool  # Two elements share a byte along the last axis.
    symbol: int | None  # The one that a scalar gives.
    shape: list[Formula]  # Empty for a scalar.
    strides: list[Formula]

    def is_dense(self) -> bool:
        """Whether its strides can be nothing but the row-major ones. Two unrelated sets of sizes stand for all."""
        symbols = set().union(*(formula.symbols for formula in self.shape + self.strides))
        for base in (1009, 7919):
            values = {symbol: base + 64 * symbol for symbol in symbols}
            dense = itertools.accumulate((size(values) for size in self.shape[:0:-1]), operator.mul, initial=1)
            if [stride(values) for stride in self.strides[::-1]] != list(dense):
                return False
        return True

    def geometry(self, values: Mapping[int, Any]) -> tuple[list[Any], list[Any]]:
        """The shape and strides of the array that holds it."""
        shape, strides = ([formula(values) for formula in formulas] for formulas in (self.shape, self.strides))
        if self.packed:
            return [*shape[:-1], (shape[-1] + 1) // 2], [(stride + 1) // 2 for stride in strides]
        return shape, strides


def parameters_of(kernel: _core.Kernel) -> list[Parameter]:
    return [
        Parameter(
            name, dtype, written and bool(shape), packed, symbol, [*map(Formula, shape)], [*map(Formula, strides)]
        )
        for (name, dtype, written, *_), (packed, symbol, shape, strides) in zip(
            kernel.parameters, kernel.sizes, strict=True
        )
    ]


def read_symbols(parameters: Sequence[Parameter], arguments: Sequence[Any]) -> dict[int, Any]:
    """The symbols' values in a call, found in the order in which the runtime finds them. It checks the rest."""
    values: dict[int, Any] = {}
    extents: list[tuple[Formula, Any]] = []
    strides: list[tuple[Formula, Any]] = []
    for parameter, argument in zip(parameters, arguments, strict=True):
        if parameter.symbol is not None:
            values[parameter.symbol] = argument
        elif parameter.shape:
            tensor = argument if argument.ndim else argument[None]
            if tensor.ndim != len(parameter.shape):
                raise Error(f"`{parameter.name}` must have rank {len(parameter.shape)}, but got rank {argument.ndim}")
            pair = 2 if parameter.packed else 1
            extents += zip(parameter.shape, [*tensor.shape[:-1], tensor.shape[-1] * pair], strict=True)
            strides += zip(parameter.strides[:-1], [stride * pair for stride in tensor.stride()[:-1]], strict=True)
            strides.append((parameter.strides[-1], tensor.stride(-1)))
    for formula, size in sorted(extents + strides, key=lambda entry: len(entry[0].steps) > 1):
        if len(unknown := formula.symbols - values.keys()) == 1:
            symbol = unknown.pop()
            at_0, at_1 = (formula({**values, symbol: guess}) for guess in (0, 1))
            is_linear = all(step not in ("floordiv", "mod", "min", "max") for step, _ in formula.steps)
            if is_linear and at_1 != at_0:
                values[symbol] = (size - at_0) // (at_1 - at_0)
    return values
