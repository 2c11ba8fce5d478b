"""PTX's matrix instructions by hand, and the emitters that write them. Expected places are from the PTX ISA."""

import functools

import numpy as np
import pytest

import tegula
import tegula.language as T
from support.devices import needs_vulkan
from tegula.language import _emitters

LANE = np.arange(32)


@T.prim_func
def matrix_copies(
    X: T.Tensor((2, 32, 8), "int16"), Held: T.Tensor((64, 14), "int16"), Y: T.Tensor((2, 32, 8), "int16")
):
    with T.Kernel(1, threads=64):
        rows = T.alloc_shared((2, 32, 8), "int16")
        back = T.alloc_shared((2, 32, 8), "int16")
        words = T.alloc_local((7,), "uint32")
        thread = T.get_thread_binding()
        warp, lane = thread // 32, thread % 32
        T.copy(X, rows)
        T.ptx_ldmatrix(T.bool(False), 4, T.access_ptr(rows[warp, 31 - lane, 0], "r"), T.access_ptr(words[0], "w"))
        T.ptx_ldmatrix(True, 2, T.access_ptr(rows[warp, lane, 0], "r"), words.access_ptr("w", offset=4))
        T.ptx_ldmatrix(False, 1, T.address_of(rows[1 - warp, lane, 0]), T.address_of(words[6]))
        T.copy(T.view(words, (14,), "int16"), Held[thread, :])
        T.ptx_stmatrix(True, 4, T.access_ptr(back[warp, lane, 0], "w"), T.access_ptr(words[0], "r"))
        T.copy(back, Y)


def check_copies(kernel):
    x = np.arange(512, dtype="int16").reshape(2, 32, 8)
    held, y = kernel(x)
    reversed_rows = x[:, ::-1].reshape(2, 4, 8, 8)
    matrices = [reversed_rows, x.reshape(2, 4, 8, 8)[:, :2].swapaxes(2, 3), x[::-1, None, :8]]
    expected = np.concatenate(matrices, axis=1).reshape(2, 7, 32, 2).swapaxes(1, 2)
    np.testing.assert_array_equal(held, expected.reshape(64, 14))
    np.testing.assert_array_equal(y, reversed_rows.swapaxes(2, 3).reshape(2, 32, 8))


def test_matrix_copies_give_each_lane_its_cells(compile_for):
    check_copies(compile_for(matrix_copies, out_idx=[1, 2]))


