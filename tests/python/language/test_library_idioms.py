"""Smaller parts of the language that libraries use."""

import numpy as np
import pytest

import tegula
import tegula.language as T
from support.devices import on_host
from tegula.layout import make_gemm_fragment_8x8, make_gemm_fragment_8x8_transposed


def nth_set_bit(mask, base, offset):
    places = range(base, 32) if offset > 0 else range(base, -1, -1) if offset else [base]
    found = [place for place in places if mask >> place & 1]
    return (found[max(abs(offset) - 1, 0) :] or [2**32 - 1])[0]


def test_roundings_and_bit_searches(compile_for, rng):
    @T.prim_func
    def program(
        X: T.Tensor((64,), "float32"),
        M: T.Tensor((64,), "uint32"),
        Y: T.Tensor((4, 64), "float32"),
        B: T.Tensor((2, 64), "uint32"),
    ):
        T.func_attr({"tir.noalias": True})
        with T.Kernel(threads=32):
            for i in T.Parallel(64):
                x = T.__ldg(X[i])
                Y[0, i] = T.round(x, "ties-away-from-zero")
                Y[1, i] = T.clamp_symmetric(x, 2)
                Y[2, i] = T.cast(x, "tfloat32", round="rn", sat=False)
                Y[3, i] = T.where(x > 0, T.floor(x, dtype="float32"), -1)
                B[0, i] = T.__ffs(M[i])
                B[1, i] = T.__fns(M[i], i % 32, i % 7 - 3)

    x = np.concatenate([[0.5, -2.5, 0.49999997, np.nan, 1 + 2**-11, 1 + 3 * 2**-11], rng.uniform(1, 9, 58)])
    x, masks = x.astype("float32"), rng.integers(0, 2**32, 64, dtype="uint32") * (np.arange(64) > 0)
    y, found = compile_for(program, out_idx=[2, 3])(x, masks)
    away = np.copysign(np.floor(abs(x.astype("float64")) + 0.5), x)
    np.testing.assert_array_equal(y, [away, x.clip(-2, 2), x.astype("float16"), np.where(x > 0, np.floor(x), -1)])
    np.testing.assert_array_equal(found[0], [(mask & -mask).bit_length() for mask in masks.tolist()])
    np.testing.assert_array_equal(found[1], [nth_set_bit(int(masks[i]), i % 32, i % 7 - 3) for i in range(64)])


@T.meta_class
class Tally:
    def __init__(self):
        self.count = T.alloc_var("int32")

    def add_odd(self, value):
        if value % 2 == 1:
            self.count[0] += 1


def test_a_scheduler_walks_panels_and_a_meta_class_branches(compile_for):
    @T.prim_func
    def program(Places: T.Tensor((3, 5), "int32"), Odd: T.Tensor((4,), "int32")):
        with T.Kernel(4, threads=1) as block:
            walk, tally = T.PersistentTileScheduler(3, 5, num_workers=4, swizzle_size=2), Tally()
            walk.init(block)
            while walk.valid():
                Places[walk.m_idx, walk.n_idx] = walk.current_iter * 4 + block
                tally.add_odd(walk.linear_idx)
                walk.next_tile()
            Odd[block] = tally.count[0]

    (kernel,) = tegula.par_compile([program], out_idx=[0, 1], **compile_for.keywords)
    places, odd = map(on_host, kernel())
    np.testing.assert_array_equal(places, [[0, 1, 6, 7, 12], [2, 3, 8, 9, 13], [4, 5, 10, 11, 14]])
    np.testing.assert_array_equal(odd, [0, 4, 0, 3])


def test_the_layouts_of_one_matrix_are_each_others_transpose():
    assert make_gemm_fragment_8x8().map_forward_thread(3, 5) == 14
    assert make_gemm_fragment_8x8_transposed().map_forward_thread(5, 3) == 14


