"""The user's mistakes, each refused at its line and in its names."""

import importlib
import pickle
import re
import runpy
import sys
import textwrap
from pathlib import Path

import pytest

import tegula
import tegula.language as T
from tegula.language._refused import Refused

PROGRAM = """\
import tegula.language as T
n = T.dynamic("n")
@T.macro
def identity(value):
    return value
@T.prim_func
def main(X: T.Tensor((16, 32)), I: T.Tensor(n, "int32")):
    with T.Kernel(4, threads=256) as block:
        thread = T.get_thread_binding()
        tile, halves = T.alloc_shared((16, 32), "float32"), T.alloc_shared((16, 16), "float16")
        held, row = T.alloc_fragment((16, 16), "float32"), T.alloc_fragment(16, "float32")
"""

# The body of a kernel, the line of it that is wrong, and words of the message.
MISTAKES = [
    ("X[0, 0] = block / 2", 1, "both integers"),
    ("X[0, 0] = X[0, 0] << 1", 1, "bitwise operators"),
    ("I[0] = block << 32", 1, "shifted by 32"),
    ("I[0] = block // 0", 1, "divided by zero"),
    ("I[0] = 2**64", 1, "64 bits"),
    ("I[0] = T.reinterpret(X[0, 0], 'int16')", 1, "keeps the width"),
    ("I[0] = T.infinity('int32')", 1, "no infinity"),
    ("I[0] = T.cast(1, 'int33')", 1, "no dtype 'int33'"),
    ("I[0] = 'text'", 1, "a scalar is needed"),
    ("I[0] = tile * 2", 1, "`tile` is not a scalar"),
    ("I[0] = max(block, 1)", 1, "T.max"),
    ("I[0] = [1, 2][block]", 1, "`block` is known only at run time"),
    ("T.copy(X, tile, quickly=True)", 1, "quickly"),
    ("T.cpoy(X, tile)", 1, "cpoy"),
    ("T.copy(X, tlie)", 1, "tlie"),
    ("X[0] = 0", 1, "takes 2 indices, not 1"),
    ("X[0, 0.5] = 0", 1, "an index of `X` must be an integer"),
    ("X[0, :] = 0", 1, "T.fill"),
    ("tile[16, 0] = 0", 1, "index 16 is outside axis 0 of `tile`"),
    ("tile[-17, 0] = 0", 1, "index -17 is outside"),
    (
        "for i in T.Parallel(16):\n  row[i] = tile[i + 1, 0]",
        2,
        "axis 0 of `tile`, which has the shape (16, 32), is accessed at 16",
    ),
    ("T.clear(tile[block * 8 : block * 8 + 8, :])", 1, "is accessed at 31"),
    ("if block:\n  value = 1\nI[0] = value", 3, "`value` was last bound inside a branch"),
    ("total = 0\nfor i in range(4):\n  total += i\nI[0] = total", 4, "`total` was last bound inside a loop"),
    ("kept = []\nfor i in range(4):\n  kept.append(i)\nI[0] = kept[0]", 4, "`i` has no value here"),
    ("kept = []\nif block:\n  kept.append(T.alloc_shared(4, 'int8'))\nT.clear(kept[0])", 4, "outside the block"),
    ("kept = []\nif block:\n  kept.append(I[1])\n  I[1] = 0\nI[0] = kept[0]", 5, "`I[1]` was read inside"),
    ("I[0] = T.dynamic('other')", 1, "`other` has no value here"),
    ("while True:\n  I[0] = 1", 1, "while True"),
    ("count = 0\nwhile count < I[0]:\n  X[0, 0] = 1", 2, "nothing in this loop changes"),
    ("for value in (1, 2):\n  if block:\n    break", 3, "an unrolled loop"),
    ("for i in range(4):\n  pass\nelse:\n  pass", 1, "cannot have an `else`"),
    ("for i in range(0, 4, 0):\n  pass", 1, "step cannot be 0"),
    ("for i, j in T.Parallel(4):\n  pass", 1, "2 names are bound to 1 value"),
    ("for i in T.Parallel(4):\n  break", 2, "`break` cannot leave T.Parallel"),
    ("for i in T.Parallel(4):\n  I[i] = 0\n  for j in T.Parallel(4):\n    X[i, j] = 0", 1, "the whole body"),
    ("for i in T.Parallel(4):\n  for j in T.Parallel(i):\n    X[i, j] = 0", 2, "depends on the outer loop"),
    ("for i in T.Parallel(4):\n  T.clear(tile)", 2, "cannot be inside T.Parallel"),
    ("for i in T.Parallel(4):\n  for k in T.Pipelined(2):\n    pass", 2, "T.Pipelined"),
    ("own = T.alloc_local(4, 'int8')\nfor i in T.Parallel(4):\n  own[i] = 0", 3, "`own` is indexed by `i`"),
    ("for k in T.Pipelined(4, order=[0], stage=[0]):\n  T.copy(X, tile)\n  T.copy(tile, X)", 1, "has 2 statements"),
    ("for k in T.Pipelined(4, order=[0, 1], stage=[1, 0]):\n  T.copy(X, tile)\n  T.copy(tile, X)", 3, "writes `tile`"),
    ("if block:\n  return", 2, "`return` cannot be inside"),
    ("I[0] = block > 0 and identity(1)", 1, "the macro `identity`"),
    ("identity()", 1, "wrong call of the macro"),
    ("assert tile.shape[0] == 3, 'three rows'", 1, "three rows"),
    ("with T.Kernel(1):\n  pass", 1, "inside another T.Kernel"),
    ("T.empty(4)", 1, "must be declared outside T.Kernel"),
    ("scratch = T.alloc_global(4, 'int8')", 1, "`scratch` must be made outside"),
    ("huge = T.alloc_local((2**20, 2**20), 'int8')", 1, "`huge`"),
    ("sized = T.alloc_fragment(n, 'int8')", 1, "`sized` needs a constant shape, but `n`"),
    ("T.cumsum(tile[0, :])", 1, "axis 0 of `tile`, which has a single index"),
    ("T.view(tile, (16, 32), 'float16')", 1, "differs in size from `tile`"),
    ("T.copy(X, held)", 1, "(16, 32) of `X` with (16, 16) of `held`"),
    ("T.copy(X[:, :], held)", 1, "longer than the tile"),
    ("T.copy(X[0, :16], held)", 1, "never broadcasts"),
    ("T.copy(I[0], held)", 1, "over `I`"),
    ("T.copy(X[::2, :], tile)", 1, "cannot have a step"),
    ("T.copy(X[thread, 0], tile)", 1, "all threads must agree"),
    ("T.copy(X, tile, eviction_policy='soon')", 1, "eviction_policy"),
    ("if thread % 2:\n  T.clear(tile)", 1, "consecutive threads"),
    ("if thread < I[0]:\n  T.sync_threads()", 1, "all threads must agree"),
    ("for k in range(thread):\n  T.clear(tile)", 1, "all threads must agree"),
    ("with T.ws(2):\n  pass", 1, "the block has 256 threads"),
    ("T.gemm(halves, held, held)", 1, "`halves` is float16 and `held` is float32"),
    ("T.gemm(tile, tile, held)", 1, "flip transpose_B"),
    ("T.gemm(halves, halves, tile)", 1, "`tile` is (16, 32)"),
    ("T.gemm(tile, tile, halves, transpose_B=True)", 1, "make the accumulator float32"),
    ("T.gemm(halves[0, 0], halves, held)", 1, "one element of `halves`"),
    ("T.gemm(halves, halves, held, transpose_A=block > 0)", 1, "known at compile time"),
    ("T.reduce_sum(held, row, dim=2)", 1, "dim is 2"),
    ("T.reduce_sum(tile, row, dim=0)", 1, "gives the shape (32,), but `row` has (16,)"),
    ("T.reduce_sum(X, row)", 1, "but not `X`"),
    ("T.reduce_bitor(held, row)", 1, "`held` is float32"),
    ("T.cumsum(tile, held)", 1, "cannot fill"),
    ("T.transpose(tile, halves)", 1, "does not give"),
    ("T.atomic_add(row[0], 1)", 1, "`row` is neither"),
    ("T.atomic_add(X, tile, return_prev=True)", 1, "return_prev needs one element"),
    ("T.atomic_add(X[0, 0], 1, memory_order='strict')", 1, "memory_order"),
    ("r = T.alloc_reducer(16, 'float32')\nT.reducer_init(r)\nT.copy(r, row)", 3, "`r` holds only partial results"),
    ("r = T.alloc_reducer(1, 'float32')\nT.clear(r)\nfor i in T.Parallel(4):\n  r[0] *= 2", 4, "by its op"),
    ("T.finalize_reducer(row)", 1, "`row` is not one"),
    ("T.barrier_arrive(tile[0, 0])", 1, "takes a T.alloc_barrier"),
    ("T.tma_copy(X, tile)", 1, "needs barrier="),
    ("T.shfl_xor(thread, 1, width=3)", 1, "power of two"),
    ("T.rng_rand()", 1, "T.rng_init first"),
    ("T.thread_binding(0, 64, thread='threadIdx.x')", 1, "runs from 0 to 256"),
    ("T.use_swizzle(4, order='spiral')", 1, "spiral"),
    ("T.use_swizzle(3, order='mlx')", 1, "power of two"),
    ("T.Layout((4, 4), lambda i, j: i + j)", 1, "(0, 1) and (1, 0) in the same place"),
    ("T.Layout((4, 4), lambda i: i)", 1, "a function of 2 indices"),
    ("T.Layout(4, lambda i: i + block)", 1, "its index alone"),
    ("T.Fragment(4, lambda i: (i // 2, 0))", 1, "the same slot of thread 0"),
    ("T.Fragment(4, forward_thread_fn=lambda i, replica: i, replicate=2)", 1, "replica 1 of (0,)"),
    ("T.annotate_layout({row: T.Fragment(8, lambda i: (i, 0))})", 1, "does not cover (16,)"),
    ("T.annotate_layout({row: T.Layout(16, lambda i: i)})", 1, "takes a T.Fragment"),
    ("T.annotate_layout({X: lambda i, j: i * 33 + j})", 1, "the tensor has 512"),
    (
        "T.annotate_layout({tile: lambda i, j: [i, j]})\nT.annotate_layout({tile: lambda i, j: [j, i]})",
        2,
        "different layout",
    ),
    ("T.copy(X, tile, loop_layout=T.Fragment(512, lambda i: (i % 4, i // 4)))", 1, "needs 2 axes"),
    (
        "with T.ws(1):\n  T.copy(X, tile, loop_layout=T.Fragment((16, 32), lambda i, j: (j * 5, i)))",
        2,
        "only 128 run here",
    ),
    ("import functools\nfunctools.reduce(lambda x, _: x * x, [0] * 99, X[0, 0])", 2, "more than 8192 operations"),
]

