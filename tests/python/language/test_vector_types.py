"""Vector types, their packed arithmetic, and wide loads and stores by hand."""

import ml_dtypes
import numpy as np
import pytest

import tegula
import tegula.language as T

EVERYWHERE = [{"target": "cpu"}, {"target": "cuda:sm_80", "simulate": True}, {"target": "metal", "simulate": True}]


def pairs(dtype):
    pair = T.dtype(dtype).with_lanes(2)

    @T.prim_func
    def main(X: T.Tensor((3, 64), dtype), Y: T.Tensor((10, 64), dtype)):
        with T.Kernel(1, threads=32):
            peaks = T.alloc_local((1,), pair)
            for t in T.Parallel(32):
                lanes = T.Ramp(t * 2, 1, 2)
                a, b, c = X[0, lanes], X[1, lanes], pair(X[2, t * 2], X[2, t * 2 + 1])
                results = [T.add2(a, b), T.sub2(a, b), T.mul2(a, b), T.fma2(a, b, c), T.min2(a, b), T.abs2(a)]
                for row, result in enumerate(results):
                    Y[row, lanes] = result
                peaks[0] = a
                peaks[0] = T.max2(peaks[0], b)
                Y[6, t * 2 : t * 2 + 2] = peaks[0]
                total = T.alloc_var(pair, init=1)
                for k in T.serial(3):
                    total += X[k, lanes] * 2
                Y[7, lanes] = total
                total = pair(T.extract_lane(total, 1), T.extract_lane(total, 0))
                Y[8, lanes] = total
                Y[9, lanes] = T.max(-T.cast(a, "float32x2"), T.Broadcast(1.0, 2))

    return main


