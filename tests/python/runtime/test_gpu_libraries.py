"""CuPy's and JAX's arrays on a GPU. mock_cuda/scenarios.py checks the same calls with none."""

import os

import numpy as np
import pytest

import tegula
import tegula.language as T
from tegula import _core, ops

pytestmark = pytest.mark.skipif(not _core.gpu_present(), reason="there is no GPU")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@T.prim_func
def count_slowly(A: T.Tensor((256,)), B: T.Tensor((256,))):
    """It takes long enough that work in another stream would overtake it."""
    with T.Kernel(1):
        for i in T.Parallel(256):
            value = T.alloc_var("float32")
            for _ in T.serial(1 << 22):
                value += A[i]
            B[i] = value


def test_cupys_arrays_are_used_in_its_current_stream():
    cupy = pytest.importorskip("cupy")
    count = tegula.compile(count_slowly, out_idx=-1)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        a = cupy.ones(256, "float32")
        found = count(a)
        assert isinstance(found, cupy.ndarray)
        np.testing.assert_array_equal(found.get(), 1 << 22)
        stream.begin_capture()
        found = count(a)
        graph = stream.end_capture()
        a *= 2
        graph.launch()
        np.testing.assert_array_equal(found.get(), 1 << 23)


def test_jaxs_arrays_are_read_and_made_but_never_written():
    jnp = pytest.importorskip("jax.numpy")
    count = tegula.compile(count_slowly, out_idx=-1)
    results = [count(jnp.full(256, value, "float32")) for value in (1, 2)]
    assert all(isinstance(result, jnp.ndarray) for result in results)
    np.testing.assert_array_equal(results[1] - results[0], 1 << 22)
    np.testing.assert_array_equal(count(jnp.ones(256)), 1 << 22)
    with pytest.raises(tegula.Error, match="`B` is written by the kernel and must be writable"):
        tegula.compile(count_slowly)(jnp.ones(256), jnp.zeros(256))


@pytest.mark.parametrize("name", ["cupy", "jax.numpy"])
def test_the_operations_take_their_arrays(name, rng):
    library = pytest.importorskip(name)
    a, b = (rng.integers(-2, 3, shape).astype("float16") for shape in [(2, 1, 40, 64), (3, 24, 64)])
    found = ops.matmul(library.asarray(a), library.asarray(b).swapaxes(1, 2))
    np.testing.assert_array_equal(found.get() if name == "cupy" else found, a @ b.swapaxes(1, 2))
