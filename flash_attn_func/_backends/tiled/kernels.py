"""The four explicit passes on one tile. docs/derivatives.md derives them.

    Z = scale Q K'     T = tanh(Z / c)     S = c T + bias     P = softmax(S)     O = (P M) V

M holds the dropout factors, G and l are the cotangents of O and lse, a leading t marks a tangent,
and r is a row sum. Without softcap, c T is Z.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..._problem import present
from .over_keys import pull_back_in_place, row_softmax, weighted_sum, weighted_sums
from .workspace import Workspace

_LOG2_E = math.log2(math.e)
_Pair = tuple[Tensor | None, Tensor | None]


def _products(out: Tensor, *pairs: _Pair, factor: float = 1.0) -> Tensor | None:
    """factor * the sum of a @ b over the pairs with no zero in them, or None if there are none."""
    beta = 0
    for a, b in pairs:
        if a is not None and b is not None:
            out.baddbmm_(a, b, beta=beta, alpha=factor)
            beta = 1
    return out if beta else None


def _transposed(matrices: Tensor | None) -> Tensor | None:
    return None if matrices is None else matrices.mT


def _dropped(matrices: Tensor, factors: Tensor | None) -> Tensor:
    return matrices if factors is None else matrices.mul_(factors)


def _through_tanh(matrices: Tensor, tanh: Tensor | None, out: Tensor | None = None) -> Tensor:
    """Multiply by 1 - T^2, in place unless `out` is given."""
    if tanh is None:
        return matrices
    out = matrices if out is None else out
    return torch.ops.aten.tanh_backward.grad_input(matrices, tanh, grad_input=out)


def _scores(w: Workspace) -> tuple[Tensor, Tensor | None]:
    """S, and T under softcap."""
    pair, scores, tanh = (w.q[0], _transposed(w.k[0])), w.scratch("P"), None
    if w.softcap:
        tanh = present(_products(w.scratch("T"), pair, factor=w.scale / w.softcap)).tanh_()
        torch.mul(tanh, w.softcap, out=scores)
    else:
        _products(scores, pair, factor=w.scale)
    w.add_bias(scores)
    w.keep_rows_finite(scores)
    return scores, tanh


def _weights(w: Workspace) -> tuple[Tensor, Tensor | None]:
    """P, and T under softcap."""
    scores, tanh = _scores(w)
    return row_softmax(scores, in_place=True), tanh


def _score_tangents(w: Workspace, tanh: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """tS = (1 - T^2) tZ + tbias, and tZ under softcap."""
    pairs = (w.q[1], _transposed(w.k[0])), (w.q[0], _transposed(w.k[1]))
    t_raw = _products(w.scratch("tS" if tanh is None else "tZ"), *pairs, factor=w.scale)
    t_scores = None if t_raw is None else _through_tanh(t_raw, tanh, w.scratch("tS"))
    if w.has_bias_term(1):
        t_scores = w.scratch("tS").zero_() if t_scores is None else t_scores
        w.add_bias_term(t_scores, 1)
    return t_scores, None if tanh is None else t_raw


def _score_gradient(w: Workspace, p: Tensor, factors: Tensor | None) -> Tensor:
    """dS = P (dP - r(P dP) + l), with dP = M (G V')."""
    d_weights = present(_products(w.scratch("dS"), (w.dout[0], _transposed(w.v[0]))))
    d_scores = pull_back_in_place(_dropped(d_weights, factors), p)
    return d_scores if w.dlse[0] is None else d_scores.addcmul_(p, w.dlse[0])


def forward(w: Workspace) -> None:
    scores, _ = _scores(w)
    peak = scores.amax(-1, keepdim=True)
    # On the CPU exp2 is faster than exp, and unlike exp stays so on -inf and on underflow.
    numerators = scores.sub_(peak).mul_(_LOG2_E).exp2_()
    total = numerators.sum(-1, keepdim=True)
    kept = _dropped(numerators, w.dropout_factors())
    w.store_rows(weighted_sum(kept, present(w.v[0])).div_(total))
    w.store_lse(total.log_().add_(peak))


def backward(w: Workspace) -> None:
    (p, tanh), factors = _weights(w), w.dropout_factors()
    if w.needs_scores:
        d_scores = _score_gradient(w, p, factors)
        w.add_bias_gradients(d_scores)
        d_raw = _through_tanh(d_scores, tanh)
        if w.needs_q:
            w.store_rows(weighted_sum(d_raw, present(w.k[0])).mul_(w.scale))
        if w.needs_k:
            w.add_dk(d_raw, present(w.q[0]))
    if w.needs_v:
        w.add_dv(_dropped(p, factors), present(w.dout[0]))


def tangent(w: Workspace) -> None:
    """t_lse = r(P tS), tP = P (tS - t_lse), tO = (tP M) V + (P M) tV."""
    (p, tanh), factors = _weights(w), w.dropout_factors()
    t_p, _ = _score_tangents(w, tanh)
    if t_p is not None:
        t_lse = t_p.mul_(p).sum(-1, keepdim=True)
        w.store_lse(t_lse)
        _dropped(t_p.addcmul_(p, t_lse, value=-1), factors)
    t_out = weighted_sums((t_p, w.v[0]), (_dropped(p, factors), w.v[1]))
    if t_out is not None:
        w.store_rows(t_out)


def curvature(w: Workspace) -> None:
    """The tangent of `backward`."""
    (p, tanh), factors = _weights(w), w.dropout_factors()
    t_scores, t_raw = _score_tangents(w, tanh)
    t_p = None
    if t_scores is not None:
        t_p = torch.mul(p, t_scores, out=w.scratch("tP"))
        t_lse = t_p.sum(-1, keepdim=True)
        t_p.addcmul_(p, t_lse, value=-1)
        t_scores.sub_(t_lse)
    if w.needs_v and t_p is not None:
        w.add_dv(_dropped(t_p, factors), present(w.dout[0]))
    if w.needs_scores:
        _score_curvature(w, p, tanh, factors, t_scores, t_raw)
    if w.needs_v and w.dout[1] is not None:
        w.add_dv(_dropped(p, factors), w.dout[1])


def _score_curvature(
    w: Workspace,
    p: Tensor,
    tanh: Tensor | None,
    factors: Tensor | None,
    centred: Tensor | None,
    t_raw: Tensor | None,
) -> None:
    """tdS = Y - P (r(Y) - tl), where Y = (tS - t_lse) dS + P tdP; `centred` is tS - t_lse."""
    d_scores = None if centred is None else _score_gradient(w, p, factors)
    pairs = (w.dout[1], _transposed(w.v[0])), (w.dout[0], _transposed(w.v[1]))
    td_weights = _products(w.scratch("tP"), *pairs)  # tP has served by now
    y = w.scratch("tS").zero_() if centred is None else centred.mul_(present(d_scores))
    if td_weights is not None:
        y.addcmul_(p, _dropped(td_weights, factors))
    shift = y.sum(-1, keepdim=True)
    td_scores = y.addcmul_(p, shift if w.dlse[1] is None else shift.sub_(w.dlse[1]), value=-1)
    w.add_bias_gradients(td_scores)

    if t_raw is not None:  # tdZ = (1 - T^2) (tdS - 2 T tZ dS / c)
        td_scores.addcmul_(t_raw.mul_(present(tanh)), present(d_scores), value=-2 / w.softcap)
    td_raw = _through_tanh(td_scores, tanh)
    d_raw = None if d_scores is None else _through_tanh(d_scores, tanh)
    if w.needs_q:
        w.store_rows(present(weighted_sums((td_raw, w.k[0]), (d_raw, w.k[1]))).mul_(w.scale))
    if w.needs_k:
        w.add_dk(td_raw, present(w.q[0]))
        if w.q[1] is not None:
            w.add_dk(present(d_raw), w.q[1])
