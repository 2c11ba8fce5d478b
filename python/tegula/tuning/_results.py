"""Finds the result of a search that has been run before, and otherwise runs it and keeps the result.

Calls share a result if their dynamic sizes round up to the same powers of two, which is a bucket. A configuration may
be right only for multiples of its tile, or only up to some size. So the winner is checked, though not timed, on a size
that is unlike those that it has been checked on, and the other candidates are if it fails.
"""

from __future__ import annotations

import copy
import functools
import hashlib
import json
import math
import os
from collections.abc import Hashable, Sequence
from contextlib import suppress
from types import CodeType
from typing import Any

from tegula import _core
from tegula._settings import logger, simulate_or_default, target_or_default
from tegula.interop import _arrays
from tegula.jit._keys import key_of
from tegula.jit._request import all_flags, output_indices, request
from tegula.jit.kernel import JITKernel
from tegula.math import next_power_of_2
from tegula.tuning import _tuning_file
from tegula.tuning._search import Candidate, Search, Settings
from tegula.tuning._trial import Runner, gpu_of
from tegula.tuning._tuning_file import Record

Buckets = dict[Hashable, tuple[Record, dict[int, JITKernel]]]
"""The results that one tuned function has in memory, each with the kernels of its `_witnesses`."""
_MOST_CHECKED = 256
"""Of the sizes that a result remembers."""
_STEPS = 32
"""Into which a bucket is divided. A size that only grows is checked once in each."""


def _describe(value: Any, dynamic_axes: Sequence[int] = ()) -> str:
    if not _arrays.is_array(value):
        return "scalar"
    extents = (
        f"up to {next_power_of_2(max(extent, 1))}" if axis in dynamic_axes else str(extent)
        for axis, extent in enumerate(value.shape)
    )
    return f"{_arrays.dtype_name(value)}[{', '.join(extents)}]"


def _dynamic_axes(candidate: Candidate, arrays: Sequence[Any]) -> list[list[int]]:
    """Of each argument."""
    parameters = candidate.program.params
    outputs = {index % len(parameters) for index in output_indices(candidate.program, candidate.options["out_idx"])}
    shapes = [parameter.shape for index, parameter in enumerate(parameters) if index not in outputs]
    if len(shapes) != len(arrays):
        return [[] for _ in arrays]
    return [
        [axis for axis, extent in enumerate(shape[: len(getattr(value, "shape", ()))]) if not isinstance(extent, int)]
        for shape, value in zip(shapes, arrays, strict=True)
    ]


def _code_of(function: Any) -> object:
    """Changes when a function is edited, and not when it is moved."""
    if isinstance(function, functools.partial):
        return _code_of(function.func), [_code_of(value) for value in (*function.args, *function.keywords.values())]
    if isinstance(function, CodeType):
        return function.co_code.hex(), function.co_names, [_code_of(constant) for constant in function.co_consts]
    if hasattr(function, "__code__"):
        return _code_of(function.__code__)
    if function is None or isinstance(function, (int, float, str)):
        return function
    return getattr(function, "__name__", type(function).__name__)


def _digest(candidate: Candidate) -> object:
    if candidate.failure is not None:
        return None
    options = candidate.options
    program, passes, _ = request(candidate.program, options["target"], options["pass_configs"])
    outputs = output_indices(candidate.program, options["out_idx"])
    flags = all_flags(candidate.program, options["pass_configs"], options["compile_flags"])
    return hashlib.sha256(_core.program_key(program, passes)).hexdigest(), outputs, flags


def _key(about: dict[str, object], settings: Settings, digests: list[object]) -> str:
    checks = [_code_of(each) for each in (settings.ref_prog, settings.manual_check_prog, settings.supply_prog)]
    checks += [settings.skip_check, settings.supply_type.name, repr(settings.tolerance)]
    return hashlib.sha256(json.dumps([about, checks, digests]).encode()).hexdigest()


def _stored(name: str, key: str, settings: Settings, count: int) -> Record | None:
    path = _tuning_file.path_for(key)
    if path is None or not os.path.exists(path):
        return None
    record = _tuning_file.read(path, key)
    if record is None or len(record.trials) != count:
        logger.warning("%s is damaged, another user's or a newer release's, so `%s` is tuned again", path, name)
        return None
    if record.defaults not in (None, settings.defaults):
        return None
    logger.info("%s: using the tuning result in %s", name, path)
    return record


def _step(size: int) -> int:
    """Which part of its bucket it is in. Like a bucket, a part ends at a round number."""
    return (2 * _STEPS * size - 1) // next_power_of_2(max(size, 1))


def _covers(record: Record, sizes: Sequence[int]) -> bool:
    """Whether each size is no more ragged than those checked, and in a step from their smallest to their largest."""
    for size, checked in zip(sizes, zip(*record.checked, strict=False), strict=False):
        divisor = math.gcd(*checked)
        if math.gcd(size, divisor) != divisor or not _step(min(checked)) <= _step(size) <= _step(max(checked)):
            return False
    return bool(record.checked) or not sizes


