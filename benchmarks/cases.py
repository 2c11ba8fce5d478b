"""What the benchmark measures. To add a case, write its program and its problem, and list a Case below."""

from functools import partial

import torch

import tegula
import tegula.language as T
from benchmarks.harness import Case, Problem, empty, host_seconds, normal
from examples.gemm import matmul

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
GEMM_TILES = [
    {"block_M": 128, "block_N": 256, "block_K": 64, "stages": 4, "threads": 256},
    {"block_M": 128, "block_N": 192, "block_K": 64, "stages": 4, "threads": 256},
    {"block_M": 128, "block_N": 128, "block_K": 64, "stages": 5, "threads": 256},
    {"block_M": 64, "block_N": 128, "block_K": 64, "stages": 8, "threads": 128},
]
# Each activation in a kernel, and in PyTorch.
ACTIVATIONS = {
    "relu": (lambda x: T.max(x, 0), torch.relu),
    "silu": (lambda x: x / (1 + T.exp(-x)), torch.nn.functional.silu),
}


def gemm_problem(M, N, K):
    a, b, c = normal(M, K), normal(K, N), empty(M, N)
    return Problem([a, b], [c], [a.float() @ b.float()], lambda: torch.mm(a, b, out=c), flop=2 * M * N * K)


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


def vector_add(size=1024):
    vector = T.Tensor((size,), "float32")

    @T.prim_func
    def add(A: vector, B: vector, C: vector):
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
        Case(f"gemm {label(shape)}", "cuBLAS", partial(matmul, *shape), partial(gemm_problem, *shape), GEMM_TILES)
        for shape in GEMM_SHAPES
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
    Case("launch, host time", "torch.add", vector_add, add_problem, clock=host_seconds),
]
