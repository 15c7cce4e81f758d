"""Ordinary `.backward()` loops: mixed precision, batched gradients and memory."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import flash_attn_func as fa

from ..support.tools import assert_like_reference, qkv, randn


@pytest.mark.parametrize("backend", [None, "aten_cpu", "tiled"])
def test_autocast_casts_as_sdpa_does(backend):
    q, k, v = qkv(kv_heads=4, dtype=torch.float32)
    tensors = [t.requires_grad_() for t in (q, k, v.bfloat16())]
    with torch.autocast("cpu"), fa.use_backend(backend):
        out = fa.flash_attn_func(*tensors)
        assert out.dtype is F.scaled_dot_product_attention(*tensors).dtype
        gradients = torch.autograd.grad(out.sum(), tensors)  # autocast must not reach the kernels
        assert fa.flash_attn_func(*qkv()).dtype is torch.float64
    with fa.use_backend(backend):
        expected = fa.flash_attn_func(*(t.bfloat16() for t in tensors))
    assert torch.equal(out, expected)
    assert_close(gradients, torch.autograd.grad(expected.sum(), tensors), atol=0, rtol=0)


def test_grad_scaler_skips_overflows_and_then_steps():
    x = randn(2, 8, 3, 2, 8, dtype=torch.float32, requires_grad=True)
    start, optimizer = x.detach().clone(), torch.optim.SGD([x], lr=1.0)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30, backoff_factor=2.0**-22)

    def step():
        optimizer.zero_grad()
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.float16):
            loss = fa.flash_attn_qkvpacked_func(x, 0.1, causal=True).float().square().sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    torch.manual_seed(0)
    (expected,) = torch.autograd.grad(
        fa.flash_attn_qkvpacked_func(x, 0.1, causal=True).square().sum(), x
    )
    step()
    assert torch.equal(x, start)
    step()
    assert (start - x - expected).norm() < 4 * torch.finfo(torch.float16).eps * expected.norm()


def test_is_grads_batched():
    tensors = qkv(requires_grad=True)
    cotangents = randn(3, *tensors[0].shape)
    assert_like_reference(
        lambda module: torch.autograd.grad(
            module.flash_attn_func(*tensors), tensors, cotangents, is_grads_batched=True
        )
    )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    with mode():
        tensors = qkv()
        assert_like_reference(lambda module: module.flash_attn_func(*tensors, causal=True))


def test_changing_a_saved_tensor_is_an_error():
    q, k, v = qkv(requires_grad=True)
    mask = torch.ones(6, 6, dtype=torch.bool)
    out = fa.flash_attn_func(q, k, v, attn_mask=mask)
    mask[0] = False
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("backend", [None, "aten_cpu", "tiled"])
def test_tensors_are_freed_without_the_garbage_collector(backend, backward):
    q, k, v = qkv(requires_grad=True)
    fa.flash_attn_func(q, k, v).sum().backward()
    gc.disable()
    try:
        hidden = q * 2
        with fa.use_backend(backend):
            out = fa.flash_attn_func(hidden, k, v, window_size=(2, 0))
        if backward:
            out.sum().backward()
        references = [weakref.ref(t.untyped_storage()) for t in (hidden, out)]
        del hidden, out
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
