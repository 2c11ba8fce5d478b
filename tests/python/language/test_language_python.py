"""Python's own state, containers and operators, where they meet run-time values."""

import runpy
import textwrap

import numpy as np
import pytest

import tegula

PROGRAM = """\
import types
import tegula.language as T
n, count = T.dynamic("n"), 0
shared = types.SimpleNamespace(items=[1, 2])
@T.macro
def add_ten(v: T.Ref):
    v += 10
    return 1
@T.macro
def tick():
    global count
    count += 1
@T.macro
def turn(holder):
    assert holder.items[0]
    holder.items.reverse()
@T.prim_func
def main(X: T.Tensor(n, "int32"), mode: T.int32, Y: T.Tensor(64, "int32")):
    scale, block = {1: 5}.get(mode, 0), {16: 8}.get(n, 4)
    assert n not in {16, 32}
    with T.Kernel(1, threads=1):
        table, pair, own, out = {"a": 1}, [1, 2], types.SimpleNamespace(a=1), []
"""


def traced(folder, body):
    (folder / "program.py").write_text(PROGRAM + textwrap.indent(body, " " * 8))
    return runpy.run_path(str(folder / "program.py"))


BUMP = "k = 0\n@T.macro\ndef bump():\n  nonlocal k\n  k += 1\n"
SUPPRESS = "from contextlib import suppress\n"
CURSOR = """class Cursor:
  at = 0
  def __getitem__(self, offset):
    return self.at + offset
  def __iadd__(self, step):
    self.at += step
    return self
cursor = Cursor()
"""
LAZY = """def sums():
  if "b" not in table:
    table["b"] = T.alloc_shared(1, "int32")
    T.clear(table["b"])
  return table["b"]
"""
COUNTER = "import collections\nc = collections.Counter()\n"
CHANGED, CARRIED = "a run-time loop or branch changes at", "cannot carry"
REBINDS, LOST = "and then rebinds it", "the name `v`, and does not store"
# The body of a kernel, the line of it that is refused, and words of the message.
MISTAKES = [
    ("for i in range(3):\n  Y[i] = pair[0]\n  pair[0], pair[-1] = pair[1], pair[0]", 3, CARRIED),
    ("for i in range(3):\n  a, b = pair\n  pair[:] = b, a", 3, CARRIED),
    ("for i in range(3):\n  table['a'] += 4\n  Y[i] = table['a']", 2, CARRIED),
    ("for i in range(3):\n  Y[i] = own.a\n  if X[i]:\n    own.a = 2", 4, CARRIED),
    ("for i in range(2):\n  Y[i] = pair.pop()", 2, CARRIED),
    ("for i in range(3):\n  turn(shared)", -6, CARRIED),
    ("if X[0]:\n  table['a'] = 5\nY[0] = table['a']", 3, CHANGED),
    ("if X[0]:\n  pair.insert(0, pair.pop())\nY[0] = pair[-1]", 3, CHANGED),
    *(
        (f"if X[0]:\n  pair[1] = 5\nY[0] = {read}", 3, CHANGED)
        for read in ["pair.pop()", "pair.reverse() or pair[0]", "pair[:2][1]", "(pair * 2)[1]", "pair == [1, 2]"]
    ),
    ("import copy\nif X[0]:\n  pair[1] = 5\nY[0] = copy.copy(pair)[1]", 4, CHANGED),
    ("if X[0]:\n  pair[1] = 5\nY[0] = list(zip(*[pair]))[1][0]", 3, CHANGED),
    ("if X[0]:\n  table['a'] = 5\nY[0] = {**table}['a']", 3, CHANGED),
    ("if X[0]:\n  table['a'] = 5\nY[0] = (lambda a: a)(**table)", 3, CHANGED),
    ("seen = set()\nif X[0]:\n  seen.add(3)\nY[0] = X[1] in seen", 4, CHANGED),
    ("for i in range(3):\n  Y[i] = table.get(X[i], 0)\n  table[2] = 5", 3, CARRIED),
    ("for i in range(3):\n  if X[i]:\n    Y[i] = len(table)\n  table['b'] = 5", 4, CARRIED),
    ("Y[0] = X[0] and pair.pop()\nY[1] = len(pair)", 2, CHANGED),
    ("Y[0] = T.if_then_else(X[0] > 0, pair.pop(), 0)\nY[1] = len(pair)", 2, CHANGED),
    ("rest = iter(pair)\nfor i in range(2):\n  for a, _ in zip(rest, [0]):\n    Y[i] = a", 3, CARRIED),
    ("rest = iter(pair)\nboth = enumerate(rest)\nif X[0]:\n  next(both)\nY[0] = next(rest)", 5, CHANGED),
    ("if X[0]:\n  table.update(a=5)\nelse:\n  Y[0] = table.get('a')", 4, CHANGED),
    ("if X[0]:\n  own.a = 5\nif X[1]:\n  own.a = 5\nY[0] = own.a", 5, CHANGED),
    ("for i in range(n):\n  own.a = 5\nY[0] = own.a", 3, CHANGED),
    ("for i in range(2):\n  if X[i]:\n    break\n  own.a = 5\nY[0] = own.a", 5, CHANGED),
    ("if X[0]:\n  pair.append(3)\nY[0] = sum(pair)", 3, CHANGED),
    ("for i in range(2):\n  pair.append(3)\nfor x in pair:\n  Y[0] += x", 3, CHANGED),
    (BUMP + "if X[0]:\n  bump()\nY[0] = k", 8, CHANGED),
    ("for i in range(2):\n  tick()\nY[0] = count", 3, CHANGED),
    ("if X[0]:\n  table['b'] = 5\nY[0] = table.get('b', 0)", 3, CHANGED),
    ("if X[0]:\n  del table['a']\nY[0] = len(table)", 3, CHANGED),
    ("alias = pair\nif X[0]:\n  alias += [3]\nY[0] = pair[-1]", 4, CHANGED),
    ("seen = set()\nif X[0]:\n  seen.add(1)\nY[0] = 1 in seen", 4, CHANGED),
    ("own.b = None\nif X[0]:\n  own.b = 5\nY[0] = own.b or 0", 4, CHANGED),
    ("for i in range(3):\n  table['b'] = table.get('b', 0) + 1\nY[0] = table['b']", 2, CARRIED),
    ("for i in range(3):\n  Y[i] = len(out)\n  out.append(1)", 3, CARRIED),
    ("steps = iter(pair)\nfor i in range(2):\n  Y[i] = next(steps)", 3, CARRIED),
    ("import numpy\nat = numpy.zeros(1, int)\nfor i in range(2):\n  Y[at[0]] = 1\n  at[0] += 1", 5, CARRIED),
    ("def take(of):\n  of.a += 2\n  return of.a\nfor i in range(2):\n  Y[i] = take(own)", 2, CARRIED),
    ("def fetch():\n  return own.a\nif X[0]:\n  own.a = 5\nY[0] = fetch()", 2, CHANGED),
    ("own.b = None\nfor i in range(3):\n  if own.b is not None:\n    Y[i] = own.b\n  own.b = X[i]", 5, CARRIED),
    ("total = 0\nfor i in range(3):\n  total = total + X[i]\n  Y[i] = total", 3, REBINDS),
    ("at = mode\nfor i in range(3):\n  Y[at] = 1\n  at += 2", 4, REBINDS),
    ("last = None\nfor i in range(3):\n  Y[i] = 0 if last is None else last\n  last = X[i]", 4, REBINDS),
    ("old, new = X, Y\nfor i in range(3):\n  new[0] = old[0]\n  old, new = new, old", 4, REBINDS),
    ("best = X[0]\nfor i in range(3):\n  if X[i] > best:\n    best = X[i]\n    Y[0] = best", 4, REBINDS),
    ("at = X[0]\nwhile Y[at] > 0:\n  Y[0] = 0\n  at += 1", 4, REBINDS),
    ("at = 0\nplace = lambda: at\nfor i in range(3):\n  Y[place()] = 1\n  at += 1", 5, REBINDS),
    ("def add(v, x):\n  v += x\nadd(T.alloc_var('int32'), X[0])", 2, LOST),
    ("def add(v):\n  for x in pair:\n    v = v + x\nadd(Y[0])", 3, LOST),
    ("def add(v):\n  v += 1\n  v *= 2\n  return v\nadd(Y[0])", 2, LOST),
    ("@T.macro\ndef add(v):\n  v += 1\nadd(Y[0])", 3, LOST),
    ("def add(items):\n  for v in items:\n    v += 1\nadd([T.alloc_var('int32')])", 3, LOST),
    ("def add(v):\n  v += 1\nlist(map(add, [Y[0]]))", 2, LOST),
    ("for i in range(3):\n  out.append(i)\n  Y[i] = out[0]", 2, CARRIED),
    ("for i in range(3):\n  table.setdefault('b', []).append(1)\nY[0] = len([*table['b']])", 3, CHANGED),
    ("import collections\nc = collections.Counter()\nfor i in range(3):\n  c[0] += 1\nY[0] = c[0]", 5, CHANGED),
    ("import heapq\nfor i in range(2):\n  Y[i] = heapq.heappop(pair)", 3, CARRIED),
    ("if X[0]:\n  setattr(own, 'b', 5)\nY[0] = getattr(own, 'b', 0)", 3, CHANGED),
    (CURSOR + "for i in range(2):\n  Y[i] = cursor[0]\n  cursor += 2", 6, CARRIED),
    ("last = X[0]\nfor i in range(3):\n  Y[i] = last\n  if X[i]:\n    last = X[i]\n    Y[9] = last", 5, REBINDS),
    ("at = X[0]\nfor i in range(3):\n  Y[i] = at\n  for j in range(2):\n    at = X[j]\n    Y[at] = 1", 5, REBINDS),
    ("source = X\nfor i in range(3):\n  Y[i] = source[0]\n  if X[i]:\n    source = Y\n    source[0] = 1", 5, REBINDS),
    *(
        (
            f"v = X[0]\nfor i in {loop}:\n  x = X[i]\n  if {test}:\n    Y[i] = v\n  else:\n    v = x\n    Y[i] = v",
            7,
            REBINDS,
        )
        for loop, test in [
            ("range(3)", "i > 0"),
            ("range(3)", "x"),
            ("range(3)", "X[i]"),
            ("range(2, -1, -1)", "i < 2"),
        ]
    ),
    ("seen = set()\nfor i in range(3):\n  if 1 not in seen:\n    seen.add(1)\n    Y[0] = 0", 4, CARRIED),
    ("for i in range(3):\n  if not table.get('b'):\n    table['b'] = True\n    Y[0] = 0", 3, CARRIED),
    ("for i in range(3):\n  if not hasattr(own, 'b'):\n    own.b = True\n    Y[0] = 0", 3, CARRIED),
    ("own.b = None\nfor i in range(3):\n  Y[i] = 0 if own.b is None else 1\n  own.b = 1", 4, CARRIED),
    ("for i in range(3):\n  if 'b' not in table:\n    Y[0] = 0\n    table['b'] = 'seen'", 4, CARRIED),
    ("own.b = None\nfor i in range(3):\n  if own.b is None:\n    own.b = 1\n    Y[0] = 0\n  Y[0] += own.b", 4, CARRIED),
    (LAZY + "for i in range(3):\n  sums()[0] += X[i]", 3, CARRIED),
    ("if X[0]:\n  table.setdefault('b', 5)\nY[0] = table.get('b', 0)", 3, CHANGED),
    ("if X[0]:\n  table.setdefault('b', 5)\nY[0] = table.setdefault('b', 7)", 3, CHANGED),
    ("v = T.alloc_var('int32')\nheld = {v}\nv = 1\nY[0] = sum(held)", 4, "a set cannot keep"),
    (COUNTER + "for i in range(3):\n  Y[c[0]] = 1\n  c.update([0])", 5, CARRIED),
    (COUNTER + "for i in range(3):\n  c.subtract([0])\nY[0] = c[0]", 5, CHANGED),
    ("class Own(list): pass\nc = Own([1, 2])\nfor i in range(2):\n  Y[i] = c.pop()", 4, CARRIED),
    ("import operator\nif X[0]:\n  operator.setitem(pair, 0, 5)\nY[0] = pair[0]", 4, CHANGED),
    ("seen = own.a = {1}\nif X[0]:\n  own.a -= {1}\nY[0] = 1 in seen", 4, CHANGED),
    (COUNTER + "if X[0]:\n  c.update([0])\nY[0] = c[0]", 5, CHANGED),
    *(
        (f"x = X[0]\nY[0] = 1 if {test} else 0", 2, "a set cannot compare")
        for test in ["{x} & {1, 2}", "{x} <= {1, 2}", "{1, 2}.isdisjoint({x})", "len({x, 1}) == 1"]
    ),
    ("match 1, X[0] > 1:\n  case 1, True:\n    Y[0] = 1", 1, "`match` cannot choose"),
    ("try:\n  Y[0] = pair[X[0]]\nexcept Exception:\n  Y[0] = 0", 2, "Python needs a number"),
    (SUPPRESS + "with suppress(Exception):\n  Y[0] = pair[X[0]]", 3, "Python needs a number"),
    (SUPPRESS + "def put():\n  with suppress(Exception):\n    Y[0] = pair[X[0]]\nput()", 4, "Python needs a number"),
    ("if X == 1:\n  Y[0] = 1", 1, "`X` cannot be compared with a number"),
]


