"""What TileLang offers to tests and benchmarks."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import itertools
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import tegula
from tegula.compat._hardware import capability, has_cuda, has_metal
from tegula.interop import _arrays
from tegula.interop._outputs import torch_family
from tegula.language._errors import error, one_of
from tegula.language._parameters import KernelParam


def _assert_close(
    tensor_a: Any,
    tensor_b: Any,
    rtol: float = 1e-2,
    atol: float = 1e-3,
    max_mismatched_ratio: float = 0.001,
    **how: Any,
) -> bool:
    for trait in ("dtype", "device"):
        ours, theirs = getattr(tensor_a, trait), getattr(tensor_b, trait)
        if how.get(f"check_{trait}", True) and ours != theirs:
            raise AssertionError(f"the {trait}s {ours} and {theirs} differ")
    _arrays.Tolerance(rtol, atol, max_mismatched_ratio).check(how.get("base_name", "LHS"), tensor_a, tensor_b)
    if not how.get("equal_nan", True) and (tensor_a != tensor_a).any():
        raise AssertionError("the tensors hold NaN")
    return True


def _tensor_supply(supply_type: Any = tegula.TensorSupplyType.Integer) -> Callable[[Any], Any]:
    streams = itertools.count()

    def supply(parameter: Any) -> Any:
        shape = parameter.shape
        if not shape or not all(isinstance(size, int) for size in shape):
            raise error(f"no input can be made for `{parameter.name}`, which is a scalar or has a dynamic size")
        strides = parameter.strides if isinstance(parameter, KernelParam) else None
        strides = strides or [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        dtype = tegula.language.dtype(parameter.dtype)
        device = torch_family(sys.modules["torch"]) if has_cuda() else "cpu"
        return _arrays.make(supply_type, shape, strides, dtype, device, next(streams))

    return supply


def _skip_unless(holds: bool, need: str) -> Any:
    return importlib.import_module("pytest").mark.skipif(not holds, reason=f"needs {need}")


class _Requirement:
    """Decorates a test, bare or with the `support_required` that says how much of a device the test needs."""

    def __init__(self, is_present: Callable[[], bool], need: str) -> None:
        self._is_present = is_present
        self._need = need

    def marks(self, support_required: str = "compile-and-run") -> list[Any]:
        levels = "compile-and-run", "compile-only", "optional"
        is_optional = one_of(support_required, "support_required", levels) == "optional"
        return [_skip_unless(is_optional or self._is_present(), self._need)]

    def __call__(self, func: Any = None, *, support_required: str = "compile-and-run") -> Any:
        (mark,) = self.marks(support_required)
        return mark if func is None else mark(func)


def _requires_capability(major_version: int, minor_version: int = 0, mode: str = "ge") -> Any:
    wanted = major_version, minor_version
    holds = has_cuda() and getattr(capability("cuda"), f"__{mode}__")(wanted)
    return _skip_unless(holds, f"a CUDA GPU whose compute capability is {mode} {wanted}")


@contextlib.contextmanager
def _without_cache() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        if tegula.is_cache_enabled():
            tegula.disable_cache()
            undo.callback(tegula.enable_cache)
        yield


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Discards what Python and native code write to the standard output and error."""
    with contextlib.ExitStack() as undo:
        nowhere = undo.enter_context(open(os.devnull, "w"))
        for stream, descriptor in ((sys.stdout, 1), (sys.stderr, 2)):
            stream.flush()
            undo.callback(os.close, kept := os.dup(descriptor))
            undo.callback(os.dup2, kept, descriptor)
            os.dup2(nowhere.fileno(), descriptor)
        with contextlib.redirect_stdout(nowhere), contextlib.redirect_stderr(nowhere):
            yield


def _print_latency(func: Callable[..., float], name: str | None = None, /, **keywords: Any) -> None:
    print(f"{(name or func.__module__).removeprefix('regression_')}: {float(func(**keywords))}")


def _run_regressions(prefixes: Sequence[str] = ("regression_",), verbose: bool = True) -> None:
    """Calls the functions of the caller's module that have such a name."""
    for name, function in sorted(sys._getframe(1).f_globals.items()):
        if name.startswith(tuple(prefixes)) and callable(function):
            function()


def helpers() -> dict[str, dict[str, Any]]:
    """For each list of modules, the names that work in them."""
    return {
        ".testing .tvm.testing": {
            "assert_allclose": functools.partial(np.testing.assert_allclose, atol=1e-7),
            "default_target_is_cutedsl": lambda: False,
            "main": lambda: sys.exit(importlib.import_module("pytest").main(sys.argv)),
            "process_func": _print_latency,
            "regression": _run_regressions,
            "requires_cuda_compute_version": _requires_capability,
            "requires_llvm": _Requirement(lambda: True, "a CPU"),
            "requires_metal": _Requirement(has_metal, "an Apple GPU"),
            "requires_package": lambda *names: _skip_unless(all(map(importlib.util.find_spec, names)), str(names)),
            "torch_assert_close": _assert_close,
            "without_kernel_cache": _without_cache,
            **{f"requires_{name}": _Requirement(has_cuda, "a CUDA GPU") for name in ("cuda", "cuda_or_cdna", "gpu")},
            **{
                f"requires_{name}": _Requirement(lambda: False, f"{name}, which is no target of Tegula's")
                for name in ("ascend", "cdna", "cutedsl", "gfx950", "rocm")
            },
            **{
                f"requires_cuda_compute_version_{mode}": functools.partial(_requires_capability, mode=mode)
                for mode in ("ge", "gt", "le", "lt", "eq")
            },
        },
        ".profiler.bench .profiler.torch_bench": {"suppress_stdout_stderr": _silenced},
        ".utils .utils.tensor": {
            "TensorSupplyType": tegula.TensorSupplyType,
            "get_tensor_supply": _tensor_supply,
            "is_float8_dtype": lambda dtype: "float8" in str(dtype),
            "map_torch_type": lambda intype: tegula.language.dtype(intype).as_torch(),
            "torch_assert_close": _assert_close,
        },
    }
