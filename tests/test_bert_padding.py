"""The padding helpers, against flash-attn's own and under the transforms that those refuse."""

import importlib

import pytest
import torch
from torch import func

import flash_attn_func as fa
from flash_attn_func import bert_padding
from flash_attn_func.bert_padding import index_first_axis, pad_input, unpad_input

from .simulators import simulated_gpu

MASK = torch.tensor([[1, 1, 1, 0, 0], [0, 0, 0, 0, 0], [0, 1, 1, 1, 1]])
UNUSED = torch.tensor([[0, 0, 0, 1, 0], [1, 0, 0, 0, 0], [0, 0, 0, 0, 0]])
LENGTHS = torch.tensor([[2, 2, 0, 0, 0], [5, 0, 0, 0, 0], [1, 0, 0, 0, 0]])


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("unpad_input", (MASK,)),
        ("unpad_input", (MASK.bool(),)),
        ("unpad_input", (MASK, UNUSED)),
        ("unpad_input_for_concatenated_sequences", (LENGTHS,)),
        ("index_first_axis", (torch.tensor([2, 0]),)),
        ("index_first_axis_residual", (torch.tensor([2, 0]),)),
        ("index_put_first_axis", (torch.tensor([4, 0, 2]), 6)),
        ("pad_input", (torch.tensor([4, 0, 2]), 2, 3)),
    ],
)
def test_same_as_flash_attn(name, arguments):
    with simulated_gpu("flash_attn_2"):
        theirs = importlib.import_module("flash_attn.bert_padding")
    x = torch.randn(3, 5, 2, 4, requires_grad=True)

    def results(module):
        result = getattr(module, name)(x, *arguments)
        parts = result if isinstance(result, tuple) else (result,)
        loss = sum(part.sin().sum() for part in parts if getattr(part, "requires_grad", False))
        return result, torch.autograd.grad(loss, x)

    torch.testing.assert_close(results(bert_padding), results(theirs))


def through_packed(x):
    tokens, indices, offsets, longest, _ = unpad_input(x, MASK)
    out = fa.flash_attn_varlen_func(tokens, tokens, tokens, offsets, offsets, longest, longest)
    return pad_input(out, indices, 3, 5)


def through_padded(x):
    return fa.reference.flash_attn_func(x, x, x, q_segment_ids=MASK - 1)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: func.vmap(func.grad(f)),
        lambda f: lambda xs: func.jvp(func.grad(f), (xs[0],), (xs[1],)),
        lambda f: lambda xs: func.jacfwd(f)(xs[0]),
    ],
    ids=["vmap of grad", "hvp", "jacfwd"],
)
def test_under_transforms(transform):
    xs = torch.randn(2, 3, 5, 1, 2, dtype=torch.float64)
    actual, expected = (
        transform(lambda x, attend=attend: attend(x).sin().sum())(xs)
        for attend in (through_packed, through_padded)
    )
    torch.testing.assert_close(actual, expected)


def test_repeated_indices_add_their_gradients():
    gradient = func.grad(lambda x: index_first_axis(x, torch.tensor([1, 1])).sum())(
        torch.ones(2, 1)
    )
    assert gradient.tolist() == [[0], [2]]


@pytest.mark.parametrize("shape", [(0, 5), (3, 5)])
def test_no_tokens(shape):
    tokens, indices, offsets, longest, _ = unpad_input(torch.ones(*shape, 2), torch.zeros(shape))
    assert (tokens.shape, offsets.tolist(), longest) == ((0, 2), [0] * (shape[0] + 1), 0)
    assert torch.equal(pad_input(tokens, indices, *shape), torch.zeros(*shape, 2))


def test_token_ids_and_int32_indices():
    ids = torch.arange(15).view(3, 5)
    tokens, indices, *_ = unpad_input(ids, MASK)
    assert torch.equal(pad_input(tokens, indices.int(), 3, 5), ids * MASK)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: unpad_input(x, MASK[:, :4]), r"attention_mask must have shape .* \(3, 4\)"),
        (lambda x: unpad_input(x, MASK, UNUSED[0]), "unused_mask must have shape"),
        (lambda x: pad_input(x, torch.tensor([0]), 3, 5), "indices must name one row for each"),
        (lambda x: index_first_axis(x, MASK), "indices must be 1-D"),
        (lambda x: bert_padding.unpad_input_for_concatenated_sequences(x, 2 * LENGTHS), "fit in 5"),
        (lambda x: func.vmap(unpad_input)(x[:, None], MASK[:, None]), "q_segment_ids"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(3, 5, 2))
