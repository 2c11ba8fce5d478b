"""Rewrites the plain functions that a kernel calls, so that an `Access` sees their reads, stores and calls.

Their names and their control flow stay Python's.
"""

from __future__ import annotations

import ast
import copy
import sys
import weakref
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from tegula.language._recompile import recompiled
from tegula.language._source import find_definition, find_lambdas, is_installed
from tegula.language._syntax import (
    SCOPE,
    Function,
    Observer,
    assignment,
    comparison,
    delayed,
    has_binding,
    has_call,
    in_place,
    index_value,
    invoke,
    is_counter,
    load,
    parameter_names,
    target_names,
)

_sources: weakref.WeakKeyDictionary[CodeType, dict[str, Function | None]] = weakref.WeakKeyDictionary()
"""By a function's code, and then by its file, which the equality of code ignores."""


def _has_place(target: ast.expr) -> bool:
    return any(isinstance(node, (ast.Attribute, ast.Subscript)) for node in ast.walk(target))


class _Rewriter(Observer):
    def _bind(self, target: ast.expr, value: ast.expr, updates: bool = False) -> list[ast.stmt]:
        if isinstance(target, ast.Subscript):
            owner, index = self.visit(target.value), index_value(self.visit(target.slice))
            return [self._store("store", target, value, owner, index, updates)]
        if isinstance(target, ast.Attribute):
            owner, name = self.visit(target.value), self._mangled(target.attr)
            return [self._store("store_attribute", target, value, owner, name, updates)]
        if isinstance(target, ast.Name):
            if target.id in self._outer:
                value = invoke("assign_outer", target.id, value, delayed(load(target.id)), updates)
            elif target.id in self._parameters or target in self._dead:
                value = invoke("lost", target.id, load(target.id), value, target in self._dead)
            return [assignment(target.id, value)]
        assert isinstance(target, (ast.Tuple, ast.List))
        places: list[ast.expr] = []
        rest: list[ast.stmt] = []
        for part in target.elts:
            place = ast.Name(self._temporary(), ast.Store())
            places.append(ast.Starred(place, ast.Store()) if isinstance(part, ast.Starred) else place)
            rest += self._bind(part.value if isinstance(part, ast.Starred) else part, load(place.id))
        stores = _has_place(target) or not self._outer.isdisjoint(target_names(target))
        return [ast.Assign([ast.Tuple(places, ast.Store())], invoke("values", value) if stores else value), *rest]

    def visit_Assign(self, node: ast.Assign) -> list[ast.stmt]:
        first, whole = node.targets[0], node.value
        if len(node.targets) == 1 and isinstance(whole, ast.BinOp) and is_counter(first, whole):
            return self._bind(first, ast.BinOp(self._read(whole.left, True), whole.op, self.visit(whole.right)), True)
        name = self._temporary()
        value = assignment(name, self.visit(whole))
        return [value, *(statement for target in node.targets for statement in self._bind(target, load(name)))]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> list[ast.stmt]:
        return [ast.Pass()] if node.value is None else self.visit_Assign(ast.Assign([node.target], node.value))

    def visit_AugAssign(self, node: ast.AugAssign) -> list[ast.stmt]:
        target = node.target
        setup: list[ast.stmt] = []
        if not isinstance(target, ast.Name):
            setup.append(assignment(owner := self._temporary(), self.visit(target.value)))
            target.value = load(owner)
        if isinstance(target, ast.Subscript):
            setup.append(assignment(index := self._temporary(), index_value(self.visit(target.slice))))
            target.slice = load(index)
        old = copy.copy(target)
        old.ctx = ast.Load()
        update = in_place(node.op, "value", self._read(old, True), self.visit(node.value))
        return [*setup, *self._bind(target, update, True)]

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        choice = self._temporary()
        self.generic_visit(node)
        node.test = ast.copy_location(invoke("test", node.test, on=choice), node.test)
        return [assignment(choice, invoke("choice")), node, ast.Expr(invoke("end", on=choice))]

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        node.iter = invoke("whole", node.iter)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) > 1:
            return self.generic_visit(node)
        return comparison(self.visit(node.left), node.ops[0], self.visit(node.comparators[0]))

    def _is_lazy(self, node: ast.Call) -> bool:
        """Only a call can have an effect. Without one, the choice is made as it is in a function with no source."""
        sides = [*node.args[1:], *(keyword.value for keyword in node.keywords)]
        return super()._is_lazy(node) and any(map(has_call, sides)) and not any(map(has_binding, sides))


def _rewrite(filename: str, source: Function, owner: str) -> ast.FunctionDef:
    function: Any = ast.copy_location(ast.parse("def function(): pass").body[0], source)
    body = [ast.copy_location(ast.Return(source.body), source)] if isinstance(source, ast.Lambda) else source.body
    function.body = _Rewriter(filename, source, owner).statements(body)
    function.args = source.args
    function.args.defaults, function.args.kw_defaults = [], [None] * len(source.args.kwonlyargs)
    for node in ast.walk(function.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    return function  # type: ignore[no-any-return]


def _source_of(function: FunctionType) -> Function | None:
    """That of a function of the user's, or of a library of kernels."""
    code, language = function.__code__, sys.modules[__name__.rpartition(".")[0]]
    if "locals" in code.co_names:  # It would see the rewriter's own names.
        return None
    if SCOPE in code.co_freevars or str(function.__globals__.get("__name__")).startswith("tegula.language"):
        return None
    if is_installed(code.co_filename) and not any(value is language for value in function.__globals__.values()):
        return None
    found: list[Any] = find_lambdas(function) if code.co_name == "<lambda>" else [find_definition(function)]
    fitting = [node for node in found if node and set(parameter_names(node)) <= set(code.co_varnames)]
    return fitting[0] if len(fitting) == 1 else None


def observed(function: FunctionType, make_access: Callable[[], object]) -> FunctionType:
    """A function that does what `function` does, through an `Access` if its source can be found."""
    known, file = _sources.setdefault(function.__code__, {}), function.__code__.co_filename
    if file not in known:
        known[file] = _source_of(function)
    if (source := known[file]) is None:
        return function
    result = recompiled(function, source, _rewrite, {SCOPE: make_access()})
    result.__defaults__, result.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return result
