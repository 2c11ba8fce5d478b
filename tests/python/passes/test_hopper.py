"""Each scheduling step for Hopper keeps the answer right, and the benchmark's kernels reach the hardware intact."""

import itertools
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

import tegula
import tegula.language as T
from support.devices import PERSISTENT, hopper, ring_of
from tegula import _debug

EXAMPLES = Path(__file__).parents[3] / "examples"
matmul = runpy.run_path(str(EXAMPLES / "gemm.py"))["matmul"]
ATTENTION = runpy.run_path(str(EXAMPLES / "attention.py"))
MACHINE_CODE = runpy.run_path(str(Path(__file__).parents[2] / "fuzz" / "machine_code.py"))
FAST_MATH = {"tl.enable_fast_math": True}


def choices(kernel):
    return [entry.choice for entry in kernel.report.schedule]


def integers(rng, *shape):
    return rng.integers(-2, 3, shape).astype("float16")


@pytest.mark.parametrize(
    "M, N, K, tile, deferred",
    [
        (300, 520, 320, (128, 256, 64, 4, 256), True),
        (300, 520, 128, (128, 256, 64, 4, 256), True),  # Fewer steps than boxes to store.
        (260, 456, 200, (128, 224, 64, 4, 256), True),
        (400, 392, 136, (192, 192, 64, 4, 384), False),
        (200, 264, 96, (64, 128, 32, 3, 128), False),
        (136, 72, 64, (64, 64, 32, 1, 128), False),
    ],
)
def test_plain_gemm_becomes_a_persistent_ring_of_bulk_copies(M, N, K, tile, deferred, rng):
    a, b = integers(rng, M, K), integers(rng, K, N)
    kernel = hopper(matmul(M, N, K, *tile))
    np.testing.assert_array_equal(kernel(a, b), a.astype("float32") @ b)
    assert kernel.report.gemms[0].choice.startswith("wgmma")
    assert [entry.choice for entry in kernel.report.copies].count("tma") == 3
    assert {"teams", "persistent", ring_of(kernel, tile[3])} <= set(choices(kernel))
    assert ("deferred" in choices(kernel)) == deferred


def test_a_large_tensor_that_is_read_once_leaves_the_cache_first():
    def evicted(M):
        source = tegula.lower(matmul(M, 8192, 8192, 128, 64, 64, 8, 128), "cuda:sm_90a").kernel_source
        return re.findall(r"bulk_load<tg::EvictFirst.*?(\w+)_map", source)

    assert evicted(128) == ["B"]
    assert evicted(256) == []


def test_stages_shrink_until_the_rings_fit(rng):
    a, b = integers(rng, 128, 512), integers(rng, 512, 256)
    kernel = hopper(matmul(128, 256, 512, stages=9))
    np.testing.assert_array_equal(kernel(a, b), a.astype("float32") @ b)
    assert "ring of 4" in choices(kernel)


def test_rows_that_bulk_copies_cannot_take_fall_back(rng):
    a, b = integers(rng, 70, 130), integers(rng, 130, 66)
    kernel = hopper(matmul(70, 66, 130, 64, 64, 32, 3, 128))
    np.testing.assert_array_equal(kernel(a, b), a.astype("float32") @ b)
    assert kernel.report.gemms[0].choice.startswith("wgmma")
    assert "cp.async of 4 bytes" in [entry.choice for entry in kernel.report.copies]


@pytest.mark.parametrize(
    "causal, length, rows", [(False, 200, 128), (True, 330, 128), (True, 400, 192), (False, 60, 128)]
)
def test_attention_overlaps_its_products_with_its_softmax(causal, length, rows, rng):
    q, k, v = rng.standard_normal((3, 1, 2, length, 64)).astype("float16")
    program = ATTENTION["attention"](1, 2, 2, length, 64, causal, block_M=rows, block_N=64, threads=2 * rows)
    kernel = hopper(program, pass_configs=FAST_MATH)
    weights, _ = ATTENTION["probabilities"](q, k, causal)
    np.testing.assert_allclose(kernel(q, k, v), weights @ v, rtol=3e-3, atol=3e-3)
    assert [entry.choice[:5] for entry in kernel.report.gemms] == ["wgmma", "wgmma"]
    assert kernel.report.conversions == []
    assert not any(entry.subject.startswith("weights") for entry in kernel.report.copies)  # It stays in registers.
    assert "persistent" in choices(kernel)
    assert ("issued one iteration late" in choices(kernel)) == (length > 64)  # One step has no next.
    assert ("taken in turns" in choices(kernel)) == (length <= 64)
    assert ("paired" in choices(kernel)) == causal


