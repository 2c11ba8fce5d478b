"""The ways to name a target."""

from __future__ import annotations

import json
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, ClassVar

from tegula._core import Error


def _name_of(target: object) -> str:
    if isinstance(target, str) and not target.lstrip().startswith("{"):
        kind, *options = target.split() or [""]
        pairs = (option.lstrip("-").partition("=") for option in options)
        return _name_of({name: value for name, _, value in pairs} | {"kind": kind}) if options else kind
    if isinstance(target, str):
        try:
            target = json.loads(target)
        except ValueError as failure:
            raise Error(f"the target {target!r} is not valid JSON: {failure}") from None
    elif hasattr(target, "export"):  # The target of an installed TVM.
        target = dict(target.export())
    if not isinstance(target, Mapping) or not isinstance(target.get("kind"), str):
        raise Error(
            f"target must be a string such as 'cpu' or 'cuda:sm_90a', or a dict with a 'kind', but got {target!r}"
        )
    kind, architecture = target["kind"], target.get("arch") or target.get("mcpu")  # TVM's word for AMD's.
    return f"{kind}:{architecture}" if kind in ("cuda", "hip") and architecture else str(kind)


class Target(str):
    """A target's name, with the members of TVM's class. It takes a name, or a dict with a "kind" and an "arch"."""

    __slots__ = ()
    _entered: ClassVar[list[Target]] = []

    def __new__(cls, target: object, host: object = None) -> Target:
        return super().__new__(cls, _name_of(target))

    @property
    def kind(self) -> Any:
        """Its `name` is TVM's for the family, such as "cuda", "metal" or "llvm"."""
        family = self.partition(":")[0]
        return SimpleNamespace(name={"cpu": "llvm", "metal4": "metal"}.get(family, family))

    @property
    def arch(self) -> str:
        """Such as "sm_90a", or empty."""
        return self.partition(":")[2].partition("+")[0]

    @property
    def attrs(self) -> dict[str, str]:
        """It holds "arch", if the name has one."""
        return {"arch": self.arch} if self.arch else {}

    @property
    def keys(self) -> list[str]:
        """The family, and whether it is a "cpu" or a "gpu"."""
        return ["cpu"] if self.kind.name in ("llvm", "c") else [self.kind.name, "gpu"]

    def export(self) -> dict[str, str]:
        """The dict that names it."""
        return {"kind": self.kind.name, **self.attrs}

    @classmethod
    def current(cls, allow_none: bool = True) -> Target | None:
        """That of the innermost `with target:`, which is then the default."""
        if not cls._entered and not allow_none:
            raise Error("there is no current target\n  hint: write `with Target(...):` round the call")
        return cls._entered[-1] if cls._entered else None

    def __enter__(self) -> Target:
        self._entered.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._entered.pop()
