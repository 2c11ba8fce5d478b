"""Random Python round a kernel's values: names, containers, helpers and logic. Tegula must agree with the same text run
as plain Python for each block, or refuse it with `tegula.Error`."""

import random
import re
import textwrap
import traceback
import types

import numpy as np
from compare import QUICK_TO_COMPILE, trace
from program import Node, render, smaller_bodies

import tegula

BLOCKS, INPUTS, OUTPUTS = 16, 6, 4
PIECES = 24  # Of one seed. They share a compile, which costs far more than tracing.
X = np.random.default_rng(0).integers(-2, 5, (BLOCKS, INPUTS), "int32")

# What a piece may use. Plain Python takes a variable for its value and a macro for a function.
START = {
    "a": "a = 3",
    "b": "b = X[block, 0]",
    "c": "c = 0",
    "u": 'u = T.alloc_var("int32", init=1)',
    "v": 'v = T.alloc_var("int32", init=X[block, 1])',
    "items": "items = [2, X[block, 2], 5]",
    "cells": 'cells = [T.alloc_var("int32", init=k) for k in (4, 7)]',
    "table": 'table = {"p": 1, "q": X[block, 3]}',
    "box": 'box = Box(p=2, q=X[block, 4], cell=T.alloc_var("int32", init=6))',
    "seen": "seen = set()",
    "stream": "stream = itertools.count(1)",
}
PRELUDE = """
import copy
import functools
import itertools
import operator


class Box:
    def __init__(self, **members):
        vars(self).update(members)

    def bump(self, amount):
        self.p = self.p + amount
        return self.p

    @property
    def both(self):
        return self.p + self.q


def mix(first, second=2, *others, **named):
    return first * 2 - second + sum(others) + sum(named.values())


def put(container, key, value):
    container[key] = value


@T.macro
def larger(first, second):
    best = T.alloc_var("int32", init=first + 0)
    if second > best:
        best = second + 0
    return best
"""
PLAIN_T = types.SimpleNamespace(
    alloc_var=lambda _, init: init, macro=lambda function: function, serial=range, unroll=range
)
PLACES = ["a", "b", "c", "u", "v", "u", "v", "items[0]", "items[-1]", "cells[0]", "cells[1]", 'table["p"]', "box.p"]
PLACES += ["box.cell"]
# `{e}` is a number, `{t}` a test, `{p}` a place, and `{k}` a small constant.
NUMBERS = [
    *["({e} + {e})", "({e} - {e})", "({e} * {k})", "({e} // 2)", "({e} % 3)", "(-{e})", "abs({e})"],
    *["({e} or {e})", "({e} and {e})", "({e} and {e} or {e})", "({e} if {t} else {e})", "(0 + ({t}))"],
    *["mix({e})", "mix({e}, {e}, {e}, z={e})", "mix(*items[:2])", "mix(1, **table)", "larger({e}, {e})"],
    *["(lambda z: z + {e})({e})", "(lambda z={e}: z)()", "functools.partial(mix, {e})({e})", "divmod({e}, 3)[1]"],
    *["sum(z * {e} % 5 for z in items)", "sum([z for z in cells])", "sum(table.values())", "len(items)", "len(seen)"],
    *["sum(z for z in (1, 2, 3) if {t})", "functools.reduce(operator.add, [{e}, {e}])", "[{e}, {e}][{t}]"],
    *["({e}, {e})[1]", "table.get({e}, {e})", "{0: 5, 1: {e}}.get({e}, 9)", "max({e}, {e})", "box.both"],
    *["next(stream)", "box.bump({k})", "(c := {e} % 7)", "(u := {e} % 7)", "items[{e} % 2]", "helper({e})"],
    *[
        "items[:2][0]",
        "(items + items)[1]",
        "(items * 2)[-1]",
        "copy.copy(items)[0]",
        "dict(table)['p']",
        "[*items][0]",
    ],
    *["{**table}['q']", "next(iter(items))", "next(zip(stream, items))[0]", "sum(itertools.islice(stream, 2))"],
    *["operator.getitem(items, 0)", "sum(itertools.chain(items, cells))", "list(zip(*[items, items]))[0][1]"],
    *["list(map(mix, items))[0]", "items.copy().pop()", "(table | {'z': 1})['p']"],
]
TESTS = [
    *["{e} > {e}", "{e} == {e}", "{e} % 2 == 0", "{e} < {e} <= {e}", "({t} and {t})", "({t} or {t})", "(not {t})"],
    *[
        "(not {e})",
        "{e} in (0, 2, {e})",
        "{e} not in items",
        "{e} in seen",
        "{e} in range(3)",
        "table.get({k}) is None",
    ],
    *[
        "items[:1] == [2]",
        "any([{t}, {t}])",
        "all(z > 0 for z in items)",
        "({e}, {e}) == ({e}, 1)",
        "X[block, 5] > 1",
        "block % 2 == 0",
    ],
]
STATEMENTS = [
    *["{p} = {e} % 11"] * 6,
    *["{p} += {e} % 5"] * 3,
    *["{p}, {p} = {e} % 11, {e} % 11", "{p} = {p} = {e} % 11", "a, b = b, a", "u, v = v, u", "a, *_, c = items"],
    *["cells[0], cells[1] = cells[1], cells[0]", "items.append({e} % 11)", "items.reverse()", "items = items[::-1]"],
    *["items = [z + {e} % 3 for z in items]", "items = [u, v, {e} % 11]", "items.insert(0, items.pop())"],
    *["put(items, 0, {e} % 11)", "put(cells, 1, {e} % 11)", 'put(table, "r", {e} % 11)', "table.update(q={e} % 11)"],
    *['table.setdefault("s", {e} % 11)', "seen.add({k})", 'setattr(box, "q", {e} % 11)', "box.bump({e} % 3)"],
    *["items[:2] = {e} % 11, {e} % 11", "items += [{e} % 11]", "{t} and put(cells, 0, {e} % 11)", "next(stream)"],
    *["items.append(items.pop(0))", "items.extend(table.values())", "items[0] = items.pop()\nitems.append(1)"],
    *["del items[0]\nitems.append({e} % 11)", 'table["p"] = table.pop("p") + 1', "a, c = next(stream), next(stream)"],
    *["helper({e})", "helper = lambda z: z + {e} % 5", "helper = functools.partial(mix, {e} % 5)"],
]
LOOPS = [
    *["for {i} in range({k}):", "for {i} in range({e} % 3):", "for {i} in T.unroll(2):", "for {i} in (1, {e} % 5):"],
    *["for {i} in tuple(items):", "for _, {i} in enumerate(items[:2]):", "for {i}, _ in zip(stream, (0, 1)):"],
    *[
        "for {i} in list(table.values()):",
        "for {i} in reversed(range(2)):",
        "for {i} in (z + {e} % 3 for z in (0, 1)):",
    ],
    '{i} = T.alloc_var("int32", init=0)\nwhile {i} < 3 and {t}:\n    {i} += 1',
    "{i} = 0\nwhile {i} < 2:\n    {i} += 1",
]


