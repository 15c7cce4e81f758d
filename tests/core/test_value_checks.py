"""Checks of tensor values on devices other than the CPU."""

from unittest import mock

import pytest
import torch

from flash_attn_func._core import value_checks
from flash_attn_func._problem import Inputs, Layout, Options, Problem
from flash_attn_func._tracing.indices import _checked_indices_kernel


class OnMps(torch.Tensor):
    is_cpu = False
    device = torch.device("mps")


class OnCuda(torch.Tensor):
    is_cpu, is_cuda = False, True
    device = torch.device("cuda")


@pytest.fixture
def device_assert(monkeypatch):
    stand_in = mock.Mock(return_value=None)
    monkeypatch.setattr(value_checks, "assert_on_device", stand_in)
    monkeypatch.setattr(value_checks, "_last_checked", {})
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    return stand_in


def packed(device, *offsets):
    x, offsets = torch.empty(1, 8, 1, 4), torch.tensor([offsets]).int().as_subclass(device)
    return Problem(
        (Inputs(x, x, x),), Layout(cu_seqlens_q=offsets, cu_seqlens_k=offsets), Options(5, 5)
    )


def test_a_device_without_an_assert_is_checked_on_the_host(device_assert):
    device_assert.side_effect = NotImplementedError("aten::_assert_async.msg")
    value_checks.check_sequence_offsets(packed(OnMps, 0, 3, 8))
    bad = packed(OnMps, 0, 4, 9)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"cu_seqlens_q must .* got \[0, 4, 9\]"):
            value_checks.check_sequence_offsets(bad)
    indices = torch.tensor([1, 3]).as_subclass(OnMps)
    assert _checked_indices_kernel(indices, 4, "rows").tolist() == [1, 3]
    with pytest.raises(ValueError, match="rows must be at least 0 and below 3, got 3"):
        _checked_indices_kernel(indices, 3, "rows")


@pytest.mark.parametrize(("device", "asserts"), [(OnCuda, 2), (OnMps, 4)])
def test_a_check_is_skipped_only_where_its_failure_would_have_been_final(
    device_assert, device, asserts
):
    problem = packed(device, 0, 4, 9)
    for _ in range(2):
        value_checks.check_sequence_offsets(problem)  # reading the offsets would raise
    assert device_assert.call_count == asserts


def test_a_check_that_raised_is_repeated(device_assert):
    problem = packed(OnCuda, 0, 2, 8)
    device_assert.side_effect = [None, RuntimeError("max_seqlen_q")] * 2
    for _ in range(2):
        with pytest.raises(RuntimeError, match="max_seqlen_q"):
            value_checks.check_sequence_offsets(problem)


def test_a_cuda_graph_holds_a_check_of_its_own(device_assert, monkeypatch):
    problem, counts = packed(OnCuda, 0, 3, 8), []
    for capturing in (False, True, True, False):
        monkeypatch.setattr(
            torch.cuda, "is_current_stream_capturing", mock.Mock(return_value=capturing)
        )
        value_checks.check_sequence_offsets(problem)
        counts.append(device_assert.call_count)
    assert counts == [2, 4, 4, 6]
