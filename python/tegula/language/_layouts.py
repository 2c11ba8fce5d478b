"""Layouts written as functions of an index."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tegula import _core
from tegula.language._dtype import DType
from tegula.language._errors import core, error, flag, shown, unsupported, whole, wholes
from tegula.language._math import index_to_coordinates
from tegula.language._trace import aside
from tegula.language._values import Expr, folded, nodes

__all__ = ["Fragment", "Layout", "PartialFragment"]

_Kind = TypeVar("_Kind", "Layout", "Fragment")


def _constant_shape(shape: Any) -> list[int]:
    if any(size.constant is None for size in nodes(shape)):
        raise unsupported(f"a layout needs a constant shape, not {shown(shape)}")
    return wholes(shape, "a layout's extent", 1)


def _axes(count: int) -> list[Any]:
    return [core.variable(f"i{axis}", DType("int32")._code) for axis in range(count)]


def _traced(function: Any, axes: Sequence[Any], role: str) -> Any:
    arguments = [Expr(axis) for axis in axes]
    try:
        inspect.signature(function).bind(*arguments)
    except (TypeError, ValueError):
        raise error(f"{role} must be a function of {len(axes)} indices, not {shown(function)}") from None
    with aside():
        return function(*arguments)


def _index(index: tuple[Any, ...]) -> list[Any]:
    return nodes(index[0] if len(index) == 1 else index)


def _row_major(index: Sequence[Any], shape: Sequence[int]) -> Any:
    return sum(value * math.prod(shape[axis + 1 :]) for axis, value in enumerate(index))


def _places(layout: Layout | Fragment) -> tuple[Sequence[int], ...]:
    table = _core.layout_table(layout._layout)
    return table.shape, table.offsets, table.threads, table.slots


class Layout:
    """A one-to-one function from an index to an offset or to a list of coordinates."""

    def __init__(self, shape: Any, forward_fn: Callable[..., Any]) -> None:
        extents = _constant_shape(shape)
        axes = _axes(len(extents))
        self._layout = core.memory_layout(extents, axes, nodes(_traced(forward_fn, axes, "a layout's function")))

    def __call__(self, *index: Any) -> list[Any]:
        return [folded(coordinate) for coordinate in self._layout.at(_index(index))]

    def map_forward_index(self, index: Any) -> list[Any]:
        """The coordinates of an index."""
        return self(index)

    def get_input_shape(self) -> list[int]:
        """The extents of the indices that it takes."""
        return list(self._layout.shape)

    def get_output_shape(self) -> list[int]:
        """One more than the largest value of each coordinate."""
        return list(self._layout.extents)

    def map_linearized_forward_index(self, index: Any) -> Any:
        """The row-major position of an index's coordinates."""
        return _row_major(self(index), self.get_output_shape())

    def expand(self, leading_shape: Any) -> Layout:
        """Adds axes in front, each of which is also a coordinate."""
        added = wholes(leading_shape, "leading_shape", 1)
        count = len(added)
        return Layout([*added, *self.get_input_shape()], lambda *index: [*index[:count], *self(index[count:])])

    def repeat(self, dim: int, factor: int) -> Layout:
        """Tiles the layout along one axis. The number of the copy becomes the first coordinate."""
        shape = self.get_input_shape()
        if not -len(shape) <= whole(dim, "dim") < len(shape):
            raise error(f"dim is {dim}, but the layout has the shape {shape}")
        if whole(factor, "factor", 1) == 1:
            return self
        length = shape[dim]
        shape[dim] *= factor

        def place(*index: Any) -> list[Any]:
            within = list(index)
            copy, within[dim] = divmod(index[dim], length)
            return [copy, *self(within)]

        return Layout(shape, place)

    def reshape(self, shape: Any) -> Layout:
        """The same places for indices of another shape, paired in row-major order."""
        old, new = self.get_input_shape(), _constant_shape(shape)
        if math.prod(old) != math.prod(new):
            raise error(f"a layout of shape {tuple(old)} cannot be reshaped to {tuple(new)}")
        return Layout(new, lambda *index: self(index_to_coordinates(_row_major(index, new), old)))

    def is_equal(self, other: Layout) -> bool:
        """Whether both give the same coordinates for the same indices."""
        is_alike = isinstance(other, Layout) and self.get_output_shape() == other.get_output_shape()
        return is_alike and _places(self) == _places(other)

    def __repr__(self) -> str:
        return f"Layout({self.get_input_shape()} -> {self.get_output_shape()})"


