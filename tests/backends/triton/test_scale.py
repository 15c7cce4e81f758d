"""Sizes, streams and devices beyond the ordinary."""

import pytest
import torch

import flash_attn_func as fa

from ...support.compare import curvatures, gradients, outputs
from ...support.tools import qkv
from .test_kernels import assert_like_tiled, attention, small

gpu = pytest.mark.gpu


def _on_gpu(length=300, device="cuda", **sizes):
    return qkv(length, **{"dim": 64, "dtype": torch.bfloat16, "device": device} | sizes)


@gpu
def test_more_batch_rows_and_sequences_than_a_grid_axis_holds():
    assert_like_tiled(gradients, small("cuda", 3, batch=70_000))
    offsets = torch.arange(0, 160_001, 2, device="cuda")
    options = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": 2}
    options |= {"max_seqlen_k": 2, "function": fa.flash_attn_varlen_func}
    assert_like_tiled(gradients, small("cuda", 160_001, batch=None), **options)


@gpu
def test_results_are_bitwise_repeatable():
    tensors, attend = _on_gpu(), attention("triton", causal=True)
    first = curvatures(attend, tensors)
    for _ in range(30):
        assert all(map(torch.equal, first, curvatures(attend, tensors)))


@gpu
def test_a_cuda_graph_follows_a_new_mask():
    tensors, mask = _on_gpu(), torch.ones(300, 300, dtype=torch.bool, device="cuda")

    def attend():
        with fa.use_backend("triton"):
            return fa.flash_attn_func(*tensors, attn_mask=mask)

    attend()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attend()
    mask.tril_()
    graph.replay()
    assert torch.equal(out, attend())


@gpu
def test_it_runs_on_the_tensors_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    with torch.cuda.device(0):
        assert_like_tiled(gradients, small("cuda:1"))
        assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_offsets_beyond_32_bits(device, axis):
    """The operating system backs only the pages that are touched."""
    from flash_attn_func._backends.triton import launch

    tensors = small(device, 3, batch=3, heads=3, kv_heads=3, dtype=torch.float16)
    strides = list(tensors[0].stride())
    strides[axis] = 2**30 + 2**10
    memory = torch.empty(2**31 + 2**14, dtype=torch.float16, device=device)
    spread = [memory.as_strided(t.shape, strides, 256 * n).copy_(t) for n, t in enumerate(tensors)]
    expected = outputs(attention("triton"), tensors)
    with pytest.MonkeyPatch.context() as patch:  # guard zones would fill the gaps
        patch.setattr(launch, "run", launch.run.__wrapped__)
        assert all(map(torch.equal, outputs(attention("triton"), spread), expected))
