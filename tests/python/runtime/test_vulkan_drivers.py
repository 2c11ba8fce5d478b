"""Vulkan drivers of other kinds, made from the one that is present."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.devices import needs_vulkan
from tegula import _core

pytestmark = [needs_vulkan, pytest.mark.skipif(sys.platform != "linux", reason="it finds libraries in /proc")]

BYTE_PRODUCTS = """
import numpy as np, tegula, tegula.language as T

@T.prim_func
def main(A: T.Tensor((32, 32), "int8"), B: T.Tensor((32, 32), "int8"), C: T.Tensor((2, 32, 32), "int32")):
    with T.Kernel(1, threads=32):
        sums = T.alloc_fragment((32, 32), "int32")
        for index, transposed in enumerate([False, True]):
            T.gemm(A, B, sums, transposed, transposed, clear_accum=True)
            T.copy(sums, C[index, :, :])

kernel = tegula.compile(main, out_idx=-1, target="vulkan+khr")
assert "m8n8k32" in str(kernel.report)
a, b = np.random.default_rng(0).integers(-9, 10, (2, 32, 32)).astype("int32")
np.testing.assert_array_equal(kernel(a.astype("int8"), b.astype("int8")), [a @ b, a.T @ b.T])
"""


def loaded(pattern):
    found = re.search(rf"/.*/{pattern}.*", Path("/proc/self/maps").read_text())
    return found[0] if found else pytest.skip("it needs lavapipe")


def run_script(folder, script, **environment):
    (folder / "script.py").write_text(script)
    command = [sys.executable, folder / "script.py"]
    return subprocess.run(command, env=os.environ | environment, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_a_portability_driver_is_found(tmp_path):
    driver = {"library_path": loaded("libvulkan_lvp"), "api_version": "1.3.0", "is_portability_driver": True}
    manifest = tmp_path / "driver.json"
    manifest.write_text(json.dumps({"file_format_version": "1.0.1", "ICD": driver}))
    script = "from tegula import _core; print(_core.device_name('vulkan', False, None))"
    assert "llvmpipe" in run_script(tmp_path, script, VK_DRIVER_FILES=str(manifest))


def test_matrices_whose_rows_are_shorter_than_their_depth_are_loaded_where_they_lie(tmp_path):
    if "llvmpipe" not in _core.device_name("vulkan", False, None):
        pytest.skip("only lavapipe runs a shape that it does not list")
    source = Path(__file__).with_name("mock_vulkan") / "loader.cpp"
    subprocess.run(["c++", "-shared", "-fPIC", "-o", tmp_path / "libvulkan.so.1", source], check=True)
    places = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])])
    run_script(
        tmp_path, BYTE_PRODUCTS, LD_LIBRARY_PATH=places, REAL_LOADER=loaded(r"libvulkan\.so\.1"), BYTE_DEPTH="32"
    )
