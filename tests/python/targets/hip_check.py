"""Compiles HIP text to AMD's machine code. Needs clang 20 or later, and neither ROCm nor a GPU.

python tests/python/targets/hip_check.py FOLDER...    every program that a `build()` there makes, for each architecture
"""

import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import tegula

ARCHITECTURES = ["gfx942", "gfx950", "gfx1100", "gfx1201"]
CLANG = next(filter(None, (shutil.which(f"clang++-{version}") for version in range(30, 19, -1))), None)
AS_IN_HIPRTC = "-O3 -std=c++20 -fno-strict-aliasing -Xclang -no-enable-noundef-analysis"
OPTIONS = f"-x hip {AS_IN_HIPRTC} -Werror --offload-device-only -nogpuinc -nogpulib -S"


def machine_code(source, architecture):
    """The assembly. Calls of AMD's device library stay calls."""
    command = [CLANG, *OPTIONS.split(), f"--offload-arch={architecture}", "-", "-o", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def spilled_registers(code):
    counts = re.findall(r"\.[sv]gpr_spill_count:\s+(\d+)", code)
    assert counts
    return sum(map(int, counts))


def main(folders):
    count = 0
    for path in sorted(path for folder in folders for path in Path(folder).glob("*/*.py")):
        case = runpy.run_path(str(path))
        for architecture in [] if "REFUSED" in case else ARCHITECTURES:
            source = tegula.lower(case["build"](), f"hip:{architecture}").kernel_source
            if spilled := spilled_registers(machine_code(source, architecture)):
                print(f"{path} spills {spilled} registers on {architecture}", flush=True)
            count += 1
    print(f"{count} HIP texts compiled")
    return int(count == 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
