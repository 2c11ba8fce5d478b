"""Launches that overlap, and clusters: groups of blocks that run together and reach each other's shared memory."""

from __future__ import annotations

import math
from typing import Any

from tegula.language._control import Kernel, loop_hints
from tegula.language._errors import core, error, whole
from tegula.language._math import ceildiv
from tegula.language._memory import alloc_barrier
from tegula.language._threads import get_block_binding, get_block_bindings, get_block_extent, mbarrier_arrive
from tegula.language._tiles import _eviction
from tegula.language._trace import builder
from tegula.language._values import Expr, node, operand

# fmt: off
__all__ = [
    "ClusterKernel", "alloc_cluster_barrier", "block_rank_in_cluster", "cluster_arrive", "cluster_arrive_relaxed",
    "cluster_sync", "cluster_wait", "copy_cluster", "get_cluster_dims", "get_cluster_extent", "get_cluster_extents",
    "get_cluster_id", "get_cluster_ids", "get_cluster_size", "pdl_sync", "pdl_trigger", "ptx_arrive_cluster_barrier",
]
# fmt: on


def pdl_sync() -> None:
    """Waits for the launch before this one, which may then start while that still runs."""
    core.depend_on_grid(builder(), True)


def pdl_trigger() -> None:
    """Lets the next launch start, if it has a T.pdl_sync."""
    core.depend_on_grid(builder(), False)


def ClusterKernel(*grid: Any, cluster_dims: Any, **keywords: Any) -> Kernel:
    """T.Kernel, with `cluster_dims` required."""
    return Kernel(*grid, cluster_dims=cluster_dims, **keywords)


def get_cluster_dims() -> list[int]:
    """How many blocks a cluster has along x, y and z."""
    return list(core.cluster_shape(builder()))


def get_cluster_size() -> int:
    """How many blocks a cluster has."""
    return math.prod(get_cluster_dims())


def get_cluster_id(dim: int = 0) -> Any:
    """The index of this block's cluster along an axis of the grid."""
    return get_block_binding(dim) // get_cluster_dims()[dim]


def get_cluster_ids() -> list[Any]:
    """That index along each axis that the grid has."""
    return [get_cluster_id(dim) for dim in range(len(get_block_bindings()))]


def get_cluster_extent(dim: int = 0) -> Any:
    """How many clusters there are along an axis."""
    return ceildiv(get_block_extent(dim), get_cluster_dims()[dim])


def get_cluster_extents() -> list[Any]:
    """That number along x, y and z."""
    return [get_cluster_extent(dim) for dim in range(3)]


def block_rank_in_cluster() -> Expr:
    """The place of this block in its cluster, x fastest."""
    return Expr(core.cluster_rank(builder()))


def cluster_arrive() -> None:
    """Counts the thread at its cluster's barrier, and goes on."""
    core.step_cluster(builder(), core.ClusterStep.arrive)


def cluster_arrive_relaxed() -> None:
    """T.cluster_arrive, without making the thread's earlier writes visible."""
    core.step_cluster(builder(), core.ClusterStep.arrive_relaxed)


def cluster_wait() -> None:
    """Returns once every thread of the cluster has arrived."""
    core.step_cluster(builder(), core.ClusterStep.wait)


def cluster_sync() -> None:
    """T.cluster_arrive, and then T.cluster_wait."""
    cluster_arrive()
    cluster_wait()


alloc_cluster_barrier, ptx_arrive_cluster_barrier = alloc_barrier, mbarrier_arrive


def copy_cluster(
    src: Any,
    dst: Any,
    *,
    dst_block: Any = None,
    cluster_mask: int | None = None,
    remote_barrier: Any = None,
    eviction_policy: str | None = None,
    coalesced_width: int | None = None,
    annotations: object = None,
    loop_layout: Any = None,
) -> None:
    """T.copy into the shared memory of the block `dst_block`, or of each whose rank is a bit of `cluster_mask`."""
    sides = operand(src, "T.copy_cluster"), operand(dst, "T.copy_cluster")
    options = core.CopyOptions(*loop_hints(loop_layout, coalesced_width, annotations), True, _eviction(eviction_policy))
    if dst_block is not None and not cluster_mask:
        barrier = None if remote_barrier is None else operand(remote_barrier, "remote_barrier=")
        core.send(builder(), *sides, node(dst_block), barrier, options)
    elif dst_block is not None or remote_barrier is not None:
        raise error("T.copy_cluster takes either cluster_mask, or dst_block and perhaps remote_barrier")
    elif cluster_mask:
        core.copy_to_receivers(builder(), *sides, whole(cluster_mask, "cluster_mask"), options)
    else:
        core.copy(builder(), *sides, options)
