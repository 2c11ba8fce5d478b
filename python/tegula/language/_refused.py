"""TileLang's names that exist here only to say what to write instead."""

from __future__ import annotations

import fnmatch
from typing import NoReturn

from tegula.language._errors import unsupported

_INSTEAD = {
    "T.gemm and T.copy": (
        "tcgen05_* alloc_tmem *_blockscaled tma_gather4 tma_scatter4 tvm_mfma* tvm_rdna_* ptx_* cp_async_barrier_noinc "
        "ldg* stg* lds* sts* alloc_descriptor tvm_bmma_sync *IntrinEmitter"
    ),
    "T.macro and T.reinterpret": "call_extern import_source CUDASourceCodeKernel",
    "T.reduce_* or T.warp_reduce_*": "attr evaluate comm_reducer tvm_thread_allreduce call_intrin",
    "a dense T.gemm": "gemm_sp",
    "T.Kernel": "ClusterKernel copy_cluster alloc_cluster_barrier annotate_ws_schedule",
}


class Refused:
    """Raises UnsupportedError when it is called or looked into."""

    def __init__(self, name: str, instead: str) -> None:
        self._name = name
        self._instead = instead

    def __call__(self, *arguments: object, **keywords: object) -> NoReturn:
        raise unsupported(f"{self._name} is not supported", f"use {self._instead}")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self()


def refused(name: str) -> Refused:
    for instead, patterns in _INSTEAD.items():
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns.split()):
            return Refused(f"T.{name}", instead)
    raise AttributeError(f"module 'tegula.language' has no attribute {name!r}")
