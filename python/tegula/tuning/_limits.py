"""What a device can reach, measured by three small kernels that each need only one of its resources."""

# mypy: disable-error-code="no-untyped-def, valid-type"

import functools

import tegula.language as T
from tegula import _core
from tegula.interop._arrays import TensorSupplyType
from tegula.jit.kernel import compile
from tegula.tuning._timing import Plan
from tegula.tuning._trial import Runner

_BLOCK = 4096
_ROUNDS = 256


def _copying(size: int) -> T.PrimFunc:
    @T.prim_func
    def copy_probe(A: T.Tensor(size), B: T.Tensor(size)):
        with T.Kernel(size // _BLOCK, threads=256) as block:
            T.copy(A[block * _BLOCK : (block + 1) * _BLOCK], B[block * _BLOCK : (block + 1) * _BLOCK])

    return copy_probe


def _multiplying_and_adding(size: int) -> T.PrimFunc:
    @T.prim_func
    def arithmetic_probe(A: T.Tensor(size), B: T.Tensor(size)):
        with T.Kernel(size // _BLOCK, threads=256) as block:
            values = T.alloc_fragment(_BLOCK, "float32")
            T.copy(A[block * _BLOCK], values)
            for _ in T.serial(_ROUNDS // 8):
                for i in T.Parallel(_BLOCK):
                    values[i] = functools.reduce(lambda x, _: x * 0.75 + 0.5, range(8), values[i])
            T.copy(values, B[block * _BLOCK])

    return arithmetic_probe


def _multiplying_matrices(size: int, dtype: T.dtype, is_roomy: bool) -> T.PrimFunc:
    sums = "int32" if "int" in dtype else "float64" if dtype == "float64" else "float32"
    rows, columns, depth = (128, 256, 1024 // dtype.bits) if is_roomy and dtype.bits < 64 else (64, 64, 32)

    @T.prim_func
    def matrix_probe(
        A: T.Tensor((size, size), dtype), B: T.Tensor((size, size), dtype), C: T.Tensor((size, size), sums)
    ):
        with T.Kernel(size // columns, size // rows, threads=2 * rows) as (x, y):
            a, b = T.alloc_shared((rows, depth), dtype), T.alloc_shared((columns, depth), dtype)
            c = T.alloc_fragment((rows, columns), sums)
            T.clear(c)
            for k in T.Pipelined(size // depth, num_stages=3):
                T.copy(A[y * rows, k * depth], a)
                T.copy(B[x * columns, k * depth], b)
                T.gemm(a, b, c, transpose_B=True)
            T.copy(c, C[y * rows, x * columns])

    return matrix_probe


@functools.cache
def measured_limit(resource: str, target: str, dtype: str) -> float:
    """The bytes of "memory", or the operations of "matrix" or "arithmetic", in a second."""
    on_host = target == "cpu"
    if resource == "memory":
        program = _copying(1 << (25 if on_host else 26))
    elif resource == "arithmetic":
        program = _multiplying_and_adding(1 << (20 if on_host else 24))
    else:
        is_roomy = not on_host and _core.device_facts(target, False, None, dtype)[2] >= 160 << 10
        program = _multiplying_matrices(512 if on_host else 4096, T.dtype(dtype), is_roomy)
    work = _core.count_work(program.program, {}, {})
    amount = {"memory": work.bytes, "matrix": work.matrix_operations, "arithmetic": work.other_operations}[resource]
    runner = Runner(compile(program, target=target, simulate=False)._kernel)
    milliseconds: float = runner.time(runner.make_inputs(TensorSupplyType.One, ""), Plan(5, 25, return_mode="min"))
    return 1e3 * amount / milliseconds
