"""`compile` and `lower`: their options, targets, and what they say when something is missing."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import tegula
import tegula.language as T
from tegula import PassConfigKey, _core, _debug
from tegula.jit import _callbacks


@T.prim_func
def shift(A: T.Tensor((64,), "float32"), B: T.Tensor((64,), "float32"), amount: T.float32):
    with T.Kernel(1, threads=32):
        for i in T.Parallel(64):
            B[i] = A[i] + amount


@T.prim_func
def product(A: T.Tensor((128, 256), "float16"), B: T.Tensor((256, 64), "float16"), C: T.Tensor((128, 64), "float32")):
    with T.Kernel(2) as block:
        a = T.alloc_shared((64, 64), "float16")
        b = T.alloc_shared((64, 64), "float16")
        c = T.alloc_fragment((64, 64), "float32")
        T.clear(c)
        for k in T.Pipelined(4, num_stages=2):
            T.copy(A[block * 64, k * 64], a)
            T.copy(B[k * 64, 0], b)
            T.gemm(a, b, c)
        T.copy(c, C[block * 64, 0])


def test_a_kernel_returns_its_output_and_shows_its_source(tmp_path, capsys):
    kernel = tegula.compile(shift, 1, "cython", "llvm", verbose=True)
    assert isinstance(kernel, tegula.JITKernel)
    assert (kernel.target, kernel.out_idx) == ("cpu", [1])
    assert str(kernel.report) in capsys.readouterr().out
    a = np.arange(64, dtype="float32")
    np.testing.assert_array_equal(kernel(a, 0.5), a + 0.5)
    assert 0 < kernel.time(a, 0.5) < 1

    kernel.show_source()
    kernel.export_sources(kernel_path=tmp_path / "new" / "kernel.cpp")
    source = tegula.lower(shift, "cpu").kernel_source
    assert kernel.get_kernel_source() == kernel.kernel_source == source
    assert (capsys.readouterr().out, (tmp_path / "new" / "kernel.cpp").read_text()) == (source + "\n", source)


@pytest.mark.parametrize(
    "asked, target",
    [("auto", "cuda:sm_90a"), ("cuda", "cuda:sm_90a"), ("cuda -arch=sm_80", "cuda:sm_80"), ("c", "cpu")],
)
def test_lowering_resolves_a_target_without_a_device(asked, target):
    assert tegula.lower(shift, asked).target == target


def test_the_environment_sets_the_defaults(monkeypatch):
    monkeypatch.setenv("TEGULA_TARGET", "cuda:sm_80")
    monkeypatch.setenv("TEGULA_SIMULATE", "1")
    kernel = tegula.compile(shift, out_idx=[1])
    assert kernel.target == tegula.lower(shift).target == "cuda:sm_80"
    assert kernel(np.ones(64, "float32"), 2).tolist() == [3] * 64
    monkeypatch.setenv("TEGULA_SIMULATE", "perhaps")
    with pytest.raises(tegula.Error, match="TEGULA_SIMULATE must be 0 or 1"):
        tegula.compile(shift)


@pytest.mark.parametrize(
    "options, kind, message",
    [
        ({"target": "tpu"}, tegula.Error, "unknown target `tpu`"),
        ({"target": "cuda:90", "simulate": True}, tegula.Error, "unknown target `cuda:90`"),
        ({"target": 3}, tegula.Error, "target must be a string"),
        ({"target": "hip:gfx803", "simulate": True}, tegula.UnsupportedError, "`hip:gfx803` is not supported"),
        ({"target": "webgpu"}, tegula.UnsupportedError, "is not supported"),
        ({"out_idx": 3}, tegula.Error, "out_idx has 3, but `shift` has 3 parameters"),
        ({"out_idx": -1}, tegula.Error, "`amount` is a scalar"),
        ({"out_idx": [1, -2]}, tegula.Error, "`B` twice"),
        ({"out_idx": "B"}, tegula.Error, "out_idx must be a parameter's index"),
        ({"pass_configs": {"tl.enable_fastmath": True}}, tegula.Error, "did you mean 'tl.enable_fast_math'"),
        ({"pass_configs": {"tl.enable_fast_math": "no"}}, tegula.Error, "must be True or False"),
        ({"compile_flags": [3]}, tegula.Error, "compile_flags must be a string"),
        ({"target": "cpu", "compile_flags": "-O2 -fno-such-flag"}, tegula.Error, "-fno-such-flag"),
    ],
)
def test_a_wrong_option_is_named(options, kind, message):
    with pytest.raises(tegula.Error, match=message) as caught:
        tegula.compile(shift, **options)
    assert caught.type is kind


def test_only_a_prim_func_compiles():
    with pytest.raises(tegula.Error, match=r"expected a T\.prim_func"):
        tegula.compile(lambda: None)


def test_every_key_is_accepted_and_the_hints_steer_the_compiler():
    def choices(**configs):
        report = tegula.lower(product, "cuda:sm_90a", pass_configs=configs).report
        return " ".join(entry.choice for entry in report.gemms + report.copies)

    usual = choices()
    assert "wgmma" in usual
    assert "tma" in usual
    assert choices(**dict.fromkeys(PassConfigKey, False)) == choices(**{"tir.disable_vectorize": True}) == usual
    assert "wgmma" not in choices(**{PassConfigKey.TL_DISABLE_WGMMA: True})
    assert "tma" not in choices(**{"tl.disable_tma_lower": True})


def test_the_report_gives_the_line_of_each_choice():
    report = tegula.lower(product, "cuda:sm_80").report
    (gemm,) = report.gemms
    with open(gemm.file) as source:
        assert source.readlines()[gemm.line - 1].strip() == "T.gemm(a, b, c)"
    assert f"test_compile.py:{gemm.line}  {gemm.subject}: {gemm.choice}" in str(report)
    assert report.conversions == []
    assert [(launch.threads, launch.registers) for launch in report.launches] == [(128, 0)]


def test_the_ir_can_be_seen_after_each_pass():
    passes = _debug.passes(product, "cpu")
    assert "Gemm(" in passes[0][1]
    assert passes[0][1] != passes[-1][1]


@pytest.mark.parametrize(
    "variables, message",
    [
        ({"CXX": "no-such-c++"}, "`no-such-c\\+\\+`, named by"),
        ({"CXX": "", "PATH": "/nowhere"}, "needs a C\\+\\+ compiler"),
    ],
)
def test_a_missing_compiler_is_named(monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(tegula.UnsupportedError, match=message):
        tegula.compile(shift, target="cpu")


def test_the_temporary_folder_may_have_any_name_and_is_left_empty(monkeypatch, tmp_path):
    folder = tmp_path / 'it\'s a "földer"; $(true)'
    monkeypatch.setenv("TMPDIR", str(folder))
    with pytest.raises(tegula.Error, match="cannot make a temporary folder"):
        tegula.compile(shift, target="cpu")
    folder.mkdir()
    kernel = tegula.compile(shift, 1, target="cpu", compile_flags=["-O1", "--use_fast_math"])
    assert kernel(np.zeros(64, "float32"), 1).tolist() == [1] * 64
    assert list(folder.iterdir()) == []


@pytest.mark.skipif(not os.path.exists("/proc/self/task"), reason="it reads Linux's /proc")
def test_importing_starts_no_thread_and_opens_neither_cuda_nor_pytorch():
    script = """
