"""What `import tilelang` finds under `tegula run`: Tegula, and the helpers that scripts take from TileLang."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.abc
import importlib.util
import operator
import os
import sys
import warnings
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, ClassVar

import tegula
import tegula.language as T
from tegula import sparse
from tegula.compat import _analyzer, _hardware, _testing, _visitors
from tegula.compat._modules import StandIn, add_module
from tegula.compat._startup.sitecustomize import TILELANG_VERSION
from tegula.interop import _arrays, _outputs
from tegula.jit import JITFunction, _callbacks, kernel
from tegula.language import _emitters, _values
from tegula.language._errors import unsupported
from tegula.language._parameters import KernelParam

# Anything under these can be imported. What no table here lists raises UnsupportedError when it is used.
_PACKAGES = """analysis ascend backend cache contrib cpu cuda engine env instrumentation ir metal quantize rocm tileop
    tools transform utils webgpu jit.adapter language.eager language.experimental language.tir layout.cute"""

# For each of Tegula's modules, those of TileLang's and TVM's that have its names.
_PARTS = {
    "autotuner": "autotuner.capture autotuner.param autotuner.tuner",
    "language": """cpu.language cuda.language cuda.language.intrinsics metal.language tvm.script.tir tvm.script.tirx
        tvm.tir tvm.tir.expr tvm.tir.op tvm.tirx tvm.tirx.expr tvm.tirx.op dtypes language.allocate language.atomic
        language.builtin language.dtypes language.eager language.eager.builder language.kernel language.loop
        language.proxy language.meta language.tile_schedule language.tir.ir language.tir.op language.utils tileop.base
        language.annotations language.common language.copy_op language.customize language.fill_op language.frame
        language.gemm_op language.logical language.math_intrinsics language.overrides language.reduce_op
        language.scan_op language.symbolics language.warp_specialize""",
    "layout": "layout.fragment layout.layout layout.swizzle",
    "profiler": "profiler.bench",
}

_EMITTER_MODULES = (
    ".intrinsics .intrinsics.mma_layout .intrinsics.mma_macro_generator .intrinsics.utils .cuda.intrinsics "
    ".cuda.intrinsics.layout.mma_layout .cuda.intrinsics.layout.utils .cuda.intrinsics.macro.mma_macro_generator"
)
_EMITTER_NAMES = """TensorCoreIntrinEmitter TensorCoreIntrinEmitterWithLadderTransform TransformKind get_mma_micro_size
    get_ldmatrix_offset get_swizzle_layout mma_store_index_map"""


def _deprecated(method_name: str, new_method_name: str, phaseout_version: str | None = None) -> Callable[..., Any]:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def warn_and_call(*arguments: Any, **keywords: Any) -> Any:
            warnings.warn(f"{method_name} is deprecated, use {new_method_name}", DeprecationWarning, stacklevel=2)
            return function(*arguments, **keywords)

        return warn_and_call

    return decorate


_REGISTRARS = {name: value for name, value in vars(_callbacks).items() if name.startswith("register_")}


def _register_global(func_name: Any, f: Any = None, override: bool = False) -> Any:
    """TVM's table of functions, of which Tegula calls only the callbacks for generated source."""
    if callable(func_name):
        func_name, f = func_name.__name__, func_name
    registrar = _REGISTRARS.get(func_name.replace("tilelang_callback_", "register_").replace("c_host", "c"))
    if registrar is None:
        raise unsupported(f"no function named {func_name!r} would be called", "use tilelang.register_cuda_postproc")
    return registrar(f)


def _torch_dtype_names() -> dict[Any, str]:
    torch = getattr(sys.modules.get("torch"), "__dict__", {})
    return {
        value: T.dtype(value)
        for name, value in torch.items()
        if isinstance(vars(T).get(name), T.dtype) and isinstance(value, torch["dtype"])
    }


def _no_event(*_arguments: Any, **_keywords: Any) -> None:
    """A marker for the IKET profiler. Its session is refused, so nothing could record the event."""


class _PassContext:
    """TVM's `with` block, whose `config` is the `pass_configs` of each `lower` in it. A compile has its own."""

    _entered: ClassVar[ContextVar[_PassContext | None]] = ContextVar("pass_context", default=None)

    def __init__(
        self,
        opt_level: int = 2,
        required_pass: object = None,
        disabled_pass: object = None,
        instruments: object = None,
        config: Mapping[Any, object] | None = None,
    ) -> None:
        if instruments:
            raise unsupported("a PassContext cannot have instruments", "use `tegula show --ir` to watch the passes")
        self.opt_level, self.config = opt_level, dict(config or {})

    @classmethod
    def current(cls) -> _PassContext:
        return cls._entered.get() or cls()

    def __enter__(self) -> _PassContext:
        self._outer = self._entered.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._entered.reset(self._outer)


def _lower(func: T.PrimFunc, target: Any = None, target_host: Any = None, **options: Any) -> kernel.LoweredKernel:
    return kernel.lower(func, target, **{"pass_configs": _PassContext.current().config, **options})


def _in_scope(scope: str) -> Callable[..., bool]:
    return lambda buffer, allow_dynamic=True: bool(buffer.buffer.scope() == scope)


