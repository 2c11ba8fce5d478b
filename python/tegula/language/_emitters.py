"""TileLang's helpers that write a block's GEMM in PTX's matrix instructions.

A warp's share of each operand is a row of tiles, and a tile is some cells of 8 lines by 16 bytes. A lane holds four
bytes of line `lane // 4` of each cell. The cells of A run down M first, and those of B along K first.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from typing import Any

from tegula.language._control import Parallel, grid, unroll, vectorized
from tegula.language._dtype import DType
from tegula.language._errors import error, one_of, unsupported, whole
from tegula.language._functions import macro
from tegula.language._instructions import ptx_ldmatrix, ptx_mma
from tegula.language._layouts import Fragment
from tegula.language._memory import alloc_local
from tegula.language._threads import get_thread_binding
from tegula.language._values import Buffer, Expr, operand

__all__ = ["TensorCoreIntrinEmitter", "TensorCoreIntrinEmitterWithLadderTransform"]

_LANES = 32


class TransformKind(enum.IntEnum):
    """How an operand was rearranged before it came to shared memory."""

    NonTransform = 0
    InterWarpTransform = 1  # It has four axes: the tile's row and column, then those within it.
    IntraWarpTransform = 2  # A tile also has its rows in the order in which the lanes point to them.
    LDMatrixTransform = 3  # A tile has each lane's elements side by side.


def mma_store_index_map(thread_id: Any, local_id: Any) -> tuple[Any, Any]:
    """The row and column of one of a lane's sums, in a tile of 16 rows."""
    return thread_id // 4 + local_id // 2 % 2 * 8, thread_id % 4 * 2 + local_id % 2 + local_id // 4 * 8


def get_ldmatrix_offset(
    matrix: str, row_idx: Any, col_idx: Any, stride: Any, dtype: Any = "float16", transposed: bool = False
) -> tuple[Any, Any]:
    """The row and column of element `col_idx` of the 16 bytes that lane `row_idx` names, in a tile of 16 rows."""
    run = 128 // DType(dtype).bits
    if transposed:
        return row_idx // 16 * 8 + row_idx % 8, row_idx // 8 % 2 * run + col_idx
    return row_idx % 16, row_idx // 16 * run + col_idx


def get_mma_micro_size(dtype: Any) -> tuple[int, int, int]:
    """The M, N and K of an emitter's tile."""
    return 16, 16, 32 if DType(dtype).bits == 8 else 16


