"""Classes whose methods are traced, and the tile schedulers of persistent kernels."""

from __future__ import annotations

import ast
import inspect
from typing import Any

from tegula import _core
from tegula._settings import simulate_or_default, target_or_default
from tegula.language import _math
from tegula.language._errors import error, whole
from tegula.language._functions import macro
from tegula.language._memory import alloc_var
from tegula.language._source import definition_of

__all__ = ["BaseTileScheduler", "PersistentTileScheduler", "inline", "meta_class", "meta_var"]

inline = macro


def meta_var(value: Any) -> Any:
    """`value` itself: every Python value is already known while tracing."""
    return value


def meta_class(cls: type) -> type:
    """Makes a T.macro of each method that stores to an element."""
    for name, member in list(vars(cls).items()):
        if inspect.isfunction(member) and not name.startswith("__"):
            parts = ast.walk(definition_of(member))
            if any(isinstance(part, ast.Subscript) and isinstance(part.ctx, ast.Store) for part in parts):
                setattr(cls, name, macro(member))
    return cls


class BaseTileScheduler:
    """A block's walk over tiles. A subclass sets `_total_tiles`, and `_m_idx` and `_n_idx` in `update_current_idx`."""

    def __init__(self, stateful: bool = True, name: str | None = None) -> None:
        self._total_tiles: Any = 0
        if stateful:
            self._m_idx, self._n_idx, self._linear_idx, self._current_iter = (alloc_var("int32") for _ in range(4))

    m_idx = property(lambda self: self._m_idx[0], doc="The tile's row.")
    n_idx = property(lambda self: self._n_idx[0], doc="The tile's column.")
    linear_idx = property(lambda self: self._linear_idx[0], doc="The tile's place in the whole walk.")
    current_iter = property(lambda self: self._current_iter[0], doc="How many tiles this block has finished.")

    def update_current_idx(self, linear_idx: Any) -> None:
        """Sets the row and the column from a place in the walk."""
        raise error(f"{type(self).__name__} must define update_current_idx")

    def _go_to(self, place: Any, finished: Any) -> None:
        self._linear_idx[0], self._current_iter[0] = place, finished
        self.update_current_idx(self.linear_idx)

    def init(self, linear_init: Any) -> None:
        """Starts at that place."""
        self._go_to(linear_init, 0)

    def next_tile(self, step: Any) -> None:
        """Moves `step` places on."""
        self._go_to(self.linear_idx + step, self.current_iter + 1)

    def valid(self) -> Any:
        """Whether the walk is still on a tile."""
        return self.linear_idx < self._total_tiles


class PersistentTileScheduler(BaseTileScheduler):
    """Each of `num_workers` blocks takes every `num_workers`-th tile, in panels `swizzle_size` tiles wide.

    The panels run down the columns if `column_major`, else along the rows. A row is `cluster_size` tiles high.
    """

    def __init__(
        self,
        num_m_tiles: Any,
        num_n_tiles: Any,
        num_workers: Any = None,
        swizzle_size: int = 1,
        column_major: bool = True,
        cluster_size: int = 1,
        stateful: bool = True,
        name: str | None = None,
    ) -> None:
        super().__init__(stateful)
        self.swizzle_size = whole(swizzle_size, "swizzle_size", 1)
        self.cluster_size = whole(cluster_size, "cluster_size", 1)
        if num_workers is None:
            processors = _core.device_facts(target_or_default(None), simulate_or_default(None), None, "float32")[1]
            if processors < cluster_size:
                raise error("this device does not say how many processors it has", "give num_workers")
            num_workers = processors // cluster_size
        self.num_workers = num_workers
        self._order = 1 if column_major else -1
        self._length, self._breadth = (_math.ceildiv(num_m_tiles, cluster_size), num_n_tiles)[:: self._order]
        self._total_tiles = self._length * self._breadth

    def coord(self, tile_id: Any) -> tuple[Any, Any]:
        """The row and the column of the tile at that place."""
        panel, place = divmod(tile_id, self._length * self.swizzle_size)
        edge = panel * self.swizzle_size
        along, across = divmod(place, _math.clamp(self._breadth - edge, 1, self.swizzle_size))
        row, column = (along, edge + across)[:: self._order]
        return row, column

    def update_current_idx(self, linear_idx: Any) -> None:
        """Sets the row and the column from a place in the walk."""
        self._m_idx[0], self._n_idx[0] = self.coord(linear_idx)

    def init(self, worker_id: Any) -> None:
        """Starts at that block's first tile."""
        super().init(worker_id)

    def next_tile(self, step: Any = None) -> None:
        """Moves to this block's next tile."""
        super().next_tile(self.num_workers if step is None else step)
