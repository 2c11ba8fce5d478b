"""TVM's visitors, as far as they concern a program's foreign calls. Libraries find and strip their markers so."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tegula.language as T
from tegula import _core
from tegula.language._errors import unsupported
from tegula.language._refused import PartOfProgram
from tegula.language._values import Expr, folded

_ONLY_CALLS = "a visitor sees only the statements T.call_extern(...), and can only keep or drop each"
_Visit = Callable[[Any], Any]


class StringImm(NamedTuple):
    value: str


@dataclass(frozen=True)
class Call(PartOfProgram):
    """`args` has the function's name, and then its arguments. A pointer is None."""

    args: Sequence[Any]


@dataclass(frozen=True)
class Evaluate(PartOfProgram):
    value: Any


def _statements(body: T.PrimFunc) -> list[Evaluate]:
    return [
        Evaluate(Call([StringImm(name), *(value and folded(value) for value in values)]))
        for name, values in _core.foreign_calls(body.program)
    ]


def post_order_visit(body: T.PrimFunc, visit: _Visit) -> None:
    for statement in _statements(body):
        visit(statement.value)
        visit(statement)


def _is_dropped(statement: Evaluate, before: _Visit | None, after: _Visit | None) -> bool:
    changed = before(statement) if before else None
    if changed is None and after:
        changed = after(statement)
    if changed is None or changed is statement:
        return False
    if isinstance(changed, Evaluate) and isinstance(changed.value, (int, Expr)):
        return True
    raise unsupported(_ONLY_CALLS, "make the change in the kernel's own text")


def ir_transform(
    body: T.PrimFunc, preorder: _Visit | None, postorder: _Visit | None, only_enable: Sequence[str] | None = None
) -> T.PrimFunc:
    if any(not kind.endswith(".Evaluate") for kind in only_enable or ()):
        raise unsupported(_ONLY_CALLS, "make the change in the kernel's own text")
    dropped = [_is_dropped(statement, preorder, postorder) for statement in _statements(body)]
    return T.PrimFunc(_core.drop_foreign_calls(body.program, dropped), body.pass_configs, body.out_idx, body.params)


class _FunctionClass(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, T.PrimFunc)

    def __call__(cls, params: Sequence[Any], body: T.PrimFunc, *_: object, **__: object) -> T.PrimFunc:
        if not isinstance(body, T.PrimFunc) or list(params) != body.params:
            raise unsupported("a program cannot be put together from parts", "write it as a T.prim_func")
        return body


class PrimFunc(metaclass=_FunctionClass):
    """Gives back the program whose body it is called with."""


def helpers() -> dict[str, dict[str, Any]]:
    """For each list of modules, the names that work in them."""
    return {
        ".tvm.tir .tvm.tirx": {kind.__name__: kind for kind in (Call, Evaluate, PrimFunc, StringImm)},
        ".tvm.tir.stmt_functor .tvm.tirx.stmt_functor": {
            "ir_transform": ir_transform,
            "post_order_visit": post_order_visit,
        },
    }
