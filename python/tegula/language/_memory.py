"""Tensor types, allocations and views."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tegula.language._dtype import DType
from tegula.language._errors import core, error, one_of, plain_text, shown, unsupported, wholes
from tegula.language._trace import builder, next_name
from tegula.language._values import Buffer as _Buffer
from tegula.language._values import Expr, Storage, Variable, node, nodes, operand, store
from tegula.language._vectors import VectorVariable

__all__ = [
    "Buffer",
    "FragmentBuffer",
    "LocalBuffer",
    "Ptr",
    "Ref",
    "SharedBuffer",
    "SizeVar",
    "StridedTensor",
    "Tensor",
    "Var",
    "alloc_barrier",
    "alloc_buffer",
    "alloc_fragment",
    "alloc_global",
    "alloc_local",
    "alloc_reducer",
    "alloc_shared",
    "alloc_var",
    "buffer",
    "decl_buffer",
    "dynamic",
    "make_tensor",
    "make_tensor_from_addr",
    "reshape",
    "symbolic",
    "view",
]

_SCOPES = {
    "shared": "shared",
    "shared.dyn": "shared",
    "local.fragment": "fragment",
    "metal.simdgroup": "fragment",
    "metal.cooperative_tensor": "fragment",
    "local": "local",
    "local.var": "local",
}
_TILE_ROLES = {"wmma.matrix_a": "left", "wmma.matrix_b": "right", "wmma.accumulator": "accumulator"}


def _sequence(values: Any) -> tuple[Any, ...]:
    return tuple(values) if isinstance(values, (tuple, list)) else (values,)


def _extents(shape: Any, dtype: DType) -> list[Any]:
    """The builder's shape, which has one more axis for the lanes of a vector type."""
    return nodes(shape) + nodes([dtype.lanes] if dtype.lanes > 1 else [])


@dataclass(frozen=True, eq=False)
class TensorType:
    """What `T.Tensor(shape, dtype)` gives: the annotation of a parameter."""

    shape: tuple[Any, ...]
    dtype: DType
    strides: tuple[Any, ...] = ()

    def make(self, name: str) -> _Buffer:
        # A table of addresses is stored as int64, which every array library has.
        dtype = DType("int64") if self.dtype == "ptr" else self.dtype
        strides = self.strides
        if strides and dtype.lanes > 1:
            strides = (*(stride * dtype.lanes for stride in strides), 1)
        tensor = core.tensor(builder(), name, dtype._element._code, _extents(self.shape, dtype), nodes(strides))
        return _Buffer(tensor, dtype)


class _TensorTypes:
    """`T.Tensor(shape, dtype)` or `T.Tensor[shape, dtype]`: a dense row-major tensor. With `data`, a view."""

    def __call__(
        self, shape: Any, dtype: Any = "float32", data: Any = None, strides: Any = None, *, scope: str | None = None
    ) -> Any:
        if data is None:
            return TensorType(_sequence(shape), DType(dtype), () if strides is None else _sequence(strides))
        if not isinstance(data, Storage):
            return make_tensor(data, shape, dtype, strides)
        return view(data._buffer, shape, dtype, strides)

    def __getitem__(self, arguments: Any) -> Any:
        if not isinstance(arguments, tuple) or all(isinstance(each, (int, np.integer, Expr)) for each in arguments):
            return self(arguments)
        return self(*arguments)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, _Buffer)

    def __or__(self, other: object) -> _TensorTypes:
        return self

    __ror__ = __or__

    def from_ptr(self, pointer_var: Any, shape: Any, dtype: Any = "float32", strides: Any = None) -> _Buffer:
        """T.make_tensor."""
        return make_tensor(pointer_var, shape, dtype, strides)


class _StridedTensorTypes(_TensorTypes):
    """`T.StridedTensor(shape, strides, dtype)`, or the same in square brackets: a tensor with strides, in elements."""

    def __call__(  # type: ignore[override]
        self, shape: Any, strides: Any, dtype: Any = "float32", scope: str | None = None, *, data: Any = None
    ) -> Any:
        return super().__call__(shape, dtype, data, strides)


def _is_dense(shape: tuple[Any, ...], strides: tuple[Any, ...]) -> bool:
    dense = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return len(strides) == len(dense) and all(
        Expr(node(a - b))._known() == 0 for a, b in zip(strides, dense, strict=True)
    )


Tensor = Buffer = buffer = SharedBuffer = FragmentBuffer = LocalBuffer = _TensorTypes()
StridedTensor = _StridedTensorTypes()


class Ref:
    """Annotates a macro's parameter that takes a variable or an element by reference."""


class _Symbols(type):
    def __call__(cls, name: str, dtype: Any = "int32", span: None = None) -> Any:
        return dynamic(name, dtype)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Expr) and str(value).isidentifier() and not isinstance(value, Variable)


class Var(metaclass=_Symbols):
    """`T.Var(name, dtype)` is T.dynamic. As the annotation of a macro's parameter, it is T.Ref."""


SizeVar = Var


def Ptr(dtype: Any = None, storage_scope: str = "global") -> DType:
    """T.ptr, the type of an address."""
    return DType("ptr")


def split_names(names: Any, operation: str) -> list[str]:
    parts = plain_text(names).replace(",", " ").split() if isinstance(names, str) else []
    if not parts:
        raise error(f'{operation} takes names, such as "M, N", not {shown(names)}')
    return parts


