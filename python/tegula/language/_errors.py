"""Errors at the user's line, and checks of arguments that must be known while tracing."""

from __future__ import annotations

import operator
import os
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from tegula import _core

core: Any = _core.builder
_PACKAGE = os.path.dirname(os.path.dirname(__file__))


class WrongType(_core.Error, TypeError):
    """A TypeError in a traced function, such as a keyword that an operation does not take."""


class WrongName(_core.Error, AttributeError):
    """An AttributeError in a traced function, such as a name that the language does not have."""


def closest(name: str, known: Iterable[str]) -> str | None:
    """The known name that `name` may be a misspelling of."""
    import difflib  # Slow to import, and needed only for a mistake.

    return next(iter(difflib.get_close_matches(name, list(known), n=1)), None)


def error(problem: str, hint: str = "", *, where: str = "", kind: type[Exception] = _core.Error) -> Exception:
    where = where or core.user_line()
    is_own = where.startswith(_PACKAGE + os.sep)  # The tuner or the command line made the call, for the user.
    return kind((problem if is_own else f"{where}: {problem}") + (f"\n  hint: {hint}" if hint else ""))


def unsupported(problem: str, hint: str = "") -> Exception:
    return error(problem, hint, kind=_core.UnsupportedError)


def shown(value: object) -> str:
    """A value as a message quotes it."""
    return repr(value) if type(value).__module__.startswith("tegula.") else reprlib.repr(value)


def whole(value: Any, role: str, least: int = -(2**31)) -> int:
    """A compile-time integer that fits 32 bits."""
    try:
        number = operator.index(value)
    except (TypeError, _core.Error):
        raise error(f"{role} must be an integer known at compile time, not {shown(value)}") from None
    if not least <= number < 2**31:
        raise error(f"{role} must be from {least} to {2**31 - 1}, not {number}")
    return number


def wholes(values: Any, role: str, least: int = -(2**31)) -> list[int]:
    """One compile-time integer or a sequence of them, as a list."""
    return [whole(value, role, least) for value in (values if isinstance(values, (tuple, list, range)) else [values])]


def flag(value: Any, role: str) -> bool:
    """A compile-time truth value."""
    try:
        return bool(value)
    except _core.Error:
        raise error(f"{role} must be known at compile time, not {shown(value)}") from None


def one_of(value: object, role: str, choices: Any) -> str:
    if not isinstance(value, str) or value not in choices:
        raise error(f"{role} must be one of {', '.join(map(repr, choices))}, not {shown(value)}")
    return value


def annotated(annotations: object, **defaults: Any) -> list[Any]:
    """For each keyword, the entry of that name in an operation's `annotations`, or else the keyword's value."""
    entries = annotations if isinstance(annotations, Mapping) else {}
    return [entries.get(name, default) for name, default in defaults.items()]


def plain_text(value: object) -> str:
    """Any text, in a form that can be encoded."""
    return str(value).encode("utf-8", "backslashreplace").decode()
