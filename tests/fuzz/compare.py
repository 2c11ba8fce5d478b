"""Runs one program on `cpu` and on other targets, and cuts it down if they differ."""

import dataclasses
import functools
import re
import runpy
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from machine_code import find_hazard
from program import COUNT

import tegula
from tegula import _debug

# The target `simulated` is one of these, by the seed, or the next that takes the program.
ROTATION = ["metal", "cuda:sm_90a", "metal4", "cuda:sm_80", "cuda:sm_80+wmma", "cuda:sm_90a", "cuda:sm_89"]
ROTATION += ["cuda:sm_75", "cuda:sm_120", "cuda:sm_100a+tcgen05", "hip:gfx942", "hip:gfx1201", "cuda:sm_90a"]
# Most kernels run for a moment, so on `cpu` the host compiler's time is what counts. One in 32 is optimised as usual.
QUICK_TO_COMPILE = ["-O0", "-Dalways_inline=unused"] + ["-nostdlib"] * (sys.platform == "linux")
# What a target may lack, as the manual says. Any other refusal is a failure.
KNOWN_LIMITS = (
    "bytes of (shared memory|layout tables)|metal4? has no (float64|atomics on int64|room for)"
    "|threads, but vulkan allows|has no (named|phase) barriers"
)


@dataclasses.dataclass
class Failure:
    target: str
    message: str

    @property
    def kind(self):
        """What a smaller program must still show: the start of the message, without its places, names and numbers."""
        return re.sub(r"\S+\.py:\d+:?|`[^`]*`|\d+", "", self.message).split()[:4]


class PassedOver(Exception):
    """The target lacks something that the program needs, or its text has no place for the fault to be planted."""


@functools.lru_cache(maxsize=2)
def trace(source):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.py")
        path.write_text(source)
        return runpy.run_path(str(path))["main"]


@dataclasses.dataclass
class Comparison:
    seed: int
    only_lower: bool = False
    inspects: bool = False  # With `only_lower`: reads the machine code too.
    plant: object = None  # A function that edits the generated text, or gives None.
    seen: set = dataclasses.field(default_factory=set)  # The compiler's choices,
    agreed: list = dataclasses.field(default_factory=list)  # and the targets that gave `cpu`'s answer.

    def forced(self):
        """A third of the seeds take the candidates that are predicted to be cheapest. The rest take each in turn."""
        turn, way = divmod(self.seed, 3)
        return {"tegula.schedule": [0, 1, 1 + turn % 5][way], "tegula.layouts": [0, 1 + turn % 24, 0][way]}

    def compile(self, program, target):
        name, _, simulate = target.partition(",")
        func, options = trace(program.source(for_reference=target == "cpu")), program.pass_configs | self.forced()
        if self.only_lower:
            return tegula.lower(func, name, pass_configs=options)
        if self.plant and simulate:
            if not (edited := self.plant(tegula.lower(func, name, pass_configs=options).kernel_source)):
                raise PassedOver
            return _debug.compile_edited(func, edited, name, pass_configs=options)
        flags = ["-DTG_WATCHDOG"] if name.startswith("cuda") else []
        if name == "cpu" and self.seed % 32 != 0 and not program.runs_long:
            flags = QUICK_TO_COMPILE
        return tegula.compile(func, target=name, simulate=bool(simulate), pass_configs=options, compile_flags=flags)

    def spreads(self, target):
        """Copying a huge tensor to a GPU takes seconds, so few seeds do that."""
        return target == "cpu" or target.endswith("simulate") or self.seed % 64 == 0

    def run(self, program, target):
        """The memory of each tensor after one call, by name."""
        try:
            kernel = self.compile(program, target)
            report = kernel.report
            entries = [*report.gemms, *report.copies, *report.conversions, *report.schedule]
            self.seen |= {re.split(r" <|\.m\d|(?: of)? ?\d", entry.choice)[0] for entry in entries} - {""}
            if self.inspects and "tg::wgmma" in kernel.kernel_source:
                self.seen.add("machine code read")
                if hazard := find_hazard(_debug.assemble(kernel).cubin):
                    raise tegula.Error(f"ptxas touches a running accumulator: {hazard}")
            if self.only_lower:
                return {}
            allocated = {tensor.name: tensor.allocate(self.spreads(target)) for tensor in program.parameters()}
            kernel(*(array for array, _ in allocated.values()), COUNT)
        except tegula.UnsupportedError as error:
            if re.search(KNOWN_LIMITS, str(error)):
                raise PassedOver from error
            raise
        return {name: memory for name, (_, memory) in allocated.items()}

    def candidates(self, target):
        if target != "simulated":
            return [target]
        first = self.seed % len(ROTATION)
        return [f"{name},simulate" for name in dict.fromkeys(ROTATION[first:] + ROTATION[:first])]

    def find_failure(self, program, targets):
        """The first target that refuses the program, finds a fault in it, or disagrees with `cpu`."""
        results = {}
        for wanted in dict.fromkeys([*targets, "cpu"]):
            if wanted not in targets and not results:
                return None
            for target in self.candidates(wanted):
                try:
                    results[target] = self.run(program, target)
                    break
                except PassedOver:
                    continue
                except (tegula.Error, SyntaxError, MemoryError) as error:
                    return Failure(target, str(error))
        expected = results.pop("cpu", {})
        for target, found in results.items():
            for name, memory in expected.items():
                wrong = np.flatnonzero(found[name] != memory)
                if len(wrong):
                    details = f"at offset {wrong[0]}, {found[name].flat[wrong[0]]} for {memory.flat[wrong[0]]}"
                    return Failure(target, f"wrong values are in {len(wrong)} elements of {name}; {details}")
            self.agreed.append(target)
        return None

    def shrink(self, program, failure, seconds):
        """Cuts out statements for as long as the failure stays."""
        deadline = time.monotonic() + seconds
        targets = [failure.target]
        only_lower = self.only_lower or bool(Comparison(self.seed, only_lower=True).find_failure(program, targets))
        trial = Comparison(self.seed, only_lower, self.inspects, self.plant)
        tried = 0
        while time.monotonic() < deadline and tried < len(candidates := program.smaller()):
            found = trial.find_failure(candidates[tried], targets)
            if found and (found.target, found.kind) == (failure.target, failure.kind):
                program, failure = candidates[tried], found
            else:
                tried += 1
        return program, failure
