"""Matrix units with opaque layouts: Vulkan's cooperative matrices and WMMA."""

import math
import re
import shutil
import subprocess

import numpy as np
import pytest

import tegula
import tegula.language as T
from support.devices import needs_vulkan
from support.programs import biased_gemm
from tegula import _core, _debug

PLACES = [
    pytest.param({"target": "cuda:sm_80+wmma", "simulate": True}, id="wmma"),
    pytest.param({"target": "vulkan"}, id="vulkan", marks=needs_vulkan),
]


@pytest.fixture(autouse=True)
def validation_layer_is_silent(capfd):
    yield
    assert "Validation" not in "".join(capfd.readouterr())


@T.prim_func
def attention(
    Q: T.Tensor((32, 32), "float16"),
    K: T.Tensor((96, 32), "float16"),
    V: T.Tensor((96, 32), "float16"),
    O: T.Tensor((32, 32), "float32"),
):
    with T.Kernel(1, threads=64):
        scores = T.alloc_fragment((32, 32), "float32")
        weights = T.alloc_fragment((32, 32), "float16")
        out = T.alloc_fragment((32, 32), "float32")
        total = T.alloc_fragment((32,), "float32")
        T.clear(out)
        T.clear(total)
        for t in T.serial(3):
            T.gemm(Q, K[t * 32 : t * 32 + 32, :], scores, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(32, 32):
                scores[i, j] = T.exp(scores[i, j]) if t * 32 + j <= 3 * i else 0.0
            T.reduce_sum(scores, total, clear=False)
            T.copy(scores, weights)
            T.gemm(weights, V[t * 32 : t * 32 + 32, :], out)
        for i, j in T.Parallel(32, 32):
            out[i, j] /= total[i]
        T.copy(out, O)


@pytest.mark.parametrize("place", PLACES)
def test_an_epilogue_stays_in_the_matrices(place, rng):
    a, b = (rng.integers(-4, 5, shape).astype("float16") for shape in [(70, 100), (100, 90)])
    bias, c = rng.integers(-9, 9, 90).astype("float32"), np.full((70, 90), np.nan, "float32")
    kernel = tegula.compile(biased_gemm(70, 90, 100), **place)
    kernel(a, b, bias, c)
    np.testing.assert_array_equal(c, np.maximum(a.astype("float32") @ b + bias, 0) + np.arange(70)[:, None])
    assert kernel.report.gemms[0].choice != "fma"
    assert kernel.report.conversions == []


def check_attention(kernel, rng):
    q, k, v = (rng.uniform(-0.5, 0.5, (rows, 32)).astype("float16") for rows in (32, 96, 96))
    weights = np.exp(q.astype("float64") @ k.T) * (np.arange(96) <= 3 * np.arange(32)[:, None])
    np.testing.assert_allclose(kernel(q, k, v), weights @ v / weights.sum(axis=1, keepdims=True), atol=1e-3)


@pytest.mark.parametrize("place", PLACES)
def test_attention_converts_only_where_the_lanes_are_not_probed(place, rng):
    kernel = tegula.compile(attention, out_idx=-1, **place)
    check_attention(kernel, rng)
    for trip in ("matrix unit -> scores", "weights -> weights_tile"):
        assert (trip in str(kernel.report)) == (place["target"] != "vulkan")


@needs_vulkan
def test_an_exported_kernel_relies_on_no_probe(rng, tmp_path):
    tegula.compile(attention, out_idx=-1, target="vulkan").save(tmp_path / "attention")
    kernel = tegula.load(tmp_path / "attention")
    check_attention(kernel, rng)
    assert "OpCooperativeMatrixStore" in kernel.get_kernel_source() and "matrix unit -> scores" in str(kernel.report)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("block_K", [16, 48])
def test_products_left_to_the_next_iteration_are_all_added_once(place, block_K, rng):
    @T.prim_func
    def main(A: T.Tensor((32, 144), "float16"), C: T.Tensor((32, 32), "float32"), trips: T.int32):
        with T.Kernel(1, threads=32):
            a, c = T.alloc_shared((32, block_K), "float16"), T.alloc_fragment((32, 32), "float32")
            T.copy(C, c)
            for k in T.Pipelined(trips, num_stages=2):
                T.copy(A[0, k * block_K], a)
                T.gemm(a, a, c, transpose_B=True)
            T.copy(c, C)

    passes = dict(_debug.passes(main, place["target"]))
    assert passes["sink_products"].count("MatrixMultiply") == passes["lower_tiles"].count("MatrixMultiply") + 1
    kernel, a = tegula.compile(main, **place), rng.integers(-4, 5, (32, 144)).astype("float16")
    for trips in (0, 1, 3):
        c, used = np.ones((32, 32), "float32"), a[:, : trips * block_K].astype("float32")
        kernel(a, c, trips)
        np.testing.assert_array_equal(c, used @ used.T + 1)


def test_a_block_of_no_whole_subgroups_takes_no_cooperative_matrix():
    @T.prim_func
    def main(A: T.Tensor((32, 32), "float16"), C: T.Tensor((32, 32), "float32")):
        with T.Kernel(1, threads=48):
            T.gemm(A, A, C, clear_accum=True)

    entry = tegula.lower(main, "vulkan").report.gemms[0]
    assert entry.choice == "fma" and "48 threads are no whole warps" in entry.reason


@pytest.mark.parametrize("family", ["KHR", "NV"])
def test_modules_are_valid_and_use_the_unit(family):
    for program in (biased_gemm(128, 128, 128), biased_gemm(70, 90, 100), attention):
        lowered = tegula.lower(program, f"vulkan+{family.lower()}")
        assert f"OpCooperativeMatrixMulAdd{family}" in lowered.kernel_source
        assert not {"Float64", "Int8"} & set(re.findall(r"OpCapability (\w+)", lowered.kernel_source))
        if shutil.which("spirv-val"):
            subprocess.run(["spirv-val", "--target-env", "vulkan1.3", "-"], input=lowered.binary, check=True)
            subprocess.run(["spirv-as", "-o", "/dev/null", "-"], input=lowered.kernel_source.encode(), check=True)


@needs_vulkan
def test_arrays_stay_on_the_device_and_messages_come_back(capfd):
    n = T.dynamic("n")

    @T.prim_func
    def double(X: T.Tensor((n,), "int32"), Y: T.Tensor((n,), "int32")):
        with T.Kernel(T.ceildiv(n, 64), threads=64) as block:
            own = X[block * 64 + T.get_thread_binding()]
            T.device_assert(own >= 0, "a negative value")
            Y[block * 64 + T.get_thread_binding()] = own + T.shfl_xor(own, 16)
            if own == 77:
                T.print(own, "found")

    kernel = tegula.compile(double, out_idx=-1, target="vulkan")
    x = np.arange(128, dtype="int32")
    y = kernel(kernel(tegula.to_device(x, "vulkan")))
    assert y.device == "vulkan"
    np.testing.assert_array_equal(y.numpy(), 2 * (x + (x ^ 16)))
    printed = capfd.readouterr().out
    assert "found" in printed and "77" in printed and "Validation" not in printed
    with pytest.raises(tegula.Error, match="a negative value"):
        kernel(-x)
    with pytest.raises(tegula.Error, match="is on vulkan"):
        tegula.compile(double, out_idx=-1, target="cpu")(y)


@needs_vulkan
@pytest.mark.parametrize("fast_math", [False, True])
@pytest.mark.parametrize("wide, narrow", [("float32", "float16"), ("float64", "float32")])
def test_a_round_trip_through_a_narrow_type_rounds_to_nearest_even(wide, narrow, fast_math, rng):
    @T.prim_func
    def main(X: T.Tensor((1024,), wide), Y: T.Tensor((1024,), wide)):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(1024):
                Y[i] = T.cast(T.cast(X[i], narrow), wide) * 3

    x = (rng.standard_normal(1024) * 10.0 ** rng.integers(-7, 4, 1024)).astype(wide)
    x[:3] = 2049, 2051, -2051
    found = tegula.compile(main, out_idx=-1, target="vulkan", pass_configs={"tl.enable_fast_math": fast_math})(x)
    np.testing.assert_array_equal(found, x.astype(narrow).astype(wide) * 3)


@needs_vulkan
def test_an_array_beyond_the_largest_buffer_is_refused():
    @T.prim_func
    def main(X: T.Tensor((1,), "int8")):
        scratch = T.alloc_global((1 << 30, 1 << 20), "int8")
        with T.Kernel(1):
            scratch[0, 0] = X[0]

    with pytest.raises(tegula.UnsupportedError, match=rf"an array has {1 << 50} bytes, but .* allows only"):
        tegula.compile(main, target="vulkan")(np.zeros(1, "int8"))


@needs_vulkan
def test_auto_does_not_take_a_software_driver():
    if _core.gpu_present() or "llvmpipe" not in _core.device_name("vulkan", False, None):
        pytest.skip("there is a real GPU")
    assert tegula.to_device([1, 2]).device == "cpu"


@needs_vulkan
def test_mathematical_functions_on_vulkan(rng):
    unary = {name: getattr(np, name) for name in "exp exp2 log log2 log10 log1p sin cos tan sinh cosh tanh".split()}
    unary |= {f"a{name}": getattr(np, f"arc{name}") for name in "sin cos tan sinh cosh tanh".split()}
    unary["erf"] = np.vectorize(math.erf)
    binary = {"pow": np.power, "fmod": np.fmod, "atan2": np.arctan2, "hypot": np.hypot}
    names = [*unary, *binary]

    @T.prim_func
    def main(X: T.Tensor((2, 1024), "float32"), Y: T.Tensor((len(names), 1024), "float32")):
        with T.Kernel(8, threads=128) as block:
            i = block * 128 + T.get_thread_binding()
            for row, name in enumerate(names):
                Y[row, i] = getattr(T, name)(*[X[0, i], X[1, i]][: 2 if name in binary else 1])

    x = (rng.standard_normal((2, 1024)) * 10.0 ** rng.choice([-9, -1, 0, 0, 1, 6, 30], (2, 1024))).astype("float32")
    x[:, :64] = np.reshape(np.meshgrid(*[[0, -0.0, 1, -1, 3, np.inf, -np.inf, np.nan]] * 2), (2, 64))
    for name, found in zip(names, tegula.compile(main, out_idx=-1, target="vulkan")(x), strict=True):
        with np.errstate(all="ignore"):
            exact = binary[name](*x.astype("float64")) if name in binary else unary[name](x[0].astype("float64"))
            # Drivers may flush subnormal results to zero.
            np.testing.assert_allclose(found, exact.astype("float32"), rtol=5e-7, atol=2.0**-126, err_msg=name)


def scrambled(size):
    """Numbers the elements, in a loop whose layout takes a table."""
    places = T.Fragment(size, lambda i: ((i + i // 85 * 3) % 85, i // 85))

    @T.prim_func
    def number(Y: T.Tensor(size, "int32")):
        with T.Kernel(1):
            for i in T.Parallel(size, loop_layout=places):
                Y[i] = i

    return number


@needs_vulkan
def test_a_large_layout_table_is_packed():
    kernel = tegula.compile(scrambled(2000), -1, target="vulkan")
    longest = max(len(line.split()) for line in kernel.kernel_source.splitlines() if "OpConstantComposite" in line)
    assert 500 < longest < 2000
    np.testing.assert_array_equal(kernel(), np.arange(2000))
