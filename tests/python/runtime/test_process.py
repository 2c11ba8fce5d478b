"""Tegula inside a process: threads, fork, Ctrl-C and leaks. A GPU runs these too, if there is one."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tegula
import tegula.language as T
from support.devices import needs_vulkan
from support.holdings import holdings
from tegula import _core, _debug
from tegula.jit._request import request

TARGETS = ["cpu", "cuda"] if _core.gpu_present() else ["cpu"]
needs_gpu = pytest.mark.skipif(not _core.gpu_present(), reason="there is no GPU")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
X = np.arange(512, dtype="float32")


def scaling(factor, tile=64):
    @T.prim_func
    def scale(A: T.Tensor((512,), "float32"), B: T.Tensor((512,), "float32")):
        with T.Kernel(512 // tile) as block:
            for i in T.Parallel(tile):
                B[block * tile + i] = A[block * tile + i] * factor

    return scale


def python(code, **options):
    """Starts another process, in which this file's names are defined."""
    start = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r}); from test_process import *\n"
    return subprocess.Popen([sys.executable, "-c", start + textwrap.dedent(code)], **options)


def forked(work):
    """The exit status of a child that does the work: 0 if that gives something true."""
    child = os.fork()
    if child == 0:
        signal.alarm(60)
        try:
            os._exit(0 if work() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1]


@pytest.mark.parametrize("target", TARGETS)
def test_fresh_threads_trace_compile_tune_and_launch_at_once(target):
    plain = tegula.jit(scaling, out_idx=-1, target=target)
    tuned = tegula.autotune(configs=[{"tile": 64}, {"tile": 128}], warmup=0, rep=1)(plain)
    start = threading.Barrier(6)

    def work(index):
        start.wait()
        factor = 2 + index % 2
        kernel = tuned(factor) if index < 3 else plain(factor)
        return all(np.array_equal(kernel(X + turn), (X + turn) * factor) for turn in range(200))

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, range(6))) == [True] * 6


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_launches_and_compiles_for_cpu_whatever_other_threads_were_doing():
    kernel = tegula.compile(scaling(2), out_idx=-1, target="cpu")
    tegula.lower(scaling(2), "cuda")
    done = threading.Event()

    def keep_busy():
        while not done.is_set():
            kernel(X)
            tegula.compile(scaling(2), target="cpu")
            tegula.lower(scaling(2), "cuda")

    def in_child(factor):
        fresh = tegula.compile(scaling(factor), out_idx=-1, target="cpu")
        tegula.lower(scaling(2), "cuda")
        return np.array_equal(kernel(X), X * 2) and np.array_equal(fresh(X), X * factor)

    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(keep_busy)
        try:
            assert [forked(lambda: in_child(3)) for _ in range(20)] == [0] * 20
        finally:
            done.set()
        busy.result()


@needs_gpu
@pytest.mark.parametrize(
    "first_use", ["tegula.compile(scaling(2), out_idx=-1, target='cuda')(X)", "import torch; torch.ones(1).cuda()"]
)
def test_a_forked_child_is_told_that_the_gpu_is_lost(first_use):
    pytest.importorskip("torch")
    code = f"""
        {first_use}
        def in_child():
            with pytest.raises(tegula.UnsupportedError, match="(?s)fork.*spawn"):
                tegula.compile(scaling(2), target="cuda")
            return np.array_equal(tegula.compile(scaling(2), out_idx=-1, target="cpu")(X), X * 2)
        assert forked(in_child) == 0
        assert np.array_equal(tegula.compile(scaling(2), out_idx=-1, target="cuda")(X), X * 2)
    """
    assert python(code).wait() == 0


@needs_vulkan
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_is_told_that_vulkan_is_lost():
    kernel, x = tegula.compile(scaling(2), out_idx=-1, target="vulkan"), tegula.to_device(X, "vulkan")
    on_cpu = tegula.compile(scaling(2), out_idx=-1, target="cpu")
    uses = [
        lambda: kernel(X),
        lambda: kernel(x),
        x.numpy,
        lambda: tegula.to_device(X, "vulkan"),
        lambda: tegula.compile(scaling(3), target="vulkan"),
    ]

    def in_child():
        for use in uses:
            with pytest.raises(tegula.UnsupportedError, match=r"(?s)Vulkan.*fork.*spawn"):
                use()
        return np.array_equal(on_cpu(X), X * 2)

    kernel(x)
    assert forked(in_child) == 0
    np.testing.assert_array_equal(kernel(x).numpy(), X * 2)


