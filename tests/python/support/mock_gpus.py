"""What the scenarios for the mocks of CUDA and HIP share. Device memory is the host's, and every kernel copies."""

import ast
import ctypes

import numpy as np

import tegula
import tegula.language as T

pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class MockDriver:
    def __init__(self, name):
        self.library = ctypes.CDLL(name)
        self.library.mock_take_events.restype = ctypes.c_char_p

    def configure(self, **settings):
        for name, value in settings.items():
            ctypes.c_int.in_dll(self.library, f"mock_{name}").value = value

    def events(self, call=None):
        """The calls since the last time."""
        taken = ast.literal_eval(self.library.mock_take_events().decode())
        return [event for event in taken if call in (None, event["call"])]


def move_tensor(address, device):
    """Sets the kind and the index of the device in a DLTensor."""
    (ctypes.c_int32 * 2).from_address(address + 8)[:] = device


def moved(capsule, device):
    move_tensor(pointer_in(capsule, b"dltensor"), device)
    return capsule


class OnDevice:
    """A NumPy array that says through DLPack that it is on a GPU."""

    kind, stream = 2, 1  # DLPack's numbers for CUDA, and for its default stream.

    def __init__(self, array, device=0):
        self.array, self.index, self.address = array, device, array.ctypes.data

    def __dlpack_device__(self):
        return self.kind, self.index

    def __dlpack__(self, stream):
        assert stream == self.stream
        return moved(self.array.__dlpack__(), self.__dlpack_device__())


def copy_program():
    n = T.dynamic("n")

    @T.prim_func
    def copy(A: T.Tensor((n,), "float32"), B: T.Tensor((n,), "float32"), scale: T.float32):
        with T.Kernel(T.ceildiv(n, 256), threads=64) as block:
            for i in T.Parallel(256):
                B[block * 256 + i] = A[block * 256 + i] * scale

    return copy


def vectors(size=1024):
    return np.arange(size, dtype="float32"), np.zeros(size, "float32")


def reversal():
    """Two launches with a workspace between them."""
    n = T.dynamic("n")

    @T.prim_func
    def twice(A: T.Tensor((n,), "float32"), B: T.Tensor((n,), "float32")):
        between = T.alloc_global((n,), "float32")
        with T.Kernel(n) as i:
            between[i] = A[i]
        with T.Kernel(n) as i:
            B[i] = between[n - 1 - i]

    return twice


def meeting():
    n = T.dynamic("n")

    @T.prim_func
    def meet(A: T.Tensor((n,), "float32"), B: T.Tensor((n,), "float32")):
        with T.Kernel(n) as i:
            B[i] = 1
            T.sync_grid()
            A[i] = B[n - 1 - i]

    return meet


def tuned_copy():
    @tegula.autotune(configs=[{"tile": 64}, {"tile": 512}, {"tile": 256}], ref_prog=lambda a: a, warmup=0, rep=0)
    @tegula.jit(out_idx=-1)
    def tiled(tile):
        @T.prim_func
        def copy(A: T.Tensor((1024,), "float32"), B: T.Tensor((1024,), "float32")):
            with T.Kernel(1024 // tile, threads=64) as block:
                for i in T.Parallel(tile):
                    B[block * tile + i] = A[block * tile + i]

        return copy

    return tiled
