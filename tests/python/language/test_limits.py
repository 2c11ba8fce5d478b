"""Past a stated limit the refusal comes at once, and short of it a large kernel is no burden."""

import functools
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import tegula
import tegula.language as T

SCALING = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "scaling.py"))

PROGRAM = """\
import functools, itertools, resource, sys
import tegula, tegula.language as T

if sys.platform == "linux" and "asan" not in open("/proc/self/maps").read():
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))

@T.macro
def nest(depth, I):
    if depth > 0:
        if I[depth % 64] > 0:
            nest(depth - 1, I)

def attempt(make):
    try:
        print(len(tegula.lower(make(), "cuda:sm_90a").kernel_source), "characters")
    except tegula.Error as error:
        print(str(error).splitlines()[0])
"""
CASE = """
@attempt
def _():
    @T.prim_func
    def main(A: T.Tensor((4096, 4096), "float16"), I: T.Tensor(64, "int32")):
        with T.Kernel(2, threads={threads}) as x:
{body}
    return main
"""
PRODUCT = """\
a, c = T.alloc_shared(({side}, 32), "float16"), T.alloc_fragment(({side}, {side}), "float32")
T.clear(c)
for k in T.Pipelined(I[0], num_stages={stages}):
    T.copy(A[0, k * 32], a)
    T.gemm(a, a, c, transpose_B=True)
T.copy(c, A[0, 0])"""
# A kernel's threads and body, and words of the outcome.
EXTREMES = [
    (2048, "pass", "asks for 2048 threads in a block, but the limit is 1024"),
    (128, "big = T.alloc_shared((2**15, 2**15), 'int8')", "the limit of 64 MiB"),
    (128, "T.Fragment((2048, 2048), lambda i, j, r: (r, i * 2048 + j), replicate=2)", "more than 4194304 places"),
    (128, "big = T.alloc_shared(2**20, 'int8')\nT.clear(big)", "1048576 bytes of shared memory, but cuda:sm_90a has"),
    (128, "own = T.alloc_local(2**20, 'int8')\nI[0] = own[I[1]]", "1048576 bytes for `own`, but the limit is 524288"),
    (256, PRODUCT.format(side=1024, stages=2), "needs 16384 bytes of registers for `c`, but the limit is 4096"),
    (128, "for _ in itertools.count():\n    pass", "unrolled 100000 times"),
    (128, "for _ in [0] * 9999:\n    for _ in itertools.repeat(0, 9999):\n        pass", "1000000 times in all"),
    (128, "for _ in itertools.count():\n" + "    T.sync_warp()\n" * 9, "more than 100000 statements"),
    (128, "I[0] = functools.reduce(lambda v, _: v * v, range(99), I[0])", "more than 8192 operations"),
    (128, "nest(200, I)", "nest more than 128 deep"),
    (128, "nest(120, I)", "characters"),
    (128, PRODUCT.format(side=64, stages=2**31 - 1), "characters"),
    (128, "I[functools.reduce(lambda v, k: (v + k) ^ x, range(99), x)] = 1", "characters"),
    (128, "I[functools.reduce(lambda v, k: T.if_then_else(v < I[k], k, x), range(60), x)] = 1", "characters"),
    (128, "I[0] = functools.reduce(lambda v, k: T.if_then_else(I.shape[0] > k * x, v, k), range(99), x)", "characters"),
]  # fmt: skip


