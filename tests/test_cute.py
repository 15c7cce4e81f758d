"""FlashAttention-4's functions, against what flash-attn-4 4.0.0b43 documents. It needs a GPU."""

import inspect

import pytest
import torch
from torch.testing import assert_close

from flash_attn_func import cute

from .support.differences import SECOND_ORDERS, wrong_orders
from .support.tools import qkv, randn

SHARED = "softmax_scale causal window_size learnable_sink softcap num_splits pack_gqa deterministic"
LATEST = "gather_bwd_recompute_p gather_bwd_token_chunk config scales"
PARAMETERS = {
    "flash_attn_func": f"""q k v qv gather_kv_indices {SHARED} score_mod score_mod_bwd mask_mod
        aux_tensors aux_scalars block_sparse_tensors block_sparse_tensors_bwd return_lse
        {LATEST}""",
    "flash_attn_varlen_func": f"""q k v qv cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k
        min_seqlen_k seqused_q seqused_k gather_kv_indices page_table {SHARED} score_mod
        score_mod_bwd mask_mod block_sparse_tensors aux_tensors aux_scalars return_lse
        scheduler_metadata seqlen_k_per_split disable_scheduler_metadata {LATEST}""",
}
SINKS = torch.tensor([0.5, -1.0, 2.0, 0.0], dtype=torch.float64)
OPTIONS = [
    {},
    {"causal": True, "softmax_scale": 0.3, "learnable_sink": SINKS},
    {"window_size": (2, None), "softcap": 1.5},
    {"window_size": (1, 3), "causal": True},
    {"window_size": (4, -2), "learnable_sink": SINKS},
    {"window_size": (None, -2)},
    {"window_size": (-2, 3)},
    {"window_size": (-2, None)},
]


