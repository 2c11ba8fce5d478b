"""Variables under random branches, loops and jumps, against the same text run as Python for each thread.
TEGULA_TEST_EFFORT multiplies the number of kernels."""

import os
import random
import runpy
import textwrap

import numpy as np
import pytest

import tegula

THREADS, PARTS = 32, 8
KERNEL = """
import tegula.language as T

@T.prim_func
def main(X: T.Tensor(32, "int32"), Out: T.Tensor((32, {parts}), "int32"), Sums: T.Tensor({parts}, "int32")):
    with T.Kernel(1, threads=32):
        t = T.get_thread_binding()
        a, b, c = T.alloc_var("int32"), T.alloc_var("int32"), T.alloc_var("int32")
{body}
"""


def statements(choose, part, depth, in_loop=False):
    def value():
        return choose.choice(["t", "X[t]", "X[3]", "5", "a", "b", "c"])

    def inner(is_loop):
        return textwrap.indent(statements(choose, part, depth - 1, is_loop), "    ")

    lines = []
    for _ in range(choose.randint(1, 4)):
        test, name = f"({value()} + X[{choose.randrange(32)}]) % 3 == 0", choose.choice("abc")
        kind = choose.randrange(8 if depth else 4)
        if kind < 2:
            lines.append(f"{name} = ({value()} * 3 + {value()}) % 101")
        elif kind == 2 and in_loop:
            lines.append(f"if {test}:\n    {name} = {value()}\n    {choose.choice(['break', 'continue'])}")
        elif kind < 4:
            lines.append(f"Out[t, {part}] = (Out[t, {part}] * 7 + {name}) % 1009")
        elif kind < 6:
            lines.append(f"if {test}:\n{inner(in_loop)}" + (f"\nelse:\n{inner(in_loop)}" if kind == 5 else ""))
        elif kind == 6:
            lines.append(f"for _ in range({value()} % 4):\n{inner(True)}")
        else:
            lines.append(f"while {name} % 4 != 0:\n    {name} += 1")
    return "\n".join(lines)


def agreed_store(choose, part):
    """A variable that differed between threads is assigned afresh on every path, and added once."""
    name = choose.choice("abc")
    return choose.choice(
        [
            f"for k in range(3):\n    {name} = X[k]\n    Sums[{part}] += {name}",
            f"if X[{part}] > 4:\n    {name} = X[0]\nelse:\n    {name} = 9\nSums[{part}] += {name}",
            f"{name} = 1\nfor k in range(3):\n    {name} = t\n    Out[t, {part}] += {name}\n    {name} = X[k]\n"
            f"Sums[{part}] += {name}",
        ]
    )


@pytest.mark.parametrize("seed", range(6 * int(os.environ.get("TEGULA_TEST_EFFORT", "1"))))
def test_each_thread_computes_what_python_does(seed, tmp_path):
    choose, x = random.Random(seed), np.random.default_rng(seed).integers(0, 10, THREADS, "int32")
    body = "\n".join(f"{statements(choose, part, 3)}\n{agreed_store(choose, part)}" for part in range(PARTS))
    expected, found = np.zeros((2, THREADS, PARTS), "int32")
    for thread in range(THREADS):
        sums = np.zeros(PARTS, "int32")
        exec(body, {"a": 0, "b": 0, "c": 0, "t": thread, "X": x, "Out": expected, "Sums": sums})

    (tmp_path / "kernel.py").write_text(KERNEL.format(parts=PARTS, body=textwrap.indent(body, " " * 8)))
    options = {"target": "cuda:sm_80", "simulate": True} if seed % 2 else {"target": "cpu"}
    totals = np.zeros(PARTS, "int32")
    tegula.compile(runpy.run_path(str(tmp_path / "kernel.py"))["main"], **options)(x, found, totals)
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(totals, sums)
