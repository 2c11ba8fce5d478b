"""The autotuner, and its files."""

import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tegula
import tegula.language as T
from tegula.autotuner import AutoTuner, set_autotune_inputs
from tegula.ops.programs.gemm import matmul
from tegula.tuning import _results, _search, _timing, _tuning_file

SAMPLE = Path(__file__).with_name("tuning_version_1.json")
QUICK = {"warmup": 0, "rep": 2}
FAST, SLOW, SLOWER = ({"detour": detour} for detour in (0, 20_000, 60_000))
WRONG, IDLE = {"detour": 0, "fault": "wrong"}, {"detour": 0, "fault": "idle"}


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, tmp_path_factory, monkeypatch):
    """These tests share compiled kernels, but not tuning results."""
    kernels = tmp_path_factory.getbasetemp() / "tuned kernels"
    kernels.mkdir(exist_ok=True)
    (tmp_path / "kernels").symlink_to(kernels)
    monkeypatch.setenv("TEGULA_CACHE_DIR", str(tmp_path))
    return tmp_path


@T.macro
def double(A, B, size, factor, detour, fault):
    assert fault != "untraceable", "no such tile"
    with T.Kernel(1):
        if fault == "huge":
            T.clear(T.alloc_shared((1 << 28,), "float32"))
        T.device_assert(fault != "failing" or A[0] > 100, "broken")
        wander = T.alloc_var("float32", init=A[0])
        for _ in T.serial(detour):
            wander = T.sin(wander)
        if fault != "idle" or A[0] > 100:
            for i in T.Parallel(size):
                B[i] = A[i] * factor + (fault == "wrong") + T.if_then_else(wander > 100, 1.0, 0.0)


def doubling(size=64, factor=2, detour=0, fault=None):
    @T.prim_func
    def main(A: T.Tensor((size,), "float32"), B: T.Tensor((size,), "float32")):
        double(A, B, size, factor, detour, fault)

    return main


def twice(a):
    return a * 2


def tuned(configs, **options):
    return tegula.autotune(configs=configs, **QUICK | options)(tegula.jit(doubling, out_idx=-1, target="cpu"))


@pytest.fixture
def timings(monkeypatch):
    """A list that grows each time that anything is timed."""
    seen, measure = [], _timing.Plan.measure
    monkeypatch.setattr(_timing.Plan, "measure", lambda *given, **named: seen.append(1) or measure(*given, **named))
    return seen


def test_the_winner_is_tried_with_the_other_schedules(monkeypatch, cache_folder):
    timed = []

    def time(_, candidate):
        timed.append(candidate.schedule)
        return 1.0 if candidate.schedule == 4 else 2.0

    def tune(**options):
        tuner = AutoTuner(lambda stages: matmul(64, 64, 256, 64, 64, 32, stages, 128), [{"stages": 3}])
        return tuner.set_compile_args(-1, target="cuda:sm_90a", simulate=True, **options).run().kernel

    monkeypatch.setattr(_search.Search, "_time", time)
    for kernel in (tune(), tune()):  # The second reads the file.
        assert [each.choice for each in kernel.report.schedule if each.subject == "schedule"] == [
            "no producer and two stages"
        ]
        assert (kernel.config, kernel.latency) == ({"stages": 3}, 1.0)
    assert timed.count(0) == timed.count(4) == 1 and len(timed) <= 4
    (path,) = (cache_folder / "tuning").iterdir()
    assert json.loads(path.read_text())["schedule"] == 4
    timed.clear()
    assert tune(pass_configs={"tegula.schedule": 3}).latency == 2.0 and timed == [0]


def test_early_stop_spares_the_slow_a_full_measurement(monkeypatch):
    runs, measure = [], _timing.Plan.measure

    def counting(plan, clock, on_gpu):
        runs.append(0)
        return measure(plan, lambda count: runs.append(runs.pop() + count) or clock(count), on_gpu)

    monkeypatch.setattr(_timing.Plan, "measure", counting)
    tuner = AutoTuner.from_kernel(doubling, [FAST, SLOWER]).set_compile_args(-1, target="cpu")
    result = tuner.run(warmup=0, rep=50, early_stop=True, enable_grouped_compile=True)
    assert result.config == FAST and result.trials[1].latency > 2 * result.latency and runs[0] > runs[1] == 5


