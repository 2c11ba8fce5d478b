"""Argmax, top-k and sort agree with NumPy's stable sort: in ties, signed zeros, NaN and each type's extremes."""

import numpy as np
import pytest

import tegula
import tegula.language as T


def awkward(rng, shape, dtype):
    if np.dtype(dtype).kind == "f":
        pool = [0.0, -0.0, np.inf, -np.inf, np.nan, *rng.normal(size=40)]
    else:
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        pool = [least, least, most, 0, *rng.integers(least, most, 20, dtype)]
    return rng.choice(np.array(pool, dtype), shape)


def stable_order(x, dim, descending):
    if not descending:
        return np.argsort(x, dim, kind="stable")
    return np.flip(x.shape[dim] - 1 - np.argsort(np.flip(x, dim), dim, kind="stable"), dim)


def assert_same_elements(found, expected):
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(np.signbit(found), np.signbit(expected))


def compiled(program, target, **options):
    return tegula.compile(program, target=target, simulate=target != "cpu", **options)


def all_orders(shape, dtype, dim, k, descending, allocate):
    few = tuple(k if axis == dim else extent for axis, extent in enumerate(shape))
    one = tuple(extent for axis, extent in enumerate(shape) if axis != dim) or (1,)

    @T.prim_func
    def main(
        X: T.Tensor(shape, dtype),
        Extreme: T.Tensor(one, "int64"),
        Top: T.Tensor(few, dtype),
        TopAt: T.Tensor(few, "int32"),
        Sorted: T.Tensor(shape, dtype),
        SortedAt: T.Tensor(shape, "int16"),
    ):
        with T.Kernel(1, threads=64):
            x = allocate(shape, dtype)
            at = T.alloc_fragment(few, "int32")
            T.copy(X, x)
            (T.reduce_argmax if descending else T.reduce_argmin)(x, Extreme, dim)
            T.topk(x, Top, at, dim, largest=descending)
            T.sort(x, x, SortedAt, dim, descending)
            T.copy(at, TopAt)
            T.copy(x, Sorted)

    return main


@pytest.mark.parametrize(
    "target, shape, dtype, dim, k, descending, allocate",
    [
        ("cpu", (5, 37), "float32", 1, 4, True, T.alloc_fragment),
        ("cpu", (3, 21, 2), "float64", 1, 20, False, T.alloc_shared),
        ("cpu", (2, 4), "uint64", 0, 2, True, T.alloc_fragment),
        ("cpu", (3, 1), "int8", 1, 1, False, T.alloc_fragment),
        ("cuda:sm_90a", (8, 64), "float32", 1, 6, True, T.alloc_fragment),
        ("cuda:sm_80", (100,), "int32", 0, 50, False, T.alloc_shared),
        ("cuda:sm_80", (19, 6), "uint32", 0, 3, True, T.alloc_shared),
        ("metal", (6, 24), "float16", 1, 3, False, T.alloc_fragment),
    ],
)
def test_orders_are_numpys(target, shape, dtype, dim, k, descending, allocate, rng):
    kernel = compiled(all_orders(shape, dtype, dim, k, descending, allocate), target, out_idx=[1, 2, 3, 4, 5])
    for x in [*(awkward(rng, shape, dtype) for _ in range(3)), np.zeros(shape, dtype)]:
        extreme, top, top_at, ordered, ordered_at = kernel(x)
        expected = stable_order(x, dim, descending)
        np.testing.assert_array_equal(extreme, (np.argmax if descending else np.argmin)(x, dim))
        np.testing.assert_array_equal(ordered_at, expected)
        np.testing.assert_array_equal(top_at, expected.take(range(k), dim))
        assert_same_elements(ordered, np.take_along_axis(x, expected, dim))
        assert_same_elements(top, ordered.take(range(k), dim))


def test_a_router_picks_experts_from_a_product_in_registers(compile_for, rng):
    @T.prim_func
    def route(X: T.Tensor((64, 32), "float16"), W: T.Tensor((32, 64), "float16"), Chosen: T.Tensor((64, 4), "int32")):
        with T.Kernel(1, threads=128):
            x, w = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            scores = T.alloc_fragment((64, 64), "float32")
            T.copy(X, x)
            T.copy(W, w)
            T.gemm(x, w, scores, clear_accum=True)
            T.topk(scores, indices=Chosen)

    x, w = (rng.integers(-3, 4, shape).astype("float16") for shape in [(64, 32), (32, 64)])
    kernel = compile_for(route, out_idx=-1)
    np.testing.assert_array_equal(kernel(x, w), stable_order(x.astype("float32") @ w, 1, True)[:, :4])
    assert kernel.report.conversions == []


def test_a_region_is_sorted_in_place(compile_for, rng):
    @T.prim_func
    def main(X: T.Tensor((3, 20), "float32")):
        with T.Kernel(1, threads=32):
            x = T.alloc_shared((3, 20), "float32")
            T.copy(X, x)
            T.sort(x[1, 2:15])
            T.copy(x, X)

    x = rng.normal(size=(3, 20)).astype("float32")
    expected = x.copy()
    expected[1, 2:15].sort()
    compile_for(main)(x)
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize(
    "operation, message",
    [
        (lambda X, x: T.sort(X), "`X` is neither"),
        (lambda X, x: T.sort(x, dim=2), "dim is 2"),
        (lambda X, x: T.topk(x), "needs a buffer"),
        (lambda X, x: T.topk(x[:, :8], X), "takes 300 elements of each line"),
        (lambda X, x: T.sort(x, X[:, :8]), r"gives the shape \(4, 300\)"),
        (lambda X, x: T.reduce_argmax(x, T.alloc_fragment(4, "uint8")), "indices up to 299"),
        (lambda X, x: T.reduce_argmin(x, X[:, 0]), "`X` is float32"),
    ],
)
def test_misuse_is_refused(operation, message):
    with pytest.raises(tegula.Error, match=message):

        @T.prim_func
        def main(X: T.Tensor((4, 300), "float32")):
            with T.Kernel(1):
                x = T.alloc_fragment((4, 300), "float32")
                T.copy(X, x)
                operation(X, x)
