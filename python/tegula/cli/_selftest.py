"""`tegula selftest`. Each check runs in a process of its own, so that a fault on the device ends only that one."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import platform
import runpy
import signal
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import tegula
from tegula import _core
from tegula.cli import _checks, _machine, _speed

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the examples; a checkout has them at its top.
EXAMPLES = _PACKAGE / "_examples" if (_PACKAGE / "_examples").is_dir() else _PACKAGE.parents[1] / "examples"
_UNSUPPORTED = 77
_SUFFIXES = ("+wmma", "+tcgen05", "+khr", "+nv")  # Each gives some devices other units.
_OTHERS = {
    "scaled": _checks.check_scaled,
    "tiles": _checks.check_tiles,
    "functions": _checks.check_functions,
    "torch.mps": _checks.check_torch_mps,
    "speed": _speed.time_operations,
}


class _Check(NamedTuple):
    target: str
    group: str
    name: str


def _perform(group: str, name: str) -> int:
    """What a check's process does."""
    try:
        if group == "examples":
            runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        else:
            _OTHERS.get(name, functools.partial(_checks.check_unit, name))()
    except tegula.UnsupportedError as error:
        print(f"\n{error}")
        return _UNSUPPORTED
    except (tegula.Error, AssertionError) as error:
        print(f"\n{error}")
        return 1
    return 0


def _run(check: _Check, simulate: bool, seconds: int) -> tuple[str, list[str]]:
    """The verdict, and the lines to show under it."""
    environment = os.environ | {"TEGULA_TARGET": check.target, "TEGULA_SIMULATE": str(int(simulate))}
    command = [sys.executable, "-X", "faulthandler", "-m", "tegula.cli._selftest", check.group, check.name]

    def lines(output: bytes | None) -> list[str]:
        return [line for line in (output or b"").decode(errors="replace").splitlines() if line.strip()]

    try:
        done = subprocess.run(command, env=environment, capture_output=True, timeout=seconds, check=False)
    except subprocess.TimeoutExpired as late:
        return "FAILED", [*lines(late.stdout)[-10:], f"no answer in {seconds} s"]
    said = lines(done.stdout)
    if done.returncode == 0:
        return "ok", said[-1:] if check.group == "examples" else said
    if done.returncode == _UNSUPPORTED:
        return "unsupported", said[-2:] if check.group == "examples" else said
    ending = [f"killed by a signal: {signal.strsignal(-done.returncode)}"] if done.returncode < 0 else []
    return "FAILED", [*said[-20:], *lines(done.stderr)[-20:], *ending]


def _targets_beside(target: str, simulate: bool) -> list[str]:
    """The other names under which the same device multiplies in other ways."""
    found = []
    stem = target if simulate else target.partition(":")[0]
    for name in ["metal"] if target == "metal4" else [stem + suffix for suffix in _SUFFIXES]:
        with contextlib.suppress(tegula.Error):
            found.append(_core.device_name(name, simulate, None).partition(" on ")[0])
    return found


def _plan(target: str, simulate: bool) -> list[_Check]:
    examples = sorted(path.stem for path in EXAMPLES.glob("*.py"))
    checks, seen = [], set()
    for one in [target, *([] if "+" in target else _targets_beside(target, simulate))]:
        units = [unit.name for unit in _checks.units_of(one, simulate)]
        fresh = [name for name in dict.fromkeys(units) if name not in seen]
        checks += [_Check(one, "units", name) for name in fresh]
        if one == target:
            checks += [_Check(one, "units", name) for name in ("scaled", "tiles", "functions")]
            checks += [_Check(one, "examples", name) for name in examples]
        elif fresh or one == "metal":
            checks += [_Check(one, "examples", name) for name in ("attention", "gemm")]
        if not simulate and (fresh or one == "metal"):
            checks.append(_Check(one, "speed", "speed"))
        seen.update(units)
    if target.startswith("metal") and not simulate and importlib.util.find_spec("torch"):
        checks.append(_Check(target, "torch.mps", "torch.mps"))
    return checks


def selftest(target: str, simulate: bool, chosen: Sequence[str], jobs: int = 1, seconds: int = 300) -> int:
    """Prints the report, and gives the exit status."""
    print(f"Tegula {tegula.__version__}, Python {platform.python_version()}, {platform.platform()}")
    try:
        device = _core.device_name(target, simulate, None)
    except tegula.Error as error:
        print(error)
        return 1
    print(f"{'device':14}{device}{', simulated' if simulate else ''}")
    target = device.partition(" on ")[0]
    for family in dict.fromkeys(["cpu", *([] if simulate else [target.partition(":")[0]])]):
        _machine.report_compiler(family)
    checks = _plan(target, simulate)
    names = dict.fromkeys([*(check.group for check in checks), *(check.name for check in checks)])
    if unknown := set(chosen) - set(names):
        print(f"There is no check named {', '.join(sorted(unknown))}. The checks are {', '.join(names)}.")
        return 1
    checks = [check for check in checks if not chosen or check.group in chosen or check.name in chosen]

    verdicts = []
    run = functools.partial(_run, simulate=simulate, seconds=seconds)
    for is_timed in (False, True):
        batch = [check for check in checks if (check.group == "speed") == is_timed]
        with ThreadPoolExecutor(1 if is_timed else jobs) as threads:
            for check, (verdict, lines) in zip(batch, threads.map(run, batch), strict=True):
                print(f"{check.target:22} {check.name:34} {verdict}", *lines, sep="\n    ", flush=True)
                verdicts.append(verdict)
    print(", ".join(f"{verdicts.count(verdict)} {verdict.lower()}" for verdict in ("ok", "unsupported", "FAILED")))
    return int("FAILED" in verdicts or "ok" not in verdicts)


if __name__ == "__main__":
    sys.exit(_perform(*sys.argv[1:]))
