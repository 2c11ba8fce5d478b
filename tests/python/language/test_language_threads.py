"""Threads by hand: indices, warps, teams, barriers, printing and random numbers."""

import numpy as np
import pytest

import tegula
import tegula.language as T


def test_groups_of_warps(compile_for):
    @T.prim_func
    def main(Y: T.Tensor((256, 3), "int32")):
        with T.Kernel(1, threads=256):
            T.inc_max_nreg(240)
            t = T.get_thread_binding()
            Y[t, 0], Y[t, 1], Y[t, 2] = T.get_warp_group_idx(), T.get_warp_group_idx(16, 3), T.align_up(t, 24)

    t, y = np.arange(256), np.zeros((256, 3), "int32")
    compile_for(main)(y)
    np.testing.assert_array_equal(y.T, [t // 128, t // 48, -(-t // 24) * 24])


def test_thread_indices_and_local_buffers(compile_for):
    @T.prim_func
    def main(X: T.Tensor((64, 8), "int8"), Y: T.Tensor((64, 6), "int32")):
        with T.Kernel(1, threads=(8, 4, 2)):
            x, y, z = T.get_thread_bindings()
            assert T.get_thread_extents() == [8, 4, 2] and T.get_thread_extent(1) == 4
            thread = x + 8 * T.thread_binding(0, 4, thread="threadIdx.y") + 32 * T.get_thread_binding(2)
            row, total = T.alloc_local(8, "int8"), T.alloc_local(1, "int32")
            mirror = T.alloc_shared(64, "int32")
            T.copy(X[thread, :], row)
            T.clear(total)
            T.dp4a(row[0], row[4], total[0])
            mirror[thread] = total[0]
            T.sync_threads()
            for same_x in T.thread_binding(8, thread="threadIdx.x"):
                for column, value in enumerate([same_x, y, z, T.get_lane_idx(), T.get_warp_idx(), mirror[63 - thread]]):
                    Y[thread, column] = value

    x, t = np.random.default_rng(0).integers(-128, 128, (64, 8)), np.arange(64)
    expected = [t % 8, t // 8 % 4, t // 32, t % 32, t // 32, (x[:, :4] * x[:, 4:]).sum(1)[::-1]]
    np.testing.assert_array_equal(compile_for(main, out_idx=1)(x.astype("int8")).T, expected)


def test_warp_operations(compile_for, rng):
    folds = {"sum": np.add, "max": np.maximum, "min": np.minimum, "bitand": np.bitwise_and, "bitor": np.bitwise_or}

    @T.prim_func
    def main(X: T.Tensor(32, "int32"), Y: T.Tensor((13, 32), "int64")):
        with T.Kernel(1, threads=32):
            lane = T.get_thread_binding()
            x = X[lane]
            values = [T.shfl_xor(x, 5), T.shfl_up(x, 1), T.shfl_down(x, 2, width=8), T.shfl_sync(x, 3, 16)]
            values += [T.tvm_warp_shuffle(0xFFFFFFFF, x, 31 - lane, 32, 32), T.ballot(x > 0)]
            values += [T.any_sync(lane == 7), T.all_sync(lane != 7)]
            T.sync_warp()
            for row, value in enumerate(values + [getattr(T, f"warp_reduce_{name}")(x) for name in folds]):
                Y[row, lane] = value

    x, lane = rng.integers(-99, 99, 32).astype("int32"), np.arange(32)
    expected = [
        x[lane ^ 5],
        x[np.maximum(lane - 1, 0)],
        x[np.where(lane % 8 < 6, lane + 2, lane)],
        x[lane // 16 * 16 + 3],
    ]
    expected += [x[::-1], ((x > 0) << lane).sum(), 1, 0, *(fold.reduce(x) for fold in folds.values())]
    np.testing.assert_array_equal(compile_for(main, out_idx=1)(x), np.broadcast_arrays(*expected))


def test_a_branch_on_a_range_of_threads_makes_teams(compile_for):
    @T.prim_func
    def main(wanted: T.int32, Owner: T.Tensor((4, 32), "int32")):
        with T.Kernel(1, threads=128):
            thread = T.get_thread_binding()

            @T.macro
            def sign(row):
                for i in T.Parallel(32, loop_layout=T.Fragment(32, lambda i: (31 - i, 0))):
                    Owner[row, i] = thread

            if thread >= 64:
                sign(0)
            elif thread // 32 == 1:
                sign(thread // 32)
            else:
                sign(2)
            if thread >= 96 and wanted > 0:
                sign(3)

    owner = np.full((4, 32), -1, "int32")
    compile_for(main)(1, owner)
    np.testing.assert_array_equal(owner, np.add.outer([95, 63, 31, 127], -np.arange(32)))


def test_replica_zero_stores_even_if_it_is_not_the_lowest_thread(compile_for):
    @T.prim_func
    def main(n: T.int32, Owner: T.Tensor(16, "int32")):
        with T.Kernel(1, threads=32):
            layout = T.Fragment(16, forward_thread_fn=lambda i, replica: i + 16 * (1 - replica), replicate=2)
            for i in T.Parallel(T.min(n, 12), loop_layout=layout):
                Owner[i] += T.get_thread_binding()

    owner = np.zeros(16, "int32")
    compile_for(main)(9, owner)
    assert owner.tolist() == [*range(16, 25), *[0] * 7]


def test_a_gemm_scheduled_by_hand(rng):
    @T.prim_func
    def main(A: T.Tensor((64, 192), "float16"), B: T.Tensor((192, 64), "float16"), C: T.Tensor((64, 64), "float16")):
        with T.Kernel(1, threads=256):
            a, b, out = (T.alloc_shared((64, 64), "float16") for _ in range(3))
            c = T.alloc_fragment((64, 64), "float32")
            full, free = T.alloc_barrier(128), T.alloc_barrier([128, 128])
            with T.ws(1):
                for k in range(3):
                    T.barrier_wait(free[1], (k + 1) % 2)
                    T.tma_copy(A[0, k * 64], a, barrier=full)
                    T.tma_copy(B[k * 64, 0], b, barrier=full)
                    T.barrier_arrive(full)
            with T.ws(0):
                T.clear(c)
                for k in range(3):
                    T.mbarrier_wait_parity(full, k % 2)
                    T.wgmma_gemm(a, b, c)
                    T.wait_wgmma(0)
                    T.mbarrier_arrive(free[1])
                T.copy(c, out)
                T.tma_copy(out, C)
                T.tma_store_wait()

    a, b = rng.integers(-2, 3, (64, 192)).astype("float16"), rng.integers(-2, 3, (192, 64)).astype("float16")
    np.testing.assert_array_equal(tegula.compile(main, 2, target="cuda:sm_90a", simulate=True)(a, b), a @ b)


def test_sync_grid_orders_the_blocks():
    @T.prim_func
    def main(X: T.Tensor((2, 32), "int32"), Y: T.Tensor((2, 32), "int32")):
        with T.Kernel(2, threads=32) as block:
            T.fill(X[block, :], block + 1)
            T.sync_grid()
            T.copy(X[1 - block, :], Y[block, :])

    y = tegula.compile(main, 1, target="cuda:sm_80", simulate=True)(np.zeros((2, 32), "int32"))
    np.testing.assert_array_equal(y, [[2] * 32, [1] * 32])


def test_printing_and_assertions(compile_for, capfd):
    message = '100% "quoted" \\n {braces} é'

    @T.prim_func
    def main(n: T.int32):
        with T.Kernel(1, threads=32):
            tile = T.alloc_fragment((1, 2), "int32")
            T.fill(tile, n)
            T.print(tile, msg=message)
            for _ in T.Parallel(1):
                T.print(n + 1, "next")
                T.print(msg="done")
            T.device_assert(n < 5, "n is too large")

    kernel = compile_for(main)
    kernel(3)
    lines = [f"{message} tile[0, 0] = 3", f"{message} tile[0, 1] = 3", "done", "next 4"]
    assert sorted(capfd.readouterr().out.splitlines()) == lines
    if compile_for.keywords["target"] == "cpu":  # a failed assertion ends a GPU's context
        with pytest.raises(tegula.Error, match="n is too large"):
            kernel(5)


def test_random_numbers_are_philox():
    @T.prim_func
    def main(Bits: T.Tensor((2, 4), "uint32"), Reals: T.Tensor((3, 4096), "float64")):
        with T.Kernel(1, threads=1):
            for row, offset in enumerate([0, 2]):
                T.rng_init(0, 0, offset)
                for i in range(4):
                    Bits[row, i] = T.rng_rand()
        with T.Kernel(128, threads=32) as block:
            T.rng_init(42)
            values = T.rng_rand_float(), T.rng_rand_float(64), T.rng_rand_float(dist="normal")
            for row, value in enumerate(values):
                Reals[row, block * 32 + T.get_thread_binding()] = value

    bits, reals = tegula.compile(main, [0, 1], target="cpu")()
    assert bits[0].tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]  # Random123's answer for zeros
    assert bits[1, :2].tolist() == bits[0, 2:].tolist()
    assert reals[:2].min() > 0 and reals[:2].max() <= 1 and len(set(reals[1])) == 4096
    np.testing.assert_allclose([reals.mean(1), reals.var(1)], [[0.5, 0.5, 0], [1 / 12, 1 / 12, 1]], 0.1, 0.04)


def test_a_variable_that_a_parallel_loop_used_may_then_hold_what_all_threads_agree_on(compile_for):
    @T.prim_func
    def main(X: T.Tensor((64,), "int32"), Sum: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=64):
            value = T.alloc_var("int32")
            for j in T.Parallel(64):
                value = X[j] * 2
                X[j] = value
            value = 5
            for k in range(3):
                value += k
            Sum[0] += value

    x, total = np.ones(64, "int32"), np.ones(1, "int32")
    compile_for(main)(x, total)
    assert (x == 2).all() and total[0] == 9


@pytest.mark.parametrize("counts", ["in an array", "by a flag"])
def test_copies_of_an_iteration_leave_no_trace_in_variables(counts, compile_for):
    @T.prim_func
    def main(X: T.Tensor((8,), "int32"), Out: T.Tensor((8, 64), "int32"), Count: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=128):
            own, row = T.alloc_local(2, "int32"), T.alloc_fragment(8, "int32")
            own[1] = 0
            for i in T.Parallel(8):
                own[0] = X[i]
                row[i] = own[0]
                if counts == "in an array":
                    own[1] += own[0]
                elif i == 3:
                    own[1] = 8
            for i, j in T.Parallel(8, 64):
                Out[i, j] = row[i]
            T.atomic_add(Count[0], own[1])

    out, count = np.zeros((8, 64), "int32"), np.zeros(1, "int32")
    compile_for(main)(np.ones(8, "int32"), out, count)
    assert (out == 1).all() and count[0] == 8


def test_a_role_that_went_through_a_shuffle_picks_a_team(compile_for):
    @T.prim_func
    def main(Out: T.Tensor((256,), "int32")):
        with T.Kernel(1, threads=256):
            if T.shfl_sync(T.get_thread_binding() // 128, 0) == 1:
                for i in T.Parallel(256):
                    Out[i] = i

    out = np.zeros(256, "int32")
    compile_for(main)(out)
    np.testing.assert_array_equal(out, np.arange(256))
