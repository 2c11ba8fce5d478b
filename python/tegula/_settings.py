"""Switches and defaults for the whole process."""

from __future__ import annotations

import logging
import os

from tegula import _core

logger = logging.getLogger("tegula")


def disable_cache() -> None:
    """Stops reading and writing compiled kernels and tuning results on disk, until `enable_cache`."""
    _core.enable_cache(False)


def enable_cache() -> None:
    """Undoes `disable_cache`."""
    _core.enable_cache(True)


def set_log_level(level: int | str) -> None:
    """Sets the level of the logger "tegula", such as "INFO". Above "WARNING" there are no progress bars either."""
    try:
        logger.setLevel(level.upper() if isinstance(level, str) else level)
    except (TypeError, ValueError):
        raise _core.Error(f"the log level must be DEBUG, INFO, WARNING, ERROR or a number, but got {level!r}") from None
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())


def target_or_default(target: object) -> str:
    if target is None:
        return os.environ.get("TEGULA_TARGET") or "auto"
    if not isinstance(target, str):
        raise _core.Error(f"target must be a string such as 'cpu' or 'cuda:sm_90a', but got {target!r}")
    return target


def simulate_or_default(simulate: object) -> bool:
    if simulate is not None:
        return bool(simulate)
    value = os.environ.get("TEGULA_SIMULATE", "").lower()
    if value not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise _core.Error(f"TEGULA_SIMULATE must be 0 or 1, but is {value!r}")
    return value in ("1", "true", "yes", "on")
