"""The examples and the benchmark run, at small sizes."""

import json
import re

import pytest

from ..support.forking import run_forked
from ..support.tools import ROOT


def run_example(name, *arguments, cwd):
    return run_forked(ROOT / "examples" / f"{name}.py", *arguments, cwd=cwd)


def test_demo(tmp_path):
    (tmp_path / "text").write_text("Déjà vu, all over again.\r\n" * 20, encoding="utf-8")
    printed = run_example("demo", "--text", "text", "--steps", 3, cwd=tmp_path)
    assert float(re.search(r"float64 reference: (\S+)", printed)[1]) < 1e-4
    assert "back end: " in printed
    assert "Python loop" in printed


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("meanflow", ()), ("hessian_spectrum", ("--length", 64, "--iterations", 3))],
)
def test_an_example_saves_its_plot(name, arguments, tmp_path):
    printed = run_example(name, "--steps", 2, *arguments, cwd=tmp_path)
    assert "nan" not in printed
    assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")


def test_the_benchmark_writes_its_results(tmp_path):
    choice = "--device", "cpu", "--parts", "targets", "--match", "overhead", "--threads", 1
    run_forked("-m", "benchmarks", *choice, "--output", tmp_path, cwd=tmp_path)
    (row,) = json.loads((tmp_path / "results.json").read_text())["targets"]
    assert row["work"] in (tmp_path / "results.md").read_text()
