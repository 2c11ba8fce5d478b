"""Which special methods a piece of syntax may call, though it names none."""

from __future__ import annotations

import ast
from collections.abc import Sequence

_TRUTH = ("__bool__", "__len__")
_ITERATION = ("__iter__", "__next__", "__getitem__")
_TEXT = ("__str__", "__format__")
_CONTEXT = ("__enter__", "__exit__")
_SEQUENCE = (*_ITERATION, *_TRUTH, "__reversed__", "__contains__")
_BY_ACCESS = {ast.Load: "__getitem__", ast.Store: "__setitem__", ast.Del: "__delitem__"}
_COLLECTING = (
    *("list", "tuple", "set", "frozenset", "dict", "sorted", "reversed", "iter", "next", "zip", "enumerate", "map"),
    *("filter", "sum", "min", "max", "any", "all", "prod", "reduce", "array", "asarray", "join", "extend", "update"),
)
_BY_FUNCTION = {
    "len": ("__len__",),
    "bool": _TRUTH,
    "enter_context": _CONTEXT,
    **dict.fromkeys(("str", "format", "print"), _TEXT),
    **dict.fromkeys(_COLLECTING, _SEQUENCE),
}

ON_DEMAND = frozenset((*_SEQUENCE, *_TEXT, *_CONTEXT, *_BY_ACCESS.values()))
"""Those that `called_by` knows. Any kernel has calls and arithmetic, so the others may always run."""


def called_by(node: ast.AST) -> tuple[Sequence[str], Sequence[ast.AST]]:
    """The methods, and the expressions whose methods they are."""
    match node:
        case ast.If() | ast.While() | ast.IfExp() | ast.Assert():
            return _TRUTH, [node.test]
        case ast.BoolOp():
            return _TRUTH, node.values
        case ast.UnaryOp(op=ast.Not()):
            return _TRUTH, [node.operand]
        case ast.For():
            return _ITERATION, [node.iter]
        case ast.comprehension():
            return (*_ITERATION, *(_TRUTH if node.ifs else ())), [node.iter, *node.ifs]
        case ast.Starred() | ast.YieldFrom() | ast.keyword(arg=None):
            return _SEQUENCE, [node.value]
        case ast.Tuple(ctx=ast.Store()) | ast.List(ctx=ast.Store()) | ast.Dict():
            return _ITERATION, [node]
        case ast.Match():
            return _SEQUENCE, [node]
        case ast.Compare() if any(isinstance(each, (ast.In, ast.NotIn)) for each in node.ops):
            return ("__contains__", *_ITERATION), node.comparators
        case ast.Subscript():
            return ("__getitem__", _BY_ACCESS[type(node.ctx)]), [node.value]
        case ast.withitem():
            return _CONTEXT, [node.context_expr]
        case ast.FormattedValue():
            return _TEXT, [node.value]
        case ast.BinOp(op=ast.Mod(), left=ast.Constant(value=str())):
            return _TEXT, [node.right]
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):  # It may be passed one, as in `map(len, x)`.
            passed = (
                each.id for each in [*node.args, *(each.value for each in node.keywords)] if type(each) is ast.Name
            )
            return [method for each in (name, *passed) for method in _BY_FUNCTION.get(each, ())], node.args
        case ast.Attribute():  # As in `super().__len__()`.
            return [node.attr], [node]
    return (), ()
