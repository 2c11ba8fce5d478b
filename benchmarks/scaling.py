"""How the time and memory of Tegula's passes and emitters grow when a kernel is ten times as long.

python benchmarks/scaling.py [KIND ...] [--target NAME] [--steps 100] [--rounds 3]
"""

from __future__ import annotations

import argparse
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import tegula
import tegula.language as T

TARGETS = ["cpu", "cuda:sm_80", "cuda:sm_90a", "metal4", "vulkan"]
TILE = (64, 64)


@T.macro
def bindings(steps: list[int], A: Any, B: Any, Index: Any) -> None:
    place = Index[0] % 64
    for step in steps:
        place = (Index[place] + step) % 64
        B[place, step] = A[step, place]


@T.macro
def stores(steps: list[int], A: Any, B: Any, Index: Any) -> None:
    row = T.alloc_shared(len(steps), "float16")
    for step in steps:
        row[step] = A[step, 0]
    T.copy(row, B[0, 0])


@T.macro
def branches(steps: list[int], A: Any, B: Any, Index: Any) -> None:
    tile = T.alloc_shared(TILE, "float16")
    T.clear(tile)
    for step in steps:
        T.assume(Index.shape[0] + step > A.shape[0])
        if Index[step] > 0:
            T.copy(A[step, 0], tile)
        T.copy(tile, B[step * 64, 0])


@T.macro
def loop_body(steps: list[int], A: Any, B: Any, Index: Any) -> None:
    tile = T.alloc_fragment(TILE, "float32")
    T.clear(tile)
    for i, j in T.Parallel(*TILE):
        for step in steps:
            value = A[i + step, j]
            tile[i, j] = tile[i, j] * value + 1
    T.copy(tile, B[0, 0])


@T.macro
def buffers(steps: list[int], A: Any, B: Any, Index: Any) -> None:
    for step in steps:
        shared, held = T.alloc_shared(TILE, "float16"), T.alloc_fragment(TILE, "float32")
        T.copy(A[step * 64, 0], shared)
        T.copy(shared, held)
        T.copy(held, B[step * 64, 0])


@T.macro
def live_buffers(steps: list[int], A: Any, B: Any, Index: Any) -> None:
    rows = [T.alloc_shared(8, "float16") for _ in steps]
    for step, row in zip(steps, rows, strict=True):
        T.copy(Index[step], row)
    for _ in T.Pipelined(2, num_stages=2):
        for step, row in zip(steps, rows, strict=True):
            T.copy(row, B[step, 0])


@T.macro
def rings(steps: list[int], A: Any, B: Any, Index: Any) -> None:
    rows = [T.alloc_shared(8, "float16") for _ in steps]
    for k in T.Pipelined(4, num_stages=2):
        for step, row in zip(steps, rows, strict=True):
            T.copy(A[step, k * 8], row)
        for half in T.serial(2):
            for step, row in zip(steps, rows, strict=True):
                T.copy(row, B[step, k * 16 + half * 8])


@T.macro
def reductions(steps: list[int], A: Any, B: Any, Index: Any) -> None:
    tile, peak = T.alloc_fragment(TILE, "float32"), T.alloc_fragment(64, "float32")
    T.copy(A[0, 0], tile)
    for _ in steps:
        T.reduce_max(tile, peak, dim=1)
        for i, j in T.Parallel(*TILE):
            tile[i, j] -= peak[j]
    T.copy(tile, B[0, 0])


@T.macro
def pipelines(steps: list[int], A: Any, B: Any, Index: Any) -> None:
    tile, sums = T.alloc_shared(TILE, "float16"), T.alloc_fragment(TILE, "float32")
    T.clear(sums)
    for step in steps:
        for k in T.Pipelined(4, num_stages=2):
            T.copy(A[step * 64, k * 64], tile)
            T.gemm(tile, tile, sums)
    T.copy(sums, B[0, 0])


@T.macro
def pipeline_body(steps: list[int], A: Any, B: Any, Index: Any) -> None:
    tile, sums = T.alloc_shared(TILE, "float16"), T.alloc_fragment(TILE, "float32")
    T.clear(sums)
    for k in T.Pipelined(4, num_stages=2):
        T.copy(A[k * 64, 0], tile)
        for step in steps:
            T.gemm(tile, tile, sums)
            for i, j in T.Parallel(*TILE):
                sums[i, j] += step
    T.copy(sums, B[0, 0])


@T.macro
def teams(steps: list[int], A: Any, B: Any, Index: Any) -> None:
    for step in steps:
        held = T.alloc_fragment(4, "float32")
        if T.get_thread_binding() < 64:
            T.copy(A[step, 0], held)
        T.sync_threads()
        if T.get_thread_binding() >= 64:
            T.copy(held, B[step, 0])


KINDS: dict[str, Callable[..., Any]] = {
    "bindings": bindings,
    "stores": stores,
    "branches": branches,
    "loop_body": loop_body,
    "buffers": buffers,
    "live_buffers": live_buffers,
    "rings": rings,
    "reductions": reductions,
    "pipelines": pipelines,
    "pipeline_body": pipeline_body,
    "teams": teams,
}


def program(kind: str, steps: int) -> T.PrimFunc:
    rows, count = T.dynamic("rows, count")
    matrix = T.Tensor((rows, 4096), "float16")

    @T.prim_func
    def long(A: matrix, B: matrix, Index: T.Tensor(count, "int32")) -> None:  # type: ignore[valid-type]
        with T.Kernel(1, threads=128):
            KINDS[kind](list(range(steps)), A, B, Index)

    return long


def measure(kind: str, steps: int, target: str) -> tuple[float, float]:
    """Processor seconds and megabytes, in a process that has lowered nothing as long."""
    tegula.lower(program(kind, 1), target)
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    func = program(kind, steps)
    start = time.process_time()
    tegula.lower(func, target)
    seconds = time.process_time() - start
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory
    return seconds, memory / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", default=list(KINDS), metavar="KIND", help=", ".join(KINDS))
    parser.add_argument("--target", action="append", help=f"default: {', '.join(TARGETS)}")
    parser.add_argument("--steps", type=int, default=100, help="of the shorter kernel")
    parser.add_argument("--rounds", type=int, default=3, help="of both kernels in turn; each one's quickest counts")
    options = parser.parse_args()
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for kind in options.kinds:
            for target in options.target or TARGETS:
                lengths = [options.steps, options.steps * 10] * options.rounds
                runs = [pool.apply(measure, (kind, steps, target)) for steps in lengths]
                short, long = min(runs[::2]), min(runs[1::2])
                seconds = f"{short[0]:7.3f} s {long[0]:7.3f} s  x{long[0] / short[0]:<5.1f}"
                print(f"{kind:14}{target:13}{seconds} {short[1]:6.1f} MB {long[1]:6.1f} MB", flush=True)


if __name__ == "__main__":
    main()
