"""`tegula devices` and `tegula cache`."""

from __future__ import annotations

import contextlib
import os
import re
import textwrap
from collections.abc import Callable
from pathlib import Path

from tegula import _core

# Only files with these names are Tegula's: the folder is the user's choice, and may hold more.
_STORES = {"kernels": r"[0-9a-f]{16}\.kernel(\..+\.part)?", "tuning": r"[0-9a-f]{64}\.json|tmp\w+\.part"}


def _report(subject: str, find: Callable[[], str | bytes], advice: str = "") -> bool:
    """Prints what was found, or why not and what to do. `advice` replaces the error's own hint."""
    try:
        found = find()
    except _core.Error as error:
        reason, _, hint = str(error).partition("\n  hint: ")
        print(f"{subject:14}missing: {reason}")
        print(textwrap.indent(advice or hint, " " * 14))
        return False
    print(f"{subject:14}{found.decode(errors='replace') if isinstance(found, bytes) else found}")
    return True


def report_compiler(family: str) -> None:
    """For the targets that need one besides their driver."""
    compilers = {
        "cpu": ("  compiler", _core.host_compiler_name),
        "cuda": ("  NVRTC", _core.nvrtc_name),
        "hip": ("  hiprtc", _core.hiprtc_name),
    }
    if family in compilers:
        _report(*compilers[family])


def devices() -> None:
    def device(target: str, index: int | None = None) -> Callable[[], str]:
        return lambda: _core.device_name(target, False, index)

    _report("cpu", device("cpu"))
    report_compiler("cpu")
    for index in range(_core.gpu_count() or 1):
        advice = "it needs an NVIDIA GPU of sm_75 or later, and a driver for CUDA 12 or later"
        _report(f"cuda:{index}" if _core.gpu_count() else "cuda", device("cuda", index), advice)
    report_compiler("cuda")
    for index in range(_core.hip_count() or 1):
        advice = "" if _core.hip_count() else "it needs an AMD GPU, and ROCm 6 or later or PyTorch's build for it"
        _report(f"hip:{index}" if _core.hip_count() else "hip", device("hip", index), advice)
    report_compiler("hip")
    advice = "it needs a Vulkan 1.3 driver and its loader (on Debian, `apt install libvulkan1 mesa-vulkan-drivers`)"
    _report("vulkan", device("vulkan"), advice)
    _report("metal", device("metal4"), "it needs a Mac with an M1 or later, and macOS 13 or later")
    print()
    _report("auto", device("auto"))
    if chosen := os.environ.get("TEGULA_TARGET"):
        _report("TEGULA_TARGET", device(chosen))
    print("With no GPU, simulate=True runs cuda, hip and metal kernels on the host. `tegula selftest` checks a device.")


def _folder() -> Path:
    if folder := os.fsdecode(_core.cache_folder()):
        return Path(folder)
    raise _core.Error("there is no cache, as HOME is not set\n  hint: set TEGULA_CACHE_DIR")


def _files(store: str) -> dict[Path, int]:
    """Each with its size. Other processes may add and remove them meanwhile."""
    sizes = {}
    with contextlib.suppress(FileNotFoundError):
        for path in (_folder() / store).iterdir():
            with contextlib.suppress(FileNotFoundError):
                if re.fullmatch(_STORES[store], path.name):
                    sizes[path] = path.lstat().st_size
    return sizes


def _amount(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} GiB"


def _summary(files: dict[Path, int]) -> str:
    return f"{len(files)} file{'s' * (len(files) != 1)}, {_amount(sum(files.values()))}"


def cache_size() -> None:
    print(f"folder   {_folder()}")
    print(f"kernels  {_summary(_files('kernels'))}, of at most {_amount(_core.cache_limit())}")
    print(f"tuning   {_summary(_files('tuning'))}")


def clear_cache(only: str | None) -> None:
    for store in [only] if only else _STORES:
        files = _files(store)
        for path in files:
            path.unlink(missing_ok=True)
        print(f"{store:9}removed {_summary(files)}")
