"""Tensor types, allocations and views."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tegula.language._dtype import DType
from tegula.language._errors import core, error, one_of, plain_text, shown, unsupported, wholes
from tegula.language._trace import builder, next_name
from tegula.language._values import Buffer as _Buffer
from tegula.language._values import Expr, Storage, Variable, node, nodes, operand, store

__all__ = [
    "Buffer",
    "FragmentBuffer",
    "LocalBuffer",
    "Ref",
    "SharedBuffer",
    "StridedTensor",
    "Tensor",
    "alloc_barrier",
    "alloc_buffer",
    "alloc_fragment",
    "alloc_global",
    "alloc_local",
    "alloc_reducer",
    "alloc_shared",
    "alloc_var",
    "dynamic",
    "make_tensor",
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


@dataclass(frozen=True, eq=False)
class TensorType:
    """What `T.Tensor(shape, dtype)` gives: the annotation of a parameter."""

    shape: tuple[Any, ...]
    dtype: DType
    strides: tuple[Any, ...] = ()

    def make(self, name: str) -> _Buffer:
        # A table of addresses is stored as int64, which every array library has.
        dtype = DType("int64") if self.dtype == "ptr" else self.dtype
        return _Buffer(core.tensor(builder(), name, dtype._code, nodes(self.shape), nodes(self.strides)), dtype)


class _TensorTypes:
    """`T.Tensor(shape, dtype)` or `T.Tensor[shape, dtype]`: a dense row-major tensor. With `data`, a view."""

    def __call__(
        self, shape: Any, dtype: Any = "float32", data: Any = None, *, strides: Any = None, scope: str = "global"
    ) -> Any:
        if data is None:
            return TensorType(_sequence(shape), DType(dtype), () if strides is None else _sequence(strides))
        if not isinstance(data, Storage):
            return make_tensor(data, shape, dtype, strides)
        return view(data._buffer, shape, dtype, strides)

    def __getitem__(self, arguments: Any) -> Any:
        typed = isinstance(arguments, tuple) and len(arguments) == 2 and not isinstance(arguments[1], (int, Expr))
        return self(*arguments) if typed else self(arguments)


Tensor = Buffer = SharedBuffer = FragmentBuffer = LocalBuffer = _TensorTypes()


class Ref:
    """Annotates a macro's parameter that takes a variable or an element by reference."""


def StridedTensor(shape: Any, strides: Any, dtype: Any = "float32") -> Any:
    """A tensor with strides, in elements."""
    return TensorType(_sequence(shape), DType(dtype), _sequence(strides))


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
    return _Buffer(core.allocate(builder(), next_name(default_name), element._code, place, nodes(shape)), element)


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
    return Variable(cell._operand, cell.dtype, named=False)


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


def view(src: Any, shape: Any = None, dtype: Any = None, strides: Any = None) -> _Buffer:
    """A row-major alias with the same number of bits."""
    if strides is not None:
        raise unsupported("a view cannot have strides", "index the buffer itself")
    source = operand(src, "a view")
    element = src.dtype if dtype is None else DType(dtype)
    extents = source.shape if shape is None else nodes(shape)
    return _Buffer(core.view(builder(), next_name(source.name), source, extents, element._code), element)


def reshape(src: Any, shape: Any) -> _Buffer:
    """A row-major alias of another shape."""
    return view(src, shape)
