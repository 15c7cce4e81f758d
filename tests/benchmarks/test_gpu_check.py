"""`make gpu-check` yields all its evidence, whatever fails on the way."""

import json
import os
import re
import time
from unittest import mock

import pytest
import torch

from benchmarks import gpu_targets
from benchmarks.gpu_check import cases, stages
from benchmarks.gpu_check.workers import Job, Workers

from ..support.forking import ROOT, forked_python

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="the rehearsal forks its workers")

TWO_TESTS = """
import pytest

@pytest.mark.gpu
@pytest.mark.parametrize("value", [True, False])
def test_value(value):
    assert value
"""


def rehearse(folder, *options):
    """The results and the report of a run that fails."""
    command = "-m", "tests.benchmarks.gpu_check_rehearsal", f"--output={folder}", *options
    with mock.patch.dict(os.environ, QUICK_REHEARSAL="1"):
        done = forked_python(*command, cwd=ROOT)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
    lines = (folder / "results.jsonl").read_text().splitlines()
    return list(map(json.loads, lines)), (folder / "report.md").read_text()


def test_each_planted_failure_costs_one_result(tmp_path):
    (tmp_path / "test_two.py").write_text(TWO_TESTS)
    results, report = rehearse(
        tmp_path / "evidence",
        "--workers=1",
        f"--pytest={tmp_path / 'test_two.py'}",
        *(f"--backend={name}" for name in ("aten_flash", "aten_efficient", "automatic")),
        *(f"--match={part}" for part in ("window", "lse", "MQA", "causal, 32 tokens, dim 64")),
    )
    values = [result for result in results if result["stage"] == "values"]
    assert len(values) == 3 * (4 * 4 + 1)
    problems = {
        (result["backend"], result["case"], result["pass"]): result["status"]
        for result in values
        if result["status"] not in ("ok", "declined")
    }
    assert problems == {
        ("aten_flash", "causal, more queries, MQA", "backward"): "ERROR",
        ("aten_flash", "left window", "backward"): "HANG",
        ("aten_flash", "lse", "backward"): "CRASH",
        ("aten_efficient", "causal window, more keys", "backward"): "MISMATCH",
    }
    order = list(dict.fromkeys(result["stage"] for result in results))
    assert order == ["device", "machine", "values", "timings", "tests"]
    timings = [result["timing"] for result in results if result["stage"] == "timings"]
    assert [(timing["target"], next(iter(timing["peers"]))) for timing in timings] == [
        (1.03, "default SDPA, step"),
        (2.0, "FlashAttention-2 in torch, forward"),
        (3.5, "FlashAttention-2 in torch, step"),
    ]
    assert re.search(r"aten_flash +lse +ok \S+ +CRASH +- +-", report)
    assert re.search(r"automatic +lse( +ok \S+ \w+){4}", report)
    for evidence in (
        "illegal memory access",
        "failed its probe",
        "1 passed and 1 failed",
        "FAILED:",
    ):
        assert evidence in report


def test_a_missing_device_ends_the_run(tmp_path, capsys):
    assert stages.main([f"--output={tmp_path}", "--device=nonsense"], "fork") == 1
    assert "Cannot use the device 'nonsense'" in capsys.readouterr().out
    assert len((tmp_path / "results.jsonl").read_text().splitlines()) == 1


def test_jobs_past_the_deadline_are_listed(tmp_path):
    jobs = [Job({"case": name}, time.sleep, (3600,)) for name in "abc"]
    workers = Workers(torch.multiprocessing.get_context("fork"), tmp_path / "log", 3600)
    results = list(workers.run(jobs, 2, deadline=time.monotonic() + 0.2))
    assert [(result["case"], result["status"]) for result in results] == [
        (name, "NOT RUN") for name in "abc"
    ]


def test_the_cases_are_large():
    for name, call in cases.calls().items():
        assert call.dtype is (torch.float32 if "32" in name else torch.bfloat16)
        assert call.allows_tf32 == ("TF32" in name)
        assert call.variables["q"].shape[-3] >= 1000
    assert all("4096 tokens" in row.name for row in gpu_targets.rows(more_peers=False))
    cases.calls.cache_clear()
