"""Selective checkpointing keeps the forward pass if it is given `checkpoint_operators()`."""

from collections import Counter
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import flash_attn_func as fa
from flash_attn_func._backends import selection

from ..support.tools import qkv, randn

KEEP = partial(create_selective_checkpoint_contexts, fa.checkpoint_operators())
RERUN = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
TABLE, OFFSETS = randn(4, 6), torch.tensor([0, 2, 6], dtype=torch.int32)


@pytest.fixture
def kernels(monkeypatch):
    """A dispatch mode would count the saved calls too, and would stop the compiler."""
    counts, run = Counter(), selection.run_on_best

    def counted(problem):
        counts[problem.kind] += 1
        return run(problem)

    monkeypatch.setattr(selection, "run_on_best", counted)
    torch.compiler.reset()
    return counts


def block(q, k, v, dropout_p):
    """Its second dropout shows whether a rerun finds the generator as the first run did."""
    out = fa.flash_attn_func(q.sin(), k, v, dropout_p, causal=True)
    return F.dropout(fa.flash_attn_func(out, k, v, dropout_p), dropout_p).sin()


def step(function, tensors):
    torch.manual_seed(0)
    out = function(*tensors)
    return out, torch.autograd.grad(out.square().sum(), tensors)


@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize(("policy", "forwards"), [(KEEP, 2), (RERUN, 4)], ids=["keep", "rerun"])
def test_the_forward_pass_runs_once_if_it_is_kept(policy, forwards, backend, dropout_p, kernels):
    def checkpointed(*tensors):
        return checkpoint(block, *tensors, dropout_p, use_reentrant=False, context_fn=policy)

    if backend is not None:
        checkpointed = torch.compile(checkpointed, backend=backend, fullgraph=True)
        if torch.__version__ < "2.7":  # which applies no policy to an operator that takes a list
            forwards = 2
    tensors = qkv(requires_grad=True)
    found = step(checkpointed, tensors)
    assert kernels == {"forward": forwards, "backward": 2}
    assert_close(found, step(partial(block, dropout_p=dropout_p), tensors))


@pytest.mark.parametrize(
    "attend",
    [
        lambda q, k, v: fa.flash_attn_varlen_func(q[0], k[0], v[0], OFFSETS, OFFSETS, 4, 4),
        lambda q, k, v: fa.flash_attn_func(
            q, k, v, score_mod=lambda s, b, h, i, j: s * TABLE[h, j]
        ),
        fa.replace_sdpa()(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, enable_gqa=True)),
    ],
    ids=["packed", "score_mod", "replace_sdpa"],
)
def test_a_policy_of_ones_own_keeps_any_call(attend, kernels):
    def policy(context, operator, *args, **kwargs):
        is_ours = operator in fa.checkpoint_operators()
        return CheckpointPolicy.MUST_SAVE if is_ours else CheckpointPolicy.PREFER_RECOMPUTE

    def layer(*tensors):
        return attend(*tensors).sin()

    contexts = partial(create_selective_checkpoint_contexts, policy)
    tensors = qkv(requires_grad=True)
    with fa.use_backend("tiled"):
        found = step(partial(checkpoint, layer, use_reentrant=False, context_fn=contexts), tensors)
        assert kernels == {"forward": 1, "backward": 1}
        assert_close(found, step(layer, tensors))
