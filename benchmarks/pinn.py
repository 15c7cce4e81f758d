"""A training step of examples/pinn.py, beside the same model on plain attention."""

import copy
from functools import partial

import torch

import flash_attn_func as fa
from examples.pinn import Solver, residual_loss

from .contest import Contest, Row


def _plain(q, k, v):
    q, k, v = (x.transpose(1, 2) for x in (q * q.shape[-1] ** -0.5, k, v))
    return ((q @ k.mT).softmax(-1) @ v).transpose(1, 2)


def _step(model, points):
    gradients = torch.autograd.grad(residual_loss(model, points), [*model.parameters()])
    return [torch.cat([gradient.flatten() for gradient in gradients])]


def _contest(queries, keys, device, dtype):
    ours = Solver(keys).to(device, dtype)
    plain = copy.deepcopy(ours)
    plain.attend = _plain
    points = torch.rand(queries, 2, device=device, dtype=dtype)
    ours, plain = (partial(_step, fa.exact_derivatives(model), points) for model in (ours, plain))
    return Contest(ours, {"plain torch": plain})


ROWS = [
    Row(f"PINN step, {queries} queries over {keys} keys", None, partial(_contest, queries, keys))
    for queries, keys in ((512, 256), (2048, 1024))
]
