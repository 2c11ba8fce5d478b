"""Runs random legal kernels on several targets, compares each with `cpu`, and shrinks those that differ.

python tests/fuzz/fuzz.py --seed 0 --seconds 600
python tests/fuzz/fuzz.py --seed 0 --count 1000 --target cuda --target cuda:sm_80     # on a real GPU
"""

import argparse
import collections
import dataclasses
import itertools
import os
import re
import runpy
import sys
import tempfile
import time
from pathlib import Path

import ml_dtypes  # noqa: F401  NumPy learns the names of its types.
import numpy as np
from generate import SIZES, generate

import tegula

SIMULATED = ["cuda:sm_80,simulate", "cuda:sm_90a,simulate"]
# Each kernel runs for a moment, so the host compiler's time is what counts.
QUICK_TO_COMPILE = ["-O0"]

# How many compilations made each choice, to show what a run has covered.
choices = collections.Counter()


@dataclasses.dataclass
class Failure:
    target: str
    message: str

    @property
    def kind(self):
        """What a smaller program must still show: the start of the message, without its places, names and numbers."""
        return re.sub(r"\S+\.py:\d+:?|`[^`]*`|\d+", "", self.message).split()[:4]


class DoesNotFit(Exception):
    """The program needs more shared memory than the target has, or a kind of barrier that it lacks."""


def trace(source):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.py")
        path.write_text(source)
        return runpy.run_path(str(path))["main"]


def count_choices(report):
    entries = [*report.gemms, *report.copies, *report.conversions, *report.schedule]
    choices.update({re.split(r"\.m\d|(?: of)? ?\d", entry.choice)[0] for entry in entries} - {""})


def run(program, target, only_lower=False):
    """The tensors after one call, by name."""
    name, _, simulate = target.partition(",")
    func = trace(program.source(for_reference=target == "cpu"))
    try:
        if only_lower:
            count_choices(tegula.lower(func, name, pass_configs=program.pass_configs).report)
            return {}
        flags = QUICK_TO_COMPILE if simulate or name == "cpu" else None
        kernel = tegula.compile(
            func, target=name, simulate=bool(simulate), pass_configs=program.pass_configs, compile_flags=flags
        )
        count_choices(kernel.report)
        tensors = {}
        for tensor in program.parameters():
            rng = np.random.default_rng(list(tensor.name.encode()))
            tensors[tensor.name] = rng.integers(-3, 4, tensor.shape).astype("float32").astype(tensor.dtype)
        kernel(*tensors.values(), 3)
    except tegula.UnsupportedError as error:
        if re.search("bytes of shared memory|has no barrier for", str(error)):
            raise DoesNotFit from error
        raise
    return tensors


def find_failure(program, targets, only_lower=False):
    """The first target that refuses the program, finds a fault in it, or disagrees with `cpu`."""
    for target in ["cpu", *targets]:
        try:
            found = run(program, target, only_lower)
        except DoesNotFit:
            continue
        except (tegula.Error, SyntaxError, NameError) as error:
            return Failure(target, str(error))
        if target == "cpu":
            expected = found
        for name in found:
            wrong = np.argwhere(found[name].astype("float64") != expected[name].astype("float64"))
            if len(wrong):
                at = tuple(wrong[0].tolist())
                details = f"{len(wrong)} elements of {name}; at {at}, {found[name][at]} for {expected[name][at]}"
                return Failure(target, f"wrong values are in {details}")
    return None


def shrink(program, failure, deadline):
    """Cuts out statements for as long as the failure stays."""
    targets = [failure.target] if failure.target != "cpu" else []
    only_lower = find_failure(program, targets, only_lower=True) is not None
    tried = 0
    while time.monotonic() < deadline and tried < len(candidates := program.smaller()):
        found = find_failure(candidates[tried], targets, only_lower)
        if found and (found.target, found.kind) == (failure.target, failure.kind):
            program, failure = candidates[tried], found
        else:
            tried += 1
    return program, failure


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="of the first program; the next ones count up from it")
    parser.add_argument("--seconds", type=float, default=60, help="start no program after this long")
    parser.add_argument("--count", type=int, help="stop after this many programs")
    parser.add_argument("--target", action="append", help=f"NAME or NAME,simulate; default: {' and '.join(SIMULATED)}")
    parser.add_argument("--kind", action="append", choices=SIZES, help="the sizes of tiles and blocks; default: all")
    parser.add_argument("--shrink-seconds", type=float, default=120, help="for each failure")
    parser.add_argument("--only-lower", action="store_true", help="run nothing: a quick search for refusals")
    options = parser.parse_args(arguments)
    os.environ["TEGULA_VERIFY"] = "1"
    tegula.disable_cache()

    deadline = time.monotonic() + options.seconds
    programs = failures = 0
    for seed in itertools.islice(itertools.count(options.seed), options.count):
        if time.monotonic() > deadline:
            break
        program = generate(seed, options.kind or list(SIZES))
        programs += 1
        if failure := find_failure(program, options.target or SIMULATED, options.only_lower):
            failures += 1
            program, failure = shrink(program, failure, time.monotonic() + options.shrink_seconds)
            print(f"==== seed {seed} on {failure.target} {program.pass_configs or ''}\n{failure.message}")
            print(program.source(), flush=True)
    print("Choices seen:", ", ".join(f"{choice} {count}" for choice, count in choices.most_common()))
    print(f"{programs} programs from seed {options.seed}, {failures} failed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
