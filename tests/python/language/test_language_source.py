"""Source as people save it."""

import ctypes
import importlib.util
import linecache
import os
import runpy
import textwrap
import time
import zipfile
import zipimport

import numpy as np
import pytest

import tegula
import tegula.language as T
from support.devices import on_host
from tegula import _core, _debug

KERNEL = '''
import functools
import tegula.language as T

def logged(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        return function(*arguments)
    return wrapper

class Base:
    def one(self):
        return 1

class Library(Base):
    __factor = 2

    @T.macro
    def twice(self, value):
        return value * 2 if self.__factor * super().one() == 2 else None

    def build(self, size, dtype):
        if size:
            @T.prim_func
            @logged
            def main(
                X: "T.Tensor((size,), dtype)", maß: T.float32, on: bool
            ):
                """Text that is
not indented."""
                with T.Kernel(1):
# neither is this
                    for î in T.Parallel(X.shape[0]):
                        X[î] = self.twice(maß) * on
        return main

main = Library().build(8, "float16")
'''


def traced(folder, data):
    path = folder / "a kernel é.py"
    path.write_bytes(data)
    return str(runpy.run_path(str(path))["main"])


@pytest.mark.parametrize(
    "data",
    [
        KERNEL.replace("\n", "\r\n").encode(),
        KERNEL.replace("\n", "\r").encode(),
        KERNEL.replace("import functools", "import functools  # \u2028 \x0c \x85").rstrip().encode(),
        KERNEL.encode("utf-8-sig"),
        KERNEL.replace("    ", "\t").encode(),
        ("# coding: latin-1" + KERNEL).encode("latin-1"),
        ("from __future__ import annotations" + KERNEL).encode(),
    ],
    ids=["crlf", "cr", "other line breaks", "bom", "tabs", "latin-1", "postponed annotations"],
)
def test_the_way_a_file_is_saved_does_not_matter(data, tmp_path_factory):
    plain = traced(tmp_path_factory.mktemp("plain"), KERNEL.encode())
    assert "maß" in plain and "float16" in plain
    assert traced(tmp_path_factory.mktemp("saved"), data) == plain


def test_an_edited_file_is_read_again(tmp_path):
    assert traced(tmp_path, KERNEL.encode()) != traced(tmp_path, KERNEL.replace("* 2", "* 123").encode())


FACTORY = """
import tegula.language as T

def make(size):
    @T.prim_func
    def main(X: T.Tensor(size)):
        with T.Kernel(1):
            X[0] = X[1] + 11
    return main
"""


@pytest.mark.parametrize("edit", [("+ 11", "* 11"), ("11", "11.0"), ("import", "\n\nimport"), ("def main", "de")])
def test_a_running_program_never_traces_an_edit_that_it_has_not_imported(edit, tmp_path):
    def imported(name):
        (tmp_path / name).write_text(FACTORY)
        return runpy.run_path(str(tmp_path / name))["make"]

    used, unused = imported("used.py"), imported("unused.py")
    before = str(used(4))
    for path in tmp_path.iterdir():
        path.write_text(FACTORY.replace(*edit))
        os.utime(path, (time.time() + 5,) * 2)
    assert str(used(4)) == before
    with pytest.raises(tegula.Error, match=r"unused\.py:5: the file of `main` has been edited since it was imported"):
        unused(4)
    (tmp_path / "used.py").unlink()
    assert str(used(4)) == before


def test_a_module_in_a_zip_file_has_source(tmp_path):
    with zipfile.ZipFile(tmp_path / "kernels.zip", "w") as archive:
        archive.writestr("zipped.py", KERNEL.replace("\n", "\r\n"))
    spec = zipimport.zipimporter(str(tmp_path / "kernels.zip")).find_spec("zipped")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    assert str(module.main) == traced(tmp_path, KERNEL.encode())


