"""A call that breaks one assumption loses only what relied on it, and is told so."""

import logging

import numpy as np
import pytest

import tegula
import tegula.language as T


def scaled_sums():
    rows = T.dynamic("rows")

    @T.prim_func
    def main(A: T.Tensor((rows, 128), "float16"), Scale: T.Tensor((2, rows)), Out: T.Tensor((rows, 64))):
        with T.Kernel(T.ceildiv(rows, 64)) as block:
            a, scale = T.alloc_shared((64, 64), "float16"), T.alloc_shared(64, "float32")
            total = T.alloc_fragment((64, 64), "float32")
            T.clear(total)
            for step in T.Pipelined(2, num_stages=2):
                T.copy(A[block * 64, step * 64], a)
                T.copy(Scale[step, block * 64], scale)
                for i, j in T.Parallel(64, 64):
                    total[i, j] += a[i, j] * scale[i]
            T.copy(total, Out[block * 64, 0])

    return main


def compiled():
    teams = {"tegula.schedule": 1}
    return tegula.compile(scaled_sums(), out_idx=-1, target="cuda:sm_90a", simulate=True, pass_configs=teams)


def check(kernel, rows, rng):
    a, scale = rng.integers(-4, 5, (rows, 128)).astype("float16"), rng.integers(-4, 5, (2, rows)).astype("float32")
    np.testing.assert_array_equal(kernel(a, scale), a[:, :64] * scale[0, :, None] + a[:, 64:] * scale[1, :, None])
    return {entry.subject: entry.choice for entry in kernel.report.copies}


def test_an_odd_side_tensor_costs_only_its_own_copies_and_is_named_once(rng, caplog):
    kernel = compiled()
    with caplog.at_level(logging.WARNING, "tegula"):
        usual = check(kernel, 72, rng)
        assert not kernel.report.call and not caplog.records
        odd = [check(kernel, rows, rng) for rows in (71, 69)][-1]
        assert [entry.subject for entry in kernel.report.call] == ["Scale"]
        assert check(kernel, 0, rng) and check(kernel, 64, rng) == usual and not kernel.report.call
    assert usual["A -> a"] == usual["Scale -> scale"] == odd["A -> a"] == "tma" != odd["Scale -> scale"]
    [message] = caplog.messages
    assert "`Scale` has a stride, rows, that is no multiple of 16 bytes" in message and "A -> a" not in message


def test_calls_share_variants_once_there_are_many(rng):
    @T.prim_func
    def main(A: T.Tensor((64,)), B: T.Tensor((64,)), C: T.Tensor((64,)), D: T.Tensor((64,))):
        with T.Kernel(1, threads=16):
            for i in T.Parallel(64):
                D[i] = A[i] + 2 * B[i] + 4 * C[i]

    kernel = tegula.compile(main, target="cuda:sm_80", simulate=True)
    variants = set()
    for odd in range(16):
        a, b, c, d = (rng.integers(0, 9, 68).astype("float32")[odd >> bit & 1 :][:64] for bit in range(4))
        kernel(a, b, c, d)
        np.testing.assert_array_equal(d, a + 2 * b + 4 * c)
        variants.add("".join(entry.subject for entry in kernel.report.call))
    assert len(variants) == 9 and "ABCD" in variants


@pytest.mark.parametrize("pages", [T.dynamic("pages"), 1 << 20], ids=["dynamic", "static"])
def test_a_huge_tensor_keeps_its_bulk_copies(pages, rng):
    @T.prim_func
    def main(
        Cache: T.Tensor((pages, 64, 64), "int8"), Table: T.Tensor((2,), "int32"), Out: T.Tensor((64, 64), "int32")
    ):
        with T.Kernel(1):
            page, total = T.alloc_shared((64, 64), "int8"), T.alloc_fragment((64, 64), "int32")
            T.clear(total)
            for step in T.Pipelined(2, num_stages=2):
                T.copy(Cache[Table[step], :, :], page)
                for i, j in T.Parallel(64, 64):
                    total[i, j] += page[i, j]
            T.copy(total, Out)

    cache, table = np.zeros((1 << 20, 64, 64), "int8"), np.array([3, (1 << 20) - 1], "int32")  # Mostly never touched.
    cache[table] = rng.integers(-9, 9, (2, 64, 64))
    kernel = tegula.compile(main, out_idx=-1, target="cuda:sm_90a", simulate=True, pass_configs={"tegula.schedule": 1})
    np.testing.assert_array_equal(kernel(cache, table), cache[table].sum(axis=0))
    assert ("Cache -> page", "tma") in [(entry.subject, entry.choice) for entry in kernel.report.copies]
