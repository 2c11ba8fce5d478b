"""Tensors of more than 2^31 elements. On the host they are mostly pages of zeros that are never written."""

import numpy as np
import pytest

import tegula
import tegula.language as T
from tegula import _core

ROWS, COLUMNS = 71_583, 30_001  # A grid axis over 65,535, and 78,000 elements past 2^31.
TILE = 4096


def flat(n):
    @T.prim_func
    def main(A: T.Tensor((n,), "int8"), Found: T.Tensor((128, 2), "int64")):
        with T.Kernel(T.ceildiv(n, TILE), 1) as (block, _):
            for i in T.Parallel(TILE):
                k = block << 12 | i
                if k < n and A[k] > 0:
                    Found[A[k], 0], Found[A[k], 1] = k // COLUMNS, k % COLUMNS
                    A[k] = -A[k]

    return main


def divided(m, n):
    @T.prim_func
    def main(A: T.Tensor((m, n), "int8"), Found: T.Tensor((128, 2), "int64")):
        with T.Kernel(T.ceildiv(m * n, COLUMNS)) as block:
            for i in T.Parallel(128):
                k = block * COLUMNS + COLUMNS - 128 + i
                if k < m * n:
                    row, column = k // n, k % n
                    if A[row, column] > 0:
                        Found[A[row, column], 0], Found[A[row, column], 1] = row, column
                        A[row, column] = -A[row, column]

    return main


def viewed(m, n):
    @T.prim_func
    def main(A: T.Tensor((m, n), "int8"), Found: T.Tensor((128, 2), "int64")):
        with T.Kernel(1, m) as (_, row):
            line = T.reshape(A, (m * n,))
            tile = T.alloc_fragment((128,), "int8")
            T.copy(line[row * n + n - 128], tile)
            for i in T.Parallel(128):
                if tile[i] > 0:
                    Found[tile[i], 0], Found[tile[i], 1] = row, n - 128 + i
                    line[row * n + n - 128 + i] = -tile[i]

    return main


