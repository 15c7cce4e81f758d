"""Any pass on one tile: the forward and backward formulas, evaluated on jets.

It serves the higher orders, and every order of a problem that has a program.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..._problem import present
from .. import jets
from ..jets import Jet
from .modified import Modified
from .over_keys import row_softmax, weighted_sum
from .workspace import Workspace


def _times_transposed(a: Tensor, b: Tensor) -> Tensor:
    return a @ b.mT


def _row_sum(matrices: Tensor) -> Tensor:
    return matrices.sum(-1, keepdim=True)


def _softmax(x: Jet, zero_rows: Tensor | None) -> tuple[Jet, Jet]:
    """softmax(x), and logsumexp(x) but for its term 0: d lse = r(P dx) and dP = P d(x - lse)."""
    weights = row_softmax(present(x[0]))
    p: Jet = [weights if zero_rows is None else weights.masked_fill_(zero_rows, 0.0)]
    lse: Jet = [None]
    centred: Jet = [None]
    for s in range(1, len(x)):
        lse += jets.linear(_row_sum, [jets.chain_term(x, p, s)])
        centred += jets.subtract([x[s]], [lse[s]])
        p.append(jets.chain_term(centred, p, s))
    return p, lse


class _Scores(NamedTuple):
    jet: Jet
    tanh_slope: Jet | None  # under softcap
    modified: Modified | None  # under a program


def _scores(w: Workspace) -> _Scores:
    scale = w.scale / w.softcap if w.softcap else w.scale
    scores = jets.product(jets.linear(lambda q: q * scale, w.q), w.k, _times_transposed)
    slope = modified = None
    if w.softcap:
        scores, slope = jets.tanh(scores)
        scores = jets.linear(lambda t: t * w.softcap, scores)
    if w.visibility.program is None:
        w.add_bias(present(scores[0]))
        w.keep_rows_finite(present(scores[0]))
    else:
        modified = Modified(w, w.visibility.program, scores)
        scores = modified.scores
    for s in filter(w.has_bias_term, range(1, len(scores))):
        term = scores[s]
        scores[s] = term = torch.zeros_like(present(scores[0])) if term is None else term
        w.add_bias_term(term, s)
    return _Scores(scores, slope, modified)


def weights(w: Workspace) -> Tensor:
    """P, for a forward problem."""
    scores, _, modified = _scores(w)
    return present(_softmax(scores, None if modified is None else modified.no_key)[0][0])


def any_order(w: Workspace) -> None:
    scores, slope, modified = _scores(w)
    no_key = None if modified is None else modified.no_key
    p, lse = _softmax(scores, no_key)
    if w.problem.kind == "forward":  # only a program's comes here
        lse[0] = present(scores[0]).logsumexp(-1, True).masked_fill_(present(no_key), -torch.inf)
    del scores
    last, factors = len(p) - 1, w.dropout_factors()

    def dropped(jet: Jet) -> Jet:
        return jet if factors is None else jets.linear(factors.mul, jet)

    if not w.dout:
        for store, term in (
            (w.store_rows, jets.product_term(dropped(p), w.v, last, weighted_sum)),
            (w.store_lse, lse[last]),
        ):
            if term is not None:
                store(term)
        return

    if w.needs_v:
        for weights, dout in jets.factor_pairs(dropped(p), w.dout, last):
            w.add_dv(weights, dout)
    if not w.needs_scores:
        return
    # dS = P dP + P (l - r(P dP))
    weighted = jets.product(p, dropped(jets.product(w.dout, w.v, _times_transposed)))
    shift = jets.add(w.dlse, jets.linear(lambda t: -_row_sum(t), weighted))
    d_scores = jets.add(weighted, jets.product(p, shift))
    del weighted
    if d_scores[last] is not None:
        w.add_bias_gradients(present(d_scores[last]))
    if modified is not None:
        d_scores = modified.pull_back(d_scores)
    d_raw = d_scores if slope is None else jets.product(d_scores, slope)
    dq = jets.product_term(d_raw, w.k, last, weighted_sum) if w.needs_q else None
    if dq is not None:
        w.store_rows(dq * w.scale)
    if w.needs_k:
        for gradient, q in jets.factor_pairs(d_raw, w.q, last):
            w.add_dk(gradient, q)
