"""Remembers how a call on PyTorch's tensors came to its kernel, so that the next one like it goes straight there."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tegula import _core
from tegula.interop._arrays import is_torch
from tegula.jit.kernel import JITKernel
from tegula.ops._views import allows_tf32, shaped

CALLS: dict[str, Callable[[tuple[Any, ...], tuple[Any, ...]], Any]] = {}
"""Each operation by its name, as a function of its arrays and its options."""


class Call(NamedTuple):
    kernel: JITKernel
    operands: Sequence[Any]  # One for each array: itself, a view of it, or a copy. Then any numbers.
    shapes: Sequence[Sequence[int]]  # Of the results.


def planned(prepare: Callable[..., Call]) -> Callable[..., Call]:
    """Puts an operation in CALLS, given the function that works out a call from its arrays and then its options."""
    shortcuts = _core.Shortcuts()

    def run(arrays: tuple[Any, ...], options: tuple[Any, ...]) -> Any:
        key = options, getattr(arrays[0], "itemsize", 0) == 4 and allows_tf32()
        if (results := shortcuts.run(key, arrays)) is not None:
            return results
        kernel, operands, shapes = prepare(*arrays, *options)
        results = kernel(*operands)
        if is_torch(arrays[0]) and not arrays[0].is_mps and not kernel.target.startswith("metal"):
            every = *operands, *(results if len(shapes) > 1 else [results])
            shortcuts.add(key, arrays, kernel._kernel.executable, every, [list(shape) for shape in shapes])
        return list(map(_reshaped, results, shapes)) if len(shapes) > 1 else _reshaped(results, shapes[0])

    CALLS[prepare.__name__] = run
    return prepare


def _reshaped(result: Any, shape: Sequence[int]) -> Any:
    """PyTorch limits what may be done in place to a view."""
    return result.resize_(shape) if is_torch(result) else shaped(result, tuple(shape))
