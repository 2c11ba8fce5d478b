"""What the slots of one thread share: their loads, and the serial loops in their iterations."""

import numpy as np
import pytest

import tegula
import tegula.language as T


def simulated(program, target="cuda:sm_80"):
    return tegula.compile(program, out_idx=-1, target=target, simulate=True)


def widths(kernel):
    return {entry.subject: int(entry.choice.split()[0]) for entry in kernel.report.accesses}


@pytest.mark.parametrize("target", ["cuda:sm_80", "metal"])
@pytest.mark.parametrize("columns", [1024, 1000])
def test_a_serial_loop_goes_outside_the_slots_with_each_slots_own_values(target, columns, rng):
    rows = T.dynamic("rows")

    @T.prim_func
    def main(A: T.Tensor((rows, columns)), W: T.Tensor((rows,)), Skip: T.Tensor((columns,)), Out: T.Tensor((columns,))):
        with T.Kernel(1):
            outer = T.alloc_var("float32")
            for j in T.Parallel(1024):
                if j < columns:
                    start = A[0, j] * 2
                    total = T.alloc_var("float32", init=start)
                    outer = 1
                    for k in T.serial(rows):
                        total += A[k, j] * W[k]
                        outer += 1
                    if Skip[j] > 0:
                        for k in T.serial(2):
                            total -= W[k]
                    Out[j] = total + start + outer

    a, w, skip = (rng.integers(-4, 5, shape).astype("float32") for shape in [(5, columns), 5, columns])
    kernel = simulated(main, target)
    np.testing.assert_array_equal(kernel(a, w, skip), 4 * a[0] + w @ a + 6 - (skip > 0) * w[:2].sum())
    assert {entry.choice for entry in kernel.report.accesses if entry.subject == "load A"} == {
        "16 bytes for each thread"
    }


def test_a_scale_is_read_once_for_its_row_and_before_the_product_ends(rng):
    rows = T.dynamic("rows")

    @T.prim_func
    def main(
        A: T.Tensor((rows, 128), "float16"),
        B: T.Tensor((64, 128), "float16"),
        S: T.Tensor((rows, 2)),
        C: T.Tensor((rows, 64)),
    ):
        with T.Kernel(T.ceildiv(rows, 64)) as block:
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            part, total = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            T.clear(total)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[block * 64, k * 64], a)
                T.copy(B[0, k * 64], b)
                T.gemm(a, b, part, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(64, 64):
                    total[i, j] += part[i, j] * S[block * 64 + i, k]
            T.copy(total, C[block * 64, 0])

    a, b = (rng.integers(-3, 4, (count, 128)).astype("float16") for count in (70, 64))
    scales = rng.integers(1, 4, (70, 2)).astype("float32")
    kernel = simulated(main, "cuda:sm_90a")
    np.testing.assert_array_equal(kernel(a, b, scales), (a * scales.repeat(64, axis=1)) @ b.T)
    code = kernel.kernel_source.partition("main_kernel")[2]
    assert code.count("S[") == 1 and code.index("S[") < code.index("wait_matrix")


@pytest.mark.parametrize("offset", [0, 1])
def test_a_tensor_at_an_address_moves_in_vectors_where_that_is_aligned(offset, rng):
    @T.prim_func
    def main(Table: T.Tensor((1,), "int64"), width: T.int32, Out: T.Tensor((2, 512))):
        with T.Kernel(1):
            rows = T.make_tensor(Table[0], (2, width), "float32")
            held = T.alloc_fragment((2, 512), "float32")
            T.copy(rows[0, 0], held)
            T.copy(held, Out)

    kernel = simulated(main)
    for width in (512, 510):
        data = rng.standard_normal(2 * width + 1).astype("float32")[offset:][: 2 * width].reshape(2, width)
        np.testing.assert_array_equal(
            kernel(np.array([data.ctypes.data]), width), np.pad(data, [(0, 0), (0, 512 - width)])
        )
    assert widths(kernel)["load rows"] == 16


def test_accesses_that_are_apart_need_no_barrier_and_move_in_vectors(rng):
    @T.prim_func
    def main(Mix: T.Tensor((8,)), X: T.Tensor((8, 1024))):
        with T.Kernel(1):
            mix = T.alloc_fragment(8, "float32")
            T.copy(Mix, mix)
            for row in T.serial(8):
                for j in T.Parallel(512):
                    low, high = X[row, j], X[row, j + 512]
                    scale = mix[row]
                    if row < 7:
                        X[row, j], X[row, j + 512] = high * scale, low

    mix, x = (rng.integers(-4, 5, shape).astype("float32") for shape in [8, (8, 1024)])
    expected = np.vstack([np.hstack([x[:7, 512:] * mix[:7, None], x[:7, :512]]), x[7:]])
    kernel = tegula.compile(main, target="cuda:sm_80", simulate=True)
    kernel(mix, x)
    np.testing.assert_array_equal(x, expected)
    assert widths(kernel)["store X"] == 16 and "sync_block" not in kernel.kernel_source


def test_rows_that_overlap_from_round_to_round_keep_their_barrier(rng):
    @T.prim_func
    def main(X: T.Tensor((1024,))):
        with T.Kernel(1):
            for step in T.serial(4):
                for j in T.Parallel(256):
                    X[step * 255 + j] *= 2

    x, expected = np.ones(1024, "float32"), np.ones(1024, "float32")
    for step in range(4):
        expected[step * 255 :][:256] *= 2
    tegula.compile(main, target="cuda:sm_80", simulate=True)(x)
    np.testing.assert_array_equal(x, expected)


def test_a_threads_own_loop_along_a_row_moves_in_vectors_with_no_guard(rng):
    @T.prim_func
    def main(X: T.Tensor((16, 64)), Y: T.Tensor((16, 64))):
        with T.Kernel(1):
            thread = T.get_thread_binding()
            row = thread // 8
            total = T.alloc_var("float32")
            for k in T.serial(8):
                total += X[row, (thread - row * 8) * 8 + k]
                Y[row, (thread - row * 8) * 8 + k] = total

    x = rng.integers(-4, 5, (16, 64)).astype("float32")
    kernel = simulated(main)
    np.testing.assert_array_equal(kernel(x), x.reshape(-1, 8).cumsum(axis=1).reshape(16, 64))
    assert (
        widths(kernel) == {"load X": 16, "store Y": 16}
        and "if (" not in kernel.kernel_source.partition("main_kernel")[2]
    )
