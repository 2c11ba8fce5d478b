"""What the operations need of an array, whichever library it is from. JAX's and DeviceArrays are always dense."""

from __future__ import annotations

import os
import sys
from typing import Any, NamedTuple

import numpy as np

from tegula._core import Error
from tegula.interop._arrays import dtype_name, is_torch
from tegula.interop._outputs import torch_family
from tegula.interop.device_array import DeviceArray

_DLPACK_GPUS = {2: "cuda", 10: "hip", 13: "cuda"}  # The last is managed memory.
FLOATS = ("float16", "bfloat16", "float32")
FLOAT8S = ("float8_e4m3fn", "float8_e5m2")
INDICES = ("int32", "int64")


class Place(NamedTuple):
    """Where a kernel runs."""

    target: str
    gpu: int | None


def place_of(array: Any, target: str | None) -> Place:
    if is_torch(array):
        if array.is_cuda:
            own = Place(torch_family(sys.modules["torch"]), array.get_device())
        else:
            own = Place("metal4" if array.is_mps else "cpu", None)
    elif isinstance(array, DeviceArray):
        own = Place(array._target, None)
    else:
        kind, index = array.__dlpack_device__()
        own = Place(_DLPACK_GPUS[kind], index) if kind in _DLPACK_GPUS else Place("cpu", None)
    return Place(target or os.environ.get("TEGULA_TARGET") or own.target, own.gpu)


def allows_tf32() -> bool:
    """Whether PyTorch is imported, and has been told that products may cut float32 operands short."""
    if "torch" not in sys.modules:
        return False
    settings = sys.modules["torch"].backends.cuda.matmul
    precision = getattr(settings, "fp32_precision", None)  # Since PyTorch 2.9.
    return bool(settings.allow_tf32 if precision is None else precision == "tf32")


def records_gradients(arrays: tuple[Any, ...]) -> bool:
    """Whether autograd will want to differentiate a call on these."""
    for array in arrays:
        if getattr(array, "requires_grad", False):
            return bool(sys.modules["torch"].is_grad_enabled())
    return False


def refusal(operation: str, rule: str, *arrays: Any) -> Error:
    return Error(f"{operation}() needs {rule}, but got the shapes {', '.join(str(tuple(x.shape)) for x in arrays)}")


def dtype_of(operation: str, allowed: tuple[str, ...] = FLOATS, /, **arrays: Any) -> str:
    """The one dtype of the arrays."""
    found = set()
    for name, array in arrays.items():
        if not isinstance(array, DeviceArray) and not hasattr(array, "__dlpack_device__"):
            raise Error(f"{operation}(): `{name}` must be an array, but got {type(array).__name__}")
        found.add(dtype_name(array))
    dtype = found.pop()
    if found or dtype not in allowed:
        given = ", ".join(f"`{name}` is {dtype_name(array)}" for name, array in arrays.items())
        choices = " or ".join(filter(None, [", ".join(allowed[:-1]), allowed[-1]]))
        raise Error(f"{operation}() takes {'arrays of one dtype, ' * (len(arrays) > 1)}{choices}, but {given}")
    return dtype


def _is_aligned(array: Any) -> bool:
    """Weights that are mapped from a file may start at any byte."""
    return bool(array.data_ptr() % array.itemsize == 0 if is_torch(array) else getattr(array.flags, "aligned", True))


def is_dense(array: Any) -> bool:
    """An absent array, None, counts as dense."""
    if is_torch(array):
        return bool(array.is_contiguous()) and _is_aligned(array)
    return not hasattr(array, "flags") or (array.flags.c_contiguous and _is_aligned(array))


def dense(array: Any) -> Any:
    if is_dense(array):
        return array
    return array.new_empty(array.shape).copy_(array) if is_torch(array) else array.copy(order="C")


def with_dense_rows(array: Any) -> Any:
    """The array if its last axis has the stride 1 and no other runs backwards, else a dense copy."""
    if is_dense(array):
        return array
    strides = array.stride() if is_torch(array) else [stride / array.itemsize for stride in array.strides]
    return array if strides[-1] == 1 and min(strides) >= 0 and _is_aligned(array) else dense(array)


def shaped(array: Any, shape: tuple[int, ...]) -> Any:
    return array if array.shape == shape else array.reshape(shape)


def broadcast(array: Any, shape: tuple[int, ...]) -> Any:
    if array.shape == shape:
        return array
    if isinstance(array, DeviceArray):
        raise Error(f"a DeviceArray of shape {array.shape} cannot be broadcast to {shape}")
    if is_torch(array):
        return array.expand(shape)
    return (array.__array_namespace__() if hasattr(array, "__array_namespace__") else np).broadcast_to(array, shape)
