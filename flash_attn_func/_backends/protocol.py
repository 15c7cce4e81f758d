"""What a back end is. tests/backends/test_conformance.py holds every one of them to this."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from .._problem import Pass, Problem, Results, features


@dataclass
class Backend:
    """Computes passes on plain tensors. Its module has one of these, named BACKEND.

    `run` gets a problem that is not empty, uses no feature but the listed ones, and has an `out` in
    its first cotangent. Tensors have any strides, and no result may alias one of them.

    lse is the natural log of each row's softmax denominator, with ALiBi and the mask but before
    dropout. A row without a key has an lse of -inf, and zeros in out and in every derivative.

    The saved out and lse are the forward results of this very problem, from any back end. They are
    a cache, which a back end may read or recompute. Those of a larger problem, as a ring holds for
    one block of keys, are no valid input: `Problem.whole_lse` serves that case.
    """

    passes: tuple[Pass, ...]
    features: frozenset[str]  # as `features.used_by` names them
    run: Callable[[Problem], Results]
    # Why it cannot run here at all, whatever the features.
    unavailable: Callable[[Problem], str | None] = lambda problem: None
    # Whether that is for a lack on this machine, of which a call that falls back should warn.
    is_missed: Callable[[Problem], bool] = lambda problem: False
    # Why it cannot run these sizes, dtypes or features together. Values may be fake: read none.
    declines: Callable[[Problem], str | None] = lambda problem: None
    # Its dropout comes from its own generator rather than from Layout.seeds.
    draws_dropout: bool = False
    # For a feature that it lacks, a reason that tells more than "it has no ...".
    why_lacking: Mapping[str, str] = field(default_factory=dict)
    most_terms: int | None = None  # of the jets in a "higher" pass
    # The back ends that serve a call which is forced to this one, where it declines.
    understudies: Callable[[], tuple[str, ...]] = tuple
    cache_features: frozenset[str] = frozenset()  # those that it takes only in a CacheStep

    def has_kernel(self, problem: Problem) -> bool:
        too_high = self.most_terms is not None and len(problem.inputs) > self.most_terms
        return problem.kind in self.passes and not too_high

    def lacks(self, problem: Problem) -> set[str]:
        """The features that the problem uses and this back end does not list."""
        if self._takes_every_field and problem.inputs[0].captured is None:
            return set()
        lacking = features.used_by(problem) - self.features
        return lacking - self.cache_features if problem.options.cache_step else lacking

    @cached_property
    def _takes_every_field(self) -> bool:
        return self.features >= features.OF_FIELDS


class Declined(Exception):
    """Raised by `run` for a reason that shows only at run time."""