@pytest.mark.parametrize(("body", "line", "words"), MISTAKES)
def test_what_one_trace_cannot_express_is_refused(body, line, words, tmp_path):
    with pytest.raises(tegula.Error, match=f"program.py:{PROGRAM.count(chr(10)) + line}: .*{words}"):
        traced(tmp_path, body)


@pytest.mark.parametrize("body", ["Y[0] = {1: 5}[X[0]]", "Y[0] = {1: 5}.pop(X[0], 0)"])
def test_a_run_time_key_that_a_dict_cannot_find_is_refused(body, tmp_path):
    with pytest.raises(tegula.Error, match=r"use \.get"):
        traced(tmp_path, body)


def results(folder, body):
    """The values in `out` after a run with X = [0, 3, 2] and mode = 1."""
    names = traced(folder, body + "\nfor place, value in enumerate(out):\n  Y[place] = value\nshared.size = len(out)")
    y = tegula.compile(names["main"], -1, target="cpu")(np.array([0, 3, 2], "int32"), 1)
    return y[: names["shared"].size].tolist()


def test_python_state_that_has_one_value_is_left_alone(tmp_path):
    body = f"""{BUMP}
total, cache = T.alloc_var("int32"), {{}}
for i in range(n):
  tick()  # Counts that the kernel does not read.
  bump()
  pair[0] = X[i]  # Assigned before each use.
  fresh = [pair[0], 1]
  fresh[0], fresh[1] = fresh[1], fresh[0]
  old, own.a = own.a, 10  # Put back.
  if "unit" not in cache:
    cache["unit"] = 100
  total += fresh[1] * own.a + cache["unit"]
  own.a = old
for i in range(2):
  table["a"] = 7
k = 4
match own:
  case types.SimpleNamespace():
    out += [+total, own.a, table["a"], cache["unit"], pair[1], k]"""
    assert results(tmp_path, body) == [350, 1, 7, 100, 2, 4]


