"""Allocates the outputs that `out_idx` names."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from tegula._core import UnsupportedError
from tegula.interop.device_array import DeviceArray

host_prefers_torch = False
"""Whether a kernel with no input gives PyTorch's tensors on the host too, as a script for TileLang expects."""


def allocate(inputs: list[Any], device: str, shape: list[int], strides: list[int], dtype: str) -> object:
    """An uninitialised tensor: in an input's library, or else NumPy's. Strides count elements.

    `device` is the inputs'. With no input it is the kernel's, and a GPU's output is PyTorch's if that is imported.
    """
    for tensor in inputs:
        if isinstance(tensor, DeviceArray):
            return tensor._beside(shape, strides, numpy_dtype(dtype))
    torch: Any = sys.modules.get("torch")
    if torch is not None:
        for tensor in inputs:
            if isinstance(tensor, torch.Tensor):
                return torch.empty_strided(shape, strides, dtype=torch_dtype(torch, dtype), device=tensor.device)
        if not inputs and (device != "cpu" or host_prefers_torch) and (place := torch_device(torch, device)):
            return torch.empty_strided(shape, strides, dtype=torch_dtype(torch, dtype), device=place)
    if inputs and device != "cpu":
        return _beside_others(inputs, shape, strides, numpy_dtype(dtype))
    return numpy_array(shape, strides, numpy_dtype(dtype))


def _beside_others(inputs: list[Any], shape: list[int], strides: list[int], dtype: np.dtype[Any]) -> object:
    """On a GPU, in the library of the first input that is CuPy's or JAX's."""
    cupy: Any = sys.modules.get("cupy")
    jax: Any = sys.modules.get("jax")
    for tensor in inputs:
        if cupy is not None and isinstance(tensor, cupy.ndarray):
            reach = sum(max(extent - 1, 0) * stride for extent, stride in zip(shape, strides, strict=True))
            with tensor.device:
                memory = cupy.cuda.alloc((reach + 1) * dtype.itemsize)
                return cupy.ndarray(shape, dtype, memory, [stride * dtype.itemsize for stride in strides])
        if jax is not None and isinstance(tensor, jax.Array):
            return jax.numpy.empty(shape, dtype, device=tensor.device)
    raise UnsupportedError(
        f"out_idx allocates on a GPU only beside PyTorch, CuPy and JAX arrays, but got {type(inputs[0]).__name__}"
        "\n  hint: leave out_idx out, and pass the outputs"
    )


def torch_family(torch: Any) -> str:
    """The target for what this build of PyTorch calls "cuda"."""
    return "hip" if torch.version.hip else "cuda"


def torch_device(torch: Any, device: str) -> str | None:
    """PyTorch's name for one of Tegula's devices, if it can use it."""
    family, _, index = device.partition(":")
    if family == "cpu":
        return device
    if family != torch_family(torch) or not torch.cuda.is_available():
        return None
    return f"cuda:{index}" if index else "cuda"


def torch_dtype(torch: Any, name: str) -> object:
    if not hasattr(torch, name):
        raise UnsupportedError(f"PyTorch {torch.__version__} has no dtype {name} for an output")
    return getattr(torch, name)


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, name, name))


def numpy_array(shape: Sequence[int], strides: Sequence[int], dtype: np.dtype[Any]) -> object:
    dense = np.empty(shape, dtype)
    byte_strides = tuple(stride * dtype.itemsize for stride in strides)
    if dense.size == 0 or dense.strides == byte_strides:
        return dense
    size = dtype.itemsize + sum((extent - 1) * stride for extent, stride in zip(shape, byte_strides, strict=True))
    return np.ndarray(shape, dtype, np.empty(size, np.uint8), strides=byte_strides)
