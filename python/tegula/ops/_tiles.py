"""Chooses tiles, from a short list for each matrix unit, by the shapes and the device's facts."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from tegula.language import dtype as DType
from tegula.math import cdiv, next_power_of_2


class Device(NamedTuple):
    unit: str  # The best matrix unit for the dtype; "vectors" on a processor whose blocks are tasks.
    known_processors: int  # 0 if it does not tell.
    shared_bytes: int
    max_threads: int

    @property
    def processors(self) -> int:
        return self.known_processors or 32

    @property
    def step(self) -> int:
        """The unit takes tiles whose columns are a multiple of this."""
        return 32 if self.unit == "matmul2d" else 16

    def holds(self, staged_bytes: int) -> bool:
        """An eighth is left for padding and results. Some units read operands where they lie when memory is short."""
        return self.unit in ("vectors", "simdgroup", "matmul2d") or staged_bytes <= self.shared_bytes * 7 // 8


class Gemm(NamedTuple):
    block_M: int
    block_N: int
    block_K: int
    stages: int
    threads: int

    def blocks(self, batch: int, M: int, N: int) -> int:
        return batch * cdiv(M, self.block_M) * cdiv(N, self.block_N)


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


class Rows(NamedTuple):
    block_rows: int
    block_width: int
    threads: int


# For 16-bit operands, largest first. A unit that is not listed takes those of None.
_GEMMS = {
    "wgmma": [
        Gemm(128, 256, 64, 4, 256),
        Gemm(192, 192, 64, 4, 384),
        Gemm(128, 192, 64, 5, 256),
        Gemm(128, 160, 64, 5, 256),
        Gemm(128, 128, 64, 6, 256),
        Gemm(64, 128, 64, 8, 128),
        Gemm(64, 64, 128, 6, 128),
        Gemm(64, 32, 128, 8, 128),
        Gemm(32, 64, 128, 8, 128),
        Gemm(32, 32, 256, 6, 128),
        Gemm(16, 32, 256, 6, 128),
    ],
    "mma.sync": [Gemm(128, 128, 32, 4, 128), Gemm(64, 64, 64, 4, 128), Gemm(16, 32, 256, 3, 128)],
    "matmul2d": [Gemm(64, 128, 64, 1, 128), Gemm(32, 64, 64, 1, 128), Gemm(16, 64, 64, 1, 64)],
    "simdgroup": [Gemm(64, 64, 32, 1, 128), Gemm(32, 32, 32, 1, 128), Gemm(8, 64, 32, 1, 128)],
    "fma": [Gemm(64, 64, 32, 2, 256), Gemm(16, 64, 32, 2, 128)],
    "vectors": [
        Gemm(128, 256, 128, 1, 128),
        Gemm(64, 128, 128, 1, 128),
        Gemm(24, 128, 128, 1, 128),
        Gemm(4, 128, 128, 1, 128),
    ],
    None: [Gemm(128, 128, 32, 2, 128), Gemm(64, 64, 32, 2, 128), Gemm(16, 64, 64, 2, 128)],
}
_LARGE_FMA = Gemm(128, 128, 16, 3, 256)  # For large GPUs, where float32 does without the matrix unit.
_ATTENTIONS = {
    "wgmma": [Attention(192, 128, 2, 384), Attention(128, 128, 2, 256), Attention(64, 128, 2, 128)],
    "mma.sync": [Attention(128, 64, 2, 128), Attention(64, 64, 2, 128)],
    "simdgroup": [Attention(32, 32, 1, 128)],
    "vectors": [Attention(128, 128, 1, 128), Attention(32, 128, 1, 128)],
    None: [Attention(64, 32, 1, 128)],
}
# Loading a row or a column of a tile takes as long as multiplying into this many of its elements.
_EDGE_COST = 48
_ACCUMULATORS_PER_THREAD = 192
_ROW_ELEMENTS_PER_THREAD = 32


def gemm(device: Device, dtype: str, batch: int, M: int, N: int) -> Gemm:
    """The tile whose waves of blocks end soonest. One of under 64 rows is only for a matrix that has no more."""

    def cost(tile: Gemm) -> int:
        waves = cdiv(tile.blocks(batch, M, N), device.processors)
        return waves * (tile.block_M * tile.block_N + _EDGE_COST * (tile.block_M + tile.block_N))

    listed = _GEMMS.get(device.unit, _GEMMS[None])
    if device.unit == "fma" and device.shared_bytes > 64 * 1024:
        listed = [_LARGE_FMA, *listed]
    tile = min((tile for tile in listed if tile.block_M >= min(M, 64)), key=cost)
    return tile._replace(block_K=tile.block_K * 2 // DType(dtype).bytes)


def attention(device: Device, dtype: str, heads: int, length: int, dim: int, causal: bool) -> Attention:
    """The largest tile that fits, with fewer keys if need be. `heads` counts those of the whole batch."""
    block_D, size = cdiv(dim, device.step) * device.step, DType(dtype).bytes
    listed = _ATTENTIONS.get(device.unit, _ATTENTIONS[None])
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


def rows(device: Device, width: int) -> Rows:
    """As many rows as fill a small block, or one in a larger block, or failing that a piece of one."""
    has_vectors = width % 8 == 0
    threads = max(128 if has_vectors else 32, next_power_of_2(cdiv(width, _ROW_ELEMENTS_PER_THREAD)))
    if threads > device.max_threads:
        threads = min(512, device.max_threads)
        return Rows(1, threads * _ROW_ELEMENTS_PER_THREAD // 2, threads)
    count = threads * _ROW_ELEMENTS_PER_THREAD // 2 // next_power_of_2(width)
    # Scalar accesses each have a guard, unless the threads divide the tile.
    return Rows(
        min(threads, max(1, count)),
        width if has_vectors or width < threads else cdiv(width, threads) * threads,
        threads,
    )
