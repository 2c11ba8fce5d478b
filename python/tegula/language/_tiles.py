"""Operations that the whole block performs together, and atomics."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any

from tegula.language._control import loop_hints
from tegula.language._errors import annotated, core, error, flag, one_of, shown, unsupported, whole
from tegula.language._trace import builder
from tegula.language._values import Buffer, Expr, node, nodes, operand, optional_node
from tegula.language._vectors import Vector

# fmt: off
__all__ = [
    "GemmWarpPolicy", "all_of", "any_of", "atomic_add", "atomic_addx2", "atomic_addx4", "atomic_load", "atomic_max",
    "atomic_min", "atomic_or", "atomic_store", "c2d_im2col", "clear", "copy", "cummax", "cumsum", "fill",
    "finalize_reducer", "gemm", "gemm_blockscaled", "gemm_sp", "im2col", "mma_gemm_blockscaled", "reduce",
    "reduce_absmax", "reduce_abssum", "reduce_bitand", "reduce_bitor",
    "reduce_bitxor", "reduce_max", "reduce_min", "reduce_sum", "reducer_init", "reducer_update", "tma_copy",
    "tma_store_wait", "transpose", "wait_wgmma", "wgmma_gemm", "wgmma_gemm_sp",
]
# fmt: on


def _eviction(policy: str | None) -> Any:
    return core.Eviction[one_of(policy or "evict_normal", "eviction_policy", core.Eviction.__members__)]


def copy(
    src: Any,
    dst: Any,
    *,
    coalesced_width: int | None = None,
    disable_tma: bool = False,
    eviction_policy: str | None = None,
    prefer_instruction: str | None = None,
    annotations: object = None,
    loop_layout: Any = None,
) -> None:
    """Copies a tile between any two scopes, and casts it. A point such as `A[i, j]` is a tile's corner."""
    for key in ("barrier", "cluster_mask", "dst_block", "gather4_rows"):
        if annotated(annotations, **{key: None})[0] is not None:
            raise unsupported(f"T.copy has no annotation {key!r}", "use the keywords of T.tma_copy or T.copy_cluster")
    one_of(prefer_instruction or "tma", "prefer_instruction", ("tma", "cp_async", "sync"))
    allow_bulk = not flag(disable_tma, "disable_tma") and prefer_instruction in (None, "tma")
    hints = loop_hints(loop_layout, coalesced_width, annotations)
    options = core.CopyOptions(*hints, allow_bulk, _eviction(eviction_policy))
    core.copy(builder(), operand(src, "T.copy"), operand(dst, "T.copy"), options)


def tma_copy(
    src: Any,
    dst: Any,
    *,
    barrier: Any = None,
    leader_scope_threads: int | None = None,
    cluster_mask: int | None = None,
    eviction_policy: str | None = None,
    annotations: object = None,
) -> None:
    """T.copy without the wait. A load holds `barrier`'s phase open until it lands; T.tma_store_wait awaits a store."""
    barrier, group, mask, emit_arrive = annotated(
        annotations,
        barrier=barrier,
        leader_scope_threads=leader_scope_threads,
        cluster_mask=cluster_mask,
        emit_arrive=0,
    )
    counter = None if barrier is None else operand(barrier, "barrier=")
    sides = operand(src, "T.tma_copy"), operand(dst, "T.tma_copy")
    arrives = flag(emit_arrive, "emit_arrive") and src.buffer.scope() == "global"
    if mask is None:
        threads = None if group is None else whole(group, "leader_scope_threads")
        core.start_bulk_copies(builder(), *sides, counter, _eviction(eviction_policy), threads, arrives)
    elif counter is None:
        raise error("T.tma_copy with cluster_mask is a load, and needs barrier=")
    elif arrives:
        raise unsupported("T.tma_copy with cluster_mask has no emit_arrive", "call T.barrier_arrive in one thread")
    else:
        core.start_multicast(builder(), *sides, counter, whole(mask, "cluster_mask"), _eviction(eviction_policy))


def tma_store_wait(count: int = 0, read: bool = True) -> None:
    """Returns once at most `count` stores of T.tma_copy have yet to read their shared memory."""
    core.wait_for_queue(builder(), core.Queue.stores, whole(count, "count"))


def fill(buffer: Any, value: Any, annotations: object = None) -> None:
    """Sets every element of a buffer or a region."""
    core.fill(builder(), operand(buffer, "T.fill"), node(value))


