"""FlashAttention-3's functions, against the signatures and the reference that flash-attn ships."""

import inspect
import random

import pytest
import torch
from torch import func
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from flash_attn_func import flash_attn_3_interface as fa3
from flash_attn_func import flash_attn_with_kvcache, reference

from .support.cases import offsets_of
from .support.compare import curvatures, gradients, outputs
from .support.hopper import hopper_module
from .support.rotation import rotated, tables
from .support.tools import Calls, qkv, randn

FP8 = torch.float8_e4m3fn
OPTIONS = [
    {},
    {"causal": True, "softcap": 2.0},
    {"attention_chunk": 3},
    {"attention_chunk": 4, "causal": True},
    {"attention_chunk": 4, "window_size": (2, 1)},
]
CU_Q, CU_K = [0, 7, 7, 10, 15], [0, 3, 5, 16, 21]
PACKED = torch.tensor(CU_Q), torch.tensor(CU_K), 7, 11


def definition(q, k, v, qv=None, **options):
    reference = hopper_module("test_util").attention_ref
    return reference(q, k, v, qv=qv, upcast=False, **options)[0]


def packed_definition(q, k, v, qv=None, used_q=(7, 0, 3, 5), used_k=(3, 2, 11, 5), **options):
    out = q.new_zeros(*q.shape[:-1], v.shape[-1])
    for b in range(4):
        rows, keys = slice(CU_Q[b], CU_Q[b] + used_q[b]), slice(CU_K[b], CU_K[b] + used_k[b])
        extra = None if qv is None else qv[None, rows]
        out[rows] = definition(q[None, rows], k[None, keys], v[None, keys], extra, **options)[0]
    return out


def assert_same_derivatives(ours, expected, tensors):
    for derivative in (outputs, gradients):
        torch.testing.assert_close(
            derivative(lambda *xs: (ours(*xs),), tensors),
            derivative(lambda *xs: (expected(*xs),), tensors),
        )


@pytest.mark.parametrize("name", sorted(set(fa3.__all__) - {"get_scheduler_metadata"}))
def test_signatures(name):
    def parameters(module):
        found = inspect.signature(getattr(module, name)).parameters.values()
        return [(p.name, p.default) for p in found if p.name not in ("return_attn_probs", "sinks")]

    assert parameters(fa3) == parameters(hopper_module("flash_attn_interface"))


@pytest.mark.parametrize("lengths", [(5, 9), (9, 5)])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_dense(lengths, options):
    q, k, _ = qkv(*lengths)
    assert_same_derivatives(
        lambda q, k, v, qv: fa3.flash_attn_func(q, k, v, qv=qv, **options),
        lambda *xs: definition(*xs, **options),
        (q, k, randn(*k.shape[:3], 6), randn(*q.shape[:3], 6)),
    )


@pytest.mark.parametrize("used", [{}, {"q": (6, 0, 1, 5), "k": (2, 1, 9, 4)}])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_packed(used, options):
    q, k, v = qkv(16, 23, batch=None)
    counts = {f"seqused_{side}": torch.tensor(count) for side, count in used.items()}
    limits = {f"used_{side}": count for side, count in used.items()}
    assert_same_derivatives(
        lambda q, k, v, qv: fa3.flash_attn_varlen_func(
            q, k, v, *PACKED, qv=qv, **counts, **options
        ),
        lambda *xs: packed_definition(*xs, **limits, **options),
        (q, k, v, randn(*q.shape)),
    )


def test_positional_order_tuning_and_lse():
    q, k, v = qkv(5, 3)
    tuning = {"num_splits": 4, "pack_gqa": True, "sm_margin": 8, "deterministic": True}
    out, lse = fa3.flash_attn_func(q, k, v, 0.25, True, return_attn_probs=True, **tuning)
    torch.testing.assert_close(out, definition(q / 2, k, v, causal=True))
    assert (lse[..., :2] == -torch.inf).all()
    torch.testing.assert_close(lse[:, 0, 2], (q[:, 2, 0] * k[:, 0, 0]).sum(-1) / 4)

    q, k, v = qkv(16, 23, batch=None)
    _, whole = fa3.flash_attn_varlen_func(q, k, v, *PACKED, return_attn_probs=True)
    _, lse = fa3.flash_attn_varlen_func(q, k, v, *PACKED, [5, 0, 3, 5], return_attn_probs=True)
    whole[:, 5:7] = -torch.inf
    torch.testing.assert_close(lse, whole)


