"""Stores a pass's results as its caller will use them, so that nobody has to copy them."""

from __future__ import annotations

import torch
from torch import Tensor

from .operands import ROLES
from .problem import Problem, Results


def _stacked(problem: Problem) -> str:
    """The names of the gradients that share one tensor, a letter each."""
    names = problem.result_layout
    if names not in ("kv", "qkv") or not problem.needs.issuperset(names):
        return ""
    return names if getattr(problem, names[0]).shape == problem.k.shape == problem.v.shape else ""


def _follows_input(problem: Problem, name: str) -> bool:
    return problem.result_layout == "like_inputs" and ROLES.get(name) in ("rows", "keys")


def new_results_as_wanted(problem: Problem) -> Results:
    """`Problem.new_results`, uninitialised, for a back end that can write with any strides."""
    if problem.result_layout == "contiguous":
        return problem.new_results(torch.empty)
    stacked = _stacked(problem)
    rest = problem._replace(needs=problem.needs.difference(stacked)) if stacked else problem
    results = rest.new_results(torch.empty)
    if stacked:
        *outer, heads, dim = problem.k.shape
        whole = problem.k.new_empty((*outer, len(stacked), heads, dim))
        results.update(zip(stacked, whole.unbind(-3), strict=True))
    for name, result in results.items():
        if _follows_input(problem, name):
            like = getattr(problem, "q" if name == "out" else name)
            if like.stride(-2) > like.stride(-3):
                *_, length, heads, dim = result.shape
                strides = (*result.stride()[:-3], dim, length * dim, 1)
                results[name] = result.as_strided(result.shape, strides)
    return results


def as_wanted(problem: Problem, name: str, result: Tensor) -> Tensor:
    """The result itself if its caller can use it as it is stored, else a contiguous copy."""
    if result.is_contiguous() or (len(name) == 1 and name in _stacked(problem)):
        return result
    if _follows_input(problem, name) and result.transpose(-3, -2).is_contiguous():
        return result
    return result.contiguous()