def test_an_unspecialised_parameter_reuses_the_winner():
    function = tuned([SLOWER, FAST], do_not_specialize=["factor"])
    assert len(function(factor=2).trials) == 2
    tripling = function(factor=3)
    assert [trial.config for trial in tripling.trials] == [FAST]
    np.testing.assert_array_equal(tripling(np.ones(64, "float32")), 3)
    assert len(function(size=32).trials) == 2
    assert tuned([SLOWER, FAST], do_not_specialize="detour")(**SLOW).config == FAST
    with pytest.raises(tegula.Error, match="no such parameter"):
        tuned([FAST], do_not_specialize=["absent"])
    with pytest.raises(tegula.Error, match="names `absent`"):
        tuned([FAST], do_not_specialize="absent")


def test_the_fastest_right_candidate_wins_and_the_others_say_why(caplog, capsys):
    broken = [{"fault": fault} for fault in ("untraceable", "huge", "failing")]
    kernel = tuned([SLOWER, WRONG, SLOW, IDLE, *broken], ref_prog=twice)()
    assert kernel.config == SLOW
    assert 0 < kernel.ref_latency < kernel.latency < kernel.trials[0].latency
    np.testing.assert_array_equal(kernel(np.ones(64, "float32")), 2)
    reasons = ["is wrong: 64 of the 64", "B[0] is nan", "no such tile", "does not compile", "fails to run"]
    for trial, reason in zip([each for each in kernel.trials if each.latency is None], reasons, strict=True):
        assert reason in trial.failure
        assert reason in caplog.text
    bars = capsys.readouterr().err
    assert all(text in bars for text in ("Compiling doubling", "Timing doubling", "5/5"))


def test_with_no_reference_the_majority_is_right():
    assert tuned([WRONG, SLOWER, IDLE, SLOW])().config == SLOW
    with pytest.raises(tegula.Error, match=r"(?s)none has a majority.*elements of `B` differ.*ref_prog"):
        tuned([WRONG, SLOW])()
    assert tuned([WRONG, SLOW], skip_check=True)().config == WRONG


def test_if_none_works_the_error_lists_why():
    with pytest.raises(tegula.Error, match=r"(?s)no configuration of `doubling` works.*is wrong.*no such tile"):
        tuned([WRONG, {"fault": "untraceable"}], ref_prog=twice)()


def test_a_check_and_inputs_of_the_users_own():
    def supply(parameters):
        return [np.full(parameter.shape, 3, parameter.dtype) for parameter in parameters]

    def check(outputs, expected):
        assert (expected[0] == 6).all()
        assert (outputs[0] == 7).all()

    assert tuned([FAST, WRONG], ref_prog=twice, supply_prog=supply, manual_check_prog=check)().config == WRONG


def test_a_candidate_that_overruns_is_left_behind(cache_folder):
    configs = [{"detour": 100_000_000}, FAST]
    tegula.jit(doubling, target="cpu").par_compile(configs)
    kernel = tuned(configs, ref_prog=twice, timeout=0.3)()
    assert kernel.config == FAST
    assert kernel.trials[0].failure == "fails to run: it took more than the timeout of 0.3 s"
    assert not (cache_folder / "tuning").exists()


def test_a_compile_that_overruns_is_stopped(tmp_path, monkeypatch):
    compiler = tmp_path / "compiler"
    compiler.write_text('#!/bin/sh\n[ -e "$0.stuck" ] && exec sleep 60\nexec c++ "$@"\n')
    compiler.chmod(0o700)
    monkeypatch.setenv("CXX", str(compiler))
    tegula.compile(doubling(**SLOW), target="cpu")
    (tmp_path / "compiler.stuck").touch()
    kernel = tuned([FAST, SLOW], timeout=0.5)()
    assert kernel.config == SLOW
    assert kernel.trials[0].failure == "does not compile: it took more than the timeout of 0.5 s"


