"""Stores a pass's results as its caller will use them, so that nobody has to copy them."""

from __future__ import annotations

from torch import Tensor

from .problem import Problem, Results

_SOURCES = {"out": "q", "q": "q", "k": "k", "v": "v"}  # the input that each result may follow
_STACKS = {"kv": ("k", "v"), "qkv": ("q", "k", "v")}


def _stacked(problem: Problem) -> tuple[str, ...]:
    """The gradients that share one tensor."""
    names = _STACKS.get(problem.result_layout)
    if names is None or not problem.needs.issuperset(names):
        return ()
    return names if getattr(problem, names[0]).shape == problem.k.shape == problem.v.shape else ()


def new_results_as_wanted(problem: Problem) -> Results:
    """`Problem.new_results`, uninitialised, for a back end that can write with any strides."""
    if problem.result_layout == "like_inputs":
        return _like_inputs(problem)
    stacked = problem.result_layout in _STACKS and _stacked(problem)
    if not stacked:
        return problem.new_results(Tensor.new_empty)
    results = problem._replace(needs=problem.needs.difference(stacked)).new_results(
        Tensor.new_empty
    )
    *outer, heads, dim = problem.k.shape
    whole = problem.k.new_empty((*outer, len(stacked), heads, dim))
    return results | dict(zip(stacked, whole.unbind(-3), strict=True))


def _like_inputs(problem: Problem) -> Results:
    results = problem.new_results(Tensor.new_empty)
    for name, result in results.items():
        if name in _SOURCES:
            along = getattr(problem.inputs[0], _SOURCES[name]).stride()
            if along[-2] > along[-3]:  # the heads lie farther apart than the tokens
                *_, length, _, dim = shape = result.shape
                strides = *result.stride()[:-3], dim, length * dim, 1
                results[name] = result.as_strided(shape, strides)
    return results


def as_wanted(problem: Problem, name: str, result: Tensor) -> Tensor:
    """A result that is not contiguous: itself if its caller can use it so, else a copy that is."""
    name, _, _ = name.partition(".")  # every term is stored alike
    if problem.result_layout == "like_inputs":
        is_usable = name in _SOURCES and result.transpose(-3, -2).is_contiguous()
    else:
        is_usable = name in _stacked(problem)
    return result if is_usable else result.contiguous()
