"""The clocks behind `do_bench`. Each takes a number of runs, and gives the seconds of every one."""

from __future__ import annotations

import functools
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tegula import _core
from tegula._core import Error

Clock = Callable[[int], list[float]]

_BACKENDS = ("event", "cupti", "cudagraph", "wall")
_SUMMARIES: dict[str, Callable[[list[float]], Any]] = {
    "mean": np.mean,
    "median": np.median,
    "min": min,
    "max": max,
}
_FLUSH_BYTES = 256 << 20
_FLUSH_SECONDS = 1e-4
_MOST_RUNS = 10_000
_BATCH_SECONDS = 0.25  # Ctrl-C is seen between batches.


@dataclass(frozen=True)
class Plan:
    """How long to run, and what to make of the times. The fields are `do_bench`'s parameters."""

    warmup: float = 25
    rep: float = 100
    n_warmup: int = 0
    n_repeat: int = 0
    quantiles: Sequence[float] | None = None
    backend: str = "event"
    return_mode: str = "mean"
    early_stop_baseline: float | None = None

    def __post_init__(self) -> None:
        for name in ("warmup", "rep", "n_warmup", "n_repeat"):
            value = getattr(self, name)
            if not isinstance(value, (int, float, np.number)) or not 0 <= value < np.inf:
                raise Error(f"{name} must be a number that is not negative, but got {value!r}")
        for name, choices in (("backend", _BACKENDS), ("return_mode", tuple(_SUMMARIES))):
            if getattr(self, name) not in choices:
                raise Error(f"{name} must be one of {', '.join(choices)}, but got {getattr(self, name)!r}")
        if self.quantiles is not None and not (np.ndim(self.quantiles) and all(0 <= q <= 1 for q in self.quantiles)):
            raise Error(f"quantiles must be a list of numbers from 0 to 1, but got {self.quantiles!r}")

    def measure(self, clock: Clock, on_gpu: bool) -> Any:
        """Milliseconds: a number, or a list for several quantiles."""
        clock(1)  # The first run may compile or load.
        each = max(clock(1)[0] + _FLUSH_SECONDS * on_gpu, 1e-7)
        batch = max(1, min(int(_BATCH_SECONDS / each), _MOST_RUNS))

        def run(count: int) -> list[float]:
            return [1e3 * seconds for done in range(0, count, batch) for seconds in clock(min(batch, count - done))]

        times = [] if self.early_stop_baseline is None else run(3)
        if not times or min(times) <= (self.early_stop_baseline or 0):
            run(int(self.n_warmup or min(self.warmup * 1e-3 / each, _MOST_RUNS)))
            times = run(max(1, int(self.n_repeat or min(self.rep * 1e-3 / each, _MOST_RUNS))))
        if self.quantiles is None:
            return float(_SUMMARIES[self.return_mode](times))
        values = np.quantile(times, self.quantiles).tolist()
        return values[0] if len(values) == 1 else values

    def on_host(self, function: Callable[[], object]) -> Any:
        def once() -> float:
            start = time.perf_counter()
            function()
            return time.perf_counter() - start

        return self.measure(lambda count: [once() for _ in range(count)], on_gpu=False)

    def on_torch_gpu(self, function: Callable[[], object], device: Any) -> Any:
        torch = sys.modules["torch"]
        with torch.cuda.device(device):
            function()  # Compiling and loading cannot happen in a graph, and must not count in a trace.
            torch.cuda.synchronize()
            if self.backend == "wall":
                return self.on_host(lambda: (function(), torch.cuda.synchronize()))
            if self.backend == "cupti":
                try:
                    return self.measure(functools.partial(_traced_seconds, torch, function), on_gpu=True)
                except _NoTrace:
                    warnings.warn("CUPTI recorded nothing, so do_bench times with events", RuntimeWarning, stacklevel=3)
            if self.backend == "cudagraph":
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph):
                    function()
                function = graph.replay
            stream = torch.cuda.current_stream().cuda_stream
            return self.on_stream(function, bool(torch.version.hip), torch.cuda.current_device(), stream)

    def on_stream(self, function: Callable[[], object], is_hip: bool, device: int, stream: int) -> Any:
        return self.measure(lambda count: _core.time_on_gpu(function, count, is_hip, device, stream), on_gpu=True)


class _NoTrace(Exception):
    """The profiling interface is missing, or another tool holds it."""


def _traced_seconds(torch: Any, function: Callable[[], object], count: int) -> list[float]:
    """For each run, the sum of the times of its kernels and copies."""
    # The flush is an operation that no program has a use for, so that its name divides the trace into runs.
    flush = torch.empty(_FLUSH_BYTES // 2, dtype=torch.int16, device="cuda")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
            for _ in range(count):
                flush.bitwise_not_()
                function()
            torch.cuda.synchronize()
    on_device = [event for event in trace.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    seconds: list[float] = []
    for event in sorted(on_device, key=lambda event: event.time_range.start):
        if "bitwise_not" in event.name and "short" in event.name:
            seconds.append(0)
        elif seconds:
            seconds[-1] += event.time_range.elapsed_us() * 1e-6
    if not seconds:
        raise _NoTrace
    return seconds
