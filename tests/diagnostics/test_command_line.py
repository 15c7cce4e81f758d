"""python -m flash_attn_func."""

import re
import sys
from unittest import mock

import pytest
import torch

import flash_attn_func as fa
from flash_attn_func.__main__ import main
from flash_attn_func._backends import aten_cpu, registry, tiled
from flash_attn_func._backends.term_by_term import run_term_by_term
from flash_attn_func._backends.vendor import aten_efficient, aten_flash
from flash_attn_func._diagnostics import calls, check
from flash_attn_func._problem import features

from ..simulators import VENDORS, activated, simulated_gpu
from ..simulators.replacement_kernels import EARLY_FA4
from ..support.tools import run_python

ON_CPU = ["check", "--device", "cpu"]


@pytest.fixture
def short_calls(monkeypatch):
    monkeypatch.setattr(calls, "_SHORT", 20)
    monkeypatch.setattr(calls, "_LONG", 27)


@pytest.fixture
def one_call(short_calls, monkeypatch):
    monkeypatch.setattr(check, "calls", lambda half: calls.calls(half)[:1])


def test_both_commands_need_only_torch():
    script = """
import runpy, sys
from flash_attn_func._diagnostics import calls
calls._SHORT, calls._LONG = 20, 27
for command in (["info"], ["check", "--device", "cpu"]):
    sys.argv[1:] = command
    try:
        runpy.run_module("flash_attn_func", run_name="__main__")
    except SystemExit as done:
        assert done.code == 0
"""
    absent = "triton", "flash_attn", "numpy", "tqdm", "hypothesis", "transformers"
    printed = run_python("-c", f"import sys; sys.modules.update(dict.fromkeys({absent}))\n{script}")
    assert re.search(rf"flash_attn_func +{re.escape(fa.__version__)}", printed)
    assert re.search(rf"torch +{re.escape(torch.__version__)}", printed)
    assert re.search(r"triton +unusable: triton cannot be imported", printed)
    assert re.search(r"aten_cpu +forward, backward in float16, bfloat16, float32, float64", printed)
    assert all(f"  {name} " in printed for name in registry.NAMES)
    assert re.search(r"aten_cpu +plain +20x27 +bfloat16( +ok \S+){2} +- +-\n", printed)
    for name in ("native_cpu", "tiled", "automatic"):
        rows = re.findall(rf"^{name} .*?(?: +ok \S+){{4}}$", printed, re.MULTILINE)
        assert len(rows) == len(calls.calls(torch.float16))
    assert re.search(r"Passed all \d+ comparisons on cpu", printed)


@pytest.mark.usefixtures("one_call")
@pytest.mark.parametrize(
    ("fault", "cell"),
    [(lambda x: x * 1.2, "MISMATCH"), (lambda x: x * torch.nan, "MISMATCH"), (int, "ERROR")],
)
def test_a_wrong_gradient_fails_the_check(monkeypatch, capsys, fault, cell):
    backend = aten_cpu.BACKEND
    run = backend.run

    def faulty(problem):
        results = run(problem)
        return results | {"k": fault(results["k"])} if problem.kind == "backward" else results

    monkeypatch.setattr(backend, "run", faulty)
    assert main(ON_CPU) == 1
    printed = capsys.readouterr().out
    assert re.search(rf"aten_cpu +plain +20x27 +bfloat16 +ok \S+ +{cell}", printed)
    assert re.search(r"tiled +plain +20x27 +bfloat16( +ok \S+){4}", printed)
    assert "aten_cpu: backward pass of 'plain'" in printed
    assert "FAILED" in printed


