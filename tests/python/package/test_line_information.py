"""The table of lines in a CUDA binary, which profilers and compute-sanitizer read."""

import os
import re
import runpy

import numpy as np
import pytest

import tegula
from tegula import _core

PROGRAM = """\
import tegula.language as T
@T.prim_func
def main(A: T.Tensor((1024,), "float32"), B: T.Tensor((1024,), "float32")):
    with T.Kernel(1, threads=32):
        for i in T.Parallel(1024):
            x = T.sqrt(A[i])
            B[i] = x
"""


@pytest.fixture(autouse=True)
def nvrtc():
    try:
        _core.nvrtc_name()
    except tegula.UnsupportedError:
        pytest.skip("there is no NVRTC")


def traced(path):
    path.parent.mkdir(exist_ok=True)
    path.write_text(PROGRAM)
    return runpy.run_path(str(path))["main"]


@pytest.mark.parametrize(
    ("variable", "options"),
    [("1", {}), ("", {"pass_configs": {"tl.emit_line_directives": True}}), ("1", {"compile_flags": "-lineinfo"})],
)
def test_instructions_name_the_python_line(variable, options, tmp_path, monkeypatch):
    monkeypatch.setenv("TEGULA_LINE_INFO", variable)
    lowered = tegula.lower(traced(path := tmp_path / "kernel.py"), "cuda:sm_90a", **options)
    ptx = lowered._get_ptx()
    number = re.search(rf'\.file\s+(\d+) "{re.escape(str(path))}"', ptx)[1]
    lines = re.findall(rf"(?:\.loc|inlined_at)\s+{number} (\d+)", ptx[: ptx.index("sqrt.")])
    assert lines[-1] == "6" and set(re.findall(rf"\.loc\s+{number} (\d+)", ptx)) <= {"4", "5", "6", "7"}


def test_a_path_stays_text(tmp_path):
    path = tmp_path / 'a "b" \\c\n#error ?? é' / "kernel.py"
    lowered = tegula.lower(traced(path), "cuda:sm_90a", compile_flags="--generate-line-info")
    cubin, _ = _core.assemble(lowered._lowered, lowered.compile_flags, None)
    assert b".debug_line" in cubin and os.fsencode(tmp_path / "a _b_ _c_#error ?? ") in cubin


def test_a_cached_binary_is_not_reused_for_another_file(tmp_path, monkeypatch):
    assert "#line" not in tegula.lower(traced(tmp_path / "kernel.py"), "cuda:sm_90a").kernel_source
    monkeypatch.setenv("TEGULA_LINE_INFO", "1")
    for folder in ("first", "second"):
        kernel = tegula.compile(traced(tmp_path / folder / "kernel.py"), -1, "cuda:sm_90a", simulate=True)
        kernel.save(tmp_path / "saved")
        assert os.fsencode(tmp_path / folder) + b"\0" in (tmp_path / "saved").read_bytes()
    np.testing.assert_array_equal(kernel(np.full(1024, 4, "float32")), 2)
