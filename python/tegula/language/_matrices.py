"""The four matrix operations that a warp performs on whole tiles, in their three spellings."""

from __future__ import annotations

from typing import Any

from tegula.language._errors import core, error, flag, one_of, shown, whole
from tegula.language._trace import builder
from tegula.language._values import Address, Storage, node, operand

# fmt: off
__all__ = [
    "cooperative_tensor_fill", "cooperative_tensor_load",
    "cooperative_tensor_multiply_accumulate", "cooperative_tensor_store", "make_filled_simdgroup_matrix",
    "simdgroup_load", "simdgroup_multiply_accumulate", "simdgroup_store", "tvm_fill_fragment", "tvm_load_matrix_sync",
    "tvm_mma_sync", "tvm_store_matrix_sync",
]
# fmt: on

_ROLES = ("left", "right", "accumulator")
_UNSAID = (0, 0, 0)


def _tile(
    array: Any,
    index: Any,
    product: tuple[Any, Any, Any] = _UNSAID,
    shape: tuple[Any, Any] | None = None,
    role: Any = None,
    transposed: bool | None = None,
) -> Any:
    m, n, k = (whole(extent, name, 0) for extent, name in zip(product, "mnk", strict=True))
    rows, columns = (0, 0) if shape is None else (whole(extent, "a side of a tile", 1) for extent in shape)
    if role is not None and not 0 <= whole(role, "role") < len(_ROLES):
        raise error(f"role must be 0 (left), 1 (right) or 2 (accumulator), not {shown(role)}")
    said = core.TileRole[_ROLES[role]] if role is not None and (m or n or k) else None
    tiles = operand(array._buffer if isinstance(array, Storage) else array, "a matrix operation")
    return core.TileUse(tiles, node(index), said, m, n, k, rows, columns, transposed)


def _move(tile: Any, ptr: Any, stride: Any, transposed: Any, *, stores: bool) -> None:
    if not isinstance(ptr, Address):
        raise error(f"a matrix load or store takes T.address_of(X[r, c]) or T.access_ptr(X[r, c]), not {shown(ptr)}")
    core.move_tile(builder(), tile, ptr._point, node(stride), flag(transposed, "whether a tile is transposed"), stores)


def _is_column_major(layout: Any) -> bool:
    return one_of(layout, "layout", ("row_major", "col_major")) == "col_major"


def tvm_fill_fragment(fragment: Any, m: int, n: int, k: int, index: Any, value: Any) -> None:
    """Sets every element of a tile, whose products are m x n x k."""
    core.fill_tile(builder(), _tile(fragment, index, (m, n, k)), node(value))


def tvm_load_matrix_sync(
    fragment: Any, m: int, n: int, k: int, index: Any, buffer_ptr: Any, stride: Any, layout: str
) -> None:
    """Loads a tile whose rows ("row_major") or columns ("col_major") are `stride` elements apart."""
    _move(_tile(fragment, index, (m, n, k)), buffer_ptr, stride, _is_column_major(layout), stores=False)


def tvm_store_matrix_sync(
    fragment: Any, m: int, n: int, k: int, index: Any, buffer_ptr: Any, stride: Any, layout: str
) -> None:
    """The inverse of `tvm_load_matrix_sync`."""
    _move(_tile(fragment, index, (m, n, k)), buffer_ptr, stride, _is_column_major(layout), stores=True)


def tvm_mma_sync(
    fragment_d: Any,
    index_d: Any,
    fragment_a: Any,
    index_a: Any,
    fragment_b: Any,
    index_b: Any,
    fragment_c: Any,
    index_c: Any,
) -> None:
    """d = a @ b + c, on one tile of each."""
    simdgroup_multiply_accumulate(fragment_d, index_d, fragment_a, index_a, fragment_b, index_b, fragment_c, index_c)


def make_filled_simdgroup_matrix(d: Any, index: Any, value: Any, col: int = 8, row: int = 8) -> None:
    """Sets every element of a tile."""
    core.fill_tile(builder(), _tile(d, index, shape=(row, col)), node(value))


def simdgroup_load(
    d: Any, index: Any, ptr: Any, stride: Any, col: int = 8, row: int = 8, transpose_matrix: bool = False
) -> None:
    """Loads a tile whose rows, or columns if it is transposed, are `stride` elements apart."""
    _move(_tile(d, index, shape=(row, col)), ptr, stride, transpose_matrix, stores=False)


def simdgroup_store(
    d: Any, index: Any, ptr: Any, stride: Any, col: int = 8, row: int = 8, transpose_matrix: bool = False
) -> None:
    """The inverse of `simdgroup_load`."""
    _move(_tile(d, index, shape=(row, col)), ptr, stride, transpose_matrix, stores=True)


def simdgroup_multiply_accumulate(
    d: Any, index_d: Any, a: Any, index_a: Any, b: Any, index_b: Any, c: Any, index_c: Any
) -> None:
    """d = a @ b + c, on one tile of each."""
    core.multiply_tiles(builder(), _tile(d, index_d), _tile(a, index_a), _tile(b, index_b), _tile(c, index_c))


def cooperative_tensor_fill(d: Any, index: Any, value: Any, rows: int, cols: int) -> None:
    """Sets every element of a tile."""
    core.fill_tile(builder(), _tile(d, index, shape=(rows, cols)), node(value))


def cooperative_tensor_load(
    d: Any,
    index: Any,
    ptr: Any,
    stride: Any,
    rows: int,
    cols: int,
    transposed: bool = False,
    m: int = 0,
    n: int = 0,
    k: int = 0,
    role: int = 0,
    *,
    transpose_matrix: bool = False,
) -> None:
    """Loads a tile. With `m`, `n` and `k`, `role` says which operand of that product it is: 0, 1 or 2."""
    _move(_tile(d, index, (m, n, k), (rows, cols), role), ptr, stride, transposed or transpose_matrix, stores=False)


def cooperative_tensor_store(
    d: Any,
    index: Any,
    ptr: Any,
    stride: Any,
    rows: int,
    cols: int,
    transposed: bool = False,
    m: int = 0,
    n: int = 0,
    k: int = 0,
    role: int = 0,
    *,
    transpose_matrix: bool = False,
) -> None:
    """The inverse of `cooperative_tensor_load`."""
    _move(_tile(d, index, (m, n, k), (rows, cols), role), ptr, stride, transposed or transpose_matrix, stores=True)


def cooperative_tensor_multiply_accumulate(
    d: Any,
    index_d: Any,
    a: Any,
    index_a: Any,
    b: Any,
    index_b: Any,
    c: Any,
    index_c: Any,
    m: int = 0,
    n: int = 0,
    k: int = 0,
    trans_a: bool = False,
    trans_b: bool = False,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> None:
    """d = a @ b + c, on one tile of each. `trans_a` and `trans_b` must say how `a` and `b` were loaded."""
    left = _tile(a, index_a, (m, n, k), transposed=flag(trans_a or transpose_a, "trans_a"))
    right = _tile(b, index_b, (m, n, k), transposed=flag(trans_b or transpose_b, "trans_b"))
    core.multiply_tiles(builder(), _tile(d, index_d), left, right, _tile(c, index_c))
