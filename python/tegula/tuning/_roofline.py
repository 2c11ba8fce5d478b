"""A kernel's time beside its bytes and operations."""

from __future__ import annotations

import importlib
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tegula._core import UnsupportedError

RESOURCES = ("memory", "matrix", "arithmetic")


def _scaled(amount: float, unit: str) -> str:
    power = min(int(math.log10(max(amount, 1))) // 3, 5)
    return f"{amount / 1000**power:.3g} {' kMGTP'[power].strip()}{unit}"


@dataclass(frozen=True)
class Roofline:
    """One call of a kernel, against what the device can do. `work` and `limits` have an entry for each resource used.

    The work of "memory" is bytes, with each tensor counted at most once in each direction. That of "matrix" and
    "arithmetic" is operations, in products and elsewhere. A limit is the same in a second.
    """

    name: str
    milliseconds: float
    work: Mapping[str, float]
    limits: Mapping[str, float]

    @property
    def rates(self) -> dict[str, float]:
        """The work that it does in a second."""
        return {resource: 1e3 * amount / self.milliseconds for resource, amount in self.work.items()}

    @property
    def fractions(self) -> dict[str, float]:
        """Each rate over its limit."""
        return {resource: rate / self.limits[resource] for resource, rate in self.rates.items()}

    @property
    def nearest(self) -> str:
        """The resource whose limit it is nearest."""
        return max(self.work, key=self.fractions.__getitem__)

    def __str__(self) -> str:
        lines = [f"{self.name}: {self.milliseconds:.3g} ms, nearest to the {self.nearest} limit"]
        for resource, amount in self.work.items():
            unit = "B" if resource == "memory" else "op"
            rate, limit = (_scaled(each[resource], f"{unit}/s") for each in (self.rates, self.limits))
            lines.append(
                f"  {resource:<11}{_scaled(amount, unit):>10}{rate:>13}, {self.fractions[resource]:.0%} of {limit}"
            )
        return "\n".join(lines)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draws it under the device's roofs, and saves that if there is a path. Returns matplotlib's Figure."""
        try:
            figure = importlib.import_module("matplotlib.figure").Figure(figsize=(6, 4), layout="constrained")
        except ImportError:
            raise UnsupportedError("pictures need matplotlib\n  hint: run `pip install matplotlib`") from None
        computing = [resource for resource in self.work if resource != "memory"]
        if not computing or "memory" not in self.work:
            raise UnsupportedError(f"a roofline sets operations against bytes, and `{self.name}` has only one of them")
        axes, bandwidth = figure.add_subplot(), self.limits["memory"]
        points = {resource: self.work[resource] / self.work["memory"] for resource in computing}
        knees = {resource: self.limits[resource] / bandwidth for resource in computing}
        left, right = min(*points.values(), *knees.values()) / 8, max(*points.values(), *knees.values()) * 8
        for resource in computing:
            limit = self.limits[resource]
            label = f"{resource}: {_scaled(limit, 'op/s')}"
            (roof,) = axes.loglog([left, knees[resource], right], [left * bandwidth, limit, limit], label=label)
            axes.plot(points[resource], self.rates[resource], "o", color=roof.get_color())
        axes.set(xlabel=f"Operations for each byte, at {_scaled(bandwidth, 'B/s')}", ylabel="Operations in a second")
        axes.set_title(str(self).partition("\n")[0], loc="left", fontsize=10)
        axes.legend(loc="lower right")
        if path is not None:
            figure.savefig(path)
        return figure