class Writer:
    def __init__(self, rng):
        self.rng, self.serial = rng, 0
        self.locals = []  # Loop variables and parameters.
        # A piece keeps to a few constructs, or some refusal would end nearly all of them.
        self.numbers, self.tests, self.simple, self.places = (
            rng.sample(pool, size) for pool, size in [(NUMBERS, 5), (TESTS, 4), (STATEMENTS, 7), (PLACES, 5)]
        )

    def fill(self, template, depth=2, **names):
        rng = self.rng

        def part(match):
            if match[1] == "e" and (depth == 0 or rng.random() < 0.45):
                return rng.choice([*self.places, *self.locals, str(rng.randint(0, 3)), f"X[block, {rng.randrange(6)}]"])
            if match[1] in "et":
                return self.fill(
                    rng.choice(self.numbers if match[1] == "e" else self.tests if depth else TESTS[:3]),
                    max(depth - 1, 0),
                )
            return {"p": rng.choice(self.places), "k": str(rng.randint(1, 3)), **names}[match[1]]

        return re.sub(r"{(\w)}", part, template)

    def shown(self, value="{e}", depth=2):
        cell = f"Out[PIECE, block, {self.rng.randrange(OUTPUTS)}]"
        return Node(self.fill(f"shown = {value}\n{cell} = ({cell} * 7 + shown) % 1009", depth))

    def function(self):
        """A new `helper`, which reads and perhaps rebinds the names around it."""
        head = self.rng.choice(["", "@T.macro\n"]) + self.fill(
            self.rng.choice(["def helper(w):", "def helper(w, y={e}):"])
        )
        head += "\n    nonlocal a, b, c, u, v, items"
        self.locals.append("w")
        body = self.statements(self.rng.randint(0, 2), 1)
        body += [Node(self.fill("if {t}:\n    return {e} % 11"))] * (self.rng.random() < 0.2)
        result = self.fill("    return {e} % 11")
        self.locals.pop()
        return [Node(head, body, closing=(result, result))]

    def loop(self, depth):
        self.serial += 1
        name = self.rng.choice([f"i{self.serial}"] * 4 + ["a", "c"])
        template = self.rng.choice(LOOPS)
        name = f"i{self.serial}" if "while" in template else name
        header = self.fill(template, 1, i=name)
        self.locals.append(name)
        nodes = [Node(header, self.statements(self.rng.randint(1, 3), depth - 1, True), f"{name} = 1")]
        self.locals.pop()
        return nodes + [Node("else:", self.statements(1, 0))] * (self.rng.random() < 0.08)

    def statements(self, count, depth, in_loop=False):
        nodes = []
        for kind in self.rng.choices(range(6), [5, 3, 2 * depth, 2 * depth, in_loop, depth == 2], k=count):
            if kind < 2:
                nodes.append(self.shown() if kind else Node(self.fill(self.rng.choice(self.simple))))
            elif kind == 2:
                headers = [
                    self.fill(self.rng.choice(["if {t}:", "if {t}:", "if {e}:"])),
                    self.fill("elif {t}:"),
                    "else:",
                ]
                for header in self.rng.choice([headers[:1], headers[:1], headers[::2], headers]):
                    nodes.append(Node(header, self.statements(self.rng.randint(1, 2), depth - 1, in_loop)))
            elif kind == 4:
                nodes.append(Node(self.fill("if {t}:\n    " + self.rng.choice(["break", "continue"]))))
            else:
                nodes += self.loop(depth) if kind == 3 else self.function()
        return nodes

    def change_then_read(self):
        """One object changes under run-time control, and is read there or afterwards."""
        name = self.rng.choice(["items", "items", "items", "table", "cells", "box", "stream", "seen"])
        reads = [one for one in [*NUMBERS, *PLACES, *(f"(0 + ({test}))" for test in TESTS)] if name in one]
        changes = [one for one in STATEMENTS if name in one] + [f"{one} = 8" for one in PLACES if name in one]
        self.places = ["a", "b"]

        def some(count):
            change = lambda: Node(self.fill(self.rng.choice(changes), 0))  # noqa: E731
            return [self.rng.choice([change, lambda: self.shown(self.rng.choice(reads), 0)])() for _ in range(count)]

        header = self.rng.choice(["if X[block, 5] > 1:", "for _ in range(block % 3):", "for _ in range(2):"])
        body = [*some(self.rng.randint(0, 1)), Node(self.fill(self.rng.choice(changes), 0))]
        return [Node(header, body), *some(self.rng.randint(0, 1)), self.shown(self.rng.choice(reads), 0)]

    def piece(self):
        if self.rng.random() < 0.5:
            return self.change_then_read()
        body = self.statements(self.rng.randint(2, 4), 2)
        return body + [self.shown(place) for place in self.rng.sample(self.places, 3)]


