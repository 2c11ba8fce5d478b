"""What single threads and warps do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tegula.language._dtype import DType
from tegula.language._errors import core, error, one_of, plain_text, shown, unsupported, whole
from tegula.language._trace import builder
from tegula.language._values import Buffer, Expr, Op, folded, is_vector, node, operand, optional_node
from tegula.language._vectors import on_lanes, with_same_bits

# fmt: off
__all__ = [
    "activemask",
    "all_sync",
    "any_sync",
    "ballot",
    "ballot_sync",
    "barrier_arrive",
    "barrier_wait",
    "device_assert",
    "dp4a",
    "get_block_binding",
    "get_block_bindings",
    "get_block_extent",
    "get_block_extents",
    "get_lane_idx",
    "get_thread_binding",
    "get_thread_bindings",
    "get_thread_extent",
    "get_thread_extents",
    "get_warp_group_idx",
    "get_warp_idx",
    "get_warp_idx_sync",
    "match_all_sync",
    "match_any_sync",
    "mbarrier_arrive",
    "mbarrier_wait_parity",
    "print",
    "rng_init",
    "rng_rand",
    "rng_rand_float",
    "shfl_down",
    "shfl_sync",
    "shfl_up",
    "shfl_xor",
    "shuffle_elect",
    "sync_grid",
    "sync_threads",
    "sync_warp",
    "syncthreads_and",
    "syncthreads_count",
    "syncthreads_or",
    "tvm_warp_activemask",
    "tvm_warp_shuffle",
    "tvm_warp_shuffle_down",
    "tvm_warp_shuffle_up",
    "tvm_warp_shuffle_xor",
    "warp_reduce_bitand",
    "warp_reduce_bitor",
    "warp_reduce_max",
    "warp_reduce_min",
    "warp_reduce_sum",
]
# fmt: on

_LANES: int = core.LANES
_EVERY_LANE = 0xFFFFFFFF
_PHILOX = "curandStatePhilox4_32_10_t"


def get_thread_binding(dim: int = 0) -> Expr:
    """The index of the running thread."""
    return Expr(builder().thread_index(whole(dim, "dim")))


def get_thread_extent(dim: int = 0) -> int:
    """The number of a block's threads along an axis."""
    return int(builder().thread_extent(whole(dim, "dim")))


def get_block_binding(dim: int = 0) -> Expr:
    """The index of the running block."""
    return Expr(builder().block_index(whole(dim, "dim")))


def get_block_extent(dim: int = 0) -> Any:
    """The number of blocks along an axis."""
    return folded(builder().block_extent(whole(dim, "dim")))


def get_thread_bindings() -> list[Expr]:
    """The running thread's index on each of the three axes."""
    return [get_thread_binding(dim) for dim in range(3)]


def get_thread_extents() -> list[int]:
    """The number of a block's threads along each of the three axes."""
    return [get_thread_extent(dim) for dim in range(3)]


def get_block_bindings() -> list[Expr]:
    """The running block's index on each axis of the grid."""
    return [Expr(block) for block in builder().blocks()]


def get_block_extents() -> list[Any]:
    """The number of blocks along each axis of the grid."""
    return [get_block_extent(dim) for dim in range(len(get_block_bindings()))]


def get_lane_idx(warp_size: int | None = None) -> Any:
    """The running thread's index in its warp."""
    return Expr(builder().flat_thread()) % whole(_LANES if warp_size is None else warp_size, "warp_size", 1)


def get_warp_idx(warp_size: int | None = None) -> Any:
    """The index of the running thread's warp in the block."""
    return Expr(builder().flat_thread()) // whole(_LANES if warp_size is None else warp_size, "warp_size", 1)


get_warp_idx_sync = get_warp_idx


def get_warp_group_idx(warp_size: int | None = None, warps_per_group: int | None = None) -> Any:
    """The index of the running thread's group of four warps."""
    return get_warp_idx(warp_size) // whole(4 if warps_per_group is None else warps_per_group, "warps_per_group", 1)