def faulty():
    @T.prim_func
    def scribble(A: T.Tensor((1,), "int32"), address: T.ptr):
        with T.Kernel(1, threads=32):
            T.make_tensor(address, (1,), "int32")[0] = A[0]

    return scribble


@needs_gpu
@pytest.mark.parametrize("place", ["np.asarray", "tegula.to_device"])
def test_a_device_fault_is_an_exception_that_names_the_kernel(place):
    code = f"""
        innocent = tegula.compile(scaling(2), out_idx=-1, target="cuda")
        with pytest.raises(tegula.Error, match="(?s)illegal memory access.*`scribble`"):
            tegula.compile(faulty(), target="cuda")({place}(np.ones(1, "int32")), 8)
            time.sleep(0.5)
            innocent(X)
    """
    assert python(code).wait() == 0


def is_running(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@needs_linux
@pytest.mark.parametrize(
    "work",
    [
        "tegula.compile(scaling(2), target='cpu')",
        "tegula.jit(scaling, target='cpu').par_compile([(factor,) for factor in range(40)])",
        "tegula.autotune(configs=[{'factor': n} for n in range(40)])(tegula.jit(scaling, target='cpu'))()",
    ],
    ids=["compile", "par_compile", "autotune"],
)
def test_ctrl_c_ends_the_hosts_compilers_and_leaves_nothing_behind(work, tmp_path, cache_folder):
    compiler, started, scratch = tmp_path / "compiler", tmp_path / "compiler.started", tmp_path / "scratch"
    compiler.write_text('#!/bin/sh\nsleep 100 &\necho $! >> "$0.started"\nwait\n')
    compiler.chmod(0o700)
    scratch.mkdir()
    code = f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            {work}
        assert len([each for each in threading.enumerate() if "tqdm" not in type(each).__module__]) == 1
    """
    child = python(code, env=os.environ | {"CXX": str(compiler), "TMPDIR": str(scratch)})
    try:
        while child.poll() is None and not started.exists():
            time.sleep(0.01)
        time.sleep(0.2)
        child.send_signal(signal.SIGINT)
        assert child.wait(20) == 0
    finally:
        child.kill()
    assert not any(map(is_running, started.read_text().split()))
    assert list(scratch.iterdir()) == list(cache_folder.glob("*/*")) == []


@needs_linux
def test_the_hosts_compiler_ends_with_a_process_that_is_killed(tmp_path):
    compiler, started = tmp_path / "compiler", tmp_path / "compiler.started"
    compiler.write_text('#!/bin/sh\nsleep 100 &\necho $! > "$0.part"\nmv "$0.part" "$0.started"\nwait\n')
    compiler.chmod(0o700)
    settings = os.environ | {"CXX": str(compiler), "TMPDIR": str(tmp_path)}
    child = python("tegula.compile(scaling(2), target='cpu')", env=settings)
    while child.poll() is None and not started.exists():
        time.sleep(0.01)
    child.kill()
    child.wait()
    for _ in range(2000):
        if is_running(started.read_text().strip()):
            time.sleep(0.01)
    assert not is_running(started.read_text().strip())


class Stop(Exception):
    pass


@pytest.fixture
def interrupt_soon():
    """Arms a signal whose handler raises, as Ctrl-C's does. It counts the process's own time, not the clock's."""

    def stop(*_):
        raise Stop

    before = signal.signal(signal.SIGVTALRM, stop)
    yield lambda: signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, before)


def long_program(length):
    @T.prim_func
    def chain(A: T.Tensor((1024,), "float32")):
        with T.Kernel(1):
            for _ in [0] * length:
                for i in T.Parallel(1024):
                    A[i] = T.tan(T.pow(A[i], A[i]))

    return chain


def test_a_signal_stops_nvrtc(interrupt_soon):
    try:
        _debug.assemble(tegula.lower(scaling(2), "cuda"))
    except tegula.UnsupportedError as error:
        pytest.skip(str(error))
    if [int(part) for part in _core.nvrtc_name().split(b",")[0].split(b".")] < [12, 8]:
        pytest.skip("NVRTC can be stopped from 12.8 on")
    lowered, start = tegula.lower(long_program(256), "cuda"), time.process_time()
    with pytest.raises(Stop):
        interrupt_soon()
        _debug.assemble(lowered)
    assert time.process_time() - start < 3  # To the end it takes many times as long.


