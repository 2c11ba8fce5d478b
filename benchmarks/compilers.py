"""The compilers that can enter a case. Each gives its configurations, with a function that builds a kernel from one."""

import builtins
import importlib.util
import threading
from functools import cache, partial
from types import ModuleType
from unittest import mock

import tegula
from examples.attention import attention
from examples.gemm import matmul

_tracing = threading.RLock()


def _tegula(case, target):
    def build(config):
        return tegula.compile(case.program(**config), target=target, pass_configs=case.pass_configs)

    return case.configs, build


def _triton(case, target):
    from benchmarks import triton_kernels

    program = getattr(case.program, "func", None)
    if program is matmul:
        return triton_kernels.GEMM_TILES, lambda config: triton_kernels.Gemm(**config)
    if program is attention:
        causal = case.program.args[-1]
        return triton_kernels.ATTENTION_TILES, lambda config: triton_kernels.Attention(causal, **config)
    return [], None


@cache
def under_tilelang(name):
    """A second copy of one of this repository's modules, from the same file, in which `tegula` means `tilelang`."""

    def redirect(wanted, outer=None, inner=None, names=(), level=0):
        if wanted.startswith("examples."):
            return under_tilelang(wanted)
        if wanted.partition(".")[0] == "tegula":
            wanted = "tilelang" + wanted.removeprefix("tegula")
        return builtins.__import__(wanted, outer, inner, names, level)

    spec = importlib.util.find_spec(name)
    module = ModuleType(name)
    vars(module).update(__file__=spec.origin, __builtins__=vars(builtins) | {"__import__": redirect})
    spec.loader.exec_module(module)
    return module


def _build_with_tilelang(name, config):
    config = dict(config)
    with _tracing:
        twins = under_tilelang("benchmarks.cases")
        case = next(case for case in twins.CASES if case.name == name)
        policy = getattr(twins.T.GemmWarpPolicy, config.pop("policy", "Square"))
        with mock.patch.object(twins.T, "gemm", partial(twins.T.gemm, policy=policy)):
            program = case.program(**config)
    return twins.tegula.compile(program, target="cuda", pass_configs=case.pass_configs)


def _tilelang(case, target):
    # TileLang refuses an accumulator that feeds another GEMM unless both are told to give each warp whole rows.
    hint = {"policy": "FullRow"} if getattr(case.program, "func", None) is attention else {}
    return [config | hint for config in case.configs], partial(_build_with_tilelang, case.name)


COMPILERS = {"tegula": _tegula, "triton": _triton, "tilelang": _tilelang}


def installed():
    return [name for name in COMPILERS if importlib.util.find_spec(name) is not None]
