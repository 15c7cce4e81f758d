"""A physics-informed network that attends over a long sequence, trained on its Laplacian.

It solves Poisson's equation, -laplacian(u) = f, on the unit square with u = 0 on the boundary. Each
point where u is wanted attends to readings of f. The loss holds second derivatives of attention,
so its gradient holds third ones.
"""

import argparse

import torch
from torch import nn
from torch.func import jvp

from flash_attn_func import exact_derivatives, flash_attn_func

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MODES = (1, 1, 1.0), (2, 3, 0.3)  # half waves along x and y, and their height


def wave(points, m, n):
    return (m * torch.pi * points[..., 0]).sin() * (n * torch.pi * points[..., 1]).sin()


def solution(points):
    return sum(height * wave(points, m, n) for m, n, height in MODES)


def source(points):
    return torch.pi**2 * sum(
        (m * m + n * n) * height * wave(points, m, n) for m, n, height in MODES
    )


class Solver(nn.Module):
    def __init__(self, sensors, width=64, heads=4):
        super().__init__()
        self.heads, self.dim, self.attend = heads, width // heads, flash_attn_func
        places = torch.rand(sensors, 2)
        self.register_buffer("readings", torch.cat([places, source(places)[:, None] / 50], -1))
        self.register_buffer("frequencies", 3 * torch.randn(2, width))
        self.embed_point = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width))
        self.embed_reading = nn.Sequential(
            nn.Linear(3, width), nn.Tanh(), nn.Linear(width, 2 * width)
        )
        self.head = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1))

    def forward(self, points):
        """(count, 2) to (count,). Points attend to the readings, and never to each other."""
        x = self.embed_point((points @ self.frequencies).sin())
        k, v = self.embed_reading(self.readings).view(1, -1, 2, self.heads, self.dim).unbind(2)
        x = x + self.attend(x.view(1, -1, self.heads, self.dim), k, v).reshape(x.shape)
        bubble = 4 * points * (1 - points)  # which is 0 on the boundary
        return self.head(x)[:, 0] * bubble[:, 0] * bubble[:, 1]


def laplacian(u, points):
    """Each value depends on one point, so all the points can move along an axis at once."""

    def second_derivative(axis):
        direction = axis.expand_as(points)
        return jvp(lambda x: jvp(u, (x,), (direction,))[1], (points,), (direction,))[1]

    return sum(second_derivative(axis) for axis in torch.eye(2).to(points))


def residual_loss(model, points):
    return (laplacian(model, points) + source(points)).square().mean()


@torch.no_grad()
def relative_error(model, points):
    return float((model(points) - solution(points)).norm() / solution(points).norm())


def main():
    # The benchmarks import the model, and do without these.
    from matplotlib.figure import Figure
    from tqdm import trange

    parser = argparse.ArgumentParser(description="A PINN trained on its Laplacian.")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--points", type=int, default=2048, help="queries in each step")
    parser.add_argument("--sensors", type=int, default=1024, help="keys")
    parser.add_argument("--plot", default="pinn.png")
    args = parser.parse_args()

    torch.manual_seed(0)
    model = exact_derivatives(Solver(args.sensors).to(DEVICE))  # for its LayerNorm
    grid = torch.cartesian_prod(*[torch.linspace(0, 1, 64, device=DEVICE)] * 2)
    untrained = relative_error(model, grid)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    for _ in trange(args.steps, desc="training"):
        optimizer.zero_grad()
        residual_loss(model, torch.rand(args.points, 2, device=DEVICE)).backward()
        optimizer.step()
        schedule.step()
    print(f"relative error of the solution: {untrained:.4f} -> {relative_error(model, grid):.4f}")

    found, exact = model(grid).detach(), solution(grid)
    panels = {"exact": exact, "learned": found, "difference": found - exact}
    figure = Figure(figsize=(10, 2.8), layout="constrained")
    for axes, (title, values) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        image = axes.imshow(values.view(64, 64).T.cpu(), origin="lower", extent=(0, 1, 0, 1))
        axes.set(title=title)
        figure.colorbar(image)
    figure.savefig(args.plot)
    print(f"saved {args.plot}")


if __name__ == "__main__":
    main()
