"""A Problem as autograd and the dispatcher take it: a plain run of tensors, and a header."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from itertools import compress, repeat
from operator import is_not
from typing import Any, Literal, NamedTuple

from torch import Tensor

from .operands import Group, Inputs, Layout, Options, Outputs, Saved
from .problem import Problem, ResultLayout, pass_kind

Part = Literal["inputs", "cotangents", "layout", "saved"]


class Slot(NamedTuple):
    """Where a tensor belongs."""

    part: Part  # the field of Problem
    term: int  # of that jet, or else 0
    name: str


class _Places(NamedTuple):
    """The slot of every field, in a pass whose jets have some number of terms."""

    inputs: list[tuple[Slot, ...]]
    cotangents: list[tuple[Slot, ...]]
    in_order: tuple[Slot, ...]


def _slots(part: Part, term: int, fields: tuple[str, ...]) -> tuple[Slot, ...]:
    return tuple([Slot(part, term, name) for name in fields])


def _work_out_places(terms: int, has_cotangents: bool) -> _Places:
    inputs = [_slots("inputs", term, Inputs._fields) for term in range(terms)]
    cotangents = [_slots("cotangents", t, Outputs._fields) for t in range(terms * has_cotangents)]
    return _Places(inputs, cotangents, sum([*inputs, *cotangents, _LAYOUT, _SAVED], ()))


def _places(terms: int, has_cotangents: bool) -> _Places:
    return _USUAL_PLACES.get((terms, has_cotangents)) or _work_out_places(terms, has_cotangents)


_LAYOUT, _SAVED = _slots("layout", 0, Layout._fields), _slots("saved", 0, Saved._fields)
# A table rather than functools.cache, which compiled autograd would warn of.
_USUAL_PLACES = {(n, has): _work_out_places(n, has) for n in (1, 2, 4) for has in (False, True)}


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
        self.earlier_terms: tuple[int, ...] = ()
        if results and "." in results[-1]:  # as `term_name` has it
            terms_named = [int(name.partition(".")[2]) for name in results if "." in name]
            self.earlier_terms = tuple(dict.fromkeys(terms_named))
        self.kind = pass_kind(terms, self.returns_gradients)
        self.contexts: list[weakref.ref[Any]] = []  # of the Functions applied to it
        self.fusion: Any = None  # while a Function is being applied: see _core/fusion.py

    def problem(self, tensors: Iterable[Tensor | None]) -> Problem:
        """Put the tensors, or their tangents, back in their slots."""
        operands: dict[Slot, Any] = dict(zip(self.slots, tensors, strict=True))
        places = _places(self.terms, self.returns_gradients)

        def take(kind: type[Group], slots: tuple[Slot, ...]) -> Group:
            return kind(*map(operands.pop, slots, repeat(None)))

        inputs = [take(Inputs, slots) for slots in places.inputs]
        cotangents = [take(Outputs, slots) for slots in places.cotangents]
        layout, saved = take(Layout, _LAYOUT), take(Saved, _SAVED)
        for (_, term, name), tensor in operands.items():  # what no field has taken is captured
            if tensor is not None:
                captured = {**(inputs[term].captured or {}), name: tensor}
                inputs[term] = inputs[term]._replace(captured=captured)
        last_term = self.results[: len(self.results) // (1 + len(self.earlier_terms))]
        return Problem(
            inputs=tuple(inputs),
            layout=layout,
            options=self.options,
            saved=saved,
            cotangents=tuple(cotangents),
            needs=frozenset(last_term if self.returns_gradients else ()),
            return_dmask="dmask" in self.results,
            heads_first=self.heads_first,
            result_layout=self.result_layout,
            earlier_terms=self.earlier_terms,
        )


def flatten(problem: Problem) -> tuple[Header, Sequence[Tensor]]:
    """Only the tensors that are present travel, since torch.func walks each one at every level."""
    groups: Any = (*problem.inputs, *problem.cotangents, problem.layout, problem.saved)
    fields, places = sum(groups, ()), _places(len(problem.inputs), bool(problem.cotangents))
    pairs = zip(places.in_order, fields, strict=True)
    operands = dict(compress(pairs, map(is_not, fields, repeat(None))))
    for term, x in enumerate(problem.inputs):
        if x.captured is not None:
            del operands[Slot("inputs", term, "captured")]
            operands.update({Slot("inputs", term, name): t for name, t in x.captured.items()})
    terms, results = len(problem.inputs), problem.result_names
    header = Header(
        tuple(operands), terms, results, problem.options, problem.heads_first, problem.result_layout
    )
    return header, tuple(operands.values())
