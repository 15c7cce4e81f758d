"""What use_backend and replace_sdpa have in common."""

import asyncio
import contextlib
import linecache
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial, wraps
from itertools import count
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import _CheckpointFrame, checkpoint

import flash_attn_func as fa
from flash_attn_func import _settings

from ..support.tools import Calls, qkv, randn


def is_forced():
    return fa.explain(*qkv()).backend == "tiled"


def is_replaced():
    with Calls() as calls:
        F.scaled_dot_product_attention(*qkv(kv_heads=4))
    return bool(calls.counts)


each_block = pytest.mark.parametrize(
    ("block", "applies"),
    [(partial(fa.use_backend, "tiled"), is_forced), (fa.replace_sdpa, is_replaced)],
    ids=["use_backend", "replace_sdpa"],
)


def torch_attributes():
    owners = BackwardCFunction, _CheckpointFrame, nn.MultiheadAttention, torch.backends.mha
    owners += torch.Tensor, saved_tensors_hooks, torch.autograd.Variable
    return [dict(vars(owner)) for owner in owners]


@pytest.fixture(autouse=True)
def _leaves_torch_as_it_was():
    before = torch_attributes()
    yield
    assert torch_attributes() == before
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def recording(applies, seen):
    def layer(x):
        seen.append(applies())
        return x.sin().sin()

    return layer


@each_block
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("made_inside", [False, True])
@pytest.mark.parametrize("backward", ["after", "in a block", "in another thread", "by the engine"])
def test_a_rerun_has_the_settings_of_its_first_run(
    block, applies, reentrant, made_inside, backward
):
    seen = []
    with block() if made_inside else nullcontext():
        out = checkpoint(
            recording(applies, seen), randn(2, requires_grad=True), use_reentrant=reentrant
        )
    if backward == "in another thread":
        in_another_thread(out.sum().backward)
    elif backward == "by the engine":  # as pipeline schedules start it
        with block():
            torch.autograd.Variable._execution_engine.run_backward(
                (out,), (torch.ones_like(out),), False, False, (), True, True
            )
    else:
        with block() if backward == "in a block" else nullcontext():
            out.sum().backward()
            assert applies() is (backward == "in a block")
    assert seen == [made_inside] * 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_nested_blocks_reach_a_rerun_together(reentrant):
    seen = []
    layer = recording(lambda: (is_forced(), is_replaced()), seen)
    with fa.use_backend("tiled"), fa.replace_sdpa():
        out = checkpoint(layer, randn(2, requires_grad=True), use_reentrant=reentrant)
        with fa.use_backend(None):
            out = checkpoint(layer, out, use_reentrant=reentrant)
    out.sum().backward()
    assert seen == [(True, True), (False, True), (False, True), (True, True)]


@each_block
@pytest.mark.parametrize("made_inside", [False, True])
def test_hooks_have_the_settings_of_their_registration(block, applies, made_inside):
    seen = []

    def hook(tensor):
        seen.append(applies())
        return tensor

    hooks, module = saved_tensors_hooks(torch.Tensor.detach, hook), nn.Tanh()
    module.register_full_backward_hook(lambda *_: seen.append(applies()))
    with block() if made_inside else nullcontext(), hooks:
        out = module(randn(2, requires_grad=True))
        out.register_hook(hook)
    with nullcontext() if made_inside else block():
        out.sum().backward()
    assert seen == [made_inside] * 3
    assert hooks.unpack_hook is hook


@pytest.mark.parametrize("decorated", [False, True])
def test_a_generator_that_yields_inside_a_block_of_its_own(decorated):
    def steps():
        with fa.use_backend("tiled"):
            yield is_forced(), is_replaced()
            yield is_forced(), is_replaced()

    if decorated:
        generator = fa.use_backend(None)(fa.replace_sdpa()(steps))()
        assert next(generator) == (True, True)
        assert not is_forced()
    else:
        generator = steps()
        with fa.replace_sdpa():
            assert next(generator) == (True, True)
    assert not is_replaced()
    with fa.replace_sdpa():
        assert is_replaced()
    assert list(generator) == [(True, decorated)]
    assert not is_forced()


@each_block
def test_decorating_a_generator(block, applies):
    finished = []

    @block()
    def steps():
        try:
            received = yield applies()
            try:
                yield received, applies()
            except KeyError:
                yield "caught", applies()
            return applies()
        finally:
            finished.append(applies())

    generator = steps()
    assert next(generator)
    assert not applies()
    assert generator.send("sent") == ("sent", True)
    assert generator.throw(KeyError()) == ("caught", True)
    with pytest.raises(StopIteration, match="True"):
        next(generator)
    abandoned = steps()
    next(abandoned)
    abandoned.close()
    assert finished == [True, True]
    assert not applies()


