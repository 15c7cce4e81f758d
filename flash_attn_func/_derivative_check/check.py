"""Chooses what to vary, runs the trials, and reports or raises."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from .._exact import ENTRIES_OF, REWRITTEN
from .._interface.scalars import as_int, describe
from .._torch_internals.interception import torch_sdpa
from .._torch_internals.modules import uncompiled_module
from . import report
from .compositions import compositions
from .culprits import find_culprits
from .report import DerivativeReport
from .subject import Subject, is_continuous
from .surroundings import reachable, tensors_in, with_tensors
from .trials import Outcome, Outcomes, Trial, Verdict, worst

# All but the last trial move only the smallest tensors, up to this many elements. Those reach every
# activation of a large model, for a small part of the time.
_FEW_ELEMENTS = 2**20
_OUT_OF_REACH = (
    "Cannot tell, because f reaches a parameter in a way that cannot be varied, as through a "
    "global, a default or a partial. Have it read the parameter from its module, or take it as an "
    "argument."
)
_NOT_REPEATABLE = (
    "Cannot tell, because f gives other results at each call, even from one state of torch's "
    "generator. Turn off its dropout or other randomness, as with model.eval()."
)


def check_derivatives(
    f: Callable[..., Any], /, *args: Any, order: int = 2, **kwargs: Any
) -> DerivativeReport:
    """Test the derivatives of `f(*args, **kwargs)` against central differences.

    It takes every composition of `torch.func.jvp` and `torch.func.grad` up to `order`, each under
    `vmap` too, in a few random directions. It also takes repeated `torch.autograd.grad`, and the
    derivatives of `jacrev`, as `hessian` does.

    It computes in float64, also where the code casts to a narrower type, and needs about ten times
    the memory of the parameters in float64. While it runs, copies stand in for the tensors in the
    model and the arguments, so no other thread should use them. Afterwards they and torch's
    generators are as they were, though not any global that `f` writes. Each run draws the same
    dropout masks.

    Args:
        f: A module, or a function. It returns floating tensors, in any containers. A module's
            parameters that require grad are varied. For a function, those of the modules that it
            refers to are varied only if no argument can be.
        *args: Its arguments. Their floating tensors are varied, in any containers.
        order: The highest order to test. Each more order about doubles the time.
        **kwargs: Further arguments, which are held constant. Pass masks here.

    Returns:
        A report to print. Its `conclusive` is False if randomness, rounding or a kink left some
        composition untested, and it then says which.

    Raises:
        AssertionError: A composition is wrong or raises. The message names each such composition,
            and the first operation at fault in it. A `detach` that changes the derivative counts.

    Example:
        >>> from flash_attn_func import exact_derivatives
        >>> norm, x = torch.nn.LayerNorm(8), torch.randn(3, 8)
        >>> try:
        ...     check_derivatives(norm, x)
        ... except AssertionError as error:
        ...     print("grad(jvp(f)) differs" in str(error), "in LayerNorm" in str(error))
        True True
        >>> check_derivatives(exact_derivatives(norm), x).conclusive
        True
    """
    if not callable(f) or isinstance(f, type):
        raise TypeError(f"f must be a module or a function, got {describe(f)}")
    if (order := as_int("order", order)) < 1:
        raise ValueError(f"order must be at least 1, got {order}")
    f = uncompiled_module(f)
    # A closure or a keyword that refers to the same tensor must not move with the argument.
    args = with_tensors(args, lambda x: x if isinstance(x, nn.Parameter) else x.detach())
    kwargs = with_tensors(
        kwargs, lambda x: nn.Parameter(x.detach(), False) if isinstance(x, nn.Parameter) else x
    )
    with torch.inference_mode(False), torch.enable_grad():
        # First as given, so that a bad call raises its own error, and a cache keeps its dtype.
        subject = Subject(f, (args, kwargs), _variables(f, args), in_float64=False)
        if not subject.results:
            raise ValueError(f"f must return a floating tensor, and {describe(f)} returned none")
        if not _is_repeatable(subject):
            return DerivativeReport(_NOT_REPEATABLE, conclusive=False)
        obstacle = None
        try:
            subject = Subject(f, (args, kwargs), _variables(f, args), in_float64=True)
        except Exception as exception:
            obstacle = exception
        if subject.has_missed_a_variable:
            return DerivativeReport(_OUT_OF_REACH, conclusive=False)
        return _check(subject, order, obstacle)


def _variables(f: Callable[..., Any], args: tuple[Any, ...]) -> list[Tensor]:
    variables = list(filter(is_continuous, tensors_in(args)))
    is_module = isinstance(getattr(f, "__self__", f), nn.Module)
    if is_module or hasattr(f, "stands_for_a_method") or not variables:
        everything = reachable([f, args], into_code=True)
        parameters = [x for x in everything if isinstance(x, nn.Parameter) and is_continuous(x)]
        trained = [x for x in parameters if x.requires_grad]
        variables += trained if trained or variables else parameters
    if not variables:
        raise ValueError(
            "there is nothing to vary: pass a module with parameters as f, or a floating tensor "
            f"among args, got f={describe(f)}"
        )
    return variables


def _is_repeatable(subject: Subject) -> bool:
    """Atomic additions may change the last bits of a result from one run to the next."""
    with subject.surroundings.restored():
        again = subject.outputs(subject.point)
    for first, second in zip(subject.results, again, strict=True):
        size = float(first.nan_to_num(0.0, 0.0, 0.0).abs().median())
        rounding = 10 * torch.finfo(first.dtype).eps
        if first.shape != second.shape or not torch.allclose(
            first, second, rounding, rounding * size, True
        ):
            return False
    return True


def _check(subject: Subject, order: int, obstacle: Exception | None) -> DerivativeReport:
    everything = sorted(range(len(subject.point)), key=lambda i: subject.point[i].numel())
    totals = list(accumulate(subject.point[i].numel() for i in everything))
    moving = few = everything[: max(1, sum(total <= _FEW_ELEMENTS for total in totals))]

    first = Trial(subject, few, order, seed=0)
    outcomes = first.against_differences()
    outcomes |= first.under_vmap(outcomes)
    if not any(outcome.fails for outcome in outcomes.values()):
        moving = everything
        outcomes = worst(outcomes, Trial(subject, moving, order, seed=1).against_differences())
    outcomes = _raise_for_any_fault(subject, moving, outcomes)

    scope = f"in float64, in {totals[-1]:,} variables of {len(totals)} tensors"
    scope += "" if few == everything else f" (under vmap, of the {len(few)} smallest)"
    return report.summary(outcomes, scope, _doubt(subject, outcomes, obstacle))


def _doubt(subject: Subject, outcomes: Outcomes, obstacle: Exception | None) -> str:
    unsure = {x: outcome for x, outcome in outcomes.items() if outcome.verdict is Verdict.UNSURE}
    obstacle = next((x.exception for x in unsure.values() if x.exception is not None), obstacle)
    if obstacle is not None:
        return f"rounding hides its differences, and in float64 f raises {report.quoted(obstacle)}"
    if subject.is_random:
        return "f draws other random numbers under a transform, or has a kink; try model.eval()"
    return (
        "at this point f is constant, has a kink or the edge of its domain, or rounds its changes "
        "away, as in a row that is all masked; pass masks and targets by keyword"
    )


def _raise_for_any_fault(subject: Subject, moving: list[int], outcomes: Outcomes) -> Outcomes:
    """Where the whole cannot be judged, one of its operations may still be wrong by itself."""
    suspects = {x: o for x, o in outcomes.items() if o.verdict is not Verdict.RIGHT}
    culprits = find_culprits(subject, moving, suspects) if suspects else {}
    first_order = [outcomes[x] for x in compositions(1)]
    if not culprits.keys() & compositions(1) and all(
        x.verdict is Verdict.WRONG and math.isclose(x.value, first_order[0].value, rel_tol=1e-6)
        for x in first_order
    ):
        # The modes agree and each operation is right, so it is the differences that have failed.
        outcomes = outcomes | dict.fromkeys(compositions(1), Outcome(Verdict.UNSURE))
    failed = {x: outcome for x, outcome in outcomes.items() if outcome.fails or x in culprits}
    if failed:
        ours = {torch_sdpa, *ENTRIES_OF, *REWRITTEN}
        is_curable = any(first.operation.function in ours for first, *_ in culprits.values())
        cause = next((x.exception for x in failed.values() if x.exception is not None), None)
        raise AssertionError(report.failure(failed, culprits, is_curable)) from cause
    return outcomes
