"""Schedules as data, which tell TileLang how to divide a sequential kernel between warps.

A kernel means the same without its schedule, and the compiler makes its own. So these only keep their arguments.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from tegula.language._errors import error, shown

# fmt: off
__all__ = [
    "WSID", "WSInstr", "WSOpRef", "WSPipeline", "WSRole", "WSSchedule", "WSScope", "WSSync", "WSSyncKind",
    "annotate_ws_pipeline_depth", "annotate_ws_schedule", "ws_op",
]
# fmt: on

WSID = "tl.ws_op_id"


@dataclass
class WSRole:
    """A named range of warps."""

    name: str
    _: KW_ONLY
    warps_lo: int
    warps_hi: int
    max_nreg: int = 0


@dataclass
class WSPipeline:
    """Buffers that pass between roles, with `depth` copies of each."""

    name: str
    buffers: Sequence[Any]
    depth: int


class WSInstr:
    """One step of a role."""


@dataclass
class WSOpRef(WSInstr):
    """The statement that has this T.WSID."""

    id: str


class WSSyncKind(enum.Enum):
    """What a role does to a pipeline."""

    PRODUCER_ACQUIRE = enum.auto()
    PRODUCER_COMMIT = enum.auto()
    CONSUMER_WAIT = enum.auto()
    CONSUMER_RELEASE = enum.auto()


def _step(kind: WSSyncKind) -> Any:
    def step(cls: Any, pipeline: str, stage: int = 0) -> Any:
        """A step of the kind that this method is named for."""
        return cls(kind, pipeline, stage)

    return classmethod(step)


@dataclass
class WSSync(WSInstr):
    """A wait or a signal on a pipeline."""

    kind: WSSyncKind
    pipeline: str
    stage: int = 0

    producer_acquire, producer_commit, consumer_wait, consumer_release = map(_step, WSSyncKind)


@dataclass
class WSScope:
    """The steps of each role in one loop."""

    ROOT: ClassVar[str] = "tl.ws_scope_root"

    id: str
    bodies: Mapping[str, Sequence[WSInstr | str]]


@dataclass
class WSSchedule:
    """The roles, pipelines and scopes of one launch."""

    num_warps: int
    roles: Sequence[WSRole]
    pipelines: Sequence[WSPipeline]
    scopes: Sequence[WSScope]


def annotate_ws_schedule(schedule: WSSchedule) -> None:
    """Has no effect. The launch keeps the threads of its T.Kernel."""
    if not isinstance(schedule, WSSchedule):
        raise error(f"T.annotate_ws_schedule takes a T.WSSchedule, not {shown(schedule)}")


def annotate_ws_pipeline_depth(depth_map: Mapping[Any, int]) -> None:
    """Has no effect."""


def ws_op(op_id: str) -> contextlib.AbstractContextManager[None]:
    """A `with` block that only names its statements, for a T.WSSchedule."""
    return contextlib.nullcontext()
