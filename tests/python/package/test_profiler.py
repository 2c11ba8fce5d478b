"""`kernel.get_profiler` and `do_bench`."""

import logging
import random
import sys
import time

import numpy as np
import pytest

import tegula
import tegula.language as T
from tegula.profiler import do_bench


@T.prim_func
def mixed(
    A: T.StridedTensor((4, 100), (128, 1), "bfloat16"),
    Count: T.Tensor((100,), "uint8"),
    Total: T.Tensor((100,), "float32"),
    Out: T.Tensor((4, 100), "float32"),
):
    with T.Kernel(1):
        for i, j in T.Parallel(4, 100):
            if Count[j] != 9:
                Out[i, j] = T.float32(A[i, j]) * Count[j]
        for j in T.Parallel(100):
            Total[j] += 1


@pytest.fixture(scope="module")
def kernel():
    return tegula.compile(mixed, out_idx=-1, target="cpu")


def wide(array):
    return array.float().numpy() if hasattr(array, "float") else array.astype("float32")


def reference(a, count, total):
    return wide(a) * wide(count)


def inputs(kernel, kind=tegula.TensorSupplyType.Auto):
    return kernel.get_profiler(kind).run_once(lambda *arrays: list(arrays))


@pytest.mark.parametrize(
    "kind, holds",
    [
        ("Auto", lambda a: abs(a).max() <= 1 and 0.5 < a.std() < 0.65),
        ("Uniform", lambda a: abs(a).max() <= 1 and 0.5 < a.std() < 0.65),
        ("Normal", lambda a: abs(a.mean()) < 0.2 and 0.85 < a.std() < 1.15),
        ("Randn", lambda a: abs(a.mean()) < 0.2 and 0.85 < a.std() < 1.15),
        ("Integer", lambda a: set(a.flat) == {-2, -1, 0, 1, 2}),
        ("Zero", lambda a: (a == 0).all()),
        ("One", lambda a: (a == 1).all()),
    ],
)
def test_inputs_are_of_the_kind_asked_for(kernel, kind, holds):
    kind = tegula.TensorSupplyType[kind]
    assert holds(wide(inputs(kernel, kind)[0]))
    kernel.get_profiler(tensor_supply_type=kind).assert_allclose(reference, atol=0, rtol=0)


def test_device_arrays_are_checked_and_timed_on_copies():
    @T.prim_func
    def program(X: T.Tensor(8)):
        with T.Kernel(1):
            for i in T.Parallel(8):
                X[i] += 1

    counts = tegula.to_device(np.arange(8, dtype="float32"), "cpu")
    profiler = tegula.compile(program, target="cpu").get_profiler()
    profiler.assert_allclose(lambda x: x + 1, [counts], max_mismatched_ratio=0)
    assert profiler.do_bench(n_warmup=1, n_repeat=1, input_tensors=[counts]) > 0
    np.testing.assert_array_equal(counts.numpy(), np.arange(8))


def test_only_a_compiled_kernel_has_a_profiler():
    with pytest.raises(tegula.Error, match="takes a compiled kernel"):
        tegula.Profiler(tegula.lower(mixed))


def test_a_mismatch_says_where_and_a_few_may_be_allowed(kernel):
    def off_by_one(a, count, total):
        expected = reference(a, count, total)
        expected[2, 7] += 1
        return expected

    kernel.get_profiler().assert_allclose(off_by_one)
    with pytest.raises(AssertionError, match=r"1 of the 400 elements of `Out` differ.*Out\[2, 7\] is"):
        kernel.get_profiler().assert_allclose(off_by_one, max_mismatched_ratio=0)
    with pytest.raises(AssertionError, match=r"shape \(4, 100\), but \(100,\)"):
        kernel.get_profiler().assert_allclose(lambda a, count, total: total)
    with pytest.raises(AssertionError, match="400 of the 400"):
        kernel.get_profiler().assert_allclose(lambda *_: np.full((4, 100), np.inf))
    with pytest.raises(tegula.Error, match="must return a value for each of `Out`, but returned 0"):
        kernel.get_profiler().assert_allclose(lambda *_: None)


def test_an_element_left_unwritten_always_fails(kernel):
    a, count, total = inputs(kernel)
    count[5] = 9
    with pytest.raises(AssertionError, match=r"Out\[0, 5\] is nan"):
        kernel.get_profiler().assert_allclose(reference, [a, count, total], max_mismatched_ratio=0.5)


def test_written_inputs_are_compared_too_and_the_callers_stay_as_they_were(kernel):
    def in_place(a, count, total):
        total += 1
        return reference(a, count, total), total

    given = inputs(kernel)
    before = wide(given[2]).copy()
    profiler = kernel.get_profiler()
    profiler.assert_allclose(in_place, given)
    with pytest.raises(AssertionError, match="`Total`"):
        profiler.assert_allclose(lambda *arrays: (reference(*arrays), arrays[2]), given)
    assert 0 < profiler.do_bench(input_tensors=given, warmup=1, rep=5, return_mode="min") < 1
    assert profiler.do_bench(in_place, input_tensors=given, n_warmup=1, n_repeat=2, backend="cupti") > 0
    np.testing.assert_array_equal(wide(given[2]), before)


