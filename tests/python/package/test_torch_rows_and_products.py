"""The operations on rows and the special products of tegula.ops, with their gradients, against float64."""

from functools import partial

import pytest

import tegula
from support.operations import check, normal, on, torch
from tegula import ops

F = torch.nn.functional


def rms_norm(x, weight):
    return F.rms_norm(x, weight.shape, weight, 1e-6)


@on("sm_90a")
def test_the_norm_adds_a_residual_and_has_gradients(everywhere):
    inputs = normal(3, 50, 200), normal(200, dtype=torch.float32), normal(1, 3, 50, 200)[0]
    check(lambda x, w, r: ops.rms_norm(x, w, residual=r), lambda x, w, r: (rms_norm(x + r, w), x + r), inputs)


@pytest.mark.parametrize("width", [37, 33_000], ids=["several rows a block", "rows in pieces"])
@on("cpu")
def test_operations_on_rows_have_gradients(everywhere, width):
    x, labels = normal(3, width, dtype=torch.float32) * 3, torch.tensor([width - 1, -100, 2])
    check(ops.rms_norm, rms_norm, (x, normal(width, dtype=torch.float32)))
    check(ops.softmax, lambda x: x.softmax(-1), (x,))
    x[0, : width - 3] = -torch.inf
    check(partial(ops.cross_entropy, labels=labels), partial(F.cross_entropy, target=labels), (x - 1000,))


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_cross_entropy_reduces_and_ignores_as_pytorch_does(reduction):
    labels, options = torch.arange(2100).view(2, 1050).int() % 5, {"ignore_index": 3, "reduction": reduction}
    check(
        lambda x: ops.cross_entropy(x, labels, **options),
        lambda x: F.cross_entropy(x.mT, labels.long(), **options),
        (normal(2, 1050, 5, dtype=torch.bfloat16),),
    )


def test_the_norm_and_the_softmax_have_second_derivatives():
    def first(norm, softmax, x, weight):
        return torch.autograd.grad(softmax(norm(x, weight)).square().sum(), (x, weight), create_graph=True)

    inputs = normal(3, 37, dtype=torch.float32), normal(37, dtype=torch.float32)
    check(partial(first, ops.rms_norm, ops.softmax), partial(first, rms_norm, lambda x: x.softmax(-1)), inputs)


def test_no_gradient_runs_an_operator_of_pytorchs_that_computes():
    from torch.utils._python_dispatch import TorchDispatchMode

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            seen.add(operator.name().split(".")[0])
            return operator(*arguments, **(keywords or {}))

    seen, x, weight = set(), normal(1, 2, 3, 37, dtype=torch.float32), normal(37, dtype=torch.float32)
    y = ops.softmax(ops.rms_norm(x.requires_grad_(), weight))
    loss = ops.cross_entropy(ops.attention(y, x, x), torch.ones(1, 2, 3).long())
    with Recorder():
        loss.backward()
    kernels = {f"tegula::{name}_backward" for name in ("rms_norm", "softmax", "attention", "cross_entropy")}
    assert seen - {"aten::ones_like", "aten::add", "aten::detach"} == kernels


def grouped(a, b, ends):
    starts = [0, *ends]
    parts = [a[first:end] @ matrix for first, end, matrix in zip(starts, ends, b, strict=False)]
    return torch.cat([*parts, a.new_zeros(len(a) - ends[-1], b.shape[2])])


@on("cpu")
def test_groups_of_any_size_meet_their_own_matrices(everywhere):
    ends = [70, 70, 75, 220]
    ours, theirs = partial(ops.grouped_matmul, ends=torch.tensor(ends).int()), partial(grouped, ends=ends)
    check(ours, theirs, (normal(230, 72), normal(4, 40, 72).mT))


