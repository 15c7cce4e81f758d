"""The masks built for transformers, against the dense ones that it builds for eager attention."""

from unittest import mock

import pytest
import torch
import transformers
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from transformers import masking_utils

from flash_attn_func.integrations._transformers.mask import build_mask
from flash_attn_func.integrations._transformers.mask_pattern import _Record
from flash_attn_func.integrations.transformers import packed_attention_mask, register

CREATORS = [
    masking_utils.create_causal_mask,
    masking_utils.create_sliding_window_causal_mask,
    masking_utils.create_chunked_causal_mask,
    masking_utils.create_bidirectional_mask,
    masking_utils.create_bidirectional_sliding_window_mask,
]


def create(creator, implementation, length, variant, size=3):
    register()
    config = transformers.LlamaConfig(
        sliding_window=size, attention_chunk_size=size, attn_implementation=implementation
    )
    return creator(
        config, torch.empty(2, length, 0), **{"attention_mask": None, "cache": None} | variant
    )


def variant_of(name, length):
    index = torch.arange(length)
    positions = torch.stack([index % 7, index % 5])
    blocks = torch.where(index % 5 < 3, index // 5, -1).expand(2, -1)
    return {
        "plain": {},
        "padded": {"attention_mask": torch.stack([index >= 2, index % 4 != 3])},
        "packed": {"position_ids": positions},
        "or overlay": {"or_mask_function": lambda b, h, q, k: k == 9},
        "and overlay": {"and_mask_function": lambda b, h, q, k: (q - k) % 2 == 0},
        "blocks": {"block_sequence_ids": blocks},
        "packed blocks": {"position_ids": positions, "block_sequence_ids": blocks},
    }[name]


def visible_pairs(mask, length):
    """With equal scores and one-hot values, the output marks the keys that each query sees."""
    attention = transformers.AttentionInterface()["func_attention"]
    zeros, one_hot = torch.zeros(2, 1, length, 1), torch.eye(length).expand(2, 1, -1, -1)
    return attention(torch.nn.Module(), zeros, zeros, one_hot, mask)[0][:, :, 0] > 0


def assert_same_pairs(creator, variant, size=3, build=create):
    ours, dense = (
        function(creator, name, 12, variant_of(variant, 12), size)
        for function, name in ((build, "func_attention"), (create, "eager"))
    )
    expected = torch.ones(2, 12, 12, dtype=torch.bool) if dense is None else dense[:, 0] == 0
    has_a_key = expected.any(2)
    assert torch.equal(visible_pairs(ours, 12)[has_a_key], expected[has_a_key])
    return ours


@pytest.mark.parametrize("size", [1, 3, 10**6])
@pytest.mark.parametrize("variant", ["plain", "padded", "packed"])
@pytest.mark.parametrize("creator", CREATORS)
def test_stock_patterns_are_exact_and_linear_in_length(creator, variant, size):
    assert_same_pairs(creator, variant, size)
    mask = create(creator, "func_attention", 4096, variant_of(variant, 4096), size)
    assert mask is None or mask.numel() <= 64 * 4096


@pytest.mark.parametrize("variant", ["or overlay", "and overlay", "blocks", "packed blocks"])
@pytest.mark.parametrize("creator", CREATORS)
def test_overlays_are_never_ignored(creator, variant):
    assert_same_pairs(creator, variant)


LOOK_ALIKES = {
    "reversed": (lambda: lambda b, h, q, k: q <= k, None),
    "another bound": (lambda: lambda b, h, q, k: q >= 3, None),
    "another window": (lambda: masking_utils.sliding_window_causal_mask_function(2), 4),
    "another band": (lambda: masking_utils.sliding_window_bidirectional_mask_function(2), 4),
    "another result": (lambda: lambda b, h, q, k: (k <= q, k)[1].bool(), None),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_function_that_resembles_a_stock_one_keeps_its_meaning(name, compiled):
    make, size = LOOK_ALIKES[name]

    def build():
        return build_mask(2, 12, 12, mask_function=make(), local_size=size)

    register()
    torch.compiler.reset()
    mask = (torch.compile(build, backend="eager", fullgraph=True) if compiled else build)()
    expected = make()(0, 0, torch.arange(12)[:, None], torch.arange(12)).expand(2, 12, 12)
    has_a_key = expected.any(2)
    assert torch.equal(visible_pairs(mask, 12)[has_a_key], expected[has_a_key])


def test_packing_tables_that_disagree_are_refused():
    positions, texts = torch.tensor([[0, 2, 1]]), torch.zeros(1, 3, dtype=torch.long)
    causal = masking_utils.causal_mask_function
    function = masking_utils.and_masks(
        masking_utils.remap_positions_for_packed_sequence(causal, positions),
        masking_utils.packed_sequence_mask_function(texts),
    )
    with pytest.raises(ValueError, match="do not continue their packed sequence"):
        build_mask(1, 3, 3, mask_function=function)


def compiled_create(creator, name, length, variant, size):
    config = transformers.LlamaConfig(
        sliding_window=size, attention_chunk_size=size, attn_implementation=name
    )
    register()
    torch.compiler.reset()
    arguments = {"attention_mask": None, "cache": None} | variant
    compiled = torch.compile(
        lambda x: creator(config, x, **arguments), backend="eager", fullgraph=True
    )
    return compiled(torch.empty(2, length, 0))


@pytest.mark.parametrize("creator", CREATORS)
def test_patterns_are_recognised_under_compilation(creator):
    assert assert_same_pairs(creator, "packed", build=compiled_create).dtype is torch.int32


def test_an_overlay_is_kept_under_compilation():
    assert_same_pairs(CREATORS[0], "packed blocks", build=compiled_create)


def options_for(mask):
    """What a layer passes to `flash_attn_func`."""
    name = "flash_attn_func.integrations._transformers.attention.flash_attn_func"
    with mock.patch(name, side_effect=lambda q, k, v, **options: v) as attend:
        visible_pairs(mask, 12)
    return attend.call_args.kwargs


@pytest.mark.parametrize("variant", [{}, {"attention_mask": torch.ones(2, 12, dtype=torch.long)}])
def test_a_causal_mask_without_padding_leaves_the_vendor_kernels_usable(variant):
    given = options_for(create(CREATORS[1], "func_attention", 12, variant))
    assert given["window_size"] == (2, 0)
    assert not any(isinstance(value, torch.Tensor) for value in given.values())


def test_padding_becomes_a_mask_of_the_keys():
    variant = variant_of("padded", 12)
    given = options_for(create(CREATORS[0], "func_attention", 12, variant))
    assert torch.equal(given["attn_mask"], variant["attention_mask"][:, None, None])
    assert "kv_segment_ids" not in given


@pytest.mark.parametrize("creator", [CREATORS[0], CREATORS[3]])
def test_a_graph_traced_without_padding_still_hides_it(creator):
    def pairs(attention_mask):
        mask = create(creator, "func_attention", 12, {"attention_mask": attention_mask})
        return visible_pairs(mask, 12)

    padded = variant_of("padded", 12)["attention_mask"]
    graph = make_fx(pairs)(torch.ones_like(padded))
    assert torch.equal(graph(padded), pairs(padded))


@pytest.mark.parametrize("method", ["__enter__", "__exit__"])
def test_an_interrupt_while_a_function_is_recorded_leaves_no_mode(method):
    original, interrupts = getattr(TorchFunctionMode, method), [KeyboardInterrupt]

    def interrupted(mode, *arguments):
        if not interrupts:
            return original(mode, *arguments)
        if method == "__enter__":
            original(mode)
        raise interrupts.pop()

    with mock.patch.object(_Record, method, interrupted), pytest.raises(KeyboardInterrupt):
        create(CREATORS[1], "func_attention", 12, {})
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def test_a_compact_mask_cannot_be_added_to_scores():
    mask = create(CREATORS[0], "func_attention", 12, variant_of("padded", 12))
    with pytest.raises(RuntimeError, match="must match"):
        torch.zeros(2, 2, 12, 12) + mask[:, :, :, :12]


def test_packed_mask_accepts_lists_and_one_row():
    expected = packed_attention_mask(torch.tensor([[0, 1, 0]]), torch.tensor([[True, True, False]]))
    assert torch.equal(packed_attention_mask([0, 1, 0], [1, 1, 0]), expected)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((torch.zeros(2, 3),), TypeError, "position_ids must hold integers"),
        ((torch.zeros(3, 2, 4).long(),), ValueError, r"position_ids .* \(3, 2, 4\)"),
        ((torch.zeros(2, 4).long(), torch.ones(2, 3)), ValueError, r"attention_mask .* \(2, 3\)"),
    ],
)
def test_packed_mask_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        packed_attention_mask(*arguments)