UNSUPPORTED = [
    ("sized = T.alloc_shared(n, 'int8')", "`sized` needs a constant shape"),
    ("T.alloc_reducer(1, 'float16x2')", "float16x2"),
    ("T.alloc_local(256, 'int4', scope='wmma.matrix_a')", "cannot hold int4"),
    ("T.access_ptr(X[0, 0], 'r') + 1", "T.access_ptr gives a pointer"),
    ("T.sync_threads(arrive_count=64)", "64 threads"),
]

REFUSED_NAMES = "tcgen05_mma tvm_mfma call_packed vscale float6_e2m3fnx2 match_buffer clc_try_cancel".split()
UNSUPPORTED += [(f"T.{name}(X)", f"T.{name} is not supported\n  hint: use ") for name in REFUSED_NAMES]


def failure_of(body, folder):
    path = folder / "kernel.py"
    path.write_text(PROGRAM + textwrap.indent(body, " " * 8) + "\n")
    with pytest.raises(tegula.Error) as caught:
        runpy.run_path(str(path))
    return caught.value


@pytest.mark.parametrize("body, line, words", MISTAKES, ids=[words for _, _, words in MISTAKES])
def test_mistakes(body, line, words, tmp_path):
    failure = failure_of(body, tmp_path)
    assert words in str(failure) and not isinstance(failure, tegula.UnsupportedError)
    assert f"kernel.py:{len(PROGRAM.splitlines()) + line}: " in str(failure)


