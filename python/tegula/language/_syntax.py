"""Pieces of syntax trees, and what is rewritten alike in traced functions and in the plain ones that they call."""

from __future__ import annotations

import ast
import builtins
import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tegula.language._errors import error

SCOPE = "_tegula_scope"
Function = ast.FunctionDef | ast.Lambda
_ITERATING = {"len", "sum", "min", "max", "any", "all", "zip", "enumerate", "reversed", "sorted", "list", "tuple"}
_ITERATING |= {"set", "frozenset", "iter", "filter", "bool", "str", "repr"}
_UNOBSERVED = vars(builtins).keys() - {"next", "dict", "map", "getattr", "hasattr", "setattr"}


def load(name: str) -> ast.expr:
    return ast.Name(name, ast.Load())


def assignment(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def invoke(method: str, *arguments: ast.expr | str | int, on: str = SCOPE) -> ast.expr:
    values = [value if isinstance(value, ast.expr) else ast.Constant(value) for value in arguments]
    return ast.Call(ast.Attribute(load(on), method, ast.Load()), values, [])


def plain_parameters(names: Iterable[str]) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def delayed(value: ast.expr) -> ast.expr:
    return ast.Lambda(plain_parameters([]), value)


def target_names(target: ast.expr | None) -> list[str]:
    parts = target.elts if isinstance(target, (ast.Tuple, ast.List)) else [target] if target else []
    return [part.id if isinstance(part, ast.Name) else "value" for part in parts]


def index_value(index: ast.expr) -> ast.expr:
    """A subscript's index as a value."""
    return ast.Subscript(ast.Attribute(load(SCOPE), "index", ast.Load()), index, ast.Load())


def _gone_through(operand: ast.expr, method: str) -> ast.expr:
    """An operand that may be a container, which its operator would go through."""
    return operand if isinstance(operand, (ast.Constant, ast.BinOp)) else invoke(method, operand)


def comparison(left: ast.expr, op: ast.cmpop, right: ast.expr) -> ast.expr:
    if isinstance(op, (ast.Is, ast.IsNot)):
        found = invoke("identical", left, right)
        return found if isinstance(op, ast.Is) else invoke("negate", found)
    if not isinstance(op, (ast.In, ast.NotIn)):
        left, right = (_gone_through(_gone_through(side, "compared"), "entire") for side in (left, right))
        return ast.Compare(left, [op], [right])
    members = ast.Tuple(right.elts, ast.Load()) if isinstance(right, ast.Set) else right
    found = invoke("contains", left, members, members is not right)
    return found if isinstance(op, ast.In) else invoke("negate", found)


def in_place(operation: ast.operator, name: str, old: ast.expr, value: ast.expr) -> ast.expr:
    """What an augmented assignment stores."""
    word = type(operation).__name__.lower().removeprefix("bit")
    word = {"mult": "mul", "div": "truediv", "matmult": "matmul"}.get(word, word)
    return invoke("updated", f"i{word}", name, old, value)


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


def has_call(value: ast.expr) -> bool:
    return any(isinstance(node, ast.Call) for node in ast.walk(value))


def has_binding(value: ast.expr) -> bool:
    return any(isinstance(node, (ast.NamedExpr, ast.Yield, ast.YieldFrom)) for node in ast.walk(value))


def is_counter(target: ast.expr, value: ast.BinOp) -> bool:
    """Whether the assignment is `n = n + 1` or the like, which is `n += 1` spelled out."""
    is_place = isinstance(value.left, (ast.Name, ast.Attribute, ast.Subscript))
    return is_place and not has_call(value) and ast.unparse(value.left) == ast.unparse(target)


def _name_of(node: ast.AST) -> str:
    return getattr(node, "attr", getattr(node, "id", ""))


def _names_error(node: ast.expr | None) -> bool:
    """Whether it names tegula.Error, so that the program means to catch one."""
    return node is not None and any(_name_of(part) == "Error" for part in ast.walk(node))


def _may_choose(call: ast.Call) -> bool:
    """Whether it may be of T.if_then_else or T.Select, also under a name of the user's, and must then be lazy."""
    operands = [*call.args, *(keyword.value for keyword in call.keywords)]
    is_spread = any(isinstance(value, ast.Starred) for value in call.args) or not all(k.arg for k in call.keywords)
    if len(operands) != 3 or is_spread:
        return False
    name, sides = _name_of(call.func), operands[1:] if call.args else operands
    if name == "if_then_else" and not call.keywords:
        return True
    may_be_alias = isinstance(call.func, ast.Name) and name not in vars(builtins) and not any(map(has_binding, sides))
    return (name in ("if_then_else", "Select", "where") or may_be_alias) and any(map(has_call, sides))


def parameter_names(definition: Function) -> list[str]:
    arguments = definition.args
    every = [*arguments.posonlyargs, *arguments.args, arguments.vararg, *arguments.kwonlyargs, arguments.kwarg]
    return [argument.arg for argument in every if argument]


def names_in(node: ast.AST, context: type[ast.expr_context]) -> Iterator[ast.Name]:
    return (part for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, context))