def test_the_next_blocks_queries_load_while_this_one_runs(rng):
    q, k, v = rng.standard_normal((3, 1, 140, 80, 32)).astype("float16")
    program = ATTENTION["attention"](1, 140, 140, 80, 32, False, block_M=192, block_N=64, threads=384)
    kernel = hopper(program, pass_configs=FAST_MATH)
    np.testing.assert_allclose(kernel(q, k, v), ATTENTION["probabilities"](q, k, False)[0] @ v, rtol=3e-3, atol=3e-3)
    assert {entry.subject: entry.choice for entry in kernel.report.schedule}["q"] == "ring of 2"


def test_a_mask_before_a_product_costs_nothing_where_it_hides_nothing(rng):
    @T.prim_func
    def main(Q: T.Tensor((128, 64), "float16"), K: T.Tensor((128, 64), "float16"), Peak: T.Tensor(128, "float32")):
        with T.Kernel(2) as x:
            q, k = T.alloc_shared((64, 64), "float16"), T.alloc_shared((32, 64), "float16")
            scores, peak = T.alloc_fragment((64, 32), "float32"), T.alloc_fragment(64, "float32")
            T.copy(Q[x * 64, 0], q)
            T.fill(peak, -T.infinity("float32"))
            for t in T.Pipelined(2 * x + 2, num_stages=2):
                T.copy(K[t * 32, 0], k)
                for i, j in T.Parallel(64, 32):
                    scores[i, j] = 0 if t * 32 + j <= x * 64 + i else -T.infinity("float32")
                T.gemm(q, k, scores, transpose_B=True)
                T.reduce_max(scores, peak, clear=False)
            T.copy(peak, Peak[x * 64])

    q, k = integers(rng, 128, 64), integers(rng, 128, 64)
    expected = np.where(np.tri(128), q.astype("float32") @ k.T, -np.inf).max(axis=1)
    kernel = hopper(main)
    np.testing.assert_array_equal(kernel(q, k), expected)
    assert "scores[slot] = 0.0f" not in kernel.kernel_source
    np.testing.assert_array_equal(tegula.compile(main, -1, target="cuda:sm_80", simulate=True)(q, k), expected)


@pytest.mark.parametrize("has_wgmma", [True, False])
def test_the_watchdog_stays_out_of_kernels_with_wgmma(has_wgmma):
    """ptxas 13.0 miscompiles them when a wait can trap."""
    lowered = tegula.lower(
        matmul(256, 256, 256, 64, 64), "cuda:sm_90a", pass_configs=PERSISTENT | {"tl.disable_wgmma": not has_wgmma}
    )
    try:
        plain, watched = (_debug.assemble(lowered, flags)[0] for flags in ([], ["-DTG_WATCHDOG"]))
    except tegula.UnsupportedError as missing:
        pytest.skip(str(missing))
    assert (plain == watched) == has_wgmma


def test_an_operand_that_never_changes_is_kept_out_of_registers(rng):
    """ptxas 13.0 miscompiles a loop-invariant register operand of wgmma."""

    @T.prim_func
    def chain(
        Q: T.Tensor((64, 64), "float16"), K: T.Tensor((3, 64, 64), "float16"), Out: T.Tensor((64, 64), "float32")
    ):
        with T.Kernel(1):
            q, p = T.alloc_fragment((64, 64), "float16"), T.alloc_fragment((64, 64), "float16")
            s, out = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            k = T.alloc_shared((64, 64), "float16")
            T.copy(Q, q)
            T.clear(out)
            for t in T.Pipelined(3, num_stages=2):
                T.copy(K[t, :, :], k)
                T.gemm(q, k, s, clear_accum=True)
                T.copy(s, p)
                T.gemm(p, k, out)
            T.copy(out, Out)

    q, k = integers(rng, 64, 64), integers(rng, 3, 64, 64)
    kernel = hopper(chain)
    np.testing.assert_array_equal(kernel(q, k), (q.astype("float32") @ k @ k).sum(axis=0))
    assert "q -> q_tile" in [entry.subject for entry in kernel.report.copies]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float8_e4m3fn"])
