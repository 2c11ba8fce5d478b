"""T.gemm_blockscaled, on the unit that scales and multiplied out."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

import tegula
import tegula.language as T
from support.scaled import FLOAT4, Scaled

NVFP4 = Scaled(FLOAT4, FLOAT4, "uint32", 16, 16)
MXFP8 = Scaled("float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", 32, 32)
FORMS = {
    "nvfp4": (NVFP4, 64),
    "mxfp8": (MXFP8, 32),
    "mxfp4 interleaved": (Scaled(FLOAT4, FLOAT4, "uint16", 32, 32, interleaved=True), 64),
    "float4 turned": (Scaled(FLOAT4, FLOAT4, "float8_e4m3fn", 16, 32, flipped="ab", in_fragments="as"), 64),
    "mixed, a word for two steps": (Scaled("float8_e4m3fn", FLOAT4, "uint32", 64, 128, loads_scales_once=True), 32),
}


@pytest.mark.parametrize("form, depth", FORMS.values(), ids=FORMS)
def test_consumer_blackwell_scales_in_its_unit(form, depth, rng):
    kernel = tegula.compile(form.program(), out_idx=-1, target="cuda:sm_120", simulate=True)
    assert [entry.choice for entry in kernel.report.gemms] == [f"mma.block_scale.m16n8k{depth}"]
    form.check(kernel, rng)


@pytest.mark.parametrize("form", [form for form, _ in FORMS.values()], ids=FORMS)
def test_the_processor_multiplies_the_scales_in(form, rng):
    form.check(tegula.compile(form.program(), out_idx=-1, target="cpu"), rng)


@pytest.mark.parametrize("target, form", [("cuda:sm_90a", MXFP8), ("cuda:sm_75", NVFP4), ("metal", NVFP4)])
def test_other_gpus_multiply_them_in_and_keep_their_unit(target, form, rng):
    kernel = tegula.compile(form.program(), out_idx=-1, target=target, simulate=True)
    assert "multiplied by their scales" in str(kernel.report) and kernel.report.gemms[0].choice != "fma"
    form.check(kernel, rng)


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80", "cuda:sm_120"])
@pytest.mark.parametrize("start", [0, 24])
def test_scales_at_opposite_ends_of_their_range_cancel(target, start, rng):
    @T.prim_func
    def main(
        A: T.Tensor((32, 64), "float8_e5m2"), SA: T.Tensor((32, 4), "uint8"), SB: T.Tensor((32, 4), "uint8"),
        C: T.Tensor((32, 32), "float32"),
    ):  # fmt: skip
        with T.Kernel(1, threads=32):
            a, c = T.alloc_shared((32, 64), "float8_e5m2"), T.alloc_fragment((32, 32), "float32")
            sa, sb = T.alloc_shared((32, 4), "uint8"), T.alloc_shared((32, 4), "uint8")
            for source, tile in [(A, a), (SA, sa), (SB, sb)]:
                T.copy(source, tile)
            T.fill(c, 1)
            T.gemm_blockscaled(
                a, a, c, sa, sb, transpose_B=True, k_start=start, sf_a_granularity_k=32, sf_b_granularity_k=32
            )
            T.copy(c, C)

    a = rng.choice([-256.0, 0.0, 2.0**-3, 512.0], (32, 64))
    exponents = np.array([[125], [-125]])[..., None] * [1, -1, 1, 0] + rng.integers(-2, 3, (2, 32, 4))
    left, right = a * 2.0 ** exponents[..., (start + np.arange(64)) // 32]
    kernel = tegula.compile(main, out_idx=-1, target=target, simulate=target != "cpu")
    found = kernel(a.astype(ml_dtypes.float8_e5m2), *(exponents + 127).astype("uint8"))
    np.testing.assert_allclose(found, left @ right.T + 1, rtol=1e-6, atol=8)


def test_float4_tiles_arrive_packed_by_tma():
    report = tegula.lower(NVFP4._replace(step=256).program(), "cuda:sm_120", pass_configs={"tegula.schedule": 1}).report
    assert sum(entry.choice.startswith("tma") for entry in report.copies if "C" not in entry.subject) == 4
    assert next(entry.choice for entry in report.copies if "matrix unit" in entry.subject).startswith("ldmatrix")


class Call(NamedTuple):
    operands: str = "float8_e4m3fn"
    scales: str = "uint8"
    sums: str = "float32"
    scale_shape: tuple = (16, 2)
    run: int = 32
    order: str | None = None
    start: float = 0


@pytest.mark.parametrize(
    "call, message",
    [
        (Call(operands="float16"), "multiplies float8_e4m3fn, float8_e5m2 and float4_e2m1fn, but `a` is float16"),
        (Call(scales="float32"), "the scales `s` must be float8_e8m0fnu"),
        (Call(sums="float16"), "sums in float32, but `c` is float16"),
        (Call(run=16), r"cover \(16, 32\) elements, but their operand has \(16, 64\)"),
        (Call(scale_shape=(8, 2)), r"cover \(8, 64\) elements"),
        (Call(run=0), "sf_a_granularity_k"),
        (Call(order="blockscaled_chunk_kmajor"), "needs a multiple of 32 rows"),
        (Call(order="columns"), "sf_layout"),
        (Call(start=0.5), "k_start must be an integer"),
    ],
)
def test_a_wrong_call_is_refused(call, message):
    with pytest.raises(tegula.Error, match=rf"test_scaled.py:\d+: .*{message}"):

        @T.prim_func
        def main():
            with T.Kernel(1):
                a, s = T.alloc_shared((16, 64), call.operands), T.alloc_shared(call.scale_shape, call.scales)
                c = T.alloc_fragment((16, 16), call.sums)
                runs = {"sf_a_granularity_k": call.run, "sf_b_granularity_k": call.run}
                T.gemm_blockscaled(a, a, c, s, s, transpose_B=True, k_start=call.start, sf_layout=call.order, **runs)
