"""Defines the operators, and translates between their arguments and a flattened Problem."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._problem import AUXILIARY, Header, Options, Problem, Results, Slot
from .._torch_internals.tracers import is_jit_tracing
from . import schemas

LIBRARY = torch.library.Library("flash_attn_func", "DEF")

Flat = tuple[Header, Sequence[Tensor]]


class Operator:
    def __init__(self, name: str, signature: str, may_draw_dropout: bool) -> None:
        # The second tag makes a compiler restore the generator before it recomputes the call.
        seeded = (torch.Tag.nondeterministic_seeded,) if may_draw_dropout else ()
        LIBRARY.define(name + signature, tags=(torch.Tag.pt2_compliant_tag, *seeded))
        self.name = name
        self.packet = getattr(torch.ops.flash_attn_func, name)
        self.overload = self.packet.default

    def decode(self, arguments: Sequence[Any]) -> Flat:
        raise NotImplementedError

    def returned(self, problem: Problem, results: Results) -> Sequence[Tensor | None]:
        """The results in the schema's form."""
        raise NotImplementedError

    def problem(self, arguments: Sequence[Any]) -> Problem:
        header, tensors = self.decode(arguments)
        return header.problem(tensors)


class _AnyPass(Operator):
    def call(self, header: Header, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        slots = " ".join([f"{part}.{term}.{name}" for part, term, name in header.slots])
        results = " ".join(header.results)
        return tuple(self.overload(list(tensors), slots, header.terms, results, *header.options))

    def decode(self, arguments: Sequence[Any]) -> Flat:
        # torch leaves out trailing arguments that equal their defaults, which are those of Options.
        tensors, slot_names, terms, results, *options = arguments
        fields = (slot.split(".", 2) for slot in slot_names.split())
        slots = tuple(Slot(part, int(term), name) for part, term, name in fields)
        options = [tuple(option) if isinstance(option, list) else option for option in options]
        return Header(slots, terms, tuple(results.split()), Options(*options)), tensors

    def returned(self, problem: Problem, results: Results) -> Sequence[Tensor]:
        return [results[name] for name in problem.result_names]


class _Fixed(Operator):
    """Has an argument for each operand. Its codec follows from the names in its schema."""

    def __init__(self, name: str, parameters: str, returns: tuple[str, ...]) -> None:
        signature = f"({parameters}) -> ({', '.join(['Tensor'] * len(returns))})"
        super().__init__(name, signature, may_draw_dropout="rng_state" in returns)
        self._returns = returns
        names = [parameter.split()[-1] for parameter in parameters.split(", ")]
        # What each argument stands for: a slot, a field of Options, or a flag of its own.
        self._meanings: list[Any] = [
            schemas.SLOTS.get(name) or schemas.RENAMED_OPTIONS.get(name, name) for name in names
        ]
        self._slots = [meaning for meaning in self._meanings if isinstance(meaning, Slot)]
        self._options = [name for name in Options._fields if name in self._meanings]
        self._known = frozenset(self._meanings)

    def expresses(self, header: Header) -> bool:
        newer = slice(len(self._options), None)  # fields are only ever added at the end
        return self._known.issuperset(header.slots) and header.options[newer] == Options()[newer]

    def call(self, header: Header, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        values: dict[Any, Any] = dict(zip(header.slots, tensors, strict=True))
        values.update(zip(Options._fields, header.options, strict=True))
        values["needs"] = [name in header.results for name in self._returns]
        values["return_dmask"] = "dmask" in header.results
        returned = self.overload(*[values.get(meaning) for meaning in self._meanings])
        return tuple([returned[self._returns.index(name)] for name in header.results])

    def decode(self, arguments: Sequence[Any]) -> Flat:
        values = dict(zip(self._meanings, arguments, strict=True))
        options = Options(**{name: values[name] for name in self._options})
        results: tuple[str, ...] = ("out", "lse")
        if "needs" in values:
            flags = zip(self._returns, values["needs"], strict=True)
            results = tuple(sorted([name for name, is_needed in flags if is_needed]))
        elif "return_dmask" in values:
            results += ("rng_state",) if options.kernel_dropout else ()
            results += ("dmask",) if values["return_dmask"] else ()
        operands, terms = self._operands(values)
        return Header(tuple(operands), terms, results, options), list(operands.values())

    def _operands(self, values: dict[Any, Any]) -> tuple[dict[Slot, Tensor], int]:
        """Those that are present, and the number of terms in a jet."""
        operands = {slot: values[slot] for slot in self._slots if values[slot] is not None}
        return operands, 2 if Slot("inputs", 1, "q") in values else 1

    def returned(self, problem: Problem, results: Results) -> Sequence[Tensor | None]:
        """A gradient that is not needed is left undefined."""
        return tuple(
            [
                problem.new_auxiliary(name)
                if name in AUXILIARY and name not in results
                else results.get(name)
                for name in self._returns
            ]
        )


class _Stacked(_Fixed):
    def _operands(self, values: dict[Any, Any]) -> tuple[dict[Slot, Tensor], int]:
        operands, _ = super()._operands(values)
        for part, first, bits in (
            ("inputs", 1, values["input_terms"]),
            ("cotangents", 0, values.get("cotangent_terms", ())),
        ):
            stacks = [slot for slot in self._slots if (slot.part, slot.term) == (part, first)]
            for field, slot in enumerate(stacks):
                if slot in operands:
                    terms = [term for term, has in enumerate(bits, first) if has >> field & 1]
                    for term, tensor in zip(terms, operands.pop(slot).unbind(), strict=True):
                        operands[slot._replace(term=term)] = tensor
        return operands, 1 + len(values["input_terms"])


# A compiler could not tell whose generator to restore, as it looks into no list for a device.
_ANY_PASS = _AnyPass("any_pass", schemas.ANY_PASS, may_draw_dropout=False)
_FIXED = {name: _Fixed(name, *schema) for name, schema in schemas.FIXED.items()}
_STACKED = [_Stacked(name, *schema) for name, schema in schemas.STACKED.items()]
OPERATORS: dict[str, Operator] = {
    operator.name: operator for operator in (_ANY_PASS, *_FIXED.values(), *_STACKED)
}


def call_operator(header: Header, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """The results, in the order of `header.results`."""
    has_auxiliary = header.kind == "forward" and header.results != ("out", "lse")
    fixed = _FIXED.get("dropout_forward" if has_auxiliary else header.kind)
    if header.kind != "forward" and is_jit_tracing():  # which cannot record `bool[] needs`
        fixed = None
    operator = fixed if fixed is not None and fixed.expresses(header) else _ANY_PASS
    if operator is _ANY_PASS and "rng_state" in header.results:
        raise NotImplementedError(f"no operator draws a vendor's dropout with {header.options}")
    return header.in_own_layout(operator.call(*header.tokens_first(tensors)))
