"""What a kernel that draws its own dropout mask should give, from passes without dropout.

Let (o, l) be the out and lse of the problem with the dropped pairs hidden, and L the lse with all
of them. Then out = r o, with r = exp(l - L) / (1 - p). So a cotangent g of out is r g on o,
rowsum(g out) on l, and minus that on L.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..._problem import Outputs, Problem, Results, Saved
from .comparison import Fault

Run = Callable[[Problem], Results]
_LARGEST_BIAS = 0.1  # in the mean of r, whose deviation over a probe's rows is about 0.01


def kept_weights(forward: Problem, run: Run) -> Tensor:
    """`run` always draws one mask."""
    return read_dropout_mask(forward.v, lambda v: run(forward.with_inputs(v=v))["out"])


def read_dropout_mask(v: Tensor, out_for: Callable[[Tensor], Tensor]) -> Tensor:
    """(B, H, Sq, Sk), true for a kept weight, from the outputs for one-hot values like `v`."""
    keys, dim = v.shape[1], v.shape[3]
    one_hot = torch.eye(keys, keys + -keys % dim).to(v)
    blocks = [out_for(block[:, None].expand_as(v).contiguous()) for block in one_hot.split(dim, 1)]
    return torch.cat(blocks, 3)[..., :keys].transpose(1, 2) != 0


def expected_step(
    forward: Problem, kept: Tensor, dout: Tensor, run: Run
) -> tuple[Results, Results]:
    """The outputs, and the gradients of q, k and v."""
    whole = forward.with_options(dropout_p=0.0, kernel_dropout=False)._replace(return_dmask=False)
    mask = forward.mask
    if mask is not None:
        kept = mask & kept if mask.dtype is torch.bool else mask.where(kept, -torch.inf)
    thinned = whole.with_inputs(mask=kept)
    of_whole, of_thinned = run(whole), run(thinned)

    has_key = of_whole["lse"] > -torch.inf
    share = (of_thinned["lse"] - of_whole["lse"]).exp().where(has_key, 0.0)
    keep = 1 - forward.options.dropout_p
    if abs((mean := float(share[has_key].mean())) / keep - 1) > _LARGEST_BIAS:
        raise Fault(f"its dropout keeps {mean:.2f} of the weight, not {keep}")
    ratio = (share / keep).mT.unsqueeze(-1)
    out = ratio * of_thinned["out"]
    delta = (dout * out).sum(-1).mT

    def gradients(problem: Problem, results: Results, cotangent: Outputs) -> Results:
        saved = Saved(results["out"], results["lse"])
        return run(problem._replace(saved=saved, cotangents=(cotangent,), needs=frozenset("qkv")))

    through_thinned = gradients(thinned, of_thinned, Outputs(ratio * dout, delta))
    through_whole = gradients(whole, of_whole, Outputs(torch.zeros_like(out), -delta))
    totals = {name: part + through_whole[name] for name, part in through_thinned.items()}
    return {"out": out, "lse": of_whole["lse"]}, totals
