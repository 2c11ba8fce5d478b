"""Votes, matches and shuffles, also among only some lanes of a warp."""

import numpy as np
import pytest

import tegula
import tegula.language as T
from support.devices import needs_vulkan

PLACES = [
    pytest.param({"target": "cpu"}, id="cpu"),
    pytest.param({"target": "cuda:sm_80", "simulate": True}, id="sm_80"),
    pytest.param({"target": "metal", "simulate": True}, id="metal"),
    pytest.param({"target": "vulkan"}, id="vulkan", marks=needs_vulkan),
]
THREADS = np.arange(64)
LANES = THREADS % 32


def votes(holds):
    """For each thread, a bit for each lane of its warp in which `holds(thread, other)`."""
    return [sum(1 << lane for lane in range(32) if holds(own, own // 32 * 32 + lane)) for own in THREADS]


@pytest.mark.parametrize("options", PLACES)
def test_whole_warps_and_blocks_decide_together(options, rng):
    @T.prim_func
    def main(X: T.Tensor((64,), "int32"), Y: T.Tensor((11, 64), "uint32")):
        with T.Kernel(1, threads=64):
            t = T.get_thread_binding()
            x = X[t]
            Y[0, t] = T.ballot_sync(x > 2)
            Y[1, t] = T.match_any_sync(x & 7)
            Y[2, t] = T.match_any_sync(T.float16(x))
            Y[3, t] = T.match_all_sync(T.if_then_else(t < 32, 5, x))
            Y[4, t] = T.activemask()
            Y[5, t] = T.shuffle_elect(0) + 2 * T.shuffle_elect(32) + 4 * T.shuffle_elect(64)
            Y[6, t] = T.tvm_warp_shuffle_up(T.tvm_warp_activemask(), x, 1, 32, 32)
            Y[7, t] = T.tvm_warp_shuffle_down(0xFFFFFFFF, x, 1, 32, 32) + T.tvm_warp_shuffle_xor(-1, x, 3, 32, 32)
            for limit in T.serial(3):
                count = T.syncthreads_count(x < limit * 3)
                Y[8 + limit, t] = count * 4 + T.syncthreads_and(x < limit * 3) * 2 + T.syncthreads_or(x < limit * 3)

    x = rng.integers(0, 5, 64).astype("int32")
    equal = votes(lambda own, other: x[own] == x[other])
    expected = [votes(lambda _, other: x[other] > 2), equal, equal, np.repeat([2**32 - 1, 0], 32), [2**32 - 1] * 64]
    expected += [
        5 * (THREADS == 0) + 2 * (LANES == 0),
        x[THREADS - (LANES > 0)],
        x[THREADS + (LANES < 31)] + x[THREADS ^ 3],
    ]
    expected += [[4 * below.sum() + 2 * below.all() + below.any()] * 64 for below in (x < 0, x < 3, x < 6)]
    np.testing.assert_array_equal(tegula.compile(main, out_idx=-1, **options)(x), expected)


@pytest.mark.parametrize("options", PLACES)
def test_lanes_that_branch_or_loop_apart_meet_under_a_mask(options, rng):
    @T.prim_func
    def main(X: T.Tensor((64,), "int32"), Y: T.Tensor((9, 64), "uint32")):
        with T.Kernel(1, threads=64):
            t = T.get_thread_binding()
            tile = T.alloc_shared((64,), "int32")
            if t % 32 < 16:
                Y[0, t] = T.shfl_xor(X[t], 8, mask=0xFFFF)
                Y[1, t] = T.any_sync(X[t] == 3, 0xFFFF) + 2 * T.all_sync(t % 32 < 16, 0xFFFF)
                tile[t] = X[t]
                T.sync_warp(0xFFFF)
                Y[2, t] = tile[t ^ 1]
            if X[t] > 1:
                mask = T.activemask()
                Y[3, t] = mask
                Y[4, t] = T.match_any_sync(X[t] & 3, mask)
                Y[5, t] = T.match_all_sync(X[t] // 2, mask)
            else:
                Y[3, t] = T.activemask()
            for step in T.serial(X[t]):
                Y[6 + step, t] = T.ballot_sync(t % 2 == 0, T.activemask())

    x, y = rng.integers(0, 4, 64).astype("int32"), np.zeros((9, 64), "uint32")
    tegula.compile(main, **options)(x, y)
    low, large = LANES < 16, x > 1
    together = np.array(votes(lambda own, other: large[own] == large[other]))
    has_three = np.array(votes(lambda _, other: low[other] and x[other] == 3)) != 0
    expected = [low * x[THREADS ^ 8], low * (has_three + 2), low * x[THREADS ^ 1], together]
    expected += [large * votes(lambda own, other: x[own] == x[other]), large * together]
    expected += [(x > k) * votes(lambda _, other, k=k: x[other] > k and other % 2 == 0) for k in range(3)]
    np.testing.assert_array_equal(y, expected)
