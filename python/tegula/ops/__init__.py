"""Ready-made kernels: the examples' tile programs, with tiles chosen for the shapes and the device.

Each takes arrays of float16, bfloat16 or float32, sums in float32, and returns a new dense array. It runs on `target`,
else on $TEGULA_TARGET, else where the arrays are. On PyTorch's tensors it works under autograd and `torch.compile`.
"""

from __future__ import annotations

import sys
from typing import Any

from tegula.ops import _calls

__all__ = ["attention", "matmul", "rms_norm", "softmax"]


def matmul(a: Any, b: Any, *, target: str | None = None) -> Any:
    """`a @ b`, with NumPy's rules for batches and vectors. A transposed operand, as in `x @ w.T`, is not copied."""
    return _runner(a, b).matmul(a, b, target)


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
    return _runner(q, k, v).attention(q, k, v, bool(causal), None if scale is None else float(scale), target)


def rms_norm(x: Any, weight: Any, eps: float = 1e-6, *, target: str | None = None) -> Any:
    """`x / sqrt(mean(x * x) + eps) * weight`, over the last axis. The result has the dtype of `x`."""
    return _runner(x, weight).rms_norm(x, weight, float(eps), target)


def softmax(x: Any, *, target: str | None = None) -> Any:
    """`exp(x) / sum(exp(x))`, over the last axis."""
    return _runner(x).softmax(x, target)


def _runner(*arrays: Any) -> Any:
    """PyTorch's operators if it must see the call, else the kernels directly, which costs the host less."""
    torch: Any = sys.modules.get("torch")
    if torch is None:
        return _calls
    for array in arrays:
        if isinstance(array, torch.Tensor) and (
            torch.compiler.is_compiling()
            or (array.requires_grad and torch.is_grad_enabled())
            or type(array) not in (torch.Tensor, torch.nn.Parameter)
            or torch.jit.is_tracing()
        ):
            from tegula.ops import _operators  # noqa: F401 - torch.compile runs an import, and so the registration.

            return torch.ops.tegula
    return _calls
