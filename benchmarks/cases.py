"""What the benchmark measures. To add a case, write its program and its problem, and list a Case below."""

from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import conv2d, scaled_dot_product_attention

import tegula
import tegula.language as T
from benchmarks.harness import Case, Problem, empty, host_seconds, normal
from examples.attention import attention
from examples.attention_backward import attention_backward
from examples.gemm import matmul
from examples.gemm_by_hand import matmul_by_hand
from examples.gemm_fp8 import matmul_fp8
from examples.gemm_int4 import matmul_int4
from examples.rms_norm import rms_norm
from examples.softmax import softmax

GEMM_SHAPES = [
    (4096, 4096, 4096),
    (8192, 8192, 8192),
    (1024, 1024, 1024),
    (2048, 2048, 2048),
    (4096, 14336, 4096),
    (128, 8192, 8192),
    (2900, 4608, 3072),
    (901, 6144, 2304),
    (5120, 3840, 13824),
]
# Shapes whose last or only wave most tiles leave part empty, so that its sums are split.
SPLIT_SHAPES = [(1500, 4096, 7168), (2200, 2304, 8192), (256, 4096, 14336), (512, 512, 16384)]
GEMM_TILES = [
    {"block_M": 128, "block_N": 256, "block_K": 64, "stages": 4, "threads": 256},
    {"block_M": 128, "block_N": 192, "block_K": 64, "stages": 5, "threads": 256},
    {"block_M": 192, "block_N": 192, "block_K": 64, "stages": 4, "threads": 384},
    {"block_M": 128, "block_N": 128, "block_K": 64, "stages": 6, "threads": 256},
    {"block_M": 64, "block_N": 128, "block_K": 64, "stages": 8, "threads": 128},
    {"block_M": 128, "block_N": 64, "block_K": 64, "stages": 8, "threads": 128},
]
ATTENTION_TILES = [
    {"block_M": 128, "block_N": 128, "stages": 2, "threads": 256},
    {"block_M": 192, "block_N": 128, "stages": 2, "threads": 384},
]
CUBE = (4096, 4096, 4096)
FAST_MATH = {tegula.PassConfigKey.TL_ENABLE_FAST_MATH: True}
# Each activation in a kernel, and in PyTorch.
ACTIVATIONS = {
    "relu": (lambda x: T.max(x, 0), torch.relu),
    "silu": (lambda x: x / (1 + T.exp(-x)), torch.nn.functional.silu),
}


def gemm_problem(M, N, K, dtype=torch.float16):
    a, b, c = normal(M, K, dtype=dtype), normal(K, N, dtype=dtype), empty(M, N, dtype=dtype)
    tolerance = 2 * torch.finfo(dtype).eps
    return Problem([a, b], [c], [a.float() @ b.float()], lambda: torch.mm(a, b, out=c), 2 * M * N * K, tolerance)


def fp8_problem(M, N, K):
    a, b = (normal(rows, K, dtype=torch.float8_e4m3fn) for rows in (M, N))
    c, one = empty(M, N, dtype=torch.bfloat16), torch.ones((), device="cuda")

    def peer():
        torch._scaled_mm(a, b.T, one, one, out_dtype=c.dtype, use_fast_accum=True, out=c)

    return Problem([a, b, 1.0], [c], [a.float() @ b.float().T], peer, 2 * M * N * K, tolerance=1e-2)


def int4_problem(M, N, K, group=128):
    a, c = normal(M, K), empty(M, N)
    nibbles = torch.randint(16, (N, K), device="cuda", dtype=torch.uint8)
    scale = normal(K // group, N) / 16
    weights = (nibbles.half() - 8) * scale.T.repeat_interleave(group, dim=1)
    inputs = [a, nibbles[:, ::2] | nibbles[:, 1::2] << 4, scale]
    return Problem(inputs, [c], [a.float() @ weights.float().T], lambda: torch.mm(a, weights.T, out=c), 2 * M * N * K)


def attention_problem(batch, heads, length, dim, causal):
    q, k, v = (normal(batch, heads, length, dim) for _ in range(3))
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        expected = scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=causal)

    def peer():
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            scaled_dot_product_attention(q, k, v, is_causal=causal)

    flop = 4 * batch * heads * length * length * dim / (2 if causal else 1)
    return Problem([q, k, v], [torch.empty_like(q)], [expected], peer, flop)