def plain(q, k, v, qv=None, window_size=(None, None), causal=False, learnable_sink=None, **more):
    """(out, lse) of one sequence, with the heads first in lse."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores, dim = torch.einsum("qhd,khd->hqk", q, k), q.shape[-1]
    if qv is not None:
        scores, dim = scores + torch.einsum("qhd,khd->hqk", qv, v), dim + v.shape[-1]
    scores = scores * more.get("softmax_scale", dim**-0.5)
    if cap := more.get("softcap"):
        scores = cap * torch.tanh(scores / cap)
    ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    left, right = window_size[0], 0 if causal else window_size[1]
    seen = (ahead >= (-99 if left is None else -left)) & (ahead <= (99 if right is None else right))
    weights = scores.exp() * seen
    total = weights.sum(-1) + (0 if learnable_sink is None else learnable_sink.exp()[:, None])
    return torch.einsum("hqk,khd->qhd", weights / total.clamp(1e-99)[..., None], v), total.log()


def plain_batch(*tensors, **options):
    results = [plain(*row, **options) for row in zip(*tensors, strict=True)]
    return tuple(map(torch.stack, zip(*results, strict=True)))


@pytest.mark.parametrize("name", PARAMETERS)
def test_the_order_of_the_arguments(name):
    assert list(inspect.signature(getattr(cute, name)).parameters) == PARAMETERS[name].split()
    assert getattr(cute.interface, name) is getattr(cute, name)


@pytest.mark.usefixtures("on_each_cpu_path")
@pytest.mark.parametrize("lengths", [(5, 9), (9, 5)])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_dense(lengths, options):
    tensors = qkv(*lengths)
    expected = plain_batch(*tensors, **options)
    assert_close(cute.flash_attn_func(*tensors, **options), expected)
    assert_close(cute.flash_attn_varlen_func(*tensors, **options), expected)


@pytest.mark.parametrize("keys", ["packed", "padded", "paged"])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_varlen(keys, options):
    q, (k, v) = randn(11, 4, 4), randn(2, 2, 8, 2, 4)
    cu_q, used_q, used_k = torch.tensor([0, 4, 11]), [3, 7], [8, 5]
    layout, given = {}, (k, v)
    if keys == "packed":
        layout, given = {"cu_seqlens_k": torch.tensor([0, 8, 16])}, (x.flatten(0, 1) for x in given)
    elif keys == "paged":
        layout = {"page_table": torch.tensor([[3, 2], [1, 0]])}
        given = (x.view(4, 4, 2, 4).flip(0) for x in given)
    out, lse = cute.flash_attn_varlen_func(
        q, *given, cu_seqlens_q=cu_q, seqused_q=torch.tensor(used_q),
        seqused_k=torch.tensor(used_k), **layout, **options,
    )  # fmt: skip
    assert not out[3].any()
    for b, rows in enumerate([slice(0, 3), slice(4, 11)]):
        expected = plain(q[rows], k[b, : used_k[b]], v[b, : used_k[b]], **options)
        assert_close((out[rows], lse[:, rows]), expected)


def test_pages_are_full_by_default_and_take_qv():
    (q, k, v), qv = qkv(3, 8), randn(2, 3, 4, 4)
    pools = (x.view(4, 4, 2, 4) for x in (k, v))
    out, lse = cute.flash_attn_varlen_func(q, *pools, qv, page_table=torch.arange(4).view(2, 2))
    assert_close((out, lse.mT), plain_batch(q, k, v, qv))


def test_qv_comes_fourth_and_puts_the_heads_last_in_the_lse():
    (q, k, v), qv = qkv(5, 7), randn(2, 5, 4, 4)
    out, lse = cute.flash_attn_func(q, k, v, qv)
    assert_close((out, lse.mT), plain_batch(q, k, v, qv))
    out, lse = cute.flash_attn_func(None, None, v, qv)
    assert_close((out, lse.mT), plain_batch(qv, v, v))


def test_one_tensor_of_512_for_keys_and_values():
    q, latent, _ = qkv(3, 2, dim=512)
    for arguments in ((q, latent, latent), (q[..., :64], latent, latent, q)):
        out, lse = cute.flash_attn_func(*arguments)
        assert_close((out, lse.mT), plain_batch(q, latent, latent))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_fp8_gives_bfloat16(dtype):
    tensors = [x.to(dtype) for x in qkv()]
    expected = cute.flash_attn_func(*(x.bfloat16() for x in tensors))
    assert_close(cute.flash_attn_func(*tensors), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"window_size": (-1, -1)}, {}),
        ({"window_size": (-1, -1), "causal": True}, {"causal": True}),
        ({"window_size": (-1, 0)}, {"causal": True}),
        ({"window_size": (2, -1), "causal": True}, {"window_size": (2, 0)}),
    ],
    ids=str,
)
def test_flash_attn_2s_way_to_write_no_bound(given, meant):
    tensors = qkv()
    assert_close(cute.flash_attn_func(*tensors, **given), plain_batch(*tensors, **meant))


@pytest.mark.parametrize("window", [(5, -1), (-1, 5), (None, -1), (-1, None), (2, -3)], ids=str)
def test_a_window_on_which_its_releases_disagree(window):
    with pytest.raises(ValueError, match=r"window_size=\(.*\) is ambiguous"):
        cute.flash_attn_func(*qkv(), window_size=window)


@pytest.mark.parametrize("function", [cute.flash_attn_func, cute.flash_attn_varlen_func])
def test_derivatives_through_the_sinks_and_the_lse(function):
    def loss(x):
        out, lse = function(x, x.sin(), x.cos(), window_size=(3, -2), learnable_sink=x[0, 0, :, 0])
        return out.sin().sum() + lse.cos().sum()

    assert not wrong_orders(loss, randn(2, 5, 2, 4), SECOND_ORDERS)


def test_it_compiles_to_one_graph():
    def attend(q, k, v, cu):
        options = {"window_size": (4, -2), "learnable_sink": SINKS}
        packed = cute.flash_attn_varlen_func(q[0], k[0], v[0], None, cu, cu, **options)
        return packed, cute.flash_attn_func(q, k, v, **options)

    arguments = *qkv(), torch.tensor([0, 2, 6])
    compiled = torch.compile(attend, backend="eager", fullgraph=True)
    assert_close(compiled(*arguments), attend(*arguments))


@pytest.mark.parametrize("function", [cute.flash_attn_func, cute.flash_attn_varlen_func])
@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("score_mod", r"score_mod\(score, b, h, q_idx, kv_idx\) for flash_attn_func\.flash_attn_"),
        ("score_mod_bwd", "derive its backward pass"),
        ("mask_mod", r"mask_mod\(b, h, q_idx, kv_idx\)"),
        ("block_sparse_tensors", "mask_mod"),
        ("gather_kv_indices", "mask_mod"),
        ("scales", "flash_attn_3_interface"),
    ],
)
def test_what_we_cannot_compute_is_refused_by_name(function, name, remedy):
    with pytest.raises(NotImplementedError, match=f"FlashAttention-4's {name}: .*{remedy}"):
        function(*qkv(), **{name: object()})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"learnable_sink": SINKS[:3]}, r"learnable_sink must fit \(heads\) = \(4,\)"),
        ({"page_table": [[0], [1]], "cu_seqlens_k": [0, 6, 12]}, "cu_seqlens_k must be None"),
        ({"page_table": [[0], [1]], "seqused_k": [6, 7]}, "seqused_k"),
        ({"window_size": 3}, "window_size must be a pair"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cute.flash_attn_varlen_func(*qkv(), **change)
