"""The values that a traced function computes with: scalars, buffers and parts of buffers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, NoReturn

import numpy as np

from tegula.language._dtype import DType
from tegula.language._errors import WrongName, WrongType, core, error, shown, unsupported
from tegula.language._trace import builder, current, is_tracing

Op = core.Op
_FLOAT32 = DType("float32")._code


# What to write for a member that NumPy's or PyTorch's arrays have.
_MEMBERS = {
    "use .astype(dtype) or T.cast on an element; T.copy converts a tile": "to type float half double bfloat16 int long",
    "use T.reduce_sum, T.reduce_max or their kin on a tile": "sum mean max min amax amin prod any all",
    "use .shape": "size numel ndim dim",
    "use T.reshape or T.view": "reshape view flatten squeeze unsqueeze",
    "use T.transpose, or the transpose_A and transpose_B of T.gemm": "T t transpose permute",
    "use T.fill or T.clear": "fill fill_ zero_",
    "use T.copy": "copy copy_ clone",
    "use T.gemm": "dot matmul mm",
    "use T.{} on an element": "abs ceil clamp cos exp exp2 floor log log2 pow round rsqrt sigmoid sin sqrt tanh",
}


def _no_member(value: object, name: str) -> Exception:
    if name.startswith("_"):
        return AttributeError(name)
    hint = next((hint for hint, names in _MEMBERS.items() if name in names.split()), "")
    return error(f"{value!r} has no member `{name}`", hint.format(name), kind=WrongName)


def node(value: Any) -> Any:
    """The builder's expression for a scalar."""
    if isinstance(value, Expr):
        return value._node()
    if isinstance(value, (bool, np.bool_)):
        return core.boolean(bool(value))
    if isinstance(value, (int, np.integer)):
        if not -(2**63) <= value < 2**64:
            raise error(f"{shown(value)} does not fit in 64 bits")
        return core.integer(int(value)) if value < 2**63 else core.unsigned(int(value))
    if isinstance(value, (float, np.floating)):
        return core.real(float(value), _FLOAT32)
    if isinstance(value, Address):
        raise value.refusal()
    hint = "index it, or use a tile operation" if isinstance(value, Buffer) else ""
    if isinstance(value, (tuple, list)):
        hint = "to give one extent for each axis, spread it with a star, as in T.Parallel(*A.shape)"
    elif hasattr(type(value), "__dlpack__"):
        hint = "pass the array to the kernel as a parameter, annotated with T.Tensor(shape, dtype)"
    raise error(f"a scalar is needed here, not {shown(value)}", hint)


def nodes(values: Any) -> list[Any]:
    """The expressions for one scalar or a sequence of them."""
    return [node(value) for value in (values if isinstance(values, (tuple, list)) else [values])]


def optional_node(value: Any) -> Any:
    return None if value is None else node(value)


def folded(expression: Any) -> Any:
    """A Python int for a constant index, else an Expr."""
    constant = expression.constant
    return Expr(expression) if constant is None else constant


def is_vector(value: Any) -> bool:
    return isinstance(value, Expr) and value._is_vector


def converted(value: Any, dtype: Any) -> Expr:
    target = DType(dtype)
    if target.lanes > 1 or is_vector(value):
        return Expr._as_vector(value, target)
    if isinstance(value, str) and "float" in target:
        try:
            value = float(value)  # T.float32("-inf")
        except ValueError:
            raise error(f"{value!r} is not a number") from None
    if isinstance(value, (float, np.floating)) and "int" in target and np.isfinite(value):
        value = int(value)
    return Expr(core.convert(node(value), target._code))


DType._convert = converted


def _now() -> Any:
    return current().builder.now() if is_tracing() else None


def _as_of(moment: Any, expression: Any) -> Any:
    return builder().as_of(moment, expression) if is_tracing() else expression


_SHIFTS = (Op.ShiftLeft, Op.ShiftRight)
_BITWISE = (Op.BitAnd, Op.BitOr, Op.BitXor, *_SHIFTS)
_NARROW = ("int8", "uint8", "int16", "uint16")