class Fragment:
    """Says which thread holds each element of a tile, or runs each iteration of a loop, and in which of its slots."""

    def __init__(
        self,
        shape: Any,
        forward_fn: Callable[..., Any] | None = None,
        forward_thread_fn: Callable[..., Any] | None = None,
        replicate: int = 1,
        forward_index_fn: Callable[..., Any] | None = None,
    ) -> None:
        extents = _constant_shape(shape)
        replicas = whole(replicate, "replicate", 1)
        axes = _axes(len(extents) + 1)
        arguments = axes if replicas > 1 else axes[:-1]
        if forward_fn is not None:
            place = _traced(forward_fn, arguments, "forward_fn")
            if not isinstance(place, (tuple, list)) or len(place) != 2:
                raise error(f"forward_fn must give (thread, slot), not {shown(place)}")
            thread, slot = place
        elif forward_thread_fn is not None:
            thread = _traced(forward_thread_fn, arguments, "forward_thread_fn")
            slot = [] if forward_index_fn is None else _traced(forward_index_fn, axes[:-1], "forward_index_fn")
        else:
            raise error("T.Fragment needs forward_fn or forward_thread_fn")
        if len(nodes(thread)) != 1:
            raise error(f"a layout's thread must be one number, not {shown(thread)}")
        self._layout = core.thread_layout(extents, replicas, axes, nodes(thread)[0], nodes(slot))

    def replicate(self, replicate: int) -> Fragment:
        """Adds copies on further threads."""
        return holding(Fragment, self._layout.replicated(whole(replicate, "replicate", 1)))

    def repeat(self, repeats: Sequence[int], repeat_on_thread: bool = False, lower_dim_first: bool = True) -> Fragment:
        """Tiles the layout over more slots, or over more threads."""
        flags = flag(repeat_on_thread, "repeat_on_thread"), flag(lower_dim_first, "lower_dim_first")
        return holding(Fragment, self._layout.repeated(wholes(repeats, "repeats"), *flags))

    def get_input_shape(self) -> list[int]:
        """The extents of the indices that it takes."""
        return list(self._layout.shape)

    def reshape(self, shape: Any) -> Fragment:
        """The same threads and slots for indices of another shape, paired in row-major order."""
        return holding(Fragment, self._layout.reshaped(_constant_shape(shape)))

    def is_equal(self, other: Fragment) -> bool:
        """Whether both have one shape, and give each element the same threads and slots."""
        return isinstance(other, Fragment) and _places(self) == _places(other)

    def get_thread_size(self) -> int:
        """The number of threads that it spans."""
        return int(self._layout.threads())

    def map_forward_thread(self, *index: Any) -> Any:
        """The thread that holds replica 0 of an element."""
        return folded(self._layout.thread_at(_index(index)))

    def __repr__(self) -> str:
        return (
            f"Fragment({self.get_input_shape()}, threads={self.get_thread_size()}, replicate={self._layout.replicas})"
        )


class PartialFragment(Fragment):
    """A hint on which threads hold shares of each element of a T.alloc_reducer. It is checked, and has no effect."""

    def __init__(
        self,
        shape: Any,
        forward_fn: Callable[..., Any] | None = None,
        forward_thread_fn: Callable[..., Any] | None = None,
        replicate: int = 1,
        forward_index_fn: Callable[..., Any] | None = None,
        combine: int | None = None,
    ) -> None:
        super().__init__(shape, forward_fn, forward_thread_fn, replicate, forward_index_fn)
        if combine is not None and replicate % whole(combine, "combine", 1):
            raise error(f"combine is {combine}, which does not divide replicate, {replicate}")


def holding(kind: type[_Kind], layout: Any) -> _Kind:
    """A Layout or a Fragment round one that the builder made."""
    result = kind.__new__(kind)
    result._layout = layout
    return result
