"""Launches that overlap, their names, and clusters."""

import re

import numpy as np
import pytest

import tegula
import tegula.language as T
from support.devices import PERSISTENT
from support.reports import marked, report_of
from tegula import _debug


@pytest.fixture
def with_clusters(compile_for):
    if compile_for.keywords["target"] == "cuda:sm_80":
        with pytest.raises(tegula.UnsupportedError, match="the blocks of a cluster cannot reach each other"):
            compile_for(exchange())
        pytest.skip("sm_80 has no clusters, and says so")
    return compile_for


def simulated(program, **keywords):
    return tegula.compile(program, target="cuda:sm_90a", simulate=True, **keywords)


def chained(M, N):
    @T.prim_func
    def main(A: T.Tensor((M, 64), "float16"), B: T.Tensor((64, N), "float16"), C: T.Tensor((M, N), "float32")):
        Doubled = T.alloc_global((M, 64), "float16")
        with T.Kernel(M, name="double_rows") as row:
            T.pdl_trigger()
            for j in T.Parallel(64):
                Doubled[row, j] = 2 * A[row, j]
        with T.Kernel(N // 64, M // 64, name="multiply") as (x, y):
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            T.pdl_sync()
            for k in T.Pipelined(2, num_stages=2):
                T.copy(Doubled[y * 64, k * 32], a)
                T.copy(B[k * 32, x * 64], b)
                T.gemm(a, b, c)
            T.pdl_trigger()
            T.copy(c, C[y * 64, x * 64])
        with T.Kernel(M, name="multiply") as row:
            T.pdl_sync()
            for j in T.Parallel(N):
                C[row, j] += 1

    return main


def test_a_launch_that_starts_early_sees_the_one_before(compile_for, rng):
    a, b = (rng.integers(-3, 4, shape).astype("float16") for shape in [(128, 64), (64, 64)])
    np.testing.assert_array_equal(compile_for(chained(128, 64), out_idx=-1)(a, b), 2 * a.astype("float32") @ b + 1)


def two_steps(rows):
    @T.prim_func
    def main(A: T.Tensor((rows, 64), "float32"), B: T.Tensor((8, 64), "float32"), C: T.Tensor((8, 64), "float32")):
        with T.Kernel(rows // 8) as block:  # There may be no blocks, if `rows` is dynamic.
            for i, j in T.Parallel(8, 64):
                A[block * 8 + i, j] *= 2
        with T.Kernel(8) as row:
            for j in T.Parallel(64):
                C[row, j] = A[7 - row, j] + B[row, j]

    return main


def test_a_programs_own_launches_start_early_unasked(compile_for, rng):
    a, b = rng.normal(size=(2, 8, 64)).astype("float32")
    np.testing.assert_array_equal(compile_for(two_steps(8), out_idx=-1)(a.copy(), b), 2 * a[::-1] + b)


@pytest.mark.parametrize("rows, settled", [(8, ["B"]), (T.dynamic("rows"), [])])
def test_only_what_no_running_launch_writes_may_be_read_before_the_wait(rows, settled):
    first, second = tegula.lower(two_steps(rows), "cuda:sm_90a").kernel_source.split("__global__")[1:]
    assert ["tg::wait_for_last_launch" in each for each in (first, second)] == [False, True]
    assert re.findall(r"tg::Input<float> (\w)", second) == settled


def test_waiting_costs_a_gemm_nothing_of_its_schedule_and_other_targets_nothing_at_all():
    lowered = tegula.lower(chained(128, 64), "cuda:sm_90a", pass_configs=PERSISTENT)
    assert {"teams", "persistent"} <= {entry.choice for entry in lowered.report.schedule}
    first, second, third = lowered.kernel_source.split("__global__")[1:]
    assert "\ndouble_rows(" in first and "\nmultiply(" in second and "\nmultiply(" not in third
    assert ["tg::wait_for_last_launch" in each for each in (first, second, third)] == [False, True, True]
    assert not re.search(r"tg::Input<\w+> Doubled", second)  # The device's compiler might read it before the wait.
    for target in ("cuda:sm_80", "metal", "vulkan"):
        assert "last_launch" not in tegula.lower(chained(128, 64), target).kernel_source


@pytest.mark.parametrize("meets", [False, True], ids=["alone", "together"])
def test_each_block_knows_its_cluster(meets, compile_for):
    rows = T.dynamic("rows")

    @T.prim_func
    def main(Out: T.Tensor((rows, 4, 6), "int32")):
        with T.ClusterKernel(4, rows, threads=32, cluster_dims=(2, 3)) as (x, y):
            T.use_swizzle(2)
            assert (T.get_cluster_dims(), T.get_cluster_size()) == ([2, 3, 1], 6)
            Out[y, x, 0] = T.block_rank_in_cluster()
            Out[y, x, 1], Out[y, x, 2] = T.get_cluster_ids()
            Out[y, x, 3], Out[y, x, 4] = T.get_cluster_extents()[:2]
            if meets and compile_for.keywords["target"] != "cuda:sm_80":
                T.cluster_sync()
                Out[y, x, 5] = Out[T.get_cluster_id(1) * 3 + (y + 1) % 3, x ^ 1, 0]
            else:
                Out[y, x, 5] = (x ^ 1) % 2 + (y + 1) % 3 * 2

    kernel, out = compile_for(main), np.full((9, 4, 6), -1, "int32")
    kernel(out)
    y, x = np.indices((9, 4))
    expected = np.broadcast_arrays(x % 2 + y % 3 * 2, x // 2, y // 3, 2, 3, (x ^ 1) % 2 + (y + 1) % 3 * 2)
    np.testing.assert_array_equal(out, np.stack(expected, -1))
    assert "extent `rows` must be a multiple of the cluster's, 3" in report_of(kernel, out[:8])


def exchange():
    """Each block sends its tile to the next of its ring, and a part of it to the first."""

    @T.prim_func
    def main(A: T.Tensor((8, 16, 32), "float16"), Next: T.Tensor((8, 16, 32)), Parts: T.Tensor((2, 4, 8), "float16")):
        with T.Kernel(8, cluster_dims=4) as block:
            own, received = T.alloc_shared((16, 32), "float16"), T.alloc_shared((16, 32), "float32")
            parts = T.alloc_shared((4, 8), "float16")
            landed, everyone = T.alloc_cluster_barrier(3), T.alloc_cluster_barrier(4 * 128)
            rank = T.block_rank_in_cluster()
            T.copy(A[block, :, :], own)
            T.copy(own[1, 8:16], parts[rank, :])
            if rank != 0:
                T.copy_cluster(parts[rank, :], parts[rank, :], dst_block=0, remote_barrier=landed[0])
            T.copy_cluster(own, received, dst_block=(rank + 1) % 4)
            T.cluster_arrive()
            T.cluster_wait()
            T.copy(received, Next[block, :, :])
            T.mbarrier_arrive(everyone, 0)
            if rank == 0:
                T.mbarrier_wait_parity(landed, 0)
                T.mbarrier_wait_parity(everyone, 0)
                T.copy(parts, Parts[block // 4, :, :])
            T.cluster_arrive_relaxed()
            T.cluster_wait()

    return main


def test_blocks_write_each_others_shared_memory(with_clusters, rng):
    a = rng.integers(-99, 99, (2, 4, 16, 32)).astype("float16")
    passed, parts = with_clusters(exchange(), out_idx=[1, 2])(a.reshape(8, 16, 32))
    np.testing.assert_array_equal(passed.reshape(a.shape), np.roll(a, 1, axis=1))
    np.testing.assert_array_equal(parts, a[:, :, 1, 8:16])


def multicasts():
    @T.prim_func
    def main(
        A: T.Tensor((8, 16, 64), "float16"), Order: T.Tensor((8,), "int32"), Out: T.Tensor((3, 8, 16, 64), "float16")
    ):
        with T.ClusterKernel(8, cluster_dims=4) as block:
            tiles = [T.alloc_shared((16, 64), "float16") for _ in range(3)]
            landed = T.alloc_cluster_barrier(128)
            source = Order[block]
            T.copy_cluster(A[source, :, :], tiles[0], cluster_mask=0b0011)
            T.tma_copy(A[block, :, :], tiles[1], barrier=landed, cluster_mask=0b1010)
            T.tma_copy(A[source, :, :], tiles[2], barrier=landed, cluster_mask=0b1111)
            T.mbarrier_arrive(landed)
            T.mbarrier_wait_parity(landed, 0)
            for index, tile in enumerate(tiles):
                T.copy(tile, Out[index, block, :, :])

    return main


def test_a_multicast_gives_its_receivers_the_first_ones_tile(compile_for, rng):
    a, order = rng.integers(-99, 99, (8, 16, 64)).astype("float16"), rng.permutation(8).astype("int32")
    kernel = compile_for(multicasts(), out_idx=-1)
    sources = [order[[0, 0, 2, 3, 4, 4, 6, 7]], [0, 1, 2, 1, 4, 5, 6, 5], order[[0, 0, 0, 0, 4, 4, 4, 4]]]
    np.testing.assert_array_equal(kernel(a, order), a[np.array(sources)])
    assert ("multicast::cluster" in kernel.kernel_source) == (kernel.target == "cuda:sm_90a")


def test_nvrtc_takes_all_of_it():
    for program in (chained(128, 64), exchange(), multicasts()):
        lowered = tegula.lower(program, "cuda:sm_90a")
        try:
            cubin, _ = _debug.assemble(lowered)
        except tegula.UnsupportedError as error:
            pytest.skip(str(error))
        assert cubin.startswith(b"\x7fELF")


def test_the_simulator_finds_mistakes_between_blocks():
    @T.prim_func
    def main(Out: T.Tensor((2, 32)), mistake: T.int32):
        with T.Kernel(2, threads=32, cluster_dims=2) as block:
            own, received = T.alloc_shared((32,), "float32"), T.alloc_shared((32,), "float32")
            T.fill(own, block)
            T.copy_cluster(own, received, dst_block=1 - block + (mistake == 1))  # send
            if mistake == 2:
                T.cluster_arrive_relaxed()
            elif mistake != 3 or block == 0:
                T.cluster_arrive()
            T.cluster_wait()
            T.copy(received, Out[block, :])  # read

    kernel = simulated(main, out_idx=0)
    np.testing.assert_array_equal(kernel(0), [[1] * 32, [0] * 32])
    assert re.match(f".*{marked('send')}: access out of range: .* names block 2 of a", report_of(kernel, 1))
    assert f"{marked('read')}: shared-memory race" in report_of(kernel, 2)
    assert "waiting for the rest of the cluster" in report_of(kernel, 3)


@pytest.mark.parametrize(
    "keywords, message",
    [
        ({"cluster_dims": 3}, "extent `32` must be a multiple of the cluster's, 3"),
        ({"cluster_dims": (2, 2)}, "extent `1` must be a multiple of the cluster's, 2"),
        ({"cluster_dims": 32}, "at most 16 blocks"),
        ({"cluster_dims": 0}, "cluster_dims must be 1 to 3 positive numbers"),
        ({"name": "a(); b"}, "must be an ASCII identifier"),
        ({"cluster_dims": 2}, "cluster_mask=0b100 must name some of the 2 blocks"),
    ],
)
def test_a_launch_that_cannot_be_is_refused(keywords, message):
    with pytest.raises(tegula.Error, match=message):

        @T.prim_func
        def main(A: T.Tensor((8,))):
            with T.Kernel(32, **keywords):
                T.copy_cluster(A, T.alloc_shared((8,), "float32"), cluster_mask=4)
