"""Run by test_cuda_runtime.py, in a process whose libcuda.so.1 is driver.cpp."""

import ctypes
import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import tegula
import tegula.language as T
from support.mock_gpus import MockDriver, OnDevice, copy_program, meeting, reversal, tuned_copy, vectors

mock = MockDriver("libcuda.so.1")
driver, configure, events = mock.library, mock.configure, mock.events
ILLEGAL_ADDRESS = 700


@pytest.fixture(autouse=True)
def clean_driver():
    gc.collect()
    configure(words=0, copy_bytes=0, fault=0, room=0)
    events()
    yield
    context = ctypes.c_void_p()
    driver.cuCtxGetCurrent(ctypes.byref(context))
    assert (context.value, driver.mock_live_allocations()) == (None, 0)


@pytest.fixture(scope="module")
def copy():
    return tegula.compile(copy_program())


def test_auto_takes_the_gpu_and_reports_what_ptxas_used(copy):
    assert copy.target == "cuda:sm_90a"
    assert 0 < copy.report.registers < 64
    assert "sm_90a" in copy.report.compiler_log


def test_device_tensors_launch_with_no_copy_and_no_wait(copy):
    a, b = map(OnDevice, vectors())
    copy(a, b, 1.0)
    events()
    configure(words=4)
    copy(a, b, 2.0)
    (launch,) = events()
    assert (launch["call"], launch["blocks"], launch["threads"], launch["stream"]) == ("launch", 4, 64, 0)
    assert launch["words"] == [a.address, b.address, np.float32(2).view("uint32"), 1024]


def test_host_arrays_are_staged_with_their_alignment_and_only_outputs_return(copy):
    a, b = vectors(1001)
    configure(words=2, copy_bytes=4000)
    copy(a[1:], b[1:], 1.0)
    np.testing.assert_array_equal(b, a)
    seen = events()
    moves = [(event["call"], event["bytes"]) for event in seen if event["call"] in ("upload", "download")]
    assert moves == [("upload", 4000), ("upload", 4000), ("download", 4000)]
    (launch,) = (event for event in seen if event["call"] == "launch")
    assert [word % 256 for word in launch["words"]] == [a[1:].ctypes.data % 16, b[1:].ctypes.data % 16]


def test_one_array_as_input_and_output_is_staged_once(copy):
    a, _ = vectors()
    configure(words=2)
    copy(a, a, 1.0)
    ((first, second),) = (launch["words"] for launch in events("launch"))
    assert first == second != a.ctypes.data


def test_an_exported_kernel_runs_both_variants_with_no_nvrtc(copy, tmp_path):
    copy.save(tmp_path / "copy")
    code = """
import sys, numpy as np, tegula
from scenarios import configure, events
kernel, a = tegula.load(sys.argv[1]), np.arange(9, dtype="float32")
configure(copy_bytes=32)
for start in (0, 1):
    b = np.zeros(8, "float32")
    kernel(a[start : start + 8], b, 1.0)
    assert list(b) == list(range(start, start + 8))
assert len(events("load")) == 2 and kernel.report.registers > 0
assert "nvrtc" not in open("/proc/self/maps").read()
"""
    subprocess.run([sys.executable, "-c", code, tmp_path / "copy"], cwd=os.path.dirname(__file__), check=True)


def test_an_exported_kernel_needs_its_architecture(tmp_path):
    path = tmp_path / "copy"
    tegula.compile(copy_program(), target="cuda:sm_80").save(path)  # For this GPU too.
    assert "sm_90a" in tegula.load(path).report.compiler_log
    assert b"5:needsl5:sm_80e" in path.read_bytes()
    tegula.compile(copy_program(), target="cuda:sm_80", simulate=True).save(path)
    with pytest.raises(tegula.UnsupportedError, match="it needs sm_80, which cuda:0, an sm_90 device, lacks"):
        tegula.load(path)


def test_an_empty_grid_launches_nothing(copy):
    copy(*vectors(0), 1.0)
    assert events("launch") == []


def test_a_call_runs_on_its_tensors_device_from_any_thread(copy):
    a, b = (OnDevice(vector, device=1) for vector in vectors())
    with ThreadPoolExecutor(1) as pool:
        pool.submit(copy, a, b, 1.0).result()
    assert [(event["call"], event["device"]) for event in events()] == [("load", 1), ("launch", 1)]


