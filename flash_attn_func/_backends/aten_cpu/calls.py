"""Calls of the fused CPU kernel, on a conformed dense problem."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from ..._problem import Problem, Tensors, present
from ..._torch_internals import cpu_flash_backward, cpu_flash_forward
from ..visibility import Visibility, add_at
from . import plans


def _unit_stride(tensor: Tensor | None) -> Tensor:
    """The kernel misreads a last stride other than 1."""
    assert tensor is not None
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def run_whole(problem: Problem, is_causal: bool) -> Tensors:
    q, k, v = [_unit_stride(t).transpose(1, 2) for t in problem.inputs[0][:3]]
    scale = problem.options.scale
    if not problem.cotangents:
        out, lse = cpu_flash_forward(q, k, v, 0.0, is_causal, scale=scale)
        return out.transpose(1, 2), lse
    dout = present(problem.cotangents[0].out).transpose(1, 2)
    out, lse = _unit_stride(problem.saved.out).transpose(1, 2), problem.saved.lse
    gradients = cpu_flash_backward(dout, q, k, v, out, lse, 0.0, is_causal, scale=scale)
    pairs = zip(gradients, problem.needs, strict=False)
    return *[gradient.transpose(1, 2) if need else None for gradient, need in pairs], None, None


def run_in_tiles(problem: Problem) -> Tensors:
    if plans.is_banded(problem):
        return _run(problem, plans.banded_calls(problem))
    visibility = Visibility(problem, plans.masked_block_rows(problem), problem.q.dtype)
    # `cleaned` also replaces the lse of rows without a key, whose -inf would give NaN gradients.
    results = _run(visibility.cleaned(), plans.masked_calls(visibility))
    if not problem.cotangents and visibility.no_key is not None:
        present(results[1]).masked_fill_(visibility.no_key, -torch.inf)  # the kernel reports 0
    return results


def _run(problem: Problem, calls: Iterable[plans.Call]) -> Tensors:
    results = problem.blank_results()
    q, k, v = map(_unit_stride, problem.inputs[0][:3])
    if problem.cotangents:
        dout, out = present(problem.cotangents[0].out), _unit_stride(problem.saved.out)

    def part(tensor: Tensor, tokens: slice | Tensor) -> Tensor:
        return _unit_stride(tensor[batch, tokens]).transpose(1, 2)

    for (batch, _, rows, keys), bias, is_causal in calls:
        inputs = part(q, rows), part(k, keys), part(v, keys)
        options = {
            "attn_mask": None if bias is None else _unit_stride(bias),
            "scale": problem.scale,
        }
        if not problem.cotangents:
            block, lse = cpu_flash_forward(*inputs, 0.0, is_causal, **options)
            present(results[0])[batch, rows] = block.transpose(1, 2)
            present(results[1])[batch, :, rows] = lse
            continue
        saved = part(out, rows), present(problem.saved.lse)[batch, :, rows]
        gradients = cpu_flash_backward(part(dout, rows), *inputs, *saved, 0.0, is_causal, **options)
        for result, gradient, tokens in zip(results, gradients, (rows, keys, keys), strict=False):
            if result is not None:
                add_at(result[batch], 1, tokens, gradient.transpose(1, 2))
    return results
