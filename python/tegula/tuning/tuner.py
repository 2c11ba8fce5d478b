"""The two ways to ask for tuning: `autotune` and `AutoTuner`."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import MethodType
from typing import Any, NamedTuple

from tegula._core import Error
from tegula._immutable import Immutable, by_name
from tegula.interop import _arrays
from tegula.jit._keys import Table, key_of
from tegula.jit._surroundings import Surroundings
from tegula.jit.function import JITFunction, jit
from tegula.jit.kernel import JITKernel
from tegula.language import PrimFunc
from tegula.tuning._results import Buckets, best_kernel
from tegula.tuning._search import Candidate, Settings
from tegula.tuning._tuning_file import Trial

_Configs = Iterable[Mapping[str, Any]] | Callable[..., Iterable[Mapping[str, Any]]]

_SPREADING = "use_pipeline", "enable_grouped_compile", "group_compile_size", "benchmark_devices", "benchmark_multi_gpu"

_inputs: ContextVar[tuple[Any, ...] | None] = ContextVar("autotune_inputs", default=None)


@contextmanager
def set_autotune_inputs(*tensors: Any) -> Iterator[None]:
    """Tuning inside the block uses these arguments of the kernel, which may also come as one list."""
    token = _inputs.set(tuple(tensors[0] if len(tensors) == 1 and isinstance(tensors[0], (list, tuple)) else tensors))
    try:
        yield
    finally:
        _inputs.reset(token)


def _listed(configs: Any) -> list[dict[str, Any]]:
    listed = list(configs) if isinstance(configs, Iterable) else []
    if not listed or not all(isinstance(config, Mapping) for config in listed):
        raise Error(f"configs must be a list of one or more dicts of keywords, but got {configs!r}")
    return [dict(config) for config in listed]


def _updated(settings: Settings, keywords: Mapping[str, Any]) -> Settings:
    known = [entry.name for entry in dataclasses.fields(Settings) if entry.init]
    for name in keywords.keys() - known:
        raise Error(f"the autotuner has no option `{name}`\n  hint: it has {', '.join(known)}")
    return dataclasses.replace(settings, **keywords)


def _form(value: Any) -> Hashable:
    """What decides the tuning in a run-time argument: an array's type and geometry, and nothing in a scalar."""
    if not _arrays.is_array(value):
        return None
    strides = value.stride() if _arrays.is_torch(value) else getattr(value, "strides", None)
    return getattr(value, "dtype", None), getattr(value, "shape", None), strides, getattr(value, "device", None)


