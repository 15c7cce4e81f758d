"""A sink joins each row's denominator, which scales the row by sigmoid(lse - sink)."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class Denominator(NamedTuple):
    """exp(lse) + exp(sink), as the larger of the two times 1 + ratio.

    torch's sigmoid will not do: its derivative is s (1 - s), which is 0 once s rounds to 1, so a
    sink 17 below the lse would get no gradient.
    """

    lse: Tensor
    sinks: Tensor
    no_key: Tensor
    sink_leads: Tensor
    ratio: Tensor

    @staticmethod
    def of(lse: Tensor, sinks: Tensor) -> Denominator:
        """lse is (..., heads, rows), and sinks is (..., heads)."""
        sinks, no_key = sinks.unsqueeze(-1), lse == -torch.inf
        lse = lse.masked_fill(no_key, 0.0)  # infinities would turn higher derivatives into NaN
        margin = lse - sinks
        sink_leads = margin < 0
        ratio = torch.where(sink_leads, margin, -margin).exp()  # abs has no slope at 0
        return Denominator(lse, sinks, no_key, sink_leads, ratio)

    def share_of_keys(self) -> Tensor:
        return torch.where(self.sink_leads, self.ratio, 1.0) / (1 + self.ratio)

    def log(self) -> Tensor:
        larger = torch.where(self.sink_leads, self.sinks, self.lse)
        return torch.where(self.no_key, self.sinks, larger + self.ratio.log1p())
