"""Checks the arrays of each kind of attention, and brings them into the shapes that its kernel takes."""

from __future__ import annotations

import sys
import warnings
from typing import Any

from tegula._core import Error, UnsupportedError
from tegula.interop._arrays import dtype_name
from tegula.ops import _attention_kernels as _kernels
from tegula.ops._formulas import Mask, Score
from tegula.ops._plans import CALLS, Call, planned
from tegula.ops._views import FLOAT8S, INDICES, dense, dtype_of, place_of, refusal, shaped, with_dense_rows
from tegula.ops.programs.masks import Sight

# The decoding program gives one warp all the query heads that share a key head.
_MOST_DECODED_HEADS = 16


def _check(q: Any, k: Any, v: Any, causal: bool) -> tuple[str, tuple[int, int, int]]:
    """The dtype, and the heads, key heads and dim."""
    dtype = dtype_of("attention", q=q, k=k, v=v)
    if len(q.shape) != 4 or len(k.shape) != 4 or k.shape != v.shape or 0 in k.shape[1:]:
        raise refusal(
            "attention", "arrays of shape (batch, heads, length, dim), some keys, and as many values", q, k, v
        )
    (batch, heads, length, dim), (kv_batch, kv_heads, kv_length, kv_dim) = q.shape, k.shape
    if (batch, dim) != (kv_batch, kv_dim) or heads % kv_heads != 0 or heads == 0:
        raise refusal("attention", "one batch, one dim, and equal groups of query heads for the key heads", q, k, v)
    if causal and length > kv_length:
        raise refusal("attention", "at least as many keys as queries when it is causal", q, k, v)
    return dtype, (heads, kv_heads, dim)