def test_a_transposed_operand_that_never_changes_still_reaches_wgmma(dtype, compile_for, rng):
    @T.prim_func
    def main(A: T.Tensor((32, 64), dtype), B: T.Tensor((3, 64, 32), dtype), Out: T.Tensor((64, 64), "float32")):
        with T.Kernel(1):
            a, b = T.alloc_fragment((32, 64), dtype), T.alloc_shared((64, 32), dtype)
            out = T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            for t in T.Pipelined(3, num_stages=2):
                T.copy(B[t, :, :], b)
                T.gemm(a, b, out, transpose_A=True, transpose_B=True, clear_accum=t == 0)
            T.copy(out, Out)

    a, b = (rng.integers(-3, 4, shape).astype("float32") for shape in [(32, 64), (3, 64, 32)])
    found = compile_for(main, out_idx=-1)(a.astype(dtype), b.astype(dtype))
    np.testing.assert_array_equal(found, a.T @ b.sum(axis=0).T)
    assert tegula.lower(main, "cuda:sm_90a").report.gemms[0].choice.startswith("wgmma")


def assemble(program):
    try:
        return _debug.assemble(tegula.lower(program, "cuda:sm_90a", pass_configs=FAST_MATH))
    except tegula.UnsupportedError as error:
        pytest.skip(str(error))


def checked_machine_code(assembled):
    if not shutil.which("cuobjdump"):
        pytest.skip("reading the machine code needs cuobjdump")
    sass = MACHINE_CODE["disassemble"](assembled.cubin)
    assert MACHINE_CODE["first_hazard"](sass) is None
    return sass


@pytest.mark.parametrize("tile", [(64, 128, 32, 3, 128), (256, 192, 32, 2, 512), (256, 256, 16, 2, 512)])
def test_threads_start_with_the_registers_that_an_instruction_names(tile):
    assert assemble(matmul(512, 768, 64, *tile)).cubin


BENCHMARKED = {
    "gemm": lambda: matmul(4096, 4096, 4096),
    "ragged gemm": lambda: matmul(2900, 4608, 3072, 192, 192, 64, 4, 384),
    "dynamic gemm": lambda: matmul(T.dynamic("M"), 4096, 4096),
    "attention": lambda: ATTENTION["attention"](4, 16, 16, 4096, 128, False),
    "causal attention": lambda: ATTENTION["attention"](4, 16, 16, 4096, 128, True),
}


@pytest.mark.parametrize("name", BENCHMARKED)
def test_ptxas_neither_spills_nor_serialises(name):
    assembled = assemble(BENCHMARKED[name]())
    assert set(re.findall(r"(\d+) bytes (?:spill|stack frame)", assembled.report.compiler_log)) == {"0"}
    assert not re.search(r"C75\d\d|serialized", assembled.report.compiler_log)

    sass = checked_machine_code(assembled)
    for instruction in ("HGMMA", "UTMALDG", "UTMASTG", "STSM", "USETMAXREG"):
        assert instruction in sass


def test_a_clamp_and_its_test_stay_separate_instructions(rng):
    @T.prim_func
    def main(X: T.Tensor((128,), "int32"), Y: T.Tensor((2, 128), "int32")):
        with T.Kernel(1):
            thread = T.get_thread_binding()
            x = X[thread]
            Y[0, thread] = rows = T.max(0, T.min(64, x))
            if rows != 64:
                Y[1, thread] = 1

    x, y = rng.integers(-64, 128, 128, dtype="int32"), np.zeros((2, 128), "int32")
    tegula.compile(main, target="cuda:sm_90a", simulate=True)(x, y)
    np.testing.assert_array_equal(y, [x.clip(0, 64), x < 64])
    assert "VIMNMX.RELU" not in checked_machine_code(assemble(main))


@pytest.mark.parametrize("dtype", ["int16", "int32"])
@pytest.mark.parametrize(
    "least", [T.min, T.max, lambda a, b: T.if_then_else(b < a, b, a)], ids=["min", "max", "choice"]
)
def test_no_negation_is_lost_in_a_chain_of_minima(compile_for, least, dtype, rng):
    @T.prim_func
    def main(X: T.Tensor((5, 32), dtype), Y: T.Tensor((32,), dtype)):
        with T.Kernel(1, threads=32):
            for j in T.Parallel(32):
                value = T.alloc_var(dtype, init=X[4, j])
                for row in T.unroll(4):
                    value = least(value, -X[row, j])
                Y[j] = value

    x = rng.integers(-99, 99, (5, 32)).astype(dtype)
    np.testing.assert_array_equal(compile_for(main, -1)(x), (np.max if least is T.max else np.min)([x[4], *-x[:4]], 0))
    assert len(re.findall(r"-R\d+", checked_machine_code(assemble(main)))) >= 4


