"""T.Pipelined means T.serial for any body, and runs the loads ahead wherever that changes nothing."""

import numpy as np
import pytest

import tegula
import tegula.language as T
from support.devices import ring_of

ROWS, COLUMNS, TILES = 8, 64, 6
Tiles = T.Tensor((TILES, ROWS, COLUMNS), "int32")
Tile = T.Tensor((ROWS, COLUMNS), "int32")
Numbers = T.Tensor((TILES,), "int32")


def pipelined(fetch, trips=None, **schedule):
    """A kernel that folds tiles in order. `fetch` is a macro that fills `tile` and adds it in."""

    @T.prim_func
    def main(X: Tiles, Index: Numbers, Y: Tile, count: T.int32):
        with T.Kernel(1, threads=128):
            tile, total = T.alloc_shared((ROWS, COLUMNS), "int32"), T.alloc_fragment((ROWS, COLUMNS), "int32")
            T.clear(total)
            for k in T.Pipelined(count if trips is None else trips, **(schedule or {"num_stages": 3})):
                fetch(X, Index, tile, total, k)
            T.copy(total, Y)

    return main


@T.macro
def fold(tile, total):
    for i, j in T.Parallel(ROWS, COLUMNS):
        total[i, j] = total[i, j] * 3 + tile[ROWS - 1 - i, j]


def folded(tiles):
    total = np.zeros((ROWS, COLUMNS), "int32")
    for tile in tiles:
        total = total * 3 + tile[::-1]
    return total


@T.macro
def plain(X, Index, tile, total, k):
    T.copy(X[k, :, :], tile)
    fold(tile, total)


@T.macro
def under_a_condition(X, Index, tile, total, k):
    if Index[k] % 2 == 0:
        plain(X, Index, tile, total, k)


@T.macro
def on_either_side(X, Index, tile, total, k):
    if Index[k] % 2 == 0:
        plain(X, Index, tile, total, k)
    else:
        plain(X, Index, tile, total, 0)


@T.macro
def gathered_tile(X, Index, tile, total, k):
    page = Index[k]
    plain(X, Index, tile, total, page)


@T.macro
def gathered_rows(X, Index, tile, total, k):
    for i, j in T.Parallel(ROWS, COLUMNS):
        tile[i, j] = X[Index[(k + i) % TILES], i, j]
    fold(tile, total)


@T.macro
def masked_rows(X, Index, tile, total, k):
    for i, j in T.Parallel(ROWS, COLUMNS):
        tile[i, j] = T.if_then_else(i < Index[k], X[k, i, j], 0)
    fold(tile, total)


@T.macro
def computed_from_a_load(X, Index, tile, total, k):
    raw = T.alloc_shared((ROWS, COLUMNS), "int32")
    T.copy(X[k, :, :], raw)
    for i, j in T.Parallel(ROWS, COLUMNS):
        tile[i, j] = raw[i, COLUMNS - 1 - j] * 2
    fold(tile, total)


ROW = np.arange(ROWS)
BODIES = {
    "plain": (plain, lambda x, index, k: [x[k]]),
    "under a condition": (under_a_condition, lambda x, index, k: [x[k]] if index[k] % 2 == 0 else []),
    "on either side": (on_either_side, lambda x, index, k: [x[k if index[k] % 2 == 0 else 0]]),
    "gathered tile": (gathered_tile, lambda x, index, k: [x[index[k]]]),
    "gathered rows": (gathered_rows, lambda x, index, k: [x[index[(k + ROW) % TILES], ROW]]),
    "masked rows": (masked_rows, lambda x, index, k: [x[k] * (ROW < index[k])[:, None]]),
    "computed from a load": (computed_from_a_load, lambda x, index, k: [x[k, :, ::-1] * 2]),
}


@pytest.fixture
def data(rng):
    return rng.integers(-99, 99, (TILES, ROWS, COLUMNS), "int32"), np.array([4, 1, 5, 0, 2, 3], "int32")


