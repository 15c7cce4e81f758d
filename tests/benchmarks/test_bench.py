"""`make bench` runs, and its rows measure what they say. Nothing here depends on a time."""

import json
from unittest import mock

import pytest
import torch

from benchmarks import best_peer, engines, host_time, kernels, peers, processor, report, work
from benchmarks.contest import Row, with_peers_in_float32
from benchmarks.rows import causal
from benchmarks.timing import run_row
from flash_attn_func._backends.native_cpu import BACKEND

from ..support.forking import run_forked


def test_it_writes_its_results_in_each_dtype(tmp_path):
    choice = "--device", "cpu", "--parts", "fastest", "--match", "jvp (8, 4, 150, 128)"
    run_forked("-m", "benchmarks", *choice, "--rounds", 1, "--threads", 1, "--output", tmp_path)
    results = json.loads((tmp_path / "results.json").read_text())
    (wide,), (narrow,) = results["fastest, float32"], results["fastest, bfloat16"]
    assert wide["work"] in (tmp_path / "results.md").read_text()
    assert "bfloat16 dot products" in results["setting"]
    assert "lacking" not in wide
    assert ("lacking" in narrow) != processor.multiplies_bfloat16()


def test_a_target_is_not_judged_without_the_instructions_that_it_presumes():
    result = {"work": "jvp", "seconds": 1.0, "peers": {"plain torch": 4.0}, "target": 0.55}
    assert ": met" in report.timing_table([result], with_targets=True)
    table = report.timing_table([result | {"lacking": "dot products"}], with_targets=True)
    assert "unmeasured, as it presumes dot products" in table
    assert ": met" not in table


def _small(device, dtype, **options):
    names = [best_peer.PLAIN, best_peer.FUSED]
    return best_peer.against(names, work.step, (2, 4, 9, 16), device, dtype, **options)


@pytest.mark.parametrize("options", [{"kv_heads": 2}, {"causal": True}, {"padded": True}], ids=str)
def test_peers_agree_with_us(options):
    row = Row("step", None, lambda *where: _small(*where, **options))
    assert set(run_row(row, "cpu", torch.float32, 1)["peers"]) == {"plain torch", "fused SDPA"}


def test_only_the_peers_are_widened():
    contest = with_peers_in_float32(Row("step", None, _small)).build("cpu", torch.bfloat16)
    assert contest.ours()[0].dtype is torch.bfloat16
    assert contest.peers["plain torch, in float32"]()[0].dtype is torch.float32


@pytest.mark.parametrize("queries", [1, 9])
def test_installed_engines_agree_with_plain_torch(queries):
    q, k, v = work.Data((2, 9, 4, 16), "cpu", torch.float32).qkv
    qkv = q[:, :queries].clone(), k, v
    if not (passes := engines.forward_passes(qkv)):
        pytest.skip("no inference engine is installed")
    for run in passes.values():
        torch.testing.assert_close(run()[0], peers.unfused(*qkv))


def _passes_of(function):
    """Each one's kind, and whether it is fused with the pass that it is the tangent of."""
    with mock.patch.object(BACKEND, "run", wraps=BACKEND.run) as run:
        function()
    return [(call.args[0].kind, bool(call.args[0].earlier_terms)) for call in run.call_args_list]


def test_each_rate_is_of_the_passes_that_it_names():
    data = work.Data((1, 32, 2, 16), "cpu", torch.float32)
    ran = {name: _passes_of(build(causal, data)) for name, (_, build) in kernels.PASSES.items()}
    assert ran == {
        **{kind: [(kind, False)] for kind in ("forward", "backward", "tangent", "curvature")},
        "the fused pass of a jvp": [("tangent", True)],
        "both fused passes of an HVP": [("tangent", True), ("curvature", True)],
    }


def test_host_time_takes_the_route_of_real_calls():
    data = work.Data(host_time.SHAPE, "cpu", torch.float32)
    hvp = work.hvp(causal, data)
    real = _passes_of(hvp)
    with host_time.without_kernels():
        assert _passes_of(hvp) == real


def test_the_loop_for_the_peak_builds_and_counts():
    floats, couples = (processor.multiply_add_loop(real) for real in ("float", "bfloat16"))
    assert couples(10, 0.0) == 2 * floats(10, 0.0) == 20 * floats(1, 0.0) > 0
