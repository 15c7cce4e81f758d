"""The public functions on DTensors, against one process in float64."""

import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import func, nn
from torch.autograd import forward_ad
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils.checkpoint import checkpoint

import flash_attn_func as fa
from flash_attn_func._distributed.sharded import call_on_shards
from tests.support.cases import offsets_of
from tests.support.compare import probes
from tests.support.tools import randn

from .helpers import (
    Attention,
    as_tuple,
    assert_all_accurate,
    assert_independent,
    assert_same_gradients,
    from_every_rank,
    mesh_of,
    revealing_values,
    whole,
)
from .ranks import on_ranks

LENGTH, DIM = 6, 4
BY_BATCH, BY_LENGTH, BY_HEADS, WHOLE = Shard(0), Shard(1), Shard(2), Replicate()


def place(tensor, *placements, mesh=None):
    mesh = mesh or mesh_of(*[2, 2] * (len(placements) == 2))
    stored = [WHOLE if p.is_partial() else p for p in placements]
    placed = distribute_tensor(tensor.detach().clone(), mesh, stored)
    if Partial() not in placements:
        return placed
    terms = math.prod(mesh.size(i) for i, p in enumerate(placements) if p.is_partial())
    shape = {"shape": placed.shape, "stride": placed.stride()}
    return DTensor.from_local(placed.to_local() / terms, mesh, placements, **shape)


def make_qkv(batch=4, heads=4, kv_heads=4, length=LENGTH):
    sizes = zip("qkv", (heads, kv_heads, kv_heads), strict=True)
    return {name: randn(batch, length, count, DIM) for name, count in sizes}


def make_options(batch=4, heads=4):
    return {
        "softmax_scale": randn().abs(),
        "alibi_slopes": randn(batch, heads).abs(),
        "attn_mask": randn(heads, LENGTH, LENGTH),
        "sinks": randn(heads),
        "q_segment_ids": torch.randint(2, (batch, LENGTH)),
        "q_offset": torch.randint(3, (batch,)),
        "causal": True,
        "return_lse": True,
    }


def like(tensors, templates):
    """Whole tensors, placed like the templates."""
    return tuple(
        place(x, *t.placements, mesh=t.device_mesh) if isinstance(t, DTensor) else x
        for x, t in zip(tensors, templates, strict=True)
    )


def derivatives(function, arguments, order):
    """The results, their vjp, the vjp of that, and so on. Each is a tuple of whole tensors."""
    floats = [n for n, x in arguments.items() if torch.is_tensor(x) and x.is_floating_point()]
    leaves = {name: arguments[name].detach().requires_grad_() for name in floats}
    stages = [as_tuple(function(**arguments | leaves))]
    for seed in range(order):
        cotangents = like(probes(stages[-1], seed), stages[-1])
        inputs = list(leaves.values())
        stages.append(torch.autograd.grad(stages[-1], inputs, cotangents, create_graph=True))
    with torch.no_grad():
        return [whole(stage) for stage in stages]


def check(arguments, placements, name="flash_attn_func", order=2, reference=None):
    placed = {n: place(x, *placements[n]) if n in placements else x for n, x in arguments.items()}
    actual = derivatives(getattr(fa, name), placed, order)
    expected = derivatives(reference or getattr(fa.reference, name), arguments, order)
    for ours, exact in zip(actual, expected, strict=True):
        assert_all_accurate(ours, exact)


def qkv_placed(*placements):
    return dict.fromkeys("qkv", placements)


@on_ranks(2, 4)
@pytest.mark.parametrize("placement", [BY_BATCH, BY_HEADS], ids=str)
def test_batch_and_head_shards_need_no_communication(placement):
    arguments = make_qkv(heads=8) | make_options(heads=8)
    by_heads = placement == BY_HEADS
    placements = qkv_placed(placement) | {
        "softmax_scale": [WHOLE],
        "alibi_slopes": [Shard(1) if by_heads else Shard(0)],
        "attn_mask": [Shard(0) if by_heads else WHOLE],
        "sinks": [Shard(0) if by_heads else WHOLE],
    }
    check(arguments, placements, order=3)

    leaves = {n: place(arguments[n], *p).requires_grad_() for n, p in placements.items()}
    with CommDebugMode() as communication:
        out, lse = fa.flash_attn_func(**arguments | leaves, dropout_p=0.1)
        torch.autograd.backward((out, lse), (torch.ones_like(out), torch.ones_like(lse)))
    assert communication.get_total_counts() == 0
    assert (out.placements, lse.placements) == ((placement,), (Shard(int(by_heads)),))
    for name, leaf in leaves.items():
        shared = placements[name] == [WHOLE]
        assert leaf.grad.placements == ((Partial(),) if shared else leaf.placements)


