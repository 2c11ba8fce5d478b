"""Helpers for tests of kernels."""

from __future__ import annotations

import random
import sys

import numpy as np

from tegula.interop import _arrays

__all__ = ["set_random_seed"]


def set_random_seed(seed: int = 42) -> None:
    """Seeds the inputs that the profiler makes, `random`, NumPy's global generator, and PyTorch if it is imported."""
    np.random.seed(seed)
    random.seed(seed)
    _arrays.seed = seed
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
