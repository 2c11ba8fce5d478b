"""Operands with 2:4 sparsity, as `T.gemm_sp` takes them."""

from __future__ import annotations

import functools
import sys
from typing import Any

import tegula.language as T
from tegula import _core
from tegula.interop._arrays import is_torch
from tegula.interop._outputs import torch_family
from tegula.jit.kernel import JITKernel, compile

__all__ = ["compress", "get_e_factor"]

_BITS_FOR_EACH_GROUP = 4
_THREADS = 128

#: For each dtype, how many elements of each group are kept, and how many a group has.
GROUP_CONFIG = {T.float32: (1, 2)} | dict.fromkeys(
    (T.float16, T.bfloat16, T.int8, T.uint8, T.float8_e4m3, T.float8_e4m3fn, T.float8_e5m2), (2, 4)
)


def get_e_factor(a_dtype: Any, meta_dtype: Any) -> int:
    """How many elements of a dense row one element of its metadata describes."""
    if T.dtype(a_dtype) not in GROUP_CONFIG:
        raise _core.Error(f"a sparse operand cannot hold {T.dtype(a_dtype)}")
    return T.dtype(meta_dtype).bits // _BITS_FOR_EACH_GROUP * GROUP_CONFIG[T.dtype(a_dtype)][1]


@functools.cache
def _compressor(dtype: Any, meta_dtype: Any, target: str) -> JITKernel:
    span = get_e_factor(dtype, meta_dtype)
    kept, group = GROUP_CONFIG[dtype]
    rows, words = T.dynamic("rows"), T.dynamic("words")

    @T.prim_func
    def compress(
        dense: T.Tensor((rows, words * span), dtype),  # type: ignore[valid-type]
        values: T.Tensor((rows, words * (span // 2)), dtype),  # type: ignore[valid-type]
        meta: T.Tensor((rows, words), meta_dtype),  # type: ignore[valid-type]
    ) -> None:
        with T.Kernel(T.ceildiv(rows * words, _THREADS), threads=_THREADS) as block:
            for own in T.Parallel(_THREADS):
                row, word = (block * _THREADS + own) // words, (block * _THREADS + own) % words
                bits = T.alloc_var("int32", init=0)
                for number in T.unroll(span // group):
                    start = word * span + number * group
                    used = [T.float32(dense[row, start + place]) != 0 for place in range(group)]
                    T.device_assert(sum(map(T.int32, used)) <= kept, f"a group of {group} has over {kept} nonzeros")
                    # Zeros fill up, in such a way that the two positions rise.
                    if group == 4:
                        low = T.if_then_else(used[0], 0, T.if_then_else(used[1], 1, 2))
                        high = T.if_then_else(used[0] & used[1], 1, T.if_then_else(used[2] & (low < 2), 2, 3))
                        values[row, start // 2 + 1] = dense[row, start + high]
                    else:
                        low = T.if_then_else(used[0], 0, 2)
                        high = low + 1
                    values[row, start // 2] = dense[row, start + low * group // 4]
                    bits |= (low | high << 2) << number * _BITS_FOR_EACH_GROUP
                meta[row, word] = bits

    return compile(compress, out_idx=[1, 2], target=target)


def compress(dense: Any, meta_dtype: Any = "int16") -> tuple[Any, Any]:
    """The elements that a matrix with 2:4 sparsity keeps, and their positions, on the matrix's own device.

    Of each four neighbours in a row at most two may be nonzero, or one of each two in float32.
    """
    on_cuda = str(getattr(dense, "device", "")).startswith("cuda")
    target = "cpu" if not on_cuda else torch_family(sys.modules["torch"]) if is_torch(dense) else "cuda"
    values, meta = _compressor(T.dtype(dense.dtype), T.dtype(meta_dtype), target)(dense)
    return values, meta
