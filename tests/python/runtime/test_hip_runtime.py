"""The HIP runtime, against a mock of ROCm; and AMD's own headers and hiprtc, where ROCM_PATH or /opt/rocm has them."""

import os
import shutil
import subprocess
from contextlib import nullcontext
from pathlib import Path

import pytest

import tegula
import tegula.language as T
from support.mock_gpus import copy_program
from support.mock_rocm import MOCK, build_rocm, needs_no_gpu, run_python, run_scenarios
from tegula import _debug

ROCM = Path(os.environ.get("ROCM_PATH", "/opt/rocm"))
PREDATES_GFX950 = any(ROCM.glob("lib/libhiprtc.so.6.[0-3].*"))
AUTO = """
import tegula
from support.mock_gpus import copy_program
print(tegula.compile(copy_program()).target)
try:
    tegula.compile(copy_program(), target="hip")
except tegula.UnsupportedError as error:
    print(error)
"""

pytestmark = needs_no_gpu


@pytest.fixture(scope="module")
def rocm(tmp_path_factory):
    return build_rocm(tmp_path_factory.mktemp("rocm"))


def test_scenarios_against_the_mock(rocm):
    run_scenarios(rocm, "not pytorch")


@pytest.mark.parametrize(
    ("variables", "reason", "warns"),
    [
        ({"MOCK_HIP_START": "100"}, "no HIP device can be used: AMD's HIP did not start", False),
        ({"MOCK_HIP_START": "35"}, "AMD's HIP did not start: the mock refused", True),
        ({"MOCK_HIP_ARCHITECTURE": "gfx1036"}, "hip:0 is a gfx1036 device (Mock Instinct)", True),
    ],
)
def test_auto_passes_over_a_hip_that_cannot_be_used(rocm, variables, reason, warns):
    said = run_python(rocm, "-c", AUTO, **variables)
    assert not said.startswith("hip") and reason in said
    assert ("not hip, as" in said) == warns


def test_pytorchs_own_copy_of_hip_is_preferred_before_it_is_imported(rocm, tmp_path):
    (tmp_path / "torch" / "lib").mkdir(parents=True)
    for name in ("libamdhip64.so", "libhiprtc.so"):
        shutil.copy(rocm / "lib" / "libamdhip64.so.6", tmp_path / "torch" / "lib" / name)
    path = os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])
    said = run_python(rocm, "-m", "tegula", "devices", PYTHONPATH=path)
    assert f"{tmp_path}/torch/lib/libhiprtc.so" in said and "hip:1         hip:gfx1201 on Mock Radeon" in said


@pytest.mark.skipif(not (ROCM / "include/hip/hip_runtime_api.h").exists(), reason="ROCm's headers are not installed")
def test_the_mock_and_the_declarations_agree_with_amds_header():
    includes = [f"-I{ROCM / 'include'}", f"-I{MOCK.parents[3] / 'src'}"]
    subprocess.run(["c++", "-std=c++20", "-fsyntax-only", *includes, MOCK / "against_headers.cpp"], check=True)


@pytest.mark.skipif(not any(ROCM.glob("lib/libhiprtc.so*")), reason="hiprtc is not installed")
def test_hiprtc_needs_no_gpu_and_its_code_object_gives_each_launch_its_registers():
    @T.prim_func
    def light_and_heavy(A: T.Tensor((1024, 160), "float32")):
        with T.Kernel(1, threads=64):
            A[0, 0] = 1
        with T.Kernel(1, threads=1024):
            row, t = T.alloc_local((160,), "float32"), T.get_thread_binding()
            for i in T.unroll(160):
                row[i] = A[t, i]
            T.sync_threads()
            for i in T.unroll(160):
                A[1023 - t, i] = row[i]

    code, report = _debug.assemble(tegula.lower(light_and_heavy, "hip:gfx942"))
    light, heavy = report.launches
    assert code.startswith(b"\x7fELF")
    assert 0 < light.registers < 16 and light.spilled_bytes == 0
    assert heavy.registers == 128 and heavy.spilled_bytes > 0
    with (
        pytest.raises(tegula.UnsupportedError, match="too old to compile for gfx950")
        if PREDATES_GFX950
        else nullcontext()
    ):
        _debug.assemble(tegula.lower(copy_program(), "hip:gfx950"))


@pytest.mark.skipif(ROCM.exists(), reason="ROCm is installed")
def test_without_rocm_the_errors_say_what_is_missing(tmp_path):
    with pytest.raises(tegula.UnsupportedError, match=r"(?s)no HIP device.*libamdhip64.so.*simulate=True"):
        tegula.compile(copy_program(), target="hip")
    with pytest.raises(tegula.UnsupportedError, match=r"(?s)needs hiprtc.*ROCM_PATH"):
        _debug.assemble(tegula.lower(copy_program(), "hip:gfx942"))
