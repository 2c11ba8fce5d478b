"""Ready-made kernels: the tile programs of `tegula.ops.programs`, with tiles chosen for the shapes and the device.

Each takes arrays of float16, bfloat16 or float32, sums in float32, and returns a new dense array. It runs on `target`,
else on $TEGULA_TARGET, else where the arrays are. On PyTorch's tensors it works under autograd and `torch.compile`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from tegula._core import Error
from tegula.ops import _formulas
from tegula.ops._dispatch import autocast, run
from tegula.ops._product_calls import pack_int4
from tegula.ops._views import records_gradients

__all__ = [
    "attention",
    "cross_entropy",
    "grouped_matmul",
    "int4_matmul",
    "latent_attention",
    "matmul",
    "pack_int4",
    "paged_attention",
    "rms_norm",
    "scaled_matmul",
    "softmax",
    "use_in_transformers",
]


def matmul(a: Any, b: Any, *, target: str | None = None) -> Any:
    """`a @ b`, with NumPy's rules for batches and vectors. A transposed operand, as in `x @ w.T`, is not copied."""
    return run("matmul", autocast(a, b), (target,))


def scaled_matmul(
    a: Any, b: Any, a_scales: Any, b_scales: Any, *, out_dtype: Any = "bfloat16", target: str | None = None
) -> Any:
    """`a @ b` for float8 matrices with float32 scales, as `torch._scaled_mm` with blocks of 128.

    `a_scales[m, k // 128]` multiplies `a[m, k]`, and `b_scales[k // 128, n // 128]` multiplies `b[k, n]`.
    """
    return run("scaled_matmul", (a, b, a_scales, b_scales), (str(out_dtype).removeprefix("torch."), target))


def grouped_matmul(a: Any, b: Any, ends: Any, *, target: str | None = None) -> Any:
    """Multiplies the rows of `a` from `ends[g - 1]` up to `ends[g]` by `b[g]`. Rows after the last group give zeros."""
    return run("grouped_matmul", (*autocast(a, b), ends), (target,))


def int4_matmul(a: Any, packed: Any, scales: Any, zeros: Any = None, *, target: str | None = None) -> Any:
    """`a @ w.T`, where `w[n, k]` is `(levels[n, k] - zeros[k // group, n]) * scales[k // group, n]`.

    `packed` is `pack_int4(levels)`. Without `zeros`, each is 8.
    """
    return run("int4_matmul", (a, packed, scales, zeros), (target,))


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    offsets: Any = None,
    kv_offsets: Any = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    return_lse: bool = False,
    target: str | None = None,
) -> Any:
    """`softmax(scale * q @ k.T) @ v`, for each head. A query that sees no key gives zeros.

    Args:
        q: Of shape (batch, heads, length, dim).
        k: Of shape (batch, kv_heads, kv_length, dim). Each run of `heads // kv_heads` query heads shares one of these.
        v: Of the shape of `k`.
        causal: Whether the queries are the last `length` positions, and see no key after their own.
        scale: A positive number. The default is `dim ** -0.5`.
        window: A query sees only the keys that are fewer than this many positions from it.
        offsets: For sequences that are packed end to end, where each starts in `q`, and then where the last ends.
        kv_offsets: The same for `k`. The default is `offsets`.
        score_mod: Gives a new score for `(score, batch, head, query, key)`, as in FlexAttention.
        mask_mod: Says for `(batch, head, query, key)` whether the key is seen.
        return_lse: Whether to return also each query's log-sum-exp, in float32.
        target: As for `tegula.compile`.
    """
    arrays, factor = autocast(q, k, v), _positive("scale", scale)
    is_plain = window is None and offsets is None and kv_offsets is None and score_mod is None and mask_mod is None
    if is_plain and not return_lse and not records_gradients(arrays):
        return run("attention", arrays, (bool(causal), factor, target))
    if offsets is not None and kv_offsets is None and getattr(q, "shape", ())[2:3] != getattr(k, "shape", ())[2:3]:
        raise Error("attention() needs `kv_offsets` too, unless there are as many keys as queries")
    score, mask, tables = _formulas.trace(score_mod, mask_mod)
    arrays = *arrays, offsets, offsets if kv_offsets is None else kv_offsets, *tables
    options = bool(causal), factor, _count("window", window), score, mask, target
    out, lse, _ = run("masked_attention", arrays, options)
    return (out, lse) if return_lse else out


