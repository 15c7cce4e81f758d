"""Which back end runs a pass. Each is a module of this package, imported on first use."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import NoReturn, get_args

from .._problem import Pass, Problem, Results, features
from . import probe
from .folding import run_folded
from .paging import gathered_stand_in, run_gathered
from .protocol import Backend, Declined
from .registry import MODULES, USE_OUR_DROPOUT, preferred
from .term_by_term import run_term_by_term

WARN_WHEN_TILED = {"cuda"}
# Estimates for an H100, from its bandwidth and the vendors' published rates.
FEW_TOKENS = 2048  # on either side; the copies that a mask needs then take half the kernel's time
FEW_PRODUCTS = 2**31  # in q k'; a step then computes for less time than the host takes to launch it
_TILE_OF_QUERIES = 64  # fewer take as long
_warned: set[str] = set()


@cache
def load(name: str) -> Backend:
    """One that cannot be imported, as when torch has renamed its kernel, declines everything."""
    try:
        backend: Backend = importlib.import_module(MODULES[name], __package__).BACKEND
    except Exception as error:
        reason = f"it failed to load ({type(error).__name__}: {error})"

        def never(problem: Problem) -> NoReturn:
            raise Declined(reason)

        return Backend(get_args(Pass), frozenset(), never, unavailable=lambda problem: reason)
    return backend


def candidates(problem: Problem) -> tuple[str, ...]:
    """A forced back end and its understudies serve the passes that it has a kernel for."""
    forced = problem.options.backend
    if forced is not None and (problem.options.kernel_dropout or load(forced).has_kernel(problem)):
        return forced, *load(forced).understudies()
    names = preferred(problem.q)
    if "triton" in names and _suits_triton(problem):
        return "triton", *[name for name in names if name != "triton"]
    return names


def _suits_triton(problem: Problem) -> bool:
    """Whether the launches and copies around a vendor's kernel would cost more than it could gain.
    Triton's kernels read masks and offsets as they are, and need no check after them."""
    q, options, offsets = problem.q, problem.options, problem.layout.cu_seqlens_q
    if options.dropout_p:  # who draws its mask must not depend on sizes
        return False
    if options.cache_step or problem.layout.block_table is not None:  # vendors may split the keys
        return False
    queries, keys = q.shape[-3], problem.k.shape[-3]
    if problem.mask is not None:
        return min(queries, keys) <= FEW_TOKENS
    if offsets is not None:
        queries, keys = min(queries, options.max_seqlen_q), min(keys, options.max_seqlen_k)
    if q.dtype.itemsize != 2 or queries <= 1 or keys > FEW_TOKENS:
        return False
    return q.numel() * keys * max(1, _TILE_OF_QUERIES // queries) <= FEW_PRODUCTS


def why_not(name: str, problem: Problem) -> str | None:
    """Launches nothing, so it knows only of the probes that have run. Pages are gathered for a
    back end that cannot read them in place."""
    reason = _why_not_as_given(name, problem) or probe.why_failed(name, problem)
    if reason is None or problem.layout.block_table is None:
        return reason
    return why_not(name, gathered_stand_in(problem))


def why_not_after_probe(name: str, problem: Problem) -> str | None:
    """For the problem as given. Runs the back end's probe if that is due."""
    return _why_not_as_given(name, problem) or probe.why_unproved(name, problem, _CONTESTANTS)


def _why_not_as_given(name: str, problem: Problem) -> str | None:
    backend, options = load(name), problem.options
    if not backend.has_kernel(problem):
        if options.kernel_dropout and name == options.backend:
            return (
                "it drew this call's dropout mask, and can replay that only in a first backward "
                f"pass; {USE_OUR_DROPOUT}"
            )
        order = " of this order" if problem.kind in backend.passes else ""
        return f"it has no {problem.kind} kernel{order}"
    if reason := backend.unavailable(problem):
        return reason
    if lacking := backend.lacks(problem):
        return _why_lacking(backend, lacking)
    if options.dropout_p and backend.draws_dropout and not options.kernel_dropout:
        return why_not(name, problem.with_options(kernel_dropout=True)) or (
            "only its own first backward pass can replay its dropout, which does not suffice under "
            "vmap, forward mode, nested transforms or export, or with return_lse, sinks or "
            "alibi_slopes that require grad"
        )
    return backend.declines(problem)


def _why_lacking(backend: Backend, lacking: set[str]) -> str:
    for feature, reason in backend.why_lacking.items():
        if feature in lacking:
            return reason
    return f"it has no {' or '.join(sorted({*map(features.describe, lacking)}))}"


def kernel_dropout_backend(problem: Problem) -> str | None:
    """The back end that could draw this forward pass's dropout mask itself, if any. Only
    its own backward pass could follow, so its probe covers both passes."""
    drawing = problem.with_options(kernel_dropout=True)
    for name in candidates(problem):
        if load(name).draws_dropout and why_not_after_probe(name, drawing) is None:
            return name
    return None


def reads_pages_in_place(name: str, problem: Problem) -> bool:
    return _why_not_as_given(name, problem) is None and probe.why_failed(name, problem) is None


def _first_if_it_lists(feature: str, problem: Problem) -> str | None:
    """The first back end with a kernel for the last term. None takes such a short cut in place of
    a forced one, which must get the passes that it can run."""
    for name in candidates(problem):
        if load(name).has_kernel(problem):
            may_serve = problem.options.backend in (None, name)
            return name if may_serve and feature in load(name).features else None
    return None


def takes_whole_lse(problem: Problem) -> bool:
    return _first_if_it_lists(features.WHOLE_LSE, problem) is not None


def run_with_whole_lse(problem: Problem) -> Results | None:
    """None if the back end that would run this pass declines it."""
    name = _first_if_it_lists(features.WHOLE_LSE, problem)
    if name is not None and why_not_after_probe(name, problem) is None:
        with suppress(Declined):
            return load(name).run(problem)
    return None


def _run_several_terms(problem: Problem) -> Results:
    """Whatever keeps a fused kernel from serving, even a forced one, leaves a pass for each."""
    if (name := _first_if_it_lists(features.SEVERAL_TERMS, problem)) is not None:
        backend = load(name)
        if problem.q.dim() == 4 or features.MAPPED_AXES in backend.features:
            if why_not_after_probe(name, problem) is None:
                with suppress(Declined):
                    return backend.run(problem)
        elif not problem.cotangents and problem.layout.block_table is None:
            return run_folded(problem, run_on_best)
    return run_term_by_term(problem, run_on_best)


def run_on_best(problem: Problem) -> Results:
    """Paged keys go to the first back end that reads them in place, or else are gathered."""
    if problem.earlier_terms:
        return _run_several_terms(problem)
    reasons: dict[str, str] = {}
    is_mapped, is_paged = problem.q.dim() > 4, problem.layout.block_table is not None
    for name in candidates(problem):
        if is_mapped and features.MAPPED_AXES not in load(name).features:
            return (run_gathered if is_paged else run_folded)(problem, run_on_best)
        reason = why_not_after_probe(name, problem)
        if reason is None:
            if reasons:
                _warn_once_if_slower(problem, name, reasons)
            try:
                return load(name).run(problem)
            except Declined as declined:
                reason = str(declined)
        reasons[name] = reason
    if is_paged:
        return run_gathered(problem, run_on_best)
    raise RuntimeError(f"cannot run the {problem.kind} pass: {'; '.join(_describe(reasons))}")


_CONTESTANTS = probe.Contestants(
    why_not=_why_not_as_given,
    run=lambda name, problem: load(name).run(problem),
    run_tiled=lambda problem: run_on_best(problem.with_options(backend="tiled")),
)


def _describe(reasons: dict[str, str]) -> Iterator[str]:
    return (f"back end {name!r} declines, as {reason}" for name, reason in reasons.items())


def _warn_once_if_slower(problem: Problem, chosen: str, reasons: dict[str, str]) -> None:
    device = problem.q.device
    if device.type in _warned:
        return
    is_slower = chosen == "tiled" and device.type in WARN_WHEN_TILED
    if not is_slower and not any(load(name).is_missed(problem) for name in reasons):
        return
    if not any(probe.has_warned(name, device) for name in reasons):
        _warned.add(device.type)
        warnings.warn(
            f"flash_attn_func runs a {problem.kind} pass on {device.type} in its slower {chosen} "
            f"engine: {'; '.join(_describe(reasons))}. {_silencer(device.type)} silences this.",
            stacklevel=2,
        )


def _silencer(device: str) -> str:
    return "FLASH_ATTN_FUNC_NATIVE_CPU=0" if device == "cpu" else "use_backend('tiled')"
