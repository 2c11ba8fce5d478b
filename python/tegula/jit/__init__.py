"""From a program to a kernel: `compile`, `lower` and `load`, and the decorator `jit` that calls them when needed."""

from tegula.jit.function import JITFunction, jit
from tegula.jit.kernel import JITKernel, compile

__all__ = ["JITFunction", "JITKernel", "compile", "jit"]
