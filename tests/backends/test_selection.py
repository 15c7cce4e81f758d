"""use_backend and explain."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import func

import flash_attn_func as fa
from flash_attn_func._backends import registry, selection
from flash_attn_func._backends.triton import target

from ..support.tools import Calls, qkv, randn


@pytest.fixture
def ran(monkeypatch):
    """The (pass, back end) of each kernel run."""
    log = []

    def logged(name, run, problem):
        log.append((problem.kind, name))
        return run(problem)

    for name in registry.AUTOMATIC["cpu"]:
        backend = selection.load(name)
        monkeypatch.setattr(backend, "run", partial(logged, name, backend.run))
    return log


def test_a_forced_choice_outlives_its_block(ran):
    with fa.use_backend("tiled"):
        out = fa.flash_attn_func(*qkv(requires_grad=True))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(out.sum().backward).result()
    assert ran == [("forward", "tiled"), ("backward", "tiled")]


def test_blocks_nest_restore_and_stay_in_their_thread():
    def chosen():
        return fa.explain(*qkv()).backend

    with fa.use_backend("tiled"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(chosen).result() == "native_cpu"
        with fa.use_backend(None):
            assert chosen() == "native_cpu"
        with pytest.raises(KeyError), fa.use_backend("aten_cpu"):
            raise KeyError
        assert chosen() == "tiled"
    assert chosen() == "native_cpu"


def test_as_a_decorator_that_recurses():
    @fa.use_backend("tiled")
    def chosen(depth):
        return (chosen(depth - 1) if depth else []) + [fa.explain(*qkv()).backend]

    assert chosen(2) == ["tiled"] * 3
    assert fa.explain(*qkv()).backend == "native_cpu"


def test_a_forced_back_end_raises_with_its_reason():
    with fa.use_backend("aten_cpu"), pytest.raises(RuntimeError, match=r"'aten_cpu'.*no softcap"):
        fa.flash_attn_func(*qkv(), softcap=1.0)


def test_passes_without_a_kernel_are_chosen_automatically(ran):
    tensors = qkv()
    with fa.use_backend("aten_cpu"):
        func.jvp(fa.flash_attn_func, tensors, tensors)
    assert ran == [("forward", "aten_cpu"), ("tangent", "native_cpu")]


def test_an_unknown_name():
    with pytest.raises(ValueError, match=r"tiled.*got 'flash'"), fa.use_backend("flash"):
        pass


@pytest.mark.parametrize(
    "options",
    [{}, {"softcap": 1.0}, {"dropout_p": 0.1}, {"alibi_slopes": randn(4, requires_grad=True)}],
)
@pytest.mark.usefixtures("on_each_cpu_path")
def test_explain_predicts_what_runs(options, ran):
    tensors = qkv(requires_grad=True)
    state = torch.get_rng_state()
    with Calls() as calls:
        explanation = fa.explain(*tensors, **options)
    assert not calls.counts
    assert torch.equal(torch.get_rng_state(), state)

    out = fa.flash_attn_func(*tensors, **options)
    leaves = [*tensors, *(t for t in options.values() if isinstance(t, torch.Tensor))]
    gradients = torch.autograd.grad(out.square().sum(), leaves, create_graph=True)
    gradients[0].sum().backward()
    assert dict(ran) == {kind: choice.backend for kind, choice in explanation.passes.items()}


def test_explain_gives_every_other_back_ends_reason():
    lengths = {"cu_seqlens_q": [0, 6], "cu_seqlens_k": [0, 6], "max_seqlen_q": 6, "max_seqlen_k": 6}
    explanation = fa.explain(*qkv(batch=None), softcap=1.0, **lengths)
    assert explanation.backend == "native_cpu"
    assert set(explanation.declined) == set(registry.NAMES) - {"native_cpu"}
    assert "forward: native_cpu" in str(explanation)
    assert "not aten_cpu: it has no softcap" in str(explanation)
    with fa.use_backend("aten_cpu"):
        assert fa.explain(*qkv(), softcap=1.0).backend is None


def test_a_call_forced_to_a_triton_that_is_too_old_runs_on_the_tiled_engine(monkeypatch):
    monkeypatch.setattr(target, "is_too_old", lambda: True)
    monkeypatch.setattr(target, "why_no_triton", lambda: "it needs Triton 3.3 or later, got 3.2")
    tensors = qkv()
    with fa.use_backend("triton"):
        explanation, out = fa.explain(*tensors), fa.flash_attn_func(*tensors)
    assert (explanation.backend, explanation.declined["triton"][-3:]) == ("tiled", "3.2")
    torch.testing.assert_close(out, fa.reference.flash_attn_func(*tensors))
