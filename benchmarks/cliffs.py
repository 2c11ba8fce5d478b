"""Searches for cliffs: changes one thing in a kernel or its call, and flags a cost that grows out of proportion.

    python benchmarks/cliffs.py [--quick | --gpu] [SCRIPT or FOLDER ...]

It takes each function that makes a T.prim_func, from the examples or from the scripts named, and calls it with the
`SIZES` below. With no GPU it compares counts, which suggest a cliff but do not measure one.
"""

import argparse
import inspect
import re
import runpy
import struct
import sys
from pathlib import Path
from typing import NamedTuple

import tegula
import tegula.language as T
from tegula import _core
from tegula.jit._request import request

LIMIT = 1.3
TARGET = "cuda:sm_90a"
LONG = 4096  # Also the value of a dynamic size in a call.
SIZES = dict.fromkeys(["M", "N", "K", "W", "V", "length", "width"], LONG)
# The other parameters that have no default, by their usual names.
OTHERS = {"batch": 4, "heads": 32, "H": 32, "kv_heads": 8, "KH": 8, "dim": 128, "D": 128, "experts": 8, "E": 8}
OTHERS |= {"page": 64, "splits": 4, "block_M": 128, "block_N": 128, "block_K": 64, "stages": 3, "threads": 256}
OTHERS |= {"causal": True, "transpose_A": False, "transpose_B": False, "dtype": "float16"}
OTHER_TYPE = {"float16": "bfloat16", "bfloat16": "float16"}
# A count below its floor costs next to nothing.
FLOORS = {"instructions": 300, "registers": 64, "spilled bytes": 16, "converted bytes": 1024, "skipped bytes": 1024}


class Change(NamedTuple):
    name: str
    keywords: dict
    work: int = 1  # How many times as much there is to do.
    waived: tuple = ()  # For counts: the assumptions about the call that are dropped.
    shifted: str = ""  # For times: the argument that starts one element late.
    dynamic: int = LONG


def makers(paths):
    """Each function that makes a program, once."""
    found = {}
    for script in (each for path in paths for each in (sorted(path.glob("*.py")) if path.is_dir() else [path])):
        if re.search(r"prim_func|ops\.programs", script.read_text()):
            sys.argv, sys.path[0] = [str(script)], str(script.parent)
            for value in runpy.run_path(str(script)).values():
                if inspect.isfunction(value) and "prim_func" in value.__code__.co_names:
                    found[f"{Path(value.__code__.co_filename).stem}.{value.__name__}"] = value
    return found


def usual_keywords(make):
    parameters = inspect.signature(make).parameters.items()
    return {name: (SIZES | OTHERS)[name] if each.default is each.empty else each.default for name, each in parameters}


def program_changes(usual):
    for name, value in usual.items():
        if name in SIZES and isinstance(value, int):
            yield Change(f"{name} - 1", usual | {name: value - 1})
            yield Change(f"{name} dynamic", usual | {name: T.dynamic(name)})
            if name in ("M", "N"):  # A matrix then has over 2^31 elements.
                yield Change(f"{name} huge", usual | {name: value * 129}, work=129)
        elif isinstance(value, str) and value in OTHER_TYPE:
            yield Change(f"{name} = {OTHER_TYPE[value]}", usual | {name: OTHER_TYPE[value]})
        elif name.startswith("transpose"):
            yield Change(name, usual | {name: not value})


