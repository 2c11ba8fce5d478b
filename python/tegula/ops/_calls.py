"""Checks an operation's arrays, and brings them into the shapes that its kernel takes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tegula._core import Error
from tegula.ops import _kernels
from tegula.ops._plans import Call, planned
from tegula.ops._views import broadcast, dense, dtype_of, is_dense, place_of, shaped, with_dense_rows

# The decoding program gives one warp all the query heads that share a key head.
_MOST_DECODED_HEADS = 16


def _refusal(operation: str, rule: str, *arrays: Any) -> Error:
    return Error(f"{operation}() needs {rule}, but got the shapes {', '.join(str(tuple(x.shape)) for x in arrays)}")


def _as_stored(matrices: Any) -> tuple[Any, bool]:
    """A dense array, and whether it holds the transposes."""
    if not is_dense(matrices) and is_dense(turned := matrices.swapaxes(-1, -2)):
        return turned, True
    return dense(matrices), False


@planned(2)
def matmul(a: Any, b: Any, target: str | None) -> Call:
    dtype, left, right = dtype_of("matmul", a=a, b=b), tuple(a.shape), tuple(b.shape)
    if not left or not right or left[-1] != right[-2:][0]:
        raise _refusal("matmul", "as many columns in `a` as rows in `b`", a, b)
    columns = right[-1:] if len(right) > 1 else ()
    N, K = math.prod(columns), left[-1]
    if len(right) <= 2:  # All the rows of `a` meet the same matrix.
        batch, M, result = 1, math.prod(left[:-1]), (*left[:-1], *columns)
        a, b = shaped(a, (M, K)), shaped(b, (K, N))
    else:
        try:
            outer = left[:-2] if left[:-2] == right[:-2] else np.broadcast_shapes(left[:-2], right[:-2])
        except ValueError:
            raise _refusal("matmul", "batch axes that broadcast", a, b) from None
        batch, M, result = math.prod(outer), math.prod(left[-2:-1]), (*outer, *left[-2:-1], N)
        a, b = broadcast(a, (*outer, M, K)), broadcast(b, (*outer, K, N))
    (a, transpose_a), (b, transpose_b) = _as_stored(a), _as_stored(b)
    is_plain = len(right) <= 2 and not transpose_a and not transpose_b
    if not is_plain:
        a, b = shaped(a, (batch, *a.shape[-2:])), shaped(b, (batch, *b.shape[-2:]))
    transposes = None if is_plain else (transpose_a, transpose_b)
    return Call(_kernels.matmul(place_of(a, target), dtype, batch, M, N, K, transposes), (a, b), result)


@planned(3)
def attention(q: Any, k: Any, v: Any, causal: bool, scale: float | None, target: str | None) -> Call:
    dtype = dtype_of("attention", q=q, k=k, v=v)
    if len(q.shape) != 4 or len(k.shape) != 4 or k.shape != v.shape or 0 in k.shape[1:]:
        raise _refusal(
            "attention", "arrays of shape (batch, heads, length, dim), some keys, and as many values", q, k, v
        )
    (batch, heads, length, dim), (kv_batch, kv_heads, kv_length, kv_dim) = q.shape, k.shape
    if (batch, dim) != (kv_batch, kv_dim) or heads % kv_heads != 0 or heads == 0:
        raise _refusal("attention", "one batch, one dim, and equal groups of query heads for the key heads", q, k, v)
    if causal and length > kv_length:
        raise _refusal("attention", "at least as many keys as queries when it is causal", q, k, v)
    if scale is not None and not 0 < scale < math.inf:
        raise Error(f"attention(): `scale` must be a positive number, but got {scale!r}")
    place = place_of(q, target)
    q, k, v = with_dense_rows(q), with_dense_rows(k), with_dense_rows(v)
    if length == 1 and heads // kv_heads <= _MOST_DECODED_HEADS:
        kernel = _kernels.decode(place, dtype, (heads, kv_heads, dim), scale)
        return Call(kernel, (shaped(q, (batch, kv_heads, heads // kv_heads, dim)), k, v), q.shape)
    kernel = _kernels.attention(place, dtype, (heads, kv_heads, dim), batch, length, causal, scale)
    return Call(kernel, (q, k, v), q.shape)


def _rows(operation: str, x: Any) -> Any:
    if len(x.shape) == 0 or x.shape[-1] == 0:
        raise _refusal(operation, "a last axis that is not empty", x)
    return shaped(dense(x), (math.prod(x.shape[:-1]), x.shape[-1]))


@planned(2)
def rms_norm(x: Any, weight: Any, eps: float, target: str | None) -> Call:
    dtypes = dtype_of("rms_norm", x=x), dtype_of("rms_norm", weight=weight)
    if weight.shape != x.shape[-1:]:
        raise _refusal("rms_norm", "one weight for each element of a row", x, weight)
    rows = _rows("rms_norm", x)
    kernel = _kernels.rms_norm(place_of(x, target), *dtypes, x.shape[-1], eps)
    return Call(kernel, (rows, dense(weight)), x.shape)


@planned(1)
def softmax(x: Any, target: str | None) -> Call:
    dtype, rows = dtype_of("softmax", x=x), _rows("softmax", x)
    return Call(_kernels.softmax(place_of(x, target), dtype, x.shape[-1]), (rows,), x.shape)
