"""Turing and Blackwell without tensor memory: in the simulator, through NVIDIA's compiler, and on any GPU present."""

import re

import numpy as np
import pytest

import tegula
import tegula.language as T
from support.devices import PERSISTENT
from support.reports import report_of
from support.scaled import FLOAT4, Scaled
from tegula import _core, _debug
from tegula.ops.programs.attention import attention
from tegula.ops.programs.gemm import matmul

TURING, GEFORCE = "cuda:sm_75", "cuda:sm_120"


def compiled(program, target, **keywords):
    """For a GPU that stands in, if there is one."""
    real = _core.gpu_present()
    return tegula.compile(program, target=target + "+standin" * real, simulate=not real, **keywords)


def assembled(program, target):
    lowered = tegula.lower(program, target, pass_configs={"tl.enable_fast_math": True})
    try:
        return lowered, *_debug.assemble(lowered)
    except tegula.UnsupportedError as error:
        pytest.skip(str(error))


def choices(entries):
    return [entry.choice for entry in entries]


def product(dtype="float16", sums="float32"):
    """Its rows are gathered, and no extent is a multiple of its tile's."""

    @T.prim_func
    def main(
        A: T.Tensor((90, 208), dtype),
        Rows: T.Tensor(128, "int32"),
        B: T.Tensor((48, 208), dtype),
        C: T.Tensor((128, 48), sums),
    ):
        with T.Kernel(2) as y:
            a, b = T.alloc_shared((64, 64), dtype), T.alloc_shared((64, 64), dtype)
            c = T.alloc_fragment((64, 64), sums)
            T.clear(c)
            for k in T.Pipelined(4, num_stages=3):
                for i, j in T.Parallel(64, 64):
                    a[i, j] = A[Rows[y * 64 + i], k * 64 + j]
                T.copy(B[0, k * 64], b)
                T.gemm(a, b, c, transpose_B=True)
            T.copy(c, C[y * 64, 0])

    return main


def product_arguments(rng, dtype="float16"):
    a, b = (rng.integers(-3, 4, (rows, 208)) for rows in (90, 48))
    rows = rng.integers(0, 90, 128, "int32")
    return (a.astype(dtype), rows, b.astype(dtype)), a[rows] @ b.T


@pytest.mark.parametrize(
    "dtype, sums, unit",
    [("float16", "float32", "mma.sync.m16n8k8"), ("int8", "int32", "mma.sync.m8n8k16"), ("bfloat16", "float32", "fma")],
)
def test_turing_multiplies_in_its_own_shapes_with_the_next_tiles_in_registers(dtype, sums, unit, rng):
    kernel = compiled(product(dtype, sums), TURING, out_idx=-1)
    arguments, expected = product_arguments(rng, dtype)
    np.testing.assert_array_equal(kernel(*arguments), expected)
    assert choices(kernel.report.gemms) == [unit]
    assert ("a, b", "one tile ahead") in [(entry.subject, entry.choice) for entry in kernel.report.schedule]


def test_loads_stay_out_of_registers_that_the_sums_need():
    def runs_ahead(columns):
        program = matmul(1024, 1536, 1024, 128, columns, 64, stages=2, threads=128)
        return "one tile ahead" in choices(tegula.lower(program, TURING).report.schedule)

    assert runs_ahead(128) and not runs_ahead(192)


@pytest.mark.parametrize("target", [GEFORCE, "cuda:sm_100"])
def test_a_producer_feeds_blackwells_mma_by_tma(target, rng):
    kernel = compiled(matmul(200, 72, 136, 64, 64, 32, 3, 128), target, out_idx=-1, pass_configs=PERSISTENT)
    a, b = (rng.integers(-3, 4, shape).astype("float16") for shape in [(200, 136), (136, 72)])
    np.testing.assert_array_equal(kernel(a, b), a @ b)
    assert choices(kernel.report.gemms) == ["mma.sync.m16n8k16"]
    assert "filled by the producer team" in str(kernel.report) and "tg::bulk_load" in kernel.kernel_source


@pytest.mark.parametrize(
    "target, call, missing",
    [
        (TURING, r"sync_block\(", "no barrier"),
        (GEFORCE, r"await_phase\(.*_reading", "race|arrives on|uninitialised"),
        (GEFORCE, r"await_phase\(.*_filling", "race|arrives on"),
    ],
)
def test_the_simulator_misses_a_wait_that_is_taken_out(target, call, missing, rng):
    text = tegula.lower(product(), target, pass_configs=PERSISTENT).kernel_source
    source, changes = re.subn(rf"tg::{call}.*;", "", text)
    assert changes > 0
    kernel = _debug.compile_edited(product(), source, target, pass_configs=PERSISTENT)
    assert re.search(missing, report_of(kernel, *product_arguments(rng)[0], np.zeros((128, 48), "float32")))