def test_a_signal_stops_the_passes(interrupt_soon):
    last = _debug.passes(long_program(1), "cuda")[-1][0]
    origin, finished = request(long_program(4096), "cuda", None), {}
    with pytest.raises(Stop):
        interrupt_soon()
        _core.passes(*origin, finished.__setitem__)  # An observer written in Python would run the handler itself.
    assert finished and last not in finished


def test_a_signal_stops_an_endless_simulation(interrupt_soon):
    @T.prim_func
    def endless(A: T.Tensor((64,), "int64")):
        with T.Kernel(1, threads=64):
            while A[0] >= 0:
                T.sync_threads()
                A[T.get_thread_binding()] += 1
                T.sync_threads()

    kernel = tegula.compile(endless, target="cuda:sm_80", simulate=True)
    with pytest.raises(Stop):
        interrupt_soon()
        kernel(np.zeros(64, "int64"))
    kernel(np.full(64, -1, "int64"))


@pytest.mark.parametrize("names_threads", [False, True])
def test_a_signal_stops_a_cpu_kernel_between_blocks(names_threads, interrupt_soon):
    @T.prim_func
    def slow(Done: T.Tensor((10**6,), "float32")):
        with T.Kernel(10**6, threads=32) as block:
            x = T.alloc_var("float32", init=T.shfl_xor(block, 1) if names_threads else block)
            for _ in T.serial(10**4):
                x = T.sin(x) + 2
            Done[block] = x

    kernel, done = tegula.compile(slow, target="cpu"), np.zeros(10**6, "float32")
    with pytest.raises(Stop):
        interrupt_soon()
        kernel(done)
    assert 0 < np.count_nonzero(done) < 10**5


def test_a_stopped_thread_leaves_the_passes():
    stop = _core.StopFlag()
    stop.set()
    with ThreadPoolExecutor(1, initializer=stop.heed) as pool, pytest.raises(tegula.Error, match="stopped"):
        pool.submit(tegula.lower, scaling(2), "cuda").result()


def check_that_nothing_leaks(work, count):
    for index in range(count // 10):
        work(index)
    before = holdings()
    for index in range(count // 10, count // 10 + count):
        work(index)
    growth = holdings() - before
    assert (growth <= [1024, 8, 0, 0, 100]).all(), growth


@needs_linux
@pytest.mark.parametrize("target", TARGETS)
def test_100_000_launches_leak_nothing(target):
    kernel = tegula.compile(scaling(2), out_idx=-1, target=target)
    x, wrong = X if target == "cpu" else tegula.to_device(X, target), X[:3]
    references = sys.getrefcount(x), sys.getrefcount(wrong)

    def launch(index):
        kernel(x)
        if index % 100 == 0:
            try:
                kernel(wrong)
            except tegula.Error:
                pass

    check_that_nothing_leaks(launch, 100_000)
    assert (sys.getrefcount(x), sys.getrefcount(wrong)) == references
    np.testing.assert_array_equal(kernel(x) if x is X else kernel(x).numpy(), X * 2)


@needs_linux
@pytest.mark.parametrize("target", TARGETS)
def test_1_000_compiles_leak_nothing(target):
    """Each traces and lowers a new program, and loads and runs another from the cache."""

    def build(index):
        tegula.lower(scaling(index + 0.5), ["cuda", "vulkan", "metal", "cpu"][index % 4])
        assert tegula.compile(scaling(2), out_idx=-1, target=target)(X)[3] == 6

    check_that_nothing_leaks(build, 1000)


@needs_linux
@needs_vulkan
def test_vulkan_launches_leak_nothing():
    kernel, x = tegula.compile(scaling(2), out_idx=-1, target="vulkan"), tegula.to_device(X, "vulkan")

    def launch(index):
        assert (kernel(X) if index % 2 else kernel(x).numpy())[3] == 6

    check_that_nothing_leaks(launch, 3000)


@needs_linux
def test_runs_of_the_hosts_compiler_leak_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))

    def build(index):
        kernel = tegula.compile(scaling(index), out_idx=-1, target="cpu")
        assert not kernel.from_cache and kernel(X)[3] == 3 * index

    tegula.disable_cache()
    try:
        check_that_nothing_leaks(build, 24)
    finally:
        tegula.enable_cache()
    assert list(tmp_path.iterdir()) == []