def _narrow_type(op: Any, left: Any, right: Any, operands: list[Any]) -> str | None:
    """The type of 8 or 16 bits that a result stands for: a literal does not widen the operand of a bitwise operator."""
    sides = zip((left, right), operands, strict=True)
    types = {side._stands_for or operand.type for side, operand in sides if isinstance(side, Expr)}
    if op not in _BITWISE or len(types) != 1 or (narrow := types.pop()) not in _NARROW:
        return None
    literal = right if isinstance(left, Expr) else left
    if isinstance(literal, Expr):
        return narrow
    limits = np.iinfo(narrow)
    highest = limits.bits - 1 if op in _SHIFTS and literal is right else limits.max
    return narrow if limits.min <= literal <= highest else None


def operated(op: Any, left: Any, right: Any) -> Expr:
    """The result of a binary operator on scalars."""
    operands = [node(left), node(right)]
    result = core.binary(op, *operands)
    return Expr(result)._standing_for(_narrow_type(op, left, right, operands) if result.type == "int32" else None)


def _operator(op: Any, *, swapped: bool = False) -> Callable[[Expr, Any], Any]:
    def method(self: Expr, other: Any) -> Any:
        if is_vector(other):
            return NotImplemented
        return operated(op, other, self) if swapped else operated(op, self, other)

    return method


