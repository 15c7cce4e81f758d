"""vmap equals a loop, in one operator call for each pass."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import func, nn
from torch.testing import assert_close

import flash_attn_func as fa

from ..support.cases import ALL_FEATURES, cases
from ..support.compare import curvatures, func_gradients, outputs, tangents
from ..support.tools import Calls, assert_like_reference, qkv, randn

SIZE = 2


def variant(name, tensor, index):
    """A valid but different value of an argument for each sample."""
    if index == 0:
        return tensor
    if name.startswith("cu_seqlens"):
        return (tensor - index).clamp(min=0)
    if tensor.is_floating_point():
        return tensor * (1 + index / 4)
    return tensor + index if name == "q_offset" else tensor.roll(index, -1)


def looped(function, arguments, in_dims):
    samples = [
        function(
            *(t if d is None else t.select(d, i) for t, d in zip(arguments, in_dims, strict=True))
        )
        for i in range(SIZE)
    ]
    return tuple(torch.stack(column) for column in zip(*samples, strict=True))


@pytest.mark.parametrize("derivative", [outputs, func_gradients, tangents, curvatures])
@given(case=cases(features=ALL_FEATURES - {"dropout"}, max_length=12), data=st.data())
def test_any_subset_at_any_axis_nested(derivative, case, data):
    differentiable, fixed = case.arguments()
    tensors = differentiable | {n: t for n, t in fixed.items() if isinstance(t, torch.Tensor)}
    names, attend = list(tensors), getattr(fa, case.name)

    def function(*values):
        given = fixed | dict(zip(names, values, strict=True))

        def of_differentiable(*primals):
            result = attend(**(given | dict(zip(differentiable, primals, strict=True))))
            return result if isinstance(result, tuple) else (result,)

        with Calls() as calls:
            result = derivative(of_differentiable, values[: len(differentiable)])
        counts.append(calls.counts)
        return result

    counts, mapped, loop = [], function, function
    for _ in range(data.draw(st.integers(1, 2), label="depth")):
        chosen = data.draw(st.sets(st.sampled_from(names), min_size=1), label="mapped")
        in_dims = tuple(
            data.draw(st.integers(0, tensors[n].dim()), label=n) if n in chosen else None
            for n in names
        )
        for name, dim in zip(names, in_dims, strict=True):
            if dim is not None:
                samples = [variant(name, tensors[name], i) for i in range(SIZE)]
                tensors[name] = torch.stack(samples, dim)
        mapped = func.vmap(mapped, in_dims)
        loop = lambda *values, f=loop, dims=in_dims: looped(f, values, dims)  # noqa: E731
    assert_close(mapped(*tensors.values()), loop(*tensors.values()))
    assert counts[0] == counts[1]  # the mapped call made as many as one sample's


@pytest.mark.parametrize("mask_batch", [1, 3])
def test_a_shared_mask_is_not_copied(mask_batch):
    q, k, v = qkv(batch=3)
    mask, queries = randn(mask_batch, 1, 6, 6), randn(5, 2, *q.shape)

    def mapped(module):
        loss = func.grad(lambda q: module.flash_attn_func(q, k, v, attn_mask=mask).square().sum())
        return func.vmap(func.vmap(loss))(queries)

    with Calls() as calls:
        mapped(fa)
    assert calls.counts == {"forward": 1, "backward": 1}
    for problem in calls.problems.values():
        assert problem.mask.shape == (1, 1, *mask.shape)
        assert problem.mask.data_ptr() == mask.data_ptr()
    assert_like_reference(mapped)


def test_gradient_of_a_shared_mask_around_vmap():
    q, k, v = qkv(batch=3)
    mask, queries = randn(3, 1, 6, 6), randn(5, *q.shape)

    def gradient(module):
        def loss(mask):
            mapped = func.vmap(lambda q: module.flash_attn_func(q, k, v, attn_mask=mask))
            return mapped(queries).square().sum()

        return func.grad(loss)(mask)

    assert_like_reference(gradient)


def test_mapped_offsets_and_max_seqlen_tensor():
    q, k, v = qkv(9, batch=None)
    offsets = torch.tensor([[0, 4, 9], [0, 1, 7]])

    def attend(cu, module=fa):
        longest = cu.diff().max() if module is fa else 9
        return module.flash_attn_varlen_func(q, k, v, cu, cu, longest, longest, causal=True)

    assert_close(
        func.vmap(attend)(offsets), torch.stack([attend(c, fa.reference) for c in offsets])
    )


def test_vmap_300_over_batch_300():
    q, k, v = (randn(300, 300, 2, 1, 2) for _ in range(3))
    assert_like_reference(lambda module: func.vmap(module.flash_attn_func)(q, k, v))


def test_empty_vmap():
    q, k, v = qkv()
    result = func.vmap(fa.flash_attn_func, (0, None, None))(q.expand(0, *q.shape), k, v)
    assert result.shape == (0, *q.shape)


class Layer(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.attend = module.flash_attn_qkvpacked_func
        self.project = nn.Linear(5, 24, dtype=torch.float64)

    def forward(self, x):
        return self.attend(self.project(x).unflatten(-1, (3, 2, 4)), causal=True)


def test_ensemble_gradients():
    x = randn(2, 7, 5)
    parameters, _ = func.stack_module_state([Layer(fa) for _ in range(3)])

    def gradients(module):
        layer = Layer(module)
        loss = func.grad(lambda p: func.functional_call(layer, p, x).square().sum())
        return func.vmap(loss)(parameters)

    assert_like_reference(gradients)
