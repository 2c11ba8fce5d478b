"""What a call accepts, and what it refuses before anything runs."""

import ctypes
import re
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import tegula
import tegula.language as T


def scale_program(strided=False):
    m, n, a_step, b_step = T.dynamic("m, n, a_step, b_step")

    def matrix(step):
        return T.StridedTensor((m, n), (step, 1), "float32") if strided else T.Tensor((m, n), "float32")

    @T.prim_func
    def scale(A: matrix(a_step), B: matrix(b_step), factor: T.int16):
        with T.Kernel(T.ceildiv(n, 128), m, threads=32) as (x, row):
            for i in T.Parallel(128):
                B[row, x * 128 + i] = A[row, x * 128 + i] * factor

    return scale


@pytest.fixture(scope="module")
def dense():
    return tegula.compile(scale_program(), target="cpu")


@pytest.fixture(scope="module")
def strided(compile_for):
    return compile_for(scale_program(strided=True))


@pytest.fixture(scope="module")
def count_blocks(compile_for):
    @T.prim_func
    def count(Visits: T.Tensor(T.dynamic("k, j, i"), "int32"), x: T.int32, y: T.int32, z: T.int32):
        with T.Kernel(x, y, z, threads=1) as (i, j, k):
            Visits[k, j, i] += 1

    return compile_for(count)


def matrix(rows=4, columns=8, dtype="float32"):
    return np.arange(rows * columns).astype(dtype).reshape(rows, columns)


def read_only(array):
    array.flags.writeable = False
    return array