def dynamic(name: str, dtype: Any = "int32") -> Any:
    """A size that is read from the arguments at each call. Several names give a tuple."""
    code = DType(one_of(DType(dtype), "the dtype of a dynamic size", ("int32", "int64")))._code
    sizes = tuple(Expr(core.variable(part, code)) for part in split_names(name, "T.dynamic"))
    return sizes[0] if len(sizes) == 1 and "," not in name else sizes


symbolic = dynamic


def _allocate(default_name: str, shape: Any, dtype: Any, scope: str) -> _Buffer:
    element = DType(dtype)
    one_of(scope, "scope", {**_SCOPES, **_TILE_ROLES})
    if scope in _TILE_ROLES or (scope.startswith("metal.") and len(nodes(shape)) == 1):
        role = core.TileRole[_TILE_ROLES[scope]] if scope in _TILE_ROLES else None
        return _Buffer(core.allocate_tiles(builder(), next_name("tiles"), element._code, nodes(shape), role), element)
    place = core.Scope[_SCOPES[scope]]
    name, code = next_name(default_name), element._element._code
    return _Buffer(core.allocate(builder(), name, code, place, _extents(shape, element)), element)


def alloc_shared(shape: Any, dtype: Any, scope: str = "shared.dyn") -> _Buffer:
    """One buffer for the block."""
    return _allocate("shared", shape, dtype, scope)


def alloc_fragment(shape: Any, dtype: Any, scope: str = "local.fragment") -> _Buffer:
    """A tile of the whole block, spread over its threads' registers."""
    return _allocate("fragment", shape, dtype, scope)


def alloc_local(shape: Any, dtype: Any, scope: str = "local") -> _Buffer:
    """An array for each thread."""
    return _allocate("local", shape, dtype, scope)


def alloc_var(dtype: Any, init: Any = None, scope: str = "local.var") -> Any:
    """A mutable scalar for each thread, 0 unless `init` is given."""
    if isinstance(init, str):
        init, scope = None, init
    cell = _allocate("variable", 1, dtype, one_of(scope, "scope", ("local.var", "local")))[0]
    store(cell, 0 if init is None else init)
    return VectorVariable(cell) if cell.dtype.lanes > 1 else Variable(cell._operand, cell.dtype, named=False)


def alloc_global(shape: Any, dtype: Any = "float32", scope: str = "global", annotations: object = None) -> _Buffer:
    """Uninitialised scratch that the function's launches share."""
    if scope != "global":
        return _allocate("buffer", shape, dtype, scope)
    tensor = TensorType(_sequence(shape), DType(dtype)).make(next_name("scratch"))
    core.add_workspace(builder(), tensor._operand)
    return tensor


alloc_buffer = alloc_global


def alloc_reducer(shape: Any, dtype: Any, op: str = "sum", replication: str | None = None) -> _Buffer:
    """A fragment that iterations of T.Parallel may add into."""
    combiner = core.Combiner[one_of(op, "op", ("sum", "max", "min", "bitand", "bitor", "bitxor"))]
    one_of(replication or "none", "replication", ("all", "none"))
    element = DType(dtype)
    return _Buffer(
        core.allocate_reducer(builder(), next_name("reducer"), element._code, nodes(shape), combiner), element
    )


def alloc_barrier(arrive_count: int | Sequence[int]) -> _Buffer:
    """One phase barrier, or one for each count in a list."""
    counts = wholes(arrive_count, "arrive_count")
    return _Buffer(core.allocate_barriers(builder(), next_name("barrier"), counts), DType("uint64"))


def make_tensor(ptr: Any, shape: Any, dtype: Any = "float32", strides: Any = None) -> _Buffer:
    """The tensor at an address."""
    tensor = Tensor(shape, dtype, strides=strides).make(next_name("tensor"))
    return _Buffer(core.place_tensor(builder(), tensor._operand, node(ptr)), tensor.dtype)


def make_tensor_from_addr(
    addr: Any, shape: Any, dtype: Any = "float32", strides: Any = None, storage_scope: str = "global"
) -> _Buffer:
    """T.make_tensor."""
    one_of(storage_scope, "the storage_scope of a tensor at an address", ("global",))
    return make_tensor(addr, shape, dtype, strides)


def decl_buffer(
    shape: Any, dtype: Any = "float32", data: Any = None, strides: Any = None, *, scope: str = "global"
) -> Any:
    """T.Tensor's view of `data`, or without that a new buffer in `scope`."""
    return alloc_global(shape, dtype, scope) if data is None else Tensor(shape, dtype, data, strides)


def view(src: Any, shape: Any = None, dtype: Any = None, strides: Any = None) -> _Buffer:
    """A row-major alias with the same number of bits."""
    source = operand(src, "a view")
    if strides is not None and not _is_dense(_sequence(src.shape if shape is None else shape), _sequence(strides)):
        raise unsupported("a view cannot have strides other than a dense tensor's", "index the buffer itself")
    element = src.dtype if dtype is None else DType(dtype)
    extents = _extents(src.shape if shape is None else shape, element)
    return _Buffer(core.view(builder(), next_name(source.name), source, extents, element._element._code), element)


def reshape(src: Any, shape: Any) -> _Buffer:
    """A row-major alias of another shape."""
    return view(src, shape)