class TunedFunction(Immutable):
    """A `jit` function under `@tegula.autotune`. It is called in the same way, less the tuned keywords."""

    def __init__(self, function: JITFunction, configs: _Configs, settings: Settings) -> None:
        if not isinstance(function, JITFunction):
            raise Error(f"autotune takes a function under @tegula.jit, but got {function!r}\n  hint: put it above @jit")
        functools.update_wrapper(self, function.func)
        self._function = function
        self._name = function.func.__name__
        self._configs = configs if callable(configs) else _listed(configs)
        self._settings = settings
        self._kernels: Table[tuple[tuple[JITKernel, list[str]], Surroundings | None]] = Table()
        self._buckets: Buckets = {}
        self._made: object = None  # Of the jit function, when those were chosen.
        self._winners: Table[dict[str, Any] | None] = Table()
        names = settings.do_not_specialize or ()
        self._unspecialised = {names} if isinstance(names, str) else set(names)
        for name in self._unspecialised - function.signature.parameters.keys():
            raise Error(f"do_not_specialize names `{name}`, but `{self._name}` has no such parameter")

    @property
    def jit_impl(self) -> JITFunction:
        """The jit function under it."""
        return self._function

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        return by_name(self) or (TunedFunction, (self._function, self._configs, self._settings))

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        given = self._given(arguments, keywords)
        kernel, parameters = self._kernel(arguments, keywords, given)
        if self._function._program is None:
            return kernel
        values = self._function._defaults | given
        for name in parameters:
            if name not in values:
                raise Error(f"wrong call of `{self._name}`: the argument `{name}` is missing")
        return kernel(*[values[name] for name in parameters])

    def compile(self, *arguments: Any, **keywords: Any) -> JITKernel:
        """The best kernel, not called. In eager style it takes the run-time arguments only."""
        return self._kernel(arguments, keywords, self._given(arguments, keywords))[0]

    def get_tir(self, *arguments: Any, **keywords: Any) -> PrimFunc:
        """The program for exactly these arguments. Nothing is tuned."""
        return self._function.get_tir(*arguments, **keywords)

    def get_kernel_source(self, *arguments: Any, **keywords: Any) -> str:
        """The generated source of the best kernel for these arguments."""
        return self.compile(*arguments, **keywords).get_kernel_source()

    def _given(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
        """The arguments that the call spells out, by name."""
        signature = self._function.signature
        if self._function._is_simple and len(arguments) <= len(signature.parameters):
            positional = dict(zip(signature.parameters, arguments, strict=False))
            if positional.keys().isdisjoint(keywords):
                return positional | keywords
        try:
            signature.bind_partial(
                *arguments, **{name: keywords[name] for name in keywords.keys() & signature.parameters}
            )
        except TypeError as failure:
            raise Error(f"wrong call of `{self._name}`: {failure}") from None
        return signature.bind_partial(*arguments).arguments | keywords

    def _kernel(
        self, arguments: tuple[Any, ...], keywords: dict[str, Any], given: dict[str, Any]
    ) -> tuple[JITKernel, list[str]]:
        """The kernel for a call, and the names of its run-time arguments."""
        run_time = self._function._run_time
        if (made := self._function._current()) is not self._made:
            self._made, self._kernels, self._winners, self._buckets = made, Table(), Table(), {}
        read = made.surroundings.attributes
        forms = [
            (name, _form(value) if name in run_time and _is_value(value) else (key_of(name, value, read),))
            for name, value in given.items()
        ]
        key = frozenset(forms), tuple(map(_form, _inputs.get() or ()))
        if known := self._kernels.get(key):
            if not (known[1] and known[1].have_changed()):
                return known[0]
            self._kernels.pop(key, None)
        count = len(read)
        made.surroundings.of_arguments({name: value for name, value in given.items() if name not in run_time})
        if len(read) > count:  # As in a jit function, the key must cover what the arguments' own methods read.
            return self._kernel(arguments, keywords, given)
        family = frozenset(form for form in forms if form[0] not in self._unspecialised)
        found = self._choose(arguments, keywords, given, self._winners.get(family))
        if self._unspecialised:
            self._winners.put(family, found[0].config)
        values = self._function._defaults | (found[0].config or {}) | given
        fixed = {name: value for name, value in values.items() if name not in run_time}
        return self._kernels.put(key, (found, made.surroundings.of_arguments(fixed)))[0]

    def _choose(
        self, arguments: tuple[Any, ...], keywords: dict[str, Any], given: dict[str, Any], winner: dict[str, Any] | None
    ) -> tuple[JITKernel, list[str]]:
        function = self._function
        configs = _listed(self._configs(*arguments, **keywords)) if callable(self._configs) else self._configs
        configs = [winner] if winner else configs
        tuned = {name for config in configs for name in config}
        parameters = function.signature.parameters
        if not any(parameter.kind is inspect.Parameter.VAR_KEYWORD for parameter in parameters.values()):
            for name in tuned - parameters.keys() - {"pass_configs"}:
                raise Error(f"a configuration has the key `{name}`, but `{self._name}` has no such parameter")
        replaced = tuned & self._unspecialised & keywords.keys()
        keywords, given = ({name: each[name] for name in each if name not in replaced} for each in (keywords, given))
        if tuned and tuned <= given.keys():
            variant = function._named_variant(arguments, keywords)
            return function._kernel(variant), variant.parameters

        # What the call gives holds for every configuration, which may make some of them the same.
        merged = [{name: given.get(name, value) for name, value in config.items()} for config in configs]
        distinct = {key_of("configs", config): config for config in merged}
        candidates = [Candidate(config, dict(function._options)) for config in distinct.values()]
        names: dict[int, list[str]] = {}
        for candidate in candidates:
            with candidate.attempt("does not compile"):
                config = {name: value for name, value in candidate.config.items() if name not in given}
                if "pass_configs" in config and "pass_configs" not in parameters:
                    candidate.options["pass_configs"] = {
                        **(candidate.options["pass_configs"] or {}),
                        **(config.pop("pass_configs") or {}),
                    }
                variant = function._named_variant(arguments, keywords | config)
                candidate.program, names[id(variant.program)] = variant.program, variant.parameters

        inputs = _inputs.get()
        values = [(function._defaults | given).get(name) for name in next(iter(names.values()), [])]
        if inputs is None and self._settings.supply_prog is None and values and all(map(_is_value, values)):
            inputs = tuple(values)
        kernel = best_kernel(self._name, candidates, self._settings, inputs, self._buckets)
        return kernel, names[id(kernel.prim_func)]


def _is_value(argument: object) -> bool:
    """Whether a kernel could be called with it, unlike None or a T.Tensor(...) that stands for an array."""
    return _arrays.is_array(argument) or hasattr(argument, "__float__")


def autotune(func: JITFunction | None = None, *, configs: _Configs | None = None, **options: Any) -> Any:
    """Decorates a `jit` function, so that a call tries each configuration and keeps the fastest that is right.

    Args:
        configs: A list of dicts of keywords, or a function of the call's arguments that gives one.
        warmup, rep: Milliseconds to warm each candidate up, and to time it: 25 and 100.
        timeout: Seconds after which the compile or a run of a candidate counts as failed: 100.
        ref_prog: Takes the kernel's arguments and returns its outputs. Without it, the majority is right.
        rtol, atol, max_mismatched_ratio: As in `Profiler.assert_allclose`: 0.01 each. Unless `atol` is given, it
            shrinks with a small result. Unless the ratio is given, a candidate far less accurate than another fails.
        manual_check_prog: In place of those. Takes a list of outputs and a list of the expected, and raises.
        skip_check: Whether to take the fastest, right or wrong.
        supply_type: What fills the inputs, where the call and `set_autotune_inputs` give none.
        supply_prog: Takes a list of the kernel's parameters, and returns the inputs.
        backend: As in `do_bench`.
        early_stop: Whether three runs are enough for a candidate that is `early_stop_factor` (2) times slower than the
            best so far.
        do_not_specialize: Parameters whose value does not call for a new search.
        cache_input_tensors: Has no effect: candidates always share their inputs.
    """
    if configs is None:
        raise Error("autotune needs its configurations by keyword\n  hint: write @tegula.autotune(configs=[...])")
    decorate = functools.partial(TunedFunction, configs=configs, settings=_updated(Settings(), options))
    return decorate if func is None else decorate(func)


class AutotuneResult(NamedTuple):
    """What `AutoTuner.run` found. Times are in milliseconds."""

    kernel: JITKernel
    config: dict[str, Any] | None
    latency: float | None
    ref_latency: float | None
    trials: Sequence[Trial]

    @property
    def libcode(self) -> str:
        """The kernel's generated source."""
        return self.kernel.kernel_source

    @property
    def func(self) -> PrimFunc | None:
        """The kernel's program."""
        return self.kernel.prim_func


class AutoTuner:
    """Tunes a function that takes a configuration's keywords and returns a T.prim_func."""

    def __init__(self, fn: Callable[..., PrimFunc], configs: _Configs) -> None:
        self._function = fn
        self._configs = _listed(configs() if callable(configs) else configs)
        self._options: dict[str, Any] = dict(fn._options) if isinstance(fn, JITFunction) else {}
        self._settings = Settings()

    @classmethod
    def from_kernel(cls, kernel: Callable[..., PrimFunc], configs: _Configs) -> AutoTuner:
        """A tuner for a function that returns a program, over those configurations."""
        return cls(kernel, configs)

    def set_compile_args(self, out_idx: int | list[int] | None = None, **options: Any) -> AutoTuner:
        """Takes the keywords of `tegula.compile`."""
        for name in options.keys() - inspect.signature(jit).parameters.keys() | options.keys() & {"func"}:
            raise Error(f"set_compile_args takes the keywords of tegula.compile, which has no `{name}`")
        self._options |= options if out_idx is None else {"out_idx": out_idx, **options}
        return self

    def set_profile_args(self, **options: Any) -> AutoTuner:
        """Takes the keywords of `autotune`."""
        self._settings = _updated(self._settings, options)
        return self

    def run(
        self, warmup: float | None = None, rep: float | None = None, timeout: float | None = None, **options: Any
    ) -> AutotuneResult:
        """Tunes. It takes the keywords of `autotune`; TileLang's for spreading the work have no effect."""
        given = {"warmup": warmup, "rep": rep, "timeout": timeout}
        given |= {name: value for name, value in options.items() if name not in _SPREADING}
        settings = _updated(self._settings, {name: value for name, value in given.items() if value is not None})
        function = self._function.func if isinstance(self._function, JITFunction) else self._function

        def make(**config: Any) -> PrimFunc:
            return function(**config)

        make.__name__ = getattr(function, "__name__", "kernel")
        jitted = jit(function if inspect.isfunction(function) else make, **self._options)
        kernel = TunedFunction(jitted, self._configs, settings).compile()
        return AutotuneResult(kernel, kernel.config, kernel.latency, kernel.ref_latency, kernel.trials)

    __call__ = run
