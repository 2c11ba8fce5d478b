"""Rewrites a traced function so that its statements call a `Scope`, which runs them as Python or traces them."""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterable, Sequence
from types import FunctionType
from typing import Any

from tegula.language._recompile import recompiled
from tegula.language._source import definition_of
from tegula.language._syntax import (
    SCOPE,
    Function,
    Observer,
    assignment,
    comparison,
    delayed,
    has_call,
    in_place,
    index_value,
    invoke,
    is_counter,
    load,
    names_in,
    parameter_names,
    plain_parameters,
    target_names,
)

_TESTING = ("if_then_else", "Select", "assume", "device_assert", "Not")


def _named(target: ast.expr | None, value: ast.expr) -> ast.expr:
    """`value`, evaluated once the scope knows what it will be called."""
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
        pairs = zip(target.elts, value.elts, strict=True)
        return ast.Tuple(
            [part if isinstance(part, ast.Starred) else _named(name, part) for name, part in pairs], ast.Load()
        )
    return ast.BoolOp(ast.Or(), [invoke("expect", *target_names(target)), value])


def _through(method: str, operand: ast.expr, *arguments: int) -> ast.expr:
    """An operand, which may be starred or a slice, passed through a method of the scope."""
    if isinstance(operand, ast.Starred):
        return ast.Starred(invoke(method, ast.Tuple([operand], ast.Load()), *arguments), ast.Load())
    return invoke(method, index_value(operand) if isinstance(operand, ast.Slice) else operand, *arguments)


def _tested(nodes: Iterable[ast.AST]) -> set[ast.AST]:
    """The expressions of which only the truth counts. `nodes` has each parent before its children."""
    found: set[ast.AST] = set()
    for node in nodes:
        if isinstance(node, (ast.If, ast.IfExp, ast.While, ast.Assert)):
            found.add(node.test)
        elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            found.add(node.operand)
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) in _TESTING:
            found.update(node.args[:1])
        elif isinstance(node, ast.BoolOp) and node in found:
            found.update(node.values)
    return found


def _free_names(inner: Function) -> set[str]:
    bound = {name.id for name in names_in(inner, ast.Store)}.union(parameter_names(inner))
    return {name.id for name in names_in(inner, ast.Load)} - bound


def _recalled(function: ast.FunctionDef) -> dict[ast.AST, list[str]]:
    """For each read of a name, those that it reads of the names that a loop assigns."""
    nodes = list(ast.walk(function))[1:]
    loops = (node for node in nodes if isinstance(node, (ast.For, ast.While)))
    assigned = {name.id for loop in loops for statement in loop.body for name in names_in(statement, ast.Store)}
    reads = {name: {name} for name in assigned}
    hidden: set[ast.AST] = set()
    for node in nodes:
        own: Iterable[str] = ()
        if isinstance(node, ast.FunctionDef):
            reads[node.name] = _free_names(node) & assigned
        elif isinstance(node, ast.Assign) and isinstance(node.value, ast.Lambda):
            reads[target_names(node.targets[0])[0]] = _free_names(node.value) & assigned
        elif isinstance(node, ast.Lambda):
            own = parameter_names(node)
        elif isinstance(node, (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)):
            own = [name.id for clause in node.generators for name in names_in(clause.target, ast.Store)]
        hidden.update(name for name in (names_in(node, ast.Load) if own else ()) if name.id in own)
    names = (node for node in nodes if isinstance(node, ast.Name) and node not in hidden)
    return {name: sorted(reads[name.id]) for name in names if reads.get(name.id)}


