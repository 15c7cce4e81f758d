"""The examples run, at small sizes."""

import re

import pytest
import torch
from torch.testing import assert_close

from examples import pinn
from flash_attn_func import exact_derivatives

from ..support.forking import run_forked
from ..support.tools import ROOT


def run_example(name, *arguments, cwd):
    return run_forked(ROOT / "examples" / f"{name}.py", *arguments, cwd=cwd)


def test_demo(tmp_path):
    (tmp_path / "text").write_text("Déjà vu, all over again.\r\n" * 20, encoding="utf-8")
    printed = run_example("demo", "--text", "text", "--steps", 3, cwd=tmp_path)
    assert float(re.search(r"float64 reference: (\S+)", printed)[1]) < 1e-4
    assert "back end: " in printed
    assert "Python loop" in printed


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("meanflow", ()),
        ("hessian_spectrum", ("--length", 64, "--iterations", 3)),
        ("pinn", ("--points", 16, "--sensors", 8)),
    ],
)
def test_an_example_saves_its_plot(name, arguments, tmp_path):
    printed = run_example(name, "--steps", 2, *arguments, cwd=tmp_path)
    assert "nan" not in printed
    assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")


def test_the_pinn_trains_on_its_true_laplacian():
    model = exact_derivatives(pinn.Solver(sensors=5, width=8, heads=2).double())
    points, step = torch.rand(7, 2, dtype=torch.float64), 1e-5
    assert_close(pinn.laplacian(pinn.solution, points), -pinn.source(points))
    shifts = step * torch.eye(2, dtype=torch.float64)
    stencil = sum(model(points + x) - 2 * model(points) + model(points - x) for x in shifts)
    assert_close(pinn.laplacian(model, points), stencil / step**2, rtol=1e-4, atol=1e-4)

    def loss(weight):  # of the first layer, whose gradient goes through the norm and attention
        def moved(x):
            return torch.func.functional_call(model, {"embed_point.0.weight": weight}, x)

        return pinn.residual_loss(moved, points)

    assert torch.autograd.gradcheck(loss, model.embed_point[0].weight, fast_mode=True)