def test_teams_that_place_their_own_barriers_meet_at_sync_threads():
    @T.prim_func
    def program(X: T.Tensor((1,), "int32"), Y: T.Tensor((256,), "int32")):
        with T.Kernel(1, threads=256):
            thread, first = T.get_thread_binding(), T.alloc_shared((1,), "int32")
            if thread < 128:
                T.sync_threads(4, 128)  # This team's alone.
                if thread == 0:
                    first[0] = X[0]
                T.sync_threads()
            else:
                T.sync_threads()
                Y[thread] = first[0] + thread

    options = {tegula.PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC: True}
    y = np.zeros(256, "int32")
    tegula.compile(program, target="cuda:sm_90a", simulate=True, pass_configs=options)(np.array([7], "int32"), y)
    np.testing.assert_array_equal(y[128:], np.arange(128, 256) + 7)


def test_a_tile_of_one_element_pairs_with_a_slice_of_run_time_length(compile_for):
    n = T.dynamic("n")

    @T.prim_func
    def program(X: T.Tensor((n,), "int32"), Y: T.Tensor((n,), "int32")):
        with T.Kernel(1, threads=32):
            tile, own = T.alloc_fragment((1,), "int32"), T.alloc_local((1,), "int32")
            T.annotate_layout({own: T.Fragment((1,), forward_thread_fn=lambda i: i)})
            own[0] = 5
            T.copy(X[: n - 1], tile)
            for i in T.Parallel(1):
                tile[i] += own[0]
            T.copy(tile, Y[1:])

    y = np.zeros(3, "int32")
    compile_for(program, compile_flags="-include tl_templates/cuda/gemm.h")(np.array([7, 8, 9], "int32"), y)
    np.testing.assert_array_equal(y, [0, 12, 0])


def test_a_vector_atomic_gives_the_old_elements(compile_for):
    @T.prim_func
    def program(Sums: T.Tensor((2, 4), "float32"), X: T.Tensor((4,), "float32"), Old: T.Tensor((6,), "float32")):
        with T.Kernel(1, threads=1):
            Old[0:2] = T.atomic_addx2(Sums[0, 2:4], X[1:3], return_prev=True)
            Old[2:6] = T.atomic_addx4(Sums[1, 0], X[0], return_prev=True)

    sums = np.arange(8, dtype="float32").reshape(2, 4)
    old = compile_for(program, out_idx=2)(sums, np.array([10, 20, 30, 40], "float32"))
    np.testing.assert_array_equal(old, np.arange(2, 8))
    np.testing.assert_array_equal(sums, [[0, 1, 22, 33], [14, 25, 36, 47]])


def test_python_can_read_arithmetic_on_float_constants():
    assert float(T.max_value(T.float4_e2m1fn) * 2**-126) == 6 * 2**-126
    assert float(T.float32(1) / 3) == float(np.float32(1) / np.float32(3))
    assert float(T.max(T.float16(0.1) + T.float16(0.2), -T.float16(1))) == float(np.float16(0.1) + np.float16(0.2))


def test_a_literal_does_not_widen_what_a_bitwise_operator_names(compile_for):
    @T.prim_func
    def program(X: T.Tensor((256,), "int8"), Y: T.Tensor((5, 256), "int32"), Z: T.Tensor((256,), "float32")):
        with T.Kernel(threads=32):
            for i in T.Parallel(256):
                raised = X[i] << 4
                low = X[i] & 31
                whole = X[i] << 8
                Y[0, i] = raised >> 4
                Y[1, i] = (X[i] << 4) >> 4
                square = low * low
                Y[2, i] = square
                Y[3, i] = whole
                Y[4, i] = T.reinterpret(~T.shift_left(X[i], 1), "uint8")
                Z[i] = T.reinterpret(T.uint16(i % 100 + 64) << 7, "bfloat16")

    x = np.arange(-128, 128)
    y, z = compile_for(program, out_idx=[1, 2])(x.astype("int8"))
    np.testing.assert_array_equal(y, [(x + 8) % 16 - 8, x, (x & 31) ** 2, x * 256, ~(x << 1) & 255])
    np.testing.assert_array_equal(z, 2.0 ** (np.arange(256) % 100 - 63))


