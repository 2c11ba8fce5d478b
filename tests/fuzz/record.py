"""Records what the compiler makes of many programs, to show that a change to its structure changes nothing.

python tests/fuzz/record.py before.txt     # on the commit before the change
python tests/fuzz/record.py after.txt && diff before.txt after.txt

Each line names a program, a target and a variant. It has a digest of the source, the launch plan and the report, or
else the error. A program's first line has its tuning key.
"""

import argparse
import contextlib
import hashlib
import importlib.util
import linecache
import runpy
import sys
from pathlib import Path
from unittest import mock

from generate import USUAL_KINDS, generate

import tegula
from tegula import _core
from tegula.jit._request import request

ROOT = Path(__file__).resolve().parents[2]
TARGETS = ["cpu", "cuda:sm_80", "cuda:sm_80+wmma", "cuda:sm_89", "cuda:sm_90a", "vulkan", "metal", "metal4"]
VARIANTS = ["aligned", "general", "huge"]


class Compiling(Exception):
    """Stops an example at the first kernel that it compiles."""


def examples():
    def stop(func, _target, pass_configs):
        raise Compiling(func, pass_configs)

    for path in sorted((ROOT / "examples").glob("*.py")):
        try:
            with mock.patch.object(sys.modules["tegula.jit.kernel"], "request", stop):
                runpy.run_path(str(path), run_name="__main__")
        except Compiling as stopped:
            yield f"example {path.stem}", *stopped.args


def benchmarks():
    if not importlib.util.find_spec("torch"):
        print("The benchmark's cases need PyTorch, and are left out.", file=sys.stderr)
        return
    sys.path.insert(0, str(ROOT))
    for case in importlib.import_module("benchmarks.cases").CASES:
        for number, config in enumerate(case.configs):
            yield f"benchmark {case.name} {number}", case.program(**config), case.pass_configs


def random_programs(count):
    for seed in range(count):
        program, name, names = generate(seed, USUAL_KINDS), f"seed_{seed}.py", {}
        source = program.source()
        linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
        exec(compile(source, name, "exec"), names)
        yield f"seed {seed}", names["main"], program.pass_configs


def built_in(folder):
    for path in sorted(folder.rglob("*.py")):
        with contextlib.suppress(tegula.Error, KeyError):
            yield f"case {path.relative_to(folder)}", runpy.run_path(str(path))["build"](), None


def digest(data):
    return hashlib.sha256(data).hexdigest()[:24]


def outcome(origin, variant):
    try:
        lowered = _core.lower(*origin, variant)
    except tegula.Error as error:
        return " ".join(str(error).split())
    return digest(lowered.plan + str(lowered.report).encode())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("record", type=argparse.FileType("w"))
    parser.add_argument("--seeds", type=int, default=500, help="how many random programs")
    parser.add_argument("--cases", type=Path, action="append", default=[], help="a folder of files that have build()")
    parser.add_argument("--every", type=int, default=1, help="lower only one in so many: a quick look")
    options = parser.parse_args()
    number = 0
    for programs in [examples(), benchmarks(), *map(built_in, options.cases), random_programs(options.seeds)]:
        for name, func, pass_configs in programs:
            key = _core.program_key(*request(func, "cpu", pass_configs)[:2])
            print(f"{name}, key: {digest(key)}", file=options.record)
            for target in TARGETS:
                for variant, label in enumerate(VARIANTS):
                    if (number := number + 1) % options.every == 0:
                        found = outcome(request(func, target, pass_configs), variant)
                        print(f"{name}, {target}, {label}: {found}", file=options.record)


if __name__ == "__main__":
    main()
