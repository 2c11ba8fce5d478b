"""Blackwell's tcgen05, simulated and assembled: plain GEMMs, TileLang's spellings, and the reports of lost waits."""

import re

import ml_dtypes
import numpy as np
import pytest

import tegula
import tegula.language as T
from support.devices import PERSISTENT, ring_of
from support.reports import report_of
from tegula import _debug
from tegula.ops.programs.attention import attention
from tegula.ops.programs.gemm import matmul

TARGET = "cuda:sm_100a+tcgen05"


def simulated(program, target=TARGET, **configs):
    return tegula.compile(
        program, target=target, simulate=target != "cpu", out_idx=-1, pass_configs=PERSISTENT | configs
    )


def small_integers(rng, dtype, *shapes):
    return [rng.integers(-3, 4, shape).astype(getattr(ml_dtypes, dtype, dtype)) for shape in shapes]


def exact(a, b):
    return a.astype("float32") @ b.astype("float32")


def choices(entries):
    return [entry.choice for entry in entries]


def product(m, n, k, dtype="float16", transpose_a=False, transpose_b=True, threads=128, a_in_registers=False):
    sums = "int32" if dtype == "int8" else "float32"
    a_shape, b_shape = (k, m) if transpose_a else (m, k), (n, k) if transpose_b else (k, n)

    @T.prim_func
    def main(A: T.Tensor(a_shape, dtype), B: T.Tensor(b_shape, dtype), C: T.Tensor((m, n), sums)):
        with T.Kernel(1, threads=threads):
            a = (T.alloc_fragment if a_in_registers else T.alloc_shared)(a_shape, dtype)
            b = T.alloc_shared(b_shape, dtype)
            c = T.alloc_fragment((m, n), sums)
            T.copy(A, a)
            T.copy(B, b)
            T.fill(c, 1)
            T.gemm(a, b, c, transpose_a, transpose_b)
            T.copy(c, C)

    return main, a_shape, b_shape


@pytest.mark.parametrize(
    "m, n, k, dtype, transpose_a, transpose_b, threads, a_in_registers, instruction",
    [
        (128, 48, 32, "bfloat16", True, False, 256, False, "m128n48k16"),
        (192, 32, 64, "float16", False, False, 384, True, "m64n32k16"),
        (64, 64, 16, "float32", False, True, 256, True, "m64n64k8"),
        (256, 32, 64, "float8_e5m2", False, False, 128, True, "m128n32k32"),
        (128, 16, 32, "int8", True, True, 160, False, "m128n16k32"),
    ],
)
def test_products_sum_in_tensor_memory(
    m, n, k, dtype, transpose_a, transpose_b, threads, a_in_registers, instruction, rng
):
    program, *shapes = product(m, n, k, dtype, transpose_a, transpose_b, threads, a_in_registers)
    a, b = small_integers(rng, dtype, *shapes)
    kernel = simulated(program)
    np.testing.assert_array_equal(kernel(a, b), exact(a.T if transpose_a else a, b.T if transpose_b else b) + 1)
    assert choices(kernel.report.gemms) == [f"tcgen05.{instruction}"]


@pytest.mark.parametrize(
    "arguments, descriptors",
    [
        # CUTLASS's make_instr_desc and make_umma_desc give these for the same tiles.
        ((128, 128, 64), {"0x08200010", "0x4000404000010000"}),
        ((128, 256, 32, "bfloat16"), {"0x08400490", "0x8000402000010000"}),
        ((64, 64, 32, "float32"), {"0x04100910", "0x4000404000010000"}),
        ((128, 128, 128, "int8"), {"0x082004a0", "0x4000404000010000"}),
        ((128, 128, 64, "float16", False, False), {"0x08210010", "0x4000404000010000", "0x4000404002000000"}),
    ],
)
def test_descriptors_are_those_of_cutlass(arguments, descriptors):
    source = tegula.lower(product(*arguments)[0], TARGET).kernel_source
    issued = "".join(line for line in source.splitlines() if "tg::tensor_mma<" in line)
    assert set(re.findall(r"0x[0-9a-f]{8,}", issued)) == descriptors


def test_only_the_suffix_chooses_it():
    assert choices(tegula.lower(matmul(256, 256, 256), "cuda:sm_100a").report.gemms) == ["mma.sync.m16n8k16"]
    assert choices(tegula.lower(product(128, 64, 64, "int8")[0], "cuda:sm_103a+tcgen05").report.gemms) == [
        "mma.sync.m16n8k32"
    ]
    with pytest.raises(tegula.UnsupportedError, match="sm_90a has no tensor memory"):
        tegula.lower(matmul(256, 256, 256), "cuda:sm_90a+tcgen05")