def test_extreme_kernels_are_refused_or_lowered_within_a_cap_on_memory(tmp_path):
    cases = [CASE.format(threads=threads, body=textwrap.indent(body, " " * 12)) for threads, body, _ in EXTREMES]
    (tmp_path / "extremes.py").write_text(PROGRAM + "".join(cases))
    run = subprocess.run([sys.executable, tmp_path / "extremes.py"], capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    for outcome, (_, _, words) in zip(run.stdout.splitlines(), EXTREMES, strict=True):
        assert words in outcome


@pytest.mark.parametrize(
    ("target", "kibibytes"),
    [("cuda:sm_90a", 227), ("cuda:sm_80", 163), ("cuda:sm_86", 99), ("cuda:sm_89", 99), ("metal", 32), ("cpu", 2**18)],
)
def test_shared_memory_ends_at_the_stated_size(target, kibibytes):
    def lower(size):
        @T.prim_func
        def main(Index: T.Tensor(1, "int32")):
            with T.Kernel(1):
                parts = [T.alloc_shared(min(size - start, 2**26), "int8") for start in range(0, size, 2**26)]
                for part in parts:
                    part[Index[0]] = 1
                Index[0] = sum(part[0] for part in parts)

        return tegula.lower(main, target)

    assert lower(kibibytes * 1024).kernel_source
    with pytest.raises(tegula.Error, match=f"needs [0-9]+ bytes .* but .* {kibibytes * 1024}"):
        lower((kibibytes + 1) * 1024)


def test_loops_too_long_to_unroll_stay_loops(rng):
    @T.prim_func
    def main(X: T.Tensor((256, 256)), Y: T.Tensor((256, 256))):
        with T.Kernel(1, threads=32):
            T.assume(T.get_thread_binding() < 32)  # So that it gets no more threads.
            tile = T.alloc_fragment((256, 256), "float32")
            T.copy(X, tile)
            for i, j in T.Parallel(256, 256):
                tile[i, j] *= 2
            for _ in T.unroll(10**6):
                break
            T.copy(tile, Y)

    kernel = tegula.compile(main, -1, target="cuda:sm_80", simulate=True)
    lines = [line.strip() for line in kernel.kernel_source.split("__global__")[-1].splitlines()]
    hints = [lines[at - 1] for at, line in enumerate(lines) if line.startswith("for") and "member" not in line]
    assert hints[1:3] == ["#pragma unroll 1"] * 2
    x = rng.random((256, 256), "float32")
    np.testing.assert_array_equal(kernel(x), 2 * x)


def test_a_long_chain_of_choices_is_an_index(compile_for):
    @T.prim_func
    def main(Y: T.Tensor(64, "int32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(40):
                Y[functools.reduce(lambda rest, k: T.if_then_else(i == k, 2 * k, rest), range(40), 99)] = i

    y = np.full(64, -1, "int32")
    compile_for(main)(y)
    np.testing.assert_array_equal(y, np.where(np.arange(64) % 2, -1, np.arange(64) // 2))


def test_what_is_known_of_integers_lasts_through_a_long_kernel():
    @T.prim_func
    def main(X: T.Tensor(8, "int32")):
        with T.Kernel(1, threads=1):
            for _ in [0] * 300:
                back = X[0] % 2 - 2
            X[back] = 7  # Provably negative, so it counts from the end.

    x = np.zeros(8, "int32")
    tegula.compile(main, target="cpu")(x)
    assert x.tolist() == [0] * 6 + [7, 0]


def test_memory_grows_with_the_length_of_a_kernel():
    """Ten times the length takes at most 15 times the memory. The same script times the passes."""
    command = [sys.executable, SCALING["__file__"], "--target", "cuda:sm_90a", "--steps", "50", "--rounds", "1"]
    rows = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert len(rows) == len(SCALING["KINDS"])
    for row in rows:
        short, long = (float(word) for word in row.split()[-4::2])
        assert 0 < long <= 15 * max(short, 1), row


@pytest.mark.parametrize("kind", ["stores", "buffers", "loop_body", "pipelines", "pipeline_body"])
def test_long_kernels_agree_with_cpu(kind, rng):
    """They are long enough to pass the points from which passes keep less exact accounts."""
    func = SCALING["program"](kind, {"stores": 150, "pipeline_body": 45}.get(kind, 8))
    a, index = rng.integers(-1, 2, (512, 4096)).astype("float16"), np.zeros(1, "int32")
    expected, found = np.zeros_like(a), np.zeros_like(a)
    tegula.compile(func, target="cpu", compile_flags="-O0")(a, expected, index)
    tegula.compile(func, target="cuda:sm_90a", simulate=True)(a, found, index)
    assert expected.any()
    np.testing.assert_array_equal(found, expected)


def test_a_chain_of_gathers_grows_in_step_with_its_length(compile_for, rng):
    def hop(Next, node, count):
        return hop(Next, Next[node], count - 1) if count else node

    @T.prim_func
    def main(Next: T.Tensor((256,), "int32"), Out: T.Tensor((256,), "int32")):
        with T.Kernel(1):
            for i in T.Parallel(256):
                Out[i] = hop(Next, i, 24)

    kernel, table = compile_for(main, out_idx=-1), rng.permutation(256).astype("int32")
    np.testing.assert_array_equal(kernel(table), hop(table, np.arange(256), 24))
    assert len(kernel.kernel_source) < 100_000
