"""TileLang's names that exist here only to say what to write instead."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable
from typing import NoReturn

from tegula.language._advice import INSTEAD
from tegula.language._errors import closest, unsupported


class PartOfProgram:
    """What a visitor is shown. Asking whether it is of a refused kind means that the visitor needs to see more."""


class Refused:
    """Raises UnsupportedError when it is called. Its members are refused likewise, so a library may patch them."""

    def __init__(self, name: str, instead: str) -> None:
        self._name = name
        self._instead = instead

    def __call__(self, *arguments: object, **keywords: object) -> NoReturn:
        raise unsupported(f"{self._name} is not supported", f"use {self._instead}")

    def __getattr__(self, name: str) -> Refused:
        if name.startswith("__") or "_name" not in vars(self):
            raise AttributeError(name)
        return Refused(f"{self._name}.{name}", self._instead)

    def __repr__(self) -> str:
        return self._name

    def __bool__(self) -> bool:
        return False

    # An annotation or a test of a value's class does not use it.

    def __or__(self, other: object) -> Refused:
        return self

    __ror__ = __getitem__ = __or__
    __iter__ = __call__

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, PartOfProgram) and self()

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (type(self._name, (), {"__new__": staticmethod(self)}),)


def refused(name: str, known: Iterable[str]) -> Refused:
    for instead, patterns in INSTEAD.items():
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns.split()):
            return Refused(f"T.{name}", instead)
    close = None if name.startswith("_") else closest(name, known)
    hint = f"\n  hint: did you mean T.{close}?" if close else ""
    raise AttributeError(f"module 'tegula.language' has no attribute {name!r}{hint}")
