"""The parts of a schedule that a program writes out: asynchronous copies, named barriers and register counts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tegula.language._control import loop_hints, ws
from tegula.language._errors import core, error, one_of, shown, unsupported, whole
from tegula.language._threads import barrier_arrive, sync_grid, sync_threads, sync_warp
from tegula.language._tiles import wait_wgmma
from tegula.language._trace import builder
from tegula.language._values import Address, Buffer, Descriptor, Storage, node, operand

# fmt: off
__all__ = [
    "WarpSpecialize", "annotate_consumer_reg_alloc", "annotate_producer_reg_dealloc", "async_copy",
    "cp_async_barrier_noinc", "create_tma_descriptor", "dec_max_nreg", "disable_warp_group_reg_alloc",
    "fence_proxy_async", "inc_max_nreg", "mbarrier_arrive_expect_tx", "mbarrier_expect_tx", "named_barrier_arrive",
    "no_set_max_nreg", "prefetch_l1", "prefetch_l2", "prefetchu_l1", "ptx_arrive_barrier",
    "ptx_arrive_barrier_expect_tx", "ptx_commit_group", "ptx_cp_async",
    "ptx_cp_async_barrier", "ptx_fence_barrier_init", "ptx_wait_group", "set_max_nreg", "sync_global", "tma_load",
    "tma_store_arrive", "tvm_storage_sync", "warpgroup_arrive", "warpgroup_commit_batch", "warpgroup_fence_operand",
    "warpgroup_wait",
]
# fmt: on

WarpSpecialize, sync_global, ptx_arrive_barrier = ws, sync_grid, barrier_arrive


def _place(pointer: Any, operation: str) -> Any:
    return pointer._point if isinstance(pointer, Address) else operand(pointer, operation)


def async_copy(
    src: Any, dst: Any, *, coalesced_width: int | None = None, annotations: object = None, loop_layout: Any = None
) -> None:
    """T.copy from global to shared memory without the wait. It is one group for T.ptx_wait_group."""
    options = core.CopyOptions(
        *loop_hints(loop_layout, coalesced_width, annotations), False, core.Eviction.evict_normal
    )
    core.start_copy(builder(), operand(src, "T.async_copy"), operand(dst, "T.async_copy"), options)


def ptx_cp_async(dst_access_ptr: Any, src_access_ptr: Any, num_elems: int, predicate: Any = None) -> None:
    """The running thread starts to copy consecutive elements to shared memory, or zeros if `predicate` is false."""
    source, target = _place(src_access_ptr, "T.ptx_cp_async"), _place(dst_access_ptr, "T.ptx_cp_async")
    valid = node(True if predicate is None else predicate)
    core.start_run(builder(), source, target, whole(num_elems, "num_elems", 1), valid)


def ptx_commit_group() -> None:
    """Makes one group of the copies that this thread has started since the last group."""
    core.commit_queue(builder(), core.Queue.loads)


def ptx_wait_group(num: int) -> None:
    """Returns once at most `num` of this thread's groups of copies are unfinished."""
    core.wait_for_queue(builder(), core.Queue.loads, whole(num, "the count of T.ptx_wait_group"))


def cp_async_barrier_noinc(barrier: Any) -> None:
    """The calling thread goes on, and is counted once the copies that it has started are done."""
    core.arrive_after_loads(builder(), operand(barrier, "T.cp_async_barrier_noinc"))


def ptx_cp_async_barrier(barrier_id: Any) -> None:
    """Keeps this thread's next arrival from ending the phase before its copies are done."""
    operand(barrier_id, "T.ptx_cp_async_barrier")
    ptx_commit_group()
    ptx_wait_group(0)


def mbarrier_expect_tx(mbarrier: Any, tx: int) -> None:
    """Holds the barrier's phase open until T.tma_load has brought `tx` more bytes."""
    core.expect_bytes(builder(), operand(mbarrier, "T.mbarrier_expect_tx"), whole(tx, "tx"), False)


def mbarrier_arrive_expect_tx(mbarrier: Any, tx: int) -> None:
    """T.mbarrier_expect_tx, and then T.barrier_arrive."""
    core.expect_bytes(builder(), operand(mbarrier, "T.mbarrier_arrive_expect_tx"), whole(tx, "tx"), True)


ptx_arrive_barrier_expect_tx = mbarrier_arrive_expect_tx


@dataclass(frozen=True)
class TensorBoxes(Descriptor):
    """What T.create_tma_descriptor gives: a tensor, and the extents of the boxes in which it is read."""

    tensor: Buffer
    box: tuple[int, ...]
    swizzled: bool


