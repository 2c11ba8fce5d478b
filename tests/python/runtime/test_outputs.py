"""Outputs that a call allocates, outputs that are also inputs, and tensors and sizes that a call need not spell out."""

import numpy as np
import pytest

import tegula
import tegula.language as T

N = 32
Square = T.Tensor((N, N), "int32")


def test_an_allocated_output_that_is_accumulated_into_starts_neutral(compile_for, rng, tmp_path):
    n = T.dynamic("n")

    @T.prim_func
    def fold(
        A: T.Tensor((4, n), "int32"),
        Sums: T.Tensor((n,), "int32"),
        Highest: T.StridedTensor((n, 1), (3, 1), "int32"),
        Running: T.Tensor((n,), "int32"),
        Total: T.Tensor((1,), "int32"),
    ):
        Scratch = T.alloc_global((1,), "int32")
        with T.Kernel(4, threads=32) as row:
            for j in T.Parallel(n):
                T.atomic_add(Sums[j], A[row, j])
                T.atomic_max(Highest[j, 0], A[row, j])
                T.atomic_add(Scratch[0], A[row, j])
        with T.Kernel(1, threads=32):
            Total[0] = Scratch[0]
            for j in T.Parallel(n):
                for row in T.serial(4):
                    Running[j] += A[row, j]

    kernel = compile_for(fold, out_idx=[1, 2, 3, 4])
    for width in (4100, 36, 36):
        a = rng.integers(-9, -1, (4, width), "int32")
        sums, highest, running, total = kernel(a)
        np.testing.assert_array_equal([sums, highest[:, 0], running], [a.sum(0), a.max(0), a.sum(0)])
        assert total[0] == a.sum()


def test_an_output_or_a_workspace_that_is_read_before_it_is_set_starts_neutral(compile_for, rng):
    Row = T.Tensor((N,), "int32")

    @T.prim_func
    def fold(A: T.Tensor((4, N), "int32"), Highest: Row, Named: Row, Lowest: Row, Total: Row):
        Scratch = T.alloc_global((N,), "int32")
        with T.Kernel(1, threads=32):
            lowest = T.alloc_fragment((N,), "int32")
            T.copy(Lowest, lowest)
            for row in T.serial(4):
                for j in T.Parallel(N):
                    Highest[j] = T.max(Highest[j], A[row, j])
                    old = Named[j]
                    Named[j] = old + A[row, j]
                    lowest[j] = T.min(lowest[j], -A[row, j])
                    Scratch[j] += A[row, j]
            T.copy(lowest, Lowest)
        with T.Kernel(1, threads=32):
            T.copy(Scratch, Total)

    kernel = compile_for(fold, out_idx=[1, 2, 3, 4])
    for a in rng.integers(-9, -1, (2, 4, N), "int32"):
        np.testing.assert_array_equal(kernel(a), [a.max(0), a.sum(0), -a.max(0), a.sum(0)])


def test_a_workspace_that_the_first_round_sets_gets_no_launch_to_clear_it():
    @T.prim_func
    def carry(A: T.Tensor((4, N)), beta: T.float32, Out: T.Tensor((N,))):
        States, Chosen, Late = T.alloc_global((4, N), "float32"), *(T.alloc_global((N,), "float32") for _ in range(2))
        with T.Kernel(1, threads=32):
            for k in T.serial(4):
                for j in T.Parallel(N):
                    States[k, j] = States[k - 1, j] + A[k, j]
                    Chosen[j] = (0 if k == 0 else Chosen[j]) + A[k, j]
                    if k > 0:
                        Late[j] += A[k, j]
                    else:
                        Late[j] = 0
            for j in T.Parallel(N):
                old = beta * Out[j] if beta != 0 else 0
                States[3, j] += old
            for j in T.Parallel(N):
                Out[j] = States[3, j] + Chosen[j] + Late[j]

    assert len(tegula.compile(carry, out_idx=-1, target="cpu").report.launches) == 1


def doubling(with_bias):
    n, step = T.dynamic("n, step")

    @T.prim_func
    def double(Out: T.Tensor((8,)), Spare: T.Tensor((8,)), Bias: T.StridedTensor((n,), (step,)), A: T.Tensor((8,))):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(8):
                Out[i] = 2 * A[i] + (Bias[i] if with_bias else 0)

    return double


def test_an_output_that_would_be_garbage_is_refused():
    with pytest.raises(
        tegula.Error, match=r"test_outputs.py:\d+: `A` is allocated and returned, but `double` only reads"
    ):
        tegula.compile(doubling(False), out_idx=-1, target="cpu")

    @tegula.jit(target="cpu")
    def forgetful(A: T.Tensor((8,))):
        B = T.empty((8,), "float32")
        with T.Kernel(1):
            T.copy(A, T.alloc_shared((8,), "float32"))
        return B

    with pytest.raises(tegula.Error, match="`B` is allocated and returned, but `forgetful` never writes it"):
        forgetful(np.ones(8, "float32"))


