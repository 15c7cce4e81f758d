"""`sequence_parallel_attn_func` against one process in float64."""

import inspect
import math
import time
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import func
from torch.autograd import forward_ad
from torch.distributed.tensor import DTensor, Shard
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import flash_attn_func as fa
from flash_attn_func.distributed import sequence_parallel_attn_func as attend
from tests.support.compare import (
    assert_accurate,
    outputs,
    probes,
    tangents,
)
from tests.support.tools import randn

from .helpers import (
    as_tuple,
    assert_all_accurate,
    assert_independent,
    from_every_rank,
    mesh_of,
    own_slice,
    revealing_values,
    summed_over_ranks,
)
from .ranks import on_ranks

BATCH, LENGTH, HEADS, DIM = 2, 12, 12, 4
SLICED = ("q", "k", "v", "q_segment_ids", "kv_segment_ids")


def make_qkv(kv_heads=HEADS, length_k=LENGTH, v_dim=DIM, batch=BATCH, length=LENGTH):
    return (
        randn(batch, length, HEADS, DIM),
        randn(batch, length_k, kv_heads, DIM),
        randn(batch, length_k, kv_heads, v_dim),
    )


def own_qkv(**sizes):
    return tuple(map(own_slice, make_qkv(**sizes)))


def segments(length):
    return torch.randint(-1, 3, (BATCH, length))


CALLS = {
    "plain": lambda: ({}, {}),
    "causal multi-query": lambda: ({"kv_heads": 1}, {"causal": True}),
    "2 kv heads": lambda: ({"kv_heads": 2}, {"window_size": (4, 1), "softcap": 1.5}),
    "3 kv heads": lambda: ({"kv_heads": 3, "v_dim": 3}, {"causal": True, "return_lse": True}),
    "6 kv heads": lambda: ({"kv_heads": 6}, {"q_segment_ids": segments(LENGTH)}),
    "fewer keys": lambda: ({"length_k": 4}, {"causal": True, "return_lse": True}),
    "shared tensors": lambda: (
        {"kv_heads": 4},
        {
            "alibi_slopes": randn(HEADS).abs(),
            "sinks": randn(HEADS),
            "softmax_scale": randn().abs(),
            "attn_mask": randn(LENGTH, LENGTH),
            "return_lse": True,
        },
    ),
    "cross attention": lambda: (
        {"length_k": 20},
        {
            "alibi_slopes": randn(BATCH, HEADS).abs(),
            "attn_mask": randn(BATCH, HEADS, 1, 20),
            "q_segment_ids": segments(LENGTH),
            "kv_segment_ids": segments(20),
            "q_offset": torch.tensor([2, 5]),
            "causal": True,
        },
    ),
}


def whole_call(name):
    """(differentiable, fixed) arguments of a call on the whole sequence."""
    sizes, options = CALLS[name]()
    arguments = dict(zip("qkv", make_qkv(**sizes), strict=True)) | options
    floats = {n: x for n, x in arguments.items() if torch.is_tensor(x) and x.is_floating_point()}
    return floats, {n: x for n, x in arguments.items() if n not in floats}


def own_results(results):
    return tuple(own_slice(x, axis) for x, axis in zip(as_tuple(results), (1, 2), strict=False))


def both_functions(call):
    """This rank's results as a function of the whole tensors, and one process's results."""
    floats, fixed = whole_call(call)

    def parallel(*tensors):
        arguments = fixed | dict(zip(floats, tensors, strict=True))
        return as_tuple(
            attend(**{n: own_slice(x) if n in SLICED else x for n, x in arguments.items()})
        )

    def single(*tensors):
        given = dict(zip(floats, tensors, strict=True))
        return as_tuple(fa.reference.flash_attn_func(**fixed, **given))

    return parallel, single, tuple(floats.values())


