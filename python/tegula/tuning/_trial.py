"""Runs a kernel, or a reference for it, without changing the arguments."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tegula import _core
from tegula._core import Error
from tegula.interop import _arrays
from tegula.interop._arrays import TensorSupplyType
from tegula.interop._symbolic import parameters_of
from tegula.language import PrimFunc
from tegula.language._dtype import DType
from tegula.language._parameters import KernelParam
from tegula.tuning._timing import Plan

Results = dict[int, Any]  # By the parameter's position.
_TABLE_TYPES = ("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64")
_LARGEST_TABLE = 1 << 20


class Parameter(NamedTuple):
    """One of a kernel's parameters. It has no shape or strides if it is a scalar, or if any of them is dynamic."""

    name: str
    dtype: DType
    written: bool
    shape: list[int] | None
    strides: list[int] | None


def _takes(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # It is built in, and does not say.
        pass
    return True


class Runner:
    """A kernel's side of a trial. `inputs` are always the arguments of an ordinary call."""

    def __init__(self, kernel: _core.Kernel) -> None:
        self.kernel = kernel
        self.parameters = [Parameter(facts[0], DType(facts[1]), *facts[2:]) for facts in self.kernel.parameters]
        self.outputs = kernel.outputs
        self.passed = [index for index in range(len(self.parameters)) if index not in self.outputs]

    def with_sizes(self, described: Sequence[KernelParam], sizes: Mapping[str, int]) -> Runner:
        """A runner whose parameters have these values for their dynamic sizes, by name."""
        parameters = parameters_of(self.kernel)
        symbols = {
            str(extent): symbol
            for parameter, named in zip(parameters, described, strict=True)
            for formula, extent in zip(parameter.shape, named.shape, strict=True)
            for symbol in (formula.symbols if len(formula.steps) == 1 else ())
        }
        for name in sizes.keys() - symbols.keys():
            raise Error(f"no parameter has an extent that is the dynamic size `{name}`")
        values = {symbols[name]: size for name, size in sizes.items()}
        result = Runner(self.kernel)
        for index, parameter in enumerate(parameters):
            if parameter.shape and all(each.symbols <= values.keys() for each in parameter.shape + parameter.strides):
                dtype = DType("uint8" if parameter.packed else parameter.dtype)
                result.parameters[index] = Parameter(
                    parameter.name, dtype, parameter.written, *parameter.geometry(values)
                )
        return result

    def make_inputs(self, kind: TensorSupplyType, way_out: str) -> list[Any]:
        inputs = []
        for index in self.passed:
            name, dtype, _, shape, strides = self.parameters[index]
            if shape is None or strides is None:
                raise Error(
                    f"no input can be made for `{name}`, which is a scalar or has a dynamic size\n  hint: {way_out}"
                )
            inputs.append(_arrays.make(kind, shape, strides, dtype, self.kernel.device, stream=index))
        return inputs

    def written(self, inputs: Sequence[Any]) -> Results:
        """The inputs that the kernel may change."""
        pairs = zip(self.passed, inputs, strict=False)
        return {index: value for index, value in pairs if self.parameters[index].written and _arrays.is_array(value)}

    def with_whole_numbers(self, inputs: Sequence[Any]) -> list[Any]:
        """The inputs, with small whole numbers for the floats. A sum may need its output to start as it is."""
        given = dict(zip(self.passed, inputs, strict=False))
        floats = {index for index, value in given.items() if _arrays.is_float(value)}
        kept = {index for index, value in self.written(inputs).items() if _arrays.is_finite(value)}
        varied = floats - kept or floats
        return [
            _arrays.randomised(value, index, TensorSupplyType.Integer) if index in varied else value
            for index, value in given.items()
        ]

    def arguments(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """One for each parameter: copies of what the kernel may change, and poisoned outputs."""
        made = self.kernel.outputs_for(tuple(inputs))
        outputs = [made] if len(self.outputs) == 1 else made or []
        values = dict(zip(self.passed, inputs, strict=True))
        values.update({index: _arrays.copy(value) for index, value in self.written(inputs).items()})
        values.update(zip(self.outputs, map(_arrays.poison, outputs), strict=True))
        return tuple(values[index] for index in range(len(values)))

    def run(self, inputs: Sequence[Any]) -> Results:
        """The outputs, then what became of the inputs that the kernel writes."""
        arguments = self.arguments(inputs)
        self.kernel.time_each(arguments, 0)
        return {index: arguments[index] for index in [*self.outputs, *self.written(inputs)]}

    def expected(self, reference: Callable[..., Any], inputs: Sequence[Any]) -> Results:
        """What `reference` returns for the first results of `run`, or what it writes in place if it returns None."""
        copies = [_arrays.copy(value) for value in inputs]
        returned = reference(*self.reference_arguments(reference, copies))
        if returned is None and not self.outputs:
            return self.written(copies)
        values = list(returned) if isinstance(returned, (list, tuple)) else [returned]
        order = [*self.outputs, *self.written(inputs)]
        if len(values) not in (len(self.outputs), len(order)) or all(value is None for value in values):
            names = ", ".join(f"`{self.parameters[index].name}`" for index in self.outputs or order)
            found = sum(value is not None for value in values)
            raise Error(f"the reference must return a value for each of {names}, but returned {found}")
        return {index: _arrays.adopted(value) for index, value in zip(order, values, strict=False) if value is not None}

    def reference_arguments(self, reference: Callable[..., Any], inputs: Sequence[Any]) -> list[Any]:
        """The inputs, less those that the kernel writes if `reference` does not take so many."""
        left_out = {} if _takes(reference, len(inputs)) else self.written(inputs)
        return [value for index, value in zip(self.passed, inputs, strict=False) if index not in left_out]

    def count_work(self, program: PrimFunc, inputs: Sequence[Any]) -> _core.Work:
        """That of a call. Small integer tensors that it only reads may hold the lengths of its loops."""
        tables = {
            self.parameters[index].name: list(map(int, value.reshape(-1).tolist()))
            for index, value in zip(self.passed, inputs, strict=True)
            if _arrays.is_array(value) and not self.parameters[index].written
            if program.params[index].dtype in _TABLE_TYPES and math.prod(value.shape) <= _LARGEST_TABLE
        }
        return _core.count_work(program.program, self.kernel.symbols(self.arguments(inputs)), tables)

    def compare(self, actual: Results, expected: Results, tolerance: _arrays.Tolerance) -> None:
        for index, value in expected.items():
            tolerance.check(self.parameters[index].name, actual[index], value)

    def time(self, inputs: Sequence[Any], plan: Plan) -> Any:
        arguments = self.arguments(inputs)
        device = gpu_of(arguments)
        if plan.backend != "event" and device is not None:
            return plan.on_torch_gpu(lambda: self.kernel.time_each(arguments, 0), device)
        return plan.measure(lambda count: self.kernel.time_each(arguments, count), self.kernel.device != "cpu")

    def time_function(self, function: Callable[..., Any], inputs: Sequence[Any], plan: Plan) -> Any:
        copies = self.reference_arguments(function, [_arrays.copy(value) for value in inputs])
        device = gpu_of(copies)
        if device is None:
            return plan.on_host(lambda: function(*copies))
        return plan.on_torch_gpu(lambda: function(*copies), device)


def check_by_hand(check: Callable[..., Any], actual: Results, expected: Results) -> None:
    verdict = check([actual[index] for index in expected], list(expected.values()))
    if verdict is not None and not verdict:
        raise AssertionError(f"manual_check_prog returned {verdict}")


def gpu_of(values: Sequence[Any]) -> int | None:
    """The index of the GPU that PyTorch's tensors among the values are on."""
    return next((value.device.index for value in values if _arrays.is_torch(value) and value.is_cuda), None)