@pytest.mark.parametrize(
    ("dtype", "dropped", "step", "least", "highest"),
    [
        ("bfloat16", 16, 2**-7, 2**-20, (2 - 2**-7) * 2.0**127),
        ("float16", 13, 2**-10, 2**-24, 65504),
        ("float8_e4m3fn", 20, 2**-3, 2**-9, 448),
        ("float4_e2m1fn", 22, 2**-1, 2**-1, 6),
    ],
)
def test_stochastic_rounding_is_unbiased(dtype, dropped, step, least, highest):
    @T.prim_func
    def program(X: T.Tensor((6,), "float32"), Y: T.Tensor((6, 64), "float32")):
        with T.Kernel(threads=32):
            for i, j in T.Parallel(6, 64):
                Y[i, j] = T.cast(X[i], dtype, round="rs", rbits=j << dropped - 6 | 1 << dropped)

    x = np.array([1 + step / 4, -2 - step * 1.5, least * 3 / 8, 1, -np.inf, np.nan], "float32")
    y = tegula.compile(program, target="cpu", out_idx=1)(x)
    np.testing.assert_array_equal(y[:5].mean(1, dtype="float64"), [*x[:4], -highest])
    assert set(y[0]) == {1, 1 + step}
    assert np.isnan(y[5]).all() or dtype == "float4_e2m1fn"


def test_buffers_with_no_axes_or_no_elements(compile_for):
    def scaled(spare):
        @T.prim_func
        def program(S: T.Tensor((), "float32"), U: T.Tensor((0, 4), "int32"), Y: T.Tensor((32,), "float32")):
            with T.Kernel(threads=32):
                unused = T.alloc_shared((0,), "float32"), T.alloc_fragment((4, 0), "int8"), T.alloc_local(0, "int8")
                factor = T.alloc_fragment((), "float32")
                factor[()] = S[()] * 2
                for i in T.Parallel(32):
                    Y[i] = factor[()] * i
                T.clear(unused[1])
                if spare == "layout":
                    T.annotate_layout({unused[0]: tegula.layout.make_swizzled_layout(unused[0])})
                if spare:
                    Y[0] = unused[0][T.get_thread_binding()]

        return program

    y = compile_for(scaled(False), out_idx=2)(np.array(1.5, "float32"), np.zeros((0, 4), "int32"))
    np.testing.assert_array_equal(y, np.arange(32) * 3)
    with pytest.raises(tegula.Error, match=r"shape \(0,\)"):
        scaled(True)
    with pytest.raises(tegula.Error, match="which is empty, so it cannot take a layout"):
        scaled("layout")


def test_a_thread_reduces_into_a_variable(compile_for, rng):
    @T.prim_func
    def program(X: T.Tensor((32, 8), "int32"), Y: T.Tensor((32,), "int32")):
        with T.Kernel(threads=32):
            row, highest = T.alloc_local(8, "int32"), T.alloc_var("int32")
            T.copy(X[T.get_thread_binding(), :], row)
            T.reduce_max(row, highest, dim=0)
            Y[T.get_thread_binding()] = highest

    x = rng.integers(-99, 99, (32, 8), dtype="int32")
    np.testing.assert_array_equal(compile_for(program, out_idx=1)(x), x.max(1))


def test_a_null_pointer_stands_for_any_in_a_compile():
    @tegula.jit(target="cpu")
    def count(P: T.ptr, n: int):
        X = T.make_tensor(P, (n,), "int32")
        with T.Kernel():
            for i in T.Parallel(n):
                X[i] = i

    x = np.zeros(5, "int32")
    count.compile(P=T.ptr(), n=5)(x)
    np.testing.assert_array_equal(x, np.arange(5))


