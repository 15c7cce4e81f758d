"""The SDPA drop-in on jagged nested tensors, against torch's SDPA on each sequence."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.nested import nested_tensor_from_jagged
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import flash_attn_func as fa
from flash_attn_func import scaled_dot_product_attention as sdpa

from ..support.tools import Calls, randn

OFFSETS, KEY_OFFSETS = torch.tensor([0, 3, 3, 8]), torch.tensor([0, 5, 7, 9])


@pytest.fixture(autouse=True)
def _nothing_goes_round_us():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*quadratic memory")
        yield


def jagged(values, offsets=OFFSETS, lengths=None):
    return nested_tensor_from_jagged(values, offsets, lengths).transpose(1, 2)


def assert_like_each_sequence(q, k, v, **options):
    out = sdpa(q, k, v, **options)
    assert out.shape[:-1] == q.shape[:-1]
    for actual, *sequence in zip(*(x.unbind() for x in (out, q, k, v)), strict=True):
        assert_close(actual, F.scaled_dot_product_attention(*sequence, **options))


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("offsets", [OFFSETS, KEY_OFFSETS], ids=["self", "cross"])
@pytest.mark.parametrize(("kv_heads", "enable_gqa"), [(4, False), (1, False), (2, True)])
def test_values(is_causal, offsets, kv_heads, enable_gqa):
    k, v = (jagged(randn(int(offsets[-1]), kv_heads, dim), offsets) for dim in (8, 6))
    options = {"is_causal": is_causal, "enable_gqa": enable_gqa, "scale": 0.3}
    assert_like_each_sequence(jagged(randn(8, 4, 8)), k, v, **options)


def test_it_is_one_packed_pass_with_torchs_result():
    x = jagged(randn(9, 2, 8), KEY_OFFSETS)
    with fa.replace_sdpa(), Calls() as calls:
        out = F.scaled_dot_product_attention(x, x, x)
    assert calls.counts["forward"] == 1
    assert calls.problems["forward"].packed
    assert_close((out + x).values(), (F.scaled_dot_product_attention(x, x, x) + x).values())


def test_without_heads_and_with_the_heads_first_in_memory():
    x = nested_tensor_from_jagged(randn(8, 4), OFFSETS)
    assert_like_each_sequence(x, x, x, is_causal=True)
    x = nested_tensor_from_jagged(randn(2, 8, 4), OFFSETS, jagged_dim=2)
    assert_like_each_sequence(x, x, x, is_causal=True)


@pytest.mark.parametrize("is_causal", [False, True])
def test_holes_are_not_read(is_causal):
    values = randn(9, 2, 8)
    values[[0, 3, 4, 8]] = torch.nan
    x = jagged(values, torch.tensor([1, 5, 9]), torch.tensor([2, 3]))
    whole = jagged(randn(9, 2, 8), torch.tensor([0, 5, 9]))
    assert_like_each_sequence(x, x, x, is_causal=is_causal)
    assert_like_each_sequence(whole, x, x, is_causal=is_causal)


def test_dropout():
    x, ones = jagged(randn(8, 2, 8)), jagged(torch.ones(8, 2, 8, dtype=torch.float64))
    assert sdpa(x, x, ones, dropout_p=0.5).values().std() > 0.1
    assert not sdpa(x, x, x, dropout_p=1.0).values().any()


def each_sequence(x):
    with sdpa_kernel(SDPBackend.MATH):
        parts = x.split(OFFSETS.diff().tolist(), 1)
        return torch.cat(
            [F.scaled_dot_product_attention(p, p.sin(), p, None, 0, True) for p in parts], 1
        )


def test_derivatives_by_autograd_to_third_order():
    """Forward mode and torch.func do not work with nested tensors."""

    def derivatives(attend, x, direction):
        results = [attend(x.requires_grad_()).sin()]
        for _ in range(3):
            results += torch.autograd.grad(results[-1], x, direction, create_graph=True)
        return results

    x, direction = (jagged(values).detach() for values in randn(2, 8, 2, 4))
    expected = derivatives(each_sequence, x.values().clone(), direction.values())
    actual = derivatives(lambda x: sdpa(x, x.sin(), x, is_causal=True), x, direction)
    assert_close([result.values() for result in actual], expected)


def test_a_layer_trains_as_on_torchs_attention():
    def gradient(attend):
        heads = F.linear(tokens, weight).unflatten(-1, (2, 4)).transpose(1, 2)
        out = attend(heads, heads, heads)
        merged = out.transpose(1, 2).flatten(-2) + tokens
        loss = F.linear(merged, weight).values().sin().sum() + out.unbind()[1].sum()
        return torch.autograd.grad(loss, weight)

    weight = randn(8, 8, requires_grad=True)
    tokens = nested_tensor_from_jagged(randn(9, 8), KEY_OFFSETS)
    assert_close(gradient(sdpa), gradient(F.scaled_dot_product_attention))


@pytest.mark.parametrize("edited", ["query", "result"])
def test_an_edit_before_the_backward_pass_is_noticed(edited):
    x = jagged(randn(8, 2, 4)).detach().requires_grad_()
    query = x * 1
    out = sdpa(query, x, x)
    with torch.no_grad():
        (query if edited == "query" else out).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.values().sum().backward()


def test_a_compiled_step():
    def step(attend):
        x = jagged(randn(8, 2, 4, generator=torch.Generator().manual_seed(0))).detach()
        out = attend(x.requires_grad_(), x, x, is_causal=True)
        return out.values(), torch.autograd.grad(out.values().sin().sum(), x)[0].values()

    assert_close(step(torch.compile(sdpa, backend="aot_eager", fullgraph=True)), step(sdpa))


def test_bad_arguments():
    x, other = jagged(randn(8, 4, 8)), jagged(randn(8, 4, 8), torch.tensor([0, 2, 3, 8]))
    narrow = jagged(randn(8, 2, 8))
    with pytest.raises(ValueError, match="attn_mask must be None with jagged tensors"):
        sdpa(x, x, x, torch.ones(8, 8))
    with pytest.raises(ValueError, match="offsets of key and value"):
        sdpa(x, x, other)
    with pytest.raises(ValueError, match="unless enable_gqa=True, got 4 and 2"):
        sdpa(x, narrow, narrow)
    assert_like_each_sequence(x, x, jagged(randn(8, 4, 8), OFFSETS.clone()))
