"""Layouts for `T.annotate_layout` and `loop_layout=`."""

from __future__ import annotations

from typing import Any

from tegula.language._errors import core, whole
from tegula.language._layouts import Fragment, Layout, PartialFragment, holding
from tegula.language._values import Buffer, operand

__all__ = [
    "Fragment",
    "Layout",
    "PartialFragment",
    "make_full_bank_swizzled_layout",
    "make_fully_replicated_layout_fragment",
    "make_gemm_fragment_8x8",
    "make_gemm_fragment_8x8_transposed",
    "make_half_bank_swizzled_layout",
    "make_linear_layout",
    "make_quarter_bank_swizzled_layout",
    "make_swizzled_layout",
    "make_tcgen05mma_swizzled_layout",
    "make_wgmma_swizzled_layout",
]


def _swizzled(buffer: Any, span_bytes: int | None) -> Layout:
    return holding(Layout, core.swizzled_layout(operand(buffer, "this layout"), span_bytes))


def make_swizzled_layout(buffer: Buffer, k_major: bool = True, allow_pad: bool = True) -> Layout:
    """The widest swizzle that fits the buffer's rows."""
    return _swizzled(buffer, None)


def make_wgmma_swizzled_layout(buffer: Buffer, continuity: int | None = None, k_major: bool = True) -> Layout:
    """The same as `make_swizzled_layout`, which wgmma can read."""
    return _swizzled(buffer, None)


make_tcgen05mma_swizzled_layout = make_wgmma_swizzled_layout


def make_linear_layout(buffer: Buffer) -> Layout:
    """Row-major order."""
    return _swizzled(buffer, 0)


def make_full_bank_swizzled_layout(buffer: Buffer) -> Layout:
    """Permutes the 16-byte chunks of each 128 bytes."""
    return _swizzled(buffer, 128)


def make_half_bank_swizzled_layout(buffer: Buffer) -> Layout:
    """Permutes the 16-byte chunks of each 64 bytes."""
    return _swizzled(buffer, 64)


def make_quarter_bank_swizzled_layout(buffer: Buffer) -> Layout:
    """Permutes the 16-byte chunks of each 32 bytes."""
    return _swizzled(buffer, 32)


def make_fully_replicated_layout_fragment(buffer: Buffer, threads: int) -> Fragment:
    """Each of `threads` threads holds every element."""
    operand(buffer, "this layout")
    return Fragment(buffer.shape, forward_thread_fn=lambda *_: 0).replicate(whole(threads, "threads", 1))


def make_gemm_fragment_8x8() -> Fragment:
    """One matrix as `ldmatrix` leaves it: each lane holds two neighbours in a row."""
    return Fragment((8, 8), forward_fn=lambda row, column: (4 * row + column // 2, column % 2))


def make_gemm_fragment_8x8_transposed() -> Fragment:
    """Each lane holds two neighbours in a column."""
    return Fragment((8, 8), forward_fn=lambda row, column: (4 * column + row // 2, row % 2))
