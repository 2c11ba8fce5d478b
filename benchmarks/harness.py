"""Checks a kernel, then races it against a peer.

A result counts only if it matches a higher-precision reference, on outputs that started as NaN, before and after the
race. The two sides take turns, so that a card that warms up slows both, and the ratio is the median of the rounds'.
"""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import torch

BURST_SECONDS = 0.04
HEAD_START_CYCLES = 200_000  # For each run: more than the slowest compiler's launch takes the host.
FLUSH_BYTES = 256 << 20  # Several times any L2 cache.


@dataclass(frozen=True)
class Problem:
    """The data of a case. The kernel is called with the inputs, then the outputs."""

    inputs: list
    outputs: list
    expected: list  # One for each output, in float32 or better.
    peer: Callable[[], object]
    flop: float = 0
    tolerance: float = 2e-3  # Of any row's error, relative to that row's norm.


def normal(*shape, dtype=torch.float16):
    return torch.randn(*shape, device="cuda", dtype=torch.float32).to(dtype)


def empty(*shape, dtype=torch.float16):
    return torch.empty(*shape, device="cuda", dtype=dtype)


@cache
def _flush_buffer():
    return empty(FLUSH_BYTES, dtype=torch.uint8)


def _flushed_runs(run, count):
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(count)]
    # The device first waits until the host is far ahead, so that it never waits between two events.
    torch.cuda._sleep(count * HEAD_START_CYCLES)
    for start, end in events:
        _flush_buffer().zero_()
        start.record()
        run()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) * 1e-3 for start, end in events]


def device_seconds(run):
    """The median time on the device over a short burst of runs, each with a cold L2 cache."""
    estimate = min(_flushed_runs(run, 3))
    count = min(150, max(12, int(BURST_SECONDS / (estimate + 1e-4))))
    return statistics.median(_flushed_runs(run, count + count // 4)[-count:])


def host_seconds(run):
    """The mean time that the host spends in a call, over too few calls to fill the device's queue."""
    count = 500
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        run()
    return (time.perf_counter() - start) / count


@dataclass(frozen=True)
class Case:
    """One problem, and the configurations of a program to try on it."""

    name: str
    peer: str
    program: Callable  # From a configuration's keywords to a T.prim_func.
    problem: Callable[[], Problem]
    configs: list = field(default_factory=lambda: [{}])
    pass_configs: dict | None = None
    clock: Callable = device_seconds


def check(problem, run):
    """The worst row's relative error."""
    for output in problem.outputs:
        output.fill_(float("nan"))
    run()
    worst = 0.0
    for output, expected in zip(problem.outputs, problem.expected, strict=True):
        norms = expected.norm(dim=-1).clamp_min(torch.finfo(torch.float32).tiny)
        error = ((output.to(expected.dtype) - expected).norm(dim=-1) / norms).max().item()
        if not error <= problem.tolerance:
            raise AssertionError(f"wrong result: a row's relative error is {error:.3g}")
        worst = max(worst, error)
    return worst


def race(case, problem, kernel, rounds):
    arguments = (*problem.inputs, *problem.outputs)

    def ours():
        kernel(*arguments)

    check(problem, ours)
    times = {ours: [], problem.peer: []}
    for turn in range(rounds):
        for run in list(times)[:: 1 if turn % 2 else -1]:
            times[run].append(case.clock(run))
    report = getattr(kernel, "report", None)  # Only Tegula's kernels have one.
    return {
        "error": check(problem, ours),
        "seconds": statistics.median(times[ours]),
        "peer_seconds": statistics.median(times[problem.peer]),
        "ratio": statistics.median(theirs / mine for mine, theirs in zip(*times.values(), strict=True)),
        "flop": problem.flop,
        "registers": report and report.registers,
        "spilled_bytes": report and report.spilled_bytes,
    }
