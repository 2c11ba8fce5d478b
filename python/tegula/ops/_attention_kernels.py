"""Compiles the attention programs. The numbers of heads and their width are compiled in, and lengths are not."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import tegula.language as T
from tegula.math import cdiv
from tegula.ops import _attention_tiles as _tiles
from tegula.ops._kernels import compiled
from tegula.ops._tiles import Device
from tegula.ops.programs.attention import attention as attention_program
from tegula.ops.programs.attention_backward import attention_backward as backward_program
from tegula.ops.programs.decode import decode as decode_program
from tegula.ops.programs.masked_attention import masked_attention as masked_program
from tegula.ops.programs.masks import Sight
from tegula.ops.programs.paged_attention import paged_attention as paged_program


def _strided() -> Callable[..., Any]:
    """Stands for T.Tensor, and reads every stride but the last at the call."""
    numbers = itertools.count()
    return lambda shape, dtype: T.StridedTensor(
        shape, [*(T.dynamic(f"stride_{next(numbers)}") for _ in shape[1:]), 1], dtype
    )


def _attention_program(
    dtype: str, sizes: tuple[int, ...], causal: bool, scale: float | None, tile: _tiles.Attention
) -> Any:
    heads, kv_heads, dim = sizes
    batch, length, kv_length = T.dynamic("batch, length, kv_length")
    keywords = {"kv_length": kv_length, "scale": scale, "dtype": dtype, "tensor": _strided()}
    return attention_program(batch, heads, kv_heads, length, dim, causal, **tile._asdict(), **keywords)


@compiled
def attention(
    device: Device,
    dtype: str,
    sizes: tuple[int, ...],
    batch: int,
    length: int,
    causal: bool,
    scale: float | None,
) -> Any:
    heads, _, dim = sizes
    tile = _tiles.attention(device, dtype, batch * heads, length, dim, causal)
    return _attention_program, dtype, sizes, causal, scale, tile


def _decode_program(dtype: str, sizes: tuple[int, ...], scale: float | None, tile: _tiles.Decode) -> Any:
    heads, kv_heads, dim = sizes
    batch, length = T.dynamic("batch, length")
    # Enough parts to fill the device, but few short ones, since each lengthens the merge.
    splits = T.clamp(tile.blocks // T.max(1, batch * kv_heads), 1, T.max(4, T.ceildiv(length, 8 * tile.block_N)))
    keywords = {"length": length, "batch": (batch, kv_heads), "scale": scale, "dtype": dtype, "tensor": _strided()}
    return decode_program(heads // kv_heads, dim, splits, tile.block_N, block_D=tile.block_D, **keywords)


@compiled
def decode(device: Device, dtype: str, sizes: tuple[int, ...], scale: float | None) -> Any:
    return _decode_program, dtype, sizes, scale, _tiles.decode(device, dtype, sizes[-1])


def _masked_program(
    dtype: str, sizes: tuple[int, int, int], sight: Sight, scale: float | None, tile: _tiles.Attention
) -> Any:
    return masked_program(*sizes, sight=sight, **tile._asdict(), scale=scale, dtype=dtype, tensor=_strided())


@compiled
def masked_attention(
    device: Device, dtype: str, sizes: tuple[int, ...], batch: int, length: int, sight: Sight, scale: float | None
) -> Any:
    heads, _, dim = sizes
    tile = _tiles.attention(device, dtype, batch * heads, length, dim, sight.causal, sight.is_simple)
    return _masked_program, dtype, sizes, sight, scale, tile


def _backward_program(
    dtype: str,
    sizes: tuple[int, int, int],
    sight: Sight,
    scale: float | None,
    through_lse: bool,
    is_dense: bool,
    tile: _tiles.Attention,
    fold: int,
    lanes: int = 2,
) -> Any:
    keywords = {"scale": scale, "through_log_total": through_lse, "lanes": lanes, "dtype": dtype, **tile._asdict()}
    return backward_program(*sizes, sight=sight, fold=fold, tensor=T.Tensor if is_dense else _strided(), **keywords)


@compiled
def attention_backward(
    device: Device, dtype: str, sizes: tuple[int, ...], batch: int, kv_length: int, sight: Sight, *options: Any
) -> Any:
    """`options` are those that follow `sight` above."""
    heads, kv_heads, dim = sizes
    tile = _tiles.backward(device, dtype, dim, sight)
    fold = _tiles.fold(device, batch * kv_heads, heads // kv_heads, cdiv(kv_length, tile.block_N), sight)
    return _backward_program, dtype, sizes, sight, *options, tile, fold, tile.block_M if device.unit == "vectors" else 2


def _paged_program(
    dtype: str,
    cache_dtype: str,
    index_dtypes: tuple[str, str],
    sizes: tuple[int, int, int, int],
    window: int | None,
    value_dim: int | None,
    tile: _tiles.Paged,
) -> Any:
    keywords = {"dtype": dtype, "cache_dtype": cache_dtype, "index_dtypes": index_dtypes, **tile._asdict()}
    return paged_program(*sizes, value_dim=value_dim, window=window, tensor=_strided(), **keywords)


@compiled
def paged_attention(
    device: Device,
    dtype: str,
    cache_dtype: str,
    index_dtypes: tuple[str, str],
    sizes: tuple[int, ...],
    length: int,
    window: int | None,
    value_dim: int | None,
) -> Any:
    heads, kv_heads, dim, _ = sizes
    tile = _tiles.paged(device, dtype, cache_dtype, heads // kv_heads * length, dim, value_dim)
    return _paged_program, dtype, cache_dtype, index_dtypes, sizes, window, value_dim, tile
