"""A forward and a backward pass as separate calls, which share only out, lse and an rng_state."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._api.leaf import leaf
from ..._interface.arguments import dense_request, packed_request
from ..._interface.scalars import as_bool, describe
from ..._interface.scale import as_scale, underflows
from ..._interface.tensors import as_integers
from ..._problem import Outputs, Problem, Saved
from ..._torch_internals import may_carry_derivative
from ..._tracing.graphs import run_or_record
from ..._tracing.indices import checked_indices

# Our rng_state is (seed, _OUR_HASH). flash-attn's is (seed, offset), and no offset is negative.
_OUR_HASH = -1
_SEED_STEP = 0x1E3779B97F4A7C15  # between batch rows; it changes both halves of the seed
_GRADIENTS = ("q", "k", "v")


@leaf
def forward_pass(
    *operands: Any, return_softmax: bool, **options: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The operands are q, k and v, and for packed input the offsets and the longest lengths."""
    problem = _problem(operands, as_bool("return_softmax", return_softmax), options)
    device = problem.q.device
    if problem.options.dropout_p:
        seed = torch.randint(2**62, (1,), device=device)
        rng_state = F.pad(seed, (0, 1), value=_OUR_HASH)
        problem = _with_seeds(problem, rng_state)
    else:
        rng_state = torch.zeros(2, dtype=torch.int64, device=device)
    results = run_or_record(problem)
    out, lse = (_as_given(problem, results[name]) for name in ("out", "lse"))
    dmask = results["dmask"].flatten(0, 1) if problem.return_dmask else out.new_empty(0)
    return out, lse.masked_fill(lse == -torch.inf, torch.inf), dmask, rng_state


def backward_into(
    buffers: tuple[Tensor | None, ...],
    dout: Tensor,
    out: Tensor,
    lse: Tensor,
    rng_state: Tensor | None,
    *operands: Any,
    **options: Any,
) -> Tensor:
    for name, buffer, x in zip(_GRADIENTS, buffers, operands[:3], strict=True):
        if buffer is not None and isinstance(x, Tensor):
            _check_like(f"d{name}", buffer, x.shape, x.device)
    *gradients, delta = backward_pass(dout, out, lse, rng_state, *operands, **options)
    for buffer, gradient in zip(buffers, gradients, strict=True):
        if buffer is not None:
            buffer.copy_(gradient)
    return delta


@leaf
def backward_pass(*arguments: Any, **options: Any) -> tuple[Tensor, ...]:
    """`_gradients`, with results that raise when they are differentiated."""

    def detached(value: Any) -> Any:
        return value.detach() if isinstance(value, Tensor) else value

    scale = options.pop("softmax_scale")  # one with a derivative is refused
    plain = {name: detached(value) for name, value in options.items()}
    results = _gradients(*map(detached, arguments), softmax_scale=scale, **plain)
    given = [x for x in (*arguments, *options.values()) if isinstance(x, Tensor)]
    if not any(map(may_carry_derivative, given)):
        return results
    return tuple(_WithoutDerivative.apply(result, *given) for result in results)


class _WithoutDerivative(torch.autograd.Function):
    """The caller's Function keeps its lse, and a ring its keys, outside the graph. A second
    derivative would lack their terms."""

    generate_vmap_rule = True

    @staticmethod
    def forward(result: Tensor, *sources: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *directions: Any) -> NoReturn:
        raise RuntimeError(
            "_flash_attn_backward has no derivative; for a second derivative, differentiate "
            "flash_attn_func(..., return_lse=True) and merge_attention instead"
        )

    jvp = backward


def _gradients(
    dout: Tensor, out: Tensor, lse: Tensor, rng_state: Tensor | None, *operands: Any, **options: Any
) -> tuple[Tensor, ...]:
    """dq, dk, dv and delta = dout . out, for the weights P = exp(score - lse).

    The scores' gradient is P * (dout . v - delta). A back end knows only the softmax p over these
    keys, with results out' and lse'. For cotangents (g, c) it gives p * (g . v - g . out' + c).
    P = share * p, with share = exp(lse' - lse), so the two agree for

        g = share * dout        c = g . out' - share * delta
    """
    problem = _problem(operands, False, options)
    q = operands[0]
    for name, tensor in (("dout", dout), ("out", out)):
        _check_like(name, tensor, (*q.shape[:-1], problem.v.shape[-1]), q.device)
    _check_like("softmax_lse", lse, (*q.shape[:-3], q.shape[-2], q.shape[-3]), q.device)
    if problem.options.dropout_p:
        problem = _with_seeds(problem, rng_state)
    own = run_or_record(problem)
    own_out, own_lse, wide = own["out"], own["lse"], own["lse"].dtype

    # What is given for a row that sees none of these keys may be anything, NaN included.
    no_key = own_lse == -torch.inf
    share = (own_lse - lse).masked_fill(no_key, -torch.inf).exp()
    delta = (dout.to(wide) * out).sum(-1).mT.to(wide)
    g = (dout * share.mT.unsqueeze(-1)).to(own_out.dtype).masked_fill(no_key.mT.unsqueeze(-1), 0.0)
    c = (g.to(wide) * own_out).sum(-1).mT - share * delta.masked_fill(no_key, 0.0)
    pullback = problem._replace(
        saved=Saved(own_out, own_lse),
        cotangents=(Outputs(g, c.to(wide)),),
        needs=frozenset(_GRADIENTS),
    )
    gradients = run_or_record(pullback)
    return *(_as_given(problem, gradients[name]) for name in _GRADIENTS), delta


def _problem(operands: tuple[Any, ...], return_dmask: bool, options: dict[str, Any]) -> Problem:
    q, scale = operands[0], options["softmax_scale"]
    if scale is not None and isinstance(q, Tensor):
        # Any other scale would be moved into q, whose gradient would then lack it.
        scale = as_scale("softmax_scale", scale, q.dtype)
        options = options | {"softmax_scale": 0.0 if underflows(scale, q.dtype) else scale}
    request = dense_request if len(operands) == 3 else packed_request
    return request(*operands, return_attn_probs=return_dmask, **options).problem


def _as_given(problem: Problem, result: Tensor) -> Tensor:
    return result.squeeze(0) if problem.packed else result


def _with_seeds(problem: Problem, rng_state: Tensor | None) -> Problem:
    if not isinstance(rng_state, Tensor) or rng_state.shape != (2,):
        raise ValueError(
            f"dropout_p={problem.options.dropout_p} needs the rng_state of the forward pass, to "
            f"draw the same mask, got {describe(rng_state)}"
        )
    seed, mark = as_integers("rng_state", rng_state, problem.q.device)
    rule = "only an rng_state of flash_attn_func's own can be replayed, so rng_state[1] + 1"
    seed = seed + checked_indices(mark - _OUR_HASH, 1, rule)
    seeds = (seed + torch.arange(problem.q.shape[0], device=seed.device)) * _SEED_STEP
    return problem._replace(layout=problem.layout._replace(seeds=seeds))


def _check_like(name: str, value: object, shape: tuple[int, ...], device: torch.device) -> None:
    if not isinstance(value, Tensor) or not value.is_floating_point():
        raise TypeError(f"{name} must be a floating tensor, got {describe(value)}")
    if value.shape != shape or value.device != device:
        raise ValueError(
            f"{name} must have shape {tuple(shape)} on {device}, "
            f"got {tuple(value.shape)} on {value.device}"
        )
