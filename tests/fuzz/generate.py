"""Draws a legal kernel from a seed."""

import contextlib
import math
import random

from by_hand import ByHand
from endings import Endings
from idioms import Idioms
from lockstep import Lockstep
from long_rows import LongRows
from program import COUNT, Declaration, Node, Program
from tiles import Tile, Tiles, narrowed

ON_CHIP = ("fragment", "fragment", "shared")
IN_MEMORY = ("shared", "shared", "shared window", "global window", "global window")
OPERAND_TYPES = ["float16"] * 10 + ["bfloat16", "int8", "float32"] * 2 + ["float8_e4m3fn", "float8_e5m2", "float64"]
HINTS = ["tl.disable_warp_specialized", "tl.disable_tma_lower", "tl.disable_wgmma"]
# For each kind of kernel: the extents of its tiles, and its thread counts.
SIZES = {
    "odd": ([1, 2, 3, 5, 8, 12, 16, 20, 24, 33, 40], [1, 8, 24, 32, 48, 64, 96, 100, 128]),
    "warps": ([8, 16, 16, 32, 32, 48, 64], [32, 64, 96, 128, 128, 256]),
    "warpgroups": ([32, 64, 64, 64, 128], [128, 128, 256, 256, 384]),
    "large": ([64, 128, 128], [256, 256, 384]),
    "tall": ([64, 64, 128], [128, 256, 256]),  # More blocks than a real GPU runs at once, and too many to simulate.
    "deep": ([64], [128]),  # Sums so long that several blocks share one.
    "ending": ([64, 128, 192, 256], [256, 256, 384]),  # One loop of products, and what becomes of its sums.
}
GRIDS = [(1, 1), (1, 2), (2, 1), (2, 1), (3, 1), (3, 1), (4, 1), (4, 1), (2, 2), (2, 2), (3, 2), (4, 2)]
USUAL_KINDS = ("odd", "warps", "warpgroups", "large")
# What some programs have besides.
FEATURES = ("asynchronous", "teams", "vectors", "returns", "gathers", "sparse", "huge", "rows", "idioms", "twins")


