"""Tegula: a tile-level kernel compiler for CPUs and GPUs that accepts TileLang's language."""

import importlib as _importlib
import typing as _typing

from tegula import language, layout, math, profiler, testing
from tegula._core import Error, Report, UnsupportedError
from tegula._settings import disable_cache, enable_cache, is_cache_enabled, set_log_level
from tegula.compat import _modules
from tegula.interop.device_array import DeviceArray, to_device
from tegula.jit import jit
from tegula.jit._callbacks import (
    register_c_postproc,
    register_cuda_postproc,
    register_hip_postproc,
    register_metal_postproc,
)
from tegula.jit.function import par_compile
from tegula.jit.kernel import JITKernel, LoweredKernel, compile, load, lower
from tegula.jit.pass_config import PassConfigKey
from tegula.math import cdiv, next_power_of_2
from tegula.profiler import Profiler, TensorSupplyType

# What compiling and calling do not need is imported at its first use. NumPy and ml_dtypes are not among these: programs
# count on NumPy knowing names such as "bfloat16" once Tegula is imported.
_HOMES = {
    "autotune": "autotuner",
    "autotuner": "autotuner",
    "custom_op": "interop._custom_op",
    "ops": "ops",
    "sparse": "sparse",
    "plot_layout": "_plot",
}

if _typing.TYPE_CHECKING:
    from tegula import autotuner, ops, sparse
    from tegula._plot import plot_layout
    from tegula.autotuner import autotune
    from tegula.interop._custom_op import custom_op
else:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'tegula' has no attribute {name!r}")
        module = _importlib.import_module(f"tegula.{_HOMES[name]}")
        return globals().setdefault(name, module if name == _HOMES[name] else getattr(module, name))

    def __dir__():
        return sorted({*globals(), *__all__})


_modules.install()

__version__ = "0.2.0"

__all__ = [
    "DeviceArray",
    "Error",
    "JITKernel",
    "LoweredKernel",
    "PassConfigKey",
    "Profiler",
    "Report",
    "TensorSupplyType",
    "UnsupportedError",
    "autotune",
    "autotuner",
    "cdiv",
    "compile",
    "custom_op",
    "disable_cache",
    "enable_cache",
    "is_cache_enabled",
    "jit",
    "language",
    "layout",
    "load",
    "lower",
    "math",
    "next_power_of_2",
    "ops",
    "par_compile",
    "plot_layout",
    "profiler",
    "register_c_postproc",
    "register_cuda_postproc",
    "register_hip_postproc",
    "register_metal_postproc",
    "set_log_level",
    "sparse",
    "testing",
    "to_device",
]