def test_buffers_made_before_the_launches_serve_each_of_them(compile_for, rng):
    @T.prim_func
    def program(X: T.Tensor((16, 32), "int32"), Y: T.Tensor((16, 32), "int32"), Z: T.Tensor((16,), "int32")):
        tile, held = T.alloc_shared((16, 32), "int32"), T.alloc_fragment((16, 32), "int32")
        sums, own = T.alloc_fragment((16,), "int32"), T.alloc_local((1,), "int32")
        with T.Kernel(1, threads=64):
            own[0] = 3
            T.copy(X, tile)
            for i, j in T.Parallel(16, 32):
                held[i, j] = tile[15 - i, j] * own[0]
            T.copy(held, Y)
        with T.Kernel(1, threads=32):
            T.copy(Y, held)
            T.reduce_sum(held, sums)
            T.copy(sums, Z)

    x = rng.integers(-9, 9, (16, 32), dtype="int32")
    y, z = compile_for(program, out_idx=[1, 2])(x)
    np.testing.assert_array_equal(y, 3 * x[::-1])
    np.testing.assert_array_equal(z, y.sum(axis=1))


def test_a_tile_carries_nothing_to_the_next_launch():
    def program(X: T.Tensor((4,), "int32"), Y: T.Tensor((4,), "int32")):
        tile = T.alloc_shared((4,), "int32")
        with T.Kernel(1):
            T.copy(X, tile)
        with T.Kernel(1):
            T.copy(tile, Y)

    with pytest.raises(tegula.Error, match="reads `tile`, but what an earlier launch put there is lost"):
        T.prim_func(program)


def test_each_thread_multiplies_into_its_own_array(compile_for, rng):
    @T.prim_func
    def program(A: T.Tensor((32, 6, 3), "float16"), B: T.Tensor((5, 6), "float16"), C: T.Tensor((32, 3, 5))):
        with T.Kernel(1, threads=32):
            thread = T.get_thread_binding()
            a, b, c = (
                T.alloc_local((6, 3), "float16"),
                T.alloc_shared((5, 6), "float16"),
                T.alloc_local((3, 5), "float"),
            )
            T.copy(A[thread, :, :], a)
            T.copy(B, b)
            T.fill(c, 7)
            for k in range(2):
                left, right = a[k * 3 : k * 3 + 3, :], b[:, k * 3 : k * 3 + 3]
                T.gemm(left, right, c, transpose_A=True, transpose_B=True, clear_accum=k == 0)
            T.copy(c, C[thread, :, :])

    a, b = (rng.integers(-4, 5, shape).astype("float16") for shape in [(32, 6, 3), (5, 6)])
    np.testing.assert_array_equal(compile_for(program, out_idx=2)(a, b), np.einsum("tki,jk->tij", a, b))


def test_a_product_in_the_style_of_tilelangs_cpu_kernels(rng):
    @T.prim_func
    def program(A: T.Tensor((20, 24)), B: T.Tensor((24, 8)), C: T.Tensor((20, 8))):
        with T.Kernel(3, cpu_num_threads=2) as block:
            a, b, c = (T.alloc_local((8, 8), "float32") for _ in range(3))
            T.clear(c)
            for k in T.serial(3):
                T.copy(A[block * 8, k * 8], a)
                T.copy(B[k * 8, 0], b)
                T.gemm(a, b, c)
            T.copy(c, C[block * 8, 0])

    a, b = (rng.integers(-4, 5, shape).astype("float32") for shape in [(20, 24), (24, 8)])
    np.testing.assert_array_equal(tegula.compile(program, out_idx=2, target="c")(a, b), a @ b)


@pytest.mark.parametrize("dtype, value", [("float16", 0.5), ("float16", -0.0), ("float32", -np.inf)])
def test_a_safe_value_may_be_a_converted_constant(compile_for, dtype, value):
    @T.prim_func
    def program(X: T.Tensor((3, 8), dtype), Y: T.Tensor((4, 8), dtype)):
        with T.Kernel(1, threads=32):
            T.annotate_safe_value({X: T.cast(value, dtype) if np.isfinite(value) else -T.infinity("float16")})
            tile = T.alloc_shared((4, 8), dtype)
            T.copy(X[0, 0], tile)
            T.copy(tile, Y)

    x = np.arange(24).reshape(3, 8).astype(dtype)
    assert compile_for(program, out_idx=1)(x).tobytes() == np.vstack([x, np.full(8, value, dtype)]).tobytes()