def test_tensors_on_different_devices_are_refused(copy):
    a, b = vectors()
    with pytest.raises(tegula.Error, match="`B` must be on the same device as `A`, cuda:0, but is on cuda:1"):
        copy(OnDevice(a), OnDevice(b, device=1), 1.0)
    with pytest.raises(tegula.Error, match="`B` must be on the same device as `A`, cpu, but is on cuda:0"):
        copy(a, OnDevice(b), 1.0)
    with pytest.raises(tegula.Error, match=r"`A` must be on the device cpu.*but is on cuda:0"):
        tegula.compile(copy_program(), target="cpu")(OnDevice(a), OnDevice(b), 1.0)


def test_older_text_is_compiled_for_the_device_and_other_text_is_refused():
    kernel = tegula.compile(copy_program(), target="cuda:sm_80")
    assert kernel.target == "cuda:sm_80"
    assert "for 'sm_90a'" in kernel.report.compiler_log
    with pytest.raises(tegula.UnsupportedError, match="sm_90a device, and cannot run code for sm_100"):
        tegula.compile(copy_program(), target="cuda:sm_100")


def test_a_fault_names_the_kernel(copy):
    configure(fault=ILLEGAL_ADDRESS)
    with pytest.raises(tegula.Error, match=r"copy\(\): the kernel failed on cuda:0: .*ILLEGAL_ADDRESS.*`copy`"):
        copy(*vectors(), 1.0)


def test_timing_stages_once(copy):
    assert copy.time(*vectors(), 1.0, repeats=5) > 0
    calls = [event["call"] for event in events()]
    assert (calls.count("launch"), calls.count("upload")) == (6, 2)


def test_equal_code_is_loaded_once_and_outlives_its_kernels():
    for _ in range(2):
        tegula.compile(copy_program(), compile_flags="--use_fast_math")(*map(OnDevice, vectors()), 1.0)
    assert [event["call"] for event in events()] == ["load", "launch", "launch"]


@pytest.fixture
def in_cupy(monkeypatch):
    """Makes arrays of a CuPy whose current stream is 64."""

    class Array(OnDevice):
        stream, device = 64, SimpleNamespace(id=0)

    cuda = SimpleNamespace(get_current_stream=lambda device: SimpleNamespace(ptr=64))
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(ndarray=Array, cuda=cuda))
    return Array


def test_a_call_joins_cupys_stream(copy, in_cupy):
    copy(*map(in_cupy, vectors()), 1.0)
    last = events()[-1]
    assert (last["call"], last["stream"]) == ("launch", 64)


def test_a_device_array_is_read_and_freed_only_after_the_work_of_other_streams(copy, in_cupy):
    a, b = vectors()
    result = tegula.to_device(b, "cuda")
    copy(in_cupy(a), result, 1.0)
    events()
    result.numpy()
    del result
    assert [event["call"] for event in events()] == ["wait for all", "download", "wait", "wait for all", "free"]


def test_jax_arrays_are_waited_for_and_never_written(copy, monkeypatch):
    class Array(OnDevice):
        pass

    monkeypatch.setitem(sys.modules, "jax", SimpleNamespace(Array=Array))
    a, b = vectors()
    copy(Array(a), OnDevice(b), 1.0)
    assert [event["call"] for event in events()][-2:] == ["launch", "wait"]
    with pytest.raises(tegula.Error, match="`B` is written by the kernel and must be writable"):
        copy(Array(a), Array(b), 1.0)


@pytest.mark.parametrize("device, calls", [(0, []), (1, ["wait"])], ids=["with a pool", "without"])
def test_a_workspace_lives_through_all_launches(device, calls):
    kernel = tegula.compile(reversal())
    configure(words=4)
    kernel(*(OnDevice(vector, device) for vector in vectors()))
    seen = [event for event in events() if event["call"] != "load"]
    assert [event["call"] for event in seen] == ["allocate", "launch", "launch", *calls, "free"]
    assert seen[0]["bytes"] == 4096
    assert seen[1]["words"][2:] == seen[2]["words"][2:] == [1024, seen[0]["address"]]


def test_blocks_that_wait_for_each_other_must_all_be_resident():
    kernel = tegula.compile(meeting())
    kernel(*vectors(8))
    assert [(launch["blocks"], launch["cooperative"]) for launch in events("launch")] == [(8, 1)]
    with pytest.raises(tegula.UnsupportedError, match="12 blocks wait for each other, but cuda:0 runs only 8"):
        kernel(*vectors(12))


