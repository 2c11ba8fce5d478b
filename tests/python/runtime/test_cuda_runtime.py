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


@needs_toolkit
def test_auto_says_once_why_it_passes_over_an_old_gpu(mock_driver):
    code = "import tegula, scenarios; print([tegula.compile(scenarios.copy_program()).target for _ in range(2)])"
    settings = os.environ | {"LD_LIBRARY_PATH": mock_driver, "MOCK_CUDA_CAPABILITY": "70"}
    run = subprocess.run([sys.executable, "-c", code], env=settings, cwd=MOCK, capture_output=True, text=True)
    assert run.returncode == 0 and "cuda" not in run.stdout, run.stderr
    assert run.stderr.count("not cuda, as cuda:0 is an sm_70 device") == 1


@needs_toolkit
@pytest.mark.parametrize(
    "capability, own, other", [(75, "sm_75", "cuda:sm_90a+standin"), (121, "sm_121a", "cuda:sm_120")]
)
def test_auto_takes_turing_and_blackwell_which_also_run_borrowed_schedules(mock_driver, capability, own, other):
    code = f"""if True:
        import tegula, scenarios
        for target in ("auto", "{other}"):
            kernel = tegula.compile(scenarios.copy_program(), target=target)
            kernel(*scenarios.vectors(), 1.0)
            print(kernel.target, "for '{own}'" in kernel.report.compiler_log)"""
    settings = os.environ | {"LD_LIBRARY_PATH": mock_driver, "MOCK_CUDA_CAPABILITY": str(capability)}
    run = subprocess.run([sys.executable, "-c", code], env=settings, cwd=MOCK, capture_output=True, text=True)
    assert run.stdout.split() == [f"cuda:{own}", "True", other, "True"], run.stderr


# It refuses every program, and gives its own folder as the reason.
MOCK_NVRTC = """
#include <cstring>
extern "C" {
int nvrtcVersion(int* major, int* minor) { *major = MAJOR, *minor = MINOR; return 0; }
int nvrtcCreateProgram() { return 0; }
int nvrtcDestroyProgram() { return 0; }
int nvrtcCompileProgram() { return 1; }
int nvrtcGetProgramLogSize(void*, size_t* size) { *size = sizeof FOLDER; return 0; }
int nvrtcGetProgramLog(void*, char* log) { std::strcpy(log, FOLDER); return 0; }
}
"""
LOADER = Path("/lib64/ld-linux-x86-64.so.2")
needs_loader = pytest.mark.skipif(not LOADER.exists(), reason="it asks glibc's loader to overlook the system's NVRTC")


def make_nvrtc(root, folder, major, minor=0):
    (root / folder).mkdir(parents=True)
    flags = [
        f"-DMAJOR={major}",
        f"-DMINOR={minor}",
        f'-DFOLDER="{folder}"',
        "-o",
        root / folder / f"libnvrtc.so.{major}",
    ]
    subprocess.run(["c++", "-shared", "-fPIC", *flags, "-xc++", "-"], input=MOCK_NVRTC, text=True, check=True)


@needs_toolkit
@needs_loader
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
    make_nvrtc(tmp_path, folder, major)
    environment = {"PYTHONPATH": str(Path(tegula.__file__).parents[1]), "LD_LIBRARY_PATH": mock_driver}
    environment[variable] = os.pathsep.join(filter(None, [str(tmp_path), environment.get(variable)]))
    environment |= {"MOCK_CUDA_VERSION": f"{major}000", "TEGULA_CACHE_DIR": os.environ["TEGULA_CACHE_DIR"]}
    environment |= {name: os.environ[name] for name in ("LD_PRELOAD", "ASAN_OPTIONS") if name in os.environ}
    script = MOCK.parents[3] / "examples/cpp_exported/export.py"
    command = [LOADER, "--inhibit-cache", sys.executable, script, tmp_path / "unwritten"]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.stderr.endswith(f"NVRTC could not compile `softmax` for sm_90a:\n{folder}\n")


CHOICES = """
import sys, tegula, tegula.language as T
from tegula import _core, _debug

def product(dtype):
    @T.prim_func
    def main(A: T.Tensor((16, 32), dtype), C: T.Tensor((16, 16), "float32")):
        with T.Kernel(1, threads=32):
            sums = T.alloc_fragment((16, 16), "float32")
            T.gemm(A, A, sums, transpose_B=True, clear_accum=True)
            T.copy(sums, C)
    return main

_core.set_package_folders(sys.argv[2:])
for case in sys.argv[1].split():
    architecture, dtype = case.split(":")
    try:
        _debug.assemble(tegula.lower(product(dtype), "cuda:" + architecture), cuda_version=12)
    except tegula.Error as error:
        print(repr(str(error)))
"""


@needs_loader
@pytest.mark.skipif(Path("/usr/local/cuda/lib64/libnvrtc.so.12").exists(), reason="the toolkit's NVRTC would be chosen")
def test_the_first_nvrtc_that_knows_the_gpu_and_the_instruction_is_chosen(tmp_path):
    make_nvrtc(tmp_path, "lib64", 12, 1)
    make_nvrtc(tmp_path, "nvidia/cuda_nvrtc/lib", 12, 8)
    expected = {
        "sm_89:float16": "lib64",
        "sm_89:float8_e4m3": "nvidia/cuda_nvrtc/lib",
        "sm_90:float8_e4m3": "lib64",
        "sm_120:float16": "nvidia/cuda_nvrtc/lib",
        "sm_110:float16": "sm_110 needs NVRTC 13.0 or later, but the newest that was found is 12.",
    }
    (tmp_path / "choices.py").write_text(CHOICES)
    environment = {"PYTHONPATH": str(Path(tegula.__file__).parents[1]), "CUDA_HOME": str(tmp_path)}
    environment |= {name: os.environ[name] for name in ("LD_PRELOAD", "ASAN_OPTIONS") if name in os.environ}
    command = [LOADER, "--inhibit-cache", sys.executable, tmp_path / "choices.py", " ".join(expected), tmp_path]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    for said, wanted in zip(run.stdout.splitlines(), expected.values(), strict=True):
        assert wanted in said


@needs_toolkit
def test_a_bulk_load_for_sm_120_is_an_instruction_and_not_a_call():
    @T.prim_func
    def main(A: T.Tensor((256, 64), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1):
            tile = T.alloc_shared((64, 64), "float16")
            sums = T.alloc_fragment((64, 64), "float32")
            T.clear(sums)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(A[k * 64, 0], tile)
                T.gemm(tile, tile, sums)
            T.copy(sums, C)

    lowered = tegula.lower(main, "cuda:sm_120")
    assert "tg::bulk_load" in lowered.kernel_source
    assert b"syscall" not in _debug.assemble(lowered)[0]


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