def _dead_targets(function: Function) -> set[ast.AST]:
    """The assignments to parameters, and the updates of any name, whose value goes nowhere but into more of those."""
    nodes, parameters = list(ast.walk(function))[1:], parameter_names(function)
    targets = [name for name in names_in(function, ast.Store) if name.id in parameters]
    targets += [node.target for node in nodes if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name)]
    if not targets:
        return set()
    uses = set(names_in(function, ast.Load))
    for node in nodes:
        if isinstance(node, (ast.Assign, ast.AugAssign)):
            own = getattr(node.targets[0] if isinstance(node, ast.Assign) else node.target, "id", None)
            uses -= {name for name in names_in(node.value, ast.Load) if name.id == own}
    loops = [set(ast.walk(node)) for node in nodes if isinstance(node, (ast.For, ast.While))]
    inner = {part for node in nodes if isinstance(node, Function) for part in ast.walk(node)}
    uses_of = collections.defaultdict(list)
    for use in uses:
        uses_of[use.id].append(use)

    def may_follow(use: ast.Name, target: ast.Name) -> bool:
        is_later = (use.lineno, use.col_offset) > (target.lineno, target.col_offset)
        return is_later or use in inner or any(use in loop and target in loop for loop in loops)

    return {target for target in targets if not any(may_follow(use, target) for use in uses_of[target.id])}


def _marker_tests(function: Function) -> set[ast.AST]:
    """Each `parameter is ...` where the parameter has other uses: `mask is True` then asks whether a mask was given."""
    tests = [node for node in ast.walk(function) if isinstance(node, ast.Compare) and len(node.ops) == 1]
    asked = {test.left: test for test in tests if isinstance(test.ops[0], (ast.Is, ast.IsNot))}
    used = {name.id for name in names_in(function, ast.Load) if name not in asked} & {*parameter_names(function)}
    return {test for left, test in asked.items() if getattr(left, "id", None) in used}


