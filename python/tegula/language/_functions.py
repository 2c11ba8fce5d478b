"""T.prim_func and T.macro: functions whose bodies are traced."""

from __future__ import annotations
import __future__

import ast
import contextlib
import functools
import inspect
import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, GenericAlias, MethodType
from typing import Any

from tegula import _core
from tegula._immutable import Immutable, by_name
from tegula.language._decorators import decorated
from tegula.language._dtype import is_dtype_name
from tegula.language._errors import WrongName, WrongType, core, error, shown
from tegula.language._interface import Interface, Undeclared, as_parameter_type
from tegula.language._memory import Ref, StridedTensor, Tensor, Var
from tegula.language._parameters import KernelParam
from tegula.language._rewrite import rewritten
from tegula.language._scope import Scope
from tegula.language._source import closure_values, definition_of, enclosing_values, place_of, plain_function
from tegula.language._syntax import parameter_names
from tegula.language._trace import Trace, aside, builder, current, is_tracing, tracing
from tegula.language._values import Buffer, Point, Variable

__all__ = ["PrimFunc", "macro", "prim_func"]

_Call = tuple[tuple[Any, ...], Mapping[str, Any]]


class PrimFunc(Immutable):
    """A traced program, ready for `tegula.compile`."""

    def __init__(
        self,
        program: _core.Program,
        pass_configs: dict[Any, object],
        out_idx: list[int] | None,
        params: list[KernelParam],
    ) -> None:
        self.program = program
        self.pass_configs = pass_configs
        self.out_idx = out_idx
        self.params = params
        self.attrs: dict[str, Any] = {"global_symbol": program.name}

    @property
    def buffer_map(self) -> dict[KernelParam, KernelParam]:
        """Those of `params` that are tensors, each under itself."""
        return {parameter: parameter for parameter in self.params if not parameter.is_scalar()}

    def with_attr(self, attr_key_or_dict: str | Mapping[str, Any], attr_value: Any = None) -> PrimFunc:
        """A copy with more `attrs`, which are for the caller alone to read."""
        result = PrimFunc(self.program, self.pass_configs, self.out_idx, self.params)
        added = {attr_key_or_dict: attr_value} if isinstance(attr_key_or_dict, str) else attr_key_or_dict
        result.attrs = {**self.attrs, **added}
        return result

    with_attrs = with_attr
    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]

    ret_type = None

    @property
    def body(self) -> PrimFunc:
        """What TVM's visitors take: the program itself."""
        return self

    def with_body(self, body: PrimFunc) -> PrimFunc:
        """The program that a visitor made of this one."""
        return body

    def show(self) -> None:
        """Prints the program."""
        print(self.script())

    def script(self) -> str:
        """The program as text."""
        return str(self.program)

    __str__ = script

    def __call__(self, *arguments: object, **keywords: object) -> None:
        raise error("a T.prim_func cannot be called", "give it to tegula.compile, and call the kernel")


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes in a function, down to the definitions inside it but not into them."""
    waiting = list(ast.iter_child_nodes(node))[::-1]
    while waiting:
        yield (child := waiting.pop())
        if not isinstance(child, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            waiting += list(ast.iter_child_nodes(child))[::-1]


def bare_annotations(definition: ast.FunctionDef) -> dict[str, ast.expr]:
    """The statements `parameter: annotation` in a function's body."""
    statements = (node for node in own_nodes(definition) if isinstance(node, ast.AnnAssign) and node.value is None)
    found = {node.target.id: node.annotation for node in statements if isinstance(node.target, ast.Name)}
    return {name: found[name] for name in parameter_names(definition) if name in found}


class _UnboundName(_core.Error, UnboundLocalError):
    """A NameError in a traced function."""


def _line_of(failure: Exception) -> str:
    """The user's innermost line in a traceback."""
    frames = reversed(list(traceback.walk_tb(failure.__traceback__)))
    lines = (
        f"{frame.f_code.co_filename}:{line}"
        for frame, line in frames
        if frame.f_globals.get("__package__") != __package__
    )
    return next(lines, "")