class Expr:
    """A scalar that is computed when the kernel runs."""

    __array_ufunc__ = None  # NumPy's scalars leave the operation to this class
    _is_parameter = False
    _is_vector = False
    _stands_for: str | None = None  # A narrower type that this int32 wraps to, when it is named or reinterpreted.
    _as_vector: ClassVar[Callable[[Any, DType], Expr]]  # Given by _vectors, as is Buffer._vector_at.

    def __init__(self, expression: Any) -> None:
        self._expression = expression
        self._moment = _now() if expression.reads_memory else None

    def _node(self) -> Any:
        """The value as it was when Python computed it, whatever has been stored since."""
        return self._expression if self._moment is None else _as_of(self._moment, self._expression)

    def _standing_for(self, narrow: str | None) -> Expr:
        self._stands_for = narrow
        return self

    def _bound(self, name: str) -> Expr:
        """The value as it is now, under the user's name."""
        if narrow := self._stands_for:
            return converted(converted(self, narrow), "int32")._bound(name)._standing_for(narrow)
        expression = self._node()
        bound = builder().bind(name, expression)
        return self if type(self) is Expr and bound.same(expression) else Expr(bound)

    def _known(self) -> int | None:
        """The value, if it is an integer or a bool that tracing can tell."""
        expression = self._node()
        constant: int | None = expression.constant
        if constant is None and not expression.reads_memory:
            constant = expression.simplified().constant
        return constant % 2**64 if constant is not None and expression.type == "uint64" else constant

    @property
    def dtype(self) -> DType:
        """Its type."""
        return DType(self._expression.type)

    @property
    def name(self) -> str:
        """Its text, which for a dynamic size or a variable is the name."""
        return str(self)

    @property
    def value(self) -> int | float:
        """The Python number that a constant is."""
        real: float | None = self._node().real
        found = self._known() if real is None else real
        if found is None:
            raise _no_member(self, "value")
        return found

    def equal(self, other: Any) -> Any:
        """`self == other`."""
        return self == other

    def astype(self, dtype: Any) -> Expr:
        """T.cast to `dtype`."""
        return converted(self, dtype)

    __add__, __radd__ = _operator(Op.Add), _operator(Op.Add, swapped=True)
    __sub__, __rsub__ = _operator(Op.Subtract), _operator(Op.Subtract, swapped=True)
    __mul__, __rmul__ = _operator(Op.Multiply), _operator(Op.Multiply, swapped=True)
    __truediv__, __rtruediv__ = _operator(Op.Divide), _operator(Op.Divide, swapped=True)
    __floordiv__, __rfloordiv__ = _operator(Op.FloorDivide), _operator(Op.FloorDivide, swapped=True)
    __mod__, __rmod__ = _operator(Op.FloorModulo), _operator(Op.FloorModulo, swapped=True)
    __and__, __rand__ = _operator(Op.BitAnd), _operator(Op.BitAnd, swapped=True)
    __or__, __ror__ = _operator(Op.BitOr), _operator(Op.BitOr, swapped=True)
    __xor__, __rxor__ = _operator(Op.BitXor), _operator(Op.BitXor, swapped=True)
    __lshift__, __rlshift__ = _operator(Op.ShiftLeft), _operator(Op.ShiftLeft, swapped=True)
    __rshift__, __rrshift__ = _operator(Op.ShiftRight), _operator(Op.ShiftRight, swapped=True)
    __lt__, __gt__ = _operator(Op.Less), _operator(Op.Less, swapped=True)
    __le__, __ge__ = _operator(Op.LessEqual), _operator(Op.LessEqual, swapped=True)
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Any:
        if other is None or isinstance(other, str):
            return NotImplemented
        return Expr(core.binary(Op.Equal, self._node(), node(other)))

    def __ne__(self, other: object) -> Any:
        if other is None or isinstance(other, str):
            return NotImplemented
        return Expr(core.binary(Op.NotEqual, self._node(), node(other)))

    def __pow__(self, other: Any) -> Expr:
        return Expr(core.function("pow", [self._node(), node(other)]))

    def __rpow__(self, other: Any) -> Expr:
        return Expr(core.function("pow", [node(other), self._node()]))

    def __divmod__(self, other: Any) -> tuple[Expr, Expr]:
        return self // other, self % other

    def __neg__(self) -> Expr:
        return Expr(core.unary(Op.Negate, self._node()))

    def __pos__(self) -> Expr:
        return Expr(self._node())

    def __invert__(self) -> Expr:
        return Expr(core.unary(Op.BitNot, self._node()))._standing_for(self._stands_for)

    def __abs__(self) -> Expr:
        return Expr(core.function("abs", [self._node()]))

    def __bool__(self) -> bool:
        known = self._known()
        if known is None:
            raise error(
                f"Python cannot branch on {self!r}, which is known only at run time",
                "decorate the function with @T.macro, or use T.if_then_else, T.min and T.max",
            )
        return bool(known)

    def __index__(self) -> int:
        known = self._known()
        if known is None:
            raise error(
                f"Python needs a number here, but {self!r} is known only at run time",
                "a loop over a list or a tuple is unrolled, and gives Python values; T.cast converts at run time",
                kind=WrongType,
            )
        return known

    def __float__(self) -> float:
        real: float | None = self._node().real
        return float(self.__index__()) if real is None else real

    def __round__(self, digits: object = None) -> NoReturn:
        raise error(f"Python cannot round {self!r}, which is known only at run time", "write T.round", kind=WrongType)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            raise _no_member(self, name)

    def __getitem__(self, index: Any) -> Expr:
        raise error(f"the scalar {self!r} cannot be indexed")

    def __setitem__(self, index: Any, value: Any) -> None:
        raise error(f"the scalar {self!r} cannot be indexed", "T.alloc_var makes a scalar that can change")

    def __str__(self) -> str:
        return str(self._expression)

    def __repr__(self) -> str:
        return f"`{self}`"


class Range(NamedTuple):
    """The indices from `min` on, of which there are `extent`."""

    min: Any
    extent: Any


class _Place:
    """A buffer or a part of one."""

    def __init__(self, operand: Any, dtype: DType, as_indexed: Callable[[], Any] | None = None) -> None:
        self._written = operand
        self._dtype = dtype
        self._as_indexed = as_indexed

    @property
    def _operand(self) -> Any:
        """The place as it was when Python indexed it, whatever has been stored since to what the indices read."""
        return self._written if self._as_indexed is None else self._as_indexed()

    @property
    def dtype(self) -> DType:
        """The type of its elements."""
        return self._dtype

    @property
    def buffer(self) -> Buffer:
        """The whole buffer that it lies in."""
        return self if isinstance(self, Buffer) and self._written.is_whole else Buffer(self._written.whole, self._dtype)

    @property
    def indices(self) -> list[Any]:
        """Those of its first element, on each axis of `buffer`."""
        return [folded(start) for start in self._operand.starts[: len(self.buffer.shape)]]

    @property
    def region(self) -> list[Range]:
        """Its part of each axis of `buffer`."""
        return [Range(*axis) for axis in zip(self.indices, map(folded, self._operand.box), strict=False)]


