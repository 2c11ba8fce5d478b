"""The parameters, outputs and compiled-in sizes of the function that is being traced."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from tegula.language._dtype import DType
from tegula.language._errors import core, error, shown
from tegula.language._memory import Tensor, TensorType, dynamic, split_names
from tegula.language._parameters import KernelParam
from tegula.language._trace import Signature, builder, current, next_name
from tegula.language._values import Buffer, Expr

__all__ = ["const", "empty"]

_PACKED = ("int4", "uint4", "float4_e2m1fn")


class Undeclared:
    """Stands for a run-time parameter until its annotation is reached."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *_: object) -> NoReturn:
        raise error(
            f"the parameter `{self._name}` is used before its annotation",
            f"write `{self._name}: T.Tensor(shape, dtype)` first; T.const gives sizes. A decorator can only pass it on",
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    __getitem__ = __setitem__ = __bool__ = __len__ = _refuse

    def __repr__(self) -> str:
        return f"the parameter `{self._name}`, which has no annotation yet"


@dataclass(frozen=True)
class SizeSource:
    """Where a T.const size is read from: an axis of a parameter's shape or strides."""

    parameter: str
    is_stride: bool
    axis: int
    packing: int = 1
    """The elements that each unit of the argument's size stands for."""


class SizesLocated(BaseException):
    """Ends a trace that ran with symbols for its T.const sizes, once each of them has a source."""

    def __init__(self, sources: dict[str, SizeSource]) -> None:
        self.sources = sources


def as_parameter_type(annotation: Any) -> TensorType | DType | None:
    """The type of a run-time parameter; None for an annotation that does not make one."""
    if isinstance(annotation, TensorType):
        return annotation
    return DType(annotation) if isinstance(annotation, str) else None


class Interface(Signature):
    def __init__(self, names: list[str], sizes: Mapping[str, int] | None) -> None:
        """`sizes` has the T.const sizes that are known; it is None in a T.prim_func."""
        self.names = names
        self.sizes = sizes
        self.used_sizes: set[str] = set()
        self.declared: list[str] = []
        self._added: list[str | Buffer] = []
        self.parameters: list[KernelParam] = []
        """In the order in which they were added."""
        self._unknown: dict[str, Expr] = {}
        self._sources: dict[str, SizeSource] = {}

    @property
    def is_locating_sizes(self) -> bool:
        return bool(self._unknown)

    def declare(self, value: Any, annotation: Any) -> Any:
        kind = DType(annotation) if annotation in (int, float, bool) else as_parameter_type(annotation)
        if not isinstance(value, Undeclared):
            return value
        name = value._name
        if kind is None:
            raise error(f"`{name}` must be annotated with T.Tensor(shape, dtype) or a dtype, not {shown(annotation)}")
        self.declared.append(name)
        self._added.append(name)
        if isinstance(kind, DType):
            self.parameters.append(KernelParam(name, kind, []))
            scalar = Expr(builder().scalar(name, kind._code))
            scalar._is_parameter = True
            return scalar
        self._locate_sizes(name, kind)
        tensor = kind.make(name)
        self._add_tensor(tensor)
        return tensor

    def _add_tensor(self, tensor: Buffer) -> None:
        core.add_parameter(builder(), tensor._operand)
        self.parameters.append(KernelParam(tensor.name, tensor.dtype, list(tensor.shape)))

    def _locate_sizes(self, parameter: str, kind: TensorType) -> None:
        for name, symbol in self._unknown.items():
            for is_stride, sizes in enumerate([kind.shape, kind.strides]):
                for axis, size in enumerate(sizes):
                    if size is symbol:
                        # An array of 4-bit elements counts bytes: along its last axis, and between its rows.
                        counts_bytes = kind.dtype in _PACKED and (axis == len(sizes) - 1) != is_stride
                        self._sources.setdefault(name, SizeSource(parameter, bool(is_stride), axis, 1 + counts_bytes))
        if self._unknown and len(self._sources) == len(self._unknown):
            raise SizesLocated(self._sources)

    def size(self, name: str) -> Any:
        if self.sizes is None:
            raise error("T.const belongs in a jit function that is itself the program, not in a T.prim_func")
        self.used_sizes.add(name)
        return self.sizes[name] if name in self.sizes else self._unknown.setdefault(name, dynamic(name))

    def reach_launch(self) -> None:
        for name in self._unknown.keys() - self._sources.keys():
            raise error(
                f"the T.const size `{name}` cannot be read from the arguments",
                "let it stand alone in the shape or strides of a tensor's annotation, before T.Kernel",
            )

    def add_output(self, tensor: Buffer) -> None:
        self._add_tensor(tensor)
        self._added.append(tensor)

    def finish(self, returned: Any, where: str) -> tuple[list[int], list[int] | None]:
        """The order of the program's parameters, and the places of its outputs."""
        self.reach_launch()
        outputs = [] if returned is None else list(returned) if isinstance(returned, (tuple, list)) else [returned]
        made = [entry for entry in self._added if isinstance(entry, Buffer)]
        for value in outputs:
            if not any(value is tensor for tensor in made):
                raise error(f"only tensors from T.empty can be returned, not {shown(value)}", where=where)
        for tensor in made:
            if outputs.count(tensor) != 1:
                raise error(f"the output `{tensor.name}` must be returned, once", where=where)
        inputs = [name for name in self.names if name in self.declared]
        order = [*map(self._added.index, inputs), *map(self._added.index, made)]
        return order, [len(inputs) + made.index(tensor) for tensor in outputs] or None


def _interface(operation: str) -> Interface:
    interface = current().signature
    if not isinstance(interface, Interface):
        raise error(f"{operation} belongs in a T.prim_func or a jit function")
    return interface


def const(name: str, dtype: Any = "int32") -> Any:
    """Sizes that are read from the arguments and then compiled in. Several names give a tuple."""
    DType(dtype)
    sizes = tuple(map(_interface("T.const").size, split_names(name, "T.const")))
    return sizes[0] if len(sizes) == 1 and "," not in name else sizes


def empty(*shape: Any, dtype: Any = "float32") -> Buffer:
    """An output: `T.empty((M, N), dtype)` or `T.empty(M, N, dtype=dtype)`."""
    interface = _interface("T.empty")
    if len(shape) > 1 and not isinstance(shape[-1], (int, Expr)) and not hasattr(shape[-1], "__index__"):
        shape, dtype = shape[:-1], shape[-1]
    tensor: Buffer = Tensor(shape[0] if len(shape) == 1 else shape, dtype).make(next_name("output"))
    interface.add_output(tensor)
    return tensor
