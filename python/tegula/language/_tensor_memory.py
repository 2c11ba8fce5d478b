"""Blackwell's tensor memory, and products that tell their end through a phase barrier."""

from __future__ import annotations

from typing import Any

from tegula.language._dtype import DType
from tegula.language._errors import core, error, flag, shown, whole
from tegula.language._memory import _extents
from tegula.language._tiles import GemmWarpPolicy, _policy
from tegula.language._trace import builder, next_name
from tegula.language._values import Buffer, node, operand

__all__ = [
    "alloc_tmem",
    "deallocate_tmem",
    "tcgen05_after_thread_sync",
    "tcgen05_before_thread_sync",
    "tcgen05_cp_warpx4",
    "tcgen05_gemm",
    "tcgen05_gemm_blockscaled",
    "tcgen05_mma_arrive",
    "tcgen05_sf_warp_transpose",
]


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
    matrices = (operand(matrix, "T.tcgen05_gemm") for matrix in (A, B, C))
    transposed = flag(transpose_A, "transpose_A"), flag(transpose_B, "transpose_B")
    options = *transposed, node(clear_accum), _policy(policy), flag(use_2cta, "use_2cta")
    core.start_product(builder(), *matrices, *options, [], [], node(0))
    if mbar is not None:
        tcgen05_mma_arrive(mbar, use_2cta)


def tcgen05_gemm_blockscaled(
    A: Any,
    B: Any,
    C: Any,
    SFA_tmem: Any,
    SFB_tmem: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    clear_accum: Any = False,
    wg_wait: int = 0,
    mbar: Any = None,
    *,
    k_start: Any,
    sf_a_granularity_k: int,
    sf_b_granularity_k: int,
    use_2cta: bool = False,
) -> None:
    """T.tcgen05_gemm on float8, with the scales that T.tcgen05_cp_warpx4 has put in tensor memory."""
    *matrices, of_a, of_b = (operand(matrix, "T.tcgen05_gemm_blockscaled") for matrix in (A, B, C, SFA_tmem, SFB_tmem))
    transposed = flag(transpose_A, "transpose_A"), flag(transpose_B, "transpose_B")
    options = *transposed, node(clear_accum), _policy(GemmWarpPolicy.Square), flag(use_2cta, "use_2cta")
    runs = [whole(sf_a_granularity_k, "sf_a_granularity_k", 1), whole(sf_b_granularity_k, "sf_b_granularity_k", 1)]
    core.start_product(builder(), *matrices, *options, [of_a, of_b], runs, node(k_start))
    if mbar is not None:
        tcgen05_mma_arrive(mbar, use_2cta)


def tcgen05_mma_arrive(mbar: Any, arrive_2cta: bool = False) -> None:
    """Counts one arrival for all the threads that run it, once the products that they have started are done."""
    core.arrive_after_products(builder(), operand(mbar, "T.tcgen05_mma_arrive"), flag(arrive_2cta, "arrive_2cta"))


def tcgen05_sf_warp_transpose(smem_src: Any) -> None:
    """Moves word `r` of each 128 to place `r % 32 * 4 + r // 32`."""
    core.interleave_scales(builder(), operand(smem_src, "T.tcgen05_sf_warp_transpose"))


def tcgen05_cp_warpx4(smem_src: Any, tmem_dst: Any, tmem_col_offset: Any = 0, *, use_2cta: bool = False) -> None:
    """Starts to copy such words to tensor memory. In a kernel whose products two blocks share, it does so in both."""
    flag(use_2cta, "use_2cta")
    places = (operand(place, "T.tcgen05_cp_warpx4") for place in (smem_src, tmem_dst))
    core.spread_scales(builder(), *places, node(tmem_col_offset))


def tcgen05_before_thread_sync() -> None:
    """Does nothing, since every copy and product in tensor memory has its own fences."""


tcgen05_after_thread_sync = tcgen05_before_thread_sync
