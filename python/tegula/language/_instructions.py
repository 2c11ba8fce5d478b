"""PTX's matrix instructions, on a thread's own arrays. A warp runs each together, on every target."""

from __future__ import annotations

import re
from typing import Any

from tegula.language._dtype import DType
from tegula.language._errors import core, error, flag, one_of, shown, unsupported, whole
from tegula.language._trace import builder
from tegula.language._values import Address, Storage, node, pointer

__all__ = ["ptx_ldmatrix", "ptx_mma", "ptx_stmatrix"]

_PTX_TYPES = {
    "fp16": "float16",
    "bf16": "bfloat16",
    "tf32": "float32",
    "fp32": "float32",
    "fp64": "float64",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
}


def _type_code(name: Any) -> int:
    return DType(_PTX_TYPES.get(name, name) if isinstance(name, str) else name)._code


def _point(start: Any, offset: Any = 0) -> Any:
    if isinstance(start, Address):
        return core.moved_start(builder(), start._point, 0, node(offset))
    return pointer(start._buffer if isinstance(start, Storage) else start, "rw", offset)._point


def _setting(value: Any, name: str) -> bool:
    """TileLang's programs write `T.bool(False)` for these."""
    known = node(value).constant
    return flag(value if known is None else bool(known), name)


def ptx_mma(
    dtype: Any,
    shape: str,
    A_layout: str,
    B_layout: str,
    A_dtype: str,
    B_dtype: str,
    C_dtype: str,
    multiplicand_a: Any,
    a_index: Any,
    multiplicand_b: Any,
    b_index: Any,
    accumulator: Any,
    c_index: Any,
    saturate: Any = False,
    operator: str | None = None,
) -> None:
    """mma.sync of a shape such as "m16n8k16". Each operand is a local array's `.data` and the index of its start."""
    sides = re.fullmatch(r"m([0-9]{1,3})n8k([0-9]{1,3})", shape) if isinstance(shape, str) else None
    if sides is None:
        raise error(f'shape must be like "m16n8k16", with 8 columns, not {shown(shape)}')
    one_of(A_layout, "A_layout", ("row",))
    one_of(B_layout, "B_layout", ("col",))
    if _setting(saturate, "saturate") or operator is not None:
        raise unsupported("T.ptx_mma neither saturates nor multiplies single bits", "sum in int32, and use T.clamp")
    a = _point(multiplicand_a, a_index), _type_code(A_dtype)
    b = _point(multiplicand_b, b_index), _type_code(B_dtype)
    c = _point(accumulator, c_index), _type_code(C_dtype)
    core.multiply_registers(builder(), int(sides[1]), int(sides[2]), *a, *b, *c)


def ptx_ldmatrix(trans: Any, num: int, src_access_ptr: Any, dst_access_ptr: Any) -> None:
    """Loads `num` matrices of eight 16-byte rows. Lane l points to row l in shared memory, and gets 4 bytes of each."""
    places = _point(src_access_ptr), _point(dst_access_ptr)
    core.move_matrix_rows(builder(), *places, whole(num, "num", 1), _setting(trans, "trans"), False)


def ptx_stmatrix(trans: Any, num: int, dst_access_ptr: Any, src_access_ptr: Any) -> None:
    """The inverse of T.ptx_ldmatrix."""
    places = _point(dst_access_ptr), _point(src_access_ptr)
    core.move_matrix_rows(builder(), *places, whole(num, "num", 1), _setting(trans, "trans"), True)