def test_a_variable_is_read_where_it_is_named(tmp_path):
    body = """
v = T.alloc_var("int32")
for _ in [0, 1, 2]:
  v += 1
  out.append(v)
out.append(v + add_ten(v))
out.append(T.min(v, 99 + add_ten(v)))
out.append(v < 25 + add_ten(v) < 99)
out.extend((v, add_ten(v)))
v += add_ten(v)
out.append(+v)
v[0] = 0
sums = []
for start in [100, 200]:
  sums.append(T.alloc_var("int32", start))
for i in range(n):
  sums[1] += X[i]
last = T.alloc_var("int32")
out += sums
record = types.SimpleNamespace(a=last)
table.update(a=last)
last = 9
out += [record.a, table["a"]]"""
    assert results(tmp_path, body) == [1, 2, 3, 4, 13, 1, 33, 1, 44, 100, 205, 0, 0]


def test_membership_and_logic_give_what_python_would(tmp_path):
    expressions = """[
      x in {2, 3}, x not in frozenset([0, "a"]), x in (None, 2), 3 in [x, 7], (x, 1) in {(3, 1): 0, (2, 2): 0},
      {0: 5, 2: 6}.get(x, 9), x > 2 and x < 9 or x == 0, (x > 2) is True, (x > 2) is not False, x is True,
      3 in frozenset([x])]"""
    body = f"""
for x in [X[0], X[1], X[2]]:
  out += {expressions}
assert n in {{n: 1}} and {{n: 1}}[n] == 1 and mode not in {{n: 1}} and X != None and X == X and X != Y
out += [scale, block, n in {{3, 4}}]"""
    expected = [value for x in (0, 3, 2) for value in eval(expressions, {"x": x})]
    assert results(tmp_path, body) == [*expected, 5, 4, 1]