@planned
def attention(q: Any, k: Any, v: Any, causal: bool, scale: float | None, target: str | None) -> Call:
    dtype, sizes = _check(q, k, v, causal)
    (batch, heads, length, dim), kv_heads, place = q.shape, k.shape[1], place_of(q, target)
    q, k, v = with_dense_rows(q), with_dense_rows(k), with_dense_rows(v)
    if length == 1 and heads // kv_heads <= _MOST_DECODED_HEADS:
        operands = shaped(q, (batch, kv_heads, heads // kv_heads, dim)), k, v
        return Call(_kernels.decode(place, dtype, sizes, scale), operands, [q.shape])
    return Call(_kernels.attention(place, dtype, sizes, batch, length, causal, scale), (q, k, v), [q.shape])


def _sight(arrays: tuple[Any, ...], causal: bool, window: int | None, score: str, mask: str) -> tuple[Sight, list[Any]]:
    """From the two offsets and the tables, which it also gives as the kernels take them."""
    offsets, kv_offsets, *tables = arrays
    index_dtype = None
    if kv_offsets is not None:
        index_dtype = dtype_of("attention", INDICES, offsets=offsets, kv_offsets=kv_offsets)
        if len(offsets.shape) != 1 or offsets.shape != kv_offsets.shape or offsets.shape[0] == 0:
            raise refusal("attention", "two offsets of shape (sequences + 1,)", offsets, kv_offsets)
    tables = [table if table is None else shaped(table, table.shape or (1,)) for table in tables]
    kinds = tuple((len(table.shape), dtype_name(table)) for table in tables if table is not None)
    axes = Mask(mask).uses("batch"), Mask(mask).uses("head")
    sight = Sight(
        causal, window, index_dtype, Score(score) if score else None, Mask(mask) if mask else None, axes, kinds
    )
    return sight, [dense(array) for array in (offsets, kv_offsets, *tables)]


@planned
def masked_attention(q: Any, k: Any, v: Any, *rest: Any) -> Call:
    *arrays, causal, scale, window, score, mask, target = rest
    sight, operands = _sight(tuple(arrays), causal, window, score, mask)
    dtype, sizes = _check(q, k, v, causal and not sight.offsets)
    kernel = _kernels.masked_attention(place_of(q, target), dtype, sizes, q.shape[0], q.shape[2], sight, scale)
    return Call(kernel, (*map(with_dense_rows, (q, k, v)), *operands), [q.shape, q.shape[:3], (*q.shape[:3], 2)])


@planned
def attention_parts(q: Any, k: Any, v: Any, out: Any, weighing: Any, dout: Any, dlse: Any, *rest: Any) -> Call:
    """The gradients, of which those of `k` and `v` may have several heads for each of theirs."""
    *arrays, causal, scale, window, score, mask, target = rest
    sight, operands = _sight(tuple(arrays), causal, window, score, mask)
    dtype, sizes = _check(q, k, v, False)
    place, (batch, _, kv_length, dim) = place_of(q, target), k.shape
    is_dense = place.target.startswith("metal")  # Its kernels have too few arguments for so many strides.
    kernel = _kernels.attention_backward(
        place, dtype, sizes, batch, kv_length, sight, scale, dlse is not None, is_dense
    )
    parts = batch, kernel.params[-1].shape[1], kv_length, dim
    q, k, v, out, dout = map(dense if is_dense else with_dense_rows, (q, k, v, out, dout))
    return Call(kernel, (q, k, v, out, dense(weighing), dout, dense(dlse), *operands), [q.shape, parts, parts])


@planned
def paged_attention(
    q: Any,
    k: Any,
    v: Any,
    table: Any,
    lengths: Any,
    scale: float | None,
    k_scale: float,
    v_scale: float,
    window: int | None,
    value_dim: int | None,
    target: str | None,
) -> Call:
    name, caches = (
        ("latent_attention", {"pages": k}) if value_dim else ("paged_attention", {"k_pages": k, "v_pages": v})
    )
    dtype = dtype_of(name, q=q)
    cache_dtype = dtype_of(name, (dtype,) if dtype == "float32" else (dtype, *FLOAT8S), **caches)
    index_dtypes = dtype_of(name, INDICES, page_table=table), dtype_of(name, INDICES, lengths=lengths)
    if (
        len(q.shape) != 4
        or len(k.shape) != 4
        or 0 in (*q.shape[1:], *k.shape)
        or (not value_dim and k.shape != v.shape)
    ):
        rule = "queries of shape (batch, heads, length, dim), and pages of shape (pages, page_size, kv_heads, dim)"
        raise refusal(name, rule, q, *caches.values())
    (batch, heads, length, dim), (_, page, kv_heads, kv_dim) = q.shape, k.shape
    if dim != kv_dim or heads % kv_heads != 0:
        raise refusal(name, "one dim, and equal groups of query heads for the key heads", q, k)
    if len(table.shape) != 2 or table.shape[0] != batch or lengths.shape != (batch,):
        raise refusal(name, "a row of the page table and a length for each sequence", q, table, lengths)
    if value_dim and value_dim > dim:
        raise Error(f"{name}(): `value_dim` must be at most the keys' {dim}, but got {value_dim}")
    sizes, dtypes = (heads, kv_heads, dim, page), (cache_dtype, index_dtypes)
    kernel = _kernels.paged_attention(place_of(q, target), dtype, *dtypes, sizes, length, window, value_dim)
    operands = *map(with_dense_rows, (q, k, v)), dense(table), dense(lengths), (scale or dim**-0.5) * k_scale, v_scale
    return Call(kernel, operands, [(batch, heads, length, value_dim or dim), q.shape[:3]])


def _attention_backward(arrays: tuple[Any, ...], options: tuple[Any, ...]) -> Any:
    torch: Any = sys.modules["torch"]
    if torch.are_deterministic_algorithms_enabled():
        message = "the gradient of tegula.ops.attention is not deterministic, since it is summed by atomics"
        if not torch.is_deterministic_algorithms_warn_only_enabled():
            raise UnsupportedError(message)
        warnings.warn(message, stacklevel=1)
    dq, *parts = CALLS["attention_parts"](arrays, options)
    kv_heads = arrays[1].shape[1]
    return [dq, *(part if part.shape[1] == kv_heads else part.unflatten(1, (kv_heads, -1)).sum(2) for part in parts)]


CALLS["attention_backward"] = _attention_backward
