"""Triton's entries: a persistent GEMM and a flash attention, both fed by TMA. They are called as Tegula's are."""

import math

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

GEMM_TILES = [
    {"block_M": 128, "block_N": 256, "block_K": 64, "stages": 3, "warps": 8},
    {"block_M": 128, "block_N": 128, "block_K": 64, "stages": 5, "warps": 8},
    {"block_M": 64, "block_N": 128, "block_K": 64, "stages": 6, "warps": 4},
]
ATTENTION_TILES = [
    {"block_M": 128, "block_N": 128, "stages": 3, "warps": 8},
    {"block_M": 128, "block_N": 64, "stages": 3, "warps": 8},
    {"block_M": 64, "block_N": 64, "stages": 2, "warps": 4},
]
PANEL_ROWS = 8


@triton.jit
def gemm_kernel(A, B, C, rows, columns, steps, PANEL: tl.constexpr):
    """`rows`, `columns` and `steps` count tiles. Each program takes every so many, in panels of rows."""
    height: tl.constexpr = C.block_shape[0]
    width: tl.constexpr = C.block_shape[1]
    depth: tl.constexpr = A.block_shape[1]
    for tile in tl.range(tl.program_id(0), rows * columns, tl.num_programs(0), flatten=True):
        first_row = tile // (PANEL * columns) * PANEL
        panel_rows = tl.minimum(rows - first_row, PANEL)
        place = tile % (PANEL * columns)
        top = (first_row + place % panel_rows) * height
        left = place // panel_rows * width
        total = tl.zeros((height, width), tl.float32)
        for step in range(steps):
            total = tl.dot(A.load([top, step * depth]), B.load([step * depth, left]), total)
        C.store([top, left], total.to(C.dtype))


class Gemm:
    def __init__(self, block_M, block_N, block_K, stages, warps):
        self.boxes = [[block_M, block_K], [block_K, block_N], [block_M, block_N]]
        self.options = {"num_stages": stages, "num_warps": warps}
        self.processors = torch.cuda.get_device_properties().multi_processor_count

    def __call__(self, a, b, c, compile_only=False):
        rows, columns, steps = map(triton.cdiv, (*c.shape, a.shape[1]), (*self.boxes[2], self.boxes[0][1]))
        arguments = *map(TensorDescriptor.from_tensor, (a, b, c), self.boxes), rows, columns, steps, PANEL_ROWS
        gemm_kernel.run(*arguments, grid=(min(self.processors, rows * columns),), warmup=compile_only, **self.options)


@triton.jit
def attend(q, K, V, out, peak, total, base, top, start, stop, scale, MASKED: tl.constexpr):
    """Folds the keys from `start` to `stop` into the online softmax."""
    width: tl.constexpr = K.block_shape[0]
    for left in range(start, stop, width):
        scores = tl.dot(q, K.load([base + left, 0]).T)
        if MASKED:
            visible = left + tl.arange(0, width)[None, :] <= top + tl.arange(0, q.shape[0])[:, None]
            scores = tl.where(visible, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - higher[:, None])
        shrink = tl.exp2(peak - higher)
        total = total * shrink + tl.sum(weights, 1)
        out = tl.dot(weights.to(q.dtype), V.load([base + left, 0]), out * shrink[:, None])
        peak = higher
    return out, peak, total


@triton.jit
def attention_kernel(Q, K, V, Out, length, scale, CAUSAL: tl.constexpr):
    height: tl.constexpr = Q.block_shape[0]
    top = (tl.num_programs(0) - 1 - tl.program_id(0)) * height  # The longest causal rows go first.
    base = tl.program_id(1) * length
    q = Q.load([base + top, 0])
    out = tl.zeros(q.shape, tl.float32)
    peak = tl.full((height,), -float("inf"), tl.float32)
    total = tl.zeros((height,), tl.float32)
    if CAUSAL:
        out, peak, total = attend(q, K, V, out, peak, total, base, top, 0, top, scale, False)
        out, peak, total = attend(q, K, V, out, peak, total, base, top, top, top + height, scale, True)
    else:
        out, peak, total = attend(q, K, V, out, peak, total, base, top, 0, length, scale, False)
    Out.store([base + top, 0], (out / total[:, None]).to(q.dtype))


class Attention:
    """`block_N` must divide `block_M`, and that the length."""

    def __init__(self, causal, block_M, block_N, stages, warps):
        self.causal = causal
        self.heights = [block_M, block_N, block_N, block_M]
        self.options = {"num_stages": stages, "num_warps": warps}

    def __call__(self, *tensors):
        batch, heads, length, dim = tensors[0].shape
        descriptors = [
            TensorDescriptor.from_tensor(tensor.view(-1, dim), [height, dim])
            for tensor, height in zip(tensors, self.heights, strict=True)
        ]
        scale = math.log2(math.e) / math.sqrt(dim)
        grid = (length // self.heights[0], batch * heads)
        attention_kernel[grid](*descriptors, length, scale, self.causal, **self.options)