def text_of(piece, number):
    body = render(piece, for_reference=False)
    names = set(re.findall(r"\w+", body))
    start = [line for name, line in START.items() if name in names] + ["helper = mix"] * ("helper" in names)
    return "\n".join([*start, body or "pass"]).replace("PIECE", str(number))


def kernel_of(pieces):
    launches = (f"with T.Kernel({BLOCKS}, threads=1) as block:\n" + textwrap.indent(text_of(piece, number), "    ")
                for number, piece in enumerate(pieces))  # fmt: skip
    functions = "".join(
        f"\n\n@T.macro\ndef piece{number}(X, Out):\n{textwrap.indent(launch, '    ')}\n"
        for number, launch in enumerate(launches)
    )
    signature = f'X: T.Tensor({X.shape}, "int32"), Out: T.Tensor({(len(pieces), BLOCKS, OUTPUTS)}, "int32")'
    calls = "".join(f"    piece{number}(X, Out)\n" for number in range(len(pieces)))
    return f"import tegula.language as T\n{PRELUDE}{functions}\n\n@T.prim_func\ndef main({signature}):\n{calls}"


def in_plain_python(piece):
    """What the piece writes, or None if Python itself cannot run it or its numbers leave int32."""
    scope, out = {"T": PLAIN_T}, np.zeros((1, BLOCKS, OUTPUTS), object)
    try:
        exec(f"{PRELUDE}\ndef run(X, Out, block):\n{textwrap.indent(text_of(piece, 0), '    ')}", scope)
        for block in range(BLOCKS):
            scope["run"](X.astype(object), out, block)
    except (SyntaxError, NameError, LookupError, RecursionError, ValueError, TypeError, RuntimeError):
        return None
    return out[0].astype("int32")