def test_an_issuer_fills_one_accumulator_while_the_other_is_stored(rng):
    kernel = simulated(matmul(520, 128, T.dynamic("K"), 128, 64, 32, 3, 128))
    assert {"ring of 2 in tensor memory", "persistent"} <= set(choices(kernel.report.schedule))
    for depth in (136, 0):
        a, b = small_integers(rng, "float16", (520, depth), (depth, 128))
        np.testing.assert_array_equal(kernel(a, b), exact(a, b))


def test_consumers_issue_a_product_whose_operand_they_load(rng):
    """Rows of 66 bytes suit neither TMA nor a producer team."""
    a, b = small_integers(rng, "float16", (128, 33), (33, 64))
    kernel = simulated(matmul(128, 64, 33, 128, 64, 16, 2, 128))
    np.testing.assert_array_equal(kernel(a, b), exact(a, b))
    assert "teams" in choices(kernel.report.schedule)
    assert not any("in tensor memory" in choice for choice in choices(kernel.report.schedule))


def test_the_issuer_shares_a_split_sum(rng):
    a, b = (np.sign(matrix) for matrix in small_integers(rng, "float16", (64, 4096), (4096, 64)))
    kernel = simulated(matmul(64, 64, 4096, 64, 64, 64, 3, 128))
    np.testing.assert_array_equal(kernel(a, b), exact(a, b))
    assert {"split", "ring of 2 in tensor memory"} <= set(choices(kernel.report.schedule))


def test_sums_follow_branches_and_jumps_between_registers_and_tensor_memory(rng):
    @T.prim_func
    def main(
        A: T.Tensor((64, 16), "float16"),
        B: T.Tensor((16, 16), "float16"),
        Steps: T.Tensor((7,), "int32"),
        C: T.Tensor((64, 16), "float32"),
    ):
        with T.Kernel(1):
            a, b = T.alloc_shared((64, 16), "float16"), T.alloc_shared((16, 16), "float16")
            c = T.alloc_fragment((64, 16), "float32")
            T.copy(A, a)
            T.copy(B, b)
            T.clear(c)
            for k in T.serial(7):
                if Steps[k] == 0:
                    for i, j in T.Parallel(64, 16):
                        c[i, j] *= 2
                    continue
                T.gemm(a, b, c)
                if Steps[k] == 2:
                    break
            T.copy(c, C)

    a, b = small_integers(rng, "float16", (64, 16), (16, 16))
    kernel = simulated(main)
    np.testing.assert_array_equal(kernel(a, b, np.int32([1, 0, 1, 1, 0, 2, 1])), 9 * exact(a, b))
    assert choices(kernel.report.gemms) == ["tcgen05.m64n16k16"]


def softmax_attention(q, k, v):
    scores = q.astype("float32") @ k.astype("float32").swapaxes(-1, -2) / np.sqrt(q.shape[-1])
    weights = np.exp(np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf))
    return weights / weights.sum(-1, keepdims=True) @ v


def test_attention_keeps_its_weights_in_tensor_memory(rng):
    q, k, v = rng.standard_normal((3, 1, 2, 300, 32)).astype("float16")
    kernel = simulated(attention(1, 2, 2, 300, 32, True, block_N=64))
    np.testing.assert_allclose(kernel(q, k, v), softmax_attention(q, k, v), rtol=3e-3, atol=3e-3)
    assert choices(kernel.report.gemms) == ["tcgen05.m128n64k16", "tcgen05.m128n32k16"]
    assert "ring of 2 in tensor memory" in choices(kernel.report.schedule)
    assert kernel.report.conversions == []


