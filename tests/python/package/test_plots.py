"""Pictures of layouts. What they draw is read back from the figures."""

import sys

import numpy as np
import pytest

import tegula
import tegula.language as T

pytest.importorskip("matplotlib")


def panels(*arguments, **keywords):
    """Each panel's title, colour values and labels."""
    figure = tegula.plot_layout(*arguments, save_directory=None, **keywords)
    found = []
    for axes in (axes for axes in figure.axes if axes.images):
        values = axes.images[0].get_array().filled(-1)
        labels = np.reshape([text.get_text() for text in axes.texts], values.shape) if axes.texts else None
        found.append((axes.get_title("left"), values, labels))
    return found


@T.prim_func
def row_sums(A: T.Tensor((64, 256), "float16"), Out: T.Tensor((64,), "float32")):
    with T.Kernel(1, threads=128):
        a = T.alloc_shared((64, 64), "float16")
        c = T.alloc_fragment((64, 64), "float32")
        total = T.alloc_fragment((64,), "float32")
        T.clear(c)
        for k in T.Pipelined(4, num_stages=3):
            T.copy(A[0, k * 64], a)
            T.gemm(a, a, c, transpose_B=True)
        T.reduce_sum(c, total)
        T.copy(total, Out)


def test_a_fragment_shows_its_threads_slots_and_copies():
    layout = T.Fragment((4, 6), lambda i, j: (j // 2 * 4 + i, j % 2))
    [(title, values, labels)] = panels(layout)
    i, j = np.indices((4, 6))
    np.testing.assert_array_equal(values, j // 2 * 4 + i)
    assert (title, labels[3, 5]) == ("layout [4, 6]: thread and slot; 12 threads", "t11\n1")
    assert [panels(layout.replicate(copies))[0][2][0, 2] for copies in (2, 3)] == ["t4,16\n0", "t4,16…\n0"]
    assert panels(T.Fragment((20,), lambda i: (i, 0)))[0][1].ravel().tolist() == [*range(20), *[-1] * 12]


def test_a_memory_layout_shows_offsets_banks_or_contents():
    padded = T.Layout((3, 32), lambda i, j: (i, j + i))
    i, j = np.indices((3, 32))
    np.testing.assert_array_equal(panels(padded)[0][1], i * 35 + j)
    np.testing.assert_array_equal(panels(padded, dtype="float16")[0][1], (i * 35 + j) // 2 % 32)
    assert panels(padded, view="output")[0][2][2, :4].tolist() == ["", "", "2,0", "2,1"]
    assert panels(padded, grid_shape=(6, 16), corner=(2, 1))[0][1].tolist() == [[0], [16]]


def test_inferred_layouts_are_those_that_the_ptx_isa_gives_for_wgmma():
    (a_title, banks, _), (_, threads, no_labels), (total_title, _, holders) = panels(row_sums)
    i, j = np.indices((64, 64))
    assert a_title.startswith("a (line ") and a_title.endswith("[64, 64]: banks") and no_labels is None
    np.testing.assert_array_equal(banks, (j // 8 ^ i % 8) * 4 + j % 8 // 2)
    np.testing.assert_array_equal(threads, i // 16 * 32 + i % 8 * 4 + j % 8 // 2)
    assert "4 copies" in total_title and holders[1, 9] == "t36-39\n1"


def test_the_threads_drawn_are_those_that_run():
    @T.prim_func
    def owners(Out: T.Tensor((12, 40), "int32")):
        with T.Kernel(1, threads=96):
            tile = T.alloc_fragment((12, 40), "int32")
            for i, j in T.Parallel(12, 40):
                tile[i, j] = T.get_thread_binding()
            T.copy(tile, Out)

    kernel = tegula.compile(owners, out_idx=0, target="cuda:sm_80", simulate=True)
    np.testing.assert_array_equal(panels(kernel)[0][1], kernel())


def test_an_opaque_accumulator_shows_only_its_warps():
    [(title, warps, _)] = panels(tegula.lower(row_sums, "vulkan"), buffer="c")
    assert "only the device knows" in title and np.bincount(warps.ravel()).tolist() == [1024] * 4


def test_files_are_saved_as_tilelang_names_them(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    layout = T.Layout((2, 2), lambda i, j: (j, i))
    tegula.plot_layout(layout)
    tegula.plot_layout(layout, "a/b", "$\\odd.1$", "viridis", True, "png, svg")
    assert capsys.readouterr().out.endswith("0  2\n1  3\n")
    starts = {str(path.relative_to(tmp_path)): path.read_bytes()[:4] for path in tmp_path.rglob("*.*")}
    assert starts == {"tmp/layout.pdf": b"%PDF", "a/b/$\\odd.1$.png": b"\x89PNG", "a/b/$\\odd.1$.svg": b"<?xm"}


def test_mistakes_are_named(tmp_path, monkeypatch):
    layout = T.Fragment((2, 2), lambda i, j: (j, i))
    for subject, keywords, message in [
        ([1], {}, "takes a T.Fragment"),
        (layout, {"view": "output"}, "for a T.Layout"),
        (layout, {"grid_shape": (3, 1)}, "has 3 cells, but layout has 4"),
        (layout, {"corner": 3}, r"corner must be \(rows, columns\)"),
        (layout, {"formats": "doc"}, "formats must be"),
        (layout, {"colormap": "plaid"}, "colormap must be"),
        (T.Layout((4096, 4096), lambda i, j: (j, i)), {}, "too large"),
        (row_sums, {"buffer": "A"}, "among a, c, total"),
        (tegula.lower(row_sums, "cpu"), {}, "a GPU's target"),
    ]:
        with pytest.raises(tegula.Error, match=message):
            tegula.plot_layout(subject, tmp_path, **keywords)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(tegula.UnsupportedError, match="pip install matplotlib"):
        tegula.plot_layout(layout, tmp_path)
    assert list(tmp_path.iterdir()) == []