def clear(buffer: Any, annotations: object = None) -> None:
    """Sets every element of a buffer or a region to 0."""
    core.fill(builder(), operand(buffer, "T.clear"), node(0))


def transpose(src: Any, dst: Any, annotations: object = None) -> None:
    """A copy that swaps the last two axes."""
    core.transpose(builder(), operand(src, "T.transpose"), operand(dst, "T.transpose"))


def im2col(
    img: Any,
    col: Any,
    nhw_step: Any,
    c_step: Any,
    kernel: Any,
    stride: Any,
    dilation: Any,
    pad: Any,
    eviction_policy: str | None = None,
    annotations: object = None,
) -> None:
    """Fills `col` with tile `(nhw_step, c_step)` of the patch matrix of an NHWC image."""
    _eviction(eviction_policy)
    convolution = core.Convolution(*nodes([kernel, stride, dilation, pad]))
    core.im2col(
        builder(), operand(img, "T.im2col"), operand(col, "T.im2col"), node(nhw_step), node(c_step), convolution
    )


c2d_im2col = im2col


class GemmWarpPolicy(enum.IntEnum):
    """A hint on how warps divide the result of T.gemm."""

    Square = 0
    FullRow = 1
    FullCol = 2


def _policy(policy: Any) -> int:
    if whole(policy, "policy") not in list(GemmWarpPolicy):
        raise error(f"policy must be a T.GemmWarpPolicy, not {shown(policy)}")
    return int(policy)


def _product(*, user_waits: bool) -> Callable[..., None]:
    def product(
        A: Any,
        B: Any,
        C: Any,
        transpose_A: bool = False,
        transpose_B: bool = False,
        policy: int = GemmWarpPolicy.Square,
        clear_accum: Any = False,
        k_pack: int = 1,
        annotations: object = None,
        mbar: Any = None,
    ) -> None:
        """`C += op(A) @ op(B)`; with `clear_accum`, `C =`."""
        whole(k_pack, "k_pack", 1)
        matrices = (operand(matrix, "T.gemm") for matrix in (A, B, C))
        transposed = flag(transpose_A, "transpose_A"), flag(transpose_B, "transpose_B")
        core.gemm(builder(), *matrices, *transposed, node(clear_accum), _policy(policy), user_waits)
        if mbar is not None:
            core.arrive_after_products(builder(), operand(mbar, "T.gemm"), False)

    product.__name__ = product.__qualname__ = "wgmma_gemm" if user_waits else "gemm"
    return product


def _sparse_product(*, user_waits: bool) -> Callable[..., None]:
    def product(
        A_sparse: Any,
        E: Any,
        B: Any,
        C: Any,
        transpose_A: bool = False,
        transpose_E: bool = False,
        transpose_B: bool = False,
        policy: int = GemmWarpPolicy.Square,
        clear_accum: Any = False,
        k_pack: int = 1,
        wg_wait: int = 0,
        annotations: object = None,
    ) -> None:
        """T.gemm of a left operand with 2:4 sparsity, given as the elements that it keeps and their positions `E`."""
        whole(k_pack, "k_pack", 1)
        matrices = (operand(matrix, "T.gemm_sp") for matrix in (A_sparse, E, B, C))
        transposed = (
            flag(transpose_A, "transpose_A"),
            flag(transpose_E, "transpose_E"),
            flag(transpose_B, "transpose_B"),
        )
        runs_on = user_waits or whole(wg_wait, "wg_wait") < 0
        core.sparse_gemm(builder(), *matrices, *transposed, node(clear_accum), _policy(policy), runs_on)

    product.__name__ = product.__qualname__ = "wgmma_gemm_sp" if user_waits else "gemm_sp"
    return product


def gemm_blockscaled(
    A: Any,
    B: Any,
    C: Any,
    SFA: Any,
    SFB: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: int = GemmWarpPolicy.Square,
    clear_accum: Any = False,
    *,
    k_start: Any,
    sf_a_granularity_k: int,
    sf_b_granularity_k: int,
    mbar: Any = None,
    use_2cta: bool = False,
    sf_layout: str | None = None,
    annotations: object = None,
) -> None:
    """`C += (A * SFA) @ (B * SFB)` on float8 or float4, with a scale for each run of elements along K."""
    if mbar is not None or flag(use_2cta, "use_2cta"):
        raise unsupported("T.gemm_blockscaled has no `mbar` or `use_2cta`", "sum in a fragment, and leave them out")
    order = one_of(sf_layout or "rowmajor", "sf_layout", ("rowmajor", "blockscaled_chunk_kmajor"))
    matrices = (operand(matrix, "T.gemm_blockscaled") for matrix in (A, B, C, SFA, SFB))
    transposed = flag(transpose_A, "transpose_A"), flag(transpose_B, "transpose_B")
    runs = whole(sf_a_granularity_k, "sf_a_granularity_k", 1), whole(sf_b_granularity_k, "sf_b_granularity_k", 1)
    options = *transposed, node(clear_accum), _policy(policy)
    core.scaled_gemm(builder(), *matrices, *options, *runs, node(k_start), order != "rowmajor")


