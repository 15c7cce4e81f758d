"""With a fault planted in a simulated kernel, the user gets the right answer and one warning."""

import re
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import flash_attn_func as fa
from flash_attn_func.__main__ import main
from flash_attn_func._backends import selection
from flash_attn_func._backends.probe import verdicts
from flash_attn_func._backends.protocol import Declined
from flash_attn_func._backends.vendor import aten_flash

from ...simulators import activated, flash_kernels, simulated_gpu
from ...simulators.replacement_kernels import EARLY_FA4
from ...support.cases import offsets_of
from ...support.probing import halves, only_warning, planted, trusting
from ...support.tools import qkv
from ...support.vendors import assert_matches_reference, dense_call, packed_call, with_gradients


def wrong_dk():
    return planted(flash_kernels, "bwd", lambda dq, dk, dv, delta: (dq, dk.mul_(1.1), dv, delta))


def test_a_backward_window_on_the_wrong_diagonal(caught, monkeypatch):
    tensors, options = qkv(16, 64, dtype=torch.float32), {"causal": True, "window_size": (7, 0)}
    with simulated_gpu("aten_efficient"), trusting("aten_efficient", "misplaces"):
        for _ in range(2):
            assert_matches_reference(dense_call(**options), tensors)
        assert re.search(
            r"'aten_efficient'.* backward pass in torch.float32 .* for 139 queries and 203 keys, "
            r"dk\[.*\] is \S+ where the tiled engine has",
            only_warning(caught),
        )
        passes = fa.explain(*tensors, **options).passes
        assert passes["forward"].backend == "aten_efficient"
        assert passes["backward"].backend == "tiled"
        assert passes["backward"].declined["aten_efficient"] in only_warning(caught)
        assert fa.explain(*tensors, causal=True).passes["backward"].backend == "aten_efficient"

        monkeypatch.setenv("FLASH_ATTN_FUNC_PROBE", "0")
        with pytest.raises(AssertionError, match="exceeds"):
            assert_matches_reference(dense_call(**options), tensors)


def test_a_proof_for_equal_lengths_does_not_cover_unequal_ones(caught):
    call = dense_call(causal=True, window_size=(7, 0))
    with simulated_gpu("aten_efficient"), trusting("aten_efficient", "misplaces"):
        assert_matches_reference(call, qkv(64, dtype=torch.float32))
        assert not caught
        assert_matches_reference(call, qkv(16, 64, dtype=torch.float32))
    assert "failed its probe" in only_warning(caught)


@pytest.mark.parametrize(
    ("options", "symptom"),
    [({}, "backward pass .* raised RuntimeError"), ({"window_size": (5, -1)}, r"forward .* out\[")],
)
def test_a_kernel_that_takes_minus_one_for_an_edge(caught, options, symptom):
    """It is activated after torch's own kernel has passed, and torch's is trusted again later."""

    def minus_one(kernel):
        def given_edges(*args, **keywords):
            sides = ("window_size_left", "window_size_right")
            edges = {side: -1 for side in sides if keywords.get(side) is None}
            return kernel(*args, **keywords | edges)

        return given_edges

    faulty = mock.Mock(forward=minus_one(EARLY_FA4.forward), backward=minus_one(EARLY_FA4.backward))
    faulty.name = "FA4"
    tensors = halves(24)
    with simulated_gpu("aten_flash") as launches:
        assert_matches_reference(dense_call(**options), tensors)
        with activated(faulty):
            assert_matches_reference(dense_call(**options), tensors)
        launches.clear()
        assert_matches_reference(dense_call(**options), tensors)
        assert set(launches) == {"fwd", "bwd"}
    assert re.search(symptom, only_warning(caught))


@pytest.mark.parametrize(
    ("fault", "symptom"),
    [
        (lambda out, lse, *rest: (out, lse + 0.1, *rest), r"lse\["),
        (lambda out, *rest: (out.index_fill(1, torch.tensor(-1), torch.nan), *rest), "is nan"),
        (lambda out, *rest: (out[:, :, [0, 2, 1, 3]], *rest), r"out\["),
    ],
    ids=["shifted lse", "last row unwritten", "heads exchanged"],
)
def test_the_next_back_end_takes_over_the_forward_pass(caught, fault, symptom):
    with (
        planted(flash_kernels, "fwd", fault),
        simulated_gpu("aten_flash", "aten_efficient") as launches,
    ):
        assert_matches_reference(dense_call(causal=True), halves(24))
    assert re.search(symptom, only_warning(caught))
    assert launches.count("fwd") == 1
    assert launches[-3:] == ["efficient_fwd", "bwd", "bwd"]


def test_a_fault_at_one_head_dim(caught):
    def fault(out, *rest):
        return (-out if out.shape[-1] == 32 else out, *rest)

    with planted(flash_kernels, "fwd", fault), simulated_gpu("aten_flash"):
        for dim, backend in ((16, "aten_flash"), (32, "tiled"), (24, "aten_flash")):
            tensors = qkv(9, dim=dim, dtype=torch.float16)
            assert_matches_reference(dense_call(), tensors)
            assert fa.explain(*tensors).backend == backend
    assert "head dim 32" in only_warning(caught)


