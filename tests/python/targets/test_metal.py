"""The targets metal and metal4, on the simulator. Every text that runs here also passes the static check."""

import math
import re
import runpy
import shutil
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tegula
import tegula.language as T
from tegula import _core, _debug

HERE = Path(__file__).parent
faults = runpy.run_path(str(HERE / "metal_check" / "check.py"))["faults"]
matmul = runpy.run_path(str(HERE.parents[2] / "examples" / "gemm.py"))["matmul"]
attention = runpy.run_path(str(HERE.parents[2] / "examples" / "attention.py"))
INSTRUCTIONS = {"metal": "simdgroup_multiply_accumulate", "metal4": "matmul2d"}
both_targets = pytest.mark.parametrize("target", INSTRUCTIONS)
# Apple's clang has no SPIR target.
CAN_CHECK = shutil.which("clang") and not Path("/System/Library").exists()


def simulated(func, target="metal4", **options):
    kernel = tegula.compile(func, target=target, simulate=True, **options)
    assert not CAN_CHECK or faults(kernel.get_kernel_source()) == []
    return kernel


def small(rng, *shapes, dtype="float16"):
    return [rng.integers(-2, 3, shape).astype(dtype) for shape in shapes]


def instructions_in(kernel):
    return [name for name in INSTRUCTIONS.values() if name in kernel.get_kernel_source()]


@both_targets
@pytest.mark.parametrize("M, N, K", [(64, 128, 64), (70, 75, 41)])
def test_a_staged_gemm_uses_the_unit_and_on_metal4_no_threadgroup_memory(target, M, N, K, rng):
    a, b = small(rng, (M, K), (K, N))
    kernel = simulated(matmul(M, N, K, 64, 64, 32, 2, 128), target, out_idx=-1)
    np.testing.assert_array_equal(kernel(a, b), a.astype("float32") @ b)
    source = kernel.get_kernel_source()
    assert instructions_in(kernel) == [INSTRUCTIONS[target]]
    assert ("barrier" in source, "threadgroup " in source, kernel.report.shared_bytes > 0) == (target == "metal",) * 3
    assert "const device half* __restrict A" in source and "max_total_threads_per_threadgroup(128)" in source
    assert target == "metal4" or not re.search("mpp|Performance|cooperative", source)


@both_targets
def test_causal_attention_keeps_its_scores_in_registers(target, rng):
    q, k, v = rng.standard_normal((3, 1, 1, 80, 32)).astype("float16")
    kernel = simulated(attention["attention"](1, 1, 1, 80, 32, True, 32, 32, 2, 64), target, out_idx=-1)
    np.testing.assert_allclose(kernel(q, k, v), attention["probabilities"](q, k, True)[0] @ v, 3e-3, 3e-3)
    assert instructions_in(kernel) == [INSTRUCTIONS[target]] and kernel.report.conversions == []


def test_global_operands_in_every_order_load_as_vectors_under_the_mlx_swizzle(rng):
    @T.prim_func
    def main(X: T.Tensor((160, 160), "bfloat16"), C: T.Tensor((4, 96, 32), "float32")):
        with T.Kernel(2, 2, threads=64) as (x, y):
            T.use_swizzle(2, order="mlx")
            top = (y * 2 + x % 2) * 32
            if top < 96:
                for form in [0, 1, 2, 3]:
                    a = X[:, top : top + 32] if form & 2 else X[top : top + 32, :]
                    b = X[:32, :] if form & 1 else X[:, :32]
                    T.gemm(a, b, C[form, top : top + 32, :], bool(form & 2), bool(form & 1), clear_accum=True)

    (x,) = small(rng, (160, 160), dtype="float32")
    kernel = simulated(main, out_idx=-1)
    expected = [a[:96] @ b[:, :32] for a in (x, x.T) for b in (x, x.T)]
    np.testing.assert_array_equal(kernel(x.astype(ml_dtypes.bfloat16)), expected)
    assert {copy.choice for copy in kernel.report.copies if "matrix unit" in copy.subject} == {"vector of 8 bytes"}
    assert kernel.report.shared_bytes == 0


def test_each_gemm_gets_the_best_unit_for_its_shape_and_the_report_says_why(rng):
    shapes = [(48, 32, 16), (24, 24, 8), (5, 7, 3)]

    @T.prim_func
    def main(A: T.Tensor((48, 48), "float16"), F: T.Tensor((32, 32), "float32"), C: T.Tensor((4, 48, 48), "float32")):
        with T.Kernel(1, threads=100):
            for index, (m, n, k) in enumerate(shapes):
                T.gemm(A[:m, :k], A[:k, :n], C[index, :m, :n])
            T.gemm(F, F, C[3, :32, :32])

    (a,), (f,) = small(rng, (48, 48)), small(rng, (32, 32), dtype="float32")
    c, expected = np.ones((2, 4, 48, 48), "float32")
    kernel = simulated(main)
    kernel(a, f, c)
    for index, (m, n, k) in enumerate(shapes):
        expected[index, :m, :n] += a[:m, :k] @ a[:k, :n]
    expected[3, :32, :32] += f @ f
    np.testing.assert_array_equal(c, expected)
    gemms = kernel.report.gemms
    assert [gemm.choice for gemm in gemms] == ["matmul2d.m16n32k16", "simdgroup.m8n8k8", "fma", "simdgroup.m8n8k8"]
    assert "not matmul2d, as 24x24x8 is no multiple of 16x32x16" in gemms[1].reason
    assert "not simdgroup" in gemms[2].reason and "not matmul2d, as it does not multiply float32" in gemms[3].reason


