"""`tegula show`: what the compiler makes of a kernel in a file. It needs no device, and launches nothing."""

from __future__ import annotations

import ast
import contextlib
import importlib
import inspect
import re
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tegula import _core
from tegula._core import Error
from tegula._plot import plot_layout
from tegula.compat._startup.sitecustomize import redirect
from tegula.jit._request import Request, request
from tegula.jit.function import JITFunction
from tegula.jit.kernel import LoweredKernel, _lower
from tegula.language import PrimFunc, Tensor
from tegula.language._errors import shown
from tegula.tuning.tuner import TunedFunction


def _names_in(source: str) -> dict[str, Any]:
    """Imports a file or a module. What is under `if __name__ == "__main__"` does not run."""
    redirect()
    sys.argv = [source]
    if Path(source).is_file():
        contents = Path(source).read_bytes()
        if contents.startswith(b"tegula-kernel "):
            raise Error(f"{source} is an exported kernel\n  hint: tegula.load(path) has its report and source")
        if b"\0" in contents and not source.endswith(".pyc"):
            raise Error(
                f"{source} is not Python source, since it has null bytes\n  hint: if it is text, save it as UTF-8"
            )
        sys.path.insert(0, str(Path(source).resolve().parent))
        return runpy.run_path(source)
    if not source.endswith(".py") and all(part.isidentifier() for part in source.split(".")):
        sys.path.insert(0, "")
        try:
            return vars(importlib.import_module(source))
        except ModuleNotFoundError as failure:
            if not f"{source}.".startswith(f"{failure.name}."):
                raise
    raise Error(f"there is no file or module `{source}`")


def _may_be_kernel(value: object) -> bool:
    if inspect.isfunction(value):
        return not {"prim_func", "jit"}.isdisjoint(value.__code__.co_names)
    return isinstance(value, (PrimFunc, JITFunction, TunedFunction, LoweredKernel))


def _find(place: str) -> tuple[str, Any]:
    source, colon, name = place.rpartition(":")
    if not colon or Path(place).is_file():
        source, name = place, ""
    names = _names_in(source)
    kernels = [each for each, value in names.items() if _may_be_kernel(value) and not each.startswith("_")]
    if not name and len(kernels) == 1:
        name = kernels[0]
    first, *rest = name.split(".")
    with contextlib.suppress(KeyError, AttributeError):
        found = names[first]
        for attribute in rest:
            found = getattr(found, attribute)
        return name, found
    raise Error(
        (f"{source} has no `{name}`" if name else f"name a kernel, as in {source}:KERNEL")
        + (f"\n  hint: it has {', '.join(kernels)}" if kernels else "\n  hint: no kernel is at its top level")
    )


def _value(text: str) -> Any:
    """A Python literal, a tensor such as float16[128,64], or else the text itself."""
    if tensor := re.fullmatch(r"(\w+)\[([\d, ]+)\]", text):
        return Tensor([int(extent) for extent in re.findall(r"\d+", tensor[2])], tensor[1])
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return {"true": True, "false": False}.get(text, text)


def _parse(words: Sequence[str]) -> tuple[list[Any], dict[str, Any]]:
    parts = [re.fullmatch(r"([\w.]+)=(.*)", word, re.DOTALL) or word for word in words]
    positional = [_value(part) for part in parts if isinstance(part, str)]
    return positional, {part[1]: _value(part[2]) for part in parts if not isinstance(part, str)}


def _traced(name: str, found: Any, words: Sequence[str], target: str | None, configs: dict[str, Any]) -> Request:
    arguments, keywords = _parse(words)
    if isinstance(found, TunedFunction):
        # The first configuration stands in for the best, except where the arguments say otherwise.
        tuned = found._configs(*arguments, **keywords) if callable(found._configs) else found._configs
        given = found._given(tuple(arguments), keywords)
        first = {key: value for key, value in next(iter(tuned)).items() if key not in given}
        if "pass_configs" not in found._function.signature.parameters:
            configs = {**(first.pop("pass_configs", None) or {}), **configs}
        found, keywords = found._function, first | keywords
    if isinstance(found, JITFunction):
        own = found._options
        configs = {**(own["pass_configs"] or {}), **configs}
        return request(found.get_tir(*arguments, **keywords), target or own["target"], configs)
    if isinstance(found, (PrimFunc, LoweredKernel)) and words:
        raise Error(f"`{name}` is already traced and takes no arguments, but got {' '.join(words)}")
    if isinstance(found, PrimFunc):
        return request(found, target, configs)
    if isinstance(found, LoweredKernel) and found._origin is not None:
        if configs:
            raise Error(f"`{name}` is already compiled, so --config cannot change it")
        return found._origin._replace(target=target or found.target)
    if not callable(found):
        raise Error(f"`{name}` must be a T.prim_func, a jit function or a function that gives one, not {shown(found)}")
    try:
        inspect.signature(found).bind(*arguments, **keywords)
    except TypeError as failure:
        hint = f"its parameters are {inspect.signature(found)}; put their values after its name"
        raise Error(f"wrong call of `{name}`: {failure}\n  hint: {hint}") from None
    return _traced(f"{name}(...)", found(*arguments, **keywords), [], target, configs)


def request_for(place: str, words: Sequence[str], target: str | None, configs: Sequence[str]) -> Request:
    """Finds and traces the kernel. What its file prints goes to standard error."""
    flags, valued = _parse(configs)
    with contextlib.redirect_stdout(sys.stderr):
        return _traced(*_find(place), words, target, dict.fromkeys(map(str, flags), True) | valued)


def show_report(origin: Request, assemble: bool) -> None:
    lowered = _core.lower(*origin)
    if assemble and not lowered.target.startswith("cuda"):
        raise Error(f"--registers is for CUDA, but the target is {lowered.target}")
    report = _core.assemble(lowered, [], None)[1] if assemble else lowered.report
    print(f"{lowered.name} for {lowered.target}\n{report}")


def show_layouts(origin: Request, path: Path, buffers: Sequence[str] | None, corner: tuple[int, int] | None) -> None:
    if not path.suffix:
        raise Error(f"--layouts needs a file's name with an ending, such as {path}.png")
    plot_layout(_lower(origin), path.parent, path.stem, formats=path.suffix[1:], buffer=buffers, corner=corner)


def _without_retries(stages: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """A launch that does not fit in shared memory goes back to the first pass before it has reached the last."""
    kept, attempt = stages[:1], {}
    for name, ir in stages[1:]:
        attempt[name] = ir
        if name == stages[-1][0]:
            kept += attempt.items()
    return kept


def show_ir(origin: Request, wanted: str | None) -> None:
    """Prints the IR after one pass or "all", or with None the passes' names. A failing compile shows how far it got."""
    stages: list[tuple[str, str]] = []
    try:
        _core.passes(*origin, lambda name, ir: stages.append((name, ir)))
        stages = _without_retries(stages)
    finally:
        names = dict.fromkeys(name for name, _ in stages)
        for name in names if wanted is None else ():
            print(name)
        for name, ir in stages:
            if wanted in (name, "all"):
                print(f"==== {name}\n{ir}" if wanted == "all" else ir, end="")
    if wanted not in (None, "all", *names):
        raise Error(f"no pass is named `{wanted}`\n  hint: the passes are {', '.join(names)}")