def test_dynamic_sizes_need_inputs():
    size = T.dynamic("size")

    @T.prim_func
    def fill(Out: T.Tensor((size,), "int32"), value: T.int32):
        with T.Kernel(size) as i:
            Out[i] = value

    profiler = tegula.compile(fill, target="cpu").get_profiler()
    with pytest.raises(tegula.Error, match=r"(?s)`Out`.*dynamic size.*input_tensors"):
        profiler.do_bench()
    for check in (lambda value: np.full(5, value), lambda out, value: out.fill(value)):
        profiler.assert_allclose(check, [np.zeros(5, "int32"), 7])
        with pytest.raises(AssertionError):
            profiler.assert_allclose(lambda value: np.full(5, 8), [np.zeros(5, "int32"), 7])


def test_do_bench_gives_milliseconds(monkeypatch):
    now, lengths = [0.0], []

    def step():
        now[0] += lengths.pop() if lengths else 0.002

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    for library in ("torch", "cupy"):  # Another test may have started CUDA through it.
        monkeypatch.delitem(sys.modules, library, raising=False)
    assert do_bench(step, warmup=20, rep=100) == pytest.approx(2)
    assert now[0] == pytest.approx(0.12, abs=0.01)
    for keywords, expected in [
        ({}, 4),
        ({"return_mode": "min"}, 1),
        ({"return_mode": "median"}, 2),
        ({"return_mode": "max", "backend": "cudagraph"}, 9),
        ({"quantiles": [0.5]}, 2),
        ({"quantiles": [0.5, 0, 1]}, [2, 1, 9]),
    ]:
        lengths[:] = [0.009, 0.001, 0.002] + [1] * 4
        assert do_bench(step, _n_warmup=1, _n_repeat=3, **keywords) == pytest.approx(expected)


@pytest.mark.parametrize("keywords", [{"backend": "nsys"}, {"return_mode": "sum"}, {"rep": -1}, {"quantiles": [2]}])
def test_do_bench_names_a_wrong_option(keywords):
    with pytest.raises(tegula.Error, match=next(iter(keywords))):
        do_bench(lambda: None, **keywords)


def test_one_seed_gives_the_same_numbers(kernel):
    def draw(seed):
        tegula.testing.set_random_seed(seed)
        return random.random(), np.random.rand(), wide(inputs(kernel)[0]).sum()

    assert draw(1) == draw(1)
    assert all(first != second for first, second in zip(draw(1), draw(0), strict=True))


def test_the_log_level(caplog):
    with caplog.at_level(logging.WARNING, "tegula"):
        tegula.set_log_level("debug")
        assert logging.getLogger("tegula").level == logging.DEBUG
    with pytest.raises(tegula.Error, match="log level"):
        tegula.set_log_level("loud")


def test_checks_by_hand_and_for_consistency(kernel):
    profiler = kernel.get_profiler()
    profiler.manual_assert_close(reference, manual_check_prog=lambda found, wanted: (found[0] == wanted[0]).all())
    with pytest.raises(AssertionError, match="returned False"):
        profiler.manual_assert_close(reference, manual_check_prog=lambda found, wanted: False)
    profiler.assert_consistent(2)
    assert [each.name for each in profiler._get_params()] == ["A", "Count", "Total"]
    assert len(profiler._get_inputs(with_output=True)) == 4

    @T.prim_func
    def counting(address: T.ptr, Out: T.Tensor(1, "int32")):
        with T.Kernel(1, threads=1):
            Out[0] = T.atomic_add(T.make_tensor(address, 1, "int32")[0], 1, return_prev=True)

    count = np.zeros(1, "int32")
    with pytest.raises(AssertionError, match="`Out` differ"):
        tegula.compile(counting, -1, target="cpu").get_profiler().assert_consistent(1, [count.ctypes.data])


def test_inputs_for_named_dynamic_sizes():
    m, n = T.dynamic("m, n")

    @T.prim_func
    def main(A: T.Tensor((m, n)), Ends: T.Tensor(m + 1, "int32")):
        with T.Kernel(1):
            Ends[m] = n

    profiler, shapes = tegula.compile(main, target="cpu").get_profiler(), set()
    sizes = {"dynamic_symbolic_constraints": {"m": 3, "n": 5}, "warmup": 0, "rep": 0}
    profiler.do_bench(lambda a, ends: shapes.add((tuple(a.shape), tuple(ends.shape))), **sizes)
    assert shapes == {((3, 5), (4,))} and profiler.do_bench(backend="wall", **sizes) > 0
    with pytest.raises(tegula.Error, match="dynamic size `k`"):
        profiler.do_bench(dynamic_symbolic_constraints={"k": 1})


def test_a_function_that_is_slower_than_the_baseline_runs_only_a_few_times():
    runs = []
    do_bench(lambda: runs.append(1), _n_warmup=1, _n_repeat=50, device="cpu", early_stop_baseline=0)
    assert len(runs) == 5
    do_bench(lambda: runs.append(1), _n_warmup=1, _n_repeat=50, device="cpu", early_stop_baseline=1e9)
    assert len(runs) > 55
