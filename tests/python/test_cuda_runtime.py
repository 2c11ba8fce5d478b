"""The CUDA runtime, against a mock driver; and NVRTC, which needs no driver."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import tegula
import tegula.language as T
from tegula import _core, _debug

MOCK = Path(__file__).with_name("mock_cuda")
HEADERS = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")
needs_toolkit = pytest.mark.skipif(not (HEADERS / "cuda.h").exists(), reason="the CUDA toolkit is not installed")


@T.prim_func
def two_launches(A: T.Tensor((512,), "float32"), Index: T.Tensor((512,), "int32")):
    with T.Kernel(1, threads=64):
        for i in T.Parallel(512):
            Index[i] = i
    with T.Kernel(1, threads=32):
        values = T.alloc_fragment((512,), "float32")
        T.copy(A, values)
        for i in T.Parallel(512):
            values[i] = T.exp(values[i]) / T.sqrt(values[i])
        T.copy(values, A)


@needs_toolkit
def test_scenarios_against_a_mock_driver(tmp_path):
    includes = [f"-I{HEADERS}", f"-I{MOCK.parents[2] / 'src'}"]
    library = ["-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(["c++", "-std=c++20", *includes, *library, MOCK / "driver.cpp"], check=True)
    search_path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")]))
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", MOCK / "scenarios.py"]
    run = subprocess.run(command, env=os.environ | {"LD_LIBRARY_PATH": search_path}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


@needs_toolkit
def test_nvrtc_needs_no_gpu_and_its_log_gives_each_launch_its_registers():
    cubin, report = _debug.assemble(tegula.lower(two_launches, "cuda:sm_80"), ["-O3", "--use_fast_math"])
    assert cubin.startswith(b"\x7fELF")
    assert [(launch.threads, launch.spilled_bytes) for launch in report.launches] == [(64, 0), (32, 0)]
    for launch in report.launches:
        assert f"Used {launch.registers} registers" in report.compiler_log
    assert f"{report.registers} registers, 0 bytes spilled" in str(report)


@needs_toolkit
def test_a_flag_that_nvrtc_refuses_is_named():
    with pytest.raises(tegula.Error, match=r"(?s)NVRTC could not compile `two_launches`.*--no-such-flag"):
        _debug.assemble(tegula.lower(two_launches, "cuda"), ["--no-such-flag"])


@pytest.mark.skipif(_core.gpu_present(), reason="this machine has a GPU")
def test_without_a_gpu_the_error_names_the_driver_and_a_way_out():
    with pytest.raises(tegula.UnsupportedError, match=r"(?s)no CUDA device.*NVIDIA's driver.*simulate=True"):
        tegula.compile(two_launches, target="cuda")
