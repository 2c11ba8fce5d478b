"""Rewrites a function so that its statements call a `Scope`, which runs them as Python or traces them."""

from __future__ import annotations

import ast
import builtins
import copy
import functools
import itertools
import sys
import threading
from collections.abc import Iterable, Sequence
from types import CellType, CodeType, FunctionType
from typing import Any

from tegula.language._errors import error
from tegula.language._source import DEEPEST_SYNTAX, class_of, definition_of, too_deep

_SCOPE = "_tegula_scope"
_FRAMES_FOR_A_LEVEL = 8
_ITERATING = {"len", "sum", "min", "max", "any", "all", "zip", "enumerate", "reversed", "sorted", "list", "tuple"}
_recursion_limit = threading.Lock()


def _load(name: str) -> ast.expr:
    return ast.Name(name, ast.Load())


def _assign(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def _call(method: str, *arguments: ast.expr | str | int, on: str = _SCOPE) -> ast.expr:
    values = [value if isinstance(value, ast.expr) else ast.Constant(value) for value in arguments]
    return ast.Call(ast.Attribute(_load(on), method, ast.Load()), values, [])


def _parameters(names: Iterable[str]) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def _delayed(value: ast.expr) -> ast.expr:
    return ast.Lambda(_parameters([]), value)


def _target_names(target: ast.expr | None) -> list[str]:
    parts = target.elts if isinstance(target, (ast.Tuple, ast.List)) else [target] if target else []
    return [part.id if isinstance(part, ast.Name) else "value" for part in parts]


def _named(target: ast.expr | None, value: ast.expr) -> ast.expr:
    """`value`, evaluated once the scope knows what it will be called."""
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
        pairs = zip(target.elts, value.elts, strict=True)
        return ast.Tuple(
            [part if isinstance(part, ast.Starred) else _named(name, part) for name, part in pairs], ast.Load()
        )
    return ast.BoolOp(ast.Or(), [_call("expect", *_target_names(target)), value])


def _index(index: ast.expr) -> ast.expr:
    """A subscript's index as a value."""
    return ast.Subscript(ast.Attribute(_load(_SCOPE), "index", ast.Load()), index, ast.Load())


def _comparison(left: ast.expr, op: ast.cmpop, right: ast.expr) -> ast.expr:
    if not isinstance(op, (ast.In, ast.NotIn)):
        return ast.Compare(left, [op], [right])
    members = ast.Tuple(right.elts, ast.Load()) if isinstance(right, ast.Set) else right
    found = _call("contains", left, members, members is not right)
    return found if isinstance(op, ast.In) else _call("negate", found)


def _at_line(nodes: Sequence[ast.AST], source: Any) -> None:
    """Puts the new nodes among `nodes` on the first line of `source`."""
    for node in nodes:
        if hasattr(node, "lineno"):
            continue
        if "lineno" in node._attributes:
            for name in ("lineno", "end_lineno"):
                setattr(node, name, source.lineno)
            for name in ("col_offset", "end_col_offset"):
                setattr(node, name, source.col_offset)
        _at_line(list(ast.iter_child_nodes(node)), source)


def _has_call(value: ast.expr) -> bool:
    return any(isinstance(node, ast.Call) for node in ast.walk(value))


def _has_binding(value: ast.expr) -> bool:
    return any(isinstance(node, ast.NamedExpr) for node in ast.walk(value))


def _through(method: str, operand: ast.expr, *arguments: int) -> ast.expr:
    """An operand, which may be starred or a slice, passed through a method of the scope."""
    if isinstance(operand, ast.Starred):
        return ast.Starred(_call(method, ast.Tuple([operand], ast.Load()), *arguments), ast.Load())
    return _call(method, _index(operand) if isinstance(operand, ast.Slice) else operand, *arguments)


def _is_counter(target: ast.expr, value: ast.BinOp) -> bool:
    """Whether the assignment is `n = n + 1` or the like, which is `n += 1` spelled out."""
    is_place = isinstance(value.left, (ast.Name, ast.Attribute, ast.Subscript))
    return is_place and not _has_call(value) and ast.unparse(value.left) == ast.unparse(target)


def _may_choose(call: ast.Call) -> bool:
    """Whether it may be of T.if_then_else or T.Select, also under a name of the user's, and must then be lazy."""
    operands = [*call.args, *(keyword.value for keyword in call.keywords)]
    is_spread = any(isinstance(value, ast.Starred) for value in call.args) or not all(k.arg for k in call.keywords)
    if len(operands) != 3 or is_spread:
        return False
    name, sides = getattr(call.func, "attr", getattr(call.func, "id", "")), operands[1:] if call.args else operands
    if name == "if_then_else" and not call.keywords:
        return True
    may_be_alias = isinstance(call.func, ast.Name) and name not in vars(builtins) and not any(map(_has_binding, sides))
    return (name in ("if_then_else", "Select") or may_be_alias) and any(map(_has_call, sides))


class _Rewriter(ast.NodeTransformer):
    def __init__(self, filename: str, function: ast.FunctionDef, owner: str) -> None:
        self._filename = filename
        self._owner = owner.lstrip("_")
        self._parameters = parameter_names(function)
        nodes = list(ast.walk(function))
        self._shared = {name for node in nodes if isinstance(node, (ast.Global, ast.Nonlocal)) for name in node.names}
        own = {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
        own |= {node.arg for node in nodes if isinstance(node, ast.arg)}
        self._private = (own | vars(builtins).keys()) - self._shared  # names that no other function assigns
        self._numbers = itertools.count()
        self._loops: list[str] = []
        self._bound: list[str] = []  # every binding so far, in source order
        self._outer: set[str] = set()  # names declared global or nonlocal

    def visit(self, node: ast.AST) -> Any:
        result = super().visit(node)
        if hasattr(node, "lineno"):
            _at_line(result if isinstance(result, list) else [result], node)
        return result

    def statements(self, body: Sequence[ast.stmt]) -> list[ast.stmt]:
        results = (self.visit(statement) for statement in body)
        return [part for result in results for part in (result if isinstance(result, list) else [result])]

    def _temporary(self) -> str:
        return f"_tegula_{next(self._numbers)}"

    def _expire(self, since: int) -> list[ast.stmt]:
        """Deletes the names whose block has just ended, so that any use of them fails."""
        return [
            ast.If(
                _call("expired", name),
                [_assign(name, ast.Constant(None)), ast.Delete([ast.Name(name, ast.Del())])],
                [],
            )
            for name in dict.fromkeys(self._bound[since:])
        ]

    def _binding(self, name: str, value: ast.expr, method: str = "assign", updates: bool = False) -> ast.expr:
        if name in self._outer:
            return _call("assign_outer", name, value, _delayed(_load(name)), updates)
        if name in self._shared:
            value = _call("renew", value, _delayed(_load(name)))
        self._bound.append(name)
        return _call(method, name, value)

    def _bind(self, target: ast.expr, value: ast.expr, method: str = "assign", updates: bool = False) -> list[ast.stmt]:
        if isinstance(target, ast.Name):
            return [_assign(target.id, self._binding(target.id, value, method, updates))]
        if isinstance(target, (ast.Tuple, ast.List)):
            names = [self._temporary() for _ in target.elts]
            places: list[ast.expr] = []
            rest: list[ast.stmt] = []
            for name, part in zip(names, target.elts, strict=True):
                place = ast.Name(name, ast.Store())
                places.append(ast.Starred(place, ast.Store()) if isinstance(part, ast.Starred) else place)
                rest += self._bind(part.value if isinstance(part, ast.Starred) else part, _load(name), method)
            starred = any(isinstance(part, ast.Starred) for part in target.elts)
            values = _call("unpack", value, method == "assign", starred, *_target_names(target))
            return [ast.Assign([ast.Tuple(places, ast.Store())], values), *rest]
        holds = _has_call(target)
        value = _call("hold", value) if holds else value
        if isinstance(target, ast.Subscript):
            owner, index = self.visit(target.value), _index(self.visit(target.slice))
            index = _call("release", index, 1) if holds else index
            return [ast.Expr(_call("store", value, owner, index, updates))]
        assert isinstance(target, ast.Attribute)
        is_private = self._owner and target.attr.startswith("__") and not target.attr.endswith("__")
        name = f"_{self._owner}{target.attr}" if is_private else target.attr
        owner = _call("release", self.visit(target.value), 1) if holds else self.visit(target.value)
        return [ast.Expr(_call("store_attribute", value, owner, name, updates))]

    # ---- Assignments.

    def visit_Assign(self, node: ast.Assign) -> list[ast.stmt]:
        first, whole = node.targets[0], node.value
        if len(node.targets) == 1 and isinstance(whole, ast.BinOp) and _is_counter(first, whole):
            update = ast.BinOp(self._read(whole.left, True), whole.op, self.visit(whole.right))
            return self._bind(first, _named(first, update), updates=True)
        value = _named(first, self.visit(whole))
        if len(node.targets) == 1:
            return self._bind(first, value)
        name = self._temporary()
        bindings = [statement for target in node.targets for statement in self._bind(target, _load(name))]
        return [_assign(name, _call("snapshot", "value", value)), *bindings]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> list[ast.stmt]:
        if node.value is not None:
            return self.visit_Assign(ast.Assign([node.target], node.value))
        if not isinstance(node.target, ast.Name) or node.target.id not in self._parameters:
            return [ast.Pass()]
        name = node.target.id
        return [_assign(name, _call("declare", name, _load(name), node.annotation))]

    def visit_AugAssign(self, node: ast.AugAssign) -> list[ast.stmt]:
        target, holds = node.target, _has_call(node.value)
        setup: list[ast.stmt] = []
        if not isinstance(target, ast.Name):
            owner = self._temporary()
            setup.append(_assign(owner, self.visit(target.value)))
            target.value = _load(owner)
        if isinstance(target, ast.Subscript):
            index = self._temporary()
            key = _index(self.visit(target.slice))
            setup.append(_assign(index, _call("hold", key) if holds else key))
            target.slice = _load(index)
        old = copy.copy(target)
        old.ctx = ast.Load()
        result = self._temporary()
        first, second = self._read(old, True), self.visit(node.value)
        if holds:
            first, second = _call("hold", first), _call("release", second, 1 + isinstance(target, ast.Subscript))
        second = _call("added", *_target_names(target), _load(result), second)
        update = ast.AugAssign(ast.Name(result, ast.Store()), node.op, second)
        return [*setup, _assign(result, first), update, *self._bind(target, _load(result), updates=True)]

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        return ast.NamedExpr(node.target, self._binding(node.target.id, self.visit(node.value)))

    def visit_Global(self, node: ast.Global | ast.Nonlocal) -> ast.stmt:
        self._outer.update(node.names)
        return node

    visit_Nonlocal = visit_Global

    # ---- Reads.

    def _read(self, node: Any, updates: bool = False) -> Any:
        if not isinstance(node.ctx, ast.Load):
            return self.generic_visit(node)
        if isinstance(node, ast.Subscript):
            return _call("item", self.visit(node.value), _index(self.visit(node.slice)), updates)
        if isinstance(node, ast.Attribute):  # Only Python can spell a `__private` name.
            is_private = node.attr.startswith("__")
            return (
                self.generic_visit(node)
                if is_private
                else _call("attribute", self.visit(node.value), node.attr, updates)
            )
        if node.id in self._private or node.id.startswith("_tegula_"):
            return node
        return _call("outer", node.id, node, _delayed(_load(node.id)), updates)

    visit_Name = visit_Attribute = visit_Subscript = _read

    def _in_order(self, operands: Sequence[ast.expr]) -> list[ast.expr]:
        """Visits operands. A variable among them is read where it stands, though a later call may store to it."""
        last = max((place for place, operand in enumerate(operands) if place and _has_call(operand)), default=0)
        held = [place for place in range(last) if not isinstance(operands[place], (ast.Constant, ast.BinOp))]
        results = [self.visit(operand) for operand in operands]
        for place in held:
            results[place] = _through("hold", results[place])
        if held:
            results[last] = _through("release", results[last], len(held))
        return results

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        node.left, node.right = self._in_order([node.left, node.right])
        return node

    def visit_Tuple(self, node: ast.Tuple | ast.List) -> ast.AST:
        if not isinstance(node.ctx, ast.Load):
            return self.generic_visit(node)
        node.elts = self._in_order(node.elts)
        return node

    visit_List = visit_Tuple

    def visit_Dict(self, node: ast.Dict) -> ast.expr:
        node.keys = [key and self.visit(key) for key in node.keys]
        node.values = self._in_order(node.values)
        return node

    def visit_Slice(self, node: ast.Slice) -> ast.expr:
        return ast.Slice(*self._in_order([end or ast.Constant(None) for end in (node.lower, node.upper, node.step)]))

    def visit_MatchValue(self, node: ast.AST) -> ast.AST:
        return node  # a pattern cannot hold a call

    visit_MatchClass = visit_MatchMapping = visit_MatchValue

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        self.generic_visit(node)
        node.iter = _call("whole", node.iter)
        return node

    # ---- Control flow.

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        branch, since = self._temporary(), len(self._bound)
        result = [_assign(branch, _call("branch", self.visit(node.test)))]
        result.append(ast.If(_call("then", on=branch), self.statements(node.body), []))
        if node.orelse:
            result.append(ast.If(_call("otherwise", on=branch), self._expire(since) + self.statements(node.orelse), []))
        return [*result, ast.Expr(_call("close", on=branch)), *self._expire(since)]

    def _loop_body(self, loop: str, node: ast.For | ast.While) -> tuple[list[ast.stmt], list[ast.stmt]]:
        self._loops.append(loop)
        body = self.statements(node.body)
        self._loops.pop()
        otherwise = self.statements(node.orelse)
        return body, [ast.Expr(_call("otherwise", on=loop)), *otherwise] if otherwise else []

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        loop, item = self._temporary(), self._temporary()
        source = self.visit(node.iter)
        if isinstance(source, ast.Call) and isinstance(source.func, ast.Name) and source.func.id == "range":
            source.func = _call("range", source.func)
        since = len(self._bound)
        bindings = self._bind(node.target, _load(item), "introduce")
        body, otherwise = self._loop_body(loop, node)
        return [
            _assign(loop, _call("loop", _named(node.target, source), *_target_names(node.target))),
            ast.For(ast.Name(item, ast.Store()), _call("values", on=loop), bindings + body, otherwise),
            ast.Expr(_call("close", on=loop)),
            *self._expire(since),
        ]

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        loop, since = self._temporary(), len(self._bound)
        endless = isinstance(node.test, ast.Constant) and bool(node.test.value)
        test = _call("test", self._lazily(node.test), on=loop)
        return [
            _assign(loop, _call("while_loop", endless)),
            ast.While(test, *self._loop_body(loop, node)),
            ast.Expr(_call("close", on=loop)),
            *self._expire(since),
        ]

    def visit_Break(self, node: ast.Break | ast.Continue) -> ast.stmt:
        return ast.If(_call("jump", isinstance(node, ast.Break), on=self._loops[-1]), [node], [])

    visit_Continue = visit_Break

    def visit_With(self, node: ast.With) -> list[ast.stmt]:
        since = len(self._bound)
        bindings: list[ast.stmt] = []
        item, *others = node.items
        value = self._temporary()
        manager = ast.withitem(_named(item.optional_vars, self.visit(item.context_expr)), ast.Name(value, ast.Store()))
        if item.optional_vars:
            bindings = self._bind(item.optional_vars, _load(value), "introduce")
        body = self.visit_With(ast.With(others, node.body)) if others else self.statements(node.body)
        return [ast.With([manager], bindings + body), *self._expire(since)]

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        return ast.Return(_call("result", self.visit(node.value) if node.value else ast.Constant(None)))

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        message = self._lazily(node.msg) if node.msg else ast.Constant(None)
        return ast.Expr(_call("check", ast.unparse(node.test), self.visit(node.test), message))

    def visit_FunctionDef(self, node: ast.AST) -> ast.AST:
        return node  # plain Python, unless it has a decorator of its own

    visit_AsyncFunctionDef = visit_ClassDef = visit_FunctionDef

    # ---- Expressions that Python would decide by itself.

    def _lazily(self, value: ast.expr) -> ast.expr:
        if _has_binding(value):
            raise error(
                "`:=` cannot be in a loop's condition or an operand that may be skipped",
                "bind the name in a statement of its own",
                where=f"{self._filename}:{value.lineno}",
            )
        return _delayed(self.visit(value))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        first, *rest = node.values
        return _call("chain", isinstance(node.op, ast.And), self.visit(first), *map(self._lazily, rest))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return _call("negate", self.visit(node.operand))
        return self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        return _call("choose", self.visit(node.test), self._lazily(node.body), self._lazily(node.orelse))

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) == 1 and isinstance(node.ops[0], (ast.Is, ast.IsNot)):
            return self.generic_visit(node)
        if len(node.ops) == 1:
            left, right = self._in_order([node.left, *node.comparators])
            return _comparison(left, node.ops[0], right)
        links: list[ast.expr] = []
        for op, right in zip(node.ops, node.comparators, strict=True):
            links += [ast.Lambda(_parameters("ab"), _comparison(_load("a"), op, _load("b"))), self._lazily(right)]
        return _call("compare", self.visit(node.left), *links)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if _may_choose(node):
            function, ready = self.visit(node.func), ast.Tuple(list(map(self.visit, node.args[:1])), ast.Load())
            arguments = [function, ready, *map(self._lazily, node.args[1:])]
            keywords = [ast.keyword(keyword.arg, self._lazily(keyword.value)) for keyword in node.keywords]
            return ast.Call(ast.Attribute(_load(_SCOPE), "call_lazily", ast.Load()), arguments, keywords)
        name = getattr(node.func, "id", None)
        iterates = name in _ITERATING and not node.keywords and not any(isinstance(v, ast.Starred) for v in node.args)
        node.func = self.visit(node.func)
        values = self._in_order([*node.args, *(keyword.value for keyword in node.keywords)])
        for keyword in reversed(node.keywords):
            keyword.value = values.pop()
        node.args = [_call("whole", value, name == "len") for value in values] if iterates else values
        return node


def parameter_names(definition: ast.FunctionDef) -> list[str]:
    arguments = definition.args
    every = [*arguments.posonlyargs, *arguments.args, arguments.vararg, *arguments.kwonlyargs, arguments.kwarg]
    return [argument.arg for argument in every if argument]


@functools.lru_cache(maxsize=1024)
def _compiled(definition: ast.FunctionDef, filename: str, free: tuple[str, ...], owner: str) -> CodeType:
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
            return _compile(definition, filename, free, owner)
        except RecursionError:
            raise too_deep(f"{filename}:{definition.lineno}") from None
        finally:
            sys.setrecursionlimit(limit)


def _compile(definition: ast.FunctionDef, filename: str, free: tuple[str, ...], owner: str) -> CodeType:
    parameters = parameter_names(definition)
    function = copy.deepcopy(definition)
    for node in ast.walk(function) if "__class__" in free and parameters else ():
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "super" and not node.args:
            node.args = [_load("__class__"), _load(parameters[0])]  # `self` is about to lose its first place
    function.body = _Rewriter(filename, function, owner).statements(function.body)
    function.name, function.decorator_list, function.returns = "_tegula_body", [], None
    function.args = _parameters([_SCOPE, *parameters])
    ast.fix_missing_locations(function)
    # Compiling it inside a function with these parameters makes them its free variables, and inside a class of its
    # owner's name gives its `__private` names their meaning.
    module: Any = ast.parse(f"class {owner}:\n def outer({', '.join(free)}): pass")
    module.body[0].body[0].body = [function]
    code = compile(module, filename, "exec", dont_inherit=True)
    for _ in range(3):
        code = next(part for part in code.co_consts if isinstance(part, CodeType))
    return code.replace(co_name=definition.name)


def rewritten(function: FunctionType, extra: dict[str, Any]) -> FunctionType:
    """A function that takes a Scope and then each parameter of `function`. `extra` adds to its closure."""
    cells = {name: CellType(value) for name, value in extra.items()}
    cells.update(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    owner = name if (name := class_of(function)).isidentifier() else "_"  # "_" leaves names as they are
    code = _compiled(definition_of(function), function.__code__.co_filename, tuple(sorted(cells)), owner)
    return FunctionType(code, function.__globals__, function.__name__, None, tuple(cells[n] for n in code.co_freevars))
