"""The buffers of a random kernel, and expressions over them.

Results are exact in any order of summation. A narrow tile holds integers from -3 to 3, in any type. A wide one is
float32 or int32, and grows only by adding narrow values or sums of their products.
"""

import dataclasses
import math

from program import Declaration, Tensor

NARROW_TYPES = ["float16", "float16", "float32", "int32", "bfloat16", "int8"]
WIDE_TYPES = ["float32", "float32", "int32"]


@dataclasses.dataclass(eq=False)
class Tile:
    name: str
    shape: tuple
    dtype: str
    scope: str  # "shared", "fragment", or "global": a part of a tensor that only this block uses.
    wide: bool

    def at(self, *indices):
        return f"{self.name}[{'y, x, ' if self.scope == 'global' else ''}{', '.join(map(str, indices))}]"

    def __str__(self):
        return self.at(*[":"] * len(self.shape)) if self.scope == "global" else self.name


def narrowed(value):
    return f'(T.cast({value}, "int32") % 7 - 3)'


class Tiles:
    """Makes buffers on demand, and knows what the statement being drawn may use."""

    def __init__(self, rng, grid, threads):
        self.rng, self.grid, self.threads = rng, grid, threads
        self.tensors, self.declarations = [], []
        self.lasting = []  # Given a value on entry.
        self.passing = []  # Given one by an earlier statement of an enclosing block.
        self.counters = []  # Scalars from 0 to 7 that all threads agree on.
        self.untidiness = rng.choice([0, 0, 0.15, 0.4])  # How often shapes and offsets are awkward.
        self.annotation_rate = rng.choice([0, 0, 0.1, 0.4])
        self.oddity = 1  # Scales the chance of what keeps a kernel off the fastest paths.
        self.serial = 0

    def chance(self, probability):
        return self.rng.random() < probability

    def is_odd(self, probability):
        return self.chance(probability * self.oddity)

    def name(self, stem):
        self.serial += 1
        return f"{stem}{self.serial}"

    def tensor(self, stem, shape, dtype, may_be_dynamic=True):
        axes = tuple(axis for axis in range(len(shape)) if may_be_dynamic and self.chance(0.1))
        self.tensors.append(Tensor(self.name(stem), tuple(shape), dtype, axes))
        return self.tensors[-1].name

    def ragged(self, extent):
        cut = self.rng.choice([1, 3, 8, 16] if self.chance(self.untidiness) else [0, 0, 0, 8])
        return extent - cut if extent > cut else extent

    def input_corner(self, shape, dtype, counters):
        """The first element of a tile of a new input."""
        starts, extents = [], []
        for extent in shape:
            counter = self.rng.choice([*counters, *counters[-1:] * 3, "x", "y", "0"])
            if self.chance(0.08):
                counter = f"({self.tensor('Gather', [8], 'int32')}[{counter}] + 3)"
            shift = (
                self.rng.choice([" + 1", " + 4", " + 8", " - count * 8"]) if self.chance(self.untidiness / 2) else ""
            )
            starts.append(f"{counter} * {extent}{shift}")
            extents.append(self.ragged(extent * (1 if counter == "0" else 4)))
            if counter == "0" and shift:
                extents[-1] += 16
        if len(shape) == 2 and self.chance(0.15):
            return f"{self.tensor('In', [2, *extents], dtype)}[y % 2, {', '.join(starts)}]"
        return f"{self.tensor('In', extents, dtype)}[{', '.join(starts)}]"

    def output_starts(self, shape, dtype):
        """A new output, and where this block's tile of it starts."""
        columns, rows = self.grid
        if len(shape) == 1:
            return self.tensor("Out", [rows, self.ragged(columns * shape[0])], dtype), ["y", f"x * {shape[0]}"]
        extents = [self.ragged(rows * shape[0]), self.ragged(columns * shape[1])]
        starts = [f"y * {shape[0]}", f"x * {shape[1]}"]
        if self.counters and self.chance(0.6):
            return self.tensor("Out", [8, *extents], dtype), [self.rng.choice(self.counters), *starts]
        return self.tensor("Out", extents, dtype), starts

    def layout(self, shape, may_be_larger=False):
        """A T.Fragment: runs of elements are dealt out to some of the threads, in order or shuffled."""
        rng = self.rng
        if may_be_larger and self.chance(0.3):
            shape = tuple(extent + rng.choice([0, 1, 3]) for extent in shape)
        copies = min(rng.choice([1, 1, 1, 2, 3]), self.threads)
        owners = max(self.threads // copies // rng.choice([1, 1, 1, 2]), 1)
        run = rng.choice([1, 2, 4, 8])
        indices = ["i", "j"][: len(shape)]
        position = "i" if len(shape) == 1 else rng.choice([f"(i * {shape[1]} + j)"] * 2 + [f"(j * {shape[0]} + i)"])
        owner = f"{position} // {run} % {owners}"
        if self.chance(0.25):
            owner = f"({position} // {run} + {position} // {run * owners} * 3 + 1) % {owners}"
        if copies > 1:
            indices.append("copy")
            owner = rng.choice([f"{owner} + copy * {owners}", f"{owner} * {copies} + copy"])
        slot = f"{position} // {run * owners} * {run} + {position} % {run}"
        return f"T.Fragment({shape}, forward_fn=lambda {', '.join(indices)}: ({owner}, {slot}), replicate={copies})"

    def loop_options(self, shape):
        if self.chance(self.annotation_rate) and math.prod(shape) <= 16 * self.threads and min(shape) > 1:
            return f", loop_layout={self.layout(shape, may_be_larger=True)}"
        return f", coalesced_width={self.rng.choice([1, 2, 4, 8])}" if self.chance(0.05) else ""

    def new(self, shape, wide, scope, dtype=None, is_lasting=True):
        dtype = dtype or self.rng.choice(WIDE_TYPES if wide else NARROW_TYPES)
        if scope == "global":
            name = self.tensor("Own", [*self.grid[::-1], *shape], dtype, may_be_dynamic=False)
        else:
            name = self.name(scope[0])
            text = f'{name} = T.alloc_{scope}({shape}, "{dtype}")'
            if self.chance(self.annotation_rate) and scope == "fragment" and math.prod(shape) <= 16 * self.threads:
                text += f"\nT.annotate_layout({{{name}: {self.layout(shape)}}})"
            elif self.chance(self.annotation_rate / 2) and scope == "shared" and len(shape) == 2:
                order = self.rng.choice(["j, i", f"i * {shape[1] + 4} + j", f"i, (j + i) % {shape[1]}"])
                text += f"\nT.annotate_layout({{{name}: T.Layout({shape}, lambda i, j: [{order}])}})"
            copied = f"T.copy({self.input_corner(shape, dtype, [])}, {name})"
            self.declarations.append(
                Declaration(name, text, f"T.clear({name})" if wide and self.chance(0.6) else copied)
            )
        tile = Tile(name, shape, dtype, scope, wide)
        (self.lasting if is_lasting else self.passing).append(tile)
        return tile

    def pick(self, shape, wide=None, scopes=("fragment",) * 4 + ("shared",) * 3 + ("global",), dtype=None, besides=()):
        """A tile with these properties; usually one that is in use already."""
        fitting = [
            tile
            for tile in self.lasting + self.passing * 3
            if tile.shape == shape and wide in (None, tile.wide) and dtype in (None, tile.dtype)
            if tile.scope in scopes and tile not in besides
        ]
        if fitting and self.chance(0.85):
            return self.rng.choice(fitting)
        return self.new(shape, self.chance(0.5) if wide is None else wide, self.rng.choice(scopes), dtype)

    def operand(self, shape, besides):
        """A narrow value for iteration (i, j), or (i), of a loop. It reads no tile of `besides`."""
        rng = self.rng
        indices = ["i", "j"][: len(shape)]
        axis = rng.randrange(len(shape))
        kind = rng.choice(["same"] * 5 + ["turned", "line", "line", "moved", "element", "input", "index", "view"])
        if kind == "input":
            extents = [self.ragged(extent * 2) for extent in shape]
            moved = [
                f"{index} + {rng.choice(['0', 'x', f'y * {extent}'])}"
                for index, extent in zip(indices, shape, strict=True)
            ]
            return f"{self.tensor('In', extents, rng.choice(NARROW_TYPES))}[{', '.join(moved)}]"
        if kind == "index":
            return narrowed(" + ".join([*indices, rng.choice([*self.counters, "x"])]))
        if kind == "turned":
            shape, indices = shape[::-1], indices[::-1]
        elif kind == "line":
            shape, indices = (shape[axis],), [indices[axis]]
        elif kind == "element":
            indices = [rng.choice([0, rng.randrange(extent)]) for extent in shape]
        elif kind == "moved":
            index, extent = indices[axis], shape[axis]
            gathered = f"{self.tensor('Gather', [extent], 'int32')}[{index}] % {extent}"
            ways = [
                f"{extent - 1} - {index}",
                f"({index} + 1) % {extent}",
                f"{index} // 2",
                f"{index} // 8 * 8",
                gathered,
            ]
            indices[axis] = rng.choice(ways)
        tile = self.pick(shape, besides=besides)
        value = tile.at(*indices)
        if kind == "view" and len(shape) == 2 and tile.scope != "global":
            value = f"T.reshape({tile}, {shape[::-1]})[j, i]"
        return narrowed(value) if tile.wide else value

    def value(self, shape, besides):
        """Likewise, from up to three operands."""
        first = self.operand(shape, besides)
        if self.chance(0.4):
            return first
        first, second = (f'T.cast({value}, "float32")' for value in (first, self.operand(shape, besides)))
        if self.chance(0.3):
            return f"T.if_then_else({self.element_condition(shape, besides)}, {first}, {second})"
        return self.rng.choice([f"T.max({first}, {second})", narrowed(f"{first} * {second} + 1")])

    def element_condition(self, shape, besides):
        last = "ij"[len(shape) - 1]
        counter = self.rng.choice([*self.counters, "count"])
        if self.chance(0.3):
            return f"{self.operand(shape, besides)} > 0"
        causal = f"x * {shape[0]} + i >= {counter} * {shape[-1]} + {last}"
        return self.rng.choice([causal, causal, f"{last} < {counter} * 5", f"(i + {last}) % 3 != 0"])
