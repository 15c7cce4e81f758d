"""The layers of which torch gets some derivative wrong, or raises. tests/exact has the census.

An order names its derivatives, outermost first: R is reverse mode, F is torch.func's forward mode,
and D is that of `torch.autograd.forward_ad`. L is a later derivative, in the cotangent alone, of
the function that `vjp` returns.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch

from .formulas import activations, distances, losses, matrices, norms, sampling, scattering

Arguments = dict[int | str, Any]  # of a call, by position or by keyword


@dataclass(frozen=True, eq=False)
class Layer:
    operators: str  # their names in ATen
    formula: Callable[..., Any]
    sound_in: str = "R"  # a pattern for the orders that are left to torch's operator
    applies: Callable[[Arguments], bool] | None = None  # of an operator's entries, the first wins
    results: int = 1  # how many the formula gives; any later ones have no derivative
    updates: tuple[int | str, ...] = ()  # the positions and names of what it changes in place
    misleads: bool = False  # whether its repeated backward passes can give a wrong number
    is_deferred: bool = True  # False if keeping the input for a later choice would cost memory
    runs_under_transforms: bool = True
    maps_any_layout: bool = True  # under vmap

    def is_sound_in(self, order: str) -> bool:
        return not order or re.fullmatch(self.sound_in, order) is not None


def _given(arguments: Arguments, *places: int | str) -> Any:
    return next((arguments[place] for place in places if place in arguments), None)


def _has_only_a_bias(arguments: Arguments) -> bool:
    return _given(arguments, 2, "weight") is None and _given(arguments, 3, "bias") is not None


def _is_training(arguments: Arguments) -> bool:
    return bool(_given(arguments, 5, "training", "use_input_stats"))


def _keeps_no_statistics(arguments: Arguments) -> bool:
    return _given(arguments, 3) is True  # `training`, in the overload that has no others


def _has_positions(arguments: Arguments) -> bool:
    return bool(_given(arguments, 0, "input", "self").dim() > 2)


def _pads_output(arguments: Arguments) -> bool:
    padding = _given(arguments, 5, "output_padding")
    return any(padding) if isinstance(padding, Sequence) else bool(padding)


def _has_a_plain_gradient(arguments: Arguments) -> bool:
    return not (_given(arguments, 3, "scale_grad_by_freq") or _given(arguments, 5, "sparse"))


def is_product(arguments: Arguments) -> bool:
    return _given(arguments, 4, "reduce") == "prod"


# A norm's second derivatives over reverse mode look right, but not if vmap runs the backward pass.
_FIRST = "[FDR]|LR"
_UP_TO_SECOND = "[FDRL]?[FDR]"
_ALL_BUT_REVERSE_OVER_DUAL = "[DL]?[FR]*"
_REVERSE = "L?R*"
_RUNNING = (3, 4, "running_mean", "running_var")

_LAYER_NORMS = "layer_norm native_layer_norm"
_BATCH_NORMS = (
    "batch_norm native_batch_norm _batch_norm_impl_index _native_batch_norm_legit "
    "_native_batch_norm_legit_functional"
)
_TRANSPOSED = "conv_transpose1d conv_transpose2d conv_transpose3d"

_Misleading = partial(Layer, misleads=True)

LAYERS = (
    _Misleading(_LAYER_NORMS, norms.layer_norm, applies=_has_only_a_bias),
    _Misleading(_LAYER_NORMS, norms.layer_norm, _FIRST),
    Layer("group_norm", norms.group_norm, maps_any_layout=False),
    _Misleading(
        "_native_batch_norm_legit", norms.stateless_batch_norm, _FIRST, _keeps_no_statistics
    ),
    _Misleading(_BATCH_NORMS, norms.batch_norm, _FIRST, _is_training, updates=_RUNNING),
    _Misleading("instance_norm", norms.instance_norm, _FIRST, _is_training, updates=_RUNNING),
    _Misleading("_weight_norm _weight_norm_interface", norms.weight_norm),
    Layer("linalg_vector_norm", distances.vector_norm),
    Layer("linalg_matrix_norm", distances.matrix_norm),
    Layer("linalg_norm", distances.linalg_norm),
    Layer("norm", distances.norm),
    Layer("dist", distances.dist),
    Layer("pairwise_distance", distances.pairwise_distance),
    Layer("cosine_similarity", distances.cosine_similarity),
    Layer("cdist", distances.cdist),
    _Misleading("pdist", distances.pdist),
    Layer("std", distances.std),
    Layer("std_mean", distances.std_mean, results=2),
    _Misleading("det linalg_det", matrices.det),
    Layer("slogdet linalg_slogdet", matrices.slogdet, results=2),
    Layer("logdet", matrices.logdet),
    Layer("linalg_solve linalg_solve_ex", matrices.solve),
    Layer("linalg_tensorsolve", matrices.tensorsolve),
    Layer("triangular_solve", matrices.triangular_solve, _REVERSE, results=2),
    Layer("cholesky_inverse", matrices.cholesky_inverse, _REVERSE),
    Layer("linalg_householder_product orgqr", matrices.householder_product, _REVERSE),
    Layer("scatter_reduce", scattering.scatter_product, "", is_product),
    Layer("silu", activations.silu, _ALL_BUT_REVERSE_OVER_DUAL),
    Layer("mish", activations.mish, _ALL_BUT_REVERSE_OVER_DUAL),
    Layer("glu", activations.glu),
    Layer("hardsigmoid", activations.hardsigmoid),
    Layer("softmax special_softmax", activations.softmax, _ALL_BUT_REVERSE_OVER_DUAL),
    Layer("log_softmax special_log_softmax", activations.log_softmax, _ALL_BUT_REVERSE_OVER_DUAL),
    Layer("logsumexp special_logsumexp", activations.logsumexp, _ALL_BUT_REVERSE_OVER_DUAL),
    _Misleading("logcumsumexp", activations.logcumsumexp),
    Layer(
        "cross_entropy_loss", losses.cross_entropy_loss, applies=_has_positions, is_deferred=False
    ),
    Layer("cross_entropy_loss", losses.cross_entropy_loss, _ALL_BUT_REVERSE_OVER_DUAL),
    Layer("nll_loss_nd", losses.nll_loss, applies=_has_positions),
    Layer("mse_loss", losses.mse_loss),
    Layer("huber_loss", losses.huber_loss),
    Layer("soft_margin_loss", losses.soft_margin_loss),
    Layer("multi_margin_loss", losses.multi_margin_loss),
    Layer("multilabel_margin_loss", losses.multilabel_margin_loss),
    Layer("cosine_embedding_loss", losses.cosine_embedding_loss),
    Layer("triplet_margin_loss", losses.triplet_margin_loss),
    # torch's gradient is right only after it has gone back through a log_softmax.
    Layer("ctc_loss", losses.ctc_loss, "", runs_under_transforms=False),
    Layer("grid_sampler grid_sampler_2d grid_sampler_3d", sampling.grid_sampler),
    Layer(_TRANSPOSED, sampling.conv_transpose, _UP_TO_SECOND, _pads_output),
    Layer("embedding_bag", sampling.embedding_bag, applies=_has_a_plain_gradient),
)


def _refuse_eig(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        "before torch 2.16, two forward-mode derivatives of a derivative of linalg.eig or eigvals "
        "are wrong; take all but one in reverse mode, or use eigh for a Hermitian matrix"
    )


# torch's other faults with eigenvalues show as NaN or an error. A formula would be worse than
# torch's operator near equal eigenvalues.
_EIG = Layer("linalg_eig linalg_eigvals", _refuse_eig, "(?!.*[FD].*[FD].).*")
REFUSED = (_EIG,) if torch.__version__ < "2.16.0.dev" else ()