def test_staging_goes_only_where_nothing_can_tell(rng):
    @T.prim_func
    def main(A: T.Tensor((32, 2, 32), "float16"), B: T.Tensor((32, 32), "float16"), C: T.Tensor((32, 32), "float32")):
        with T.Kernel(1, threads=32):
            strided = T.alloc_shared((32, 32), "float16")
            snapshot = T.alloc_shared((32, 32), "float16")
            T.copy(A[:, 1, :], strided)
            T.copy(B, snapshot)
            T.clear(B)
            T.gemm(strided[:, 16:], snapshot[:16, :], C, clear_accum=True)

    a, b = small(rng, (32, 2, 32), (32, 32))
    kernel = simulated(main, out_idx=-1)
    np.testing.assert_array_equal(kernel(a, b.copy()), a[:, 1, 16:] @ b[:16])
    assert [copy.subject for copy in kernel.report.copies if copy.choice == "dropped"] == ["strided"]


def test_tiles_and_conversions_larger_than_threadgroup_memory_fit(rng):
    @T.prim_func
    def main(A: T.Tensor((104, 104), "float32"), C: T.Tensor((104, 104), "float32")):
        with T.Kernel(1, threads=416):
            a = T.alloc_shared((104, 104), "float32")
            c = T.alloc_fragment((104, 104), "float32")
            d = T.alloc_fragment((104, 104), "float32")
            T.copy(A, a)
            T.gemm(a[:, :8], a[:8, :], c, clear_accum=True)
            for i, j in T.Parallel(104, 104):
                d[i, j] = c[j, i]
            T.gemm(a[:, 8:16], a[8:16, :], d)
            T.copy(d, C)

    (a,) = small(rng, (104, 104), dtype="float32")
    kernel = simulated(main, "metal", out_idx=-1)
    np.testing.assert_array_equal(kernel(a), (a[:, :8] @ a[:8]).T + a[:, 8:16] @ a[8:16])
    assert "in 3 pieces" in kernel.report.conversions[0].reason


def test_scalars_atomics_and_shuffles(rng):
    functions = {"erf": np.vectorize(math.erf), "log1p": np.log1p, "tanh": np.tanh, "exp2": np.exp2}

    @T.prim_func
    def main(
        X: T.Tensor((64,), "float32"),
        Y: T.Tensor((5, 64), "float32"),
        Halves: T.Tensor((3,), "float16"),
        Peak: T.Tensor((2,), "float32"),
        Wide: T.Tensor((3, 64), "int64"),
        Rounded: T.Tensor((64,), "bfloat16"),
        local: T.int64,
    ):
        with T.Kernel(1, threads=64):
            thread = T.get_thread_binding()
            for row, name in enumerate(functions):
                Y[row, thread] = getattr(T, name)(X[thread])
            T.device_assert(local > 0, "it is not positive")
            Y[4, thread] = T.hypot(X[thread], 3.0)
            T.atomic_add(Halves[thread % 3], 1)
            T.atomic_max(Peak[0], X[thread])
            T.atomic_add(Peak[1], 0.5)
            Wide[0, thread] = T.shfl_xor(local * thread, 5)
            Wide[1, thread] = T.shfl_down(thread, 3, width=8)
            Wide[2, thread] = T.ballot(thread % 2 == 0)
            Rounded[thread] = (1 << 30) + (1 << 22) + thread

    x, lanes = rng.uniform(-0.9, 3, 64).astype("float32"), np.arange(64)
    y, halves, peak = np.zeros((5, 64), "float32"), np.zeros(3, "float16"), np.zeros(2, "float32")
    wide, rounded = np.zeros((3, 64), "int64"), np.zeros(64, ml_dtypes.bfloat16)
    kernel = simulated(main, "metal")
    with pytest.raises(tegula.Error, match=r"test_metal\.py:\d+: assertion failed: it is not positive"):
        kernel(x, y, halves.copy(), peak.copy(), wide, rounded, 0)
    kernel(x, y, halves, peak, wide, rounded, 1 << 40)
    np.testing.assert_allclose(y, [*(function(x) for function in functions.values()), np.hypot(x, 3)], 1e-6)
    assert (halves.tolist(), peak.tolist()) == ([22, 21, 21], [x.max(), 32])
    np.testing.assert_array_equal(wide, [(lanes ^ 5) << 40, lanes + 3 * (lanes % 8 < 5), [0x55555555] * 64])
    np.testing.assert_array_equal(rounded.astype("int64"), (1 << 30) + (lanes > 0) * (1 << 23))