@on_ranks(2)
@pytest.mark.parametrize("placement", [BY_BATCH, BY_HEADS, WHOLE], ids=str)
@pytest.mark.parametrize("options", ["plain", "replicated"])
def test_options_that_every_rank_holds_get_their_whole_gradient(placement, options):
    arguments = make_qkv(kv_heads=2) | make_options()
    tensors = [name for name, x in arguments.items() if torch.is_tensor(x)]
    replicated = dict.fromkeys(tensors if options == "replicated" else (), (WHOLE,))
    check(arguments, replicated | qkv_placed(placement))


@on_ranks(2, 4)
@pytest.mark.parametrize(
    ("batch", "heads", "kv_heads"), [(3, 6, 3), (1, 7, 7), (5, 8, 1), (2, 12, 2), (2, 3, 3)]
)
def test_sizes_that_the_ranks_do_not_divide(batch, heads, kv_heads):
    arguments = make_qkv(batch, heads, kv_heads) | make_options(batch, heads)
    for placements in (qkv_placed(BY_BATCH), qkv_placed(BY_HEADS)):
        check(arguments, placements)
    check(arguments, qkv_placed(WHOLE) | {"q": [BY_HEADS]}, order=1)


@on_ranks(2)
@pytest.mark.parametrize(
    "placements",
    [
        (BY_LENGTH, BY_LENGTH, BY_LENGTH),
        (Shard(3), BY_BATCH, BY_HEADS),
        (Partial(), Partial(), WHOLE),
        (BY_HEADS, BY_LENGTH, Partial()),
        (WHOLE, BY_HEADS, BY_BATCH),
    ],
    ids=str,
)
def test_other_placements_are_redistributed(placements):
    arguments = make_qkv(kv_heads=2) | make_options()
    named = {name: [placement] for name, placement in zip("qkv", placements, strict=True)}
    check(arguments, named | {"attn_mask": [Shard(1)], "q_segment_ids": [Shard(1)]})
    out = fa.flash_attn_func(*(place(arguments[name], *named[name]) for name in "qkv"))
    assert out.placements == (placements[0] if placements[0] in (BY_LENGTH, WHOLE) else BY_HEADS,)


@on_ranks(4)
@pytest.mark.parametrize(
    "placements",
    [
        (BY_BATCH, BY_HEADS),
        (BY_HEADS, BY_HEADS),
        (BY_BATCH, BY_BATCH),
        (WHOLE, BY_HEADS),
        (BY_LENGTH, BY_HEADS),
        (BY_BATCH, Partial()),
    ],
    ids=str,
)
def test_two_dimensional_meshes(placements):
    for batch, heads, kv_heads in ((4, 8, 4), (3, 6, 2)):
        arguments = make_qkv(batch, heads, kv_heads) | make_options(batch, heads)
        check(arguments, qkv_placed(*placements) | {"sinks": [WHOLE, WHOLE]})


@on_ranks(2)
def test_the_other_five_functions():
    q, options = randn(2, LENGTH, 4, DIM), {"sinks": randn(4), "causal": True, "return_lse": True}
    kv, qkv = randn(2, LENGTH, 2, 2, DIM), randn(2, LENGTH, 3, 4, DIM)
    for by_batch in (True, False):
        cut = {"q": [Shard(0 if by_batch else 2)]} | dict.fromkeys(
            ("kv", "qkv"), (Shard(0 if by_batch else 3),)
        )
        check({"q": q, "kv": kv} | options, cut, "flash_attn_kvpacked_func")
        check({"qkv": qkv} | options, cut, "flash_attn_qkvpacked_func")

    offsets = offsets_of([2, 0, 4])
    options |= {"alibi_slopes": randn(3, 4).abs(), "q_offset": torch.tensor([0, 1, 2])}
    both = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": 4, "max_seqlen_k": 4}
    both |= {"q": q[0]} | options
    for axis in (-2, 0):  # heads, and tokens, which are redistributed
        cut = dict.fromkeys(("q", "k", "v", "kv", "qkv"), (Shard(axis),)) | {
            "cu_seqlens_q": [WHOLE]
        }
        check(both | {"kv": kv[0]}, cut, "flash_attn_varlen_kvpacked_func")
        check(both | {"k": kv[0, :, 0], "v": kv[0, :, 1]}, cut, "flash_attn_varlen_func")
        paged = {"k": randn(7, 2, 2, DIM), "v": randn(7, 2, 2, DIM)}
        paged["block_table"] = torch.randperm(6).view(3, 2)
        check(both | paged, cut, "flash_attn_varlen_func")
        one = {"qkv": qkv[0], "cu_seqlens": offsets, "max_seqlen": 4}
        check(one | options, cut, "flash_attn_varlen_qkvpacked_func")