def test_mma_takes_each_lanes_registers(compile_for, rng):
    @T.prim_func
    def main(A: T.Tensor((32, 8), "float16"), B: T.Tensor((32, 2), "uint32"), C: T.Tensor((32, 4), "float32")):
        with T.Kernel(1, threads=32):
            a, b, c = T.alloc_local((8,), "float16"), T.alloc_local((2,), "uint32"), T.alloc_local((8,), "float32")
            lane = T.get_thread_binding()
            T.copy(A[lane, :], a)
            T.copy(B[lane, :], b)
            T.fill(c, 1)
            T.ptx_mma(
                "float32",
                "m16n8k16",
                "row",
                "col",
                "fp16",
                "fp16",
                "fp32",
                a.data,
                0,
                b.data,
                0,
                c.data,
                4,
                T.bool(False),
            )
            T.copy(c[4:8], C[lane, :])

    a, b = (rng.integers(-4, 5, shape).astype("float16") for shape in [(16, 16), (16, 8)])
    group, pair, slot = LANE[:, None] // 4, LANE[:, None] % 4 * 2, np.arange(8)
    own_a = a[group + slot // 2 % 2 * 8, pair + slot % 2 + slot // 4 * 8]
    own_b = b[pair + slot[:4] % 2 + slot[:4] // 2 * 8, group]
    kernel = compile_for(main, out_idx=-1)
    sums = (a.astype("float32") @ b + 1)[group + slot[:4] // 2 * 8, pair + slot[:4] % 2]
    np.testing.assert_array_equal(kernel(own_a, own_b.view("uint32")), sums)
    assert kernel.report.gemms[0].choice == ("fma" if kernel.target == "cpu" else "mma.sync.m16n8k16")


def emitted(dtype, sums, flip_a, flip_b, columns, chunk, kind=None):
    """Two blocks of 2 x 2 warps, and two chunks. With a `kind`, B comes in tiles."""
    settings = dtype, dtype, sums, flip_a, flip_b, 2, 2, 32, columns, chunk
    if kind is None:
        emitter = T.TensorCoreIntrinEmitter(*settings, is_m_first=flip_a)
    else:
        emitter = T.TensorCoreIntrinEmitterWithLadderTransform(*settings, transform_kind_b=kind)
    N, K = 2 * columns, 2 * chunk
    a_shape = (chunk, 64) if flip_a else (64, chunk)
    b_shape = (N // 16, chunk // 16, 16, 16) if kind else (N, chunk) if flip_b else (chunk, N)

    @T.prim_func
    def main(A: T.Tensor((2, 2, *a_shape), dtype), B: T.Tensor((2, *b_shape), dtype), C: T.Tensor((128, N), sums)):
        with T.Kernel(2, threads=emitter.threads) as block:
            a, b = T.alloc_shared(a_shape, dtype), T.alloc_shared(b_shape, dtype)
            if a_shape[1] * T.dtype(dtype).bytes % 32 == 0:
                T.annotate_layout(
                    {a: T.Layout(a_shape, lambda i, j: _emitters.get_swizzle_layout(i, j, a_shape[1], dtype))}
                )
            own_a = T.alloc_local(emitter.warp_rows * emitter.local_size_a, dtype)
            own_b = T.alloc_local(emitter.warp_cols * emitter.local_size_b, dtype)
            own_c = T.alloc_local(emitter.warp_rows * emitter.warp_cols * emitter.local_size_out, sums)
            T.clear(own_c)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[block, k, :, :], a)
                T.copy(B[(k, *[slice(None)] * len(b_shape))], b)
                for step in T.serial(chunk // emitter.micro_size_k):
                    emitter.ldmatrix_a(own_a, a, step)
                    emitter.ldmatrix_b(own_b, b, step)
                    emitter.mma(own_a, own_b, own_c)
            emitter.stmatrix(own_c, C, pid_m=block, pid_n=0)

    return main, N, K


def check_emitted(compile_for, rng, dtype, sums, flip_a, flip_b, columns, chunk, kind=None):
    main, N, K = emitted(dtype, sums, flip_a, flip_b, columns, chunk, kind)
    a, b = (rng.integers(-3, 4, shape).astype(dtype) for shape in [(128, K), (K, N)])
    a_tiles, b_tiles = a.reshape(2, 64, 2, chunk).swapaxes(1, 2), b.reshape(2, chunk, N)
    a_tiles, b_tiles = a_tiles.swapaxes(2, 3) if flip_a else a_tiles, b_tiles.swapaxes(1, 2) if flip_b else b_tiles
    if kind:
        # The axes of a tile: its half of N, its column, its half of K, the lane of a quad, and the member of a pair.
        order = {1: (0, 1, 2, 3, 4), 2: (0, 2, 1, 3, 4), 3: (1, 3, 0, 2, 4)}[kind]
        b_tiles = b_tiles.reshape(2, N // 16, 16, chunk // 16, 16).swapaxes(2, 3)
        b_tiles = b_tiles.reshape(-1, 2, 8, 2, 4, 2).transpose(0, *(axis + 1 for axis in order)).reshape(b_tiles.shape)
    kernel = compile_for(main, out_idx=-1)
    np.testing.assert_array_equal(kernel(a_tiles.copy(), b_tiles.copy()), a.astype("float64") @ b)
    return kernel


@pytest.mark.parametrize(
    "case",
    [
        ("float16", "float32", False, True, 16, 32),
        ("float16", "float16", True, False, 8, 8),
        ("int8", "int32", False, False, 16, 64),
        ("int8", "int32", True, True, 24, 16),
        ("float32", "float32", False, True, 16, 4),
        ("float64", "float64", False, False, 8, 8),
    ],
    ids=str,
)
def test_an_emitter_writes_a_gemm(compile_for, rng, case):
    kernel = check_emitted(compile_for, rng, *case)
    assert kernel.report.gemms[0].choice.startswith("fma" if kernel.target == "cpu" else "mma.sync")
    assert "test_instructions.py" in str(kernel.report)


@pytest.mark.parametrize("kind", [1, 2, 3])
@pytest.mark.parametrize("place", [{"target": "cpu"}, {"target": "cuda:sm_80", "simulate": True}], ids=["cpu", "sm_80"])
def test_an_emitter_reads_rearranged_tiles(place, kind, rng):
    check_emitted(functools.partial(tegula.compile, **place), rng, "float16", "float32", False, True, 16, 32, kind)


@pytest.mark.parametrize(
    "place", [{"target": "metal", "simulate": True}, pytest.param({"target": "vulkan"}, marks=needs_vulkan)], ids=str
)
def test_the_instructions_run_on_gpus_that_lack_them(place, rng):
    compile_for = functools.partial(tegula.compile, **place)
    check_copies(compile_for(matrix_copies, out_idx=[1, 2]))
    check_emitted(compile_for, rng, "float16", "float32", False, False, 8, 16)


@pytest.mark.parametrize("annotated", [True, False])
def test_an_emitter_multiplies_fragments(annotated, rng):
    emitter = T.TensorCoreIntrinEmitter(accum_dtype="float32", warp_row_tiles=32, warp_col_tiles=16, chunk=32)

    @T.prim_func
    def main(A: T.Tensor((64, 32), "float16"), B: T.Tensor((32, 32), "float16"), C: T.Tensor((64, 32), "float32")):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_fragment((64, 32), "float16"), T.alloc_fragment((32, 32), "float16")
            c = T.alloc_fragment((64, 32), "float32")
            if annotated:
                T.annotate_layout({a: emitter.make_mma_load_layout(a, "A"), b: emitter.make_mma_load_layout(b, "B")})
                T.annotate_layout({c: emitter.make_mma_store_layout(c)})
            T.copy(A, a)
            T.copy(B, b)
            T.fill(c, 1)
            emitter.mma(a, b, c, 0)
            for row, column in T.grid(emitter.warp_rows, emitter.warp_cols):
                emitter.mma_atom(a, b, c, row, column, 1)
            emitter.stmatrix(c, C)

    a, b = (rng.integers(-3, 4, shape).astype("float16") for shape in [(64, 32), (32, 32)])
    kernel = tegula.compile(main, out_idx=-1, target="cuda:sm_80", simulate=True)
    np.testing.assert_array_equal(kernel(a, b), a.astype("float32") @ b + 1)
    assert not annotated or kernel.report.conversions == []


def test_an_emitters_layouts_say_where_it_puts_each_element():
    emitter = T.TensorCoreIntrinEmitter(accum_dtype="float32", warp_row_tiles=32, warp_col_tiles=16, chunk=32)

    @T.prim_func
    def main(Owners: T.Tensor((64, 32), "int32")):
        with T.Kernel(1, threads=128):
            own = T.alloc_local((16,), "int32")
            T.fill(own, T.get_thread_binding())
            emitter.stmatrix(own, Owners)

    owners = tegula.compile(main, out_idx=0, target="cpu")()
    sums = emitter.make_mma_store_layout(owners)
    assert all(sums.map_forward_thread(i, j) == owners[i, j] for i in range(0, 64, 3) for j in range(32))
    assert _emitters.get_ldmatrix_offset("B", 9, 3, 0, "int8", transposed=True) == (1, 19)
    assert [_emitters.get_ldmatrix_offset("A", 17, 0, 0, "half", flip) for flip in (False, True)] == [(1, 8), (9, 0)]
    a, b = (emitter.make_mma_load_layout(None, name) for name in "AB")
    assert (a.get_input_shape(), b.get_input_shape(), a.get_thread_size()) == ([64, 32], [32, 32], 128)
    assert (a.map_forward_thread(41, 21), b.map_forward_thread(21, 19)) == (32 + 4 + 2, 64 + 3 * 4 + 2)


@pytest.mark.parametrize(
    "shape, scope, offset, message",
    [
        ("m16n8k32", T.alloc_local, 0, "no supported mma.sync of the shape m16n8k32 multiplies float16"),
        ("m16n8k16", T.alloc_fragment, 0, "a thread's own array, and `a` is none"),
        ("m16n8k16", T.alloc_local, 2, "takes 16 bytes of `a` from element `2`"),
    ],
)
def test_a_wrong_mma_is_refused(shape, scope, offset, message):
    with pytest.raises(tegula.Error, match=rf"test_instructions.py:\d+: .*{message}"):

        @T.prim_func
        def main():
            with T.Kernel(1, threads=32):
                a = scope((8,), "float16")
                c = T.alloc_local((4,), "float32")
                T.ptx_mma("float32", shape, "row", "col", "fp16", "fp16", "fp32", a.data, offset, a.data, 0, c.data, 0)