@pytest.mark.parametrize("body, words", UNSUPPORTED, ids=[body for body, _ in UNSUPPORTED])
def test_unsupported_features(body, words, tmp_path):
    failure = failure_of(body, tmp_path)
    assert words in str(failure) and isinstance(failure, tegula.UnsupportedError)
    assert f"kernel.py:{len(PROGRAM.splitlines()) + 1}: " in str(failure)


@pytest.mark.parametrize(
    "module, name",
    [("tvm", "tir"), ("carver.arch", "CUDA"), ("intrinsics", "TensorCoreIntrinEmitter")],
)
def test_refused_modules_can_be_imported(module, name):
    thing = getattr(importlib.import_module(f"tegula.{module}"), name)
    with pytest.raises(tegula.UnsupportedError, match=f"test_errors.py.*{name} is not supported"):
        thing()


def test_every_name_of_tilelangs_language_works_or_says_what_to_write():
    names = Path(__file__).with_name("tilelang_names.txt").read_text().split()
    refused = [name for name in names if isinstance(getattr(T, name), Refused)]
    assert len(names) > 550 and len(refused) < 160
    for name in refused:
        with pytest.raises(tegula.UnsupportedError, match=f"T.{name} is not supported\n  hint: use ") as caught:
            getattr(T, name)()
        assert set(re.findall(r"\bT\.(\w+)", str(caught.value).partition("hint")[2])) <= vars(T).keys()


