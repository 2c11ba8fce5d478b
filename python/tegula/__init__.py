"""Tegula: a tile-level kernel compiler for CPUs and GPUs that accepts TileLang's language."""

from tegula import _refused, language, layout, math
from tegula._core import Error, Report, UnsupportedError
from tegula.jit import jit
from tegula.kernel import JITKernel, LoweredKernel, compile, lower
from tegula.math import cdiv, next_power_of_2
from tegula.pass_config import PassConfigKey

_refused.install()

__version__ = "0.1.0"

__all__ = [
    "Error",
    "JITKernel",
    "LoweredKernel",
    "PassConfigKey",
    "Report",
    "UnsupportedError",
    "cdiv",
    "compile",
    "jit",
    "language",
    "layout",
    "lower",
    "math",
    "next_power_of_2",
]