class Counts:
    """Costs from the report and, unless it is `quick`, from ptxas."""

    def __init__(self, quick):
        self.quick = quick

    def call_changes(self, program, usual):
        number = 0
        while call := _core.lower(*request(program, TARGET, None), waived=[number]).report.call:
            if "empty" not in call[0].choice:
                yield Change(f"{call[0].subject} {call[0].choice}", usual, waived=(number,))
            number += 1

    def measure(self, program, change):
        lowered = _core.lower(*request(program, TARGET, None), waived=change.waived)
        report = lowered.report
        costs = {"converted bytes": sum(entry.bytes for entry in report.conversions)}
        costs["skipped bytes"] = sum(entry.bytes for entry in report.skipped)
        names = {each.name for each in program.params}
        for entry in report.accesses:
            if entry.subject.split()[-1] in names and (width := re.match(r"(\d+) byte", entry.choice)):
                name = f"accesses for 16 bytes in {entry.subject}"
                costs[name] = max(costs.get(name, 1), 16 // int(width[1]))
        if not self.quick:
            cubin, report = _core.assemble(lowered, [], None)
            costs |= {"instructions": instructions(cubin), "registers": report.registers}
            costs["spilled bytes"] = report.spilled_bytes
        return costs, report


def instructions(cubin):
    """From the sizes of the ELF file's executable sections. An instruction has 16 bytes."""
    (start,), (step, count) = struct.unpack_from("<Q", cubin, 0x28), struct.unpack_from("<HH", cubin, 0x3A)
    sections = (struct.unpack_from("<8xQ16xQ", cubin, start + index * step) for index in range(count))
    return sum(size for flags, size in sections if flags & 4) // 16


class Times:
    """Costs on the GPU. Each result is first checked against the same program with its fast paths off."""

    def __init__(self):
        import harness
        import torch

        self.harness, self.torch = harness, torch

    def call_changes(self, program, usual):
        tensors = [each for each in program.params if each.shape]
        yield from (Change(f"{each.name} misaligned", usual, shifted=each.name) for each in tensors)
        if not all(isinstance(extent, int) for each in tensors for extent in each.shape):
            yield Change("dynamic sizes - 1", usual, dynamic=LONG - 1)

    def argument(self, parameter, change):
        if parameter.dtype in ("int32", "int64"):
            raise tegula.Error(f"no value can be made up for `{parameter.name}`")
        if parameter.is_scalar():
            return 1.0
        shape = self.torch.Size(extent if isinstance(extent, int) else change.dynamic for extent in parameter.shape)
        late = int(parameter.name == change.shifted)
        values = self.harness.normal(shape.numel() + late)  # Small ones keep exponentials of their products finite.
        return (values / 4).to(parameter.torch_dtype())[late:].view(shape)

    def measure(self, program, change):
        off = dict.fromkeys(["tl.disable_tma_lower", "tl.disable_wgmma", "tl.disable_warp_specialized"], True)
        kernel = tegula.compile(program, target="cuda")
        arguments = [self.argument(each, change) for each in kernel.params]
        outputs = [value for value, each in zip(arguments, kernel.params, strict=True) if each.written and each.shape]
        tegula.compile(program, target="cuda", pass_configs=off)(*arguments)
        expected = [output.to(self.torch.float32, copy=True) for output in outputs]
        self.harness.check(
            self.harness.Problem([], outputs, expected, None, tolerance=2e-2), lambda: kernel(*arguments)
        )
        return {
            "nanoseconds": self.harness.device_seconds(lambda: kernel(*arguments)) * 1e9 / change.work
        }, kernel.report


def choices(report):
    entries = *report.skipped, *report.gemms, *report.conversions, *report.copies, *report.accesses
    return {(entry.subject, entry.choice): entry for entry in entries}


def search(name, make, meter):
    """Prints each cliff of one kernel, and yields for each change whether it is one."""
    usual = usual_keywords(make)
    program = make(**usual)
    before, first = meter.measure(program, Change("", usual))
    for change in [*program_changes(usual), *meter.call_changes(program, usual)]:
        try:
            after, report = meter.measure(make(**change.keywords), change)
        except (tegula.Error, TypeError) as refusal:
            print(f"{name}, {change.name}: not tried, as {str(refusal).splitlines()[0]}")
            continue
        grown = [key for key in after if after[key] > LIMIT * max(before.get(key, 0), FLOORS.get(key, 1))]
        if grown:
            print(f"CLIFF {name}, {change.name}")
            for key in grown:
                print(f"    {key}: {before.get(key, 1):.0f} -> {after[key]:.0f}")
            reasons = [entry for key, entry in choices(report).items() if key not in choices(first)]
            print("    report:", *reasons[:2] or ["no reason is given"], flush=True)
        yield bool(grown)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", nargs="*", type=Path, default=[Path(__file__).parents[1] / "examples"])
    parser.add_argument("--gpu", action="store_true", help="time calls on a GPU")
    parser.add_argument("--quick", action="store_true", help="count from the report alone, with no NVRTC")
    options = parser.parse_args()
    meter, found = Times() if options.gpu else Counts(options.quick), []
    for name, make in makers(options.paths).items():
        try:
            found.extend(search(name, make, meter))
        except KeyError as parameter:
            print(f"{name}: not tried, as its parameter {parameter} has no usual value")
        except tegula.Error as refusal:
            print(f"{name}: not tried, as {str(refusal).splitlines()[0]}")
    print(f"{sum(found)} of {len(found)} changes cost over {LIMIT} times as much.")


if __name__ == "__main__":
    main()
