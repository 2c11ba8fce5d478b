"""Switches for the whole process."""

from __future__ import annotations

import logging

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
