"""Which devices are present, and how to use one where it is."""

import numpy as np
import pytest

import tegula
from tegula import _core


def is_present(target):
    try:
        tegula.to_device([0], target)
    except tegula.UnsupportedError:
        return False
    return True


needs_vulkan = pytest.mark.skipif(not is_present("vulkan"), reason="there is no Vulkan device")


# The cost model would give a kernel of a test's small size a simpler schedule.
PERSISTENT = {"tegula.schedule": 1}


def on_host(result):
    """As a NumPy array. A kernel with no tensor input leaves its results on the GPU."""
    return np.asarray(result.cpu() if hasattr(result, "cpu") else result)


def hopper(program, pass_configs=None, **keywords):
    """Compiles with a producer team: for the GPU if there is one that runs wgmma, and else for the simulator."""
    keywords["pass_configs"] = PERSISTENT | (pass_configs or {})
    real = _core.gpu_present() and _core.device_name("cuda", False, None).startswith("cuda:sm_90a")
    return tegula.compile(program, out_idx=-1, target="cuda:sm_90a", simulate=not real, **keywords)


def ring_of(kernel, stages):
    """How the report names the ring of a loop with these stages, to which the compiler may have added."""
    choices = [entry.choice for entry in kernel.report.schedule]
    return f"ring of {stages + sum(int(choice.split()[0]) for choice in choices if choice.endswith('than asked'))}"
