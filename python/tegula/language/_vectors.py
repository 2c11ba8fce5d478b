"""Vectors: a few scalars that are loaded, computed and stored together."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from tegula.language._dtype import DType
from tegula.language._errors import core, error, shown, whole
from tegula.language._trace import builder, is_tracing
from tegula.language._values import Address, Buffer, Expr, Point, Variable, converted, is_vector, node, nodes, operand

# fmt: off
__all__ = [
    "Broadcast",
    "Ramp",
    "Shuffle",
    "abs2",
    "add2",
    "broadcast",
    "extract_lane",
    "fma2",
    "ldg32",
    "ldg64",
    "ldg128",
    "ldg256",
    "lds32",
    "lds64",
    "lds128",
    "max2",
    "min2",
    "mul2",
    "ramp",
    "stg32",
    "stg64",
    "stg128",
    "stg256",
    "sts32",
    "sts64",
    "sts128",
    "sub2",
]
# fmt: on


def _is_slice(value: Any) -> bool:
    return isinstance(value, Buffer) and len(value.shape) == 1 and isinstance(value.shape[0], int)


def _scalars(value: Any) -> list[Any]:
    """The lanes of a vector or of a short slice, or a scalar alone."""
    if _is_slice(value):
        value = value[Ramp(0, 1, value.shape[0])]
    return value._lanes() if is_vector(value) else [value]


def _spread(operands: Sequence[Any]) -> list[list[Any]]:
    """The lanes of each operand, with a scalar repeated to the length of the vectors."""
    lanes = [_scalars(value) for value in operands]
    count = max(map(len, lanes))
    if any(len(own) not in (1, count) for own in lanes):
        raise error(f"vectors of {' and '.join(str(len(own)) for own in lanes if len(own) > 1)} lanes cannot be paired")
    return [own * (count // len(own)) for own in lanes]


def _joined(lanes: Sequence[Any]) -> Expr:
    scalars = [lane if isinstance(lane, Expr) else Expr(node(lane)) for lane in lanes]
    return scalars[0] if len(scalars) == 1 else Vector(scalars)


def on_lanes(function: Callable[..., Any], *operands: Any, packed: str = "") -> Expr:
    """`function` of each lane. `packed` is the builder's name for it, which may take several lanes at once."""
    lanes = _spread(operands)
    kinds = {node(own[0]).type for own in lanes}
    if packed and len(kinds) == 1 and is_tracing():
        return _joined(list(map(Expr, core.apply_to_lanes(builder(), packed, list(map(nodes, lanes))))))
    return _joined([function(*scalars) for scalars in zip(*lanes, strict=True)])


def _operators(function: Callable[[Any, Any], Any], packed: str = "") -> tuple[Any, Any]:
    return (
        lambda self, other: on_lanes(function, self, other, packed=packed),
        lambda self, other: on_lanes(function, other, self, packed=packed),
    )


class Vector(Expr):
    """A value of a vector type. Operators work on each lane."""

    _is_vector = True

    def __init__(self, lanes: list[Expr], stride: Any = None) -> None:
        self._scalars = lanes
        self._stride = stride  # Between the lanes of a ramp.

    def _lanes(self) -> list[Expr]:
        return self._scalars

    def _node(self) -> NoReturn:
        raise error(f"a scalar is needed here, but {self!r} is a {self.dtype}", "take one with T.extract_lane")

    def _bound(self, name: str) -> Vector:
        return Vector([lane._bound(name) for lane in self._lanes()], self._stride)

    def _store_to(self, target: Any) -> None:
        if _is_slice(target):
            target = target[Ramp(0, 1, target.shape[0])]
        if not isinstance(target, VectorPoint) or target.dtype.lanes != self.dtype.lanes:
            raise error(
                f"{self!r} is a {self.dtype}, which {shown(target)} cannot hold", "see T.extract_lane and T.Ramp"
            )
        places, values = target._places(), [converted(lane, target.dtype._element) for lane in self._lanes()]
        if target._is_run:
            core.store_run(builder(), places[0]._operand, nodes(values), node(True))
            return
        for place, value in zip(places, values, strict=True):
            core.store(builder(), place._operand, node(value))

    @property
    def dtype(self) -> DType:
        """Its type."""
        return self._scalars[0].dtype.with_lanes(len(self._scalars))

    __add__, __radd__ = _operators(operator.add, "add")
    __sub__, __rsub__ = _operators(operator.sub, "sub")
    __mul__, __rmul__ = _operators(operator.mul, "mul")
    __truediv__, __rtruediv__ = _operators(operator.truediv)
    __floordiv__, __rfloordiv__ = _operators(operator.floordiv)
    __mod__, __rmod__ = _operators(operator.mod)
    __and__, __rand__ = _operators(operator.and_)
    __or__, __ror__ = _operators(operator.or_)
    __xor__, __rxor__ = _operators(operator.xor)
    __lshift__, __rlshift__ = _operators(operator.lshift)
    __rshift__, __rrshift__ = _operators(operator.rshift)
    __lt__, __gt__ = _operators(operator.lt)
    __le__, __ge__ = _operators(operator.le)

    def __neg__(self) -> Expr:
        return on_lanes(operator.neg, self)

    def __invert__(self) -> Expr:
        return on_lanes(operator.invert, self)

    def __abs__(self) -> Expr:
        return on_lanes(abs, self, packed="abs")

    def __pos__(self) -> Expr:
        return Vector(self._lanes())

    def __str__(self) -> str:
        return f"({', '.join(map(str, self._scalars))})"