def test_a_program_may_ask_whether_a_value_is_known_or_a_name_exists(tmp_path):
    body = """
def known(x):
  try:
    return int(x)
  except Exception:
    return -1
def masked(x, mask=True):
  return x if mask is True else T.if_then_else(mask, x, 9)
try:
  T.no_such_thing()
except AttributeError:
  out += [known(X[0]), known(5), masked(X[1]), masked(X[1], X[0] > 0)]"""
    assert results(tmp_path, body) == [-1, 5, 3, 9]


def test_a_context_manager_may_end_the_exceptions_that_except_may(tmp_path):
    body = """import contextlib, tegula
with suppress(KeyError), contextlib.nullcontext(4) as given:
  out += [given]
  out += [table["b"]]
with suppress(Exception):
  out += [int(X[0])]
with suppress(tegula.Error):
  out += [pair[X[0]]]
out += [X[1]]"""
    assert results(tmp_path, SUPPRESS + body) == [4, 3]


def test_and_and_or_give_one_of_their_operands(tmp_path):
    expressions = "[x or 7, x and 8, x or x + 1 or 9, x and x + 1 and 9, 6 // (x or 1), x > 2 or x, (x or 0.5) * 2]"
    expected = [value for x in (0, 3, 2) for value in eval(expressions, {"x": x})]
    assert results(tmp_path, f"for x in [X[0], X[1], X[2]]:\n  out += {expressions}") == expected


