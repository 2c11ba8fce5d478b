"""TileLang's small questions about types and about the launch that is being traced."""

from __future__ import annotations

import math
from typing import Any

from tegula.language import _threads
from tegula.language._dtype import DType
from tegula.language._trace import current, is_tracing

__all__ = [
    "Any",
    "AnyDType",
    "KernelLaunchFrame",
    "get_tvm_dtype",
    "is_f8f6f4_family",
    "is_float4",
    "is_float4_e2m1_unpacked",
    "is_float4_e2m1fn",
    "make_mma_swizzle_layout",
]

AnyDType = str | type
get_tvm_dtype = DType


def is_float4(value: Any) -> bool:
    """Whether it names a float of 4 bits."""
    return DType(value).startswith("float4")


is_float4_e2m1fn = is_float4


def is_float4_e2m1_unpacked(value: Any) -> bool:
    """Whether it names TileLang's float4 that takes a whole byte, which Tegula lacks."""
    return str(value).startswith("float4_e2m1_unpacked")


def is_f8f6f4_family(value: Any) -> bool:
    """Whether it names a float of at most 8 bits."""
    return DType(value).startswith(("float4", "float8"))


def make_mma_swizzle_layout(shared_buf: Any, is_smooth: bool = False) -> Any:
    """`tegula.layout.make_swizzled_layout`, or if `is_smooth` the linear one."""
    from tegula import layout  # It imports this package.

    return (layout.make_linear_layout if is_smooth else layout.make_swizzled_layout)(shared_buf)


class KernelLaunchFrame:
    """The open launch. It has the functions of T whose names start with `get_`, as methods."""

    @classmethod
    def Current(cls) -> KernelLaunchFrame | None:
        """None outside a launch."""
        return cls() if is_tracing() and current().builder.in_launch else None

    def __getattr__(self, name: str) -> Any:
        from tegula import language

        if not name.startswith("get_"):
            raise AttributeError(f"a launch has no attribute {name!r}")
        return getattr(language, name)

    def get_num_threads(self) -> int:
        """Of each block."""
        return math.prod(_threads.get_thread_extents())

    num_threads = property(get_num_threads)
    blocks = property(lambda _: _threads.get_block_bindings(), doc="The block's indices.")
    threads = property(lambda _: _threads.get_thread_bindings(), doc="The thread's indices.")
