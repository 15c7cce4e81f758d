"""A tile's scores under a program, and the way back through it. See _mods/program/stage.py."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._mods.program import FAULT
from ..._mods.program import Jet as Places
from ..._problem import captured_name, present
from ..._torch_internals import assert_on_device
from .. import jets
from ..jets import Jet
from .tiles import ProgramOnTiles
from .workspace import Workspace


class Modified:
    scores: Jet  # with the bias in term 0, and zeros at the hidden pairs of the other terms
    no_key: Tensor  # (n, rows, 1). These rows have one finite score, to keep the softmax from NaN.

    def __init__(self, w: Workspace, program: ProgramOnTiles, raw: Jet) -> None:
        self._w, self._program, self._stage = w, program, program.stage
        self._raw = jets.linear(w.by_head, raw)
        self._shape = present(raw[0]).shape
        *scores, fault = self._jet((*self._stage.scores, self._stage.fault))
        value, *terms = scores or self._raw
        self._finish(present(value), terms, fault)

    def _finish(self, value: Tensor, terms: Jet, fault: Tensor | None) -> None:
        bias = self._w.scratch("bias").zero_()
        self._w.add_bias(bias)
        bias = self._w.by_head(bias)
        is_hidden = bias == -torch.inf
        if fault is not None:
            _refuse(fault & ~is_hidden)
        value = bias.add_(value).masked_fill_(is_hidden, -torch.inf)  # even where it is NaN
        self._hidden = value == -torch.inf
        no_key = self._hidden.all(-1, keepdim=True)
        value[..., :1].masked_fill_(no_key, 0.0)
        self.no_key = no_key.view(*self._shape[:2], 1)
        self.scores = [value.view(self._shape), *jets.linear(self._matrices, terms)]

    def pull_back(self, d_scores: Jet) -> Jet:
        """Add to the captured tensors' gradients, and return dZ."""
        stage, last = self._stage, len(d_scores) - 1
        if not stage.scores:
            return d_scores
        d_scores = jets.linear(self._w.by_head, d_scores)
        for load, factor in stage.gradients:
            node = stage.nodes[load]
            values = self._jet((*factor, *node.operands))
            gradient = jets.product_term(d_scores, values[: last + 1], last)
            if gradient is not None:
                total = self._w.results[captured_name(int(node.constants[0]))]
                indices = [present(index) for index in values[last + 1 :]]
                gradient.masked_fill_(self._hidden, 0.0)
                self._program.add_at_load(total, indices, self._w.tile, gradient)
        return jets.linear(self._matrices, jets.product(d_scores, self._jet(stage.slope)))

    def _jet(self, places: Places) -> Jet:
        return self._program.values(places, self._w.tile, self._raw)

    def _matrices(self, term: Tensor) -> Tensor:
        return torch.where(self._hidden, 0.0, term).contiguous().view(self._shape)


def _refuse(fault: Tensor) -> None:
    if not fault.is_cpu:
        assert_on_device(~fault.any(), FAULT)
    elif fault.any():
        raise IndexError(FAULT)
