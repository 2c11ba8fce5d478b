"""Chooses the fastest right configuration of a kernel, and remembers it."""

from tegula.tuning._tuning_file import Trial
from tegula.tuning.tuner import AutoTuner, AutotuneResult, TunedFunction, autotune, set_autotune_inputs

__all__ = ["AutoTuner", "AutotuneResult", "Trial", "TunedFunction", "autotune", "set_autotune_inputs"]
