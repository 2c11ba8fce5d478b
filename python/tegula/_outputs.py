"""Allocates the outputs that `out_idx` names."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from tegula._core import Error, UnsupportedError
from tegula.device_array import DeviceArray


def allocate(inputs: list[Any], device: str, shape: list[int], strides: list[int], dtype: str) -> object:
    """An uninitialised tensor: a DeviceArray or PyTorch's if an input is, else NumPy's. Strides count elements.

    `device` is the inputs'. With no input it is the kernel's, and a GPU's output is PyTorch's if that is imported.
    """
    if min(strides) < 0:
        raise Error(f"out_idx cannot allocate an output with the strides {tuple(strides)}")
    for tensor in inputs:
        if isinstance(tensor, DeviceArray):
            return tensor._beside(shape, strides, _numpy_dtype(dtype))
    torch: Any = sys.modules.get("torch")
    if torch is not None:
        for tensor in inputs:
            if isinstance(tensor, torch.Tensor):
                return torch.empty_strided(shape, strides, dtype=_torch_dtype(torch, dtype), device=tensor.device)
        if not inputs and device != "cpu" and torch.cuda.is_available():
            return torch.empty_strided(shape, strides, dtype=_torch_dtype(torch, dtype), device=device)
    if inputs and device != "cpu":
        raise UnsupportedError(
            f"out_idx allocates on {device} only beside PyTorch tensors, but got {type(inputs[0]).__name__}"
            "\n  hint: leave out_idx out, and pass the outputs"
        )
    return _numpy_array(shape, strides, _numpy_dtype(dtype))


def _torch_dtype(torch: Any, name: str) -> object:
    if not hasattr(torch, name):
        raise UnsupportedError(f"PyTorch {torch.__version__} has no dtype {name} for an output")
    return getattr(torch, name)


@functools.cache
def _numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, name, name))


def _numpy_array(shape: Sequence[int], strides: Sequence[int], dtype: np.dtype[Any]) -> object:
    dense = np.empty(shape, dtype)
    byte_strides = tuple(stride * dtype.itemsize for stride in strides)
    if dense.size == 0 or dense.strides == byte_strides:
        return dense
    size = dtype.itemsize + sum((extent - 1) * stride for extent, stride in zip(shape, byte_strides, strict=True))
    return np.ndarray(shape, dtype, np.empty(size, np.uint8), strides=byte_strides)
