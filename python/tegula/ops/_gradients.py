"""What each operation saves for autograd, and how it finds its gradients.

A rule takes the saved tensors, the results' gradients, the options, and which arrays need a gradient. A result that
nothing used has the gradient None.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from tegula.ops._dispatch import run
from tegula.ops._views import records_gradients
from tegula.ops.programs.masks import MOST_TABLES


class Rule(NamedTuple):
    save: Callable[[Any, Any], Any]  # From the arrays and the results.
    gradients: Callable[..., Any]  # Of the first arrays. The rest have none.


def _arrays(arrays: Any, _results: Any) -> Any:
    return arrays


def _matmul(saved: Any, gradients: Any, options: Any, needed: Any) -> Any:
    (a, b), (gradient,) = saved, gradients
    if b.ndim <= 2:
        a, b = a.reshape(a.shape[:-1].numel(), a.shape[-1]), b if b.ndim == 2 else b[:, None]
        gradient = gradient.reshape(a.shape[0], b.shape[1])
    elif a.ndim == 1:
        a, gradient = a[None], gradient.unsqueeze(-2)

    def product(left: Any, right: Any, like: Any, given: Any) -> Any:
        # A gradient that is stored as its operand is needs no copy to be added up.
        is_transposed = given.ndim == 2 and given.stride(0) == 1 and given.stride(1) != 1
        whole = (
            run("matmul", (right.mT, left.mT), options).mT if is_transposed else run("matmul", (left, right), options)
        )
        return whole.sum_to_size(like.shape).reshape(given.shape)

    return (
        product(gradient, b.mT, a, saved[0]) if needed[0] else None,
        product(a.mT, gradient, b, saved[1]) if needed[1] else None,
    )


def _grouped_matmul(saved: Any, gradients: Any, options: Any, needed: Any) -> Any:
    (a, b, ends), (gradient,) = saved, gradients
    da = run("grouped_matmul", (gradient, b.mT, ends), options) if needed[0] else None
    if not needed[1]:
        return (da,)
    if b.stride(1) == 1:
        return da, run("sum_groups", (gradient, a, ends), options).mT
    return da, run("sum_groups", (a, gradient, ends), options)


def _masked_attention(saved: Any, gradients: Any, options: Any, _needed: Any) -> Any:
    (out, weighing, q, k, v, *rest), (dout, dlse, _) = saved, gradients
    arrays = q, k, v, out, weighing, out.new_zeros(out.shape) if dout is None else dout, dlse, *rest
    return run("attention_backward", arrays, options)


def _attention(saved: Any, gradients: Any, options: Any, needed: Any) -> Any:
    """Only a graph that was recorded without gradients comes here, and it has not kept the rows' weighings."""
    arrays, general = (*saved, *[None] * (2 + MOST_TABLES)), (*options[:2], None, "", "", options[2])
    out, _, weighing = run("masked_attention", arrays, general)
    return _masked_attention((out, weighing, *arrays), (*gradients, None, None), general, needed)


def _rms_norm(saved: Any, gradients: Any, options: Any, _needed: Any) -> Any:
    (x, weight), (dy, dsum) = saved, (*gradients, None)[:2]
    if dy is None:
        return dsum, None, dsum
    if records_gradients((x, weight, dy)):  # For a second derivative, autograd must see each step.
        factor = (x.float().square().mean(-1, keepdim=True) + options[0]).rsqrt()
        unit, scaled = x * factor, dy.float() * weight
        dx = factor * (scaled - unit * (scaled * unit).mean(-1, keepdim=True)) + (0 if dsum is None else dsum)
        dweight = (dy * unit).sum_to_size(weight.shape)
    else:
        dx, dweight = run("rms_norm_backward", (x, weight, dy, dsum), options)
    return dx, dweight, dx


def _softmax(saved: Any, gradients: Any, options: Any, _needed: Any) -> Any:
    (y,), (dy,) = saved, gradients
    if records_gradients((y, dy)):
        return (y * (dy - (y * dy).sum(-1, keepdim=True)),)
    return (run("softmax_backward", (y, dy), options),)


def _cross_entropy(saved: Any, gradients: Any, options: Any, _needed: Any) -> Any:
    return (run("cross_entropy_backward", (*saved, gradients[0]), options),)


RULES = {
    "matmul": Rule(_arrays, _matmul),
    "grouped_matmul": Rule(_arrays, _grouped_matmul),
    "attention": Rule(_arrays, _attention),
    "masked_attention": Rule(lambda arrays, results: (results[0], results[2], *arrays), _masked_attention),
    "rms_norm": Rule(_arrays, _rms_norm),
    "add_rms_norm": Rule(lambda arrays, results: (results[1], arrays[1]), _rms_norm),
    "softmax": Rule(lambda _, result: (result,), _softmax),
    "cross_entropy": Rule(lambda arrays, results: (*arrays, *results[1:]), _cross_entropy),
}
