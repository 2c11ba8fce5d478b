"""Which keys each query sees, and so which tiles attention visits.

A block owns a run of positions, queries in the forward pass and keys in the backward, and walks over tiles of the
other kind. A `Sight` describes the attention. A `Walk` tells a block where to go, and what to hide there.

A hidden pair has the weight 0, but 0 times NaN is NaN. So where a tile holds several packed sequences, one that is not
finite spoils the others. Guarding each load would slow every call. Instead a small launch looks at the results, and a
head that has such values is done again by `walk_apart`, one sequence at a time.
"""

from collections.abc import Callable
from typing import NamedTuple

import tegula.language as T

MOST_TABLES = 4
_BLOCKS_APART = 256  # Few, since they seldom have work.


class Sight(NamedTuple):
    """The queries of a sequence are its last positions. The functions take the list of tables first."""

    causal: bool = False
    window: int | None = None  # A query sees only keys that are fewer positions away than this.
    offsets: str | None = None  # If sequences are packed end to end, the dtype of the tensors that say where.
    score: Callable | None = None  # From the score, batch, head, query and key, the new score and its derivative.
    mask: Callable | None = None  # From the batch, head, query and key, whether the key is seen.
    mask_axes: tuple[bool, bool] = (True, True)  # Whether `mask` depends on the batch, and on the head.
    tables: tuple[tuple[int, str], ...] = ()  # The rank and dtype of each tensor that the functions read.

    @property
    def is_simple(self):
        """Whether it needs no registers for a table or a function."""
        return not (self.offsets or self.score or self.mask)

    @property
    def masks_heads(self):
        """Whether heads may differ in the tiles that they visit."""
        return self.mask is not None and self.mask_axes[1]

    def parameters(self):
        """The types of the offsets, and of each table. Pass None for those that are not used."""
        unused = T.Tensor((1,), "int32")
        tables = [
            T.Tensor([T.dynamic(f"table_{number}_{axis}") for axis in range(rank)], dtype)
            for number, (rank, dtype) in enumerate(self.tables)
        ]
        offsets = T.Tensor((T.dynamic("offsets"),), self.offsets) if self.offsets else unused
        return offsets, tables + [unused] * (MOST_TABLES - len(tables))


class Sequence(NamedTuple):
    """The positions that a block attends to. By default, all."""

    own: tuple | None = None  # The first, and the last plus 1.
    other: tuple | None = None

    def steps(self, first, stop):
        """Padding, and a sequence with nothing to meet, take none."""
        return first, T.where(self.other[0] < self.other[1], stop, first) if self.other else stop


def within(span, position):
    return True if span is None else (span[0] <= position) & (position < span[1])


@T.macro
def load(Source, b, h, start, tile, span):
    """Rows outside the span become zero."""
    if span is None:
        T.copy(Source[b, h, start, 0], tile)
    else:
        for i, j in T.Parallel(*tile.shape):
            tile[i, j] = Source[b, h, start + i, j] if within(span, start + i) else 0


class Walk:
    """Each pair of arguments has the queries' first. Making one launches the kernels that plan it, if any."""

    def __init__(self, sight, batch, heads, lengths, tile, offsets, tables, by_keys=False):
        self.sight, self.tables, self.by_keys = sight, tables, by_keys
        self.own_length, self.other_length = self.turned(*lengths)
        self.own_tile, self.other_tile = self.turned(*tile)
        self.offsets = self.turned(*offsets)
        self.spans = find_spans(self, *self.offsets) if sight.offsets else None
        self.lists = list_tiles(self, *self.mask_place(batch, heads, 1)) if sight.mask else None

    def turned(self, first, second):
        """From queries and keys to own and other, or back."""
        return (second, first) if self.by_keys else (first, second)

    def mask_place(self, batch, head, otherwise=0):
        return [value if used else otherwise for value, used in zip((batch, head), self.sight.mask_axes, strict=True)]

    def reach(self, own, own_end, first, end):
        """The span of other positions that `own` meets, if its sequence has those from `first` up to `end`."""
        level = own + (end - own_end)
        ahead, behind = self.turned(1 if self.sight.causal else self.sight.window, self.sight.window)
        return T.max(first, level + 1 - behind) if behind else first, T.min(end, level + ahead) if ahead else end

    def span(self, own):
        """Neither end of it falls as `own` rises."""
        if self.spans is None:
            return self.reach(own, self.own_length, 0, self.other_length)
        return self.spans[0, own], self.spans[1, own]

    def outermost(self, x):
        """The spans of the first and the last position of block x."""
        return self.span(x * self.own_tile), self.span(T.min((x + 1) * self.own_tile, self.own_length) - 1)

    def steps(self, b, h, x):
        """The bounds of block x's loop."""
        if self.lists is not None:
            return 0, self.lists[(*self.mask_place(b, h), x, 0)]
        (first, _), (_, end) = self.outermost(x)
        return first // self.other_tile, T.ceildiv(end, self.other_tile)

    def visit(self, b, h, x, step):
        """Where the tile of this step starts, and whether any of it may be hidden."""
        if self.lists is not None:
            entry = self.lists[(*self.mask_place(b, h), x, step + 1)]
            return entry // 2 * self.other_tile, entry % 2 != 0
        start, ((_, end), (first, _)) = step * self.other_tile, self.outermost(x)
        is_cut = (start < first) | (start + self.other_tile > end)
        return start, is_cut | ((x + 1) * self.own_tile > self.own_length) if self.by_keys else is_cut

    def sees(self, b, h, own, other):
        first, end = self.span(own)
        seen = (first <= other) & (other < end)
        if self.by_keys:  # A query past the end only spoils its own row, which is not stored.
            seen &= own < self.own_length
        return seen & self.sight.mask(self.tables, b, h, *self.turned(own, other)) if self.sight.mask else seen


