"""Launches and loops."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tegula.language._errors import annotated, core, error, flag, one_of, shown, whole, wholes
from tegula.language._foreign import import_source
from tegula.language._layouts import Fragment
from tegula.language._trace import builder, current
from tegula.language._values import Expr, node, nodes

__all__ = [
    "Kernel",
    "Parallel",
    "Persistent",
    "Pipelined",
    "Serial",
    "Unroll",
    "Vectorized",
    "grid",
    "loop_break",
    "parallel",
    "serial",
    "thread_binding",
    "unroll",
    "vectorized",
    "ws",
]

_UNROLL_FULLY = -1


class _Body:
    """A `with` block of the kernel's."""

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            current().close()


class Kernel(_Body):
    """`with T.Kernel(*grid, threads=128) as (x, y, z)`: one launch, whose blocks run in any order."""

    def __init__(
        self,
        *grid: Any,
        threads: Any = None,
        prelude: str | None = None,
        cluster_dims: Any = None,
        name: str | None = None,
        cpu_num_threads: int | None = None,
    ) -> None:
        if cpu_num_threads is not None:
            whole(cpu_num_threads, "cpu_num_threads", 1)
        self._prelude = prelude
        current().signature.reach_launch()
        self._grid = nodes(grid)
        self._threads = wholes(128 if threads is None else threads, "threads")
        self._cluster = wholes(1 if cluster_dims is None else cluster_dims, "cluster_dims")
        if not 0 < len(self._cluster) <= 3 or min(self._cluster) < 1:
            raise error(f"cluster_dims must be 1 to 3 positive numbers, not {shown(cluster_dims)}")
        if name is not None and not (isinstance(name, str) and name.isascii() and name.isidentifier()):
            raise error(f"a launch's name must be an ASCII identifier, not {shown(name)}")
        self._name = name or ""

    def __enter__(self) -> Any:
        trace = current()
        blocks = [Expr(block) for block in builder().open_launch(self._grid, self._threads, list(trace.names))]
        trace.open("T.Kernel")
        core.describe_launch(builder(), self._name, [*self._cluster, 1, 1][:3])
        import_source(self._prelude)
        return blocks[0] if len(blocks) == 1 else tuple(blocks)


class ws(_Body):
    """`with T.ws(*groups)`: the body runs on those groups of 128 threads only, or with -1 on all threads."""

    def __init__(self, *groups: int) -> None:
        self._groups = wholes(groups, "a group of T.ws")

    def __enter__(self) -> None:
        core.open_groups(builder(), self._groups)
        current().open("T.ws")


class AsynchronousScope(_Body):
    """A `with` block whose copies from global to shared memory need a wait, as those of T.ptx_cp_async do."""

    def __enter__(self) -> None:
        core.open_asynchronous(builder())
        current().open("T.attr")


@dataclass(repr=False)
class Loop:
    """What a `for` statement traces."""

    begin: Callable[[Any, list[str]], Sequence[Any]]
    depth: int = 1
    constant: range | None = None
    """Its values, if they are known: outside a launch it is then unrolled."""
    is_parallel: bool = False

    def open(self, active: Any, names: list[str]) -> list[Expr]:
        return [Expr(value) for value in self.begin(active, names)]

    def __iter__(self) -> Iterator[Any]:
        raise error(
            "a kernel's loop can only stand directly in a `for` statement of a T.prim_func, T.macro or jit function",
            "if this is a plain function, decorate it with @T.macro",
        )

    def __repr__(self) -> str:
        return "a loop"


def _as_now(values: Any) -> list[Expr]:
    """A loop's arguments, which keep their values until it is opened."""
    return [Expr(value) for value in nodes(values)]


def _counted(opener: Any, start: Any, stop: Any, step: Any, *hints: Any) -> Loop:
    bounds = _as_now([*((0, start) if stop is None else (start, stop)), 1 if step is None else step])
    known = [bound.constant for bound in nodes(bounds)]
    constant = range(*known) if None not in known and known[2] else None

    def begin(active: Any, names: list[str]) -> list[Any]:
        return [opener(active, (names or ["i"])[0], core.Bounds(*nodes(bounds)), *hints)]

    return Loop(begin, 1, constant)


def serial(start: Any, stop: Any = None, step: Any = None, *, annotations: object = None) -> Loop:
    """A loop that runs in order, in every thread."""
    return _counted(core.open_serial, start, stop, step, False, 0)


def unroll(
    start: Any,
    stop: Any = None,
    step: Any = None,
    *,
    explicit: bool = False,
    unroll_factor: int | None = None,
    annotations: object = None,
) -> Loop:
    """T.serial, with a hint to unroll."""
    flag(explicit, "explicit")
    factor = _UNROLL_FULLY if unroll_factor is None else whole(unroll_factor, "unroll_factor", 0)
    return _counted(core.open_serial, start, stop, step, False, factor)


def vectorized(start: Any, stop: Any = None, *, annotations: object = None) -> Loop:
    """T.serial, with a hint to use vector accesses."""
    return _counted(core.open_serial, start, stop, None, True, 0)


