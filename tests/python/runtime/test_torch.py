"""PyTorch tensors as arguments."""

import weakref
from types import SimpleNamespace

import pytest

import tegula
import tegula.language as T
from tegula.compat._testing import _tensor_supply

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")


def add_program(dtype="float32"):
    n = T.dynamic("n")

    @T.prim_func
    def add(A: T.Tensor((n,), dtype), B: T.Tensor((n,), "float32"), C: T.Tensor((n,), dtype)):
        with T.Kernel(T.ceildiv(n, 256)) as block:
            for i in T.Parallel(256):
                C[block * 256 + i] = T.float32(A[block * 256 + i]) + B[block * 256 + i]

    return add


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def add(device):
    return tegula.compile(add_program(), out_idx=-1, target=device)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "int16", "bool"])
def test_outputs_are_tensors_on_the_inputs_device(device, name):
    dtype = getattr(torch, name)
    a, b = (torch.arange(300, device=device) % 5).to(dtype), torch.ones(300, device=device)
    c = tegula.compile(add_program(name), out_idx=-1, target=device)(a, b)
    assert (type(c), c.dtype, c.device) == (torch.Tensor, dtype, a.device)
    assert torch.equal(c.float(), (a.float() + b).to(dtype).float())


def test_parameters_offset_views_and_empty_tensors_work(add, device):
    a = torch.nn.Parameter(torch.randn(301, device=device))
    assert torch.equal(add(a, a * 2), a + a * 2)
    assert torch.equal(add(a[1:], a[:-1]), a[1:] + a[:-1])
    assert add(a[:0], a[:0]).shape == (0,)


def test_a_tensor_type_without_the_exchange_api_works(add, device):
    class Plain(torch.Tensor):
        __dlpack_c_exchange_api__ = None

    a = torch.randn(301, device=device, requires_grad=True)
    assert torch.equal(add(a.as_subclass(Plain)[1:], a[1:]), 2 * a[1:])


def test_tensors_whose_memory_is_not_their_value_are_refused(add, device):
    good = torch.ones(1, device=device)
    negated = torch.ones(1, dtype=torch.complex64, device=device).conj().imag
    for bad in (good.to_sparse(), good.to("meta"), negated, good.double()):
        with pytest.raises(tegula.Error, match="parameter `B`"):
            add(good, bad)


@pytest.fixture(scope="module")
def add_into(device):
    return tegula.compile(add_program(), target=device)


def test_a_backward_pass_through_a_kernel_raises(add, add_into, device):
    x, buffer = torch.ones(8, device=device, requires_grad=True), torch.zeros(16, device=device)
    add_into(x, x, buffer[8:])
    node = buffer.grad_fn
    add_into(x, x, buffer[:8])
    assert buffer.grad_fn is node
    for result in (add(x, x), buffer[:8]):
        assert result.tolist() == [2] * 8
        with pytest.raises(tegula.Error, match=r"the backward pass reached a result of add\(\)"):
            (x + result).sum().backward()
    with torch.no_grad():
        assert not add(x, x).requires_grad
    add_into(x, x, x)
    assert x.is_leaf and x.tolist() == [2] * 8


def test_a_gradient_is_not_dropped_at_a_buffer_that_is_used_again_or_requires_one(add_into, device):
    x, y, leaf = (torch.ones(8, device=device, requires_grad=True) for _ in range(3))
    buffer, weight = torch.zeros(16, device=device), torch.nn.Parameter(torch.ones(8, device=device))
    add_into(x, x, buffer[:8])
    add_into(y, y, buffer[8:])
    add_into(x, x, leaf)
    for source, result in [(x, buffer), (y, buffer), (x, leaf)]:
        with pytest.raises(tegula.Error, match="the backward pass reached"):
            torch.autograd.grad(source.sum() + result.sum(), source)
    add_into(weight, x, weight)
    assert weight.is_leaf and weight.requires_grad


def test_a_leaf_that_is_updated_beside_a_momentum_stays_a_leaf(device):
    @T.prim_func
    def step(W: T.Tensor(4), G: T.Tensor(4), M: T.Tensor(4)):
        with T.Kernel(1):
            for i in T.Parallel(4):
                M[i] += G[i]
                W[i] -= M[i]

    kernel = tegula.compile(step, target=device)
    weight, momentum = torch.ones(4, device=device, requires_grad=True), torch.zeros(4, device=device)
    for _ in range(3):
        weight.grad = None
        weight.sum().backward()
        kernel(weight, weight.grad, momentum)
    assert weight.is_leaf and weight.tolist() == [-5] * 4


def test_buffers_that_are_used_again_keep_only_their_latest_inputs(add, add_into, device):
    weight, inputs = torch.ones(8, device=device, requires_grad=True), []
    first, second, constant = (torch.zeros(8, device=device) for _ in range(3))
    for _ in range(100):
        x = torch.ones(8, device=device)
        inputs.append(weakref.ref(x))
        y = x * weight
        add_into(y, y, first)
        add_into(first, first, second)
        add_into(second, second, first)
    assert sum(each() is not None for each in inputs) <= 17
    z = add(weight, weight)
    add_into(z, z, second)
    add_into(second, constant, second)
    for source, result in [(y, first), (y, second), (z, second)]:
        with pytest.raises(tegula.Error, match="the backward pass reached"):
            torch.autograd.grad((source + result).sum(), source)


def test_a_jit_function_sees_a_change_to_a_tensor_that_pytorch_does_not_count():
    def value_of(tensor):
        return tensor.item()

    @tegula.jit(target="cpu")
    def constants():
        Y = T.empty(2)
        with T.Kernel(1):
            Y[0], Y[1] = value_of(scale), shifts.tolist()[1]
        return Y

    for mode in (torch.enable_grad, torch.inference_mode):
        with mode():
            scale, shifts = torch.tensor(1.0), torch.ones(2)
            assert constants().tolist() == [1, 1]
            scale.data.fill_(5)
            assert constants().tolist() == [5, 1]
            shifts.data.fill_(7)
            assert constants().tolist() == [5, 7]


