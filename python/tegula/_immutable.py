"""A base for programs and kernels, which a deep copy shares, as it does a function."""

from __future__ import annotations

from typing import Any


class Immutable:
    def __deepcopy__(self, memo: object) -> Any:
        return self