@on_ranks(2)
@pytest.mark.parametrize(
    ("query", "key", "mask", "gqa"),
    [
        ((2, 4), (2, 4), (4,), False),
        ((2, 6), (2, 3), (2, 1), True),
        ((2, 4), (1,), (), False),
        ((1, 4), (2, 4), (2, 4), False),
        ((4,), (4,), (4,), False),
        ((2, 3, 4), (2, 1, 2), (3, 1), True),
    ],
    ids=str,
)
def test_scaled_dot_product_attention(query, key, mask, gqa):
    def plain_formula(**arguments):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return nn.functional.scaled_dot_product_attention(**arguments)

    arguments = {
        "query": randn(*query, LENGTH, DIM),
        "key": randn(*key, 5, DIM),
        "value": randn(*key, 5, 3),
        "attn_mask": randn(*mask, LENGTH, 5),
        "enable_gqa": gqa,
    }
    for axis in (0, -3):
        cut = dict.fromkeys(("query", "key", "value"), (Shard(axis),))
        check(arguments, cut, "scaled_dot_product_attention", reference=plain_formula)


@on_ranks(2)
def test_options_as_lists_and_scalars_as_dtensors():
    tensors, options = make_qkv(), make_options()
    expected = fa.reference.flash_attn_func(**tensors, **options)
    for name in ("alibi_slopes", "q_segment_ids", "q_offset"):
        options[name] = options[name].tolist()
    options |= {"sinks": options["sinks"].numpy(), "causal": place(torch.tensor(True), WHOLE)}
    for placement in (BY_BATCH, BY_HEADS):
        placed = {name: place(x, placement) for name, x in tensors.items()}
        assert_all_accurate(whole(fa.flash_attn_func(**placed, **options)), expected)


@on_ranks(4)
@pytest.mark.parametrize("same_seed", [True, False])
@pytest.mark.parametrize("placements", [(BY_BATCH, BY_HEADS), (WHOLE, BY_HEADS)], ids=str)
def test_dropout_is_independent_across_shards_and_equal_across_replicas(placements, same_seed):
    length = 32
    tensors = make_qkv(batch=3, length=length) | {"v": revealing_values(3, length, 4)}
    placed = {name: place(x, *placements) for name, x in tensors.items()}

    def seeded(function, *args, **kwargs):
        torch.manual_seed(1 if same_seed else dist.get_rank())
        return function(*args, dropout_p=0.25, **kwargs)

    def kept_weights(out):
        copies = from_every_rank(out.full_tensor())
        assert (copies == copies[0]).all()
        assert_independent((copies[0] != 0).transpose(1, 2).flatten(0, 1), keep=0.75)
        return (copies[0] != 0).transpose(1, 2)

    out, lse, dmask = seeded(fa.flash_attn_func, **placed, return_attn_probs=True)
    if same_seed:
        next_draws = from_every_rank(torch.rand(1))
        assert (next_draws == next_draws[0]).all()
    kept = kept_weights(out)
    assert torch.equal(~dmask.full_tensor()[..., :length, :length].signbit(), kept)
    assert not lse.requires_grad
    single = partial(fa.reference.flash_attn_func, dropout_p=0.25, dropout_mask=kept)
    actual = derivatives(partial(seeded, fa.flash_attn_func), placed, 2)
    for ours, exact in zip(actual, derivatives(single, tensors, 2), strict=True):
        assert_all_accurate(ours, exact)
    heads_first = (x.transpose(1, 2) for x in placed.values())
    kept_weights(seeded(fa.scaled_dot_product_attention, *heads_first).transpose(1, 2))


