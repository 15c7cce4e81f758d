"""The examples run, at small sizes."""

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
