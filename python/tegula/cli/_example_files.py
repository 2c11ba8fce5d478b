"""The examples, whose programs `tegula.ops` and `tegula selftest` run."""

from __future__ import annotations

import functools
import importlib.util
from pathlib import Path
from types import ModuleType

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the examples; a checkout has them at its top.
EXAMPLES = _PACKAGE / "_examples" if (_PACKAGE / "_examples").is_dir() else _PACKAGE.parents[1] / "examples"


@functools.cache
def example(name: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"tegula._examples.{name}", EXAMPLES / f"{name}.py")
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
