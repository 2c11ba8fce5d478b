"""The buffers of a random kernel, and expressions over them.

Results are exact in any order of summation. A narrow tile holds integers from -3 to 3, in any type. A wide one has
32 bits or more, and grows only by adding narrow values or sums of their products.
"""

import dataclasses
import math

from program import Declaration, Tensor

NARROW_TYPES = ["float16", "float16", "float32", "int32", "bfloat16", "int8"]
WIDE_TYPES = ["float32", "float32", "int32"]
# Each program takes some of these besides, or none.
RARE_NARROW_TYPES = ["int16", "int64", "float64", "float8_e4m3fn", "float8_e5m2"]
RARE_WIDE_TYPES = ["int64", "float64"]
ANYWHERE = ("fragment",) * 8 + ("shared",) * 6 + ("global window",) * 2 + ("shared window",) * 2 + ("fragment window",)


@dataclasses.dataclass(eq=False)
class Tile:
    name: str
    shape: tuple
    dtype: str
    scope: str  # One of ANYWHERE. A window is a part of a larger buffer; of a tensor, one that no other block uses.
    wide: bool
    leading: tuple = ()  # A window's indices on the buffer's first axes,
    corner: tuple = (0, 0)  # and its start on the others.

    @property
    def is_window(self):
        return self.scope.endswith("window")

    def at(self, *indices):
        """An element, or with indices such as "0 : 8", a region."""
        moved = [
            " : ".join(f"{end} + {start}" if start else end for end in str(index).split(" : "))
            for index, start in zip(indices, self.corner, strict=False)
        ]
        return f"{self.name}[{', '.join([*self.leading, *moved])}]"

    def __str__(self):
        return self.at(*(f"0 : {extent}" for extent in self.shape)) if self.is_window else self.name


def narrowed(value):
    return f'(T.cast({value}, "int32") % 7 - 3)'