def _shuffle(kind: Any, value: Any, lane: Any, width: int, mask: Any) -> Expr:
    if is_vector(value):
        words = DType("uint32").with_lanes(value.dtype.bytes // 4) if value.dtype.bytes % 4 == 0 else value.dtype
        moved = on_lanes(lambda word: _shuffle(kind, word, lane, width, mask), with_same_bits(value, words))
        return with_same_bits(moved, value.dtype)
    return Expr(core.shuffle(builder(), kind, node(value), node(lane), whole(width, "width"), node(mask)))


def shfl_xor(value: Any, delta: Any, width: int = _LANES, mask: Any = _EVERY_LANE) -> Expr:
    """The `value` of the lane whose index is this one's XOR `delta`."""
    return _shuffle(core.Shuffle.xor, value, delta, width, mask)


def shfl_up(value: Any, delta: Any, width: int = _LANES, mask: Any = _EVERY_LANE) -> Expr:
    """The `value` of the lane `delta` below; a lane with none in its group of `width` keeps its own."""
    return _shuffle(core.Shuffle.up, value, delta, width, mask)


def shfl_down(value: Any, delta: Any, width: int = _LANES, mask: Any = _EVERY_LANE) -> Expr:
    """The `value` of the lane `delta` above; a lane with none in its group of `width` keeps its own."""
    return _shuffle(core.Shuffle.down, value, delta, width, mask)


def shfl_sync(value: Any, srcLane: Any, width: int = _LANES, mask: Any = _EVERY_LANE) -> Expr:
    """The `value` of lane `srcLane` in this one's group of `width`."""
    return _shuffle(core.Shuffle.lane, value, srcLane, width, mask)


def tvm_warp_shuffle(mask: Any, value: Any, warp_id: Any, width: int, warp_size: int) -> Expr:
    """T.shfl_sync, with TVM's order of arguments."""
    return shfl_sync(value, warp_id, width, mask)


def tvm_warp_shuffle_up(mask: Any, value: Any, offset: Any, width: int, warp_size: int) -> Expr:
    """T.shfl_up, with TVM's order of arguments."""
    return shfl_up(value, offset, width, mask)


def tvm_warp_shuffle_down(mask: Any, value: Any, offset: Any, width: int, warp_size: int) -> Expr:
    """T.shfl_down, with TVM's order of arguments."""
    return shfl_down(value, offset, width, mask)


def tvm_warp_shuffle_xor(mask: Any, value: Any, lane_mask: Any, width: int, warp_size: int) -> Expr:
    """T.shfl_xor, with TVM's order of arguments."""
    return shfl_xor(value, lane_mask, width, mask)


def tvm_warp_activemask() -> Expr:
    """T.activemask, as a uint32."""
    return Expr(core.active_lanes(builder()))


def activemask() -> Expr:
    """A uint64 with a bit for each lane that runs this statement."""
    return tvm_warp_activemask().astype("uint64")


def _ballot(predicate: Any, mask: Any) -> Expr:
    return Expr(core.ballot(builder(), node(predicate), node(mask)))


def ballot_sync(predicate: Any, mask: Any = _EVERY_LANE) -> Expr:
    """A uint64 with a bit for each lane of `mask` in which `predicate` holds."""
    return _ballot(predicate, mask).astype("uint64")


def ballot(predicate: Any) -> Expr:
    """T.ballot_sync of the whole warp."""
    return ballot_sync(predicate)


def _fails(predicate: Any) -> Expr:
    return Expr(core.unary(Op.Not, node(predicate)))


def any_sync(predicate: Any, mask: Any = _EVERY_LANE) -> Expr:
    """Whether `predicate` holds in any lane of `mask`."""
    return _ballot(predicate, mask).astype("bool").astype("int32")


def all_sync(predicate: Any, mask: Any = _EVERY_LANE) -> Expr:
    """Whether `predicate` holds in every lane of `mask`."""
    return _fails(_ballot(_fails(predicate), mask)).astype("int32")


def match_any_sync(value: Any, mask: Any = _EVERY_LANE) -> Expr:
    """A uint32 with a bit for each lane of `mask` that has the same `value`."""
    return Expr(core.matching_lanes(builder(), node(value), node(mask)))


def match_all_sync(value: Any, mask: Any = _EVERY_LANE) -> Expr:
    """`mask` if all its lanes have the same `value`, and otherwise 0."""
    return Expr(core.lanes_if_equal(builder(), node(value), node(mask)))


def shuffle_elect(thread_extent: int) -> Expr:
    """True in one thread of each group of `thread_extent`, rounded up to whole warps; with 0, in one of the block."""
    group = -(-whole(thread_extent, "thread_extent", 0) // _LANES) * _LANES
    thread = Expr(builder().flat_thread())
    elected: Expr = (thread % group if group else thread) == 0
    return elected


def syncthreads_count(predicate: Any) -> Expr:
    """T.sync_threads that gives the number of threads in which `predicate` holds."""
    return Expr(core.count_threads(builder(), node(predicate)))


def syncthreads_or(predicate: Any) -> Expr:
    """T.sync_threads that gives 1 if `predicate` holds in any thread, and otherwise 0."""
    return syncthreads_count(predicate).astype("bool").astype("int32")


def syncthreads_and(predicate: Any) -> Expr:
    """T.sync_threads that gives 1 if `predicate` holds in every thread, and otherwise 0."""
    return _fails(syncthreads_count(_fails(predicate))).astype("int32")


def _warp_reduction(op: str) -> Callable[[Any], Expr]:
    def reduction(value: Any) -> Expr:
        """Folds `value` over the warp. Every lane gets the result."""
        return Expr(core.warp_reduce(builder(), core.Combiner[op], node(value)))

    return reduction


warp_reduce_sum, warp_reduce_max, warp_reduce_min = map(_warp_reduction, ["sum", "max", "min"])
warp_reduce_bitand, warp_reduce_bitor = map(_warp_reduction, ["bitand", "bitor"])


def sync_threads(barrier_id: Any = None, arrive_count: int | None = None) -> None:
    """Waits for the block's other threads, or inside T.ws for the team's.

    With an id and a count, it waits until that many threads have come to a barrier with that id, from any teams.
    """
    count = None if arrive_count is None else whole(arrive_count, "arrive_count")
    if barrier_id is None or count is None:
        core.synchronize(builder(), core.Span.team, count)
    else:
        core.meet_by_name(builder(), node(barrier_id), count, True)


def sync_warp(mask: Any = None) -> None:
    """Waits for the warp's other lanes."""
    core.synchronize_lanes(builder(), node(_EVERY_LANE if mask is None else mask))


def sync_grid() -> None:
    """Waits for every block, all of which must be resident."""
    core.synchronize(builder(), core.Span.grid, None)


def barrier_arrive(mbarrier: Any) -> None:
    """Counts the calling thread."""
    core.arrive(builder(), operand(mbarrier, "T.barrier_arrive"))


def barrier_wait(mbarrier: Any, parity: Any) -> None:
    """Returns once the phase of that parity is complete."""
    core.await_phase(builder(), operand(mbarrier, "T.barrier_wait"), node(parity))


def mbarrier_arrive(mbarrier: Any, cta_id: Any = None) -> None:
    """T.barrier_arrive, on the barrier of the block whose rank in the cluster is `cta_id` if that is given."""
    if cta_id is None:
        barrier_arrive(mbarrier)
    else:
        core.arrive_at(builder(), operand(mbarrier, "T.mbarrier_arrive"), node(cta_id))


mbarrier_wait_parity = barrier_wait


def dp4a(A: Any, B: Any, C: Any) -> None:
    """`C +=` the dot product of the four int8 values that start at the elements `A` and `B`."""
    core.dot_four(builder(), *(operand(value, "T.dp4a") for value in (A, B, C)))


def print(obj: Any = None, msg: str = "", warp_group_id: int = 0, warp_id: int = 0) -> None:
    """Prints a scalar from each thread that gets here, or each element of a buffer once."""
    if isinstance(obj, Buffer):
        core.print_elements(builder(), plain_text(msg), obj._operand)
    elif isinstance(obj, str):
        core.print_value(builder(), plain_text(f"{msg} {obj}" if msg else obj), None)
    else:
        core.print_value(builder(), plain_text(msg), optional_node(obj))


def device_assert(condition: Any, msg: str = "", no_stack_info: bool = False) -> None:
    """Fails the launch unless `condition` holds. `no_stack_info` has no effect."""
    core.require(builder(), node(condition), plain_text(msg or condition))


def rng_init(seed: Any, seq: Any = None, off: Any = 0, generator: str = _PHILOX) -> None:
    """Starts this thread's Philox stream `seq`, by default its number in the grid, at position `off`."""
    if generator != _PHILOX:
        raise unsupported(f"there is no generator {shown(generator)}", f"use {_PHILOX!r}, the default")
    core.seed_generator(builder(), node(seed), optional_node(seq), node(off))


def rng_rand() -> Expr:
    """The stream's next uint32."""
    return Expr(core.random_bits(builder()))


def rng_rand_float(bit: int = 32, dist: str = "uniform") -> Expr:
    """A float of 32 or 64 bits: uniform in (0, 1], or with `dist="normal"` standard normal."""
    if whole(bit, "bit") not in (32, 64):
        raise error(f"bit must be 32 or 64, not {bit}")
    normal = one_of(dist, "dist", ("uniform", "normal")) == "normal"
    return Expr(core.random_real(builder(), DType(f"float{bit}")._code, normal))
