"""Exported programs hold our operator, and keep every derivative."""

import pytest
import torch
from torch import func, nn
from torch.testing import assert_close

import flash_attn_func as fa

from ..support.cases import offsets_of
from ..support.forking import run_forked
from ..support.tools import randn


class Model(nn.Module):
    def __init__(self, dropout_p=0.0):
        super().__init__()
        self.dropout_p = dropout_p
        self.project = nn.Linear(5, 24, dtype=torch.float64)
        self.sinks = nn.Parameter(randn(2))

    def forward(self, x, offsets):
        qkv = self.project(x).unflatten(-1, (3, 2, 4))
        dense = fa.flash_attn_qkvpacked_func(qkv, self.dropout_p, causal=True, sinks=self.sinks)
        packed = fa.flash_attn_varlen_qkvpacked_func(
            qkv[0], offsets, x.shape[1], window_size=(3, 1)
        )
        return dense + packed


def exported(model, strict):
    length, bounds = torch.export.Dim("length", max=4096), torch.export.Dim("bounds")
    example = randn(2, 9, 5), offsets_of([4, 5])
    return torch.export.export(
        model, example, dynamic_shapes=({1: length}, {0: bounds}), strict=strict
    )


def trained(model, *inputs):
    torch.manual_seed(0)
    out = model(*inputs)
    names, parameters = zip(*model.named_parameters(), strict=True)
    return out, dict(zip(names, torch.autograd.grad(out.square().sum(), parameters), strict=True))


_TRAIN_IN_A_NEW_PROCESS = """
import torch, flash_attn_func
from tests.tracing.test_export import trained

model = torch.export.load("model.pt2").module()
torch.save(trained(model, *torch.load("inputs.pt")), "result.pt")
"""


@pytest.mark.parametrize("strict", [False, True])
def test_save_load_and_train(strict, tmp_path):
    model, inputs = Model(dropout_p=0.2), (randn(2, 140, 5), offsets_of([100, 3, 30]))
    program = exported(model, strict)
    targets = [node.target for node in program.graph.nodes]
    assert targets.count(torch.ops.flash_attn_func.any_pass.default) == 2
    torch.export.save(program, tmp_path / "model.pt2")
    torch.save(inputs, tmp_path / "inputs.pt")
    run_forked("-c", _TRAIN_IN_A_NEW_PROCESS, cwd=tmp_path)
    assert_close(torch.load(tmp_path / "result.pt"), trained(model, *inputs))


@pytest.mark.parametrize("decomposed", [False, True])
def test_transforms_over_an_exported_program(decomposed):
    model, x, offsets = Model(), randn(2, 6, 5), offsets_of([2, 4])
    program = exported(model, strict=False)
    program = program.run_decompositions() if decomposed else program

    def derivatives(module):
        def loss(x):
            return module(x, offsets).sin().sum()

        per_sample = func.vmap(func.grad(loss))(torch.stack([x, x.cos()]))
        return per_sample, func.jvp(loss, (x,), (x,)), func.jvp(func.grad(loss), (x,), (x,))

    assert_close(derivatives(program.module()), derivatives(model))


def test_an_exported_drop_in_with_a_mask_can_be_mapped():
    class Masked(torch.nn.Module):
        def forward(self, q, mask):
            return fa.scaled_dot_product_attention(q, q, q, mask)

    samples, mask = torch.randn(3, 1, 2, 5, 4), torch.ones(5, 5, dtype=torch.bool).tril()
    exported = torch.export.export(Masked(), (samples[0], mask), strict=False).module()
    expected = torch.stack([Masked()(q, mask) for q in samples])
    torch.testing.assert_close(torch.func.vmap(exported, (0, None))(samples, mask), expected)
