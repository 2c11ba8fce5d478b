"""Checks kernels against a reference, and times them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

from tegula import _core
from tegula._core import Error
from tegula.interop import _arrays
from tegula.interop._arrays import TensorSupplyType
from tegula.tuning._timing import Plan
from tegula.tuning._trial import Runner

__all__ = ["Profiler", "TensorSupplyType", "do_bench"]


def do_bench(
    fn: Callable[[], object],
    warmup: float = 25,
    rep: float = 100,
    _n_warmup: int = 0,
    _n_repeat: int = 0,
    quantiles: Sequence[float] | None = None,
    fast_flush: bool = True,
    backend: str = "event",
    return_mode: str = "mean",
) -> Any:
    """The milliseconds that a call of `fn` takes.

    Where PyTorch has started CUDA, or CuPy is imported, that is the time on the GPU of the work that `fn` puts in the
    current stream, from a cold L2 cache. Otherwise it is the time on the host's clock.

    Args:
        fn: Takes no arguments.
        warmup: Milliseconds to run for before timing.
        rep: Milliseconds to time for.
        _n_warmup: A number of runs, in place of `warmup`.
        _n_repeat: A number of runs, in place of `rep`.
        quantiles: Returns these quantiles of the times in place of `return_mode`: one by itself, several as a list.
        fast_flush: Has no effect.
        backend: With PyTorch on a GPU: "event", "cupti" (time inside kernels only) or "cudagraph" (replays a graph).
        return_mode: "mean", "median", "min" or "max".
    """
    plan = Plan(warmup, rep, _n_warmup, _n_repeat, quantiles, backend, return_mode)
    if not callable(fn):
        raise Error(f"do_bench times a function, but got a {type(fn).__name__}\n  hint: pass `lambda: kernel(a, b)`")
    fn()  # It may be what starts CUDA.
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch is not None and torch.cuda.is_initialized():
        return plan.on_torch_gpu(fn, torch.cuda.current_device())
    if cupy is not None:
        return plan.on_stream(fn, cupy.cuda.Device().id, cupy.cuda.get_current_stream().ptr)
    return plan.on_host(fn)


class Profiler:
    """Made by `kernel.get_profiler`. It makes inputs unless it is given some, and never changes those."""

    def __init__(self, kernel: Callable[..., Any], supply_type: TensorSupplyType = TensorSupplyType.Auto) -> None:
        compiled = getattr(kernel, "_kernel", None)
        if not isinstance(compiled, _core.Kernel):
            raise Error(f"a Profiler takes a compiled kernel, but got {kernel!r}\n  hint: use tegula.compile")
        if not isinstance(supply_type, TensorSupplyType):
            raise Error(f"expected a tegula.TensorSupplyType, but got {supply_type!r}")
        self.func = kernel
        self._supply_type = supply_type
        self._runner = Runner(compiled)

    def _get_inputs(self, given: Sequence[Any] | None = None) -> list[Any]:
        if given is None:
            return self._runner.make_inputs(self._supply_type, "pass input_tensors")
        return [_arrays.adopted(value) for value in given]

    def assert_allclose(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Sequence[Any] | None = None,
        atol: float = 1e-2,
        rtol: float = 1e-2,
        max_mismatched_ratio: float = 0.01,
    ) -> None:
        """Raises AssertionError unless the kernel gives what `reference_program` returns for the same inputs."""
        tolerance = _arrays.Tolerance(rtol, atol, max_mismatched_ratio)
        inputs = self._get_inputs(input_tensors)
        self._runner.compare(self._runner.run(inputs), self._runner.expected(reference_program, inputs), tolerance)

    def run_once(self, func: Callable[..., Any] | None = None) -> Any:
        """Calls the kernel, or `func`, on new inputs."""
        return (func or self.func)(*self._get_inputs())

    def do_bench(
        self,
        func: Callable[..., Any] | None = None,
        warmup: float = 25,
        rep: float = 100,
        n_warmup: int = 0,
        n_repeat: int = 0,
        input_tensors: Sequence[Any] | None = None,
        backend: str = "event",
        quantiles: Sequence[float] | None = None,
        return_mode: str = "mean",
    ) -> Any:
        """The milliseconds that the kernel takes, or `func` on the kernel's inputs. See `tegula.profiler.do_bench`."""
        plan = Plan(warmup, rep, n_warmup, n_repeat, quantiles, backend, return_mode)
        inputs = self._get_inputs(input_tensors)
        if func is None or func is self.func:
            return self._runner.time(inputs, plan)
        return self._runner.time_function(func, inputs, plan)