def test_each_warp_moves_its_own_row_in_bulk(compile_for, rng):
    @T.prim_func
    def program(X: T.Tensor((8, 64)), Y: T.Tensor((8, 64))):
        with T.Kernel(2, threads=128) as block:
            warp, lane = T.get_warp_idx(), T.get_lane_idx()
            rows, landed = T.alloc_shared((4, 64), "float32"), T.alloc_barrier([32] * 4)
            T.tma_copy(X[block * 4 + warp, :], rows[warp, :], barrier=landed[warp], leader_scope_threads=32)
            T.barrier_arrive(landed[warp])
            T.barrier_wait(landed[warp], 0)
            for half in range(2):
                rows[warp, half * 32 + lane] += warp
            T.sync_threads()
            T.tma_copy(rows[warp, :], Y[block * 4 + warp, :], leader_scope_threads=32)
            T.tma_store_wait()

    x = rng.integers(0, 99, (8, 64)).astype("float32")
    np.testing.assert_array_equal(compile_for(program, out_idx=1)(x), x + np.arange(8)[:, None] % 4)


def test_group_minus_one_is_every_thread(compile_for):
    @T.prim_func
    def program(X: T.Tensor((160,), "int32")):
        with T.Kernel(1, threads=160), T.ws(-1):
            X[T.get_thread_binding()] = T.shift_left(T.get_thread_binding(), 1, dtype="int32")

    np.testing.assert_array_equal(on_host(compile_for(program, out_idx=0)()), np.arange(160) * 2)


def test_hints_for_tilelangs_scheduler_leave_the_code_alone():
    def source(hinted):
        @T.prim_func
        def program(X: T.Tensor((64, 32), "float16"), Y: T.Tensor((32,))):
            with T.Kernel(1):
                tile, total = T.alloc_shared((32, 32), "float16"), T.alloc_reducer((32,), "float32")
                pairs = T.view(tile, (32, 16), "int32")
                if hinted:
                    steps = [T.WSSync.producer_acquire("tiles"), "load", T.WSSync.producer_commit("tiles", stage=1)]
                    roles = [T.WSRole("loader", warps_lo=4, warps_hi=5, max_nreg=24)]
                    scopes = [T.WSScope(T.WSScope.ROOT, {"loader": steps})]
                    T.annotate_ws_schedule(T.WSSchedule(8, roles, [T.WSPipeline("tiles", [tile], depth=2)], scopes))
                    T.annotate_ws_pipeline_depth({tile: 2})
                    shares = T.PartialFragment((32,), forward_thread_fn=lambda i, share: i * 4 + share, replicate=4)
                    T.annotate_layout({total: shares, pairs: tegula.layout.make_swizzled_layout(pairs)})
                T.reducer_init(total)
                for k in T.serial(2, annotations={T.WSID: "loop"}):
                    with T.ws_op("load"):
                        T.copy(X[k * 32, 0], tile)
                    for i, j in T.Parallel(32, 32):
                        T.reducer_update(total[i], tile[i, j])
                T.finalize_reducer(total, Y)

        return tegula.lower(program, "cuda:sm_90a").kernel_source

    assert source(True) == source(False)


