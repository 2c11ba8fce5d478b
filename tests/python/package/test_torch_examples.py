"""The examples that need PyTorch."""

import os
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
EXAMPLES = Path(__file__).parents[3] / "examples" / "pytorch"


def test_a_pretrained_model_keeps_its_logits_and_its_text(monkeypatch, capsys):
    pytest.importorskip("transformers", reason="transformers is not installed")
    monkeypatch.setattr(sys, "argv", ["language_model.py", "--device", "cpu", "--tokens", "6"])
    runpy.run_path(str(EXAMPLES / "language_model.py"), run_name="__main__")
    assert "The tokens are the same as PyTorch's." in capsys.readouterr().out


def test_the_manuals_operator_works(tmp_path, monkeypatch):
    script = tmp_path / "manual.py"
    script.write_text((EXAMPLES.parents[1] / "docs" / "pytorch.md").read_text().split("```python")[1].split("```")[0])
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))  # It needs no C++ compile.
    assert runpy.run_path(str(script))["x"].grad is not None


def test_two_ranks_compute_one_mlp_and_compile_each_kernel_once(tmp_path):
    script = tmp_path / "logged.py"
    script.write_text(
        "import runpy, sys, tegula\ntegula.set_log_level('DEBUG')\nrunpy.run_path(sys.argv[1], run_name='__main__')\n"
    )
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "CUDA_VISIBLE_DEVICES": ""}
    command = [*launcher, *meeting, script, EXAMPLES / "tensor_parallel.py"]
    done = subprocess.run(command, env=os.environ | loopback, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("of 2, on cpu, matches the whole MLP.") == 2
    assert (done.stderr.count("Compiled <"), done.stderr.count("Loaded from the cache")) == (2, 2)
