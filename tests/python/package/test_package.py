"""What every user of the package meets: its docstrings and its import."""

import enum
import inspect
import os
import subprocess
import sys
from types import ModuleType

import pytest

import tegula


def undocumented(owner, path):
    names = owner.__all__ if isinstance(owner, ModuleType) else [name for name in vars(owner) if name[0] != "_"]
    for name in names:
        thing = getattr(owner, name)
        # Constants, such as dtypes and the members of an enumeration, have their class's.
        if not (callable(thing) or isinstance(thing, ModuleType | property)) or isinstance(thing, enum.Enum):
            continue
        lines = (thing.__doc__ or "").splitlines()
        # The extension gives each function its signature, which is no description.
        if not any(line.strip() and not line.startswith((f"{name}(", "(self)")) for line in lines):
            yield f"{path}.{name}"
        if isinstance(thing, ModuleType) or (inspect.isclass(thing) and thing.__module__.startswith("tegula")):
            yield from undocumented(thing, f"{path}.{name}")


def test_every_public_name_has_a_docstring():
    assert list(undocumented(tegula, "tegula")) == []


def run_python(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *arguments]
    run = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_import_starts_no_thread_and_opens_no_driver_or_large_library():
    code = """
import os, sys
import ml_dtypes, numpy  # NumPy's BLAS may start threads of its own.
def state():
    libraries = {line.split("/")[-1].strip() for line in open("/proc/self/maps") if ".so" in line}
    return len(os.listdir("/proc/self/task")), libraries
threads, before = state()
import tegula, tegula.language, tegula.__main__
assert state()[0] == threads
print(*state()[1] - before, *{"torch", "matplotlib", "jax", "cupy", "tqdm"} & set(sys.modules))
"""
    new = run_python(code).split()
    assert any(name.startswith("_core") for name in new)
    assert [name for name in new if ".so" not in name or name.startswith(("libcuda", "libnv", "libvulkan"))] == []


def test_import_teaches_numpy_the_narrow_floats_and_leaves_the_rest_for_later():
    code = """
import sys, tegula, numpy
assert numpy.zeros(3, "bfloat16").itemsize == 2 and numpy.dtype("float8_e4m3fn").itemsize == 1
print(*{"tegula.ops", "tegula.tuning.tuner", "tegula._plot", "tegula.interop._custom_op"} & set(sys.modules))
assert set(tegula.__all__) <= set(dir(tegula))
from tegula import *
assert ops.matmul and autotune is autotuner.autotune and callable(plot_layout) and callable(custom_op)
"""
    assert run_python(code).split() == []