def narrow_arithmetic(dtype, count=1024):
    @T.prim_func
    def main(X: T.Tensor((3, count), dtype), Wide: T.Tensor(count, "float32"), Y: T.Tensor((12, count), dtype)):
        with T.Kernel(count // 256) as block:
            i = block * 256 + T.get_thread_binding() * 2
            lanes = T.Ramp(i, 1, 2)
            a, b = X[0, lanes], X[1, lanes]
            Y[0, lanes], Y[1, lanes], Y[2, lanes] = T.add2(a, b), T.sub2(a, b), T.mul2(a, b)
            Y[3, lanes], Y[4, lanes], Y[5, lanes] = T.min2(a, b), T.max2(a, b), T.fma2(a, b, X[2, lanes])
            for j in T.serial(i, i + 2):
                c, d = X[0, j], X[1, j]
                Y[6, j], Y[7, j], Y[8, j], Y[9, j], Y[10, j] = c + d, c - d, c * d, T.min(c, d), T.max(c, d)
                Y[11, j] = Wide[j]

    return main


@pytest.mark.skipif(not _core.gpu_present(), reason="the simulator has its own arithmetic")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_turings_narrow_floats_in_software_equal_the_instructions(dtype, rng):
    count = 1 << 20
    x = rng.integers(0, 1 << 16, (3, count), "uint16").view(dtype)
    x[:, ::2] = rng.standard_normal((3, count // 2))
    wide = rng.integers(0, 1 << 32, count, "uint32")
    wide[::2] &= 0xFFFF8000  # Ties.
    found, expected = (
        tegula.compile(narrow_arithmetic(dtype, count), out_idx=-1, target=target)(x, wide.view("float32"))
        for target in (TURING + "+standin", "cuda")
    )
    np.testing.assert_array_equal(found.view("uint16"), expected.view("uint16"))


@T.prim_func
def by_hand(A: T.Tensor((6, 32, 8), "float16"), C: T.Tensor((32, 4), "float32")):
    """One warp hands six operands to another, whose product is deeper than Turing's."""
    with T.Kernel(1, threads=64):
        tile = T.alloc_shared((32, 8), "float16")
        full, free = T.alloc_barrier(32), T.alloc_barrier(32)
        a, c = T.alloc_local(8, "float16"), T.alloc_local(4, "float32")
        lane = T.get_thread_binding() % 32
        if T.get_thread_binding() >= 32:
            for step in T.serial(6):
                T.barrier_wait(free, (step + 1) % 2)
                for slot in T.serial(8):
                    tile[31 - lane, slot] = A[step, 31 - lane, slot]
                T.barrier_arrive(full)
        else:
            T.clear(c)
            for step in T.serial(6):
                T.barrier_wait(full, step % 2)
                T.copy(tile[lane, :], a)
                T.barrier_arrive(free)
                T.ptx_mma("float32", "m16n8k16", "row", "col", "fp16", "fp16", "fp32", a.data, 0, a.data, 0, c.data, 0)
            T.copy(c, C[lane, :])


def test_turing_runs_phase_barriers_and_deeper_products_by_hand(rng):
    a = rng.integers(-3, 4, (6, 32, 8)).astype("float16")
    kernel = compiled(by_hand, TURING, out_idx=-1)
    np.testing.assert_array_equal(kernel(a), tegula.compile(by_hand, out_idx=-1, target="cpu")(a))
    assert choices(kernel.report.gemms) == ["mma.sync.m16n8k8"]


@pytest.mark.parametrize("target", [TURING, GEFORCE])
@pytest.mark.parametrize("name", ["gemm", "attention"])
def test_the_examples_assemble_with_their_unit_and_spill_nothing(name, target):
    program = matmul(1024, 1024, 1024, 128, 128, 64, 3, 128) if name == "gemm" else attention(1, 4, 2, 300, 64, True)
    lowered, cubin, report = assembled(program, target)
    assert set(choices(lowered.report.gemms)) == {"mma.sync.m16n8k8" if target == TURING else "mma.sync.m16n8k16"}
    assert report.launches[0].spilled_bytes == 0
    assert b"syscall" not in cubin and "C7506" not in report.compiler_log  # ptxas would drop the trade of registers.


SAMPLE = {
    "bfloat16": (TURING, lambda: narrow_arithmetic("bfloat16"), "fused_bfloat16"),
    "float16": (TURING, lambda: narrow_arithmetic("float16"), "pair_max"),
    "by hand": (TURING, lambda: by_hand, "atomicInc"),
    "int8": (TURING, lambda: product("int8", "int32"), "m8n8k16"),
    "float8": (GEFORCE, lambda: product("float8_e4m3fn"), "kind::mxf8f6f4"),
    "mxfp8": (GEFORCE, Scaled("float8_e5m2", "float8_e4m3fn", "uint32", 32, 32).program, "kind::mxf8f6f4"),
    "mxfp4": (GEFORCE, Scaled(FLOAT4, FLOAT4, "uint32", 32, 32).program, "kind::mxf4."),
    "nvfp4": (GEFORCE, Scaled(FLOAT4, FLOAT4, "uint32", 16, 16).program, "kind::mxf4nvf4"),
}


@pytest.mark.parametrize("target, program, text", SAMPLE.values(), ids=SAMPLE)
def test_nvidias_compiler_takes_each_new_instruction(target, program, text):
    lowered, cubin, _ = assembled(program(), target)
    assert text in lowered.kernel_source and cubin.startswith(b"\x7fELF")


def test_a_stand_in_keeps_the_schedule_and_drops_what_the_card_lacks():
    program = Scaled(FLOAT4, FLOAT4, "uint32", 16, 16).program()
    assert "tg::scaled_mma" not in assembled(program, GEFORCE + "+standin")[0].kernel_source
    program = matmul(4096, 4096, 4096)
    for target in (TURING, GEFORCE):
        own, borrowed = (tegula.lower(program, name).kernel_source for name in (target, target + "+standin"))
        assert borrowed.endswith(own)
    lowered, _, report = assembled(narrow_arithmetic("bfloat16"), TURING + "+standin")
    assert "#define __CUDA_ARCH__ 750" in lowered.kernel_source and "sm_90a" in report.compiler_log
