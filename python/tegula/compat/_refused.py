"""TileLang's modules that exist here only to say what to write instead."""

from __future__ import annotations

import sys
from types import ModuleType

from tegula.language._refused import Refused

_INSTEAD = {
    "tvm": "T.reduce_* or T.warp_reduce_*",
    "carver": "tile sizes of your own",
    "intrinsics": "T.gemm and T.copy",
}


class RefusedModule(ModuleType):
    """Any name can be imported from it, and raises UnsupportedError when it is used."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.__path__ = []

    def __getattr__(self, name: str) -> Refused:
        if name.startswith("__"):
            raise AttributeError(name)
        ways = (_INSTEAD[part] for part in self.__name__.split(".") if part in _INSTEAD)
        return Refused(f"{self.__name__}.{name}", next(ways, "only what docs/from-tilelang.md lists"))


def add_module(name: str) -> ModuleType:
    """The module of that name. If there is none, a refused one is made, as are its parents."""
    if name not in sys.modules:
        parent, _, child = name.rpartition(".")
        sys.modules[name] = RefusedModule(name)
        setattr(add_module(parent), child, sys.modules[name])
    return sys.modules[name]


def install() -> None:
    for name in ("tvm", "carver.arch", "carver.template", "carver.roller.rasterization", "intrinsics"):
        add_module(f"tegula.{name}")