def _witnesses(record: Record, settings: Settings) -> set[int]:
    """The winner. With no reference it must agree with the slowest, which is the least likely to skip work."""
    ranking = record.ranking()
    return {ranking[0]} if settings.ref_prog or settings.skip_check else {ranking[0], ranking[-1]}


def _loads(candidates: list[Candidate], index: int, record: Record, kernels: dict[int, JITKernel]) -> bool:
    """Gives a candidate the kernel that the record is for, and says whether it compiles."""
    candidate, schedule = candidates[index], record.schedule if index == record.ranking()[0] else 0
    with candidate.attempt("does not compile"):
        candidate.kernel = kernels.get(index) or candidate.compile(schedule)
    return candidate.failure is None


def best_kernel(
    name: str, candidates: list[Candidate], settings: Settings, inputs: Sequence[Any] | None, buckets: Buckets
) -> JITKernel:
    traced = next((candidate for candidate in candidates if candidate.failure is None), None)
    if traced is None:
        return _chosen(candidates, Search(name, candidates, settings, inputs).run())
    arrays = [_arrays.adopted(value) for value in inputs or ()]
    axes = _dynamic_axes(traced, arrays)
    sizes = [int(value.shape[axis]) for value, own in zip(arrays, axes, strict=True) for axis in own]
    target, simulate = target_or_default(traced.options["target"]), simulate_or_default(traced.options["simulate"])
    device = _core.device_name(target, simulate, gpu_of(arrays))
    described = list(map(_describe, arrays, axes))
    programs = ((key_of("configs", each.config), each.failure or each.program) for each in candidates)
    bucket = device, *described, *programs
    record, kernels = buckets.get(bucket, (None, {}))
    if record and (settings.skip_check or _covers(record, sizes)):
        return kernels[record.ranking()[0]]

    about: dict[str, object] = {"device": device, "arguments": described}
    digests = [_digest(each) for each in candidates]
    key = _key(about, settings, digests)
    record = record or _stored(name, key, settings, len(candidates))
    if record is None and sizes:  # A file may be for exactly these sizes.
        exact = _key({**about, "arguments": list(map(_describe, arrays))}, settings, digests)
        record = _stored(name, exact, settings, len(candidates))
        record = record and record._replace(checked=[sizes])
    if record and not _loads(candidates, record.ranking()[0], record, kernels):
        record = None
    search, found = Search(name, candidates, settings, inputs), None
    if record is None:
        found = record = search.run()
    elif not settings.skip_check and not _covers(record, sizes):
        is_right = _is_still_right(name, candidates, settings, inputs, record, kernels)
        if is_right is not None:
            found = record if is_right else search.run_again(record)
        else:  # These values cannot tell, but the caller keeps the kernel for every later call with this shape.
            with suppress(Exception):
                exact_inputs = Runner(candidates[record.ranking()[0]].kernel._kernel).with_whole_numbers(arrays)
                search = Search(name, candidates, settings, exact_inputs)
                is_right = _is_still_right(name, candidates, settings, exact_inputs, record, kernels)
                if is_right is not None:
                    found = record if is_right else search.run(record)
    if found:
        is_same = (found.ranking()[0], found.schedule) == (record.ranking()[0], record.schedule)
        checked = [*(record.checked if is_same else ()), sizes][-_MOST_CHECKED:]
        record = found._replace(checked=checked if sizes else ())
        if (path := _tuning_file.path_for(key)) and not search.was_disturbed:
            _tuning_file.write(path, key, record, {"function": name, **about})
    if sizes:
        loaded = (index for index in _witnesses(record, settings) if hasattr(candidates[index], "kernel"))
        buckets[bucket] = record, {index: candidates[index].kernel for index in loaded}
    return _chosen(candidates, record)


def _is_still_right(
    name: str,
    candidates: list[Candidate],
    settings: Settings,
    inputs: Sequence[Any] | None,
    record: Record,
    kernels: dict[int, JITKernel],
) -> bool | None:
    """Whether the winner passes, which costs far less than to check every candidate. None if the inputs cannot tell."""
    others = _witnesses(record, settings) - {record.ranking()[0]}
    if not all(_loads(candidates, index, record, kernels) for index in others):
        return False
    witnesses = [copy.copy(candidates[index]) for index in _witnesses(record, settings)]
    return Search(name, witnesses, settings, inputs).confirms()


def _chosen(candidates: list[Candidate], record: Record) -> JITKernel:
    best = record.ranking()[0]
    kernel = candidates[best].kernel
    kernel.trials = [trial._replace(config=each.config) for each, trial in zip(candidates, record.trials, strict=True)]
    kernel.config, kernel.latency, _ = kernel.trials[best]
    kernel.ref_latency = record.ref_latency
    return kernel
