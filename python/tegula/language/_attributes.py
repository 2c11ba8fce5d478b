"""TVM's attributes, and the reduction across threads that one of them describes."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tegula.language import _threads
from tegula.language._control import AsynchronousScope
from tegula.language._errors import core, error, shown, unsupported
from tegula.language._foreign import import_source
from tegula.language._math import if_then_else
from tegula.language._memory import alloc_shared
from tegula.language._trace import builder, current
from tegula.language._values import Expr, converted, node, operand, store

__all__ = ["attr", "comm_reducer", "tvm_thread_allreduce"]

_HINTS = ("async_scope", "pragma_unroll_explicit", "pragma_auto_unroll_max_step", "threadblock_swizzle_pattern")


@dataclass(frozen=True)
class _Reducer:
    combiner: Callable[..., Any]
    identity: Sequence[Any]

    def combine(self, left: list[Expr], right: list[Expr]) -> list[Expr]:
        result = self.combiner(*left, *right)
        results = list(result) if isinstance(result, (tuple, list)) else [result]
        if len(results) != len(left):
            raise error(f"the combiner gives {len(results)} values, but {len(left)} are reduced")
        return [_bound(converted(new, old.dtype)) for new, old in zip(results, left, strict=True)]


def _bound(value: Any) -> Expr:
    return Expr(builder().bind("total", node(value)))


def comm_reducer(combiner: Callable[..., Any], identity: Sequence[Any]) -> _Reducer:
    """A way to fold tuples in any order. `combiner` takes the members of one tuple, and then those of another."""
    return _Reducer(combiner, identity)


class attr:
    """`with T.attr(reducer, "reduce_scope", 0)` names the reducer of T.tvm_thread_allreduce. Most keys are hints."""

    def __init__(self, node: Any, attr_key: str, value: Any) -> None:
        if attr_key == "reduce_scope" and not isinstance(node, _Reducer):
            raise error(f"a reduce_scope needs a T.comm_reducer, not {shown(node)}")
        if attr_key == "pragma_import_c":
            import_source(value)
        elif attr_key != "reduce_scope" and attr_key not in _HINTS:
            raise unsupported(f"T.attr has no key {shown(attr_key)}", "leave it out, since no pass of TVM's reads it")
        self._scope = AsynchronousScope() if attr_key == "async_scope" else contextlib.nullcontext()
        self._outer = current().reducer
        if attr_key == "reduce_scope":
            current().reducer = node

    def __enter__(self) -> None:
        self._scope.__enter__()

    def __exit__(self, kind: Any, *details: Any) -> None:
        self._scope.__exit__(kind, *details)
        current().reducer = self._outer


def _digits(indices: Sequence[Any]) -> list[tuple[int, int]]:
    """The stride and the extent, in the flat thread index, of each axis that `indices` names."""
    extents = _threads.get_thread_extents()
    axes = set()
    for index in indices:
        matches = [axis for axis in range(3) if (_threads.get_thread_binding(axis) - index)._known() == 0]
        if not matches and node(index).constant != 0:
            raise error(f"threads are reduced along a T.get_thread_binding, not along {shown(index)}")
        axes.update(matches)
    return [(math.prod(extents[:axis]), extents[axis]) for axis in sorted(axes)]


def tvm_thread_allreduce(size: Any, *arguments: Any, dtype: Any = None) -> None:
    """Takes `size` values, a condition, `size` elements for the results, and then the thread indices to reduce along.

    Every thread gets the result for its other indices. Where the condition is false, a thread gives the identity.
    """
    reducer, count = current().reducer, int(size)
    if reducer is None:
        raise error("T.tvm_thread_allreduce has no reducer", 'put it in `with T.attr(reducer, "reduce_scope", 0)`')
    if len(reducer.identity) != count or len(arguments) <= 2 * count:
        raise error(f"T.tvm_thread_allreduce takes {len(reducer.identity)} values, a condition and as many results")
    results = arguments[count + 1 : 2 * count + 1]
    for result in results:
        operand(result, "T.tvm_thread_allreduce")
    totals = [
        _bound(converted(if_then_else(arguments[count], value, identity), result.dtype))
        for value, identity, result in zip(arguments, reducer.identity, results, strict=False)
    ]

    # Lanes of one warp meet by shuffles, and the digits that are left through shared memory.
    threads, far = math.prod(_threads.get_thread_extents()), []
    for stride, extent in _digits(arguments[2 * count + 1 :]):
        while threads % core.LANES == 0 and extent % 2 == 0 and core.LANES % (2 * stride) == 0:
            totals = reducer.combine(totals, [_threads.shfl_xor(total, stride) for total in totals])
            stride, extent = 2 * stride, extent // 2
        far += [(stride, extent)] * (extent > 1)
    if far:
        thread = Expr(builder().flat_thread())
        shares = [alloc_shared(threads, total.dtype) for total in totals]
        for share, total in zip(shares, totals, strict=True):
            share[thread] = total
        first = thread - sum(thread // stride % extent * stride for stride, extent in far)
        offsets = map(sum, itertools.product(*(range(0, stride * extent, stride) for stride, extent in far)))
        totals, *others = ([_bound(share[first + offset]) for share in shares] for offset in offsets)
        for other in others:
            totals = reducer.combine(totals, other)
    for result, total in zip(results, totals, strict=True):
        store(result, total)
