"""Runs Python with tests/python/runtime/mock_hip as its ROCm."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tegula import _core

MOCK = Path(__file__).parents[1] / "runtime" / "mock_hip"
needs_no_gpu = pytest.mark.skipif(
    sys.platform != "linux" or _core.gpu_present() or _core.hip_count() > 0, reason="a real GPU would be chosen"
)


def build_rocm(folder):
    (folder / "lib").mkdir(parents=True)
    library = folder / "lib" / "libamdhip64.so.6"
    subprocess.run(["c++", "-std=c++20", "-shared", "-fPIC", "-o", library, MOCK / "runtime.cpp"], check=True)
    (folder / "lib" / "libhiprtc.so.6").symlink_to(library)
    return folder


def run_python(rocm, *arguments, **variables):
    environment = os.environ | {"ROCM_PATH": str(rocm)} | variables
    run = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout + run.stderr


def run_scenarios(rocm, chosen):
    run_python(rocm, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", MOCK / "scenarios.py", "-k", chosen)
