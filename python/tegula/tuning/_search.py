"""Compiles, checks and times candidate kernels."""

from __future__ import annotations

import copy
import logging
import math
import os
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any

from tegula._core import Error
from tegula._settings import logger, processors
from tegula.interop import _arrays
from tegula.interop._arrays import TensorSupplyType, Tolerance
from tegula.jit.kernel import JITKernel, compile, lower
from tegula.jit.pass_config import PassConfigKey
from tegula.language import PrimFunc
from tegula.tuning._job import Job
from tegula.tuning._timing import Plan
from tegula.tuning._trial import Results, Runner, check_by_hand, gpu_of
from tegula.tuning._tuning_file import Record, Trial

_MOST_FAILURES_SHOWN = 10
# The share of elements that may mismatch is for noise, which every candidate has. So a candidate fails if its worst
# element is out by more than the first of these times its allowance, and by the second times the best candidate's.
_NOISE, _FAR_WORSE = 2, 4
_SCHEDULES = range(1, 6)
_LEAST_GAIN = 0.02  # Of another schedule over the compiler's own. Less may be noise.


@dataclass(frozen=True)
class Settings:
    """The keywords of `autotune`."""

    warmup: float = 25
    rep: float = 100
    timeout: float | None = 100
    supply_type: TensorSupplyType = TensorSupplyType.Auto
    ref_prog: Callable[..., Any] | None = None
    supply_prog: Callable[..., Any] | None = None
    rtol: float | None = None
    atol: float | None = None
    max_mismatched_ratio: float | None = None
    skip_check: bool = False
    manual_check_prog: Callable[..., Any] | None = None
    cache_input_tensors: bool = False
    backend: str = "event"
    early_stop: bool = False
    early_stop_factor: float = 2.0
    do_not_specialize: str | Sequence[str] | None = None
    plan: Plan = field(init=False)
    tolerance: Tolerance = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "plan", Plan(self.warmup, self.rep, backend=self.backend, return_mode="median"))
        rtol, atol, ratio = (
            0.01 if each is None else each for each in (self.rtol, self.atol, self.max_mismatched_ratio)
        )
        object.__setattr__(self, "tolerance", Tolerance(rtol, atol, ratio, scales=self.atol is None))
        if self.timeout is not None and not (isinstance(self.timeout, (int, float)) and self.timeout >= 0):
            raise Error(f"timeout must be a number of seconds, but got {self.timeout!r}")
        if not (isinstance(self.early_stop_factor, (int, float)) and self.early_stop_factor >= 1):
            raise Error(f"early_stop_factor must be a number of at least 1, but got {self.early_stop_factor!r}")
        if not isinstance(self.supply_type, TensorSupplyType):
            raise Error(f"supply_type must be a tegula.TensorSupplyType, but got {self.supply_type!r}")
        for name in ("ref_prog", "supply_prog", "manual_check_prog"):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise Error(f"{name} must be a function, but got {getattr(self, name)!r}")

    @property
    def defaults(self) -> list[str]:
        """The tolerances that are stricter for not being given."""
        return [name for name in ("atol", "max_mismatched_ratio") if getattr(self, name) is None]