def test_a_name_that_no_round_hands_on_may_be_rebound(tmp_path):
    body = """
total, base, scale, spare, unused = T.alloc_var("int32"), X[1], 2, 0, 0
for i in range(n):
  spare = X[i]  # Bound before it is read.
  spare = spare * scale
  scale, old = 100, scale  # Put back.
  scale = old
  unused += 1
  total += spare + sum([base for base in [1000]]) + source[0] + size
  step = i * 64
  if step + 64 <= 128 * mode:
    total += base
  else:
    base = X[i] * 50  # Only the other side reads the outer one, and no later round takes that.
    source = X[i] * 5  # That was a buffer.
    total += base + source
  for j in T.Parallel(1):
    size = X[j]
    Y[20] = size
out.append(total)"""
    assert results(tmp_path, "source, size = X, X[2]" + body) == [10 + 3000 + 6 + 6 + 110]


def test_what_keeps_an_argument_for_later_takes_its_value(tmp_path):
    body = """
import functools
class Holder:
  def __init__(self, value):
    self.value = value
v = T.alloc_var("int32", 1)
holder, doubled, read = Holder(v), functools.partial(lambda x: 2 * x, v), lambda x=v: x + 2
def fetch(*, x=v):
  return x + 3
bump = functools.partial(add_ten, v)
for i in range(n):
  bump()
  table.setdefault("b", 6)
out += [holder.value, doubled(), read(), fetch(), v, table.setdefault("b", 6)]"""
    assert results(tmp_path, body) == [1, 2, 3, 4, 31, 6]


def test_a_plain_function_stores_to_the_variables_that_it_reaches(tmp_path):
    body = """
class Running:
  def __init__(self):
    self.most, self.parts = T.alloc_var("int32"), [T.alloc_var("int32", 1), T.alloc_var("int32", 2)]
  def add(self, x, *, step=1):
    before = self.most
    self.most = T.max(self.most, x)
    self.parts[0], self.parts[1] = self.parts[1] + step, self.parts[0]
    return self.most - before
def count(x):
  nonlocal calls
  calls += x in {0, 2}
def square(x):
  x *= x
  return x
running, calls, gains = Running(), T.alloc_var("int32"), T.alloc_var("int32")
for i in range(n):
  gains += running.add(X[i])
  count(X[i])
out += [running.most, *running.parts, square(gains), gains, calls]"""
    assert results(tmp_path, body) == [3, 4, 2, 9, 3, 2]


def test_a_plain_function_may_keep_caches_and_fresh_state(tmp_path):
    body = """
def doubled(x):
  if x not in table:
    parts = []
    for _ in range(2):
      parts.append(x)
    table[x] = sum(parts)
  return table[x]
def reset():
  own.a = 4
total = T.alloc_var("int32")
for i in range(n):
  out.append(5)
  total += doubled(out[-1])
  own.a = 9
reset()
out.clear()
out += [total, doubled(5), own.a]"""
    assert results(tmp_path, body) == [30, 10, 4]


