"""The Metal runtime on a mock Mac. It remembers the device, so each scenario is a process: `scenarios.py NAME`."""

import gc
import os
import sys
import tempfile

import numpy as np
import pytest
from system import Mac

import tegula
import tegula.language as T

N = T.dynamic("N")


@T.prim_func
def scale(X: T.Tensor((N,), "float32"), Y: T.Tensor((N,), "float32"), factor: T.float32):
    T.annotate_restrict_buffers(X, Y)
    scratch = T.alloc_global((N,), "float32")
    with T.Kernel(T.ceildiv(N, 64), threads=64) as block:
        for i in T.Parallel(64):
            scratch[block * 64 + i] = X[block * 64 + i] * factor
    with T.Kernel(T.ceildiv(N, 32), threads=32) as block:
        T.device_assert(factor > 0, "no factor")
        T.copy(scratch[block * 32 : block * 32 + 32], Y[block * 32 : block * 32 + 32])


@T.prim_func
def product(A: T.Tensor((32, 32), "float16"), C: T.Tensor((32, 32), "float32")):
    with T.Kernel(1, threads=32):
        T.gemm(A, A, C, clear_accum=True)


def floats(memory, size):
    return memory[: size.view("int32")[0] * 4].view("float32")


def first_launch(x, y, factor, size, scratch, failure):
    floats(scratch, size)[:] = floats(x, size) * factor.view("float32")[0]


def second_launch(x, y, factor, size, scratch, failure):
    failure[0] |= factor.view("float32")[0] <= 0
    floats(y, size)[:] = floats(scratch, size)


def calls():
    mac = Mac(family=1008, system=(14, 5, 0))
    mac.kernels |= {"scale_kernel": first_launch, "scale_kernel_1": second_launch}
    kernel = tegula.compile(scale, target="metal")
    assert [(library["language"], library["safe"]) for library in mac.libraries] == [((3, 0), True)]

    x, y = np.arange(100, dtype="float32"), np.zeros(100, "float32")
    x.flags.writeable = False
    kernel(x, y, 0.5)
    np.testing.assert_array_equal(y, x / 2)
    assert mac.dispatches == [("scale_kernel", (2, 1, 1), (64, 1, 1)), ("scale_kernel_1", (4, 1, 1), (32, 1, 1))]
    # Tensors that overlap lie in one buffer.
    mac.kernels["scale_kernel"] = lambda *slots: (
        first_launch(*slots),
        mac.faults.extend(["apart"] * (not np.shares_memory(*slots[:2]))),
    )
    kernel(y[:96], y[3:99], 4)
    np.testing.assert_array_equal(y, [0, 0.5, 1, *x[:96] * 2, 49.5])
    kernel(x[:0], y[:0], 1)
    assert len(mac.dispatches) == 4
    if (child := os.fork()) == 0:
        with pytest.raises(tegula.UnsupportedError, match="after a fork"):
            kernel(y, y, 1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

    with pytest.raises(tegula.Error, match=r"scenarios\.py:\d+: assertion failed: no factor"):
        kernel(y, y, 0)
    mac.run_error = "GPU hang"
    with pytest.raises(tegula.Error, match=r"scale\(\): the kernel failed on the GPU: GPU hang"):
        kernel(y, y, 1)
    mac.most_threads = 32
    with pytest.raises(tegula.UnsupportedError, match=r"64 threads in a block, but .* only 32"):
        tegula.compile(scale, target="metal")
    mac.compile_error = "program_source:3: no"
    with pytest.raises(tegula.Error, match="Metal could not compile `scale`:\nprogram_source:3: no"):
        tegula.compile(scale, target="metal")
    del kernel
    gc.collect()
    assert mac.kinds_alive() == ["queue"]
    return mac


def choice(reason, probes, **machine):
    mac = Mac(**machine)
    kernels = [tegula.compile(product, target=target) for target in ("auto", "metal4")]
    languages = [(4, 0)] * probes + [(3, 0) if reason else (4, 0)] * 2
    assert [library["language"] for library in mac.libraries] == languages
    assert all(library["safe"] for library in mac.libraries)
    for kernel in kernels:
        assert kernel.target == ("metal" if reason else "metal4")
        assert ("matmul2d" in kernel.get_kernel_source()) == (not reason)
        assert reason in str(kernel.report)
    return mac


def refusal(reason, **machine):
    mac = Mac(**machine)
    with pytest.raises(tegula.UnsupportedError, match=f"no Metal device: {reason}"):
        tegula.compile(product, target="metal")
    return mac


def exported(target, **machine):
    """A file for metal4 holds the kernel for metal too, and the Mac that loads it chooses."""
    mac = Mac(**machine)
    mac.kernels |= {"scale_kernel": first_launch, "scale_kernel_1": second_launch}
    with tempfile.NamedTemporaryFile() as file:
        tegula.compile(scale, out_idx=1, target="metal4", simulate=True).save(file.name)
        kernel = tegula.load(file.name)
    assert (kernel.target, kernel._kernel.last_edition().lowered.target) == (target, "metal")
    x = np.arange(100, dtype="float32")
    np.testing.assert_array_equal(kernel(x[1:], 2), x[1:] * 2)
    with pytest.raises(tegula.Error, match="assertion failed: no factor"):
        kernel(x, 0)
    return mac


def stored(target, **machine):
    """The first release's file opens, and its kernel is launched with the sizes of the call."""
    mac, seen = Mac(**machine), []
    mac.kernels["main_kernel"] = lambda *launch: seen.append(launch)
    kernel = tegula.load(os.path.join(os.path.dirname(__file__), "../../stored/metal4.tegula"))
    assert kernel.target == target and "kernel void main_kernel(" in kernel.kernel_source
    assert kernel(np.ones((40, 64), "float16"), 0.5).shape == (40,) and len(seen) == 1
    return mac


SCENARIOS = {
    "stored_m5": lambda: stored("metal4"),
    "stored_m4": lambda: stored("metal", family=1009),
    "exported_m5": lambda: exported("metal4"),
    "exported_other_layout": lambda: exported("metal", probe="other layout"),
    "calls": calls,
    "m5": lambda: choice("", 1),
    "m4": lambda: choice("Apple M4 is older than the M5", 0, family=1009),
    "old_system": lambda: choice("older than macOS 26.2", 0, system=(26, 1, 0)),
    "other_layout": lambda: choice("another lane layout", 1, probe="other layout"),
    "wrong_product": lambda: choice("product was wrong", 1, probe="wrong product"),
    "intel": lambda: refusal("it needs an M1", family=0),
    "guest": lambda: choice("Paravirtual device is older than the M5", 0, family=1005, guest=True),
    "old_guest": lambda: refusal("a virtual machine needs macOS 15", family=1005, system=(14, 7, 0), guest=True),
    "intel_guest": lambda: refusal("it needs an M1", family=0, guest=True),
}

if __name__ == "__main__":
    faults = SCENARIOS[sys.argv[1]]().faults
    assert not faults, "\n".join(faults)