Serial, Unroll, Vectorized = serial, unroll, vectorized


def Pipelined(
    start: Any,
    stop: Any = None,
    num_stages: int = 0,
    order: Sequence[int] | None = None,
    stage: Sequence[int] | None = None,
    sync: object = None,
    group: Sequence[Sequence[int]] | None = None,
    annotations: object = None,
) -> Loop:
    """T.serial, with a hint to keep `num_stages` copies of each loaded tile in flight."""
    schedule = core.Schedule(
        whole(num_stages, "num_stages"), wholes(order or [], "order"), wholes(stage or [], "stage"), bool(group)
    )
    return _counted(core.open_pipelined, start, stop, None, schedule)


def loop_hints(loop_layout: Any, coalesced_width: Any, annotations: Any) -> tuple[Any, int]:
    """The builder's layout and width for a parallel loop or a copy."""
    loop_layout, coalesced_width = annotated(
        annotations, parallel_loop_layout=loop_layout, coalesced_width=coalesced_width
    )
    if loop_layout is not None and not isinstance(loop_layout, Fragment):
        raise error(f"loop_layout must be a T.Fragment, not a {type(loop_layout).__name__}")
    width = 0 if coalesced_width is None else whole(coalesced_width, "coalesced_width", 1)
    return None if loop_layout is None else loop_layout._layout, width


def Parallel(
    *extents: Any,
    coalesced_width: int | None = None,
    loop_layout: Any = None,
    prefer_async: bool | None = None,
    annotations: object = None,
) -> Loop:
    """A loop whose iterations each run once, on some thread, in no order."""
    hints = loop_hints(loop_layout, coalesced_width, annotations)
    bounds = _as_now(extents)
    (is_unawaited,) = annotated(annotations, parallel_async_without_async_commit_wait=False)
    user_waits = bool(is_unawaited) and prefer_async is not False

    def begin(active: Any, names: list[str]) -> Any:
        if user_waits:
            core.open_asynchronous(active)
        return core.open_parallel(active, names, nodes(bounds), *hints)

    return Loop(begin, 1 + user_waits, is_parallel=True)


def _as_index(bound: Expr) -> Expr:
    """An integer in the type that T.serial counts it in."""
    is_wide = bound.dtype == "uint32" or bound.dtype.bits == 64
    return bound.astype("int64" if is_wide else "int32") if "int" in bound.dtype else bound


def parallel(start: Any, stop: Any = None, *, annotations: object = None) -> Loop:
    """T.Parallel of one axis."""
    if stop is None:
        return Parallel(start)
    start, stop = _as_now([start, stop])

    def begin(active: Any, names: list[str]) -> list[Any]:
        first = Expr(active.bind("start", node(start)))
        last = stop
        if (stop - first).dtype not in ("int32", "int64"):  # in which the length might wrap
            first, last = _as_index(first), _as_index(stop)
        return [node(first + Parallel(last - first).open(active, names)[0])]

    return Loop(begin)


def grid(*extents: Any) -> Loop:
    """Serial loops, one inside another."""
    if not extents:
        raise error("T.grid needs at least one extent")
    bounds = _as_now(extents)

    def begin(active: Any, names: list[str]) -> list[Any]:
        labels = names if len(names) == len(extents) else ["i"] * len(extents)
        loops = [serial(Expr(active.bind("extent", extent))) for extent in nodes(bounds)]
        return [loop.begin(active, [label])[0] for loop, label in zip(loops, labels, strict=True)]

    return Loop(begin, len(extents))


def Persistent(
    domain: Sequence[Any],
    wave_size: Any,
    index: Any,
    group_size: Any = 8,
    num_stages: int = 0,
    annotations: object = None,
) -> Loop:
    """A loop over the points of `domain`, of which block `index` of `wave_size` takes every `wave_size`-th."""
    extents, others = _as_now(domain), _as_now([wave_size, index, group_size])
    return Loop(lambda active, _: core.open_persistent(active, nodes(extents), *nodes(others)))


def loop_break() -> None:
    """`break`, out of the innermost run-time loop."""
    core.jump(builder(), True)
    current().state.jump()


class ThreadIndex(Expr):
    """A thread or block index, which a `for` statement may also bind."""


def thread_binding(start: Any, stop: Any = None, thread: Any = None, *, annotations: object = None) -> Expr:
    """The index that `thread` names, such as "threadIdx.x", whose extent must be `stop`."""
    if thread is None:
        start, stop, thread = 0, start, stop
    elif stop is None:
        start, stop = 0, start
    names = [f"{level}Idx.{axis}" for level in ("thread", "block") for axis in "xyz"]
    is_block, axis = divmod(names.index(one_of(thread, "thread", names)), 3)
    active = builder()
    extent = Expr(active.block_extent(axis)) if is_block else active.thread_extent(axis)
    if Expr(node(start))._known() != 0 or Expr(node(stop == extent))._known() != 1:
        raise error(f"{thread} runs from 0 to {extent} in this T.Kernel, not from {start} to {stop}")
    return ThreadIndex(active.block_index(axis) if is_block else active.thread_index(axis))