@on_ranks(2)
@pytest.mark.parametrize("placement", [BY_BATCH, BY_HEADS], ids=str)
def test_grad_and_vmap(placement):
    q, k, v = make_qkv(kv_heads=1).values()
    samples, sinks = torch.stack([q, -q, q.flip(1)]), randn(4)

    def transformed(attention, samples, q, k, v, sinks):
        def loss(q, k, sinks):
            return attention(q, k, v, causal=True, sinks=sinks).square().sum()

        def penalty(q, k, sinks):
            return func.grad(loss)(q, k, sinks).square().sum()

        per_sample = func.vmap(func.grad(loss, (0, 1, 2)), (0, None, None))(samples, k, sinks)
        return *per_sample, *func.grad(penalty, (0, 1, 2))(q, k, sinks)

    expected = transformed(fa.reference.flash_attn_func, samples, q, k, v, sinks)
    for of_samples in (Shard(placement.dim + 1), Shard(0)):
        placed = place(samples, of_samples), *(place(x, placement) for x in (q, k, v))
        assert_all_accurate(whole(transformed(fa.flash_attn_func, *placed, sinks)), expected)


@on_ranks(2)
def test_autocast_checkpointing_and_inference_mode():
    tensors = [x.float() for x in make_qkv().values()]
    q, k, v = (place(x, BY_HEADS) for x in tensors)
    with torch.autocast("cpu", torch.bfloat16):
        out, expected = fa.flash_attn_func(q, k, v), fa.flash_attn_func(*tensors)
    torch.testing.assert_close(*whole(out), expected)

    with torch.inference_mode():
        (out,) = whole(fa.flash_attn_func(q, k, v, sinks=torch.zeros(4, requires_grad=True)))
    assert_all_accurate(out, fa.reference.flash_attn_func(*tensors, sinks=torch.zeros(4)))

    def gradient(attention):
        torch.manual_seed(1)
        leaf = q.detach().requires_grad_()
        attention(leaf, k, v, 0.5).backward(k)
        return whole(leaf.grad)

    for reentrant in (True, False):
        rerun = partial(checkpoint, fa.flash_attn_func, use_reentrant=reentrant)
        assert_all_accurate(gradient(rerun), gradient(fa.flash_attn_func))


@on_ranks(2)
@pytest.mark.parametrize("placement", [BY_HEADS, BY_LENGTH], ids=str)
def test_forward_mode(placement):
    qkv = make_qkv()
    q, k, v = (place(x, placement) for x in qkv.values())
    sinks, direction = randn(4), randn(*q.shape)

    def in_sinks(*qkv):
        return lambda sinks: fa.flash_attn_func(*qkv, sinks=sinks)

    expected = func.jvp(in_sinks(*qkv.values()), (sinks,), (sinks,))
    assert_all_accurate(whole(func.jvp(in_sinks(q, k, v), (sinks,), (sinks,))), expected)
    with forward_ad.dual_level(), torch.no_grad():
        out = in_sinks(q, k, v)(forward_ad.make_dual(sinks, sinks)).full_tensor()
        assert_all_accurate(tuple(forward_ad.unpack_dual(out)), expected)

    def hvp(q, k, v, direction):
        gradient = func.grad(
            lambda q: whole(fa.flash_attn_func(q, k, v, causal=True))[0].sin().sum()
        )
        return func.jvp(gradient, (q,), (direction,))

    with fa.exact_derivatives():  # without which torch cannot give a DTensor a tangent
        actual = hvp(q, k, v, place(direction, placement))
    assert_all_accurate(whole(actual), hvp(*qkv.values(), direction))


@on_ranks(2)
@pytest.mark.parametrize("placement", [BY_BATCH, BY_HEADS], ids=str)
def test_compile(placement):
    arguments = make_qkv(kv_heads=1) | {"sinks": randn(4)}
    placed = arguments | {"q": place(arguments["q"], placement)}
    placed |= {name: place(arguments[name], WHOLE) for name in "kv"}

    def results(attention, arguments):
        leaves = {name: x.detach().requires_grad_() for name, x in arguments.items()}
        out = attention(**leaves)
        out.backward(*like(probes([out], 1), [out]))
        return whole((out, *(leaf.grad for leaf in leaves.values())))

    compiled = partial(torch.compile, backend="aot_eager", fullgraph=True)
    for options in ({"causal": True}, {"dropout_p": 0.5}):
        attention = partial(fa.flash_attn_func, **options)
        torch.manual_seed(1)
        actual = results(compiled(lambda f=attention, **x: f(**x)), placed)
        torch.manual_seed(1)
        assert_all_accurate(actual, results(attention, placed))