class Point(_Place, Expr):
    """`buffer[i, j]`: an element's value, or the corner of a tile."""

    def __init__(self, operand: Any, dtype: DType, as_indexed: Callable[[], Any] | None = None) -> None:
        super().__init__(operand, dtype, as_indexed)
        self._moment = _now()

    def _node(self) -> Any:
        value = core.load(builder(), self._written)
        return value if self._moment is None else _as_of(self._moment, value)

    def __str__(self) -> str:
        return str(self._written)


class Variable(Point):
    """An element that assigning to a name stores to: a T.alloc_var, or a macro's T.Ref parameter."""

    def __init__(self, operand: Any, dtype: DType, *, named: bool) -> None:
        super().__init__(operand, dtype)
        self._moment = None  # naming it loads it
        self._block = current().blocks[-1]
        self._named = named  # from then on, binding it to a name takes a snapshot
        self._listed = False  # it was made for a container, whose shallow copies hold it too
        self._picked = False  # it is such a one, read from there as `m[0]`
        self._watchers: list[Callable[[], None]] = []  # called once, at the next store to it

    def __getitem__(self, index: Any) -> Expr:
        if isinstance(index, (tuple, slice)) or node(index).constant != 0:
            raise error(f"the variable {self!r} has only the index 0, not {shown(index)}")
        return Point(self._operand, self._dtype)

    def __setitem__(self, index: Any, value: Any) -> None:
        self[index]  # checks it
        store(self, value)

    def __iter__(self) -> NoReturn:
        raise error(f"the variable {self!r} is not a sequence")

    def __str__(self) -> str:
        return str(self._operand.name)


def _part_as_of(moment: Any, start: Any, stop: Any, is_slice: bool) -> tuple[Any, Any, bool]:
    """One axis of a subscript as it was at `moment`. A slice whose length reads no memory keeps that length."""
    first, last = (_as_of(moment, end) if end is not None and end.reads_memory else end for end in (start, stop))
    if start is not None and stop is not None and not first.same(start):
        length = core.binary(Op.Subtract, stop, start).simplified()
        last = last if length.reads_memory else core.binary(Op.Add, first, length)
    return first, last, is_slice


class Buffer(_Place):
    """A tensor, a tile, or a region of one. The lanes of a vector type are one more axis of the builder's buffer."""

    _vector_at: ClassVar[Callable[[Buffer, tuple[Any, ...]], Any]]

    @property
    def name(self) -> str:
        return str(self._written.name)

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(folded, self._operand.shape[: -1 if self.dtype.lanes > 1 else None]))

    @property
    def strides(self) -> tuple[Any, ...]:
        strides, lanes = tuple(map(folded, self._operand.strides)), self.dtype.lanes
        return strides if lanes == 1 else tuple(stride // lanes for stride in strides[:-1])

    def scope(self) -> str:
        """Where it lies: "global", "shared", "local.fragment" or "local"."""
        return ("global", "shared", "local.fragment", "local")[int(self._operand.scope)]

    @property
    def data(self) -> Storage:
        return Storage(self)

    def access_ptr(
        self,
        access_mask: str | int,
        ptr_type: str = "handle",
        content_lanes: int = 1,
        offset: Any = 0,
        extent: Any = None,
    ) -> Address:
        """T.access_ptr of the element that lies `offset` after its first."""
        return pointer(self, access_mask, offset)

    def _part(self, index: Any) -> tuple[Any, Any, bool]:
        if not isinstance(index, slice):
            if not isinstance(index, (Expr, int, float, np.number)):
                raise error(f"an index of `{self.name}` must be an integer or a slice, not {shown(index)}")
            return node(index), None, False
        if index.step is not None and node(index.step).constant != 1:
            raise error(f"a region of `{self.name}` cannot have a step", "gather the elements in a T.Parallel loop")
        return optional_node(index.start), optional_node(index.stop), True

    def _subscript(self, parts: list[tuple[Any, Any, bool]], moment: Any = None) -> Any:
        if moment is not None:
            parts = [_part_as_of(moment, *part) for part in parts]
        return self._operand.subscript(parts, current().builder if is_tracing() else None)

    def __getitem__(self, index: Any) -> Any:
        indices = tuple(index) if isinstance(index, (tuple, list)) else (index,)
        if self.dtype.lanes > 1 or any(map(is_vector, indices)):
            return Buffer._vector_at(self, indices)
        parts = [self._part(part) for part in indices]
        operand = self._subscript(parts)
        may_move = self._as_indexed or any(end is not None and end.reads_memory for part in parts for end in part[:2])
        as_indexed = functools.partial(self._subscript, parts, _now()) if may_move else None
        return (Point if operand.is_point else Buffer)(operand, self.dtype, as_indexed)

    def __setitem__(self, index: Any, value: Any) -> None:
        store(self[index], value)

    def _is_no_scalar(self, *_: object) -> NoReturn:
        raise error(f"{self!r} is not a scalar or a Python sequence", "work on its elements in a T.Parallel loop")

    def __len__(self) -> NoReturn:
        raise error(f"{self!r} has no len()", f"use {self.name}.shape[0]", kind=WrongType)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            raise _no_member(self, name)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, (int, float, np.number, Expr)):
            raise error(
                f"{self!r} cannot be compared with a number", "index it, or use None to mean that there is none"
            )
        return self is other

    __hash__ = object.__hash__
    __array_ufunc__ = None
    __bool__ = __iter__ = __neg__ = __lt__ = __le__ = __gt__ = __ge__ = __matmul__ = _is_no_scalar
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _is_no_scalar

    def __repr__(self) -> str:
        return f"the buffer `{self.name}`"