def get_swizzle_layout(
    row_idx: Any, col_idx: Any, row_size: int, dtype: Any, swizzle_bytes: int | None = None
) -> tuple[Any, Any, Any]:
    """The panel, the row and the column in which a swizzle puts an element."""
    in_chunk = 128 // DType(dtype).bits
    if row_size % (2 * in_chunk):
        raise error(f"a swizzled row must be a multiple of 32 bytes, and {row_size} of {dtype} are not")
    chunks = min(8, row_size // in_chunk) if swizzle_bytes is None else swizzle_bytes // 16
    chunk = col_idx // in_chunk
    return chunk // chunks, row_idx, (chunk % chunks ^ row_idx % 8 // (8 // chunks)) * in_chunk + col_idx % in_chunk


class _Factor:
    """How the tiles of A or of B lie in the lanes. A line is a row of A or a column of B."""

    def __init__(self, dtype: Any, lines: int, depth: int, tiles: int, *, is_left: bool, k_major: bool) -> None:
        self.bits = DType(dtype).bits
        self.lines, self.depth, self.tiles, self.is_left, self.k_major = lines, depth, tiles, is_left, k_major
        self.packed = max(1, 32 // self.bits)
        self.slots = lines * depth // _LANES
        self.cells = self.slots // self.packed
        self.bands = lines // 8

    def corner(self, cell: Any) -> tuple[Any, Any]:
        """The line and depth at which a cell starts."""
        steps = self.cells // self.bands
        band, step = (cell % self.bands, cell // self.bands) if self.is_left else (cell // steps, cell % steps)
        return band * 8, step * 4 * self.packed

    def held(self, lane: Any, slot: Any) -> tuple[Any, Any]:
        line, depth = self.corner(slot // self.packed)
        return line + lane // 4, depth + lane % 4 * self.packed + slot % self.packed

    def holder(self, line: Any, depth: Any) -> tuple[Any, Any]:
        """The inverse of `held`."""
        band, step = line // 8, depth // (4 * self.packed)
        cell = step * self.bands + band if self.is_left else band * (self.cells // self.bands) + step
        return line % 8 * 4 + depth // self.packed % 4, cell * self.packed + depth % self.packed

    def pointed_to(self, lane: Any) -> tuple[Any, Any]:
        """The line and depth of the 16 bytes that a lane names to ldmatrix."""
        line, depth = self.corner(lane // 8 % self.cells)
        return (line + lane % 8, depth) if self.k_major else (line, depth + lane % 8)

    def element(self, source: Any, line: Any, depth: Any) -> Any:
        leading = [0] * (len(source.shape) - 2)
        return source[(*leading, *((line, depth) if self.k_major else (depth, line)))]


@macro
def _load(factor: _Factor, own: Any, source: Any, lane: Any, line: Any, depth: Any) -> None:
    has_instruction = source.scope().startswith("shared") and (
        factor.bits == 16 or (factor.k_major and factor.bits < 64)
    )
    for tile in unroll(factor.tiles):
        first = line + tile * factor.lines
        if has_instruction:
            down, along = factor.pointed_to(lane)
            ptx_ldmatrix(
                not factor.k_major,
                factor.cells,
                factor.element(source, first + down, depth + along),
                own[tile * factor.slots],
            )
        else:
            for slot in unroll(factor.slots):
                down, along = factor.held(lane, slot)
                own[tile * factor.slots + slot] = factor.element(source, first + down, depth + along)


@macro
def _load_tiled(
    factor: _Factor, own: Any, source: Any, lane: Any, first: Any, step: Any, kind: int, packing: int
) -> None:
    slots, width = factor.slots // packing, factor.depth // packing
    for tile in unroll(factor.tiles):
        if kind == TransformKind.LDMatrixTransform:
            for slot in vectorized(slots):
                place = lane * slots + slot
                own[tile * slots + slot] = source[first + tile, step, place // width, place % width]
        else:
            in_order = lane * factor.slots // factor.depth, lane * factor.slots % factor.depth
            row, column = in_order if kind == TransformKind.IntraWarpTransform else factor.pointed_to(lane)
            ptx_ldmatrix(False, factor.cells, source[first + tile, step, row, column], own[tile * factor.slots])


@macro
def _move_slots(fragment: Any, own: Any, threads: int, held: Callable[..., Any], to_fragment: bool) -> None:
    """`held(thread, slot)` is the index in the fragment of a thread's own element."""
    for slot in unroll(own.shape[0]):
        for thread in Parallel(threads, loop_layout=Fragment((threads,), forward_thread_fn=lambda index: index)):
            if to_fragment:
                fragment[held(thread, slot)] = own[slot]
            else:
                own[slot] = fragment[held(thread, slot)]


def _is_fragment(buffer: Any) -> bool:
    return isinstance(buffer, Buffer) and buffer.scope() == "local.fragment" and len(buffer.shape) == 2


@macro
def _multiply(emitter: TensorCoreIntrinEmitter, a: Any, b: Any, sums: Any) -> None:
    for row in unroll(emitter.warp_rows):
        for column in unroll(emitter.warp_cols):
            emitter._multiply_tiles(a, b, sums, row, column)


@macro
def _store(emitter: TensorCoreIntrinEmitter, sums: Any, target: Any, lane: Any, top: Any, left: Any) -> None:
    size = emitter.local_size_out
    for row, column, pair in grid(emitter.warp_rows, emitter.warp_cols, size // 2):
        for member in vectorized(2):
            down, across = mma_store_index_map(lane, pair * 2 + member)
            slot = (row * emitter.warp_cols + column) * size + pair * 2 + member
            if len(target.shape) == 2:
                target[(top + row) * emitter.M_DIM + down, (left + column) * emitter.n_dim + across] = sums[slot]
            else:
                target[top + row, left + column, down, across] = sums[slot]


class TensorCoreIntrinEmitter:
    """Writes the steps of a GEMM for a grid of warps, each of which has `warp_row_tiles` by `warp_col_tiles` sums."""

    WARP_SIZE = _LANES

    def __init__(
        self,
        a_dtype: Any = "float16",
        b_dtype: Any = "float16",
        accum_dtype: Any = "float16",
        a_transposed: bool = False,
        b_transposed: bool = False,
        block_row_warps: int = 2,
        block_col_warps: int = 2,
        warp_row_tiles: int = 8,
        warp_col_tiles: int = 8,
        chunk: int = 16,
        reduce_k: int = 1,
        num_elems_per_byte: int = 1,
        is_m_first: bool | None = False,
        thread_var: Expr | None = None,
    ) -> None:
        self.a_dtype, self.b_dtype, self.accum_dtype = DType(a_dtype), DType(b_dtype), DType(accum_dtype)
        self.a_transposed, self.b_transposed = a_transposed, b_transposed
        self.block_row_warps = whole(block_row_warps, "block_row_warps", 1)
        self.block_col_warps = whole(block_col_warps, "block_col_warps", 1)
        self.warp_row_tiles = whole(warp_row_tiles, "warp_row_tiles", 1)
        self.warp_col_tiles = whole(warp_col_tiles, "warp_col_tiles", 1)
        self.chunk, self.reduce_k = whole(chunk, "chunk", 1), whole(reduce_k, "reduce_k", 1)
        self.num_elems_per_byte, self.is_m_first, self.thread_var = num_elems_per_byte, bool(is_m_first), thread_var
        self.threads = _LANES * block_row_warps * block_col_warps * reduce_k

        bits = self.a_dtype.bits
        if bits < 8:
            raise unsupported(f"an emitter cannot multiply {self.a_dtype}", "unpack it to 8 bits first")
        self.M_DIM = self.micro_size_x = 8 if bits == 64 else 16
        self.n_dim = self.micro_size_y = 8 if bits == 64 or warp_col_tiles % 16 else 16
        self.k_dim = self.micro_size_k = min(256 // bits, chunk)
        if warp_row_tiles % self.M_DIM or warp_col_tiles % 8 or self.k_dim * bits % (256 if bits == 64 else 128):
            raise error(
                f"a warp's {warp_row_tiles} x {warp_col_tiles} sums and chunk of {chunk} are no whole instructions",
                f"use multiples of {self.M_DIM}, 8 and {256 // bits}",
            )
        self.mma_prefix = f"m{self.M_DIM}n8k{self.k_dim}"
        self.warp_rows = self.mma_num_inst_m = warp_row_tiles // self.M_DIM
        self.warp_cols = self.mma_num_inst_n = warp_col_tiles // self.n_dim
        self._a = _Factor(a_dtype, self.M_DIM, self.k_dim, self.warp_rows, is_left=True, k_major=not a_transposed)
        self._b = _Factor(b_dtype, self.n_dim, self.k_dim, self.warp_cols, is_left=False, k_major=b_transposed)
        self.local_size_a, self.local_size_b = self._a.slots, self._b.slots
        self.local_size_out = self.M_DIM * self.n_dim // _LANES

    def get_thread_binding(self) -> Expr:
        """`thread_var`, or else the running thread's index."""
        return get_thread_binding() if self.thread_var is None else self.thread_var

    def extract_thread_binding(self, thread_id: Any, is_m_first: bool | None = None) -> tuple[Any, Any, Any]:
        """A thread's lane, and its warp's column and row."""
        warp, rows, columns = thread_id // _LANES, self.block_row_warps, self.block_col_warps
        if self.is_m_first if is_m_first is None else is_m_first:
            return thread_id % _LANES, warp % columns, warp // columns % rows
        return thread_id % _LANES, warp // rows % columns, warp % rows

    def ldmatrix_a(self, A_local_buf: Any, A_shared_buf: Any, ki: Any, rk: Any = 0) -> None:
        """Loads the warp's tiles of A for step `ki` of chunk `rk`."""
        lane, _, row = self.extract_thread_binding(self.get_thread_binding())
        self._load(self._a, A_local_buf, A_shared_buf, lane, row, ki, rk)

    def ldmatrix_b(self, B_local_buf: Any, B_shared_buf: Any, ki: Any, rk: Any = 0) -> None:
        """Loads the warp's tiles of B for step `ki` of chunk `rk`."""
        lane, column, _ = self.extract_thread_binding(self.get_thread_binding())
        self._load(self._b, B_local_buf, B_shared_buf, lane, column, ki, rk)

    def _load(self, factor: _Factor, own: Any, source: Any, lane: Any, warp: Any, ki: Any, rk: Any) -> None:
        operand(source, "an emitter")
        _load(factor, own, source, lane, warp * factor.tiles * factor.lines, rk * self.chunk + ki * self.k_dim)

    def mma(self, A_local_buf: Any, B_local_buf: Any, C_local_buf: Any, k_inner: Any = 0) -> None:
        """Adds the product of each tile of A and each tile of B to its sums. `k_inner` picks a step of a fragment."""
        self._on_arrays(functools.partial(_multiply, self), A_local_buf, B_local_buf, C_local_buf, k_inner)

    def mma_atom(
        self, A_local_buf: Any, B_local_buf: Any, C_local_buf: Any, inst_m_idx: Any, inst_n_idx: Any, k_inner: Any = 0
    ) -> None:
        """`mma` for one tile of each."""
        multiply = functools.partial(self._multiply_tiles, inst_m_idx=inst_m_idx, inst_n_idx=inst_n_idx)
        self._on_arrays(multiply, A_local_buf, B_local_buf, C_local_buf, k_inner)

    def _on_arrays(self, multiply: Callable[..., None], a: Any, b: Any, sums: Any, step: Any) -> None:
        """Gives `multiply` each thread's own arrays. A fragment that has the emitter's layout stays in its threads."""
        own_sums = self._own_sums(sums)
        multiply(self._own_factor(self._a, a, step), self._own_factor(self._b, b, step), own_sums)
        if own_sums is not sums:
            _move_slots(sums, own_sums, self.threads, self._held_sum, True)

    def _own_factor(self, factor: _Factor, given: Any, step: Any) -> Any:
        if not _is_fragment(given):
            return given

        def held(thread: Any, slot: Any) -> tuple[Any, Any]:
            lane, column, row = self.extract_thread_binding(thread)
            line, depth = factor.held(lane, slot % factor.slots)
            line += ((row if factor.is_left else column) * factor.tiles + slot // factor.slots) * factor.lines
            return (line, step * self.k_dim + depth)[:: 1 if factor.k_major else -1]

        own = alloc_local((factor.tiles * factor.slots,), given.dtype)
        _move_slots(given, own, self.threads, held, False)
        return own

    def _held_sum(self, thread: Any, slot: Any) -> tuple[Any, Any]:
        lane, column, row = self.extract_thread_binding(thread)
        down, across = mma_store_index_map(lane, slot % self.local_size_out)
        tile = slot // self.local_size_out
        top = row * self.warp_row_tiles + tile // self.warp_cols * self.M_DIM
        return top + down, column * self.warp_col_tiles + tile % self.warp_cols * self.n_dim + across

    def _own_sums(self, sums: Any) -> Any:
        if not _is_fragment(sums):
            return sums
        own = alloc_local((self.warp_rows * self.warp_cols * self.local_size_out,), sums.dtype)
        _move_slots(sums, own, self.threads, self._held_sum, False)
        return own

    def _multiply_tiles(
        self, A_local_buf: Any, B_local_buf: Any, C_local_buf: Any, inst_m_idx: Any, inst_n_idx: Any
    ) -> None:
        form = self.accum_dtype, self.mma_prefix, "row", "col", self.a_dtype, self.b_dtype, self.accum_dtype
        halves = self.n_dim // 8
        for half in range(halves):
            a = inst_m_idx * self.local_size_a
            b = (inst_n_idx * halves + half) * (self.local_size_b // halves)
            c = ((inst_m_idx * self.warp_cols + inst_n_idx) * halves + half) * (self.local_size_out // halves)
            ptx_mma(*form, A_local_buf, a, B_local_buf, b, C_local_buf, c)

    def stmatrix(self, C_local_buf: Any, C_buf: Any, pid_m: Any = None, pid_n: Any = None) -> None:
        """Stores the sums in a matrix, or in a buffer of tiles with four axes. The `pid`s pick a block of it."""
        operand(C_buf, "an emitter")
        if len(C_buf.shape) not in (2, 4):
            raise error(f"stmatrix needs a buffer of 2 or 4 axes, but `{C_buf.name}` has the shape {C_buf.shape}")
        lane, column, row = self.extract_thread_binding(self.get_thread_binding())
        if pid_m is not None and pid_n is not None:
            row, column = pid_m * self.block_row_warps + row, pid_n * self.block_col_warps + column
        _store(self, self._own_sums(C_local_buf), C_buf, lane, row * self.warp_rows, column * self.warp_cols)

    def _warp_at(self, row: Any, column: Any) -> Any:
        return row * self.block_col_warps + column if self.is_m_first else column * self.block_row_warps + row

    def _place_of_factor(self, factor: _Factor, row: Any, column: Any, copy: Any = 0) -> tuple[Any, Any]:
        line, depth = (row, column) if factor.k_major else (column, row)
        lane, slot = factor.holder(line % factor.lines, depth % factor.depth)
        share, tile = line // factor.lines // factor.tiles, line // factor.lines % factor.tiles
        warp = self._warp_at(share, copy) if factor.is_left else self._warp_at(copy, share)
        return warp * _LANES + lane, (depth // factor.depth * factor.tiles + tile) * factor.slots + slot

    def _thread_of_sum(self, i: Any, j: Any) -> Any:
        return self._warp_at(i // self.warp_row_tiles, j // self.warp_col_tiles) * _LANES + i % 8 * 4 + j % 8 // 2

    def _slot_of_sum(self, i: Any, j: Any) -> Any:
        tile = i // self.M_DIM % self.warp_rows * self.warp_cols + j // self.n_dim % self.warp_cols
        return tile * self.local_size_out + j % self.n_dim // 8 * 4 + i % self.M_DIM // 8 * 2 + j % 2

    def make_mma_load_layout(self, local_buf: Any, matrix: str = "A") -> Fragment:
        """The layout of a block's chunk of "A" or "B"."""
        is_left = one_of(matrix, "matrix", ("A", "B")) == "A"
        factor = self._a if is_left else self._b
        warps, copies = (self.block_row_warps, self.block_col_warps)[:: 1 if is_left else -1]
        shape = (warps * factor.tiles * factor.lines, self.chunk)[:: 1 if factor.k_major else -1]
        return Fragment(shape, forward_fn=lambda *index: self._place_of_factor(factor, *index), replicate=copies)

    def make_mma_store_layout(self, local_buf: Any) -> Fragment:
        """The layout of a block's sums."""
        return Fragment(local_buf.shape, forward_thread_fn=self._thread_of_sum, forward_index_fn=self._slot_of_sum)


class TensorCoreIntrinEmitterWithLadderTransform(TensorCoreIntrinEmitter):
    """An emitter whose operands may have been rearranged, as each one's `TransformKind` says."""

    def __init__(self, *arguments: Any, transform_kind_a: int = 0, transform_kind_b: int = 0, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        for kind in (transform_kind_a, transform_kind_b):
            if kind not in list(TransformKind):
                raise error(f"a transform kind must be 0, 1, 2 or 3, not {kind!r}")
        self.transform_kind_a, self.transform_kind_b = TransformKind(transform_kind_a), TransformKind(transform_kind_b)

    def _load(self, factor: _Factor, own: Any, source: Any, lane: Any, warp: Any, ki: Any, rk: Any) -> None:
        kind = self.transform_kind_a if factor.is_left else self.transform_kind_b
        if kind == TransformKind.NonTransform:
            super()._load(factor, own, source, lane, warp, ki, rk)
        else:
            step, packing = rk * (self.chunk // self.k_dim) + ki, 1 if factor.is_left else self.num_elems_per_byte
            _load_tiled(factor, own, source, lane, warp * factor.tiles, step, kind, packing)
