"""What `import tilelang` finds under `tegula run`."""

from __future__ import annotations

import importlib.abc
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Alias(importlib.abc.Loader):
    def exec_module(self, module: ModuleType) -> None:
        for name in [name for name in sys.modules if name.partition(".")[0] == "tegula"]:
            sys.modules[name.replace("tegula", "tilelang", 1)] = sys.modules[name]


def find(name: str) -> ModuleSpec | None:
    return ModuleSpec(name, _Alias()) if name == "tilelang" else None