class Storage:
    """`buffer.data`, over which T.Tensor makes a view."""

    def __init__(self, buffer: Buffer) -> None:
        self._buffer = buffer


class Descriptor:
    """What describes a tensor to an instruction. It exists only while tracing."""


class Address:
    """A pointer, for a foreign function or an instruction. `maker` is the function that gave it."""

    def __init__(self, point: Any, maker: str, writes: bool = True) -> None:
        self._point = point
        self._maker = maker
        self._writes = writes

    def refusal(self) -> Exception:
        return unsupported(
            f"{self._maker} gives a pointer, which only T.call_extern and instructions take",
            "index the buffer, or use T.view and T.reinterpret",
        )

    def _is_no_scalar(self, *_: object) -> NoReturn:
        raise self.refusal()

    __add__ = __radd__ = __sub__ = __getitem__ = __index__ = _is_no_scalar


def operand(value: Any, operation: str) -> Any:
    """The builder's operand for a buffer, a region or a point."""
    if isinstance(value, (Buffer, Point)):
        return value._operand
    if isinstance(value, Address):
        raise value.refusal()
    hint = "a name bound to `A[i, j]` holds that element's value, not its place" if isinstance(value, Expr) else ""
    raise error(f"{operation} takes a buffer or a part of one, not {shown(value)}", hint)


def pointer(base: Any, access_type: Any, offset: Any, dropped_axes: int = 0) -> Address:
    """What T.access_ptr gives. The indices of the last `dropped_axes` count as 0."""
    if not isinstance(access_type, (str, int)) or access_type not in ("r", "w", "rw", 1, 2, 3):
        raise error(f"access_type must be 'r', 'w' or 'rw', not {shown(access_type)}")
    place = operand(base, "T.access_ptr")
    if dropped_axes or node(offset).constant != 0:
        place = core.moved_start(builder(), place, dropped_axes, node(offset))
    return Address(core.pinned(builder(), place), "T.access_ptr", writes=access_type not in ("r", 1))


def store(target: Any, value: Any) -> None:
    if is_vector(target) or is_vector(value):
        vector: Any = value if is_vector(value) else converted(value, target.dtype)
        vector._store_to(target)
    else:
        core.store(builder(), target._operand, node(value))
    while isinstance(target, Variable) and target._watchers:
        target._watchers.pop()()


def truth(value: Any) -> bool | Expr:
    """A Python bool if tracing can tell, else the condition."""
    if not isinstance(value, Expr):
        return bool(value)
    expression = value._node()
    return Expr(expression) if expression.constant is None else bool(expression.constant)
