"""Work with a time limit."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from tegula._core import Error, StopFlag

_LONGEST_WAIT = 1e7  # Seconds. The system refuses to wait for ever.
_SECONDS_TO_STOP = 3
_Result = TypeVar("_Result")


class Job(Future[_Result]):
    """Work in a thread of its own. A compile or a simulation can be stopped; a kernel can only be left behind."""

    def __init__(self, work: Callable[[], _Result], timeout: float | None) -> None:
        super().__init__()
        self._timeout = min(timeout or math.inf, _LONGEST_WAIT)
        self._start = time.monotonic()
        self._stop = StopFlag()
        self._thread = threading.Thread(target=self._do, args=[work], daemon=True)
        self._thread.start()

    def _do(self, work: Callable[[], _Result]) -> None:
        self._stop.heed()
        try:
            self.set_result(work())
        except Exception as failure:
            self.set_exception(failure)

    def seconds_left(self) -> float:
        return max(0, self._start + self._timeout - time.monotonic())

    def finish(self) -> _Result:
        if not wait([self], self.seconds_left()).done:
            raise Error(f"it took more than the timeout of {self._timeout} s")
        return self.result()

    @staticmethod
    def stop(jobs: Collection[Job[Any]]) -> None:
        """Also waits a moment for them to end: a thread that is in a compiler when the process exits can crash it."""
        for job in jobs:
            job._stop.set()
        deadline = time.monotonic() + _SECONDS_TO_STOP
        for job in jobs:
            job._thread.join(max(0, deadline - time.monotonic()))
