"""Turns a traced program into source text, or into a kernel to call."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import GenericAlias
from typing import TYPE_CHECKING, Any, NoReturn

from tegula import _core
from tegula._core import Error, Report
from tegula._settings import logger, simulate_or_default
from tegula.interop._mps import Launcher
from tegula.jit._callbacks import Edit, current_edit
from tegula.jit._lowered import LoweredKernel
from tegula.jit._request import Request, compiler_flags, output_indices, request
from tegula.language import PrimFunc
from tegula.language._dtype import DType
from tegula.language._parameters import KernelParam
from tegula.profiler import Profiler, TensorSupplyType

if TYPE_CHECKING:
    from tegula.tuning._tuning_file import Trial

__all__ = ["JITKernel", "LoweredKernel", "compile", "load", "lower"]

# NVRTC is looked for in NVIDIA's pip packages too.
_core.set_package_folders([os.fsencode(path).decode(errors="replace") for path in sys.path if os.path.isabs(path)])


class JITKernel(LoweredKernel, _core.Forwarder):
    """A kernel, made by `compile` or `load`. Call it with one argument for each parameter outside `out_idx`."""

    # Set on a kernel that the autotuner chose. Times are in milliseconds.
    config: dict[str, Any] | None = None
    latency: float | None = None
    ref_latency: float | None = None
    trials: Sequence[Trial] = ()

    prim_func: PrimFunc | None = None
    """The program, unless the kernel came from `load`."""
    _is_simulated = False

    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]

    def __init__(self, func: _core.Kernel | PrimFunc, *arguments: Any, **options: Any) -> None:
        """Given a program, it is `compile`."""
        if isinstance(func, PrimFunc):
            vars(self).update(vars(compile(func, *arguments, **options)))
            return
        super().__init__(func.lowered)
        self._kernel = func
        self._call = func.call

    @classmethod
    def from_tilelang_function(cls, tilelang_func: PrimFunc, **options: Any) -> JITKernel:
        """`compile`."""
        return cls(tilelang_func, **options)

    if TYPE_CHECKING:

        def __call__(self, *arguments: object) -> Any:
            """Checks the arguments and runs. Returns the outputs of `out_idx`: one by itself, several as a list."""

    else:
        # A call goes straight to the extension: a Python frame would be a good part of a launch's cost.
        __call__ = _core.Forwarder.__call__

    def time(self, *arguments: object, repeats: int = 10) -> float:
        """The mean seconds of `repeats` runs, back to back after one more. Copies to and from a GPU are not counted."""
        if not isinstance(repeats, int) or not 0 < repeats < 2**31:
            raise Error(f"repeats must be a positive integer, but got {repeats!r}")
        return self._kernel.time(arguments, repeats)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Exports it to one file, for `tegula.load` or a C++ program. A simulated one is saved for the real device."""
        self._kernel.save(_path_bytes(path))

    def __reduce__(self) -> Any:
        """It is pickled as the file that `save` writes."""
        if self._is_simulated:
            raise Error(
                f"{self!r} is simulated, so it cannot be pickled\n  hint: pickle the jit function that makes it"
            )
        with _temporary_folder() as folder:
            self.save(path := Path(folder, "kernel.tegula"))
            tuning = {name: getattr(self, name) for name in ("config", "latency", "ref_latency", "trials")}
            return _unpickled, (path.read_bytes(),), tuning

    def get_profiler(self, tensor_supply_type: TensorSupplyType = TensorSupplyType.Auto) -> Profiler:
        """Checks and times this kernel, on inputs of that kind."""
        return Profiler(self, tensor_supply_type)

    def run_once(self, func: Callable[..., Any] | None = None) -> Any:
        """Calls the kernel, or `func`, on inputs that the profiler makes."""
        return self.get_profiler().run_once(func)

    def get_tuner_result(self) -> dict[str, Any]:
        """Its `latency`, `config` and `ref_latency`."""
        if self.latency is None:
            raise Error(f"{self!r} has not been tuned\n  hint: use tegula.autotune")
        return {"latency": self.latency, "config": self.config, "ref_latency": self.ref_latency}

    def update_tuner_result(self, latency: float, config: dict[str, Any], ref_latency: float | None) -> JITKernel:
        """Sets those three, and gives the kernel back."""
        self.latency, self.config, self.ref_latency = latency, config, ref_latency
        return self

    def export_library(self, kernel_file: object) -> NoReturn:
        """Is refused, since that file is a module of TVM's."""
        raise _core.UnsupportedError("export_library is not supported\n  hint: use kernel.save and tegula.load")

    @property
    def torch_function(self) -> JITKernel:
        """The kernel itself, which takes PyTorch's tensors."""
        return self

    adapter = artifact = func = torch_function

    @property
    def n_regs(self) -> int | None:
        """The registers of each thread, if NVRTC has said."""
        return self.report.registers or None

    @property
    def n_spills(self) -> int | None:
        """The 4-byte words that each thread spills, if NVRTC has said."""
        return self.report.spilled_bytes // 4 if self.report.registers else None

    @property
    def report(self) -> Report:
        """What the compiler chose, and why, for the variant that the latest call ran."""
        return self._kernel.report

    @property
    def from_cache(self) -> bool:
        """Whether it was loaded from the cache on disk, with nothing compiled."""
        return self._kernel.from_cache

    @property
    def out_idx(self) -> list[int]:
        """The parameters that a call allocates and returns."""
        return self._kernel.outputs

    result_idx = out_idx

    @property
    def params(self) -> list[KernelParam]:
        """All its parameters, with those of `out_idx`. After `load`, a dynamic size is None."""
        if self.prim_func is not None:
            shapes = [parameter.shape for parameter in self.prim_func.params]
        else:
            shapes = [[None] * len(sizes[2]) for sizes in self._kernel.sizes]
        return [
            KernelParam(name, DType(dtype), symbolic if shape is None else shape, strides, written)
            for (name, dtype, written, shape, strides), symbolic in zip(self._kernel.parameters, shapes, strict=True)
        ]