def test_given_keywords_are_not_tuned(timings):
    function = tuned(lambda size, *_, **__: [SLOW | {"factor": 2}, FAST | {"factor": 3}, FAST | {"factor": 2}])
    assert function(64, 2, detour=0).config is None
    assert timings == []
    assert [trial.config for trial in function(64, factor=2).trials] == [SLOW | {"factor": 2}, FAST | {"factor": 2}]
    assert function(64, factor=2) is function(size=64, factor=2)
    assert len(timings) == 2


@pytest.mark.parametrize("reference", [twice, None])
def test_an_eager_function_is_tuned_on_copies_for_each_shape(reference, timings):
    @tegula.autotune(configs=[IDLE, SLOWER, SLOW], ref_prog=reference, **QUICK)
    @tegula.jit(target="cpu")
    def into(A, B, detour=0, fault=None):
        size = T.const("size")
        A: T.Tensor((size,), "float32")
        B: T.Tensor((size,), "float32")
        double(A, B, size, 2, detour, fault)

    a = np.arange(64, dtype="float32")
    b = a * 2  # It holds the answer already, so doing nothing looks right.
    assert into.compile(a, b).config == SLOW
    np.testing.assert_array_equal([a, b], [np.arange(64), np.arange(64) * 2])
    count = len(timings)
    into(a + 1, b)
    np.testing.assert_array_equal(b, a * 2 + 2)
    assert len(timings) == count
    c = np.zeros(32, "float32")
    assert into.compile(a[:32], c).config == SLOW
    assert len(timings) > count
    assert not c.any()


def test_device_arrays_of_one_shape_share_a_search_on_their_values(timings):
    seen = []

    @tegula.autotune(configs=[WRONG, FAST], ref_prog=lambda a: seen.append(a.copy()) or a * 2, **QUICK)
    @tegula.jit(target="cpu")
    def into(A, B, detour=0, fault=None):
        A: T.Tensor((64,), "float32")
        B: T.Tensor((64,), "float32")
        double(A, B, 64, 2, detour, fault)

    a = np.arange(64, dtype="float32")
    first, second = ([tegula.to_device(x, "cpu") for x in (a, a + 1)] for _ in range(2))
    assert into.compile(*first) is into.compile(*second)
    np.testing.assert_array_equal([seen[0], first[1].numpy()], [a, a + 1])
    into(*first)
    np.testing.assert_array_equal(first[1].numpy(), a * 2)


def test_dynamic_sizes_are_tuned_for_the_inputs_that_are_set(timings):
    function = tuned([SLOW, FAST])
    size = T.dynamic("size")
    with pytest.raises(tegula.Error, match="set_autotune_inputs"):
        function(size)
    for length, count in [(10, 2), (10, 2), (20, 4)]:
        with set_autotune_inputs([np.ones(length, "float32")]):
            assert function(size).config == FAST
        assert len(timings) == count


def test_a_tuned_function_shows_the_jit_function_under_it():
    function = tuned([FAST]).jit_impl
    assert function.is_lazy_mode() and function.func_source.startswith("def doubling(")


def test_the_tuner_object():
    configs = [SLOW, WRONG, SLOWER | {"pass_configs": {"tl.enable_fast_math": False}}]
    tuner = AutoTuner.from_kernel(lambda **config: doubling(**config), configs)
    result = tuner.set_compile_args(out_idx=[-1], target="cpu").set_profile_args(ref_prog=twice).run(0, 2)
    assert (result.config, result.latency) == (SLOW, result.kernel.latency)
    assert result.trials[2].latency > result.latency and result.libcode == result.kernel.kernel_source
    np.testing.assert_array_equal(result.kernel(np.ones(64, "float32")), 2)