class Foreign:
    """An array known only through DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OldForeign(Foreign):
    """One from before DLPack 1.0."""

    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__ = lambda stream: array.__dlpack__()


def shifted_pair():
    memory = np.zeros(33, "float32")
    return memory[:32].reshape(4, 8), memory[1:].reshape(4, 8)


REFUSALS = [
    ((matrix(), matrix()), "takes 3 arguments (`A`, `B`, `factor`), but got 2"),
    (([1.0], matrix(), 1), "`A` must be a tensor, but got an object of type list"),
    ((matrix(), None, 1), "`B` must be a tensor, but got None"),
    ((3, matrix(), 1), "`A` must be a tensor, but got 3"),
    ((matrix(dtype="float64"), matrix(), 1), "`A` must have dtype float32, but got float64"),
    ((matrix(dtype=ml_dtypes.bfloat16), matrix(), 1), "`A` must have dtype float32, but got bfloat16"),
    ((matrix(dtype="complex64"), matrix(), 1), "`A` must have dtype float32, but got complex64"),
    ((Foreign(matrix(dtype="complex64")), matrix(), 1), "`A` must have dtype float32, but got complex64"),
    ((matrix(dtype=">f4"), matrix(), 1), "`A` must have dtype float32, but got float32 in the other byte order"),
    ((matrix()[0], matrix(), 1), "`A` must have rank 2, but got rank 1, with shape (8,)"),
    ((matrix(), matrix(4, 6), 1), "`B` must have shape (4, 8) (n = 8, from `A`), but got (4, 6)"),
    ((matrix(8, 4).T, matrix(), 1), "`A` must have strides (8, 1) (n = 8, from `A`), in elements, but got (1, 4)"),
    ((matrix()[::-1], matrix(), 1), "but got (-8, 1)"),
    ((np.zeros(129, "uint8")[1:].view("float32").reshape(4, 8), matrix(), 1), "`A` must have elements aligned to 4"),
    ((matrix(), read_only(matrix()), 1), "`B` is written by the kernel and must be writable"),
    ((*shifted_pair(), 1), "`B` is written by the kernel, but partly overlaps `A`"),
    ((matrix(), matrix(), 2**15), "`factor` must be in the range of int16, -32768 to 32767, but got 32768"),
    ((matrix(), matrix(), -(2**70)), "but got an integer of more than 64 bits"),
    ((matrix(), matrix(), 1.5), "`factor` must be a scalar of type int16, but got the float 1.5"),
    ((matrix(), matrix(), matrix()), "`factor` must be a scalar of type int16, but got a tensor of shape (4, 8)"),
    ((as_strided(matrix(), (2**31, 1), (0, 4)), matrix(), 1), "`A` makes the size `m` 2147483648"),
]


@pytest.mark.parametrize("arguments, message", REFUSALS, ids=range(len(REFUSALS)))
def test_a_wrong_argument_is_named_with_what_was_expected_and_what_came(dense, arguments, message):
    with pytest.raises(tegula.Error, match=re.escape(message)):
        dense(*arguments)


def test_four_bit_elements_padded_to_bytes_are_refused(dense):
    def export(**_):
        capsule = np.zeros((4, 8), "uint8").__dlpack__(max_version=(1, 0))
        pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        header = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
        ctypes.c_uint64.from_address(header + 24).value = 4  # The flags.
        (ctypes.c_uint8 * 4).from_address(header + 52)[:] = [17, 4, 2, 0]  # float4_e2m1fn, in two lanes.
        return capsule

    padded = Foreign(matrix())
    padded.__dlpack__ = export
    with pytest.raises(tegula.Error, match="one element to a byte"):
        dense(padded, matrix(), 1)


def test_keywords_are_refused(dense):
    with pytest.raises(tegula.Error, match="by position, but got `factor=`"):
        dense(matrix(), matrix(), factor=2)


@pytest.mark.parametrize("wrap", [Foreign, OldForeign])
def test_dlpack_arrays_are_read_and_written_in_place(dense, wrap):
    a, b = matrix(), np.zeros((4, 8), "float32")
    dense(wrap(a), wrap(b), np.int8(-3))
    np.testing.assert_array_equal(b, a * -3)
    with pytest.raises(tegula.Error, match=r"`B`.*read-?only"):
        dense(a, wrap(read_only(b)), 1)


def test_every_legal_view_works_with_one_kernel(strided):
    memory = matrix(6, 264)
    views = {
        "dense": memory,
        "read-only": read_only(memory.copy()),
        "padded rows": memory[:, :200],
        "an address off by one element": memory[:, 1:201],
        "an odd stride": matrix(6, 131)[:, :130],
        "broadcast rows": np.broadcast_to(memory[0], (3, 264)),
        "any stride on an axis of extent 1": as_strided(memory, (1, 264), (-28, 4)),
        "one column": as_strided(memory, (5, 1), (8, 400)),
        "no rows": memory[:0],
        "no columns": memory[:, :0].T.T,
    }
    for name, a in views.items():
        b = np.full(a.shape, np.nan, "float32")
        strided(a, b, 2)
        np.testing.assert_array_equal(b, a * 2, err_msg=name)


def test_an_output_may_be_its_input_or_interleave_with_it_but_not_partly_overlap(strided):
    memory, before = matrix(4, 64), matrix(4, 64)
    strided(memory[:, :32], memory[:, :32], 2)
    strided(memory[:, :32], memory[:, 32:], 3)
    np.testing.assert_array_equal(memory, np.hstack([before[:, :32] * 2, before[:, :32] * 6]))
    with pytest.raises(tegula.Error, match="partly overlaps `A`"):
        strided(memory[:, :32], memory[:, 31:63], 1)
    with pytest.raises(tegula.Error, match="its elements overlap"):
        strided(before, as_strided(memory, (4, 64), (0, 4)), 1)
    with pytest.raises(tegula.Error, match="`A` makes the size `a_step` -64"):
        strided(before[::-1], memory, 1)


def test_overlap_is_decided_as_numpy_decides_it(rng):
    m, n, *steps = T.dynamic("m, n, s0, s1, s2, s3")

    @T.prim_func
    def touch(A: T.StridedTensor((m, n), steps[:2], "int8"), B: T.StridedTensor((m, n), steps[2:], "int32")):
        with T.Kernel(1):
            B[0, 0] = A[0, 0]

    kernel = tegula.compile(touch, target="cpu")
    memory = np.zeros(1024, "int32")
    verdicts = set()
    for _ in range(500):
        shape = rng.integers(1, 5, 2)
        a = as_strided(memory.view("int8")[rng.integers(200) :], shape, rng.integers(0, 90, 2))
        b = as_strided(memory[rng.integers(50) :], shape, 4 * rng.integers(1, 30, 2))
        try:
            kernel(a, b)
            refused = False
        except tegula.Error:
            refused = True
        places = np.add.outer(*(np.arange(extent) * stride for extent, stride in zip(shape, b.strides, strict=True)))
        assert refused == (np.shares_memory(a, b) or np.unique(places).size < b.size)
        verdicts.add(refused)
    assert verdicts == {False, True}


@pytest.mark.parametrize("grid", [(1, 70_000, 1), (2, 1, 66_000), (3, 0, 2), (-2, -3, 1)], ids=str)
def test_a_grid_axis_may_exceed_65535_or_be_empty(count_blocks, grid):
    visits = np.zeros(np.maximum(grid, 1)[::-1], "int32")
    count_blocks(visits, *grid)
    np.testing.assert_array_equal(visits, int(min(grid) > 0))


def test_a_grid_too_large_for_the_device_is_refused(count_blocks):
    with pytest.raises(tegula.Error, match="4294967296 blocks"):
        count_blocks(np.zeros((1, 1, 1), "int32"), 65536, 65536, 1)


def test_a_grid_beyond_64_bits_is_refused():
    def marking(grid_of):
        @T.prim_func
        def mark(Seen: T.Tensor(1, "int32"), count: T.uint64, scale: T.float32):
            with T.Kernel(*grid_of(count)):
                Seen[0] = scale

        return tegula.compile(mark, out_idx=0, target="cpu")

    with pytest.raises(tegula.Error, match=f"has {2**64} blocks"):
        marking(lambda _: (2**22, 2**21, 2**21))
    kernel = marking(lambda count: [count])
    with pytest.raises(tegula.Error, match=f"`count` sizes a grid .* but got .*{2**63}"):
        kernel(2**63, 1.0)
    assert kernel(1, np.longdouble(7))[0] == 7


def test_a_product_takes_empty_and_misaligned_matrices(compile_for, rng):
    m, k = T.dynamic("m, k")

    @T.prim_func
    def gemm(A: T.Tensor((m, k), "float16"), B: T.Tensor((k, 64), "float16"), C: T.Tensor((m, 64), "float32")):
        with T.Kernel(T.ceildiv(m, 64)) as y:
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for step in T.Pipelined(T.ceildiv(k, 32), num_stages=3):
                T.copy(A[y * 64, step * 32], a)
                T.copy(B[step * 32, 0], b)
                T.gemm(a, b, c)
            T.copy(c, C[y * 64, 0])

    def shifted(array, elements):
        memory = np.empty(array.size + elements, array.dtype)
        memory[elements:] = array.ravel()
        return memory[elements:].reshape(array.shape)

    kernel = compile_for(gemm)
    for rows, depth, shifts in [
        (0, 64, [0] * 3),
        (70, 0, [0] * 3),
        (70, 40, [0] * 3),
        *[(70, 40, s) for s in np.eye(3, dtype=int)],
    ]:
        a, b = (rng.integers(-3, 4, shape).astype("float16") for shape in [(rows, depth), (depth, 64)])
        arrays = list(map(shifted, [a, b, np.full((rows, 64), np.nan, "float32")], shifts))
        kernel(*arrays)
        np.testing.assert_array_equal(arrays[2], a.astype("float32") @ b)


def test_a_tensor_may_be_declared_empty(compile_for):
    @T.prim_func
    def total(A: T.Tensor((0, 8), "float32"), B: T.Tensor((8,), "float32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_fragment((4, 8), "float32")
            sums = T.alloc_fragment((8,), "float32")
            T.copy(A[0, 0], tile)
            T.reduce_sum(tile, sums, dim=0)
            T.copy(sums, B)

    assert compile_for(total, out_idx=-1)(np.zeros((0, 8), "float32")).tolist() == [0] * 8


def test_a_new_dynamic_size_of_the_same_alignment_compiles_nothing(strided, cache_folder):
    def files_after(*shapes):
        for shape in shapes:
            a, b = matrix(*shape), matrix(*shape)
            strided(a, b, 3)
            np.testing.assert_array_equal(b, a * 3)
        return sorted(cache_folder.rglob("*"))

    before = files_after((3, 5), (9, 256), (1, 1), (0, 3))
    assert files_after((7, 13), (2, 1001), (5, 512), (2, 1024)) == before


def test_scalars_of_every_type_arrive_rounded_as_numpy_rounds_them(rng):
    @T.prim_func
    def keep(
        Out: T.Tensor((6,), "float64"), Whole: T.Tensor((3,), "int64"),
        a: T.float64, b: T.float32, c: T.float16, d: T.bfloat16, e: T.float8_e4m3fn, f: T.float8_e5m2,
        g: T.bool, h: T.int8, i: T.uint64,
    ):  # fmt: skip
        with T.Kernel(1):
            Out[0], Out[1], Out[2], Out[3], Out[4], Out[5] = a, b, c, d, e, f
            Whole[0], Whole[1], Whole[2] = g, h, i

    kernel = tegula.compile(keep, out_idx=[0, 1], target="cpu")
    types = ["float64", "float32", "float16", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
    ties = [1 + 2.0**-bits * odd for bits in (3, 4, 8, 11) for odd in (1, 3)]
    for value in [0.0, 448, -7, np.nan, *ties, *(rng.standard_normal(200) * 2.0 ** rng.integers(-28, 6, 200))]:
        value = np.float32(value)
        out, whole = kernel(*[value] * 6, True, -128, 2**64 - 2)
        np.testing.assert_array_equal(out, [float(value.astype(dtype)) for dtype in types])
        np.testing.assert_array_equal(whole, [1, -128, -2])
    with pytest.raises(tegula.Error, match="`c` must be in the range of float16, but got 65520"):
        kernel(0, 0, 65520, 0, 0, 0, False, 0, 0)
    with pytest.raises(tegula.Error, match="`i` must be in the range of uint64"):
        kernel(0, 0, 0, 0, 0, 0, False, 0, -1)


def test_outputs_are_allocated_from_sizes_that_only_a_formula_gives():
    n = T.dynamic("n")

    @T.prim_func
    def lengths(
        Halves: T.Tensor((n, 2), "bfloat16"),
        Offsets: T.Tensor((n + 1,), "int32"),
        Padded: T.StridedTensor((n, 1), (4, 1), "int32"),
    ):
        with T.Kernel(n) as i:
            Padded[i, 0] = Offsets[i + 1] - Offsets[i]
            Halves[i, 0] = Halves[i, 1] = (Offsets[i + 1] - Offsets[i]) * 0.5

    kernel = tegula.compile(lengths, out_idx=[-1, 0], target="cpu")
    padded, halves = kernel(np.array([0, 3, 4, 9], "int32"))
    assert (padded.tolist(), padded.strides) == ([[3], [1], [5]], (16, 4))
    assert (halves.dtype, halves.tolist()) == (ml_dtypes.bfloat16, [[1.5] * 2, [0.5] * 2, [2.5] * 2])
    assert kernel(np.zeros(1, "int32"))[0].shape == (0, 1)
    with pytest.raises(tegula.Error, match=r"`Offsets` must have shape \(1,\)"):
        kernel(np.zeros(0, "int32"))


def test_packed_tensors_come_as_bytes_and_pointers_as_tensors(compile_for):
    @T.prim_func
    def unpack(Packed: T.Tensor((2, 4), "int4"), address: T.ptr):
        with T.Kernel(1, threads=32):
            Out = T.make_tensor(address, (2, 4), "int32")
            for i, j in T.Parallel(2, 4):
                Out[i, j] = Packed[i, j]

    kernel = compile_for(unpack)
    out = np.zeros((2, 4), "int32")
    kernel(np.array([[0x21, 0x43], [0xF8, 0x07]], "uint8"), out)
    assert out.tolist() == [[1, 2, 3, 4], [-8, -1, 7, 0]]
    with pytest.raises(tegula.Error, match=r"shape \(2, 2\), with two elements to a byte, but got \(2, 4\)"):
        kernel(np.zeros((2, 4), "uint8"), out)
    with pytest.raises(tegula.Error, match="but got int4 with one element to a byte"):
        kernel(np.zeros((2, 4), ml_dtypes.int4), out)


def test_many_threads_may_call_while_the_general_variant_compiles():
    kernel = tegula.compile(scale_program(), target="cpu")

    def work(seed):
        a = matrix(1, 64 * 300 + 1)[0, seed % 2 :][: 64 * 300].reshape(64, 300)
        b = np.zeros_like(a)
        for factor in range(50):
            kernel(a, b, factor)
            np.testing.assert_array_equal(b, a * factor)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


@pytest.mark.parametrize("dtype", ["int4", "uint8"])
def test_bytes_that_a_gpu_accesses_as_words_must_be_aligned(dtype, compile_for):
    @T.prim_func
    def main(Out: T.Tensor((32,), dtype)):
        with T.Kernel(1):
            words = Out if dtype == "int4" else T.view(Out, (8,), "int32")
            for i in T.Parallel(words.shape[0]):
                words[3 * i % words.shape[0]] = -1  # No thread has both halves of a byte.

    kernel, count = compile_for(main), 16 if dtype == "int4" else 32
    memory = np.zeros(16, "int32").view("uint8")
    kernel(memory[4 : 4 + count])
    assert memory.sum() == 255 * count
    if compile_for.keywords["target"] != "cpu":
        with pytest.raises(tegula.Error, match="`Out` is accessed 4 bytes at a time and must be aligned"):
            kernel(memory[1 : 1 + count])


def test_an_output_too_large_to_count_is_refused():
    @tegula.jit(target="cpu", out_idx=-1)
    def make():
        n = T.dynamic("n")

        @T.prim_func
        def main(A: T.StridedTensor((n,), (0,), "uint8"), Out: T.Tensor((n, n, n), "float32")):
            with T.Kernel(1):
                Out[0, 0, 0] = A[0]

        return main

    with pytest.raises(tegula.Error, match="which no memory holds"):
        make()(np.broadcast_to(np.uint8(1), 2**31 - 1))


def test_in_place_is_right_where_many_threads_compute_one_element(compile_for):
    @T.prim_func
    def main(X: T.Tensor((12,), "int32"), Y: T.Tensor((12,), "int32"), Z: T.Tensor((8, 64), "int32")):
        with T.Kernel(4) as block:
            Y[8 + block] = X[8 + block] + 1
        with T.Kernel(1):
            row = T.alloc_fragment(8, "int32")
            for i in T.Parallel(8):
                row[i] = X[i] + 1
                Y[i] = row[i]
            for i, j in T.Parallel(8, 64):
                Z[i, j] = row[i]

    both, z = np.zeros(12, "int32"), np.zeros((8, 64), "int32")
    compile_for(main)(both, both, z)
    assert (both == 1).all() and (z == 1).all()
