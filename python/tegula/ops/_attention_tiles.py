"""Chooses the tiles of attention, from a short list for each matrix unit."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from tegula.language import dtype as DType
from tegula.math import cdiv, next_power_of_2
from tegula.ops._tiles import Device
from tegula.ops.programs.masks import Sight


class Attention(NamedTuple):
    block_M: int
    block_N: int
    stages: int
    threads: int
    block_D: int = 0


class Decode(NamedTuple):
    block_N: int
    block_D: int
    blocks: int  # How many fill the device.


class Paged(NamedTuple):
    blocks: int  # How many run at once.
    block_M: int
    block_N: int
    stages: int
    threads: int
    step: int


_ATTENTIONS = {
    "wgmma": [Attention(192, 128, 2, 384), Attention(128, 128, 2, 256), Attention(64, 128, 2, 128)],
    "mma.sync": [Attention(128, 64, 2, 128), Attention(64, 64, 2, 128)],
    "simdgroup": [Attention(32, 32, 1, 128)],
    "vectors": [Attention(128, 128, 1, 128), Attention(32, 128, 1, 128)],
    None: [Attention(64, 32, 1, 128)],
}
_SMALL_BACKWARD = [Attention(32, 64, 2, 128), Attention(32, 32, 1, 128), Attention(16, 16, 1, 128)]
_BACKWARD = {
    "wgmma": [Attention(64, 128, 2, 256), Attention(64, 64, 2, 256), *_SMALL_BACKWARD],
    "mma.sync": [Attention(64, 128, 2, 256), Attention(64, 64, 2, 256), *_SMALL_BACKWARD],
    "vectors": [Attention(64, 128, 1, 128)],
    None: _SMALL_BACKWARD[1:],
}
_ACCUMULATORS_PER_THREAD = 192


def attention(
    device: Device, dtype: str, heads: int, length: int, dim: int, causal: bool, is_simple: bool = True
) -> Attention:
    """The largest tile that fits, with fewer keys if need be. `heads` counts those of the whole batch."""
    block_D, size = cdiv(dim, device.step) * device.step, DType(dtype).bytes
    listed = _ATTENTIONS.get(device.unit, _ATTENTIONS[None])
    listed = [tile for tile in listed if is_simple or tile.threads <= 256]  # More leave no registers for a mask.
    small = listed[-1]
    # Small blocks of narrow heads share a processor, and waste less at the end of a sequence and along a causal mask.
    is_short = length <= small.block_M or (block_D <= 64 and length < (4096 if causal else 2048))
    is_few = heads * cdiv(length, small.block_M) <= device.processors
    for parts, tile in itertools.product((1, 2, 4), [small] if is_short or is_few else listed):
        keys = max(device.step, tile.block_N // parts)
        registers = tile.block_M * (block_D + keys + keys * size // 4)
        if device.holds((tile.block_M + 2 * tile.stages * keys) * block_D * size) and (
            device.unit == "vectors" or registers <= _ACCUMULATORS_PER_THREAD * min(tile.threads, 256)
        ):
            return tile._replace(block_N=keys, block_D=block_D)
    return Attention(16, device.step, 1, 32, block_D)


def decode(device: Device, dtype: str, dim: int) -> Decode:
    """A few blocks share a processor, each with two tiles of keys and two of values."""
    block_D = cdiv(dim, device.step) * device.step
    blocks = 3 if block_D <= 64 else 2
    keys = device.shared_bytes // (blocks * 4 * block_D * DType(dtype).bytes)
    return Decode(max(device.step, min(64, keys // 32 * 32)), block_D, blocks * device.processors)


def backward(device: Device, dtype: str, dim: int, sight: Sight) -> Attention:
    """The largest tile that fits. Its `block_N` keys stay, while `block_M` queries at a time go past."""
    step = 64 if device.unit == "wgmma" and dim > 32 else device.step  # Two groups of warps share the columns of dQ.
    block_D, size = cdiv(dim, step) * step, DType(dtype).bytes
    for tile in _BACKWARD.get(device.unit, _BACKWARD[None]):
        queries, keys = tile.block_M, tile.block_N
        staged = (2 * (keys + tile.stages * queries) * block_D + 2 * keys * queries) * size
        fits = 2 * keys * (block_D + queries) <= _ACCUMULATORS_PER_THREAD * tile.threads
        if device.unit == "vectors" or (fits and device.has_room(staged)):
            break
    if device.unit != "wgmma" or block_D > 64:
        return tile._replace(block_D=block_D)
    # Narrow heads leave registers for twice the queries, unless the user's functions or offsets need them.
    if size == 2 and sight.is_simple:
        return tile._replace(block_D=block_D, block_M=128)
    return tile._replace(block_D=block_D, stages=tile.stages + 1)


def fold(device: Device, kv_heads: int, group: int, tiles: int, sight: Sight) -> int:
    """How many of a `group` of query heads one block of the backward pass takes: all, if that fills the device."""

    def used(heads: int) -> float:
        blocks = kv_heads * (group // heads) * tiles
        if sight.mask or sight.offsets:  # Blocks of unknown lengths even out only if they are many.
            return blocks / (blocks + device.processors / 2)
        blocks = blocks // tiles * cdiv(tiles, 2) if sight.causal or sight.window else blocks  # They run in pairs.
        return blocks / (max(1, cdiv(blocks, device.processors)) * device.processors)

    # Each further part of dK and dV costs a little to write and to add up.
    return max(
        (heads for heads in range(group, 0, -1) if group % heads == 0),
        key=lambda heads: used(heads) - 0.03 * group / heads,
    )


def paged(device: Device, dtype: str, cache_dtype: str, queries: int, dim: int, value_dim: int | None) -> Paged:
    """As many blocks as fit share a processor, each with two tiles of the cache. `queries` share one key head."""
    block_D, size, cached = cdiv(dim, device.step) * device.step, DType(dtype).bytes, DType(cache_dtype).bytes
    least = 8 if device.unit in ("wgmma", "mma.sync", "simdgroup", "matmul2d", "vectors") else device.step
    most = max(least, min(next_power_of_2(queries), 64, 16384 // next_power_of_2(value_dim or dim)))
    of_keys = block_D * (2 * cached * (1 if value_dim else 2) + (size if cached < size else 0))
    for keys, rows in [(64, most), (32, most), (16, most), (16, least)]:
        staged = keys * of_keys + rows * (block_D + keys) * size
        if device.has_room(staged):
            break
    resident = max(1, min(4 if rows <= 16 else 2, device.shared_bytes // (staged + 4096)))
    return Paged(resident * device.processors, rows, keys, 2, 128, device.step)
