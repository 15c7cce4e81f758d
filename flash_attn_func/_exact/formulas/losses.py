"""Losses whose fused backward pass torch cannot differentiate in every way."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .activations import log_softmax, logsumexp
from .distances import pairwise_distance

_NONE, _MEAN, _SUM = range(3)  # torch's reductions
_COSINE_EPSILON = 1e-12
_IMPOSSIBLE = -1e30  # a log-probability; -inf would make its derivatives NaN


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    if reduction == _NONE:
        return losses
    return losses.mean() if reduction == _MEAN else losses.sum()


def cross_entropy_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    log_probabilities = log_softmax(input, min(1, input.dim() - 1))
    return nll_loss(log_probabilities, target, weight, reduction, ignore_index, label_smoothing)


def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    classes = min(1, input.dim() - 1)
    surprises = -input.movedim(classes, -1)
    surprises = surprises if weight is None else surprises * weight
    if target.shape == input.shape:  # probabilities
        losses = (surprises * target.movedim(classes, -1)).sum(-1)
        is_kept = shares = torch.ones_like(losses, dtype=torch.bool)
    else:
        is_kept = target != ignore_index
        labels = (target.long() * is_kept).unsqueeze(-1)
        losses = surprises.gather(-1, labels).squeeze(-1)
        shares = is_kept if weight is None else weight[labels].squeeze(-1) * is_kept
    if label_smoothing:
        losses = losses.lerp(surprises.mean(-1), label_smoothing)
    losses = losses.masked_fill(~is_kept, 0)
    return losses.sum() / shares.sum() if reduction == _MEAN else _reduced(losses, reduction)


def mse_loss(input: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    return _reduced((input - target).square(), reduction)


def huber_loss(input: Tensor, target: Tensor, reduction: int = _MEAN, delta: float = 1.0) -> Tensor:
    error = input - target
    clipped = error.clamp(-delta, delta)
    return _reduced(clipped * (error - clipped / 2), reduction)


def soft_margin_loss(input: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    return _reduced(F.softplus(-input * target), reduction)


def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
) -> Tensor:
    scores, labels = torch.atleast_2d(input), target.reshape(-1, 1)
    is_label = torch.arange(scores.shape[1], device=input.device) == labels
    hinges = (margin - scores.gather(1, labels) + scores).relu().masked_fill(is_label, 0) ** p
    losses = (hinges if weight is None else hinges * weight[labels]).mean(1)
    return _reduced(losses.reshape(target.shape), reduction)


def multilabel_margin_loss(input: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    scores, labels = torch.atleast_2d(input, target)
    is_listed = (labels < 0).cumsum(1) == 0  # a row's labels end at its first -1
    labels = labels * is_listed
    is_other = torch.zeros_like(labels).scatter_add(1, labels, is_listed.long()) == 0
    hinges = (1 - scores.gather(1, labels)[:, :, None] + scores[:, None]).relu()
    losses = (hinges * (is_listed[:, :, None] & is_other[:, None])).sum(1).mean(1)
    return _reduced(losses.reshape(input.shape[:-1]), reduction)


def cosine_embedding_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0.0, reduction: int = _MEAN
) -> Tensor:
    first, second = (x.square().sum(-1) + _COSINE_EPSILON for x in (input1, input2))
    cosine = (input1 * input2).sum(-1) * (first * second).rsqrt()
    losses = (1 - cosine) * (target == 1) + (cosine - margin).relu() * (target == -1)
    return _reduced(losses, reduction)


def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    reduction: int = _MEAN,
) -> Tensor:
    near, far = (pairwise_distance(anchor, x, p, eps) for x in (positive, negative))
    if swap:
        far = torch.minimum(far, pairwise_distance(positive, negative, p, eps))
    return _reduced((margin + near - far).clamp_min(0), reduction)


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: int = _MEAN,
    zero_infinity: bool = False,
) -> Tensor:
    """The forward algorithm, over states that are the labels with a blank around each."""
    device = log_probs.device
    frames, lengths = (
        torch.as_tensor(x, device=device).reshape(-1, 1) for x in (input_lengths, target_lengths)
    )
    labels = _padded_labels(targets.to(device).long(), lengths, blank)
    blanks = torch.full_like(labels, blank)
    states = F.pad(torch.stack([blanks, labels], -1).flatten(1), (0, 1), value=blank)
    cannot_skip = states == F.pad(states, (2, 0), value=blank)[:, :-2]
    batched = log_probs if log_probs.dim() == 3 else log_probs.unsqueeze(1)
    emissions = batched.gather(2, states.expand(len(batched), -1, -1)).clamp_min(_IMPOSSIBLE)

    # alpha[b, s] is the log-probability of all paths so far that end in state s.
    positions = torch.arange(states.shape[1], device=device)
    alpha = (positions > 0).to(emissions.dtype).expand_as(states) * _IMPOSSIBLE
    for frame, emission in enumerate(emissions):
        earlier = F.pad(alpha, (2, 0), value=_IMPOSSIBLE)
        skipping = earlier[:, :-2].masked_fill(cannot_skip, _IMPOSSIBLE)
        arriving = logsumexp(torch.stack([alpha, earlier[:, 1:-1], skipping]), 0)
        alpha = torch.where(frame < frames, arriving + emission, alpha)

    is_final = (positions == 2 * lengths) | (positions == 2 * lengths - 1)
    losses = -logsumexp(alpha.masked_fill(~is_final, _IMPOSSIBLE), 1)
    losses = losses.masked_fill(losses > -_IMPOSSIBLE / 2, 0.0 if zero_infinity else torch.inf)
    if reduction == _MEAN:
        losses = losses / lengths[:, 0].clamp_min(1)
    return _reduced(losses.reshape(log_probs.shape[1:-1]), reduction)


def _padded_labels(targets: Tensor, lengths: Tensor, blank: int) -> Tensor:
    """One row for each sample, from padded or concatenated targets, with blanks at its end."""
    if targets.dim() == 2:
        places = torch.arange(targets.shape[1], device=targets.device)
    else:
        places = torch.arange(int(lengths.max()), device=targets.device)
        targets = targets[(lengths.cumsum(0) - lengths + places).clamp_max(len(targets) - 1)]
    return targets.masked_fill(places >= lengths, blank)
