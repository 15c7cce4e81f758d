"""A Problem as autograd and the dispatcher take it: a plain run of tensors, and a header."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from torch import Tensor

from .operands import (
    ROLES,
    Inputs,
    Layout,
    Options,
    Outputs,
    Saved,
)
from .problem import Problem, ResultLayout, pass_kind

Part = Literal["inputs", "cotangents", "layout", "saved"]


class Slot(NamedTuple):
    """Where a tensor belongs."""

    part: Part  # the field of Problem
    term: int  # of that jet, or else 0
    name: str


_HAVE_HEADS = frozenset(name for name, role in ROLES.items() if role in ("rows", "keys"))


def _slots(part: Part, term: int, fields: tuple[str, ...]) -> tuple[Slot, ...]:
    return tuple([Slot(part, term, name) for name in fields])


_LAYOUT, _SAVED = _slots("layout", 0, Layout._fields), _slots("saved", 0, Saved._fields)
# The usual forward pass, for which a search of every slot is a good part of a small call's time.
_USUAL = _slots("inputs", 0, ("q", "k", "v")), 1, ("out", "lse")
_DENSE = Layout()


class _Places(NamedTuple):
    """The slot of every field, in a pass whose jets have some number of terms."""

    inputs: list[tuple[Slot, ...]]
    cotangents: list[tuple[Slot, ...]]
    in_order: tuple[Slot, ...]
    fixed: frozenset[Slot]


def _work_out_places(terms: int, has_cotangents: bool) -> _Places:
    inputs = [_slots("inputs", term, Inputs._fields) for term in range(terms)]
    cotangents = [_slots("cotangents", t, Outputs._fields) for t in range(terms * has_cotangents)]
    in_order: tuple[Slot, ...] = sum([*inputs, *cotangents, _LAYOUT, _SAVED], ())
    return _Places(inputs, cotangents, in_order, frozenset(in_order))


# A table rather than functools.cache, which compiled autograd would warn of.
_USUAL_PLACES = {(n, has): _work_out_places(n, has) for n in (1, 2, 4) for has in (False, True)}


def _places(terms: int, has_cotangents: bool) -> _Places:
    return _USUAL_PLACES.get((terms, has_cotangents)) or _work_out_places(terms, has_cotangents)


class Header:
    """Names the tensors of a pass, and holds the rest of it.

    Not a tuple, which torch.func would take apart at every level.
    """

    def __init__(
        self,
        slots: tuple[Slot, ...],
        terms: int,
        results: tuple[str, ...],
        options: Options,
        heads_first: bool = False,
        result_layout: ResultLayout = "contiguous",
    ) -> None:
        self.slots, self.terms, self.results, self.options = slots, terms, results, options
        self.heads_first, self.result_layout = heads_first, result_layout
        self.returns_gradients = "out" not in results
        self.kind = pass_kind(terms, self.returns_gradients)
        self.contexts: list[weakref.ref[Any]] = []  # of the Functions applied to it

    def tokens_first(self, tensors: Sequence[Tensor]) -> tuple[Header, Sequence[Tensor]]:
        """The pass in the layout of operators and back ends."""
        if not self.heads_first:
            return self, tensors
        header = Header(
            self.slots, self.terms, self.results, self.options, result_layout=self.result_layout
        )
        return header, _transposed([slot.name for slot in self.slots], tensors)

    def in_own_layout(self, results: Sequence[Tensor]) -> Sequence[Tensor]:
        """Undo `tokens_first` in the results."""
        return _transposed(self.results, results) if self.heads_first else results

    def problem(self, tensors: Iterable[Tensor | None]) -> Problem:
        """Put the tensors, or their tangents, back in their slots."""
        if (self.slots, self.terms, self.results) == _USUAL:
            return Problem(
                (Inputs(*tensors),),  # type: ignore[arg-type]
                _DENSE,
                self.options,
                heads_first=self.heads_first,
                result_layout=self.result_layout,
            )
        operands: dict[Slot, Any] = dict(zip(self.slots, tensors, strict=True))
        find, places = operands.get, _places(self.terms, self.returns_gradients)
        inputs = [Inputs(*map(find, slots)) for slots in places.inputs]
        if not places.fixed.issuperset(operands):
            inputs = [_with_captured(x, term, operands) for term, x in enumerate(inputs)]
        return Problem(
            inputs=tuple(inputs),
            layout=Layout(*map(find, _LAYOUT)),
            options=self.options,
            saved=Saved(*map(find, _SAVED)),
            cotangents=tuple([Outputs(*map(find, slots)) for slots in places.cotangents]),
            needs=frozenset(self.results if self.returns_gradients else ()),
            return_dmask="dmask" in self.results,
            heads_first=self.heads_first,
            result_layout=self.result_layout,
        )


def _with_captured(inputs: Inputs, term: int, operands: dict[Slot, Tensor | None]) -> Inputs:
    captured = {
        name: tensor
        for (part, its_term, name), tensor in operands.items()
        if (part, its_term) == ("inputs", term)
        and name not in Inputs._fields
        and tensor is not None
    }
    return inputs._replace(captured=captured or None)


def _transposed(names: Sequence[str], tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    pairs = zip(names, tensors, strict=True)
    return tuple([t.transpose(-3, -2) if name in _HAVE_HEADS else t for name, t in pairs])


def flatten(problem: Problem) -> tuple[Header, Sequence[Tensor]]:
    """Only the tensors that are present travel, since torch.func walks each one at every level."""
    groups: Any = (*problem.inputs, *problem.cotangents, problem.layout, problem.saved)
    places = _places(len(problem.inputs), bool(problem.cotangents))
    pairs = zip(places.in_order, sum(groups, ()), strict=True)
    operands = {slot: tensor for slot, tensor in pairs if tensor is not None}
    for term, x in enumerate(problem.inputs):
        if x.captured is not None:
            del operands[Slot("inputs", term, "captured")]
            operands.update({Slot("inputs", term, name): t for name, t in x.captured.items()})
    terms, results = len(problem.inputs), problem.result_names
    header = Header(
        tuple(operands), terms, results, problem.options, problem.heads_first, problem.result_layout
    )
    return header, tuple(operands.values())
