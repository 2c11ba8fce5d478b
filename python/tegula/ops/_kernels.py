"""Compiles the programs of `tegula.ops`, and keeps the kernels.

A size is compiled in if it belongs to a model, as a width or a number of heads does, and read at the call if it belongs
to the data. The latter only choose among a few tiles. Where it could be either, it is compiled in until it keeps
changing.
"""

from __future__ import annotations

import collections
import functools
import os
from collections.abc import Callable
from typing import Any

import tegula.language as T
from tegula import _core
from tegula._settings import simulate_or_default
from tegula.jit.kernel import JITKernel, compile
from tegula.jit.pass_config import PassConfigKey
from tegula.language import dtype as DType
from tegula.math import next_power_of_2
from tegula.ops import _tiles
from tegula.ops._views import Place, allows_tf32
from tegula.ops.programs import cross_entropy as loss_programs
from tegula.ops.programs import gemm_grouped
from tegula.ops.programs.gemm import matmul as matmul_program
from tegula.ops.programs.gemm_batched import matmul_batched
from tegula.ops.programs.gemm_int4 import matmul_int4
from tegula.ops.programs.gemm_scaled import matmul_scaled
from tegula.ops.programs.rms_norm import rms_norm as rms_norm_program
from tegula.ops.programs.rms_norm_backward import rms_norm_backward as rms_norm_backward_program
from tegula.ops.programs.softmax import softmax as softmax_program
from tegula.ops.programs.softmax_backward import softmax_backward as softmax_backward_program

_REMEMBERED_SHAPES = 4096
_Transposes = tuple[bool, bool] | None  # None for one product of matrices that are stored by rows.


def compiled(make: Callable[..., Any]) -> Callable[..., JITKernel]:
    """`make` takes a device, a dtype and sizes, and gives a function that makes a program, then its arguments."""

    @functools.cache
    def build(target: str, simulate: bool, exact: bool, program: Callable[..., Any], *arguments: Any) -> JITKernel:
        func = program(*arguments)
        options = {PassConfigKey.TL_ENABLE_FAST_MATH: True, PassConfigKey.DISABLE_TF32: exact}
        return compile(func, None if func.out_idx else -1, target=target, pass_configs=options, simulate=simulate)

    @functools.lru_cache(_REMEMBERED_SHAPES)
    def choose(_setting: str | None, tf32: bool, place: Place, dtype: str, *sizes: Any) -> JITKernel:
        simulate = simulate_or_default(None)
        device = _tiles.Device(*_core.device_facts(place.target, simulate, place.gpu, dtype, tf32))
        return build(place.target, simulate, not tf32, *make(device, dtype, *sizes))

    def kernel(place: Place, dtype: str, *sizes: Any) -> JITKernel:
        return choose(os.environ.get("TEGULA_SIMULATE"), dtype == "float32" and allows_tf32(), place, dtype, *sizes)

    return kernel


class _Size:
    """The values that one size of an operation has taken."""

    def __init__(self) -> None:
        self._compiled_in: set[int] = set()
        self._latest: collections.deque[int] = collections.deque(maxlen=64)

    def __call__(self, value: int) -> int:
        """`value` if it should be compiled in, or else 0: after three near it, or nine that are round as a model's."""
        if value not in self._compiled_in:
            near = [other for other in set(self._latest) if other != value and value < 2 * other < 4 * value]
            if sum(3 if other % 64 else 1 for other in near) < 9:
                self._compiled_in.add(value)
            self._latest.append(value)
        return value if value in self._compiled_in else 0


_M, _N, _K, _NORM_WIDTH, _SOFTMAX_WIDTH, _CLASSES = (_Size() for _ in range(6))


def _matmul_program(
    dtype: str, sizes: tuple[int, ...], transposes: _Transposes, tile: _tiles.Gemm, splits: bool
) -> Any:
    batch, M, N, K = (size or T.dynamic(name) for name, size in zip(("batch", "M", "N", "K"), sizes, strict=True))
    if transposes is None:
        program = matmul_program(M, N, K, *tile, dtype)
    else:
        program = matmul_batched(batch, M, N, K, *transposes, *tile, dtype)
    program.pass_configs[PassConfigKey.DISABLE_SPLIT_SUMS] = not splits
    return program


@compiled
def matmul(device: _tiles.Device, dtype: str, batch: int, M: int, N: int, K: int, transposes: _Transposes) -> Any:
    # A size of 0 is read at the call. The length of a stored row seldom is, since it decides which copies are legal.
    transpose_a, transpose_b = transposes or (False, False)
    row_lengths = M if transpose_a else K, K if transpose_b else N
    tile = _tiles.gemm(device, dtype, batch, M, N, K, any(length * DType(dtype).bytes % 128 for length in row_lengths))
    # Splitting sums costs a workspace at each call, and the tile seldom leaves it enough idle blocks to gain.
    splits = 2 * tile.blocks(batch, M, N) <= device.processors and K >= _tiles.LEAST_SPLIT_DEPTH
    # So short a kernel would spend a good part of its time working out how to share its sums.
    knows_rows = transpose_a or (splits and tile.block_M < 32)
    sizes = _M(M) if knows_rows else 0, _N(N), _K(K) if transpose_b or not transpose_a else 0
    return _matmul_program, dtype, (int(batch == 1), *sizes), transposes, tile, splits