def test_a_count_that_the_kernel_never_reads_may_be_spelled_out(tmp_path):
    assert results(tmp_path, "seen = {'n': 0}\nfor i in range(3):\n  seen['n'] = seen['n'] + 1\nout.append(4)") == [4]


def test_long_chains_are_traced_up_to_a_stated_limit(tmp_path):
    cases = "".join(f"elif block == {k}:\n  out.append({k})\n" for k in reversed(range(400)))
    assert results(tmp_path, f"if block < 0:\n  pass\n{cases}out.append({' + '.join(['X[1]'] * 400)})") == [4, 1200]
    with pytest.raises(tegula.Error, match=r"program\.py:\d+: .* limit of 500 levels"):
        traced(tmp_path, "Y[0] = " + " + ".join(["X[1]"] * 600))
    with pytest.raises(tegula.Error, match="128"):
        traced(tmp_path, "if X[0]:\n  pass\n" + cases.replace("block", "X[0]"))


ADD = "@T.macro\ndef add(held, key, x):\n  held[key] += x\n"
CELLS = 'm = [T.alloc_var("int32", 1), T.alloc_var("int32", 2)]\n'


@pytest.mark.parametrize(
    "copying",
    [
        "old = (m[0], m[1])",
        "old = [+x for x in m]",
        "v = T.alloc_var('int32', 1)\nold = {0: v, 1: v + 1}\nv = 8",
        "v = T.alloc_var('int32', 1)\nold = []\nold += [v, v + 1]\nv = 8",
        "m[0], old = 9, (m[0], m[1])\nm[0] = 1",
    ],
)
def test_a_new_container_is_a_snapshot_of_variables(copying, tmp_path):
    body = f"{CELLS}{copying}\nfor i in range(n):\n  m[0] += X[i]\n  m[1] += 1\nout += [old[0], old[1], *m]"
    assert results(tmp_path, body) == [1, 2, 6, 5]


@pytest.mark.parametrize(
    "holding",
    [
        "held = {}\nheld.update({0: T.alloc_var('int32')})",
        "held = {}\nheld[0] = T.alloc_var('int32')",
        "held = []\nheld.append(T.alloc_var('int32'))",
        "held = []\nheld += [T.alloc_var('int32')]",
        "held = [T.alloc_var('int32')]\nheld = held + [T.alloc_var('int32')]",
        "held = (T.alloc_var('int32'),) * 2",
        "own = types.SimpleNamespace(a=[T.alloc_var('int32')])\nheld = own.a",
        "table.setdefault('b', []).append(T.alloc_var('int32'))\nheld = table.get('b')",
    ],
)
def test_an_existing_container_goes_on_holding_its_variables(holding, tmp_path):
    body = f"""{ADD}{holding}
before, alias = held[0], held
for i in range(n):
  add(alias, 0, X[i])
for x in held:
  pass
out += [before, held[0]]"""
    assert results(tmp_path, body) == [0, 5]


@pytest.mark.parametrize("shallow", ["list(m)", "[*m]", "m.copy()", "m[:1] + m[1:]", "[m[k] for k in range(2)]"])
def test_shallow_copies_loops_and_macros_reach_the_variables_of_a_list(shallow, tmp_path):
    body = f"""{ADD}{CELLS}same, named = {shallow}, dict(first=m[0])
for i in range(n):
  same[0] += X[i]
  named["first"] += 2
  for x in (m[0], m[1]):
    x += 1000
  add([m[0], m[1]], 1, 100)
  for x in m[1:]:
    x += 10
  for x in [*m]:
    x += 1
out += same + m"""
    assert results(tmp_path, body) == [3015, 3335] * 2


@pytest.mark.parametrize(
    "holding",
    [
        "own.a = T.alloc_var('int32')",
        "own = types.SimpleNamespace(a=T.alloc_var('int32'))",
        "own = type('Slots', (), {'__slots__': ['a']})()\nown.a = T.alloc_var('int32')",
        "import collections\nown = collections.namedtuple('Named', 'a')(T.alloc_var('int32'))",
    ],
)
def test_assigning_to_an_attribute_stores_to_its_variable(holding, tmp_path):
    body = f"{holding}\nbefore = own.a\nown.a = 10\nfor i in range(n):\n  own.a += X[i]\nout += [before, own.a]"
    assert results(tmp_path, body) == [0, 15]