CLEARS = {"first": lambda k: k == 0, "always": lambda k: True, "in turn": lambda k: k % 2 == 0}


@pytest.mark.parametrize("clears", CLEARS)
@pytest.mark.parametrize("columns", [64, 8])
def test_sums_that_nothing_reads_keep_their_registers_while_the_unit_runs(clears, columns, rng):
    """ptxas 13.0 reuses the registers of sums that the next wgmma clears."""

    @T.prim_func
    def main(
        A: T.Tensor((5, 128, 64), "float16"), B: T.Tensor((64, 64), "float16"), C: T.Tensor((128, columns), "float32")
    ):
        with T.Kernel(1, threads=256):
            a, b = T.alloc_shared((128, 64), "float16"), T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((128, 64), "float32")
            T.copy(B, b)
            for k in T.Pipelined(5, num_stages=2):
                T.copy(A[k, :, :], a)
                T.gemm(a, b, c, clear_accum=CLEARS[clears](k))
            T.copy(c[:, :columns], C)

    a, b = integers(rng, 5, 128, 64), integers(rng, 64, 64)
    kernel = hopper(main)
    kept = a.sum(axis=0) if clears == "first" else a[-1]
    np.testing.assert_array_equal(kernel(a, b), kept.astype("float32") @ b[:, :columns])
    assert ("wait_matrix<1>" in kernel.kernel_source) == (clears == "first")
    assert "HGMMA" in checked_machine_code(assemble(main))


@pytest.mark.parametrize("threads", [192, 384])
def test_part_of_a_warpgroup_stays_out_of_a_product(threads, rng):
    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=threads):
            a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            if T.get_thread_binding() < 192:
                T.copy(A, a)
                T.gemm(a, a, c, clear_accum=True)
                T.copy(c, C)

    a, kernel = integers(rng, 64, 64), hopper(main)
    np.testing.assert_array_equal(kernel(a), a.astype("float32") @ a)
    before, _, after = kernel.kernel_source.rpartition("tg::commit_matrix();")
    guard = re.findall(r"if \(.*\) \{", before)[-1]
    unguarded = f"{before}}} tg::commit_matrix(); {guard}{after}"
    with pytest.raises(tegula.Error, match="warpgroup"):
        _debug.compile_edited(main, unguarded, "cuda:sm_90a")(a, np.zeros((64, 64), "float32"))


def test_the_check_of_machine_code_follows_a_loop():
    lines = ["IADD3 R55, R1, R2, RZ", "HGMMA.64x64x16.F32 R24, gdesc[UR12], RZ, !UPT, gsb0"]
    lines += ["WARPGROUP.DEPBAR.LE gsb0, 0x1", "@P0 BRA 0x0", "EXIT"]
    sass = "\n".join(f"/*{16 * index:04x}*/ {line} ;" for index, line in enumerate(lines))
    assert "R55" in MACHINE_CODE["first_hazard"](sass)
    assert MACHINE_CODE["first_hazard"](sass.replace("R55", "R56")) is None
    assert MACHINE_CODE["first_hazard"](sass.replace("gsb0, 0x1", "gsb0, 0x0")) is None


def test_bulk_copies_and_plain_accesses_see_each_others_writes_to_a_tensor(rng):
    @T.prim_func
    def main(X: T.Tensor((64, 64)), Scratch: T.Tensor((2, 64, 64)), Y: T.Tensor((64, 64))):
        with T.Kernel(1, threads=128):
            tile, landed = T.alloc_shared((64, 64), "float32"), T.alloc_barrier(128)
            for i, j in T.Parallel(64, 64):
                Scratch[0, i, j] = X[j, i]
            T.tma_copy(Scratch[0, :, :], tile, barrier=landed)
            T.barrier_arrive(landed)
            T.barrier_wait(landed, 0)
            T.tma_copy(tile, Scratch[1, :, :])
            T.sync_threads()
            T.tma_store_wait()
            T.copy(Scratch[1, :, :], Y)

    x = rng.random((64, 64), "float32")
    kernel = hopper(main)
    np.testing.assert_array_equal(kernel(x, np.zeros((2, 64, 64), "float32")), x.T)
    # What the simulator does not model.
    body = kernel.kernel_source.split("__global__")[-1]
    steps = re.findall(r"fence_global_proxy|bulk_load|bulk_store|finish_stores", body)
    assert [step for step, _ in itertools.groupby(steps)] == [
        *("fence_global_proxy", "bulk_load", "fence_global_proxy", "bulk_store", "finish_stores")
    ]
    assert "fence_global_proxy" not in tegula.lower(matmul(512, 512, 512, 128, 128), "cuda:sm_90a").kernel_source
    assert assemble(main).cubin


