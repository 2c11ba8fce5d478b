"""Checks the arrays of each product, and brings them into the shapes that its kernel takes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tegula._core import Error
from tegula.interop._arrays import is_torch
from tegula.ops import _kernels
from tegula.ops._plans import Call, planned
from tegula.ops._views import (
    FLOAT8S,
    FLOATS,
    INDICES,
    broadcast,
    dense,
    dtype_of,
    is_dense,
    place_of,
    refusal,
    shaped,
    with_dense_rows,
)
from tegula.ops.programs import gemm_int4, gemm_scaled

_INT4_GROUPS = (32, 64, 128, 256)


def _as_stored(matrices: Any) -> tuple[Any, bool]:
    """A dense array, and whether it holds the transposes."""
    if not is_dense(matrices) and is_dense(turned := matrices.swapaxes(-1, -2)):
        return turned, True
    return dense(matrices), False


@planned
def matmul(a: Any, b: Any, target: str | None) -> Call:
    dtype, left, right = dtype_of("matmul", a=a, b=b), tuple(a.shape), tuple(b.shape)
    if not left or not right or left[-1] != right[-2:][0]:
        raise refusal("matmul", "as many columns in `a` as rows in `b`", a, b)
    columns = right[-1:] if len(right) > 1 else ()
    N, K = math.prod(columns), left[-1]
    if len(right) <= 2:  # All the rows of `a` meet the same matrix.
        batch, M, result = 1, math.prod(left[:-1]), (*left[:-1], *columns)
        a, b = shaped(a, (M, K)), shaped(b, (K, N))
    else:
        try:
            outer = left[:-2] if left[:-2] == right[:-2] else np.broadcast_shapes(left[:-2], right[:-2])
        except ValueError:
            raise refusal("matmul", "batch axes that broadcast", a, b) from None
        batch, M, result = math.prod(outer), math.prod(left[-2:-1]), (*outer, *left[-2:-1], N)
        a, b = broadcast(a, (*outer, M, K)), broadcast(b, (*outer, K, N))
    (a, transpose_a), (b, transpose_b) = _as_stored(a), _as_stored(b)
    is_plain = len(right) <= 2 and not transpose_a and not transpose_b
    if not is_plain:
        a, b = shaped(a, (batch, *a.shape[-2:])), shaped(b, (batch, *b.shape[-2:]))
    transposes = None if is_plain else (transpose_a, transpose_b)
    return Call(_kernels.matmul(place_of(a, target), dtype, batch, M, N, K, transposes), (a, b), [result])


@planned
def scaled_matmul(a: Any, b: Any, a_scales: Any, b_scales: Any, out_dtype: str, target: str | None) -> Call:
    operands = dtype_of("scaled_matmul", FLOAT8S, a=a), dtype_of("scaled_matmul", FLOAT8S, b=b)
    dtype_of("scaled_matmul", ("float32",), a_scales=a_scales, b_scales=b_scales)
    if out_dtype not in FLOATS:
        raise Error(f"scaled_matmul(): `out_dtype` must be float16, bfloat16 or float32, but got {out_dtype!r}")
    if len(a.shape) != 2 or len(b.shape) != 2 or a.shape[1] != b.shape[0] or 0 in b.shape:
        raise refusal("scaled_matmul", "two matrices, with as many columns in `a` as rows in `b`", a, b)
    (M, K), N = a.shape, b.shape[1]
    steps, pieces = (math.ceil(size / gemm_scaled.GROUP) for size in (K, N))
    if a_scales.shape != (M, steps) or b_scales.shape != (steps, pieces):
        raise refusal("scaled_matmul", f"scales of shapes {M, steps} and {steps, pieces}", a_scales, b_scales)
    by_columns = not (is_torch(a_scales) and is_dense(a_scales))
    kernel = _kernels.scaled_matmul(place_of(a, target), out_dtype, operands, M, N, K, by_columns)
    scales = with_dense_rows(a_scales.T) if by_columns else a_scales.T
    return Call(kernel, (dense(a), dense(b.T), scales, b_scales), [(M, N)])


@planned
def grouped_matmul(a: Any, b: Any, ends: Any, target: str | None) -> Call:
    dtype, index_dtype = dtype_of("grouped_matmul", a=a, b=b), dtype_of("grouped_matmul", INDICES, ends=ends)
    if len(a.shape) != 2 or len(b.shape) != 3 or a.shape[1] != b.shape[1] or ends.shape != b.shape[:1] or 0 in b.shape:
        raise refusal("grouped_matmul", "arrays of shapes (rows, K), (groups, K, N) and (groups,)", a, b, ends)
    (groups, K, N), M = b.shape, a.shape[0]
    b, is_transposed = _as_stored(b)
    kernel = _kernels.grouped_matmul(place_of(a, target), dtype, index_dtype, groups, M, N, K, is_transposed)
    return Call(kernel, (dense(a), b, dense(ends)), [(M, N)])


@planned
def sum_groups(a: Any, b: Any, ends: Any, target: str | None) -> Call:
    dtypes = dtype_of("grouped_matmul", a=a, b=b), dtype_of("grouped_matmul", INDICES, ends=ends)
    shape = ends.shape[0], a.shape[1], b.shape[1]
    return Call(_kernels.sum_groups(place_of(a, target), *dtypes, *shape), (dense(a), dense(b), dense(ends)), [shape])


def pack_int4(levels: Any) -> Any:
    """Packs a matrix of integers from 0 to 15, of shape (N, K), into int32 words of shape (N, K // 8)."""
    dtype_of("pack_int4", ("uint8", "int8", *INDICES), levels=levels)
    if len(levels.shape) != 2 or levels.shape[1] % gemm_int4.RUN != 0 or 0 in levels.shape:
        raise refusal("pack_int4", f"a matrix whose rows are a multiple of {gemm_int4.RUN} long", levels)
    if levels.min() < 0 or levels.max() > 15:
        raise Error(f"pack_int4() takes levels from 0 to 15, but got {int(levels.min())} to {int(levels.max())}")
    order = sorted(range(levels.shape[1]), key=gemm_int4.place_of)
    words = 0
    for field in range(8):
        part = levels[:, order[field::8]]
        words |= (part.int() if is_torch(part) else part.astype("int32")) << 4 * field
    return dense(words)


@planned
def int4_matmul(a: Any, packed: Any, scales: Any, zeros: Any, target: str | None) -> Call:
    dtype = dtype_of("int4_matmul", a=a, scales=scales, **({} if zeros is None else {"zeros": zeros}))
    dtype_of("int4_matmul", ("int32",), packed=packed)
    if len(packed.shape) != 2 or tuple(a.shape[-1:]) != (8 * packed.shape[1],) or a.shape[-1] % gemm_int4.RUN != 0:
        raise refusal("int4_matmul", "the result of pack_int4 for rows as long as those of `a`", a, packed)
    M, N, K = math.prod(a.shape[:-1]), packed.shape[0], a.shape[-1]
    groups = [group for group in _INT4_GROUPS if scales.shape == (K / group, N)]
    if not groups or 0 in packed.shape or (zeros is not None and zeros.shape != scales.shape):
        rule = f"scales and zeros of shape ({K} // group, {N}), for a group of 32, 64, 128 or 256"
        raise refusal("int4_matmul", rule, scales, *([] if zeros is None else [zeros]))
    kernel = _kernels.int4_matmul(place_of(a, target), dtype, M, N, K, groups[0], zeros is not None)
    return Call(kernel, (shaped(dense(a), (M, K)), *map(dense, (packed, scales, zeros))), [(*a.shape[:-1], N)])
