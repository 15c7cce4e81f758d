"""curvlinops and Opacus under replace_sdpa(), against unfused attention."""

from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader, TensorDataset

from flash_attn_func import replace_sdpa
from tests.support.tools import Calls

WIDTH, CLASSES = 8, 3


class Block(nn.Module):
    """Opacus swaps nn.MultiheadAttention for an unfused layer, so this calls SDPA itself."""

    def __init__(self, bare_parameter=False):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
        self.gain = nn.Parameter(torch.tensor(1.5)) if bare_parameter else 1.5

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q * self.gain, k, v, is_causal=True)
        x = x + attended.transpose(1, 2).flatten(2)
        return x + self.mlp(x)


def classifier(make_layer):
    torch.manual_seed(0)
    layers = nn.Embedding(11, WIDTH), make_layer(), make_layer()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(5 * WIDTH, CLASSES)).double()


def batch():
    return torch.randint(11, (4, 5)), torch.randint(CLASSES, (4,))


@contextmanager
def unfused():
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


def assert_same_through_our_operators(compute):
    with replace_sdpa(), Calls() as calls:
        actual = compute()
    assert calls.counts
    with unfused():
        torch.testing.assert_close(actual, compute(), rtol=1e-9, atol=1e-11)


def curvature_problem():
    model = classifier(lambda: nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, batch_first=True)).eval()
    size = sum(p.numel() for p in model.parameters())
    return model, [batch(), batch()], torch.randn(size, 3, dtype=torch.float64)


def curvlinops_product(operator):
    import curvlinops

    model, data, vectors = curvature_problem()
    build = getattr(curvlinops, operator)
    return build(model, nn.CrossEntropyLoss(), list(model.parameters()), data) @ vectors


@pytest.mark.torchscript
def test_curvlinops_ggn():
    assert_same_through_our_operators(lambda: curvlinops_product("GGNLinearOperator"))


@pytest.mark.torchscript
def test_curvlinops_hessian():
    """It takes jvp(jacrev), which torch alone gets wrong in a LayerNorm's weight. Double backward
    is right there."""
    with replace_sdpa(), Calls() as calls:
        actual = curvlinops_product("HessianLinearOperator")
    assert calls.counts
    model, data, vectors = curvature_problem()
    parameters = list(model.parameters())
    with unfused():
        loss = sum(F.cross_entropy(model(x), y) for x, y in data) / len(data)
    gradient = torch.cat(
        [g.flatten() for g in torch.autograd.grad(loss, parameters, create_graph=True)]
    )
    products = [torch.autograd.grad(gradient, parameters, v, retain_graph=True) for v in vectors.T]
    expected = torch.stack([torch.cat([p.flatten() for p in parts]) for parts in products], 1)
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize(
    ("mode", "bare_parameter"),
    [("hooks", False), ("hooks", True), ("functorch", False), ("ghost", False)],
)
def test_opacus(mode, bare_parameter):
    import opacus

    def private_step():
        model = classifier(lambda: Block(bare_parameter))
        tokens, labels = batch()
        private = opacus.PrivacyEngine().make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), lr=1.0),
            criterion=nn.CrossEntropyLoss(),
            data_loader=DataLoader(TensorDataset(tokens, labels), batch_size=4),
            noise_multiplier=0.1,
            max_grad_norm=0.5,
            poisson_sampling=False,
            grad_sample_mode=mode,
        )
        module, optimizer = private[:2]
        criterion = private[2] if mode == "ghost" else nn.CrossEntropyLoss()
        criterion(module(tokens), labels).backward()
        per_sample = [] if mode == "ghost" else [p.grad_sample for p in model.parameters()]
        optimizer.step()
        return per_sample, list(model.parameters())

    assert_same_through_our_operators(private_step)
