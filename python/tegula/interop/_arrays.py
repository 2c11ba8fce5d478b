"""Makes, copies and compares the arrays of trial runs, which are PyTorch's or NumPy's."""

from __future__ import annotations

import enum
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tegula._core import Error
from tegula.interop._outputs import numpy_array, numpy_dtype, torch_device, torch_dtype
from tegula.interop.device_array import DeviceArray

seed = 0
normal_mean = 0

_PERIOD = 4_194_301  # A larger input repeats, which is quicker than drawing it. A prime, to line up with no axis.


class TensorSupplyType(enum.Enum):
    """What fills the inputs that the profiler and the autotuner make."""

    Integer = 1
    Uniform = 2
    Normal = 3
    Randn = 4
    Zero = 5
    One = 6
    Auto = 7


def _torch() -> Any:
    return sys.modules.get("torch")


def is_torch(value: object) -> bool:
    return _torch() is not None and isinstance(value, _torch().Tensor)


def is_array(value: object) -> bool:
    return hasattr(value, "__dlpack__") or isinstance(value, DeviceArray)


def dtype_name(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.")


def adopted(value: Any) -> Any:
    """Another library's array as PyTorch's if that is imported; else, or if it is a DeviceArray, as NumPy's."""
    if is_torch(value):
        return value.detach()
    if isinstance(value, DeviceArray):
        return value.numpy()
    if not is_array(value) or isinstance(value, np.ndarray):
        return value
    if _torch() is not None:
        return _torch().from_dlpack(value)
    if hasattr(value, "get"):
        return value.get()
    return np.array(value if hasattr(value, "__array__") else np.from_dlpack(value))


def _values(kind: TensorSupplyType, shape: Sequence[int], dtype: str, stream: int) -> Any:
    generator = np.random.default_rng([seed, stream])
    if kind in (TensorSupplyType.Zero, TensorSupplyType.One):
        return np.full(shape, kind is TensorSupplyType.One, np.float32)
    if dtype == "bool":
        return generator.integers(0, 2, shape, np.int8)
    if dtype == "float8_e8m0fnu":  # It holds nothing but powers of two.
        return np.exp2(generator.integers(-2, 3, shape), dtype=np.float32)
    if kind is TensorSupplyType.Integer or "int" in dtype:
        return generator.integers(0 if dtype.startswith("uint") else -2, 3, shape, np.int8)
    if kind in (TensorSupplyType.Normal, TensorSupplyType.Randn):
        return generator.standard_normal(shape, np.float32) + normal_mean * (kind is TensorSupplyType.Normal)
    return generator.random(shape, np.float32) * 2 - 1


def _assign(array: Any, values: Any) -> Any:
    if is_torch(array):
        return array.copy_(_torch().as_tensor(values).to(array.device))
    array[...] = values
    return array


def make(kind: TensorSupplyType, shape: list[int], strides: list[int], dtype: str, device: str, stream: int) -> Any:
    """PyTorch's, on `device`, if that is imported and has it; else NumPy's. One `stream` always gives the same."""
    torch = _torch()
    if torch is not None and (place := torch_device(torch, device)):
        # An axis of stride 0 is filled once, and then repeated.
        distinct = [extent if stride else min(extent, 1) for extent, stride in zip(shape, strides, strict=True)]
        array = torch.empty_strided(distinct, strides, dtype=torch_dtype(torch, dtype), device=place)
        count = array.numel()
        values = _assign(array.new_empty(min(count, _PERIOD)), _values(kind, [min(count, _PERIOD)], dtype, stream))
        return array.copy_(values.repeat(count // _PERIOD + 1)[:count].view(distinct)).expand(shape)
    return _assign(numpy_array(shape, strides, numpy_dtype(dtype)), _values(kind, shape, dtype, stream))


def copy(value: Any) -> Any:
    """An array with the same elements and strides, in memory of its own. Anything else is given back."""
    if is_torch(value):
        if 0 in value.stride() or value.numel() == 0:
            return value.clone()
        return value.new_empty_strided(value.shape, value.stride()).copy_(value)
    if not isinstance(value, np.ndarray):
        return value
    if value.size == 0 or value.ndim == 0:
        return value.copy()
    reaches = [(extent - 1) * stride for extent, stride in zip(value.shape, value.strides, strict=True)]
    memory = np.empty(sum(map(abs, reaches)) + value.itemsize, np.uint8)
    start = -sum(reach for reach in reaches if reach < 0)
    return _assign(np.ndarray(value.shape, value.dtype, memory, start, value.strides), value)


def poison(array: Any) -> Any:
    """Fills an array with what no kernel should leave there: NaN, or an unlikely integer."""
    return _assign(array, np.float32("nan") if "float" in dtype_name(array) else np.int8(0x5A))


def scramble(array: Any) -> Any:
    """A copy with small random integers in it."""
    return _assign(copy(array), _values(TensorSupplyType.Integer, array.shape, dtype_name(array), stream=1 << 20))


def is_data(value: Any) -> bool:
    """Whether it is an array that can take any values. Wider integers may be indices, lengths or addresses."""
    return is_array(value) and ("float" in dtype_name(value) or dtype_name(value) in ("int8", "uint8"))


def is_constant(value: Any) -> bool:
    """Whether all its elements are equal. A single one must be zero, and NaN says no more than a constant does."""
    values = _widened(value, value, "float32" if is_array(value) and "float" in dtype_name(value) else "float64")
    values = values.reshape(-1)
    first = values[:1] if len(values) > 1 else 0
    return bool(((values == first) | (values != values)).all())


def is_float(value: Any) -> bool:
    return is_array(value) and "float" in dtype_name(value)


def is_finite(value: Any) -> bool:
    """Whether it holds no NaN and no infinity."""
    if not is_float(value):
        return not isinstance(value, (float, np.floating)) or bool(np.isfinite(value))
    values = _widened(value, value, "float64" if dtype_name(value) == "float64" else "float32")
    return bool((abs(values) < np.inf).all())


def randomised(array: Any, stream: int, kind: TensorSupplyType = TensorSupplyType.Auto) -> Any:
    """A copy with the values that the tuner would make."""
    return _assign(copy(array), _values(kind, array.shape, dtype_name(array), stream))


def _widened(value: Any, beside: Any, dtype: str) -> Any:
    """`value` in a type that both libraries compute in, in the library and on the device of `beside`."""
    if not is_torch(value):
        value = np.asarray(value).astype(dtype)
        return _torch().from_numpy(value).to(beside.device) if is_torch(beside) else value
    value = value.detach().to(getattr(_torch(), dtype))
    return value.to(beside.device) if is_torch(beside) else value.cpu().numpy()


def _flattened(name: str, actual: Any, expected: Any) -> tuple[Any, Any, tuple[int, ...]]:
    """Both as lists of one type, and their shape."""
    dtype = "float32" if dtype_name(actual).startswith(("float8", "float16", "bfloat16")) else "float64"
    ours, theirs = _widened(actual, actual, dtype), _widened(expected, actual, dtype)
    shape = tuple(ours.shape)
    if shape != tuple(theirs.shape) and (shape, theirs.ndim) != ((1,), 0):
        raise AssertionError(f"`{name}` has the shape {shape}, but {tuple(theirs.shape)} was expected")
    return ours.reshape(-1), theirs.reshape(-1), shape


def _finite_sizes(values: Any) -> Any:
    sizes = abs(values)
    return sizes[sizes < np.inf]


def count_equal(first: Any, second: Any) -> int:
    ours, theirs, _ = _flattened("", first, second)
    return int((ours == theirs).sum())


@dataclass(frozen=True)
class Tolerance:
    """An element matches within `atol + rtol * |expected|`, and `ratio` of them may fail to."""

    rtol: float
    atol: float
    ratio: float
    scales: bool = field(default=False, repr=False)  # A tuning key holds the repr, which must not change.
    """Whether `atol` shrinks with a result whose elements are all below 1."""

    def __post_init__(self) -> None:
        for name, value in zip(
            ("rtol", "atol", "max_mismatched_ratio"), (self.rtol, self.atol, self.ratio), strict=True
        ):
            if not isinstance(value, (int, float, np.number)) or not value >= 0:
                raise Error(f"{name} must be a number that is not negative, but got {value!r}")

    def _atol_for(self, expected: Any) -> float:
        sizes: Any = _finite_sizes(expected) if self.scales else ()
        return self.atol * min(1, (float(sizes.max()) if len(sizes) else 0) or 1)

    def excess(self, name: str, actual: Any, expected: Any) -> float:
        """The worst element's error, over its allowance. An element near zero is allowed what a typical one is."""
        ours, theirs, _ = _flattened(name, actual, expected)
        sizes = _finite_sizes(theirs)
        floor = max(self._atol_for(theirs), self.rtol * float(sizes.mean()) if len(sizes) else 0)
        differs = ~((ours == theirs) | ((ours != ours) & (theirs != theirs)))
        with np.errstate(all="ignore"):
            errors = (abs(ours - theirs) / (floor + self.rtol * abs(theirs)))[differs]
        worst = float(errors.max()) if len(errors) else 0
        return np.inf if np.isnan(worst) else worst

    def check(self, name: str, actual: Any, expected: Any) -> None:
        """Raises AssertionError unless they match. NaN matches only NaN, and is never let through by `ratio`."""
        ours, theirs, shape = _flattened(name, actual, expected)
        atol = self._atol_for(theirs)
        with np.errstate(all="ignore"):
            distance = abs(ours - theirs)
            near = (distance <= atol + self.rtol * abs(theirs)) & (distance < np.inf)
        differs = ~(near | (ours == theirs) | ((ours != ours) & (theirs != theirs)))
        spoilt = differs & (ours != ours)
        count = int(differs.sum())
        if count > self.ratio * len(ours) or spoilt.any():
            first = int(((spoilt if spoilt.any() else differs) * 1).argmax())
            place = ", ".join(str(index) for index in np.unravel_index(first, shape))
            raise AssertionError(
                f"{count} of the {len(ours)} elements of `{name}` differ (rtol={self.rtol}, atol={atol:.3g}): "
                f"{name}[{place}] is {float(ours[first]):.6g}, but {float(theirs[first]):.6g} was expected"
            )
