"""A short run of the random differential tester, tests/fuzz/fuzz.py."""

import subprocess
import sys
from pathlib import Path

FUZZ = Path(__file__).parents[1] / "fuzz" / "fuzz.py"


def test_random_programs_agree_with_cpu_on_the_simulated_targets():
    command = [sys.executable, FUZZ, "--seed=0", "--count=20", "--seconds=600", "--shrink-seconds=30"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.stdout.endswith("20 programs from seed 0, 0 failed\n"), result.stdout + result.stderr
