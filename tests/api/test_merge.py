"""`merge_attention` of the parts equals attention over all the keys, at every order."""

from functools import partial
from itertools import pairwise

import pytest
import torch
from torch import func

import flash_attn_func as fa
from tests.support.cases import offsets_of
from tests.support.compare import (
    assert_accurate,
    curvatures,
    func_gradients,
    gradients,
    outputs,
    probes,
    tangents,
)

QUERIES, KEYS, HEADS = 9, 7, 4  # causal, so the first two queries see no key at all
CUTS = 0, 3, 3, 6, KEYS


def make_qkv(dtype=torch.float64):
    shapes = (2, QUERIES, HEADS, 8), (2, KEYS, 2, 8), (2, KEYS, 2, 5)
    return tuple(torch.randn(shape).to(dtype) for shape in shapes)


def parts(q, k, v, sinks=None, **options):
    results = [
        fa.flash_attn_func(
            q,
            k[:, start:stop],
            v[:, start:stop],
            causal=True,
            q_offset=KEYS - QUERIES - start,
            sinks=None if start else sinks,
            **options or {"return_lse": True},
        )[:2]
        for start, stop in pairwise(CUTS)
    ]
    return zip(*results, strict=True)


def merged(*tensors):
    return fa.merge_attention(*parts(*tensors))


def merged_one_by_one(*tensors):
    (out, *outs), (lse, *lses) = parts(*tensors)
    for next_out, next_lse in zip(outs, lses, strict=True):
        out, lse = fa.merge_attention([out, next_out], [lse, next_lse])
    return out, lse


def in_one_call(q, k, v, sinks=None):
    return fa.reference.flash_attn_func(q, k, v, causal=True, sinks=sinks, return_lse=True)


def third_order(function, tensors):
    return tangents(lambda *x: curvatures(function, x), tensors)


def reverse_twice(function, tensors):
    return gradients(lambda *x: func_gradients(function, x), tensors)


def mapped(function, tensors):
    return func.vmap(function)(*map(torch.stack, zip(tensors, probes(tensors, 4), strict=True)))


def assert_all_accurate(actual, expected):
    for ours, exact in zip(actual, expected, strict=True):
        assert_accurate(ours, exact)


@pytest.mark.parametrize("function", [merged, merged_one_by_one])
@pytest.mark.parametrize(
    "derivative", [outputs, gradients, tangents, curvatures, reverse_twice, third_order, mapped]
)
def test_equals_one_call(function, derivative):
    tensors = make_qkv()
    assert_all_accurate(derivative(function, tensors), derivative(in_one_call, tensors))


@pytest.mark.parametrize("derivative", [outputs, curvatures])
def test_sinks_in_one_part(derivative):
    tensors = *make_qkv(), torch.randn(HEADS, dtype=torch.float64)
    assert_all_accurate(derivative(merged, tensors), derivative(in_one_call, tensors))


@pytest.mark.parametrize("derivative", [outputs, curvatures])
def test_packed(derivative):
    tensors = tuple(x[0] for x in make_qkv())

    def call(module, q, k, v, lengths):
        offsets = offsets_of([4, 3, 2]), offsets_of(lengths)
        return module.flash_attn_varlen_func(q, k, v, *offsets, 4, KEYS, return_lse=True)

    def split(q, k, v):
        first = call(fa, q, k[:2], v[:2], [2, 0, 0])
        second = call(fa, q, k[2:], v[2:], [1, 4, 0])
        return fa.merge_attention(*zip(first, second, strict=True))

    whole = partial(call, fa.reference, lengths=[3, 4, 0])
    assert_all_accurate(derivative(split, tensors), derivative(whole, tensors))


def test_input_forms():
    tensors = make_qkv()
    outs, lses = parts(*tensors)
    expected = in_one_call(*tensors)
    assert_all_accurate(fa.merge_attention(torch.stack(outs), torch.stack(lses)), expected)
    assert_all_accurate(fa.merge_attention(iter(outs), iter(lses)), expected)
    assert_all_accurate(fa.merge_attention(*parts(*tensors, return_attn_probs=True)), expected)
    assert_all_accurate(fa.merge_attention(outs[:1], lses[:1]), (outs[0], lses[0]))
    out, lse = fa.merge_attention([x[:0] for x in outs], [x[:0] for x in lses])
    assert (out.shape, lse.shape) == ((0, QUERIES, HEADS, 5), (0, HEADS, QUERIES))


