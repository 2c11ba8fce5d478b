# The types of the extension module, which src/bindings defines.

from collections.abc import Callable, Sequence
from typing import Any, overload

builder: Any

class Error(Exception): ...
class UnsupportedError(Error): ...

class Program:
    name: str

class Options:
    fast_math: bool
    allow_tf32: bool
    allow_teams: bool
    allow_split_sums: bool
    checks_indices: bool
    allow_bulk_copies: bool
    allow_asynchronous_units: bool
    schedule: int
    layouts: int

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
    call: list[Entry]
    accesses: list[Entry]
    skipped: list[Entry]
    launches: list[Launch]
    compiler_log: str
    shared_bytes: int
    registers: int
    spilled_bytes: int

class DeviceBlock:
    device: str
    def read(self, host: object) -> None: ...

def make_block(target: str, bytes: int, host: object | None) -> DeviceBlock | None: ...

class Lowered:
    plan: bytes
    binary: bytes
    name: str
    target: str
    source: str
    report: Report

class Executable: ...

def watcher_of(arrays: tuple[Any, ...], /) -> int: ...

class Shortcuts:
    def add(
        self,
        options: object,
        arrays: tuple[Any, ...],
        kernel: Executable,
        all: tuple[Any, ...],
        shapes: list[list[int]],
        /,
    ) -> None: ...
    def run(self, options: object, arrays: tuple[Any, ...], /) -> Any: ...

class Kernel:
    executable: Executable
    lowered: Lowered
    report: Report
    outputs: list[int]
    parameters: list[tuple[str, str, bool, list[int] | None, list[int] | None]]
    sizes: list[tuple[bool, int | None, list[list[tuple[str, int]]], list[list[tuple[str, int]]]]]
    device: str
    from_cache: bool
    cache_warning: bytes
    passed_over: bytes
    @overload
    def __init__(self, path: bytes, /) -> None: ...
    @overload
    def __init__(
        self,
        program: Program,
        options: Options,
        target: str,
        simulate: bool,
        flags: Sequence[str],
        out_idx: Sequence[int],
        edit: Callable[[str, str, bool], str] | None,
    ) -> None: ...
    def save(self, path: bytes, /) -> None: ...
    def last_edition(self) -> Kernel: ...
    def call(self, *arguments: object) -> Any: ...
    def plan(
        self, arguments: tuple[object, ...], /
    ) -> tuple[str, list[int], list[int], list[tuple[str, int, int]], list[bytes]]: ...
    def time(self, arguments: tuple[object, ...], repeats: int, /) -> float: ...
    def symbols(self, arguments: tuple[object, ...], /) -> dict[str, int]: ...
    def time_each(self, arguments: tuple[object, ...], count: int, /) -> list[float]: ...
    def outputs_for(self, arguments: tuple[object, ...], /) -> Any: ...

class Forwarder: ...

class StopFlag:
    def heed(self) -> None: ...
    def set(self) -> None: ...

class LayoutTable:
    name: str
    line: int
    shape: list[int]
    elements: list[int]
    threads: list[int]
    slots: list[int]
    opaque_group: int
    offsets: list[int]
    element_bits: int
    first_byte: int

def layout_table(layout: object, /) -> LayoutTable: ...
def inferred_layouts(program: Program, options: Options, lowered: Lowered, /) -> list[LayoutTable]: ...
def cache_limit() -> int: ...
def gpu_count() -> int: ...
def hip_count() -> int: ...
def hiprtc_name() -> bytes: ...
def host_compiler_name() -> bytes: ...
def nvrtc_name() -> bytes: ...
def lower(
    program: Program,
    options: Options,
    target: str,
    variant: int = 0,
    flags: Sequence[str] = (),
    waived: Sequence[int] = (),
) -> Lowered: ...
def passes(program: Program, options: Options, target: str, show: Callable[[str, str], object]) -> None: ...
def inline_headers(program: Program, flags: Sequence[str], /) -> Program: ...
def foreign_calls(program: Program, /) -> list[tuple[str, list[Any]]]: ...
def drop_foreign_calls(program: Program, dropped: Sequence[bool], /) -> Program: ...
def join_team_barriers(program: Program, /) -> Program: ...

class Work:
    matrix_operations: float
    matrix_type: str
    other_operations: float
    copied_bytes: float
    bytes: float
    uncounted: str

def count_work(program: Program, scalars: dict[str, int], tables: dict[str, list[int]], /) -> Work: ...
def metal_probe_source() -> str: ...
def ptx(lowered: Lowered, flags: Sequence[str]) -> str: ...
def assemble(lowered: Lowered, flags: Sequence[str], cuda_version: int | None) -> tuple[bytes, Report]: ...
def enable_cache(enabled: bool, /) -> None: ...
def cache_folder() -> bytes: ...
def program_key(program: Program, options: Options, /) -> bytes: ...
def device_name(target: str, simulate: bool, index: int | None) -> str: ...
def device_facts(
    target: str, simulate: bool, index: int | None, dtype: str, tf32: bool = True
) -> tuple[str, int, int, int]: ...
def device_units(
    target: str, simulate: bool, /
) -> list[tuple[str, int, int, int, int, bool, tuple[str, str, str]]]: ...
def time_on_gpu(run: Callable[[], object], count: int, is_hip: bool, device: int, stream: int, /) -> list[float]: ...
def gpu_present() -> bool: ...
def set_package_folders(folders: Sequence[str], /) -> None: ...
