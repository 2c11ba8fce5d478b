"""tegula.ops on NumPy's arrays. test_torch_operators.py has PyTorch's, and their gradients."""

import ml_dtypes
import numpy as np
import pytest

import tegula
from tegula import _core, ops
from tegula.ops import _attention_kernels, _attention_tiles, _kernels, _tiles
from tegula.ops.programs.attention import attention

BFLOAT16 = ml_dtypes.bfloat16
HOPPER = _tiles.Device("wgmma", known_processors=132, shared_bytes=227 << 10, max_threads=1024)


def integers(rng, *shape, dtype="float16"):
    return rng.integers(-1, 2, shape).astype(dtype)


def check_product(a, b, **keywords):
    found, expected = ops.matmul(a, b, **keywords), a.astype("float32") @ b.astype("float32")
    assert found.dtype == a.dtype
    np.testing.assert_array_equal(found.astype("float32"), expected, strict=True)


def softmax(x):
    with np.errstate(invalid="ignore"):
        powers = np.exp(x.astype("float64") - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def check_attention(rng, batch, heads, kv_heads, length, kv_length, dim, causal, scale=None, **keywords):
    """The queries are laid out as a projection leaves them, and the keys are the start of a longer cache."""
    q = rng.standard_normal((batch, length, heads, dim)).astype("float16").swapaxes(1, 2)
    cache = np.full((2, batch, kv_heads, kv_length + 8, dim), np.nan, "float16")
    k, v = cache[..., :kv_length, :]
    k[:], v[:] = rng.standard_normal((2, *k.shape))
    keys, values = (x.repeat(heads // kv_heads, axis=1).astype("float64") for x in (k, v))
    scores = q @ keys.swapaxes(2, 3) * (scale or dim**-0.5)
    visible = np.tri(length, kv_length, kv_length - length, bool) | (not causal)
    found = ops.attention(q, k, v, causal=causal, scale=scale, **keywords)
    np.testing.assert_allclose(found, softmax(np.where(visible, scores, -np.inf)) @ values, rtol=3e-3, atol=3e-3)


def test_matmul_takes_ragged_transposed_and_batched_operands(everywhere, rng):
    check_product(integers(rng, 2, 35, 72), integers(rng, 72, 40))
    a, b = (integers(rng, 3, *shape, dtype=BFLOAT16).swapaxes(1, 2) for shape in [(72, 24), (40, 72)])
    check_product(a, b)


@pytest.mark.parametrize(
    "left, right",
    [
        [(5,), (5, 3)],
        [(0, 5), (5, 3)],
        [(2, 2, 5), (5,)],
        [(5,), (5,)],
        [(5,), (2, 5, 3)],
        [(4, 1, 2, 5), (3, 5, 3)],
        [(2, 0), (0, 3)],
    ],
)
def test_matmul_follows_numpys_rules_for_shapes(left, right, rng):
    check_product(integers(rng, *left), integers(rng, *right))


def test_matmul_copies_what_it_cannot_read_in_place(rng):
    check_product(integers(rng, 4, 10)[::-1, ::2], np.broadcast_to(integers(rng, 3), (5, 3)))
    unaligned = np.frombuffer(b"x" + integers(rng, 5, 3).tobytes(), "float16", offset=1).reshape(5, 3)
    check_product(integers(rng, 4, 5), unaligned)


def test_new_lengths_need_no_compile(rng, cache_folder):
    def run(rows):
        check_product(integers(rng, rows, 16), integers(rng, 16, 8), target="cpu")
        check_attention(rng, rows - 1, 2, 1, rows, 3 * rows, 8, causal=True, target="cpu")

    run(2)
    compiled = sorted(cache_folder.rglob("*"))
    run(3)
    assert compiled == sorted(cache_folder.rglob("*")) != []


def test_float32_products_keep_every_bit(everywhere, rng):
    a = 1 + rng.random((40, 32), "float32")
    np.testing.assert_array_equal(ops.matmul(a, np.eye(32, dtype="float32")), a)
    found = ops.attention(a[None, None, :2], a[None, None, :1], a[None, None, 1:2])
    np.testing.assert_allclose(found[0, 0], a[[1, 1]], rtol=1e-6)


def test_a_growing_cache_soon_needs_no_compile(rng, monkeypatch):
    compiled = []
    monkeypatch.setattr(
        _kernels, "compile", lambda *given, **more: compiled.append(1) or tegula.compile(*given, **more)
    )
    for length in range(1100, 1112):
        if length == 1105:
            compiled.clear()
        keys, x = integers(rng, length, 8), rng.standard_normal((2, length), "float32")
        check_product(integers(rng, 1, 8), keys.T)
        check_product(integers(rng, 1, length), keys)
        np.testing.assert_allclose(ops.softmax(x), softmax(x), rtol=1e-4)
        np.testing.assert_allclose(ops.rms_norm(x, x[0], 0), x * x[0] / np.sqrt((x * x).mean(1))[:, None], rtol=1e-4)
    assert not compiled


def test_a_width_that_is_read_at_the_call_may_need_several_pieces(compile_for, rng):
    program = _kernels._softmax_program("float32", 0, _tiles.Rows(2, 64, 32))
    kernel = compile_for(program)
    for width in (61, 150):
        x = rng.standard_normal((3, width), "float32")
        np.testing.assert_allclose(kernel(x), softmax(x), rtol=1e-4)


def test_attention_picks_the_best_key_when_scores_are_huge(everywhere, rng):
    q, k, v = rng.standard_normal((3, 1, 1, 32, 32)).astype(BFLOAT16)
    best = v[0, 0][(q[0, 0].astype("float32") @ k[0, 0].astype("float32").T).argmax(1)]
    for size in (2**10, 2**14, 2**17, 2**40):
        found = ops.attention((q * size).astype(BFLOAT16), (k * size).astype(BFLOAT16), v)[0, 0]
        np.testing.assert_allclose(found.astype("float32"), best.astype("float32"), rtol=2**-7)


def test_attention_takes_grouped_heads_and_more_keys_than_queries(everywhere, rng):
    check_attention(rng, 2, 4, 2, 70, 150, 40, causal=True)


def test_one_query_is_decoded_in_parts(everywhere, rng):
    for kv_length in (1, 300):
        check_attention(rng, 2, 6, 2, 1, kv_length, 32, causal=True, scale=0.3)


def test_attention_without_a_mask_takes_more_queries_than_keys(rng):
    check_attention(rng, 1, 2, 2, 140, 9, 24, causal=False, scale=0.5)


@pytest.mark.parametrize("width", [101, 33_000], ids=["several rows a block", "rows in pieces"])
def test_rows_are_normalised(everywhere, width, rng):
    x, weight = 4 * rng.standard_normal((3, 1, width)).astype("float16"), rng.standard_normal(width, "float32")
    expected = x / np.sqrt(np.mean(x.astype("float64") ** 2, -1, keepdims=True) + 0.5) * weight
    np.testing.assert_allclose(ops.rms_norm(x, weight, 0.5), expected, rtol=1e-3, atol=1e-6)

    x = x.astype("float32") - 1000
    x[1, :, : width * 3 // 4] = x[2] = -np.inf
    np.testing.assert_allclose(ops.softmax(x), softmax(x), rtol=1e-4, atol=1e-12)


@pytest.mark.parametrize("target", ["metal", "metal4", "vulkan"])
def test_other_targets_tiles_give_right_results(target, rng, monkeypatch):
    monkeypatch.setenv("TEGULA_SIMULATE", str(int(target != "vulkan")))
    try:
        _core.device_name(target, True, None)
    except tegula.UnsupportedError as error:
        pytest.skip(str(error))
    check_product(integers(rng, 35, 72), integers(rng, 40, 72).T, target=target)
    for length in (40, 1):
        check_attention(rng, 1, 2, 1, length, 50, 64, causal=True, target=target)


@pytest.mark.parametrize("target", ["cuda:sm_80", "cuda:sm_86", "cuda:sm_90a", "metal", "metal4", "vulkan"])
@pytest.mark.parametrize("dtype, dim", [("float16", 80), ("float16", 256), ("float32", 128)])
def test_the_largest_tiles_fit_their_target(target, dtype, dim):
    vulkan = ("cooperative_matrix.khr" if dtype == "float16" else "fma", 0, 48 << 10, 1024)  # What `lower` assumes.
    device = _tiles.Device(*(vulkan if target == "vulkan" else _core.device_facts(target, True, None, dtype)))
    for program in [
        _kernels._matmul_program(dtype, (1, 0, 4096, 4096), None, _tiles.gemm(device, dtype, 1, 4096, 4096), True),
        _attention_kernels._attention_program(
            dtype, (8, 2, dim), True, None, _attention_tiles.attention(device, dtype, 64, 4096, dim, True)
        ),
        _attention_kernels._decode_program(dtype, (8, 2, dim), None, _attention_tiles.decode(device, dtype, dim)),
    ]:
        report = tegula.lower(program, target).report
        assert report.shared_bytes <= device.shared_bytes
        assert dtype == "float32" or all(gemm.choice != "fma" for gemm in report.gemms)


def test_hopper_keeps_its_schedule_with_run_time_lengths_and_strides():
    tile = _attention_tiles.attention(HOPPER, "bfloat16", 64, 4096, 128, causal=True)
    program = _attention_kernels._attention_program("bfloat16", (16, 4, 128), True, None, tile)
    fixed = attention(4, 16, 4, 4096, 128, causal=True)
    found, expected = ([e.choice for e in tegula.lower(one, "cuda:sm_90a").report.schedule] for one in (program, fixed))
    assert found == expected
    assert "issued one iteration late" in found


def test_the_tile_fills_the_last_wave():
    for M in range(600, 5000, 311):
        tile = _tiles.gemm(HOPPER, "float16", 1, M, 6144)
        waves = tegula.cdiv(tile.blocks(1, M, 6144), HOPPER.processors)
        assert M * 6144 > 0.8 * waves * HOPPER.processors * tile.block_M * tile.block_N


def test_device_arrays_stay_on_their_device(rng):
    a, b = integers(rng, 2, 2, 5), integers(rng, 5, 3)
    found = ops.matmul(tegula.to_device(a), tegula.to_device(b))
    np.testing.assert_array_equal(found.numpy(), a @ b, strict=True)


def ones(*shape, dtype="float16"):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: ops.matmul(ones(2, 3), ones(4, 2)), r"as many columns in `a` as rows in `b`.*\(2, 3\), \(4, 2\)"),
        (lambda: ops.matmul(ones(2, 1, 1), ones(3, 1, 1)), "batch axes that broadcast"),
        (lambda: ops.matmul(ones(2), ones(2, dtype="float32")), "`a` is float16, `b` is float32"),
        (lambda: ops.softmax(ones(2, dtype="float64")), "`x` is float64"),
        (lambda: ops.softmax([1.0]), "`x` must be an array, but got list"),
        (lambda: ops.softmax(ones(2, 0)), "a last axis that is not empty"),
        (lambda: ops.softmax(ones(2), target="tpu"), "unknown target `tpu`"),
        (lambda: ops.softmax(ones(2), target=["cpu"]), "target must be a string"),
        (lambda: ops.rms_norm(ones(2), ones(2), None), "`eps` must be a number"),
        (lambda: ops.rms_norm(ones(2, 3), ones(2)), "one weight for each element"),
        (lambda: ops.attention(ones(1, 3, 4, 8), *ones(2, 1, 2, 4, 8)), "equal groups"),
        (lambda: ops.attention(ones(1, 2, 4, 8), *ones(2, 1, 2, 0, 8)), "some keys"),
        (lambda: ops.attention(ones(1, 2, 4, 8), *ones(2, 1, 2, 3, 8), causal=True), "as many keys as queries"),
        (lambda: ops.attention(*ones(3, 1, 2, 4, 8), scale=-1), "`scale` must be a positive number"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(tegula.Error, match=message):
        call()