@pytest.mark.parametrize(
    "mistake, words",
    [
        (lambda: tuned([]), "one or more dicts"),
        (lambda: tuned([{"tile": 1}])(), "`tile`, but `doubling` has no such parameter"),
        (lambda: tuned([FAST], reps=3), "no option `reps`"),
        (lambda: tuned([FAST], rtol="small"), "rtol must be"),
        (lambda: tuned([FAST])(1, size=1), "wrong call of `doubling`"),
        (lambda: tuned([FAST])(np.zeros(2)), "^the compile-time argument `size` is a ndarray"),
        (lambda: tegula.autotune(configs=[FAST])(doubling), "above @jit"),
        (lambda: AutoTuner(doubling, [FAST]).set_compile_args(device=0), "no `device`"),
    ],
)
def test_mistakes_are_named(mistake, words):
    with pytest.raises(tegula.Error, match=words):
        mistake()


def test_a_second_process_times_nothing():
    kernel = tuned([SLOWER, WRONG, SLOW], ref_prog=twice)()
    code = f"""if True:
        import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})
        from test_autotune import *
        tegula.tuning._timing.Plan.measure = tegula.tuning._trial.Runner.run = None
        kernel = tuned([SLOWER, WRONG, SLOW], ref_prog=twice)()
        print(repr((kernel.config, kernel.latency, kernel.ref_latency, kernel.trials, kernel.from_cache)))
    """
    printed = subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE, text=True).stdout
    assert printed.strip() == repr((SLOW, kernel.latency, kernel.ref_latency, kernel.trials, True))


def test_a_result_is_for_one_program_check_and_device(timings, monkeypatch):
    def is_tuned_anew(*arguments, configs=(WRONG, SLOW), **options):
        timings.clear()
        tuned(configs, **options)(*arguments)
        return bool(timings)

    assert [is_tuned_anew(skip_check=True), is_tuned_anew(skip_check=True)] == [True, False]
    assert is_tuned_anew(64, 3, skip_check=True)
    assert is_tuned_anew(configs=(SLOW, WRONG), skip_check=True)
    assert is_tuned_anew(ref_prog=lambda a: a * 2)
    assert not is_tuned_anew(ref_prog=lambda a: a * 2)
    assert is_tuned_anew(ref_prog=lambda a: a * 2 + 1)
    assert is_tuned_anew(ref_prog=lambda a: a * 2, atol=0.1)
    tegula.disable_cache()
    try:
        assert is_tuned_anew(configs=[SLOW], skip_check=True)
        assert is_tuned_anew(configs=[SLOW], skip_check=True)
    finally:
        tegula.enable_cache()
    monkeypatch.setattr(tegula._core, "device_name", lambda *_: "another processor")
    assert is_tuned_anew(skip_check=True)


def test_a_file_of_version_1_is_still_read(cache_folder, timings, caplog):
    tuned([FAST, WRONG, SLOW], ref_prog=twice)()
    [path] = cache_folder.glob("tuning/*")
    sample = json.loads(SAMPLE.read_text())
    path.write_text(SAMPLE.read_text().replace(sample["key"], path.stem))
    timings.clear()
    kernel = tuned([FAST, WRONG, SLOW], ref_prog=twice)()
    assert (kernel.config, kernel.latency, kernel.ref_latency, timings) == (SLOW, 0.25, 0.125, [])
    assert kernel.trials[1].failure.startswith("is wrong")

    path.write_text(SAMPLE.read_text()[:-20])
    assert tuned([FAST, WRONG, SLOW], ref_prog=twice)().config == FAST
    assert f"{path} is damaged" in caplog.text
    assert json.loads(path.read_text()).keys() == {*sample, "defaults"}


def test_a_folder_that_cannot_be_written_costs_a_warning(cache_folder):
    (cache_folder / "tuning").touch()
    with pytest.warns(RuntimeWarning, match="tuning result is not kept"):
        assert tuned([SLOW, FAST])().config == FAST


JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers(-5, 10**400) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=4,
)


@settings(suppress_health_check=list(HealthCheck), deadline=None, derandomize=True, database=None, max_examples=100)
@given(st.data())
def test_a_damaged_file_gives_a_sound_record_or_none(tmp_path, data):
    document = json.loads(SAMPLE.read_text())
    key = document["key"]
    part = data.draw(st.sampled_from([document, *document["candidates"]]))
    part[data.draw(st.sampled_from(sorted(part)))] = data.draw(JSON)
    (tmp_path / "damaged").write_text(json.dumps(document))
    record = _tuning_file.read(tmp_path / "damaged", key)
    if record is not None:
        assert record.ranking()[0] != 1
        assert all(0 <= record.trials[index].latency < np.inf for index in record.ranking())


