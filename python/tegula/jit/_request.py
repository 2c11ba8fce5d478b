"""Checks the arguments of `tegula.compile`, and puts them in the compiler's terms."""

from __future__ import annotations

import operator
import shlex
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from tegula import _core
from tegula._core import Error
from tegula._settings import target_or_default
from tegula.jit.pass_config import PassConfigKey, _options
from tegula.language import PrimFunc


class Request(NamedTuple):
    """The first arguments of each of the extension's ways to compile."""

    program: _core.Program
    options: _core.Options
    target: str


def request(func: PrimFunc, target: str | None, pass_configs: Mapping[Any, object] | None) -> Request:
    if not isinstance(func, PrimFunc):
        is_jit = hasattr(func, "get_tir")
        hint = "pass what its get_tir(...) gives" if is_jit else "decorate the function with @T.prim_func"
        raise Error(f"expected a T.prim_func, but got {func!r}\n  hint: {hint}")
    options, program = _options(func.pass_configs, pass_configs), func.program
    if {**func.pass_configs, **(pass_configs or {})}.get(PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC):
        program = _core.join_team_barriers(program)
    return Request(program, options, target_or_default(target))


def output_indices(func: PrimFunc, out_idx: Any) -> list[int]:
    if out_idx is not None and func.out_idx is not None:
        raise Error("out_idx cannot be given for a program that makes its outputs with T.empty")
    out_idx = func.out_idx if out_idx is None else out_idx
    if out_idx is None:
        return []
    try:
        indices = [operator.index(index) for index in (out_idx if isinstance(out_idx, Iterable) else [out_idx])]
    except TypeError:
        indices = None
    if indices is None or any(abs(index) > sys.maxsize for index in indices):
        raise Error(f"out_idx must be a parameter's index or a list of them, but got {out_idx!r}")
    return indices


def all_flags(func: PrimFunc, pass_configs: Mapping[Any, object] | None, compile_flags: Any) -> list[str]:
    """Those that the program's body, `pass_configs` and `compile_flags` give, in that order."""
    layers = func.pass_configs, pass_configs or {}
    return _flag_words([*(layer.get(PassConfigKey.TL_DEVICE_COMPILE_FLAGS) or None for layer in layers), compile_flags])


def compiler_flags(func: PrimFunc, pass_configs: Mapping[Any, object] | None, compile_flags: Any) -> list[str]:
    """`all_flags`, and those that other options stand for. The latter are in no tuning key."""
    wants_lines = {**func.pass_configs, **(pass_configs or {})}.get(PassConfigKey.TL_EMIT_LINE_DIRECTIVES)
    return all_flags(func, pass_configs, compile_flags) + (["-lineinfo"] if wants_lines else [])


def _flag_words(compile_flags: Any) -> list[str]:
    if compile_flags is None:
        return []
    if isinstance(compile_flags, list | tuple):
        return [flag for part in compile_flags for flag in _flag_words(part)]
    if not isinstance(compile_flags, str):
        raise Error(f"compile_flags must be a string or a list of strings, but got {compile_flags!r}")
    try:
        return shlex.split(compile_flags)
    except ValueError as error:
        raise Error(f"compile_flags {compile_flags!r} cannot be split into words: {error}") from None
