"""Checks the arrays of each operation on rows, and brings them into the shapes that its kernel takes."""

from __future__ import annotations

import math
from typing import Any

from tegula.ops import _kernels
from tegula.ops._plans import Call, planned
from tegula.ops._views import INDICES, dense, dtype_of, place_of, refusal, shaped


def _rows(operation: str, x: Any) -> Any:
    if len(x.shape) == 0 or x.shape[-1] == 0:
        raise refusal(operation, "a last axis that is not empty", x)
    return shaped(dense(x), (math.prod(x.shape[:-1]), x.shape[-1]))


def _flat(x: Any) -> Any:
    return shaped(dense(x), (math.prod(x.shape),))


def _norm_dtypes(x: Any, weight: Any) -> tuple[str, str]:
    dtypes = dtype_of("rms_norm", x=x), dtype_of("rms_norm", weight=weight)
    if weight.shape != x.shape[-1:]:
        raise refusal("rms_norm", "one weight for each element of a row", x, weight)
    return dtypes


@planned
def rms_norm(x: Any, weight: Any, eps: float, target: str | None) -> Call:
    dtypes, rows = _norm_dtypes(x, weight), _rows("rms_norm", x)
    return Call(
        _kernels.rms_norm(place_of(x, target), *dtypes, x.shape[-1], eps, False), (rows, dense(weight)), [x.shape]
    )


@planned
def add_rms_norm(x: Any, weight: Any, residual: Any, eps: float, target: str | None) -> Call:
    dtypes = _norm_dtypes(x, weight)
    dtype_of("rms_norm", x=x, residual=residual)
    if residual.shape != x.shape:
        raise refusal("rms_norm", "a residual of the shape of `x`", x, residual)
    operands = _rows("rms_norm", x), dense(weight), _rows("rms_norm", residual)
    return Call(_kernels.rms_norm(place_of(x, target), *dtypes, x.shape[-1], eps, True), operands, [x.shape] * 2)


@planned
def rms_norm_backward(x: Any, weight: Any, dy: Any, dsum: Any, eps: float, target: str | None) -> Call:
    kernel = _kernels.rms_norm_backward(
        place_of(x, target), *_norm_dtypes(x, weight), x.shape[-1], eps, dsum is not None
    )
    operands = (
        _rows("rms_norm", x),
        dense(weight),
        _rows("rms_norm", dy),
        None if dsum is None else _rows("rms_norm", dsum),
    )
    return Call(kernel, operands, [x.shape, weight.shape])


@planned
def softmax(x: Any, target: str | None) -> Call:
    dtype, rows = dtype_of("softmax", x=x), _rows("softmax", x)
    return Call(_kernels.softmax(place_of(x, target), dtype, x.shape[-1]), (rows,), [x.shape])


@planned
def softmax_backward(y: Any, dy: Any, target: str | None) -> Call:
    kernel = _kernels.softmax_backward(place_of(y, target), dtype_of("softmax", y=y), y.shape[-1])
    return Call(kernel, (_rows("softmax", y), _rows("softmax", dy)), [y.shape])


def _loss_dtypes(logits: Any, labels: Any) -> tuple[str, str]:
    dtypes = dtype_of("cross_entropy", logits=logits), dtype_of("cross_entropy", INDICES, labels=labels)
    if labels.shape != logits.shape[:-1]:
        raise refusal("cross_entropy", "one label for each row of logits", logits, labels)
    return dtypes


@planned
def cross_entropy(logits: Any, labels: Any, ignored: int, reduction: str, target: str | None) -> Call:
    dtypes, rows = _loss_dtypes(logits, labels), _rows("cross_entropy", logits)
    kernel = _kernels.cross_entropy(place_of(logits, target), *dtypes, rows.shape[1], ignored, reduction, False)
    return Call(kernel, (rows, _flat(labels)), [labels.shape if reduction == "none" else (), (rows.shape[0], 2), (1,)])


@planned
def cross_entropy_backward(
    logits: Any, labels: Any, sums: Any, count: Any, dloss: Any, ignored: int, reduction: str, target: str | None
) -> Call:
    dtypes, rows = _loss_dtypes(logits, labels), _rows("cross_entropy", logits)
    kernel = _kernels.cross_entropy(place_of(logits, target), *dtypes, rows.shape[1], ignored, reduction, True)
    return Call(kernel, (rows, _flat(labels), dense(sums), count, _flat(dloss)), [logits.shape])
