"""Source of the user's own, and calls into it."""

import ml_dtypes
import numpy as np
import pytest

import tegula
import tegula.language as T
from tegula import _core, _debug

HELPERS = """
#include <cstdint>
#define N 3  // Also the name of a variable below.
namespace mine {
template <int Shift> __device__ int32_t shifted(int x) { return x << Shift; }
}
TL_DEVICE half_t blend(half_t a, bfloat16_t b, float weight) { return half_t(a * weight + float(b)) + a; }
template <class Byte> __device__ void unpack(const Byte* packed, half_t* out) {
  for (uint i = 0; i < 4; ++i) out[i] = half_t((packed[i / 2] >> i % 2 * 4) & 15);
}
__device__ float row_sum(const float* row, int count) { return count ? row[0] + row_sum(row + 1, count - 1) : 0; }
__device__ void scale(float* at) { *at *= N; }
"""


def calls():
    @T.prim_func
    def program(
        A: T.Tensor((50,), "float16"),
        Packed: T.Tensor((32, 2), "uint8"),
        Rows: T.Tensor((32, 64), "float32"),
        Blended: T.Tensor((50,), "float16"),
        Unpacked: T.Tensor((32, 4), "float16"),
        Sums: T.Tensor((32,), "float32"),
    ):
        with T.Kernel(1, threads=32, prelude=HELPERS):
            T.import_source(HELPERS)
            thread = T.get_thread_binding()
            for N in T.Parallel(50):
                weight = T.call_pure_extern("int32", "mine::shifted<1>", N % 3)
                Blended[N] = T.call_extern("float16", "blend", A[N], T.bfloat16(2), T.float32(weight))
            bytes_, halves = T.alloc_local((2,), "uint8"), T.alloc_local((4,), "float16")
            for i in T.serial(2):
                bytes_[i] = Packed[thread, i]
            T.call_extern("unpack", T.access_ptr(bytes_, "r"), halves.data, dtype="float16")  # It returns nothing.
            for i in T.serial(4):
                Unpacked[thread, i] = halves[i]
            # Rows this wide would be swizzled. Each is written by other threads than the one that sums it.
            tile = T.alloc_shared((32, 64), "float32")
            T.copy(Rows, tile)
            Sums[thread] = T.call_extern("float32", "row_sum", tile.access_ptr("r", offset=thread * 64 + 3), 10)
            T.sync_threads()
            for i in T.Parallel(40):  # The calls past the tensor's end are dropped.
                T.call_extern("handle", "scale", T.address_of(Sums[i]))

    return program


def test_calls_take_scalars_and_pointers_into_every_memory(compile_for, rng):
    a = rng.integers(-9, 9, 50).astype("float16")
    packed = rng.integers(0, 256, (32, 2), dtype="uint8")
    rows = rng.integers(-9, 9, (32, 64)).astype("float32")
    blended, unpacked, sums = compile_for(calls(), out_idx=[3, 4, 5])(a, packed, rows)
    np.testing.assert_array_equal(blended, a * (np.arange(50) % 3 * 2) + 2 + a)
    np.testing.assert_array_equal(unpacked, np.stack([packed & 15, packed >> 4], -1).reshape(32, 4))
    np.testing.assert_array_equal(sums, 3 * rows[:, 3:13].sum(1))


def applying(name, source=None, flags=None, dtype="float32"):
    @T.prim_func
    def program(X: T.Tensor((8,), dtype), Y: T.Tensor((8,), dtype)):
        T.annotate_compile_flags(flags or [])
        with T.Kernel(1, threads=32, prelude=source):
            for i in T.Parallel(8):
                Y[i] = T.call_extern(dtype, name, X[i])

    return program