class Generator(ByHand, Endings, Idioms, LongRows, Tiles):
    def __init__(self, rng, kind, features):
        extents, threads = SIZES[kind]
        super().__init__(rng, rng.choice([(3, 101), (4, 101)] if kind == "tall" else GRIDS), rng.choice(threads))
        self.m, self.n, self.k = (rng.choice(extents) for _ in range(3))
        self.operand_type = rng.choice(OPERAND_TYPES)
        self.depths = [1, 2, 2, 3, 4]
        if kind == "warpgroups":
            self.m = rng.choice([64, self.threads // 2])
            self.untidiness /= 2
        elif kind in ("large", "tall", "deep", "ending"):  # Tidy enough for every step of scheduling to apply.
            self.m, self.operand_type, self.depths = self.threads // 2, "float16", [2, 3, 4]
            self.untidiness = self.annotation_rate = 0
            self.oddity = 0.25
        self.sum_type = {"int8": "int32", "float64": "float64"}.get(self.operand_type, "float32")
        self.depth = 0
        self.in_loop = False
        self.in_team = False
        self.features, self.may_return = features, True
        self.works_by_hand = False  # Whether ranges of threads also run branches and loops of their own.

    def shape(self, ranks=(1, 2, 2, 2)):
        whole = self.rng.choice([(self.m, self.n)] * 3 + [(self.m, self.k), (self.k, self.n)])
        return whole if self.rng.choice(ranks) == 2 else (self.rng.choice(whole),)

    @contextlib.contextmanager
    def inside(self, **changes):
        """Draws the statements of an inner block."""
        changes = {"depth": self.depth + 1, "passing": [*self.passing], "counters": [*self.counters], **changes}
        before = {name: getattr(self, name) for name in changes}
        vars(self).update(changes)
        yield
        vars(self).update(before)

    # ---- Tile operations. Each gives a list of statements.

    def loaded(self, shape, dtype=None, scope="shared"):
        """A new tile, and the statement that fills it."""
        tile = self.new(shape, False, scope + " window" * self.is_odd(0.12), dtype, is_lasting=False)
        corner = self.input_corner(shape, "float32" if self.is_odd(0.1) else tile.dtype, self.counters)
        text = f"T.copy({corner}, {tile}{self.loop_options(shape)})"
        if len(shape) == 2 and self.is_odd(0.12):
            rows, last = corner[:-1].rsplit(", ", 1)
            value = f"{rows} + i, {last} + j]"
            if self.chance(0.5):
                value = f'T.if_then_else(i < count * 9, {value}, T.cast({self.rng.choice([0, 1])}, "{tile.dtype}"))'
            text = f"for i, j in T.Parallel{shape}:\n    {tile.at('i', 'j')} = {value}"
        if "gathers" in self.features and len(shape) == 2 and self.chance(0.6):
            text = self.gathered(tile)
        return tile, Node(text, defines=tile.name)

    def gathered(self, tile):
        """Loads each row, or each run of rows, from where a table says. Some lie outside the tensor."""
        (rows, columns), counter = tile.shape, self.rng.choice([*self.counters[-1:] * 3, "x"])
        run = math.gcd(rows, self.rng.choice([1, 1, 4, 16]))
        source = self.tensor("In", [self.ragged(6 * run), self.ragged(2 * columns)], tile.dtype)
        entry = f"({self.tensor('Gather', [8 * rows], 'int32')}[{counter} * {rows} + {{}}] + 2) * {run}".format
        column = f"y % 2 * {columns}"
        if self.chance(0.3):
            part = tile.at(f"r * {run} : r * {run} + {run}", f"0 : {columns}")
            loop = self.rng.choice(["serial", "unroll"]) if rows // run <= 8 else "serial"
            return f"for r in T.{loop}({rows // run}):\n    T.copy({source}[{entry('r')}, {column}], {part})"
        value = f"{source}[{entry(f'i // {run}')} + i % {run}, {column} + j]"
        if self.chance(0.3):
            value = f'T.if_then_else({entry("i")} > 0, {value}, T.cast(0, "{tile.dtype}"))'
        return f"for i, j in T.Parallel{tile.shape}:\n    {tile.at('i', 'j')} = {value}"

    def load(self):
        shape = self.shape()
        if self.chance(0.7):
            return [self.loaded(shape, scope=self.rng.choice(["shared", "shared", "fragment"]))[1]]
        tile = self.pick(shape)
        return [Node(f"T.copy({self.input_corner(shape, tile.dtype, self.counters)}, {tile})")]

    def store(self, tile=None):
        tile = tile or self.pick(self.shape())
        dtype = self.rng.choice([tile.dtype, tile.dtype, "float16", "float32"])
        name, starts = self.output_starts(tile.shape, dtype)
        corner = f"{name}[{', '.join(starts)}]"
        if self.is_odd(0.1) and min(tile.shape) > 1:
            lengths = [self.rng.choice([extent, f"T.min(count * 5 + x, {extent})"]) for extent in tile.shape]
            for axis, length in enumerate(lengths, len(starts) - len(lengths)):
                starts[axis] = f"{starts[axis]} : {starts[axis]} + {length}"
            corner = f"{name}[{', '.join(starts)}]"
            return [Node(f"T.copy({tile}, {corner})")]
        if self.chance(0.2) and tile.scope == "fragment":
            staged = self.name("staged")
            through = f'{staged} = T.alloc_shared({tile.shape}, "{dtype}")\nT.copy({tile}, {staged})'
            return [Node(f"{through}\nT.copy({staged}, {corner})")]
        return [Node(f"T.copy({tile}, {corner}{self.loop_options(tile.shape)})")]

    def part(self, tile, extents):
        spans = []
        for extent, whole in zip(extents, tile.shape, strict=True):
            start = self.rng.choice([0, whole - extent, self.rng.randint(0, whole - extent)])
            if self.counters and self.chance(0.3):
                start = f"{self.rng.choice(self.counters)} % {whole // extent} * {extent}"
            spans.append(f"{start} : {start} + {extent}")
        return tile.at(*spans)

    def copy(self):
        source = self.pick(self.shape())
        target = self.pick(source.shape, wide=source.wide or None, besides=[source])
        if self.chance(0.6):
            return [Node(f"T.copy({source}, {target}{self.loop_options(source.shape)})")]
        extents = [self.rng.choice([extent, (extent + 1) // 2, (extent + 3) // 4]) for extent in source.shape]
        return [Node(f"T.copy({self.part(source, extents)}, {self.part(target, extents)})")]

    def transpose(self):
        source = self.pick(self.shape([2]), scopes=["shared"])
        target = self.pick(source.shape[::-1], source.wide, ["shared"], source.dtype, besides=[source])
        return [Node(f"T.transpose({source}, {target})")]

    def fill(self):
        tile = self.pick(self.shape())
        region = tile if self.chance(0.6) else self.part(tile, [(extent + 1) // 2 for extent in tile.shape])
        return [Node(f"T.fill({region}, {self.rng.choice(['0', '0', '2', 'x - 1'])})")]

    def update(self, tile, written):
        """The lines by which an iteration changes its element of `tile`."""
        lines, element = [], tile.at(*"ij"[: len(tile.shape)])
        value = f'T.cast({self.value(tile.shape, written)}, "{tile.dtype}")'
        if self.chance(0.3):
            name = self.name("own")
            lines += [f'{name} = T.alloc_var("{tile.dtype}")'] * self.chance(0.5) + [f"{name} = {value}"]
            value = name
        widened = f'T.cast({element}, "float32") + T.cast({value}, "float32")'
        ways = [widened, widened, f"T.max({element}, {value})"] if tile.wide else [narrowed(widened)]
        chosen = f"T.if_then_else({self.element_condition(tile.shape, written)}, {element}, {value})"
        stores = [f"{element} = {way}" for way in self.rng.choices([value, chosen, *ways], k=2)]
        if self.chance(0.75):
            return lines + stores[: 1 + self.chance(0.1)]
        lines += [f"if {self.element_condition(tile.shape, written)}:", f"    {stores[0]}"]
        return lines + self.rng.choice([[], [], ["else:", f"    {stores[1]}"], [stores[1]]])

    def header(self, shape):
        extents = ", ".join(map(str, shape))
        return f"for {', '.join('ij'[: len(shape)])} in T.Parallel({extents}{self.loop_options(shape)}):"

    def tally(self, tile):
        """Adds each element to a tensor, which shows whether all of its holders do."""
        indices = "ij"[: len(tile.shape)]
        total = f"{self.tensor('Total', tile.shape, 'int32')}[{', '.join(indices)}]"
        return [Node(f"{self.header(tile.shape)}\n    T.atomic_add({total}, {narrowed(tile.at(*indices))})")]

    def elementwise(self):
        target = self.pick(self.shape())
        shape = target.shape
        indices = ["i", "j"][: len(shape)]
        written = [target, self.pick(shape, besides=[target])] if self.chance(0.25) else [target]
        lines = [line for tile in written for line in self.update(tile, written)]
        if self.chance(0.15):
            name, starts = self.output_starts(shape, "float32")
            starts[-len(shape) :] = [
                f"{start} + {index}" for start, index in zip(starts[-len(shape) :], indices, strict=True)
            ]
            lines.append(f"{name}[{', '.join(starts)}] {self.rng.choice(['=', '+='])} {target.at(*indices)}")
        if self.chance(0.1):
            lines.append(f"T.atomic_add({self.tensor('Total', [8], 'int32')}[i % 9], {narrowed(target.at(*indices))})")
        header = self.header(shape)
        if len(shape) == 2 and self.chance(0.1):
            inner = f"for j in T.{self.rng.choice(['serial', 'vectorized', 'unroll'])}({shape[1]}):"
            header = f"for i in T.Parallel({shape[0]}):\n    {inner}"
            lines = ["    " + line for line in lines]
        elif len(shape) == 2 and self.chance(0.2):
            header = self.disguised_loop(*shape)
        return [Node("\n    ".join([header, *lines]))]

    def disguised_loop(self, rows, columns):
        """Another header that gives each (i, j) once."""
        headers = [
            f"for j, i in T.Parallel({columns}, {rows}):",
            f"for i in T.Parallel({rows}):\n  for j in T.Parallel({columns}):",
            f"for p in T.Parallel({rows * columns}):\n    i, j = p // {columns}, p % {columns}",
            f"for p, j in T.Parallel({rows}, {columns}):\n    i = {rows - 1} - p",
            f"for i, p in T.Parallel({rows}, {columns}):\n    j = (p + i + x) % {columns}",
        ]
        if columns % 4 == 0:
            headers += [
                f"for i, p, q in T.Parallel({rows}, {columns // 4}, 4):\n    j = p * 4 + q",
                f"for i, p in T.Parallel({rows}, {columns // 4}):\n  for q in T.vectorized(4):\n    j = p * 4 + q",
            ]
        return self.rng.choice(headers)

    def product(self, shape, depth, left=None, sums=None, clear=None):
        """The loads of a GEMM's operands, then the GEMM."""
        sums = sums or self.pick(
            shape, True, ("fragment",) * 17 + ("shared", "fragment window", "global window"), self.sum_type
        )
        nodes, operands, options = [], [], ""
        for role, natural, rate in [("A", (shape[0], depth), 0.15), ("B", (depth, shape[1]), 0.5)]:
            if role == "A" and left:
                operands.append(left)
                continue
            turned = self.chance(rate)
            stored = natural[::-1] if turned else natural
            options += f", transpose_{role}=True" * turned
            if not self.is_odd(0.25):
                tile, node = self.loaded(stored, self.operand_type)
                nodes.append(node)
            elif self.chance(0.2):
                name, starts = self.input_corner(stored, self.operand_type, self.counters)[:-1].split("[", 1)
                *leading, row, column = starts.split(", ")
                tile = Tile(
                    name, stored, self.operand_type, "global window", False, leading, (f"({row})", f"({column})")
                )
            else:
                scopes = (*IN_MEMORY, "fragment", "fragment", "fragment window")
                tile = self.pick(stored, False, scopes, self.operand_type, besides=[sums])
            operands.append(tile)
        if self.is_odd(0.3):
            options += f", policy=T.GemmWarpPolicy.{self.rng.choice(['FullRow', 'FullCol'])}"
        clear = clear or self.rng.choice(["False"] * 6 + ["True"] + [f"{name} == 0" for name in self.counters])
        nodes.append(Node(f"T.gemm({operands[0]}, {operands[1]}, {sums}{options}, clear_accum={clear})"))
        return nodes

    def gemm(self):
        *loads, gemm = self.product((self.m, self.n), self.k)
        return [*loads, *self.statements(self.is_odd(0.2)), gemm]

    def sparse_gemm(self):
        if self.operand_type == "float64":
            return []
        depth, span = self.rng.choice([32, 64, 64, 128]), 8 if self.operand_type == "float32" else 16
        turned = self.chance(0.5)
        shapes = (self.m, depth // 2), (self.n, depth) if turned else (depth, self.n)
        (a, first), (b, second) = (self.loaded(shape, self.operand_type) for shape in shapes)
        sums, pattern = self.pick((self.m, self.n), True, ["fragment"], self.sum_type), self.name("pattern")
        # Each hexadecimal digit of these is two positions in rising order. For float32 they are the halves of one.
        choices, count = ("0x4EE44E", 2) if span == 8 else ("0x49C8DE4", 3)
        lines = [
            f'{pattern} = T.alloc_shared({(self.m, depth // span)}, "int16")',
            f"for i, j in T.Parallel({self.m}, {depth // span}):",
            f'    {pattern}[i, j] = T.cast({choices} >> (i + j + x) % {count + 1} * 4, "int16")',
            f"T.gemm_sp({a}, {pattern}, {b}, {sums}, transpose_B={turned})",
        ]
        return [first, second, Node("\n".join(lines))]

    def half_gemm(self):
        """One product, whose sums float16 holds exactly."""
        if self.operand_type != "float16":
            return []
        sums = self.new((self.m, self.n), False, "fragment", "float16", is_lasting=False)
        *loads, gemm = self.product(sums.shape, self.k, sums=sums, clear="True")
        each = f"for i, j in T.Parallel{sums.shape}:\n    {sums}[i, j] = {narrowed(sums.at('i', 'j'))}"
        return [*loads, Node(f"{gemm.text}\n{each}", defines=sums.name)]

    def reduce(self):
        source = self.pick(self.shape([2]), scopes=ON_CHIP)
        axis = self.rng.choice([0, 1, 1])
        kind = self.rng.choice(["max", "min", "absmax"] + ["sum"] * 3 * (not source.wide))
        target = self.pick((source.shape[1 - axis],), source.wide or kind == "sum" or None, ON_CHIP)
        options = f"dim={axis}, clear={self.chance(0.6)}"
        if source.dtype == "int32" and self.chance(0.5):
            kind, target = (
                self.rng.choice(["bitand", "bitor", "bitxor"]),
                self.pick(target.shape, True, ON_CHIP, "int32"),
            )
        elif kind == "sum" and self.chance(0.2):
            kind, options = "abssum", f"dim={axis - 2}"
        tally = self.tally(target) if self.chance(0.3) else []
        if self.chance(0.15):
            target = f"T.reshape({target}, {(*source.shape[:axis], 1, *source.shape[axis + 1 :])})"
        return [Node(f"T.reduce_{kind}({source}, {target}, {options})"), *tally]

    def reduce_groups(self):
        """Along one of three axes, as in quantising by groups."""
        source = self.pick(self.shape([2]), False, ON_CHIP)
        rows, columns = source.shape
        group = math.gcd(columns, self.rng.choice([2, 8, 24, 32]))
        shape, axis = [rows, columns // group, group], self.rng.choice([0, 1, 2, 2])
        target = self.pick(tuple(shape[:axis] + shape[axis + 1 :]), True, ON_CHIP)
        kind = self.rng.choice(["sum", "absmax"])
        return [Node(f"T.reduce_{kind}(T.reshape({source}, {shape}), {target}, dim={axis})")]

    def reduce_by_hand(self):
        source = self.pick(self.shape([2]), False)
        rows, columns = source.shape
        target = self.pick((rows,), True)
        total, length = self.name("total"), self.rng.choice([columns, columns, f"T.min(i + 1, {columns})"])
        lines = [
            f"for i in T.Parallel({rows}):",
            f'    {total} = T.alloc_local((2,), "float32")',
            f"    {total}[0], {total}[1] = 0, 1",
            f"    for j in T.serial({length}):",
            f'        {total}[j % 2] += T.cast({source.at("i", "j")}, "float32")',
            f"    {target.at('i')} = {total}[0] - {total}[1]",
        ]
        return [Node("\n".join(lines))]

    def reducer(self):
        shape = self.shape([2])
        axis = self.rng.randrange(2)
        target = self.pick((shape[axis],), True, ["fragment"])
        index = self.rng.choice(["ij"[axis]] * 4 + ["0", f"(i + j) % {shape[axis]}", f"{'ij'[axis]} // 2"])
        name, kind = self.name("r"), self.rng.choice(["sum", "sum", "max"])
        lines = [
            f'{name} = T.alloc_reducer({target.shape}, "{target.dtype}", op="{kind}")',
            f"T.reducer_init({name}, 1)",
            f"for i, j in T.Parallel({shape[0]}, {shape[1]}{self.loop_options(shape)}):",
            f"    T.reducer_update({name}[{index}], {self.value(shape, [])})",
            f"T.finalize_reducer({name}, {target})",
        ]
        return [Node("\n".join(lines))]

    def scan(self):
        kind = self.rng.choice(["cumsum", "cummax"])
        source = self.pick(self.shape(), False if kind == "cumsum" else None, ON_CHIP)
        target = source if kind == "cummax" and self.chance(0.4) else self.pick(source.shape, True, ON_CHIP)
        axis = self.rng.randrange(len(source.shape))
        if target is not source and min(source.shape) > 2 and self.chance(0.25):
            extents = [(extent + 1) // 2 for extent in source.shape]
            source, target = self.part(source, extents), self.part(target, extents)
        return [Node(f"T.{kind}({source}, {target}, dim={axis}, reverse={self.chance(0.3)})")]

    def atomic(self):
        source = self.pick(self.shape(), False)
        if self.chance(0.5):
            target = self.pick(source.shape, True, IN_MEMORY)
            if self.chance(0.3):
                axes = list(zip("ij", source.shape, strict=False))
                value = f'T.cast({source.at(*"ij"[: len(axes)])}, "int32")'
                counter = target.at(*(f"({value} + {index} // 4) % {extent}" for index, extent in axes))
                return [Node(f"{self.header(source.shape)}\n    T.atomic_add({counter}, {value})")]
            return [Node(f"T.atomic_{self.rng.choice(['add', 'add', 'max', 'min'])}({target}, {source})")]
        kind = self.rng.choice(["add", "add", "max", "min"])
        exact_types = (
            self.narrow_types if kind != "add" else [*self.wide_types, "float32" if self.is_tall else "float16"]
        )
        total = self.tensor("Total", [self.ragged(extent) for extent in source.shape], self.rng.choice(exact_types))
        return [Node(f"T.atomic_{kind}({total}[{', '.join('0' * len(source.shape))}], {source})")]

    def element(self, tile):
        return tile.at(*(self.rng.choice([0, self.rng.randrange(extent)]) for extent in tile.shape))

    def scalar(self):
        """A statement that every thread runs."""
        tile = self.pick(self.shape(), scopes=ON_CHIP)
        if self.chance(0.5):
            return [Node(f"{self.element(tile)} = {narrowed(self.element(tile) + ' + 1')}")]
        variable = next((name for name in self.counters if name.startswith("v")), None)
        if variable is None or self.in_team:
            return []
        step = self.rng.choice(["1", "x", f'T.cast({self.element(tile)}, "int32")'])
        return [Node(f"{variable} = ({variable} + {step}) % 4")]

    def dynamic_loop(self):
        tile = self.pick(self.shape([2]), scopes=IN_MEMORY)
        extent = f"T.min(count * 7 + x, {tile.shape[0]})"
        line = self.pick(tile.shape[1:], False)
        element = tile.at("i", "j")
        update = narrowed(f'T.cast({element}, "int32") + T.cast({line.at("j")}, "int32")')
        return [Node(f"for i, j in T.Parallel({extent}, {tile.shape[1]}):\n    {element} = {update}")]

    def by_threads(self):
        """Threads that pass a test move elements about by hand. The reference takes each step in two loops."""
        if self.in_team:
            return []
        (length,) = self.shape([1])
        bound = min(length, self.threads)
        tests = ["True", "t % 3 != 1", "t < count * 5", f"{self.tensor('Mask', [bound], 'int32')}[t] >= 0"]
        test, held = self.rng.choice(tests), self.name("held")
        lines = ["t = T.get_thread_binding()", f"if t < {bound} and {test}:"]
        reference = [f'{held} = T.alloc_fragment(({bound},), "float32")']
        for _ in range(self.rng.randint(1, 3)):
            source, target = (self.pick((length,), False, ["shared"]) for _ in range(2))
            index = self.rng.choice(["t", f"(t + 1) % {length}", f"{length - 1} - t", "0"])
            value = narrowed(f'T.cast({source}[{index}], "int32") + t')
            header = f"for _ in T.serial({self.rng.choice(['1', '2', 'count'])}):"
            lines += [f"    {header}", f"        {target}[t] = {value}"]
            reference += [header]
            for step in [f"{held}[t] = {value}", f"{target}[t] = {held}[t]"]:
                reference += [f"    for t in T.Parallel({bound}):", f"        if {test}:", f"            {step}"]
        return [Node("\n".join(lines), reference="\n".join(reference))]

    def shuffle(self):
        if self.in_team or self.threads % 32 != 0:
            return []
        (length,) = self.shape([1])
        source = self.pick((length,), False, ["shared"])
        target = self.pick((length,), False, ["shared"], besides=[source])
        step, width = self.rng.choice([1, 3, 4]), self.rng.choice([8, 32])
        partners = {
            "xor": f"t ^ {step}",
            "up": f"T.if_then_else(t % {width} >= {step}, t - {step}, t)",
            "down": f"T.if_then_else(t % {width} + {step} < {width}, t + {step}, t)",
            "sync": f"t // {width} * {width} + {step}",
        }
        kind, bound = self.rng.choice(list(partners)), min(length, self.threads)
        lines = [
            "t = T.get_thread_binding()",
            f"other = T.shfl_{kind}({source}[t % {length}], {step}, width={width})",
            f"if t < {bound}:\n    {target}[t] = other",
        ]
        reference = f"for t in T.Parallel({bound}):\n    {target}[t] = {source}[({partners[kind]}) % {length}]"
        return [Node("\n".join(lines), reference=reference)]

    def in_lockstep(self):
        return [] if self.in_team else [Lockstep(self).statement()]

    # ---- Control flow.

    def condition(self):
        counter = self.rng.choice([*self.counters, *self.counters, "x"])
        if self.chance(0.2):
            return f"{self.element(self.pick(self.shape(), scopes=ON_CHIP))} >= 0"
        if self.chance(0.3):
            return f"{self.tensor('Mask', [8], 'int32')}[{counter}] >= 0"
        return self.rng.choice([f"{counter} % 2 == 0", f"{counter} < count", f"{counter} > 0", f"{counter} <= x"])

    def branch(self):
        condition = self.condition()
        with self.inside():
            first = Node(f"if {condition}:", self.statements(self.rng.randint(1, 2)))
        if self.chance(0.6):
            return [first]
        taken = self.name("taken")
        first.text = f"if {taken}:"
        with self.inside():
            return [Node(f"{taken} = {condition}"), first, Node("else:", self.statements(self.rng.randint(1, 2)))]

    def jump(self):
        return [Node(f"if {self.condition()}:\n    {self.rng.choice(['break', 'continue'])}")] if self.in_loop else []

    def loop(self, draw_body=None):
        name = self.name("k")
        trips = self.rng.choice(["1", "2", "3", "4", "4", "5", "count", "count", "x + 1", "x + 1", "count - x"])
        if self.chance(0.08):
            trips = f"{self.tensor('Trips', [8], 'int32')}[x] + 2"
        start = self.rng.choice([""] * 8 + ["1, ", "y % 2, "])
        header = f"for {name} in T.Pipelined({start}{trips}, num_stages={self.rng.choice(self.depths)}):"
        if self.chance(0.1 if draw_body else 0.35):
            ways = [f"serial({start}{trips})"] * 3 + [f"serial({trips}, 0, -1)", f"serial(0, {trips}, 2)", "unroll(2)"]
            header = f"for {name} in T.{self.rng.choice(ways)}:"
        elif not draw_body and self.chance(0.2):
            step = f"w{name}"
            header = f'{step} = T.alloc_var("int32")\nwhile {step} < {trips}:\n    {name} = {step}\n    {step} += 1'
        with self.inside(in_loop=True, counters=[*self.counters, name]):
            body = draw_body() if draw_body else self.statements(self.rng.randint(1, 4))
        return [Node(header, body, f"{name} = 0")]

    def team(self):
        if self.in_team or self.threads % 64 != 0:
            return []
        count = self.threads // 2
        first = self.rng.choice([0, count])
        seen = {
            pool: [tile for tile in getattr(self, pool) if "fragment" not in tile.scope]
            for pool in ("lasting", "passing")
        }
        with self.inside(in_team=True, in_loop=False, threads=count, annotation_rate=0, **seen):
            body = self.statements(self.rng.randint(1, 3))
            results = [tile for tile in self.lasting if tile not in seen["lasting"]][:2]
            body += [node for tile in results for node in self.store(tile)]
        header = f"if T.get_thread_binding() >= {first} and T.get_thread_binding() < {first + count}:"
        if count == 128 and self.chance(0.5):
            header = f"with T.ws({first // count}):"
        return [Node(header, body, reference="if True:")]

    def gemm_loop(self):
        def body():
            nodes = self.gemm()
            if self.is_odd(0.15):
                nodes = [Node(f"if {self.condition_on_scalars()}:", nodes)]
                self.passing = []
            return nodes + self.statements(self.is_odd(0.25))

        return self.loop(body)

    def deep_loop(self):
        name, trips = self.name("k"), self.rng.choice([41, 48, 64])
        self.long_counters[name] = trips
        with self.inside(in_loop=True, counters=[*self.counters, name]):
            body = self.gemm() + self.statements(self.is_odd(0.5))
        header = f"for {name} in T.Pipelined({trips}, num_stages={self.rng.choice(self.depths)}):"
        return [Node(header, body, f"{name} = 0")]

    def condition_on_scalars(self):
        return f"{self.tensor('Mask', [8], 'int32')}[{self.counters[-1]}] >= 0"

    def attention_loop(self):
        """Two chained products, with a mask, row reductions and a rescaling between them."""
        rows, keys, width = self.m, self.n, self.k
        query, query_load = self.loaded(
            (rows, width), self.operand_type, self.rng.choice(["shared"] * 4 + ["fragment"])
        )
        result, peak, total = (
            self.new(shape, True, "fragment", self.sum_type) for shape in [(rows, width), (rows,), (rows,)]
        )

        def body():
            scores, weights, before, part = (
                self.new(shape, wide, "fragment", self.sum_type if wide else self.operand_type, is_lasting=False)
                for shape, wide in [((rows, keys), True), ((rows, keys), False), ((rows,), True), ((rows,), True)]
            )
            del self.passing[-4:]
            each = f"for i, j in T.Parallel({rows}, {keys}):\n    "
            visible = f"x * {rows} + i >= {self.counters[-1]} * {keys} + j"
            start = self.rng.choice([f"T.clear({scores})", f"{each}{scores}[i, j] = T.if_then_else({visible}, 0, -99)"])
            *key_load, first = self.product((rows, keys), width, query, scores, "False")
            *value_load, second = self.product((rows, width), keys, weights, result, "False")
            lowered = f"T.max({scores}[i, j] * 2 - {peak}[i] * 2, -50) + 1"
            middle = [
                Node(f"T.copy({peak}, {before})", defines=before.name),
                Node(f"T.reduce_max({scores}, {peak}, dim=1, clear=False)"),
                Node(f"{each}{scores}[i, j] = {narrowed(lowered)}\nT.copy({scores}, {weights})",
                     defines=weights.name),
                Node(f"T.reduce_sum({weights}, {part}, dim=1)", defines=part.name),
                Node(f"for i in T.Parallel({rows}):\n    {total}[i] += {part}[i]"),
                Node(f"for i, j in T.Parallel({rows}, {width}):\n"
                     f"    {result}[i, j] *= T.if_then_else({before}[i] < {peak}[i], -1, 1)"),
            ]  # fmt: skip
            if self.chance(0.4):
                middle.insert(0, Node(f"{each}{scores}[i, j] = T.if_then_else({visible}, {scores}[i, j], -99)"))
            middle = value_load + middle if self.chance(0.3) else middle + value_load
            nodes = [*key_load, Node(start, defines=scores.name), first, *middle, second]
            place = self.rng.randrange(len(nodes) + 1)
            with self.inside(passing=[]):
                nodes[place:place] = self.statements(self.chance(0.35))
            return nodes

        return [query_load, *self.loop(body)]

    def special_kinds(self):
        nests = [self.copies_in_flight, self.product_in_flight] * (self.depth < 2)
        kinds = {
            "asynchronous": [self.multiple_buffering, self.copies_by_threads, *nests],
            "teams": [self.producer_and_consumer],
            "vectors": [self.vectors],
            "returns": [self.block_returns],
            "gathers": [self.load],
            "sparse": [self.sparse_gemm],
            "rows": [self.along_rows],
            "idioms": self.idioms(),
            "twins": [self.replaced_tile, self.replaced_elements, self.reordered_row, self.advanced_length],
        }
        return [kind for feature in self.features for kind in kinds.get(feature, [])]

    def spread_a_tensor(self):
        fitting = [one for one in self.tensors if len(one.shape) > 1 and one.shape[0] > 1 and not one.strides]
        fitting = [one for one in fitting if one.name.startswith(("In", "Out")) and "64" not in one.dtype]
        for tensor in self.rng.sample(fitting, min(len(fitting), 2)):
            tensor.strides = tuple(math.prod(tensor.shape[axis + 1 :]) for axis in range(len(tensor.shape)))
            tensor.dynamic_axes, tensor.is_huge = (0,), True

    def statements(self, count):
        kinds = {self.load: 4, self.store: 2, self.copy: 4, self.fill: 1, self.elementwise: 7, self.gemm: 2}
        kinds |= {self.reduce: 3, self.reducer: 1, self.scan: 1, self.atomic: 2, self.scalar: 2, self.jump: 1}
        kinds |= {self.dynamic_loop: 0.5, self.by_threads: 1.5, self.shuffle: 0.5, self.transpose: 0.7}
        kinds |= {self.half_gemm: 0.7, self.reduce_groups: 1, self.reduce_by_hand: 0.7}
        if self.works_by_hand:
            kinds |= {self.in_lockstep: 5}
        if self.depth < 2 + self.chance(0.2):
            kinds |= {self.branch: 2, self.loop: 4, self.team: 1, self.gemm_loop: 1}
        kinds |= dict.fromkeys(self.special_kinds(), 3)
        return [node for draw in self.rng.choices(list(kinds), list(kinds.values()), k=count) for node in draw()]


def features_of(seed):
    rng = random.Random(f"features {seed}")
    return tuple(rng.sample(FEATURES, rng.choice([0, 0, 0, 0, 1, 1, 2, 3])))


def generate(seed, kinds=USUAL_KINDS, features=None):
    rng = random.Random(seed)
    kind = rng.choice(kinds)
    generator = Generator(rng, kind, features or features_of(seed))
    generator.works_by_hand = kind in USUAL_KINDS and seed % 3 == 2
    if generator.chance(0.3):
        generator.declarations.append(Declaration("v", 'v = T.alloc_var("int32", init=y % 4)'))
        generator.counters.append("v")
    if kind == "ending":
        generator.features, generator.counters, generator.oddity = (), [], 0.1
        body = generator.finished_product()
    elif kind == "deep":
        body = (
            generator.statements(generator.chance(0.3))
            + generator.deep_loop()
            + generator.statements(rng.randint(0, 2))
        )
    elif generator.chance({"odd": 0, "warps": 0.3}.get(kind, 1)):
        main = rng.choice([generator.gemm_loop, generator.attention_loop])
        body = generator.statements(generator.chance(0.2))
        body += generator.loop(main) if generator.chance(0.15) else main()
        body += generator.statements(generator.is_odd(0.5) * rng.randint(1, 2))
    else:
        body = generator.statements(rng.randint(3, 7))
    if generator.works_by_hand:
        body += generator.in_lockstep()
    if special := generator.special_kinds():
        body += rng.choice(special)()
    for tile in list(generator.lasting):
        if tile.scope != "global window" and generator.chance(0.95 if tile.wide else 0.6):
            body += generator.tally(tile) if len(tile.shape) == 1 and generator.chance(0.15) else generator.store(tile)
    if "returns" in generator.features and generator.chance(0.5):
        body += generator.threads_return()
    if "huge" in generator.features:
        generator.spread_a_tensor()
    hints = {hint: True for hint in HINTS if generator.chance(0.06)}
    if generator.chance(0.15):
        body.insert(0, Node(f'T.use_swizzle({rng.choice([2, 3, 8])}, order="{rng.choice(["row", "column"])}")'))
    grid = [f"count + {extent - COUNT}" if generator.chance(0.15) else extent for extent in generator.grid]
    return Program(
        tuple(grid),
        generator.threads,
        generator.tensors,
        generator.declarations,
        body,
        hints,
        kind in ("tall", "deep", "ending"),
        generator.features,
    )
