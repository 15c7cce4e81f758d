"""Other implementations of attention, all taking and returning (batch, seqlen, heads, dim)."""

import importlib

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel


def sdpa(q, k, v, **options):
    """torch's own choice of kernel, which is a fused one for every call made here."""
    gqa = q.shape[2] != k.shape[2]
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=gqa, **options).transpose(1, 2)


def math_sdpa(q, k, v, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return sdpa(q, k, v, **options)


def flash_sdpa(q, k, v, **options):
    """On a GPU, the FlashAttention kernel rather than cuDNN's."""
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return sdpa(q, k, v, **options)


def unfused(q, k, v, bias=None, softcap=0.0, dropout_p=0.0):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = (x.repeat_interleave(group, 1) for x in (k, v))
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias
    return (F.dropout(scores.softmax(-1), dropout_p) @ v).transpose(1, 2)


def installed(name):
    try:
        return importlib.import_module(name)
    except (ImportError, OSError):
        return None


def flash_attn():
    module = installed("flash_attn")
    return module and module.flash_attn_func


def causal_flex_attention(length, device, score_mod=None):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    blocks = create_block_mask(lambda b, h, i, j: i >= j, None, None, length, length, device)
    compiled = torch.compile(flex_attention, dynamic=False)

    def attend(q, k, v):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return compiled(q, k, v, score_mod, block_mask=blocks).transpose(1, 2)

    return attend


def causal_jvp_flash_attention():
    module = installed("jvp_flash_attention.jvp_attention")

    def attend(q, k, v):
        q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
        return module.JVPAttn.fwd_dual(q, k, v, causal=True).transpose(1, 2)

    return module and attend
