"""Source of the user's own, in the target's language, and calls into it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tegula.language._dtype import DType
from tegula.language._errors import core, error, plain_text, shown, unsupported, whole
from tegula.language._known_functions import known_function
from tegula.language._trace import builder, current
from tegula.language._values import Address, Descriptor, Expr, Storage, converted, node, operand, pointer

__all__ = [
    "CUDASourceCodeKernel",
    "access_ptr",
    "address_of",
    "annotate_compile_flags",
    "call_extern",
    "call_pure_extern",
    "import_source",
    "tvm_access_ptr",
    "type_annotation",
]


def address_of(element: Any) -> Address:
    """The place of `X[r, c]`, for a foreign function, which may read and write there, or for an instruction."""
    return Address(core.pinned(builder(), operand(element, "T.address_of")), "T.address_of")


def access_ptr(
    base: Any,
    access_type: str | int = "r",
    *extents: Any,
    offset: Any = 0,
    extent: Any = None,
    ignore_last_ndim: int = 0,
) -> Address:
    """The place of an element, or of a buffer's or a region's first. A foreign function only reads through an "r"."""
    return pointer(base, access_type, offset, whole(ignore_last_ndim, "ignore_last_ndim", 0))


def type_annotation(dtype: Any) -> DType:
    """The dtype, for T.tvm_access_ptr."""
    return DType(dtype)


def tvm_access_ptr(ptype: Any, data: Any, offset: Any, extent: Any, rw_mask: int) -> Address:
    """T.access_ptr of the element that lies `offset` elements of `ptype` after the start of `data`."""
    buffer = data._buffer if isinstance(data, Storage) else data
    operand(buffer, "T.tvm_access_ptr")
    wanted, own = DType(ptype).bits, buffer.dtype.bits
    if wanted % own:
        raise unsupported(f"an offset in {ptype} may split an element of {shown(buffer)}", "point into a T.view of it")
    return pointer(buffer, rw_mask, offset * (wanted // own))


def import_source(source: str | None = None) -> None:
    """Puts C++, CUDA or Metal source before the kernels, for T.call_extern to call."""
    if source is not None:
        core.import_source(builder(), _source_text(source))


def _source_text(source: Any) -> str:
    if not isinstance(source, str) or "\0" in source:
        raise error(f"source must be text with no NUL character, not {shown(source)}")
    return plain_text(source)


def annotate_compile_flags(flags: str | Sequence[str]) -> None:
    """Adds to `compile_flags` from the body."""
    configs, key = current().pass_configs, "tl.device_compile_flags"
    configs[key] = [configs.get(key, []), flags]


def _argument(value: Any) -> Any:
    if isinstance(value, Storage):
        value = address_of(value._buffer)
    if isinstance(value, Address):
        return core.Pointer(value._point, value._writes)
    if isinstance(value, Descriptor):
        raise unsupported("a foreign function cannot be given a TMA descriptor", "load the tile with T.tma_copy")
    if isinstance(value, str):
        raise unsupported(f"a foreign function cannot be given the text {shown(value)}", "put it in the source")
    return node(value)


def call_extern(*arguments: Any, dtype: Any = None, span: None = None) -> Any:
    """`T.call_extern(dtype, name, *arguments)` calls a function of imported source or of the target's language.

    The arguments are scalars and pointers. With the dtype "handle" or "void" there is no result.
    """
    if dtype is not None:
        arguments = dtype, *arguments
    if len(arguments) < 2 or not isinstance(arguments[1], str):
        raise error("T.call_extern takes the result's dtype, the function's name, and then its arguments")
    kind, name, *given = arguments
    result = None if isinstance(kind, str) and kind in ("handle", "void", "") else DType(kind)
    if not any(isinstance(value, (Address, Storage)) for value in given) and (
        known := known_function(name, len(given))
    ):
        value = known(*given)
        return None if result is None or value is None else converted(value, result)
    passed = [_argument(value) for value in given]
    returned = core.call_foreign(builder(), plain_text(name), passed, result and result._code)
    return None if returned is None else Expr(returned)


call_pure_extern = call_extern


def CUDASourceCodeKernel(
    *blocks: Any,
    threads: Any = None,
    source_code_or_path: str | os.PathLike[str],
    entry_name: str = "main_kernel",
    cluster_dims: Any = None,
    prelude: str | None = None,
) -> None:
    """A launch of a kernel in CUDA C++. It is passed the tensors in order of name, and then the dynamic sizes so."""
    from tegula.language._control import Kernel  # It imports this module.

    source = os.fspath(source_code_or_path)
    if "__global__" not in source:
        try:
            source = Path(source).expanduser().read_text(encoding="utf-8")
        except (OSError, ValueError) as failure:
            raise error(f"source_code_or_path is neither a CUDA kernel nor a readable file: {failure}") from None
    with Kernel(*blocks, threads=threads, cluster_dims=cluster_dims):
        core.call_source_kernel(builder(), _source_text(f"{prelude or ''}\n{source}"), plain_text(entry_name))
