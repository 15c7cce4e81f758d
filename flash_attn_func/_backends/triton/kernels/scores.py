"""The pointwise stage from products to scores, and its derivatives. mods.py leads from Z to Y.

    R = scale Q K'    T = tanh(R / c)    Z = c T    S = Y - slope distance + mask

Without a cap c, Z is R. Without a score_mod, Y is Z.

Scores are held times log2(e), ready for exp2, unless a float mask or a score_mod can give them
ANY_SIZE: finfo.min would overflow. Their derivatives are not.

A compiler may or may not fuse a product into a sum. A suspect's scores must have the same bits in
every kernel, so they are written with `tl.fma`, and their last product is ROUNDED on its own.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import BiasTangent, Pairs, Program, Scoring
from .geometry import Tile
from .masks import Visibility, load_mask
from .mods import coordinates

LOG2_E = tl.constexpr(math.log2(math.e))
LN_2 = tl.constexpr(math.log(2))


class Scores(NamedTuple):
    """S, with -inf where hidden, and what its derivatives take."""

    s: tl.tensor
    z: tl.tensor
    tanh: tl.tensor
    distance: tl.tensor  # of each pair from the diagonal; only with slopes


class ScoreTangents(NamedTuple):
    s: tl.tensor
    z: tl.tensor


@triton.jit
def _times(x: tl.tensor, factor: tl.tensor, ROUNDED: tl.constexpr) -> tl.tensor:
    return tl.fma(x, factor, 0.0) if ROUNDED else x * factor


@triton.jit
def scaled_tanh(x: tl.tensor, factor: tl.tensor, COARSE: tl.constexpr) -> tl.tensor:
    """tanh(factor x). The cap multiplies its error, which is about 5e-7 if COARSE, and otherwise
    relative to the result: 1 - e cancels near zero, so a series serves there."""
    if COARSE:  # rsqrt is one instruction, and a division several
        half_power = tl.exp2(tl.fma(x, factor * (2.0 * LOG2_E), -1.0))
        root = tl.rsqrt(0.5 + half_power)  # of 2 / (1 + e^2x)
        tanh = tl.fma(root * -1.0, root, 1.0)
    else:
        x *= factor
        e = tl.exp2(tl.abs(x) * (LOG2_E * -2.0))
        far = (1.0 - e) / (1.0 + e)
        x2 = x * x
        series = tl.fma(tl.fma(tl.fma(x2, 62 / 2835, -17 / 315), x2, 2 / 15), x2, -1 / 3)
        series = tl.fma(series * x2, x, x)
        tanh = tl.where(x2 < 0.0625, series, tl.where(x < 0, -far, far))
    return tanh


@triton.jit
def _slope(slopes: tl.tensor, tile: Tile, scoring: Scoring) -> tl.tensor:
    return tl.load(slopes + (tile.own.sequence * scoring.heads + tile.head))


@triton.jit
def scores_of(
    raw: tl.tensor,
    shown: Visibility,
    tile: Tile,
    pairs: Pairs,
    scoring: Scoring,
    program: Program,
    ROUNDED: tl.constexpr,
) -> Scores:
    """From Q K'."""
    UNIT: tl.constexpr = 1.0 if scoring.ANY_SIZE else LOG2_E
    OWN: tl.constexpr = raw.shape[0]
    tanh, distance = raw, raw
    if scoring.CAPPED:
        tanh = scaled_tanh(raw, scoring.scale / scoring.softcap, scoring.COARSE_TANH)
        z = _times(tanh, scoring.softcap * UNIT, ROUNDED)
    else:
        z = _times(raw, scoring.scale * UNIT, ROUNDED)
    s = z
    if program.score_mod is not None:
        s = program.score_mod(z, coordinates(tile, OWN, pairs.BY_KEY), program.captured)
    if scoring.slopes is not None:
        centres = tile.token - tile.own.first - tile.band.diagonal - tl.arange(0, OWN)
        steps = tl.arange(0, raw.shape[1]).to(tl.float32)
        distance = tl.abs(centres.to(tl.float32)[:, None] + steps[None, :])
        s = tl.fma(distance, _slope(scoring.slopes, tile, scoring) * -UNIT, s)
    if pairs.FLOAT_MASK:
        s += shown.bias
    return Scores(tl.where(shown.visible, s, float("-inf")), z, tanh, distance)


@triton.jit
def through_tanh(x: tl.tensor, scores: Scores, scoring: Scoring) -> tl.tensor:
    """tZ = (1 - T^2) tR, and dR = (1 - T^2) dZ."""
    if scoring.CAPPED:
        x = x * (1.0 - scores.tanh * scores.tanh)
    return x


@triton.jit
def score_tangents(
    t_raw: tl.tensor,
    t_bias: BiasTangent,
    scores: Scores,
    visible: tl.tensor,
    tile: Tile,
    pairs: Pairs,
    scoring: Scoring,
    program: Program,
    ROUNDED: tl.constexpr,
) -> ScoreTangents:
    """From the tangent of Q K': tS = tY - t_slope distance + t_mask."""
    OWN: tl.constexpr = t_raw.shape[0]
    t_z = through_tanh(_times(t_raw, scoring.scale, ROUNDED), scores, scoring)
    t_s = t_z
    if program.score_mod is not None:
        at = coordinates(tile, OWN, pairs.BY_KEY)
        t_s = program.tangent(visible, scores.z, t_z, at, program.captured)
    if t_bias.slopes is not None:
        t_s -= scores.distance * _slope(t_bias.slopes, tile, scoring)
    if t_bias.mask.tensor is not None:
        t_mask = load_mask(t_bias.mask, tile, OWN, pairs.BY_KEY)
        t_s += tl.where(visible, t_mask.to(tl.float32), 0.0)
    return ScoreTangents(t_s, t_z)


@triton.jit
def capped_curvature(
    td_z: tl.tensor, d_z: tl.tensor, t_raw: tl.tensor, scores: Scores, scoring: Scoring
) -> tl.tensor:
    """tdR = (1 - T^2) (tdZ - 2 T tR dZ / c)."""
    if scoring.CAPPED:
        td_z -= d_z * scores.tanh * t_raw * (2.0 * scoring.scale / scoring.softcap)
    return through_tanh(td_z, scores, scoring)


@triton.jit
def _exponential(difference: tl.tensor, ANY_SIZE: tl.constexpr) -> tl.tensor:
    """exp of a difference of scores."""
    return tl.exp2(difference * LOG2_E if ANY_SIZE else difference)


@triton.jit
def online_weights(s: tl.tensor, peak: tl.tensor, ANY_SIZE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """One step of an online softmax: each row's new peak, the weights relative to it, and the
    factor by which the sums so far decay."""
    new_peak = tl.maximum(peak, tl.max(s, 1))
    shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)
    p = _exponential(s - shift[:, None], ANY_SIZE)
    return new_peak, p, _exponential(peak - shift, ANY_SIZE)


@triton.jit
def weights(
    s: tl.tensor, peak: tl.tensor, log2_total: tl.tensor, ANY_SIZE: tl.constexpr, EDGE: tl.constexpr
) -> tl.tensor:
    """P, or NaN in a row without a key. Added to a peak such as 1e9, the log of the total would be
    rounded away. Only a suspect has a peak other than 0, and it has no interior tiles."""
    if EDGE:
        s -= peak
    return tl.exp2(tl.fma(s, LOG2_E, log2_total * -1.0) if ANY_SIZE else s - log2_total)
