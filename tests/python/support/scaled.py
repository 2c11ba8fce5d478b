"""A block-scaled GEMM in many forms, and its answer by NumPy."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

import tegula.language as T

FLOAT4 = "float4_e2m1fn"
FLOAT4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


class Scaled(NamedTuple):
    a: str
    b: str
    scales: str
    a_run: int
    b_run: int
    interleaved: bool = False
    flipped: str = ""  # The operands whose rows do not run along K.
    in_fragments: str = ""  # Of "a", "b" and "s", the scales.
    loads_scales_once: bool = False
    step: int = 128
    tile: tuple = (64, 32)
    shape: tuple = (64, 64, 512)
    threads: int = 128

    def scale_columns(self, depth, run):
        return depth // run // np.dtype(self.scales).itemsize

    def program(self):
        (M, N, K), (rows, columns), step, once = self.shape, self.tile, self.step, self.loads_scales_once
        a_width, b_width = (self.scale_columns(K if once else step, run) for run in (self.a_run, self.b_run))

        def turned(name, line, k):
            return (k, line) if name in self.flipped else (line, k)

        def allocate(name, shape, dtype):
            return (T.alloc_fragment if name in self.in_fragments else T.alloc_shared)(shape, dtype)

        @T.prim_func
        def main(
            A: T.Tensor(turned("a", M, K), self.a),
            B: T.Tensor(turned("b", N, K), self.b),
            SA: T.Tensor((M, self.scale_columns(K, self.a_run)), self.scales),
            SB: T.Tensor((N, self.scale_columns(K, self.b_run)), self.scales),
            C: T.Tensor((M, N), "float32"),
        ):
            with T.Kernel(N // columns, M // rows, threads=self.threads) as (x, y):
                a = allocate("a", turned("a", rows, step), self.a)
                b = allocate("b", turned("b", columns, step), self.b)
                sa, sb = allocate("s", (rows, a_width), self.scales), allocate("s", (columns, b_width), self.scales)
                c = T.alloc_fragment((rows, columns), "float32")
                if once:
                    T.copy(SA[y * rows, 0], sa)
                    T.copy(SB[x * columns, 0], sb)
                for k in T.Pipelined(K // step, num_stages=2):
                    T.copy(A[turned("a", y * rows, k * step)], a)
                    T.copy(B[turned("b", x * columns, k * step)], b)
                    if not once:
                        T.copy(SA[y * rows, k * a_width], sa)
                        T.copy(SB[x * columns, k * b_width], sb)
                    T.gemm_blockscaled(
                        *(a, b, c, sa, sb, "a" in self.flipped, "b" not in self.flipped),
                        clear_accum=k == 0,
                        k_start=k * step,
                        sf_a_granularity_k=self.a_run,
                        sf_b_granularity_k=self.b_run,
                        sf_layout="blockscaled_chunk_kmajor" if self.interleaved else None,
                    )
                T.copy(c, C[y * rows, x * columns])

        return main

    def operand(self, rng, name, dtype, lines, tile_lines, run):
        """The elements and the scales as the kernel takes them, and the values that they stand for."""
        K = self.shape[2]
        codes = rng.integers(0, 16, (lines, K), "uint8")
        stored = codes.T if name in self.flipped else codes
        if dtype == FLOAT4:
            stored = stored[:, ::2] | stored[:, 1::2] << 4
        else:
            stored = FLOAT4_VALUES[stored].astype(getattr(ml_dtypes, dtype))
        if self.scales == "float8_e4m3fn" or run == 16:
            factors = rng.choice([0, 0.5, 1, 1.5, 2], (lines, K // run))
            signs = rng.choice([-1, 1], factors.shape)  # They must be ignored.
            scales = (factors * signs).astype(ml_dtypes.float8_e4m3fn)
        else:
            exponents = rng.integers(-1, 3, (lines, K // run))
            factors, scales = 2.0**exponents, (127 + exponents).astype("uint8")
        scales = scales.view(self.scales)
        if self.interleaved:
            width = self.scale_columns(self.step, run)
            tiles = scales.reshape(-1, tile_lines // 32, 32, K // self.step, width).transpose(0, 3, 4, 2, 1)
            scales = tiles.reshape(-1, K // self.step, tile_lines, width).swapaxes(1, 2).reshape(lines, -1)
        values = FLOAT4_VALUES[codes] * factors.repeat(run, axis=1)
        return np.ascontiguousarray(stored), np.ascontiguousarray(scales), values

    def check(self, kernel, rng):
        """Every sum is exact in float32."""
        a, a_scales, left = self.operand(rng, "a", self.a, self.shape[0], self.tile[0], self.a_run)
        b, b_scales, right = self.operand(rng, "b", self.b, self.shape[1], self.tile[1], self.b_run)
        np.testing.assert_array_equal(kernel(a, b, a_scales, b_scales), left @ right.T)
