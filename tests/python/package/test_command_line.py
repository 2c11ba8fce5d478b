"""The `tegula` command."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import tegula
from tegula import _core
from tegula.__main__ import _main

KERNELS = """
import tegula
import tegula.language as T

print("imported")
if __name__ == "__main__":
    raise SystemExit("it ran as a script")


def matmul(M, K, dtype="float16", stages=2):
    @T.prim_func
    def product(A: T.Tensor((M, K), dtype), C: T.Tensor((M, M), "float32")):
        with T.Kernel(1):
            a = T.alloc_shared((M, 64), dtype)
            c = T.alloc_fragment((M, M), "float32")
            T.clear(c)
            for k in T.Pipelined(K // 64, num_stages=stages):
                T.copy(A[0, k * 64], a)
                T.gemm(a, a, c, transpose_B=True)
            T.copy(c, C)

    return product


@tegula.jit(target="cuda:sm_80", pass_configs={"tl.enable_fast_math": True})
def eager(X, threads=32):
    n = T.const("n")
    X: T.Tensor((n,), "float32")
    with T.Kernel(1, threads=threads):
        for i in T.Parallel(n):
            X[i] = T.exp(X[i])
    with T.Kernel(1, threads=threads):
        X[0] = 7


@tegula.jit
def lazy(M):
    return matmul(M, 128)


traced = matmul(64, 256)
lowered = tegula.lower(traced, "metal")
tuned = tegula.autotune(configs=[{"threads": 96}, {"threads": 64}])(eager)
"""


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs it in this process, beside a file of kernels. Gives its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    Path("my kernels.py").write_text(KERNELS)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["tegula", *words])
        try:
            status = _main()
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def show(command):
    def run(name, *words):
        status, printed, errors = command("show", f"my kernels.py:{name}", *words)
        assert (status, errors) == (0, "imported\n")
        return printed

    return run


def test_the_version_and_a_wrong_command(command):
    assert command("--version") == (0, f"tegula {tegula.__version__}\n", "")
    assert "devices" in command()[1]
    assert [command(*words)[0] for words in [["nothing"], ["show"], ["cache", "clear", "all"]]] == [2, 2, 2]


def test_devices_says_what_was_found_and_how_to_get_the_rest(command, monkeypatch):
    status, printed, _ = command("devices")
    assert status == 0
    assert f"auto          {_core.device_name('auto', False, None)}\n" in printed
    assert ("cuda:0 " in printed) == _core.gpu_present() == ("a driver for CUDA 12" not in printed)
    assert "compiler    /" in printed
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", "/nowhere")
    assert "no c++, g++ or clang++\n              install one" in command("devices")[1]


def test_the_cache_is_measured_and_cleared_of_its_own_files_alone(command, cache_folder, monkeypatch):
    monkeypatch.setenv("TEGULA_CACHE_BYTES", str(3 << 20))
    assert "kernels  0 files, 0 bytes, of at most 3 MiB\n" in command("cache")[1]
    Path("one.py").write_text(KERNELS + "tegula.compile(matmul(16, 64), target='cpu')")
    command("show", "one.py:traced")
    kernel, binary = cache_folder.glob("kernels/*")
    result, notes = cache_folder / "tuning" / f"{'a' * 64}.json", cache_folder / "tuning" / "notes.json"
    notes.parent.mkdir()
    result.write_text(" " * 1536)
    notes.touch()
    printed = command("cache", "size")[1]
    assert str(cache_folder) in printed and "tuning   1 file, 1.5 KiB\n" in printed
    assert f"kernels  2 files, {(kernel.stat().st_size + binary.stat().st_size) / 1024:.4g} KiB" in printed
    assert command("cache", "clear", "kernels")[0] == 0
    assert [path.exists() for path in (kernel, result, notes)] == [False, True, True]
    assert command("cache", "clear")[0] == 0
    assert [path.exists() for path in (result, notes)] == [False, True]
    monkeypatch.setenv("TEGULA_CACHE_DIR", str(notes))
    status, _, errors = command("cache")
    assert status == 1 and "Not a directory" in errors


def test_every_kind_of_kernel_is_shown(show):
    assert show("traced").startswith("product for cuda:sm_90a\nGEMMs:\n  my kernels.py:19  c += a @ a")
    assert "A: bfloat16[32, 128]" in show("matmul", "32", "--ir", "build", "dtype=bfloat16", "K=128")
    assert "A: float16[48, 128]" in show("lazy", "48", "--ir")
    assert show("lowered").startswith("product for metal\n")
    assert show("eager", "float32[100]", "64", "--source") == show("eager", "n=100", "threads=64", "--source")
    assert "  96 threads" in show("tuned", "n=100")
    assert "  128 threads" in show("tuned", "float32[100]", "128")


def test_a_kernels_own_target_and_options_hold_unless_they_are_overruled(show):
    assert show("eager", "n=8").startswith("eager for cuda:sm_80\n")
    assert show("eager", "n=8", "--target", "vulkan").startswith("eager for vulkan\n")
    assert "fast_exp" in show("eager", "n=8", "--ir", "use_fast_math")
    assert "fast_exp" not in show("eager", "n=8", "--ir", "use_fast_math", "--config", "tl.enable_fast_math=False")
    assert "mma.sync" in show("traced", "--config", "tl.disable_wgmma")


def test_the_ir_of_each_launch_is_shown_once_for_a_pass(show):
    names = show("traced", "--passes").split()
    assert names[0] == "build" and "infer_layouts" in names
    assert [line[5:] for line in show("traced", "--ir", "all").splitlines() if line.startswith("====")] == names
    both = show("eager", "n=8", "--ir", "infer_layouts")
    assert both.count("Launch(") == 2 and both.count("layout=") == 1
    too_deep = ["matmul", "64", "4096", "stages=30"]
    assert "no more fit" in show(*too_deep)
    assert show(*too_deep, "--ir", "select_units").count("Launch(") == 1


def test_registers_come_from_nvrtc(command):
    status, printed, errors = command("show", "my kernels.py:eager", "n=8", "--registers")
    if "needs NVRTC" in errors:
        pytest.skip("there is no NVRTC")
    assert status == 0 and "registers, 0 bytes spilled" in printed


def test_layouts_are_drawn(show):
    pytest.importorskip("matplotlib")
    show("traced", "--layouts", "new/c.svg", "--buffer", "c", "--corner", "2", "4")
    picture = Path("new/c.svg").read_text()
    assert "c (line 15) [64, 64]" in picture and "banks" not in picture


@pytest.mark.parametrize(
    "words, message",
    [
        (["absent.py:f"], "there is no file or module `absent.py`"),
        (["absent.inner:f"], "there is no file or module `absent.inner`"),
        (["my kernels.py"], "name a kernel, as in my kernels.py:KERNEL\n  hint: it has matmul, eager, lazy, traced"),
        (["my kernels.py:gemm"], "my kernels.py has no `gemm`"),
        (["my kernels.py:T"], "`T` must be a T.prim_func"),
        (["my kernels.py:matmul", "64"], "missing a required argument: 'K'\n  hint: its parameters are (M, K, dtype="),
        (["my kernels.py:matmul", "64", "64", "half8"], "my kernels.py:12: "),
        (["my kernels.py:traced", "3"], "takes no arguments, but got 3"),
        (["my kernels.py:eager"], "tegula show: the size `n` is unknown"),
        (["my kernels.py:traced", "--ir", "nothing"], "no pass is named `nothing`\n  hint: the passes are build, "),
        (["my kernels.py:traced", "--target", "tpu"], "unknown target `tpu`"),
        (["my kernels.py:traced", "--config", "fast"], "unknown key 'fast'"),
        (["my kernels.py:traced", "--layouts", "picture"], "an ending, such as picture.png"),
        (["my kernels.py:lowered", "--registers"], "--registers is for CUDA"),
    ],
)
def test_a_mistake_is_one_message_and_status_1(command, words, message):
    status, printed, errors = command("show", *words)
    assert (status, printed) == (1, "")
    assert message in errors and "Traceback" not in errors


@pytest.mark.parametrize(
    "contents, message",
    [(b"tegula-kernel 1 2 3\nde", "is an exported kernel"), (KERNELS.encode("utf-16"), "save it as UTF-8")],
    ids=["exported", "utf-16"],
)
def test_a_file_that_is_not_python_is_named_for_what_it_is(command, tmp_path, contents, message):
    (tmp_path / "file").write_bytes(contents)
    status, _, errors = command("show", str(tmp_path / "file"))
    assert status == 1 and message in errors


def test_a_tilelang_module_is_shown_and_a_closed_pipe_is_quiet(tmp_path):
    (tmp_path / "theirs.py").write_text(
        KERNELS.replace("tegula", "tilelang").replace('print("imported")', "import tvm")
    )
    words = [sys.executable, "-m", "tegula", "show", "theirs:traced", "--source"]
    assert "wgmma" in subprocess.check_output(words, cwd=tmp_path, text=True)
    (tmp_path / "accents.py").write_text(KERNELS.replace("product", "größe"), encoding="utf-8")
    in_ascii = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert subprocess.check_output([*words[:4], "accents:traced"], cwd=tmp_path, env=in_ascii).startswith(b"gr\\xf6")
    reader, writer = os.pipe()
    os.close(reader)
    closed = subprocess.run(words, cwd=tmp_path, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (closed.returncode, closed.stderr) == (141, b"")