def test_only_a_tensor_that_the_kernel_never_touches_may_be_none(compile_for, tmp_path):
    kernel, a = compile_for(doubling(False), out_idx=[0, 1]), np.arange(8, dtype="float32")
    assert len(kernel.report.launches) == 1
    np.testing.assert_array_equal(kernel(None, a)[0], 2 * a)
    if compile_for.keywords["target"] == "cpu":
        kernel.save(tmp_path / "file")
        np.testing.assert_array_equal(tegula.load(tmp_path / "file")(None, a)[0], 2 * a)
        with pytest.raises(tegula.Error, match="`Bias` must be a tensor, but got None"):
            compile_for(doubling(True), out_idx=0)(None, None, a)


def test_sizes_are_solved_from_extents_and_strides():
    batch, extra, half = T.dynamic("batch, extra, half")

    @T.prim_func
    def sizes(
        Both: T.Tensor((2 * extra + batch,), "int32"),
        Starts: T.Tensor((batch + 1,), "int32"),
        Rows: T.StridedTensor((batch, 2), (2 * half, 1), "int32"),
        Out: T.Tensor((3,), "int32"),
    ):
        with T.Kernel(1):
            Out[0], Out[1], Out[2] = batch, extra, half

    kernel, ones = tegula.compile(sizes, out_idx=-1, target="cpu"), np.ones(100, "int32")
    assert kernel(ones[:13], ones[:4], ones.reshape(10, 10)[:3, :2]).tolist() == [3, 5, 5]
    assert kernel(ones[:1], ones[:2], ones[None, :2]).tolist()[:2] == [1, 0]
    with pytest.raises(tegula.Error, match=r"`Both` must have shape \(13,\) \(.*extra = 5"):
        kernel(ones[:14], ones[:4], ones[:6].reshape(3, 2))
    with pytest.raises(tegula.Error, match="the dynamic size `half` cannot be read"):

        @T.prim_func
        def halved(A: T.Tensor((half // 2,))):
            with T.Kernel(1):
                A[0] = half


@T.macro
def elementwise(A, B, row):
    for j in T.Parallel(N):
        if A[row, j] > 0:
            B[row, j] = 2 * A[row, j]
        else:
            B[row, j] = -A[row, j]


@T.macro
def less_row_sum(A, B, row):
    part, total = T.alloc_fragment((N,), "int32"), T.alloc_fragment((1,), "int32")
    T.copy(A[row, :], part)
    T.reduce_sum(part, total, dim=0)
    for piece in T.serial(2):
        for j in T.Parallel(N // 2):
            B[row, piece * (N // 2) + j] = A[row, piece * (N // 2) + j] - total[0]


@T.macro
def rotated_halves(A, B, row):
    for j in T.Parallel(N // 2):
        left, right = A[row, j], A[row, j + N // 2]
        B[row, j], B[row, j + N // 2] = right, -left


@T.macro
def transposed(A, B, row):
    for j in T.Parallel(N):
        B[row, j] = A[j, row]


@T.macro
def stencil(A, B, row):
    for j in T.Parallel(N):
        B[row, j] = A[row, j] + A[row, j - 1]


@T.macro
def reversed_through_registers(A, B, row):
    part = T.alloc_fragment((N,), "int32")
    T.copy(A[row, :], part)
    for j in T.Parallel(N):
        B[row, j] = part[N - 1 - j]


@T.macro
def cleared_first(A, B, row):
    T.clear(B[row, :])
    for j in T.Parallel(N):
        B[row, j] += A[row, j]


@T.macro
def repeated(A, B, row):
    for _ in T.serial(2):
        for j in T.Parallel(N):
            B[row, j] = A[row, j] + 1


@T.macro
def product(A, B, row):
    for j in T.Parallel(N):
        total = T.alloc_var("int32")
        for k in T.serial(N):
            total += A[row, k] * A[k, j]
        B[row, j] = total


@T.macro
def in_quarters(A, B, row):
    for j in T.Parallel(N):
        B[row // 4 * 4 + j // 8, row % 4 * 8 + j % 8] = 2 * A[row // 4 * 4 + j // 8, row % 4 * 8 + j % 8]


@T.macro
def clamped(A, B, row):
    for piece in T.serial(3):
        start = T.min(piece * 12, N - 12)
        for j in T.Parallel(12):
            B[row, start + j] = 2 * A[row, start + j]


@T.macro
def clamped_in_a_variable(A, B, row):
    for piece in T.serial(3):
        start = T.alloc_var("int32", init=piece * 12)
        if start > N - 12:
            start = N - 12
        for j in T.Parallel(12):
            B[row, start + j] = 2 * A[row, start + j]


@T.macro
def by_threads(A, B, row):
    place = T.alloc_var("int32", init=row * N + T.get_thread_binding())
    B[place // N, place % N] = 2 * A[place // N, place % N]


@T.macro
def windows(A, B, row):
    for piece in T.serial(3):
        for j in T.Parallel(16):
            B[row, piece * 8 + j] = 2 * A[row, piece * 8 + j]


@T.macro
def clearing_ahead(A, B, row):
    for j in T.serial(N):
        B[row, j] = 2 * A[row, j]
        B[row, j + 1] = 0


SAFE = [elementwise, less_row_sum, rotated_halves, in_quarters, by_threads]
UNSAFE = [transposed, stencil, reversed_through_registers, cleared_first, repeated, product]
UNSAFE += [clamped, clamped_in_a_variable, windows, clearing_ahead]


@pytest.mark.parametrize("body", SAFE + UNSAFE, ids=range(len(SAFE + UNSAFE)))
def test_one_array_as_input_and_output_gives_what_two_would(body, rng):
    @T.prim_func
    def main(A: Square, B: Square):
        with T.Kernel(N, threads=32) as row:
            body(A, B, row)

    kernel, a = tegula.compile(main, target="cpu"), rng.integers(-9, 9, (N, N), "int32")
    resident, expected = tegula.to_device(a, "cpu"), a.copy()
    kernel(a, expected)
    kernel(a, a)
    np.testing.assert_array_equal(a, expected)
    # Tegula does not copy a DeviceArray, so that shows which kernels needed the copy.
    if body in SAFE:
        kernel(resident, resident)
        np.testing.assert_array_equal(resident.numpy(), expected)
    else:
        with pytest.raises(tegula.Error, match="`B` is the same tensor as `A`, which the kernel may overwrite"):
            kernel(resident, resident)


def test_an_input_is_copied_if_sizes_or_indices_may_repeat_a_store():
    n = T.dynamic("n")
    Rows, Places = T.Tensor((n, 8), "int32"), T.Tensor((4,), "int32")

    @T.prim_func
    def last_tile_overlaps(A: Rows, Index: Places, B: Rows):
        with T.Kernel(T.ceildiv(n, 4), threads=32) as block:
            start = T.min(block * 4, n - 4)
            for i, j in T.Parallel(4, 8):
                B[start + i, j] = 2 * A[start + i, j]

    @T.prim_func
    def rows(A: Rows, Index: Places, B: Rows):
        with T.Kernel(4, threads=32) as block:
            for j in T.Parallel(8):
                B[Index[block], j] = 2 * A[Index[block], j]

    @T.prim_func
    def columns(A: Rows, Index: Places, B: Rows):
        with T.Kernel(n, threads=32) as block:
            for k in T.serial(4):
                B[block, Index[k]] = 2 * A[block, Index[k]]

    index = np.array([1, 3, 1, 1], "int32")
    for program in [last_tile_overlaps, rows, columns]:
        kernel, (a, expected) = tegula.compile(program, target="cpu"), np.ones((2, 6, 8), "int32")
        kernel(a, index, expected)
        kernel(a, index, a)
        np.testing.assert_array_equal(a, expected)


def test_a_pool_of_states_is_updated_in_place():
    """Two blocks with one slot would race even with separate tensors, so the slots are taken to differ."""

    @T.prim_func
    def update(Old: Square, Slots: T.Tensor((2,), "int32"), X: T.Tensor((2, N), "int32"), New: Square):
        with T.Kernel(2, threads=32) as block:
            for j in T.Parallel(N):
                New[Slots[block], j] = Old[Slots[block], j] + X[block, j]

    pool = tegula.to_device(np.ones((N, N), "int32"), "cpu")
    tegula.compile(update, target="cpu")(pool, np.array([5, 2], "int32"), np.ones((2, N), "int32"), pool)
    assert pool.numpy().sum() == N * N + 2 * N


def test_two_results_cannot_share_one_array():
    @T.prim_func
    def main(Low: Square, High: Square):
        with T.Kernel(1):
            T.fill(Low, 1)
            T.fill(High, 2)

    with pytest.raises(tegula.Error, match="`Low` is the same tensor as `High`, and the kernel writes both"):
        tegula.compile(main, target="cpu")(*[np.zeros((N, N), "int32")] * 2)