def losses(call):
    """Non-linear losses, such that the ranks' add up to the single process's."""
    parallel, single, tensors = both_functions(call)
    weights = probes(single(*tensors), 5)

    def loss(function, weights, *tensors):
        results = (x.masked_fill(x.isinf(), 0.0) for x in function(*tensors))
        return sum((x * weight).sin().sum() for x, weight in zip(results, weights, strict=True))

    return partial(loss, parallel, own_results(weights)), partial(loss, single, weights), tensors


def all_gradients(loss, tensors):
    return func.grad(loss, tuple(range(len(tensors))))


def backward(loss, tensors):
    leaves = [x.clone().requires_grad_() for x in tensors]
    loss(*leaves).backward()
    return tuple(leaf.grad for leaf in leaves)


def grad(loss, tensors):
    return all_gradients(loss, tensors)(*tensors)


def hvp(loss, tensors):
    return func.jvp(all_gradients(loss, tensors), tensors, probes(tensors, 2))[1]


def double_backward(loss, tensors):
    return torch.autograd.functional.vhp(loss, tensors, probes(tensors, 2))[1]


def per_sample_gradients(loss, tensors):
    samples = torch.stack([tensors[1], tensors[1].flip(1), -tensors[1]], dim=2)
    in_dims = (None, 2, *[None] * (len(tensors) - 2))
    return func.vmap(all_gradients(loss, tensors), in_dims)(tensors[0], samples, *tensors[2:])


def batched_hvp(loss, tensors):
    def product(*directions):
        return func.jvp(all_gradients(loss, tensors), tensors, directions)[1]

    return func.vmap(product)(
        *map(torch.stack, zip(probes(tensors, 2), probes(tensors, 3), strict=True))
    )


def third_order(loss, tensors):
    def slope(function, seed):
        return lambda *x: func.jvp(function, x, probes(tensors, seed))[1]

    return grad(slope(slope(loss, 2), 3), tensors)


def checkpointed(loss, tensors):
    return backward(partial(checkpoint, loss, use_reentrant=False), tensors)


def check_sums(call, derivative):
    parallel, single, tensors = losses(call)
    shares = derivative(parallel, tensors)
    assert_all_accurate(tuple(map(summed_over_ranks, shares)), derivative(single, tensors))


@on_ranks(2, 4)
@pytest.mark.parametrize("call", CALLS)
def test_outputs_and_tangents(call):
    parallel, single, tensors = both_functions(call)
    for derivative in (outputs, tangents):
        assert_all_accurate(derivative(parallel, tensors), own_results(derivative(single, tensors)))


@on_ranks(2, 4)
@pytest.mark.parametrize("call", CALLS)
def test_gradients_and_hvps_add_up_over_the_ranks(call):
    for derivative in (backward, grad, hvp, double_backward):
        check_sums(call, derivative)


@on_ranks(2, 4)
@pytest.mark.parametrize(
    "derivative", [per_sample_gradients, batched_hvp, third_order, checkpointed]
)
def test_compositions(derivative):
    for call in ("3 kv heads", "shared tensors"):
        check_sums(call, derivative)


