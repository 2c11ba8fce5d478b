"""Python runs this at its start under `tegula run`. It imports nothing of Tegula's until `tilelang` is asked for."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys

TILELANG_VERSION = "0.1.16"
"""The release whose language and names Tegula follows."""


class _Finder:
    """Answers for one package and its submodules."""

    def __init__(self, package: str) -> None:
        self._package = package

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name.partition(".")[0] != self._package:
            return None
        from tegula.compat._tilelang import find

        return find(name)

    def find_distributions(self, context: object = None) -> list[object]:
        """Answers `importlib.metadata.version("tilelang")`, by which libraries choose their kernels."""
        if not self._package == getattr(context, "name", None) == "tilelang":
            return []
        from importlib.metadata import Distribution
        from pathlib import Path

        class TileLang(Distribution):
            def read_text(self, filename: str) -> str | None:
                return f"Name: tilelang\nVersion: {TILELANG_VERSION}\n" if filename == "METADATA" else None

            def locate_file(self, path: object) -> Path:
                return Path(__file__).parent / str(path)

        return [TileLang()]


def _run_the_hidden_one() -> None:
    """Runs the `sitecustomize` that Python would have found without this folder."""
    here = os.path.dirname(__file__)
    path = [folder for folder in sys.path if not os.path.exists(os.path.join(folder, os.pardir, "_tilelang.py"))]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", [folder for folder in path if folder != here])
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


def redirect() -> None:
    sys.meta_path.insert(0, _Finder("tilelang"))  # First, to win over an installed TileLang.
    sys.meta_path.append(_Finder("tvm"))  # TileLang brings TVM along. Last, so that an installed one wins.


if __name__ == "sitecustomize":
    try:
        _run_the_hidden_one()
    finally:
        redirect()
