"""What random calls do not reach: poisoned input, absent terms, skipped work and huge offsets."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch import func

import flash_attn_func as fa
from benchmarks.triton_unfused import unfused
from flash_attn_func._backends import selection
from flash_attn_func._backends.triton import configs, target

from ...support.compare import assert_accurate, curvatures, gradients, outputs, probes, tangents
from ...support.tools import qkv
from .terms import separate_curvatures, separate_tangents

EVERY_PASS = outputs, gradients, tangents, separate_tangents, curvatures


def small(device, length_q=20, length_k=None, **changes):
    sizes = {"batch": 1, "heads": 2, "kv_heads": 1, "dim": 8, "dtype": torch.float32}
    return qkv(length_q, length_k, device=device, **sizes | changes)


def attention(backend, function=fa.flash_attn_func, **options):
    def attend(*tensors):
        torch.manual_seed(0)
        with fa.use_backend(backend):
            return function(*tensors, **options, return_lse=True)

    return attend


def assert_all_accurate(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_accurate(ours, theirs.double())


def assert_like_tiled(derivative, tensors, **options):
    assert_all_accurate(
        *(derivative(attention(n, **options), tensors) for n in ("triton", "tiled"))
    )


@contextmanager
def launches(of_suspects=False):
    """The (kernel, arguments) of each launch; by default, not of those for suspects."""
    from flash_attn_func._backends.triton import launch

    log, real = [], launch.run

    def logged(kernel, programs, arguments, *options):
        is_for_suspects = kernel.__name__ == "find_suspects" or arguments.get("only_suspects")
        if of_suspects or not is_for_suspects:
            log.append((kernel.__name__, arguments))
        real(kernel, programs, arguments, *options)

    with mock.patch.object(launch, "run", logged):
        yield log


def planned(tiling):
    """How many pairs its interior tiles have, and how many edge tiles it has."""
    interior, edges = tiling.plan.entries[:, :2].sum(0).tolist()
    return interior * tiling.OWN * tiling.OTHER, edges


def with_processors(device, processors):
    found = target.of(torch.device(device))._replace(processors=processors)
    return mock.patch.object(target, "of", return_value=found)


def _hiding(how, device):
    """Options for 24 queries and 64 keys, the queries that see no key, and the keys not seen."""
    rows, keys = torch.arange(24, device=device), torch.arange(64, device=device)
    no_key, unseen = rows % 7 == 3, (keys >= 24) | (keys == 5)
    if how == "segments":
        ids = {"q_segment_ids": -no_key[None].long(), "kv_segment_ids": unseen[None].long()}
        return ids, no_key, unseen
    if how == "offset":
        offset = torch.tensor([-3], device=device)
        return {"q_offset": offset, "causal": True}, rows < 3, keys > 20
    if how == "window":
        return {"q_offset": 45, "window_size": (2, 1)}, rows > 20, keys < 43
    mask = ~no_key[:, None] & ~unseen
    return {"attn_mask": mask if how == "bool" else mask.float().log()}, no_key, unseen


@pytest.mark.parametrize("how", ["segments", "offset", "window", "bool", "float"])
def test_nan_in_what_takes_no_part_does_not_leak(device, how):
    options, no_key, unseen = _hiding(how, device)
    tensors = small(device, 24, 64, heads=1)
    cotangents = probes(attention("tiled", **options)(*tensors), 1)
    clean = tensors, probes(tensors, 2), cotangents, probes(cotangents, 3)

    def poisoned(tensor):
        where = no_key if tensor.dim() == 3 else (no_key if tensor.shape[1] == 24 else unseen)
        return tensor.masked_fill(where if tensor.dim() == 3 else where[:, None, None], torch.nan)

    def every_pass(backend, x, u, g, tg):
        def value_and_gradients(x, g):
            value, pullback = func.vjp(attention(backend, softcap=3.0, **options), *x)
            return *value, *pullback(g)

        return sum(func.jvp(value_and_gradients, (x, g), (u, tg)), ())

    dirty = [tuple(map(poisoned, group)) for group in clean]
    expected = every_pass("tiled", *clean)
    assert_all_accurate(every_pass("triton", *dirty), expected)
    with unfused():
        assert_all_accurate(every_pass("triton", *dirty), expected)


@pytest.mark.parametrize("fill", [torch.finfo(torch.float32).min, -1e9])
def test_a_row_masked_throughout_by_a_finite_value(device, fill):
    mask = torch.zeros(20, 20, device=device)
    mask[3], mask[:, 17:] = fill, fill
    for derivative in EVERY_PASS:
        assert_like_tiled(derivative, small(device, heads=1), attn_mask=mask)


@pytest.mark.parametrize("moving", ["q", "k", "v", "g", "l", "qv", "kl"])
def test_curvature_with_some_directions_absent(device, moving):
    def curvature(attend, tensors):
        values = dict(zip("qkvgl", tensors + probes(attend(*tensors), 1), strict=True))

        def pulled_back(*moved):
            q, k, v, *cotangents = (values | dict(zip(moving, moved, strict=True))).values()
            return func.vjp(attend, q, k, v)[1](tuple(cotangents))

        primals = tuple(values[name] for name in moving)
        return func.jvp(pulled_back, primals, probes(primals, 2))[1]

    assert_like_tiled(curvature, small(device), softcap=2.0)


@pytest.mark.parametrize("wanted", [0, 1, 2])
def test_double_backward_in_one_input(device, wanted):
    """No tangent is at hand here, so the curvature pass computes its own."""

    def second(attend, tensors):
        leaves = [t.detach().requires_grad_() for t in tensors]
        results = attend(*leaves)
        first = torch.autograd.grad(results, leaves, probes(results, 1), create_graph=True)
        return torch.autograd.grad(first, leaves[wanted], probes(first, 2))

    with launches() as log:
        assert_like_tiled(second, small(device), causal=True)
    last = log[-1][1]
    results = last["pairs"].BY_KEY, last["dx"].tensor is not None, last["dy"].tensor is not None
    assert results == (wanted > 0, wanted < 2, wanted == 2)


def test_tangents_in_another_dtype(device):
    def wide_tangents(attend, tensors):
        return func.jvp(attend, tensors, tuple(t.double() for t in probes(tensors, 2)))[1]

    assert_like_tiled(wide_tangents, small(device, 9))


def test_absent_terms_launch_nothing(device):
    q, k, v = small(device)
    attend = attention("triton")
    with launches() as log, unfused():
        func.grad(lambda v: attend(q, k, v)[0].sum())(v)  # its cotangent has stride 0
        func.jvp(lambda v: attend(q, k, v), (v,), (v,))
    assert [name for name, _ in log] == ["forward", "pullback", "forward", "tangent"]
    assert [log[3][1][name].tensor for name in ("tq", "tk", "out")] == [None] * 3


def test_curvature_reuses_the_tangent(device):
    with launches() as log:
        curvatures(attention("triton"), small(device, 5))
    assert len([name for name, _ in log if "tangent" in name]) == 1


@pytest.mark.parametrize("hiding", ["segments", "mask"])
def test_hidden_tiles_are_skipped_and_whole_ones_unmasked(device, hiding):
    ids = torch.tensor([0, 1, 0], device=device).repeat_interleave(32 if device == "cpu" else 128)
    options = {"q_segment_ids": ids[None]}
    if hiding == "mask":
        options = {"attn_mask": ids[:, None] == ids}
    with launches() as log:
        assert_like_tiled(outputs, small(device, len(ids), heads=1), **options)
    assert planned(log[-1][1]["tiling"]) == (5 * len(ids) ** 2 // 9, 0)


@pytest.mark.parametrize("layout", ["packed", "shared mask", "row mask"])
def test_vmap_folds_into_the_batch(device, layout):
    if layout == "packed":
        offsets = torch.tensor([0, 3, 3, 17], device=device)
        options = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "q_offset": [1, 0, -2]}
        options |= {"max_seqlen_q": 14, "max_seqlen_k": 14, "causal": True}
        options |= {"function": fa.flash_attn_varlen_func, "alibi_slopes": torch.rand(3, 1)}
        q, k, v = small(device, batch=None, heads=1)
    else:
        keys = 9 if layout == "shared mask" else 1
        options = {"attn_mask": torch.rand(2, 1, 9, keys, device=device) < 0.7}
        q, k, v = small(device, 9, batch=2, heads=1)

    def mapped_gradients(attend, tensors):
        return gradients(func.vmap(attend, (0, None, None), randomness="different"), tensors)

    assert_like_tiled(mapped_gradients, (torch.stack([q, -q]), k, v), dropout_p=0.2, **options)


@pytest.mark.parametrize("dim", [1, 59, 256])
def test_head_dims(device, dim):
    for derivative in EVERY_PASS[: -1 if dim > 128 else None]:
        assert_like_tiled(derivative, small(device, 7, heads=1, dim=dim))


@pytest.mark.parametrize(
    "options",
    [
        {"softmax_scale": 0.0, "causal": True},
        {"softcap": 1e4},
        {"q_offset": 2**40, "window_size": (2**40 + 2, 0)},
        {"q_offset": -(2**62), "causal": True},
        {"window_size": (2**63 - 1, 0)},
    ],
    ids=str,
)
def test_extreme_options(device, options):
    assert_like_tiled(gradients, small(device, 9, heads=1), **options)


@pytest.mark.parametrize(("processors", "shares"), [(1, 1), (2, 2), (99, 4)])
def test_few_kv_heads_are_shared_out_among_programs(device, processors, shares):
    tensors = small(device, 20, 35, heads=4)
    with (
        with_processors(device, processors),
        mock.patch.object(configs, "candidates", return_value=[configs.Config(32, 16, 4, 1)]),
        mock.patch("flash_attn_func._backends.triton.gradients._FEWEST_VISITS", 1),
        launches() as log,
    ):
        assert_like_tiled(gradients, tensors, dropout_p=0.2, alibi_slopes=torch.rand(4).to(device))
    assert log[-1][1]["tiling"].heads == shares


@pytest.mark.parametrize("layout", ["heads first", "qkv"])
def test_gradients_are_written_as_their_caller_stores_them(device, layout):
    if layout == "qkv":
        function, tensors = fa.flash_attn_qkvpacked_func, [torch.randn(2, 9, 3, 2, 8)]
    else:
        function, tensors = fa.scaled_dot_product_attention, torch.randn(3, 2, 2, 9, 8)

    def derivative(backend):
        with fa.use_backend(backend):
            return gradients(lambda *x: (function(*x),), [t.to(device) for t in tensors])

    with launches() as log:
        assert_all_accurate(derivative("triton"), derivative("tiled"))
    assert log[-1][1]["dx"].tensor.stride()[1:3] == ((48, 8) if layout == "qkv" else (8, 72))


def test_a_pass_surveys_once_and_hashes_once(device):
    attend = attention("triton", attn_mask=torch.rand(9, 9, device=device) < 0.7, dropout_p=0.1)
    with launches() as log:
        gradients(attend, small(device, 9, heads=1))
    names = [name for name, _ in log]
    assert names.count("survey") == names.count("hash_tokens") == 2


@pytest.mark.parametrize("softcap", [100.0, 1e5])
def test_a_large_cap_leaves_small_scores_accurate_in_half_precision(device, softcap):
    tensors = small(device, 9, heads=1, dtype=torch.float16)
    lse = attention("triton", softcap=softcap)(*tensors)[1]
    exact = attention("tiled", softcap=softcap)(*(t.double() for t in tensors))[1]
    assert (lse - exact).abs().max() < torch.finfo(torch.float16).eps / 10


def test_split_launches_agree(device):
    config = configs.Config(16, 32, 4, 1, split=True)
    with mock.patch.object(configs, "candidates", return_value=[config]), launches() as log:
        assert_like_tiled(curvatures, small(device, 35, heads=1), causal=True)
    assert [(a["dx"].tensor is None, a["dy"].tensor is None) for _, a in log[-2:]] == [
        (False, True),
        (True, False),
    ]


@pytest.mark.parametrize("derivative", [gradients, separate_tangents, separate_curvatures])
def test_derivatives_after_another_forward(device, derivative):
    tensors, other = small(device, 9, 5), "tiled" if device == "cpu" else "aten_efficient"

    def candidates(problem):
        return (other if problem.kind == "forward" else "triton",)

    with mock.patch.object(selection, "candidates", candidates), launches() as log:
        mixed = derivative(attention(None, causal=True), tensors)
    assert log
    assert "forward" not in [name for name, _ in log]
    assert_all_accurate(mixed, derivative(attention("tiled", causal=True), tensors))


def test_the_dropout_mask_that_is_returned_is_the_one_applied(device):
    q, k, _ = small(device, 20, 16)
    one_hot = torch.eye(16, device=device)[None, :, None]
    with fa.use_backend("triton"):
        out, _, dmask = fa.flash_attn_func(q, k, one_hot, 0.5, return_attn_probs=True)
    torch.testing.assert_close(out.transpose(1, 2), 2 * dmask[..., :20, :16].relu())


@pytest.mark.parametrize("keys", [1, 3, 40])
def test_nan_query_gives_a_nan_row(device, keys):
    q, k, v = small(device, 2, keys)
    q[:, 1] = torch.nan
    for derivative in EVERY_PASS:
        rows = derivative(attention("triton"), (q, k, v))[0]
        assert rows[:, 0].isfinite().all()
        assert rows[:, 1].isnan().all()
