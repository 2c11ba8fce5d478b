"""AMD's targets: results in the simulator, the faults that it finds there, and what LLVM makes of the text."""

import collections
import re

import ml_dtypes  # noqa: F401 (It gives NumPy the narrow types.)
import numpy as np
import pytest
from hip_check import ARCHITECTURES, CLANG, machine_code, spilled_registers

import tegula
import tegula.language as T
from support.reports import report_of
from tegula import _debug
from tegula.ops.programs.attention import attention
from tegula.ops.programs.gemm import matmul

needs_clang = pytest.mark.skipif(CLANG is None, reason="there is no clang 20 or later")
FAST_MATH = {"tl.enable_fast_math": True}
SUMS = {"int8": "int32", "uint8": "int32", "float64": "float64"}
# The operands' type, their depth, and whether B is transposed. Together they reach every instruction of every device.
PRODUCTS = [
    ("float16", 64, False),
    ("bfloat16", 32, True),
    ("bfloat16", 16, False),
    ("float8_e4m3fn", 128, True),
    ("float8_e5m2", 32, True),
    ("float8_e4m3fnuz", 32, True),
    ("float8_e5m2fnuz", 16, False),
    ("int8", 64, True),
    ("int8", 32, False),
    ("uint8", 32, True),
    ("float32", 16, True),
    ("float32", 4, False),
    ("float64", 8, True),
]


def simulated(func, architecture, **keywords):
    return tegula.compile(func, target=f"hip:{architecture}", simulate=True, **keywords)


def every_product():
    """Row i of the result is that of PRODUCTS[i], on the first columns of A and B."""

    @T.macro
    def multiply(A, B, C, index, dtype, depth, transposed):
        a = T.alloc_shared((16, depth), dtype)
        b = T.alloc_shared((32, depth) if transposed else (depth, 32), dtype)
        c = T.alloc_fragment((16, 32), SUMS.get(dtype, "float32"))
        T.copy(A[0, 0], a)
        T.copy(B[0, 0], b)
        T.gemm(a, b, c, transpose_B=transposed, clear_accum=True)
        T.copy(c, C[index, :, :])

    def multiply_all(A, B, C):
        for index, product in enumerate(PRODUCTS):
            multiply(A, B, C, index, *product)

    @T.prim_func
    def main(
        A: T.Tensor((16, 128), "float32"),
        B: T.Tensor((64, 128), "float32"),
        C: T.Tensor((len(PRODUCTS), 16, 32), "float32"),
    ):
        with T.Kernel(1, threads=64):
            multiply_all(A, B, C)

    return main


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_type_is_multiplied_exactly_by_the_devices_unit(architecture, rng):
    a, b = (rng.integers(0, 5, (rows, 128)).astype("float32") for rows in (16, 64))
    kernel = simulated(every_product(), architecture, out_idx=-1)
    is_cdna = architecture.startswith("gfx9")
    for (dtype, depth, transposed), found, entry in zip(PRODUCTS, kernel(a, b), kernel.report.gemms, strict=True):
        np.testing.assert_array_equal(found, a[:, :depth] @ (b[:32, :depth].T if transposed else b[:depth, :32]), dtype)
        lacks = dtype == "uint8" if is_cdna else dtype in ("float32", "float64")
        assert entry.choice.startswith("fma" if lacks else "mfma" if is_cdna else "wmma"), entry


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_attention_hands_its_scores_on_in_registers(architecture, rng):
    q, k, v = rng.standard_normal((3, 1, 1, 50, 64)).astype("float16")
    kernel = simulated(attention(1, 1, 1, 50, 64, False, 64, 32, 2, 128), architecture, out_idx=-1)
    weights = np.exp(q[0, 0].astype("float32") @ k[0, 0].T / 8)
    np.testing.assert_allclose(kernel(q, k, v)[0, 0], weights / weights.sum(1)[:, None] @ v[0, 0], atol=3e-3)
    assert kernel.report.conversions == []
    assert not [entry for entry in kernel.report.copies if entry.choice.startswith("scalar")]


