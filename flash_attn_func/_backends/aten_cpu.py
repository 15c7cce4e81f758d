"""torch's fused CPU kernel. Whatever it cannot express becomes a bias over the live tiles."""

from __future__ import annotations

import torch
from torch import Tensor

from .._problem import Pass, Problem, Tensors, accumulation_dtype, present, unchanged
from .._torch_internals import (
    CPU_FLASH_HAS_GQA,
    cpu_flash_backward,
    cpu_flash_forward,
    cpu_multiplies_natively,
)
from .conform import run_conformed
from .pieces import run_in_pieces
from .selection import Declined
from .visibility import EVERYTHING, Tile, Visibility, add_at, band, compact

PASSES: tuple[Pass, ...] = ("forward", "backward")
KERNEL_DROPOUT = False

_BIAS_ELEMENTS = 2**22
# The backward kernel rebuilds the weights as exp(score - lse), with a relative error of
# eps * |lse|. A row masked throughout with -1e9 would get weights of 1 each.
_LSE_ROUNDING = 1e-3


def declines(problem: Problem) -> str | None:
    if not problem.q.is_cpu:
        return f"it runs on cpu, not {problem.q.device.type}"
    if problem.options.softcap:
        return "it has no softcap"
    if problem.options.dropout_p:
        return "it has no dropout"
    if any(problem.needs[3:]):
        return "it has no gradient for attn_mask or alibi_slopes"
    return None


def run(problem: Problem) -> Tensors:
    if problem.cotangents and problem.mask is not None and problem.mask.is_floating_point():
        lse = present(problem.saved.lse)
        largest = float(lse.nan_to_num(0.0, 0.0, 0.0).abs().max())
        if largest * torch.finfo(lse.dtype).eps > _LSE_ROUNDING:
            raise Declined(
                f"attn_mask gives an lse of size {largest:.3g}, too coarse for its backward"
            )
    return run_in_pieces(problem, _run_dense)


def _run_dense(problem: Problem) -> Tensors:
    dtype, wide = problem.q.dtype, accumulation_dtype(problem.q.dtype)
    whole = _one_call_is_causal(problem) is not None
    kernel = _run_whole if whole else _run_tiles
    repeats = 1 if CPU_FLASH_HAS_GQA else problem.q.shape[2] // problem.k.shape[2]
    if repeats == 1 and (dtype is wide or (whole and cpu_multiplies_natively(dtype))):
        return run_conformed(problem, kernel, 1)

    # A half type is widened where results are summed, or where the processor would emulate it.
    def for_keys(tensor: Tensor) -> Tensor:
        return tensor.to(wide) if repeats == 1 else tensor.to(wide).repeat_interleave(repeats, 2)

    problem = problem.map_tensors(
        rows=lambda t: t.to(wide), keys=for_keys, mask=unchanged, slopes=unchanged
    )
    first, *rest = run_conformed(problem, kernel, 1)
    if problem.cotangents:
        rest = [t if t is None else t.unflatten(2, (-1, repeats)).sum(3).to(dtype) for t in rest]
    return first if first is None else first.to(dtype), *rest


def _one_call_is_causal(problem: Problem) -> bool | None:
    """The kernel's top-left `is_causal` for this problem, or None if it needs a bias."""
    x, layout = problem.inputs[0], problem.layout
    if not (x.mask is x.slopes is layout.q_segments is layout.q_offsets is None):
        return None
    offset, length_q, length_k = problem.offset, problem.q.shape[1], problem.k.shape[1]
    first, last = band(problem, offset, offset)
    if first + length_q > 1:
        return None
    if last >= length_k - 1:
        return False
    # With more keys than queries the kernel would read keys that no row sees.
    return True if last == 0 and length_k <= length_q else None


def _heads_first(tensor: Tensor | None) -> Tensor:
    """The kernel misreads a last stride other than 1."""
    assert tensor is not None
    return (tensor if tensor.stride(-1) == 1 else tensor.contiguous()).transpose(1, 2)


