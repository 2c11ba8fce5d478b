"""Runs random legal kernels on several targets, compares each with `cpu`, and shrinks those that differ.

python tests/fuzz/fuzz.py --seed 0 --seconds 600
python tests/fuzz/fuzz.py --seed 0 --count 1000 --target cuda --kind all --jobs 16     # on a real GPU

A program mixes GEMMs, attention-like loops, copies, reductions, scans, atomics, branches, nested and pipelined loops,
teams and layouts, over ten types and ragged, dynamic, strided or misaligned tensors. The memory around the tensors is
compared too. A refusal counts as a failure unless it is a documented limit, and a crash or a hang is reported with its
seed. The run ends by counting the targets and the compiler's choices, to show what it covered.

--seed          To resume, start at the first seed plus the number of programs done.
--jobs          A program takes about a second of one core, most of it in the host's compiler.
--target        It may be repeated. `simulated` takes those of `ROTATION` in compare.py in turn.
--kind          `large` aims at Hopper's scheduling, `deep` at split sums and `ending` at epilogues. `tall` has more
                blocks than a GPU holds.
--feature       Half of the programs have some of these: asynchronous copies and products, teams that meet at phase or
                named barriers, vector types, early returns, gathers, sparse GEMMs, long rows, tensors past 2^31
                elements, libraries' idioms, and one array as both input and output.
--python        A seed is 24 pieces of Python with names, containers, helpers and logic. Each must agree or be refused.
--hang-seconds  Compiling counts too, and NVRTC can take over 20 s for a program that spills.
--inspect       It follows every path of the Hopper machine code, looking for a register of a running wgmma that ptxas
                has put to another use. It needs NVRTC and cuobjdump.
--mutate        A spoilt program must compile or raise tegula.Error with a line, and a sure mistake must raise.
--plant         The faults are a dropped barrier or guard, a wrong ring depth or swizzle, and a store by every replica.
"""

import argparse
import collections
import faulthandler
import itertools
import multiprocessing
import os
import random
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from compare import Comparison
from generate import FEATURES, SIZES, USUAL_KINDS, generate
from mutate import check_mutant
from plant import FAULTS
from python_around import check_python

import tegula


def examine(seed, options):
    """What the seed covered, and a description of its failure if it has one. A hang ends the process."""
    os.environ["TEGULA_VERIFY"] = "1"
    tegula.disable_cache()
    tegula.set_log_level("ERROR")  # Many calls are misaligned on purpose.
    faulthandler.enable()
    faulthandler.dump_traceback_later(options.hang_seconds + options.shrink_seconds, exit=True)
    if options.python:
        deadline = time.monotonic() + options.shrink_seconds
        outcomes, failure = check_python(seed, options.target[0], lambda: time.monotonic() > deadline)
        return outcomes, [], failure
    program = generate(seed, options.kind, options.feature)
    if options.mutate:
        outcome, failure = check_mutant(program, seed)
        return [outcome], [], failure
    targets, plant = options.target, None
    if options.plant:
        target, edit = FAULTS[options.plant]
        targets, plant = [f"{target},simulate"], lambda text: edit(text, random.Random(seed))
    comparison = Comparison(seed, options.only_lower, options.inspect, plant)
    if failure := comparison.find_failure(program, targets):
        program, failure = comparison.shrink(program, failure, options.shrink_seconds)
        failure = f"on {failure.target} {program.pass_configs or ''}\n{failure.message}\n{program.source()}"
    return comparison.agreed, [*comparison.seen, *(program.features if comparison.agreed else [])], failure


class Campaign:
    """Hands seeds out in order, to processes of their own so that a crash is a failure like any other."""

    def __init__(self, options):
        self.options = options
        self.deadline = time.monotonic() + options.seconds
        self.seeds = itertools.islice(itertools.count(options.seed), options.count)
        self.outcomes, self.choices = collections.Counter(), collections.Counter()
        self.programs = self.failures = 0
        self.lock = threading.Lock()

    def next_seed(self):
        with self.lock:
            is_over = time.monotonic() > self.deadline or self.failures >= self.options.most_failures
            return None if is_over else next(self.seeds, None)

    def work(self):
        # A failure may have left a device unusable, so a new process follows each.
        while self.work_until_failure():
            pass

    def work_until_failure(self):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            for seed in iter(self.next_seed, None):
                try:
                    outcomes, choices, failure = process.submit(examine, seed, self.options).result()
                except BrokenProcessPool:
                    outcomes, choices, failure = [], [], "crashed or hung"
                self.record(seed, outcomes, choices, failure)
                if failure:
                    return True
        return False

    def record(self, seed, outcomes, choices, failure):
        with self.lock:
            self.programs += 1
            self.outcomes.update(outcomes or ["failed" if failure else "passed over"])
            self.choices.update(choices)
            if failure:
                self.failures += 1
                print(f"==== seed {seed} {failure}", flush=True)
            if self.programs % 100 == 0:
                print(f"{self.programs} done, the last with seed {seed}", flush=True)


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="of the first program; the next ones count up from it")
    parser.add_argument("--count", type=int, help="stop after this many programs")
    parser.add_argument("--seconds", type=float, help="start no program after this long; default: 60 without --count")
    parser.add_argument("--most-failures", type=int, default=20, help="start no program after this many")
    parser.add_argument("--jobs", type=int, default=1, help="programs at a time")
    parser.add_argument("--target", action="append", help="NAME, NAME,simulate or, by default, simulated: one in turn")
    parser.add_argument(
        "--kind", action="append", choices=[*SIZES, "all"], help="sizes; default: all but the last three"
    )
    parser.add_argument("--feature", action="append", choices=FEATURES, help="give every program this")
    parser.add_argument("--shrink-seconds", type=float, default=60, help="for each failure")
    parser.add_argument("--hang-seconds", type=float, default=300, help="after which a program counts as hung")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--only-lower", action="store_true", help="run nothing: a quick search for refusals")
    mode.add_argument("--inspect", action="store_true", help="run nothing, and check what ptxas makes of each wgmma")
    mode.add_argument("--mutate", action="store_true", help="spoil each program, and expect tegula.Error")
    mode.add_argument("--python", action="store_true", help="check random Python in a kernel against plain Python")
    mode.add_argument("--plant", choices=FAULTS, help="put this fault in the generated text, to see it caught")
    options = parser.parse_args(arguments)
    options.seconds = options.seconds or (float("inf") if options.count else 60)
    options.only_lower |= options.inspect
    options.target = options.target or ["cuda:sm_90a" if options.inspect else "cpu" if options.python else "simulated"]
    options.kind = list(SIZES) if "all" in (options.kind or []) else options.kind or USUAL_KINDS
    return options


def main(arguments=None):
    options = parse(arguments)
    campaign = Campaign(options)
    with ThreadPoolExecutor(options.jobs) as threads:
        try:
            for job in [threads.submit(campaign.work) for _ in range(options.jobs)]:
                job.result()
        finally:
            campaign.deadline = 0
    verb = "Lowered for" if options.only_lower else "Compared with cpu"
    verb = "Mutants" if options.mutate else "Pieces of Python" if options.python else verb
    for title, counts in [("Choices seen", campaign.choices), (verb, campaign.outcomes)]:
        if counts:
            print(f"{title}:", "; ".join(f"{name} {count}" for name, count in counts.most_common()))
    print(f"{campaign.programs} programs from seed {options.seed}, {campaign.failures} failed")
    return 1 if campaign.failures else 0


if __name__ == "__main__":
    sys.exit(main())
