"""Train on a sequence that is spread over the ranks, then take a Hessian-vector product of it.

    torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 \
        --local-addr 127.0.0.1 examples/sequence_parallel.py

Uses NCCL if there is a GPU for every rank, and gloo on the CPU otherwise.
"""

import argparse
import gc
import os
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported after init_process_group, it would hold the group for good
from torch import func, nn
from torch.nn.parallel import DistributedDataParallel

from flash_attn_func import flash_attn_func
from flash_attn_func.distributed import sequence_parallel_attn_func

HEADS, KV_HEADS, DIM = 8, 2, 16
WIDTH = HEADS * DIM


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * DIM)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.sinks = nn.Parameter(torch.zeros(HEADS))

    def forward(self, x, attend=sequence_parallel_attn_func):
        q, k, v = self.qkv(x).unflatten(-1, (-1, DIM)).split([HEADS, KV_HEADS, KV_HEADS], dim=2)
        return self.out(attend(q, k, v, causal=True, sinks=self.sinks).flatten(-2))


def hessian_vector_product(model, x, target, direction, attend):
    def loss(parameters):
        return (func.functional_call(model, parameters, (x, attend)) - target).square().mean()

    parameters = {name: p.detach() for name, p in model.named_parameters()}
    _, product = func.jvp(func.grad(loss), (parameters,), (direction,))
    return torch.cat([p.flatten() for p in product.values()])


def start_process_group():
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    # With gloo beside NCCL, the check that the ranks agree on a call does not wait for the GPU.
    backend = "cpu:gloo,cuda:nccl" if on_gpus else "gloo"
    dist.init_process_group(backend, timeout=timedelta(minutes=5))
    return device


def train_and_check(device, tokens_per_rank, steps):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)  # every rank makes the same model and data, and keeps its own tokens
    model = Attention().to(device)
    x = torch.randn(1, ranks * tokens_per_rank, WIDTH).to(device)
    target = x.cumsum(1) / torch.arange(1, x.shape[1] + 1, device=device).sqrt()[:, None]
    own_x, own_target = x.chunk(ranks, dim=1)[rank], target.chunk(ranks, dim=1)[rank]

    # DDP averages the ranks' gradients, which gives that of the mean loss over all tokens.
    parallel = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    for step in range(steps):
        optimizer.zero_grad()
        loss = (parallel(own_x) - own_target).square().mean()
        loss.backward()
        optimizer.step()
        total = loss.detach()
        dist.all_reduce(total)
        if rank == 0:
            print(f"step {step}: loss {total / ranks:.4f}")

    # torch.func bypasses DDP, so average the ranks' shares by hand, outside the transforms.
    direction = {name: torch.randn(p.shape).to(device) for name, p in model.named_parameters()}
    product = hessian_vector_product(
        model, own_x, own_target, direction, sequence_parallel_attn_func
    )
    dist.all_reduce(product)
    product /= ranks
    if rank == 0:
        expected = hessian_vector_product(model, x, target, direction, flash_attn_func)
        error = (product - expected).norm() / expected.norm()
        print(f"HVP on {ranks} ranks, relative to one process: error {error:.1e}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens-per-rank", type=int, default=256)
    parser.add_argument("--steps", type=int, default=5)
    args = parser.parse_args()

    train_and_check(start_process_group(), args.tokens_per_rank, args.steps)
    # gloo's threads end only once nothing holds the group, as DDP does. One that is still
    # releasing a tensor while Python exits aborts the process.
    gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
