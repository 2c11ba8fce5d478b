"""Tuning results on disk. docs/tuning.md gives the format, of which every version must stay readable."""

from __future__ import annotations

import contextlib
import json
import math
import operator
import os
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tegula import _core

_FORMAT = "tegula-tuning"
_VERSION = 1
_MOST_BYTES = 64 << 20


class Trial(NamedTuple):
    """How one configuration fared: its milliseconds, or why it cannot be chosen."""

    config: dict[str, Any]
    latency: float | None = None
    failure: str | None = None


class Record(NamedTuple):
    """A tuning run. At least one trial has a latency."""

    trials: list[Trial]
    ref_latency: float | None
    defaults: object = None
    """The tolerances that were left to the tuner, which the key does not tell. None in a file that does not say."""
    checked: Sequence[list[int]] = ()
    """The lists of dynamic extents on which the fastest trial has been checked."""
    schedule: int = 0
    """The fastest trial's value of the option `tegula.schedule`, or 0 for the compiler's own choice."""

    def ranking(self) -> list[int]:
        """The trials that passed, fastest first."""
        passed = [(trial.latency, index) for index, trial in enumerate(self.trials) if trial.latency is not None]
        return [index for _, index in sorted(passed)]


def path_for(key: str) -> Path | None:
    folder = os.fsdecode(_core.cache_folder())
    return Path(folder, "tuning", f"{key}.json") if folder else None


def _milliseconds(value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not 0 <= value < math.inf:
        raise ValueError(value)
    return float(value)


def _trial(entry: dict[str, Any]) -> Trial:
    trial = Trial(dict(entry["config"]), _milliseconds(entry.get("milliseconds")), entry.get("failure"))
    if not isinstance(trial.failure, str if trial.latency is None else type(None)):
        raise ValueError(entry)
    return trial


def read(path: Path, key: str) -> Record | None:
    """None unless the file is this user's own, whole, for this key, and of a version known here."""
    try:
        if not path.is_file() or path.stat().st_uid != os.geteuid() or path.stat().st_size > _MOST_BYTES:
            return None
        document = json.loads(path.read_bytes())
        if (document["format"], document["version"], document["key"]) != (_FORMAT, _VERSION, key):
            return None
        trials = [_trial(entry) for entry in document["candidates"]]
        reference = _milliseconds(document.get("reference_milliseconds"))
        checked = [[*map(operator.index, sizes)] for sizes in document.get("checked", ())]
        record = Record(
            trials, reference, document.get("defaults"), checked, operator.index(document.get("schedule", 0))
        )
    except (OSError, ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return None
    return record if record.ranking() else None


def _shown(value: object) -> object:
    return value if value is None or isinstance(value, (int, str)) else repr(value)


def write(path: Path, key: str, record: Record, about: dict[str, object]) -> None:
    """Replaces the file in one step. Warns if it cannot."""
    candidates = [
        {"config": {name: _shown(value) for name, value in config.items()}}
        | ({"failure": failure} if latency is None else {"milliseconds": latency})
        for config, latency, failure in record.trials
    ]
    document = {"format": _FORMAT, "version": _VERSION, "key": key, **about}
    document |= {"reference_milliseconds": record.ref_latency, "defaults": record.defaults, "candidates": candidates}
    if record.checked:
        document["checked"] = list(record.checked)
    if record.schedule:
        document["schedule"] = record.schedule
    part = None
    try:
        path.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.parent.mkdir(0o700, exist_ok=True)
        descriptor, part = tempfile.mkstemp(".part", dir=path.parent)
        with open(descriptor, "w", encoding="ascii") as file:
            json.dump(document, file, indent=1)
        os.replace(part, path)
    except OSError as failure:
        if part is not None:
            with contextlib.suppress(OSError):
                os.unlink(part)
        warnings.warn(
            f"the tuning result is not kept in {path.parent}: {failure.strerror}", RuntimeWarning, stacklevel=2
        )
