"""`tegula run`: Python, with `tilelang` resolved to Tegula."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn


def run(command: Sequence[str], as_module: bool) -> NoReturn:
    """Becomes `python script arguments`, or `python -m module arguments`.

    Paths, exit codes and signals are therefore Python's own. The redirection is a `sitecustomize` on PYTHONPATH, so the
    script's child processes have it too.
    """
    if not command:
        print("tegula run: name a script, or a module after -m", file=sys.stderr)
        sys.exit(2)
    path = [str(Path(__file__).parents[1] / "compat" / "_startup"), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, path))}
    os.execve(sys.executable, [sys.executable, *(["-m"] if as_module else []), *command], environment)