def test_a_fault_in_empty_sequences_that_the_first_call_lacks(caught):
    def fault(out, lse, *rest):
        return out.masked_fill(lse.isinf().T[..., None], torch.nan), lse, *rest

    tensors, cu_q = halves(8, batch=None), offsets_of([3, 5])
    with planted(flash_kernels, "varlen_fwd", fault), simulated_gpu("aten_flash"):
        for lengths in ([4, 4], [0, 8]):
            assert_matches_reference(packed_call(cu_q, offsets_of(lengths), 5, 8), tensors)
    assert "packed input" in only_warning(caught)


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacrev])
def test_a_fault_first_met_under_a_transform(caught, transform):
    q, k, v = halves(3, batch=1)

    def derivative(module, k):
        return transform(lambda k: module.flash_attn_func(q.to(k), k, v.to(k))[0, 0, 0].sum())(k)

    with wrong_dk(), simulated_gpu("aten_flash"):
        found = derivative(fa, k)
    assert_close(found.double(), derivative(fa.reference, k.double()), atol=0.01, rtol=0.02)
    assert "dk[" in only_warning(caught)


def test_a_forced_back_end_raises(caught):
    tensors = halves(24, requires_grad=True)
    with wrong_dk(), simulated_gpu("aten_flash"), fa.use_backend("aten_flash"):
        out = fa.flash_attn_func(*tensors)
        with pytest.raises(RuntimeError, match="'aten_flash' declines, as it failed its probe"):
            out.sum().backward()
    assert "FLASH_ATTN_FUNC_PROBE=0" in only_warning(caught)


def another_mask_in_backward():
    kernel = flash_kernels.bwd
    return mock.patch.object(flash_kernels, "bwd", lambda *args: kernel(*args[:-1], args[-1] + 1))


def nothing_dropped():
    def kept(self, numbers, *sizes):
        return torch.ones(len(numbers), *sizes, dtype=torch.bool)

    return mock.patch.object(flash_kernels.Params, "kept", kept)


@pytest.mark.skipif(aten_flash.aten.OLD_FLASH, reason="its dropout is never used on torch 2.6")
@pytest.mark.parametrize(
    ("fault", "symptom", "wrapper"),
    [
        (nothing_dropped, "keeps 1.00", "eager"),
        (another_mask_in_backward, r"d[qkv]\[", "checkpoint"),
        (another_mask_in_backward, r"d[qkv]\[", "compiled"),
    ],
)
def test_faulty_dropout_is_found_before_the_kernel_draws_a_mask(caught, fault, symptom, wrapper):
    def attend(*tensors):
        return fa.flash_attn_func(*tensors, 0.5, causal=True)

    def step(function):
        def seeded(*tensors):
            torch.manual_seed(1)
            return function(*tensors)

        return with_gradients(seeded, tensors)

    tensors = halves(24)
    wrapped = {
        "eager": attend,
        "checkpoint": lambda *tensors: checkpoint(attend, *tensors, use_reentrant=False),
        "compiled": torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True),
    }
    torch.compiler.reset()
    with fault(), simulated_gpu("aten_flash"):
        found = step(wrapped[wrapper])
        assert "failed its probe" in fa.explain(*tensors, dropout_p=0.5).declined["aten_flash"]
    with fa.use_backend("tiled"):
        assert_close(found, step(attend), atol=0, rtol=0)
    assert re.search(f"forward and backward pass .* {symptom}", only_warning(caught))


def test_a_full_memory_is_no_verdict(caught):
    def fault(*results):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with simulated_gpu("aten_flash") as launches:
        with planted(flash_kernels, "fwd", fault), pytest.raises(torch.OutOfMemoryError):
            fa.flash_attn_func(*halves(8))
        fa.flash_attn_func(*halves(8))
    assert (launches, caught) == (["fwd"] * 3, [])


def test_a_kernel_that_declines_its_probe_is_not_trusted(caught):
    backend, tensors = selection.load("aten_flash"), halves(8)
    refusal = mock.Mock(side_effect=Declined("it does not fit"))
    with simulated_gpu("aten_flash"), mock.patch.object(backend, "run", refusal):
        assert_matches_reference(dense_call(), tensors)
        assert "cannot be probed" in fa.explain(*tensors).declined["aten_flash"]
    assert refusal.call_count == 2
    assert re.search("slower tiled engine: .* it does not fit", only_warning(caught))
    assert not verdicts.failures


def test_info_runs_the_probe(caught, capsys):
    with wrong_dk(), simulated_gpu("aten_flash", "aten_efficient"):
        assert main(["info"]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"aten_flash .*\n +it failed its probe of a backward pass .* dk\[", printed)
    assert re.search(r"aten_efficient .*\n +it passed the probe", printed)