class VectorPoint(Vector, Point):
    """Elements of a buffer as one vector. In a run, each follows the one before along the last axis."""

    def __init__(self, places: list[Point], whole_of_it: Any, *, is_run: bool) -> None:
        Vector.__init__(self, list(places))
        self._whole = whole_of_it
        self._is_run = is_run and places[0].dtype.bits >= 8

    @property
    def _operand(self) -> Any:
        return self._whole._operand

    def _places(self) -> list[Any]:
        return self._scalars

    def _lanes(self) -> list[Expr]:
        places, element = self._places(), self.dtype._element
        # Once memory may have changed, each lane is a value that was bound before that.
        if not self._is_run or not places[0]._node().reads_memory:
            return [Expr(place._node()) for place in places]
        run = core.load_run(builder(), places[0]._operand, element.bits * len(places), element._code, node(True))
        return list(map(Expr, run))


class VectorVariable(VectorPoint, Variable):
    """A T.alloc_var of a vector type."""

    def __init__(self, cell: VectorPoint) -> None:
        VectorPoint.__init__(self, cell._places(), cell._whole, is_run=cell._is_run)
        Variable.__init__(self, cell._operand, cell.dtype, named=False)

    def _places(self) -> list[Any]:
        return [self._whole[lane] for lane in range(self.dtype.lanes)]

    def __getitem__(self, index: Any) -> Expr:
        if isinstance(index, (tuple, slice)) or node(index).constant != 0:
            raise error(f"the variable {self!r} has only the index 0, not {shown(index)}", "see T.extract_lane")
        return VectorPoint(self._places(), self._whole, is_run=self._is_run)

    __str__ = Variable.__str__


def _vector_at(buffer: Buffer, indices: tuple[Any, ...]) -> Any:
    if buffer.dtype.lanes == 1:
        places = [buffer[own] for own in zip(*_spread(indices), strict=True)]
        is_run = not any(map(is_vector, indices[:-1])) and indices[-1]._stride == 1
        # Each lane counts from the end by itself, so the lanes of a ramp that starts below zero may lie apart.
        is_run = is_run and not (is_tracing() and core.is_negative(builder(), node(indices[-1]._lanes()[0])))
        return VectorPoint(places, places[0], is_run=is_run)
    if len(indices) != len(buffer.shape):
        raise error(f"`{buffer.name}` has {len(buffer.shape)} axes, but was given {len(indices)} indices")
    part = Buffer(buffer._written, buffer.dtype._element, buffer._as_indexed)[(*indices, slice(None))]
    if any(isinstance(index, slice) for index in indices):
        return Buffer(part._written, buffer.dtype, part._as_indexed)
    return VectorPoint([part[lane] for lane in range(buffer.dtype.lanes)], part, is_run=True)