def _run_whole(problem: Problem) -> Tensors:
    q, k, v = map(_heads_first, problem.inputs[0][:3])
    is_causal = bool(_one_call_is_causal(problem))
    if not problem.cotangents:
        out, lse = cpu_flash_forward(q, k, v, 0.0, is_causal, scale=problem.scale)
        return out.transpose(1, 2), lse
    dout, out = _heads_first(problem.cotangents[0].out), _heads_first(problem.saved.out)
    gradients = cpu_flash_backward(
        dout, q, k, v, out, problem.saved.lse, 0.0, is_causal, scale=problem.scale
    )
    pairs = zip(gradients, problem.needs, strict=False)
    return *[gradient.transpose(1, 2) if need else None for gradient, need in pairs], None, None


def _block_rows(problem: Problem) -> int:
    """Few rows where that skips more hidden keys, and always few enough to bound the bias."""
    (_, length_q, heads, _), length_k = problem.q.shape, problem.k.shape[1]
    first, last = band(problem, problem.offset, problem.offset)
    banded = first + length_q > 1 or last < length_k - 1 or problem.layout.q_offsets is not None
    mask = None if problem.mask is None else compact(problem.mask)
    same_for_all_rows = not banded and problem.slopes is problem.layout.q_segments is None
    if same_for_all_rows and (mask is None or mask.shape[2] == 1):
        return length_q
    width = min(length_k, last - first + 1)
    planes = heads if problem.slopes is not None else 1 if mask is None else mask.shape[1]
    affordable = max(32, _BIAS_ELEMENTS // (planes * max(width, 1)))
    return min(affordable, 64 if width <= 512 and banded else 192 if banded else 256)


def _batch_slices(problem: Problem, block_rows: int) -> list[slice]:
    batch, _, heads, _ = problem.q.shape
    step = max(1, 4 * _BIAS_ELEMENTS // (heads * block_rows * problem.k.shape[1]))
    return [slice(start, start + step) for start in range(0, batch, step)]


def _run_tiles(problem: Problem) -> Tensors:
    visibility = Visibility(problem, _block_rows(problem), problem.q.dtype)
    problem = visibility.cleaned()
    results = problem.blank_results()
    q, k, v = map(_heads_first, problem.inputs[0][:3])
    if problem.cotangents:
        dout, out = _heads_first(problem.cotangents[0].out), _heads_first(problem.saved.out)

    for batch in _batch_slices(problem, visibility.block_rows):
        for tile in visibility.tiles(batch, EVERYTHING):
            rows, keys = (batch, EVERYTHING, tile.rows), (batch, EVERYTHING, tile.keys)
            inputs = (
                q[rows],
                _heads_first(k[keys].transpose(1, 2)),
                _heads_first(v[keys].transpose(1, 2)),
            )
            options = {"attn_mask": visibility.bias(tile), "scale": problem.scale}
            if problem.cotangents:
                # `cleaned` has replaced the -inf of rows without a key, which would give NaN.
                lse = present(problem.saved.lse)[rows]
                gradients = cpu_flash_backward(
                    dout[rows], *inputs, out[rows], lse, 0.0, False, **options
                )
                _add_gradients(results, gradients, tile)
            else:
                out, lse = cpu_flash_forward(*inputs, 0.0, False, **options)
                present(results[0])[batch, tile.rows] = out.transpose(1, 2)
                present(results[1])[rows] = lse
    if not problem.cotangents and visibility.no_key is not None:
        present(results[1]).masked_fill_(visibility.no_key, -torch.inf)  # the kernel reports 0
    return results


def _add_gradients(results: Tensors, gradients: Tensors, tile: Tile) -> None:
    for result, gradient, where in zip(
        results, gradients, (tile.rows, tile.keys, tile.keys), strict=False
    ):
        if result is not None:
            add_at(result[tile.batch], 1, where, present(gradient).transpose(1, 2))
