"""Remembers how a call on PyTorch's tensors came to its kernel, so that the next one like it goes straight there."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tegula.interop._arrays import is_torch
from tegula.jit.kernel import JITKernel
from tegula.ops._views import allows_tf32, shaped

_MOST_PLANS = 4096


class Call(NamedTuple):
    kernel: JITKernel
    operands: Sequence[Any]  # One for each array: itself, a view of it, or a copy.
    shape: tuple[int, ...]  # Of the result.


class _Plan(NamedTuple):
    kernel: JITKernel
    views: list[tuple[int, Any, Any]]  # The place, shape and strides of each operand that is not the tensor itself.
    shape: tuple[int, ...] | None  # None if the kernel's result has it already.


def planned(count: int) -> Callable[[Callable[..., Call]], Callable[..., Any]]:
    """Makes a function that works out a call, from `count` arrays and then options, run it."""

    def decorate(prepare: Callable[..., Call]) -> Callable[..., Any]:
        plans: dict[object, _Plan] = {}

        def run(*arguments: Any) -> Any:
            arrays = list(arguments[:count])
            key = _key(arrays, arguments[count:])
            if plan := plans.get(key):
                for index, extents, strides in plan.views:
                    arrays[index] = arrays[index].as_strided(extents, strides)
                result = plan.kernel(*arrays)
                return result if plan.shape is None else result.resize_(plan.shape)

            kernel, operands, shape = prepare(*arguments)
            result = kernel(*operands)
            changed = [(index, operand) for index, operand in enumerate(operands) if operand is not arrays[index]]
            if key and all(operand.data_ptr() == arrays[index].data_ptr() != 0 for index, operand in changed):
                if len(plans) >= _MOST_PLANS:
                    plans.clear()
                views = [(index, operand.shape, operand.stride()) for index, operand in changed]
                plans[key] = _Plan(kernel, views, None if result.shape == shape else shape)
            # PyTorch limits what may be done in place to a view.
            return result.resize_(shape) if is_torch(result) else shaped(result, shape)

        return run

    return decorate


def _key(arrays: list[Any], options: tuple[Any, ...]) -> object:
    """All that `prepare` looks at; None unless the arrays are PyTorch's."""
    key = [options, os.environ.get("TEGULA_TARGET"), os.environ.get("TEGULA_SIMULATE")]
    for array in arrays:
        if not is_torch(array):
            return None
        key += array.shape, array.stride(), array.dtype, array.device, array.data_ptr() % 4
    return *key, arrays[0].itemsize == 4 and allows_tf32()
