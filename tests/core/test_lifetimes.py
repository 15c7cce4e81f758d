"""With the garbage collector off, nothing outlives a step."""

import gc
import weakref
from contextlib import contextmanager, nullcontext, suppress
from functools import partial

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy, checkpoint
from torch.utils.checkpoint import create_selective_checkpoint_contexts as selective

import flash_attn_func as fa
from flash_attn_func._backends import selection
from flash_attn_func._core import fusion
from flash_attn_func._core.operators import ANY_PASS, decode

from ..support.tools import randn


class Failure(Exception):
    pass


@contextmanager
def nothing_outlives(monkeypatch):
    """Watches the memory of whatever a kernel is given or returns."""
    watched, run = [], selection.run_on_best

    def watching(problem):
        results = run(problem)
        for tensor in tree_leaves((problem[:1], problem.saved, problem.cotangents, results)):
            if tensor is not None:
                watched.append(weakref.ref(tensor.untyped_storage()))
        return results

    monkeypatch.setattr(selection, "run_on_best", watching)
    gc.disable()
    try:
        yield
        assert watched
        assert sum(reference() is not None for reference in watched) == 0
    finally:
        gc.enable()


def attention(x):
    """Attention comes last, so a checkpoint's rerun stops while it is saving its tensors."""
    return fa.flash_attn_func(2 * x, 3 * x, 4 * x, 0.1, window_size=(3, 0))


def gradient_inside(x):
    """Here the last to save is the backward pass."""
    out = attention(x)
    return torch.autograd.grad(out, x, 5 * x, create_graph=True)[0]


def recompute_everything(*args, **kwargs):
    return CheckpointPolicy.PREFER_RECOMPUTE


def checkpointed(function, reentrant=False, **options):
    return partial(checkpoint, function, use_reentrant=reentrant, **options)


def within(context, function):
    def run(x):
        with context():
            return function(x)

    return run


WRAPPERS = {
    "plain": attention,
    "reentrant": checkpointed(attention, True),
    "non-reentrant": checkpointed(attention),
    "nested": checkpointed(checkpointed(attention)),
    "mixed": checkpointed(checkpointed(attention), True),
    "selective": checkpointed(attention, context_fn=partial(selective, recompute_everything)),
    "gradient in a checkpoint": checkpointed(gradient_inside),
    "jvp in a checkpoint": checkpointed(lambda x: func.jvp(attention, (x,), (5 * x,))[1]),
    "vmap in a checkpoint": checkpointed(
        lambda x: func.vmap(attention, randomness="same")(x[None])
    ),
    "save_on_cpu": within(save_on_cpu, attention),
    "hooks": within(partial(saved_tensors_hooks, torch.Tensor.detach, lambda x: x), attention),
    "use_backend": within(partial(fa.use_backend, "tiled"), checkpointed(attention)),
    "replace_sdpa": within(fa.replace_sdpa, checkpointed(attention, True)),
}


def step(function):
    x = randn(1, 6, 2, 4, requires_grad=True)
    function(x).square().sum().backward()


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("level", [nullcontext, forward_ad.dual_level], ids=["", "forward mode"])
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_step(name, level, monkeypatch):
    if name.startswith("jvp"):
        level = nullcontext  # torch cannot nest the two
    step(WRAPPERS[name])  # what torch imports on first use holds on to its callers
    with nothing_outlives(monkeypatch), level():
        step(WRAPPERS[name])


@pytest.mark.parametrize("backward", [False, True])
def test_a_tangent(backward, monkeypatch):
    def run():
        x = randn(1, 6, 2, 4, requires_grad=True)
        with forward_ad.dual_level():
            _, tangent = forward_ad.unpack_dual(attention(forward_ad.make_dual(x, x.cos())))
            if backward:
                tangent.square().sum().backward()

    run()
    with nothing_outlives(monkeypatch):
        run()


@pytest.mark.parametrize("level", [nullcontext, forward_ad.dual_level], ids=["", "forward mode"])
@pytest.mark.parametrize("saves", range(7))
def test_a_hook_that_fails_while_saving(saves, level, monkeypatch):
    remaining = iter(range(saves))

    def pack(tensor):
        if next(remaining, None) is None:
            raise Failure
        return tensor.detach()

    hooks = saved_tensors_hooks(pack, lambda x: x)
    with nothing_outlives(monkeypatch), level(), suppress(Failure), hooks:
        attention(randn(1, 6, 2, 4, requires_grad=True))


class FailingAt(TorchDispatchMode):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is ANY_PASS and decode(args).kind == self.kind:
            raise Failure
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("kind", "fuses"),
    [("backward", False), ("tangent", False), ("curvature", False), ("curvature", True)],
)
def test_a_pass_that_fails(kind, fuses, monkeypatch):
    if not fuses:
        monkeypatch.setattr(fusion, "coming_tangents", lambda tensors: None)

    def run():
        x = randn(1, 6, 2, 4, requires_grad=True)
        with forward_ad.dual_level(), FailingAt(kind):
            attention(forward_ad.make_dual(x, x.cos())).square().sum().backward()

    with pytest.raises(Failure):
        run()
    with nothing_outlives(monkeypatch), suppress(Failure):
        run()