def test_sums_that_do_not_fit_stay_in_registers(rng):
    @T.prim_func
    def main(A: T.Tensor((64, 16), "float16"), B: T.Tensor((256, 16), "float16"), C: T.Tensor((64, 256), "float32")):
        with T.Kernel(1, threads=512):
            a, b = T.alloc_shared((64, 16), "float16"), T.alloc_shared((256, 16), "float16")
            sums = [T.alloc_fragment((64, 256), "float32") for _ in range(3)]
            T.copy(A, a)
            T.copy(B, b)
            for c in sums:
                T.gemm(a, b, c, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(64, 256):
                C[i, j] = sums[0][i, j] + sums[1][i, j] + sums[2][i, j]

    a, b = small_integers(rng, "float16", (64, 16), (256, 16))
    kernel = simulated(main)
    np.testing.assert_array_equal(kernel(a, b), 3 * exact(a, b.T))
    assert choices(kernel.report.gemms) == ["tcgen05.m64n256k16"] * 2 + ["mma.sync.m16n8k16"]
    # Two blocks on one processor could wait for each other's columns.
    assert 2 * (kernel.report.launches[0].shared_bytes + 1024) > 228 * 1024


def waiting_at_once():
    @T.prim_func
    def main(A: T.Tensor((128, 96), "float16"), B: T.Tensor((96, 64), "float16"), C: T.Tensor((128, 64), "float32")):
        with T.Kernel(1):
            a, b = T.alloc_shared((128, 32), "float16"), T.alloc_shared((32, 64), "float16")
            sums, c = T.alloc_tmem((128, 64), "float32"), T.alloc_fragment((128, 64), "float32")
            done = T.alloc_barrier(1)
            for k in T.Pipelined(3, num_stages=2):
                T.copy(A[0, k * 32], a)
                T.copy(B[k * 32, 0], b)
                T.tcgen05_gemm(a, b, sums, mbar=done, clear_accum=k == 0)
                T.mbarrier_wait_parity(done, k % 2)
            T.copy(sums, c)
            T.copy(c, C)
            T.deallocate_tmem(sums)

    return main


@pytest.mark.parametrize("target, unit", [(TARGET, "tcgen05"), ("cuda:sm_90a", "wgmma")])
def test_a_product_that_is_awaited_at_once_is_a_plain_gemm(target, unit, rng):
    a, b = small_integers(rng, "float16", (128, 96), (96, 64))
    kernel = simulated(waiting_at_once(), target)
    np.testing.assert_array_equal(kernel(a, b), exact(a, b))
    assert kernel.report.gemms[0].choice.startswith(unit)
    assert ring_of(kernel, 2) in choices(kernel.report.schedule)


def three_roles(frees_sums=True):
    """One warp loads, one multiplies and a group stores, with `a` and two accumulators in tensor memory."""

    @T.prim_func
    def main(
        A: T.Tensor((128, 32), "float16"), B: T.Tensor((3, 32, 32), "float16"), C: T.Tensor((3, 128, 32), "float32")
    ):
        with T.Kernel(1, threads=256):
            a, sums = T.alloc_tmem((128, 32), "float16"), T.alloc_tmem((2, 128, 32), "float32")
            b, c = T.alloc_shared((2, 32, 32), "float16"), T.alloc_fragment((128, 16), "float32")
            loaded, read = T.alloc_barrier([32] * 2), T.alloc_barrier([1] * 2)
            full, empty = T.alloc_barrier([1] * 2), T.alloc_barrier([128] * 2)
            thread = T.get_thread_binding()
            T.copy(A, a)
            if thread < 32:
                for t in T.serial(3):
                    T.mbarrier_wait_parity(read[t % 2], t // 2 ^ 1)
                    T.tma_copy(B[t, :, :], b[t % 2, :, :], barrier=loaded[t % 2])
                    T.mbarrier_arrive(loaded[t % 2])
            elif thread < 64:
                for t in T.serial(3):
                    if frees_sums:
                        T.mbarrier_wait_parity(empty[t % 2], t // 2 ^ 1)
                    T.mbarrier_wait_parity(loaded[t % 2], t // 2)
                    T.tcgen05_after_thread_sync()
                    T.tcgen05_gemm(a, b[t % 2, :, :], sums[t % 2, :, :], mbar=read[t % 2], clear_accum=True)
                    T.tcgen05_mma_arrive(full[t % 2])
            elif thread >= 128:
                for t in T.serial(3):
                    T.mbarrier_wait_parity(full[t % 2], t // 2)
                    for half in T.unroll(2):
                        T.copy(sums[t % 2, :, half * 16 : half * 16 + 16], c)
                        T.copy(c, C[t, 0, half * 16])
                    T.tcgen05_before_thread_sync()
                    T.mbarrier_arrive(empty[t % 2])

    return main


@pytest.mark.parametrize("target", [TARGET, "cuda:sm_80", "cpu"])
def test_a_pipeline_by_hand_runs_everywhere(target, rng):
    a, b = small_integers(rng, "float16", (128, 32), (3, 32, 32))
    kernel = simulated(three_roles(), target)
    np.testing.assert_array_equal(kernel(a, b), exact(a, b))
    kept = [entry.subject for entry in kernel.report.conversions if entry.choice == "kept in shared memory"]
    assert kept == ([] if target == TARGET else ["a", "sums"])


def test_a_users_product_that_overtakes_a_load_is_reported(rng):
    report = report_of(
        simulated(three_roles(frees_sums=False)), *small_integers(rng, "float16", (128, 32), (3, 32, 32))
    )
    assert "tensor-memory race" in report


def test_a_thread_that_walks_along_a_row_holds_it(rng):
    @T.prim_func
    def main(A: T.Tensor((128, 32), "float32"), C: T.Tensor((128, 32), "float32")):
        with T.Kernel(1, threads=256):
            cells, row = T.alloc_tmem((2, 128, 32), "float32"), T.alloc_fragment((128, 32), "float32")
            done = T.alloc_barrier(128)
            if T.get_thread_binding() < 128:
                T.copy(A, cells[1, :, :])
                T.mbarrier_arrive(done)
            else:
                T.mbarrier_wait_parity(done, 0)
                T.copy(cells[1, :, :], row)
                for i in T.Parallel(128):
                    for j in T.serial(1, 32):
                        row[i, j] += row[i, j - 1]
                T.copy(row, C)

    (a,) = small_integers(rng, "float32", (128, 32))
    kernel = simulated(main)
    np.testing.assert_array_equal(kernel(a), a.cumsum(axis=1))
    assert kernel.report.conversions == []


def scaled(blocks, awaits_loads=True):
    """Two steps of 64, with a scale for each 32 of A and each 64 of B. `blocks` share each product."""
    rows, columns, pair = 128 * blocks, 128 // blocks, blocks == 2

    @T.prim_func
    def main(
        A: T.Tensor((rows, 128), "float8_e4m3fn"),
        B: T.Tensor((128, 128), "float8_e4m3fn"),
        SA: T.Tensor((rows,), "uint32"),
        SB: T.Tensor((128,), "uint32"),
        C: T.Tensor((rows, 128), "float32"),
    ):
        with T.ClusterKernel(blocks, threads=256, cluster_dims=blocks) as x:
            a, b = T.alloc_shared((2, 128, 64), "float8_e4m3fn"), T.alloc_shared((2, columns, 64), "float8_e4m3fn")
            words, scales = T.alloc_shared((256,), "uint32"), T.alloc_tmem((128, 8), "uint32")
            sums = T.alloc_tmem((128, 128), "float32")
            loaded, done = T.alloc_cluster_barrier([32 * blocks] * 2), T.alloc_barrier(1)
            thread = T.get_thread_binding()
            if thread < 32:
                T.copy(SA[x * 128 : x * 128 + 128], words[:128])
                T.copy(SB, words[128:])
                T.tcgen05_sf_warp_transpose(words)
                for k in T.serial(2):
                    T.tma_copy(A[x * 128 : x * 128 + 128, k * 64 : k * 64 + 64], a[k, :, :], barrier=loaded[k])
                    T.tma_copy(B[x * columns : (x + 1) * columns, k * 64 : k * 64 + 64], b[k, :, :], barrier=loaded[k])
                    T.mbarrier_arrive(loaded[k], 0)
            elif thread < 64 and x == 0:
                for k in T.serial(2):
                    T.mbarrier_wait_parity(loaded[k if awaits_loads else 0], 0)
                    T.tcgen05_cp_warpx4(words, scales, use_2cta=pair)
                    T.tcgen05_gemm_blockscaled(
                        a[k, :, :], b[k, :, :], sums, scales[:, :4], scales[:, 4:], transpose_B=True, use_2cta=pair,
                        clear_accum=k == 0, k_start=k * 64, sf_a_granularity_k=32, sf_b_granularity_k=64,
                    )  # fmt: skip
                T.tcgen05_mma_arrive(done, arrive_2cta=pair)
            elif thread >= 128:
                T.mbarrier_wait_parity(done, 0)
                T.copy(sums, C[x * 128, 0])

    return main


def scaled_inputs(rng, blocks):
    a, b = small_integers(rng, "float8_e4m3fn", (128 * blocks, 128), (128, 128))
    powers_a, powers_b = (rng.integers(-2, 3, (len(matrix), 4)) for matrix in (a, b))
    expected = exact(a * 2.0 ** powers_a.repeat(32, axis=1), (b * 2.0 ** powers_b[:, :2].repeat(64, axis=1)).T)
    return (a, b, *((powers + 127).astype("uint8").view("uint32")[:, 0] for powers in (powers_a, powers_b))), expected


@pytest.mark.parametrize("blocks", [1, 2])
def test_scaled_products_of_one_block_and_of_a_pair(blocks, rng):
    inputs, expected = scaled_inputs(rng, blocks)
    np.testing.assert_array_equal(simulated(scaled(blocks))(*inputs), expected)


def test_a_pair_that_does_not_wait_for_its_loads_is_reported(rng):
    assert "shared-memory race" in report_of(simulated(scaled(2, awaits_loads=False)), *scaled_inputs(rng, 2)[0])


@pytest.mark.parametrize(
    "columns, b_columns, pair, target, message",
    [
        (544, 32, False, TARGET, r"needs 544 columns of tensor memory.*`sums` \(544\)"),
        (32, 32, True, TARGET, "`b` must have half the 32 columns of `sums`"),
        (32, 16, True, TARGET, "needs a cluster of an even number"),
        (32, 16, True, "cpu", "cpu has no tensor memory, which products of two blocks need"),
    ],
)
def test_what_cannot_be_done_is_refused(columns, b_columns, pair, target, message):
    def build():
        @T.prim_func
        def main(C: T.Tensor((128, 32), "float32")):
            with T.Kernel(1):
                a, b = T.alloc_shared((128, 16), "float16"), T.alloc_shared((16, b_columns), "float16")
                sums = T.alloc_tmem((128, columns), "float32")
                T.tcgen05_gemm(a, b, sums[:, :32], clear_accum=True, mbar=None, use_2cta=pair)
                T.copy(sums[:, :32], C)

        return main

    with pytest.raises(tegula.Error, match=message):
        tegula.lower(build(), target)


@pytest.mark.parametrize(
    "pattern, replacement, reported",
    [
        (r"tg::wait_tensor_loads\(\);", "", "no tcgen05.wait::ld"),
        (r"tg::wait_tensor_stores\(\);", "", "no tcgen05.wait::st"),
        (r"tg::fence_before_sync\(\);", "", "no tcgen05.fence::before_thread_sync"),
        (r"tg::fence_after_sync\(\);", "", "no tcgen05.fence::after_thread_sync"),
        (r"tg::await_phase\(products_done.*", "", "tensor-memory race"),
        (r"tg::fence_async_proxy\(\);", "", "no proxy fence"),
        (r"tg::free_tensor<.*", "", "without freeing its tensor memory"),
        (r"(tg::load_tensor<.*, c_cells).*", r"\1);", "warp 1 reaches only lanes 32 to 63"),
        (r"0xc0004010", "0xc0000010", "wrong fixed bits"),
    ],
)
def test_the_simulator_reports_a_spoilt_kernel(pattern, replacement, reported, rng):
    program, *shapes = product(64, 16, 16)
    prelude, marker, kernel = tegula.lower(program, TARGET).kernel_source.partition('extern "C"')
    kernel, changes = re.subn(pattern, replacement, kernel)
    assert changes > 0
    spoilt = _debug.compile_edited(program, prelude + marker + kernel, TARGET)
    assert reported in report_of(spoilt, *small_integers(rng, "float16", *shapes), np.zeros((64, 16), "float32"))


ASSEMBLED = {
    "gemm": lambda: matmul(4096, 4096, 4096),
    "attention": lambda: attention(4, 16, 16, 4096, 128, True),
    "float8": lambda: product(128, 64, 64, "float8_e4m3fn", a_in_registers=True)[0],
    "by hand": three_roles,
    "scaled pair": lambda: scaled(2),
}


@pytest.mark.parametrize("name", ASSEMBLED)
def test_ptxas_takes_it_and_spills_nothing(name):
    lowered = tegula.lower(ASSEMBLED[name](), TARGET, pass_configs={"tl.enable_fast_math": True})
    try:
        log = _debug.assemble(lowered).report.compiler_log
    except tegula.UnsupportedError as missing:
        pytest.skip(str(missing))
    assert "tcgen05.mma" in lowered.kernel_source
    assert set(re.findall(r"(\d+) bytes (?:spill|stack frame)", log)) == {"0"}
    assert not re.search(r"C75\d\d", log)
