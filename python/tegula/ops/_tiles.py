"""Chooses tiles, from a short list for each matrix unit, by the shapes and the device's facts."""

from __future__ import annotations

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

    def has_room(self, staged_bytes: int) -> bool:
        """An eighth is left for padding and results."""
        return self.unit == "vectors" or staged_bytes <= self.shared_bytes * 7 // 8

    def holds(self, staged_bytes: int) -> bool:
        """For plain copies, whose tiles some units read where they lie when memory is short."""
        return self.unit in ("simdgroup", "matmul2d") or self.has_room(staged_bytes)


class Gemm(NamedTuple):
    block_M: int
    block_N: int
    block_K: int
    stages: int
    threads: int

    def blocks(self, batch: int, M: int, N: int) -> int:
        return batch * cdiv(M, self.block_M) * cdiv(N, self.block_N)


class Rows(NamedTuple):
    block_rows: int
    block_width: int
    threads: int


class Shares(NamedTuple):
    blocks: int  # How many fill the device.
    block_rows: int
    block_width: int
    threads: int
    stages: int


# For 16-bit operands, largest first. A unit that is not listed takes those of None.
_GEMMS = {
    "wgmma": [
        Gemm(128, 256, 64, 4, 256),
        Gemm(192, 192, 64, 4, 384),
        Gemm(128, 192, 64, 5, 256),
        Gemm(128, 160, 64, 5, 256),
        Gemm(128, 128, 64, 6, 256),
        Gemm(64, 160, 64, 7, 128),
        Gemm(64, 128, 64, 8, 128),
        Gemm(64, 64, 128, 6, 128),
        Gemm(64, 32, 128, 8, 128),
        Gemm(32, 64, 128, 8, 128),
        Gemm(16, 128, 128, 5, 128),
        Gemm(16, 64, 128, 4, 128),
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
_TALL = Gemm(256, 128, 64, 4, 256)  # Blocks side by side then share the larger tile, which matters if rows are awkward.
_NARROW = [Gemm(32, 32, 256, 6, 128), Gemm(16, 32, 256, 6, 128)]  # For sums too short for blocks to share.
_LARGE_FMA = Gemm(128, 128, 16, 3, 256)  # For large GPUs, where float32 does without the matrix unit.
# With scales, a step is 128 deep, and a tile is a multiple or a part of 128 wide.
_SCALED_GEMMS = {
    "wgmma": [
        Gemm(128, 256, 128, 4, 256),
        Gemm(128, 128, 128, 6, 256),
        Gemm(64, 128, 128, 8, 128),
        Gemm(64, 64, 128, 8, 128),
        Gemm(64, 32, 128, 8, 128),
    ],
    "mma.sync": [Gemm(128, 128, 128, 2, 256), Gemm(64, 64, 128, 3, 128), Gemm(16, 64, 128, 4, 128)],
    None: [Gemm(32, 64, 128, 1, 128)],
}
# Loading a row or a column of a tile takes as long as multiplying into this many of its elements.
_EDGE_COST = 48
_ROW_ELEMENTS_PER_THREAD = 32
_PIECE = 4096
LEAST_SPLIT_DEPTH = 2048


def _quickest(listed: list[Gemm], device: Device, batch: int, M: int, N: int) -> Gemm:
    """The tile whose waves of blocks end soonest. One of under 64 rows is only for a matrix that has no more."""

    def cost(tile: Gemm) -> int:
        waves = cdiv(tile.blocks(batch, M, N), device.processors)
        return waves * (tile.block_M * tile.block_N + _EDGE_COST * (tile.block_M + tile.block_N))

    return min([tile for tile in listed if tile.block_M >= min(M, 64)] or listed[:1], key=cost)


def gemm(device: Device, dtype: str, batch: int, M: int, N: int, K: int = 0, splits_lines: bool = False) -> Gemm:
    """It `splits_lines` if an operand's rows are no multiple of the cache's lines."""
    listed = _GEMMS.get(device.unit, _GEMMS[None])
    if device.unit == "fma" and device.shared_bytes > 64 * 1024:
        listed = [_LARGE_FMA, *listed]
    if device.unit == "wgmma":
        listed = [_TALL] * splits_lines + listed + _NARROW * (K < LEAST_SPLIT_DEPTH)
    tile = _quickest(listed, device, batch, M, N)
    return tile._replace(block_K=tile.block_K * 2 // DType(dtype).bytes)


def scaled_gemm(device: Device, M: int, N: int) -> Gemm:
    return _quickest(_SCALED_GEMMS.get(device.unit, _SCALED_GEMMS[None]), device, 1, M, N)


def grouped_gemm(device: Device, dtype: str, groups: int, M: int, N: int) -> Gemm:
    """The groups' sizes are not known, so it takes them as equal, with room for one of twice the size."""
    rows = cdiv(M, groups)
    return gemm(device, dtype, groups, max(64, next_power_of_2(2 * rows) if rows < 128 else cdiv(rows, 128) * 128), N)


def int4_gemm(device: Device, dtype: str, M: int, N: int) -> Gemm:
    """Few rows leave only the weights to read, so narrow tiles spread them over all processors."""
    if device.unit not in ("wgmma", "mma.sync"):
        return Gemm(min(32, max(device.step, next_power_of_2(M))), 32, 128, 1, 64)
    rows = min(max(8, next_power_of_2(M)), 128 if device.unit == "wgmma" else 64) * 2 // DType(dtype).bytes
    if rows > 32:
        return Gemm(rows, 128, 128, 4 if device.unit == "wgmma" else 2, 256)
    columns = 64 if N >= 24 * device.processors else 32
    if rows <= 8 and device.unit == "wgmma" and DType(dtype).bytes == 2:
        return Gemm(8, columns, 512, 4, 2 * columns)
    return Gemm(max(8, rows), columns, 256, 6 if rows <= 16 and device.unit == "wgmma" else 3, 2 * columns)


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


def pieces(device: Device, width: int) -> Rows:
    """For a program that goes through a row once, and gains nothing by holding it all."""
    return rows(device, width) if width <= _PIECE else Rows(1, _PIECE // 2, min(128, device.max_threads))


def shares(device: Device, dtype: str, width: int, arrays: int) -> Shares:
    """For blocks that each keep a sum for every column, while the rows of some `arrays` stream past."""
    if width > 2 * _PIECE:
        width = _PIECE
    threads = min(max(128, next_power_of_2(width) // 16), device.max_threads)
    count = max(1, threads * 16 // next_power_of_2(width))
    resident = max(1, 512 // threads)
    stages = min(4, device.shared_bytes * 7 // 8 // (resident * arrays * count * width * DType(dtype).bytes))
    can_stage = stages > 1 and width % 8 == 0 and device.unit != "vectors"
    return Shares(resident * device.processors, count, width, threads, stages if can_stage else 0)
