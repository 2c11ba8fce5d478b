"""Blackwell's tensor memory, and products that tell their end through a phase barrier."""

from __future__ import annotations

from typing import Any

from tegula.language._dtype import DType
from tegula.language._errors import core, error, flag, shown, unsupported
from tegula.language._memory import _extents
from tegula.language._tiles import GemmWarpPolicy, _policy
from tegula.language._trace import builder, next_name
from tegula.language._values import Buffer, node, operand

__all__ = [
    "alloc_tmem",
    "deallocate_tmem",
    "tcgen05_after_thread_sync",
    "tcgen05_before_thread_sync",
    "tcgen05_gemm",
    "tcgen05_mma_arrive",
]


def _refuse_pairs(value: Any, name: str) -> None:
    if flag(value, name):
        raise unsupported(
            f"{name}=True asks two blocks to share a product, which Tegula does not generate",
            "give each block all columns of B, and leave it out",
        )


def alloc_tmem(shape: Any, dtype: Any) -> Buffer:
    """A tile for the block: in tensor memory where the target has that, and elsewhere in registers or shared memory."""
    element = DType(dtype)
    name, code = next_name("tmem"), element._element._code
    return Buffer(core.allocate_in_tensor_memory(builder(), name, code, _extents(shape, element)), element)


def deallocate_tmem(tmem: Any) -> None:
    """Does nothing, since a block keeps its tensor memory until it ends."""
    if not isinstance(tmem, Buffer):
        raise error(f"T.deallocate_tmem takes a T.alloc_tmem, not {shown(tmem)}")


def tcgen05_gemm(
    A: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: int = GemmWarpPolicy.Square,
    clear_accum: Any = False,
    *,
    mbar: Any = None,
    use_2cta: bool = False,
    annotations: object = None,
) -> None:
    """A T.gemm that may run on until the next T.tcgen05_mma_arrive has arrived. `mbar` makes that call."""
    _refuse_pairs(use_2cta, "use_2cta")
    matrices = (operand(matrix, "T.tcgen05_gemm") for matrix in (A, B, C))
    transposed = flag(transpose_A, "transpose_A"), flag(transpose_B, "transpose_B")
    core.signalled_gemm(builder(), *matrices, *transposed, node(clear_accum), _policy(policy))
    if mbar is not None:
        tcgen05_mma_arrive(mbar)


def tcgen05_mma_arrive(mbar: Any, arrive_2cta: bool = False) -> None:
    """Counts one arrival for all the threads that run it, once the products that they have started are done."""
    _refuse_pairs(arrive_2cta, "arrive_2cta")
    core.arrive_after_products(builder(), operand(mbar, "T.tcgen05_mma_arrive"))


def tcgen05_before_thread_sync() -> None:
    """Does nothing, since every copy and product in tensor memory has its own fences."""


tcgen05_after_thread_sync = tcgen05_before_thread_sync
