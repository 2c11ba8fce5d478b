"""Checks MSL text for what Metal forbids and a C++ compiler allows. Needs clang, and no Mac.

python tests/python/targets/metal_check/check.py FOLDER...    the text of every program that a `build()` there makes
"""

import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import tegula
from tegula import _debug

WITHOUT = "generic_address_space pipes device_enqueue fp64 program_scope_global_variables"
CLANG = [
    *"clang -x clcpp -cl-std=clc++2021 -cl-no-stdinc -target spir64 -fsyntax-only -Wno-unknown-attributes".split(),
    *["-Xclang", "-cl-ext=-cl_khr_fp64," + ",".join(f"-__opencl_c_{feature}" for feature in WITHOUT.split())],
    f"-I{Path(__file__).parent}",
]
TYPES = r"(?:tg::\w+|metal::atomic_\w+|[iu](?:8|16|32|64)|bytes\d+|bool|int|uint|half|float|T|Tensor)"
FORBIDDEN = {
    "a type that Metal lacks": r"\bdouble\b|\blong long\b|\du?ll\b",
    "a literal of type double": r"(?<![\w.])\d+(?:\.\d*(?:e[-+]?\d+)?|e[-+]?\d+)(?![\w.])",
    "a part of C++ that Metal lacks": r"\b(?:goto|new|throw|try|virtual|main|if constexpr)\b|\bstd::",
    "a pointer with no address space": rf"(?<!device )(?<!threadgroup )(?<!thread )(?<!constant )(?<![\w:]){TYPES}[*&]",
    "text that is not ASCII": r"[^\x00-\x7f]",
}


def faults(*sources):
    """What is wrong with these texts; empty if nothing."""
    found = []
    for source in sources:
        code = re.sub(r"(?://|#error )[\x00-\t\x0b-\x7f]*|/\*.*?\*/", "", source)
        found += [f"{rule}: {hit[0]}" for rule, pattern in FORBIDDEN.items() for hit in re.finditer(pattern, code)]
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"kernel{index}.metal") for index in range(len(sources))]
        for path, source in zip(paths, sources, strict=True):
            # A kernel's scalar is a reference, which OpenCL allows only to other functions.
            path.write_text(
                re.sub(r"^(    constant [\w:]+)&", lambda hit: hit[1].replace("constant", "const"), source, flags=re.M)
            )
        done = subprocess.run([*CLANG, *paths], capture_output=True, text=True)
    return found + ([done.stderr] if done.returncode else [])


def texts_of(program):
    """Both targets' text, in both variants."""
    lowerings = (tegula.lower, _debug.lower_general)
    return {lower(program, target).kernel_source for target in ("metal", "metal4") for lower in lowerings}


def main(folders):
    count, failed = 0, False
    for path in sorted(path for folder in folders for path in Path(folder).glob("*/*.py")):
        case = runpy.run_path(str(path))
        if "REFUSED" in case:
            continue
        try:
            texts = texts_of(case["build"]())
        except tegula.UnsupportedError:
            if "NEEDS" not in case:
                raise
            continue
        count += len(texts)
        for fault in faults(*texts):
            print(f"{path}: {fault}")
            failed = True
    print(f"{count} MSL texts checked")
    return int(failed or count == 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
