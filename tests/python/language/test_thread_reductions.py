"""TVM's reduction across threads."""

import numpy as np
import pytest

import tegula
import tegula.language as T


def reducing(threads, axes):
    shape = threads[::-1]

    @T.prim_func
    def program(X: T.Tensor((2, *shape), "int32"), Y: T.Tensor((3, 2, *shape), "int32")):
        with T.Kernel(1, threads=threads):
            x, y, z = T.get_thread_bindings()
            along = [T.get_thread_binding(axis) for axis in axes]
            found = T.alloc_local((3,), "int32")
            for step in T.serial(2):
                value = X[step, z, y, x]
                total = T.comm_reducer(lambda a, b: a + b, [0])
                with T.attr(total, "reduce_scope", T.reinterpret(T.uint64(0), dtype="handle")):
                    T.tvm_thread_allreduce(T.uint32(1), value, value % 3 != 0, found[0], *along, dtype="handle")
                ends = T.comm_reducer(lambda low, high, least, most: (T.min(low, least), T.max(high, most)), [999, 0])
                with T.attr(ends, "reduce_scope", 0):
                    T.tvm_thread_allreduce(2, value, value, True, found[1], found[2], *along)
                for i in T.serial(3):
                    Y[i, step, z, y, x] = found[i]

    return program


@pytest.mark.parametrize("threads, axes", [((2, 32, 1), [1]), ((12, 4, 2), [0, 2])])
def test_every_thread_gets_the_fold_along_the_named_axes(threads, axes, compile_for, rng):
    x = rng.integers(0, 999, (2, *threads[::-1]), dtype="int32")
    found = compile_for(reducing(threads, axes), out_idx=1)(x)
    along = {"axis": tuple(3 - axis for axis in axes), "keepdims": True}
    for ours, expected in zip(found, [(x * (x % 3 != 0)).sum(**along), x.min(**along), x.max(**along)], strict=True):
        np.testing.assert_array_equal(ours, np.broadcast_to(expected, x.shape))


def test_a_fold_inside_a_warp_needs_no_shared_memory():
    assert "shared" not in reducing((32, 4, 1), [0]).script().lower()


def test_a_fold_needs_its_reducer():
    with pytest.raises(tegula.Error, match="has no reducer"):

        @T.prim_func
        def program(X: T.Tensor((1,), "int32")):
            with T.Kernel(1):
                T.tvm_thread_allreduce(1, 1, True, X[0], T.get_thread_binding())
