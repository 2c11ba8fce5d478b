"""Ways of writing loops and loads that a pass rewrites into other ones, and calls that work in place."""

import dataclasses

from by_hand import block
from program import Node, Tensor
from tiles import narrowed


@dataclasses.dataclass
class Twin(Tensor):
    """One of two parameters for which a call passes the same array."""

    waiting: list = dataclasses.field(default_factory=list)  # What the first of the two has allocated.
    is_first: bool = True

    def allocate(self, may_be_huge=False):
        if self.is_first:
            self.waiting[:] = [super().allocate(may_be_huge)]
            return self.waiting[0]
        return self.waiting.pop() if self.waiting else super().allocate(may_be_huge)


class Idioms:
    """A part of `Generator`."""

    def idioms(self):
        return [
            self.counting_while,
            self.strided_while,
            *[self.serial_stores] * 3,  # Its pass leaves alone any kernel that names its threads.
            self.rows_from_a_fragment,
            self.load_for_a_view,
            self.two_loads_in_one_loop,
            self.divided_data,
            self.own_bytes,
        ]

    def block_number(self):
        return f"(y * {self.grid[0]} + x)"

    def own_rows(self, shape, dtype="int32"):
        """A new output with a part of this shape for each block, as text that has `{}` for the indices in that."""
        return f"{self.tensor('Out', [*self.grid[::-1], *shape], dtype)}[y, x, {{}}]"

    def in_a_loop(self, draw):
        """The statements by themselves, or as the body of a loop that may be pipelined."""
        return self.loop(draw) if self.depth < 2 and self.chance(0.6) else draw()

    def added_up(self, tile):
        return Node(self.accumulate(self.pick(tile.shape, True), tile.at("{}")))

    # ---- Loops for one thread at a time.

    def counting_while(self):
        """All threads take the same rounds, of which there may be none or many."""
        rng, at, total = self.rng, self.name("at"), self.name("total")
        start = rng.choice(["0", "x", "count - 5", f"{self.tensor('Gather', [8], 'int32')}[x]"])
        bound = rng.choice(["count * 30", "x * 40 - 3", "T.min(count * 9, 20 + x)", "70"])
        source, step = self.tensor("In", [self.ragged(80)], rng.choice(self.narrow_types)), rng.choice([1, 1, 2, 7])
        lines = [
            f'first{at} = {start}\n{at}, {total} = T.alloc_var("int32", init=first{at}), T.alloc_var("int32")',
            block(f"while {at} < {bound}:", f'{total} += T.cast({source}[{at}], "int32") * {at}', f"{at} += {step}"),
            block("for i in T.Parallel(2):", f"{self.own_rows([2]).format('i')} = {total} if i == 0 else {at}"),
        ]
        return [Node("\n".join(lines))]

    def strided_while(self):
        """Some threads walk along a tile in lockstep, perhaps from before its start, and read what others store."""
        if self.in_team:
            return []
        rng, (length,), at, held = self.rng, self.shape([1]), self.name("at"), self.name("held")
        tile, lanes = self.pick((length,), False, ["shared"]), min(self.threads, rng.choice([3, 8, 32]))
        start = rng.choice(["t", "t - 2", "t + x", "t + count - 4"])
        bound = rng.choice([length, f"T.min(count * 7 + x, {length})"])
        source = self.tensor("In", [self.ragged(length)], "int32")
        value = narrowed(f'T.cast({tile}[({at} + {rng.choice([0, 1, 5])}) % {length}], "int32") + {source}[{at}]')
        loop = block(f"while {at} < {bound}:", block(f"if {at} >= 0:", f"{tile}[{at}] = {value}"), f"{at} += {lanes}")
        walk = block(f"if t < {lanes}:", f'{at} = T.alloc_var("int32", init={start})', loop)
        steps = [
            block(
                f"for t in T.Parallel({lanes}):",
                f"{at} = {start} + turn * {lanes}",
                block(f"if {at} >= 0 and {at} < {bound}:", step),
            )
            for step in [f"{held}[t] = {value}", f"{tile}[{at}] = {held}[t]"]
        ]
        rounds = block(f"for turn in T.serial({(length + 2) // lanes + 1}):", *steps)
        reference = f'{held} = T.alloc_fragment(({lanes},), "float32")\n{rounds}'
        return [Node(f"t = T.get_thread_binding()\n{walk}", reference=reference)]

    def serial_stores(self):
        """A serial loop stores to a tile or a tensor, and a later round may read or replace what an earlier one has."""
        rng, length = self.rng, self.rng.choice([32, 40, 64, 100])
        source = self.pick((length,), False, ["shared", "global window"])
        target = self.pick((length,), False, ["shared", "shared window", "global window"], besides=[source])
        index = rng.choice(["i", "i", "i", f"{length - 1} - i", "i // 2", f"(i + x) % {length}"])
        other = rng.choice(["x", "i", "count", f'T.cast({target.at("T.max(i - 1, 0)")}, "int32")'])
        value = narrowed(f'T.cast({source.at(rng.choice(["i", f"{length - 1} - i", "0"]))}, "int32") + {other}')
        store = f"{target.at(index)} = {value}"
        if self.chance(0.4):
            store = block(f"if {rng.choice(['i % 3 != 1', 'i < count * 9', source.at('i') + ' > 0'])}:", store)
        return [Node(block(f"for i in T.serial({length}):", store))]

    def divided_data(self):
        """Data and the block's number are divided by what only the call knows, which may be zero or negative."""
        table, whole, by = self.tensor("Gather", [2, 8], "int32"), self.name("whole"), self.name("by")
        result = self.own_rows([4, 4])
        size = self.rng.choice(["count", "T.max(count - 3, 0)", "T.max(count - 1, 0)", "count - 5"])
        place = result.format(f"{whole} // {by} + i, {whole} % {by}")
        lines = [
            f"{whole}, {by} = {table}[0, x] * 2 + y, {table}[1, x]",
            block("for i in T.Parallel(2):", f"{place} = i + x // ({size}) * 10 + x % ({size}) * 100"),
        ]
        return [Node("\n".join(lines))]

    def own_bytes(self):
        """Runs of bytes move within an array of each iteration's own, and may overlap."""
        rng, own, rows = self.rng, self.name("bytes"), self.rng.choice([8, 32, 100])
        source, result = self.tensor("In", [self.ragged(rows), 32], "int8"), self.own_rows([rows, 32], "int8")
        lines = [f'{own} = T.alloc_local((32,), "int8")', f"for j in T.vectorized(32):\n    {own}[j] = {source}[i, j]"]
        for _ in range(rng.randint(1, 3)):
            to, start = (rng.choice([0, 4, 8, 16, 1, 6, "x % 2 * 4"]) for _ in range(2))
            lines.append(f"for j in T.unroll({rng.choice([4, 6, 8, 16])}):\n    {own}[{to} + j] = {own}[{start} + j]")
        lines.append(f"for j in T.vectorized(32):\n    {result.format('i, j')} = {own}[j]")
        return [Node(block(f"for i in T.Parallel({rows}):", *lines))]

    # ---- Loads that should run ahead.

    def rows_from_a_fragment(self):
        """A gather finds its rows, and perhaps a mask, in fragments that other statements may change first."""

        def draw():
            rng, tile = self.rng, self.new(self.shape([2]), False, "shared", is_lasting=False)
            (rows, columns), counter = tile.shape, rng.choice([*self.counters[-1:] * 3, "x"])
            picks = self.new((rows,), False, "fragment", rng.choice(["int32", "int32", "int8"]), is_lasting=False)
            table = self.tensor("Gather", [self.ragged(8 * rows)], "int32")
            source = self.tensor("In", [6, self.ragged(columns)], tile.dtype)
            fills = [
                f"T.copy({table}[{counter} * {rows}], {picks})",
                f"for i in T.Parallel({rows}):\n    {picks}[i] = {narrowed(f'{table}[i + {counter}] * 2 + i')}",
            ]
            pick = f"{picks}[{rng.choice(['i', 'i', f'{rows - 1} - i', 'i // 4'])}]"
            value = f"{source}[{pick} + 2, j]"
            if self.chance(0.4):
                value = f'T.if_then_else({picks}[i] != 0, {value}, T.cast(0, "{tile.dtype}"))'
            self.passing.remove(tile)
            with self.inside(in_loop=False, may_return=False):
                between = self.statements(self.chance(0.4))
            self.passing.append(tile)
            gather = Node(f"for i, j in T.Parallel{tile.shape}:\n    {tile}[i, j] = {value}", defines=tile.name)
            return [Node(rng.choice(fills), defines=picks.name), *between, gather, self.added_up(tile)]

        return self.in_a_loop(draw)

    def load_for_a_view(self):
        """A tile is loaded in one shape and type, and read in another."""

        def draw():
            rng, (rows, columns), raw = self.rng, self.shape([2]), self.name("raw")
            dtype, run = rng.choice([("int8", 1), ("int16", 2), ("int32", 4)])
            shape = rng.choice([(rows * columns * run,), (rows, columns * run)])
            sums = self.pick((rows, columns), True)
            term = narrowed(f"{raw}_view[i, j]")
            lines = [
                f'{raw} = T.alloc_shared({shape}, "int8")',
                f'{raw}_view = T.view({raw}, {sums.shape}, "{dtype}")',
                f"T.copy({self.input_corner(shape, 'int8', self.counters)}, {raw})",
                block(self.header(sums.shape), f"{sums.at('i', 'j')} += {term}"),
            ]
            return [Node("\n".join(lines))]

        return self.in_a_loop(draw)

    def two_loads_in_one_loop(self):
        def draw():
            shape, lines = self.shape([2]), []
            tiles = [self.new(shape, False, "shared", is_lasting=False) for _ in range(2)]
            for tile in tiles:
                rows, last = self.input_corner(shape, tile.dtype, self.counters)[:-1].rsplit(", ", 1)
                lines.append(f"{tile}[i, j] = {rows} + i, {last} + j]")
            return [Node(block(f"for i, j in T.Parallel{shape}:", *lines)), *map(self.added_up, tiles)]

        return self.in_a_loop(draw)

    # ---- One array as an input and as an output.

    def twins(self, shape, dtype):
        """Their names. Each has a part of this shape for each block."""
        whole, waiting = (self.grid[0] * self.grid[1], *shape), []
        pair = [Twin(self.name(stem), whole, dtype, waiting=waiting, is_first=stem == "Old") for stem in ("Old", "New")]
        self.tensors += pair
        return [tensor.name for tensor in pair]

    def replaced_tile(self):
        """Each round loads a part of a tensor, stores something else there, and only then uses what it loaded."""
        if self.is_tall or self.depth > 0:
            return []
        rng, step, trips = self.rng, self.name("k"), self.rng.choice([1, 1, 4, 6])
        shape, dtype = (self.m, self.k), self.operand_type
        old, new = self.twins((trips, *shape), dtype)
        corner, each = f"{self.block_number()}, {step}", f"for i, j in T.Parallel{shape}:\n    "
        with self.inside(counters=[*self.counters, step], may_return=False):
            others = self.pick(shape)
            tile = self.new(shape, False, rng.choice(["shared", "shared", "fragment"]), dtype, is_lasting=False)
            loads = [f"T.copy({old}[{corner}, :, :], {tile})", f"{each}{tile}[i, j] = {old}[{corner}, i, j]"]
            stores = [
                f"T.fill({new}[{corner}, :, :], 1)",
                f"{each}{new}[{corner}, i, j] = {narrowed(others.at('i', 'j'))}",
                f"{each}{new}[{corner}, i, j] = {narrowed(f'{tile}[i, j] * 2')}",
            ]
            use = self.product((self.m, self.n), self.k, tile) if self.chance(0.6) else [self.added_up(tile)]
            body = [Node(rng.choice(loads), defines=tile.name), *use[:-1], Node(rng.choice(stores)), use[-1]]
        header = f"for {step} in T.Pipelined({trips}, num_stages={rng.choice([0, *self.depths])}):"
        return (
            [Node(header, body, f"{step} = 0")] if trips > 1 else [Node(f"{step} = 0\nif True:", body, f"{step} = 0")]
        )

    def reordered_row(self):
        """A row is read in one order and written in the same or in another."""
        if self.is_tall or self.depth > 0:
            return []
        tile = self.new(self.shape([2]), False, "fragment")
        (rows, columns), each = tile.shape, f"for i, j in T.Parallel{tile.shape}:\n    "
        old, new = self.twins((rows * columns,), tile.dtype)
        read, written = self.rng.choices([f"i * {columns} + j", f"j * {rows} + i"], k=2)
        return [
            Node(f"{each}{tile}[i, j] = {old}[{self.block_number()}, {read}]"),
            Node(f"{each}{new}[{self.block_number()}, {written}] = {narrowed(f'{tile}[i, j] * 2')}"),
        ]

    def replaced_elements(self):
        """An iteration replaces its element, and then goes on with what it had read or tested there."""
        if self.is_tall or self.depth > 0:
            return []
        rng, sums = self.rng, self.pick(self.shape([2]), True)
        old, new = (
            f"{name}[{self.block_number()}, i, j]" for name in self.twins(sums.shape, rng.choice(self.narrow_types))
        )
        total, weights = sums.at("i", "j"), self.tensor("In", [5, sums.shape[1]], "int32")
        adds = block(f"for turn in T.serial({rng.choice([5, 'count'])}):", f"{total} += {weights}[turn, j] * was")
        bodies = [
            [f'was = T.cast({old}, "int32")', f"{new} = {narrowed('was * 2')}", adds],
            [block(f"if {old} < 0:", f"{new} = 1", f"{total} += 1"), block("else:", f"{new} = -1", f"{total} -= 1")],
            ["was = 2", block(f"if {old} < 0:", adds, f"{new} = 1"), block("else:", adds, f"{total} += 1")],
        ]
        return [Node(block(self.header(sums.shape), *rng.choice(bodies)))]

    def advanced_length(self):
        """A length is read and replaced, and then says how many products to add up."""
        if self.is_tall or self.depth > 0:
            return []
        (old, new), length, step = self.twins((1,), "int32"), self.name("length"), self.name("k")
        own, held = f"{self.block_number()}, 0", f"{length}_tile"
        reads = [
            f"{length} = {old}[{own}]\n{new}[{own}] = {length} + 1",
            f'{held} = T.alloc_shared((1,), "int32")\nT.copy({old}[{own}], {held})\n'
            f"{new}[{own}] = {held}[0] + 1\n{length} = {held}[0]",
        ]
        with self.inside(counters=[*self.counters, step], may_return=False):
            body = self.gemm()
        header = f"for {step} in T.Pipelined({length} + 2, num_stages={self.rng.choice(self.depths)}):"
        return [Node(f"{self.rng.choice(reads)}\n{header}", body, f"{step} = 0")]