class _Rewriter(Observer):
    def __init__(self, filename: str, function: ast.FunctionDef, owner: str) -> None:
        super().__init__(filename, function, owner)
        self._tested = _tested(ast.walk(function))
        self._recalled = _recalled(function)
        self._loops: list[str] = []
        self._bound: list[str] = []  # every binding so far, in source order

    def _expire(self, since: int) -> list[ast.stmt]:
        """Deletes the names whose block has just ended, so that any use of them fails."""
        return [
            ast.If(
                invoke("expired", name),
                [assignment(name, ast.Constant(None)), ast.Delete([ast.Name(name, ast.Del())])],
                [],
            )
            for name in dict.fromkeys(self._bound[since:])
        ]

    def _binding(self, target: ast.Name, value: ast.expr, method: str = "assign", updates: bool = False) -> ast.expr:
        name = target.id
        if name in self._outer:
            return invoke("assign_outer", name, value, delayed(load(name)), updates)
        if name in self._shared:
            value = invoke("renew", value, delayed(load(name)))
        self._bound.append(name)
        if method == "assign" and name in self._parameters:
            return invoke("assign_parameter", name, value, target in self._dead)
        return invoke(method, name, value)

    def _bind(self, target: ast.expr, value: ast.expr, method: str = "assign", updates: bool = False) -> list[ast.stmt]:
        if isinstance(target, ast.Name):
            return [assignment(target.id, self._binding(target, value, method, updates))]
        if isinstance(target, (ast.Tuple, ast.List)):
            names = [self._temporary() for _ in target.elts]
            places: list[ast.expr] = []
            rest: list[ast.stmt] = []
            for name, part in zip(names, target.elts, strict=True):
                place = ast.Name(name, ast.Store())
                places.append(ast.Starred(place, ast.Store()) if isinstance(part, ast.Starred) else place)
                rest += self._bind(part.value if isinstance(part, ast.Starred) else part, load(name), method)
            starred = any(isinstance(part, ast.Starred) for part in target.elts)
            values = invoke("unpack", value, method == "assign", starred, *target_names(target))
            return [ast.Assign([ast.Tuple(places, ast.Store())], values), *rest]
        holds = has_call(target)
        value = invoke("hold", value) if holds else value
        if isinstance(target, ast.Subscript):
            owner, index = self.visit(target.value), index_value(self.visit(target.slice))
            index = invoke("release", index, 1) if holds else index
            return [self._store("store", target, value, owner, index, updates)]
        assert isinstance(target, ast.Attribute)
        owner = invoke("release", self.visit(target.value), 1) if holds else self.visit(target.value)
        return [self._store("store_attribute", target, value, owner, self._mangled(target.attr), updates)]

    # ---- Assignments.

    def visit_Assign(self, node: ast.Assign) -> list[ast.stmt]:
        first, whole = node.targets[0], node.value
        if len(node.targets) == 1 and isinstance(whole, ast.BinOp) and is_counter(first, whole):
            update = ast.BinOp(self._read(whole.left, True), whole.op, self.visit(whole.right))
            return self._bind(first, _named(first, update), updates=True)
        value = _named(first, self.visit(whole))
        if len(node.targets) == 1:
            return self._bind(first, value)
        name = self._temporary()
        bindings = [statement for target in node.targets for statement in self._bind(target, load(name))]
        return [assignment(name, invoke("snapshot", "value", value)), *bindings]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> list[ast.stmt]:
        if node.value is not None:
            return self.visit_Assign(ast.Assign([node.target], node.value))
        if not isinstance(node.target, ast.Name) or node.target.id not in self._parameters:
            return [ast.Pass()]
        name = node.target.id
        return [assignment(name, invoke("declare", name, load(name), node.annotation))]

    def visit_AugAssign(self, node: ast.AugAssign) -> list[ast.stmt]:
        target, holds = node.target, has_call(node.value)
        setup: list[ast.stmt] = []
        if not isinstance(target, ast.Name):
            owner = self._temporary()
            setup.append(assignment(owner, self.visit(target.value)))
            target.value = load(owner)
        if isinstance(target, ast.Subscript):
            index = self._temporary()
            key = index_value(self.visit(target.slice))
            setup.append(assignment(index, invoke("hold", key) if holds else key))
            target.slice = load(index)
        old = copy.copy(target)
        old.ctx = ast.Load()
        self._recalled[old] = self._recalled.get(target, [])
        result = self._temporary()
        first, second = self._read(old, True), self.visit(node.value)
        if holds:
            first, second = invoke("hold", first), invoke("release", second, 1 + isinstance(target, ast.Subscript))
        update = assignment(result, in_place(node.op, target_names(target)[0], load(result), second))
        return [*setup, assignment(result, first), update, *self._bind(target, load(result), updates=True)]

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        return ast.NamedExpr(node.target, self._binding(node.target, self.visit(node.value)))

    def _capture_defaults(self, node: Any) -> Any:
        arguments = node.args
        arguments.defaults = [invoke("captured", value) for value in arguments.defaults]
        arguments.kw_defaults = [value and invoke("captured", value) for value in arguments.kw_defaults]
        for value in filter(None, arguments.defaults + arguments.kw_defaults):
            ast.fix_missing_locations(ast.copy_location(value, node))
        return node

    visit_FunctionDef = _capture_defaults

    def visit_Lambda(self, node: ast.Lambda) -> Any:
        return self._capture_defaults(self.generic_visit(node))

    # ---- Reads.

    def _read(self, node: Any, updates: bool = False) -> Any:
        names = self._recalled.get(node) if isinstance(node.ctx, ast.Load) else None
        value = super()._read(node, updates)
        return invoke("recall", value, updates, *names) if names else value

    def _in_order(self, operands: Sequence[ast.expr]) -> list[ast.expr]:
        """Visits operands. A variable among them is read where it stands, though a later call may store to it."""
        last = max((place for place, operand in enumerate(operands) if place and has_call(operand)), default=0)
        held = [place for place in range(last) if not isinstance(operands[place], (ast.Constant, ast.BinOp))]
        results = [self.visit(operand) for operand in operands]
        for place in held:
            results[place] = _through("hold", results[place])
        if held:
            results[last] = _through("release", results[last], len(held))
        return results

    def visit_Tuple(self, node: ast.Tuple | ast.List) -> ast.AST:
        if not isinstance(node.ctx, ast.Load):
            return self.generic_visit(node)
        node.elts = self._in_order(node.elts)
        return node

    visit_List = visit_Tuple

    def visit_Slice(self, node: ast.Slice) -> ast.expr:
        return ast.Slice(*self._in_order([end or ast.Constant(None) for end in (node.lower, node.upper, node.step)]))

    # ---- Control flow.

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        branch, choice, since = self._temporary(), self._temporary(), len(self._bound)
        test = invoke("test", self.visit(node.test), on=choice)
        result = [
            assignment(choice, invoke("choice")),
            assignment(branch, invoke("branch", invoke("count_reads"), test)),
        ]
        result.append(ast.If(invoke("then", on=branch), self.statements(node.body), []))
        if node.orelse:
            result.append(
                ast.If(invoke("otherwise", on=branch), self._expire(since) + self.statements(node.orelse), [])
            )
        return [*result, ast.Expr(invoke("close", on=branch)), ast.Expr(invoke("end", on=choice)), *self._expire(since)]

    def _loop_body(self, loop: str, node: ast.For | ast.While) -> tuple[list[ast.stmt], list[ast.stmt]]:
        self._loops.append(loop)
        body = self.statements(node.body)
        self._loops.pop()
        otherwise = self.statements(node.orelse)
        return body, [ast.Expr(invoke("otherwise", on=loop)), *otherwise] if otherwise else []

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        loop, item = self._temporary(), self._temporary()
        source = self.visit(node.iter)
        if isinstance(source, ast.Call) and isinstance(source.func, ast.Name) and source.func.id == "range":
            source.func = invoke("range", source.func)
        since = len(self._bound)
        bindings = self._bind(node.target, load(item), "introduce")
        body, otherwise = self._loop_body(loop, node)
        return [
            assignment(loop, invoke("loop", _named(node.target, source), *target_names(node.target))),
            ast.For(ast.Name(item, ast.Store()), invoke("values", on=loop), bindings + body, otherwise),
            ast.Expr(invoke("close", on=loop)),
            *self._expire(since),
        ]

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        loop, since = self._temporary(), len(self._bound)
        endless = isinstance(node.test, ast.Constant) and bool(node.test.value)
        test = invoke("test", self._lazily(node.test), on=loop)
        return [
            assignment(loop, invoke("while_loop", endless)),
            ast.While(test, *self._loop_body(loop, node)),
            ast.Expr(invoke("close", on=loop)),
            *self._expire(since),
        ]

    def visit_Break(self, node: ast.Break | ast.Continue) -> ast.stmt:
        return ast.If(invoke("jump", isinstance(node, ast.Break), on=self._loops[-1]), [node], [])

    visit_Continue = visit_Break

    def visit_With(self, node: ast.With) -> list[ast.stmt]:
        since = len(self._bound)
        bindings: list[ast.stmt] = []
        item, *others = node.items
        value = self._temporary()
        entered = _named(item.optional_vars, self._manager(item.context_expr))
        manager = ast.withitem(entered, ast.Name(value, ast.Store()))
        if item.optional_vars:
            bindings = self._bind(item.optional_vars, load(value), "introduce")
        body = self.visit_With(ast.With(others, node.body)) if others else self.statements(node.body)
        return [ast.With([manager], bindings + body), *self._expire(since)]

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        return ast.Return(invoke("result", self.visit(node.value) if node.value else ast.Constant(None)))

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        message = self._lazily(node.msg) if node.msg else ast.Constant(None)
        return ast.Expr(invoke("check", ast.unparse(node.test), self.visit(node.test), message))

    # ---- Expressions that Python would decide by itself.

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        first, *rest = node.values
        return invoke(
            "chain", isinstance(node.op, ast.And), node in self._tested, self.visit(first), *map(self._lazily, rest)
        )

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return invoke("negate", self.visit(node.operand))
        return self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        return invoke("choose", self.visit(node.test), self._lazily(node.body), self._lazily(node.orelse))

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) == 1 and isinstance(node.ops[0], (ast.Is, ast.IsNot)):
            return comparison(self.visit(node.left), node.ops[0], self.visit(node.comparators[0]))
        if len(node.ops) == 1:
            left, right = self._in_order([node.left, *node.comparators])
            return comparison(left, node.ops[0], right)
        links: list[ast.expr] = []
        for op, right in zip(node.ops, node.comparators, strict=True):
            links += [ast.Lambda(plain_parameters("ab"), comparison(load("a"), op, load("b"))), self._lazily(right)]
        return invoke("compare", self.visit(node.left), *links)


def _traced(filename: str, function: ast.FunctionDef, owner: str) -> ast.FunctionDef:
    function.body = _Rewriter(filename, function, owner).statements(function.body)
    function.args = plain_parameters([SCOPE, *parameter_names(function)])
    return function


def rewritten(function: FunctionType, extra: dict[str, Any]) -> FunctionType:
    """A function that takes a Scope and then each parameter of `function`. `extra` adds to its closure."""
    return recompiled(function, definition_of(function), _traced, extra)
