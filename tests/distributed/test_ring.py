"""What is particular to the ring, and to its layouts."""

import math
import os
import time
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import func
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.flop_counter import FlopCounterMode

import flash_attn_func as fa
from flash_attn_func._backends import selection
from flash_attn_func._ranks import schedule
from flash_attn_func.distributed import gather_sequence, sequence_parallel_attn_func, shard_sequence
from tests.support.compare import assert_accurate, curvatures, gradients, outputs, probes, tangents
from tests.support.tools import qkv, randn

from .helpers import (
    assert_all_accurate,
    assert_independent,
    mesh_of,
    revealing_values,
    summed_over_ranks,
)
from .ranks import Ranks, on_ranks

LAYOUTS = "contiguous", "zigzag"
ring = partial(sequence_parallel_attn_func, strategy="ring")


def on_whole_tensors(layout="zigzag", strategy="ring", group=None):
    """A stand-in for `flash_attn_func` whose derivatives are those of one process on every rank."""
    where = {"layout": layout, "group": group}

    def attend(q, k, v, **options):
        slices = (shard_sequence(Replicated.apply(x), **where) for x in (q, k, v))
        result = sequence_parallel_attn_func(*slices, **options, **where, strategy=strategy)
        results = result if isinstance(result, tuple) else (result,)
        return tuple(
            gather_sequence(x, dim, **where) for x, dim in zip(results, (1, 2), strict=False)
        )

    return attend


