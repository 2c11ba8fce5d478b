"""Internal: ways into the compiler, for its tests and for those who work on it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tegula import _core
from tegula.jit._request import request
from tegula.jit.kernel import JITKernel, LoweredKernel, _compile
from tegula.language import PrimFunc

_PassConfigs = Mapping[Any, object] | None


class Assembled(NamedTuple):
    """NVRTC's result. The report has ptxas's log, registers and spills."""

    cubin: bytes
    report: _core.Report


def passes(func: PrimFunc, target: str, pass_configs: _PassConfigs = None) -> list[tuple[str, str]]:
    """The name of each pass, with the IR after it."""
    seen: list[tuple[str, str]] = []
    _core.passes(*request(func, target, pass_configs), lambda name, ir: seen.append((name, ir)))
    return seen


def print_passes(func: PrimFunc, target: str, pass_configs: _PassConfigs = None) -> None:
    """Prints the IR after each pass as it ends, which also shows how far a failing compile got."""
    _core.passes(*request(func, target, pass_configs), lambda name, ir: print(f"==== {name}\n{ir}", flush=True))


def lower_general(func: PrimFunc, target: str, pass_configs: _PassConfigs = None) -> LoweredKernel:
    """The variant that runs when a call breaks the usual one's assumptions."""
    return LoweredKernel(_core.lower(*request(func, target, pass_configs), variant=1))


def compile_edited(
    func: PrimFunc, source: str, target: str, simulate: bool = True, pass_configs: _PassConfigs = None
) -> JITKernel:
    """A kernel with the launch plan of `func` that runs `source`, an edit of its generated text."""

    def edit(text: str, _: str, is_usual: bool) -> str:
        return source if is_usual else text

    return _compile(func, target=target, pass_configs=pass_configs, simulate=simulate, edit=edit)


def assemble(lowered: LoweredKernel, flags: Sequence[str] = (), cuda_version: int | None = None) -> Assembled:
    """Compiles CUDA or HIP text for its own architecture, CUDA's as for a driver of that version. Needs no GPU."""
    return Assembled(*_core.assemble(lowered._lowered, list(flags), cuda_version))