def _scaled_program(dtype: str, operands: tuple[str, str], N: int, K: int, by_columns: bool, tile: _tiles.Gemm) -> Any:
    sizes = tile.block_M, tile.block_N, tile.stages, tile.threads
    return matmul_scaled(N, K, *sizes, operands=operands, dtype=dtype, scales_by_columns=by_columns)


@compiled
def scaled_matmul(
    device: _tiles.Device, dtype: str, operands: tuple[str, str], M: int, N: int, K: int, by_columns: bool
) -> Any:
    return _scaled_program, dtype, operands, N, K, by_columns, _tiles.scaled_gemm(device, M, N)


@compiled
def grouped_matmul(
    device: _tiles.Device, dtype: str, index_dtype: str, groups: int, M: int, N: int, K: int, transpose_b: bool
) -> Any:
    tile = _tiles.grouped_gemm(device, dtype, groups, M, N)
    return gemm_grouped.matmul_grouped, groups, N, K, transpose_b, *tile, dtype, index_dtype


@compiled
def sum_groups(device: _tiles.Device, dtype: str, index_dtype: str, groups: int, K: int, N: int) -> Any:
    tile = _tiles.gemm(device, dtype, groups, K, N)
    # Each group's last rows take the place of one stage.
    return gemm_grouped.sum_groups, groups, K, N, *tile._replace(stages=max(1, tile.stages - 1)), dtype, index_dtype


def _int4_program(dtype: str, N: int, K: int, group: int, zeros: bool, tile: _tiles.Gemm) -> Any:
    program = matmul_int4(N, K, group, *tile, zeros=zeros, dtype=dtype)
    program.pass_configs[PassConfigKey.SCHEDULE] = 2  # Its few blocks need deep rings to keep the memory busy.
    return program


@compiled
def int4_matmul(device: _tiles.Device, dtype: str, M: int, N: int, K: int, group: int, zeros: bool) -> Any:
    return _int4_program, dtype, N, K, group, zeros, _tiles.int4_gemm(device, dtype, M, N)


def _rms_norm_program(dtype: str, gain_dtype: str, width: int, eps: float, residual: bool, tile: _tiles.Rows) -> Any:
    keywords = {"epsilon": eps, "residual": residual, "dtype": dtype, "gain_dtype": gain_dtype}
    return rms_norm_program(width or T.dynamic("width"), **keywords, **tile._asdict())


@compiled
def rms_norm(device: _tiles.Device, dtype: str, gain_dtype: str, width: int, eps: float, residual: bool) -> Any:
    known = _NORM_WIDTH(width)
    return (
        _rms_norm_program,
        dtype,
        gain_dtype,
        known,
        eps,
        residual,
        _tiles.rows(device, known or next_power_of_2(width)),
    )


def _norm_backward_program(
    dtype: str, gain_dtype: str, width: int, eps: float, residual: bool, tile: _tiles.Shares
) -> Any:
    keywords = {"epsilon": eps, "residual": residual, "dtype": dtype, "gain_dtype": gain_dtype}
    return rms_norm_backward_program(width or T.dynamic("width"), *tile, **keywords)


@compiled
def rms_norm_backward(
    device: _tiles.Device, dtype: str, gain_dtype: str, width: int, eps: float, residual: bool
) -> Any:
    known = _NORM_WIDTH(width)
    tile = _tiles.shares(device, dtype, known or next_power_of_2(width), 2 + residual)
    return _norm_backward_program, dtype, gain_dtype, known, eps, residual, tile


def _softmax_program(dtype: str, width: int, tile: _tiles.Rows) -> Any:
    size: dict[str, int] = {"width": width} if width else {"any_width": True}
    return softmax_program.get_tir(dtype=dtype, **size, **tile._asdict())


@compiled
def softmax(device: _tiles.Device, dtype: str, width: int) -> Any:
    known = _SOFTMAX_WIDTH(width)
    return _softmax_program, dtype, known, _tiles.rows(device, known or next_power_of_2(width))


def _softmax_backward_program(dtype: str, width: int, tile: _tiles.Rows) -> Any:
    return softmax_backward_program(width or T.dynamic("width"), *tile, dtype)


@compiled
def softmax_backward(device: _tiles.Device, dtype: str, width: int) -> Any:
    known = _SOFTMAX_WIDTH(width)
    return _softmax_backward_program, dtype, known, _tiles.rows(device, known or next_power_of_2(width))


def _loss_program(
    dtype: str, index_dtype: str, width: int, ignored: int, reduction: str, backward: bool, tile: _tiles.Rows
) -> Any:
    make: Any = loss_programs.cross_entropy_backward if backward else loss_programs.cross_entropy
    return make(
        width or T.dynamic("width"), *tile, reduction=reduction, ignored=ignored, dtype=dtype, index_dtype=index_dtype
    )


@compiled
def cross_entropy(
    device: _tiles.Device, dtype: str, index_dtype: str, width: int, ignored: int, reduction: str, backward: bool
) -> Any:
    known = _CLASSES(width)
    tile = _tiles.pieces(device, known or next_power_of_2(width))
    return _loss_program, dtype, index_dtype, known, ignored, reduction, backward, tile
