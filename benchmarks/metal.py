"""Times float16 GEMMs on an Apple GPU, beside PyTorch's and MLX's where those import.

    python benchmarks/run.py --target metal4 ["^gemm 4096"]

With PyTorch the tensors stay on the GPU. Without it, Tegula's times include copying them there and back.
"""

import importlib
import importlib.util
import re
import statistics
import time

import numpy as np

import tegula
from examples.gemm import matmul

SHAPES = [(1024, 1024, 1024), (2048, 2048, 2048), (4096, 4096, 4096), (901, 6144, 2304)]
TILES = [
    {"block_M": 64, "block_N": 128, "block_K": 64, "threads": 128},
    {"block_M": 128, "block_N": 128, "block_K": 64, "threads": 512},
    {"block_M": 64, "block_N": 64, "block_K": 16, "threads": 128},
]
BURST = 10


def optional(name):
    return importlib.import_module(name) if importlib.util.find_spec(name.partition(".")[0]) else None


def seconds(run, wait, rounds):
    """The median over the rounds of a burst's mean, after one burst to warm up."""
    means = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        wait([run() for _ in range(BURST)])
        means.append((time.perf_counter() - start) / BURST)
    return statistics.median(means[1:])


def race(shape, options, torch, mlx):
    """Yields the name and the seconds of each peer, then of each of Tegula's configurations."""
    M, N, K = shape
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(size, "float32").astype("float16") for size in [(M, K), (K, N)])
    expected = a.astype("float32") @ b.astype("float32")
    if mlx:
        left, right = mlx.array(a), mlx.array(b)
        yield "MLX", seconds(lambda: left @ right, mlx.eval, options.rounds)
    arguments = [a, b, np.empty((M, N), "float16")]
    if torch:
        arguments = [torch.from_numpy(array).to("mps") for array in arguments]

    def wait(_):
        if torch:
            torch.mps.synchronize()

    if torch:
        yield "PyTorch MPS", seconds(lambda: torch.mm(*arguments[:2], out=arguments[2]), wait, options.rounds)
    for tile in TILES[: options.configs]:
        kernel = tegula.compile(matmul(M, N, K, **tile), target=options.target)
        arguments[2][:] = float("nan")
        kernel(*arguments)
        np.testing.assert_allclose(arguments[2].cpu() if torch else arguments[2], expected, rtol=1e-2, atol=1e-2)
        name = f"Tegula {'/'.join(map(str, tile.values()))} {kernel.report.gemms[0].choice}"
        yield name, seconds(lambda kernel=kernel: kernel(*arguments), wait, options.rounds)


def main(options):
    torch, mlx = optional("torch"), optional("mlx.core")
    if torch and not torch.backends.mps.is_available():
        torch = None
    if not torch:
        print("PyTorch has no MPS device here, so Tegula's times include copies.")
    names = {f"gemm {'x'.join(map(str, shape))}": shape for shape in SHAPES}
    chosen = [name for name in names if any(re.search(pattern, name) for pattern in options.patterns)]
    for name in chosen:
        for who, taken in race(names[name], options, torch, mlx):
            print(f"{name:24} {who:48} {taken * 1e6:9.1f} us, {2e-12 * np.prod(names[name]) / taken:.2f} TFLOP/s")
    return 0 if chosen else "No case matches."
