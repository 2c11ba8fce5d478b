"""Run by test_hip_runtime.py, in a process whose ROCm is runtime.cpp."""

import ctypes
import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import tegula
import tegula.language as T
from support import mock_gpus
from support.mock_gpus import MockDriver, copy_program, meeting, reversal, tuned_copy, vectors

mock = MockDriver(os.environ["ROCM_PATH"] + "/lib/libamdhip64.so.6")
hip, configure, events = mock.library, mock.configure, mock.events
ROCM = 10  # In DLPack.
ILLEGAL_ADDRESS, OUT_OF_RESOURCES = 700, 701


class OnDevice(mock_gpus.OnDevice):
    kind, stream = ROCM, 0


@pytest.fixture(autouse=True)
def clean_runtime():
    gc.collect()
    configure(words=0, copy_bytes=0, fault=0, refusal=0)
    events()
    yield
    gc.collect()
    device = ctypes.c_int()
    hip.hipGetDevice(ctypes.byref(device))
    # PyTorch would raise an error that was left behind, at its next launch.
    assert (device.value, hip.mock_live_allocations(), hip.hipGetLastError()) == (0, 0, 0)


@pytest.fixture(scope="module")
def copy():
    return tegula.compile(copy_program())


def calls(*wanted):
    return [event["call"] for event in events() if event["call"] in wanted]


def test_auto_takes_the_gpu(copy):
    assert copy.target == "hip:gfx942"
    assert copy.report.compiler_log.startswith("--offload-arch=gfx942 -O3")
    assert "-fno-strict-aliasing -Xclang -no-enable-noundef-analysis" in copy.report.compiler_log
    assert tegula.to_device([0]).device == "hip:0"


def test_device_tensors_launch_with_no_copy_and_no_wait(copy):
    a, b = map(OnDevice, vectors())
    copy(a, b, 1.0)
    events()
    configure(words=4)
    copy(a, b, 2.0)
    (launch,) = events()
    assert (launch["call"], launch["blocks"], launch["threads"], launch["stream"]) == ("launch", 4, 64, 0)
    assert launch["words"] == [a.address, b.address, np.float32(2).view("uint32"), 1024]


def test_host_arrays_are_staged_and_device_arrays_stay(copy):
    a, b = vectors()
    configure(copy_bytes=a.nbytes)
    copy(a, b, 1.0)
    np.testing.assert_array_equal(b, a)
    there, result = tegula.to_device(a + 1, "hip"), tegula.to_device(b, "hip")
    events()
    copy(there, result, 1.0)
    assert calls("launch", "upload", "download", "wait") == ["launch"]
    np.testing.assert_array_equal(result.numpy(), a + 1)


def test_a_device_of_another_architecture_gets_its_own_code_and_the_thread_keeps_its_device(copy):
    a, b = (OnDevice(vector, device=1) for vector in vectors())
    copy(a, b, 1.0)
    assert [(event["call"], event["device"]) for event in events()][-2:] == [("load", 1), ("launch", 1)]
    assert "--offload-arch=gfx1201" in copy.report.compiler_log

    def on_the_second():
        hip.hipSetDevice(1)
        return tegula.compile(copy_program(), target="hip").target

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(on_the_second).result() == "hip:gfx1201"


def test_another_architecture_or_vendor_is_refused(copy):
    with pytest.raises(tegula.UnsupportedError, match="hip:0 is a gfx942 device, and cannot run code for gfx1100"):
        tegula.compile(copy_program(), target="hip:gfx1100")
    with pytest.raises(tegula.Error, match=r"`A` must be on the device cpu, or hip:0.*but is on cuda:0"):
        copy(*map(mock_gpus.OnDevice, vectors()), 1.0)
    with pytest.raises(tegula.Error, match=r'(?s)but is on hip:0.*target="hip"'):
        tegula.compile(copy_program(), target="cpu")(*map(OnDevice, vectors()), 1.0)
    with pytest.raises(tegula.UnsupportedError, match="there is no hip:2; the driver sees 2"):
        copy(*(OnDevice(vector, 2) for vector in vectors()), 1.0)