@pytest.mark.parametrize("options", EVERYWHERE, ids=lambda options: options["target"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_arithmetic_on_pairs(dtype, options, rng):
    a, b, c = x = rng.integers(-9, 10, (3, 64))
    found = tegula.compile(pairs(dtype), out_idx=-1, **options)(x.astype(getattr(ml_dtypes, dtype, dtype)))
    total = 1 + 2 * x.sum(0)
    expected = [a + b, a - b, a * b, a * b + c, np.minimum(a, b), abs(a), np.maximum(a, b), total]
    expected += [total.reshape(32, 2)[:, ::-1].ravel(), np.maximum(-a, 1)]
    np.testing.assert_array_equal(found.astype("float32"), expected)


def test_pairs_take_one_instruction_on_cuda():
    body = tegula.lower(pairs("bfloat16"), "cuda:sm_80").get_kernel_source().split("__global__")[-1]
    assert all(
        f"tg::pair_{name}<tg::bfloat16>" in body for name in ("add", "subtract", "multiply", "fma", "min", "max")
    )


@T.prim_func
def words(X: T.Tensor((32, 16), "float16"), Start: T.Tensor((1,), "int32"), Y: T.Tensor((5, 32, 16), "float16")):
    with T.Kernel(1, threads=32):
        t = T.get_thread_binding()
        tile = T.alloc_shared((32, 16), "float16")
        T.stg256(Y[0, t, 0], T.ldg256(X[t, :]))
        T.sts128(tile[t, 0:8], T.ldg128(X[t, 8:16], pred=t < 20))
        T.sts64(tile[t, 8], T.ldg64(X[t, Start[0]]))
        T.sts32(tile[t, 12], T.ldg32(X[t, 2]))
        T.sts32(tile[t, 14], T.reinterpret(T.float16x2(1, 2), "uint32"))
        T.stg128(Y[1, t, 0], T.lds128(tile[31 - t, 0]))
        T.stg64(Y[1, t, 8], T.lds64(tile[31 - t, 8]))
        T.stg64(Y[1, t, 12], T.uint32x2(T.lds32(tile[31 - t, 12]), T.lds32(tile[31 - t, 14])))
        T.stg32(Y[2, t, 0], T.ldg32(X[t, 0]), pred=t % 2 == 0)
        eight = T.reinterpret(T.ldg128(X[t, 0]), "float16x8")
        Y[3, t, 0:8] = T.Shuffle([eight], [7, 6, 5, 4, 3, 2, 1, 0])
        Y[3, t, T.Ramp(8, 2, 4)] = T.shfl_xor(X[t, T.Ramp(0, 1, 4)], 1)
        quads = T.view(tile, (32, 4), "float16x4")
        Y[4, t, 0:4] = quads[t, 3]


@pytest.mark.parametrize("start", [4, 3])
def test_loads_and_stores_of_several_words(compile_for, start):
    x, y = np.arange(512, dtype="float16").reshape(32, 16), np.full((5, 32, 16), -1, "float16")
    expected = y.copy()
    compile_for(words)(x, np.array([start], "int32"), y)
    tile = np.hstack([x[:, 8:] * (np.arange(32) < 20)[:, None], x[:, start : start + 4], x[:, 2:4], [[1, 2]] * 32])
    expected[0], expected[1], expected[2, ::2, :2], expected[4, :, :4] = x, tile[::-1], x[::2, :2], tile[:, 12:]
    expected[3, :, :8], expected[3, :, 8::2] = x[:, 7::-1], x[np.arange(32) ^ 1, :4]
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize(("base", "stride"), [(-4, 1), (-1, 1), (-2, 2), (1, -1)])
def test_each_negative_lane_of_an_index_counts_from_the_end(base, stride):
    @T.prim_func
    def main(X: T.Tensor((2, 16), "int32"), Y: T.Tensor((3, 16), "int32")):
        with T.Kernel(1, threads=1):
            lanes = T.Ramp(base, stride, 4)
            Y[0, 0:4] = X[0, lanes]
            Y[1, 0:4] = X[1, :][lanes]
            Y[2, lanes] = X[0, T.Ramp(0, 1, 4)]

    x, places = np.arange(1, 33, dtype="int32").reshape(2, 16), base + stride * np.arange(4)
    expected = np.zeros((3, 16), "int32")
    expected[:2, :4], expected[2, places] = x[:, places], x[0, :4]
    for settings in EVERYWHERE:
        y = np.zeros_like(expected)
        tegula.compile(main, **settings)(x, y)
        np.testing.assert_array_equal(y, expected)


def test_they_are_single_accesses_on_cuda():
    @T.prim_func
    def main(X: T.Tensor((128,), "float32x4"), Y: T.Tensor((512,), "float32"), Z: T.Tensor((1024,), "float16")):
        with T.Kernel(1, threads=128):
            t = T.get_thread_binding()
            Y[T.Ramp(t * 4, 1, 4)] = X[t] + X[127 - t]
            T.stg128(Z[t * 8], T.ldg128(Z[t * 8]) ^ 1)

    body = tegula.lower(main, "cuda:sm_80").get_kernel_source().split("__global__")[-1]
    assert body.count("tg::move<") == 5, body


def test_a_vector_keeps_the_value_that_it_had_when_it_was_written_down():
    @T.prim_func
    def main(X: T.Tensor((2,), "int32x2")):
        with T.Kernel(1, threads=1):
            X[0], X[1] = X[1], X[0]

    x = np.array([[1, 2], [3, 4]], "int32")
    tegula.compile(main, target="cpu")(x)
    assert x.tolist() == [[3, 4], [1, 2]]


@pytest.mark.parametrize(
    "mistake, words",
    [
        (lambda X: T.add2(X[0], X[1]), "T.add2 takes 2 of float16x2"),
        (lambda X: T.extract_lane(T.float32x2(1, 2), 2), "there are 2 lanes"),
        (lambda X: T.float32x4(1, 2), "2 lanes cannot become a float32x4"),
        (lambda X: T.stg128(X[0], X[0]), "stores 128 bits"),
        (lambda X: X.__setitem__(0, T.float32x2(1, 2)), "cannot hold"),
        (lambda X: T.reinterpret(T.float32x2(1, 2), "uint32"), "keeps the width"),
    ],
)
def test_mistakes(mistake, words):
    with pytest.raises(tegula.Error, match=f"test_vector_types.py.*{words}"):

        @T.prim_func
        def main(X: T.Tensor((8,))):
            with T.Kernel(1):
                mistake(X)
