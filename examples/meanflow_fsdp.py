"""MeanFlow training with the weights sharded by FSDP2, and the sequence spread over the ranks.

    torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 \
        --local-addr 127.0.0.1 examples/meanflow_fsdp.py

It checks its first gradient against one process. It uses NCCL if there is a GPU for every rank, and
gloo on the CPU otherwise.
"""

import argparse
import copy
import gc
from functools import partial

import torch
import torch.distributed as dist
from sequence_parallel import start_process_group
from torch import nn
from torch.autograd import forward_ad
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from flash_attn_func import flash_attn_func
from flash_attn_func.distributed import sequence_parallel_attn_func, shard_sequence

HEADS, DIM, CHANNELS = 3, 16, 4
WIDTH = HEADS * DIM


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, x, attend):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, DIM)).unbind(2)
        return x + self.out(attend(q, k, v, causal=True).flatten(-2))


class AverageVelocity(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(CHANNELS + 2, WIDTH), nn.Linear(WIDTH, CHANNELS)
        self.blocks = nn.ModuleList(Block() for _ in range(2))

    def forward(self, z, r, t, attend):
        x = self.embed(torch.cat([z, torch.cat([t, t - r], -1).expand(-1, z.shape[1], -1)], -1))
        for block in self.blocks:
            x = block(x, attend)
        return self.head(x).clone()  # FSDP2 warns of an output that is a view


def meanflow_loss(model, x, noise, r, t, attend):
    """du/dt is only a target, so it has a forward pass of its own that records nothing."""
    v = noise - x
    z = x + t * v
    with torch.no_grad(), forward_ad.dual_level():
        moving = forward_ad.make_dual(z, v), r, forward_ad.make_dual(t, torch.ones_like(t))
        du_dt = forward_ad.unpack_dual(model(*moving, attend)).tangent
    return (model(z, r, t, attend) - (v - (t - r) * du_dt)).square().mean()


def train_and_check(device, tokens_per_rank, steps):
    torch.manual_seed(0)  # every rank makes the same model and data, and keeps its own tokens
    mesh, model = (
        init_device_mesh(device.type, (dist.get_world_size(),)),
        AverageVelocity().to(device),
    )
    unsharded = copy.deepcopy(model)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

    x, noise = torch.randn(2, 2, mesh.size() * tokens_per_rank, CHANNELS).to(device)
    r, t = torch.rand(2, len(x), 1, 1).to(device).sort(0).values
    own_x, own_noise = (shard_sequence(whole, group=mesh, layout="zigzag") for whole in (x, noise))
    attend = partial(sequence_parallel_attn_func, group=mesh, strategy="ring", layout="zigzag")
    for step in range(steps):
        optimizer.zero_grad()
        # FSDP2 averages the ranks' gradients, which gives that of the mean loss over all tokens.
        loss = meanflow_loss(model, own_x, own_noise, r, t, attend)
        loss.backward()
        if step == 0:
            meanflow_loss(unsharded, x, noise, r, t, flash_attn_func).backward()
            report(
                f"gradient, relative to one process: error {gradient_error(model, unsharded):.1e}"
            )
        optimizer.step()
        total = loss.detach()
        dist.all_reduce(total)
        report(f"step {step}: loss {total / mesh.size():.4f}")


def gradient_error(sharded, unsharded):
    actual = torch.cat([p.grad.full_tensor().flatten() for p in sharded.parameters()])
    expected = torch.cat([p.grad.flatten() for p in unsharded.parameters()])
    return (actual - expected).norm() / expected.norm()


def report(line):
    if dist.get_rank() == 0:
        print(line)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens-per-rank", type=int, default=256)
    parser.add_argument("--steps", type=int, default=5)
    args = parser.parse_args()

    train_and_check(start_process_group(), args.tokens_per_rank, args.steps)
    dist.barrier()
    gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