def test_a_team_borrows_the_blocks_barrier(rng):
    @T.prim_func
    def main(X: T.Tensor((64,), "int32"), Y: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=96):
            ring = T.alloc_shared((64,), "int32")
            thread = T.get_thread_binding()
            if thread >= 32:
                first = X[thread - 32]
                value = T.alloc_var("int32", first)
                for _ in T.serial(3):
                    ring[thread - 32] = value
                    value = ring[(thread + 1) % 64]
                Y[thread - 32] = value + first

    (x,) = small(rng, (64,), dtype="int32")
    np.testing.assert_array_equal(simulated(main, "metal", out_idx=-1)(x), np.roll(x, -3 * 33) + x)


def test_on_an_m4_the_probe_refuses_code_that_would_be_wrong(rng, monkeypatch):
    monkeypatch.setenv("TEGULA_SIMULATED_CHIP", "m4")
    program = matmul(32, 32, 32, 32, 32, 32, 2, 32)
    a, b = small(rng, (32, 32), (32, 32))
    kernel = simulated(program, "metal4", out_idx=-1)
    assert kernel.target == "metal" and "not metal4, as the probe found another lane layout" in str(kernel.report)
    np.testing.assert_array_equal(kernel(a, b), a @ b)

    c = np.zeros_like(a)
    _debug.compile_edited(program, tegula.lower(program, "metal4").kernel_source, "metal4")(a, b, c)
    assert (c != a @ b).mean() > 0.8


@pytest.mark.parametrize(
    "pattern, replacement, fault",
    [
        (r"metal::threadgroup_barrier.*", "", "shared-memory race.*`[ab]`"),
        (r"\(A \+ ", "(A + 2048 + ", "access out of range.*`A`"),
        (r"\(A \+ ", "(A + 1 + ", "misaligned access.*`A`"),
        (r"tg::simdgroup_product\(c", "if (lane != 3) tg::simdgroup_product(c", "deadlock"),
    ],
)
def test_the_simulator_reports_planted_faults_by_line(pattern, replacement, fault):
    program = matmul(32, 32, 64, 32, 32, 32, 2, 64)
    source, changes = re.subn(pattern, replacement, tegula.lower(program, "metal").kernel_source)
    assert changes > 0
    arrays = [np.arange(32 * 64).astype("float16").reshape(shape) for shape in [(32, 64), (64, 32)]]
    with pytest.raises(tegula.Error, match=rf"gemm\.py:\d+: {fault}"):
        _debug.compile_edited(program, source, "metal")(*arrays, np.zeros((32, 32), "float16"))


@pytest.mark.skipif(not CAN_CHECK, reason="it needs a clang with the SPIR target")
@pytest.mark.parametrize(
    "target, old, new",
    [
        ("metal", "*(threadgroup tg::bytes16*)", "*(device tg::bytes16*)"),
        ("metal", "thread float* c", "float* c"),
        ("metal", "typedef long i64", "typedef long long i64"),
        ("metal4", "metal::remove_addrspace_t<decltype(left)>", "decltype(left)"),
    ],
)
def test_the_static_check_finds_planted_faults(target, old, new):
    source = tegula.lower(matmul(64, 64, 64, 64, 64, 32, 2, 128), target).kernel_source
    assert old in source and faults(source.replace(old, new))


@pytest.mark.parametrize(
    "target, system, refused", [("metal4", 260100, True), ("metal4", 260200, False), ("metal", 130000, False)]
)
def test_cooperative_tensors_refuse_a_deployment_target_that_miscompiles_them(target, system, refused):
    source = tegula.lower(matmul(64, 64, 64, 64, 64, 32, 2, 128), target).kernel_source
    macros = ["-D__METAL_VERSION__=400", f"-D__ENVIRONMENT_OS_VERSION_MIN_REQUIRED__={system}"]
    command = ["c++", "-E", "-w", *macros, f"-I{HERE / 'metal_check'}", "-xc++", "-"]
    run = subprocess.run(command, input=source, capture_output=True, text=True)
    assert (run.returncode != 0, "macOS 26.2" in run.stderr) == (refused, refused)


@pytest.mark.skipif(not CAN_CHECK, reason="it needs a clang with the SPIR target")
def test_the_probe_passes_the_static_check():
    source = _core.metal_probe_source()
    assert faults(source) == [] and faults(source.replace("device float* places", "threadgroup float* places"))


@pytest.mark.parametrize(
    "statement, lack",
    [
        (lambda X: T.fill(T.alloc_shared((1,), "float64"), X[0]), "float64"),
        (lambda X: T.print(X[0]), "T.print"),
        (lambda X: T.sync_grid(), "barrier for the grid"),
        (lambda X: T.atomic_add(X[0], 1), "atomics on int64"),
    ],
)
def test_what_metal_lacks_is_refused_by_line(statement, lack):
    @T.prim_func
    def main(X: T.Tensor((1,), "int64")):
        with T.Kernel(1):
            statement(X)

    with pytest.raises(tegula.UnsupportedError, match=rf"test_metal\.py:\d+: metal has no {lack}\n  hint: "):
        tegula.lower(main, "metal")
