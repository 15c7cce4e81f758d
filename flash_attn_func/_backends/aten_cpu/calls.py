"""Calls of the fused CPU kernel, on a conformed dense problem."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from ..._problem import Problem, Results, present
from ..._torch_internals.cpu_attention import cpu_flash_backward, cpu_flash_forward
from ..conform import needed_gradients
from ..visibility import Visibility, add_at
from . import plans


def _matrices(tensor: Tensor | None) -> Tensor:
    """(B, S, H, D) with rows that are dense and do not overlap.

    The kernel writes dense rows into `empty_like(q)`, whose last stride need not be 1 when q
    overlaps itself. It also misreads a last stride other than 1.
    """
    assert tensor is not None
    if tensor.is_contiguous():
        return tensor
    batch, token, head, last = tensor.stride()
    dim = tensor.shape[3]
    if last == 1 and token >= dim and not (0 < batch < dim or 0 < head < dim):
        return tensor
    return tensor.contiguous()


def run_whole(problem: Problem, is_causal: bool) -> Results:
    q, k, v = [_matrices(t).transpose(1, 2) for t in (problem.q, problem.k, problem.v)]
    scale = problem.options.scale
    if not problem.cotangents:
        out, lse = cpu_flash_forward(q, k, v, 0.0, is_causal, scale=scale)
        return {"out": out.transpose(1, 2), "lse": lse}
    dout = present(problem.cotangents[0].out).transpose(1, 2)
    out, lse = _matrices(problem.saved.out).transpose(1, 2), problem.saved.lse
    gradients = cpu_flash_backward(dout, q, k, v, out, lse, 0.0, is_causal, scale=scale)
    return needed_gradients(problem, [gradient.transpose(1, 2) for gradient in gradients])


def run_in_tiles(problem: Problem) -> Results:
    if plans.is_banded(problem):
        return _run(problem, plans.banded_calls(problem))
    visibility = Visibility(problem, plans.masked_block_rows(problem), problem.q.dtype)
    # `cleaned` also replaces the lse of rows without a key, whose -inf would give NaN gradients.
    results = _run(visibility.cleaned(), plans.masked_calls(visibility))
    if not problem.cotangents and visibility.no_key is not None:
        results["lse"].masked_fill_(visibility.no_key, -torch.inf)  # the kernel reports 0
    return results


def _run(problem: Problem, calls: Iterable[plans.Call]) -> Results:
    results = problem.blank_results()
    q, k, v = map(_matrices, (problem.q, problem.k, problem.v))
    if problem.cotangents:
        dout, out = present(problem.cotangents[0].out), _matrices(problem.saved.out)

    def part(tensor: Tensor, tokens: slice | Tensor) -> Tensor:
        return _matrices(tensor[batch, tokens]).transpose(1, 2)

    for (batch, _, rows, keys), bias, is_causal in calls:
        inputs = part(q, rows), part(k, keys), part(v, keys)
        if bias is not None and bias.stride(-1) != 1:
            bias = bias.contiguous()
        options = {"attn_mask": bias, "scale": problem.scale}
        if not problem.cotangents:
            block, lse = cpu_flash_forward(*inputs, 0.0, is_causal, **options)
            results["out"][batch, rows] = block.transpose(1, 2)
            results["lse"][batch, :, rows] = lse
            continue
        saved = part(out, rows), present(problem.saved.lse)[batch, :, rows]
        gradients = cpu_flash_backward(part(dout, rows), *inputs, *saved, 0.0, is_causal, **options)
        for name, gradient in needed_gradients(problem, gradients).items():
            add_at(results[name][batch], 1, rows if name == "q" else keys, gradient.transpose(1, 2))
    return results
