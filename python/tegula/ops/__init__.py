"""Ready-made kernels: the tile programs of `tegula.ops.programs`, with tiles chosen for the shapes and the device.

Each takes arrays of float16, bfloat16 or float32, sums in float32, and returns a new dense array. It runs on `target`,
else on $TEGULA_TARGET, else where the arrays are. On PyTorch's tensors it works under autograd and `torch.compile`.
"""

from __future__ import annotations

import sys
from typing import Any

from tegula._core import Error, UnsupportedError
from tegula.ops import _calls

__all__ = ["attention", "matmul", "rms_norm", "softmax"]


def matmul(a: Any, b: Any, *, target: str | None = None) -> Any:
    """`a @ b`, with NumPy's rules for batches and vectors. A transposed operand, as in `x @ w.T`, is not copied."""
    a, b = _autocast(a, b)
    return _runner(target, a, b).matmul(a, b, target)


def attention(
    q: Any, k: Any, v: Any, *, causal: bool = False, scale: float | None = None, target: str | None = None
) -> Any:
    """`softmax(scale * q @ k.T) @ v`, for each head.

    Args:
        q: Of shape (batch, heads, length, dim).
        k: Of shape (batch, kv_heads, kv_length, dim). Each run of `heads // kv_heads` query heads shares one of these.
        v: Of the shape of `k`.
        causal: Whether the queries are the last `length` positions, and see no key after their own.
        scale: A positive number. The default is `dim ** -0.5`.
        target: As for `tegula.compile`.
    """
    factor = None if scale is None else _number("scale", scale)
    q, k, v = _autocast(q, k, v)
    return _runner(target, q, k, v).attention(q, k, v, bool(causal), factor, target)


def rms_norm(x: Any, weight: Any, eps: float = 1e-6, *, target: str | None = None) -> Any:
    """`x / sqrt(mean(x * x) + eps) * weight`, over the last axis. The result has the dtype of `x`."""
    x, weight = _autocast(x, weight, widens=True)
    return _runner(target, x, weight).rms_norm(x, weight, _number("eps", eps), target)


def softmax(x: Any, *, target: str | None = None) -> Any:
    """`exp(x) / sum(exp(x))`, over the last axis."""
    (x,) = _autocast(x, widens=True)
    return _runner(target, x).softmax(x, target)


def _number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise Error(f"`{name}` must be a number, but got {value!r}") from None


def _autocast(*arrays: Any, widens: bool = False) -> tuple[Any, ...]:
    """Under `torch.autocast`, products take the narrow type, and on a GPU the operations on rows take float32."""
    torch: Any = sys.modules.get("torch")
    if torch is None or not torch._C._is_any_autocast_enabled():
        return arrays

    def cast(array: Any) -> Any:
        if not isinstance(array, torch.Tensor) or not array.is_floating_point() or array.dtype == torch.float64:
            return array
        kind = array.device.type
        if array.is_meta or not torch.is_autocast_enabled(kind) or (widens and kind == "cpu"):
            return array
        return array.to(torch.float32 if widens else torch.get_autocast_dtype(kind))

    return tuple(map(cast, arrays))


def _runner(target: object, *arrays: Any) -> Any:
    """PyTorch's operators if it must see the call, else the kernels directly, which costs the host less."""
    if target is not None and not isinstance(target, str):
        raise Error(f"target must be a string such as 'cpu' or 'cuda', but got {target!r}")
    torch: Any = sys.modules.get("torch")
    if torch is None:
        return _calls
    for array in arrays:
        if not isinstance(array, torch.Tensor):
            continue
        forward = torch.autograd.forward_ad  # PyTorch would drop a tangent in silence.
        if forward._current_level >= 0 and forward.unpack_dual(array).tangent is not None:
            raise UnsupportedError("tegula.ops has no forward-mode derivatives")
        if (
            torch.compiler.is_compiling()
            or (array.requires_grad and torch.is_grad_enabled())
            or type(array) not in (torch.Tensor, torch.nn.Parameter)
            or array.is_meta
            or torch.jit.is_tracing()
            or torch._C._len_torch_dispatch_stack()
            or torch._C._are_functorch_transforms_active()
        ):
            from tegula.ops import _operators  # noqa: F401 - torch.compile runs an import, and so the registration.

            return torch.ops.tegula
    return _calls