def _as_vector(value: Any, dtype: DType) -> Expr:
    parts = value if isinstance(value, tuple) else (value,)
    lanes = [lane for part in parts for lane in _scalars(part)]
    if len(lanes) not in (1, dtype.lanes):
        raise error(f"{len(lanes)} lanes cannot become a {dtype}", f"write {dtype.with_lanes(len(lanes))}")
    return _joined([converted(lane, dtype._element) for lane in lanes] * (dtype.lanes // len(lanes)))


Buffer._vector_at = _vector_at
Expr._as_vector = _as_vector


def with_same_bits(value: Any, dtype: DType) -> Expr:
    """T.reinterpret, where either type is a vector."""
    lanes = core.regroup_bits(nodes(_scalars(value)), dtype._element._code)
    if len(lanes) != dtype.lanes:
        raise error(
            f"T.reinterpret keeps the width, but {shown(value)} has as many bits as {dtype.with_lanes(len(lanes))}"
        )
    return _joined(list(map(Expr, lanes)))


def Broadcast(value: Any, lanes: int) -> Expr:
    """A vector with `value` in each lane."""
    return _joined([Expr(node(value))] * whole(lanes, "lanes", 1))


def Ramp(base: Any, stride: Any, lanes: int) -> Expr:
    """The vector `base`, `base + stride` and so on. As an index, it names that many elements."""
    scalars = [Expr(node(base + stride * lane)) for lane in range(whole(lanes, "lanes", 1))]
    return scalars[0] if len(scalars) == 1 else Vector(scalars, node(stride).constant)


broadcast, ramp = Broadcast, Ramp


def Shuffle(vectors: Sequence[Any], indices: Sequence[int]) -> Expr:
    """The lanes at `indices` of the vectors or scalars, counted through all of them in turn."""
    lanes = [lane for vector in vectors for lane in _scalars(vector)]
    places = [whole(index, "a lane", 0) for index in indices]
    if not places or max(places) >= len(lanes):
        raise error(f"there are {len(lanes)} lanes, so {places} cannot be taken")
    return _joined([lanes[place] for place in places])


def extract_lane(vector: Any, lane: int) -> Expr:
    """One scalar of a vector."""
    if not is_vector(vector):
        raise error(f"T.extract_lane takes a vector, not {shown(vector)}")
    return Shuffle([vector], [lane])


def _on_pairs(name: str, count: int, meaning: str) -> Callable[..., Expr]:
    def function(*operands: Any) -> Expr:
        lanes = [nodes(_scalars(value)) for value in operands]
        kinds = {f"{own[0].type}x{len(own)}" for own in lanes}
        if len(lanes) != count or len(kinds) > 1 or not kinds < {"float16x2", "bfloat16x2", "float32x2"}:
            found = " and ".join(sorted(kinds)).replace("x1", "") or "none"
            raise error(f"T.{name}2 takes {count} of float16x2, bfloat16x2 or float32x2, all of one type, not {found}")
        return _joined(list(map(Expr, core.apply_to_lanes(builder(), name, lanes))))

    function.__name__ = function.__qualname__ = f"{name}2"
    function.__doc__ = f"{meaning}, in both lanes at once."
    return function


add2, sub2, mul2 = _on_pairs("add", 2, "`x + y`"), _on_pairs("sub", 2, "`x - y`"), _on_pairs("mul", 2, "`x * y`")
min2, max2 = _on_pairs("min", 2, "T.min"), _on_pairs("max", 2, "T.max")
fma2, abs2 = _on_pairs("fma", 3, "`x * y + z`"), _on_pairs("abs", 1, "T.abs")


def _start(place: Any, operation: str) -> Any:
    return place._point if isinstance(place, Address) else operand(place, operation)


def _load_words(bits: int, src: Any, pred: Any = None) -> Expr:
    start = _start(src, "a vector load")
    words = core.load_run(builder(), start, bits, DType("uint32")._code, node(True if pred is None else pred))
    return _joined(list(map(Expr, words)))


def _store_words(bits: int, dst: Any, value: Any, pred: Any = None) -> None:
    lanes = nodes(_scalars(value))
    kind = DType(lanes[0].type).with_lanes(len(lanes))
    if kind.bytes * 8 != bits:
        raise error(f"this stores {bits} bits, but {shown(value)} is a {kind}")
    core.store_run(builder(), _start(dst, "a vector store"), lanes, node(True if pred is None else pred))


ldg32, ldg64, ldg128, ldg256 = (functools.partial(_load_words, bits) for bits in (32, 64, 128, 256))
stg32, stg64, stg128, stg256 = (functools.partial(_store_words, bits) for bits in (32, 64, 128, 256))
lds32, lds64, lds128, sts32, sts64, sts128 = ldg32, ldg64, ldg128, stg32, stg64, stg128