@on_ranks(2)
def test_compile_with_changing_lengths():
    compiled = torch.compile(
        lambda *qkv: fa.flash_attn_func(*qkv, causal=True), backend="aot_eager", fullgraph=True
    )
    for length in (6, 9, 11):
        tensors = make_qkv(kv_heads=2, length=length).values()
        out = compiled(*(place(x, BY_HEADS) for x in tensors))
        assert_all_accurate(whole(out), fa.reference.flash_attn_func(*tensors, causal=True))


@on_ranks(2)
def test_tensor_parallel_module():
    single, parallel = Attention(fa.reference.flash_attn_func), Attention(fa.flash_attn_func)
    parallel.load_state_dict(single.state_dict())
    styles = {name: ColwiseParallel(use_local_output=False) for name in "qkv"}
    parallelize_module(parallel, mesh_of(), styles | {"out": RowwiseParallel()})
    x = randn(2, LENGTH, 16)
    for model in (single, parallel):
        model(x).sin().sum().backward()
    assert_same_gradients(parallel, single)


@on_ranks(2)
def test_merge_attention():
    q, k, v = make_qkv().values()

    def merged(q, k, v):
        halves = (
            fa.flash_attn_func(q, k[:, s], v[:, s], return_lse=True)
            for s in (slice(2), slice(2, None))
        )
        return fa.merge_attention(*zip(*halves, strict=True))

    actual = merged(*(place(x, BY_HEADS) for x in (q, k, v)))
    assert_all_accurate(whole(actual), fa.reference.flash_attn_func(q, k, v, return_lse=True))


@on_ranks(2)
def test_bad_calls_raise_on_every_rank():
    tensors = make_qkv(batch=2, heads=2, kv_heads=2)
    by_heads = {name: place(x, BY_HEADS) for name, x in tensors.items()}
    by_batch = {name: place(x, BY_BATCH) for name, x in tensors.items()}
    strided = DTensor.from_local(tensors["k"], mesh_of(), [_StridedShard(1, split_factor=2)])
    elsewhere = place(tensors["k"], WHOLE, WHOLE, mesh=mesh_of(1, 2))
    replicated = place(randn(2), WHOLE)
    bad_calls = [
        ("k must be a DTensor because q is one", by_heads | {"k": tensors["k"]}),
        ("q must be a DTensor because sinks is one", tensors | {"sinks": place(randn(2), WHOLE)}),
        ("k must be placed by Shard, Replicate or Partial", by_heads | {"k": strided}),
        ("k must be on the queries' mesh", by_heads | {"k": elsewhere}),
        ("heads axis of sinks must have size 2, counting", by_heads | {"sinks": randn(1)}),
        ("heads axis of attn_mask must have size 2 or 1", by_heads | {"attn_mask": randn(3, 1, 1)}),
        ("kv_heads axis of v must have size 2", by_heads | {"v": place(randn(2, 6, 1, 4), WHOLE)}),
        (
            "kv_heads axis of k must have size 2 or 1",
            by_heads | {"k": place(randn(2, 6, 3, 4), WHOLE)},
        ),
        ("batch axis of k must have size 2", by_batch | {"k": place(tensors["k"][:1], WHOLE)}),
        ("q must have shape", by_batch | {"q": place(tensors["q"][0], WHOLE)}),
        ("mask_mod cannot be combined with DTensors", by_heads | {"mask_mod": torch.ge}),
        (
            "may capture only plain, dense tensors, got a DTensor",
            tensors | {"score_mod": lambda s, b, h, i, j: s + replicated[h]},
        ),
        ("dropout_p must be", by_heads | {"dropout_p": 1.0}),
    ]
    for message, arguments in bad_calls:
        with pytest.raises((TypeError, ValueError), match=message):
            fa.flash_attn_func(**arguments)

    query, key = place(randn(1, 4, 3, DIM), Shard(1)), place(randn(1, 2, 3, DIM), Shard(1))
    with pytest.raises(ValueError, match="kv_heads axis of key must have size 4 or 1"):
        fa.scaled_dot_product_attention(query, key, key)
    with pytest.raises(TypeError, match="whole does not take DTensors"):
        call_on_shards(whole, (query,), {})
    with pytest.raises(TypeError, match=r"q must be each rank's part.*DTensor"):
        fa.flash_attn_with_kvcache(query, key, key)

    x = DTensor.from_local(tensors["q"], DeviceMesh("cpu", [0]), [WHOLE])
    if dist.get_rank() == 1:
        with pytest.raises(ValueError, match="q must be on a mesh that includes this rank"):
            fa.flash_attn_func(x, x, x)