mma_gemm_blockscaled = gemm_blockscaled
gemm = _product(user_waits=False)
wgmma_gemm = _product(user_waits=True)
gemm_sp = _sparse_product(user_waits=False)
wgmma_gemm_sp = _sparse_product(user_waits=True)


def wait_wgmma(id: int) -> None:
    """Returns once at most `id` calls of T.wgmma_gemm are unfinished."""
    core.wait_for_queue(builder(), core.Queue.matrix, whole(id, "the count of T.wait_wgmma"))


def _reduction(name: str) -> Callable[..., None]:
    op = name.removeprefix("abs")

    def reduction(
        buffer: Any,
        out: Any,
        dim: int = -1,
        clear: bool = True,
        batch: int = 1,
        nan_propagate: bool = False,
        annotations: object = None,
    ) -> None:
        """Folds axis `dim` of `buffer` into `out`. Unless `clear`, the old value of `out` takes part once."""
        whole(batch, "batch", 1)
        (nan_propagate,) = annotated(annotations, nan_propagate=nan_propagate)
        keeps_nan = flag(nan_propagate, "nan_propagate") and op in ("max", "min")
        sides = operand(buffer, f"T.reduce_{name}"), operand(out, f"T.reduce_{name}")
        combiner = core.Combiner[f"{op}_nan" if keeps_nan else op]
        core.reduce(builder(), *sides, whole(dim, "dim"), combiner, op != name, flag(clear, "clear"))

    reduction.__name__ = reduction.__qualname__ = f"reduce_{name}"
    return reduction


reduce_sum, reduce_max, reduce_min = map(_reduction, ["sum", "max", "min"])
reduce_abssum, reduce_absmax = map(_reduction, ["abssum", "absmax"])
reduce_bitand, reduce_bitor, reduce_bitxor = map(_reduction, ["bitand", "bitor", "bitxor"])


def reduce(
    buffer: Any, out: Any, reduce_type: str, dim: int, clear: bool, batch: int = 1, annotations: object = None
) -> None:
    """The T.reduce_* that `reduce_type` names."""
    kinds = "sum", "max", "min", "abssum", "absmax", "bitand", "bitor", "bitxor"
    _reduction(one_of(reduce_type, "reduce_type", kinds))(buffer, out, dim, clear, batch, annotations=annotations)


def _scan(op: str, src: Any, dst: Any, dim: int, reverse: bool) -> None:
    sides = operand(src, f"T.cum{op}"), operand(src if dst is None else dst, f"T.cum{op}")
    core.scan(builder(), *sides, whole(dim, "dim"), core.Combiner[op], flag(reverse, "reverse"))


def cumsum(src: Any, dst: Any = None, dim: int = 0, reverse: bool = False, annotations: object = None) -> None:
    """Inclusive running sums; in place without `dst`."""
    _scan("sum", src, dst, dim, reverse)


def cummax(src: Any, dst: Any = None, dim: int = 0, reverse: bool = False, annotations: object = None) -> None:
    """Inclusive running maxima; in place without `dst`."""
    _scan("max", src, dst, dim, reverse)


def any_of(buffer: Any) -> Expr:
    """Whether any element of a buffer or a region is true."""
    return Expr(core.test_elements(builder(), operand(buffer, "T.any_of"), False))


def all_of(buffer: Any) -> Expr:
    """Whether every element of a buffer or a region is true."""
    return Expr(core.test_elements(builder(), operand(buffer, "T.all_of"), True))


def reducer_init(reducer: Any, init: Any = None) -> None:
    """Starts a T.alloc_reducer from `init`, or from the identity of its op."""
    core.start_reducer(builder(), operand(reducer, "T.reducer_init"), optional_node(init))


def reducer_update(target: Any, value: Any) -> None:
    """Inside T.Parallel: folds `value` into one element of a reducer."""
    core.update_reducer(builder(), operand(target, "T.reducer_update"), node(value))


