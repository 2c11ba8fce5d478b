"""Checks kernels against a reference, and times them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tegula import _core
from tegula._core import Error
from tegula.interop import _arrays
from tegula.interop._arrays import TensorSupplyType
from tegula.language._parameters import KernelParam
from tegula.tuning._roofline import RESOURCES, Roofline
from tegula.tuning._timing import Plan
from tegula.tuning._trial import Runner, check_by_hand

__all__ = ["Profiler", "Roofline", "TensorSupplyType", "do_bench"]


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
    device: Any = None,
    cache_size: int = 256,
    early_stop_baseline: float | None = None,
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
        backend: With PyTorch on a GPU: "event", "cupti" (time inside kernels only), "cudagraph" (replays a graph) or
            "wall" (the host's clock, until the GPU is idle).
        return_mode: "mean", "median", "min" or "max".
        device: PyTorch's device, or a GPU's index, in place of the current one.
        cache_size: Has no effect.
        early_stop_baseline: Three runs are enough if each takes more milliseconds than this.
    """
    plan = Plan(warmup, rep, _n_warmup, _n_repeat, quantiles, backend, return_mode, early_stop_baseline)
    if not callable(fn):
        raise Error(f"do_bench times a function, but got a {type(fn).__name__}\n  hint: pass `lambda: kernel(a, b)`")
    kind = "cuda" if isinstance(device, int) else str(device).partition(":")[0]
    torch: Any = sys.modules.get("torch")
    if kind == "cpu":
        return plan.on_host(fn)
    if torch is not None and kind == "mps":
        return plan.on_host(lambda: (fn(), torch.mps.synchronize()))
    if torch is not None and kind == "cuda":
        return plan.on_torch_gpu(fn, device)
    fn()  # It may be what starts CUDA.
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch is not None and torch.cuda.is_initialized():
        return plan.on_torch_gpu(fn, torch.cuda.current_device())
    if cupy is not None:
        return plan.on_stream(fn, cupy.cuda.runtime.is_hip, cupy.cuda.Device().id, cupy.cuda.get_current_stream().ptr)
    return plan.on_host(fn)