@each_block
def test_decorating_a_coroutine_and_an_async_generator(block, applies):
    async def observe():
        before = applies()
        await asyncio.sleep(0)
        return before, applies()

    @block()
    async def stream():
        yield await observe()
        yield await observe()

    async def main():
        together = await asyncio.gather(block()(observe)(), observe())
        return together, [(*inside, applies()) async for inside in stream()]

    together, streamed = asyncio.run(main())
    assert together == [(True, True), (False, False)]
    assert streamed == [(True, True, False)] * 2


@each_block
def test_tasks_may_leave_their_blocks_in_any_order(block, applies):
    def task():
        with block():
            yield applies()
            yield applies()

    first, second = task(), task()
    assert [next(first), next(second), *first, *second] == [True] * 4
    assert not applies()


@each_block
def test_one_block_can_be_entered_again(block, applies):
    once = block()
    with once:
        with once:
            assert applies()
        assert applies()
    assert not applies()


class InterruptAt:
    """Raises KeyboardInterrupt at the nth line that the settings' own code runs, or these files."""

    def __init__(self, line, *files):
        self.remaining, self.folder = line, (str(Path(_settings.__file__).parent), *files)

    def __call__(self, frame, event, argument):
        if not frame.f_code.co_filename.startswith(self.folder):
            return None
        # No signal is handled between the end of a `with` block's body and its release of a lock.
        if event in ("line", "call") and not self.is_leaving_a_lock(frame):
            self.remaining -= 1
            if self.remaining == 0:
                raise KeyboardInterrupt
        return self

    @staticmethod
    def is_leaving_a_lock(frame):
        return (
            linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
            == "with self._lock:"
        )


@each_block
@pytest.mark.parametrize("reentrant", [False, True])
def test_an_interrupt_anywhere_in_a_backward_pass(block, applies, reentrant):
    before = torch_attributes()
    for line in count(1):
        with block():
            out = checkpoint(torch.sin, randn(2, requires_grad=True), use_reentrant=reentrant)
        tracer = sys.gettrace()
        sys.settrace(InterruptAt(line))
        try:
            out.sum().backward()
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(tracer)
        assert torch_attributes() == before
        assert not applies()
    assert line > 20


@each_block
@pytest.mark.parametrize("decorated", [False, True])
def test_an_interrupt_anywhere_in_a_block(block, applies, decorated):
    before, x = torch_attributes(), torch.ones(2)

    def run():
        with block():
            F.relu(x)

    run = block()(partial(F.relu, x)) if decorated else run
    for line in count(1):
        tracer = sys.gettrace()
        sys.settrace(InterruptAt(line, contextlib.__file__))
        try:
            run()
            break
        except KeyboardInterrupt:
            assert not torch.overrides.has_torch_function((x,))  # while the traceback lives
        finally:
            sys.settrace(tracer)
        assert not torch.overrides.has_torch_function((x,))
        assert torch_attributes() == before
        assert not applies()
    assert line > 20


def test_blocks_that_end_out_of_order_leave_each_others_modes():
    def steps():
        with fa.exact_derivatives():
            yield

    generator = steps()
    next(generator)
    with fa.replace_sdpa():
        generator.close()
        assert is_replaced()


@each_block
def test_another_librarys_patch_outlives_the_block(block, applies):
    original, seen = torch.Tensor.register_hook, []
    try:
        with block():
            beneath = torch.Tensor.register_hook
            torch.Tensor.register_hook = patch = wraps(beneath)(lambda *args: beneath(*args))
        for context in (nullcontext, block):
            with context():
                out = randn(2, requires_grad=True).sum()
                out.register_hook(lambda _: seen.append(applies()))
            out.backward()
            assert torch.Tensor.register_hook is patch
    finally:
        torch.Tensor.register_hook = original
    assert seen == [False, True]


@each_block
def test_a_patch_that_is_undone_in_the_block_stays_undone(block, applies, monkeypatch):
    original = torch.Tensor.register_hook
    monkeypatch.setattr(torch.Tensor, "register_hook", lambda *args: original(*args))
    with block():
        monkeypatch.undo()
    assert torch.Tensor.register_hook is original


def test_a_block_that_changes_nothing_wraps_nothing():
    before = torch_attributes()
    with fa.use_backend(None):
        assert torch_attributes() == before


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_forgets_the_blocks_of_other_threads():
    before, entered, forked = torch_attributes(), threading.Event(), threading.Event()

    @fa.use_backend("tiled")
    def stay():
        entered.set()
        forked.wait(60)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(stay)
        assert entered.wait(60)
        if (child := os.fork()) == 0:
            os._exit(torch_attributes() != before)
        forked.set()
    assert os.waitpid(child, 0)[1] == 0