def attention_backward_problem(batch, heads, length, dim):
    *inputs, dout = (normal(batch, heads, length, dim) for _ in range(4))

    def forward(backend, dtype):
        leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in inputs]
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(*leaves), leaves

    expected = torch.autograd.grad(*forward(SDPBackend.EFFICIENT_ATTENTION, torch.float32), dout.float())
    out, leaves = forward(SDPBackend.FLASH_ATTENTION, torch.float16)
    q, k, v, flat_out, flat_dout = (tensor.detach().flatten(0, 1).contiguous() for tensor in (*inputs, out, dout))
    log_total = torch.stack([(x.float() @ y.float().T / dim**0.5).logsumexp(-1) for x, y in zip(q, k, strict=True)])
    return Problem(
        [q, k, v, flat_out, flat_dout, log_total],
        [torch.empty_like(q) for _ in range(3)],
        [gradient.flatten(0, 1) for gradient in expected],
        lambda: torch.autograd.grad(out, leaves, dout, retain_graph=True),
        flop=10 * batch * heads * length * length * dim,
        tolerance=5e-3,
    )


def rms_norm_problem(rows, width):
    x, gain, y = normal(rows, width), normal(width), empty(rows, width)
    expected = torch.nn.functional.rms_norm(x.float(), [width], gain.float(), 1e-6)
    return Problem([x, gain], [y], [expected], lambda: y.copy_(x))


def softmax_problem(rows, width):
    x, y = normal(rows, width), empty(rows, width)
    return Problem([x], [y], [x.float().softmax(-1)], lambda: y.copy_(x))


def softmax_program(rows, width, **config):
    program = softmax.get_tir(rows=rows, width=width, **config)
    program.out_idx = None  # The harness passes the output, to poison it.
    return program


def fused_matmul(M, N, K, activation, block_M, block_N, block_K, stages, threads, dtype="float16"):
    activate = ACTIVATIONS[activation][0]

    @T.prim_func
    def fused_gemm(
        A: T.Tensor((M, K), dtype), B: T.Tensor((K, N), dtype), Bias: T.Tensor((N,), dtype), C: T.Tensor((M, N), dtype)
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (x, y):
            a = T.alloc_shared((block_M, block_K), dtype)
            b = T.alloc_shared((block_K, block_N), dtype)
            c = T.alloc_fragment((block_M, block_N), "float32")
            T.clear(c)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A[y * block_M, k * block_K], a)
                T.copy(B[k * block_K, x * block_N], b)
                T.gemm(a, b, c)
            for i, j in T.Parallel(block_M, block_N):
                c[i, j] = activate(c[i, j] + Bias[x * block_N + j])
            T.copy(c, C[y * block_M, x * block_N])

    return fused_gemm


def fused_problem(M, N, K, activation):
    a, b, bias, c = normal(M, K), normal(K, N), normal(N), empty(M, N)
    expected = ACTIVATIONS[activation][1](a.float() @ b.float() + bias.float())
    plain = tegula.compile(matmul(M, N, K, **GEMM_TILES[0]), target="cuda")
    return Problem([a, b, bias], [c], [expected], lambda: plain(a, b, c), flop=2 * M * N * K)


def convolution(batch, side, channels, block_M, block_K, threads):
    """3x3 with a padding of 1, over images whose channels come last."""
    pixels, depth = batch * side * side, 9 * channels

    @T.prim_func
    def convolve(
        X: T.Tensor((batch, side, side, channels), "float16"),
        W: T.Tensor((depth, channels), "float16"),
        Y: T.Tensor((pixels, channels), "float16"),
    ):
        with T.Kernel(T.ceildiv(channels, 128), T.ceildiv(pixels, block_M), threads=threads) as (x, y):
            patches = T.alloc_shared((block_M, block_K), "float16")
            weights = T.alloc_shared((block_K, 128), "float16")
            sums = T.alloc_fragment((block_M, 128), "float32")
            T.clear(sums)
            for k in T.Pipelined(T.ceildiv(depth, block_K), num_stages=3):
                T.im2col(X, patches, y, k, 3, 1, 1, 1)
                T.copy(W[k * block_K, x * 128], weights)
                T.gemm(patches, weights, sums)
            T.copy(sums, Y[y * block_M, x * 128])

    return convolve