def strided(m, n):
    @T.prim_func
    def main(A: T.Tensor((m, n), "int8"), Found: T.Tensor((128, 2), "int64")):
        with T.Kernel(1, threads=32):
            if T.get_thread_binding() == 0:
                for k in T.serial(n - 1, m * n, n):
                    if A[k // n, k % n] > 0:
                        Found[A[k // n, k % n], 0], Found[A[k // n, k % n], 1] = k // n, k % n
                        A[k // n, k % n] = -A[k // n, k % n]

    return main


PROGRAMS = {
    "flat": lambda: flat(ROWS * COLUMNS),
    "flat, dynamic": lambda: flat(T.dynamic("n", "int64")),
    **{make.__name__: lambda make=make: make(ROWS, COLUMNS) for make in (divided, viewed, strided)},
    **{f"{make.__name__}, dynamic": lambda make=make: make(*T.dynamic("m, n")) for make in (divided, viewed, strided)},
}
CASES = [(name, "cpu") for name in PROGRAMS if not name.startswith("flat")]
if _core.gpu_present():  # A processor would take many seconds over the flat ones.
    CASES += [(name, target) for name in PROGRAMS for target in ("cuda", "cuda:sm_80")]


@pytest.mark.parametrize("name, target", CASES)
def test_every_element_is_reached(name, target):
    if target == "cpu":
        a, found = np.zeros((ROWS, COLUMNS), "int8"), np.zeros((128, 2), "int64")
    else:
        torch = pytest.importorskip("torch")
        a = torch.zeros((ROWS, COLUMNS), dtype=torch.int8, device="cuda")
        found = torch.zeros((128, 2), dtype=torch.int64, device="cuda")
    rows = [0, 40_000, 2**31 // COLUMNS - 1, 2**31 // COLUMNS, ROWS - 1]
    for mark, row in enumerate(rows, 1):
        a[row, -1] = mark
    tegula.compile(PROGRAMS[name](), target=target)(a.reshape(-1) if name.startswith("flat") else a, found)
    assert found[1:6].tolist() == [[row, COLUMNS - 1] for row in rows]
    assert a[rows, -1].tolist() == [-1, -2, -3, -4, -5]


@pytest.mark.parametrize("target", ["cuda:sm_90a", "metal", "vulkan"])
@pytest.mark.parametrize("name", ["flat", "divided", "viewed", "strided"])
def test_every_target_takes_the_wide_indices(name, target):
    assert tegula.lower(PROGRAMS[name](), target).report.launches


def test_one_kernel_serves_small_and_huge_tensors_and_leaves_data_to_wrap(cache_folder):
    m, n = T.dynamic("m, n")

    @T.prim_func
    def last(A: T.Tensor((m, n), "int8"), Out: T.Tensor((2,), "int32")):
        with T.Kernel(1):
            value = Out[1]
            Out[0], Out[1] = (m * n - 1) // n, value * value >> 16

    kernel = tegula.compile(last, target="cpu")
    for shape, is_new in [((3, 5), False), ((4, 7), False), ((ROWS, COLUMNS), True), ((ROWS + 1, COLUMNS), False)]:
        out, before = np.array([0, 0x10003], "int32"), len(list(cache_folder.glob("kernels/*")))
        kernel(np.zeros(shape, "int8"), out)
        assert out.tolist() == [shape[0] - 1, 6]
        assert (len(list(cache_folder.glob("kernels/*"))) > before) == is_new


@pytest.mark.parametrize("options", [{"target": "cpu"}, {"target": "cuda:sm_80", "simulate": True}], ids=["cpu", "gpu"])
def test_nothing_is_concluded_from_the_type_of_a_wide_index(options):
    m, n = T.dynamic("m, n")

    @T.prim_func
    def compare(A: T.Tensor((m, n), "int8"), Out: T.Tensor((6,), "int64")):
        with T.Kernel(1, threads=1):
            moved = m * n + A[0, 0]
            Out[0] = m * n > 2**31
            Out[1] = m * n // TILE // 2**19
            Out[2] = T.min(m * n, 2**31 + 5)
            Out[3] = (m << 15 | 1) < 2**31 + 5
            Out[4] = moved > 2**31
            for tile in T.serial(T.ceildiv(m * n, TILE)):
                if tile >= 2**19:
                    Out[5] += 1

    out = np.zeros(6, "int64")
    tegula.compile(compare, **options)(np.zeros((ROWS, COLUMNS), "int8"), out)
    assert out.tolist() == [1, 1, 2**31 + 5, 0, 1, -(-ROWS * COLUMNS // TILE) - 2**19]


@pytest.mark.skipif(not _core.gpu_present(), reason="there is no GPU")
@pytest.mark.parametrize("rows", [(1 << 19) + 100, T.dynamic("rows")], ids=["static", "dynamic"])
def test_a_product_reads_and_writes_huge_matrices(rows):
    torch = pytest.importorskip("torch")
    size = 4096

    @T.prim_func
    def gemm(
        A: T.Tensor((rows, size), "float16"), B: T.Tensor((size, size), "float16"), C: T.Tensor((rows, size), "float16")
    ):
        with T.Kernel(size // 128, T.ceildiv(rows, 128), threads=256) as (x, y):
            a, b = T.alloc_shared((128, 64), "float16"), T.alloc_shared((64, 128), "float16")
            c = T.alloc_fragment((128, 128), "float32")
            T.clear(c)
            for k in T.Pipelined(size // 64, num_stages=3):
                T.copy(A[y * 128, k * 64], a)
                T.copy(B[k * 64, x * 128], b)
                T.gemm(a, b, c)
            T.copy(c, C[y * 128, x * 128])

    a, b = (
        torch.randint(-1, 2, (count, size), dtype=torch.float16, device="cuda") for count in ((1 << 19) + 100, size)
    )
    c = tegula.compile(gemm, out_idx=-1, target="cuda")(a, b)
    for start in range(0, len(a), 1 << 16):  # Small integers: exact.
        assert torch.equal(c[start : start + (1 << 16)], a[start : start + (1 << 16)] @ b)


@pytest.mark.parametrize("source", ["workspace", "address"])
def test_a_huge_tensor_that_is_no_parameter_gets_wide_indices(source):
    size = 2**31 + TILE

    @T.prim_func
    def main(address: T.ptr, Out: T.Tensor((TILE,), "int8")):
        W = T.alloc_global((size,), "int8") if source == "workspace" else None
        with T.Kernel(2) as block:
            big = T.make_tensor(address, (size,), "int8") if W is None else W
            for i in T.Parallel(TILE):
                big[block * 2**30 * 2 + i] = 7
                if block == 1:
                    Out[i] = big[block * 2**30 * 2 + i]

    assert (tegula.compile(main, target="cpu", out_idx=-1)(np.zeros(size, "int8")) == 7).all()


@pytest.mark.parametrize("options", [{"target": "cpu"}, {"target": "cuda:sm_80", "simulate": True}], ids=["cpu", "gpu"])
def test_an_offset_from_a_page_table_is_exact_however_it_reaches_the_index(options):
    pages, page = 33_000, 1 << 16

    @T.prim_func
    def main(
        Cache: T.Tensor((pages * page,), "int8"),
        base: T.ptr,
        Table: T.Tensor((1,), "int32"),
        Out: T.Tensor((6, 4), "int8"),
    ):
        with T.Kernel(1, threads=32):
            start = Table[0] * page
            cursor = T.alloc_var("int32", init=Table[0] << 16)
            starts = T.alloc_shared((4,), "int32")
            rows = T.reshape(Cache, (pages * 2, page // 2))
            for j in T.Parallel(4):
                starts[j] = start + j
            for j in T.serial(4):
                Out[0, j] = Cache[cursor]
                cursor += 1
            for j in T.Parallel(4):
                if start + j < pages * page and start >= 0:
                    Out[1, j] = Cache[T.min(start + j, start + 3)]
                Out[2, j] = Cache[starts[j]]
                Out[3, j] = rows[(start + j) // (page // 2), (start + j) % (page // 2)]
            T.copy(Cache[start : start + 4], Out[4, :])
            T.copy(T.make_tensor(base + start, (4,), "int8"), Out[5, :])

    cache = np.zeros(pages * page, "int8")
    cache[32_900 * page :][:4] = [1, 2, 3, 4]
    out = tegula.compile(main, out_idx=-1, **options)(cache, cache, np.array([32_900], "int32"))
    assert out.tolist() == [[1, 2, 3, 4]] * 6


@pytest.mark.parametrize("options", [{"target": "cpu"}, {"target": "cuda:sm_80", "simulate": True}], ids=["cpu", "gpu"])
def test_a_while_counts_on_past_the_end_of_an_int32(options):
    @T.prim_func
    def main(A: T.Tensor((ROWS * COLUMNS,), "int8"), first: T.int32, Sums: T.Tensor((4, 32), "int32")):
        with T.Kernel(4, threads=32) as block:
            lane, row = T.get_thread_binding(), first + block
            at, total = T.alloc_var("int32", init=row * COLUMNS + lane), T.alloc_var("int32")
            while at < (row + 1) * COLUMNS:
                total += A[at]
                at += 32
            Sums[block, lane] = total

    a = np.zeros(ROWS * COLUMNS, "int8")
    a[-4 * COLUMNS :] = 1  # The second of these rows has element 2^31.
    assert tegula.compile(main, out_idx=-1, **options)(a, ROWS - 4).sum(1).tolist() == [COLUMNS] * 4
