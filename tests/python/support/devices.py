"""Which devices are present, and how to use one where it is."""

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


def hopper(program, **keywords):
    """Compiles for the GPU if there is one that runs wgmma, and else for the simulator."""
    real = _core.gpu_present() and _core.device_name("cuda", False, None).startswith("cuda:sm_90a")
    return tegula.compile(program, out_idx=-1, target="cuda:sm_90a", simulate=not real, **keywords)
