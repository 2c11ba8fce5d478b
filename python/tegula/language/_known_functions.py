"""The functions of C, CUDA and TileLang's runtime that the language has too. Calls of them run on every target."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from tegula.language import _math, _threads
from tegula.language._values import converted

_Function = Callable[..., Any]

_UNARY = (
    "acos acosh asin asinh atan atanh ceil cos cosh erf exp exp2 exp10 floor log log1p log2 log10 nearbyint rsqrt sin "
    "sinh sqrt tan tanh trunc"
)
_BINARY = "atan2 copysign fmod hypot pow"
_APPROXIMATE = "cos exp exp10 log log2 log10 sin tan"
_MODES = ("rn", "rz", "ru", "rd")


def _on(dtype: str, function: _Function, count: int = 1) -> tuple[int, _Function]:
    """A function whose parameters all have that type."""
    return count, lambda *operands: function(*(converted(value, dtype) for value in operands))


def _with_mode(function: _Function, mode: str) -> _Function:
    return lambda *operands: function(*operands, mode)


def _as_bits(dtype: str) -> _Function:
    return lambda value: _math.reinterpret(value, dtype)


def _rounded_to(dtype: str, mode: str) -> _Function:
    """A float32 as a float of 16 bits. Where the nearest lies on the wrong side, its neighbour is the answer."""

    def rounded(value: Any) -> Any:
        nearest = converted(value, dtype)
        if mode == "rn":
            return nearest
        back, bits = converted(nearest, "float32"), _math.reinterpret(nearest, "uint16")
        too_large = _math.abs(back) > _math.abs(value)
        if mode == "rz":
            return _math.reinterpret(converted(bits - too_large, "uint16"), dtype)
        is_wrong = back < value if mode == "ru" else back > value
        step = _math.if_then_else(too_large, -1, 1)
        return _math.reinterpret(converted(bits + step * is_wrong, "uint16"), dtype)

    return rounded


def _whole_number(rounding: _Function, dtype: str) -> _Function:
    """As CUDA converts: the result saturates, and NaN gives 0."""

    def convert(value: Any) -> Any:
        limit = 2.0 ** (32 if dtype == "uint32" else 31)
        inside = converted(rounding(_math.max(value, 0.0 if dtype == "uint32" else -limit)), dtype)
        outside = _math.if_then_else(_math.isnan(value), converted(0, dtype), _math.max_value(dtype))
        return _math.if_then_else(value < limit, inside, outside)

    return convert


def _permute_bytes(low: Any, high: Any, selector: Any) -> Any:
    pool = converted(high, "uint64") << 32 | low
    picked = [converted(pool >> (selector >> 4 * place & 7) * 8 & 255, "uint32") << 8 * place for place in range(4)]
    return picked[0] | picked[1] | picked[2] | picked[3]


def _shuffle(function: _Function) -> _Function:
    return lambda mask, value, lane, width=32: function(value, lane, width, mask)


def _scalar_functions() -> dict[str, tuple[int, _Function]]:
    """Each with the number of its arguments."""
    table = {}
    plain = {name: (getattr(_math, name), 1) for name in _UNARY.split()}
    plain |= {name: (getattr(_math, name), 2) for name in _BINARY.split()}
    plain |= {"fabs": (_math.abs, 1), "rint": (_math.nearbyint, 1), "fmax": (_math.max, 2), "fmin": (_math.min, 2)}
    for name, (function, count) in plain.items():
        table[f"{name}f"] = _on("float32", function, count)
        table[name] = count, function  # C++ has one for each type.
    for name in _APPROXIMATE.split():
        table[f"__{name}f"] = _on("float32", getattr(_math, f"__{name}"))
    exact = {"add": ("add", 2), "sub": ("sub", 2), "mul": ("mul", 2), "div": ("fdiv", 2), "rcp": ("frcp", 1)}
    exact |= {"sqrt": ("fsqrt", 1), "maf": ("fmaf", 3)}
    for mode, to_whole in zip(_MODES, (_math.nearbyint, _math.trunc, _math.ceil, _math.floor), strict=True):
        for name, (own, count) in exact.items():
            table[f"__f{name}_{mode}"] = _on("float32", _with_mode(getattr(_math, f"ieee_{own}"), mode), count)
        table[f"__float2half_{mode}"] = _on("float32", _rounded_to("float16", mode))
        table[f"__float2bfloat16_{mode}"] = _on("float32", _rounded_to("bfloat16", mode))
        table[f"__float2int_{mode}"] = _on("float32", _whole_number(to_whole, "int32"))
        table[f"__float2uint_{mode}"] = _on("float32", _whole_number(to_whole, "uint32"))
    for suffix, dtype in (("", "uint32"), ("ll", "uint64")):
        for name, function in (("popc", _math.popcount), ("clz", _math.clz), ("ffs", _math.__ffs)):
            table[f"__{name}{suffix}"] = _on(dtype, function)
    return table | {
        "fmaf": table["__fmaf_rn"],
        "__float2half": table["__float2half_rn"],
        "__float2bfloat16": table["__float2bfloat16_rn"],
        "__half2float": _on("float16", lambda value: converted(value, "float32")),
        "__bfloat162float": _on("bfloat16", lambda value: converted(value, "float32")),
        "__float_as_int": _on("float32", _as_bits("int32")),
        "__float_as_uint": _on("float32", _as_bits("uint32")),
        "__int_as_float": _on("int32", _as_bits("float32")),
        "__uint_as_float": _on("uint32", _as_bits("float32")),
        "__saturatef": _on("float32", lambda value: _math.clamp(value, 0.0, 1.0)),
        "__umulhi": _on("uint32", lambda a, b: converted(a, "uint64") * b >> 32, 2),
        "__mulhi": _on("int32", lambda a, b: converted(a, "int64") * b >> 32, 2),
        "__byte_perm": _on("uint32", _permute_bytes, 3),
        "__fns": (3, _math.__fns),
        "min": (2, _math.min),
        "max": (2, _math.max),
    }


_SCALAR = _scalar_functions()
_OF_THREADS: dict[str, _Function] = {
    "__shfl_sync": _shuffle(_threads.shfl_sync),
    "__shfl_up_sync": _shuffle(_threads.shfl_up),
    "__shfl_down_sync": _shuffle(_threads.shfl_down),
    "__shfl_xor_sync": _shuffle(_threads.shfl_xor),
    "__all_sync": lambda mask, predicate: _threads.all_sync(predicate, mask),
    "__any_sync": lambda mask, predicate: _threads.any_sync(predicate, mask),
    "__ballot_sync": lambda mask, predicate: _threads.ballot_sync(predicate, mask),
    "__match_any_sync": lambda mask, value: _threads.match_any_sync(value, mask),
    "__activemask": _threads.activemask,
    "__syncthreads_count": _threads.syncthreads_count,
    "__syncthreads_and": _threads.syncthreads_and,
    "__syncthreads_or": _threads.syncthreads_or,
    "__syncthreads": lambda: _threads.sync_threads(),
    "__syncwarp": _threads.sync_warp,
    "tl::get_lane_idx": _threads.get_lane_idx,
    "tl::get_warp_idx": _threads.get_warp_idx,
    "tl::get_warp_idx_sync": _threads.get_warp_idx_sync,
    "tl::get_warp_group_idx": _threads.get_warp_group_idx,
    **{
        f"tl::warp_reduce_{name}": getattr(_threads, f"warp_reduce_{name}")
        for name in ("sum", "max", "min", "bitand", "bitor")
    },
}


def known_function(name: str, count: int) -> _Function | None:
    """The language's own way to call `name` with `count` scalars, if it has one."""
    if name in _SCALAR:
        return _SCALAR[name][1] if _SCALAR[name][0] == count else None
    try:
        inspect.signature(_OF_THREADS[name]).bind(*range(count))
    except (KeyError, TypeError):
        return None
    return _OF_THREADS[name]
