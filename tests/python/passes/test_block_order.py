"""Which of the user's blocks run when: tickets for uneven ones, and an order that follows the tensors' rows."""

import numpy as np
import pytest

import tegula
import tegula.language as T
from support.devices import PERSISTENT


def choices(report):
    return [(entry.subject, entry.choice) for entry in report.schedule]


def ragged_sums(blocks, stages=3, columns=64, gathers=False, spare=0):
    """Block x sums `Steps[x]` products, and stores nothing if that is negative. It takes `spare` more shared bytes."""

    @T.prim_func
    def ragged(
        A: T.Tensor((64, 256), "float16"),
        B: T.Tensor((256, columns), "float16"),
        Rows: T.Tensor((64,), "int32"),
        Steps: T.Tensor((blocks,), "int32"),
        C: T.Tensor((blocks, 64, columns), "float32"),
    ):
        with T.Kernel(blocks, threads=128) as x:
            a = T.alloc_shared((64, 64), "float16")
            b = T.alloc_shared((64, columns), "float16")
            c = T.alloc_fragment((64, columns), "float32")
            if Steps[x] >= 0:
                T.clear(c)
                for k in T.Pipelined(Steps[x], num_stages=stages):
                    if gathers:
                        for i, j in T.Parallel(64, 64):
                            a[i, j] = A[Rows[i], k * 64 + j]
                    else:
                        T.copy(A[0, k * 64], a)
                    T.copy(B[k * 64, 0], b)
                    T.gemm(a, b, c)
                T.copy(c, C[x, :, :])
            if spare:
                padding = T.alloc_shared((spare,), "int8")
                padding[x] = 1
                T.device_assert(padding[x] == 1)

    return ragged


TICKETS = ("blocks", "drawn by ticket")


@pytest.mark.parametrize("gathers", [False, True])
def test_uneven_blocks_each_run_once_however_many_there_are(compile_for, gathers, rng):
    kernel = compile_for(ragged_sums(T.dynamic("blocks"), gathers=gathers), pass_configs=PERSISTENT)
    assert (TICKETS in choices(kernel.report)) == kernel.target.startswith("cuda:sm_90")
    a, b = (rng.integers(-2, 3, shape).astype("float16") for shape in [(64, 256), (256, 64)])
    rows = rng.permutation(64).astype("int32") if gathers else np.arange(64, dtype="int32")
    sums = np.stack([a[rows, : 64 * k] @ b[: 64 * k] for k in range(5)] + [np.full((64, 64), 7)])
    for count in (1, 3, 4, 23, 23) if kernel._is_simulated else (1, 3, 4, 23, 2000, 2000):
        steps, found = rng.integers(-1, 5, count).astype("int32"), np.full((count, 64, 64), 7, "float32")
        kernel(a, b, rows, steps, found)
        np.testing.assert_array_equal(found, sums[steps])


def test_blocks_take_fixed_shares_where_shared_memory_has_no_room_for_a_ticket(rng):
    program = ragged_sums(7, stages=2, spare=195 * 1024 - 32)
    full = tegula.compile(program, target="cuda:sm_90a", simulate=True, pass_configs=PERSISTENT)
    assert ("grid", "persistent") in choices(full.report) and TICKETS not in choices(full.report)
    a, b = (rng.integers(-2, 3, shape).astype("float16") for shape in [(64, 256), (256, 64)])
    steps, found = rng.integers(5, size=7).astype("int32"), np.full((7, 64, 64), 7, "float32")
    full(a, b, np.zeros(64, "int32"), steps, found)
    np.testing.assert_array_equal(found, [a[:, : 64 * k] @ b[: 64 * k] for k in steps])


@pytest.mark.parametrize("target", ["cuda:sm_100a+tcgen05", "cuda:sm_120"])
def test_every_team_follows_the_tickets(target, rng):
    @T.prim_func
    def picked(
        A: T.Tensor((4, 128, 128), "float16"), Which: T.Tensor((7,), "int32"), C: T.Tensor((7, 128, 64), "float32")
    ):
        with T.Kernel(7, threads=128) as x:
            a = T.alloc_shared((128, 64), "float16")
            b = T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((128, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(Which[x] % 2 + 1, num_stages=3):
                T.copy(A[Which[x], 0, k * 64], a)
                T.copy(A[0, k * 64, 0], b)
                T.gemm(a, b, c)
            T.copy(c, C[x, :, :])

    kernel = tegula.compile(picked, -1, target=target, simulate=True, pass_configs=PERSISTENT)
    a, which = rng.integers(-2, 3, (4, 128, 128)).astype("float16"), rng.integers(4, size=7).astype("int32")
    expected = [a[one, :, : (depth := one % 2 * 64 + 64)] @ a[0, :depth, :64] for one in which]
    np.testing.assert_array_equal(kernel(a, which), expected)
    assert TICKETS in choices(kernel.report)


@pytest.mark.parametrize(
    ("blocks", "columns", "draws"),
    [(1000, 256, True), (T.dynamic("n"), 256, True), (200, 256, False), (1000, 64, False)],
)
def test_tickets_are_for_many_blocks_that_are_alone_on_their_processors(blocks, columns, draws):
    report = tegula.lower(ragged_sums(blocks, 4, columns), "cuda:sm_90a").report
    assert (TICKETS in choices(report)) == draws


def tiled_copy(rows, piece, transposes=False, takes_turns=False):
    result = T.Tensor((2048, rows) if transposes else (rows, 2048), "float16")

    @T.prim_func
    def copy(A: T.Tensor((rows, 2048), "float16"), Turns: T.Tensor((1,), "int32"), B: result):
        with T.Kernel(T.ceildiv(rows, 16), 2048 // piece) as (x, y):
            if takes_turns:
                T.device_assert(T.atomic_add(Turns[0], 1, return_prev=True) >= 0)
            for i, j in T.Parallel(16, piece):
                row, column = x * 16 + i, y * piece + j
                B[(column, row) if transposes else (row, column)] = A[row, column]

    return copy


@pytest.mark.parametrize(
    ("piece", "options", "follows"),
    [(64, {}, True), (1024, {}, False), (64, {"transposes": True}, False), (64, {"takes_turns": True}, False)],
)
def test_blocks_that_take_short_pieces_of_rows_run_along_them(compile_for, piece, options, follows, rng):
    kernel = compile_for(tiled_copy(T.dynamic("rows"), piece, **options), out_idx=-1)
    is_first = ("y", "the fastest axis of the grid") in choices(kernel.report)
    assert is_first == (follows and kernel.target != "cpu")
    a = rng.standard_normal((40, 2048)).astype("float16")
    np.testing.assert_array_equal(kernel(a, np.zeros(1, "int32")), a.T if options.get("transposes") else a)