def compile(
    func: PrimFunc,
    out_idx: int | Sequence[int] | None = None,
    execution_backend: str | None = None,
    target: str | None = None,
    target_host: str | None = None,
    verbose: bool | None = None,
    pass_configs: Mapping[Any, object] | None = None,
    compile_flags: str | Sequence[str] | None = None,
    *,
    simulate: bool | None = None,
) -> JITKernel:
    """Compiles a `T.prim_func`.

    Args:
        func: The program.
        out_idx: The parameters that each call allocates and returns. Negative ones count from the end.
        execution_backend: Has no effect.
        target: "auto", "cpu", "cuda", "cuda:sm_XX", "hip", "hip:gfxNNN", "vulkan", "metal" or "metal4".
            The default is $TEGULA_TARGET, else "auto".
        target_host: Has no effect.
        verbose: Whether to print the report.
        pass_configs: Options, keyed by `PassConfigKey`. They win over those that the program sets.
        compile_flags: More flags for NVRTC or the host's compiler.
        simulate: Whether to run CUDA or MSL text on the host, checking for faults. The default is $TEGULA_SIMULATE.
    """
    kernel = _compile(func, out_idx, target, pass_configs, compile_flags, simulate)
    if verbose:
        print(f"{kernel!r}\n{kernel.report}")
    return kernel


def lower(
    func: PrimFunc,
    target: str | None = None,
    *,
    pass_configs: Mapping[Any, object] | None = None,
    compile_flags: str | Sequence[str] | None = None,
    target_host: str | None = None,
    enable_host_codegen: bool = False,
    enable_device_compile: bool = False,
) -> LoweredKernel:
    """Generates a program's source, with no device and no other compiler. "auto" and "cuda" mean "cuda:sm_90a".

    The last three keywords are TileLang's, and have no effect.
    """
    origin = request(func, target, pass_configs)
    flags = compiler_flags(func, pass_configs, compile_flags)
    return _lower(origin._replace(program=_core.inline_headers(origin.program, flags)), flags)


def _lower(origin: Request, flags: Sequence[str] = ()) -> LoweredKernel:
    lowered = LoweredKernel(_core.lower(*origin, flags=flags))
    lowered._origin, lowered.compile_flags = origin, flags
    return lowered


def load(path: str | os.PathLike[str]) -> JITKernel:
    """Opens a file that `JITKernel.save` wrote, and compiles nothing. The file holds code: load only what you trust."""
    kernel = JITKernel(_core.Kernel(_path_bytes(path)))
    if kernel.target.startswith("metal"):
        kernel._call = Launcher(kernel._kernel, kernel._kernel.last_edition)
    return kernel


def _temporary_folder() -> Any:
    import tempfile  # Slow to import, and seldom needed.

    return tempfile.TemporaryDirectory()


def _unpickled(exported: bytes) -> JITKernel:
    """Pickles name this function, so it must stay where it is."""
    with _temporary_folder() as folder:
        (path := Path(folder, "kernel.tegula")).write_bytes(exported)
        return load(path)


def _path_bytes(path: str | os.PathLike[str]) -> bytes:
    try:
        return os.fsencode(path)
    except (TypeError, UnicodeError):
        raise Error(f"expected a file's path, but got {path!r}") from None


def _compile(
    func: PrimFunc,
    out_idx: int | Sequence[int] | None = None,
    target: str | None = None,
    pass_configs: Mapping[Any, object] | None = None,
    compile_flags: str | Sequence[str] | None = None,
    simulate: bool | None = None,
    edit: Edit | None = None,
) -> JITKernel:
    origin = request(func, target, pass_configs)
    outputs, simulated = output_indices(func, out_idx), simulate_or_default(simulate)
    flags = compiler_flags(func, pass_configs, compile_flags)
    kernel = JITKernel(_core.Kernel(*origin, simulated, flags, outputs, edit or current_edit()))
    kernel._origin, kernel.prim_func, kernel.compile_flags = origin, func, flags
    kernel._is_simulated = simulated and kernel.target != "cpu"
    if kernel.target.startswith("metal") and not simulated:
        kernel._call = Launcher(
            kernel._kernel, lambda: _compile(func, out_idx, "metal", pass_configs, compile_flags, False)._kernel
        )
    logger.debug("%s %r", "Loaded from the cache:" if kernel.from_cache else "Compiled", kernel)
    if reason := kernel._kernel.passed_over.decode(errors="replace"):
        hint = "name that target, in `target` or $TEGULA_TARGET, to hide this warning"
        warnings.warn(f"kernels run on {kernel.target}, {reason}\n  hint: {hint}", RuntimeWarning, stacklevel=1)
    if reason := kernel._kernel.cache_warning.decode(errors="replace"):
        hint = "set TEGULA_CACHE_DIR to another folder, or call tegula.disable_cache()"
        warnings.warn(f"kernels are not cached: {reason}\n  hint: {hint}", RuntimeWarning, stacklevel=1)
    return kernel
