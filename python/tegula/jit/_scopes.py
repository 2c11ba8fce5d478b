"""Which names are a function's own at each place in its source, by Python's rules."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


@dataclass(frozen=True)
class Names:
    """The names at one place."""

    owner: str
    """The innermost class, or "" outside any."""
    own: Mapping[str, tuple[ast.expr, Names] | None] = field(default_factory=dict)
    """The local ones, each with its default if it is a parameter of an inner function."""
    shared: frozenset[str] = frozenset()
    """Those declared global or nonlocal."""

    def mangled(self, name: str) -> str:
        """A name as Python keeps it, which differs for a `__private` one."""
        owner = self.owner.lstrip("_")
        return f"_{owner}{name}" if owner and name.startswith("__") and not name.endswith("__") else name


def _parts(node: ast.AST) -> tuple[list[ast.AST], Sequence[ast.AST]]:
    """Its children that are evaluated where it stands, and those in a scope of its own."""
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, _Comprehension):
        first = node.generators[0]
        return [first.iter], [first.target, *first.ifs, *(child for child in children if child is not first)]
    if isinstance(node, ast.Lambda):
        return [node.args], [node.body]
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [child for child in children if not isinstance(child, ast.stmt)], node.body
    return children, []


def _parameters(function: _Function) -> list[ast.arg]:
    return [node for node in ast.iter_child_nodes(function.args) if isinstance(node, ast.arg)]


def _defaults(arguments: ast.arguments, outer: Names) -> dict[str, tuple[ast.expr, Names]]:
    positional = zip(reversed(arguments.posonlyargs + arguments.args), reversed(arguments.defaults), strict=False)
    pairs = *positional, *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    return {parameter.arg: (default, outer) for parameter, default in pairs if default}


def _in_function(function: _Function, outer: Names) -> Names:
    bound = {parameter.arg for parameter in _parameters(function)}
    declared: dict[str, ast.AST] = {}
    waiting = list(_parts(function)[1])
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            bound.add(node.id)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            bound.add(node.name)
        elif isinstance(node, ast.Global | ast.Nonlocal):
            declared |= dict.fromkeys(node.names, node)
        if isinstance(node, ast.comprehension):  # Its target is its own, but a `:=` in it binds here.
            waiting += [node.iter, *node.ifs]
        else:
            waiting += ast.iter_child_nodes(node) if isinstance(node, _Comprehension) else _parts(node)[0]
    seen = {name: value for name, value in outer.own.items() if not isinstance(declared.get(name), ast.Global)}
    return Names(outer.owner, seen | dict.fromkeys(bound - declared.keys()), frozenset(declared))


def _inside(node: ast.AST, outer: Names) -> Names:
    if isinstance(node, _Function):
        inner = _in_function(node, outer)
        return replace(inner, own={**inner.own, **_defaults(node.args, outer)})
    if isinstance(node, _Comprehension):
        targets = (part for clause in node.generators for part in ast.walk(clause.target))
        bound = (part.id for part in targets if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store))
        return replace(outer, own={**outer.own, **dict.fromkeys(bound)})
    assert isinstance(node, ast.ClassDef)
    return Names(node.name, outer.own)  # What it binds hides nothing from its methods, nor from `size = size`.


def _annotations(function: _Function) -> Iterator[ast.AST]:
    for annotation in filter(None, (parameter.annotation for parameter in _parameters(function))):
        if isinstance(annotation, ast.Constant) and isinstance(annotation.value, str):
            with contextlib.suppress(SyntaxError, ValueError):
                annotation = ast.parse(annotation.value.strip(), mode="eval").body
        yield annotation


def lookups(function: _Function, owner: str) -> Iterator[tuple[ast.AST, Names]]:
    """The nodes of a function in the class `owner`, each with its names. Those that only bind a name are left out."""
    outer = Names(owner)
    inner = _in_function(function, outer)
    waiting = [(node, inner) for node in _parts(function)[1]] + [(function.args, outer)]
    # An annotation that Python keeps as text may name the compile-time arguments too.
    waiting += [(node, names) for node in _annotations(function) for names in (outer, inner)]
    while waiting:
        node, names = waiting.pop()
        if not isinstance(node, ast.Name) or isinstance(node.ctx, ast.Load) or node.id in names.shared:
            yield node, names
        outside, inside = _parts(node)
        waiting += [(child, names) for child in outside]
        if inside:
            inner = _inside(node, names)
            waiting += [(child, inner) for child in inside]
        if isinstance(node, _Function):
            waiting += [(child, names) for child in _annotations(node)]