import os, sys, numpy
threads = len(os.listdir("/proc/self/task"))
import tegula
assert len(os.listdir("/proc/self/task")) == threads and "torch" not in sys.modules
libraries = open("/proc/self/maps").read()
assert "libcuda" not in libraries and "libnvrtc" not in libraries
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_auto_takes_the_best_device_present():
    assert tegula.compile(shift).target.startswith("cuda" if _core.gpu_present() else "cpu")


def test_integer_helpers():
    assert [tegula.cdiv(a, 4) for a in (0, 1, 4, 5)] == [0, 1, 1, 2]
    assert [tegula.math.next_power_of_2(x) for x in (0, 1, 2, 3, 64, 65)] == [1, 1, 2, 4, 64, 128]


NVCC_FLAGS = [
    "-O3 -std c++17 --expt-relaxed-constexpr -Wno-deprecated-declarations -Xcompiler -fPIC -lcuda --threads 4",
    "-gencode arch=compute_80,code=sm_80 --ptxas-options=-v,--register-usage-level=10 -Xptxas -O3 -maxrregcount 64",
]


def test_flags_for_nvcc_suit_the_hosts_compiler():
    kernel = tegula.JITKernel(shift, out_idx=1, target="cpu", compile_flags=NVCC_FLAGS)
    assert kernel.torch_function(np.ones(64, "float32"), 2).tolist() == [3] * 64
    assert (kernel.adapter.result_idx, kernel.n_regs) == ([1], None)
    with pytest.raises(tegula.UnsupportedError, match="`cpu` has no PTX"):
        kernel.show_ptx()