def finalize_reducer(reducer: Any, dst: Any = None, batch: int = 1, annotations: object = None) -> None:
    """Makes the reducer's result readable, and copies it to `dst` if that is given."""
    whole(batch, "batch", 1)
    core.finalize_reducer(builder(), operand(reducer, "T.finalize_reducer"))
    if dst is not None:
        copy(reducer, dst)


def _order(memory_order: str | None) -> Any:
    return core.MemoryOrder[one_of(memory_order or "relaxed", "memory_order", core.MemoryOrder.__members__)]


def _annotated_order(memory_order: str | None, annotations: object) -> Any:
    """An annotation numbers the orders as C++ does."""
    (number,) = annotated(annotations, memory_order=None)
    names = dict(enumerate(["relaxed", "consume", "acquire", "release", "acq_rel", "seq_cst"]))
    return _order(memory_order or names.get(number, number))


def _atomic(name: str, kind: Any) -> Callable[..., Any]:
    def atomic(
        dst: Any,
        value: Any,
        memory_order: str | None = None,
        return_prev: bool = False,
        use_tma: bool = False,
        annotations: object = None,
        *,
        coalesced_width: int | None = None,
        loop_layout: Any = None,
    ) -> Expr | None:
        """One atomic on an element; with a buffer or a region on either side, one on each element of a tile."""
        target, order = operand(dst, f"T.{name}"), _annotated_order(memory_order, annotations)
        hints = loop_hints(loop_layout, coalesced_width, annotations)
        if not isinstance(dst, Buffer) and not isinstance(value, Buffer):
            if loop_layout is not None:
                raise error(f"loop_layout needs a tile, but this T.{name} is on one element")
            previous = core.atomic(builder(), kind, target, node(value), order, flag(return_prev, "return_prev"))
            return None if previous is None else Expr(previous)
        if return_prev:
            raise error(f"return_prev needs one element, but this T.{name} is on a tile of `{target.name}`")
        source = (value._operand, None) if isinstance(value, Buffer) else (None, node(value))
        core.atomic_tile(builder(), kind, target, *source, order, core.CopyOptions(*hints, False, _eviction(None)))
        return None

    atomic.__name__ = atomic.__qualname__ = name
    return atomic


atomic_add = _atomic("atomic_add", core.Atomic.add)
atomic_max = _atomic("atomic_max", core.Atomic.max)
atomic_min = _atomic("atomic_min", core.Atomic.min)
atomic_or = _atomic("atomic_or", core.Atomic.bitor)


def atomic_load(src: Any, memory_order: str = "seq_cst") -> Expr:
    """Reads one global or shared element atomically."""
    one_of(memory_order, "the memory_order of a load", ("relaxed", "consume", "acquire", "seq_cst"))
    return Expr(
        core.atomic(builder(), core.Atomic.load, operand(src, "T.atomic_load"), None, _order(memory_order), True)
    )


def atomic_store(dst: Any, src: Any, memory_order: str = "seq_cst") -> None:
    """Writes one global or shared element atomically."""
    one_of(memory_order, "the memory_order of a store", ("relaxed", "release", "seq_cst"))
    core.atomic(builder(), core.Atomic.store, operand(dst, "T.atomic_store"), node(src), _order(memory_order), False)


def _atomic_run(count: int, dst: Any, value: Any, return_prev: bool) -> Expr | None:
    runs = [operand(side, f"T.atomic_addx{count}") for side in (dst, value)]
    if not return_prev:
        core.atomic_run(builder(), *runs, count)
        return None
    pinned = (core.pinned(builder(), run) for run in runs)
    places, sources = ([core.moved_start(builder(), run, 0, node(lane)) for lane in range(count)] for run in pinned)
    added = [builder().bind("value", core.load(builder(), source)) for source in sources]
    pairs = zip(places, added, strict=True)
    return Vector([Expr(core.atomic(builder(), core.Atomic.add, *pair, _order(None), True)) for pair in pairs])


def atomic_addx2(dst: Any, value: Any, return_prev: bool = False) -> Expr | None:
    """Adds two consecutive elements, given the first on each side. `return_prev` gives the old ones as a vector."""
    return _atomic_run(2, dst, value, return_prev)


def atomic_addx4(dst: Any, value: Any, return_prev: bool = False) -> Expr | None:
    """Adds four consecutive elements, given the first on each side."""
    return _atomic_run(4, dst, value, return_prev)