def test_layouts_are_built_from_others():
    padded = T.Layout((4, 6), lambda i, j: i * 7 + j)
    assert padded.expand([2, 3])(1, 2, 3, 4) == [1, 2, 25] and padded.expand(2).get_output_shape() == [2, 27]
    assert padded.repeat(-1, 3)(1, 14) == [2, 9] and padded.repeat(0, 2).get_input_shape() == [8, 6]
    assert padded.repeat(0, 2).map_linearized_forward_index([5, 2]) == 27 + 9
    assert padded.reshape([24]).is_equal(T.Layout((24,), lambda i: i + i // 6))
    assert not padded.is_equal(T.Layout((4, 6), lambda i, j: (3 - i) * 7 + j))

    flat = make_gemm_fragment_8x8().reshape([64])
    assert flat.is_equal(T.Fragment((64,), forward_fn=lambda i: (i // 2, i % 2)))
    assert not flat.is_equal(make_gemm_fragment_8x8_transposed().reshape([64]))
    for layout in (padded, flat):
        with pytest.raises(tegula.Error, match=r"cannot be reshaped to \(5, 5\)"):
            layout.reshape([5, 5])


def test_a_macro_can_take_a_region_apart(compile_for):
    @T.macro
    def number(part):
        top, left = part.region
        for i, j in T.Parallel(top.extent, left.extent):
            part.buffer[top.min + i, left.min + j] = part.indices[0] * 10 + j

    @T.prim_func
    def program(X: T.Tensor((4, 6), "int32")):
        with T.Kernel(2, threads=32) as block:
            number(X[block + 1, 2:5])

    compile_for(program)(x := np.zeros((4, 6), "int32"))
    np.testing.assert_array_equal(x, np.pad([[10, 11, 12], [20, 21, 22]], [(1, 1), (2, 1)]))


def test_jit_over_a_program_compiles_it():
    @tegula.jit(out_idx=-1, target="cpu")
    @T.prim_func
    def double(X: T.Tensor(4), Y: T.Tensor(4)):
        with T.Kernel(4, threads=1) as i:
            Y[i] = 2 * X[i]

    assert double(np.arange(4, dtype="float32")).tolist() == [0, 2, 4, 6]


def test_a_bulk_load_can_arrive_on_its_own_barrier(compile_for, rng):
    @T.prim_func
    def program(X: T.Tensor((5, 64)), Y: T.Tensor((64,))):
        with T.Kernel(1, threads=64):
            thread, total = T.get_thread_binding(), T.alloc_var("float32")
            rows, landed = T.alloc_shared((2, 64), "float32"), T.alloc_barrier([1, 1])
            for k in range(5):
                T.tma_copy(X[k, :], rows[k % 2, :], annotations={"barrier": landed[k % 2], "emit_arrive": 1})
                T.barrier_wait(landed[k % 2], k // 2 % 2)
                total += rows[k % 2, 63 - thread]
                T.sync_threads()
            Y[thread] = total

    x = rng.integers(0, 99, (5, 64)).astype("float32")
    np.testing.assert_array_equal(compile_for(program, out_idx=1)(x), x.sum(axis=0)[::-1])


def test_annotations_that_carry_a_meaning_act_as_keywords_or_are_refused():
    def traced(maximum, order, rounding, copy=None):
        @T.prim_func
        def program(X: T.Tensor((4, 8)), Y: T.Tensor((4,)), Z: T.Tensor((1,), "float16")):
            with T.Kernel(1):
                tile, peaks = T.alloc_fragment((4, 8), "float32"), T.alloc_fragment((4,), "float32")
                T.copy(X, tile, annotations=copy)
                T.reduce_max(tile, peaks, **maximum)
                T.atomic_add(Y, peaks, **order)
                Z[0] = rounding(X[0, 0])

        return program.script()

    keywords = {"nan_propagate": True}, {"memory_order": "release"}, lambda x: T.cast(x, "float16", "rs", rbits=5)
    annotations = [{"annotations": {"nan_propagate": True}}, {"annotations": {"memory_order": 3}}]
    annotations.append(lambda x: T.Cast("float16", x, {"round": "rs", "rbits": 5}))
    assert traced(*annotations) == traced(*keywords) != traced({}, {}, T.float16)
    with pytest.raises(tegula.UnsupportedError, match="no annotation 'dst_block'"):
        traced(*keywords, copy={"dst_block": 1})
