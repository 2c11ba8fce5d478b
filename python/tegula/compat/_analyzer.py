"""TileLang's count of a program's work, and the description of a GPU that it takes."""

from __future__ import annotations

from typing import Any, NamedTuple

import tegula.language as T
from tegula import _core
from tegula.compat._hardware import _gpu, determine_target
from tegula.language._errors import error


class CUDA:
    """The first GPU."""

    platform = "CUDA"

    def __init__(self, target: object = "cuda") -> None:
        gpu = _gpu()
        self.target = determine_target(target)
        self.name = gpu.name
        self.compute_capability = f"{gpu.major}{gpu.minor}"
        self.sm_version = int(self.compute_capability)
        self.compute_max_core = gpu.multi_processor_count
        self.warp_size = gpu.warp_size
        self.smem_cap = gpu.shared_memory_per_block
        self.reg_cap = gpu.regs_per_multiprocessor
        self.l2_cache_size_bytes = gpu.L2_cache_size

    def _bytes_per_second(self) -> float:
        gpu = _gpu()
        return float(2e3 * gpu.memory_clock_rate * gpu.memory_bus_width / 8)  # The clock is in kHz; both edges count.


class AnalysisResult(NamedTuple):
    """`estimated_time` is the seconds that the bytes would take at the memory's peak rate, with no help from caches."""

    total_flops: int
    total_global_bytes: int
    estimated_time: float
    expected_tflops: None
    expected_bandwidth_GBps: float


class Analyzer:
    @staticmethod
    def analysis(fn: T.PrimFunc, device: CUDA) -> AnalysisResult:
        """Counts the flops of T.gemm and the global bytes of T.copy."""
        work = _core.count_work(fn.program, {}, {})
        if work.uncounted:
            problem = "the work here cannot be counted, since it depends on a run-time value"
            raise error(
                problem, "use kernel.get_profiler().roofline()", where=work.uncounted, kind=_core.UnsupportedError
            )
        moved, rate = work.copied_bytes, device._bytes_per_second()
        return AnalysisResult(round(work.matrix_operations), round(moved), moved / rate, None, rate / 1e9)


def helpers() -> dict[str, dict[str, Any]]:
    """For each list of modules, the names that work in them."""
    return {".carver.arch .carver.arch.cuda": {"CUDA": CUDA}, ".tools": {"Analyzer": Analyzer}}
