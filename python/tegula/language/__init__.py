"""The tile language, by convention `import tegula.language as T`."""

from typing import Any as _Any

from tegula.language._annotations import *  # noqa: F403
from tegula.language._attributes import *  # noqa: F403
from tegula.language._by_hand import *  # noqa: F403
from tegula.language._control import *  # noqa: F403
from tegula.language._dtype import DType as _DType
from tegula.language._dtype import is_dtype_name as _is_dtype_name
from tegula.language._dtype_names import *  # noqa: F403
from tegula.language._emitters import *  # noqa: F403
from tegula.language._expressions import *  # noqa: F403
from tegula.language._foreign import *  # noqa: F403
from tegula.language._functions import *  # noqa: F403
from tegula.language._instructions import *  # noqa: F403
from tegula.language._interface import *  # noqa: F403
from tegula.language._launches import *  # noqa: F403
from tegula.language._layouts import *  # noqa: F403
from tegula.language._math import *  # noqa: F403
from tegula.language._matrices import *  # noqa: F403
from tegula.language._memory import *  # noqa: F403
from tegula.language._ordering import *  # noqa: F403
from tegula.language._queries import *  # noqa: F403
from tegula.language._refused import refused as _refused_name
from tegula.language._roles import *  # noqa: F403
from tegula.language._schedulers import *  # noqa: F403
from tegula.language._statements import *  # noqa: F403
from tegula.language._tensor_memory import *  # noqa: F403
from tegula.language._threads import *  # noqa: F403
from tegula.language._tiles import *  # noqa: F403
from tegula.language._values import Expr as _Expr
from tegula.language._vectors import *  # noqa: F403

PrimExpr = _Expr

__all__ = [_name for _name in dir() if not _name.startswith("_")]


def __getattr__(name: str) -> _Any:
    if _is_dtype_name(name):  # There are too many vector types to list.
        return _DType(name)
    return _refused_name(name, __all__)
