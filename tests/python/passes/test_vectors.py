"""Vector accesses move a thread's loads up and its stores down, which must change nothing."""

import re

import numpy as np
import pytest

import tegula
import tegula.language as T


def test_an_element_read_only_by_a_lazy_operand_keeps_its_value(compile_for, rng):
    Tile = T.Tensor((16, 64), "int32")

    @T.prim_func
    def main(X: Tile, Rows: T.Tensor((16,), "int32"), Y: Tile):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((16, 64), "int32")
            T.copy(X, tile)
            for i, j in T.Parallel(16, 64):
                tile[i, j] = T.if_then_else(j <= i, tile[i, j], -1)
            T.copy(tile, Y)
            for i, j in T.Parallel(16, 64):
                X[Rows[i], j] = T.if_then_else(j % 3 == 0, X[Rows[i], j], 7)

    x = rng.integers(10, 99, (16, 64), "int32")
    row, column = np.indices(x.shape)
    masked, patched = np.where(column <= row, x, -1), np.where(column % 3 == 0, x, 7)
    np.testing.assert_array_equal(compile_for(main, out_idx=2)(x, rng.permutation(16).astype("int32")), masked)
    np.testing.assert_array_equal(x, patched)


def test_a_vector_store_whose_index_is_itself_loaded_as_a_vector(compile_for, rng):
    @T.prim_func
    def main(X: T.Tensor((512,), "float16"), Places: T.Tensor((128,), "int32"), Y: T.Tensor((128, 4), "float16")):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(512, coalesced_width=8):
                Y[Places[i // 4], i % 4] = X[i]

    x, places = rng.integers(1, 99, 512).astype("float16"), rng.permutation(128).astype("int32")
    np.testing.assert_array_equal(compile_for(main, out_idx=2)(x, places)[places].ravel(), x)


@pytest.mark.parametrize("target", ["cuda:sm_80", "cuda:sm_90a"])
def test_a_pointer_is_not_read_where_the_program_does_not_read_it(target):
    @T.prim_func
    def main(address: T.ptr, has_bias: T.int32, Y: T.Tensor((256,), "float32")):
        with T.Kernel(1, threads=64):
            Bias = T.make_tensor(address, (256,), "float32")
            for i in T.Parallel(256):
                Y[i] = T.if_then_else(has_bias != 0, Bias[i], 1.0)

    np.testing.assert_array_equal(tegula.compile(main, out_idx=2, target=target, simulate=True)(0, 0), 1)


def test_no_store_is_put_off_past_a_release():
    Line = T.Tensor((256,), "int32")

    @T.prim_func
    def main(X: Line, Y: Line, Ready: Line):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(256):
                Y[i] = X[i]
                T.atomic_store(Ready[i], 1, memory_order="release")

    source = tegula.lower(main, "cuda:sm_80").kernel_source
    tensors = re.findall(r"\b(Y|Ready)\b", source)
    assert tensors[-2:] == ["Y", "Ready"]
