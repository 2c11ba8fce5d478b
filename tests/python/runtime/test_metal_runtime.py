"""The Metal runtime against a mock of the Objective-C runtime, and the way through PyTorch against a mock of that."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

import tegula
import tegula.language as T
from tegula.interop import _mps

MOCK = Path(__file__).with_name("mock_metal")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("metal") / "libmock.so"
    subprocess.run(["c++", "-shared", "-fPIC", "-o", path, MOCK / "runtime.cpp"], check=True)
    return path


@pytest.mark.parametrize(
    "name",
    "calls m5 m4 old_system other_layout wrong_product intel guest old_guest intel_guest".split()
    + "exported_m5 exported_other_layout stored_m5 stored_m4".split(),
)
def test_scenario_on_a_mock_mac(name, library):
    environment = os.environ | {"TEGULA_METAL_LIBRARY": str(library), "CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run([sys.executable, MOCK / "scenarios.py", name], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


N = T.dynamic("N")


@T.prim_func
def shift(Y: T.Tensor((N,), "float16"), X: T.Tensor((N,), "float16"), amount: T.float32):
    with T.Kernel(T.ceildiv(N, 256), threads=32) as block:
        for i in T.Parallel(256):
            Y[block * 256 + i] = X[block * 256 + i] + amount


@pytest.mark.skipif(sys.platform == "darwin", reason="a Mac has Metal")
def test_without_a_mac_the_error_names_a_way_out():
    with pytest.raises(tegula.UnsupportedError, match=r"(?s)no Metal device: it needs macOS.*simulate=True"):
        tegula.compile(shift, target="metal")


class Tensor:
    """What the launcher asks of an MPS tensor of float16."""

    device, dtype = SimpleNamespace(type="mps"), "torch.float16"

    def __init__(self, shape, strides=(1,), offset=0, storage=None, **_):
        self.shape, storage = shape, storage or self
        self.stride, self.storage_offset, self.element_size = lambda: strides, lambda: offset, lambda: 2
        self.untyped_storage = lambda: SimpleNamespace(data_ptr=lambda: id(storage))
        self.is_neg = lambda: False


def use_pytorch(monkeypatch, **mps):
    torch = SimpleNamespace(Tensor=Tensor, empty_strided=Tensor, float16=0, mps=SimpleNamespace(**mps))
    torch.__version__, torch.is_grad_enabled = "2.5.0", lambda: False
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setattr(tegula.interop, "_torch", Mock(), raising=False)  # It watches the real autograd.


def test_mps_tensors_are_checked_and_go_through_compile_shader(monkeypatch):
    sources, calls = [], []

    def compile_shader(source):
        sources.append(source)
        return SimpleNamespace(shift_kernel=lambda *values, **sizes: calls.append((values, sizes)))

    use_pytorch(monkeypatch, compile_shader=compile_shader)
    kernel = tegula.compile(shift, out_idx=0, target="metal", simulate=True)
    launch = _mps.Launcher(kernel._kernel)

    x = Tensor((1024,))
    results = [launch(x, -2.0), launch(x, -2.0)]
    assert results[0].shape == (1024,) and sources == [kernel.get_kernel_source()]
    assert calls[0] == ((results[0], x, int(np.float32(-2).view("uint32")), 1024), {"threads": 128, "group_size": 32})
    launch(Tensor((1024,), offset=1), 0)
    assert "bytes16*" in sources[0] and "bytes16*" not in sources[1]
    with pytest.raises(tegula.Error, match="`X`"):
        launch(Tensor((1024,), strides=(2,)), 0)
    np.testing.assert_array_equal(launch(np.ones(3, "float16"), 2), [3, 3, 3])


@T.prim_func
def square(A: T.Tensor((32, 32), "float16"), C: T.Tensor((32, 32), "float16")):
    with T.Kernel(1, threads=32):
        T.gemm(A, A, C, clear_accum=True)


def test_a_pytorch_that_cannot_compile_metal_4_gets_the_simdgroup_path(monkeypatch):
    sources, calls = [], []

    def compile_shader(source):
        sources.append(source)
        if "matmul2d" in source:
            raise SyntaxError("program_source:9: use of undeclared identifier 'mpp'")
        return SimpleNamespace(square_kernel=lambda *values, **_: calls.append(values))

    use_pytorch(monkeypatch, compile_shader=compile_shader)
    newer, older = (tegula.compile(square, out_idx=1, target=name, simulate=True) for name in ("metal4", "metal"))
    launch, a = _mps.Launcher(newer._kernel, lambda: older._kernel), Tensor((32, 32), (32, 1))
    with pytest.warns(RuntimeWarning, match=r"PyTorch 2\.5\.0 cannot compile Metal 4, so square\(\) uses `metal`"):
        results = [launch(a), launch(a)]
    assert sources == [newer.get_kernel_source(), older.get_kernel_source()] and calls == [(a, c) for c in results]

    with pytest.raises(tegula.Error, match=r"(?s)PyTorch 2\.5\.0 could not compile `square`:.*undeclared identifier"):
        _mps.Launcher(newer._kernel)(a)
    use_pytorch(monkeypatch)
    with pytest.raises(tegula.UnsupportedError, match=r"PyTorch 2\.5\.0 has no torch\.mps\.compile_shader"):
        launch(a)
