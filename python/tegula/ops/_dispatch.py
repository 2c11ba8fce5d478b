"""Sends a call of an operation the cheapest way that lets PyTorch see all it must."""

from __future__ import annotations

import sys
from typing import Any

from tegula._core import Error, UnsupportedError, watcher_of
from tegula.ops import _attention_calls, _product_calls, _row_calls  # noqa: F401 - they fill CALLS.
from tegula.ops._plans import CALLS

_AUTOGRAD, _DISPATCHER = 1, 2  # What `watcher_of` gives, if anything must see the call.


def autocast(*arrays: Any, widens: bool = False) -> tuple[Any, ...]:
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


def run(name: str, arrays: tuple[Any, ...], options: tuple[Any, ...]) -> Any:
    """The last option is the target. An array that is not needed may be None."""
    if options[-1] is not None and not isinstance(options[-1], str):
        raise Error(f"target must be a string such as 'cpu' or 'cuda', but got {options[-1]!r}")
    torch: Any = sys.modules.get("torch")
    if torch is None or not isinstance(arrays[0], torch.Tensor):
        return CALLS[name](arrays, options)
    if torch.autograd.forward_ad._current_level >= 0:  # PyTorch would drop a tangent in silence.
        for array in arrays:
            if isinstance(array, torch.Tensor) and torch.autograd.forward_ad.unpack_dual(array).tangent is not None:
                raise UnsupportedError("tegula.ops has no forward-mode derivatives")
    if torch.compiler.is_compiling() or (watcher := watcher_of(arrays)) == _DISPATCHER:
        from tegula.ops import _operators  # torch.compile runs an import, and so the registration.

        return getattr(torch.ops.tegula, name)(*arrays, *options)
    if watcher == _AUTOGRAD:
        from tegula.ops import _operators

        return _operators.FUNCTIONS[name](options, *arrays)
    return CALLS[name](arrays, options)
