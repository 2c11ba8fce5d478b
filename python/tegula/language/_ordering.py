"""Tile operations that put elements in order. Equal elements keep their order, and NaN counts as the largest value."""

from __future__ import annotations

from typing import Any

from tegula.language._errors import core, flag, whole
from tegula.language._trace import builder
from tegula.language._values import operand

__all__ = ["reduce_argmax", "reduce_argmin", "sort", "topk"]


def _order(name: str, kind: Any, src: Any, values: Any, indices: Any, dim: int, descending: bool) -> None:
    results = (None if result is None else operand(result, name) for result in (values, indices))
    core.order(builder(), operand(src, name), *results, name, kind, whole(dim, "dim"), descending)


def reduce_argmax(buffer: Any, out: Any, dim: int = -1, values: Any = None) -> None:
    """The index of the first maximum along `dim`, or of the first NaN. `values` gets the elements there."""
    _order("T.reduce_argmax", core.Ordering.extreme, buffer, values, out, dim, True)


def reduce_argmin(buffer: Any, out: Any, dim: int = -1, values: Any = None) -> None:
    """The index of the first minimum along `dim`, or of the first NaN. `values` gets the elements there."""
    _order("T.reduce_argmin", core.Ordering.extreme, buffer, values, out, dim, False)


def topk(src: Any, values: Any = None, indices: Any = None, dim: int = -1, largest: bool = True) -> None:
    """The k largest or smallest elements along `dim`, in order, where k is the results' extent there."""
    _order("T.topk", core.Ordering.leading, src, values, indices, dim, flag(largest, "largest"))


def sort(src: Any, values: Any = None, indices: Any = None, dim: int = -1, descending: bool = False) -> None:
    """Sorts along `dim`; in place if neither result is given."""
    sorted_values = src if values is None and indices is None else values
    _order("T.sort", core.Ordering.whole, src, sorted_values, indices, dim, flag(descending, "descending"))
