"""Pools of pages that reach the back ends as they are."""

import itertools

import pytest
import torch
from torch import func
from torch.testing import assert_close

import flash_attn_func as fa
from tests.support.compare import curvatures, func_gradients, tangents
from tests.support.tools import Calls, randn

pytestmark = pytest.mark.usefixtures("on_each_cpu_path")

CU_Q = torch.tensor([0, 2, 2, 5])
# Two samples. Sequences share pages, and an entry that is not in use may hold anything.
TABLES = torch.tensor([[[4, 1], [-7, 99], [4, 2]], [[3, 99], [1, -1], [2, 2]]])
CU_K = torch.tensor([[0, 7, 7, 12], [0, 3, 7, 15]])


def _attend(module, q, k, v, table=TABLES[0], cu_k=CU_K[0]):
    if module is fa.reference:
        table = table.clamp(0, 4)
    return module.flash_attn_varlen_func(q, k, v, CU_Q, cu_k, 3, 8, causal=True, block_table=table)


def _tensors():
    pools = randn(5, 2, 4, 2, 4)  # keys and values interleaved, which no view can flatten
    return randn(5, 4, 4), pools[:, 0], pools[:, 1]


def test_the_operator_gets_the_pools_when_no_derivative_is_recorded():
    q, k, v = _tensors()
    with Calls() as calls:
        out = _attend(fa, q, k, v)
    assert calls.problems["forward"].k is k
    assert_close(out, _attend(fa.reference, q, k, v))


def test_a_pool_may_be_overwritten_before_the_backward_pass():
    q, k, v = _tensors()
    q.requires_grad_()
    expected = torch.autograd.grad(_attend(fa.reference, q, k, v).square().sum(), q)
    loss = _attend(fa, q, k, v).square().sum()
    k.zero_()
    assert_close(torch.autograd.grad(loss, q), expected)


class _Paged(torch.nn.Module):
    def forward(self, q, k, v, table, cu_k):
        return _attend(fa, q, k, v, table, cu_k)


@pytest.fixture(scope="module")
def exported():
    """It was traced without derivatives, so its operator takes the pools."""
    return torch.export.export(_Paged(), (*_tensors(), TABLES[0], CU_K[0]), strict=False).module()


@pytest.mark.parametrize("derivative", [func_gradients, tangents, curvatures])
@pytest.mark.parametrize("mapped", [c for c in itertools.product([0, None], repeat=3) if 0 in c])
def test_derivatives_of_an_exported_call_under_vmap(exported, derivative, mapped):
    q_dim, pool_dim, layout_dim = mapped
    samples = [(*_tensors(), TABLES[i], CU_K[i]) for i in range(2)]
    dims = q_dim, pool_dim, pool_dim, layout_dim, layout_dim
    arguments = [
        pair[0] if dim is None else torch.stack(pair)
        for pair, dim in zip(zip(*samples, strict=True), dims, strict=True)
    ]

    def looped(*tensors):
        def sample(i):
            pairs = zip((*tensors, *arguments[3:]), dims, strict=True)
            return _attend(fa.reference, *[x if dim is None else x[i] for x, dim in pairs])

        return (torch.stack([sample(0), sample(1)]),)

    def ours(*tensors):
        return (func.vmap(exported, dims)(*tensors, *arguments[3:]),)

    tensors = tuple(arguments[:3])
    assert_close(derivative(ours, tensors), derivative(looped, tensors))


def test_each_samples_gradient_of_shared_pools(exported):
    q, k, v = _tensors()

    def gradient(attend):
        return func.grad(lambda k, q: attend(q, k, v, TABLES[0], CU_K[0]).square().sum())

    queries = torch.stack([q, q.cos()])
    expected = [gradient(lambda *x: _attend(fa.reference, *x))(k, q) for q in queries]
    assert_close(func.vmap(gradient(exported), (None, 0))(k, queries), torch.stack(expected))


@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize("entry", [5, -1, 2**32 + 1])
def test_a_block_outside_the_pool_is_refused(recorded, entry):
    q, k, v = _tensors()
    table = TABLES[0].clone()
    table[2, 1] = entry
    with pytest.raises(ValueError, match="block_table must be at least 0 and below 5"):
        _attend(fa, q.requires_grad_(recorded), k, v, table)
