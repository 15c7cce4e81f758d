"""Calls whose scores are huge, yet whose derivatives float32 can resolve."""

from contextlib import contextmanager
from unittest import mock

import torch

import flash_attn_func as fa

from ..simulators import flash_attn_3_kernels, flash_kernels

SCALE = 0.3  # a power of two would leave every scaled score exact


def tied(size, dtype, device, module=fa, queries=40, keys=50, **options):
    """A function of (q's move, k's move, v), and its arguments. The last kv head's scores are near
    this size, and the first one's are ordinary.

    Small integers times a power of two make the products exact, and leave several keys tied for a
    row's peak. The moves change a score by about 1.
    """
    generator = torch.Generator().manual_seed(0)
    q = torch.randint(1, 3, (1, queries, 4, 8), generator=generator) * (torch.arange(8) < 3)
    k = torch.randint(1, 3, (1, keys, 2, 8), generator=generator) * (1 if size > 0 else -1)
    v = torch.randn(1, keys, 2, 8, generator=generator).to(device, dtype)
    unit = 2.0 ** torch.tensor(abs(size) / 2).log2().div(2).round().clamp(max=14)
    k_unit = torch.tensor([1.0, unit], device=device)[:, None]
    q_unit = k_unit.repeat_interleave(2, 0)
    q, k = q.to(device), k.to(device)
    options = {"softmax_scale": SCALE, "return_lse": True} | options

    def attend(q_move, k_move, v):
        moved = (x * u + move / u for x, u, move in ((q, q_unit, q_move), (k, k_unit, k_move)))
        return module.flash_attn_func(*(x.to(v.dtype) for x in moved), v, **options)

    return attend, (v.new_zeros(q.shape), v.new_zeros(k.shape), v)


def with_a_huge_score(device):
    """q, k and v in float16, of which query 8 and key 2 have a score of 1e10."""
    q, k, v = torch.randn(3, 1, 12, 1, 8, generator=torch.Generator().manual_seed(0)).half()
    q[0, 8, 0, :], k[0, 2, 0, :] = 6e4, 6e4
    q[0, :8], q[0, 9:] = 0.0, 0.0
    return q.to(device), k.to(device), v.to(device)


@contextmanager
def underflowing():
    """The simulated flash kernels lose every weight of a row with a huge score, as the real ones do
    when they round its peak upwards."""

    def losing(attend, no_key_lse):
        def lossy(*arguments):
            out, lse = attend(*arguments)
            is_lost = lse > 2**31
            return out.masked_fill(is_lost.mT[..., None], 0.0), lse.masked_fill(is_lost, no_key_lse)

        return lossy

    second, third = flash_kernels, flash_attn_3_kernels
    with (
        mock.patch.object(second, "attend", losing(second.attend, torch.inf)),
        mock.patch.object(third, "_attend", losing(third._attend, -torch.inf)),
    ):
        yield


def relative_errors(derivative, function, reference, tensors):
    """Of each result against the reference in float64, as a share of its largest value."""
    exact = derivative(reference, tuple(t.double() for t in tensors))
    pairs = zip(derivative(function, tensors), exact, strict=True)
    return torch.stack([(ours - e).abs().max() / e.abs().max().clamp(min=1) for ours, e in pairs])