def test_varlen_on_a_padded_batch():
    q, k, v = qkv(4, 6)
    used_q, used_k = torch.tensor([4, 2]), torch.tensor([3, 6])
    masks = {
        "query_padding_mask": torch.arange(4) < used_q[:, None],
        "key_padding_mask": torch.arange(6) < used_k[:, None],
    }
    actual = fa3.flash_attn_varlen_func(q, k, v, *[None] * 4, used_q, used_k, causal=True)
    torch.testing.assert_close(actual, definition(q, k, v, causal=True, **masks))


def test_qkvpacked():
    q, k, v = qkv()
    actual = fa3.flash_attn_qkvpacked_func(torch.cat([q, k, v], 2), causal=True, num_heads_q=4)
    torch.testing.assert_close(actual, definition(q, k, v, causal=True))
    actual = fa3.flash_attn_qkvpacked_func(torch.stack([v, k, v], 2), attention_chunk=2)
    torch.testing.assert_close(actual, definition(v, k, v, attention_chunk=2))


def test_transforms_and_one_graph():
    options = {"attention_chunk": 4, "causal": True}

    def ours(q, k, v):
        used = torch.tensor([7, 0, 3, 5]), torch.tensor([3, 2, 11, 5])
        return (fa3.flash_attn_varlen_func(q, k, v, *PACKED, *used, **options),)

    tensors = qkv(16, 23, batch=None)
    expected = curvatures(lambda *xs: (packed_definition(*xs, **options),), tensors)
    torch.testing.assert_close(curvatures(ours, tensors), expected)
    (out,) = ours(*tensors)
    torch.testing.assert_close(func.vmap(ours)(*(x[None] for x in tensors))[0][0], out)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(*tensors)[0], out)


def test_fp8_is_descaled_in_each_layout():
    q, k, v = (x.to(FP8) for x in qkv(5, 5))
    # Powers of two leave the products exact.
    factors = {f"{name}_descale": 2.0 ** torch.randint(-2, 2, (2, 2)) for name in "qkv"}
    expected = definition(q.float(), k.float(), v.float(), **factors).bfloat16()
    offsets = torch.tensor([0, 5, 10])
    packed = (x.flatten(0, 1) for x in (q, k, v))
    for actual in (
        fa3.flash_attn_func(q, k, v, **factors),
        fa3.flash_attn_varlen_func(*packed, offsets, offsets, 5, 5, **factors).view(q.shape),
        fa3.flash_attn_with_kvcache(q, k, v, **factors),
    ):
        torch.testing.assert_close(actual, expected, atol=2e-2, rtol=2e-2)
    with pytest.raises(ValueError, match="k_descale needs q, k and v in"):
        fa3.flash_attn_func(*qkv(), k_descale=factors["k_descale"])


def test_kvcache_appends_like_flash_attn_2s():
    q, k, v = qkv(2)
    caches, rotary = randn(2, 2, 8, 2, 4), tables(8, 2, torch.float64)
    lengths, expected_caches = torch.tensor([3, 5]), caches.clone()
    metadata = fa3.get_scheduler_metadata(2, 2, 8, 4, 2, 4, lengths, causal=True)
    out, lse, *_ = fa3.flash_attn_with_kvcache(
        q, *caches, k, v, None, *rotary, lengths,
        causal=True, scheduler_metadata=metadata, return_softmax_lse=True,
    )  # fmt: skip
    expected = flash_attn_with_kvcache(
        q, *expected_caches, k, v, *rotary, lengths, causal=True, return_softmax_lse=True
    )
    torch.testing.assert_close((out, lse, caches), (*expected, expected_caches))


