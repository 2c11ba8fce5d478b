"""PyTorch's tensors on a mock of ROCm."""

import pytest

from support.mock_rocm import build_rocm, needs_no_gpu, run_scenarios

pytest.importorskip("torch")


@needs_no_gpu
def test_scenarios_with_pytorch(tmp_path):
    run_scenarios(build_rocm(tmp_path), "pytorch")
