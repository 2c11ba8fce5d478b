"""Registers a kernel as an operator of PyTorch's."""

from __future__ import annotations

import importlib
from typing import Any

from tegula._core import Error, UnsupportedError
from tegula.interop._outputs import torch_dtype
from tegula.interop._symbolic import Parameter, parameters_of, read_symbols
from tegula.jit.kernel import JITKernel


def custom_op(name: str, kernel: JITKernel, backward: JITKernel | None = None) -> Any:
    """Registers a kernel with `torch.library`, so that it works under `torch.compile` and autograd.

    Args:
        name: "namespace::name". The operator is also `torch.ops.namespace.name`.
        kernel: The operator takes its arguments, and returns the outputs that it allocates: several as a tuple.
        backward: A kernel whose parameters are matched by name. It may take any parameter `X` of `kernel`, and the
            gradient `dY` of any output `Y`. It allocates the gradient `dX` of each input `X` that has one.

    Returns:
        What `torch.library.custom_op` returns.
    """
    try:
        torch = importlib.import_module("torch")
    except ImportError as error:
        raise UnsupportedError(f"custom_op needs PyTorch: {error}") from None
    if not hasattr(torch.library, "custom_op"):
        raise UnsupportedError(f"custom_op needs PyTorch 2.4 or later, but this is {torch.__version__}")
    parts = name.split("::") if isinstance(name, str) else []
    if len(parts) != 2 or not all(part.isascii() and part.isidentifier() for part in parts):
        raise Error(f"an operator's name must be like 'namespace::name', but got {name!r}")
    forward = _Operator(torch, kernel)
    if backward is None:
        return forward.register(name)
    gradients = _Gradients(name, forward, _Operator(torch, backward))
    operator = forward.register(name)
    operator.register_autograd(gradients.backward, setup_context=gradients.remember)
    return operator


class _Operator:
    """A kernel in PyTorch's terms."""

    def __init__(self, torch: Any, kernel: JITKernel) -> None:
        if not isinstance(kernel, JITKernel):
            raise Error(
                f"custom_op takes compiled kernels, but got {kernel!r}"
                "\n  hint: use tegula.compile(program), or the compile() of a function under tegula.jit"
            )
        self.torch, self.kernel = torch, kernel
        parameters = parameters_of(kernel._kernel)
        self.inputs = [parameter for index, parameter in enumerate(parameters) if index not in kernel.out_idx]
        self.outputs = [parameters[index] for index in kernel.out_idx]
        self._dense = [bool(parameter.shape) and parameter.is_dense() for parameter in self.inputs]

    def register(self, name: str) -> Any:
        # The schema is parsed, so a name that its grammar might not take is replaced.
        names = [one.name for one in self.inputs]
        if not all(one.isascii() and one.isidentifier() for one in names) or len(set(names)) < len(names):
            names = [f"argument{index}" for index in range(len(names))]
        typed = ", ".join(f"{_schema_type(one, index)} {names[index]}" for index, one in enumerate(self.inputs))
        results = "Tensor" if len(self.outputs) == 1 else f"({', '.join('Tensor' for _ in self.outputs)})"
        written = [names[index] for index, one in enumerate(self.inputs) if one.written]
        operator = self.torch.library.custom_op(name, self._run, mutates_args=written, schema=f"({typed}) -> {results}")
        operator.register_fake(self._fake)
        return operator

    def _laid_out(self, arguments: tuple[Any, ...]) -> list[Any]:
        """Autograd and the compiler choose strides for themselves, so a tensor that must be dense is made so."""
        return [
            argument.contiguous() if dense else argument for argument, dense in zip(arguments, self._dense, strict=True)
        ]

    def _run(self, *given: Any) -> Any:
        # PyTorch hides the tangents from an operator, and takes those of its results to be zero.
        if self.torch.autograd.forward_ad._current_level >= 0:
            raise UnsupportedError("a custom_op cannot run while forward-mode derivatives are taken")
        arguments = self._laid_out(given)
        results = self.kernel(*arguments)
        for parameter, original, used in zip(self.inputs, given, arguments, strict=True):
            if parameter.written and used is not original:
                original.copy_(used)
        return tuple(results) if len(self.outputs) > 1 else results

    def _fake(self, *given: Any) -> Any:
        values = read_symbols(self.inputs, self._laid_out(given))
        devices = (argument.device for argument, one in zip(given, self.inputs, strict=True) if one.shape)
        device = next(devices, self.kernel._kernel.device)
        results = tuple(
            self.torch.empty_strided(*one.geometry(values), dtype=torch_dtype(self.torch, one.dtype), device=device)
            for one in self.outputs
        )
        return results[0] if len(results) == 1 else results or None


def _schema_type(parameter: Parameter, index: int) -> str:
    if parameter.shape:
        return f"Tensor(a{index}!)" if parameter.written else "Tensor"
    return "bool" if parameter.dtype == "bool" else "float" if "float" in parameter.dtype else "SymInt"


class _Gradients:
    """Feeds a backward kernel, by the names of its parameters."""

    def __init__(self, name: str, forward: _Operator, backward: _Operator) -> None:
        for parameter in forward.inputs + backward.inputs:
            if parameter.written:
                raise Error(
                    f"autograd cannot follow a kernel that writes `{parameter.name}` in place"
                    "\n  hint: let the kernel allocate it, with out_idx or T.empty"
                )
        self._name = name
        self._inputs, self._outputs, self._takes, self._gives = (
            [one.name for one in group]
            for group in (forward.inputs, forward.outputs, backward.inputs, backward.outputs)
        )
        offered = [*self._inputs, *self._outputs, *(f"d{output}" for output in self._outputs)]
        wanted = [f"d{one.name}" for one in forward.inputs if one.shape]
        if len(set(offered)) < len(offered):
            raise Error(f"the backward kernel is fed by name, so these must all differ: {', '.join(offered)}")
        for verb, found, allowed in (("take", self._takes, offered), ("allocate", self._gives, wanted)):
            if not found or not set(found) <= set(allowed):
                raise Error(f"the backward kernel must {verb} some of {', '.join(allowed)}, but has {found}")
        self._operator = backward.register(f"{name}_backward")

    def _listed(self, results: Any) -> tuple[Any, ...]:
        return results if isinstance(results, tuple) else (results,)

    def remember(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        values = dict(zip(self._inputs + self._outputs, inputs + self._listed(output), strict=True))
        kept = {name: values[name] for name in self._takes if name in values}
        ctx.tensors = [name for name, value in kept.items() if hasattr(value, "requires_grad")]
        ctx.save_for_backward(*map(kept.pop, ctx.tensors))
        ctx.scalars = kept
        ctx.mark_non_differentiable(*(values[name] for name in self._outputs if f"d{name}" not in self._takes))

    def backward(self, ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        for name, is_needed in zip(self._inputs, ctx.needs_input_grad, strict=True):
            if is_needed and f"d{name}" not in self._gives:
                raise Error(f"{self._name}: `{name}` requires a gradient, but the backward kernel gives no `d{name}`")
        values = ctx.scalars | dict(zip(ctx.tensors, ctx.saved_tensors, strict=True))
        values |= {f"d{name}": gradient for name, gradient in zip(self._outputs, gradients, strict=True)}
        results = dict(zip(self._gives, self._listed(self._operator(*map(values.get, self._takes))), strict=True))
        return tuple(results.get(f"d{name}") for name in self._inputs)
