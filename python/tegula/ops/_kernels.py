"""Compiles the programs of `tegula.ops`, and keeps the kernels.

A size is compiled in if it belongs to a model, as a width or a number of heads does, and read at the call if it belongs
to the data. The latter only choose among a few tiles. Where it could be either, it is compiled in until it keeps
changing.
"""

from __future__ import annotations

import collections
import functools
import itertools
import os
from collections.abc import Callable
from typing import Any

import tegula.language as T
from tegula import _core
from tegula._settings import simulate_or_default
from tegula.jit.kernel import JITKernel, compile
from tegula.jit.pass_config import PassConfigKey
from tegula.math import next_power_of_2
from tegula.ops import _tiles
from tegula.ops._views import Place, allows_tf32
from tegula.ops.programs.attention import attention as attention_program
from tegula.ops.programs.decode import decode as decode_program
from tegula.ops.programs.gemm import matmul as matmul_program
from tegula.ops.programs.gemm_batched import matmul_batched
from tegula.ops.programs.rms_norm import rms_norm as rms_norm_program
from tegula.ops.programs.softmax import softmax as softmax_program

_REMEMBERED_SHAPES = 4096
_LEAST_SPLIT_DEPTH = 2048
_Transposes = tuple[bool, bool] | None  # None for one product of matrices that are stored by rows.


def _compiled(make: Callable[..., Any]) -> Callable[..., JITKernel]:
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


_M, _N, _K, _NORM_WIDTH, _SOFTMAX_WIDTH = (_Size() for _ in range(5))


def _strided() -> Callable[..., Any]:
    """Stands for T.Tensor, and reads every stride but the last at the call."""
    numbers = itertools.count()
    return lambda shape, dtype: T.StridedTensor(
        shape, [*(T.dynamic(f"stride_{next(numbers)}") for _ in shape[1:]), 1], dtype
    )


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


@_compiled
def matmul(device: _tiles.Device, dtype: str, batch: int, M: int, N: int, K: int, transposes: _Transposes) -> Any:
    # A size of 0 is read at the call. The length of a stored row seldom is, since it decides which copies are legal.
    transpose_a, transpose_b = transposes or (False, False)
    sizes = _M(M) if transpose_a else 0, _N(N), _K(K) if transpose_b or not transpose_a else 0
    tile = _tiles.gemm(device, dtype, batch, M, N)
    # Splitting sums costs a workspace at each call, and the tile seldom leaves it enough idle blocks to gain.
    splits = 2 * tile.blocks(batch, M, N) <= device.processors and K >= _LEAST_SPLIT_DEPTH
    return _matmul_program, dtype, (int(batch == 1), *sizes), transposes, tile, splits


def _attention_program(
    dtype: str, sizes: tuple[int, ...], causal: bool, scale: float | None, tile: _tiles.Attention
) -> Any:
    heads, kv_heads, dim = sizes
    batch, length, kv_length = T.dynamic("batch, length, kv_length")
    keywords = {"kv_length": kv_length, "scale": scale, "dtype": dtype, "tensor": _strided()}
    return attention_program(batch, heads, kv_heads, length, dim, causal, **tile._asdict(), **keywords)


@_compiled
def attention(
    device: _tiles.Device,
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


@_compiled
def decode(device: _tiles.Device, dtype: str, sizes: tuple[int, ...], scale: float | None) -> Any:
    return _decode_program, dtype, sizes, scale, _tiles.decode(device, dtype, sizes[-1])


def _rms_norm_program(dtype: str, gain_dtype: str, width: int, eps: float, tile: _tiles.Rows) -> Any:
    keywords = {"epsilon": eps, "dtype": dtype, "gain_dtype": gain_dtype}
    return rms_norm_program(width or T.dynamic("width"), **keywords, **tile._asdict())


@_compiled
def rms_norm(device: _tiles.Device, dtype: str, gain_dtype: str, width: int, eps: float) -> Any:
    known = _NORM_WIDTH(width)
    return _rms_norm_program, dtype, gain_dtype, known, eps, _tiles.rows(device, known or next_power_of_2(width))


def _softmax_program(dtype: str, width: int, tile: _tiles.Rows) -> Any:
    size: dict[str, int] = {"width": width} if width else {"any_width": True}
    return softmax_program.get_tir(dtype=dtype, **size, **tile._asdict())


@_compiled
def softmax(device: _tiles.Device, dtype: str, width: int) -> Any:
    known = _SOFTMAX_WIDTH(width)
    return _softmax_program, dtype, known, _tiles.rows(device, known or next_power_of_2(width))