def test_each_half_of_a_wave_is_a_warp_of_its_own(rng):
    @T.prim_func
    def main(values: T.Tensor((96,), "int32"), out: T.Tensor((3, 96), "int32")):
        with T.Kernel(1, threads=96):
            thread = T.get_thread_binding()
            tile = T.alloc_shared((96,), "int32")
            if thread >= 32:
                out[0, thread] = T.shfl_down(values[thread], 3)
                out[1, thread] = T.ballot(values[thread] > 4)
                tile[thread] = values[thread]
                T.sync_warp()
                out[2, thread] = tile[thread ^ 31]

    values, out = rng.integers(0, 10, 96, "int32"), np.zeros((3, 96), "int32")
    simulated(main, "gfx942")(values, out)
    warps, lanes = values[32:].reshape(2, 32), np.arange(32)
    votes = ((warps > 4) << lanes).sum(1).astype("int32").repeat(32).reshape(2, 32)
    expected = [warps[:, np.where(lanes < 29, lanes + 3, lanes)], votes, warps[:, ::-1]]
    np.testing.assert_array_equal(out[:, 32:].reshape(3, 2, 32), expected)


def test_a_warps_barrier_does_not_stand_in_for_one_of_the_whole_wave():
    @T.prim_func
    def main(out: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            thread = T.get_thread_binding()
            tile = T.alloc_shared((64,), "int32")
            tile[thread] = thread
            T.sync_warp()
            out[thread] = tile[63 - thread]

    np.testing.assert_array_equal(simulated(main, "gfx942", out_idx=-1)(), np.arange(64)[::-1])


def reversal():
    """Threads pass values to each other through shared memory, and then through a tensor."""

    @T.prim_func
    def main(values: T.Tensor((128,), "int32"), middle: T.Tensor((128,), "int32"), out: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=128):
            thread = T.get_thread_binding()
            tile = T.alloc_shared((128,), "int32")
            tile[thread] = values[thread]
            T.sync_threads()
            middle[thread] = tile[127 - thread]
            T.sync_threads()
            out[thread] = middle[127 - thread]

    return main


@pytest.mark.parametrize(
    "old, new, words",
    [
        ("tg::sync_shared();", "tg::sync_wave();", "shared-memory race"),
        ("tg::sync_block();", "tg::sync_shared();", "orders only shared memory"),
        ("tg::sync_shared();", "if (threadIdx.x & 32) tg::sync_shared();\n  else tg::sync_shared();", "deadlock"),
    ],
)
def test_the_simulator_reports_a_barrier_that_is_too_weak_or_that_splits_a_wave(old, new, words):
    prelude, marker, kernels = tegula.lower(reversal(), "hip:gfx942").kernel_source.partition("// ---- Kernels")
    assert kernels.count(old) == 1
    kernel = _debug.compile_edited(reversal(), prelude + marker + kernels.replace(old, new), "hip:gfx942")
    assert words in report_of(kernel, *(np.arange(128, dtype="int32") for _ in range(3)))


def served_together(architecture, width):
    """The sets of lanes whose loads of `width` bytes shared memory serves in one pass, as others have measured them."""
    lanes, banks = 64 if architecture.startswith("gfx9") else 32, 64 if architecture == "gfx950" else 32
    if width < 16 or architecture == "gfx1201":
        return np.arange(lanes).reshape(-1, min(lanes, 4 * banks // max(width, 4))), banks
    fours = [[0, 12, 20, 24], [4, 8, 16, 28]] if banks == 64 else [[0, 20], [4, 16], [8, 28], [12, 24]]
    sets = (np.array(fours)[:, :, None] + np.arange(4)).reshape(len(fours), -1)
    return np.concatenate([sets + first for first in range(0, lanes, 32)]), banks


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_units_loads_from_shared_memory_meet_no_bank_conflict(architecture):
    programs = [matmul(512, 512, 512, 128, 128, depth, 2, 256) for depth in (32, 64)]
    programs += [attention(1, 1, 1, 512, dim, True, 128, 32) for dim in (64, 128)]
    for program in programs:
        source = tegula.lower(program, f"hip:{architecture}").kernel_source
        loads = re.findall(r"tg::move<(\d+)>\(\w+_operand\w* \+ [^,]+, \w+ \+ (.*)\);", source)
        assert len(loads) >= 2 and not re.search(r"_operand\w*\[\w+\] = \w+\[", source)
        for width, offset in loads:
            sets, banks = served_together(architecture, int(width))
            for others in (0, 1):
                starts = 2 * eval(offset, {}, collections.defaultdict(lambda value=others: value, lane=sets))
                for words in (starts[:, :, None] + np.arange(0, int(width), 4)) // 4:
                    assert len(np.unique(words)) == len(np.unique(words % banks)), offset


@pytest.mark.parametrize("dtype", ["float8_e4m3fnuz", "float8_e5m2fnuz"])
def test_fnuz_floats_convert_as_numpys_do_and_saturate(dtype):
    codes = np.arange(256, dtype="uint8").view(dtype)
    exact = np.sort(codes.astype("float32"))[:255]
    given = np.concatenate([exact, (exact[1:] + exact[:-1]) / 2, [-0.0, -1e-30, np.nan, 1e9, -np.inf]], dtype="float32")

    @T.prim_func
    def main(
        Codes: T.Tensor((256,), dtype),
        Given: T.Tensor(given.shape, "float32"),
        Wide: T.Tensor((256,), "float32"),
        Narrow: T.Tensor((len(given) + 2,), dtype),
    ):
        with T.Kernel(1, threads=64):
            T.copy(Codes, Wide)
            T.copy(Given, Narrow[: len(given)])
            Narrow[len(given)] = -0.0
            Narrow[len(given) + 1] = T.min_value(dtype)

    wide, narrow = np.zeros(256, "float32"), np.ones(len(given) + 2, dtype)
    tegula.compile(main, target="cpu")(codes, given, wide, narrow)
    np.testing.assert_array_equal(wide, codes.astype("float32"))
    expected = np.append(given, [0, exact[0]]).clip(exact[0], exact[-1]).astype(dtype)
    np.testing.assert_array_equal(narrow.view("uint8"), expected.view("uint8"))


def test_what_the_devices_lack_is_refused():
    @T.prim_func
    def main(x: T.Tensor((1,), "float64")):
        with T.Kernel(1, threads=64):
            x[0] = T.ieee_add(x[0], x[0], "rz")

    with pytest.raises(tegula.UnsupportedError, match="float64 can only be rounded to nearest"):
        tegula.lower(main, "hip:gfx942")
    with pytest.raises(tegula.UnsupportedError, match=r"(?s)hip:gfx90a.*hip:gfx942"):
        tegula.lower(main, "hip:gfx90a")


@needs_clang
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_examples_hold_the_matrix_instruction_and_spill_nothing(architecture):
    gemm = tegula.lower(matmul(1024, 1024, 1024, block_N=128, stages=3, threads=128), f"hip:{architecture}")
    flash = tegula.lower(attention(1, 4, 2, 300, 64, True), f"hip:{architecture}", pass_configs=FAST_MATH)
    for lowered in (gemm, flash):
        code = machine_code(lowered.kernel_source, architecture)
        assert ("v_mfma_f32_16x16x" if architecture.startswith("gfx9") else "v_wmma_f32_16x16x16") in code
        assert spilled_registers(code) == 0 and "scratch_" not in code.partition("s_endpgm")[0]


@needs_clang
@pytest.mark.parametrize(
    "architecture, instructions",
    [
        ("gfx942", "16_f16 16_bf16 32_fp8_fp8 32_i8 8_xf32 4_f32 4_f64"),
        ("gfx950", "32_f16 32_bf16 16_bf16 128_f8f6f4 32_bf8_bf8 16_f16 64_i8 32_i8 4_f32 4_f64"),
        ("gfx1100", "16_f16 16_bf16 16_iu8"),
        ("gfx1201", "16_f16 16_bf16 16_fp8_fp8 16_bf8_bf8 16_iu8"),
    ],
)
def test_llvm_has_each_instruction_of_the_table(architecture, instructions):
    code = machine_code(tegula.lower(every_product(), f"hip:{architecture}").kernel_source, architecture)
    assert set(re.findall(r"v_(?:mfma|wmma)_\w+_16x16x(\w+)", code)) == set(instructions.split())


@needs_clang
def test_a_branch_stays_although_the_lanes_that_skip_it_shuffle_a_value_that_they_never_set():
    @T.prim_func
    def main(x: T.Tensor((64,), "int32"), y: T.Tensor((64,), "int32"), count: T.int32):
        with T.Kernel(1, threads=64):
            thread, own = T.get_thread_binding(), T.alloc_local((1,), "int32")
            if thread % 32 < count:
                own[0] = x[thread]
                x[thread] = 0
            y[thread] = T.shfl_sync(own[0], 0)

    assert "saveexec" in machine_code(tegula.lower(main, "hip:gfx942").kernel_source, "gfx942")


@pytest.mark.parametrize("key", ["arch", "mcpu"])
def test_a_dict_names_the_architecture(key):
    @T.prim_func
    def main(X: T.Tensor(8)):
        with T.Kernel(1):
            T.clear(X)

    assert tegula.lower(main, {"kind": "hip", key: "gfx1201"}).target == "hip:gfx1201"
