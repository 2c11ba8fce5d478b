"""Finds a function's source, and the values that its annotations name."""

from __future__ import annotations
import __future__

import ast
import contextlib
import dis
import functools
import inspect
import linecache
import os
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

from tegula.language._errors import error, shown

_STARTED = time.time()
STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_TEGULA = os.path.dirname(os.path.dirname(__file__)) + os.sep
_POSTPONED_ANNOTATIONS = __future__.annotations.compiler_flag
_MOST_TEXTS = 8
DEEPEST_SYNTAX = 500
_texts: dict[str, tuple[str, ...]] = {}
"""What each file has been seen to hold, latest first."""


def is_installed(file: str) -> bool:
    """Whether it is a library's, which nobody edits while it runs."""
    return file.startswith((STANDARD_LIBRARY, _TEGULA, "<frozen")) or "site-packages" in file or "dist-packages" in file


def plain_function(function: Callable[..., Any], decorator: str) -> FunctionType:
    """The function under any decorators."""
    inner = inspect.unwrap(function) if callable(function) else function
    if not isinstance(inner, FunctionType):
        raise error(f"{decorator} takes a Python function, not {shown(function)}")
    return inner


def class_of(function: FunctionType) -> str:
    """The name of the innermost class that it is written in, or "" if there is none."""
    path = getattr(function.__code__, "co_qualname", function.__qualname__)  # functools.wraps changes the latter.
    return next(reversed(re.findall(r"(\w+)\.(?!<locals>)", path)), "")


def place_of(function: FunctionType) -> str:
    return f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}"


def too_deep(where: str = "") -> Exception:
    return error(
        f"the source nests deeper than the limit of {DEEPEST_SYNTAX} levels",
        "each operator of a chain and each `elif` is a level: use several statements, or loop over a list",
        where=where,
    )


@functools.lru_cache(maxsize=32)
def _functions(text: str) -> list[ast.FunctionDef | ast.Lambda]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python gave them when it first read the file
            tree = ast.parse(text.removeprefix("\ufeff"))
    except (SyntaxError, ValueError):
        return []
    except RecursionError:
        raise too_deep() from None
    return [node for node in ast.walk(tree) if isinstance(node, (ast.FunctionDef, ast.Lambda))]


@functools.lru_cache(maxsize=32)
def _definitions(text: str) -> dict[tuple[str, int], ast.FunctionDef]:
    """The functions of a file, by name and first line."""
    found = (node for node in _functions(text) if isinstance(node, ast.FunctionDef))
    return {(node.name, (node.decorator_list[0] if node.decorator_list else node).lineno): node for node in found}


@functools.lru_cache(maxsize=32)
def _codes(text: str, flags: int) -> dict[tuple[str, int], CodeType]:
    """The compiled functions of a file, by name and first line."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = [compile(text.removeprefix("\ufeff"), "", "exec", flags, dont_inherit=True)]
    for code in found:
        found += [part for part in code.co_consts if isinstance(part, CodeType)]
    return {(code.co_name, code.co_firstlineno): code for code in reversed(found)}


def _meaning(code: CodeType) -> list[object]:
    """Its instructions, less what depends on whether the rest of its file was compiled with it."""
    steps: list[object] = [code.co_varnames]
    for step in dis.get_instructions(code):
        if step.opname not in ("PUSH_NULL", "EXTENDED_ARG"):
            value = _meaning(step.argval) if isinstance(step.argval, CodeType) else step.argval
            is_jump = step.opcode in dis.hasjrel or step.opcode in dis.hasjabs
            steps.append((step.opname.replace("METHOD", "ATTR"), None if is_jump else (type(value), value)))
    return steps


def _is_edited(file: str) -> bool:
    """Whether the text in `linecache` is from a file on disk that is younger than this process."""
    entry = linecache.cache.get(file, ())
    return len(entry) > 1 and (entry[1] or 0) > _STARTED


def _magic_cells() -> Iterator[str]:
    """The bodies of IPython's cells under a magic such as `%%time`, latest first. Python has no file for those."""
    shell: Any = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    for entry in reversed(list(linecache.cache.values())) if shell else ():
        lines = entry[2] if len(entry) > 2 else []
        if lines and lines[0].startswith("get_ipython().run_cell_magic("):
            call: Any = ast.parse(lines[0], mode="eval").body
            yield shell.transform_cell(call.args[-1].value)


def find_definition(function: FunctionType) -> ast.FunctionDef | None:
    """The source of the code that Python runs, which is not in the file if that has been edited since its import."""
    code, file = function.__code__, function.__code__.co_filename
    place = code.co_name, code.co_firstlineno
    linecache.checkcache(file)
    current = "".join(linecache.getlines(file, function.__globals__))
    texts = _texts.get(file, ())
    if current and current not in texts:
        _texts[file] = (current, *texts[: _MOST_TEXTS - 1])
    # An import hook, such as pytest's, may alter code. So it is compared only where there is doubt.
    if current and not _is_edited(file):
        return _definitions(current).get(place)
    for text in (current, *texts, *(_magic_cells() if file.startswith("<") else ())):
        with contextlib.suppress(SyntaxError, ValueError, KeyError):
            if _meaning(_codes(text, code.co_flags & _POSTPONED_ANNOTATIONS)[place]) == _meaning(code):
                return _definitions(text).get(place)
    return None


def find_lambdas(function: FunctionType) -> list[ast.Lambda]:
    """Those on the line where a lambda starts."""
    code = function.__code__
    found = _functions("".join(linecache.getlines(code.co_filename, function.__globals__)))
    return [node for node in found if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno]


def definition_of(function: FunctionType) -> ast.FunctionDef:
    definition = find_definition(function)
    if definition is None and function.__name__ != "<lambda>" and _is_edited(function.__code__.co_filename):
        raise error(
            f"the file of `{function.__name__}` has been edited since it was imported, so its source is lost",
            "start the program again, or reload the module",
            where=place_of(function),
        )
    if definition is None:
        raise error(
            f"Python has no source for `{function.__name__}`, so it cannot be traced",
            "write it with `def` in a file or a notebook cell, not in `python -c`, exec() or the plain prompt",
            where=place_of(function),
        )
    return definition


def _encloses(outer: CodeType, inner: CodeType) -> bool:
    if outer.co_filename != inner.co_filename:
        return False
    return any(isinstance(part, CodeType) and (part == inner or _encloses(part, inner)) for part in outer.co_consts)


def enclosing_values(function: FunctionType, names: Iterable[str]) -> dict[str, Any]:
    """The values of these names in the running functions that `function` is written in.

    An annotation that Python keeps as text leaves no trace in the closure.
    """
    wanted = set(names) - set(function.__code__.co_freevars)
    values: dict[str, Any] = {}
    # Not this frame: one that names itself keeps every caller's tensors and graphs alive until the collector runs.
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and wanted:
        if frame.f_locals is not frame.f_globals and _encloses(frame.f_code, function.__code__):
            found = {name: value for name, value in frame.f_locals.items() if name in wanted}
            values.update(found)
            wanted -= found.keys()
        frame = frame.f_back
    return values


def closure_values(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    return values
