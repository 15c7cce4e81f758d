"""A step over a KV cache on a vendor's kernel: what it launches besides, and its mending."""

from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import _disable_current_modes

import flash_attn_func as fa
from flash_attn_func._compat.flash_attn.kvcache import arguments
from flash_attn_func._core import value_checks

from ...simulators import flash_kernels, simulated_gpu
from ...support.compare import assert_accurate
from ...support.rotation import tables
from ...support.tools import qkv
from .test_launch_counts import Work

INSTALLED = "aten_cudnn", "flash_attn_2", "aten_flash", "aten_efficient", "triton"
ABSENT = "aten_cudnn", "aten_flash", "aten_efficient", "triton"


class WorkWithCopies(Work):
    """Beneath autograd, `to` and `contiguous` arrive as views even where they copy."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(operator, types, args, kwargs)
        is_one_view = operator.is_view and isinstance(result, torch.Tensor)
        if is_one_view and result.untyped_storage() is not args[0].untyped_storage():
            self.names.append(operator.name())
        return result


@contextmanager
def as_on_an_h100(backends):
    """The host reads no length, and sees nothing of what happens inside a simulated kernel."""
    from benchmarks.triton_dry_run import dry_run

    kernel = flash_kernels.fwd_kvcache

    def unseen(*operands):
        with _disable_current_modes():
            return kernel(*operands)

    with (
        simulated_gpu(*backends) as attention,
        mock.patch.object(flash_kernels, "fwd_kvcache", unseen),
        mock.patch.object(arguments, "_values_at_hand", return_value=[]),
        mock.patch.object(value_checks, "_ASSERTS_ARE_FINAL", ("cpu",)),
        dry_run("sm90") as triton,
    ):
        yield attention, triton


def layer(lengths, **options):
    q, k, v = qkv(1, dim=16, dtype=torch.bfloat16)
    _, *caches = qkv(256, dim=16, dtype=torch.bfloat16)
    return lambda: fa.flash_attn_with_kvcache(
        q, *caches, k, v, cache_seqlens=lengths, causal=True, **options
    )


def launches_of_a_later_layer(backends, variant):
    """The attention kernels, and all others."""
    with torch.inference_mode(variant == "inference tensor"):  # which has no version to follow
        lengths, options = torch.tensor([3, 5], dtype=torch.int32), {}
    if variant == "rotary":
        options["rotary_cos"], options["rotary_sin"] = tables(256, 8, torch.bfloat16)
    if variant == "pages":
        options["block_table"] = torch.tensor([[1, 0], [0, 1]], dtype=torch.int32)
    first, later = layer(lengths, **options), layer(lengths, **options)
    with as_on_an_h100(backends) as (attention, triton):
        first()
        attention.clear(), triton.clear()
        with WorkWithCopies() as work:
            later()
    others = [name for name in work.names if "attention" not in name]
    return list(attention), others + [kernel.name for kernel in triton]


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("backends", [INSTALLED, ABSENT], ids=["flash-attn", "torch alone"])
@pytest.mark.parametrize(
    ("variant", "most"), [("plain", 8), ("inference tensor", 13), ("rotary", 21), ("pages", 51)]
)
def test_launches_besides_attention(backends, variant, most):
    attention, others = launches_of_a_later_layer(backends, variant)
    if "flash_attn_2" in backends:
        assert attention == ["fwd_kvcache"]
    elif variant != "pages":  # which an older torch leaves to Triton
        assert attention == ["varlen_fwd"]
    assert len(others) <= most, others


@pytest.mark.usefixtures("compiler")
def test_lengths_are_checked_again_after_an_edit_and_always_read_afresh():
    lengths = torch.tensor([3, 5], dtype=torch.int32)
    step = layer(lengths)
    with as_on_an_h100(ABSENT):
        before = step()
        lengths.numpy()[0] = 9  # as a kernel of the user's own would, unseen by torch
        assert not torch.equal(step()[0], before[0])
        lengths[1] = 256
        with pytest.raises(ValueError, match="to fit the cache"):
            step()


@pytest.mark.parametrize("paged", [False, True])
def test_large_scores_are_mended_and_an_empty_sequence_is_left_alone(device, paged):
    q, k, v = qkv(1, 256, dim=16, dtype=torch.float16, device=device)
    q[0], k[0, :, :, 0] = 300.0, 1000.0
    options = {"block_table": torch.tensor([[0, 1], [1, 0]])} if paged else {}
    exact, rounded = (
        fa.reference.flash_attn_func(*(x[:1, :9].to(dtype) for x in (q, k, v)))
        for dtype in (torch.float64, torch.float32)
    )
    with simulated_gpu("flash_attn_2") if device == "cpu" else nullcontext():
        out, lse = fa.flash_attn_with_kvcache(
            q, k, v, cache_seqlens=[9, 0], return_softmax_lse=True, **options
        )
    assert lse[0].min() > 2**16
    assert_accurate(out[:1], exact, rounded.half())
    assert not out[1].any()
    assert (lse[1] == torch.inf).all()
