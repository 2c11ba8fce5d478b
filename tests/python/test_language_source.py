"""Source as people save it."""

import linecache
import runpy
import textwrap

import pytest

import tegula
import tegula.language as T

KERNEL = '''
import functools
import tegula.language as T

def logged(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        return function(*arguments)
    return wrapper

class Library:
    @T.macro
    def twice(self, value):
        return value * 2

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
        KERNEL.encode("utf-8-sig"),
        KERNEL.replace("    ", "\t").encode(),
        ("# coding: latin-1" + KERNEL).encode("latin-1"),
        ("from __future__ import annotations" + KERNEL).encode(),
    ],
    ids=["crlf", "bom", "tabs", "latin-1", "postponed annotations"],
)
def test_the_way_a_file_is_saved_does_not_matter(data, tmp_path_factory):
    plain = traced(tmp_path_factory.mktemp("plain"), KERNEL.encode())
    assert "maß" in plain and "float16" in plain
    assert traced(tmp_path_factory.mktemp("saved"), data) == plain


def test_an_edited_file_is_read_again(tmp_path):
    assert traced(tmp_path, KERNEL.encode()) != traced(tmp_path, KERNEL.replace("* 2", "* 123").encode())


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