@contextlib.contextmanager
def _worded_errors(trace: Trace, function: FunctionType) -> Iterator[None]:
    """Turns Python's complaints about what tracing does into Errors."""
    try:
        yield
    except NameError as failure:
        name = next(iter(re.findall(r"'(\w+)'", str(failure))), "")
        if name not in trace.expired:
            if isinstance(failure, _core.Error):
                raise
            raise error(str(failure), where=_line_of(failure), kind=_UnboundName) from failure
        raise error(
            f"`{name}` was last bound inside a {trace.expired[name]} that has ended",
            "to carry a value out of a run-time loop or branch, use T.alloc_var or a buffer",
            where=_line_of(failure),
        ) from None
    except (TypeError, AttributeError) as failure:
        if isinstance(failure, _core.Error):
            raise
        kind = WrongType if isinstance(failure, TypeError) else WrongName
        raise error(str(failure), where=_line_of(failure), kind=kind) from failure
    except RecursionError:
        raise error("macros or blocks nest deeper than Python allows", where=place_of(function)) from None


class Program:
    """A function whose body is a whole program."""

    def __init__(self, func: Callable[..., Any]) -> None:
        self.function = function = plain_function(func, "T.prim_func")
        definition = definition_of(function)
        self.names = parameter_names(definition)
        self.bare = bare_annotations(definition)
        texts = [ast.unparse(annotation) for annotation in self.bare.values()]
        texts += [text for text in function.__annotations__.values() if isinstance(text, str)]
        self._enclosing = enclosing_values(function, re.findall(r"\w+", " ".join(texts)))
        self._body = rewritten(function, self._enclosing)
        self._decorated = decorated(func, self._run)

    def _run(self, /, *arguments: Any, **keywords: Any) -> Any:
        """The body, as a decorator calls it."""
        bound = inspect.signature(self.function).bind(*arguments, **keywords)
        bound.apply_defaults()
        scope = Scope(current())
        return self._body(scope, *(scope.introduce(name, value) for name, value in bound.arguments.items()))

    def _symbolic(self, call: _Call, symbols: dict[str, Any]) -> _Call:
        """A call with symbols for its run-time arguments, including those that it leaves out."""
        arguments, keywords = call
        bound = inspect.signature(self.function).bind_partial(*arguments)
        bound.arguments.update({name: symbol for name, symbol in symbols.items() if name not in keywords})
        return bound.args, bound.kwargs | {name: symbols.get(name, value) for name, value in keywords.items()}

    def annotation(self, name: str, arguments: Mapping[str, Any]) -> Any:
        """A parameter's annotation in the signature, evaluated if Python kept it as text."""
        annotation = self.function.__annotations__.get(name)
        values = {**self.function.__globals__, **self._enclosing, **closure_values(self.function)}
        postponed = bool(self.function.__code__.co_flags & __future__.annotations.compiler_flag)
        for is_code in (postponed, False):  # postponed text may evaluate to a quoted annotation
            if type(annotation) is not str or (not is_code and is_dtype_name(annotation)):
                break
            try:
                annotation = eval(annotation, {**arguments, **values})
            except (NameError, SyntaxError) as failure:
                raise error(
                    f"the annotation of `{name}` cannot be evaluated: {failure}",
                    "use that name in the function's body too, or remove `from __future__ import annotations`",
                    where=place_of(self.function),
                ) from None
        return None if annotation is Tensor or annotation is StridedTensor else annotation

    def trace(self, arguments: Mapping[str, Any], interface: Interface, call: _Call = ((), {})) -> PrimFunc:
        """`arguments` has the compile-time parameters; the others are run-time ones. Decorators are given `call`."""
        code, where = self.function.__code__, place_of(self.function)
        trace = Trace(core.Builder(self.function.__name__, code.co_filename, code.co_firstlineno), interface)
        with tracing(trace), _worded_errors(trace, self.function):
            scope = Scope(trace)
            values = []
            for name in self.names:
                value = arguments[name] if name in arguments else Undeclared(name)
                annotation = None if name in arguments else self.annotation(name, arguments)
                if name not in arguments and (name not in self.bare or as_parameter_type(annotation)):
                    value = interface.declare(value, annotation)
                values.append(scope.introduce(name, value))
            if self._decorated:
                symbols = {name: value for name, value in zip(self.names, values, strict=True) if name not in arguments}
                positional, keywords = self._symbolic(call, symbols)
                returned = self._decorated(*positional, **keywords)
            else:
                returned = self._body(scope, *values)
            order, outputs = interface.finish(returned, where)
            parameters = [interface.parameters[place] for place in order]
            return PrimFunc(trace.builder.finish(order), trace.pass_configs, outputs, parameters)


