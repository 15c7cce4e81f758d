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

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))
LN_2 = tl.constexpr(math.log(2))


@triton.jit
def distances(
    first: tl.tensor, token: tl.tensor, diagonal: tl.tensor, slopes: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Of each pair from the diagonal."""
    if slopes is None:
        distance = tl.zeros((OWN, OTHER), tl.float32)
    else:
        centres = (token - first - diagonal - tl.arange(0, OWN)).to(tl.float32)
        distance = tl.abs(centres[:, None] + tl.arange(0, OTHER).to(tl.float32)[None, :])
    return distance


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
def capped(
    raw: tl.tensor, scale: tl.tensor, softcap: tl.tensor,
    COARSE_TANH: tl.constexpr, ANY_SIZE: tl.constexpr, ROUNDED: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Z from Q K', and the T that its derivatives take."""
    UNIT: tl.constexpr = 1.0 if ANY_SIZE else LOG2_E
    if softcap is None:
        tanh = raw
        z = _times(raw, scale * UNIT, ROUNDED)
    else:
        tanh = scaled_tanh(raw, scale / softcap, COARSE_TANH)
        z = _times(tanh, softcap * UNIT, ROUNDED)
    return z, tanh


@triton.jit
def biased(
    s: tl.tensor, visible: tl.tensor, bias: tl.tensor, distance: tl.tensor,
    slopes: tl.tensor, slope_index: tl.tensor, FLOAT_MASK: tl.constexpr, ANY_SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """S from Y, with -inf where hidden."""
    UNIT: tl.constexpr = 1.0 if ANY_SIZE else LOG2_E
    if slopes is not None:
        s = tl.fma(distance, tl.load(slopes + slope_index) * -UNIT, s)
    if FLOAT_MASK:
        s += bias
    return tl.where(visible, s, float("-inf"))


@triton.jit
def _through_tanh(x: tl.tensor, tanh: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    if softcap is not None:
        x = x * (1.0 - tanh * tanh)
    return x


@triton.jit
def capped_tangent(
    t_raw: tl.tensor, tanh: tl.tensor, scale: tl.tensor, softcap: tl.tensor, ROUNDED: tl.constexpr
) -> tl.tensor:
    """tZ = (1 - T^2) tR."""
    return _through_tanh(_times(t_raw, scale, ROUNDED), tanh, softcap)


@triton.jit
def biased_tangent(
    t_s: tl.tensor, visible: tl.tensor, t_bias: tl.tensor, distance: tl.tensor,
    t_mask: tl.tensor, t_slopes: tl.tensor, slope_index: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """tS = tY - t_slope distance + t_mask, where t_bias is that mask's tile."""
    if t_slopes is not None:
        t_s -= distance * tl.load(t_slopes + slope_index)
    if t_mask is not None:
        t_s += tl.where(visible, t_bias.to(tl.float32), 0.0)
    return t_s


@triton.jit
def capped_pullback(d_z: tl.tensor, tanh: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    """dR = (1 - T^2) dZ."""
    return _through_tanh(d_z, tanh, softcap)


@triton.jit
def capped_curvature(
    td_z: tl.tensor, d_z: tl.tensor, t_raw: tl.tensor, tanh: tl.tensor,
    scale: tl.tensor, softcap: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """tdR = (1 - T^2) (tdZ - 2 T tR dZ / c)."""
    if softcap is not None:
        td_z -= d_z * tanh * t_raw * (2.0 * scale / softcap)
    return _through_tanh(td_z, tanh, softcap)


@triton.jit
def exponential(difference: tl.tensor, ANY_SIZE: tl.constexpr) -> tl.tensor:
    """exp of a difference of scores."""
    return tl.exp2(difference * LOG2_E if ANY_SIZE else difference)


@triton.jit
def weights(
    s: tl.tensor, peak: tl.tensor, log2_total: tl.tensor, ANY_SIZE: tl.constexpr, EDGE: tl.constexpr
) -> tl.tensor:
    """P, or NaN in a row without a key. Added to a peak such as 1e9, the log of the total would be
    rounded away. Only a suspect has a peak other than 0, and it has no interior tiles."""
    if EDGE:
        s -= peak
    return tl.exp2(tl.fma(s, LOG2_E, log2_total * -1.0) if ANY_SIZE else s - log2_total)
