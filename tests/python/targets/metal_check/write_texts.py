"""Writes MSL texts for Apple's own compiler, into FOLDER/metal and FOLDER/metal4: python write_texts.py FOLDER"""

import runpy
import sys
from pathlib import Path

import tegula
from tegula import _core, _debug

EXAMPLES = Path(__file__).parents[4] / "examples"
matmul = runpy.run_path(str(EXAMPLES / "gemm.py"))["matmul"]
attention = runpy.run_path(str(EXAMPLES / "attention.py"))["attention"]
PROGRAMS = {
    "gemm": matmul(256, 256, 256, 64, 64, 32, 2, 128),
    "gemm_ragged_bfloat16": matmul(70, 75, 41, 64, 64, 32, 2, 128, "bfloat16"),
    "attention": attention(1, 2, 1, 80, 32, True, 32, 32, 2, 64),
}

for target in ("metal", "metal4"):
    folder = Path(sys.argv[1], target)
    folder.mkdir(parents=True, exist_ok=True)
    for name, program in PROGRAMS.items():
        tegula.lower(program, target).export_sources(folder / f"{name}.metal")
        _debug.lower_general(program, target).export_sources(folder / f"{name}_general.metal")
Path(sys.argv[1], "metal4", "probe.metal").write_text(_core.metal_probe_source())