def test_a_kernel_and_a_program_have_tilelangs_members(tmp_path, capsys):
    kernel = tegula.JITKernel.from_tilelang_function(shift, out_idx=1, target="cpu")
    assert (kernel.out_idx, kernel.n_spills, kernel.get_host_source()) == ([1], None, kernel.host_source)
    kernel.print_source_code()
    kernel.print_source_code(file=tmp_path / "shift.cpp")
    assert capsys.readouterr().out[:-1] == (tmp_path / "shift.cpp").read_text() == kernel.kernel_source
    with pytest.raises(tegula.Error, match="has not been tuned"):
        kernel.get_tuner_result()
    result = {"latency": 1.5, "config": {"block": 8}, "ref_latency": 2.5}
    assert kernel.update_tuner_result(**result).get_tuner_result() == result
    assert [(each.tilelang_dtype(), each.is_boolean()) for each in kernel.params] == [(T.float32, False)] * 3
    assert [shift.buffer_map[each].name for each in shift.params if each in shift.buffer_map] == ["A", "B"]
    assert shift.with_body(shift.body).script() == shift.script()
    assert [int(each) for each in T.Layout((4, 8), lambda i, j: [j, i]).map_forward_index([1, 5])] == [5, 1]


def test_ptx_and_sass_need_no_gpu(tmp_path, capsys):
    try:
        _core.nvrtc_name()
    except tegula.UnsupportedError:
        pytest.skip("there is no NVRTC")
    lowered = tegula.lower(shift, "cuda:sm_90a", compile_flags=[*NVCC_FLAGS, "-ftz true -Werror all-warnings"])
    lowered.show_ptx()
    lowered.export_ptx(tmp_path / "new" / "shift.ptx")
    ptx = (tmp_path / "new" / "shift.ptx").read_text()
    assert ".target sm_90a" in ptx and "add.ftz.f32" in ptx and capsys.readouterr().out == ptx + "\n"
    if shutil.which("nvdisasm"):
        lowered.export_sass(tmp_path / "shift.sass")
        assert "FADD.FTZ" in (tmp_path / "shift.sass").read_text()
    else:
        with pytest.raises(tegula.UnsupportedError, match="nvdisasm"):
            lowered.show_sass()


def test_a_callback_edits_every_variant_and_the_export(compile_for, monkeypatch, tmp_path):
    monkeypatch.setattr(_callbacks, "_registered", {})
    targets = []

    @T.prim_func
    def main(A: T.Tensor(64, "int32")):
        with T.Kernel(1, threads=32):
            T.fill(A, 123456)

    def edit(source, target):
        targets.append(target.kind.name)
        return source.replace("123456", "654321")

    tegula.register_cuda_postproc(edit)
    assert tegula.register_c_postproc()(edit) is edit
    kernel = compile_for(main)
    if kernel.target == "cpu":
        kernel.save(tmp_path / "edited.tegula")
        tegula.load(tmp_path / "edited.tegula")(loaded := np.zeros(64, "int32"))
        assert loaded.tolist() == [654321] * 64
    for start in (0, 1):
        kernel(a := np.zeros(65, "int32")[start : start + 64])
        assert a.tolist() == [654321] * 64
    assert set(targets) == {kernel.target.kind.name} and "654321" in kernel.kernel_source
    with pytest.raises(tegula.Error, match="already has a callback"):
        tegula.register_cuda_postproc(edit, override=False)
    _callbacks._registered.clear()
    assert "123456" in compile_for(main).kernel_source
