"""TileLang's modules that exist here only to say what to write instead."""

from __future__ import annotations

import sys
from types import ModuleType

from tegula.language._refused import Refused

_MODULES = {
    "tvm": "T.reduce_* or T.warp_reduce_*",
    "carver": "tile sizes of your own",
    "carver.arch": "tile sizes of your own",
    "carver.template": "tile sizes of your own",
    "intrinsics": "T.gemm and T.copy",
}


class _RefusedModule(ModuleType):
    """Any name can be imported from it, and raises UnsupportedError when it is used."""

    def __getattr__(self, name: str) -> Refused:
        if name.startswith("_"):
            raise AttributeError(name)
        return Refused(f"{self.__name__}.{name}", _MODULES[self.__name__.removeprefix("tegula.")])


def install() -> None:
    for name in _MODULES:
        parent, _, child = f"tegula.{name}".rpartition(".")
        module = sys.modules[f"tegula.{name}"] = _RefusedModule(f"tegula.{name}")
        setattr(sys.modules[parent], child, module)
