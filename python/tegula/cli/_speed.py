"""The timings of `tegula selftest`: `tegula.ops` on $TEGULA_TARGET, beside PyTorch if that can use the same device."""

from __future__ import annotations

import importlib
import importlib.util
import os
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import tegula
from tegula.interop._outputs import torch_family

_SIZES = (256, 1024, 4096)
_LONGEST_CALL = 0.25  # In seconds. A size that would take longer is left out, so a slow device soon finishes too.
_ROUNDS, _ROUND_SECONDS = 5, 0.03
_HEADS, _DIM = 16, 64
_ROWS = 8  # Of each result, that NumPy checks.


class _Device:
    """Keeps arrays on the target's device."""

    def __init__(self) -> None:
        family = tegula._target.Target(os.environ["TEGULA_TARGET"].partition("+")[0]).kind.name
        self.dtype = "float32" if family == "llvm" else "float16"
        self.torch: Any = importlib.import_module("torch") if importlib.util.find_spec("torch") else None
        self.name = self._name_in_torch(family) if self.torch else None
        self._marker = tegula.to_device([0])

    def _name_in_torch(self, family: str) -> str | None:
        if family == torch_family(self.torch):
            return "cuda" if self.torch.cuda.is_available() else None
        if family == "metal":
            return (
                "mps" if self.torch.backends.mps.is_available() and hasattr(self.torch.mps, "compile_shader") else None
            )
        return "cpu" if family == "llvm" else None

    def random(self, shape: Sequence[int], seed: int) -> tuple[Any, Any]:
        """The same values on the host, as float32, and on the device."""
        host = np.random.default_rng(seed).standard_normal(shape, "float32").astype(self.dtype)
        placed = self.torch.from_numpy(host).to(self.name) if self.name else tegula.to_device(host)
        return host.astype("float32"), placed

    def fetch(self, array: Any) -> Any:
        return (array.cpu() if self.name else array).numpy().astype("float32")

    def seconds(self, call: Callable[[], object], count: int) -> float:
        """For each of `count` calls in a row, by the host's clock."""
        start = time.perf_counter()
        for _ in range(count):
            call()
        if self.name in ("cuda", "mps"):
            getattr(self.torch, self.name).synchronize()
        else:
            self._marker.numpy()
        return (time.perf_counter() - start) / count


def _race(device: _Device, subject: str, operations: int, ours: Callable[[], Any], theirs: Callable[[], Any]) -> None:
    calls = [ours, theirs] if device.name else [ours]
    for call in calls:
        device.seconds(call, 1)
    counts = [1 + int(_ROUND_SECONDS / device.seconds(call, 3)) for call in calls]
    rounds = [list(map(device.seconds, calls, counts)) for _ in range(_ROUNDS)]
    own, *other = map(statistics.median, zip(*rounds, strict=True))
    beside = (
        f"{other[0] / own:.2f} times the speed of PyTorch {device.torch.__version__}"
        if other
        else "no PyTorch for this device"
    )
    print(
        f"{subject}, {device.dtype}: {own * 1e3:.3g} ms, {operations / own * 1e-12:.3g} TFLOP/s; {beside}", flush=True
    )


def _check(found: Any, expected: Any) -> None:
    np.testing.assert_allclose(found, expected, rtol=1e-2, atol=1e-2 * float(np.abs(expected).max()))


def _time_gemm(device: _Device) -> None:
    for size in _SIZES:
        (a, placed_a), (b, placed_b) = (device.random((size, size), seed) for seed in range(2))
        call = partial(tegula.ops.matmul, placed_a, placed_b)
        rows = slice(size - 1, None, -size // _ROWS)
        _check(device.fetch(call())[rows], a[rows] @ b)
        if device.seconds(call, 2) * 4**3 > _LONGEST_CALL:
            break
    _race(device, f"GEMM {size} x {size} x {size}", 2 * size**3, call, lambda: placed_a @ placed_b)


def _time_attention(device: _Device) -> None:
    for length in _SIZES:
        (q, k, v), placed = zip(*(device.random((1, _HEADS, length, _DIM), seed) for seed in range(3)), strict=True)
        call = partial(tegula.ops.attention, *placed)
        rows = slice(length - 1, None, -length // _ROWS)
        weights = np.exp(q[:, :, rows] @ k.swapaxes(2, 3) * _DIM**-0.5)
        _check(device.fetch(call())[:, :, rows], weights @ v / weights.sum(-1, keepdims=True))
        if device.seconds(call, 2) * 4**2 > _LONGEST_CALL:
            break
    subject, operations = f"Attention, {_HEADS} heads of {length} x {_DIM}", 4 * _HEADS * length**2 * _DIM
    _race(device, subject, operations, call, lambda: device.torch.nn.functional.scaled_dot_product_attention(*placed))


def time_operations() -> None:
    device = _Device()
    _time_gemm(device)
    _time_attention(device)
