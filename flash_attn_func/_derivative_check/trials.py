"""Compares each composition with central differences, and with itself under vmap."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from .compositions import Composition, Scalar, compositions
from .subject import Subject, Values

# Differences count only if the one-sided ones, and those of two steps, are this close. A result is
# wrong if it is further off than they are by the margin. All are shares of the derivative.
_SMOOTH, _MARGIN, _EQUAL = 1e-4, 100, 1e-6
_SMALLEST_SIZE = 1e-2  # of a derivative; the loss is scaled to give about 1
_STEPS = (1e-7, 1e-9, 1e-5)  # the second crosses fewer kinks, and the third rounds less
_OTHER_STEP = 2.7  # times the first; no multiple, so that rounding differs
_LARGEST_OFFSET = 1e3  # of a result, in units of its change; beyond it, rounding takes over
_HUGE = 1e6
_APART = 1e-3  # the two points under vmap


class Verdict(IntEnum):
    RIGHT = 0
    UNSURE = 1
    NOT_FINITE = 2
    WRONG = 3
    RAISES = 4


class Outcome(NamedTuple):
    verdict: Verdict
    error: float = 0.0  # as a share of the derivative
    value: float = 0.0
    exception: Exception | None = None

    @property
    def fails(self) -> bool:
        return self.verdict > Verdict.UNSURE


Outcomes = dict[Composition, Outcome]


def worst(first: Outcomes, second: Outcomes) -> Outcomes:
    both = {key: [x[key] for x in (first, second) if key in x] for key in first | second}
    return {key: max(found, key=lambda x: (x.verdict, x.error)) for key, found in both.items()}


class Trial:
    """The derivatives in one set of random directions, in which only some variables move."""

    def __init__(self, subject: Subject, moving: Sequence[int], order: int, seed: int) -> None:
        self._subject, self._moving = subject, moving
        self._point = [subject.point[index] for index in moving]
        # Not a small seed: a direction that equals the caller's own input would show nothing.
        self._generator = torch.Generator().manual_seed(zlib.crc32(f"trial {seed}".encode()))
        self._directions = self._new_directions(order)
        step = _STEPS[-1] if subject.in_float64 else 0.0
        try:
            with subject.surroundings.restored():
                nearby = self._outputs(_moved(self._point, step, self._directions[0]))
            changes = [(y - x) / (step or 1) for x, y in zip(subject.results, nearby, strict=True)]
        except Exception:  # the step has left the function's domain
            changes = list(map(torch.zeros_like, subject.results))
        self._rulers = [
            _Ruler(result, change, self._random(result))
            for result, change in zip(subject.results, changes, strict=True)
        ]

    def _random(self, like: Tensor) -> Tensor:
        values = torch.randn(
            like.shape, generator=self._generator, dtype=torch.float32, device="cpu"
        )
        return values.to(like)

    def _new_directions(self, order: int) -> list[Values]:
        return [[self._random(x).mul_(_scale_of(x)) for x in self._point] for _ in range(order)]

    def _outputs(self, values: Values) -> list[Tensor]:
        moved = dict(zip(self._moving, values, strict=True))
        return self._subject.outputs([moved.get(i, x) for i, x in enumerate(self._subject.point)])

    def _loss(self, values: Values) -> Tensor:
        """Zero at the point, with slope and curvature in every finite result."""
        pairs = zip(self._rulers, self._outputs(values), strict=True)
        first, *others = [ruler.measure(y) for ruler, y in pairs]
        return sum([x.to(first.device) for x in others], first)

    def _run(self, function: Callable[..., Tensor], *args: object) -> Tensor:
        with self._subject.surroundings.restored():
            return function(*args).detach()

    def _value(self, function: Scalar, shift: float = 0.0, along: Values = ()) -> float:
        return float(self._run(function, _moved(self._point, shift, along)))

    def _is_same_function(self, transformed: Callable[[Scalar, Values], Tensor]) -> bool:
        """A transform may draw other random numbers, or refuse to draw some."""
        try:
            return float(self._run(transformed, self._loss, self._point).abs().max()) <= _EQUAL
        except Exception:
            return transformed is not _value_under_vmap  # the compositions will raise as well

    def against_differences(self, wanted: Callable[[Composition], bool] | None = None) -> Outcomes:
        """Each order is compared with differences of one below it that has not failed."""
        can_judge = any(ruler.is_moved for ruler in self._rulers) and (
            not self._subject.is_random or self._is_same_function(_value_under_jvp)
        )
        outcomes: Outcomes = {}
        lower: tuple[Scalar, float] | None = self._loss, 0.0
        for order, direction in enumerate(self._directions, 1):
            found = {x: self._unjudged(x) for x in filter(wanted, compositions(order))}
            if can_judge and lower is not None:
                found |= self._judged(
                    {x: o for x, o in found.items() if not o.fails}, *lower, direction
                )
            outcomes |= found
            sound = next((x for x, o in found.items() if not (o.fails or o.exception)), None)
            lower = (
                None
                if sound is None
                else (sound.of(self._loss, self._directions), found[sound].value)
            )
        return outcomes

    def _unjudged(self, composition: Composition) -> Outcome:
        try:
            value = self._value(composition.of(self._loss, self._directions))
        except Exception as exception:
            is_our_doing = self._subject.in_float64 and self._runs_as_given(composition)
            return Outcome(Verdict.UNSURE if is_our_doing else Verdict.RAISES, exception=exception)
        return Outcome(Verdict.UNSURE if math.isfinite(value) else Verdict.NOT_FINITE, value=value)

    def _runs_as_given(self, composition: Composition) -> bool:
        """A backward rule that casts to float32 may fail only because the rest is in float64."""
        try:
            trial = Trial(self._subject.as_given, self._moving, len(composition.modes), seed=0)
        except Exception:
            return False
        return trial._unjudged(composition).exception is None

    def _judged(self, found: Outcomes, lower: Scalar, centre: float, along: Values) -> Outcomes:
        values = {x: outcome.value for x, outcome in found.items() if outcome.exception is None}
        judged: Outcomes = {}
        least_doubt = _SMOOTH
        for step in _STEPS if values else ():
            slope, doubt = self._difference(lower, centre, along, step)
            size = max(abs(slope), abs(centre), _SMALLEST_SIZE)
            errors = {x: abs(value - slope) / size for x, value in values.items()}
            if all(error <= _EQUAL for error in errors.values()):
                return {x: Outcome(Verdict.RIGHT, errors[x], values[x]) for x in values}
            if not doubt / size <= least_doubt:
                continue
            other, _ = self._difference(lower, centre, along, _OTHER_STEP * step)
            doubt = (doubt + abs(slope - other)) / size
            if doubt <= least_doubt:
                least_doubt = doubt
                for x, error in errors.items():
                    is_wrong = error > _EQUAL + _MARGIN * doubt
                    judged[x] = Outcome(
                        Verdict.WRONG if is_wrong else Verdict.RIGHT, error, values[x]
                    )
        return judged

    def _difference(
        self, function: Scalar, centre: float, along: Values, step: float
    ) -> tuple[float, float]:
        """The central one, and how far it is from the one-sided ones or may be by rounding."""
        try:
            ahead, behind = (self._value(function, shift, along) for shift in (step, -step))
        except Exception:  # the step has left the function's domain
            return math.nan, math.nan
        rounding = 10 * torch.finfo(torch.float64).eps * max(1, abs(centre))
        return (ahead - behind) / (2 * step), (
            abs(ahead + behind - 2 * centre) / 2 + rounding
        ) / step

    def under_vmap(self, unmapped: Outcomes) -> Outcomes:
        """Maps whatever has not failed in this trial over it and a second, at another point."""
        other = self._new_directions(len(self._directions))
        samples = [self._point, *self._directions], [_moved(self._point, _APART, other[0]), *other]
        stacked = [
            [torch.stack(pair) for pair in zip(*lists, strict=True)]
            for lists in zip(*samples, strict=True)
        ]
        draws_alike = not self._subject.is_random or self._is_same_function(_value_under_vmap)

        def mapped(composition: Composition, here: Outcome) -> Outcome:
            def function(point: Values, *directions: Values) -> Tensor:
                return composition.of(self._loss, directions)(point)

            try:
                there = self._run(function, *samples[1])
            except Exception:  # the second point is outside the function's domain
                return Outcome(Verdict.UNSURE)
            try:
                actual = self._run(torch.vmap(function, randomness="same"), *stacked)
            except Exception as exception:
                return Outcome(Verdict.RAISES, exception=exception)
            expected = there.new_tensor([here.value, float(there)])
            errors = (actual - expected).abs() / expected.abs().clamp_min(_SMALLEST_SIZE)
            error = float(errors.masked_fill(~expected.isfinite(), 0).max())
            if here.verdict is Verdict.UNSURE:
                return here
            return Outcome(Verdict.RIGHT if error <= _EQUAL else Verdict.WRONG, error)

        return {
            composition._replace(is_mapped=True): (
                mapped(composition, outcome) if draws_alike else Outcome(Verdict.UNSURE)
            )
            for composition, outcome in unmapped.items()
            if composition.can_be_mapped and not outcome.fails
        }


class _Ruler:
    """Measures one result in units of how much it changes."""

    def __init__(self, result: Tensor, change: Tensor, weights: Tensor) -> None:
        origin = result.to(torch.promote_types(result.dtype, torch.float32))
        self._is_finite = origin.isfinite()
        self._origin = origin.masked_fill(~self._is_finite, 0)
        change = change.to(origin).nan_to_num(0.0, 0.0, 0.0)
        typical = float(change.square().mean().sqrt())
        self._unit = self._origin.abs() / _LARGEST_OFFSET + (typical or 1.0)
        self._weights = weights.to(origin) / result.numel() ** 0.5
        self.is_moved = float((change / self._unit).square().mean().sqrt()) > 0.1

    def measure(self, result: Tensor) -> Tensor:
        change = (result.masked_fill(~self._is_finite, 0) - self._origin) / self._unit
        return (self._weights * change * (change + 1)).sum()


def _value_under_jvp(function: Scalar, point: Values) -> Tensor:
    return torch.func.jvp(function, (list(point),), (list(point),))[0]


def _value_under_vmap(function: Scalar, point: Values) -> Tensor:
    return torch.vmap(function, randomness="same")([torch.stack([x, x]) for x in point])


def _moved(point: Values, shift: float, along: Values) -> Values:
    return [x.add(u, alpha=shift) for x, u in zip(point, along, strict=True)] if shift else point


def _scale_of(tensor: Tensor) -> Tensor | float:
    """The size of its elements. Those that stand for minus infinity, as in a mask, stay put."""
    if (norm := float(torch.linalg.vector_norm(tensor))) < _HUGE:
        return norm / tensor.numel() ** 0.5 or 1.0
    is_ordinary = tensor.abs() < _HUGE
    size = float(tensor[is_ordinary].double().square().mean().nan_to_num().sqrt())
    return is_ordinary * (size or 1.0)
