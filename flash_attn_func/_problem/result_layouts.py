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
    stacked = _stacked(problem)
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
    for name in results.keys() & _SOURCES:
        *_, along_length, along_heads, _ = getattr(problem, _SOURCES[name]).stride()
        if along_heads > along_length:
            shape, strides = results[name].shape, results[name].stride()
            strides = *strides[:-3], shape[-1], shape[-3] * shape[-1], 1
            results[name] = results[name].as_strided(shape, strides)
    return results


def as_wanted(problem: Problem, name: str, result: Tensor) -> Tensor:
    """The result itself if its caller can use it as it is stored, else a contiguous copy."""
    if result.is_contiguous():
        return result
    if problem.result_layout == "like_inputs":
        is_usable = name in _SOURCES and result.transpose(-3, -2).is_contiguous()
    else:
        is_usable = name in _stacked(problem)
    return result if is_usable else result.contiguous()
