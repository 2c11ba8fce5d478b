"""Element types."""

from __future__ import annotations

import importlib
import re
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from tegula.language._errors import closest, core, error, shown, unsupported

_ALIASES = {
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "short": "int16",
    "int": "int32",
    "uint": "uint32",
    "long": "int64",
    "handle": "ptr",
}
_STORED_AS = {"float8_e4m3": "float8_e4m3fn", "tfloat32": "float32", "ptr": "uint64"}
_VECTOR = re.compile(r"((?:b?float|u?int)\d\w*?|bool)x([2-9]|[1-5]\d|6[0-4])")


def is_dtype_name(name: str) -> bool:
    vector = _VECTOR.fullmatch(name)
    name = vector[1] if vector else name
    if name in _ALIASES or name in _STORED_AS:
        return True
    return name.isascii() and core.type_code(name) is not None


def _name_of(value: Any) -> str:
    if isinstance(value, str):
        return str(value)
    if value is int or value is float or value is bool:
        return str(value.__name__)
    if type(value).__module__ == "torch":
        return str(value).removeprefix("torch.")
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return str(np.dtype(value).name)
    hint = "a shape is one argument, so write it as a tuple: (rows, columns)" if isinstance(value, int) else ""
    raise error(f"{shown(value)} is not a dtype", hint)


def _spelled_out(name: str) -> str:
    """A hint for an abbreviation such as "fp16"."""
    words = {"f": "float", "fp": "float", "bf": "bfloat", "i": "int", "s": "int", "u": "uint"}
    short = re.fullmatch(r"([a-z]+)(\d+.*)", name.lower().rpartition(".")[2])
    full = words.get(short[1], short[1]) + short[2] if short else name
    common = ["bool", "int8", "int32", "uint8", "float16", "bfloat16", "float32", "float8_e4m3fn", "float8_e5m2"]
    meant = full if is_dtype_name(full) else closest(full, common)
    return f"did you mean {meant!r}?" if meant else "write one such as 'float32' or 'int8'"


class DType(str):
    """An element type, equal to its name. Calling it casts a value or makes a constant."""

    __slots__ = ()
    _convert: ClassVar[Callable[[Any, DType], Any]]  # Given by _values, whose scalars are built on this class.

    def __new__(cls, value: Any) -> DType:
        name = _name_of(value)
        name = _ALIASES.get(name, name)
        if not is_dtype_name(name):
            raise error(f"there is no dtype {name!r}", _spelled_out(name))
        return super().__new__(cls, name)

    @property
    def _code(self) -> int:
        code: int | None = core.type_code(_STORED_AS.get(self, str(self)))
        if code is None:
            instead = "float8_e4m3fn or float8_e5m2" if self.lanes == 1 else f"a {self._element} for each lane"
            raise unsupported(f"the dtype {self} is not supported here", f"use {instead}")
        return code

    @property
    def lanes(self) -> int:
        """How many scalars a value holds: more than one in a vector type, such as float16x2."""
        vector = _VECTOR.fullmatch(self)
        return int(vector[2]) if vector else 1

    @property
    def _element(self) -> DType:
        return self if self.lanes == 1 else DType(self.rpartition("x")[0])

    def with_lanes(self, lanes: int) -> DType:
        """The type that holds that many of its scalars."""
        return self._element if lanes == 1 else DType(f"{self._element}x{lanes}")

    @property
    def bits(self) -> int:
        """The width of a scalar."""
        return int(core.bits_of(self._element._code))

    @property
    def bytes(self) -> int:
        """The width of a value in bytes, rounded up."""
        return (self.bits * self.lanes + 7) // 8

    def as_torch(self) -> Any:
        """The PyTorch type that holds it; for a packed type, that of its bytes."""
        names = {**_STORED_AS, "ptr": "int64", "int4": "int8", "uint4": "uint8", "float4_e2m1fn": "uint8"}
        return getattr(importlib.import_module("torch"), names.get(self._element, self._element))

    def __call__(self, *lanes: Any) -> Any:
        if not lanes and self == "ptr":
            return 0  # A null pointer, which stands for any when a kernel is only compiled.
        if not lanes:
            raise error(f"T.{self}() needs a value", "T.dynamic makes a size, and T.alloc_var a variable")
        return DType._convert(lanes if len(lanes) > 1 else lanes[0], self)