def test_a_notebook_cell_has_source_and_exec_has_none(monkeypatch):
    with pytest.raises(tegula.Error, match="no source for `twice`"):
        exec(compile(KERNEL, "<string>", "exec"), {})
    monkeypatch.setitem(linecache.cache, "<cell 1>", (len(KERNEL), None, KERNEL.splitlines(True), "<cell 1>"))
    names = {}
    exec(compile(KERNEL, "<cell 1>", "exec"), names)
    assert isinstance(names["main"], T.PrimFunc)


def test_postponed_annotations_see_the_enclosing_function(tmp_path):
    source = """
        from __future__ import annotations
        import tegula
        import tegula.language as T

        def build(rows):
            @tegula.jit
            def eager(A, B: T.Tensor((rows, width)), width: int, on: bool = True):
                A: T.Tensor((rows,), "int8")
                with T.Kernel(1):
                    if on:
                        T.clear(B)
            return eager

        main = build(37).get_tir(width=41)
    """
    assert "37, 41" in traced(tmp_path, textwrap.dedent(source).encode())


def test_deep_nests_are_traced(tmp_path):
    lines = ["import tegula.language as T", "@T.prim_func", "def main(X: T.Tensor(64)):", " with T.Kernel(1):"]
    lines += [f"{' ' * (depth + 2)}if X[{depth}] > 0:" for depth in range(60)]
    assert traced(tmp_path, "\n".join([*lines, " " * 62 + "X[0] = 0"]).encode()).count("X[") == 61


NAMES = """
    int float register new this template operator union namespace auto signed NULL EOF errno assert_ printf main
    threadIdx blockIdx warpSize dim3 float4 half half2 kernel thread device constant fragment metal simdgroup_matrix
    threadgroup min max exp fma abs select uint size_t tg std block warp lane slot words first last scratch
    __device__ _Pragma _ x_ x__ größe 変数 größé
""".split()
TEXT = '100%s %n %d "é" \\ ??/ */ \\\n)embedded" {} \t \0 \udcff end'


@pytest.mark.parametrize(
    "options",
    [
        {"target": "cpu"},
        {"target": "cuda:sm_90a", "simulate": True},
        {"target": "metal", "simulate": True},
        {"target": "cuda"},
    ],
    ids=["cpu", "simulated cuda", "simulated metal", "cuda"],
)
def test_names_that_other_languages_reserve_stay_text(options, tmp_path):
    scalars, variables = NAMES[::4], NAMES
    lines = ["import tegula.language as T", "@T.prim_func"]
    lines += [
        f"def switch(void: T.Tensor({len(NAMES)}, 'float32'), {', '.join(f'{name}: T.int32' for name in scalars)}):"
    ]
    lines += [" with T.Kernel(1, threads=32) as goto:", "  do = T.alloc_shared(32, 'float32')"]
    lines += ["  for case in T.Parallel(32):", f"   do[case] = goto + {' + '.join(scalars)}"]
    for index, name in enumerate(variables):
        lines += [f"  {name} = T.alloc_var('float32', do[{index % 32}] + {index})"]
    for index, name in enumerate(variables):
        lines += [f"  void[{index}] = T.max(T.abs({name}), T.exp(do[0] * 0))"]
    path = tmp_path / 'a "kernel" */ é.py'.replace("/", "\\")
    path.write_text("\n".join(lines), encoding="utf-8")
    program = runpy.run_path(str(path))["switch"]
    if options["target"] == "cuda" and not _core.gpu_present():
        try:
            assert _debug.assemble(tegula.lower(program, "cuda")).cubin
        except tegula.UnsupportedError as error:
            pytest.skip(str(error))
        return
    out = tegula.compile(program, out_idx=0, **options)(*[1] * len(scalars))
    np.testing.assert_array_equal(on_host(out), np.arange(len(NAMES)) + len(scalars))


def test_any_text_is_printed_as_it_is(compile_for, capfd):
    @T.prim_func
    def say(X: T.Tensor(1, "int32")):
        with T.Kernel(1, threads=1):
            T.print(X[0], msg=TEXT)

    compile_for(say)(np.array([41], "int32"))
    ctypes.CDLL(None).fflush(None)
    printed = capfd.readouterr().out
    assert TEXT.replace("\0", "\\0").replace("\udcff", "\\udcff") in printed and "41" in printed
