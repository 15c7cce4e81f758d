"""The probe of the kernels that read a KV cache."""

from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import flash_attn_func as fa

from ...simulators import flash_attn_3_kernels, flash_kernels, simulated_gpu
from ...support.probing import assert_all_passed, halves, only_warning, planted
from ...support.tools import randn

LAYOUTS = {
    "lengths": {},
    "leftpad": {"cache_leftpad": [0, 2], "window_size": (4, 0)},
    "rows": {"cache_batch_idx": [1, 0]},
    "rows in a window": {"cache_batch_idx": [1, 0], "window_size": (4, 0)},
    "pages": {"block_table": [[1, 0], [0, 1]]},
}
# Places among the arguments of flash-attn's kernel.
IGNORED = {"lengths": 5, "rows": 8, "leftpad": 9}


@pytest.mark.parametrize("layout", IGNORED)
def test_a_cache_kernel_that_ignores_an_argument(layout, caught):
    kernel = flash_kernels.fwd_kvcache

    def careless(*arguments):
        return kernel(*[None if n == IGNORED[layout] else x for n, x in enumerate(arguments)])

    (q, k, v), (_, *caches) = halves(1), halves(12)
    exact, options = [cache.double() for cache in caches], LAYOUTS[layout]
    with fa.use_backend("tiled"):
        expected = fa.flash_attn_with_kvcache(
            q.double(), *exact, k.double(), v.double(), cache_seqlens=[5, 3], **options
        )
    with mock.patch.object(flash_kernels, "fwd_kvcache", careless), simulated_gpu("flash_attn_2"):
        out = fa.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=[5, 3], **options)
    assert_close(out.double(), expected, atol=0.02, rtol=0)
    assert_close([cache.double() for cache in caches], exact, atol=0, rtol=0)
    assert "failed its probe of a KV-cache step" in only_warning(caught)


def test_a_faulty_cache_kernel_leaves_the_forward_kernel_in_use(caught):
    with (
        planted(flash_kernels, "fwd_kvcache", lambda out, lse: (out + 1, lse)),
        simulated_gpu("flash_attn_2") as launches,
    ):
        fa.flash_attn_with_kvcache(*halves(1, 12))
        fa.flash_attn_func(*halves(12))
    assert launches == ["fwd_kvcache", "fwd", "fwd"]


@pytest.mark.usefixtures("caught")
@pytest.mark.parametrize("num_splits", [-(2**40), 129, 2**40])
def test_the_kernel_is_not_blamed_for_splits_that_it_cannot_make(num_splits):
    with simulated_gpu("flash_attn_2") as launches:
        fa.flash_attn_with_kvcache(*halves(1, 12), num_splits=num_splits)
    assert launches == ["fwd_kvcache"] * 2
    assert_all_passed()


@pytest.mark.parametrize(
    ("part", "options"),
    [("SOFTCAP", {"softcap": 2.0}), ("LOCAL", {"window_size": (2, 0)}), ("PAGEDKV", {})],
)
def test_what_a_build_omits_is_not_probed(part, options, caught, monkeypatch):
    monkeypatch.setattr(flash_attn_3_kernels, "left_out", {part})
    with simulated_gpu("flash_attn_3") as launches:
        fa.flash_attn_with_kvcache(*halves(1, 12), cache_seqlens=[5, 9], **options)
    assert not launches
    assert "failed its probe" not in only_warning(caught)


@pytest.mark.usefixtures("caught")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_cache_steps_are_proved_once(layout):
    q, k, v = halves(2)
    options = LAYOUTS[layout] | {
        "rotary_cos": randn(512, 8).cos().bfloat16(),
        "rotary_sin": randn(512, 8).sin().bfloat16(),
        "causal": True,
        "softcap": 20.0,
        "alibi_slopes": torch.rand(4),
    }
    with simulated_gpu("flash_attn_2") as launches:
        for lengths in ([3, 5], [5, 7]):
            fa.flash_attn_with_kvcache(q, *halves(256)[1:], k, v, cache_seqlens=lengths, **options)
    assert launches == ["fwd_kvcache"] * 3
    assert_all_passed()


@pytest.mark.usefixtures("caught")
@pytest.mark.parametrize("backend", ["flash_attn_2", "flash_attn_3", "aten_flash"])
@pytest.mark.parametrize(("queries", "causal"), [(1, False), (3, False), (3, True)])
@pytest.mark.parametrize("layout", ["lengths", "pages"])
def test_sound_kernels_pass_where_a_sequence_may_be_empty(layout, queries, causal, backend):
    q, caches = halves(queries)[0], halves(256)[1:]
    with simulated_gpu(backend) as launches:
        fa.flash_attn_with_kvcache(
            q, *caches, cache_seqlens=[0, 9], causal=causal, **LAYOUTS[layout]
        )
    assert len(launches) == 2
    assert_all_passed()
