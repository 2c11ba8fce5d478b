"""A base for programs and kernels, which a copy shares, as it does a function."""

from __future__ import annotations

import functools
import sys
from typing import Any


class Immutable:
    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: object) -> Any:
        return self


def by_name(decorated: Any) -> str | None:
    """The name under which pickle finds a decorated function in its module, if it does."""
    name: str = getattr(decorated, "__qualname__", "")
    module = sys.modules.get(decorated.__module__)
    found = functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module)
    return name if found is decorated else None