def test_refused_modules_do_not_disturb_a_search_of_all_modules(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch.classes", raising=False)  # It does disturb one, if a test has imported it.
    assert pickle.whichmodule(object(), "some.dotted.name") == "__main__"


def test_accesses_that_are_guarded_or_never_run_are_not_refused():
    @T.prim_func
    def main(X: T.Tensor(8)):
        with T.Kernel(1):
            tile = T.alloc_shared(8, "float32")
            for i in T.Parallel(8):
                X[i] = (tile[i + 1] if i < 7 else 0) + (lambda j: T.if_then_else(j > 0, tile[j - 1], 0))(i)
            for k in range(9):
                if k == 8:
                    break
                X[0] = tile[k]
            for k in range(1):
                if k > 0:
                    X[0] = tile[k + 8]

    assert "tile" in str(main)


def test_mistakes_outside_a_launch():
    n = T.dynamic("n")

    def stores(X: T.Tensor(4)):
        X[0] = 1

    def branches(count: T.int32):
        if count:
            pass

    def derived(X: T.Tensor(n // 2)):
        pass

    def bare(X):
        pass

    def crowded():
        with T.Kernel(1, threads=2048):
            pass

    def endless():
        with T.Kernel(1):
            recursive()

    @T.macro
    def recursive():
        recursive()

    words = ["must be inside", "outside T.Kernel", "`n` cannot be read", "`X` must be annotated", "2048", "nest deeper"]
    for function, expected in zip([stores, branches, derived, bare, crowded, endless], words, strict=True):
        with pytest.raises(tegula.Error, match=f"test_errors.py.*{expected}"):
            T.prim_func(function)
    with pytest.raises(tegula.Error, match="only while a kernel is traced"):
        T.alloc_shared(4, "int8")
    assert not hasattr(T, "no_such_name")
