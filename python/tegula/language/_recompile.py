"""Compiles a function again from its rewritten source, with the closure and the globals that it had."""

from __future__ import annotations

import ast
import copy
import functools
import sys
import threading
from collections.abc import Callable, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any

from tegula.language._source import DEEPEST_SYNTAX, class_of, too_deep
from tegula.language._syntax import Function, load, parameter_names

Rewrite = Callable[[str, Any, str], ast.FunctionDef]
"""Takes a file's name, a copy of a function in it and the name of its class. Gives the function to compile."""

_FRAMES_FOR_A_LEVEL = 8
_recursion_limit = threading.Lock()


@functools.lru_cache(maxsize=1024)
def _compiled(rewrite: Rewrite, definition: Function, filename: str, free: tuple[str, ...], owner: str) -> CodeType:
    """Python's tools for syntax trees recurse, so a long sum or chain of `elif`s needs more room than it gives them."""
    level: list[ast.AST] = [definition]
    depth = 0
    while level := [child for node in level for child in ast.iter_child_nodes(node)]:
        depth += 1
        if depth > DEEPEST_SYNTAX:
            raise too_deep(f"{filename}:{getattr(level[0], 'lineno', definition.lineno)}")
    with _recursion_limit:
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(limit + depth * _FRAMES_FOR_A_LEVEL)
        try:
            return _compile(rewrite, definition, filename, free, owner)
        except RecursionError:
            raise too_deep(f"{filename}:{definition.lineno}") from None
        finally:
            sys.setrecursionlimit(limit)


def _compile(rewrite: Rewrite, definition: Function, filename: str, free: tuple[str, ...], owner: str) -> CodeType:
    parameters = parameter_names(definition)
    copied = copy.deepcopy(definition)
    for node in ast.walk(copied) if "__class__" in free and parameters else ():
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "super" and not node.args:
            # `self` may lose its first place, and the call may move into a lambda.
            node.args = [ast.copy_location(load(name), node) for name in ("__class__", parameters[0])]
    function = rewrite(filename, copied, owner)
    function.name, function.decorator_list, function.returns = "_tegula_body", [], None
    ast.fix_missing_locations(function)
    # Compiling it inside a function with these parameters makes them its free variables, and inside a class of its
    # owner's name gives its `__private` names their meaning.
    module: Any = ast.parse(f"class {owner}:\n def outer({', '.join(free)}): pass")
    module.body[0].body[0].body = [function]
    code = compile(module, filename, "exec", dont_inherit=True)
    for _ in range(3):
        code = next(part for part in code.co_consts if isinstance(part, CodeType))
    return code.replace(co_name=getattr(definition, "name", "<lambda>"))


def recompiled(
    function: FunctionType, definition: Function, rewrite: Rewrite, extra: Mapping[str, Any]
) -> FunctionType:
    """`extra` adds to the closure."""
    cells = {name: CellType(value) for name, value in extra.items()}
    cells.update(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    owner = name if (name := class_of(function)).isidentifier() else "_"  # "_" leaves names as they are
    code = _compiled(rewrite, definition, function.__code__.co_filename, tuple(sorted(cells)), owner)
    return FunctionType(code, function.__globals__, function.__name__, None, tuple(cells[n] for n in code.co_freevars))
