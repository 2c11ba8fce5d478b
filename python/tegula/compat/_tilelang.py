"""What `import tilelang` finds under `tegula run`: Tegula, and the helpers that scripts take from TileLang."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.abc
import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import tegula
import tegula.language as T
from tegula import layout
from tegula.compat._refused import RefusedModule, add_module
from tegula.interop import _arrays
from tegula.language._errors import unsupported

# Anything under these can be imported. What `_helpers` does not list raises UnsupportedError when it is used.
_PACKAGES = "analysis backend cache contrib cpu cuda engine env ir metal rocm tileop tools transform utils webgpu"


def _gpu(index: int = 0) -> Any:
    torch = importlib.import_module("torch")
    if not torch.cuda.is_available():
        raise unsupported("this asks about a CUDA GPU, and PyTorch finds none")
    return torch.cuda.get_device_properties(index)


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
    streams = iter(range(sys.maxsize))

    def supply(parameter: Any) -> Any:
        if parameter.shape is None:
            raise tegula.Error(f"no input can be made for `{parameter.name}`, which is a scalar or has a dynamic size")
        device = "cuda" if importlib.import_module("torch").cuda.is_available() else "cpu"
        return _arrays.make(supply_type, parameter.shape, parameter.strides, parameter.dtype, device, next(streams))

    return supply


def _skip_unless(holds: bool, need: str) -> Any:
    return importlib.import_module("pytest").mark.skipif(not holds, reason=f"needs {need}")


def _requires_capability(major_version: int, minor_version: int = 0, mode: str = "ge") -> Any:
    cuda = importlib.import_module("torch").cuda
    wanted = major_version, minor_version
    holds = cuda.is_available() and getattr(cuda.get_device_capability(), f"__{mode}__")(wanted)
    return _skip_unless(holds, f"a CUDA GPU whose compute capability is {mode} {wanted}")


def _testing() -> dict[str, Any]:
    """Marks for pytest."""
    return {
        "main": lambda: sys.exit(importlib.import_module("pytest").main(sys.argv)),
        "requires_cuda": lambda test: _requires_capability(0)(test),
        "requires_cuda_or_cdna": lambda test: _requires_capability(0)(test),
        "requires_cuda_compute_version": _requires_capability,
        "requires_package": lambda *names: _skip_unless(all(map(importlib.util.find_spec, names)), ", ".join(names)),
        "torch_assert_close": _assert_close,
        **dict.fromkeys(["requires_rocm", "requires_cdna"], lambda test: _skip_unless(False, "an AMD GPU")(test)),
        **{
            f"requires_cuda_compute_version_{mode}": functools.partial(_requires_capability, mode=mode)
            for mode in ("ge", "gt", "le", "lt", "eq")
        },
    }


def _helpers() -> dict[str, dict[str, Any]]:
    """For each list of modules, the names that work in them."""
    dtypes = {name: value for name, value in vars(T).items() if isinstance(value, T.dtype)}
    return {
        "": {"DataType": T.dtype, "Fragment": T.Fragment, "Layout": T.Layout},
        ".carver.arch.driver": {"get_num_sms": lambda device_id=0: _gpu(device_id).multi_processor_count},
        ".contrib.nvcc": {
            "get_target_compute_version": lambda: f"{_gpu().major}.{_gpu().minor}",
            "parse_compute_version": lambda compute_version: tuple(map(int, compute_version.split("."))),
        },
        ".intrinsics .cuda.intrinsics .cuda.intrinsics.layout.mma_layout": {
            "make_mma_swizzle_layout": lambda shared_buf, is_smooth=False: (
                layout.make_linear_layout if is_smooth else layout.make_swizzled_layout
            )(shared_buf)
        },
        ".dtypes .language.dtypes": {"dtype": T.dtype, **dtypes},
        ".env": {"TILELANG_CACHE_DIR": os.environ.get("TILELANG_CACHE_DIR", os.path.expanduser("~/.tilelang/cache"))},
        ".language.fp8": {
            "determine_fp8_type": lambda fp8_format="e4m3": {"e4m3": T.float8_e4m3fn, "e5m2": T.float8_e5m2}[fp8_format]
        },
        ".testing .tvm.testing": _testing(),
        ".tools": {"plot_layout": tegula.plot_layout},
        ".transform": {"PassConfigKey": tegula.PassConfigKey, "simplify_prim_func": lambda func: func},
        ".tvm": {"DataType": T.dtype},
        ".tvm.tir .tvm.tirx": {
            "const": lambda value, dtype=None: T.cast(value, dtype or type(value)),
            "Min": T.min,
            "Max": T.max,
            **{name: getattr(T, name) for name in ("Cast", "PrimExpr", "Select", "if_then_else", "reinterpret")},
        },
        ".utils .utils.tensor": {
            "TensorSupplyType": tegula.TensorSupplyType,
            "get_tensor_supply": _tensor_supply,
            "torch_assert_close": _assert_close,
        },
    }


def _own_name(name: str) -> str:
    return f"tegula.{name}" if name.partition(".")[0] == "tvm" else name.replace("tilelang", "tegula", 1)


class _Alias(importlib.abc.Loader):
    """Makes a name stand for Tegula's own module, so that none is loaded twice."""

    def exec_module(self, module: ModuleType) -> None:
        name, own = module.__name__, _own_name(module.__name__)
        # Those below it too: importing `tilelang.jit` later would put the module in place of the function.
        for loaded in [loaded for loaded in sys.modules if f"{loaded}.".startswith(f"{own}.")]:
            sys.modules[name + loaded.removeprefix(own)] = sys.modules[loaded]


def find(name: str) -> ModuleSpec | None:
    """How to import a module of `tilelang` or `tvm`."""
    own = _own_name(name)
    if isinstance(sys.modules.get(own.rpartition(".")[0]), RefusedModule):
        add_module(own)
    elif own in sys.modules or importlib.util.find_spec(own):
        importlib.import_module(own)
    else:
        return None
    return ModuleSpec(name, _Alias())


# TileLang imports PyTorch, so a script counts on its tensors without importing it; and it centres `Normal` on -1.
with contextlib.suppress(ImportError):
    importlib.import_module("torch")
_arrays.normal_mean = -1

for _package in _PACKAGES.split():
    add_module(f"tegula.{_package}")
for _modules, _names in _helpers().items():
    for _module in _modules.split(" "):
        vars(add_module(f"tegula{_module}")).update(_names)
