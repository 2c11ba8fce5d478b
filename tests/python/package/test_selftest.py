"""`tegula selftest`."""

import re

import pytest

import tegula
from tegula.cli import _checks, _selftest
from tegula.cli._selftest import selftest
from tegula.jit import _callbacks

TARGETS = ["cuda:sm_90a", "cuda:sm_80+wmma", "metal4", "cuda:sm_100a+tcgen05", "hip:gfx942"]


def test_the_report_has_a_line_for_each_check(capsys):
    assert selftest("metal4", True, ["softmax", "simdgroup.k8"], jobs=2) == 0
    report = capsys.readouterr().out
    assert re.search(r"metal4 +softmax +ok\n +Softmax matches NumPy", report)
    assert re.search(r"simdgroup.k8 +ok\n(    \w+ x \w+ into float32: simdgroup.m8n8k8\n){3}", report)
    assert report.endswith("2 ok, 0 unsupported, 0 failed\n")
    assert selftest("metal", True, ["nothing"]) == 1


@pytest.mark.parametrize("target", TARGETS)
def test_every_unit_is_chosen_for_its_own_check(target):
    units = _checks.units_of(target, True)
    own = target.partition("+")[2]
    last_of_each = {unit.name: index for index, unit in enumerate(units) if unit.name.startswith(own)}
    assert last_of_each
    for index in last_of_each.values():
        program, _ = _checks._program_for(units[index], units[:index])
        assert units[index].is_in(tegula.lower(program, target).report), units[index]


def test_a_devices_other_names_add_their_units():
    names = {(check.target, check.name) for check in _selftest._plan("cuda:sm_90a", True)}
    assert {("cuda:sm_90a", "wgmma.k16"), ("cuda:sm_90a+wmma", "wmma.k16")} <= names


def test_a_unit_that_multiplies_wrongly_is_caught(monkeypatch):
    monkeypatch.setenv("TEGULA_TARGET", "cuda:sm_80")
    monkeypatch.setenv("TEGULA_SIMULATE", "1")
    monkeypatch.setitem(
        _callbacks._registered, "cuda", lambda text, _: re.sub(r"(load_matrices<.*) \^ ", r"\1 + 0 * ", text)
    )
    with pytest.raises(AssertionError, match=r"with rows along K: \d+ of \d+ elements differ from cpu's"):
        _checks.check_unit("mma.sync.k32")


@pytest.mark.parametrize(
    ("trouble", "said"), [("time.sleep(60)", "no answer in 1 s"), ("os.abort()", "killed by a signal: Abort")]
)
def test_a_check_that_hangs_or_crashes_fails_by_itself(trouble, said, tmp_path, monkeypatch, capsys):
    script = f"import os, sys, time\nif 'fma' in sys.orig_argv:\n    {trouble}\nos._exit(0)"
    (tmp_path / "sitecustomize.py").write_text(script)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert selftest("cpu", False, ["fma", "tiles"], seconds=1) == 1
    report = capsys.readouterr().out
    assert said in report and report.endswith("1 ok, 0 unsupported, 1 failed\n")


def test_a_gemm_and_attention_are_timed(capsys):
    assert selftest("cpu", False, ["speed"]) == 0
    assert re.search(r"GEMM .* TFLOP/s; .*PyTorch.*\n +Attention.* TFLOP/s; .*PyTorch", capsys.readouterr().out)
