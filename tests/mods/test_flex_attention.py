"""`flex_attention` beside torch's own, on attn-gym's masks and score functions."""

import inspect

import pytest
import torch
from torch.nn.attention import flex_attention as torch_flex
from torch.nn.attention.flex_attention import BlockMask, create_block_mask
from torch.testing import assert_close

import flash_attn_func as fa

from ..support.compare import curvatures, gradients
from ..support.gym import BATCH, HEADS, LENGTH, MASKS, REFUSED, SCORES
from ..support.tools import randn

pytestmark = [pytest.mark.usefixtures("_on_tiled"), pytest.mark.filterwarnings("ignore")]


@pytest.fixture(autouse=True)
def _uncompiled(monkeypatch):
    """torch's function first traces its arguments, which takes seconds and changes no value."""
    if hasattr(torch_flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG"):
        monkeypatch.setattr(torch_flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)
    torch.compiler.reset()


def heads_first(kv_heads=HEADS, kv_batch=BATCH):
    return randn(BATCH, HEADS, LENGTH, 8), *randn(2, kv_batch, kv_heads, LENGTH, 8)


def reference(q, k, v, **mods):
    tensors = (x.transpose(1, 2) for x in (q, k, v))
    return fa.reference.flash_attn_func(*tensors, **mods).transpose(1, 2)


def blocks(mask_mod, batch=BATCH, heads=HEADS):
    return create_block_mask(mask_mod, batch, heads, LENGTH, LENGTH, "cpu", BLOCK_SIZE=16)


@pytest.mark.parametrize("name", MASKS)
def test_the_masks_of_attn_gym(name):
    mask_mod, tensors = MASKS[name](), heads_first()
    block_mask = blocks(mask_mod)
    expected = torch_flex.flex_attention(*tensors, block_mask=block_mask)
    assert_close(fa.flex_attention(*tensors, block_mask=block_mask), expected)
    bare = fa.flash_attn_func(*(x.transpose(1, 2) for x in tensors), mask_mod=mask_mod)
    assert_close(bare.transpose(1, 2), expected)
    for derivative in (gradients, curvatures):
        assert_close(
            derivative(lambda *x: (fa.flex_attention(*x, block_mask=block_mask),), tensors),
            derivative(lambda *x: (reference(*x, mask_mod=mask_mod),), tensors),
        )


@pytest.mark.parametrize("name", SCORES)
def test_the_score_functions_of_attn_gym(name):
    make, shapes = SCORES[name]
    tensors = (*heads_first(), *(randn(*shape) for shape in shapes))

    def with_mod(attend):
        return lambda q, k, v, *learned: (attend(q, k, v, score_mod=make(*learned)),)

    ours = with_mod(fa.flex_attention)
    # torch 2.6's own function fails on an index that mixes tensors and ints.
    torch_fails = name == "graphormer edge" and torch.__version__ < "2.7"
    oracle = with_mod(reference if torch_fails else torch_flex.flex_attention)
    assert_close(ours(*tensors), oracle(*tensors))
    for derivative in (gradients, curvatures):
        assert_close(derivative(ours, tensors), derivative(with_mod(reference), tensors))


@pytest.mark.parametrize("name", REFUSED)
def test_what_we_refuse_of_attn_gym(name):
    make, message = REFUSED[name]
    with pytest.raises(ValueError, match=message):
        fa.flash_attn_func(*(x.transpose(1, 2) for x in heads_first()), **make())


def test_the_signature_is_torchs():
    ours, theirs = (
        inspect.signature(f).parameters for f in (fa.flex_attention, torch_flex.flex_attention)
    )
    assert [(n, p.default, p.kind) for n, p in theirs.items()] == [
        (n, p.default, p.kind) for n, p in ours.items()
    ][: len(theirs)]


@pytest.mark.parametrize("tokens_first", [False, True])
def test_options_and_layout_are_torchs(tokens_first):
    q, k, v = heads_first(kv_heads=1)
    q = q.transpose(1, 2).contiguous().transpose(1, 2) if tokens_first else q
    options = {"scale": 0.7, "enable_gqa": True, "return_lse": True, "kernel_options": {}}
    options["block_mask"] = blocks(lambda b, h, i, j: j < i, None, None)
    found, expected = (
        f(q, k, v, **options) for f in (fa.flex_attention, torch_flex.flex_attention)
    )
    assert_close(found, expected)
    assert found[0].stride() == q.stride()


def test_keys_that_the_batch_shares():
    q, k, v = heads_first(kv_batch=1)
    mask_mod = MASKS["causal"]()

    def expanded(q, k, v):
        return (reference(q, k.expand_as(q), v.expand_as(q), mask_mod=mask_mod),)

    found = gradients(lambda *x: (fa.flex_attention(*x, block_mask=blocks(mask_mod)),), (q, k, v))
    assert_close(found, gradients(expanded, (q, k, v)))


@pytest.mark.skipif(not hasattr(torch_flex, "AuxRequest"), reason="this torch has no return_aux")
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_auxiliary_results(dtype):
    """torch gives no max_scores on the CPU."""
    q, k, v = (x.to(dtype) for x in heads_first())
    options = {
        "score_mod": lambda s, b, h, i, j: torch.where(i == 3, -1e30, torch.where(i == 4, 0, s)),
        "block_mask": blocks(lambda b, h, i, j: j < i),
    }
    request = torch_flex.AuxRequest(lse=True, max_scores=True)
    out, found = fa.flex_attention(q, k, v, **options, return_aux=request)
    request = torch_flex.AuxRequest(lse=True)
    expected, aux = torch_flex.flex_attention(q, k, v, **options, return_aux=request)
    assert_close((out, found.lse), (expected, aux.lse))
    i, j = torch.arange(LENGTH)[:, None], torch.arange(LENGTH)
    scores = options["score_mod"](q @ k.mT / 8**0.5, 0, 0, i, j).masked_fill(j >= i, -torch.inf)
    assert_close(found.max_scores, scores.amax(-1))


def test_a_block_mask_means_its_blocks_and_its_function_only_in_partial_ones():
    one = torch.ones(1, 1, 4, dtype=torch.int32)
    diagonal = torch.arange(4, dtype=torch.int32).view(1, 1, 4, 1).expand(1, 1, 4, 4)
    block_mask = BlockMask.from_kv_blocks(
        one, diagonal, one, (diagonal + 2) % 4, BLOCK_SIZE=16, mask_mod=lambda b, h, i, j: i >= j
    )

    def meaning(b, h, i, j):
        return ((i // 16 == j // 16) & (i >= j)) | ((i // 16 + 2) % 4 == j // 16)

    tensors = heads_first()
    found = fa.flex_attention(*tensors, block_mask=block_mask)
    assert_close(found, reference(*tensors, mask_mod=meaning))


def test_a_mask_may_change_its_arguments_in_place():
    def mask_mod(b, h, i, j):
        h *= 0
        return i >= j

    block_mask, tensors = blocks(lambda b, h, i, j: (i >= j) & (j // 16 >= h)), heads_first()
    expected = fa.flex_attention(*tensors, block_mask=block_mask)
    block_mask.mask_mod = mask_mod
    assert_close(fa.flex_attention(*tensors, block_mask=block_mask), expected)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"block_mask": torch.ones(2, 2)}, TypeError, "block_mask must be a BlockMask, got Tensor"),
        ({"query": randn(BATCH, HEADS, 5, 8)}, ValueError, r"block_mask .*\(5, 64\), got \(64, 64"),
        ({"query": randn(3, HEADS, LENGTH, 8)}, ValueError, "block_mask .* 3 for its batch, got 2"),
        ({"query": randn(HEADS, LENGTH, 8)}, ValueError, r"query must have shape \(batch, heads"),
        ({"key": randn(BATCH, 1, LENGTH, 8)}, ValueError, "enable_gqa=True, got 2 and 1"),
        ({"scale": "1"}, TypeError, "scale .*'1'"),
        ({"return_lse": True, "return_aux": ()}, ValueError, "return_lse.*return_aux"),
    ],
)
def test_bad_arguments(changes, error, message):
    good = dict(zip(("query", "key", "value"), heads_first(), strict=True))
    with pytest.raises(error, match=message):
        fa.flex_attention(**good | {"block_mask": blocks(MASKS["causal"]())} | changes)


@pytest.mark.parametrize("mask_mod", [None, lambda b, h, i, j: i >= j], ids=["full", "causal"])
def test_an_idle_slot_of_paged_attention_gives_zeros(mask_mod):
    from torch.nn.attention.experimental._paged_attention import PagedAttention

    q, k, v = randn(3, 2, 2, 32, 8)
    pages, pools = PagedAttention(4, 16, 2, device="cpu"), randn(2, 1, 2, 64, 8)
    pages.reserve(torch.tensor([1]), torch.tensor([32]))
    slots = (pages.page_table[1, :2, None] * 16 + torch.arange(16)).flatten()
    pools[:, :, :, slots] = torch.stack([k[1:], v[1:]])
    logical = create_block_mask(mask_mod or torch_flex.noop_mask, 2, 1, 32, 32, "cpu", 16)
    out = fa.flex_attention(q, *pools, block_mask=pages.convert_logical_block_mask(logical))
    assert not out[0].any()
    assert_close(out[1:], reference(q[1:], k[1:], v[1:], mask_mod=mask_mod))


E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@pytest.mark.parametrize(
    "dtypes",
    [
        (torch.float32, E4M3, E5M2),
        (torch.float64, torch.float32, torch.bfloat16),
        (torch.bfloat16, E4M3, E4M3),
        (torch.bfloat16, torch.float16, torch.float32),
        (E4M3, E4M3, E4M3),
    ],
    ids=str,
)
def test_keys_and_values_of_other_dtypes(dtypes):
    tensors = [x.to(dtype) for x, dtype in zip(randn(3, 2, 2, 9, 8), dtypes, strict=True)]

    def results(attend, tensors):
        leaves = [x.clone().requires_grad_() for x in tensors]
        out = attend(*leaves)
        _, tangent = torch.func.jvp(attend, tuple(tensors), tuple(tensors))
        return out, tangent, *torch.autograd.grad(out.double().sum(), leaves)

    working = torch.bfloat16 if dtypes[0] is E4M3 else dtypes[0]
    actual = results(fa.flex_attention, tensors)
    assert [x.dtype for x in actual] == [dtypes[0], dtypes[0], *dtypes]
    for found, exact in zip(actual, results(reference, [x.double() for x in tensors]), strict=True):
        rounding = max(torch.finfo(found.dtype).eps, 8 * torch.finfo(working).eps)
        assert_close(found.double(), exact, rtol=0, atol=rounding * float(exact.abs().max()))