@pytest.mark.parametrize(
    "start",
    [
        lambda page, shift: T.min(page * 64, 8128),
        lambda page, shift: T.if_then_else(page >= 0, page * 192, 0),
        lambda page, shift: T.max((shift + page) * 64 - 128, 0),
        lambda page, shift: page * 128 // 2,
        lambda page, shift: (shift + page) * 64 % 6144,
    ],
)
def test_offsets_from_data_keep_their_bulk_copies(start):
    @T.prim_func
    def main(A: T.Tensor((64, 8192), "float16"), Pages: T.Tensor(8, "int32"), shift: T.int32, C: T.Tensor((64, 64))):
        with T.Kernel(1):
            a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(8, num_stages=2):
                page = Pages[k]
                T.copy(A[0, start(page, shift)], a)
                T.gemm(a, a, c)
            T.copy(c, C)

    assert tegula.lower(main, "cuda:sm_90a").report.copies[0].choice == "tma"


@pytest.mark.parametrize("waits_first", [False, True])
def test_a_ring_does_not_refill_what_a_bulk_store_reads(compile_for, waits_first, rng):
    @T.prim_func
    def main(A: T.Tensor((512, 64), "float16"), B: T.Tensor((512, 64), "float16")):
        with T.Kernel(1):
            tile = T.alloc_shared((64, 64), "float16")
            for k in T.Pipelined(8, num_stages=2):
                if waits_first:
                    T.tma_store_wait()
                    for i, j in T.Parallel(64, 64):
                        tile[i, j] = A[k * 64 + i, j]
                else:
                    T.copy(A[k * 64, 0], tile)
                T.tma_copy(tile, B[k * 64, 0])
                if not waits_first:
                    T.tma_store_wait()

    a = rng.standard_normal((512, 64)).astype("float16")
    np.testing.assert_array_equal(compile_for(main, -1)(a), a)


def test_a_slot_that_threads_have_read_is_fenced_before_a_bulk_copy_refills_it():
    """The simulator asks for a fence only after a write."""
    options = PERSISTENT | {"tl.disable_wgmma": True}
    source = tegula.lower(matmul(512, 512, 512, 128, 128), "cuda:sm_90a", pass_configs=options).kernel_source
    steps = " ".join(re.findall(r"tg::(load_matrices|fence_async_proxy|arrive)", source.split("__global__")[-1]))
    assert "load_matrices fence_async_proxy arrive" in steps


def test_a_persistent_block_waits_for_its_last_bulk_store(compile_for, rng):
    @T.prim_func
    def main(A: T.Tensor((512, 128), "float16"), C: T.Tensor((512, 64), "float16")):
        with T.Kernel(8) as x:
            a, staged = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[x * 64, k * 64], a)
                T.gemm(a, a, c, transpose_B=True)
            T.copy(c, staged)
            T.tma_copy(staged, C[x * 64, 0])

    a = rng.integers(-2, 3, (8, 64, 128)).astype("float16")
    assert "persistent" in str(tegula.lower(main, "cuda:sm_90a").report)
    np.testing.assert_array_equal(compile_for(main, -1)(a.reshape(512, 128)), (a @ a.swapaxes(1, 2)).reshape(512, 64))


@pytest.mark.parametrize("target", ["cuda:sm_90a", "cuda:sm_80", "vulkan"])
def test_no_load_runs_ahead_of_a_wait_for_its_data(target):
    def runs_ahead(waits):
        @T.prim_func
        def main(A: T.Tensor((256, 64), "float16"), Ready: T.Tensor(4, "int32"), B: T.Tensor((256, 64), "float16")):
            with T.Kernel(1):
                tile = T.alloc_shared((64, 64), "float16")
                for k in T.Pipelined(4, num_stages=2):
                    if waits:
                        while T.atomic_load(Ready[k], memory_order="acquire") == 0:
                            pass
                    T.copy(A[k * 64, 0], tile)
                    T.copy(tile, B[k * 64, 0])

        choices = [entry.choice for entry in tegula.lower(main, target).report.schedule]
        return any(choice.startswith("ring of") for choice in choices) or "one tile ahead" in choices

    assert runs_ahead(waits=False) and not runs_ahead(waits=True)
