"""A progress bar on standard error: tqdm's if that is installed."""

from __future__ import annotations

import importlib
import logging
import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tegula._settings import logger

_Item = TypeVar("_Item")
_WIDTH = 24


def progress(items: Iterable[_Item], total: int, title: str) -> Iterator[_Item]:
    if not logger.isEnabledFor(logging.WARNING) or sys.stderr is None or total == 0:
        return iter(items)
    try:
        bar: Iterable[_Item] = importlib.import_module("tqdm").tqdm(items, total=total, desc=title)
    except ImportError:
        bar = _plain(items, total, title)
    return iter(bar)


def _plain(items: Iterable[_Item], total: int, title: str) -> Iterator[_Item]:
    """Redraws itself on a terminal. A log gets only the last state."""
    start = "\r" if sys.stderr.isatty() else ""

    def draw(done: int, end: str) -> None:
        bar = "#" * (_WIDTH * done // total)
        print(f"{start}{title} [{bar:{_WIDTH}}] {done}/{total}", end=end, file=sys.stderr, flush=True)

    done = 0
    try:
        for item in items:
            if start:
                draw(done, "")
            yield item
            done += 1
    finally:
        draw(done, "\n")