def test_errors_name_the_kernel_and_the_cause(copy):
    configure(refusal=OUT_OF_RESOURCES)
    with pytest.raises(tegula.Error, match=r"copy\(\): the launch failed on hip:0: the mock refused \(hipErrorOther\)"):
        copy(*vectors(), 1.0)
    configure(refusal=0, fault=ILLEGAL_ADDRESS)
    with pytest.raises(
        tegula.Error, match=r"(?s)kernel failed on hip:0: .*IllegalAddress.*`copy`.*HIP_LAUNCH_BLOCKING"
    ):
        copy(*vectors(), 1.0)
    configure(fault=0)
    with pytest.raises(tegula.UnsupportedError, match="allocating 2147483648 bytes failed on hip:0"):
        tegula.to_device(np.empty(1 << 31, "uint8"), "hip")


def test_nvccs_flags_are_dropped_and_one_that_hiprtc_refuses_is_named():
    log = tegula.compile(copy_program(), compile_flags=["--use_fast_math", "-DOWN=1"]).report.compiler_log
    assert "-DOWN=1" in log and "fast_math" not in log
    with pytest.raises(tegula.Error, match=r"(?s)hiprtc could not compile `copy` for gfx942.*--no-such-flag"):
        tegula.compile(copy_program(), compile_flags="--no-such-flag")


def test_a_grid_of_too_many_threads_is_refused():
    @T.prim_func
    def wide(A: T.Tensor((1,), "int32"), blocks: T.int32):
        with T.Kernel(blocks, threads=1024):
            T.atomic_add(A[0], 1)

    kernel, a = tegula.compile(wide), OnDevice(np.zeros(1, "int32"))
    kernel(a, 2**22 - 1)
    with pytest.raises(tegula.UnsupportedError, match="4194304 blocks of 1024 threads, but HIP launches fewer than"):
        kernel(a, 2**22)


def test_a_workspace_is_freed_only_after_its_launches():
    tegula.compile(reversal())(*map(OnDevice, vectors()))
    assert calls("allocate", "launch", "wait", "free") == ["allocate", "launch", "launch", "wait", "free"]


def test_blocks_that_wait_for_each_other_are_launched_cooperatively():
    kernel = tegula.compile(meeting())
    kernel(*vectors(8))
    assert [(launch["blocks"], launch["cooperative"]) for launch in events("launch")] == [(8, 1)]
    with pytest.raises(tegula.UnsupportedError, match="12 blocks wait for each other, but hip:0 runs only 8"):
        kernel(*vectors(12))


def test_a_cached_code_object_launches_without_a_compile():
    tegula.compile(copy_program())
    assert calls("compile") == ["compile"]
    cached = tegula.compile(copy_program())
    cached(*vectors(), 1.0)
    assert cached.from_cache and calls("compile", "launch") == ["launch"]


def test_an_exported_kernel_runs_without_a_compile_and_needs_its_architecture(copy, tmp_path):
    path = tmp_path / "copy"
    copy.save(path)
    assert b"6:engine3:hip" in path.read_bytes()
    events()
    kernel, (a, b) = tegula.load(path), vectors(9)
    configure(copy_bytes=32)
    kernel(a[1:], b[1:], 1.0)
    assert list(b) == list(a) and calls("compile") == []
    tegula.compile(copy_program(), target="hip:gfx1201", simulate=True).save(path)
    with pytest.raises(tegula.UnsupportedError, match="it needs gfx1201, which hip:0, a gfx942 device, lacks"):
        tegula.load(path)


def test_tuning_takes_the_times_from_the_device():
    configure(copy_bytes=4096)
    tuned = tuned_copy()()
    assert [trial.latency for trial in tuned.trials] == pytest.approx([16, 2, 4])
    assert (tuned.config, tuned.target) == ({"tile": 512}, "hip:gfx942")


