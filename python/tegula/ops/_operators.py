"""Importing this registers the operations as `torch.ops.tegula.*`, for tracers, and as functions of autograd's.

The latter cost the host much less, and serve where nothing else watches.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from tegula._core import UnsupportedError
from tegula.ops._gradients import RULES, Rule
from tegula.ops._plans import CALLS
from tegula.ops.programs.masks import MOST_TABLES

torch: Any = importlib.import_module("torch")

FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""Each takes the options, and then the arrays."""


def _register(name: str, tensors: str, options: str, fake: Callable[..., Any], results: int = 1) -> None:
    """A tensor whose name ends in `?` may be None."""
    parameters = [f"Tensor? {tensor[:-1]}" if "?" in tensor else f"Tensor {tensor}" for tensor in tensors.split()]
    call, count = CALLS[name], len(parameters)

    def refuse(*_: Any) -> Any:
        first = name.removesuffix("_backward")
        raise UnsupportedError(f"tegula.ops.{first} has no {'second ' * (first != name)}derivative")

    rule = RULES.get(name, Rule(lambda *_: (), refuse))

    def compute(arrays: tuple[Any, ...], settings: tuple[Any, ...]) -> Any:
        return call(arrays, settings) if results == 1 else tuple(call(arrays, settings))

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*rule.save(inputs[:count], output))
        ctx.set_materialize_grads(results == 1)
        ctx.options = inputs[count:]

    def differentiate(ctx: Any, gradients: Any, needed: Any) -> Any:
        found = (
            rule.gradients(ctx.saved_tensors, gradients, ctx.options, needed)
            if any(g is not None for g in gradients)
            else ()
        )
        return *found[:count], *[None] * (len(needed) - min(len(found), count))

    class Function(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(ctx: Any, settings: tuple[Any, ...], *arrays: Any) -> Any:
            output = compute(arrays, settings)
            remember(ctx, arrays + settings, output)
            return output

        @staticmethod
        def backward(ctx: Any, *gradients: Any) -> Any:
            return None, *differentiate(ctx, gradients, ctx.needs_input_grad[1:])

    FUNCTIONS[name] = type(f"tegula_{name}", (Function,), {}).apply  # type: ignore[attr-defined]
    returned = "Tensor" if results == 1 else f"({', '.join(['Tensor'] * results)})"
    schema = f"({', '.join(filter(None, [*parameters, options, 'str? target']))}) -> {returned}"

    def kernel(*given: Any) -> Any:
        return compute(given[:count], given[count:])

    operator = torch.library.custom_op(f"tegula::{name}", kernel, mutates_args=(), schema=schema)
    operator.register_fake(fake)
    operator.register_autograd(
        lambda ctx, *given: differentiate(ctx, given, ctx.needs_input_grad), setup_context=remember
    )


def _like(x: Any, *_: Any) -> Any:
    return x.new_empty(x.shape)


def _floats(like: Any, shape: Any) -> Any:
    return like.new_empty(shape, dtype=torch.float32)


def _attended(q: Any, dim: int) -> Any:
    return q.new_empty((*q.shape[:3], dim)), _floats(q, q.shape[:3])


def _weighed(q: Any, *_: Any) -> Any:
    return *_attended(q, q.shape[3]), _floats(q, (*q.shape[:3], 2))


def _like_three(*arrays: Any) -> Any:
    return tuple(map(_like, arrays[:3]))


def _scaled(a: Any, b: Any, *rest: Any) -> Any:
    return a.new_empty((a.shape[0], b.shape[1]), dtype=getattr(torch, rest[2]))


def _losses(logits: Any, labels: Any, _ignored: int, reduction: str, _target: Any) -> Any:
    return tuple(
        _floats(logits, shape) for shape in (labels.shape if reduction == "none" else (), (labels.numel(), 2), (1,))
    )


_register("matmul", "a b", "", lambda a, b, _: _like(a @ b))
_register("scaled_matmul", "a b a_scales b_scales", "str out_dtype", _scaled)
_register("grouped_matmul", "a b ends", "", lambda a, b, *_: a.new_empty((a.shape[0], b.shape[2])))
_register("sum_groups", "a b ends", "", lambda a, b, ends, _: a.new_empty((ends.shape[0], a.shape[1], b.shape[1])))
_register("int4_matmul", "a packed scales zeros?", "", lambda a, w, *_: a.new_empty((*a.shape[:-1], w.shape[0])))

_TABLES = " ".join(["offsets? kv_offsets?", *(f"table_{number}?" for number in range(MOST_TABLES))])
_SIGHT = "bool causal, float? scale, int? window, str score, str mask"
_PAGED = "float? scale, float k_scale, float v_scale, int? window, int? value_dim"
_register("attention", "q k v", "bool causal, float? scale", _like)
_register("masked_attention", f"q k v {_TABLES}", _SIGHT, _weighed, 3)
_register("attention_backward", f"q k v out weighing dout dlse? {_TABLES}", _SIGHT, _like_three, 3)
_register("paged_attention", "q k v? table lengths", _PAGED, lambda q, *x: _attended(q, x[-2] or q.shape[3]), 2)

_register("rms_norm", "x weight", "float eps", _like)
_register("add_rms_norm", "x weight residual", "float eps", lambda x, *_: (_like(x), _like(x)), 2)
_register("rms_norm_backward", "x weight dy dsum?", "float eps", lambda x, weight, *_: (_like(x), _like(weight)), 2)
_register("softmax", "x", "", _like)
_register("softmax_backward", "y dy", "", _like)
_register("cross_entropy", "logits labels", "int ignored, str reduction", _losses, 3)
_register("cross_entropy_backward", "logits labels sums count dloss", "int ignored, str reduction", _like)
