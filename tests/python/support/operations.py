"""For the tests of tegula.ops on PyTorch's tensors. A file that imports it is skipped without PyTorch."""

import os

import pytest

from tegula import _core

torch = pytest.importorskip("torch")

# Of the largest error, beside the largest element.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


def on(*places):
    """Keeps the `everywhere` fixture to these places and a real GPU, since each kernel takes a second or two to build.

    With TEGULA_TEST_EFFORT above 1, a test runs in them all.
    """
    every = ("cpu", "sm_80", "sm_90a") if int(os.environ.get("TEGULA_TEST_EFFORT", "1")) > 1 else places
    return pytest.mark.parametrize("compile_for", [*every, *["gpu"] * _core.gpu_present()], indirect=True)


def normal(*shape, dtype=torch.float16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def check(ours, theirs, inputs):
    """Compares the results, and the gradients for a random change of them, with those of `theirs` in float64."""
    sides = []
    for function, leaves in [(ours, [x.detach() for x in inputs]), (theirs, [x.double() for x in inputs])]:
        results = function(*(x.requires_grad_() for x in leaves))
        results = list(results) if isinstance(results, tuple) else [results]
        seeds = [normal(place + 1, *y.shape, dtype=torch.bfloat16)[0].to(y.dtype) for place, y in enumerate(results)]
        sides.append([*results, *torch.autograd.grad(results, leaves, seeds)])
    for found, expected in zip(*sides, strict=True):
        limit = TOLERANCES[inputs[0].dtype] * expected.abs().nan_to_num(posinf=0).max().item()
        torch.testing.assert_close(found.double(), expected, rtol=0, atol=limit)
