"""Runs one back end's passes directly, with no autograd between, against the reference."""

import torch
from torch import func

import flash_attn_func as fa
from flash_attn_func._backends import selection
from flash_attn_func._interface.arguments import dense_request, packed_request
from flash_attn_func._problem import (
    Inputs,
    Outputs,
    Saved,
    features,
    flatten,
    grouped,
    named,
    term_name,
)

from .compare import assert_accurate, probes

BATCH, QUERIES, KEYS, HEADS, KV_HEADS, DIM = 2, 11, 7, 4, 2, 8
_ARGUMENT_NAMES = {"mask": "attn_mask", "slopes": "alibi_slopes"}


def _uniform(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


_OFFSETS = {
    "cu_seqlens_q": torch.tensor([0, 4, 4, 9]),
    "cu_seqlens_k": torch.tensor([0, 5, 7, 7]),
    "max_seqlen_q": 5,
    "max_seqlen_k": 5,
}
# Options, and the inputs to differentiate in besides q, k and v. Most leave some row without a key.
FEATURES = {
    "plain": ({}, ()),
    "causal": ({"causal": True}, ()),
    "window": ({"window_size": (2, 0), "q_offset": 0}, ()),
    "offsets": ({"causal": True, "q_offset": torch.tensor([-2, 1])}, ()),
    "softcap": ({"softcap": 1.5, "softmax_scale": 0.5}, ()),
    "slopes": ({"causal": True, "alibi_slopes": _uniform(BATCH, HEADS)}, ()),
    "learned slopes": ({"alibi_slopes": _uniform(BATCH, HEADS)}, ("slopes",)),
    "mask": ({"attn_mask": _uniform(BATCH, 1, QUERIES, KEYS) < 0.3}, ()),
    "learned mask": ({"attn_mask": _uniform(1, HEADS, QUERIES, KEYS).half()}, ("mask",)),
    "segments": (
        {
            "q_segment_ids": (3 * _uniform(BATCH, QUERIES)).long() - 1,
            "kv_segment_ids": (2 * _uniform(BATCH, KEYS)).long(),
        },
        (),
    ),
    "packed": (_OFFSETS, ()),
    "dropout": ({"dropout_p": 0.5, "causal": True}, ()),
    "deterministic": ({"deterministic": True}, ()),
}


def _problem_and_options(feature, device):
    options, _ = FEATURES[feature]
    options = {n: x.to(device) if isinstance(x, torch.Tensor) else x for n, x in options.items()}
    lead = () if feature == "packed" else (BATCH,)
    q = torch.randn(*lead, QUERIES, HEADS, DIM).to(device, torch.float16)
    k, v = torch.randn(2, *lead, KEYS, KV_HEADS, DIM).to(q)
    request = packed_request if feature == "packed" else dense_request
    return request(q, k, v, **options).problem, options


def _reference(problem, options, names, kept):
    """(out, lse) as a function of the named inputs, in the back ends' layout."""

    def function(*tensors):
        given = {_ARGUMENT_NAMES.get(n, n): x for n, x in zip(names, tensors, strict=True)}
        if "alibi_slopes" in given:
            given["alibi_slopes"] = given["alibi_slopes"][:, 0]
        call = options | given | {"return_lse": True, "dropout_mask": kept}
        if not problem.packed:
            return fa.reference.flash_attn_func(**call)
        call |= {name: given[name][0] for name in "qkv"}
        return tuple(x[None] for x in fa.reference.flash_attn_varlen_func(**call))

    return function


def _run(name, problem):
    """The results, or None if the back end declines. It must not touch or alias its operands."""
    if selection.why_not(name, problem):
        return None
    _, operands = flatten(problem)
    before = [tensor.clone() for tensor in operands]
    results = selection.load(name).run(problem)
    assert set(results) == set(problem.result_names)
    torch.testing.assert_close(list(operands), before, atol=0, rtol=0, equal_nan=True)
    memory = {tensor.untyped_storage().data_ptr() for tensor in operands}
    assert not memory & {tensor.untyped_storage().data_ptr() for tensor in results.values()}
    for key, like in problem.new_results().items():
        assert (results[key].shape, results[key].dtype) == (like.shape, like.dtype)
    return results


def assert_conforms(name, feature, device):
    """Each pass is right or declined, given the out and lse of its own or of another back end."""
    backend = selection.load(name)
    problem, options = _problem_and_options(feature, device)
    draws = feature == "dropout" and backend.draws_dropout
    if draws:
        problem = problem.with_options(kernel_dropout=True, backend=name)
    elif feature == "dropout":
        seeds = torch.randint(2**62, (BATCH,), device=device)
        problem = problem._replace(layout=problem.layout._replace(seeds=seeds))

    assert features.used_by(problem) <= features.OF_FIELDS
    forward = _run(name, problem._replace(return_dmask=feature == "dropout"))
    if forward is None:
        assert feature != "plain"
        assert features.used_by(problem) - backend.features or backend.declines(problem)
        return
    names = ("q", "k", "v", *FEATURES[feature][1])
    x = tuple(named(problem.inputs[0])[n] for n in names)
    kept = ~forward["dmask"][:, 0].signbit() if feature == "dropout" else None
    reference = _reference(problem, options, names, kept)

    def assert_right(results, keys, derivative):
        exact, plain = derivative(tuple(t.double() for t in x)), derivative(x)
        for key, *expected in zip(keys, exact, plain, strict=True):
            assert_accurate(results[key], *expected, precision=torch.float16)

    def pulled_back(x, g):
        outputs, pullback = func.vjp(reference, *x)
        return pullback(tuple(c.to(o.dtype) for c, o in zip(g, outputs, strict=True)))

    def tangent(x):
        return func.jvp(reference, x, probes(x, 2))[1]

    def curvature(x):
        return func.jvp(pulled_back, (x, g), (probes(x, 2), tg))[1]

    def assert_fused_right(derived, keys, value, derivative):
        if features.SEVERAL_TERMS not in backend.features:
            return
        results = _run(name, derived._replace(earlier_terms=(0,)))
        if results is not None:
            assert_right(results, keys, derivative)
            assert_right(results, [term_name(key, 0) for key in keys], value)
        elif feature == "plain":
            assert derived.cotangents  # a back end need not fuse gradients

    assert_right(forward, ("out", "lse"), lambda x: reference(*x))
    g, tg = (probes((forward["out"], forward["lse"]), seed) for seed in (1, 3))
    jet = problem.inputs[0], grouped(Inputs, dict(zip(names, probes(x, 2), strict=True)))
    for source in [forward] if draws else [forward, _run("tiled", problem)]:
        saved = Saved(source["out"], source["lse"].contiguous(), rng_state=source.get("rng_state"))
        later = problem._replace(saved=saved)
        pullback = later._replace(cotangents=(Outputs(*g),), needs=frozenset(names))
        moving_pullback = pullback._replace(inputs=jet, cotangents=(Outputs(*g), Outputs(*tg)))
        for derived, keys, derivative in (
            (pullback, names, lambda x: pulled_back(x, g)),
            (later._replace(inputs=jet), ("out", "lse"), tangent),
            (moving_pullback, names, curvature),
        ):
            results = _run(name, derived)
            if results is not None:
                assert_right(results, keys, derivative)
            elif feature == "plain":
                assert derived.kind not in backend.passes
    assert_fused_right(
        problem._replace(inputs=jet), ("out", "lse"), lambda x: reference(*x), tangent
    )
    assert_fused_right(moving_pullback, names, lambda x: pulled_back(x, g), curvature)


def assert_declines_the_unknown(name, device):
    problem, _ = _problem_and_options("plain", device)
    problem = problem.with_inputs(captured={"a_new_input": problem.q})
    assert selection.why_not(name, problem) == "it has no a_new_input"
