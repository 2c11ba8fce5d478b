"""A program's parameters, as the host sees them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tegula.language._dtype import DType


@dataclass(frozen=True, eq=False)
class KernelParam:
    """One parameter of a program or a kernel."""

    name: str
    dtype: DType
    shape: list[Any]
    """Empty for a scalar. A dynamic size is the value that T.dynamic gave."""
    strides: list[int] | None = None
    """On a kernel's parameter, if it is a tensor with no dynamic size."""
    written: bool = False
    """On a kernel's parameter, whether the kernel may change it."""

    def is_scalar(self) -> bool:
        """Whether it has no axes."""
        return not self.shape

    def is_unsigned(self) -> bool:
        """Whether its dtype is an unsigned integer."""
        return self.dtype.startswith("uint")

    def is_float8(self) -> bool:
        """Whether its dtype is a float of 8 bits."""
        return self.dtype.startswith("float8")

    def is_float4(self) -> bool:
        """Whether its dtype is a float of 4 bits."""
        return self.dtype.startswith("float4")

    def is_boolean(self) -> bool:
        """Whether its dtype is bool."""
        return self.dtype == "bool"

    def torch_dtype(self) -> Any:
        """The PyTorch type that holds it."""
        return self.dtype.as_torch()

    def tilelang_dtype(self) -> DType:
        """Its dtype."""
        return self.dtype