def rings(kernel):
    return {entry.choice for entry in kernel.report.schedule if entry.choice.startswith("ring of")}


def expect_rings(kernel, *depths):
    assert rings(kernel) == {ring_of(kernel, depth) for depth in depths if kernel.target != "cpu"}


@pytest.mark.parametrize("body", BODIES)
def test_loads_run_ahead_for_any_trip_count(compile_for, body, data):
    fetch, tiles_of = BODIES[body]
    kernel = compile_for(pipelined(fetch), out_idx=2)
    for count in [-1, 0, 1, 2, 3, TILES]:
        expected = folded(tile for k in range(count) for tile in tiles_of(*data, k))
        np.testing.assert_array_equal(kernel(*data, count), expected, err_msg=f"{count} trips")
    expect_rings(kernel, 3)


@pytest.mark.parametrize("trips", [0, 1, 2])
def test_constant_trip_counts_below_the_depth(compile_for, trips, data):
    kernel = compile_for(pipelined(plain, trips, num_stages=4), out_idx=2)
    np.testing.assert_array_equal(kernel(*data, 0), folded(data[0][:trips]))


def test_stages_given_by_hand_set_the_depth(compile_for, data):
    @T.prim_func
    def main(X: Tiles, Y: Tile):
        with T.Kernel(1, threads=128):
            tile, total = T.alloc_shared((ROWS, COLUMNS), "int32"), T.alloc_fragment((ROWS, COLUMNS), "int32")
            T.clear(total)
            for k in T.Pipelined(TILES, order=[1, 0], stage=[0, 3]):
                T.copy(X[k, :, :], tile)
                for i, j in T.Parallel(ROWS, COLUMNS):
                    total[i, j] = total[i, j] * 3 + tile[ROWS - 1 - i, j]
            T.copy(total, Y)

    kernel = compile_for(main, out_idx=1)
    np.testing.assert_array_equal(kernel(data[0]), folded(data[0]))
    expect_rings(kernel, 4)


@T.macro
def read_before_it_is_loaded(X, Index, tile, total, k):
    if k > 0:
        fold(tile, total)
    T.copy(X[k, :, :], tile)


@T.macro
def loaded_from_what_it_stores(X, Index, tile, total, k):
    plain(X, Index, tile, total, k)
    T.copy(tile, X[k + 1, :, :])


@pytest.mark.parametrize(
    "fetch, order", [(read_before_it_is_loaded, range(TILES - 1)), (loaded_from_what_it_stores, [0] * TILES)]
)
def test_a_load_that_depends_on_the_last_iteration_stays_in_place(compile_for, fetch, order, data):
    expected = folded(data[0][list(order)])
    kernel = compile_for(pipelined(fetch), out_idx=2)
    np.testing.assert_array_equal(kernel(*data, TILES), expected)
    expect_rings(kernel)


@pytest.mark.parametrize("target", ["cuda:sm_80", "cuda:sm_90a"])
def test_no_load_overtakes_the_wait_for_another_block(target, data):
    @T.prim_func
    def main(X: Tiles, Passed: Tiles, Ready: Numbers, Y: Tile):
        with T.Kernel(2, threads=128) as block:
            tile, total = T.alloc_shared((ROWS, COLUMNS), "int32"), T.alloc_fragment((ROWS, COLUMNS), "int32")
            if block == 0:
                T.clear(total)
                for k in T.Pipelined(TILES, num_stages=3):
                    while T.atomic_load(Ready[k], memory_order="acquire") == 0:
                        pass
                    plain(Passed, Ready, tile, total, k)
                T.copy(total, Y)
            else:
                for k in T.serial(TILES):
                    T.copy(X[k, :, :], Passed[k, :, :])
                    T.sync_threads()
                    T.atomic_store(Ready[k], 1, memory_order="release")

    x = data[0]
    kernel = tegula.compile(main, out_idx=3, target=target, simulate=True)
    np.testing.assert_array_equal(kernel(x, np.zeros_like(x), np.zeros(TILES, "int32")), folded(x))