@T.macro
def find_spans(walk, Own, Other):
    """For each position of packed sequences, its span and the count of offsets up to it. Padding meets nothing."""
    Spans = T.alloc_global((3, walk.own_length), "int32")
    count = Own.shape[0] - 1
    with T.Kernel(T.ceildiv(T.max(walk.own_length, count), 128), threads=128, name="find_spans") as x:
        for i in T.Parallel(128):
            own = x * 128 + i
            if own < count:
                assert 0 <= Own[own] <= Own[own + 1] <= walk.own_length, "the offsets must rise, and stay in the array"
                assert 0 <= Other[own] <= Other[own + 1] <= walk.other_length, "the offsets must rise, and stay in it"
            passed, limit = T.alloc_var("int32"), T.alloc_var("int32", init=count + 1)
            while passed < limit:  # Counts the offsets at or before `own`.
                middle = (passed + limit) // 2
                if Own[middle] <= own:
                    passed = middle + 1
                else:
                    limit = middle
            first, end = T.int32(Other[T.max(passed - 1, 0)]), T.int32(Other[T.min(passed, count)])
            low, high = walk.reach(own, T.int32(Own[T.min(passed, count)]), first, end)
            Spans[0, own] = T.min(low, end)
            Spans[1, own] = T.max(high, first)
            Spans[2, own] = passed
    return Spans


@T.macro
def count_spoilt(count: T.Ref, Result, b, h, tile):
    """Adds the elements that are not finite in the first row of each tile. What spoils another's row spoils all."""
    for x, j in T.Parallel(T.ceildiv(Result.shape[2], tile), Result.shape[3]):
        count += T.int32(not T.isfinite(Result[b, h, x * tile, j]))


@T.macro
def walk_apart(walk, Spoilt, threads, work):
    """In each spoilt head, calls `work(x, h, b, sequence)` for each block and each sequence that it has a part of."""
    (batch, heads), blocks = Spoilt.shape, T.ceildiv(walk.own_length, walk.own_tile)
    count = walk.offsets[0].shape[0] - 1
    with T.Kernel(T.min(batch * heads * blocks, _BLOCKS_APART), threads=threads, name="walk_apart") as first:
        for job in T.serial(first, batch * heads * blocks, _BLOCKS_APART):
            x, h, b = job % blocks, job // blocks % heads, job // blocks // heads
            if Spoilt[b, h] > 0:
                last = T.min((x + 1) * walk.own_tile, walk.own_length) - 1
                for passed in T.serial(walk.spans[2, x * walk.own_tile], walk.spans[2, last] + 1):
                    (start, end), other = (
                        (T.int32(Offsets[T.max(passed - 1, 0)]), T.int32(Offsets[T.min(passed, count)]))
                        for Offsets in walk.offsets
                    )
                    own = T.where(passed > 0, start, 0), T.where(passed <= count, end, walk.own_length)
                    work(x, h, b, Sequence(own, other))


@T.macro
def list_tiles(walk, batch, heads):
    """For each block: how many tiles the mask leaves it, then twice the number of each, plus 1 if part is hidden."""
    blocks, tiles = T.ceildiv(walk.own_length, walk.own_tile), T.ceildiv(walk.other_length, walk.other_tile)
    Seen = T.alloc_global((batch, heads, tiles, blocks), "int32")
    Lists = T.alloc_global((batch, heads, blocks, tiles + 1), "int32")

    with T.Kernel(tiles, blocks, batch * heads, threads=256, name="count_seen") as (t, x, z):
        (first, _), (_, end) = walk.outermost(x)
        seen = T.alloc_var("int32")
        if first < (t + 1) * walk.other_tile and t * walk.other_tile < end:
            for i, j in T.Parallel(walk.own_tile, walk.other_tile):
                seen += T.int32(walk.sees(z // heads, z % heads, x * walk.own_tile + i, t * walk.other_tile + j))
        Seen[z // heads, z % heads, t, x] = seen

    with T.Kernel(blocks, heads, batch, threads=32, name="list_tiles") as (x, h, b):
        places = T.alloc_shared((64,), "int32")
        count = T.alloc_var("int32")
        for part in T.serial(T.ceildiv(tiles, 64)):
            for i in T.Parallel(64):
                places[i] = T.int32(Seen[b, h, part * 64 + i, x] > 0)
            T.cumsum(places)
            for i in T.Parallel(64):
                seen = Seen[b, h, part * 64 + i, x]
                if seen > 0:
                    is_cut = seen < walk.own_tile * walk.other_tile
                    Lists[b, h, x, count + places[i]] = 2 * (part * 64 + i) + T.int32(is_cut)
            count += places[63]
        Lists[b, h, x, 0] = count
    return Lists