def create_tma_descriptor(data_type: Any, rank: int, global_addr: Any, *fields: Any) -> TensorBoxes:
    """Describes a whole tensor for T.tma_load. Its shape, byte strides, box and steps each start from the last axis."""
    rank = whole(rank, "rank", 1)
    if not isinstance(global_addr, Storage) or len(fields) != 4 * rank + 4:
        raise error(f"T.create_tma_descriptor takes a type, a rank, a tensor's `.data` and {4 * rank + 4} more values")
    tensor = global_addr._buffer
    shape, strides, box, steps = (fields[first : first + rank][::-1] for first in range(0, 4 * rank, rank))
    interleave, swizzle, _, fills_with_nan = (whole(field, "an option of the descriptor") for field in fields[-4:])
    own = [*tensor.shape, *(stride * tensor.dtype.bytes for stride in tensor.strides)]
    given = [*shape, *strides]
    is_whole = len(own) == len(given) and all(node(a - b == 0).constant for a, b in zip(own, given, strict=True))
    if not is_whole or interleave or fills_with_nan or any(whole(step, "a step") != 1 for step in steps):
        raise unsupported(
            f"a descriptor must have the shape and strides of {shown(tensor)}, steps of 1, and zeros outside",
            "use T.tma_copy on a T.view of the tensor",
        )
    return TensorBoxes(tensor, tuple(whole(side, "a side of the box", 1) for side in box), swizzle != 0)


def tma_load(descriptor: Any, mbarrier: Any, smem_addr: Any, *corner_and_policy: Any) -> None:
    """One thread starts to copy a box, given its corner from the last axis and then an eviction policy."""
    if not isinstance(descriptor, TensorBoxes) or len(corner_and_policy) != len(descriptor.box) + 1:
        raise error("T.tma_load takes a T.create_tma_descriptor, a barrier, a pointer, a corner and an eviction policy")
    *corner, policy = corner_and_policy
    box = tuple(slice(start, start + side) for start, side in zip(corner[::-1], descriptor.box, strict=True))
    evictions = list(core.Eviction)
    if whole(policy, "the eviction policy", 0) >= len(evictions):
        raise error(f"the eviction policy must be 0, 1 or 2, not {policy}")
    eviction = evictions[policy]
    sides = operand(descriptor.tensor[box], "T.tma_load"), _place(smem_addr, "T.tma_load")
    core.start_expected_load(builder(), *sides, _place(mbarrier, "T.tma_load"), eviction, descriptor.swizzled)


def tma_store_arrive() -> None:
    """Adds an empty group to those that T.tma_store_wait counts. Each store of T.tma_copy is a group already."""
    core.commit_queue(builder(), core.Queue.stores)


def prefetch_l2(addr: Any, eviction_policy: str | None = None) -> None:
    """A hint that this element will be read soon. It has no effect."""
    one_of(eviction_policy or "evict_normal", "eviction_policy", ("evict_normal", "evict_last"))
    operand(addr, "a prefetch")


prefetch_l1 = prefetchu_l1 = prefetch_l2


def named_barrier_arrive(barrier_id: Any, thread_count: int) -> None:
    """Counts the calling warps at the barrier of `T.sync_threads(barrier_id, thread_count)`, without waiting."""
    core.meet_by_name(builder(), node(barrier_id), whole(thread_count, "thread_count"), False)


def tvm_storage_sync(storage_scope: str, *barrier: Any) -> None:
    """T.sync_warp for "warp", T.sync_grid for "global", and T.sync_threads for shared memory."""
    scope = one_of(storage_scope, "the scope", ("shared", "shared.dyn", "warp", "global"))
    if scope == "warp":
        sync_warp()
    elif scope == "global":
        sync_grid()
    else:
        sync_threads(*barrier)


def warpgroup_commit_batch() -> None:
    """Adds an empty group to those that T.wait_wgmma counts. Each T.wgmma_gemm is a group already."""
    core.commit_queue(builder(), core.Queue.matrix)


def warpgroup_wait(num_mma: int) -> None:
    """T.wait_wgmma."""
    wait_wgmma(num_mma)


def warpgroup_fence_operand(buffer_or_ptr: Any, offset: Any = 0, num_regs: Any = None, dtype: Any = None) -> None:
    """Has no effect: the compiler keeps the uses of a product's registers behind its wait."""
    if not isinstance(buffer_or_ptr, Storage):
        _place(buffer_or_ptr, "T.warpgroup_fence_operand")


def fence_proxy_async() -> None:
    """Has no effect: the compiler places the fences."""


warpgroup_arrive = ptx_fence_barrier_init = fence_proxy_async


def set_max_nreg(reg_count: int, is_inc: int) -> None:
    """A hint that the warpgroups which run here should give up or take registers until each thread has `reg_count`."""
    core.ask_for_registers(builder(), whole(reg_count, "reg_count", 0))


def dec_max_nreg(reg_count: int = 24) -> None:
    """T.set_max_nreg."""
    set_max_nreg(reg_count, 0)


def inc_max_nreg(reg_count: int = 240) -> None:
    """T.set_max_nreg."""
    set_max_nreg(reg_count, 1)


annotate_producer_reg_dealloc, annotate_consumer_reg_alloc = dec_max_nreg, inc_max_nreg


def no_set_max_nreg() -> None:
    """Has no effect: the registers of a team that the compiler adds are its own to divide."""


disable_warp_group_reg_alloc = no_set_max_nreg
