"""One program, run on torch's SDPA and on the drop-in: whatever works there works alike here."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import func
from torch.testing import assert_close

from flash_attn_func import scaled_dot_product_attention as sdpa
from tests.support.compare import assert_accurate, probes
from tests.support.tools import Calls

from .test_sdpa import unfused


@dataclass
class Program:
    shapes: list  # of the query, key and value
    orders: list  # their axes, as they lie in memory
    expanded: int | None  # an axis of the query with stride 0
    mask: str | None
    mask_shape: list
    options: dict
    afterwards: str | None
    cached: str | None  # what was made under inference mode

    def run(self, attention, dtype=torch.float32):
        """The result, its strides, and the gradients."""
        torch.manual_seed(0)
        tensors = {}
        for name, shape, order in zip("qkv", self.shapes, self.orders, strict=True):
            with torch.inference_mode(self.cached == name):
                stored = torch.randn([shape[axis] for axis in order]).to(dtype)
                tensors[name] = stored.movedim(list(range(len(shape))), order)
        if self.expanded is not None:
            tensors["q"] = tensors["q"].narrow(self.expanded, 0, 1).expand(self.shapes[0])
        with torch.inference_mode(self.cached == "mask"):
            mask = torch.randn(self.mask_shape).to(dtype)
            if self.mask == "bool":
                mask = mask < 0.5
                mask[..., 0] = True
        leaves = [x.requires_grad_() for x in tensors.values() if not x.is_inference()]
        if self.mask == "learnt" and not mask.is_inference():
            leaves.append(mask.requires_grad_())

        out = attention(*tensors.values(), mask if self.mask else None, **self.options)
        strides = [stride for stride, size in zip(out.stride(), out.shape, strict=True) if size > 1]
        if self.afterwards == "edit the result":
            out *= 2
        elif self.afterwards == "refill the mask" and not mask.requires_grad:
            with torch.inference_mode(mask.is_inference()):
                mask.zero_()
        return out, strides, torch.autograd.grad(out, leaves, probes([out], 1))


@st.composite
def programs(draw):
    def rarely(*values):
        return draw(st.sampled_from([values[0]] * 3 * len(values) + list(values[1:])))

    leading = [draw(st.sampled_from([2, 2, 4, 1])) for _ in range(rarely(2, 0, 1, 1, 3))]
    length_q, length_k = draw(st.integers(1, 5)), draw(st.integers(1, 5))
    options = {"scale": rarely(None, 0.7), "dropout_p": rarely(0.0, 1e-12)}  # drops nothing
    kv_leading = [rarely(size, 1) for size in leading]
    if leading and rarely(False, True, True):
        options["enable_gqa"], kv_leading[-1] = True, max(1, leading[-1] // 2)
    shapes = [
        [*leading, length_q, 8],
        [*kv_leading, length_k, 8],
        [*kv_leading, length_k, rarely(8, 3)],
    ]
    axes = list(range(len(leading) + 2))
    orders = [
        rarely([*draw(st.permutations(axes[:-1])), axes[-1]], draw(st.permutations(axes)))
        for _ in shapes
    ]
    mask = draw(st.sampled_from([None, None, "bool", "bool", "float", "float", "learnt"]))
    options["is_causal"] = mask is None and draw(st.booleans())
    mask_leading = [draw(st.sampled_from([size, 1])) for size in leading]
    return Program(
        shapes,
        orders,
        rarely(None, *axes[:-1]),
        mask,
        [*mask_leading[rarely(0, 1, 3) :], rarely(length_q, 1), length_k],
        options,
        draw(st.sampled_from([None, "edit the result", "refill the mask"])),
        rarely(None, "mask", "mask", "mask", "q", "k", "v"),
    )


@settings(max_examples=max(400, settings().max_examples))
@given(programs())
def test_a_program_cannot_tell_them_apart(program):
    try:
        _, their_strides, _ = program.run(F.scaled_dot_product_attention)
    except RuntimeError as error:
        if "inplace" not in str(error) and "Inference tensors" not in str(error):
            raise
        program.afterwards = program.cached = None  # torch forbids it, so programs do without
        _, their_strides, _ = program.run(F.scaled_dot_product_attention)
    out, strides, gradients = program.run(sdpa)
    assert strides == their_strides

    # torch's fused kernel has faults of its own, so its plain one in float64 decides the values.
    exact, _, exact_gradients = program.run(
        lambda *xs, **options: unfused(*(x if x is None else x.clone() for x in xs), **options),
        torch.float64,
    )
    for actual, expected in zip((out, *gradients), (exact, *exact_gradients), strict=True):
        assert_accurate(actual, expected)


def test_a_sequence_first_query_gives_a_result_that_views_back():
    x = torch.randn(5, 2, 3, 8).permute(1, 2, 0, 3)
    merged = sdpa(x, x, x).permute(2, 0, 1, 3).view(10, 24)
    assert_close(merged, unfused(x, x, x).permute(2, 0, 1, 3).reshape(10, 24))


def test_the_copy_of_an_expanded_mask_has_the_masks_own_size():
    x, mask = torch.randn(2, 3, 5, 8, requires_grad=True), torch.rand(5) < 0.7
    with Calls() as calls:
        sdpa(x, x, x, mask.expand(2, 3, 5, 5))
    kept = calls.problems["forward"].mask.untyped_storage()
    assert kept.nbytes() == 5
    assert kept.data_ptr() != mask.data_ptr()


def test_a_mask_is_not_copied_for_inference():
    x, mask = torch.randn(2, 3, 5, 8), torch.rand(5, 5) < 0.7
    with Calls() as calls:
        sdpa(x, x, x, mask)
    assert calls.problems["forward"].mask.data_ptr() == mask.data_ptr()


@pytest.mark.parametrize("mapped", [False, True])
def test_a_cached_mask_and_an_edited_result_under_transforms(mapped):
    with torch.inference_mode():
        mask = torch.ones(5, 5, dtype=torch.bool).tril()

    def gradient(attention):
        def layer(x):
            return attention(x, x, x, mask).mul_(2)

        return func.grad(lambda x: (func.vmap(layer) if mapped else layer)(x).sin().sum())(x)

    x = torch.randn(2, 3, 5, 8, dtype=torch.float64)[: None if mapped else 1].squeeze(0)
    assert_close(gradient(sdpa), gradient(unfused))
