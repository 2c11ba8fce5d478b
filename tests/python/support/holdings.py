"""What a process holds, for the tests of leaks. It needs Linux."""

import gc
import os
from pathlib import Path

import numpy as np


def holdings():
    """Resident KiB, then the counts of mappings, open files, threads and Python's objects."""
    gc.collect()
    objects = len(gc.get_objects())  # First, since with PyTorch loaded the list itself takes over a megabyte.
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 10
    mappings = Path("/proc/self/maps").read_text().count("\n")
    counts = [len(os.listdir(f"/proc/self/{folder}")) for folder in ("fd", "task")]
    return np.array([resident, mappings, *counts, objects])