def test_a_hopper_gemm_gets_its_tensor_maps_at_each_call_and_a_grid_that_fits():
    M, N, K = T.dynamic("M"), 1024, 512

    @T.prim_func
    def gemm(A: T.Tensor((M, K), "float16"), B: T.Tensor((K, N), "float16"), C: T.Tensor((M, N), "float16")):
        with T.Kernel(N // 256, T.ceildiv(M, 128), threads=256) as (x, y):
            a = T.alloc_shared((128, 64), "float16")
            b = T.alloc_shared((64, 256), "float16")
            c = T.alloc_fragment((128, 256), "float32")
            T.clear(c)
            for k in T.Pipelined(K // 64, num_stages=4):
                T.copy(A[y * 128, k * 64], a)
                T.copy(B[k * 64, x * 256], b)
                T.gemm(a, b, c)
            T.copy(c, C[y * 128, x * 256])

    kernel = tegula.compile(gemm)
    configure(words=6)
    for rows in (1000, 2048):
        a, b, c = (OnDevice(np.zeros(shape, "float16")) for shape in [(rows, K), (K, N), (rows, N)])
        kernel(a, b, c)
        *maps, launch = (event for event in events() if event["call"] != "load")
        geometry = {event["address"]: (event["extents"], event["strides"]) for event in maps}
        assert geometry[a.address] == ([K, rows], [2 * K])
        assert geometry[b.address] == ([N, K], [2 * N])
        assert launch["words"][4:] == [event["address"] for event in maps[:2]]
        assert launch["shared"] == kernel.report.shared_bytes > 48 * 1024
        assert launch["blocks"] == 4


def test_a_split_last_wave_launches_only_blocks_that_all_run_at_once():
    @T.prim_func
    def deep(A: T.Tensor((64, 8192), "float16"), B: T.Tensor((8192, 64), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1):
            a, b = (T.alloc_shared((64, 64), "float16") for _ in range(2))
            c = T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(128, num_stages=3):
                T.copy(A[0, k * 64], a)
                T.copy(B[k * 64, 0], b)
                T.gemm(a, b, c)
            T.copy(c, C)

    kernel = tegula.compile(deep)
    arrays = [OnDevice(np.zeros(parameter.shape, str(parameter.dtype))) for parameter in kernel.params]
    kernel(*arrays)
    (usual,) = events("launch")
    assert usual["cooperative"] == 1 and usual["blocks"] > 2
    configure(room=2)
    kernel(*arrays)
    assert [(launch["blocks"], launch["cooperative"]) for launch in events("launch")] == [(2, 1)]


def test_early_starts_and_clusters_reach_the_driver_and_an_exported_file(tmp_path):
    @T.prim_func
    def main(A: T.Tensor((8,), "float32")):
        with T.Kernel(8) as block:
            T.pdl_trigger()
            A[block] = 1
        with T.Kernel(8, cluster_dims=4) as block:
            T.pdl_sync()
            T.cluster_sync()
            A[block] += 1

    tegula.compile(main).save(tmp_path / "file")
    tegula.load(tmp_path / "file")(np.zeros(8, "float32"))
    assert [(launch["early"], launch["cluster"]) for launch in events("launch")] == [(0, 0), (1, 4)]


def test_a_cached_cubin_launches_and_keeps_its_report():
    fresh, cached = (tegula.compile(copy_program()) for _ in range(2))
    assert (fresh.from_cache, cached.from_cache) == (False, True)
    assert (str(cached.report), cached.report.compiler_log) == (str(fresh.report), fresh.report.compiler_log)
    cached(*vectors(), 1.0)
    assert [launch["blocks"] for launch in events("launch")] == [4]
    assert not tegula.compile(copy_program(), compile_flags="-lineinfo").from_cache


def test_a_process_that_finds_its_kernels_never_opens_nvrtc():
    tegula.compile(copy_program())
    code = (
        "import scenarios as s; assert s.tegula.compile(s.copy_program()).from_cache; print(*open('/proc/self/maps'))"
    )
    path = os.pathsep.join([os.path.dirname(__file__), *sys.path])
    mapped = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": path}, text=True)
    assert "libcuda" in mapped
    assert "libnvrtc" not in mapped


def test_the_profiler_flushes_before_each_run_and_times_neither_that_nor_copies(copy):
    assert copy.get_profiler().do_bench(input_tensors=[*vectors(), 1.0], n_warmup=1, n_repeat=3) == pytest.approx(4)
    calls = [event["call"] for event in events() if event["call"] in ("fill", "record", "launch")]
    assert calls == ["fill", "record", "launch", "record"] * (len(calls) // 4)


def test_tuning_without_pytorch_takes_the_times_from_the_device():
    tiled = tuned_copy()
    configure(copy_bytes=4096)
    assert [trial.latency for trial in tiled().trials] == pytest.approx([16, 2, 4])
    assert tiled().config == {"tile": 512}


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_is_told_that_the_gpu_is_lost(copy):
    child = os.fork()
    if child == 0:
        try:
            copy(*vectors(), 1.0)
        except tegula.UnsupportedError as error:
            os._exit(0 if "fork" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
