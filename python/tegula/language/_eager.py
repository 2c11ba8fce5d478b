"""Tells from its source whether a jit function is itself a program, and which parameters it takes at run time."""

from __future__ import annotations

import ast
import re
from types import FunctionType

from tegula import _core
from tegula.language._functions import Program, bare_annotations, own_nodes
from tegula.language._interface import as_parameter_type
from tegula.language._memory import TensorType
from tegula.language._source import find_definition

_PYTHON_TYPE = re.compile(r"int|float|bool|str|(\w+\.)*dtype")
_TENSOR_TYPE = re.compile(r"(Tensor|Buffer)[(\[]")


def _last_name(node: ast.AST) -> str | None:
    node = node.func if isinstance(node, ast.Call) else node
    return getattr(node, "attr", getattr(node, "id", None))


def is_eager(function: FunctionType) -> bool:
    """Whether the function is itself the program, rather than one that makes a T.prim_func."""
    definition = find_definition(function)
    if definition is None:
        return any(isinstance(annotation, TensorType) for annotation in function.__annotations__.values()) or (
            "Kernel" in function.__code__.co_names
        )
    names = {_last_name(node) for node in own_nodes(definition)}
    inner = (node for node in own_nodes(definition) if isinstance(node, ast.FunctionDef))
    if "prim_func" in names or any(_last_name(mark) == "prim_func" for node in inner for mark in node.decorator_list):
        return False
    annotations = [argument.annotation for argument in own_nodes(definition.args) if isinstance(argument, ast.arg)]
    has_tensor = any(_TENSOR_TYPE.search(ast.unparse(node)) for node in annotations if node)
    return has_tensor or "Kernel" in names or bool(bare_annotations(definition))


def run_time_parameters(program: Program) -> set[str]:
    names = {name for name, node in program.bare.items() if not _PYTHON_TYPE.fullmatch(ast.unparse(node))}
    for name in program.names:
        text = program.function.__annotations__.get(name)
        if type(text) is str and _TENSOR_TYPE.search(text):
            names.add(name)  # it may name compile-time arguments, so it is evaluated when they are known
            continue
        try:
            if as_parameter_type(program.annotation(name, {})) is not None:
                names.add(name)
        except _core.Error:  # an annotation for type checkers only
            continue
    return names
