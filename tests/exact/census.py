"""Calls of each layer in the table, and of the layers that need no entry, as functions of one x."""

import torch
import torch.nn.functional as F
from torch import linalg, nn

SHAPE = 2, 4, 6
aten = torch.ops.aten

_generator = torch.Generator().manual_seed(0)
_FIXED = torch.randn(SHAPE, generator=_generator, dtype=torch.float64)
LABELS = torch.tensor([1, 0, 5, 1])
LABEL_SETS = torch.tensor([[3, 0, -1, 1, 2, 2], [-1, 0, 0, 0, 0, 0], [1, 1, 2, -1, 0, 0], [5] * 6])
SIGNS = torch.tensor([1, -1, -1, 1])
INDICES, OFFSETS = torch.tensor([0, 3, 1, 1, 2, 0]), torch.tensor([0, 2, 2, 5])
TARGETS = torch.tensor([[1, 1, 2], [3, 2, 0]])


def fixed(x):
    return _FIXED.to(x.dtype)


def square(x):
    """Well conditioned, with pivots off the diagonal and determinants of both signs."""
    order = torch.tensor([[1, 0, 2, 3], [1, 2, 0, 3]])
    return 0.3 * x[..., :4] + 2 * F.one_hot(order).to(x.dtype)


def triangle(x):
    return 0.3 * x[..., :4].tril() + 2 * torch.eye(4, dtype=x.dtype)


def spread(x):
    """With eigenvalues far apart."""
    return 0.2 * x[0, :3, :3] + torch.diag(torch.arange(3, dtype=x.dtype))


def as_complex(x):
    return torch.complex(x, x.flip(-1).sin())


def image(x):
    return x.view(2, 2, 3, 4)


def channels_last(x):
    return x.view(2, 3, 2, 4).permute(0, 3, 1, 2)


def grid(x, rank=2):
    """Some samples lie outside the image."""
    return (0.8 * x.flip(0)).view(2, *[2] * (rank - 1), -1, rank)


def statistics(x):
    return torch.zeros_like(x[0, :, 0]).detach(), torch.ones_like(x[0, :, 0]).detach()


def frames(x):
    return x.permute(2, 0, 1).log_softmax(-1)


def _sampled(mode, padding, align_corners):
    return lambda x: F.grid_sample(image(x), grid(x), mode, padding, align_corners)


def _bags(mode, **options):
    return lambda x: F.embedding_bag(INDICES, x[0], OFFSETS, mode=mode, **options)


