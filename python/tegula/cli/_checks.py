"""The checks of `tegula selftest`. Each runs on $TEGULA_TARGET, prints what it saw, and raises if a result is wrong."""

from __future__ import annotations

import importlib
import itertools
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import tegula
from tegula import _core, sparse
from tegula.cli import _programs
from tegula.interop._outputs import numpy_dtype

_SHORT = {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2", "float8_e4m3fnuz": "e4m3fnuz", "float8_e5m2fnuz": "e5m2fnuz"}


class Unit(NamedTuple):
    """A matrix unit, with one choice of its types."""

    instruction: str
    m: int
    n: int
    k: int
    threads: int
    is_sparse: bool
    types: tuple[str, str, str]

    @property
    def name(self) -> str:
        """It leaves out M and N, of which an instruction may have many."""
        return "fma" if self.instruction == "fma" else f"{self.instruction}.k{self.k}"

    def is_in(self, report: tegula.Report) -> bool:
        return any(re.sub(r"m\d+n\d+k", "k", gemm.choice) == self.name for gemm in report.gemms)

    def takes(self, tile: Sequence[int], threads: int) -> bool:
        return threads >= self.threads and tile[0] % self.m == tile[1] % self.n == tile[2] % self.k == 0


def units_of(target: str, simulate: bool) -> list[Unit]:
    """Best first. The last is the plain arithmetic that every target falls back on."""
    listed = dict.fromkeys(itertools.starmap(Unit, _core.device_units(target, simulate)))
    return [*listed, Unit("fma", 1, 1, 1, 32, False, ("float32",) * 3)]


def _tile_for(unit: Unit, better: Sequence[Unit]) -> tuple[tuple[int, int, int], int]:
    """A tile and a number of threads that suit the unit, and if possible no rival that the compiler would prefer."""
    rivals = [other for other in better if (other.types, other.is_sparse) == (unit.types, unit.is_sparse)]
    choices = [
        ((unit.m * down, unit.n * across, unit.k * deep), max(unit.threads, 32) * groups)
        for deep in (4, 3)
        for down, groups in ((2, 2), (3, 1))
        for across in (max(64 // unit.n, 1), 3)
    ]

    def contest(choice: tuple[tuple[int, int, int], int]) -> tuple[bool, bool]:
        takers = {rival.name for rival in rivals if rival.takes(*choice)}
        return bool(takers - {unit.name}), bool(takers)

    return min(choices, key=contest)


def _integers(rng: np.random.Generator, shape: Sequence[int], dtype: str) -> Any:
    """Bytes take any value, which shows their sign. Floats stay so small that every sum of products is exact."""
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if "int" in dtype else (-2, 2)
    return rng.integers(low, high + 1, shape).astype(numpy_dtype(dtype))


def _thinned(rng: np.random.Generator, dense: Any) -> Any:
    kept, group = sparse.GROUP_CONFIG[tegula.language.dtype(dense.dtype)]
    ranks = rng.random((dense.size // group, group)).argsort().reshape(dense.shape)
    return np.where(ranks < kept, dense, np.zeros_like(dense))


def _program_for(unit: Unit, better: Sequence[Unit]) -> tuple[Any, tuple[int, int, int]]:
    """Ragged products of several blocks and steps, and their sizes."""
    tile, threads = _tile_for(unit, better)
    sizes = tile[0] + 16, tile[1] + 16, 3 * tile[2] + 32
    return _programs.products(sizes, tile, threads, unit.types, unit.is_sparse), sizes


def _product_on_cpu(a: Any, b: Any) -> Any:
    try:
        return tegula.compile(_programs.exact_product(), out_idx=-1, target="cpu", simulate=False)(a, b)
    except tegula.UnsupportedError:  # A GPU's owner need not have a C++ compiler.
        return a @ b


def _multiply(unit: Unit, better: Sequence[Unit], place: Callable[[Any], Any], fetch: Callable[[Any], Any]) -> Any:
    """Checks the unit's products, and gives their kernel."""
    rng = np.random.default_rng(0)
    program, (M, N, K) = _program_for(unit, better)
    a, b = _integers(rng, (M, K), unit.types[0]), _integers(rng, (K, N), unit.types[1])
    a = _thinned(rng, a) if unit.is_sparse else a
    values, pattern = sparse.compress(a) if unit.is_sparse else (a, np.zeros((M, 1), "int16"))
    kernel = tegula.compile(program, out_idx=-1)
    found = fetch(kernel(*(place(array.copy()) for array in (values, values.T, pattern, b, b.T))))
    expected = _product_on_cpu(a.astype("float64"), b.astype("float64"))
    for form, result in zip(("rows along K", "rows along M and N", "A in registers"), found, strict=True):
        _compare(f"{M} x {N} x {K} with {form}", result, expected)
    return kernel


def _compare(subject: str, found: Any, expected: Any, tolerance: float = 0) -> None:
    found, expected = found.astype("float64"), expected.astype("float64")
    wrong = np.argwhere(~np.isclose(found, expected, rtol=tolerance, atol=tolerance))
    if len(wrong):
        first = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{subject}: {len(wrong)} of {found.size} elements differ from cpu's; "
            f"at {first}, {found[first]} for {expected[first]}"
        )


def check_unit(name: str) -> None:
    units = units_of(os.environ["TEGULA_TARGET"], os.environ["TEGULA_SIMULATE"] == "1")
    reached, tried = name == "fma", set()  # The fallback has other names on `cpu`.
    for index, unit in enumerate(units):
        if unit.name == name and (case := (unit.types, _tile_for(unit, units[:index]))) not in tried:
            tried.add(case)
            print("{} x {} into {}".format(*(_SHORT.get(dtype, dtype) for dtype in unit.types)), end="", flush=True)
            report = _multiply(unit, units[:index], np.asarray, np.asarray).report
            used = sorted({gemm.choice for gemm in report.gemms})
            reached |= unit.is_in(report)
            notes = [entry.reason for entry in report.schedule if entry.subject == "target"]
            print(f": {', '.join(used)}", *notes, sep="; ", flush=True)
    if not reached:
        raise tegula.UnsupportedError("the results are right, but the compiler chose other units for them")


def check_torch_mps() -> None:
    torch: Any = importlib.import_module("torch")
    if not torch.backends.mps.is_available() or not hasattr(torch.mps, "compile_shader"):
        raise tegula.UnsupportedError(f"PyTorch {torch.__version__} has no torch.mps.compile_shader here")
    best = units_of(os.environ["TEGULA_TARGET"], False)[0]
    _multiply(best, [], lambda array: torch.from_numpy(array).to("mps"), lambda tensor: tensor.cpu().numpy())
    print("A product of PyTorch's tensors matches cpu.")


def _run_on_both(program: Any, given: Any) -> list[tuple[Any, Any]]:
    """Each other parameter, which starts as zeros, after a call on the device and after one on `cpu`."""
    results = []
    for kernel in (tegula.compile(program), tegula.compile(program, target="cpu", simulate=False)):
        results.append([np.zeros(tuple(one.shape), numpy_dtype(str(one.dtype))) for one in kernel.params[1:]])
        kernel(given, *results[-1])
    return list(zip(*results, strict=True))


def check_scaled() -> None:
    rng, size = np.random.default_rng(0), 64
    x = np.concatenate(
        [rng.integers(-4, 5, (2, size, size)), 2.0 ** rng.integers(-1, 2, (2, size, size))], dtype="float32"
    )
    (products,) = _run_on_both(_programs.scaled_products(size), x)
    for name, found, expected in zip(_programs.SCALED, *products, strict=True):
        _compare(name, found, expected)
    print(f"Block-scaled products match cpu: {', '.join(_programs.SCALED)}.")


def check_tiles() -> None:
    x = np.random.default_rng(0).integers(-50, 50, (100, 72)).astype("float32")
    subjects = ("reductions of rows", "atomic sums of columns", "a scan", "a transposition", "a histogram")
    for subject, pair in zip(subjects, _run_on_both(_programs.tiles(*x.shape), x), strict=True):
        _compare(subject, *pair)
    print("Reductions, a scan, a transposition and atomics match cpu.")


def check_functions() -> None:
    x = np.geomspace(1e-3, 3, 1000, dtype="float32")
    values, rounded = _run_on_both(_programs.functions(len(x)), x)
    for name, found, expected in zip(_programs.FUNCTIONS, *values, strict=True):
        _compare(f"T.{name}", found, expected, tolerance=1e-5)
    for name, found, expected in zip(_programs.CASTS, *rounded, strict=True):
        _compare(f"a cast to {name}", found, expected)
    print(f"{len(_programs.FUNCTIONS)} functions and {len(_programs.CASTS)} casts match cpu.")
