"""Any ranks, sizes, strategy, layout, options and stack of transforms, against one process."""

from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import flash_attn_func as fa
from flash_attn_func._ranks import schedule
from flash_attn_func.distributed import sequence_parallel_attn_func
from tests.support.compare import probes
from tests.support.programs import stacks, transformed
from tests.support.tools import randn

from .helpers import assert_all_accurate, mesh_of, summed_over_ranks

BATCH, DIM = 2, 3
OPTIONS = (
    *("causal", "window", "offset", "offsets", "softcap", "alibi", "sinks", "scale", "mask"),
    *("key mask", "segments", "score_mod", "mask_mod"),
)


@dataclass
class Call:
    mesh: tuple
    strategy: str
    layout: str
    queries: list  # each rank's, or with zigzag only a way to draw their sum
    keys: list
    heads: tuple  # kv heads, and the query heads of each
    options: set
    stack: list
    backend: str | None
    seed: int


@st.composite
def calls(draw):
    mesh = draw(st.sampled_from([(2,), (3,), (4,), (2, 2)]))
    ranks = 4 if mesh == (2, 2) else mesh[0]
    lengths = st.lists(st.sampled_from([3, 5, 1, 0, 2, 7]), min_size=ranks, max_size=ranks)
    queries = draw(lengths)
    options = draw(st.sets(st.sampled_from(OPTIONS), max_size=5))
    # Each stage of a score function would be compiled.
    backends = ["tiled"] if options & {"score_mod", "mask_mod"} else [None, "tiled"]
    return Call(
        mesh,
        draw(st.sampled_from(["ring", "heads", "auto"] if len(mesh) == 1 else ["auto"])),
        draw(st.sampled_from(["zigzag", "contiguous"])),
        queries,
        draw(st.just(queries) | lengths),
        (draw(st.integers(1, 3)), draw(st.integers(1, 3))),
        options,
        draw(stacks(3)),
        draw(st.sampled_from(backends)),
        draw(st.integers(0, 99)),
    )


def own_positions(lengths, layout):
    rank, positions = dist.get_rank(), torch.arange(sum(lengths))
    if layout == "contiguous":
        return positions.split(lengths)[rank]
    chunks = positions.tensor_split(2 * len(lengths))
    return torch.cat([chunks[rank], chunks[-1 - rank]])


def arguments_of(call):
    """The differentiable ones, of which "table" is the score function's, and the others."""
    queries, keys, heads = sum(call.queries), sum(call.keys), call.heads[0] * call.heads[1]
    floats = {
        "alibi": {"alibi_slopes": randn(BATCH, heads).abs()},
        "sinks": {"sinks": randn(heads)},
        "scale": {"softmax_scale": randn().abs()},
        "mask": {"attn_mask": randn(heads, queries, keys)},
        "key mask": {"attn_mask": randn(BATCH, 1, 1, keys)},
        "score_mod": {"table": randn(heads, queries + keys + 1)},
    }
    fixed = {
        "causal": {"causal": True},
        "window": {"window_size": tuple(torch.randint(-1, 5, (2,)).tolist())},
        "offset": {"q_offset": int(torch.randint(-4, 6, ()))},
        "offsets": {"q_offset": torch.randint(-4, 6, (BATCH,))},
        "softcap": {"softcap": 1.5},
        "segments": {
            "q_segment_ids": torch.randint(-1, 2, (BATCH, queries)),
            "kv_segment_ids": torch.randint(-1, 2, (BATCH, keys)),
        },
        "mask_mod": {"mask_mod": lambda b, h, i, j: (i + 2 * j + h + b) % 3 != 0},
    }

    def chosen(table):
        return {n: x for name in sorted(call.options) for n, x in table.get(name, {}).items()}

    qkv = {
        "q": randn(BATCH, queries, heads, DIM),
        "k": randn(BATCH, keys, call.heads[0], DIM),
        "v": randn(BATCH, keys, call.heads[0], DIM + 1),
    }
    return chosen(floats) | qkv, chosen(fixed) | {"return_lse": True}


def check_call(call):
    torch.manual_seed(call.seed)
    floats, fixed = arguments_of(call)
    rows, keys = (own_positions(x, call.layout) for x in (call.queries, call.keys))
    sliced = {"q": rows, "q_segment_ids": rows, "k": keys, "v": keys, "kv_segment_ids": keys}
    where = {"group": mesh_of(*call.mesh), "strategy": call.strategy, "layout": call.layout}

    def bound(tensors):
        arguments = fixed | dict(zip(floats, tensors, strict=True))
        if (table := arguments.pop("table", None)) is not None:
            arguments["score_mod"] = lambda s, b, h, i, j: s * (b + 1) + table[h, i - j].sin()
        return arguments

    weights = probes(fa.reference.flash_attn_func(**bound(floats.values())), 5)

    def loss(results, weights):
        pairs = zip(results, weights, strict=True)
        return (sum((x.masked_fill(x.isinf(), 0.0) * w).sin().sum() for x, w in pairs),)

    def own_loss(*tensors):
        own = {n: x[:, sliced[n]] if n in sliced else x for n, x in bound(tensors).items()}
        results = sequence_parallel_attn_func(**own, **where)
        return loss(results, (weights[0][:, rows], weights[1][..., rows]))

    def whole_loss(*tensors):
        return loss(fa.reference.flash_attn_func(**bound(tensors)), weights)

    # Every transform is linear in the loss, so the ranks' results add up.
    derivative, tensors = transformed(call.stack), tuple(floats.values())
    with fa.use_backend(call.backend), mock.patch.dict(schedule.FEWEST_KEYS, cpu=2):
        shares = derivative(own_loss, tensors)
    assert_all_accurate(tuple(map(summed_over_ranks, shares)), derivative(whole_loss, tensors))


check_call.on_rank = check_call


@settings(max_examples=max(150, settings().max_examples))
@given(call=calls())
def test_matches_one_process(groups, call):
    groups[len(call.queries)].run(check_call, {"call": call})


@pytest.mark.parametrize("option", OPTIONS)
def test_a_rings_backward_pass_on_the_fused_kernel(groups, option):
    """That kernel is given the whole lse, so its rows hold only a part of their weights."""
    lengths, gradient = [7, 5], [("vjp", 0)]
    call = Call((2,), "ring", "zigzag", lengths, lengths, (1, 2), {option}, gradient, None, 0)
    groups[2].run(check_call, {"call": call})
