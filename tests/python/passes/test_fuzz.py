"""Short seeded runs of the random differential tester, tests/fuzz/fuzz.py."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

FUZZ = Path(__file__).parents[2] / "fuzz" / "fuzz.py"


def fuzz(*arguments):
    result = subprocess.run([sys.executable, FUZZ, *arguments], capture_output=True, text=True, check=False)
    return result.stdout + result.stderr


def test_random_programs_agree_with_cpu_on_the_simulated_targets():
    output = fuzz("--count=56", "--shrink-seconds=30")
    assert output.endswith("56 programs from seed 0, 0 failed\n"), output


def test_random_epilogues_agree_with_cpu():
    output = fuzz("--count=8", "--kind=ending", "--target=cuda:sm_90a,simulate", "--shrink-seconds=30")
    assert output.endswith("8 programs from seed 0, 0 failed\n"), output


def test_random_python_agrees_with_plain_python_or_is_refused():
    output = fuzz("--count=4", "--python")
    assert "agreed" in output and output.endswith("4 programs from seed 0, 0 failed\n"), output


def test_spoiled_programs_are_refused_clearly():
    output = fuzz("--count=150", "--mutate")
    assert output.endswith("150 programs from seed 0, 0 failed\n"), output


@pytest.mark.parametrize(
    ("fault", "symptom"),
    [
        ("dropped-barrier", "shared-memory race"),
        ("dropped-guard", "global-memory race|access out of range"),
        ("wrong-ring-depth", "deadlock"),
        ("doubled-replica-store", "wrong values"),
        ("wrong-swizzle", "wrong values"),
    ],
)
def test_a_planted_fault_is_caught(fault, symptom):
    output = fuzz(f"--plant={fault}", "--count=100", "--most-failures=1", "--shrink-seconds=0")
    assert re.search(symptom, output) and output.endswith(" 1 failed\n"), output