def test_no_damage_to_its_bytes_makes_the_reader_raise(tmp_path):
    whole, key = SAMPLE.read_bytes(), json.loads(SAMPLE.read_text())["key"]
    pieces = [b"", b"\0", b"\xff", b"-", b"e999", b"NaN", b"null", b"[]", b"{}", b'"', b"[" * 100_000, b"9" * 5000]
    rng, path, sound = random.Random(0), tmp_path / "damaged", 0
    for _ in range(3000):
        start = rng.randrange(len(whole))
        path.write_bytes(whole[:start] + rng.choice(pieces) + whole[start + rng.choice([0, 1, 4, 30, 9999]) :])
        if record := _tuning_file.read(path, key):
            assert all(0 <= record.trials[index].latency < np.inf for index in record.ranking())
            sound += 1
    assert 0 < sound < 3000
    for encoding in ("utf-8-sig", "utf-16"):  # As an editor may save it.
        path.write_text(whole.decode(), encoding, newline="\r\n")
        assert _tuning_file.read(path, key) == _tuning_file.read(SAMPLE, key) is not None


def shrunk(size=1000, covered=1000, scale=1e-3, detour=0):
    @T.prim_func
    def main(A: T.Tensor(size), B: T.Tensor(size)):
        double(A, B, covered, scale, detour, None)

    return main


@pytest.mark.parametrize("reference", [lambda a: a * 1e-3, None], ids=["reference", "vote"])
def test_by_default_a_few_missing_elements_or_small_wrong_ones_lose(reference):
    ragged, halved = {"covered": 996}, {"scale": 5e-4}
    tuner = AutoTuner.from_kernel(shrunk, [ragged, halved, SLOW]).set_compile_args(target="cpu")
    result = tuner.set_profile_args(
        ref_prog=reference, supply_prog=lambda _: [np.linspace(1, 2, 1000, dtype="f4"), np.zeros(1000, "f4")]
    ).run(**QUICK)
    assert result.config == SLOW
    assert "far less accurate" in result.trials[0].failure and "elements of `B` differ" in result.trials[1].failure
    lenient = tuner.run(atol=0.01, max_mismatched_ratio=0.01, **QUICK)
    assert [trial.failure for trial in lenient.trials] == [None] * 3