@on_ranks(2)
def test_dual_tensors_with_a_tangent_on_one_rank_only():
    q, k, v = make_qkv()
    direction = randn(*k.shape)
    direction[:, LENGTH // 2 :] = 0
    expected = func.jvp(lambda k: fa.reference.flash_attn_func(q, k, v), (k,), (direction,))[1]
    q, k, v, direction = map(own_slice, (q, k, v, direction))
    with forward_ad.dual_level():
        with pytest.raises(ValueError, match=r"agree on k, got .* with a tangent on rank 0"):
            attend(q, forward_ad.make_dual(k, direction) if dist.get_rank() == 0 else k, v)
        actual = forward_ad.unpack_dual(attend(q, forward_ad.make_dual(k, direction), v)).tangent
    assert_accurate(actual, own_slice(expected))


@on_ranks(2)
def test_vmap_over_segments_and_sinks():
    q, k, v = make_qkv()
    ids, sinks = torch.stack([segments(LENGTH) for _ in range(3)]), randn(3, HEADS)

    def mapped(function, qkv, ids):
        return func.vmap(lambda i, s: function(*qkv, q_segment_ids=i, sinks=s))(ids, sinks)

    actual = mapped(attend, [own_slice(x) for x in (q, k, v)], own_slice(ids, 2))
    assert_accurate(actual, own_slice(mapped(fa.reference.flash_attn_func, (q, k, v), ids), 2))


@on_ranks(2)
def test_ranks_whose_losses_use_different_results():
    q, k, v = make_qkv()
    half = LENGTH // 2

    def parallel(q):
        return attend(*map(own_slice, (q, k, v)), return_lse=True)[dist.get_rank()].sum()[None]

    def single(q):
        out, lse = fa.reference.flash_attn_func(q, k, v, return_lse=True)
        return (out[:, :half].sum() + lse[..., half:].sum())[None]

    for derivative in (lambda f: backward(f, (q,))[0], lambda f: func.jacrev(f)(q)):
        assert_accurate(summed_over_ranks(derivative(parallel)), derivative(single))


@on_ranks(2, 4)
@pytest.mark.parametrize("same_seed", [True, False])
def test_dropout_is_independent_and_replayed_by_every_derivative(same_seed):
    length = 32
    q, k, _ = make_qkv(length=length, length_k=length)
    tensors = q, k, revealing_values(BATCH, length, HEADS)

    def parallel(*tensors, **options):
        torch.manual_seed(1 if same_seed else dist.get_rank())
        return attend(*map(own_slice, tensors), dropout_p=0.25, **options)

    kept = from_every_rank(parallel(*tensors) != 0).permute(1, 3, 0, 2, 4).flatten(2, 3)
    assert_independent(kept.flatten(0, 1), keep=0.75)
    single = partial(fa.reference.flash_attn_func, dropout_p=0.25, dropout_mask=kept)

    def rank_loss(*tensors):
        return parallel(*tensors).sin().sum()

    for derivative in (backward, hvp):
        shares = tuple(map(summed_over_ranks, derivative(rank_loss, tensors)))
        assert_all_accurate(shares, derivative(lambda *x: single(*x).sin().sum(), tensors))

    _, lse, dmask = parallel(*tensors, return_attn_probs=True)
    assert_accurate(lse, own_slice(single(*tensors, return_lse=True)[1], 2))
    assert dmask.shape == (BATCH, HEADS, 128, 128)
    assert torch.equal(~dmask[:, :, : lse.shape[2], :length].signbit(), own_slice(kept, 2))


@on_ranks(4)
def test_groups_and_meshes():
    mesh, rank = mesh_of(2, 2), dist.get_rank()
    q, k, v = (x * (1 + rank // 2) for x in make_qkv())
    expected = fa.reference.flash_attn_func(q, k, v, causal=True).chunk(2, 1)[rank % 2]
    slices = [x.chunk(2, 1)[rank % 2] for x in (q, k, v)]
    assert_accurate(attend(*slices, causal=True, group=mesh.get_group(1)), expected)
    assert_accurate(attend(*slices, causal=True, group=mesh["axis 1"]), expected)
    alone = attend(q, k, v, causal=True, group=mesh_of(4, 1)["axis 1"])
    assert_accurate(alone, fa.reference.flash_attn_func(q, k, v, causal=True))
    for group in (mesh_of(2, 2, 1), dist.GroupMember.NON_GROUP_MEMBER):
        with pytest.raises(TypeError, match="group must be a process group, or a 1-D or 2-D"):
            attend(*slices, group=group)


@on_ranks(2)
def test_empty_input():
    for sizes in ({"batch": 0}, {"length": 0}, {"length_k": 0}):
        q, k, v = (x.requires_grad_() for x in own_qkv(**sizes))
        out = attend(q, k, v)
        out.sum().backward()
        assert out.shape == q.shape
        assert not any(x.any() for x in (out, q.grad, k.grad, v.grad))


@on_ranks(2)
def test_autocast():
    q, k, v = (x.float() for x in make_qkv())
    with torch.autocast("cpu", torch.bfloat16):
        plain = fa.reference.flash_attn_func(q, k, v)
        actual = attend(own_slice(q), own_slice(k), own_slice(v).bfloat16())
    assert actual.dtype is torch.bfloat16
    exact = fa.reference.flash_attn_func(q.double(), k.double(), v.double())
    assert_accurate(actual, own_slice(exact), own_slice(plain), factor=2)


@on_ranks(2)
def test_compiled_callers_keep_their_derivatives():
    parallel, single, tensors = losses("3 kv heads")
    compiled = partial(torch.compile, backend="aot_eager")
    shares = backward(compiled(parallel), tensors)
    assert_all_accurate(tuple(map(summed_over_ranks, shares)), grad(single, tensors))
    directions = probes(tensors, 2)
    slope = compiled(lambda *x: func.jvp(parallel, x, directions)[1])(*tensors)
    assert_accurate(summed_over_ranks(slope), func.jvp(single, tensors, directions)[1])
    with pytest.raises(torch._dynamo.exc.Unsupported):
        compiled(lambda *x: attend(*x), fullgraph=True)(*own_qkv())


@on_ranks(2, 4)
def test_a_bad_call_on_one_rank_raises_on_all():
    q, k, v = own_qkv()
    last = dist.get_world_size() - 1
    disagreements = {
        "q": {"q": q[:, :, None, 0].repeat(1, 1, 2 * HEADS, 1)},
        "attn_mask": {"attn_mask": randn(LENGTH, LENGTH)},
        "k": {"k": k.clone().requires_grad_()},
        "v": {"v": v[..., 1:]},
        "causal": {"causal": True},
        "dropout_p": {"dropout_p": 0.5},
        "q_segment_ids": {"q_segment_ids": own_slice(segments(LENGTH))},
        "sinks": {"sinks": randn(HEADS)},
        "return_lse": {"return_lse": True},
    }
    rejections = {
        "k must have shape": {"k": k[0]},
        "q must be a dense tensor": {"q": None},
        "dropout_p must be at least 0": {"dropout_p": 1.0},
        "q_segment_ids must fit": {"q_segment_ids": segments(LENGTH)},
        "v must be a plain tensor": {"v": DTensor.from_local(v, mesh_of(), [Shard(1)])},
    }

    def call(change):
        attend(**{"q": q, "k": k, "v": v} | (change if dist.get_rank() == last else {}))

    for name, change in disagreements.items():
        with pytest.raises(ValueError, match=f"must agree on {name}.* on rank {last}"):
            call(change)
    for message, change in rejections.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call(change)
    with pytest.raises(ValueError, match=r"agree on q, got .* under vmap \[1\] on rank 0"):
        func.vmap(lambda q: attend(q, k, v))(q.expand(1 + dist.get_rank(), *q.shape))
    with pytest.raises(ValueError, match="attn_mask must fit"):
        attend(q, k, v, attn_mask=randn(q.shape[1], q.shape[1]))
    check_sums("plain", backward)  # the group is still in step


@on_ranks(2)
def test_legacy_vmap_is_refused():
    q, k, v = own_qkv()
    out = attend(q.requires_grad_(), k, v)
    with pytest.raises(NotImplementedError, match="is_grads_batched"):
        torch.autograd.grad(out, q, randn(3, *out.shape), is_grads_batched=True)


@on_ranks(2)
def test_score_and_mask_functions_get_global_indices():
    tensors, table = make_qkv(kv_heads=3), randn(HEADS, 2 * LENGTH)

    def of_table(function, tensors):
        def attention(table):
            def score_mod(score, b, h, i, j):
                return score * (b + 1) + table[h, i - j]

            return function(*tensors, score_mod=score_mod, mask_mod=lambda b, h, i, j: i + h >= j)

        out, pullback = func.vjp(attention, table)
        return out, *pullback(out.cos())

    with fa.use_backend("tiled"):
        out, gradient = of_table(attend, tuple(map(own_slice, tensors)))
        with pytest.raises(ValueError, match="agree on score_mod and mask_mod"):
            attend(*map(own_slice, tensors), score_mod=lambda s, *_: s + dist.get_rank())
    expected, total = of_table(fa.reference.flash_attn_func, tensors)
    assert_accurate(out, own_slice(expected))
    dist.all_reduce(gradient)
    assert_accurate(gradient, total)


def test_takes_the_arguments_of_flash_attn_func():
    parameters = inspect.signature(attend).parameters.values()
    shared = [x for x in parameters if x.kind is not inspect.Parameter.KEYWORD_ONLY]
    assert shared == list(inspect.signature(fa.flash_attn_func).parameters.values())


def test_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        attend(*make_qkv())


@on_ranks(2, 4)
@pytest.mark.parametrize("kv_heads", [12, 3, 1])
def test_bytes_exchanged_are_as_documented(kv_heads):
    ranks, tensors = dist.get_world_size(), own_qkv(kv_heads=kv_heads)
    one_pass = BATCH * LENGTH // ranks * (2 * HEADS + 2 * math.lcm(kv_heads, ranks)) * DIM * 8

    def loss(*tensors):
        return attend(*tensors, check_ranks=False).sin().sum()

    for passes, derivative in ((1, outputs), (2, backward), (2, tangents), (4, hvp)):
        with (
            mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange,
            mock.patch.object(dist, "all_gather", side_effect=AssertionError),
        ):
            derivative(loss, tensors)
        assert sum(call.args[1].nbytes for call in exchange.call_args_list) == passes * one_pass


class PeakMemory(TorchDispatchMode):
    """The most bytes held at once by operators' results, views of the inputs included."""

    def __init__(self):
        super().__init__()
        self.sizes, self.peak = {}, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        for tensor in as_tuple(result):
            if torch.is_tensor(tensor):
                storage = tensor.untyped_storage()
                self.sizes[StorageWeakRef(storage)] = storage.nbytes()
        self.sizes = {ref: size for ref, size in self.sizes.items() if not ref.expired()}
        self.peak = max(self.peak, sum(self.sizes.values()))
        return result


@on_ranks(2, 4)
@pytest.mark.parametrize("kv_heads", [16, 4])
def test_memory_of_an_hvp_is_a_fixed_number_of_slices(kv_heads):
    """So it falls in proportion to the ranks. docs/distributed.md counts the slices."""
    length = 128 // dist.get_world_size()
    q, k, _ = tensors = tuple(randn(1, length, heads, 32) for heads in (16, kv_heads, kv_heads))
    directions, weight = probes(tensors, 2), torch.ones_like(q)

    def loss(*tensors):
        return (attend(*tensors, causal=True) * weight).sum()

    with PeakMemory() as memory:
        func.jvp(all_gradients(loss, tensors), tensors, directions)
    assert 8 * (q.nbytes + k.nbytes) < memory.peak < 17 * q.nbytes + 16 * k.nbytes


@on_ranks(2)
def test_a_graph_does_not_keep_its_group_alive():
    group, x = dist.new_group(), randn(1, 3, 2, 4, requires_grad=True)
    out, alive = attend(x, x, x, group=group), weakref.ref(group)
    # torch 2.6 joins gloo's threads while holding the GIL, which they need to release a tensor.
    time.sleep(1)
    dist.destroy_process_group(group)
    del group
    assert alive() is None
    with pytest.raises(RuntimeError, match="has been destroyed"):
        out.sum().backward()


@on_ranks(2)
def test_a_tensor_scale_keeps_the_accuracy_and_dtype_of_a_float():
    x, scale = (4 * randn(1, 16, 2, 16)).bfloat16(), torch.tensor(0.3, requires_grad=True)
    whole = torch.cat(list(from_every_rank(x)), 1)
    expected = fa.flash_attn_func(whole, whole, whole, softmax_scale=0.3).chunk(2, 1)
    torch.testing.assert_close(attend(x, x, x, softmax_scale=scale), expected[dist.get_rank()])