def test_cupys_stream_takes_calls_and_timings(copy, monkeypatch):
    class Array(OnDevice):
        stream, device = 64, SimpleNamespace(id=0)

    cuda = SimpleNamespace(get_current_stream=lambda *_: SimpleNamespace(ptr=64), Device=lambda: Array.device)
    cuda.runtime = SimpleNamespace(is_hip=True)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(ndarray=Array, cuda=cuda))
    a, b = map(Array, vectors())
    assert tegula.profiler.do_bench(lambda: copy(a, b, 1.0), _n_warmup=1, _n_repeat=2) == pytest.approx(4)
    assert {event["stream"] for event in events() if event["call"] in ("launch", "record")} == {64}


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_is_told_that_the_gpu_is_lost(copy):
    if (child := os.fork()) == 0:
        try:
            copy(*vectors(), 1.0)
        except tegula.UnsupportedError as error:
            os._exit(0 if "HIP cannot be used after a fork" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def exchange_api(torch, stream):
    """PyTorch's own, except that tensors are on hip:0. A list keeps what the capsule points to."""
    name = b"dlpack_exchange_api"
    table = (ctypes.c_void_p * 7).from_buffer_copy(
        ctypes.string_at(mock_gpus.pointer_in(torch.Tensor.__dlpack_c_exchange_api__, name), 56)
    )
    Borrow = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
    own = Borrow(table[5])

    @Borrow
    def borrow(tensor, view):
        failure = own(tensor, view)
        mock_gpus.move_tensor(view, (ROCM, 0))
        return failure

    @ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.POINTER(ctypes.c_void_p))
    def current_stream(kind, index, found):
        found[0] = stream if (kind, index) == (ROCM, 0) else 0
        return 0

    table[5:] = [ctypes.cast(function, ctypes.c_void_p) for function in (borrow, current_stream)]
    capsule_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    return [capsule_of(("PyCapsule_New", ctypes.pythonapi))(table, name, None), name, table, borrow, current_stream]


@pytest.fixture(scope="module")
def asked():
    """The devices on which PyTorch is asked for memory, while another is current. The extension looks these up once."""
    torch, devices = pytest.importorskip("torch"), []
    helpers = pytest.importorskip("tegula.interop._torch")
    helpers.current_gpu = lambda: 1
    helpers.empty_strided = lambda shape, _, dtype, device: (
        devices.append(str(device)) or torch.empty(shape, dtype=dtype)
    )
    return devices


@pytest.mark.parametrize("is_recent", [True, False])
def test_pytorch_gives_its_stream_and_the_workspaces(is_recent, asked, monkeypatch):
    """Its tensors are really on the host, and say otherwise through DLPack, as those of a build for ROCm do."""
    torch = pytest.importorskip("torch")
    kept = exchange_api(torch, 96) if is_recent else [None]
    members = {"__dlpack_c_exchange_api__": kept[0], "kept": kept, "device": torch.device("cuda:0")}
    rocm_tensor, to_dlpack = type("Tensor", (torch.Tensor,), members), torch.utils.dlpack.to_dlpack
    asked.clear()
    monkeypatch.setattr(torch.utils.dlpack, "to_dlpack", lambda tensor: mock_gpus.moved(to_dlpack(tensor), (ROCM, 0)))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda index: SimpleNamespace(cuda_stream=96 + index))
    tegula.compile(reversal())(*(torch.zeros(8).as_subclass(rocm_tensor) for _ in range(2)))
    seen = [event for event in events() if event["call"] not in ("compile", "load")]
    assert [(event["call"], event["stream"]) for event in seen] == [("launch", 96)] * 2
    assert asked == ["cuda:0"]


@pytest.mark.parametrize(("version", "expected"), [("6.4", "cuda:1"), (None, None)])
def test_pytorch_names_the_device_only_in_a_build_for_rocm(version, expected):
    torch = SimpleNamespace(version=SimpleNamespace(hip=version), cuda=SimpleNamespace(is_available=lambda: True))
    assert tegula.interop._outputs.torch_device(torch, "hip:1") == expected