class Profiler:
    """Made by `kernel.get_profiler`. It makes inputs unless it is given some, and never changes those."""

    def __init__(self, kernel: Callable[..., Any], supply_type: TensorSupplyType = TensorSupplyType.Auto) -> None:
        compiled = getattr(kernel, "_kernel", None)
        if not isinstance(compiled, _core.Kernel):
            raise Error(f"a Profiler takes a compiled kernel, but got {kernel!r}\n  hint: use tegula.compile")
        if not isinstance(supply_type, TensorSupplyType):
            raise Error(f"expected a tegula.TensorSupplyType, but got {supply_type!r}")
        self.func = self.adapter = kernel
        self.supply_type = supply_type
        self.params: list[KernelParam] = kernel.params  # type: ignore[attr-defined]
        self.result_idx = compiled.outputs
        self._runner = Runner(compiled)

    def __call__(self, *arguments: object) -> Any:
        return self.func(*arguments)

    def _get_params(self, with_output: bool = False) -> list[KernelParam]:
        return self.params if with_output else [self.params[index] for index in self._runner.passed]

    def _get_inputs(
        self, with_output: bool = False, dynamic_symbolic_constraints: Mapping[str, int] | None = None
    ) -> list[Any]:
        runner = self._runner
        if dynamic_symbolic_constraints:
            runner = runner.with_sizes(self.params, dynamic_symbolic_constraints)
        inputs = runner.make_inputs(self.supply_type, "pass input_tensors, or to do_bench dynamic_symbolic_constraints")
        return list(runner.arguments(inputs)) if with_output else inputs

    def _inputs(self, given: Sequence[Any] | None, sizes: Mapping[str, int] | None = None) -> list[Any]:
        return self._get_inputs(False, sizes) if given is None else [_arrays.adopted(value) for value in given]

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
        inputs = self._inputs(input_tensors)
        self._runner.compare(self._runner.run(inputs), self._runner.expected(reference_program, inputs), tolerance)

    def manual_assert_close(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Sequence[Any] | None = None,
        manual_check_prog: Callable[..., Any] | None = None,
    ) -> None:
        """`manual_check_prog` takes the lists of actual and expected outputs, and raises or returns False."""
        if not callable(manual_check_prog):
            raise Error(f"manual_check_prog must be a function, but got {manual_check_prog!r}")
        inputs = self._inputs(input_tensors)
        check_by_hand(manual_check_prog, self._runner.run(inputs), self._runner.expected(reference_program, inputs))

    def assert_consistent(self, repeat: int = 10, input_tensors: Sequence[Any] | None = None) -> None:
        """Raises AssertionError unless `repeat` more runs give what the first did, within a part in 100,000."""
        inputs = self._inputs(input_tensors)
        first = self._runner.run(inputs)
        for _ in range(repeat):
            self._runner.compare(self._runner.run(inputs), first, _arrays.Tolerance(1e-5, 1e-8, 0))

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
        dynamic_symbolic_constraints: Mapping[str, int] | None = None,
        device: Any = None,
        early_stop_baseline: float | None = None,
    ) -> Any:
        """The milliseconds that the kernel takes, or `func` on the kernel's inputs. See `tegula.profiler.do_bench`."""
        plan = Plan(warmup, rep, n_warmup, n_repeat, quantiles, backend, return_mode, early_stop_baseline)
        inputs = self._inputs(input_tensors, dynamic_symbolic_constraints)
        if device is not None and input_tensors is None:
            inputs = [value.to(device) if _arrays.is_torch(value) else value for value in inputs]
        if func is None or func is self.func:
            return self._runner.time(inputs, plan)
        return self._runner.time_function(func, inputs, plan)

    def roofline(
        self,
        input_tensors: Sequence[Any] | None = None,
        *,
        work: Mapping[str, float] | None = None,
        limits: Mapping[str, float] | None = None,
        **timing: Any,
    ) -> Roofline:
        """Times the kernel, counts its bytes and operations, and sets those against what the device can do.

        Args:
            input_tensors: The arguments of a call.
            work: In place of the counts, the bytes of "memory" and the operations of "matrix" and "arithmetic".
            limits: Those in a second. One that is left out is measured, once in a process.
            timing: More keywords for `do_bench`.
        """
        from tegula.tuning._limits import measured_limit  # It compiles kernels, whose module imports this one.

        kernel: Any = self.func
        for name, amount in (*(work or {}).items(), *(limits or {}).items()):
            if name not in RESOURCES or not isinstance(amount, (int, float)) or not amount > 0:
                raise Error(f"work and limits take positive numbers for {RESOURCES}, but got {name!r}: {amount!r}")
        if kernel._is_simulated:
            raise Error("a simulated kernel's time says nothing of a device\n  hint: compile it without simulate")
        inputs = self._inputs(input_tensors, timing.pop("dynamic_symbolic_constraints", None))
        counted = kernel.prim_func and self._runner.count_work(kernel.prim_func, inputs)
        if not work and (counted is None or counted.uncounted):
            why = f"{counted.uncounted}: only the kernel knows how often this runs" if counted else "it was loaded"
            raise Error(f"the kernel's work cannot be counted: {why}\n  hint: pass work={{'memory': bytes, ...}}")
        amounts = work or dict(
            zip(RESOURCES, (counted.bytes, counted.matrix_operations, counted.other_operations), strict=True)
        )
        amounts = {name: amount for name, amount in amounts.items() if amount > 0}
        if not amounts:
            raise Error("the kernel does nothing with these inputs")
        dtype = counted.matrix_type if counted else "float16"
        roofs = {
            name: (limits or {}).get(name)
            or measured_limit(name, str(kernel.target), dtype if name == "matrix" else "")
            for name in amounts
        }
        return Roofline(kernel._lowered.name, self.do_bench(input_tensors=inputs, **timing), amounts, roofs)