def run(pieces, target):
    name, _, simulate = target.partition(",")
    flags = QUICK_TO_COMPILE if name == "cpu" else []
    out = np.zeros((len(pieces), BLOCKS, OUTPUTS), "int32")
    tegula.compile(trace(kernel_of(pieces)), target=name, simulate=bool(simulate), compile_flags=flags)(X, out)
    return out


def fate(piece, target=None):
    """One word, and what to say if it is a failure. Without a target, the piece is only traced."""
    expected = in_plain_python(piece)
    if expected is None:
        return "not Python", None
    try:
        found = run([piece], target)[0] if target else trace(kernel_of([piece]))
    except tegula.Error as error:
        is_clear = "kernel.py:" in str(error) and "internal error" not in str(error).lower()
        return ("refused", None) if is_clear else ("unclear", str(error))
    except Exception as error:
        return type(error).__name__, traceback.format_exc(-2)
    if target and len(wrong := np.argwhere(found != expected)):
        first = tuple(wrong[0].tolist())
        return "wrong", f"wrong values; at {first}, {found[first]} for {expected[first]}"
    return "agreed", None


def shrunk(piece, target, outcome, is_late):
    tried = 0
    while not is_late() and tried < len(candidates := list(smaller_bodies(piece))):
        if fate(candidates[tried], target if outcome == "wrong" else None)[0] == outcome:
            piece = candidates[tried]
        else:
            tried += 1
    return piece


def check_python(seed, target, is_late):
    """What became of each piece, and a description of the first failure."""
    rng = random.Random(seed)
    pieces = [Writer(rng).piece() for _ in range(PIECES)]
    fates = [fate(piece) for piece in pieces]
    taken = [index for index, (outcome, _) in enumerate(fates) if outcome == "agreed"]
    for index, found in zip(taken, run([pieces[index] for index in taken], target) if taken else [], strict=True):
        if (found != in_plain_python(pieces[index])).any():
            fates[index] = "wrong", "wrong values"
    outcomes = [outcome for outcome, _ in fates]
    for piece, (outcome, failure) in zip(pieces, fates, strict=True):
        if failure:
            piece = shrunk(piece, target, outcome, is_late)
            return outcomes, f"on {target}\n{fate(piece, target)[1] or failure}\n{text_of(piece, 0)}\n"
    return outcomes, None