class Observer(ast.NodeTransformer):
    """Passes a function's reads, calls and stores to entries and attributes through an `Access`."""

    def __init__(self, filename: str, function: Function, owner: str) -> None:
        self._filename = filename
        self._owner = owner.lstrip("_")
        self._parameters = parameter_names(function)
        self._dead = _dead_targets(function)
        self._marker_tests = _marker_tests(function)
        nodes = list(ast.walk(function))
        single = (node for node in nodes if isinstance(node, ast.Assign) and len(node.targets) == 1)
        self._given_literals = {node.targets[0] for node in single if isinstance(node.value, ast.Constant)}
        self._shared = {name for node in nodes if isinstance(node, (ast.Global, ast.Nonlocal)) for name in node.names}
        own = {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
        own |= {node.arg for node in nodes if isinstance(node, ast.arg)}
        self._own = own - self._shared
        self._private = (own | vars(builtins).keys()) - self._shared  # names that no other function assigns
        self._numbers = itertools.count()
        self._outer: set[str] = set()  # names declared global or nonlocal

    def visit(self, node: ast.AST) -> Any:
        result = self.generic_visit(node) if node in self._marker_tests else super().visit(node)
        if hasattr(node, "lineno"):
            _at_line(result if isinstance(result, list) else [result], node)
        return result

    def statements(self, body: Sequence[ast.stmt]) -> list[ast.stmt]:
        results = (self.visit(statement) for statement in body)
        return [part for result in results for part in (result if isinstance(result, list) else [result])]

    def _temporary(self) -> str:
        return f"_tegula_{next(self._numbers)}"

    def _mangled(self, name: str) -> str:
        is_private = self._owner and name.startswith("__") and not name.endswith("__")
        return f"_{self._owner}{name}" if is_private else name

    def _in_order(self, operands: Sequence[ast.expr]) -> list[ast.expr]:
        return [self.visit(operand) for operand in operands]

    def _store(self, method: str, target: ast.expr, *arguments: ast.expr | str | int) -> ast.stmt:
        return ast.Expr(invoke(method, *arguments, target in self._given_literals))

    def _lazily(self, value: ast.expr) -> ast.expr:
        if has_binding(value):
            raise error(
                "`:=` cannot be in a loop's condition or an operand that may be skipped",
                "bind the name in a statement of its own",
                where=f"{self._filename}:{value.lineno}",
            )
        return delayed(self.visit(value))

    def visit_Global(self, node: ast.Global | ast.Nonlocal) -> ast.stmt:
        self._outer.update(node.names)
        return node

    visit_Nonlocal = visit_Global

    def _read(self, node: Any, updates: bool = False) -> Any:
        if not isinstance(node.ctx, ast.Load):
            return self.generic_visit(node)
        if isinstance(node, ast.Subscript):
            return invoke("item", self.visit(node.value), index_value(self.visit(node.slice)), updates)
        if isinstance(node, ast.Attribute):
            return invoke("attribute", self.visit(node.value), self._mangled(node.attr), updates)
        if node.id in self._private or node.id.startswith("_tegula_"):
            return node
        return invoke("outer", node.id, node, delayed(load(node.id)), updates)

    def visit_Name(self, node: ast.expr) -> Any:
        return self._read(node)

    visit_Attribute = visit_Subscript = visit_Name

    def visit_Delete(self, node: ast.Delete) -> list[ast.stmt]:
        return [
            ast.Expr(invoke("delete", self.visit(target.value), index_value(self.visit(target.slice))))
            if isinstance(target, ast.Subscript)
            else ast.Delete([self.visit(target)])
            for target in node.targets
        ]

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        is_call = isinstance(node.value, ast.Call)
        return ast.Expr(invoke("discard", self.visit(node.value)) if is_call else self.visit(node.value))

    def visit_Starred(self, node: ast.Starred) -> ast.AST:
        self.generic_visit(node)
        return ast.Starred(invoke("entire", node.value), node.ctx) if isinstance(node.ctx, ast.Load) else node

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        node.left, node.right = self._in_order([node.left, node.right])
        if isinstance(node.op, (ast.BitAnd, ast.BitXor, ast.Sub)):
            node.left, node.right = _gone_through(node.left, "compared"), _gone_through(node.right, "compared")
        if isinstance(node.op, (ast.Add, ast.Mult, ast.BitOr, ast.BitAnd, ast.BitXor, ast.Sub)):
            node.left, node.right = _gone_through(node.left, "whole"), _gone_through(node.right, "whole")
        return node

    def visit_Dict(self, node: ast.Dict) -> ast.expr:
        node.keys = [key and self.visit(key) for key in node.keys]
        pairs = zip(node.keys, self._in_order(node.values), strict=True)
        node.values = [value if key else invoke("whole", value) for key, value in pairs]
        return node

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        self.generic_visit(node)
        node.iter = invoke("whole", node.iter)
        return node

    def visit_Match(self, node: ast.Match) -> ast.AST:
        patterns = (part for case in node.cases for part in ast.walk(case.pattern))
        has_bool = any(isinstance(part, ast.MatchSingleton) and part.value is not None for part in patterns)
        self.generic_visit(node)
        node.subject = invoke("matched", node.subject) if has_bool else node.subject
        _at_line([node.subject], node)
        return node

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> ast.AST:
        is_meant = _names_error(node.type)
        self.generic_visit(node)
        if not is_meant:
            node.body.insert(0, ast.Expr(invoke("catch")))
            _at_line(node.body, node)
        return node

    def _manager(self, value: ast.expr) -> ast.expr:
        if _names_error(value):
            return self.visit(value)  # type: ignore[no-any-return]
        managed = invoke("managed", self.visit(value))
        _at_line([managed], value)
        return managed

    def visit_withitem(self, node: ast.withitem) -> ast.AST:
        return ast.withitem(self._manager(node.context_expr), node.optional_vars and self.visit(node.optional_vars))

    def visit_FunctionDef(self, node: ast.AST) -> ast.AST:
        return node  # An inner function is rewritten when it is called, and a pattern cannot hold a call.

    visit_AsyncFunctionDef = visit_ClassDef = visit_FunctionDef
    visit_MatchValue = visit_MatchClass = visit_MatchMapping = visit_FunctionDef

    def _is_lazy(self, node: ast.Call) -> bool:
        return _may_choose(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if self._is_lazy(node):
            function, ready = self.visit(node.func), ast.Tuple(list(map(self.visit, node.args[:1])), ast.Load())
            arguments = [function, ready, *map(self._lazily, node.args[1:])]
            keywords = [ast.keyword(keyword.arg, self._lazily(keyword.value)) for keyword in node.keywords]
            return ast.Call(ast.Attribute(load(SCOPE), "call_lazily", ast.Load()), arguments, keywords)
        name = getattr(node.func, "id", None)
        is_index = _name_of(node.func) == "index" and ast.unparse(node.func) == "operator.index"
        converts = (is_index or name in ("int", "float", "bool")) and not node.keywords
        iterates = name in _ITERATING and not any(isinstance(v, ast.Starred) for v in node.args)
        node.func = self.visit(node.func)
        if name not in _UNOBSERVED or name in self._own:
            node.func = invoke("callee", node.func)
        values = self._in_order([*node.args, *(keyword.value for keyword in node.keywords)])
        for keyword in reversed(node.keywords):
            keyword.value = values.pop() if keyword.arg else invoke("whole", values.pop())
        node.args = [invoke("whole", value, name in ("len", "bool")) for value in values] if iterates else values
        if name == "len" and iterates:
            node.args = [invoke("compared", value) for value in node.args]
        return invoke("convert", node.func, *node.args) if converts else node