def test_a_call_with_an_effect_runs_once_in_a_replicated_loop(compile_for):
    @T.prim_func
    def program(Counts: T.Tensor((4,), "int32"), Seen: T.Tensor((4, 32), "int32")):
        with T.Kernel(1, threads=64, prelude="__device__ int bump(int* at) { return ++*at; }"):
            T.import_source("__device__ int twice(int x) { return 2 * x; }")
            rows, tile = T.alloc_fragment((4,), "int32"), T.alloc_fragment((4, 32), "int32")
            T.fill(tile, 1)
            T.reduce_sum(tile, rows, dim=1)
            for i in T.Parallel(4):
                T.call_extern("handle", "bump", T.address_of(Counts[i]))
                rows[i] = T.call_extern("int32", "twice", rows[i] + i)
            for i in T.Parallel(4):
                rows[i] += T.call_extern("int32", "bump", T.address_of(Counts[i]))
            for i, j in T.Parallel(4, 32):
                Seen[i, j] = rows[i] * tile[i, j]

    counts = np.zeros(4, "int32")
    seen = compile_for(program, out_idx=1)(counts)
    np.testing.assert_array_equal(counts, 2)
    np.testing.assert_array_equal(seen, np.broadcast_to(66 + 2 * np.arange(4)[:, None], (4, 32)))


def test_metal_source_runs_with_its_headers(tmp_path):
    (tmp_path / "step.h").write_text("inline half_t step_up(half_t x) { return half_t(float(x) + 1.0f); }")
    source = '#include "step.h"\ninline void put(device half_t* at, half_t x) { *at = step_up(x); }'

    @T.prim_func
    def program(X: T.Tensor((8,), "float16"), Y: T.Tensor((8,), "float16")):
        with T.Kernel(1, threads=32, prelude=source):
            for i in T.Parallel(8):
                T.call_extern("handle", "put", T.address_of(Y[i]), T.call_extern("float16", "step_up", X[i]))

    x = np.arange(8, dtype="float16")
    kernel = tegula.compile(program, out_idx=1, target="metal", simulate=True, compile_flags=["-I", str(tmp_path)])
    np.testing.assert_array_equal(kernel(x), x + 2)


def test_a_changed_header_is_compiled_again(tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "first.h").write_text('#pragma once\n#include "inner/factor.h"\n#include "first.h"\nstruct Once {};')
    source = "#if 0\n#include <first.h>\n#endif\n#include <first.h>\nfloat f(float x) { return x * kFactor + kStep; }"
    (tmp_path / "step.h").write_text("const float kStep = STEP;")
    x = np.arange(8, dtype="float32")
    for factor, from_cache in [(2, False), (3, False), (2, True)]:
        (tmp_path / "inner/factor.h").write_text(f"#ifndef F\n#define F\nconst float kFactor = {factor};\n#endif")
        program = applying("f", source, f"-I{tmp_path}")
        kernel = tegula.compile(program, out_idx=1, target="cpu", compile_flags="-include step.h -DSTEP=0.5f")
        np.testing.assert_array_equal(kernel(x), x * factor + 0.5)
        assert kernel.from_cache == from_cache


def test_nvrtc_has_the_standard_headers_and_cudas_types():
    try:
        _core.nvrtc_name()
    except tegula.UnsupportedError:
        pytest.skip("needs NVRTC")
    source = """
    #include <cmath>
    #include <cuda_runtime.h>
    #include <stdint.h>
    __device__ half_t f(half_t x) {
      uint32_t bits = __float_as_uint(std::fabs(float(x)));
      asm("brev.b32 %0, %0;" : "+r"(bits));
    #if __has_include(<cuda_fp16.h>)
      x = half_t(__hadd(x.to_half(), __float2half(1)));
    #endif
      return half_t(x * float(bits));
    }"""
    for program in (applying("f", source, dtype="float16"), calls()):
        assert _debug.assemble(tegula.lower(program, "cuda:sm_90a")).cubin


def test_a_whole_kernel_in_cuda_sees_its_own_grid(compile_for):
    source = """extern "C" __global__ void __launch_bounds__(32) number(const int* A, int* B, int n) {
      __shared__ int first;
      if (threadIdx.x + threadIdx.y == 0) first = A[blockIdx.y];
      __syncthreads();
      const int i = ((blockIdx.y * gridDim.x + blockIdx.x) * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
      if (i < n) B[i] = first + i;
    }"""
    size = T.dynamic("size")

    @T.prim_func
    def program(B: T.Tensor((size,), "int32"), A: T.Tensor((2,), "int32")):
        T.CUDASourceCodeKernel(3, 2, threads=(8, 4), source_code_or_path=source, entry_name="number")

    b = np.zeros(150, "int32")
    compile_for(program)(b, np.array([1000, 2000], "int32"))
    np.testing.assert_array_equal(b, np.arange(150) + np.where(np.arange(150) < 96, 1000, 2000))


