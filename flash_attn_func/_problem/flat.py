"""A Problem as autograd and the dispatcher take it: a plain run of tensors, and a header."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal

from torch import Tensor

from .operands import Inputs, Layout, Named, Options, Outputs, Saved, grouped, named
from .problem import Pass, Problem, pass_kind

Part = Literal["inputs", "cotangents", "layout", "saved"]
# Where a tensor belongs: the field of Problem, the term of that jet or else 0, and its name there.
Slot = tuple[Part, int, str]


class Header:
    """Names the tensors of a pass, and holds the rest of it.

    Not a tuple, which torch.func would take apart at every level.
    """

    __slots__ = ("options", "results", "slots", "terms")

    def __init__(
        self, slots: tuple[Slot, ...], terms: int, results: tuple[str, ...], options: Options
    ) -> None:
        self.slots, self.terms, self.results, self.options = slots, terms, results, options

    @property
    def returns_gradients(self) -> bool:
        return "out" not in self.results

    @property
    def kind(self) -> Pass:
        return pass_kind(self.terms, self.returns_gradients)

    def problem(self, tensors: Iterable[Tensor | None]) -> Problem:
        """Put the tensors, or their tangents, back in their slots."""
        pullback = self.returns_gradients
        parts: dict[Part, list[Named]] = {
            "inputs": [{} for _ in range(self.terms)],
            "cotangents": [{} for _ in range(self.terms if pullback else 0)],
            "layout": [{}],
            "saved": [{}],
        }
        for (part, term, name), tensor in zip(self.slots, tensors, strict=True):
            if tensor is not None:
                parts[part][term][name] = tensor
        return Problem(
            inputs=tuple([grouped(Inputs, term) for term in parts["inputs"]]),
            layout=Layout(**parts["layout"][0]),
            options=self.options,
            saved=Saved(**parts["saved"][0]),
            cotangents=tuple([Outputs(**term) for term in parts["cotangents"]]),
            needs=frozenset(self.results if pullback else ()),
            return_dmask="dmask" in self.results,
        )


def flatten(problem: Problem) -> tuple[Header, Sequence[Tensor]]:
    """Only the tensors that are present travel, since torch.func walks each one at every level."""
    parts: tuple[tuple[Part, Sequence[Inputs | Outputs | Layout | Saved]], ...] = (
        ("inputs", problem.inputs),
        ("cotangents", problem.cotangents),
        ("layout", (problem.layout,)),
        ("saved", (problem.saved,)),
    )
    slots: list[Slot] = []
    tensors = []
    for part, groups in parts:
        for term, group in enumerate(groups):
            for name, tensor in named(group).items():
                slots.append((part, term, name))
                tensors.append(tensor)
    return Header(tuple(slots), len(problem.inputs), problem.result_names, problem.options), tensors
