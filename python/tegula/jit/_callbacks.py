"""Functions of the user's that edit generated source before it is compiled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tegula._core import Error
from tegula._target import Target

Callback = Callable[[str, Target], str]
Edit = Callable[[str, str, bool], str]

_registered: dict[str, Callback] = {}
"""By the family of the target."""


def _registrar(family: str, language: str) -> Callable[..., Any]:
    def register(func: Callback | bool | None = None, override: bool = True) -> Any:
        if func is None or isinstance(func, bool):
            return lambda function: register(function, override if func is None else func)
        if not callable(func):
            raise Error(f"a callback must be a function of the source and the target, but got {func!r}")
        if not override and family in _registered:
            raise Error(f"{language} already has a callback\n  hint: pass override=True")
        _registered[family] = func
        return func

    register.__doc__ = f"From now on, `func(source, target)` gives the {language} to compile. It is also a decorator."
    return register


register_cuda_postproc = _registrar("cuda", "CUDA C++")
register_metal_postproc = _registrar("metal", "Metal source")
register_c_postproc = _registrar("llvm", "C++ for `cpu`")
register_hip_postproc = _registrar("hip", "HIP C++")


def current_edit() -> Edit | None:
    """Applies the callbacks that are registered now, also to the variants that a kernel compiles later."""
    callbacks = dict(_registered)

    def edit(source: str, name: str, is_usual: bool) -> str:
        target = Target(name)
        if target.kind.name not in callbacks:
            return source
        edited = callbacks[target.kind.name](source, target)
        if not isinstance(edited, str):
            raise Error(f"a callback must return the source, but gave {edited!r}")
        return edited

    return edit if callbacks else None