def _helpers() -> dict[str, dict[str, Any]]:
    """For each list of modules, the names that work in them."""
    return {
        "": {"DataType": T.dtype, "Fragment": T.Fragment, "Layout": T.Layout, "__version__": TILELANG_VERSION},
        " .utils": {"deprecated": _deprecated},
        ".cache .env": {name: getattr(tegula, name) for name in ("disable_cache", "enable_cache", "is_cache_enabled")},
        " .engine .engine.callback": _REGISTRARS | {f"{name}_callback": value for name, value in _REGISTRARS.items()},
        ".tvm .tvm.ffi": {"register_func": _register_global, "register_global_func": _register_global},
        ".cache": {"cached": tegula.compile},
        ".cpu.language": {"Kernel": functools.partial(T.Kernel, threads=1)},  # Its blocks have no threads.
        ".dtypes .language.dtypes": {name: value for name, value in vars(T).items() if isinstance(value, T.dtype)},
        ".engine .engine.param": {"KernelParam": KernelParam},
        " .engine .engine.lower": {"lower": _lower},
        ".env": {
            "CUDA_HOME": os.environ.get("CUDA_HOME", ""),
            "ROCM_HOME": "",
            "TILELANG_CACHE_DIR": os.environ.get("TILELANG_CACHE_DIR", os.path.expanduser("~/.tilelang/cache")),
            "env": add_module("tegula.env"),
            "get_default_target": lambda: os.environ.get("TEGULA_TARGET", "auto"),
        },
        ".intrinsics .cuda.intrinsics .intrinsics.mma_layout .cuda.intrinsics.layout.mma_layout": {
            "make_mma_swizzle_layout": T.make_mma_swizzle_layout
        },
        ".language.dtypes": {"_TORCH_DTYPE_TO_STR": _torch_dtype_names()},
        _EMITTER_MODULES: {name: getattr(_emitters, name) for name in _EMITTER_NAMES.split()},
        ".cuda.intrinsics.sparse_layout": {
            "GROUP_CONFIG": sparse.GROUP_CONFIG,
            "get_e_factor": sparse.get_e_factor,
            "get_e_replicate_factor": lambda a_dtype: 1 if T.dtype(a_dtype).bits <= 8 else 2,
        },
        ".jit": {"JITImpl": JITFunction, "par_compile": tegula.par_compile},
        ".tools": {"plot_layout": tegula.plot_layout},
        ".tools.cuda.iket": {
            **dict.fromkeys(["mark", "payload", "range_push", "range_pop", "range_start", "range_end"], _no_event),
            "range": lambda name, payload=None: contextlib.nullcontext(),
        },
        ".transform .transform.pass_config": {"PassConfigKey": tegula.PassConfigKey},
        ".transform .transform.simplify": dict.fromkeys(["apply_simplify", "simplify_prim_func"], lambda func: func),
        ".transform .tvm.transform .tvm.ir.transform": {"PassContext": _PassContext},
        ".utils .utils.language": {
            "is_fragment": _in_scope("local.fragment"),
            **{f"is_{scope}": _in_scope(scope) for scope in ("global", "local", "shared")},
            "retrieve_shape": lambda obj: [axis.extent for axis in obj.region],
            "retrieve_stride": lambda obj: list(obj.buffer.strides),
        },
        ".tvm .tvm.runtime": {"DataType": T.dtype},
        ".tvm.ir": {"PrimExpr": T.PrimExpr},
        ".tvm.te": {"var": T.dynamic, "size_var": T.dynamic},
        ".tvm.tir .tvm.tirx": {
            "Buffer": _values.Buffer,
            "BufferLoad": _values.Point,
            "BufferRegion": _values.Buffer,
            "all": lambda *conditions: functools.reduce(operator.and_, conditions),
            "any": lambda *conditions: functools.reduce(operator.or_, conditions),
            "const": lambda value, dtype=None: T.cast(value, dtype or type(value)),
            "indexdiv": operator.floordiv,
            "indexmod": operator.mod,
        },
    }


def _own_name(name: str) -> str:
    return f"tegula.{name}" if name.partition(".")[0] == "tvm" else name.replace("tilelang", "tegula", 1)


class _Alias(importlib.abc.Loader):
    """Makes a name stand for Tegula's own module, so that none is loaded twice."""

    def exec_module(self, module: ModuleType) -> None:
        name, own = module.__name__, _own_name(module.__name__)
        # Those below it too: importing `tilelang.jit` later would put the module in place of the function.
        for loaded in [loaded for loaded in sys.modules if f"{loaded}.".startswith(f"{own}.")]:
            if sys.modules[loaded].__spec__ is not None:  # The extension's inner module has none.
                sys.modules[name + loaded.removeprefix(own)] = sys.modules[loaded]


def find(name: str) -> ModuleSpec | None:
    """How to import a module of `tilelang` or `tvm`."""
    own = _own_name(name)
    if isinstance(sys.modules.get(own.rpartition(".")[0]), StandIn):
        add_module(own)
    elif own in sys.modules or importlib.util.find_spec(own):
        importlib.import_module(own)
    else:
        return None
    return ModuleSpec(name, _Alias())


# TileLang imports PyTorch, so a script counts on its tensors without importing it; and it centres `Normal` on -1.
with contextlib.suppress(ImportError):
    importlib.import_module("torch")
_arrays.normal_mean = -1
_outputs.host_prefers_torch = True

if "TILELANG_DEFAULT_TARGET" in os.environ:
    os.environ.setdefault("TEGULA_TARGET", os.environ["TILELANG_DEFAULT_TARGET"])

for _own, _parts in _PARTS.items():
    _source = importlib.import_module(f"tegula.{_own}")
    for _part in _parts.split():
        vars(add_module(f"tegula.{_part}"))["_source"] = _source
vars(tegula.layout)["__getattr__"] = StandIn("tegula.layout").__getattr__
for _package in _PACKAGES.split():
    add_module(f"tegula.{_package}")
for _table in (_helpers(), _analyzer.helpers(), _hardware.helpers(), _testing.helpers(), _visitors.helpers()):
    for _modules, _names in _table.items():
        for _module in _modules.split(" "):
            vars(add_module(f"tegula{_module}")).update(_names)
vars(add_module("tegula.utils.device")).update(IS_CUDA=_hardware.has_cuda(), IS_MPS=_hardware.has_metal())
