"""`tegula run`: scripts written for TileLang, unchanged."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest

# Importing PyTorch would take most of each test's time.
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None\n"


@pytest.fixture
def run(tmp_path):
    """Writes files, runs the command among them with `site` on the path, and gives the finished process."""

    def run(arguments, files, torch=False):
        for name, text in ({} if torch else {"site/sitecustomize.py": WITHOUT_TORCH}).items() | files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text))
        path = os.pathsep.join([str(tmp_path / "site"), *map(os.path.abspath, sys.path)])
        environment = os.environ | {"PYTHONPATH": path, "TEGULA_TARGET": "cpu"}
        command = [sys.executable, "-m", "tegula", "run", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)

    return run


def printed(process):
    assert process.returncode == 0, process.stderr
    return process.stdout.splitlines()


def test_a_script_runs_its_kernel_with_helpers_from_a_sibling(run):
    script = """
        import numpy as np
        import tilelang.jit
        import tilelang.language as T
        from nibbles import high
        from tilelang.cuda.intrinsics import make_mma_swizzle_layout
        from tilelang.transform import PassConfigKey, simplify_prim_func

        @tilelang.jit(out_idx=-1, pass_configs={PassConfigKey.TL_ENABLE_FAST_MATH: True})
        @simplify_prim_func
        def unpack(rows):
            @T.prim_func
            def main(A: T.Tensor((rows, 64), T.uint8), B: T.Tensor((rows, 64), T.uint8)):
                with T.Kernel(1):
                    tile = T.alloc_shared((rows, 64), T.uint8)
                    T.annotate_layout({tile: make_mma_swizzle_layout(tile)})
                    T.copy(A, tile)
                    for i, j in T.Parallel(rows, 64):
                        B[i, j] = high(tile[i, j])
            return main

        a = np.arange(512).astype("uint8").reshape(8, 64)
        print(np.array_equal(unpack(8)(a), a >> 4))
    """
    sibling = """
        from tvm import DataType, tirx

        def high(byte: tirx.PrimExpr):
            return byte >> tirx.const(DataType(byte.dtype).bits // 2, "uint8")
    """
    assert printed(run(["kernels/main.py"], {"kernels/main.py": script, "kernels/nibbles.py": sibling})) == ["True"]


@pytest.mark.parametrize("start", [["tool.py"], ["-m", "tool"]])
def test_arguments_and_the_exit_code_are_the_scripts(run, start):
    script = "import sys; print(__name__, sys.argv[1:], 'tegula' in sys.modules); sys.exit(7)"
    process = run([*start, "-m", "--help", "--", "a b"], {"tool.py": script})
    assert (process.returncode, process.stdout) == (7, "__main__ ['-m', '--help', '--', 'a b'] False\n")


def test_failures_are_pythons_own(run):
    assert run([], {}).returncode == 2
    assert "absent.py" in run(["absent.py"], {}).stderr
    failed = run(["bad.py"], {"bad.py": "import tilelang.absent"})
    assert failed.returncode == 1 and "No module named 'tilelang.absent'" in failed.stderr
    assert run(["end.py"], {"end.py": "import os; os.kill(os.getpid(), 15)"}).returncode == -signal.SIGTERM


def test_children_get_tegula_too_although_tilelang_is_installed(run):
    script = """
        import multiprocessing, subprocess, sys
        import tilelang.language as T, tvm

        def show():
            print(T.__name__, tvm.mark, flush=True)

        if __name__ == "__main__":
            show()
            child = multiprocessing.get_context("spawn").Process(target=show)
            child.start()
            child.join()
            subprocess.run([sys.executable, "-m", "tegula", "run", "-m", "inner"])
    """
    files = {
        "main.py": script,
        "inner.py": "import main; main.show()",
        "tilelang/__init__.py": "raise SystemExit('the other one')",
        "site/tvm.py": "mark = 'installed'",
    }
    assert printed(run(["main.py"], files)) == ["tegula.language installed"] * 3


def test_tilelangs_insides_can_be_imported_and_are_refused_at_the_line_of_use(run):
    script = """
        import tegula, tilelang.carver.roller.rasterization
        from tvm.tirx import IndexMap, PyStmtExprVisitor
        from tvm.arith import Analyzer; from tilelang.layout import SwizzleMode
        class Visitor(PyStmtExprVisitor): _old, IndexMap._patched = IndexMap._private, True
        def annotated(first: IndexMap | None, second: Analyzer[int]): return isinstance(first, IndexMap)
        for name in IndexMap, Visitor, Analyzer, tilelang.tools.lower_trace:
            try:
                name(annotated(1, 2))
            except tegula.UnsupportedError as error:
                print(*str(error).splitlines())
    """
    lines = printed(run(["main.py"], {"main.py": script}))
    for line, hint in zip(lines, ["T.Layout", "T.macro", "T.assume", "kernel.report"], strict=True):
        assert "main.py:9: " in line and "is not supported" in line and hint in line


def test_a_library_finds_the_modules_version_and_target_that_it_asks_for(run):
    script = """
        import importlib.metadata, importlib.util, os, sys
        import tilelang, tvm.tirx.stmt_functor
        from tilelang.autotuner.tuner import AutoTuner
        from tilelang.contrib import nvcc
        from tilelang.cuda.target import target_is_ampere, target_is_hopper
        from tilelang.profiler.bench import do_bench, suppress_stdout_stderr
        from tilelang.utils.device import get_current_device
        from tilelang.utils.target import determine_target

        assert all(importlib.util.find_spec(name) for name in list(sys.modules) if name.startswith(("tvm", "tilelang")))
        assert (AutoTuner, do_bench) == (tilelang.autotuner.AutoTuner, tilelang.profiler.do_bench)
        assert callable(tilelang.jit) and callable(tilelang.language.Kernel)
        with suppress_stdout_stderr():
            print("unseen")
            os.write(1, b"unseen")
        print(tilelang.__version__, importlib.metadata.version("tilelang"), get_current_device())
        print(determine_target(return_object=True).kind.name, tvm.te.var("batch").name)
        with tvm.target.Target({"kind": "cuda", "arch": "sm_89"}):
            target = determine_target()
            print(nvcc.get_target_compute_version(), target_is_ampere(target), target_is_hopper(target))
    """
    assert printed(run(["main.py"], {"main.py": script})) == ["0.1.16 0.1.16 None", "llvm batch", "8.9 True False"]


def test_a_kernel_with_a_profilers_markers_gives_its_result(run):
    script = """
        import numpy as np
        import tilelang
        import tilelang.language as T
        from tilelang.tools.cuda import iket

        @T.prim_func
        def double(X: T.Tensor((4,), "int32"), Y: T.Tensor((4,), "int32")):
            with T.Kernel(1), iket.range("all"):
                for i in T.Parallel(4):
                    iket.mark("element", payload=iket.payload(i, dtype="int32"))
                    Y[i] = 2 * X[i]

        print(tilelang.compile(double, out_idx=1)(np.arange(4, dtype="int32")).tolist())
    """
    assert printed(run(["script.py"], {"script.py": script})) == ["[0, 2, 4, 6]"]


def test_a_visitor_strips_marker_calls_and_the_analyzer_counts_work(run):
    script = """
        import types
        import numpy as np
        import tilelang
        import tilelang.language as T
        import tvm.tirx as tx
        from tilelang.tools import Analyzer
        from tvm.tirx.stmt_functor import ir_transform, post_order_visit

        @T.prim_func
        def program(X: T.Tensor((2, 48, 16), "float32"), Y: T.Tensor((2, 16, 16), "float32")):
            with T.Kernel(2, prelude="void bump(float* at) { *at += 1; }") as block:
                tile, total = T.alloc_shared((16, 16), "float32"), T.alloc_fragment((16, 16), "float32")
                for k in T.serial(3):
                    T.call_extern("handle", "marker", 7, k)
                    T.copy(X[block, k * 16, 0], tile)
                    T.gemm(tile, tile, total, clear_accum=k == 0)
                T.copy(total, Y[block, :, :])
                for i in T.Parallel(16):
                    at = T.tvm_access_ptr(T.type_annotation("int64"), Y.data, 128 * block + i, 1, 3)
                    T.call_extern("handle", "bump", at)

        def strip(node):
            is_marker = isinstance(node, tx.Evaluate) and node.value.args[0].value == "marker"
            return tx.Evaluate(0) if is_marker else None

        stripped = tx.PrimFunc(program.params, ir_transform(program.body, None, strip), program.ret_type)
        y = tilelang.compile(stripped, out_idx=1)(np.ones((2, 48, 16), "float32")).reshape(2, -1)
        print(y[1, :4].tolist(), y.sum() - 48 * y.size)
        result = Analyzer.analysis(stripped, types.SimpleNamespace(_bytes_per_second=lambda: 1e9))
        print(result.total_flops, result.total_global_bytes)
        try:
            post_order_visit(program.body, lambda node: isinstance(node, tx.For))
        except tilelang.UnsupportedError as failure:
            print(str(failure).splitlines()[0].split(": ")[-1])
    """
    assert printed(run(["script.py"], {"script.py": script})) == [
        "[49.0, 48.0, 49.0, 48.0] 32.0",
        f"{2 * 3 * 2 * 16**3} {2 * 4 * 16 * 16 * 4}",
        "tvm.tirx.For is not supported",
    ]


def test_tilelangs_tests_run_with_pytorchs_tensors(run):
    pytest.importorskip("torch")
    script = """
        import pytest, tilelang.testing, tilelang.language as T
        from tilelang.utils.tensor import torch_assert_close

        @T.prim_func
        def same(A: T.Tensor(4096), B: T.Tensor(4096)):
            with T.Kernel(1):
                T.copy(A, B)

        @tilelang.testing.requires_package("numpy")
        def test_inputs():
            a = tilelang.compile(same, -1).get_profiler(tilelang.TensorSupplyType.Normal).run_once()
            assert abs(a.mean().item() + 1) < 0.1
            b = a.clone()
            b[:4] += 1
            torch_assert_close(a, b)
            b[4] += 1
            with pytest.raises(AssertionError, match="5 of the 4096"):
                torch_assert_close(a, b)

        @tilelang.testing.requires_cuda_compute_version_ge(99)
        def test_skipped():
            assert False

        if __name__ == "__main__":
            tilelang.testing.main()
    """
    assert "1 passed, 1 skipped" in printed(run(["test_it.py"], {"test_it.py": script}, torch=True))[-1]


def test_a_pass_context_configures_the_lowerings_in_it(run):
    script = """
        import tilelang
        import tilelang.language as T
        from tilelang import tvm
        from tilelang.utils.language import is_fragment, is_shared, retrieve_shape

        @T.prim_func
        def square(A: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64))):
            with T.Kernel(1):
                a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
                print(is_shared(a[0, 0]), is_shared(c), is_fragment(c), retrieve_shape(a[3, 8:24]))
                T.copy(A, a)
                T.gemm(a, a, c, clear_accum=True)
                T.copy(c, C)

        def uses_wgmma():
            return "wgmma" in tilelang.lower(square, target="cuda", enable_device_compile=False).kernel_source

        with tvm.transform.PassContext(opt_level=3, config={"tl.disable_wgmma": True}):
            print(uses_wgmma())
        print(uses_wgmma())
    """
    assert printed(run(["main.py"], {"main.py": script})) == ["True False True [1, 16]", "False", "True"]


def test_marks_take_a_level_and_a_kernel_with_no_input_gives_a_tensor(run):
    pytest.importorskip("torch")
    script = """
        import pytest, tilelang, tilelang.testing, torch
        import tilelang.language as T

        @T.prim_func
        def ones(A: T.Tensor(4)):
            with T.Kernel(1):
                T.fill(A, 1)

        @tilelang.testing.requires_rocm(support_required="optional")
        @pytest.mark.parametrize("size", [4, pytest.param(5, marks=tilelang.testing.requires_ascend.marks())])
        def test_ones(size):
            assert torch.equal(tilelang.compile(ones, 0)(), torch.ones(size))
    """
    assert "1 passed, 1 skipped" in printed(run(["-m", "pytest", "test_it.py"], {"test_it.py": script}, torch=True))[-1]


def test_a_block_of_the_cpu_dialect_has_one_thread(run):
    script = """
        import numpy as np
        import tilelang
        from tilelang.cpu.language import *

        @prim_func
        def count(Total: Tensor((1,), "int32")):
            with Kernel(3, cpu_num_threads=2) as block:
                atomic_add(Total[0], block + 1)

        tilelang.compile(count, target="c")(total := np.zeros(1, "int32"))
        assert total[0] == 6, total
    """
    assert printed(run(["main.py"], {"main.py": script})) == []
