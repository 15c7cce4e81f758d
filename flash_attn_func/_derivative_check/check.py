"""Chooses what to vary, runs the trials, and reports or raises."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from .._exact import ENTRIES_OF, REWRITTEN
from .._interface.scalars import as_int, describe
from .._torch_internals.interception import torch_sdpa
from . import report
from .culprits import find_culprits
from .modules import Holder, modules_behind
from .report import DerivativeReport
from .subject import Subject, is_continuous, tensors_in
from .trials import Outcomes, Trial, Verdict, worst

# All but the last trial move only the smallest tensors, up to this many elements. Those reach every
# activation of a large model, for a small part of the time.
_FEW_ELEMENTS = 2**20
_NOT_REPEATABLE = (
    "Cannot tell, because f gives other results at each call, even from one state of torch's "
    "generator. Turn off its dropout or other randomness, as with model.eval()."
)


def check_derivatives(
    f: Callable[..., Any], /, *args: Any, order: int = 2, **kwargs: Any
) -> DerivativeReport:
    """Test the derivatives of `f(*args, **kwargs)` against central differences.

    It takes every composition of `torch.func.jvp` and `torch.func.grad` up to `order`, each under
    `vmap` too, and also repeated `torch.autograd.grad` and `hessian`'s way over `jacrev`, in a few
    random directions.
    It computes in
    float64 on copies, also where the code casts to a narrower type, so it needs about ten times the
    memory of the parameters in float64. The model and torch's generators are left as they were,
    and each run draws the same dropout masks.

    Args:
        f: A module, or a function. It returns floating tensors, also in tuples, lists, dicts or
            dataclasses. A module's parameters that require grad are varied. For a function, those
            of the modules that it refers to are varied only if no argument can be.
        *args: Its arguments. Their floating tensors are varied, also in lists and dicts.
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
    with torch.inference_mode(False), torch.enable_grad():
        subject = _subject(f, args, kwargs)
        if not subject.results:
            raise ValueError(f"f must return a floating tensor, and {describe(f)} returned none")
        return _check(subject, order)


def _subject(f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Subject:
    holder = Holder(list(modules_behind([f, args, kwargs])))
    variables = [x for x in tensors_in(args) if is_continuous(x) and x.numel()]
    if isinstance(getattr(f, "__self__", f), nn.Module) or not variables:
        parameters = [x for x in holder.parameters() if is_continuous(x)]
        trained = [x for x in parameters if x.requires_grad]
        variables += trained if trained or variables else parameters
    if not variables:
        raise ValueError(
            "there is nothing to vary: pass a module with parameters as f, or a floating tensor "
            f"among args, got f={describe(f)}"
        )
    try:
        return Subject(f, (args, kwargs), holder, variables, in_float64=True)
    except Exception:
        pass  # if the call itself is at fault, the user should see only its own error
    return Subject(f, (args, kwargs), holder, variables, in_float64=False)


def _check(subject: Subject, order: int) -> DerivativeReport:
    with subject.same_random_numbers():
        if float(subject.loss(subject.point).detach().abs()) > _repeatable(subject):
            return DerivativeReport(_NOT_REPEATABLE, conclusive=False)
    everything = sorted(range(len(subject.point)), key=lambda i: subject.point[i].numel())
    totals = accumulate(subject.point[i].numel() for i in everything)
    moving = everything[: max(1, sum(total <= _FEW_ELEMENTS for total in totals))]

    first, second = (Trial(subject, moving, order, seed) for seed in range(2))
    outcomes = first.against_differences()
    outcomes |= first.under_vmap(second, outcomes)
    if not any(outcome.fails for outcome in outcomes.values()):
        moving = everything
        outcomes = worst(outcomes, Trial(subject, moving, order, seed=2).against_differences())
    _raise_for_any_fault(subject, moving, outcomes)

    count = sum(x.numel() for x in subject.point)
    scope = f"in float64, in {count:,} variables of {len(subject.point)} tensors"
    return report.summary(outcomes, scope, _doubt(subject, outcomes))


def _repeatable(subject: Subject) -> float:
    """Atomic additions may change the last bits of a result from one run to the next."""
    return max(torch.finfo(y.dtype).eps for y in subject.results) ** 0.5


def _doubt(subject: Subject, outcomes: Outcomes) -> str:
    if not subject.in_float64:
        return "f does not run in float64, and rounding hides its differences"
    unsure = [x for x, outcome in outcomes.items() if outcome.verdict is Verdict.UNSURE]
    if subject.is_random and all(composition.is_mapped for composition in unsure):
        return "f draws other random numbers under vmap; turn dropout off with model.eval()"
    return "f has a kink or a jump at this point, or rounds inside; pass masks by keyword"


def _raise_for_any_fault(subject: Subject, moving: list[int], outcomes: Outcomes) -> None:
    """Where the whole cannot be judged, one of its operations may still be wrong by itself."""
    suspects = {
        x: outcome for x, outcome in outcomes.items() if outcome.verdict is not Verdict.RIGHT
    }
    if not suspects:
        return
    culprits = find_culprits(subject, moving, suspects)
    failed = {x: outcome for x, outcome in suspects.items() if outcome.fails or x in culprits}
    if failed:
        ours = {torch_sdpa, *ENTRIES_OF, *REWRITTEN}
        is_curable = any(x.operation.function in ours for x in culprits.values())
        cause = next((x.exception for x in failed.values() if x.exception is not None), None)
        raise AssertionError(report.failure(failed, culprits, is_curable)) from cause
