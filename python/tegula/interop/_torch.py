"""Keeps autograd and PyTorch's tracers from leaving a kernel out in silence. The first call on a tensor imports it."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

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
_MOST_REUSES = 16
"""Of a buffer, after which it forgets an input."""
_MOST_INHERITED = 64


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


class _Edge(NamedTuple):
    """Leads to an origin, which is a leaf or a node, without holding the tensor that it came from."""

    stub: Any
    """An empty tensor whose graph has the origin."""
    reuses: int
    """The most times that a buffer has been written again on a path through here."""


class _Stub(torch.autograd.Function):  # type: ignore[misc]
    """No backward pass reaches it, since it is always behind a `KernelOutput`."""

    @staticmethod
    def forward(_ctx: Any, *_sources: Any) -> Any:
        return torch.empty(0, device="cpu")


class KernelOutput(torch.autograd.Function):  # type: ignore[misc]
    """Stands for a kernel in the graph of one of its results. Its edges make `torch.autograd.grad` reach it."""

    @staticmethod
    def forward(ctx: Any, result: Any, kernel: str, edges: dict[Any, _Edge], *_sources: Any) -> Any:
        ctx.kernel, ctx.kernel_edges = kernel, edges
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


def _edges_of(origin: Any) -> dict[Any, _Edge]:
    """Empty unless it is a `KernelOutput`."""
    return getattr(origin, "kernel_edges", {})


def _inherited(read: Iterable[Any], replaced: Iterable[Any]) -> dict[Any, _Edge]:
    """The latest edges of the nodes that a call replaces, and those that leave the kernels whose results it reads."""
    pairs = [pair for node in read for pair in _edges_of(node).items() if not _edges_of(pair[0])]
    for node in replaced:
        pairs += [(origin, _Edge(stub, reuses + 1)) for origin, (stub, reuses) in _edges_of(node).items()]
    edges: dict[Any, _Edge] = {}
    for origin, edge in sorted(pairs, key=lambda pair: pair[1].reuses):
        if edge.reuses <= _MOST_REUSES and len(edges) < _MOST_INHERITED:
            edges.setdefault(origin, edge)
    return edges


def block_gradients(kernel: str, arguments: Sequence[Any], written: Sequence[Any], allocated: Any) -> None:
    """Gives each result a backward that raises, since its gradient would otherwise be dropped.

    A buffer's new node replaces the one from an earlier kernel, so that a loop does not lengthen its graph for ever.
    """
    replaced = {one.grad_fn for one in map(_whole, written) if _edges_of(one.grad_fn)}
    updated = {one for one in map(_whole, written) if one.requires_grad and one.is_leaf}
    sources = [one for one in arguments if isinstance(one, Tensor) and one.requires_grad]
    sources = [one for one in sources if _whole(one).grad_fn not in replaced]
    read: dict[Any, list[Any]] = {}
    for source in sources:
        read.setdefault(_whole(source).grad_fn or _whole(source), []).append(source)
    edges: dict[Any, _Edge] = {}
    for origin, views in read.items():
        reuses = max((edge.reuses for edge in _edges_of(origin).values()), default=0)
        edges[origin] = _Edge(_Stub.apply(*views), reuses)
    edges |= {origin: edge for origin, edge in _inherited(read, replaced).items() if origin not in edges}
    if not edges:  # All its inputs are forgotten, but its results must still raise.
        edges[None] = _Edge(torch.empty(0, device="cpu", requires_grad=True), 0)
    is_update = all(origin in updated or origin is None or _edges_of(origin) for origin in edges)
    results = [
        _whole(result)
        for result in [*written, *(allocated if isinstance(allocated, list) else [allocated])]
        if isinstance(result, Tensor) and result.is_floating_point() and not result.is_inference()
    ]
    for result in dict.fromkeys(results):
        if result in updated:
            # What an optimiser updates stays a leaf. Any other is an output that was made to require a gradient.
            if isinstance(result, Parameter) or is_update:
                continue
            result.requires_grad_(False)
        if known := _edges_of(result.grad_fn):
            if edges.keys() <= known.keys() and all(known[origin].reuses <= edges[origin].reuses for origin in read):
                continue
            result.detach_()
        KernelOutput.apply(result, kernel, edges, *(edge.stub for edge in edges.values()))
