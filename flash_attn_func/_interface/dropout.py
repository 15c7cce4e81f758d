"""Who draws a call's dropout mask: a vendor kernel, or our hash of per-row seeds."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from .._backends import selection
from .._problem import Problem
from .._torch_internals import (
    backward_running,
    has_values,
    only_one_backward_in_sight,
    outside_transforms,
)

# Checkpointing reruns a call outside its `use_backend` block and forward-mode level, where another
# back end could draw another mask. It restores the generator first, so the generator's state
# identifies the call. The values are the forced back end, and whether a vendor may draw the mask.
_first_runs: OrderedDict[int, tuple[str | None, bool]] = OrderedDict()
_REMEMBERED_CALLS = 4096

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


def with_dropout_source(problem: Problem, *, lse_is_used: bool, draw_seeds: bool = True) -> Problem:
    """Pin the problem to a vendor's dropout if a first backward pass is all that it needs."""
    q = problem.q
    if _seed_source.draw is not None:
        return _with_seeds(problem, _seed_source.draw(q.shape[0], q.device))
    tracing = not has_values(q)
    running = draw_seeds and not tracing
    # A saved program must not depend on which vendor kernels were installed.
    exporting = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)()
    vendor_may_draw = not lse_is_used and not exporting and only_one_backward_in_sight()
    if running:
        problem, vendor_may_draw = _as_in_first_run(problem, vendor_may_draw)
    if vendor_may_draw:
        vendor = selection.kernel_dropout_backend(problem)
        if vendor is not None:
            problem = problem.with_options(backend=vendor, kernel_dropout=True)
            if running and problem.slopes is not None and not torch.is_grad_enabled():
                # In a reentrant checkpoint the slopes may turn out to need a gradient. The rerun
                # must then fail on this back end, not draw another mask on the next.
                _as_in_first_run(problem, vendor_may_draw)
            # In a graph, unused seeds keep two calls on the same inputs from being merged.
            draw_seeds = draw_seeds and tracing
    if not draw_seeds:
        return problem
    # A torch random op, so manual_seed, checkpointing and vmap's `randomness` all apply to it.
    return _with_seeds(problem, torch.randint(2**62, (q.shape[0],), device=q.device))


def _with_seeds(problem: Problem, seeds: Tensor) -> Problem:
    return problem._replace(layout=problem.layout._replace(seeds=seeds))


def _as_in_first_run(problem: Problem, vendor_may_draw: bool) -> tuple[Problem, bool]:
    """Remember a call that a checkpoint may rerun, or give a rerun its first run's choices."""
    forced, device = problem.options.backend, problem.q.device
    # A reentrant checkpoint makes its first run without grad, and compares nothing afterwards.
    remember = forced is not None or not torch.is_grad_enabled()
    if not remember and not _first_runs:
        return problem, vendor_may_draw
    automatic = selection.candidates(problem.with_options(backend=None))
    if not any(selection.load(name).KERNEL_DROPOUT for name in automatic):
        return problem, vendor_may_draw
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return problem, vendor_may_draw  # the generator's state cannot be read during capture
    key = _generator_state(device)
    if backward_running() and key in _first_runs:
        first_forced, vendor_may_draw = _first_runs[key]
        return problem.with_options(backend=forced or first_forced), vendor_may_draw
    if remember:
        _first_runs[key] = forced, vendor_may_draw
        if len(_first_runs) > _REMEMBERED_CALLS:
            _first_runs.popitem(last=False)
    else:
        _first_runs.pop(key, None)
    return problem, vendor_may_draw


def _generator_state(device: torch.device) -> int:
    if device.type == "cuda":
        generator = torch.cuda.default_generators[device.index]
        return hash((device.index, generator.initial_seed(), generator.get_offset()))
    with outside_transforms():
        return hash(tuple(torch.get_rng_state().tolist()))