class Replicated(torch.autograd.Function):
    """Each rank computes the same loss, so the gradient of one is the mean over the ranks."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.clone()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def jvp(ctx, tangent):
        return tangent

    @staticmethod
    def backward(ctx, gradient):
        return gather_sequence(gradient[None], 0).mean(0)


def reference(*tensors, **options):
    result = fa.reference.flash_attn_func(*tensors, **options)
    return result if isinstance(result, tuple) else (result,)


@on_ranks(3, 4)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_helpers_cut_as_documented_and_undo_each_other(layout):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    for length in (0, 2, 13, 24):
        x = randn(2, 3, length)
        chunks = x.tensor_split(2 * ranks, -1)
        cuts = {"zigzag": torch.cat([chunks[rank], chunks[-1 - rank]], -1)}
        expected = cuts.get(layout, x.tensor_split(ranks, -1)[rank])
        for group in (None, mesh_of(2, 2) if ranks == 4 else mesh_of(3, 1)):
            own = shard_sequence(x, -1, group=group, layout=layout).requires_grad_()
            whole = gather_sequence(own, 2, group=group, layout=layout)
            assert torch.equal(own, expected)
            assert torch.equal(whole, x)
            assert_accurate(torch.autograd.grad(whole, own, x)[0], ranks * expected)


@on_ranks(2)
def test_bad_arguments_raise_on_every_rank():
    q, k, v = qkv(4)
    is_last, short = dist.get_rank() == 1, q[:, : 2 + 2 * dist.get_rank()]
    failures = {
        "strategy must be 'auto' or 'heads' or 'ring', got 'x'": {
            "strategy": "x" if is_last else "ring"
        },
        "layout must be": {"layout": "striped"},
        "agree on strategy, got ring on rank 0": {"strategy": "heads" if is_last else "ring"},
        "agree on layout": {"layout": LAYOUTS[is_last]},
        r"slices of q must have .* \[3, 3\], got \[2, 4\]": {"q": short, "layout": "zigzag"},
        "which a ring never holds": {"dropout_p": 0.5, "return_attn_probs": True},
        "so strategy must be 'auto'": {"group": mesh_of(2, 1)},
    }
    for message, change in failures.items():
        with pytest.raises(ValueError, match=message):
            ring(**{"q": q, "k": k, "v": v} | change)
    with pytest.raises(ValueError, match=r"agree on tensor, got .*\(2, tokens, 4, 4\) on rank 0"):
        gather_sequence(q[..., is_last:])
    with pytest.raises(ValueError, match="dim must be an axis"):
        gather_sequence(q, 1 + 9 * is_last)


@on_ranks(4)
def test_a_mesh_with_some_ranks_out_of_order_raises_on_every_rank():
    mesh, (q, k, v) = DeviceMesh("cpu", [[0, 1], [3, 2]]), qkv(4)
    for call in (partial(sequence_parallel_attn_func, q, k, v), partial(gather_sequence, q)):
        with pytest.raises(ValueError, match="must rise along both of its axes"):
            call(group=mesh)


@on_ranks(2)
def test_ranks_that_take_different_derivatives_raise():
    leaves = [x.requires_grad_() for x in qkv(4)]
    loss = ring(*leaves).sum()
    biased = ring(*(2 * x for x in leaves), attn_mask=randn(8, requires_grad=True)).sum()
    with pytest.raises(ValueError, match="agree on the gradients of k and v"):
        biased.backward(inputs=leaves[dist.get_rank()])
    (gradient,) = torch.autograd.grad(loss, leaves[0], create_graph=True)
    with pytest.raises(ValueError, match="agree on the derivative to take"):
        (loss, gradient.square().sum())[dist.get_rank()].backward()


@on_ranks(3)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_narrow_dtypes_are_as_accurate_as_plain_attention(dtype):
    tensors = tuple(x.to(dtype) for x in qkv(96, dim=16))
    ours, plain = (partial(f, causal=True) for f in (on_whole_tensors(), reference))
    for derivative in (outputs, gradients, tangents, curvatures):
        with mock.patch.dict(schedule.FEWEST_KEYS, cpu=4):
            actual = derivative(ours, tensors)
        exact = derivative(plain, tuple(x.double() for x in tensors))
        for results in zip(actual, exact, derivative(plain, tensors), strict=True):
            assert results[0].dtype is dtype
            assert_accurate(*results[: 2 if dtype is torch.float32 else 3])


@on_ranks(2)
@pytest.mark.parametrize("size", [1e4, 1e9, -1e9])
def test_the_tiles_shares_add_up_to_one_under_huge_scores(size):
    q, v = torch.full((1, 8, 1, 1), math.sqrt(abs(size))), torch.randn(1, 8, 1, 4)
    attend = partial(on_whole_tensors("contiguous"), q, q * math.copysign(1, size))
    for derivative in (outputs, gradients, curvatures):
        actual = derivative(attend, (v,))
        expected = derivative(lambda v: (v.mean(1, keepdim=True).expand_as(v),), (v.double(),))
        assert_all_accurate(actual, expected)


@on_ranks(3)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_dropout_is_independent_and_replayed_by_every_derivative(layout):
    q, k, _ = qkv(36, kv_heads=4)
    tensors = q, k, revealing_values(2, 36, 4)

    def parallel(*tensors):
        torch.manual_seed(1)
        return on_whole_tensors(layout)(*tensors, dropout_p=0.25)

    with mock.patch.dict(schedule.FEWEST_KEYS, cpu=2):
        kept = (parallel(*tensors)[0] != 0).transpose(1, 2)
        assert_independent(kept.flatten(0, 1), keep=0.75)
        assert_independent([x for rows in kept.split(6, 2) for x in rows.split(6, 3)], keep=0.75)
        single = partial(reference, dropout_p=0.25, dropout_mask=kept)
        for derivative in (gradients, tangents, curvatures):
            assert_all_accurate(derivative(parallel, tensors), derivative(single, tensors))


@on_ranks(2)
def test_plain_autograd_to_the_third_order_and_with_batched_cotangents():
    def derivatives(attend):
        leaves = [x.requires_grad_() for x in probes(qkv(7), 0)]
        value, found = attend(*leaves, causal=True)[0], []
        for _ in range(3):
            found += torch.autograd.grad(value.sin().sum(), leaves, create_graph=True)
            value = sum(x.sin().sum() for x in found[-3:])
        return tuple(found)

    assert_all_accurate(derivatives(on_whole_tensors()), derivatives(reference))
    q, k, v = qkv(6)
    out = ring(*map(shard_sequence, (q, k.requires_grad_(), v)))
    cotangents = randn(3, *out.shape)
    (batched,) = torch.autograd.grad(out, k, cotangents, retain_graph=True, is_grads_batched=True)
    assert_accurate(batched[2], torch.autograd.grad(out, k, cotangents[2])[0])


@on_ranks(2)
def test_a_compiled_score_function_gets_global_positions():
    def attend(function, q, k, v):
        return function(q, k, v, score_mod=lambda s, b, h, i, j: s - (i - 2 * j).abs() / (h + 3))

    for derivative in (outputs, gradients):
        actual = derivative(partial(attend, on_whole_tensors()), probes(qkv(9), 0))
        assert_all_accurate(actual, derivative(partial(attend, reference), probes(qkv(9), 0)))


@on_ranks(4)
@pytest.mark.parametrize("strategy", ["ring", "heads", "auto"])
def test_compiles_as_one_graph(strategy):
    where = {"group": mesh_of(2, 2) if strategy == "auto" else None, "layout": "zigzag"}
    tensors, table = qkv(16, heads=3, kv_heads=1), randn(3, 16)
    options = {"causal": True, "score_mod": lambda s, b, h, i, j: s + table[h, j]}

    def own_loss(*tensors):
        slices = [shard_sequence(x, **where) for x in tensors]
        out = sequence_parallel_attn_func(
            *slices, **options, **where, strategy=strategy, check_ranks=False
        )
        return (out.sin().sum(),)

    def whole_loss(*tensors):
        return (reference(*tensors, **options)[0].sin().sum(),)

    torch.compiler.reset()
    compiled, directions = (
        partial(torch.compile, backend="aot_eager", fullgraph=True),
        probes(tensors, 2),
    )
    with fa.use_backend("tiled"):
        shares = gradients(compiled(own_loss), tensors)
        shares += compiled(lambda *x: func.jvp(own_loss, x, directions)[1])(*tensors)
    expected = gradients(whole_loss, tensors) + tangents(whole_loss, tensors)
    assert_all_accurate(tuple(map(summed_over_ranks, shares)), expected)


@contextmanager
def counting_bytes():
    sizes, send = [], dist.all_to_all_single

    def counted(received, sent, *args, **kwargs):
        sizes.append(sent.nbytes)
        return send(received, sent, *args, **kwargs)

    with mock.patch.object(dist, "all_to_all_single", counted):
        yield sizes


@on_ranks(2, 4)
@pytest.mark.parametrize(
    ("causal", "layout", "share"),
    [(False, "zigzag", 1), (True, "zigzag", 3 / 4), (True, "contiguous", 1 / 2)],
)
def test_bytes_sent_are_as_documented(causal, layout, share):
    ranks, (_, k, v) = dist.get_world_size(), (tensors := qkv(6))

    def loss(*tensors):
        return ring(*tensors, causal=causal, layout=layout).sin().sum()

    def hvp(loss, tensors):
        return tangents(func.grad(loss, (0, 1, 2)), tensors)

    def step(loss, tensors):
        return func.grad(loss, (0, 1, 2))(*tensors)

    for units, derivative in ((1, outputs), (3, step), (2, tangents), (6, hvp)):
        with counting_bytes() as sizes:
            derivative(loss, tensors)
        mean = summed_over_ranks(torch.tensor(sum(sizes))).item() / ranks
        assert mean == units * share * (ranks - 1) * (k.nbytes + v.nbytes)


@on_ranks(4)
def test_a_window_sends_only_the_keys_that_it_reaches():
    q, k, v = qkv(10)
    with counting_bytes() as sizes:
        ring(q, k, v, window_size=(3, 0))
    assert sum(sizes) == (dist.get_rank() < 3) * 2 * k[:, :3].nbytes


@on_ranks(4)
def test_zigzag_gives_the_ranks_equal_causal_work_and_no_hidden_tile():
    q, k, v = qkv(6)
    with FlopCounterMode(display=False, custom_mapping=fa.unmasked_flop_mapping()) as counter:
        ring(q, k, v, causal=True, layout="zigzag")
    assert counter.get_total_flops() == 2 * 2 * q[:, 0].numel() * (24 * 25 // 2) // 4
    with mock.patch.object(selection, "run_on_best", wraps=selection.run_on_best) as run:
        ring(q, k, v, causal=True, layout="zigzag")
    tiles = [call.args[0] for call in run.call_args_list]
    assert sum(tile.q.shape[1] * tile.k.shape[1] for tile in tiles) == 3 * 3 * (2 * 4 + 1)


@on_ranks(2)
def test_a_first_backward_pass_repeats_no_forward_pass_on_the_cpu_kernel():
    leaves = [x.requires_grad_() for x in qkv(6)]
    out = ring(*leaves, causal=True)
    with mock.patch.object(selection, "run_on_best", side_effect=AssertionError):
        out.sum().backward()
    assert all(x.grad.any() for x in leaves)


def survive_a_death(strategy):
    group, tensors = dist.new_group(timeout=timedelta(seconds=20)), qkv(6, heads=3, kv_heads=3)
    out = sequence_parallel_attn_func(
        *(x.requires_grad_() for x in tensors), group=group, strategy=strategy
    )
    dist.barrier()
    if dist.get_rank() == 1:
        time.sleep(0.2)  # until the others have left the barrier
        os._exit(1)
    with pytest.raises(RuntimeError):
        out.sum().backward()


survive_a_death.on_rank = survive_a_death


@pytest.mark.parametrize("strategy", ["ring", "heads"])
def test_a_rank_that_dies_gives_the_others_an_error(tmp_path_factory, strategy):
    ranks = Ranks(3, tmp_path_factory)
    try:
        outcomes = dict(ranks.outcomes(survive_a_death, {"strategy": strategy}))
        assert outcomes == {0: None, 1: "rank 1 died", 2: None}
    finally:
        ranks.kill()