@dataclass(eq=False)
class Candidate:
    """A configuration on its way through a search. Each step passes over those that have a `failure`."""

    config: dict[str, Any]
    options: dict[str, Any]  # For `compile`.
    failure: str | None = None
    latency: float | None = None
    excess: float = 0  # Its worst element's error, over the allowance.
    schedule: int = 0
    program: PrimFunc = field(init=False)
    kernel: JITKernel = field(init=False)
    runner: Runner = field(init=False)
    inputs: list[Any] = field(init=False)
    expected: Results = field(default_factory=dict)

    @contextmanager
    def attempt(self, step: str) -> Iterator[None]:
        try:
            yield
        except Exception as failure:
            kind = "" if isinstance(failure, (Error, AssertionError)) else f"{type(failure).__name__}: "
            self.failure, self.latency = f"{step}: {kind}{failure}", None

    def configs(self, schedule: int) -> dict[Any, object]:
        return {**(self.options["pass_configs"] or {}), **({PassConfigKey.SCHEDULE: schedule} if schedule else {})}

    def compile(self, schedule: int = 0) -> JITKernel:
        schedule = schedule or self.schedule
        forced: dict[str, Any] = {"pass_configs": self.configs(schedule)} if schedule else {}
        return compile(self.program, **self.options | forced)

    def other_schedules(self) -> list[int]:
        """Those that give other code, if the compiler had a choice and the user has not made it."""
        is_forced = PassConfigKey.SCHEDULE in {**self.program.pass_configs, **self.configs(0)}
        if is_forced or not any(entry.subject == "schedule" for entry in self.kernel.report.schedule):
            return []
        numbers: dict[str, int] = {}
        for number in (0, *_SCHEDULES):
            with suppress(Error):
                configs, flags = self.configs(number), self.kernel.compile_flags
                lowered = lower(self.program, self.kernel.target, pass_configs=configs, compile_flags=flags)
                numbers.setdefault(lowered.kernel_source, number)
        return [number for number in numbers.values() if number]


def _progress(candidates: Iterable[Candidate], total: int, title: str) -> Iterable[Candidate]:
    silent = not logger.isEnabledFor(logging.WARNING) or sys.stderr is None or total == 0
    from tqdm import tqdm  # Slow to import, and needed only here.

    return tqdm(candidates, total=total, desc=title, disable=silent)


class _Timing:
    """Searches in several threads take turns to time, or each would slow the others."""

    lock = threading.RLock()


os.register_at_fork(after_in_child=lambda: setattr(_Timing, "lock", threading.RLock()))


