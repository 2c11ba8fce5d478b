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


@pytest.fixture(scope="module")
def mock_driver(tmp_path_factory):
    """The folder of libcuda.so.1."""
    folder = tmp_path_factory.mktemp("driver")
    includes = [f"-I{HEADERS}", f"-I{MOCK.parents[3] / 'src'}"]
    library = ["-shared", "-fPIC", "-o", folder / "libcuda.so.1"]
    subprocess.run(["c++", "-std=c++20", *includes, *library, MOCK / "driver.cpp"], check=True)
    return str(folder)


@needs_toolkit
def test_scenarios_against_a_mock_driver(mock_driver):
    search_path = os.pathsep.join(filter(None, [mock_driver, os.environ.get("LD_LIBRARY_PATH")]))
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", MOCK / "scenarios.py"]
    run = subprocess.run(command, env=os.environ | {"LD_LIBRARY_PATH": search_path}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


# It refuses every program, and gives its own folder as the reason.
MOCK_NVRTC = """
#include <cstring>
extern "C" {
int nvrtcVersion(int* major, int* minor) { *major = MAJOR, *minor = 0; return 0; }
int nvrtcCreateProgram() { return 0; }
int nvrtcDestroyProgram() { return 0; }
int nvrtcCompileProgram() { return 1; }
int nvrtcGetProgramLogSize(void*, size_t* size) { *size = sizeof FOLDER; return 0; }
int nvrtcGetProgramLog(void*, char* log) { std::strcpy(log, FOLDER); return 0; }
}
"""
LOADER = Path("/lib64/ld-linux-x86-64.so.2")


@needs_toolkit
@pytest.mark.skipif(not LOADER.exists(), reason="it asks glibc's loader to overlook the system's NVRTC")
@pytest.mark.parametrize(
    "major, folder, variable",
    [
        (13, "nvidia/cu13/lib", "PYTHONPATH"),
        (12, "nvidia/cuda_nvrtc/lib", "PYTHONPATH"),
        (12, "lib64", "CUDA_HOME"),
        (13, "lib", "CUDA_PATH"),
    ],
)
def test_nvrtc_is_found_in_a_pip_package_or_a_toolkit(major, folder, variable, mock_driver, tmp_path):
    (tmp_path / folder).mkdir(parents=True)
    flags = [f"-DMAJOR={major}", f'-DFOLDER="{folder}"', "-o", tmp_path / folder / f"libnvrtc.so.{major}"]
    subprocess.run(["c++", "-shared", "-fPIC", *flags, "-xc++", "-"], input=MOCK_NVRTC, text=True, check=True)
    environment = {"PYTHONPATH": str(Path(tegula.__file__).parents[1]), "LD_LIBRARY_PATH": mock_driver}
    environment[variable] = os.pathsep.join(filter(None, [str(tmp_path), environment.get(variable)]))
    environment |= {"MOCK_CUDA_VERSION": f"{major}000", "TEGULA_CACHE_DIR": os.environ["TEGULA_CACHE_DIR"]}
    environment |= {name: os.environ[name] for name in ("LD_PRELOAD", "ASAN_OPTIONS") if name in os.environ}
    script = MOCK.parents[3] / "examples/cpp_exported/export.py"
    command = [LOADER, "--inhibit-cache", sys.executable, script, tmp_path / "unwritten"]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.stderr.endswith(f"NVRTC could not compile `softmax` for sm_90a:\n{folder}\n")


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
