"""`@tegula.jit`: compiles a function once for each set of compile-time arguments."""

from __future__ import annotations

import functools
import inspect
import math
import os
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from types import GenericAlias, MethodType
from typing import Any

from tegula import _core
from tegula._immutable import Immutable, by_name
from tegula.interop.device_array import DeviceArray
from tegula.jit._keys import Table, key_of
from tegula.jit._surroundings import Surroundings
from tegula.jit.kernel import JITKernel, compile
from tegula.language._decorators import wrappers
from tegula.language._eager import is_eager, run_time_parameters
from tegula.language._errors import error, shown, whole
from tegula.language._functions import PrimFunc, Program
from tegula.language._interface import Interface, SizesLocated, SizeSource
from tegula.language._memory import TensorType
from tegula.language._source import plain_function


def _read_size(name: str, source: SizeSource, tensor: Any) -> int:
    return _read_units(name, source, tensor) * (1 if isinstance(tensor, TensorType) else source.packing)


def _read_units(name: str, source: SizeSource, tensor: Any) -> int:
    try:
        if not source.is_stride:
            return int(tensor.shape[source.axis])
        if hasattr(tensor, "stride"):
            return int(tensor.stride(source.axis))
        if isinstance(tensor, DeviceArray):
            tensor = tensor._host
        if not getattr(tensor, "strides", None):  # It is dense, as JAX's arrays are.
            return int(math.prod(tensor.shape[source.axis + 1 :]))
        return int(tensor.strides[source.axis] // (1 if isinstance(tensor, TensorType) else tensor.itemsize))
    except (AttributeError, IndexError, TypeError):
        found = f"has the shape {tuple(tensor.shape)}" if hasattr(tensor, "shape") else f"is {shown(tensor)}"
        raise error(f"`{name}` is read from axis {source.axis} of `{source.parameter}`, which {found}") from None


@dataclass
class _Variant:
    """One traced program."""

    program: PrimFunc
    parameters: list[str]
    kernel: JITKernel | None = None


@dataclass
class _Family:
    """The programs for one set of compile-time arguments, by their T.const sizes."""

    surroundings: Surroundings | None
    sources: dict[str, SizeSource] = field(default_factory=dict)
    variants: dict[Hashable, _Variant] = field(default_factory=dict)


@dataclass(eq=False)
class _Made:
    """What a function has given while its globals and closure have stayed the same."""

    surroundings: Surroundings
    families: Table[_Family] = field(default_factory=Table)


class JITFunction(Immutable):
    """A function under `@tegula.jit`.

    In lazy style it returns a T.prim_func, and calling it gives the compiled kernel. In eager style it is itself the
    program, and calling it runs that and returns the outputs.
    """

    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]

    def __init__(self, func: Callable[..., Any], options: Mapping[str, Any]) -> None:
        functools.update_wrapper(self, func)
        self.func = func
        self._options = options
        function = plain_function(func, "tegula.jit")
        self.signature = inspect.signature(function)
        parameters = self.signature.parameters.values()
        self._is_simple = all(parameter.kind is parameter.POSITIONAL_OR_KEYWORD for parameter in parameters)
        self._defaults = {entry.name: entry.default for entry in parameters if entry.default is not entry.empty}
        self._is_decorated = bool(wrappers(func))
        self._made: _Made | None = None
        self._program = Program(func) if is_eager(function) else None
        self._run_time = set() if self._program is None else run_time_parameters(self._program)
        if self._program is not None and options["out_idx"] is not None:
            raise error(f"`{function.__name__}` is itself the program, so it cannot have out_idx", "return a T.empty")

    def __getattr__(self, name: str) -> Any:
        """The keywords of `jit`, such as `out_idx`."""
        if name not in vars(self).get("_options", ()):
            raise AttributeError(f"a jit function has no attribute {name!r}")
        return self._options[name]

    @property
    def mode(self) -> str:
        """Its style, which is "lazy" or "eager"."""
        return "lazy" if self._program is None else "eager"

    def is_lazy_mode(self) -> bool:
        return self._program is None

    @property
    def func_source(self) -> str:
        return inspect.getsource(self.func)

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        return by_name(self) or (JITFunction, (self.func, self._options))

    def _current(self) -> _Made:
        made = self._made
        if made is None or made.surroundings.have_changed():
            made = self._made = _Made(Surroundings(self.func))
        return made

    def _bind(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
        """The arguments by name. Run-time ones may be missing."""
        parameters = self.signature.parameters
        if self._is_simple and len(arguments) <= len(parameters):  # inspect's general way takes ten times as long
            positional = dict(zip(parameters, arguments, strict=False))
            given = {**self._defaults, **positional, **keywords}
            if given.keys() == parameters.keys() and positional.keys().isdisjoint(keywords):
                return given
        try:
            bound = self.signature.bind_partial(*arguments, **keywords)
        except TypeError as failure:
            raise error(f"wrong call of `{self.func.__name__}`: {failure}") from None
        bound.apply_defaults()
        for name in parameters:
            if name not in bound.arguments and name not in self._run_time:
                raise error(f"wrong call of `{self.func.__name__}`: the argument `{name}` is missing")
        return bound.arguments

    def _variant(
        self, arguments: tuple[Any, ...], keywords: dict[str, Any], named: dict[str, int]
    ) -> tuple[_Variant, dict[str, Any]]:
        given = self._bind(arguments, keywords)
        # A tensor given as None is a compile-time value, so that a program can have optional inputs.
        fixed = {name: value for name, value in given.items() if value is None or name not in self._run_time}
        made = self._current()
        read = made.surroundings.attributes
        key: Hashable = frozenset([(name, key_of(name, value, read)) for name, value in fixed.items()])
        if self._is_decorated:  # A wrapper can tell a keyword from a position, and either from a default.
            key = key, len(arguments), frozenset(keywords)
        family = made.families.get(key)
        if family is not None and family.surroundings and family.surroundings.have_changed():
            made.families.pop(key, None)
            family = None
        if family is None:
            known, family = len(read), _Family(made.surroundings.of_arguments(fixed))
            if len(read) > known:  # The arguments lead to functions that read more, which the key must cover.
                return self._variant(arguments, keywords, named)
            family = made.families.put(key, family)
        while True:
            sizes = {
                name: _read_size(name, source, given[source.parameter])
                for name, source in list(family.sources.items())
                if source.parameter in given and name not in named
            }
            sizes.update(named)
            variant = family.variants.get(frozenset(sizes.items()))
            if variant is not None:
                return variant, given
            try:
                with Surroundings.tracing():
                    variant = (
                        self._trace_lazy(arguments, keywords)
                        if self._program is None
                        else self._trace_eager(self._program, fixed, sizes, arguments, keywords)
                    )
            except SizesLocated as located:
                for name, source in located.sources.items():
                    if source.parameter not in given:
                        raise error(
                            f"the size `{name}` is unknown", f"pass `{source.parameter}`, or to compile() `{name}=`"
                        ) from None
                family.sources.update(located.sources)
            else:
                made.surroundings = made.surroundings.again()
                family.surroundings = made.surroundings.of_arguments(fixed)
                return family.variants.setdefault(frozenset(sizes.items()), variant), given

    def _trace_lazy(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> _Variant:
        program = self.func(*arguments, **keywords)
        if not isinstance(program, PrimFunc):
            raise error(
                f"`{self.func.__name__}` must return a T.prim_func or hold a T.Kernel, but gave {shown(program)}"
            )
        return _Variant(program, [])

    def _trace_eager(
        self,
        program: Program,
        fixed: dict[str, Any],
        sizes: dict[str, int],
        arguments: tuple[Any, ...],
        keywords: dict[str, Any],
    ) -> _Variant:
        interface = Interface(program.names, sizes)
        traced = program.trace(fixed, interface, (arguments, keywords))
        for name in sizes.keys() - interface.used_sizes:
            raise error(f"`{self.func.__name__}` has no parameter or T.const size `{name}`")
        return _Variant(traced, [name for name in program.names if name in interface.declared])

    def _kernel(self, variant: _Variant) -> JITKernel:
        if variant.kernel is None:
            variant.kernel = compile(variant.program, **self._options)
        return variant.kernel

    def _named_variant(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> _Variant:
        """The variant for a call in which keywords may also name T.const sizes."""
        extra = keywords.keys() - self.signature.parameters.keys() if self._program is not None else set()
        named = {name: whole(keywords[name], f"the size `{name}`", 0) for name in extra}
        return self._variant(arguments, {name: keywords[name] for name in keywords if name not in extra}, named)[0]

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        variant, given = self._variant(arguments, keywords, {})
        if self._program is None:
            return self._kernel(variant)
        for name in variant.parameters:
            if name not in given:
                raise error(f"wrong call of `{self.func.__name__}`: the argument `{name}` is missing")
        return self._kernel(variant)(*[given[name] for name in variant.parameters])

    def get_tir(self, *arguments: Any, **keywords: Any) -> PrimFunc:
        """The program, not compiled. In eager style, tensors may be left out if their T.const sizes are named."""
        return self._named_variant(arguments, keywords).program

    def compile(self, *arguments: Any, **keywords: Any) -> JITKernel:
        """The kernel, not run. It takes the run-time arguments only."""
        return self._kernel(self._named_variant(arguments, keywords))

    def get_kernel_source(self, *arguments: Any, **keywords: Any) -> str:
        return self.compile(*arguments, **keywords).get_kernel_source()

    def par_compile(
        self,
        configs: Iterable[Mapping[str, Any] | tuple[Any, ...]],
        num_workers: int | None = None,
        ignore_error: bool = False,
        executor: str = "thread",
    ) -> list[Any]:
        """A kernel for each dict of keywords or tuple of arguments; with `ignore_error`, None for one that fails."""
        return _in_parallel(
            lambda config: self.compile(**config) if isinstance(config, Mapping) else self.compile(*config),
            configs,
            num_workers,
            ignore_error,
        )


def _in_parallel(
    make: Callable[[Any], JITKernel], items: Iterable[Any], workers: int | None, ignore_error: bool
) -> list[Any]:
    from concurrent.futures import ThreadPoolExecutor  # Slow to import, and needed only here.

    def one(item: Any) -> JITKernel | None:
        try:
            return make(item)
        except _core.Error:
            if not ignore_error:
                raise
            return None

    stop = _core.StopFlag()
    with ThreadPoolExecutor(workers or os.cpu_count(), initializer=stop.heed) as pool:
        try:
            return list(pool.map(one, items))
        finally:
            stop.set()  # After an error or Ctrl-C, nobody waits for the rest.


def par_compile(
    funcs: Iterable[PrimFunc],
    *arguments: Any,
    num_workers: int | None = None,
    ignore_error: bool = False,
    executor: str = "thread",
    **options: Any,
) -> list[Any]:
    """`tegula.compile` of each program, on several threads; with `ignore_error`, None for one that fails."""
    return _in_parallel(lambda func: compile(func, *arguments, **options), funcs, num_workers, ignore_error)


def jit(
    func: Callable[..., Any] | None = None,
    *,
    out_idx: int | list[int] | None = None,
    execution_backend: str | None = None,
    target: str | None = None,
    target_host: str | None = None,
    verbose: bool | None = None,
    pass_configs: Mapping[Any, object] | None = None,
    compile_flags: str | list[str] | None = None,
    simulate: bool | None = None,
    debug_root_path: object = None,
) -> Any:
    """Decorates a function, bare or with the keywords of `tegula.compile`. See `JITFunction`.

    Over a T.prim_func it is `tegula.compile`.
    """
    options = {name: value for name, value in locals().items() if name not in ("func", "debug_root_path")}

    def decorate(function: Callable[..., Any]) -> JITKernel | JITFunction:
        return compile(function, **options) if isinstance(function, PrimFunc) else JITFunction(function, options)

    return decorate if func is None else decorate(func)
