"""Keeps autograd and PyTorch's tracers from leaving a kernel out in silence. The first call on a tensor imports it."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Sequence
from typing import Any

from tegula._core import Error, UnsupportedError
from tegula.interop._outputs import torch_dtype

torch: Any = importlib.import_module("torch")

# The extension uses these at each call.
Tensor, Parameter = torch.Tensor, torch.nn.Parameter
forward_ad = torch.autograd.forward_ad
dispatch_modes = torch._C._len_torch_dispatch_stack
has_function_mode = torch._C._is_torch_function_mode_enabled
without_function_modes = torch._C.DisableTorchFunction
is_tracing = torch._C._is_tracing
is_transforming = torch._C._are_functorch_transforms_active
is_grad_enabled = torch.is_grad_enabled
empty_strided = torch.empty_strided
empty_on_host = getattr(torch._C._dynamo.guards, "_empty_strided_cpu", None)  # Since PyTorch 2.3, like the next.
empty_on_gpu = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
current_gpu = getattr(torch._C, "_cuda_getDevice", None)  # A build for the host alone has none.
dtype_named = functools.cache(functools.partial(torch_dtype, torch))


def _increment_each(tensors: Sequence[Any]) -> None:
    for tensor in tensors:
        if not tensor.is_inference():
            torch._C._increment_version(tensor)


increment_versions = torch._C._increment_version if torch.__version__ >= (2, 5) else _increment_each

_HINT = "\n  hint: register the kernel with tegula.custom_op"


def check_unwatched(kernel: str, arguments: Sequence[Any]) -> None:
    """Raises if a graph that is being recorded, or a forward-mode derivative, would lack the kernel."""
    # An autograd.Function turns forward mode off for its body, and torch.jit.trace records it whole.
    is_in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    if is_tracing() and not is_in_function:
        raise Error(f"{kernel}(): torch.jit.trace cannot record a kernel{_HINT}")
    modes = map(torch._C._get_dispatch_stack_at, range(dispatch_modes()))
    if any(getattr(mode, "is_infra_mode", bool)() for mode in modes):
        raise Error(f"{kernel}(): make_fx and torch.export cannot record a kernel{_HINT}")
    if any(isinstance(one, Tensor) and forward_ad.unpack_dual(one).tangent is not None for one in arguments):
        raise UnsupportedError(f"{kernel}() has no forward-mode derivative, but an argument has a tangent")


class KernelOutput(torch.autograd.Function):  # type: ignore[misc]
    """Stands for a kernel in the graph of one of its results."""

    @staticmethod
    def forward(ctx: Any, result: Any, kernel: str, origins: set[Any], *_sources: Any) -> Any:
        ctx.kernel, ctx.origins = kernel, origins
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, *_gradients: Any) -> Any:
        raise Error(
            f"the backward pass reached a result of {ctx.kernel}(), and autograd cannot see inside a kernel"
            f"{_HINT} and a backward kernel, or detach() its inputs if it is meant as a constant"
        )


def _whole(tensor: Any) -> Any:
    return tensor if tensor._base is None else tensor._base


def _has_node(result: Any, origins: set[Any]) -> bool:
    """Whether a call with these origins has written it before, so that a loop need not lengthen its graph."""
    known = getattr(result.grad_fn, "origins", None)
    return known is not None and all(each in known or getattr(each, "origins", None) is known for each in origins)


def block_gradients(kernel: str, arguments: Sequence[Any], written: Sequence[Any], allocated: Any) -> None:
    """Gives each result a backward that raises, since its gradient would otherwise be dropped."""
    sources = [one for one in arguments if isinstance(one, Tensor) and one.requires_grad]
    origins = {one.grad_fn or one for one in map(_whole, sources)}
    updated = {one for one in map(_whole, written) if one.requires_grad and one.is_leaf}
    results = [
        _whole(result)
        for result in [*written, *(allocated if isinstance(allocated, list) else [allocated])]
        if isinstance(result, Tensor) and result.is_floating_point() and not result.is_inference()
    ]
    for result in results:
        if result in updated:
            # What an optimiser updates stays a leaf. Any other is an output that was made to require a gradient.
            if isinstance(result, Parameter) or origins <= updated:
                continue
            if result.is_leaf:
                result.requires_grad_(False)
        if not _has_node(result, origins):
            KernelOutput.apply(result, kernel, origins, *sources)