def tuned_for_any_length():
    @tegula.autotune(configs=[{"block": 64}, {"block": 1}], ref_prog=lambda a: a + 1, **QUICK)
    @tegula.jit(target="cpu")
    def add_one(A, block=1):
        n = T.dynamic("n")
        A: T.Tensor(n)
        B = T.empty(n)
        with T.Kernel(n // block) as part:  # The first configuration is right only for its multiples.
            wander = T.alloc_var("float32", init=A[0])
            for _ in T.serial(0 if block > 1 else 100):
                wander = T.sin(wander)
            for i in T.Parallel(block):
                B[part * block + i] = A[part * block + i] + T.if_then_else(wander > 100, 0.0, 1.0)
        return B

    return add_one


def test_dynamic_sizes_share_a_result_in_buckets(timings, cache_folder):
    def block_for(function, size):
        assert function(np.ones(size, "float32")).tolist() == [2] * size
        return function.compile(np.ones(size, "float32")).config["block"]

    function = tuned_for_any_length()
    assert block_for(function, 640) == 64
    timings.clear()
    assert [block_for(function, size) for size in (1024, 576)] == [64, 64]
    assert block_for(tuned_for_any_length(), 960) == 64
    assert block_for(function, 1001) == block_for(tuned_for_any_length(), 777) == 1
    assert not timings and len(list(cache_folder.glob("tuning/*.json"))) == 1
    assert block_for(function, 1088) == 64 and timings


def tuned_sums(reference):
    """The fastest configuration leaves out every column after the 768th."""

    @tegula.autotune(configs=[{"most": 768}, {"most": 1 << 20}, {"most": 1 << 21}], ref_prog=reference, **QUICK)
    @tegula.jit(target="cpu")
    def sums(A, most=1):
        n = T.dynamic("n")
        A: T.Tensor((4, n))
        B = T.empty(4)
        with T.Kernel(4) as row:
            total, wander = T.alloc_var("float32"), T.alloc_var("float32", init=1)
            for _ in T.serial(0 if most == 768 else 20_000):
                wander = T.sin(wander)
            for column in T.serial(T.min(n, most)):
                total += A[row, column]
            B[row] = total + T.if_then_else(wander > 100, 1.0, 0.0)
        return B

    return sums


@pytest.mark.parametrize("reference", [lambda a: a.sum(1), None], ids=["reference", "vote"])
def test_a_warm_up_on_zeros_hides_no_mistake(reference):
    tuned_sums(reference)(np.zeros((4, 1000), "float32"))
    assert tuned_sums(reference)(np.ones((4, 1000), "float32")).tolist() == [1000] * 4


@pytest.mark.parametrize("reference", [lambda a: a.sum(1), None], ids=["reference", "vote"])
def test_the_winner_is_checked_on_a_larger_size(reference, rng, timings):
    function = tuned_sums(reference)
    for size, is_short in [(600, True), (601, True), (1000, False), (602, False)]:
        a = rng.integers(1, 4, (4, size)).astype("float32")
        np.testing.assert_array_equal(function(a), a.sum(1))
        assert (function.compile(a).config["most"] == 768) == is_short and bool(timings) == (size == 600)
        timings.clear()


def test_a_growing_size_is_checked_once_in_each_step(rng):
    sizes = []
    function = tuned_sums(lambda a: sizes.append(a.shape[1]) or a.sum(1))
    for size in range(720, 775):
        a = rng.integers(1, 4, (4, size)).astype("float32")
        a[:, -1] = 100
        np.testing.assert_array_equal(function(a), a.sum(1))
    assert set(sizes) == {720, 721, 737, 753, 769, 770}  # 721 and 770 are ragged for their winners.


@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38])
@pytest.mark.filterwarnings("ignore:overflow")
def test_values_that_are_not_finite_neither_fail_nor_pass_the_winner(value, rng):
    function, a = tuned_sums(lambda a: a.sum(1)), rng.integers(1, 4, (4, 1000)).astype("float32")
    function(a[:, :600].copy())
    assert function.compile(np.full((4, 701), value, "float32")).config["most"] == 768
    function(np.full_like(a, value))
    np.testing.assert_array_equal(function(a), a.sum(1))


@pytest.mark.parametrize("reference", [lambda a: a.sum(keepdims=True, dtype="float64"), None], ids=["fail", "tie"])
def test_rounding_on_a_later_call_is_no_error_but_a_mistake_is(reference, rng):
    @tegula.autotune(configs=[{"backwards": False}, {"backwards": True}], ref_prog=reference, **QUICK)
    @tegula.jit(target="cpu")
    def total(A, backwards=False):
        n = T.dynamic("n")
        A: T.Tensor(n)
        B = T.empty(1)
        with T.Kernel(1, threads=1):
            value = T.alloc_var("float32")
            for i in T.serial(n):
                value += A[n - 1 - i if backwards else i]
            B[0] = value + T.if_then_else(n > 60, 50.0 + 50 * backwards, 0.0)
        return B

    a = rng.integers(1, 4, 64).astype("float32")
    total(a[:40])
    a[10], a[20] = 1e12, -1e12
    total(a[:50])
    with pytest.raises(tegula.Error, match=r"no configuration|none has a majority"):
        total(a)


def test_a_file_for_exact_dynamic_sizes_still_matches(timings, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_results, "_dynamic_axes", lambda candidate, arrays: [[] for _ in arrays])
        tuned_for_any_length()(np.ones(640, "float32"))
    timings.clear()
    assert tuned_for_any_length().compile(np.ones(640, "float32")).config == {"block": 64} and not timings
