"""Integer helpers for choosing tile sizes and grids."""

import operator

__all__ = ["cdiv", "next_power_of_2"]


def cdiv(a: int, b: int) -> int:
    """`a / b` rounded up, for a positive `b`."""
    return (a + b - 1) // b


def next_power_of_2(x: int) -> int:
    """The least power of two that is at least `x`."""
    return 1 << max(operator.index(x) - 1, 0).bit_length()