def convolution_problem(batch, side, channels):
    x, w = normal(batch, side, side, channels), normal(9 * channels, channels)
    images = x.permute(0, 3, 1, 2)
    filters = w.view(3, 3, channels, channels).permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
    expected = conv2d(images.float(), filters.float(), padding=1).permute(0, 2, 3, 1).flatten(0, 2)
    flop = 2 * expected.numel() * 9 * channels
    return Problem([x, w], [empty(*expected.shape)], [expected], lambda: conv2d(images, filters, padding=1), flop)


def vector_add(size=1024):
    @T.prim_func
    def add(A: T.Tensor((size,), "float32"), B: T.Tensor((size,), "float32"), C: T.Tensor((size,), "float32")):
        with T.Kernel(1):
            for i in T.Parallel(size):
                C[i] = A[i] + B[i]

    return add


def add_problem(size=1024):
    a, b, c = (normal(size, dtype=torch.float32) for _ in range(3))
    return Problem([a, b], [c], [a.double() + b.double()], lambda: torch.add(a, b, out=c), tolerance=1e-6)


def label(shape):
    return "x".join(map(str, shape))


CASES = [
    *(
        Case(f"{name} {label(shape)}", "cuBLAS", partial(matmul, *shape), partial(gemm_problem, *shape), GEMM_TILES)
        for name, shapes in [("gemm", GEMM_SHAPES), ("split gemm", SPLIT_SHAPES)]
        for shape in shapes
    ),
    *(
        Case(
            f"fused bias {activation} {math} {label(shape)}",
            "plain gemm",
            partial(fused_matmul, *shape, activation),
            partial(fused_problem, *shape, activation),
            GEMM_TILES[:1],
            {tegula.PassConfigKey.TL_ENABLE_FAST_MATH: math == "fast"},
        )
        for activation, math in [("relu", "exact"), ("silu", "exact"), ("silu", "fast")]
        for shape in GEMM_SHAPES[:2]
    ),
    Case(
        f"bf16 gemm {label(CUBE)}",
        "cuBLAS",
        partial(matmul, *CUBE, dtype="bfloat16"),
        partial(gemm_problem, *CUBE, torch.bfloat16),
    ),
    Case(f"fp8 gemm {label(CUBE)}", "torch._scaled_mm", partial(matmul_fp8, *CUBE), partial(fp8_problem, *CUBE)),
    Case(
        f"dynamic M gemm {label(CUBE)}",
        "cuBLAS",
        partial(matmul, T.dynamic("M"), *CUBE[1:]),
        partial(gemm_problem, *CUBE),
    ),
    Case(f"by hand gemm {label(CUBE)}", "cuBLAS", partial(matmul_by_hand, *CUBE), partial(gemm_problem, *CUBE)),
    Case(
        "int4 gemm 16x8192x8192",
        "cuBLAS in fp16",
        partial(matmul_int4, 16, 8192, 8192),
        partial(int4_problem, 16, 8192, 8192),
        [{"block_N": 64 * size, "stages": 6, "threads": 128 * size} for size in (1, 2, 4)],
    ),
    *(
        Case(
            f"attention {label((4, heads, 4096, dim))}{' causal' * causal}",
            "cuDNN",
            partial(attention, 4, heads, heads, 4096, dim, causal),
            partial(attention_problem, 4, heads, 4096, dim, causal),
            ATTENTION_TILES,
            FAST_MATH,
        )
        for heads, dim in [(16, 128), (32, 64)]
        for causal in (False, True)
    ),
    Case(
        "attention backward 4x16x4096x128",
        "PyTorch's flash",
        partial(attention_backward, 4 * 16, 4096, 128, False),
        partial(attention_backward_problem, 4, 16, 4096, 128),
        pass_configs=FAST_MATH,
    ),
    Case(
        "convolution 128x64x64x128",
        "cuDNN",
        partial(convolution, 128, 64, 128),
        partial(convolution_problem, 128, 64, 128),
        [{"block_M": 128, "block_K": 64, "threads": 128}, {"block_M": 64, "block_K": 32, "threads": 256}],
    ),
    Case(
        "rms norm 16384x8192",
        "a copy",
        partial(rms_norm, 8192),
        partial(rms_norm_problem, 16384, 8192),
        [{"threads": 256}, {"threads": 512}],
    ),
    Case(
        "softmax 16384x8192",
        "a copy",
        partial(softmax_program, 16384, 8192),
        partial(softmax_problem, 16384, 8192),
        [{"threads": 256}, {"threads": 512}],
        FAST_MATH,
    ),
    Case("launch, host time", "torch.add", vector_add, add_problem, clock=host_seconds),
]
