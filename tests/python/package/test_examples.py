"""Every example checks its own result; here each runs wherever a kernel can."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = sorted((Path(__file__).parents[3] / "examples").glob("*.py"))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_example_passes_its_check(example, compile_for, monkeypatch, capsys):
    simulated = compile_for.keywords.get("simulate", False)
    if example.stem == "gemm" and simulated:
        pytest.skip("it times a problem too large to simulate; test_hopper.py simulates the same program")
    monkeypatch.setenv("TEGULA_TARGET", compile_for.keywords["target"])
    monkeypatch.setenv("TEGULA_SIMULATE", str(int(simulated)))
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out