def test_a_private_attribute_may_hold_a_variable(tmp_path):
    body = """
class Sum:
  @T.macro
  def of(self, X):
    self.__total = T.alloc_var("int32")
    for i in range(n):
      self.__total += X[i]
    total, self.__total = self.__total, None
    return total
out.append(Sum().of(X))"""
    assert results(tmp_path, body) == [5]


@pytest.mark.parametrize(
    ("place", "expected"),
    [
        ("X[v : v + 2]", [3, 2]),
        ("X[v]", [3, 2]),
        ("X[v:]", [3, 2]),
        ("X[: v + 1]", [0, 3]),
        ("X[v : 2 * v + 1]", [3, 2]),
        ("X[v : v + 2][0:2]", [3, 2]),
        ("X[0:3][v : v + 2]", [3, 2]),
        ("X[Y[9] : Y[9] + 2]", [3, 2]),
    ],
)
def test_a_place_stays_where_its_indices_put_it(place, expected, tmp_path):
    body = f"""
v, places = T.alloc_var("int32", 1), []
Y[9] = 1
places.append({place})
for i in range(2):
  v -= 1
  Y[9] = 0
  T.copy(places[0], Y[10:12])
out += [Y[10], Y[11]]"""
    assert results(tmp_path, body) == expected


def test_a_late_region_keeps_its_constant_extent(tmp_path):
    body = """
v, rows = T.alloc_var("int32", X[2] + 8), []
for k in [1, 2]:
  rows.append((Y[v : v + 2], Y[v]))
  v += 2
for k, (row, first) in enumerate(rows):
  T.fill(row, k + 1)
  add_ten(first)
out += [Y[10], Y[11], Y[12], Y[13]]"""
    assert results(tmp_path, body) == [11, 1, 12, 2]


@pytest.mark.parametrize(
    ("statements", "expected"),
    [
        ("Y[v] += add_ten(v)", [1, 0]),
        ("Y[v:][0] += add_ten(v)", [1, 0]),
        ("Y[v] = add_ten(v)", [0, 1]),
        ("T.atomic_add(Y[v], add_ten(v))", [1, 0]),
        ("T.fill(Y[v : v + 1], add_ten(v))", [1, 0]),
        ("Y[v : 40 + add_ten(v)][0] = 3", [3, 0]),
        ("T.reshape(Y, (1, 64))[0:1, v:][add_ten(v) - 1, 0] = 1", [1, 0]),
        ("T.reshape(Y, (64, 1))[v:, add_ten(v) - 1][0] = 3", [3, 0]),
        ("Y[{'a': v, 'b': add_ten(v)}['a']] = 1", [1, 0]),
        ("Y[((v, 0), add_ten(v))[0][0]] = 1", [1, 0]),
        ("Y[(*[v], add_ten(v))[0]] = 1", [1, 0]),
        ("Y[(v, *[add_ten(v)])[0]] = 1", [1, 0]),
        ("Y[(v if block else 0) * add_ten(v)] = 1", [1, 0]),
        ("(own, add_ten(v))[0].a = v\nY[own.a] = 1", [1, 0]),
    ],
)
def test_operands_are_read_in_the_order_that_python_has(statements, expected, tmp_path):
    assert (
        results(tmp_path, f'T.clear(Y)\nv = T.alloc_var("int32", 20)\n{statements}\nout += [Y[20], Y[30]]') == expected
    )


@pytest.mark.parametrize(
    "loop", ["T.serial(v)", "T.Parallel(v)", "T.parallel(0, v)", "T.grid(v)", "T.Persistent([v], 1, 0)"]
)
def test_a_loop_keeps_the_bounds_that_it_was_given(loop, tmp_path):
    body = f'T.clear(Y)\nv = T.alloc_var("int32", 2)\nloop = {loop}\nv += 1\nfor i in loop:\n  Y[10 + i] = 1'
    assert results(tmp_path, body + "\nout += [Y[11], Y[12]]") == [1, 0]


