"""Kernels as PyTorch's operators: tegula.custom_op, and tegula.ops under autograd and torch.compile."""

import subprocess
import sys

import pytest

import tegula
import tegula.language as T
from tegula import ops

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")
rows = T.dynamic("rows")
matrix, vector = T.Tensor((rows, 8)), T.Tensor((8,))


@T.prim_func
def scale(X: matrix, Gain: vector, factor: T.float32, Y: matrix, Signs: T.Tensor((rows, 8), "bool")):
    with T.Kernel(rows) as i:
        for j in T.Parallel(8):
            Y[i, j] = T.exp(X[i, j] * Gain[j] * factor)
            Signs[i, j] = X[i, j] > 0


@T.prim_func
def scale_backward(dY: matrix, Y: matrix, factor: T.float32, Gain: vector, dX: matrix):
    with T.Kernel(rows) as i:
        for j in T.Parallel(8):
            dX[i, j] = dY[i, j] * Y[i, j] * Gain[j] * factor


@T.prim_func
def accumulate(Total: matrix, X: matrix, times: T.int32, negate: T.bool):
    with T.Kernel(rows) as i:
        for j in T.Parallel(8):
            Total[i, j] += X[i, j] * T.if_then_else(negate, -times, times)


@T.prim_func
def differences(
    Offsets: T.Tensor((rows + 1,)),
    Lengths: T.Tensor((rows,)),
    Halves: T.Tensor((T.min((rows + 1) // 2, 5),)),
    Calls: T.Tensor((1,)),
):
    with T.Kernel(1):
        for i in T.Parallel(rows):
            Lengths[i] = Offsets[i + 1] - Offsets[i]
            Halves[i] = Offsets[2 * i]
        for i in T.Parallel(1):
            Calls[i] += 1


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


def compiled(function, device):
    """On the host, inductor would spend most of the tests' time in the C++ compiler."""
    torch.compiler.reset()
    return torch.compile(
        function, fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager"
    )


@pytest.fixture(scope="module")
def scaled(device):
    forward = tegula.compile(scale, out_idx=[-2, -1], target=device)
    return tegula.custom_op(f"{device}::scale", forward, tegula.compile(scale_backward, out_idx=-1, target=device))


def test_an_operator_with_a_backward_kernel_passes_opcheck(scaled, device):
    x, gain = torch.randn(5, 8, device=device, requires_grad=True), torch.randn(8, device=device)
    assert set(torch.library.opcheck(scaled, (x, gain, 0.5)).values()) == {"SUCCESS"}


def test_gradients_are_right_eagerly_and_compiled_for_any_number_of_rows(scaled, device):
    def loss(x, gain, operator=scaled):
        y, signs = operator(x.T, gain, 0.5)  # Neither this argument nor the gradient of a sum is dense.
        return y.sum() + (x.T * signs).sum()

    gain = torch.randn(8, device=device)
    for function in (loss, compiled(loss, device)):
        for count in (5, 12):
            x = torch.randn(8, count, device=device, requires_grad=True)
            found, expected = function(x, gain), loss(x, gain, lambda x, gain, f: ((x * gain * f).exp(), x > 0))
            torch.testing.assert_close(found, expected)
            torch.testing.assert_close(torch.autograd.grad(found, x), torch.autograd.grad(expected, x))


def test_a_gradient_that_the_kernel_does_not_give_is_an_error(scaled, device):
    y, _ = scaled(torch.ones(2, 8, device=device), torch.ones(8, device=device, requires_grad=True), 1.0)
    with pytest.raises(tegula.Error, match="`Gain` requires a gradient, but the backward kernel gives no `dGain`"):
        y.sum().backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_forward_mode_derivative_is_an_error_and_not_zero(scaled, device):
    x, gain = torch.ones(2, 8, device=device), torch.ones(8, device=device)
    with pytest.raises(tegula.UnsupportedError, match="forward-mode"):
        torch.func.jvp(lambda x: scaled(x, gain, 1.0)[0], (x,), (x,))


def test_an_operator_writes_in_place(device):
    operator = tegula.custom_op(f"{device}::accumulate", tegula.compile(accumulate, target=device))
    x = torch.randn(6, 8, device=device)
    torch.library.opcheck(operator, (torch.zeros_like(x), x, 3, True))

    def twice(total, x):
        operator(total[:, :8], x, x.shape[0], negate=False)
        before = 2 * total
        operator(total[:, 8:], x, 2, True)
        return before

    total = torch.zeros(6, 16, device=device)
    torch.testing.assert_close(compiled(twice, device)(total, x), torch.cat([12 * x, 0 * x], 1))
    torch.testing.assert_close(total, torch.cat([6 * x, -2 * x], 1))


def test_fake_outputs_follow_the_programs_formulas(device):
    operator = tegula.custom_op(f"{device}::differences", tegula.compile(differences, [2, 1], target=device))
    calls = torch.zeros(1, device=device)
    torch.library.opcheck(operator, (torch.randn(8, device=device), calls))
    with torch._subclasses.FakeTensorMode():
        for size, shapes in [(8, [(4,), (7,)]), (40, [(5,), (39,)])]:
            results = operator(torch.empty(size, device=device), torch.empty(1, device=device))
            assert [result.shape for result in results] == shapes


def test_mistakes_in_registering_are_named():
    forward, in_place = tegula.compile(scale, [-2, -1], target="cpu"), tegula.compile(accumulate, target="cpu")
    for arguments, message in [
        (("no namespace", forward), "namespace::name"),
        (("bad::one", scale), "takes compiled kernels"),
        (("bad::one", in_place, forward), "writes `Total` in place"),
        (("bad::one", forward, forward), "must allocate some of dX, dGain"),
    ]:
        with pytest.raises(tegula.Error, match=message):
            tegula.custom_op(*arguments)


class Reference:
    matmul = torch.matmul

    def softmax(x):
        return x.softmax(-1)

    def rms_norm(x, weight):
        return torch.nn.functional.rms_norm(x, weight.shape, weight, 1e-6)

    def attention(q, k, v, causal):
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        visible = q.new_ones(q.shape[2], k.shape[2]).tril(k.shape[2] - q.shape[2]).bool()
        return (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(~visible, -torch.inf).softmax(-1) @ v


def layer(x, gain, weight, library=ops):
    """Attends from the last tokens, with two query heads for one key head."""
    heads = library.matmul(library.rms_norm(x, gain), weight.T).unflatten(-1, (4, 16)).transpose(1, 2)
    return library.softmax(library.attention(heads[:, :2, 3:], heads[:, 2:3], heads[:, 3:], causal=True))


def test_the_operations_have_gradients_eagerly_and_compiled(device):
    torch.manual_seed(0)
    tolerance = 2e-2 if device == "cuda" else 1e-5
    for function in (layer, compiled(layer, device)):
        for length in (9, 14):
            x, gain, weight = (torch.randn(shape, device=device) for shape in [(2, length, 24), (24,), (64, 24)])
            inputs = [tensor.requires_grad_() for tensor in (x, gain, weight / 5)]
            found, expected = function(*inputs), layer(*inputs, Reference)
            seed = torch.randn_like(expected)
            results = [[y, *torch.autograd.grad(y, inputs, seed)] for y in (found, expected)]
            torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("left, right", [[(4,), (4,)], [(4,), (4, 4, 4)], [(2, 1, 4, 4), (3, 4, 4)]])
def test_matmuls_gradients_undo_broadcasting(left, right):
    a, b = (torch.randn(shape, requires_grad=True) for shape in (left, right))
    found, expected = ([y, *torch.autograd.grad(y.square().sum(), [a, b])] for y in (ops.matmul(a, b), a @ b))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:.*torch.jit.script")
def test_pytorchs_other_modes_work_or_are_refused():
    a, b = torch.randn(3, 4), torch.randn(4, 4)
    assert ops.matmul(a.to("meta"), b.to("meta")).shape == (3, 4)
    torch.testing.assert_close(torch.vmap(lambda row: ops.matmul(row, b))(a), a @ b)
    with pytest.raises(tegula.UnsupportedError, match="forward-mode"):
        torch.func.jvp(lambda x: x + ops.matmul(x, b), (a,), (a,))
    with torch.autograd.forward_ad.dual_level():
        torch.testing.assert_close(ops.matmul(a, b), a @ b)
        with pytest.raises(tegula.UnsupportedError, match="forward-mode"):
            ops.matmul(torch.autograd.forward_ad.make_dual(a, a), b)


def test_a_repeated_call_finds_its_own_tensors_elements():
    for start in (0, 8, 1):
        a, b = torch.randn(2, 40)[:, start : start + 32].unflatten(1, (2, 4, 4))
        for left, right in [(a, b), (a, b.mT), (a, b[0].T), (a[:, ::2], b[0]), (a, b[:1])]:
            torch.testing.assert_close(ops.matmul(left, right), left @ right)


def test_the_first_use_of_an_operation_may_be_under_torch_compile():
    code = (
        "import tegula, torch; x = torch.randn(3, 16);"
        "f = torch.compile(lambda x: tegula.ops.softmax(x), fullgraph=True, backend='eager');"
        "torch.testing.assert_close(f(x), x.softmax(-1))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@needs_gpu
def test_a_graph_replays_the_operations():
    x, gain, weight = (torch.randn(shape, device="cuda").half() / 3 for shape in [(2, 4, 24), (24,), (64, 24)])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = layer(x, gain, weight)  # One query, so attention has workspaces.
    for _ in range(3):
        x.normal_()
        graph.replay()
        torch.testing.assert_close(found, layer(x, gain, weight, Reference), rtol=1e-2, atol=1e-3)


def test_a_result_can_be_changed_in_place_and_is_cast_as_pytorchs_own(device):
    x, weight = torch.randn(2, 4, 16, device=device, requires_grad=True), torch.randn(16, 16, device=device)
    gradients = []
    for product in (ops.matmul, ops.matmul, torch.matmul):
        y = product(x, weight)
        y += 1
        gradients += torch.autograd.grad(y.relu_().square().sum(), x)
    torch.testing.assert_close(gradients[:2], gradients[2:] * 2, rtol=1e-4, atol=1e-4)
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(ops.matmul(x.bfloat16(), weight), x @ weight)
        torch.testing.assert_close(ops.softmax(x.bfloat16()), x.bfloat16().softmax(-1))


def test_make_fx_records_an_operation(device):
    from torch.fx.experimental.proxy_tensor import make_fx

    x = torch.randn(4, 16, device=device)
    torch.testing.assert_close(make_fx(lambda x: ops.softmax(x))(torch.ones_like(x))(x), x.softmax(-1))


def test_tf32_is_used_only_when_pytorch_allows_it(monkeypatch):
    monkeypatch.setenv("TEGULA_SIMULATE", "1")
    a, results = 1 + torch.rand(16, 16), []
    for precision in ("high", "highest"):
        torch.set_float32_matmul_precision(precision)
        results.append(ops.matmul(a, torch.eye(16), target="cuda:sm_80"))
    assert [torch.equal(result, a) for result in results] == [False, True]