@pytest.mark.parametrize("by_columns", [False, True])
@on("sm_90a")
def test_each_block_of_a_float8_product_has_its_scale(everywhere, by_columns):
    a, b = normal(70, 272, dtype=torch.float8_e4m3fn), normal(200, 272, dtype=torch.float8_e4m3fn).T
    a_scales, b_scales = normal(3, 70, dtype=torch.float32).T, normal(3, 2, dtype=torch.float32)
    found = ops.scaled_matmul(
        a, b, a_scales if by_columns else a_scales.contiguous(), b_scales, out_dtype=torch.float32
    )
    left = a.double() * a_scales.repeat_interleave(128, 1)[:, :272]
    right = b.double() * b_scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:272, :200]
    torch.testing.assert_close(found.double(), left @ right, rtol=0, atol=0.1)  # Hopper sums float8 in fewer bits.


@pytest.mark.parametrize("rows, group, dtype", [(3, 128, torch.bfloat16), (40, 32, torch.float16)])
@on("sm_90a")
def test_four_bit_weights_are_unpacked_exactly(everywhere, rows, group, dtype):
    def integers(limit, *shape):
        return torch.randint(limit, shape, generator=torch.Generator().manual_seed(limit))

    a, levels = integers(3, 1, rows, 384).to(dtype) - 1, integers(16, 72, 384)
    scales, zeros = 2.0 ** integers(2, 384 // group, 72).to(dtype), integers(15, 384 // group, 72).to(dtype)
    zeros = zeros if group == 32 else None
    weights = (levels.T - (8 if zeros is None else zeros.repeat_interleave(group, 0))) * scales.repeat_interleave(
        group, 0
    )
    packed = ops.pack_int4(levels)
    assert (ops.pack_int4(levels.numpy().astype("uint8")) == packed.numpy()).all()
    assert torch.equal(ops.int4_matmul(a, packed, scales, zeros), (a.double() @ weights.double()).to(dtype))


def test_a_repeated_call_takes_the_shortcut(monkeypatch):
    x, weight = normal(2, 2, 3, 37, dtype=torch.float32), normal(37, dtype=torch.float32)
    ops.rms_norm(x[0], weight)
    monkeypatch.setattr(ops._kernels, "rms_norm", None)
    torch.testing.assert_close(ops.rms_norm(x[1], weight), rms_norm(x[1], weight))


X, F8, LABELS = torch.ones(2, 128), torch.ones(2, 128).to(torch.float8_e4m3fn), torch.tensor([1, 2])


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: ops.rms_norm(X, X[0], residual=X[0]), "a residual of the shape of `x`"),
        (lambda: ops.cross_entropy(X, X), "takes int32 or int64, but `labels` is float32"),
        (lambda: ops.cross_entropy(X, LABELS[:1]), "one label for each row"),
        (lambda: ops.cross_entropy(X, LABELS * 64), "a label is no class"),
        (lambda: ops.cross_entropy(X, LABELS, reduction="max"), "`reduction` must be"),
        (lambda: ops.scaled_matmul(X, X.T, X, X), "float8_e4m3fn or float8_e5m2, but `a` is float32"),
        (lambda: ops.scaled_matmul(F8, F8.T, X, X), r"scales of shapes \(2, 1\) and \(1, 1\)"),
        (lambda: ops.scaled_matmul(F8, F8.T, X, X, out_dtype=torch.int8), "`out_dtype` must be"),
        (lambda: ops.grouped_matmul(X, X.T[None], LABELS), r"\(groups, K, N\) and \(groups,\)"),
        (lambda: ops.grouped_matmul(X, X[:, :, None], LABELS.flip(0)), "ends must rise"),
        (lambda: ops.pack_int4(X.int() * 16), "levels from 0 to 15"),
        (lambda: ops.pack_int4(X.int()[:, :64]), "a multiple of 128"),
        (lambda: ops.int4_matmul(X, X.int(), X), "the result of pack_int4"),
        (lambda: ops.int4_matmul(X, ops.pack_int4(X.int()), X), "a group of 32, 64, 128 or 256"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(tegula.Error, match=message):
        call()