# By an entry's first operator. torch fails on the first call of each.
IN_THE_TABLE = {
    "layer_norm, with only a bias": [lambda x: F.layer_norm(x, (6,), bias=x[0, 0])],
    "layer_norm": [
        lambda x: F.layer_norm(x, (6,), x[0, 0], x[0, 1]),
        lambda x: F.layer_norm(x.transpose(0, 1), [2, 6], weight=x[:, 0], eps=0.1),
        lambda x: torch.layer_norm(input=x, normalized_shape=(6,), weight=x[1, 0]),
        lambda x: torch.native_layer_norm(x, (6,), x[0, 0], x[0, 1], 1e-3)[0],
        lambda x: aten.layer_norm(x, [6]),
        lambda x: aten.native_layer_norm.default(x, [6], x[0, 0], x[0, 1], 1e-3)[0],
    ],
    "group_norm": [
        lambda x: F.group_norm(channels_last(x), 2, x[0, :, 0], x[1, :, 0]),
        lambda x: torch.group_norm(x[0].T, 2, eps=0.1),
    ],
    "_native_batch_norm_legit": [
        lambda x: aten._native_batch_norm_legit(x, x[0, :, 0], x[1, :, 0], True, 0.1, 1e-3)[0],
    ],
    "batch_norm": [
        lambda x: F.batch_norm(x, None, None, x[0, :, 0], x[1, :, 0], training=True),
        lambda x: F.batch_norm(channels_last(x), *statistics(x), training=True, eps=0.1),
        lambda x: torch.native_batch_norm(x[0].T, x[1, :, 0], None, None, None, True, 0.1, 0.1)[0],
        lambda x: torch._batch_norm_impl_index(x, None, None, None, None, True, 0.1, 0.1, False)[0],
    ],
    "instance_norm": [
        lambda x: F.instance_norm(x, weight=x[0, :, 0], bias=x[1, :, 0]),
        lambda x: nn.InstanceNorm1d(4)(x[0]),
    ],
    "_weight_norm": [
        lambda x: torch._weight_norm(x[0], x[1, :, :1].contiguous(), 0),
        lambda x: torch._weight_norm(x, x[:1, :1].contiguous(), dim=2),
        lambda x: torch._weight_norm(x, x[:1, :, :1].contiguous(), 1),
        lambda x: torch._weight_norm(x, x[0, 0, 0], -1),
    ],
    "linalg_vector_norm": [
        lambda x: linalg.vector_norm(x, dim=-1),
        lambda x: F.normalize(x, dim=-1),
        lambda x: F.normalize(x, p=3),
        lambda x: x.norm(dim=(0, 2), keepdim=True),
        lambda x: torch.norm(x, p=1, dim=1),
        lambda x: linalg.vector_norm(x, ord=torch.inf, axis=1, keepdims=True),
        lambda x: linalg.vector_norm(x, -1.5),
        lambda x: linalg.vector_norm(as_complex(x), dim=0),
        lambda x: linalg.vector_norm(x[:, :, None] - x[:, None], dim=-1),  # with zeros
    ],
    "linalg_matrix_norm": [
        linalg.matrix_norm,
        lambda x: linalg.matrix_norm(x, 1, (0, 2), True),
        lambda x: linalg.matrix_norm(x, -torch.inf),
        lambda x: linalg.matrix_norm(x, "nuc"),
    ],
    "linalg_norm": [
        linalg.norm,
        lambda x: linalg.norm(x, 3, 1),
        lambda x: linalg.norm(x[0], "fro"),
        lambda x: linalg.norm(x, ord=-1, dim=(1, 2)),
    ],
    "norm": [lambda x: aten.norm(x, 2, [1]), lambda x: aten.norm.Scalar(x)],
    "dist": [lambda x: torch.dist(x[0], x[1]), lambda x: x.dist(x2=x[0, 0].cos(), p=3)],
    "pairwise_distance": [
        lambda x: F.pairwise_distance(x[0], x[1]),
        lambda x: F.triplet_margin_with_distance_loss(x[0], x[1], x[0].cos(), swap=True),
    ],
    "cosine_similarity": [
        lambda x: F.cosine_similarity(x[0], x[1]),
        lambda x: torch.cosine_similarity(x1=x[0, :, None], x2=x[1, :, :1], dim=-1),
    ],
    "cdist": [
        lambda x: torch.cdist(x[0], x[1]),
        lambda x: torch.cdist(x, x[0].cos(), p=1),
        lambda x: torch.cdist(x[0], x[1], compute_mode="use_mm_for_euclid_dist"),
        lambda x: torch.cdist(x, x),  # with zeros
    ],
    "pdist": [lambda x: F.pdist(x[0]), lambda x: F.pdist(x[1], p=3)],
    "std": [
        lambda x: x.std(-1),
        lambda x: torch.std(x, False),
        lambda x: x.std(dim=(0, 1), correction=0, keepdim=True),
    ],
    "std_mean": [lambda x: torch.std_mean(x, 1)],
    "det": [lambda x: linalg.det(square(x)), lambda x: square(x)[0].det()],
    "slogdet": [
        lambda x: linalg.slogdet(square(x)),
        lambda x: square(x).slogdet().logabsdet,
        lambda x: torch.slogdet(as_complex(square(x))),
    ],
    "logdet": [lambda x: torch.logdet(square(x)[1])],
    "linalg_solve": [
        lambda x: linalg.solve(square(x), x),
        lambda x: linalg.solve(square(x), x[:, :, 5]),
        lambda x: linalg.solve(A=square(x)[0], B=x.mT, left=False),
        lambda x: linalg.solve_ex(square(x)[1], x[0, :, 0]).result,
    ],
    "linalg_tensorsolve": [
        lambda x: linalg.tensorsolve(square(x)[0].view(2, 2, 4), x[1, :2, :2]),
        lambda x: linalg.tensorsolve(square(x)[0].view(4, 2, 2), x[1, :2, :2], dims=(0,)),
    ],
    "triangular_solve": [
        lambda x: torch.triangular_solve(x, triangle(x), upper=False),
        lambda x: x.triangular_solve(square(x)[0], transpose=True, unitriangular=True).solution,
    ],
    "cholesky_inverse": [
        lambda x: torch.cholesky_inverse(triangle(x)),
        lambda x: triangle(x).mT.cholesky_inverse(upper=True),
    ],
    "linalg_householder_product": [
        lambda x: linalg.householder_product(0.5 * x.mT, 0.3 * x[..., 0]),
        lambda x: (0.5 * x[0].T).orgqr(input2=0.3 * x[1, 0, :2]),
    ],
    "scatter_reduce": [
        lambda x: x.cos().scatter_reduce(2, INDICES.expand(2, 4, 6) // 2, x, "prod"),
        lambda x: torch.scatter_reduce(x[0], 0, LABEL_SETS % 3, x[1], "prod", include_self=False),
        lambda x: x[0, 0].clone().scatter_reduce_(0, INDICES, x[1, 0], reduce="prod"),
    ],
    "silu": [F.silu],
    "mish": [nn.Mish()],
    "glu": [F.glu, nn.GLU(1)],
    "hardsigmoid": [lambda x: F.hardsigmoid(2 * x), lambda x: F.hardsigmoid(2 * x, inplace=True)],
    "softmax": [lambda x: x.softmax(-1), lambda x: F.softmin(x, 1, dtype=torch.float64)],
    "log_softmax": [nn.LogSoftmax(1), lambda x: torch.special.log_softmax(x, 0)],
    "logsumexp": [lambda x: x.logsumexp(-1), lambda x: torch.logsumexp(x, (0, 2), keepdim=True)],
    "logcumsumexp": [lambda x: x.logcumsumexp(-1)],
    "cross_entropy_loss, with positions": [
        lambda x: F.cross_entropy(x.mT, LABEL_SETS[2:, :4].abs(), reduction="none"),
        lambda x: F.cross_entropy(x, fixed(x).softmax(1), fixed(x)[0, :, 0], label_smoothing=0.2),
    ],
    "cross_entropy_loss": [
        lambda x: F.cross_entropy(x[0], LABELS),
        lambda x: F.cross_entropy(
            x[0], LABELS, fixed(x)[0, 0].abs(), ignore_index=0, label_smoothing=0.1
        ),
        lambda x: F.cross_entropy(x[0, 0], LABELS[0], reduction="sum"),
    ],
    "nll_loss_nd": [lambda x: F.nll_loss(x.mT, LABEL_SETS[2:, :4].abs(), ignore_index=5)],
    "mse_loss": [
        lambda x: F.mse_loss(x, fixed(x)),
        lambda x: nn.MSELoss(reduction="none")(x[0], x[1]),
    ],
    "huber_loss": [lambda x: F.huber_loss(x[0], x[1], reduction="sum", delta=0.7)],
    "soft_margin_loss": [lambda x: F.soft_margin_loss(x, fixed(x).sign())],
    "multi_margin_loss": [
        lambda x: F.multi_margin_loss(x[0], LABELS),
        lambda x: F.multi_margin_loss(x[0], LABELS, 2, 0.5, fixed(x)[0, 0], reduction="none"),
        lambda x: F.multi_margin_loss(x[0, 0], LABELS[0], reduction="none"),
    ],
    "multilabel_margin_loss": [
        lambda x: F.multilabel_margin_loss(x[0], LABEL_SETS),
        lambda x: F.multilabel_margin_loss(x[0, 0], LABEL_SETS[0], reduction="none"),
    ],
    "cosine_embedding_loss": [lambda x: F.cosine_embedding_loss(x[0], x[1], SIGNS, margin=-0.5)],
    "triplet_margin_loss": [lambda x: F.triplet_margin_loss(x[0], x[1], x[0].cos(), swap=True)],
    "ctc_loss": [
        lambda x: F.ctc_loss(frames(x), TARGETS, (6, 5), (3, 2)),
        lambda x: F.ctc_loss(frames(x), TARGETS[0], torch.tensor([6, 2]), torch.tensor([3, 0])),
        lambda x: F.ctc_loss(frames(x), TARGETS, (3, 6), (3, 1), 0, "none", zero_infinity=True),
        lambda x: F.ctc_loss(frames(x)[:, 0], TARGETS[1], (6,), (3,), blank=1, reduction="none"),
    ],
    "grid_sampler": [
        _sampled("bilinear", "zeros", False),
        _sampled("bilinear", "border", True),
        _sampled("bilinear", "reflection", False),
        _sampled("nearest", "reflection", True),
        _sampled("bicubic", "zeros", True),
        _sampled("bicubic", "reflection", False),
        lambda x: F.grid_sample(x.view(2, 2, 2, 3, 2), grid(x, 3), align_corners=False),
    ],
    "conv_transpose1d": [
        lambda x: F.conv_transpose1d(x, x.view(4, 4, 3), x[0, :, 0], 2, 1, 1),
        lambda x: F.conv_transpose2d(
            image(x)[0], x.view(2, 2, 4, 3), stride=(3, 2), output_padding=(2, 0), groups=2
        ),
    ],
    "embedding_bag": [
        _bags("mean"),
        _bags("max", padding_idx=3),
        _bags("mean", padding_idx=1),
        lambda x: F.embedding_bag(INDICES.view(2, 3), x[0], mode="sum"),
        lambda x: F.embedding_bag(
            INDICES[:5], x[0], OFFSETS, mode="sum", per_sample_weights=x[1, 0, :5],
            include_last_offset=True,
        ),
    ],
}  # fmt: skip

# torch 2.16 has put these right.
MENDED_IN_2_16 = {"group_norm", "det", "slogdet", "logdet", "linalg_solve", "linalg_tensorsolve"}
MENDED_IN_2_16 |= {"triangular_solve", "linalg_householder_product"}

# What else transformers, diffusers, timm and torch.nn run that has a derivative rule of its own.
SOUND = {
    "rms_norm": lambda x: F.rms_norm(x.mT, (4,), x[0, :, 0], 1e-5),
    "batch_norm in evaluation": lambda x: F.batch_norm(
        x, fixed(x)[0, :, 0], fixed(x)[1, :, 0].abs(), x[0, :, 0], x[1, :, 0]
    ),
    "local_response_norm": lambda x: F.local_response_norm(x, 2),
    "var_mean": lambda x: torch.var_mean(x, -1),
    "gelu": lambda x: (F.gelu(x), F.gelu(x, approximate="tanh")),
    "smooth activations": lambda x: (F.softplus(x), F.logsigmoid(x)),
    "rectifiers": lambda x: (F.elu(x), F.hardswish(x), F.leaky_relu(x), F.prelu(x, x[0, :, 0])),
    "binary_cross_entropy": lambda x: F.binary_cross_entropy_with_logits(x, fixed(x).sigmoid()),
    "kl_div": lambda x: F.kl_div(x, fixed(x).sigmoid(), reduction="batchmean"),
    "l1_loss": lambda x: (F.l1_loss(x, fixed(x)), F.smooth_l1_loss(x, fixed(x))),
    "embedding": lambda x: F.embedding(INDICES, x[0]),
    "convolution": lambda x: F.conv1d(x, 0.3 * x[..., :3], x[0, 0, :2], stride=2),
    "conv_transpose": lambda x: F.conv_transpose1d(x, 0.3 * x.view(4, 4, 3), stride=2, padding=1),
    "interpolate": lambda x: F.interpolate(image(x), scale_factor=2, mode="bicubic"),
    "pooling": lambda x: (F.max_pool1d(x, 2), F.adaptive_avg_pool1d(x, 4)),
    "scans": lambda x: (x.cumsum(-1), x.cumprod(1), x.topk(2).values),
    "solve_triangular": lambda x: linalg.solve_triangular(
        0.3 * x[..., :4] + torch.eye(4, dtype=x.dtype), x, upper=False
    ),
    "inv": lambda x: linalg.inv(square(x)),
    "fft": lambda x: torch.fft.irfft(torch.fft.rfft(x) * x[..., :4]),
    "complex rotary": lambda x: (
        torch.view_as_complex(x.reshape(2, 4, 3, 2))
        * torch.polar(fixed(x)[..., :3].abs(), x[..., :3])
    ),
}


def results_of(layer, x):
    found = layer(x)
    found = found if isinstance(found, tuple) else (found,)
    return [part for y in found for part in ((y.real, y.imag) if y.is_complex() else (y,))]


def loss_of(layer):
    """Curved before the layer and after it, so that no term of a derivative vanishes."""
    return lambda x: sum((0.5 * y + 0.3).sin().sum() for y in results_of(layer, x + 0.1 * x.sin()))