class Tiles:
    """Makes buffers on demand, and knows what the statement being drawn may use."""

    def __init__(self, rng, grid, threads):
        self.rng, self.grid, self.threads = rng, grid, threads
        self.tensors, self.declarations = [], []
        self.lasting = []  # Given a value on entry.
        self.passing = []  # Given one by an earlier statement of an enclosing block.
        self.counters = []  # Scalars, most of them from 0 to 7, that all threads agree on.
        self.untidiness = rng.choice([0, 0, 0.15, 0.4])  # How often shapes and offsets are awkward.
        self.annotation_rate = rng.choice([0, 0, 0.1, 0.4])
        self.oddity = 1  # Scales the chance of what keeps a kernel off the fastest paths.
        self.serial = 0
        rare = rng.sample(RARE_NARROW_TYPES, rng.choice([0, 0, 1, 2]))
        self.narrow_types = NARROW_TYPES + rare * 2
        self.wide_types = WIDE_TYPES + [dtype for dtype in rare if dtype in RARE_WIDE_TYPES]
        self.is_aligned = self.chance(0.85)  # The call meets what a kernel's usual variant assumes.
        self.is_tall = grid[1] > 8
        self.long_counters = {"y": grid[1]} if self.is_tall else {}  # Those that go far, and how far.

    def chance(self, probability):
        return self.rng.random() < probability

    def is_odd(self, probability):
        return self.chance(probability * self.oddity)

    def name(self, stem):
        self.serial += 1
        return f"{stem}{self.serial}"

    def tensor(self, stem, shape, dtype, may_be_dynamic=True):
        tensor = Tensor(self.name(stem), tuple(shape), dtype, skew=int(not self.is_aligned and self.chance(0.3)))
        if self.is_odd(0.1):
            strides, step = {}, self.rng.choice([1] * 7 + [2])
            for axis in list(range(len(shape)))[:: self.rng.choice([-1, -1, -1, 1])]:
                strides[axis] = step
                step = step * shape[axis] + self.rng.choice([0, 1, 4] if self.chance(self.untidiness) else [0, 16])
            tensor.strides = tuple(strides[axis] for axis in range(len(shape)))
        for axis in range(len(shape)) if may_be_dynamic else []:
            is_last = axis + 1 == len(shape)
            pitch = tensor.strides[axis] if tensor.strides else shape[axis] if is_last else 0
            keeps_alignment = len(shape) == 1 or (pitch == 1 if is_last and tensor.strides else pitch % 16 == 0)
            if self.chance(0.15) and (keeps_alignment or not self.is_aligned):
                tensor.dynamic_axes += (axis,)
        if stem == "In" and self.is_odd(0.05):
            self.declarations.append(Declaration(tensor.name, f"T.annotate_safe_value({{{tensor.name}: 2}})"))
        self.tensors.append(tensor)
        return tensor.name

    def ragged(self, extent):
        cut = self.rng.choice([1, 3, 8, 16] if self.chance(self.untidiness) else [0, 0, 0, 8])
        return extent - cut if extent > cut else extent

    def input_corner(self, shape, dtype, counters):
        """The first element of a tile of a new input."""
        starts, extents, long_counters = [], [], dict(self.long_counters)
        for extent in shape:
            counter = self.rng.choice([*counters, *counters[-1:] * 3, "x", "y", "0"])
            if self.chance(0.08):
                counter = f"({self.tensor('Gather', [8], 'int32')}[{counter}] + 3)"
            shift = (
                self.rng.choice([" + 1", " + 4", " + 8", " - count * 8"]) if self.chance(self.untidiness / 2) else ""
            )
            starts.append(f"{counter} * {extent}{shift}")
            extents.append(self.ragged(extent * (1 if counter == "0" else long_counters.pop(counter, 4))))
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
        if self.counters and not self.is_tall and self.chance(0.6):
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
        dtype = dtype or self.rng.choice(self.wide_types if wide else self.narrow_types)
        if scope == "global window":
            name = self.tensor("Own", [*self.grid[::-1], *shape], dtype, may_be_dynamic=False)
            tile = Tile(name, shape, dtype, scope, wide, ("y", "x"))
        elif scope.endswith("window"):
            tile = self.window(shape, wide, scope, dtype)
        else:
            name = self.name(scope[0])
            tile = Tile(name, shape, dtype, scope, wide)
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
        (self.lasting if is_lasting else self.passing).append(tile)
        return tile

    def window(self, shape, wide, scope, dtype):
        tile = Tile(self.name("w"), shape, dtype, scope, wide)
        whole, corner = list(shape), [0] * len(shape)
        if self.chance(0.4):
            whole, tile.leading = [2, *shape], (self.rng.choice(["0", "1", "x % 2"]),)
        else:
            axis = self.rng.randrange(len(shape))
            margin = self.rng.choice([1, 4, 8, 16] if self.chance(self.untidiness + 0.2) else [shape[axis]])
            whole[axis] += margin
            corner[axis] = self.rng.choice([0, margin, margin, f"x % 2 * {margin}"])
        tile.corner = tuple(corner)
        text = f'{tile.name} = T.alloc_{scope.split()[0]}({tuple(whole)}, "{dtype}")'
        self.declarations.append(Declaration(tile.name, text, f"T.copy({self.input_corner(shape, dtype, [])}, {tile})"))
        return tile

    def pick(self, shape, wide=None, scopes=ANYWHERE, dtype=None, besides=()):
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
            return f"{self.tensor('In', extents, rng.choice(self.narrow_types))}[{', '.join(moved)}]"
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
        if kind == "view" and len(shape) == 2 and not tile.is_window:
            value = f"T.reshape({tile}, {shape[::-1]})[j, i]"
            if tile.dtype == "int32":
                value = f'T.view({tile}, {(shape[0], shape[1] * 2)}, "int16")[i, j * 2 + {rng.randrange(2)}]'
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
