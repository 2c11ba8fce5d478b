"""TileLang's questions about targets and devices."""

from __future__ import annotations

import importlib
import os
import re
import shutil
from collections.abc import Callable
from typing import Any

import tegula.language as T
from tegula import _core
from tegula._settings import processors, target_or_default
from tegula._target import Target
from tegula.language._errors import error, one_of, unsupported

_UNITS = {"bytes": 1, "kb": 1 << 10, "mb": 1 << 20}


class _NoArchitecture(_core.UnsupportedError, ValueError):
    """Libraries catch a ValueError to learn that there is no GPU."""


def _torch() -> Any:
    return importlib.import_module("torch")


def has_cuda() -> bool:
    try:
        return bool(_torch().cuda.is_available())
    except ImportError:
        return False


def has_metal() -> bool:
    try:
        return bool(_torch().backends.mps.is_available())
    except ImportError:
        return False


def _gpu(device_id: Any = 0) -> Any:
    if not has_cuda():
        raise unsupported("this asks about a CUDA GPU, and PyTorch finds none")
    return _torch().cuda.get_device_properties(device_id)


def determine_target(target: object = "auto", return_object: bool = False) -> Target:
    chosen = target_or_default(None if target == "auto" else target)
    if chosen in ("auto", "cuda") and has_cuda():
        return Target(f"cuda:sm_{_target_arch(_torch().cuda.get_device_capability())}")
    return Target("metal" if has_metal() else "cpu") if chosen == "auto" else chosen


def capability(target: object = None) -> tuple[int, int]:
    """That of a CUDA target, and (0, 0) for any other."""
    digits = re.match(r"sm_(\d+)", determine_target(target or "auto").arch)
    return divmod(int(digits[1]), 10) if digits else (0, 0)


def _compute_version(target: object = None) -> str:
    for major, minor in filter(any, map(capability, [target, "cuda"])):
        return f"{major}.{minor}"
    hint = "name an architecture, as in TEGULA_TARGET=cuda:sm_90a"
    raise error("this asks about a CUDA GPU, and PyTorch finds none", hint, kind=_NoArchitecture)


def _parsed(compute_version: str) -> tuple[int, ...]:
    return tuple(map(int, compute_version.split(".")[:2]))


def _target_arch(compute_version: str | tuple[int, ...]) -> str:
    major, minor = _parsed(compute_version) if isinstance(compute_version, str) else compute_version
    return f"{major}{minor}{'a' if major >= 9 else ''}"


def _version_from(*least: int) -> Callable[..., bool]:
    return lambda compute_version=None, target=None: _parsed(compute_version or _compute_version(target)) >= least


def _target_within(least: int, beyond: int = 1000) -> Callable[..., bool]:
    return lambda target, *_: divmod(least, 10) <= capability(target) < divmod(beyond, 10)


def _is_kind(name: str) -> Callable[[object], bool]:
    return lambda target: bool(determine_target(target).kind.name == name)


def _cuda_version(cuda_path: object = None) -> tuple[int, ...]:
    """That of NVRTC, which compiles the kernels."""
    return _parsed(os.fsdecode(_core.nvrtc_name()).partition(",")[0])


def _size(attribute: str) -> Callable[..., int]:
    def read(device_id: int = 0, format: str = "bytes") -> int:
        return int(getattr(_gpu(device_id), attribute)) // _UNITS[one_of(format, "format", _UNITS)]

    return read


def _current_device() -> int | str | None:
    return _torch().cuda.current_device() if has_cuda() else "mps:0" if has_metal() else None


def _synchronize(device: Any = None) -> None:
    if has_cuda():
        _torch().cuda.synchronize(device)
    elif has_metal():
        _torch().mps.synchronize()


def _fp8_type(fp8_format: str = "e4m3", device: object = None) -> Any:
    return T.float8_e4m3fn if one_of(fp8_format, "fp8_format", ("e4m3", "e5m2")) == "e4m3" else T.float8_e5m2


def _host_compiler() -> str | None:
    found = (shutil.which(name) for name in ("g++", "clang++", "c++"))
    return os.environ.get("CXX") or os.environ.get("CC") or next(filter(None, found), None)


def helpers() -> dict[str, dict[str, Any]]:
    """For each list of modules, the names that work in them."""
    return {
        ".backend .backend.target .utils.target": {
            "auto_detect_target": determine_target,
            "determine_target": determine_target,
        },
        ".tvm.target .backend.target .utils.target": {"Target": Target},
        ".cuda.target .metal.target .rocm.target .utils.target": {
            "check_cuda_availability": has_cuda,
            "check_hip_availability": lambda: False,
            "check_metal_availability": has_metal,
            "target_has_async_copy": _target_within(80),
            "target_has_bulk_copy": _target_within(90),
            "target_has_ldmatrix": _target_within(75),
            "target_has_stmatrix": _target_within(90),
            "target_is_ampere": _target_within(80, 90),
            "target_is_cuda": _is_kind("cuda"),
            "target_is_hopper": _target_within(90, 100),
            "target_is_metal": _is_kind("metal"),
            "target_is_sm100": _target_within(100, 120),
            "target_is_sm120": _target_within(120, 130),
            "target_is_turing": _target_within(75, 80),
            "target_is_volta": _target_within(70, 75),
            **{f"target_is_{family}": _is_kind("hip") for family in ("cdna", "gfx950", "hip", "rdna")},
        },
        ".contrib.cc": {"get_cplus_compiler": _host_compiler},
        ".contrib.nvcc .tvm.contrib.nvcc": {
            "get_cuda_version": _cuda_version,
            "get_nvcc_version": _cuda_version,
            "get_target_arch": _target_arch,
            "get_target_compute_version": _compute_version,
            "have_bf16": _version_from(8),
            "have_cudagraph": has_cuda,
            "have_fp16": _version_from(5, 3),
            "have_fp8": _version_from(8, 9),
            "have_int8": _version_from(6),
            "have_mbarrier": _target_within(90),
            "have_pdl": _target_within(90),
            "have_tensorcore": _version_from(7),
            "have_tma": _target_within(90),
            "is_hopper": _target_within(90, 91),
            "parse_compute_version": _parsed,
        },
        ".carver.arch.driver .carver.arch.driver.cuda_driver": {
            "get_cuda_device_properties": _gpu,
            "get_device_name": lambda device_id=0: _gpu(device_id).name,
            "get_max_dynamic_shared_size_bytes": _size("shared_memory_per_multiprocessor"),
            "get_num_sms": lambda device_id=0: _gpu(device_id).multi_processor_count,
            "get_registers_per_block": lambda device_id=0: _gpu(device_id).regs_per_multiprocessor,
            "get_shared_memory_per_block": _size("shared_memory_per_block"),
        },
        ".utils.device": {
            "IS_NPU": False,
            "device_synchronize": _synchronize,
            "get_available_cpu_count": processors,
            "get_current_device": _current_device,
            "get_max_dynamic_shared_memory": lambda device=None: _gpu(device).shared_memory_per_block_optin,
        },
        ".language.fp8 .utils.target": {
            "determine_fp8_type": _fp8_type,
            "determine_torch_fp8_type": lambda fp8_format="e4m3", device=None: _fp8_type(fp8_format).as_torch(),
        },
    }
