"""The kernel cache on disk."""

import os
import shutil
import signal
import stat
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import pytest

import tegula
import tegula.language as T
from tegula import _core
from tegula.jit import _request


def scaling(factor, size=8):
    @T.prim_func
    def scale(A: T.Tensor((size,), "float32"), B: T.Tensor((size,), "float32")):
        with T.Kernel(1):
            for i in T.Parallel(size):
                B[i] = A[i] * factor

    return scale


def build(factor=2, **options):
    """The kernel, after checking what it computes."""
    compiled = tegula.compile(scaling(factor), out_idx=-1, target="cpu", **options)
    np.testing.assert_array_equal(compiled(np.arange(8, dtype="float32")), np.arange(8) * factor)
    return compiled


def entries(folder):
    """Those of binaries. Each lowered program has one too."""
    return sorted(path for path in folder.glob("kernels/*") if b"\x7fELF" in path.read_bytes())


def python(code, **options):
    """Starts another process, in which this file's names are defined."""
    start = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r}); from test_cache import *\n"
    return subprocess.Popen([sys.executable, "-c", start + textwrap.dedent(code)], **options)


def product():
    rows = T.dynamic("rows")

    @T.prim_func
    def gemm(A: T.Tensor((rows, 32), "float16"), B: T.Tensor((32, 64), "float16"), C: T.Tensor((rows, 64), "float32")):
        with T.Kernel(T.ceildiv(rows, 64)) as y:
            a = T.alloc_shared((64, 32), "float16")
            b = T.alloc_shared((32, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.copy(A[y * 64, 0], a)
            T.copy(B, b)
            T.gemm(a, b, c, clear_accum=True)
            T.copy(c, C[y * 64, 0])
            T.device_assert(rows != 13, "unlucky")

    return gemm


@pytest.mark.parametrize("options", [{"target": "cpu"}, {"target": "cuda:sm_90a", "simulate": True}], ids=str)
def test_a_cached_kernel_does_all_that_a_fresh_one_does(options, rng, cache_folder):
    fresh, cached = (tegula.compile(product(), out_idx=-1, **options) for _ in range(2))
    assert (fresh.from_cache, cached.from_cache) == (False, True)
    for view in (repr, lambda each: each.kernel_source, lambda each: str(each.report)):
        assert view(cached) == view(fresh)
    assert [entry.file for entry in cached.report.gemms] == [entry.file for entry in fresh.report.gemms]

    memory, b = (rng.integers(-3, 4, shape).astype("float16") for shape in [70 * 32 + 1, (32, 64)])
    for a in (memory[:-1].reshape(70, 32), memory[1:].reshape(70, 32)):  # The second is not aligned.
        np.testing.assert_array_equal(cached(a, b), a.astype("float32") @ b)
    kept = {path: path.stat().st_ino for path in entries(cache_folder)}
    np.testing.assert_array_equal(fresh(a, b), cached(a, b))
    assert {path: path.stat().st_ino for path in entries(cache_folder)} == kept
    with pytest.raises(tegula.Error, match="unlucky"):
        cached(a[:13], b)
    with pytest.raises(tegula.Error, match="`B`"):
        cached(a, b[:8])


def key(program, **pass_configs):
    return _core.program_key(*_request.request(program, "cpu", pass_configs)[:2])


def test_every_difference_between_programs_is_in_the_key():
    def program(
        value=1, dtype="float32", stages=2, width=None, threads=64, lanes=1, text="a", outside=0, panel=2, clear=True
    ):
        @T.macro
        def put(tile, i):
            tile[i] = T.cast(value, "float32")

        @T.prim_func
        def main(A: T.Tensor((64,), dtype), B: T.Tensor((1,), "float32")):
            with T.Kernel(4, 4, threads=threads):
                tile = T.alloc_fragment((64,), "float32")
                total = T.alloc_fragment((1,), "float32")
                T.annotate_layout({tile: T.Fragment((64,), lambda i: (i // lanes, i % lanes))})
                T.annotate_safe_value({A: outside})
                T.use_swizzle(panel)
                for _ in T.Pipelined(4, num_stages=stages):
                    T.copy(A, tile, coalesced_width=width)
                for i in T.Parallel(64):
                    put(tile, i)
                T.reduce_sum(tile, total, dim=0, clear=clear)
                T.print(B[0], msg=text)

        return main

    changes = {"value": [2, 0.0, -0.0, 1 + 2**-20], "dtype": ["int32"], "stages": [3], "width": [2], "threads": [128]}
    changes |= {"lanes": [2], "text": ["b"], "outside": [1], "panel": [4], "clear": [False]}
    keys = [key(program(**{name: value})) for name, values in changes.items() for value in values]
    keys += [key(program()), key(program(), **{"tl.enable_fast_math": True})]
    assert len(set(keys)) == len(keys)
    assert key(program()) == key(program())


def test_one_as_an_integer_a_float_and_a_bool_are_three_programs():
    def program(one):
        @T.prim_func
        def main(A: T.Tensor((1,), "int8")):
            with T.Kernel(1):
                A[0] = A[0] + one

        return main

    assert len({key(program(one)) for one in (1, 1.0, True)}) == 3


def test_a_new_value_option_flag_compiler_or_switch_compiles_again(monkeypatch, tmp_path):
    assert [build().from_cache, build().from_cache] == [False, True]
    assert not build(3).from_cache
    assert not build(pass_configs={"tl.enable_fast_math": True}).from_cache
    assert not build(compile_flags="-O1").from_cache
    with monkeypatch.context() as patch:
        patch.delenv("TEGULA_VERIFY")
        assert not build().from_cache

    compiler = tmp_path / "compiler"
    monkeypatch.setenv("CXX", str(compiler))
    for release in ("1", "1.1"):
        compiler.write_text(f'#!/bin/sh\n# {release}\necho >> "$0.runs"\nexec c++ "$@"\n')
        compiler.chmod(0o700)
        assert [build().from_cache, build().from_cache] == [False, True]
    assert (tmp_path / "compiler.runs").read_text() == "\n\n"


def test_a_program_that_moved_reports_its_new_lines(tmp_path):
    source = (
        "@T.prim_func\ndef check(A: T.Tensor((1,), 'int32')):\n  with T.Kernel(1):\n    T.device_assert(A[0] > 0)\n"
    )
    for blank_lines in (0, 3):
        path = tmp_path / "moved.py"
        path.write_text("\n" * blank_lines + source)
        names = {"T": T}
        exec(compile(path.read_text(), str(path), "exec"), names)
        with pytest.raises(tegula.Error, match=f"moved.py:{4 + blank_lines}"):
            tegula.compile(names["check"], target="cpu")(np.zeros(1, "int32"))


def test_a_comment_does_not_run_the_compiler_again(tmp_path, monkeypatch):
    compiler = tmp_path / "compiler"
    compiler.write_text('#!/bin/sh\necho >> "$0.runs"\nexec c++ "$@"\n')
    compiler.chmod(0o700)
    monkeypatch.setenv("CXX", str(compiler))
    source = "@T.prim_func\ndef put(A: T.Tensor((1,), 'int32')):\n  with T.Kernel(1):\n{}    A[0] = {}\n"
    for index, (comments, value) in enumerate([(0, 5), (20, 5), (20, 6)]):
        path, names = tmp_path / f"edit{index}.py", {"T": T}
        path.write_text(source.format("    # A remark.\n" * comments, value))
        exec(compile(path.read_text(), str(path), "exec"), names)
        kernel = tegula.compile(names["put"], out_idx=0, target="cpu")
        assert kernel()[0] == value and f"// {path.name}:{4 + comments}" in kernel.kernel_source
    assert (tmp_path / "compiler.runs").read_text() == "\n\n"


def test_code_that_reads_a_file_of_the_users_is_not_kept(tmp_path, cache_folder):
    (tmp_path / "extra.h").touch()
    build(compile_flags=f"-imacros {tmp_path / 'extra.h'}")
    assert entries(cache_folder) == []


def test_another_process_finds_it_and_another_build_does_not(tmp_path):
    build()
    assert python("product(); assert build().from_cache").wait() == 0

    shutil.copytree(Path(tegula.__file__).parent, tmp_path / "tegula")
    library = tmp_path / "tegula" / Path(_core.__file__).name
    image = bytearray(library.read_bytes())
    if (note := image.find(b"\3\0\0\0GNU\0")) > 0:  # The linker's hash of the contents follows.
        image[note + 8] ^= 1
    library.write_bytes(image)
    assert python("assert not build().from_cache", env=os.environ | {"PYTHONPATH": str(tmp_path)}).wait() == 0


def test_a_damaged_entry_is_rebuilt(cache_folder):
    build(3)
    [other] = entries(cache_folder)
    build()
    [path] = set(entries(cache_folder)) - {other}
    whole = path.read_bytes()
    flipped = whole[:-500] + bytes([whole[-500] ^ 1]) + whole[-499:]
    for damaged in (whole[: len(whole) // 2], flipped, other.read_bytes()):
        path.write_bytes(damaged)
        assert [build().from_cache, build().from_cache] == [False, True]


def test_processes_share_it_and_one_may_die_while_writing(cache_folder):
    build(5)
    [whole] = entries(cache_folder)
    # The limit starts once the compiler has run, and stops the process halfway through the entry.
    killed = python(f"""
        import resource
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, ({whole.stat().st_size - 1000}, resource.RLIM_INFINITY))
        build()
    """)
    assert killed.wait() == -signal.SIGXFSZ
    [part] = cache_folder.glob("kernels/*.part")
    os.utime(part, (time.time() - 7200,) * 2)
    assert [child.wait() for child in [python("build(); assert build().from_cache") for _ in range(3)]] == [0, 0, 0]
    assert [path.suffix for path in entries(cache_folder)] == [".kernel", ".kernel"]


def test_a_folder_that_is_full_or_cannot_be_made_costs_a_warning(cache_folder, monkeypatch):
    build(5)
    [whole] = entries(cache_folder)
    full = python(f"""
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, ({whole.stat().st_size - 1000}, resource.RLIM_INFINITY))
        with pytest.warns(RuntimeWarning, match="not cached: cannot write"):
            build()
    """)
    assert (full.wait(), entries(cache_folder)) == (0, [whole])
    monkeypatch.setenv("TEGULA_CACHE_DIR", str(whole / os.fsdecode(b"below a file \xff")))
    with pytest.warns(RuntimeWarning, match="not cached: cannot make the folder.*below a file"):
        build()


def test_it_is_private_whatever_its_name(cache_folder, monkeypatch):
    folder = cache_folder / 'it\'s a "café" $(x) {}' / "new"
    monkeypatch.setenv("TEGULA_CACHE_DIR", str(folder))
    assert [build().from_cache, build().from_cache] == [False, True]
    [path] = entries(folder)
    assert [stat.S_IMODE(each.stat().st_mode) for each in (folder, path.parent, path)] == [0o700, 0o700, 0o600]
    path.chmod(0o666)
    path.parent.chmod(0o777)
    assert not build().from_cache
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path.parent, path)] == [0o700, 0o600]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_another_users_code_is_not_loaded(cache_folder):
    build()
    [path] = entries(cache_folder)
    os.chown(path, 12345, -1)
    assert not build().from_cache
    os.chown(path.parent, 12345, -1)
    with pytest.warns(RuntimeWarning, match="belongs to another user"):
        assert not build().from_cache


def test_the_least_recently_used_entries_go_when_it_is_full(cache_folder, monkeypatch):
    build(2)
    limit = sum(path.stat().st_size for path in cache_folder.glob("kernels/*")) * 11 // 5
    monkeypatch.setenv("TEGULA_CACHE_BYTES", str(limit))
    (cache_folder / "kernels" / "notes.txt").touch()
    build(3)
    time.sleep(0.02)  # File times are coarse.
    assert [build(factor).from_cache for factor in (2, 4, 2, 3)] == [True, False, True, False]
    assert sum(path.stat().st_size for path in cache_folder.glob("kernels/*")) <= limit
    assert (cache_folder / "kernels" / "notes.txt").exists()


def test_it_can_be_turned_off_and_on(cache_folder):
    build()
    tegula.disable_cache()
    try:
        assert not build().from_cache
        build(3)
    finally:
        tegula.enable_cache()
    assert len(entries(cache_folder)) == 1
    assert build().from_cache
