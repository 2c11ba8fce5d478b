"""Code that a range of threads runs by hand around shared memory, in branches and loops that they take separately.

Each statement means what it would if the threads ran in lockstep. The reference spells that out with parallel loops
over `u`, a thread's place in the range, and keeps in fragments which threads are active.
"""

from program import Node
from tiles import narrowed

LANES = 32
MOST_ROUNDS = 4


def indented(lines):
    return ["    " + line for line in lines]


class Lockstep:
    """Each step is a pair of lists of lines: the threads' own, and the reference's."""

    def __init__(self, generator):
        self.generator, self.rng = generator, generator.rng
        threads = generator.threads
        sizes = [
            size for size in (LANES, 2 * LANES, 4 * LANES, threads, self.rng.randint(1, threads)) if size <= threads
        ]
        self.size = self.rng.choice(sizes)
        self.first = self.rng.choice([0, (threads - self.size) // LANES * LANES])
        self.is_whole = self.size % LANES == 0
        # Warp operations need every lane, so with them no condition may part a warp.
        self.by_warps = self.is_whole and generator.chance(0.6)
        self.counters = ["x"]

    def tile(self, besides=()):
        return self.generator.pick((self.size,), False, ["shared"], besides=besides)

    def each(self, masks, *lines):
        test = " and ".join(f"{mask}[u] != 0" for mask in masks) or "True"
        return [f"for u in T.Parallel({self.size}):", f"    if {test}:", *indented(indented(lines))]

    def mask(self, masks, condition="True"):
        """A new fragment that is set where the masks and the condition hold, and the lines that make it."""
        name = self.generator.name("on")
        make = [f'{name} = T.alloc_fragment(({self.size},), "int32")', f"T.clear({name})"]
        return name, make + self.each(masks, f"if {condition}:", f"    {name}[u] = 1")

    def read(self, place="{u}"):
        """An element that a thread reads, with `{u}` for the thread's place."""
        counter, size = self.rng.choice(self.counters), self.size
        ways = ["{}", f"({{}} + 1) % {size}", f"{size - 1} - {{}}", "0", f"({{}} + 33 * {counter}) % {size}"]
        ways += ["{} ^ 5"] * 2 * self.is_whole
        return f'T.cast({self.tile()}[{self.rng.choice(ways).format(place)}], "int32")'

    def unit(self):
        return f"(u // {LANES})" if self.by_warps else "u"

    def condition(self):
        unit, counter = self.unit(), self.rng.choice(self.counters)
        data = f"{self.read(unit)} >= 0"
        return self.rng.choice(
            [f"({unit} + {counter}) % 3 != 1", f"{unit} % 2 == 0", f"{unit} < count + {counter}", data]
        )

    def store(self, masks, lines, value, reference):
        """`lines` and then a store of `value`, of which `reference` leaves each thread's in the variable `got`."""
        held, target = self.generator.name("held"), self.tile()
        place = self.rng.choice(["u", "u", f"{self.size - 1} - u"])
        return [*lines, f"{target}[{place}] = {narrowed(f'{value} + u')}"], [
            f'{held} = T.alloc_fragment(({self.size},), "int32")',
            *self.each(masks, *reference, f"{held}[u] = {narrowed('got + u')}"),
            *self.each(masks, f"{target}[{place}] = {held}[u]"),
        ]

    def move(self, masks, _):
        value = self.read().format(u="u")
        return self.store(masks, [], value, [f"got = {value}"])

    def exchange(self, masks, _):
        value, name = self.read(), self.generator.name("other")
        own = value.format(u="u")
        if self.generator.chance(0.5):
            step = self.rng.choice([1, 7, 16])
            partner = value.format(u=f"(u ^ {step})")
            return self.store(masks, [f"{name} = T.shfl_xor({own}, {step})"], name, [f"got = {partner}"])
        each_lane = value.format(u=f"(u // {LANES} * {LANES} + lane)")
        total = ['sums = T.alloc_var("int32")', f"for lane in T.serial({LANES}):", f"    sums += {each_lane}"]
        return self.store(masks, [f"{name} = T.warp_reduce_sum({own})"], name, [*total, "got = sums"])

    def count(self, masks, _):
        """An atomic that gives the old value of an element that only this thread adds to."""
        counts = self.generator.pick((self.size,), True, ["shared"], "int32")
        element, name = f"{counts}[(u + 1) % {self.size}]", self.generator.name("old")
        line = f"{name} = T.atomic_add({element}, 1, return_prev=True)"
        return self.store(masks, [line], name, [f"got = {element}", f"{element} = got + 1"])

    def branch(self, masks, loop):
        condition = self.condition()
        taken, reference = self.mask(masks, condition)
        other, make_other = self.mask(masks, f"{taken}[u] == 0")
        lines, inner = self.steps([*masks, taken], loop)
        lines, reference = [f"if {condition}:", *indented(lines)], reference + make_other + inner
        if self.generator.chance(0.3):
            more, inner = self.steps([*masks, other], loop)
            lines, reference = [*lines, "else:", *indented(more)], reference + inner
        return lines, reference

    def jump(self, masks, loop):
        condition, word = self.condition(), self.rng.choice(["break", "break", "continue"])
        taken, reference = self.mask(masks, condition)
        cleared = [f"{mask}[u] = 0" for mask in (loop if word == "break" else loop[1:])]
        return [f"if {condition}:", f"    {word}"], reference + self.each([taken], *cleared)

    def loop(self, masks, _):
        name, unit = self.generator.name("k"), self.unit()
        rounds = self.rng.choice(["2", "count", f"({unit} + x) % {MOST_ROUNDS}", f"T.min({unit} + 1, count)"])
        goes = f"{name} < {rounds}"
        if self.generator.chance(0.5):
            more = f" and {self.read(unit)} != 2" * self.generator.chance(0.3)
            step, goes = f"w{name}", goes + more
            header = [f'{step} = T.alloc_var("int32")', f"while {step} < {rounds}{more}:"]
            header += indented([f"{name} = {step}", f"{step} += 1"])
        elif self.generator.chance(0.5):
            end = f"count * {self.size} - {self.rng.choice([0, LANES if self.by_warps else 5])}"
            header = [f"for at{name} in T.serial(u, {end}, {self.size}):", f"    {name} = at{name} // {self.size}"]
            goes = f"u + {name} * {self.size} < {end}"
        else:
            header = [f"for {name} in T.serial({rounds}):"]
        alive, reference = self.mask(masks)
        running, start = self.mask([alive], goes)
        self.counters.append(name)
        lines, inner = self.steps([running], (alive, running), may_meet=not masks)
        self.counters.pop()
        start += self.each([], f"{alive}[u] = {running}[u]")
        return header + indented(lines), [
            *reference,
            f"for {name} in T.serial({MOST_ROUNDS}):",
            *indented(start + inner),
        ]

    def copy(self, *_):
        """A tile operation, which makes a team of the range."""
        source = self.tile()
        return 2 * [[f"T.copy({source}, {self.tile(besides=[source])})"]]

    def steps(self, masks, loop, may_meet=False):
        kinds = {self.move: 4, self.count: 0.7, self.exchange: 3 * self.by_warps, self.jump: 2 * bool(loop)}
        kinds |= {self.copy: self.is_whole and not masks}
        kinds |= {lambda *_: (["T.sync_warp()"], []): self.by_warps}
        kinds |= {lambda *_: (["T.sync_threads()"], []): 0.7 * (may_meet and self.is_whole)}
        if len(masks) + len(self.counters) < 4:
            kinds |= {self.branch: 1.5, self.loop: 1 if masks else 6}
        pairs = [
            draw(masks, loop) for draw in self.rng.choices(list(kinds), list(kinds.values()), k=self.rng.randint(1, 3))
        ]
        pairs.insert(self.rng.randint(0, len(pairs)), self.move(masks, loop))
        return [line for lines, _ in pairs for line in lines], [line for _, lines in pairs for line in lines]

    def statement(self):
        lines, reference = self.steps([], None)
        header = f"if u >= 0 and u < {self.size}:"
        if self.size == 4 * LANES and self.first % self.size == 0 and self.generator.chance(0.7):
            header = f"with T.ws({self.first // self.size}):"
        text = [f"u = T.get_thread_binding() - {self.first}", header, *indented(lines)]
        return Node("\n".join(text), reference="\n".join(reference))
