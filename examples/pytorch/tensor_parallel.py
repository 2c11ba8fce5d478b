"""A tensor-parallel MLP: each rank holds a slice of the hidden layer, and one all-reduce adds up their outputs.

    torchrun --standalone --nproc-per-node 2 examples/pytorch/tensor_parallel.py

It uses NCCL if each rank has a GPU, else gloo and the processors. The ranks of a machine share its kernel cache.
"""

import os

import torch
import torch.distributed as distributed
from torch.nn.functional import gelu

from tegula import ops

TOKENS, WIDTH, HIDDEN_PER_RANK = 100, 256, 512


def mlp(x, up, down):
    """`up` has this rank's columns of the first weight, and `down` the same rows of the second."""
    y = ops.matmul(gelu(ops.matmul(x, up)), down)
    distributed.all_reduce(y)
    return y


def main():
    local_rank = int(os.environ["LOCAL_RANK"])
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device, dtype = (torch.device("cuda", local_rank), torch.float16) if on_gpus else ("cpu", torch.float32)
    if on_gpus:
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if on_gpus else "gloo", device_id=device if on_gpus else None)
    rank, ranks = distributed.get_rank(), distributed.get_world_size()

    torch.manual_seed(0)  # Every rank draws the same weights, and keeps its slice.
    hidden = HIDDEN_PER_RANK * ranks
    x, up, down = (
        torch.randn(TOKENS, WIDTH),
        torch.randn(WIDTH, hidden) / WIDTH**0.5,
        torch.randn(hidden, WIDTH) / hidden**0.5,
    )
    slices = [part.to(device, dtype).contiguous() for part in (x, up.chunk(ranks, 1)[rank], down.chunk(ranks, 0)[rank])]

    # Ranks may compile at the same time. If one goes first, the rest find its kernels in the cache.
    if local_rank == 0:
        ops.matmul(ops.matmul(*slices[:2]), slices[2])
    distributed.barrier()

    tolerance = 1e-2 if on_gpus else 1e-4
    torch.testing.assert_close(mlp(*slices).float().cpu(), gelu(x @ up) @ down, rtol=tolerance, atol=tolerance)
    print(f"Rank {rank} of {ranks}, on {device}, matches the whole MLP.\n", end="")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
