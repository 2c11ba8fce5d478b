"""Tegula: a tile-level kernel compiler for CPUs and GPUs that accepts TileLang's language."""

import importlib as _importlib
import typing as _typing

from tegula import _refused, language, layout, math, ops, profiler, testing
from tegula._core import Error, Report, UnsupportedError
from tegula._custom_op import custom_op
from tegula._plot import plot_layout
from tegula._settings import disable_cache, enable_cache, set_log_level
from tegula.device_array import DeviceArray, to_device
from tegula.jit import jit
from tegula.kernel import JITKernel, LoweredKernel, compile, load, lower
from tegula.math import cdiv, next_power_of_2
from tegula.pass_config import PassConfigKey
from tegula.profiler import Profiler, TensorSupplyType

if _typing.TYPE_CHECKING:
    from tegula import autotuner
    from tegula.autotuner import autotune
else:

    def __getattr__(name):
        """Imports the autotuner on first use: the standard modules that it needs take a third of the import's time."""
        if name not in ("autotune", "autotuner"):
            raise AttributeError(f"module 'tegula' has no attribute {name!r}")
        module = _importlib.import_module("tegula.autotuner")
        return module.autotune if name == "autotune" else module

    def __dir__():
        return sorted({*globals(), *__all__})


_refused.install()

__version__ = "0.1.0"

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
    "jit",
    "language",
    "layout",
    "load",
    "lower",
    "math",
    "next_power_of_2",
    "ops",
    "plot_layout",
    "profiler",
    "set_log_level",
    "testing",
    "to_device",
]
