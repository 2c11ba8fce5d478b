"""Arrays that stay on a device between calls."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tegula import _core
from tegula._core import Error
from tegula._settings import target_or_default

__all__ = ["DeviceArray", "to_device"]


class DeviceArray:
    """An array in a device's memory, made by `to_device`. Kernels read and write it in place."""

    def __init__(
        self,
        target: str,
        shape: Sequence[int],
        byte_strides: Sequence[int],
        dtype: np.dtype[Any],
        contents: NDArray[np.uint8] | None = None,
    ) -> None:
        reach = sum((extent - 1) * stride for extent, stride in zip(shape, byte_strides, strict=True))
        self._bytes = 0 if 0 in shape else reach + dtype.itemsize
        self._target = target
        self._block = _core.make_block(target, self._bytes, contents)
        # The extension reads the shape and type from this array. Its pages are touched only if there is no block.
        host = np.empty(self._bytes, np.uint8) if self._block or contents is None else contents.copy()
        self._host: NDArray[Any] = np.ndarray(shape, dtype, host, strides=byte_strides)
        self._device_view = (self._host, self._block)

    @property
    def shape(self) -> tuple[int, ...]:
        """The extents."""
        return self._host.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The elements' type, as NumPy names it."""
        return self._host.dtype

    @property
    def device(self) -> str:
        """Where it is: "cuda:0", "hip:0", "vulkan" or "cpu"."""
        return self._block.device if self._block else "cpu"

    def numpy(self) -> NDArray[Any]:
        """A copy on the host, with the results of all the calls so far."""
        if self._block is None:
            return self._host.copy()
        contents = np.empty(self._bytes, np.uint8)
        self._block.read(contents)
        return np.ndarray(self.shape, self.dtype, contents, strides=self._host.strides)

    def reshape(self, shape: Sequence[int]) -> DeviceArray:
        """The same memory with other extents. The array must be dense."""
        if not self._host.flags.c_contiguous:
            raise Error(f"only a dense DeviceArray can be reshaped, but its byte strides are {self._host.strides}")
        view = copy.copy(self)
        view._host = self._host.reshape(shape)
        view._device_view = (view._host, self._block)
        return view

    def _beside(self, shape: Sequence[int], strides: Sequence[int], dtype: np.dtype[Any]) -> DeviceArray:
        return DeviceArray(self._target, shape, [stride * dtype.itemsize for stride in strides], dtype)

    def __repr__(self) -> str:
        return f"<DeviceArray {self.dtype}{list(self.shape)} on {self.device}>"


def to_device(array: ArrayLike, target: str | None = None) -> DeviceArray:
    """A dense copy of a host array on the device of `target`, whose default is that of `compile`."""
    target = target_or_default(target)
    dense = np.asarray(array, order="C")
    if dense.dtype.kind in "OSUMm":
        raise Error(f"to_device takes an array of numbers, but got {type(array).__name__} of {dense.dtype}")
    return DeviceArray(target, dense.shape, dense.strides, dense.dtype, dense.reshape(-1).view(np.uint8))
