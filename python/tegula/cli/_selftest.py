"""`tegula selftest`. Each check runs in a process of its own, so that a fault on the device ends only that one."""

from __future__ import annotations

import importlib
import importlib.util
import os
import platform
import runpy
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

import tegula
from tegula import _core
from tegula.ops.programs.gemm import matmul

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the examples; a checkout has them at its top.
EXAMPLES = _PACKAGE / "_examples" if (_PACKAGE / "_examples").is_dir() else _PACKAGE.parents[1] / "examples"
_SECONDS = 600
_UNSUPPORTED = 77


def _products(place: Callable[[Any], Any], fetch: Callable[[Any], Any], types: Sequence[Any]) -> None:
    """A ragged GEMM on small integers, whose every sum is exact."""
    rng = np.random.default_rng(0)
    for dtype in map(np.dtype, types):
        a, b = (rng.integers(-1, 2, shape).astype(dtype) for shape in [(100, 72), (72, 136)])
        kernel = tegula.compile(matmul(100, 136, 72, 64, 64, 32, 2, 128, dtype.name), out_idx=-1)
        notes = [entry.reason for entry in kernel.report.schedule if entry.subject == "target"]
        print(f"{dtype.name}: {kernel.report.gemms[0].choice}", *notes, sep="; ", flush=True)
        found = fetch(kernel(place(a), place(b)))
        np.testing.assert_array_equal(found.astype("float32"), a.astype("float32") @ b.astype("float32"))


def _check(name: str) -> int:
    try:
        if name == "units":
            _products(np.asarray, np.asarray, ["float16", ml_dtypes.bfloat16, "float32"])
        elif name == "torch.mps":
            torch = importlib.import_module("torch")
            if not torch.backends.mps.is_available() or not hasattr(torch.mps, "compile_shader"):
                raise tegula.UnsupportedError(f"PyTorch {torch.__version__} has no torch.mps.compile_shader here")
            _products(lambda array: torch.from_numpy(array).to("mps"), lambda tensor: tensor.cpu().numpy(), ["float16"])
        else:
            runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    except tegula.UnsupportedError as error:
        print(error)
        return _UNSUPPORTED
    return 0


def _run(name: str, target: str, simulate: bool) -> tuple[str, list[str]]:
    """The verdict, and the lines to show under it."""
    environment = os.environ | {"TEGULA_TARGET": target, "TEGULA_SIMULATE": str(int(simulate))}
    command = [sys.executable, "-m", "tegula.cli._selftest", name]
    try:
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        return "FAILED", [f"no answer in {_SECONDS} s"]
    lines = done.stdout.splitlines()
    if done.returncode == 0:
        return "ok", lines if name in ("units", "torch.mps") else lines[-1:]
    if done.returncode == _UNSUPPORTED:
        return "unsupported", lines[-2:]
    return "FAILED", [f"exit status {done.returncode}", *(lines + done.stderr.splitlines())[-40:]]


def selftest(target: str, simulate: bool, chosen: Sequence[str]) -> int:
    """Prints the report, and gives the exit status."""
    print(f"Tegula {tegula.__version__}, Python {platform.python_version()}, {platform.platform()}")
    try:
        device = _core.device_name(target, simulate, None)
    except tegula.Error as error:
        print(error)
        return 1
    print(f"Device: {device}{', simulated' if simulate else ''}")
    # Where Metal 4 is in use, the simdgroup path is checked too.
    targets = ["metal4", "metal"] if device.startswith("metal4") else [target]
    names = ["units", *sorted(path.stem for path in EXAMPLES.glob("*.py"))]
    if device.startswith("metal") and not simulate and importlib.util.find_spec("torch"):
        names.append("torch.mps")
    if unknown := set(chosen) - set(names):
        print(f"There is no check named {', '.join(sorted(unknown))}. The checks are {', '.join(names)}.")
        return 1

    verdicts = []
    for one in targets:
        for name in chosen or names:
            verdict, lines = _run(name, one, simulate)
            print(f"{one:8} {name:22} {verdict}", *lines, sep="\n    ", flush=True)
            verdicts.append(verdict)
    print(", ".join(f"{verdicts.count(verdict)} {verdict.lower()}" for verdict in ("ok", "unsupported", "FAILED")))
    return int("FAILED" in verdicts or "ok" not in verdicts)


if __name__ == "__main__":
    sys.exit(_check(sys.argv[1]))