def paged_attention(
    q: Any,
    k_pages: Any,
    v_pages: Any,
    page_table: Any,
    lengths: Any,
    *,
    scale: float | None = None,
    window: int | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    return_lse: bool = False,
    target: str | None = None,
) -> Any:
    """Causal attention from the last few positions of each sequence to a paged cache, which holds their keys too.

    Args:
        q: Of shape (batch, heads, length, dim).
        k_pages: Of shape (pages, page_size, kv_heads, dim), in the dtype of `q` or in float8.
        v_pages: Like `k_pages`.
        page_table: Of shape (batch, most_pages): each sequence's pages in order.
        lengths: How many keys each sequence has.
        scale: As for `attention`.
        window: As for `attention`.
        k_scale: Multiplies the keys, as a float8 cache needs.
        v_scale: Multiplies the values.
        return_lse: As for `attention`.
        target: As for `tegula.compile`.
    """
    factors = _positive("scale", scale), _number("k_scale", k_scale), _number("v_scale", v_scale)
    options = *factors, _count("window", window), None, target
    out, lse = run("paged_attention", (q, k_pages, v_pages, page_table, lengths), options)
    return (out, lse) if return_lse else out


def latent_attention(
    q: Any,
    pages: Any,
    page_table: Any,
    lengths: Any,
    value_dim: int,
    *,
    scale: float | None = None,
    return_lse: bool = False,
    target: str | None = None,
) -> Any:
    """`paged_attention` whose values are the first `value_dim` columns of its keys, as in DeepSeek's MLA."""
    options = _positive("scale", scale), 1.0, 1.0, None, _count("value_dim", value_dim or 0), target
    out, lse = run("paged_attention", (q, pages, None, page_table, lengths), options)
    return (out, lse) if return_lse else out


def rms_norm(x: Any, weight: Any, eps: float = 1e-6, *, residual: Any = None, target: str | None = None) -> Any:
    """`x / sqrt(mean(x * x) + eps) * weight`, over the last axis. The result has the dtype of `x`.

    With a `residual`, it normalises `x + residual`, and returns that sum as well.
    """
    if residual is None:
        return run("rms_norm", autocast(x, weight, widens=True), (_number("eps", eps), target))
    return tuple(run("add_rms_norm", autocast(x, weight, residual, widens=True), (_number("eps", eps), target)))


def softmax(x: Any, *, target: str | None = None) -> Any:
    """`exp(x) / sum(exp(x))`, over the last axis."""
    return run("softmax", autocast(x, widens=True), (target,))


def cross_entropy(
    logits: Any, labels: Any, *, ignore_index: int = -100, reduction: str = "mean", target: str | None = None
) -> Any:
    """PyTorch's `cross_entropy` for class indices, with the classes on the last axis. The result is float32."""
    if reduction not in ("mean", "sum", "none"):
        raise Error(f"`reduction` must be 'mean', 'sum' or 'none', but got {reduction!r}")
    return run("cross_entropy", (logits, labels), (_integer("ignore_index", ignore_index), reduction, target))[0]


def use_in_transformers() -> str:
    """Registers `attention` with Hugging Face's transformers, and gives its name for `attn_implementation`."""
    from tegula.ops._transformers import register

    return register()


def _number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise Error(f"`{name}` must be a number, but got {value!r}") from None


def _positive(name: str, value: Any) -> float | None:
    if value is not None and not 0 < (value := _number(name, value)) < math.inf:
        raise Error(f"`{name}` must be a positive number, but got {value!r}")
    return value  # type: ignore[no-any-return]


def _integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise Error(f"`{name}` must be an integer, but got {value!r}") from None


def _count(name: str, value: Any) -> int | None:
    if value is not None and _integer(name, value) < 1:
        raise Error(f"`{name}` must be at least 1, but got {value!r}")
    return None if value is None else min(_integer(name, value), 1 << 30)
