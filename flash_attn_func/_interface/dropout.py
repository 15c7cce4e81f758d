"""The owner of dropout: decides who draws a call's mask, and draws our own seeds.

A vendor kernel's mask is the faster, but only that kernel's first backward pass can replay it. Our
hash of per-row seeds serves every derivative. A checkpoint's rerun must choose as its first run
did, so the choice rests on nothing but the call, its settings and the transforms around it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from .._backends import selection
from .._backends.registry import USE_OUR_DROPOUT
from .._problem import Problem, features, named, with_tokens_first
from .._settings import require_faithful_reruns
from .._torch_internals import (
    has_values,
    may_be_reentrant_rerun,
    may_carry_tangent,
    only_one_backward_in_sight,
    outside_transforms,
    view_base,
)
from .._torch_internals.tracers import is_exporting
from .arguments import Request

DrawSeeds = Callable[[int, torch.device], Tensor]


class _SeedSource(threading.local):
    draw: DrawSeeds | None = None


_seed_source = _SeedSource()


@contextmanager
def seeds_from(draw: DrawSeeds) -> Iterator[None]:
    """Calls made inside use our hash, with the seeds that `draw(batch, device)` returns."""
    previous, _seed_source.draw = _seed_source.draw, draw
    try:
        yield
    finally:
        _seed_source.draw = previous


def with_dropout_source(request: Request) -> Problem:
    """The problem, tied to a vendor's dropout if a first backward pass is all that it needs."""
    require_faithful_reruns()
    problem = request.problem
    # A saved program must not depend on which vendor kernels were installed.
    if is_exporting() or request.uses_lse or _seed_source.draw or not only_one_backward_in_sight():
        return problem
    vendor = selection.kernel_dropout_backend(with_tokens_first(problem))
    if vendor is None:
        return problem
    # The inputs with a derivative that a vendor's backward pass does not give.
    unserved = {
        name: tensor
        for name, tensor in named(problem.inputs[0]).items()
        if may_carry_tangent(tensor) or (name not in ("q", "k", "v") and tensor.requires_grad)
    }
    if not unserved:
        return problem.with_options(backend=vendor, kernel_dropout=True)
    if not any(map(_is_learned_leaf, unserved.values())) and may_be_reentrant_rerun():
        raise RuntimeError(
            f"cannot tell whether {vendor!r} drew the dropout mask in this checkpoint's first run, "
            f"which may not have seen the derivative of {features.describe(min(unserved))}; pass "
            f"use_reentrant=False, or {USE_OUR_DROPOUT}"
        )
    return problem


def _is_learned_leaf(tensor: Tensor) -> bool:
    """A reentrant checkpoint's first run records no derivative, but a leaf still requires grad."""
    return view_base(tensor).is_leaf and not may_carry_tangent(tensor)


def with_seeds(problem: Problem) -> Problem:
    batch, device = problem.q.shape[0], problem.q.device
    if _seed_source.draw is not None:
        seeds = _seed_source.draw(batch, device)
    elif problem.options.kernel_dropout and has_values(problem.q):
        return problem  # in a graph, unused seeds keep two calls on the same inputs from merging
    else:
        # A torch random op, so manual_seed, checkpointing and vmap's `randomness` all apply to it.
        seeds = torch.randint(2**62, (batch,), device=device)
    return problem._replace(layout=problem.layout._replace(seeds=seeds))


@contextmanager
def generator_restored_on_error(q: Tensor) -> Iterator[None]:
    """A call that fails draws nothing, so a retry gets the mask that it would have had."""
    generator = _default_generator(q.device) if has_values(q) else None
    with outside_transforms():
        state = None if generator is None else generator.get_state()
    try:
        yield
    except BaseException:
        if generator is not None and state is not None:
            with outside_transforms():
                generator.set_state(state)
        raise


def _default_generator(device: torch.device) -> torch.Generator | None:
    if device.type == "cpu":
        return torch.default_generator
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return None  # its state cannot be read then
    generators = getattr(torch.get_device_module(device), "default_generators", ())
    return generators[device.index] if generators else None
