"""Importing this registers the operations as `torch.ops.tegula.*`."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from tegula.ops import _calls

torch: Any = importlib.import_module("torch")


def _attention(q: Any, k: Any, v: Any, causal: bool, scale: float | None, _target: str | None) -> Any:
    length, kv_length = q.shape[2], k.shape[2]
    # PyTorch's own causal mask puts the queries first, which is the same only if there are as many keys.
    mask = None
    if causal and length != kv_length:
        mask = q.new_ones((length, kv_length), dtype=torch.bool).tril(kv_length - length)
    return torch.nn.functional.scaled_dot_product_attention(
        q, k, v, mask, is_causal=causal and mask is None, scale=scale, enable_gqa=bool(q.shape[1] != k.shape[1])
    )


def _rms_norm(x: Any, weight: Any, eps: float, _target: str | None) -> Any:
    return torch.nn.functional.rms_norm(x.float(), weight.shape, weight.float(), eps).to(x.dtype)


def _recomputed(function: Callable[..., Any]) -> Callable[..., Any]:
    """The gradients that autograd finds for an equal function."""

    def gradients(gradient: Any, tensors: list[Any], options: list[Any], needed: list[bool]) -> Any:
        return torch.func.vjp(lambda *inputs: function(*inputs, *options), *tensors)[1](gradient)

    return gradients


def _matmul_gradients(gradient: Any, tensors: list[Any], options: list[Any], needed: list[bool]) -> Any:
    a, b = tensors
    if b.ndim <= 2:
        a, b = a.reshape(a.shape[:-1].numel(), a.shape[-1]), b if b.ndim == 2 else b[:, None]
        gradient = gradient.reshape(a.shape[0], b.shape[1])
    elif a.ndim == 1:
        a, gradient = a[None], gradient.unsqueeze(-2)

    def product(left: Any, right: Any, like: Any, given: Any) -> Any:
        return torch.ops.tegula.matmul(left, right, *options).sum_to_size(like.shape).reshape(given.shape)

    return (
        product(gradient, b.mT, a, tensors[0]) if needed[0] else None,
        product(a.mT, gradient, b, tensors[1]) if needed[1] else None,
    )


def _register(name: str, tensors: str, options: str, fake: Callable[..., Any], gradients: Callable[..., Any]) -> None:
    count = len(tensors.split())
    schema = f"({''.join(f'Tensor {tensor}, ' for tensor in tensors.split())}{options}str? target) -> Tensor"
    operator = torch.library.custom_op(f"tegula::{name}", getattr(_calls, name), mutates_args=(), schema=schema)
    operator.register_fake(fake)

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs[:count])
        ctx.options = inputs[count:]

    def backward(ctx: Any, gradient: Any) -> Any:
        return *gradients(gradient, ctx.saved_tensors, ctx.options, ctx.needs_input_grad), *(None for _ in ctx.options)

    operator.register_autograd(backward, setup_context=remember)


def _like_first(x: Any, *_: Any) -> Any:
    return x.new_empty(x.shape)


_register("matmul", "a b", "", lambda a, b, _: _like_first(a @ b), _matmul_gradients)
_register("attention", "q k v", "bool causal, float? scale, ", _like_first, _recomputed(_attention))
_register("rms_norm", "x weight", "float eps, ", _like_first, _recomputed(_rms_norm))
_register("softmax", "x", "", _like_first, _recomputed(lambda x, _: x.softmax(-1)))
