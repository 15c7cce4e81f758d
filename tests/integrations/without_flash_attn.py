"""Loads the model in the folder given, in a Python that has no flash-attn at all."""

import importlib.util
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers import AutoModel

import flash_attn_func as fa
from tests.support.rotation import rotated

folder = Path(sys.argv[1])
weight = torch.randn(11, 48)
save_file({"qkv.weight": weight}, folder / "model.safetensors")
ids, mask = torch.randint(11, (2, 5)), torch.tensor([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]])


def load():
    return AutoModel.from_pretrained(folder, trust_remote_code=True)


def by_definition(weight):
    angles = torch.arange(5)[:, None] * 10000 ** -(torch.arange(4) / 4)
    q, k, v = weight[ids].unflatten(-1, (3, 2, 8)).unbind(2)
    q, k = (rotated(x, angles.cos(), angles.sin(), torch.arange(5), False) for x in (q, k))
    return fa.reference.flash_attn_func(q, k, v, causal=True) * mask[..., None, None]


def hessian_product(function):
    gradient = torch.func.grad(lambda weight: function(weight).sin().sum())
    return torch.func.jvp(gradient, (weight,), (weight.cos(),))


assert importlib.util.find_spec("flash_attn") is None
with pytest.raises(ImportError, match="pip install flash_attn"):
    load()
with fa.patch_flash_attn():
    model = load()
    # transformers does not take the stand-ins for the packages, and its own models still import.
    utils = transformers.utils
    assert not utils.is_flash_attn_2_available()
    assert not utils.is_flash_attn_3_available()
    assert not utils.is_flash_attn_greater_or_equal("2.1.0")
    assert transformers.LlamaModel
    torch.testing.assert_close(model(ids)[1], by_definition(weight)[1])
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(ids), model(ids))
assert importlib.util.find_spec("flash_attn") is None
torch.testing.assert_close(
    hessian_product(lambda w: torch.func.functional_call(model, {"qkv.weight": w}, (ids, mask))),
    hessian_product(by_definition),
    atol=1e-4,
    rtol=1e-4,
)
