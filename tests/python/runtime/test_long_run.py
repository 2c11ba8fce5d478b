"""A server's life: calls with changing shapes from several threads and streams, and kernels that come and go."""

import contextlib
import os
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tegula
import tegula.language as T
from support.holdings import holdings
from tegula import _core

THREADS, CALLS, WIDTH, MOST_ROWS = 4, 10_000, 64, 300
CALLS_OF_A_KERNEL = 100


def product_reversed(factor):
    """Two launches with a workspace between them. `A` may start at any element, which needs another variant."""
    rows = T.dynamic("rows")
    matrix = T.Tensor((rows, WIDTH), "float16")

    @T.prim_func
    def main(A: matrix, B: T.Tensor((WIDTH, WIDTH), "float16"), C: matrix):
        between = T.alloc_global((rows, WIDTH), "float16")
        with T.Kernel(T.ceildiv(rows, 64)) as block:
            a, b = (T.alloc_shared((64, WIDTH), "float16") for _ in range(2))
            sums = T.alloc_fragment((64, WIDTH), "float32")
            T.copy(A[block * 64, 0], a)
            T.copy(B, b)
            T.gemm(a, b, sums, clear_accum=True)
            T.copy(sums, between[block * 64, 0])
        with T.Kernel(rows, threads=WIDTH) as row:
            for j in T.Parallel(WIDTH):
                C[row, j] = between[rows - 1 - row, j] * factor

    return main


class Server:
    """With `torch`, its arrays are on the GPU and each thread has a stream. Otherwise they are NumPy's."""

    def __init__(self, target, torch):
        self.target, self.torch = target, torch
        rng = np.random.default_rng(0)
        pool, b = (rng.integers(-2, 3, shape).astype("float32") for shape in [MOST_ROWS * WIDTH + 1, (WIDTH, WIDTH)])
        self.expected = [pool[skew:][: MOST_ROWS * WIDTH].reshape(-1, WIDTH) @ b for skew in range(2)]
        self.pool, self.b = (array.astype("float16") for array in (pool, b))
        if torch:
            self.pool, self.b = (torch.from_numpy(array).cuda() for array in (self.pool, self.b))
        self.streams = [torch.cuda.Stream() if torch else None for _ in range(THREADS)]
        self.lasting = self.compile(1)
        for factor in (1, 2):  # From here on, every variant comes from the cache.
            for skew in range(2):
                self.call(self.compile(factor), factor, MOST_ROWS, skew)

    def compile(self, factor):
        return tegula.compile(product_reversed(factor), out_idx=-1, target=self.target)

    def call(self, kernel, factor, rows, skew):
        found = kernel(self.pool[skew : skew + rows * WIDTH].reshape(rows, WIDTH), self.b)
        assert (np.asarray(found.cpu() if self.torch else found) == self.expected[skew][:rows][::-1] * factor).all()

    def serve(self, thread, calls):
        rng = random.Random(thread + calls)
        with self.torch.cuda.stream(self.streams[thread]) if self.torch else contextlib.nullcontext():
            for index in range(calls):
                if index % CALLS_OF_A_KERNEL == 0:
                    passing = self.compile(2)
                self.call(*rng.choice([(self.lasting, 1), (passing, 2)]), rng.randint(1, MOST_ROWS), rng.randrange(2))


def held_on_gpu(torch):
    """In KiB, by this process. Where a container hides its number from the driver, by all."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    listed = subprocess.run(query, capture_output=True, text=True, check=False).stdout
    own = re.findall(rf"(?m)^{os.getpid()}, (\d+)$", listed)
    free, total = torch.cuda.mem_get_info()
    print(f"MiB on the GPU: {own or 'unknown'} for this process, {(total - free) >> 20} in all")
    return int(own[0]) << 10 if own else (total - free) >> 10


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("place", ["cpu", "staged", "streams"] if _core.gpu_present() else ["cpu"])
def test_10_000_calls_leak_nothing(place):
    torch = None if place == "cpu" else pytest.importorskip("torch")
    server = Server("cpu" if place == "cpu" else "cuda", torch if place == "streams" else None)

    def held_after(calls):
        list(threads.map(server.serve, range(THREADS), [calls // THREADS] * THREADS))
        on_gpu = held_on_gpu(torch) if torch else 0
        return np.append(holdings(), on_gpu)

    with ThreadPoolExecutor(THREADS) as threads:
        before = held_after(CALLS // 5)
        growth = held_after(CALLS) - before
    print(f"{place}: growth of KiB, mappings, files, threads, objects and the GPU's KiB: {growth}")
    assert (growth <= [4096, 16, 0, 0, 100, 32768]).all()
