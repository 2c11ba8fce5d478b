"""Switches and defaults for the whole process."""

from __future__ import annotations

import logging
import os
import sys

from tegula import _core
from tegula._target import Target

logger = logging.getLogger("tegula")


def disable_cache() -> None:
    """Stops reading and writing compiled kernels and tuning results on disk, until `enable_cache`."""
    _core.enable_cache(False)


def enable_cache() -> None:
    """Undoes `disable_cache`."""
    _core.enable_cache(True)


def is_cache_enabled() -> bool:
    """Whether compiled kernels and tuning results are kept on disk."""
    return bool(_core.cache_folder())


def set_log_level(level: int | str) -> None:
    """Sets the level of the logger "tegula", such as "INFO". Above "WARNING" there are no progress bars either."""
    try:
        logger.setLevel(level.upper() if isinstance(level, str) else level)
    except (TypeError, ValueError):
        raise _core.Error(f"the log level must be DEBUG, INFO, WARNING, ERROR or a number, but got {level!r}") from None
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())


def processors() -> int:
    """How many of the host's this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def target_or_default(target: object) -> Target:
    return Target((Target.current() or os.environ.get("TEGULA_TARGET") or "auto") if target is None else target)


def simulate_or_default(simulate: object) -> bool:
    if simulate is not None:
        return bool(simulate)
    value = os.environ.get("TEGULA_SIMULATE", "").lower()
    if value not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise _core.Error(f"TEGULA_SIMULATE must be 0 or 1, but is {value!r}")
    return value in ("1", "true", "yes", "on")
