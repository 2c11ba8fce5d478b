"""Elements of four bits: with strides, in shared memory, and written two at a time."""

import numpy as np
import pytest

import tegula
import tegula.language as T

VALUES = {
    "int4": np.array([*range(8), *range(-8, 0)], "float32"),
    "uint4": np.arange(16, dtype="float32"),
    "float4_e2m1fn": np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], "float32"),
}


def codes(packed):
    return np.stack([packed & 15, packed >> 4], axis=-1).reshape(*packed.shape[:-1], -1)


@pytest.mark.parametrize("dtype", VALUES)
def test_strided_rows_are_read_and_written(compile_for, dtype, rng):
    pitch = T.dynamic("pitch")

    @T.prim_func
    def main(
        X: T.StridedTensor((6, 20), (pitch, 1), dtype),
        Wide: T.Tensor((6, 20)),
        Y: T.StridedTensor((3, 6, 20), (156, 26, 1), dtype),
    ):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((8, 32), dtype)
            turned = T.alloc_shared((20, 7), dtype)
            T.copy(X[0, 0], tile)
            for i, j in T.Parallel(6, 20):
                Wide[i, j] = tile[i, j]
                turned[j, i] = X[i, j]
            T.copy(tile, Y[0, 0, 0])
            for i, j in T.Parallel(6, 20):
                Y[1, i, j] = Wide[i, j]
            for j, i in T.Parallel(19, 6):
                Y[2, i, j] = turned[j, i]

    x = rng.integers(0, 256, (6, 15), "uint8")[:, :10]
    y, wide = np.full((3, 6, 13), 0x55, "uint8"), np.zeros((6, 20), "float32")
    compile_for(main)(x, wide, y[..., :10])
    np.testing.assert_array_equal(wide, VALUES[dtype][codes(x)])
    expected = np.full((3, 6, 26), 5)
    expected[:, :, :20] = codes(x)
    expected[2, :, 19] = 5
    np.testing.assert_array_equal(codes(y), expected)


@pytest.mark.parametrize("dtype", VALUES)
def test_a_shared_tile_takes_half_a_byte_for_each_element_and_moves_as_bytes(dtype):
    @T.prim_func
    def main(X: T.Tensor((T.dynamic("m"), 256), dtype), Wide: T.Tensor((64, 256)), Y: T.Tensor((2, 64, 256), dtype)):
        with T.Kernel(1):
            tile = T.alloc_shared((64, 256), dtype)
            T.copy(X[0, 0], tile)
            T.copy(tile, Y[0, :, :])
            T.copy(Wide, Y[1, :, :])

    lowered = tegula.lower(main, "cuda:sm_80")
    assert lowered.report.launches[0].shared_bytes == 64 * 256 // 2
    assert "X -> tile" in [entry.subject for entry in lowered.report.copies]
    assert "tg::atomic" not in lowered.get_kernel_source().split("__global__")[-1]


def test_rows_that_split_a_byte_are_refused():
    with pytest.raises(tegula.Error, match=r"`X` of shape .* whole, consecutive bytes"):

        @T.prim_func
        def main(X: T.StridedTensor((4, 8), (9, 1), "int4")):
            pass


def test_a_store_that_all_threads_agree_on_happens_once(compile_for):
    @T.prim_func
    def main(X: T.Tensor((8,), "int4")):
        with T.Kernel(1, threads=64):
            X[1] += 3
            X[2] = X[1] - 4

    x = np.zeros(4, "uint8")
    compile_for(main)(x)
    assert codes(x).tolist() == [0, 3, 15, 0, 0, 0, 0, 0]