def prim_func(func: Callable[..., Any]) -> PrimFunc:
    """Traces a function at once. Its parameters are annotated with T.Tensor(...) or with a dtype."""
    program = Program(func)
    return program.trace({}, Interface(program.names, None))


class Macro(Immutable):
    """A function that is inlined at each call."""

    def __init__(self, func: Callable[..., Any]) -> None:
        function = plain_function(func, "T.macro")
        functools.update_wrapper(self, func)
        vars(self).pop("_body", None)  # That of a macro which `func` wraps.
        self._signature = inspect.signature(function)
        self._function = function
        # A user's file may change before the first call. Tegula's own macros wait, which halves the time of its import.
        if not str(function.__module__).startswith("tegula.language."):
            self._body  # noqa: B018
        self._decorated = None if func is function else decorated(func, Macro(function))

    @functools.cached_property
    def _body(self) -> Callable[..., Any]:
        return rewritten(self._function, {})

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        return by_name(self) or (Macro, (inspect.unwrap(self, stop=lambda inner: inner is not self),))

    def _passed(self, scope: Scope, name: str, value: Any) -> Any:
        annotation = self._signature.parameters[name].annotation
        spelling = annotation.rpartition(".")[2] if isinstance(annotation, str) else None
        # Many annotate with TVM's class Var only to say that the argument is a scalar.
        is_variable = isinstance(value, Point) and (annotation is Var or spelling == "Var")
        if not (annotation is Ref or spelling == "Ref" or is_variable):
            scope.given[name] = value
            return scope.snapshot(name, value, copies=False)
        if isinstance(value, Buffer) and not value._written.is_whole:
            return scope.snapshot(name, value)
        if not isinstance(value, Point):
            raise error(f"the T.Ref parameter `{name}` takes a T.alloc_var or an element, not {shown(value)}")
        reference = Variable(core.pinned(builder(), value._operand), value.dtype, named=True)
        if isinstance(value, Variable):
            reference._watchers = value._watchers
        return reference

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if not is_tracing():
            with aside():
                return self(*arguments, **keywords)
        trace = current()
        if trace.lazy_operands:
            raise error(
                f"the macro `{self._body.__name__}` is called in an operand of `and`, `or` or `a if c else b` that may "
                "be skipped at run time",
                "call it before, or in an `if` statement",
            )
        if self._decorated:
            return self._decorated(*arguments, **keywords)
        try:
            bound = self._signature.bind(*arguments, **keywords)
        except TypeError as failure:
            raise error(f"wrong call of the macro `{self._body.__name__}`: {failure}") from None
        bound.apply_defaults()
        scope, names = Scope(trace), trace.names
        values = [scope.introduce(name, self._passed(scope, name, value)) for name, value in bound.arguments.items()]
        result = self._body(scope, *values)
        trace.names = names
        return scope.snapshot("result", result)


def macro(func: Callable[..., Any] | None = None) -> Any:
    """Makes a function that may branch on run-time values and store elements. It is inlined at each call."""
    return macro if func is None else Macro(func)