@pytest.mark.parametrize(
    "choice",
    [
        "T.Select(x > 0, {}, -1)",
        "T.Select(x <= 0, false_value={}, true_value=-1)",
        "T.if_then_else(x > 0, t={}, f=-1)",
        "T.if_then_else(f=-1, t={}, cond=x > 0)",
        "where(x > 0, {}, -1)",
        "T.where(x > 0, {}, -1)",
    ],
)
@pytest.mark.parametrize("side", ["T.atomic_add(Y[20], 10, return_prev=True) * 0 + 1", "add_ten(Y[20])"])
def test_every_spelling_of_a_choice_runs_one_side(choice, side, tmp_path):
    body = f"where, Y[20] = T.Select, 0\nfor x in [X[0], X[1]]:\n  out.append({choice.format(side)})\nout.append(Y[20])"
    assert results(tmp_path, body) == [-1, 1, 10]


def test_a_choice_in_a_plain_function_runs_one_side(tmp_path):
    body = """
def slot_if(wanted):
  return T.if_then_else(wanted, T.atomic_add(Y[20], 1, return_prev=True), -1)
Y[20] = 0
out += [slot_if(X[0] > 0), slot_if(X[1] > 0), slot_if(X[2] > 0)]
out.append(Y[20])"""
    assert results(tmp_path, body) == [-1, 0, 1, 2]


def test_a_call_that_is_no_choice_runs_its_arguments_in_order(tmp_path):
    body = """
v, gather = T.alloc_var("int32"), lambda a, b, function: [+a, b, +function]
out += gather(v, add_ten(v), function=v)"""
    assert results(tmp_path, body) == [0, 1, 10]


@pytest.mark.parametrize(
    ("dtype", "start", "stop"),
    [
        ("uint8", 9, 4),
        ("uint16", 9, 4),
        ("uint32", 9, 4),
        ("uint64", 9, 4),
        ("uint32", 4, 9),
        ("int8", -100, 100),
        ("int8", 100, -100),
    ],
)
def test_a_parallel_loop_counts_as_python_does_whatever_the_type_of_its_bounds(dtype, start, stop, tmp_path):
    body = f"""
T.clear(Y)
for i in T.parallel(T.cast(X[0] + {start}, "{dtype}"), T.cast(X[0] + {stop}, "{dtype}")):
  T.atomic_add(Y[10], 1)
  T.atomic_add(Y[11], i)
out += [Y[10], Y[11]]"""
    assert results(tmp_path, body) == [len(range(start, stop)), sum(range(start, stop))]


def test_a_point_is_the_corner_of_an_atomic_tile_only_as_its_destination(tmp_path):
    body = "T.clear(Y)\nT.atomic_add(Y[10:12], X[1])\nT.atomic_add(Y[12], X[1:3])\nout += [Y[10], Y[11], Y[12], Y[13]]"
    assert results(tmp_path, body) == [3, 3, 3, 2]


def test_a_choice_is_a_python_number_only_among_python_numbers(tmp_path):
    body = "out += [T.Select(True, T.int32(3), 0).astype('int8'), int(type(T.Select(False, 1, len(pair))) is int)]"
    assert results(tmp_path, body) == [3, 1]


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        ("Y[0] = numpy.exp(X[0])", "write T.exp"),
        ("Y[0] = numpy.maximum(X, 0)", "write T.max on its elements"),
        ("Y[0] = math.sqrt(X[0])", "write T.sqrt"),
        ("Y[0] = round(X[0])", "write T.round"),
        ("Y[0] = len(X)", r"use X\.shape\[0\]"),
        ("Y[0] = X.mean()", "use T.reduce_sum"),
        ("Y[0] = X[0].float()", "astype"),
        ("Y[0] = numpy.ones(4)[X[0]]", "pass the array to the kernel"),
        ("T.Parallel(Y.shape)", "spread it with a star"),
        ("T.alloc_shared(8, 8, 'int32')", "write it as a tuple"),
        ("T.cast(X[0], 'bf16')", "did you mean 'bfloat16'"),
        ("T.reduce_summ(X, Y)", "did you mean T.reduce_sum"),
    ],
)
def test_habits_from_numpy_and_pytorch_get_advice(mistake, advice, tmp_path):
    with pytest.raises(tegula.Error, match=f"(?s)program.py:{PROGRAM.count(chr(10)) + 2}: .*hint: .*{advice}"):
        traced(tmp_path, f"import math, numpy\n{mistake}")