def cache_step(seed):
    """The arguments of a random step, its result by the definition, and the caches after it."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    page, caches = draw.choice([None, 1, 4, 6]), randn(2, 5, 12, 2, 4)
    options = {**draw.choice(OPTIONS), "cache_seqlens": torch.randint(2, 9, (3,))}
    rows, pads, starts = torch.randperm(5)[:3], torch.randint(3, (3,)), torch.randint(8, (3,))
    for name, value in (
        ("cache_batch_idx", rows), ("cache_leftpad", pads), ("rotary_seqlens", starts)
    ):  # fmt: skip
        if draw.random() < 0.5:
            options[name] = value
    rows, pads = options.get("cache_batch_idx", range(3)), options.get("cache_leftpad", [0] * 3)
    starts = options.get("rotary_seqlens", options["cache_seqlens"])
    queries, new = (
        draw.choice([[count] * 3, [4, 0, count]]) for count in draw.choices([1, 3], k=2)
    )
    q, qv = (randn(sum(queries), 4, 4).split(queries) for _ in range(2))
    k, v = (randn(sum(new), 2, 4).split(new) for _ in range(2))
    appends, has_qv, (cos, sin) = (
        draw.random() < 0.7,
        draw.random() < 0.4,
        tables(12, 2, q[0].dtype),
    )
    scores = {name: x for name, x in options.items() if any(name in known for known in OPTIONS)}

    def turned(x, start, advances=True):
        positions = start + torch.arange(len(x)) * advances
        return rotated(x[None], cos, sin, positions, True) if appends else x[None]

    after, outs = caches.clone(), []
    for b, (row, end) in enumerate(zip(rows, options["cache_seqlens"].tolist(), strict=True)):
        caches[:, row, end:] = after[:, row, end:] = torch.nan
        if appends:
            after[:, row, end : end + new[b]] = torch.stack([turned(k[b], starts[b])[0], v[b]])
            end += new[b]
        own_q, own_qv = turned(q[b], starts[b], bool(scores)), qv[b][None] if has_qv else None
        keys = after[:, row, None, pads[b] : end]
        outs.append(definition(own_q, *keys, own_qv, **scores)[0] if queries[b] else q[b])

    join_q, join_new = (torch.cat if 0 in counts else torch.stack for counts in (queries, new))
    options |= {"q": join_q(q), "qv": join_q(qv) if has_qv else None}
    if 0 in queries:
        options |= {"cu_seqlens_q": offsets_of(queries), "max_seqlen_q": 4}
    if appends:
        options |= {"k": join_new(k), "v": join_new(v), "rotary_cos": cos, "rotary_sin": sin}
        options["cu_seqlens_k_new"] = offsets_of(new) if 0 in new else None
    if page:
        order = torch.randperm(60 // page)
        caches, after = (x.view(2, -1, page, 2, 4)[:, order.argsort()] for x in (caches, after))
        options["page_table"] = order.view(5, -1)[: 5 if "cache_batch_idx" in options else 3]
    if draw.random() < 0.3:  # keys and values alternate page by page
        caches = caches.transpose(0, 1).contiguous().transpose(0, 1)
    return options | {"k_cache": caches[0], "v_cache": caches[1]}, join_q(outs), after


@pytest.mark.parametrize("seeds", [range(start, start + 30) for start in (0, 30, 60)], ids=str)
def test_kvcache_with_any_mix_of_options(seeds):
    for seed in seeds:
        call, expected, after = cache_step(seed)
        torch.testing.assert_close(
            (fa3.flash_attn_with_kvcache(**call), call["k_cache"], call["v_cache"]),
            (expected, *after),
            equal_nan=True,
        )


@pytest.mark.parametrize("seed", [0, 3, 4, 5])
def test_kvcache_in_one_graph_with_gradients(seed):
    call, expected, _ = cache_step(seed)

    def step(q, k_cache, v_cache):
        return fa3.flash_attn_with_kvcache(q, k_cache.clone(), v_cache.clone(), **call)

    leaves = [call.pop(name).clone().requires_grad_() for name in ("q", "k_cache", "v_cache")]
    torch.compiler.reset()
    out = torch.compile(step, backend="aot_eager", fullgraph=True)(*leaves)
    torch.testing.assert_close(out, expected)
    directions = [randn(*x.shape) for x in leaves]
    found = torch.autograd.grad(out.sum(), leaves)
    up, down = (
        step(*(x + size * u for x, u in zip(leaves, directions, strict=True))).sum()
        for size in (1e-6, -1e-6)
    )
    slope = sum((gradient * u).sum() for gradient, u in zip(found, directions, strict=True))
    torch.testing.assert_close(slope, (up - down) / 2e-6, atol=1e-6, rtol=1e-6)


def test_a_compiled_step_checks_the_queries_offsets_before_it_writes():
    q, new, cache = randn(4, 2, 8), randn(2, 2, 2, 8), torch.zeros(2, 2, 6, 2, 8).double()

    def step(offsets):
        options = {"cache_seqlens": 1, "cu_seqlens_q": offsets, "max_seqlen_q": 3}
        return fa3.flash_attn_with_kvcache(q, *cache, new, new, **options)

    with pytest.raises(ValueError, match="cu_seqlens_q"):
        torch.compile(step, fullgraph=True)(torch.tensor([0, 0, 4]))
    assert not cache.any()


@pytest.mark.parametrize("batch", [0, 2])
def test_chunks_without_keys_or_sequences(batch):
    q, k, v = qkv(3, 4, batch=batch)
    for options in ({}, {"qv": q}, {"page_table": torch.arange(batch)[:, None], "qv": q}):
        out = fa3.flash_attn_with_kvcache(q, k, v, cache_seqlens=0, attention_chunk=2, **options)
        assert torch.equal(out, torch.zeros_like(q))
    x, offsets = randn(5, 2, 4), offsets_of([0] * batch)
    assert not fa3.flash_attn_varlen_func(x, x, x, offsets, offsets, 5, 5, attention_chunk=2).any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"page_table": [[0], [2]]}, "page_table must be at least 0 and below 2, got 2"),
        ({"page_table": [[0]]}, r"page_table must have shape \(2, pages\)"),
        ({"page_table": [[0]], "cache_batch_idx": [0, 1]}, "cache_batch_idx .* got 1"),
        ({"rotary_seqlens": [0, 7]}, "rotary_seqlens on, as a row of rotary_cos, .* got 8"),
        ({"qv": randn(2, 2, 4, 3)}, "qv must be"),
        ({"v_descale": torch.ones(2, 2)}, "v_descale needs"),
        ({"q": randn(4, 4, 4), "cu_seqlens_q": [0, 1, 4], "max_seqlen_q": 2}, "max_seqlen_q"),
        ({"cu_seqlens_k_new": [0, 1, 3]}, "the last of cu_seqlens_k_new"),
        ({"cu_seqlens_k_new": [0, 4]}, "cu_seqlens_k_new must have 2 sequences, got 1"),
        ({"cu_seqlens_k_new": [0, 0, 4]}, "cache_seqlens plus the new tokens .* got 9"),
    ],
)
def test_kvcache_names_a_bad_argument_before_it_writes(changes, message):
    (q, k, v), caches, (cos, sin) = qkv(2), randn(2, 2, 8, 2, 4), tables(8, 2, torch.float64)
    if "cu_seqlens_k_new" in changes:
        k, v = k.flatten(0, 1), v.flatten(0, 1)
    call = {"q": q, "k": k, "v": v, "rotary_cos": cos, "rotary_sin": sin, "cache_seqlens": 5}
    with Written() as written, pytest.raises(ValueError, match=message):
        fa3.flash_attn_with_kvcache(k_cache=caches[0], v_cache=caches[1], **call | changes)
    assert written.in_place == 0


def test_kvcache_appends_to_shared_fp8_pages_with_each_sequences_factors():
    (q, k, v), caches = (x.to(FP8) for x in qkv(1)), randn(2, 9, 4, 2, 4).to(FP8)
    factors = {f"{name}_descale": 0.5 + torch.rand(2, 2) for name in "qkv"}
    k[0, 0, 0], table = 448, torch.tensor([[3, 1], [3, 5]])
    half_turn = torch.full((8, 2), 0.75).to(FP8)
    factors["k_descale"][0, 0] = 0.01
    out = fa3.flash_attn_with_kvcache(
        q, *caches, k, v, None, half_turn, half_turn, 4, page_table=table, **factors
    )
    keys = caches.float()[:, table].flatten(2, 3)[:, :, :5]
    assert keys[0, 0, 4, 0].tolist() == [0, 448, 0, 448]
    assert torch.equal(keys[1, :, 4:], v.float())
    q = rotated(q.float(), *[half_turn.float()] * 2, torch.tensor([4]), True).to(FP8)
    expected = definition(q.float(), *keys, **factors).bfloat16()
    torch.testing.assert_close(out, expected, atol=2e-2, rtol=2e-2)


class Written(TorchDispatchMode):
    """Counts the bytes that operators write, and the operators that write in place."""

    bytes = in_place = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results = func(*args, **(kwargs or {}))
        self.in_place += func._schema.is_mutable
        if not func.is_view and not func._schema.is_mutable:
            self.bytes += sum(x.nbytes for x in tree_leaves(results) if torch.is_tensor(x))
        return results


@pytest.mark.parametrize("blocks", [256, 65536])
@pytest.mark.parametrize("option", ["packed", "chunks", "odd chunks", "qv", "fp8"])
def test_kvcache_is_not_copied_for_each_sequence(option, blocks):
    """Meta tensors have no values, so a call that reads one fails here and would wait on a GPU."""
    with torch.device("meta"):
        dtype = FP8 if option == "fp8" else torch.bfloat16
        q = torch.empty(32, 8, 128, dtype=dtype)
        caches = torch.empty(2, blocks, 256, 8, 128, dtype=dtype)
        table, offsets = torch.empty(32, 64, dtype=torch.int32), torch.arange(33)
    options = {
        "chunks": {"attention_chunk": 1024},
        "odd chunks": {"attention_chunk": 1023},
        "qv": {"qv": q},
    }.get(option, {})
    with Written() as written:
        fa3.flash_attn_with_kvcache(
            q, *caches, cache_seqlens=offsets[1:], page_table=table, cu_seqlens_q=offsets,
            max_seqlen_q=1, **options,
        )  # fmt: skip
    fewest = caches[:, : table.numel()].nbytes
    copies = {"qv": 1, "fp8": 2}.get(option, 0)  # bfloat16 has twice the bytes of fp8
    gathers = copies > 0 and blocks > table.numel()
    assert written.bytes <= (copies + gathers + 0.05) * fewest


def test_chunks_cost_linear_work_under_a_loose_max_seqlen():
    def cost(sequences):
        x, offsets = randn(8 * sequences, 1, 4), offsets_of([8] * sequences)
        with Calls() as calls, Written() as written:
            fa3.flash_attn_varlen_func(x, x, x, offsets, offsets, len(x), len(x), attention_chunk=4)
        launch = calls.problems["forward"]
        longest = launch.options.max_seqlen_q * launch.options.max_seqlen_k
        grid = launch.layout.cu_seqlens_q.numel() * longest
        return torch.tensor([written.bytes, grid])

    assert (cost(200) <= 11 * cost(20)).all()


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("paged", [False, True])
def test_kvcache_that_is_only_read(packed, paged):
    q, qv = randn(2, 2, 3, 4, 4)
    caches, options = randn(2, 3, 8, 2, 4), {"attention_chunk": 4, "causal": True}
    caches[:, 2, 7:] = caches[:, 2, :1] = caches[:, 0, 6:] = caches[:, 1] = torch.nan
    expected = torch.cat(
        [
            definition(q[:1], *caches[:, 2:, 1:7], qv[:1], **options),
            definition(q[1:], *caches[:, :1, :6], qv[1:], **options),
        ]
    )
    options |= {"cache_seqlens": torch.tensor([7, 6]), "cache_leftpad": torch.tensor([1, 0])}
    if paged:
        caches = caches.view(2, 6, 4, 2, 4)
        options["page_table"] = torch.tensor([[4, 5], [0, 1]])
    else:
        options["cache_batch_idx"] = torch.tensor([2, 0])
    if packed:
        q, qv, expected = (x.flatten(0, 1) for x in (q, qv, expected))
        options |= {"cu_seqlens_q": torch.tensor([0, 3, 6]), "max_seqlen_q": 3}
    out, lse, *_ = fa3.flash_attn_with_kvcache(
        q, *caches, qv=qv, return_softmax_lse=True, **options
    )
    torch.testing.assert_close(out, expected)
    assert lse.shape == ((4, 6) if packed else (2, 4, 3))


def test_combine():
    q, k, v = qkv(5, 8)
    halves = zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)
    outs, lses = zip(
        *(fa3.flash_attn_func(q, *half, return_attn_probs=True) for half in halves), strict=True
    )
    buffer = torch.empty(q.shape)
    _, lse = fa3.flash_attn_combine(torch.stack(outs), torch.stack(lses).mT, buffer, torch.float32)
    torch.testing.assert_close(buffer, definition(q, k, v).float())
    torch.testing.assert_close(lse, lses[0].logaddexp(lses[1]).mT)


@pytest.mark.parametrize("extra", ["none", "qv", "packed queries"])
def test_sinks_with_a_cache(extra):
    (q, k, v), qv, sinks = qkv(3, 8), randn(2, 3, 4, 4), randn(4)
    options = {"qv": qv} if extra == "qv" else {}
    if extra == "packed queries":
        options = {"cu_seqlens_q": torch.tensor([0, 3, 6]), "max_seqlen_q": 3}
    given = q.flatten(0, 1) if extra == "packed queries" else q
    out = fa3.flash_attn_with_kvcache(given, k, v, causal=True, sinks=sinks, **options)
    if extra == "qv":
        q, k = torch.cat([q, qv], -1), torch.cat([k, v], -1)
    expected = reference.flash_attn_func(q, k, v, causal=True, sinks=sinks)
    torch.testing.assert_close(out.view_as(expected), expected)
    with pytest.raises(ValueError, match=r"sinks must fit \(heads\) = \(4,\)"):
        flash_attn_with_kvcache(q, k, v, sinks=sinks[:3])