def test_large_lses_do_not_overflow():
    outs, lses = parts(*make_qkv())
    out, lse = fa.merge_attention(outs, lses)
    for shift in (-2000.0, 2000.0):
        assert_all_accurate(fa.merge_attention(outs, [x + shift for x in lses]), (out, lse + shift))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_types_are_rounded_once(dtype):
    outs, lses = parts(*make_qkv(dtype))
    out, lse = fa.merge_attention(outs, lses)
    assert (out.dtype, lse.dtype) == (dtype, torch.float32)
    wide, _ = fa.merge_attention([outs[0].float(), *outs[1:]], lses)
    assert wide.dtype is torch.float32
    assert torch.equal(out, wide.to(dtype))
    assert_accurate(wide, fa.merge_attention([x.double() for x in outs], lses)[0])


@pytest.mark.parametrize("derivative", [outputs, tangents])
def test_compiles_whole(derivative):
    tensors = make_qkv()
    outs, lses = map(torch.stack, parts(*tensors))
    directions = probes((outs, lses), 2)

    def run(outs, lses):
        if derivative is outputs:
            return fa.merge_attention(outs, lses)
        return func.jvp(fa.merge_attention, (outs, lses), directions)[1]

    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    assert_all_accurate(compiled(outs, lses), run(outs, lses))


def test_is_one_node_to_fx():
    def two_parts(out_1, out_2, lse_1, lse_2):
        return fa.merge_attention([out_1, out_2], lses=(lse_1, lse_2))

    traced = torch.fx.symbolic_trace(two_parts)
    calls = [node.target for node in traced.graph.nodes if node.op == "call_function"]
    assert calls == [fa.merge_attention]
    outs, lses = parts(*make_qkv())
    tensors = outs[0], outs[2], lses[0], lses[2]
    assert_all_accurate(traced(*tensors), two_parts(*tensors))


def test_a_detached_lse_is_refused_wherever_a_derivative_would_be_wrong():
    q, k, v = make_qkv()

    def merged(q, merge=fa.merge_attention):
        return merge(*parts(q, k, v, return_attn_probs=True))[0].sum()

    compiled = torch.compile(fa.merge_attention, backend="eager")
    for differentiate in (
        lambda: merged(q.clone().requires_grad_()),
        lambda: merged(q.clone().requires_grad_(), compiled),
        lambda: torch.func.jvp(merged, (q,), (q,)),
        lambda: torch.func.jvp(torch.func.vmap(merged), (q[None],), (q[None],)),
        lambda: torch.func.jacfwd(merged)(q),
        lambda: torch.func.grad(lambda qs: torch.func.vmap(merged)(qs).sum())(q[None]),
    ):
        with pytest.raises(ValueError, match="return_lse=True"):
            differentiate()
    with torch.no_grad():
        expected = fa.merge_attention(*parts(q, k, v))[0].sum()
        assert_all_accurate([merged(q.requires_grad_())], [expected])


OUT, LSE = torch.zeros(1, 3, 2, 4), torch.zeros(1, 2, 3)


@pytest.mark.parametrize(
    ("outs", "lses", "message"),
    [
        ([], [], "at least 1, got 0 and 0"),
        ([OUT, OUT], [LSE], "one length, of at least 1, got 2 and 1"),
        (None, [LSE], "outs must be a sequence of tensors, got None"),
        ([OUT], [None], r"lses\[0\] must be a floating tensor, got None"),
        ([OUT.long()], [LSE], r"outs\[0\] must be a floating tensor, got a torch.int64"),
        ([OUT[0, 0]], [LSE], r"outs\[0\] must have shape .* got \(2, 4\)"),
        ([OUT, OUT[:, :1]], [LSE, LSE], r"outs\[1\] must have shape \(1, 3, 2, 4\)"),
        ([OUT], [LSE.mT], r"lses\[0\] must have shape \(1, 2, 3\) .* got \(1, 3, 2\)"),
        ([OUT], [LSE.to("meta")], r"lses\[0\] .* on cpu .* on meta"),
    ],
)
def test_bad_input(outs, lses, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fa.merge_attention(outs, lses)