@pytest.mark.usefixtures("one_call")
@pytest.mark.parametrize(("wrong", "kind"), [("out.0", "tangent"), ("k.0", "curvature")])
def test_a_wrong_value_beside_a_right_tangent_fails_the_check(monkeypatch, capsys, wrong, kind):
    def faulty(problem):
        """A fused kernel, for which the tiled engine does the work."""
        results = run_term_by_term(problem, run)
        return results | {wrong: results[wrong] * 1.2} if wrong in results else results

    backend, run = tiled.BACKEND, tiled.BACKEND.run
    monkeypatch.setattr(backend, "run", faulty)
    monkeypatch.setattr(backend, "features", backend.features | {features.SEVERAL_TERMS})
    assert main([*ON_CPU, "--backend=tiled"]) == 1
    assert f"tiled: {kind} pass of 'plain'" in capsys.readouterr().out


@pytest.mark.usefixtures("short_calls")
def test_vendor_kernels_pass_with_their_own_dropout(capsys):
    with simulated_gpu(*VENDORS):
        assert main(ON_CPU + [f"--backend={name}" for name in VENDORS]) == 0
    assert re.search(
        r"flash_attn_2 +dropout +27x20 +bfloat16( +ok \S+){2}", capsys.readouterr().out
    )


@pytest.mark.usefixtures("short_calls")
def test_it_finds_a_backward_window_on_the_wrong_diagonal(monkeypatch, capsys):
    declines = aten_efficient.BACKEND.declines

    def trusting(problem):
        reason = declines(problem)
        return None if reason and "misplaces" in reason else reason

    monkeypatch.setattr(aten_efficient.BACKEND, "declines", trusting)
    with simulated_gpu("aten_efficient"):
        assert main([*ON_CPU, "--backend=aten_efficient"]) == 1
    printed = capsys.readouterr().out
    assert re.search(r"causal window +20x27 +bfloat16 +ok \S+ +MISMATCH", printed)
    assert "FAILED: 1 problems" in printed


@pytest.mark.usefixtures("short_calls")
def test_it_finds_a_kernel_that_takes_minus_one_for_an_edge(monkeypatch, capsys):
    def unconverted(launch):
        sides = {"window_size_left": launch.window_left, "window_size_right": launch.window_right}
        return {"scale": launch.scale, **sides}

    command = [*ON_CPU, "--backend=aten_flash"]
    with simulated_gpu("aten_flash"), activated(EARLY_FA4), monkeypatch.context() as patch:
        assert main(command) == 0
        patch.setattr(aten_flash, "_keywords", unconverted)
        patch.setattr(aten_flash, "FA4_HAS_WINDOWS", True)
        assert main(command) == 1
    printed = capsys.readouterr().out
    assert re.search(r"plain +20x27 +bfloat16 +ok \S+ +ERROR", printed)
    assert re.search(r"left window +20x27 +bfloat16 +MISMATCH", printed)


@pytest.mark.usefixtures("one_call")
def test_a_back_end_without_bfloat16_is_checked_in_float16(monkeypatch, capsys):
    def declines(problem):
        return "it has no bfloat16" if problem.q.dtype is torch.bfloat16 else None

    monkeypatch.setattr(aten_cpu.BACKEND, "declines", declines)
    assert main([*ON_CPU, "--backend=aten_cpu"]) == 0
    assert re.search(r"aten_cpu +plain +20x27 +float16 +ok", capsys.readouterr().out)


def test_asking_for_an_unusable_back_end_fails(capsys):
    assert main([*ON_CPU, "--backend", "aten_flash"]) == 1
    assert "aten_flash serves no call on cpu" in capsys.readouterr().out


@pytest.mark.usefixtures("one_call")
@pytest.mark.parametrize("terminal", [True, False])
def test_the_progress_bar_is_for_terminals(capsys, terminal):
    with mock.patch.object(sys.stderr, "isatty", return_value=terminal):
        assert main([*ON_CPU, "--backend", "tiled"]) == 0
    bar = f"[{'#' * 12}{'.' * 12}] 2/4 tiled: tangent pass of 'plain'"
    assert (bar in capsys.readouterr().err) == terminal


@pytest.mark.parametrize("device", ["cuda:99", "nonsense", "meta"])
def test_a_bad_device_is_named(capsys, device):
    with pytest.raises(SystemExit, match="2"):
        main(["check", "--device", device])
    assert f"cannot use '{device}'" in capsys.readouterr().err
