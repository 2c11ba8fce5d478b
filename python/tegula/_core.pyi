# The types of the extension module, which src/bindings defines.

from collections.abc import Callable, Sequence
from typing import Any

builder: Any

class Error(Exception): ...
class UnsupportedError(Error): ...

class Program:
    name: str

class Options:
    fast_math: bool
    allow_teams: bool
    allow_bulk_copies: bool
    allow_asynchronous_units: bool

class Report:
    class Entry:
        file: str
        line: int
        subject: str
        choice: str
        reason: str
        bytes: int

    class Launch:
        threads: int
        shared_bytes: int
        registers: int
        spilled_bytes: int

    gemms: list[Entry]
    copies: list[Entry]
    conversions: list[Entry]
    schedule: list[Entry]
    launches: list[Launch]
    compiler_log: str
    shared_bytes: int
    registers: int
    spilled_bytes: int

class Lowered:
    name: str
    target: str
    source: str
    report: Report

class Kernel:
    lowered: Lowered
    outputs: list[int]
    def __init__(
        self,
        program: Program,
        options: Options,
        target: str,
        simulate: bool,
        flags: Sequence[str],
        out_idx: Sequence[int],
        source: str | None,
    ) -> None: ...
    def call(self, *arguments: object) -> Any: ...
    def time(self, arguments: tuple[object, ...], repeats: int, /) -> float: ...

def lower(program: Program, options: Options, target: str, general: bool = False) -> Lowered: ...
def passes(program: Program, options: Options, target: str, show: Callable[[str, str], object]) -> None: ...
def assemble(lowered: Lowered, flags: Sequence[str]) -> tuple[bytes, Report]: ...
def gpu_present() -> bool: ...
def set_package_folders(folders: Sequence[str], /) -> None: ...
