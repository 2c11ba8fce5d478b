"""Modules that stand in for TileLang's and TVM's."""

from __future__ import annotations

import fnmatch
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tegula.language._refused import Refused

# By a pattern of the name in full. The first that matches is given.
_INSTEAD = {
    "*.carver.*": "tile sizes of your own, or tegula.autotune",
    "*.intrinsics.*": "T.gemm and T.copy",
    "*.ascend.* *.rocm.* *.webgpu.* *hip* *cutedsl*": "one of the targets that `tegula devices` lists",
    "*reduce*": "T.reduce_* or T.warp_reduce_*",
    "*.var *.size_var *.Var *.SizeVar": "T.dynamic for a size, or T.alloc_var for a variable",
    "*.IndexMap *.cute.*": "T.Layout or T.Fragment",
    "*.arith.*": "Python's integers for sizes, and T.assume for what is known of a run-time value",
    "*.nd.* *.runtime.*": "arrays of NumPy or PyTorch, and tegula.compile",
    "*.build *.compile *.engine.* *.contrib.* *.backend.*": "tegula.compile or tegula.lower",
    "*.te.* *.topi.* *.relax.*": "a T.prim_func",
    "*.tools.* *.analysis.*": "kernel.report, or `tegula show`",
    "*.transform.* *.tir.* *.tirx.* *.ir.*": "Python in the kernel or in a T.macro, since there is no TVM IR to edit",
    "*": "the names that docs/from-tilelang.md lists",
}


class StandIn(ModuleType):
    """Any name can be imported from it. One that it lacks raises UnsupportedError when it is used."""

    def __init__(self, name: str) -> None:
        super().__init__(name, "Stands in for a module of TileLang's or TVM's.")
        self.__spec__ = ModuleSpec(name, None, is_package=True)
        self.__package__ = name
        self.__path__ = []
        self._source: ModuleType | None = None  # It has the names of this module of Tegula's too.

    def __getattr__(self, name: str) -> Any:
        if name == "__all__" and self._source is not None:
            return self._source.__all__
        if name.startswith("__"):
            raise AttributeError(name)
        if self._source is not None and name in vars(self._source):
            return vars(self._source)[name]
        path = f"{self.__name__}.{name}"
        fits = (
            way
            for patterns, way in _INSTEAD.items()
            if any(fnmatch.fnmatchcase(path, pattern) for pattern in patterns.split())
        )
        return Refused(path.removeprefix("tegula.") if ".tvm." in path else path, next(fits))


def add_module(name: str) -> ModuleType:
    """The module of that name. If there is none, a stand-in is made, as are its parents."""
    if name not in sys.modules:
        parent, _, child = name.rpartition(".")
        package = add_module(parent)
        sys.modules[name] = module = StandIn(name)
        vars(package).setdefault(child, module)
    return sys.modules[name]


def install() -> None:
    for name in ("tvm", "carver.arch", "carver.template", "carver.roller.rasterization", "intrinsics"):
        add_module(f"tegula.{name}")