def test_autograd_notices_that_a_saved_tensor_was_overwritten(add_into, device):
    weight, (x, y) = torch.ones(8, device=device, requires_grad=True), [torch.ones(8, device=device) for _ in "xy"]
    loss = (weight * x).sum()
    add_into(x, x, y)
    loss.backward(retain_graph=True)
    add_into(y, y, x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode(), torch.device(device):
        add_into(y, y, result := torch.empty(8))
        assert result.tolist() == [4] * 8 and torch.empty(1).device.type == device


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_a_kernel_is_never_left_out_of_a_trace_or_a_tangent(add, device):
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.utils.flop_counter import FlopCounterMode

    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda _, x: add(x, x))

    ones, x = torch.ones(8, device=device), torch.arange(8.0, device=device)
    operator = tegula.custom_op(f"traced::add_{device}", add)
    for record in (lambda f: make_fx(f)(ones), lambda f: torch.jit.trace(f, ones)):
        with pytest.raises(tegula.Error, match=r"cannot record a kernel\n.*custom_op"):
            record(lambda x: add(x, x))
        assert torch.equal(record(lambda x: operator(x, x))(x), 2 * x)
    assert torch.equal(torch.jit.trace(lambda x: Twice.apply(x), ones)(x), 2 * x)
    with FlopCounterMode(display=False), torch.autograd.forward_ad.dual_level():
        assert torch.equal(add(x, x), 2 * x)
        with pytest.raises(tegula.Error, match="no forward-mode derivative"):
            add(x, torch.autograd.forward_ad.make_dual(x, ones))


def test_a_tensor_must_lie_inside_its_storage(add, device):
    for size in (0, 4 * 15):
        flat = torch.ones(16, device=device)
        view = flat[8:]
        flat.untyped_storage().resize_(size)
        with pytest.raises(tegula.Error, match=r"`A` .* storage has been freed, or is too small"):
            add(view, view)


@needs_gpu
def test_a_call_joins_the_current_stream(add, device):
    a, b = torch.zeros(2, 1 << 16, device=device)
    add(a, b)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        a.fill_(5)
        assert torch.equal(add(a, b), a)


@needs_gpu
def test_a_graph_captures_a_first_call_with_its_workspace_and_outlives_the_kernel():
    n = T.dynamic("n")

    @T.prim_func
    def reverse(A: T.Tensor((n,), "float32"), B: T.Tensor((n,), "float32")):
        between = T.alloc_global((n,), "float32")
        with T.Kernel(n, threads=32) as i:
            between[i] = A[i]
        with T.Kernel(n, threads=32) as i:
            B[i] = between[n - 1 - i]

    a, graph = torch.zeros(1 << 16, device="cuda"), torch.cuda.CUDAGraph()
    dropped = tegula.compile(add_program(), out_idx=-1, target="cuda")
    dropped(a, a)
    with torch.cuda.graph(graph):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        b = tegula.compile(reverse, out_idx=-1, target="cuda")(a)
        assert torch.cuda.max_memory_allocated() - before == 2 * a.nbytes
        del dropped
    for _ in range(3):
        a.normal_()
        graph.replay()
        assert torch.equal(b, a.flip(0))


def test_tuning_checks_against_pytorch_and_leaves_the_tensors_alone(device):
    def reference(a, total):
        return total + a.float()

    @tegula.autotune(configs=[{"skipped": 8}, {"skipped": 0}], ref_prog=reference, warmup=1, rep=2)
    @tegula.jit(target=device)
    def accumulate(A: T.Tensor((256,), "bfloat16"), Total: T.Tensor((256,), "float32"), skipped=0):
        with T.Kernel(1):
            for i in T.Parallel(256 - skipped):
                Total[i] += A[i]

    a, total = torch.ones(256, dtype=torch.bfloat16, device=device), torch.zeros(256, device=device)
    accumulate(a, total)
    assert total.tolist() == [1] * 256
    kernel = accumulate.compile(a, total)
    assert kernel.config == {"skipped": 0}
    assert "Total[248] is 0, but 1 was expected" in kernel.trials[0].failure
    kernel.get_profiler().assert_allclose(reference)
    for backend in ("event", "cupti", "cudagraph"):
        assert isinstance(kernel.get_profiler().do_bench(warmup=1, rep=2, backend=backend), float)


@needs_gpu
@pytest.mark.parametrize("backend", ["event", "cupti", "cudagraph"])
def test_do_bench_runs_the_function_in_the_current_stream(backend):
    count, streams, stream = torch.zeros((), device="cuda"), [], torch.cuda.Stream()
    torch.cuda.synchronize()

    def run():
        streams.append(torch.cuda.current_stream())
        count.add_(1)

    with torch.cuda.stream(stream):
        times = tegula.profiler.do_bench(run, _n_warmup=2, _n_repeat=5, quantiles=[0, 1], backend=backend)
        assert count.item() >= 2 + 5
    assert len(times) == 2
    assert streams[0] == stream
    assert (len(streams) < count.item()) == (backend == "cudagraph")


def test_a_supplied_tensor_is_on_the_gpu_if_there_is_one():
    tensor = _tensor_supply(tegula.TensorSupplyType.One)(SimpleNamespace(shape=[2, 3], dtype="float16"))
    assert tensor.is_cuda == torch.cuda.is_available()
    assert tensor.dtype == torch.float16 and tensor.tolist() == [[1, 1, 1]] * 2