class Search:
    """One tuning run, over candidates that have been traced. `inputs` are the user's, if there are any."""

    def __init__(
        self, name: str, candidates: list[Candidate], settings: Settings, inputs: Sequence[Any] | None
    ) -> None:
        self._name = name
        self._candidates = candidates
        self._settings = settings
        self._given = None if inputs is None else [_arrays.adopted(value) for value in inputs]
        checks_by_default = settings.max_mismatched_ratio is None and settings.manual_check_prog is None
        self._ranks_errors = checks_by_default and not settings.skip_check
        self._most_excess = math.inf
        self.was_disturbed = False  # By a kernel that timed out, and went on running.

    def run(self, earlier: Record | None = None) -> Record:
        """With an `earlier` record, it takes the times from there, and checks only the candidates that passed then."""
        for candidate, trial in zip(self._candidates, earlier.trials if earlier else (), strict=False):
            if candidate.failure is None:
                candidate.latency, candidate.failure = trial.latency, trial.failure
        with closing(self._compile(self._left())) as settled:
            for candidate in _progress(settled, len(self._left()), f"Compiling {self._name}"):
                logger.debug("%s %s: %s", self._name, candidate.config, candidate.failure or "compiled")
        with _Timing.lock:
            self._supply()
            self._check_all()
            self._check_on_other_values()
            untimed = [] if earlier else self._left()
            for candidate in _progress(untimed, len(untimed), f"Timing {self._name}"):
                with candidate.attempt("fails to run"):
                    self._require_idle_gpu(candidate)
                    candidate.latency = self._time(candidate)
                logger.info("%s %s: %s ms", self._name, candidate.config, candidate.latency)
            best = self._best()
            schedule = self._reschedule(best, earlier)
            reference, ref_latency = self._settings.ref_prog, earlier.ref_latency if earlier else None
            if reference and not earlier:
                ref_latency = best.runner.time_function(reference, best.inputs, self._settings.plan)
        if (failures := self._failures()) and not (earlier and len(earlier.ranking()) == len(self._left())):
            logger.warning("Tuning `%s` left out some configurations:\n%s", self._name, failures)
        trials = [Trial(each.config, each.latency, each.failure) for each in self._candidates]
        return Record(trials, ref_latency, self._settings.defaults, schedule=schedule)

    def run_again(self, earlier: Record) -> Record:
        """Rounding or overflow on a caller's values can tie or fail them all. Sums of small whole numbers are exact."""
        failures = [candidate.failure for candidate in self._candidates]
        try:
            return self.run(earlier)
        except Error:
            runner = next((each.runner for each in self._candidates if hasattr(each, "runner")), None)
            if runner and not self.was_disturbed:
                self._given = runner.with_whole_numbers(self._given or ())
                for candidate, failure in zip(self._candidates, failures, strict=True):
                    candidate.failure, candidate.excess, candidate.expected = failure, 0, {}
                self._most_excess = math.inf
                with suppress(Exception):  # The first error is the one about the caller's values.
                    return self.run(earlier)
            raise

    def confirms(self) -> bool | None:
        """Whether all the candidates, which are compiled, are right beyond doubt. None if a value is not finite."""
        for candidate in self._candidates:
            candidate.runner = Runner(candidate.kernel._kernel)
        with _Timing.lock, suppress(Error):
            self._supply()
            first = self._candidates[0]
            written = first.runner.written(first.inputs)  # An output may start as anything.
            inputs = zip(first.runner.passed, first.inputs, strict=False)
            if not all(_arrays.is_finite(value) for index, value in inputs if index not in written):
                return None
            self._check_all()
            if not all(map(_arrays.is_finite, first.expected.values())):
                return None
            is_sound = self._check_on_other_values()
            return is_sound and all(each.failure is None and each.excess <= _NOISE for each in self._candidates)
        return False

    def _check_all(self) -> None:
        if not self._settings.skip_check:
            self._find_answers()
        for candidate in self._left():
            self._check(candidate)
        self._most_excess = max(_NOISE, _FAR_WORSE * min((each.excess for each in self._left()), default=0))
        for candidate in self._left():
            self._check_accuracy(candidate)

    def _check_on_other_values(self) -> bool:
        """Constant inputs, such as a warm-up's zeros, hide what a candidate leaves out. False if it cannot tell."""
        inputs: dict[int, list[Any]] = {}
        twins: dict[Candidate, Candidate] = {}
        for candidate in () if self._settings.skip_check else self._left():
            if id(candidate.inputs) not in inputs:
                inputs[id(candidate.inputs)] = self._varied(candidate)
            if inputs[id(candidate.inputs)]:
                twins[candidate] = copy.copy(candidate)
                twins[candidate].inputs = inputs[id(candidate.inputs)]
        search = Search(self._name, list(twins.values()), self._settings, None)
        try:
            search._check_all()
        except Exception:
            if self._settings.ref_prog is None:
                raise
            return False  # The reference refuses such values.
        self.was_disturbed |= search.was_disturbed
        if twins and not search._left():  # More likely the program is not meant for them.
            return False
        for candidate, twin in twins.items():
            if twin.failure is not None:
                candidate.failure, candidate.latency = f"{twin.failure}, on random inputs", None
        return True

    def _varied(self, candidate: Candidate) -> list[Any]:
        """Its inputs, with random values in the constant ones, or in all if a result is constant. Empty if none."""
        inputs = dict(zip(candidate.runner.passed, candidate.inputs, strict=True))
        data = {index for index, value in inputs.items() if _arrays.is_data(value)}
        read = data - candidate.runner.written(candidate.inputs).keys()  # A sum may need its output to start at zero.
        if any(map(_arrays.is_constant, candidate.expected.values())):
            varied = read or data
        else:
            varied = {
                index for index in read if math.prod(inputs[index].shape) > 1 and _arrays.is_constant(inputs[index])
            }
        pairs = inputs.items() if varied else ()
        return [_arrays.randomised(value, index) if index in varied else value for index, value in pairs]

    def _reschedule(self, best: Candidate, earlier: Record | None) -> int:
        """Gives `best` the kernel of another schedule if that is right and faster, and returns its number or 0."""
        if earlier is None:
            numbers = best.other_schedules()
        else:
            numbers = [earlier.schedule] if earlier.schedule and self._candidates[earlier.ranking()[0]] is best else []
        rivals = [Candidate(best.config, best.options, schedule=number, expected=best.expected) for number in numbers]
        for rival in rivals:
            rival.program, rival.inputs = best.program, best.inputs
        with closing(self._compile(rivals)) as settled:
            compiled = [rival for rival in settled if rival.failure is None]
        for rival in compiled:
            rival.runner.parameters = best.runner.parameters
            self._check(rival)
            if rival.failure is None:
                with rival.attempt("fails to run"):
                    rival.latency = best.latency if earlier else self._time(rival)
        for rival in rivals:
            logger.info("%s with schedule %s: %s", self._name, rival.schedule, rival.failure or f"{rival.latency} ms")
        bar = math.inf if earlier else (1 - _LEAST_GAIN) * (best.latency or 0)
        faster = [rival for rival in rivals if rival.latency is not None and rival.latency < bar]
        for rival in sorted(faster, key=lambda rival: rival.latency or 0):
            self._check(rival)
            if rival.failure is None:
                best.kernel, best.latency = rival.kernel, rival.latency
                return rival.schedule
        return 0

    def _time(self, candidate: Candidate) -> Any:
        settings = self._settings
        known = [each.latency for each in self._candidates if each.latency is not None]
        baseline = settings.early_stop_factor * min(known) if settings.early_stop and known else None
        return candidate.runner.time(candidate.inputs, replace(settings.plan, early_stop_baseline=baseline))

    def _left(self) -> list[Candidate]:
        return [candidate for candidate in self._candidates if candidate.failure is None]

    def _failures(self) -> str:
        failed = [f"{each.config} {each.failure}" for each in self._candidates if each.failure is not None]
        if len(failed) > _MOST_FAILURES_SHOWN:
            failed[_MOST_FAILURES_SHOWN:] = [f"and {len(failed) - _MOST_FAILURES_SHOWN} more"]
        return "\n".join("  " + failure.replace("\n", "\n  ") for failure in failed)

    def _compile(self, candidates: list[Candidate]) -> Generator[Candidate, None, None]:
        """Compiles one candidate on each processor at a time, and yields each when it is settled."""
        workers = processors()
        waiting = candidates[::-1]
        running: dict[Job[JITKernel], Candidate] = {}
        try:
            while waiting or running:
                while waiting and len(running) < workers:
                    candidate = waiting.pop()
                    running[Job(candidate.compile, self._settings.timeout)] = candidate
                wait(running, min(job.seconds_left() for job in running), FIRST_COMPLETED)
                for job in [job for job in running if job.done() or job.seconds_left() == 0]:
                    candidate = running[job]
                    with candidate.attempt("does not compile"):
                        candidate.kernel = job.finish()
                        candidate.runner = Runner(candidate.kernel._kernel)
                    Job.stop([job])
                    yield running.pop(job)
        finally:
            Job.stop(running)

    def _supply(self) -> None:
        """Candidates that take the same arguments share one list of them."""
        made: dict[str, list[Any]] = {}
        # What one candidate writes is a result of them all: another may be wrong in leaving it alone.
        results = {each.name for candidate in self._left() for each in candidate.runner.parameters if each.written}
        for candidate in self._left():
            candidate.runner.parameters = [
                each._replace(written=each.name in results) for each in candidate.runner.parameters
            ]
            parameters = [candidate.runner.parameters[index] for index in candidate.runner.passed]
            kind = repr(parameters)
            if kind in made:
                pass
            elif self._given is not None:
                made[kind] = self._given
            elif self._settings.supply_prog is not None:
                described = candidate.kernel.params
                supplied = self._settings.supply_prog([described[index] for index in candidate.runner.passed])
                made[kind] = [_arrays.adopted(value) for value in supplied]
            else:
                way_out = "tune inside `with set_autotune_inputs(...)`, or give supply_prog"
                made[kind] = candidate.runner.make_inputs(self._settings.supply_type, way_out)
            candidate.inputs = made[kind]
            with candidate.attempt("refuses the inputs"):
                candidate.runner.kernel.outputs_for(tuple(candidate.inputs))

    def _find_answers(self) -> None:
        """Gives each candidate the results that it must match."""
        find = self._vote if self._settings.ref_prog is None else self._ask_reference
        find()
        # An output that held the answer before the run would let through a kernel that writes nothing.
        spoilt: dict[int, list[Any]] = {}
        for candidate in self._left():
            if id(candidate.inputs) not in spoilt:
                spoilt[id(candidate.inputs)] = self._without_answers(candidate)
        if any(spoilt.values()):
            for candidate in self._left():
                candidate.inputs = spoilt[id(candidate.inputs)] or candidate.inputs
            find()

    def _without_answers(self, candidate: Candidate) -> list[Any]:
        """Its inputs, with other values in those that equal their expected result. Empty if there is none."""
        runner = candidate.runner
        inputs = dict(zip(runner.passed, candidate.inputs, strict=True))
        solved = []
        for index in runner.written(candidate.inputs).keys() & candidate.expected.keys():
            try:
                self._settings.tolerance.check("", inputs[index], candidate.expected[index])
            except AssertionError:
                continue
            solved.append(index)
        if not solved or len(solved) < len(candidate.expected):  # Else an idle kernel fails on the other results.
            return []
        return [_arrays.scramble(value) if index in solved else value for index, value in inputs.items()]

    def _ask_reference(self) -> None:
        answers: dict[int, Results] = {}
        for candidate in self._left():
            if id(candidate.inputs) not in answers and self._settings.ref_prog is not None:
                answers[id(candidate.inputs)] = candidate.runner.expected(self._settings.ref_prog, candidate.inputs)
            candidate.expected = answers[id(candidate.inputs)]

    def _comparable(self, candidates: list[Candidate]) -> set[int]:
        """The results that are alike in all of them, unlike scratch whose shape is tuned."""
        columns = enumerate(zip_longest(*(candidate.runner.parameters for candidate in candidates)))
        return {index for index, column in columns if column.count(column[0]) == len(column) and column[0].written}

    def _parties(
        self, candidates: list[Candidate], common: set[int], agrees: Callable[[Candidate, Results, Results], bool]
    ) -> list[tuple[Results, list[Candidate]]]:
        """The different answers, each with the candidates that give it."""
        parties: list[tuple[Results, list[Candidate]]] = []
        for candidate in candidates:
            with candidate.attempt("fails to run"):
                results = {index: value for index, value in self._run(candidate).items() if index in common}
                party = next((members for answer, members in parties if agrees(candidate, results, answer)), None)
                if party is None:
                    parties.append((results, [candidate]))
                else:
                    party.append(candidate)
        return parties

    def _vote(self) -> None:
        """With no reference, the answer is the one that most candidates give."""
        groups: dict[str, list[Candidate]] = {}
        is_one_group = bool(self._comparable(self._left()))  # Else those with results of one shape vote by themselves.
        for candidate in self._left():
            groups.setdefault("" if is_one_group else repr(candidate.runner.parameters), []).append(candidate)
        for group in groups.values():
            self._vote_among(group)

    def _vote_among(self, candidates: list[Candidate]) -> None:
        common = self._comparable(candidates)
        parties = self._parties(candidates, common, self._agrees)
        parties.sort(key=lambda party: -len(party[1]))
        if len(parties) > 1 and len(parties[0][1]) == len(parties[1][1]):
            (answer, [first, *_]), (other, [second, *_]) = parties[:2]
            with second.attempt("differs"):
                self._compare(second, other, answer)
            raise Error(
                f"the configurations of `{self._name}` give different results, and none has a majority. Against "
                f"{first.config}, {second.config} {second.failure}\n  hint: give ref_prog, to say which is right"
            )
        if parties:
            answer = self._closest_answer(parties[0][1], common) or parties[0][0]
            for candidate in candidates:
                candidate.expected = answer

    def _closest_answer(self, majority: list[Candidate], common: set[int]) -> Results | None:
        """Their answers may differ in a few elements. The best leaves the fewest as they were, then has most votes."""
        if not self._ranks_errors or len(majority) == 1:
            return None
        parties = self._parties(majority, common, lambda *compared: self._excess(*compared) <= _NOISE)

        def merit(party: tuple[Results, list[Candidate]]) -> tuple[int, int]:
            answer, members = party
            before = members[0].runner.arguments(members[0].inputs)
            return -sum(_arrays.count_equal(value, before[index]) for index, value in answer.items()), len(members)

        return max(parties, key=merit)[0] if len(parties) > 1 else None

    def _excess(self, candidate: Candidate, results: Results, expected: Results) -> float:
        excess, parameters = self._settings.tolerance.excess, candidate.runner.parameters
        return max((excess(parameters[index].name, results[index], expected[index]) for index in expected), default=0)

    def _require_idle_gpu(self, candidate: Candidate) -> None:
        if self.was_disturbed and candidate.runner.kernel.device != "cpu":
            raise Error("the GPU is still busy with a configuration that timed out")

    def _run(self, candidate: Candidate) -> Results:
        self._require_idle_gpu(candidate)
        device = gpu_of(candidate.inputs)
        torch = sys.modules.get("torch")

        def finish_queued_work() -> None:
            if torch is not None and candidate.runner.kernel.device != "cpu" and torch.cuda.is_initialized():
                torch.cuda.synchronize(device)

        def work() -> Results:
            results = candidate.runner.run(candidate.inputs)
            finish_queued_work()
            return results

        finish_queued_work()  # The job's thread has another current stream.
        job = Job(work, self._settings.timeout)
        try:
            return job.finish()
        finally:
            self.was_disturbed |= not job.done()
            Job.stop([job])

    def _compare(self, candidate: Candidate, results: Results, expected: Results) -> None:
        manual = self._settings.manual_check_prog
        if manual is None:
            candidate.runner.compare(results, expected, self._settings.tolerance)
        elif expected:
            check_by_hand(manual, results, expected)

    def _agrees(self, candidate: Candidate, results: Results, expected: Results) -> bool:
        try:
            self._compare(candidate, results, expected)
        except AssertionError:
            return False
        return True

    def _check(self, candidate: Candidate) -> None:
        with candidate.attempt("fails to run"):
            results = self._run(candidate)
            with candidate.attempt("is wrong" if self._settings.ref_prog else "differs from most others"):
                self._compare(candidate, results, candidate.expected)
                if self._ranks_errors:
                    candidate.excess = self._excess(candidate, results, candidate.expected)
        self._check_accuracy(candidate)

    def _check_accuracy(self, candidate: Candidate) -> None:
        if candidate.failure is None and candidate.excess > self._most_excess:
            candidate.latency = None
            candidate.failure = (
                f"is far less accurate than another: an element is out by {candidate.excess:.3g} times the tolerance"
            )

    def _best(self) -> Candidate:
        """The fastest that passes a second check. A race may not, nor anything on a GPU that has had a fault."""
        for candidate in sorted(self._left(), key=lambda candidate: candidate.latency or 0):
            self._check(candidate)
            if candidate.failure is None:
                return candidate
        raise Error(f"no configuration of `{self._name}` works:\n{self._failures()}")
