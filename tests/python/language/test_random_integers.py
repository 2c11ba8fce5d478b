"""Random integer arithmetic that wraps, against NumPy. All targets share the analysis of integers, so comparing them
with each other would not find its faults. TEGULA_TEST_EFFORT multiplies the number of kernels."""

import operator
import os
import random

import numpy as np
import pytest

import tegula
import tegula.language as T

COUNT, ROWS, SLOTS = 64, 24, 1000
SMALL = [1, 2, 3, 4, 7, 10, 16, 31, 32, 100, 256, 1000, 40503, 65536]
LARGE = [214_013, 1_664_524, 1_664_525, 16_777_619, 1_103_515_245, 2**30, 2**31 - 1, -1_640_531_527]
NUMPY = {"min": np.minimum, "max": np.maximum, "where": np.where, "cast": lambda value, dtype: value.astype(dtype)}
TEGULA = {"min": T.min, "max": T.max, "where": T.if_then_else, "cast": T.cast}


def expression(choose, depth, known):
    """A function of the names and functions in a dict. Parts come back later, so that facts about them are used."""
    if depth == 0 or choose.random() < 0.15:
        return choose.choice(known)
    a, b, c = (expression(choose, depth - 1, known) for _ in range(3))
    any_size, small, bits = choose.choice(SMALL + LARGE), choose.choice(SMALL), choose.choice([1, 4, 8, 16, 24, 28])
    both = choose.choice([operator.add, operator.sub, operator.mul, operator.xor, operator.and_, operator.or_])
    made = choose.choice(
        [
            lambda n: both(a(n), b(n)),
            lambda n: a(n) + b(n),
            lambda n: a(n) * any_size,
            lambda n: a(n) * any_size + small,
            lambda n: a(n) + any_size,
            lambda n: a(n) - small,
            lambda n: a(n) // small,
            lambda n: a(n) % small,
            lambda n: a(n) >> bits,
            lambda n: a(n) << bits,
            lambda n: a(n) & (2**bits - 1),
            lambda n: n["min"](a(n), b(n)),
            lambda n: n["max"](a(n), small - 1),
            lambda n: n["where"](a(n) < b(n), c(n), a(n)),
            lambda n: n["cast"](n["cast"](a(n), "int64") * any_size // small, "int32"),
        ]
    )
    known.append(made)
    return made


def row(choose):
    """A condition, a value under it, and an index made from that."""
    hashes = [lambda n: n["key"] * 31, lambda n: n["bound"] + LARGE[0], lambda n: n["short"] * 40503 * 3]
    hashes += [lambda n: n["seed"] * 1000, lambda n: n["key"] * n["bound"], operator.itemgetter("i")]
    is_hash = choose.random() < 0.7  # Other data may wrap only outside an index.
    known = hashes if is_hash else hashes + [operator.itemgetter(name) for name in ("key", "bound", "short")]
    side, value = expression(choose, 2, known), expression(choose, 3, known)
    other, limit = choose.choice(known), choose.choice([0, *SMALL, *LARGE])
    condition = choose.choice([lambda n: side(n) < limit, lambda n: side(n) >= limit, lambda n: side(n) < other(n)])
    indices = [
        lambda n: value(n) % SLOTS,
        lambda n: value(n) // 7 % SLOTS,
        lambda n: value(n) >> 8 & 511,
        lambda n: (value(n) >> 22) + (n["short"] & 512),  # Never provably negative, which would count from the end.
    ]
    return condition, value, choose.choice(indices) if is_hash else operator.itemgetter("i")


def program(rows):
    numbers = T.Tensor(COUNT, "int32")

    @T.prim_func
    def main(
        Keys: numbers,
        Others: numbers,
        Shorts: T.Tensor(COUNT, "uint16"),
        Table: T.Tensor(SLOTS, "int32"),
        seed: T.int32,
        Out: T.Tensor((ROWS, 3, COUNT), "int32"),
    ):
        with T.Kernel(1, threads=COUNT):
            for i in T.Parallel(COUNT):
                bound = Others[i]
                names = dict(TEGULA, i=i, key=Keys[i], bound=bound, short=T.cast(Shorts[i], "int32"), seed=seed)
                for number, (condition, value, index) in enumerate(rows):
                    Out[number, 0, i] = Table[index(names)]
                    if condition(names):
                        Out[number, 1, i] = value(names)
                        Out[number, 2, i] = Table[index(names)]

    return main


@pytest.mark.parametrize("seed", range(12 * int(os.environ.get("TEGULA_TEST_EFFORT", "1"))))
def test_values_conditions_and_indices_wrap_as_in_numpy(seed):
    choose, rng = random.Random(seed), np.random.default_rng(seed)
    rows = [row(choose) for _ in range(ROWS)]
    keys, others = (rng.integers(-(2**31), 2**31, COUNT, "int32") >> rng.choice([0, 0, 12, 24], COUNT) for _ in "ab")
    keys, others, shorts = keys.astype("int32"), others.astype("int32"), rng.integers(0, 2**16, COUNT, "uint16")
    keys[:2], others[1:3] = (2**31 - 1, -(2**31)), (2**31 - 1, -(2**31))
    names = dict(NUMPY, i=np.arange(COUNT, dtype="int32"), key=keys, bound=others, short=shorts.astype("int32"))
    names["seed"] = np.full(COUNT, keys[9])
    memory = np.arange(-4 * SLOTS, 4 * SLOTS, dtype="int32") + 1

    found = np.full((ROWS, 3, COUNT), -1, "int32")
    options = {"target": "cuda:sm_80", "simulate": True} if seed % 4 == 0 else {"target": "cpu"}
    tegula.compile(program(rows), **options)(keys, others, shorts, memory[4 * SLOTS :][:SLOTS], keys[9], found)
    for number, (condition, value, index) in enumerate(rows):
        slots = index(names)
        looked_up = np.where((slots >= 0) & (slots < SLOTS), slots + 1, 0)
        expected = [looked_up, *np.where(condition(names), [value(names), looked_up], -1)]
        np.testing.assert_array_equal(found[number], expected, err_msg=f"row {number}")