def test_cudas_own_functions_need_no_source(compile_for, rng):
    floats = ["__float2half_rz", "__float2half_ru", "__float2half_rd", "__float2bfloat16_rz", "fabsf", "__saturatef"]
    integers = ["__popc", "__clz", "__ffs"]

    @T.prim_func
    def program(X: T.Tensor((32,), "float32"), F: T.Tensor((6, 32), "float32"), W: T.Tensor((8, 32), "int32")):
        with T.Kernel(1, threads=32):
            lane = T.call_extern("int32", "tl::get_lane_idx")
            for row, name in enumerate(floats):
                F[row, lane] = T.call_extern("float32", name, X[lane])
            bits = T.call_extern("uint32", "__float_as_uint", X[lane])
            for row, name in enumerate(integers):
                W[row, lane] = T.call_extern("int32", name, bits)
            W[3, lane] = T.call_extern("int32", "__byte_perm", bits, lane, 0x4012)
            W[4, lane] = T.call_extern("int32", "__umulhi", bits, 77)
            W[5, lane] = T.call_extern("int32", "__float2int_rd", X[lane])
            W[6, lane] = T.call_extern("int32", "__shfl_xor_sync", 0xFFFFFFFF, bits, 1)
            W[7, lane] = T.call_extern("int32", "tl::warp_reduce_sum", lane)

    x = np.concatenate([[0, 1e-9, -1e-9, 1e10, -1e10, 65519, 1, -2], rng.normal(size=24) * 3]).astype("float32")
    f, w = compile_for(program, out_idx=[1, 2])(x)
    halves = np.arange(0x7C01, dtype="uint16").view("float16").astype("float32")
    halves = np.concatenate([-halves[::-1], halves])
    up, down = halves[np.searchsorted(halves, x)], halves[np.searchsorted(halves, x, "right") - 1]
    cut = (x.view("uint32") >> 16).astype("uint16").view(ml_dtypes.bfloat16)
    np.testing.assert_array_equal(f, [np.where(x < 0, up, down), up, down, cut.astype("float32"), abs(x), x.clip(0, 1)])
    bits = x.view("uint32").tolist()
    expected = [
        [b.bit_count() for b in bits],
        [32 - b.bit_length() for b in bits],
        [(b & -b).bit_length() for b in bits],
        [lane << 24 | (b & 255) << 16 | b & 0xFF00 | b >> 16 & 255 for lane, b in enumerate(bits)],
        [b * 77 >> 32 for b in bits],
        np.floor(x.astype("float64")).clip(-(2**31), 2**31 - 1),
        x.view("int32")[np.arange(32) ^ 1],
        [496] * 32,
    ]
    np.testing.assert_array_equal(w, expected)
    assert tegula.lower(program, "vulkan").binary


@pytest.mark.parametrize(
    "name, source, target, message",
    [
        ("f", "#include <tl_templates/cuda/gemm.h>", "cuda", "one of TileLang's own C\\+\\+ templates"),
        ("f", "#include <cute/tensor.hpp>", "cuda", "CUTLASS"),
        ("tl::warpgroup_magic", None, "cuda", "TileLang's own C\\+\\+ templates"),
        ("f(); g", None, "cpu", "not the name of a function"),
        ("f", "float f(float x) { return blockIdx.y; }", "cuda", "reads `blockIdx`"),
        ("f", "float f(float x) { return x; }  // not blockIdx", "vulkan", "Vulkan compiles no source text"),
    ],
)
def test_what_cannot_be_called_is_refused_with_its_line(name, source, target, message):
    with pytest.raises(tegula.Error, match=rf"(?s)test_foreign.py:\d+.*{message}"):
        tegula.lower(applying(name, source), target)


def test_a_fragment_has_no_address():
    with pytest.raises(tegula.UnsupportedError, match="the fragment `tile` has no address"):

        @T.prim_func
        def program():
            with T.Kernel(1):
                tile = T.alloc_fragment((4,), "float32")
                T.call_extern("handle", "f", tile.data)
