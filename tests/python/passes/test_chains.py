"""Loops with several products, or with sums that leave the block, keep Hopper's matrix unit busy."""

import re

import numpy as np
import pytest

import tegula
import tegula.language as T
from support.devices import hopper
from tegula.ops.programs.attention_backward import attention_backward
from tegula.ops.programs.gemm_grouped import matmul_grouped
from tegula.ops.programs.gemm_int4 import matmul_int4
from tegula.ops.programs.gemm_scaled import matmul_scaled
from tegula.ops.programs.masks import Sight


def source_of(program):
    return tegula.lower(program, "cuda:sm_90a").kernel_source.split("__global__", 1)[1]


def test_a_slot_is_released_without_draining_the_unit():
    steps = re.findall(r"wgmma<\d+>\((\w+)|wait_matrix<(\d)>", source_of(attention_backward(4, 2, 128, Sight())))
    assert ["".join(step) for step in steps] == ["scores", "dweights", "1", "dv", "1", "dq", "dk", "1", "0"]


def test_no_group_keeps_its_turn_through_its_arithmetic():
    steps = "".join(re.findall(r"wgmma|wait_matrix|signal_team", source_of(matmul_scaled(512, 512))))
    assert len(re.findall("wgmma(?:signal_team)+wait_matrix", steps)) == steps.count("wgmma") == 2


def test_a_grid_that_data_cuts_short_stays_persistent(rng):
    a, b = (rng.integers(-2, 3, shape).astype("float16") for shape in [(300, 64), (3, 64, 136)])
    kernel = hopper(matmul_grouped(3, 136, 64, False, 64, 64, 32, 2, 128))
    found = kernel(a, b, np.array([5, 5, 290], "int32"))
    np.testing.assert_array_equal(found, np.concatenate([a[:5] @ b[0], a[5:290] @ b[2], np.zeros((10, 136))]))
    assert "persistent" in [entry.choice for entry in kernel.report.schedule]


def test_fields_that_lie_half_a_word_apart_are_unpacked_by_one_mask():
    source = source_of(matmul_int4(256, 256, 128, dtype="bfloat16"))
    assert source.count("packed[") == source.count("pair_multiply") == 1


@pytest.mark.parametrize("is_read_back", [False, True])
def test_atomic_sums_leave_as_bulk_reductions_unless_the_launch_watches_them(is_read_back, rng):
    @T.prim_func
    def split_k(A: T.Tensor((70, 192), "float16"), B: T.Tensor((192, 72), "float16"), C: T.Tensor((71, 72), "float32")):
        with T.Kernel(2, 2, 3) as (x, y, part):
            c = T.alloc_fragment((64, 64), "float32")
            for half in T.serial(2):  # One block adds to the same elements twice.
                k = part * 64 + half * 32
                T.gemm(A[y * 64 : y * 64 + 64, k : k + 32], B[k : k + 32, x * 64 : x * 64 + 64], c, clear_accum=True)
                T.atomic_add(C[y * 64, x * 64], c)
            if is_read_back:
                T.device_assert(T.atomic_load(C[70, 0]) == 0)

    a, b = (rng.integers(-2, 3, shape).astype("float16") for shape in [(70, 192), (192, 72)])
    kernel = hopper(split_k)
    np.testing.assert_array_equal(kernel(a, b), np.concatenate([a @ b, np.zeros((1, 72))]))
    assert ("cp.reduce.async.bulk" in kernel.kernel_source) != is_read_back


@pytest.mark.parametrize("is_read_again", [False, True])
def test_a_sum_skips_a_tile_that_only_carries_it(is_read_again, rng):
    @T.prim_func
    def summed(A: T.Tensor((64, 64), "float16"), C: T.Tensor((70, 64), "float32"), D: T.Tensor((64, 64), "float32")):
        with T.Kernel(3) as x:
            c = T.alloc_fragment((64, 64), "float32")
            staged = T.alloc_shared((64, 64), "float32")
            T.gemm(A[:, :], A[:, :], c, clear_accum=True)
            T.copy(c, staged)
            T.atomic_add(C[x * 8 : x * 8 + 64, :], staged)
            if is_read_again and x == 0:
                T.copy(staged, D)

    a = rng.integers(-2, 3, (64, 64)).astype("float16")
    c, d = np.zeros((70, 64), "float32"), np.zeros((64, 64), "float32")
    kernel = tegula.compile(summed, target="cuda:sm_90a", simulate=True)
    kernel(a, c, d)
    np.testing.assert_array_equal(c, sum(np.pad(a @ a, [(top, 16 - top), (0, 0)]) for top in (0, 8, 16))[:70])
    np.testing.assert_array_equal(d, a @ a * is_read_again)
    assert ("cp.reduce.async.bulk" in kernel.kernel_source) != is_read_again


def test_attention_gradients_with_a_head_that_strips_do_not_divide(rng):
    torch = pytest.importorskip("torch")
    q, k, v, dout = torch.from_numpy(rng.standard_normal((4, 1, 1, 40, 20), "float32"))
    scores = q.requires_grad_() @ k.mT * 20**-0.5
    out = scores.softmax(-1) @ v
    kernel = tegula.compile(attention_backward(1, 1, 20, Sight(), 32, 32, dtype="float32"), target="cpu")
    weighing = torch.stack([scores.logsumexp(-1).detach() / 0.69314718, torch.zeros(1, 1, 40)], -1)
    dq, _, _ = kernel(q.detach(), k, v, out.detach(), weighing, dout, *[None] * 7)
    torch.testing.assert_close(dq, torch.autograd.grad(out, q, dout)[0])
