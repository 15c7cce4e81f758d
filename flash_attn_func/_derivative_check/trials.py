"""Compares each composition with central differences, and with itself under vmap."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from .compositions import Composition, Scalar, compositions
from .subject import Subject, Values, own_generator

# A function that is smooth and exact enough gives its two one-sided differences this close, as a
# share of the derivative. A result is wrong if it is further off than they are by the margin.
_SMOOTH, _MARGIN = 1e-4, 100
_EQUAL = 1e-6  # as a share of the derivative
_SMALLEST_SIZE = 1e-2  # of a derivative; results and directions are scaled to about 1
_STEPS = (1e-7, 1e-9, 1e-5)  # the second crosses fewer kinks, and the third rounds less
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
        generator = own_generator(f"trial {seed}")
        self._directions = [[_direction(x, generator) for x in self._point] for _ in range(order)]
        self._found = {Composition(()): 0.0}

    def _loss(self, values: Values) -> Tensor:
        moved = dict(zip(self._moving, values, strict=True))
        return self._subject.loss([moved.get(i, x) for i, x in enumerate(self._subject.point)])

    def _run(self, function: Callable[..., Tensor], *args: object) -> Tensor:
        with self._subject.same_random_numbers():
            return function(*args).detach()

    def _value(self, function: Scalar, shift: float = 0.0, along: Values = ()) -> float:
        return float(self._run(function, _moved(self._point, shift, along)))

    def against_differences(self, wanted: Callable[[Composition], bool] | None = None) -> Outcomes:
        """Each order is compared with differences of one below it that has not failed."""
        outcomes: Outcomes = {}
        lower: tuple[Scalar, float] | None = self._loss, 0.0
        for order, direction in enumerate(self._directions, 1):
            values = {}
            for composition in filter(wanted, compositions(order)):
                try:
                    values[composition] = self._value(composition.of(self._loss, self._directions))
                except Exception as exception:
                    outcomes[composition] = Outcome(Verdict.RAISES, exception=exception)
            self._found |= values
            outcomes |= self._judged(values, lower, direction)
            sound = next((x for x in values if not outcomes[x].fails), None)
            lower = (
                None if sound is None else (sound.of(self._loss, self._directions), values[sound])
            )
        return outcomes

    def _judged(
        self, values: dict[Composition, float], lower: tuple[Scalar, float] | None, along: Values
    ) -> Outcomes:
        outcomes = {x: Outcome(Verdict.NOT_FINITE) for x in values if not math.isfinite(values[x])}
        finite = {x: value for x, value in values.items() if x not in outcomes}
        outcomes |= dict.fromkeys(finite, Outcome(Verdict.UNSURE))
        if lower is None or not finite or not self._subject.in_float64:
            return outcomes
        function, centre = lower
        least_doubt = _SMOOTH
        for step in _STEPS:
            try:
                ahead, behind = (self._value(function, x, along) for x in (step, -step))
            except Exception:  # such as a matrix that is no longer positive definite
                continue
            slope = (ahead - behind) / (2 * step)
            size = max(abs(slope), abs(centre), _SMALLEST_SIZE)
            errors = {x: abs(value - slope) / size for x, value in finite.items()}
            if all(error <= _EQUAL for error in errors.values()):
                return outcomes | {x: Outcome(Verdict.RIGHT, errors[x]) for x in finite}
            rounding = 10 * torch.finfo(torch.float64).eps * max(1, abs(centre))
            doubt = (abs(ahead + behind - 2 * centre) / 2 + rounding) / (step * size)
            if doubt <= least_doubt:
                least_doubt, limit = doubt, _EQUAL + _MARGIN * doubt
                for x, error in errors.items():
                    outcomes[x] = Outcome(Verdict.WRONG if error > limit else Verdict.RIGHT, error)
        return outcomes

    def under_vmap(self, other: Trial, unmapped: Outcomes) -> Outcomes:
        """Maps over this trial and the other, at two points, whatever this one has not failed."""
        first = self._point, self._directions
        second = _moved(self._point, _APART, other._directions[0]), other._directions
        points, *directions = (
            [torch.stack(pair) for pair in zip(*pairs, strict=True)]
            for pairs in zip([first[0], *first[1]], [second[0], *second[1]], strict=True)
        )

        def mapped(composition: Composition, is_sure: bool) -> Outcome:
            def function(point: Values, directions: Sequence[Values]) -> Tensor:
                return composition.of(self._loss, directions)(point)

            try:
                there = self._run(function, *second)
            except Exception:  # the second point is outside the function's domain
                return Outcome(Verdict.UNSURE)
            try:
                actual = self._run(torch.vmap(function, randomness="same"), points, directions)
            except Exception as exception:
                return Outcome(Verdict.RAISES, exception=exception)
            expected = there.new_tensor([self._found[composition], float(there)])
            errors = (actual - expected).abs() / expected.abs().clamp_min(_SMALLEST_SIZE)
            error = float(errors.masked_fill(~expected.isfinite(), 0).max())
            if error <= _EQUAL:
                return Outcome(Verdict.RIGHT, error)
            return Outcome(Verdict.WRONG if is_sure else Verdict.UNSURE, error)

        # vmap may draw other random numbers, or refuse to draw some.
        draws_alike = not self._subject.is_random or (
            mapped(Composition(()), True).verdict is Verdict.RIGHT
        )
        return {
            composition._replace(is_mapped=True): (
                mapped(composition, outcome.verdict is Verdict.RIGHT)
                if draws_alike
                else Outcome(Verdict.UNSURE)
            )
            for composition, outcome in unmapped.items()
            if composition.can_be_mapped and not outcome.fails
        }


def _moved(point: Values, shift: float, along: Values) -> Values:
    return [x.add(u, alpha=shift) for x, u in zip(point, along, strict=True)] if shift else point


def _direction(like: Tensor, generator: torch.Generator) -> Tensor:
    """As large as the tensor's elements are, but at most 1: a mask may hold huge ones."""
    size = float(torch.linalg.vector_norm(like)) / like.numel() ** 0.5
    direction = torch.randn(like.shape, generator=generator, dtype=torch.float32, device="cpu")
    return direction.to(like).mul_(size if 0 < size < 1 else 1.0)
