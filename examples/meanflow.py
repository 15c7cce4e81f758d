"""MeanFlow-style training through jvp: a transformer learns to draw a circle in one step.

The network predicts the average velocity u(z, r, t) between times r and t of the flow from data
(t = 0) to noise (t = 1). It is trained on the identity u = v - (t - r) du/dt, whose total
derivative du/dt is one jvp through the network.
"""

import argparse

import torch
from byte_model import DEVICE, Block
from matplotlib.figure import Figure
from torch import nn
from torch.func import jvp
from tqdm import trange

POINTS = 12


def circles(count):
    """Evenly spaced points on circles of random centre and radius: (count, POINTS, 2)."""
    angles = torch.arange(POINTS, device=DEVICE) * 2 * torch.pi / POINTS
    radii = 0.7 + torch.rand(count, 1, 1, device=DEVICE)
    centres = 0.6 * torch.randn(count, 1, 2, device=DEVICE)
    return centres + radii * torch.stack([angles.cos(), angles.sin()], dim=-1)


class AverageVelocity(nn.Module):
    def __init__(self, width=48):
        super().__init__()
        self.embed, self.position = nn.Linear(4, width), nn.Parameter(torch.randn(POINTS, width))
        self.body = nn.Sequential(Block(width, 2), Block(width, 2), nn.Linear(width, 2))

    def forward(self, z, r, t):
        times = torch.cat([t, t - r], dim=-1).expand(-1, POINTS, -1)
        return self.body(self.embed(torch.cat([z, times], dim=-1)) + self.position)


def meanflow_loss(model, x):
    r, t = torch.rand(2, len(x), 1, 1, device=DEVICE).sort(0).values
    r = torch.where(torch.rand_like(r) < 0.5, t, r)  # r = t is plain flow matching
    v = torch.randn_like(x) - x
    u, du_dt = jvp(model, (x + t * v, r, t), (v, torch.zeros_like(r), torch.ones_like(t)))
    errors = (u - (v - (t - r) * du_dt).detach()).square().mean((1, 2))
    return (errors / (errors.detach() + 0.1).sqrt()).mean()


@torch.no_grad()
def sample(model, count):
    noise, one = (
        torch.randn(count, POINTS, 2, device=DEVICE),
        torch.ones(count, 1, 1, device=DEVICE),
    )
    return noise - model(noise, 0 * one, one)


def roughness(shapes):
    """How much the distance from the centre varies, relative to its mean: 0 for a circle."""
    radii = (shapes - shapes.mean(1, keepdim=True)).norm(dim=-1)
    return float((radii.std(1) / radii.mean(1)).mean())


def main():
    parser = argparse.ArgumentParser(description="MeanFlow-style training through jvp.")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--plot", default="meanflow.png")
    args = parser.parse_args()

    torch.manual_seed(0)
    model = AverageVelocity().to(DEVICE)
    untrained = sample(model, 256)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    for _ in trange(args.steps, desc="training"):
        optimizer.zero_grad()
        meanflow_loss(model, circles(64)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    trained = sample(model, 256)
    print(f"roughness of one-step samples: {roughness(untrained):.3f} -> {roughness(trained):.3f}")

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    panels = {"data": circles(6), "untrained": untrained, "one step after training": trained}
    for axes, title in zip(figure.subplots(1, 3, sharex=True, sharey=True), panels, strict=True):
        for shape in panels[title][:6].cpu():
            axes.plot(*torch.cat([shape, shape[:1]]).T, marker=".")
        axes.set(title=title, aspect="equal")
    figure.savefig(args.plot)
    print(f"saved {args.plot}")


if __name__ == "__main__":
    main()
