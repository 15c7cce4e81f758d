"""The probe of the fused KV-cache kernel."""

import re
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import flash_attn_func as fa

from ...simulators import flash_kernels, simulated_gpu
from ...support.probing import assert_all_passed, halves, only_warning
from ...support.tools import randn


def test_a_cache_kernel_that_forgets_to_append(caught):
    kernel = flash_kernels.fwd_kvcache

    def forgetful(q, k_cache, v_cache, *rest):
        return kernel(q, k_cache, v_cache.clone(), *rest)

    (q, k, v), (_, *caches) = halves(1), halves(12)
    exact = [cache.double() for cache in caches]
    with fa.use_backend("tiled"):
        expected = fa.flash_attn_with_kvcache(
            q.double(), *exact, k.double(), v.double(), cache_seqlens=5
        )
    with mock.patch.object(flash_kernels, "fwd_kvcache", forgetful), simulated_gpu("flash_attn_2"):
        out = fa.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=5)
    assert_close(out.double(), expected, atol=0.02, rtol=0)
    assert_close([cache.double() for cache in caches], exact, atol=0, rtol=0)
    assert re.search(r"KV-cache step .* v_cache\[", only_warning(caught))


@pytest.mark.usefixtures("caught")
@pytest.mark.parametrize("paged", [False, True])
def test_cache_steps_are_proved_once(paged):
    q, k, v = halves(2)
    options = {
        "rotary_cos": randn(256, 8).cos().bfloat16(),
        "rotary_sin": randn(256, 8).sin().bfloat16(),
        "causal": True,
        "softcap": 20.0,
        "alibi_slopes": torch.rand(4),
    }
    if paged:
        options["block_table"] = torch.tensor([[1], [0]])
    else:
        options |= {"cache_batch_idx": [1, 0], "cache_leftpad": [0, 2], "window_size": (4, 0)}
    with simulated_gpu("flash_attn_2") as launches:
        for lengths in ([3, 5], [5, 7]):
            fa.flash_attn_with_kvcache(q, *halves(256)[1:], k, v, cache_seqlens=lengths, **options)
    assert launches == ["fwd_kvcache"] * 3
    assert_all_passed()
