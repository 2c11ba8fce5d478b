"""Statements that schedule or vectorise by hand, or leave early. Each has a reference in plain tile operations."""

import re
import textwrap

from program import Node, Tensor
from tiles import narrowed

VECTOR_TYPES = ["float16", "bfloat16", "float32", "int32", "int8"]
ITEM_BYTES = {"int8": 1, "float16": 2, "float32": 4}


def plain(text):
    """The same with copies and products that are complete at once."""
    text = re.sub(r"T\.(?:ptx_wait_group|wait_wgmma)\(\d\)", "pass", text)
    return text.replace("T.async_copy(", "T.copy(").replace("T.wgmma_gemm(", "T.gemm(")


def block(header, *lines):
    return "\n".join([header, textwrap.indent("\n".join(filter(None, lines)) or "pass", "    ")])


class ByHand:
    """A part of `Generator`."""

    def tile_ring(self, slots, shape, dtype):
        """The name of a new shared buffer of several tiles, and the line that allocates it."""
        name = self.name("ring")
        return name, f'{name} = T.alloc_shared({(slots, *shape)}, "{dtype}")'

    def dense_input(self, shape, dtype):
        """One that is aligned and has exactly that shape, as raw instructions need."""
        self.tensors.append(Tensor(self.name("Raw"), shape, dtype))
        return self.tensors[-1].name

    def accumulate(self, sums, element):
        """A loop that adds to `sums`. `element` has `{}` for the indices."""
        indices = ", ".join("ij"[: len(sums.shape)])
        value = f'T.cast({element.format(indices)}, "{sums.dtype}")'
        return block(self.header(sums.shape), f"{sums.at(*indices.split(', '))} += {value}")

    # ---- Asynchronous copies and products.

    def copies_in_flight(self):
        """Other statements run between the copies and their waits, and the first tile is used before the second."""
        tiles = [self.new(self.shape(), False, "shared") for _ in range(2)]
        del self.lasting[-2:]
        starts = [f"T.async_copy({self.input_corner(one.shape, one.dtype, self.counters)}, {one})" for one in tiles]
        with self.inside(in_loop=False, may_return=False):
            between = self.statements(self.rng.randint(0, 2))
        use = self.accumulate(self.pick(tiles[0].shape, True), tiles[0].at("{}"))
        self.lasting += tiles
        text, closing = "\n".join([*starts, "if True:"]), f"T.ptx_wait_group(1)\n{use}\nT.ptx_wait_group(0)"
        return [Node(text, between, reference=plain(text), closing=(closing, plain(closing)))]

    def multiple_buffering(self):
        slots, step, trips = self.rng.choice([2, 2, 3]), self.name("k"), self.rng.choice(["3", "4", "count", "x + 1"])
        shape, dtype = self.shape(), self.rng.choice(self.narrow_types)
        ring, allocation = self.tile_ring(slots, shape, dtype)
        whole = ", ".join(":" * len(shape))
        load = f"T.async_copy({self.input_corner(shape, dtype, ['STEP'])}, {ring}[STEP % {slots}, {whole}])"
        loop = block(
            f"for {step} in T.serial({trips}):",
            load.replace("STEP", f"({step} + {slots - 1})"),
            f"T.ptx_wait_group({slots - 1})",
            self.accumulate(self.pick(shape, True), f"{ring}[{step} % {slots}, {{}}]"),
        )
        first = [load.replace("STEP", str(ahead)) for ahead in range(slots - 1)]
        text = "\n".join([allocation, *first, loop, "T.ptx_wait_group(0)"])
        return [Node(text, reference=plain(text))]

    def copies_by_threads(self):
        dtype, width = self.rng.choice(list(ITEM_BYTES)), self.rng.choice([4, 8, 16])
        count, (rows,) = width // ITEM_BYTES[dtype], self.shape([1])
        source, tile = self.dense_input((rows, 2 * count), dtype), self.new((rows, 2 * count), False, "shared", dtype)
        row, test = (
            self.rng.choice(["i", f"{rows - 1} - i", f"(i + x) % {rows}"]),
            self.rng.choice(["True", "i % 3 != j"]),
        )
        places = f'T.access_ptr({tile}[i, j * {count}], "w"), T.access_ptr({source}[{row}, j * {count}], "r")'
        header = f"for i, j in T.Parallel({rows}, 2):"
        text = block(header, f"T.ptx_cp_async({places}, {count}, {test})")
        value = f'T.if_then_else({test}, {source}[{row}, j * {count} + e], T.cast(0, "{dtype}"))'
        reference = block(header, block(f"for e in T.serial({count}):", f"{tile}[i, j * {count} + e] = {value}"))
        return [Node(f"{text}\nT.ptx_commit_group()\nT.ptx_wait_group(0)", reference=reference)]

    def product_in_flight(self):
        sums = self.new((self.m, self.n), True, "fragment", self.sum_type)
        (a, first), (b, second) = (self.loaded((extent, self.k), self.operand_type) for extent in sums.shape)
        self.lasting.remove(sums)
        with self.inside(in_loop=False, may_return=False, passing=[]):
            between = self.statements(self.rng.randint(0, 2))
        self.lasting.append(sums)
        text = f"T.wgmma_gemm({a}, {b}, {sums}, transpose_B=True)\nif True:"
        return [first, second, Node(text, between, reference=plain(text), closing=("T.wait_wgmma(0)", "pass"))]

    # ---- Teams.

    def hand_over(self, slots, slot, step, producers, consumers):
        """Lines that allocate; that the producer runs round its loads; and that the consumer runs round their use."""
        if self.chance(0.4):
            first, both = self.rng.choice([1, 3, 7]), producers + consumers
            full, free = f"{first} + {slot}, {both}", f"{first + slots} + {slot}, {both}"
            ending = f"if {step} + {slots} < TRIPS:"
            produce = block(f"if {step} >= {slots}:", f"T.sync_threads({free})"), f"T.named_barrier_arrive({full})"
            return [], produce, (f"T.sync_threads({full})", block(ending, f"T.named_barrier_arrive({free})"))
        full, free = self.name("full"), self.name("free")
        made = [f"{full} = T.alloc_barrier({[producers] * slots})", f"{free} = T.alloc_barrier({[consumers] * slots})"]
        produce = f"T.barrier_wait({free}[{slot}], ({step} // {slots} + 1) % 2)", f"T.barrier_arrive({full}[{slot}])"
        consume = f"T.barrier_wait({full}[{slot}], {step} // {slots} % 2)", f"T.barrier_arrive({free}[{slot}])"
        return made, produce, consume

    def loads_by_hand(self, copies, arrival):
        """A producer's lines for these (source, tile) pairs, up to its arrival."""
        barrier = re.fullmatch(r"T\.barrier_arrive\((.*)\)", arrival)
        way = self.rng.choice(["plain", "waited"] + ["bulk", "bulk", "landed"] * bool(barrier))
        if way == "bulk":
            return [*(f"T.tma_copy({source}, {tile}, barrier={barrier[1]})" for source, tile in copies), arrival]
        lines = [f"T.{'copy' if way == 'plain' else 'async_copy'}({source}, {tile})" for source, tile in copies]
        if way == "landed":
            return [*lines, f"T.cp_async_barrier_noinc({barrier[1]})"]
        return [*lines, "T.ptx_wait_group(0)" * (way == "waited"), arrival]

    def producer_and_consumer(self):
        if self.depth > 0 or self.threads % 32 != 0 or self.threads < 64:
            return []
        producers = self.rng.choice([size for size in (32, 64, 128, 128) if size < self.threads])
        consumers, slots, step = self.threads - producers, self.rng.choice([1, 2, 3]), self.name("k")
        start = self.rng.choice([0, producers])
        is_consumer = f"{start} <= T.get_thread_binding() < {start + consumers}"
        is_producer = f"T.get_thread_binding() {'<' if start else '>='} {producers if start else consumers}"
        trips, slot = self.rng.choice(["1", "4", "5", "count", "x + 2"]), f"{step} % {slots}"

        shapes = [(self.m, self.k), (self.n, self.k)] if self.chance(0.6) else [(self.m, self.n)]
        rings, allocations = zip(*(self.tile_ring(slots, shape, self.operand_type) for shape in shapes), strict=True)
        tiles = [f"{ring}[{slot}, :, :]" for ring in rings]
        sources = [self.input_corner(shape, self.operand_type, [step]) for shape in shapes]
        copies = list(zip(sources, tiles, strict=True))
        with self.inside(in_team=True, in_loop=False, threads=consumers, annotation_rate=0, lasting=[], passing=[]):
            sums = self.new((self.m, self.n), True, "fragment", self.sum_type)
            use = self.accumulate(sums, f"{rings[0]}[{slot}, {self.m - 1} - {{}}]")
            if len(rings) == 2:
                product = f"gemm({', '.join(tiles)}, {sums}, transpose_B=True)"
                use = self.rng.choice([f"T.{product}", f"T.wgmma_{product}\nT.wait_wgmma(0)"])
            rest = self.statements(self.rng.randint(0, 2)) + self.store(sums)

        barriers, (acquire, arrival), (awaiting, release) = self.hand_over(slots, slot, step, producers, consumers)
        loop = f"for {step} in T.serial({trips}):"
        producer = block(f"if {is_producer}:", block(loop, acquire, *self.loads_by_hand(copies, arrival)))
        consumer = block(f"if {is_consumer}:", block(loop, awaiting, use, release.replace("TRIPS", trips)))
        text = "\n".join([*allocations, *barriers, "T.sync_threads()", producer, consumer, "    pass"])
        in_turn = block(loop, *(f"T.copy({source}, {tile})" for source, tile in copies), plain(use))
        reference = "\n".join([*allocations, in_turn, "if True:"])
        return [Node(text, rest, reference=reference, closing=("T.sync_threads()", "pass"))]

    # ---- Vectors.

    def vector_value(self, dtype, lanes, load, depth=2):
        """An expression, and a function that spells one of its lanes. `load` gives such a pair for a new operand."""
        way = self.rng.choice(["load", "constant", "choice", "product", "shuffle", "cast", "lane"]) if depth else "load"
        if way == "load":
            return load()
        if way == "constant":
            scalar = f'T.cast({self.rng.choice(["2", "x % 3", "i % 3 - 1"])}, "{dtype}")'
            return f"T.Broadcast({scalar}, {lanes})", lambda _: scalar
        (a, of_a), (b, of_b) = (self.vector_value(dtype, lanes, load, depth - 1) for _ in range(2))
        in_pairs = lanes == 2 and "float" in dtype and self.chance(0.6)
        if way == "choice":
            name = self.rng.choice(["min", "max"])
            return f"T.{name}{'2' * in_pairs}({a}, -{b})", lambda lane: f"T.{name}({of_a(lane)}, -{of_b(lane)})"
        if way == "product":
            clamped = f'T.max(T.min({{}}, T.cast(3, "{dtype}")), T.cast(-3, "{dtype}"))'.format
            whole = f"T.fma2({a}, {b}, {a})" if in_pairs else f"{a} * {b} + {a}"
            return clamped(whole), lambda lane: clamped(f"{of_a(lane)} * {of_b(lane)} + {of_a(lane)}")
        if way == "shuffle":
            order = self.rng.choices(range(2 * lanes), k=lanes)
            return f"T.Shuffle([{a}, {b}], {order})", lambda lane: (of_a, of_b)[order[lane] // lanes](
                order[lane] % lanes
            )
        if way == "cast":
            other = self.rng.choice(VECTOR_TYPES)
            return f'T.cast(T.cast({a}, "{other}x{lanes}"), "{dtype}x{lanes}")', of_a
        chosen = self.rng.randrange(lanes)
        return f"T.Broadcast(T.extract_lane({a}, {chosen}), {lanes})", lambda _: of_a(chosen)

    def vectors(self):
        shape, dtype = self.shape([2]), self.rng.choice(VECTOR_TYPES)
        widths = [lanes for lanes in (2, 2, 4, 8) if shape[1] % lanes == 0]
        if not widths:
            return []
        lanes, target = self.rng.choice(widths), self.pick(shape, False, dtype=dtype)
        runs, bits = shape[1] // lanes, lanes * 8 * ITEM_BYTES.get(dtype, 2 if dtype == "bfloat16" else 4)

        def load():
            if self.chance(0.3):
                tensor, shift = (
                    self.tensor("In", [self.ragged(extent) for extent in shape], dtype),
                    self.rng.choice("0x"),
                )
                return f"{tensor}[i, T.Ramp(p * {lanes} + {shift}, 1, {lanes})]", (
                    lambda lane: f"{tensor}[i, p * {lanes} + {shift} + {lane}]"
                )
            tile = self.pick(shape, False, dtype=dtype, besides=[target])
            start, stride = self.rng.choice(
                [(f"p * {lanes}", 1)] * 2 + [("p", runs), (f"({runs - 1} - p) * {lanes}", 1)]
            )
            whole = tile.at("i", f"T.Ramp({start}, {stride}, {lanes})")
            if stride == 1 and 32 <= bits <= 128 and tile.scope == "shared" and self.chance(0.4):
                whole = f'T.reinterpret(T.lds{bits}({tile.at("i", start)}), "{dtype}x{lanes}")'
            return whole, lambda lane: tile.at("i", f"{start} + {lane * stride}")

        value, of_value = self.vector_value(dtype, lanes, load)
        lines, place = [], self.rng.choice([f"T.Ramp(p * {lanes}, 1, {lanes})", f"p * {lanes} : p * {lanes} + {lanes}"])
        if self.chance(0.3):
            lines = [f'{(held := self.name("held"))} = T.alloc_var("{dtype}x{lanes}")', f"{held} = {value}"]
            value = held
        header = f"for i, p in T.Parallel({shape[0]}, {runs}):"
        stores = [f"{target.at('i', f'p * {lanes} + {lane}')} = {of_value(lane)}" for lane in range(lanes)]
        return [Node(block(header, *lines, f"{target.at('i', place)} = {value}"), reference=block(header, *stores))]

    # ---- Returns.

    def block_returns(self):
        if self.in_team or not self.may_return:
            return []
        condition = f"({self.condition()}) and (x + y) % 2 == {self.rng.randrange(2)}"
        header = f"if {condition}:"
        return [Node(block(header, "T.thread_return()"), reference=block(header, "alive = 0"), returns=True)]

    def threads_return(self):
        """It must be a kernel's last statement. The threads that are left go on through shared memory."""
        count = self.threads
        line, out = (
            self.new((count,), False, "shared", "int32"),
            self.tensor("Out", [*self.grid[::-1], 3, count], "int32"),
        )
        own, reference = ["t = T.get_thread_binding()"], [f'on = T.alloc_shared(({count},), "int32")', "T.fill(on, 1)"]
        reference.append(f'got = T.alloc_shared(({count},), "int32")')
        for turn in range(3):
            test = self.rng.choice(
                [f"t % 5 == {turn}", f"t >= {count - count // 4 * turn - 1}", f"{line}[t] > 2", "x == 1"]
            )
            value = narrowed(f"{line}[(t + {self.rng.choice([1, 33])}) % {count}] + t")
            stores = [f"{out}[y, x, {turn}, t] = {line}[t]"]
            own += [block(f"if {test}:", "T.thread_return()"), "T.sync_threads()" * self.chance(0.5)]
            own += [f"{line}[t] = {value}", *stores]
            for lines in ([block(f"if {test}:", "on[t] = 0")], [f"got[t] = {value}"], [f"{line}[t] = got[t]", *stores]):
                reference.append(block(f"for t in T.Parallel({count}):", block("if on[t] == 1:", *lines)))
        return [Node("\n".join(filter(None, own)), reference="\n".join(reference))]
