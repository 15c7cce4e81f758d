"""A wheel and a git URL each give a package that runs the README's example, away from here."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import flash_attn_func as fa

from ..support.tools import ROOT

_WATCHED = """
import importlib.metadata, json, sys
import flash_attn_func
from flash_attn_func._backends import registry, selection

served = set()
for name in registry.AUTOMATIC["cpu"]:
    def watched(problem, name=name, run=selection.load(name).run):
        served.add((name, problem.kind))
        return run(problem)
    selection.load(name).run = watched

exec(sys.argv[1], {})
version = importlib.metadata.version("flash-attn-func")
print(json.dumps([flash_attn_func.__file__, version, sorted(served)]))
"""


def _run(*command, cwd, **settings):
    environment = os.environ | {"PYTHONPATH": "", "OMP_NUM_THREADS": "1"} | settings
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """A copy of what a commit of the working tree would hold, so that builds leave nothing here."""
    listed = _run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tmp_path / "source" / name)
    return tmp_path / "source"


def wheel(source):
    """Built from the sdist, which lacks any file that setup.py does not declare."""
    build = "from setuptools import build_meta; build_meta.build_sdist('dist')"
    _run(sys.executable, "-c", build, cwd=source)
    (sdist,) = source.glob("dist/*.tar.gz")
    _pip("wheel", "--wheel-dir=dist", sdist, cwd=source)
    (built,) = source.glob("dist/*-py3-none-any.whl")
    return built


def git_url(source):
    author = "-c", "user.name=Test", "-c", "user.email=test@example.invalid"
    for command in (("init",), ("add", "."), (*author, "commit", "--message=Everything")):
        _run("git", *command, cwd=source, GIT_CONFIG_GLOBAL=os.devnull)
    return f"git+{source.as_uri()}"


def _pip(command, *arguments, cwd):
    offline = "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"
    _run(sys.executable, "-m", "pip", command, *offline, *arguments, cwd=cwd)


def _files(package):
    found = (path for path in package.rglob("*") if "__pycache__" not in path.parts)
    return {path.relative_to(package) for path in found}


@pytest.mark.parametrize("distribution", [wheel, git_url])
def test_an_installed_copy_runs_the_readme_on_native_cpu(distribution, source, tmp_path):
    site = tmp_path / "site"
    _pip("install", "--no-compile", f"--target={site}", distribution(source), cwd=tmp_path)
    assert _files(site / "flash_attn_func") == _files(source / "flash_attn_func")
    assert {path.name for path in site.iterdir()} == {
        "flash_attn_func",
        f"flash_attn_func-{fa.__version__}.dist-info",
    }

    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    _, example = re.findall(r"^```python\n(.*?)^```", readme, re.MULTILINE | re.DOTALL)
    printed = _run(sys.executable, "-c", _WATCHED, example, cwd=tmp_path, PYTHONPATH=str(site))
    file, version, served = json.loads(printed.splitlines()[-1])
    assert Path(file).is_relative_to(site)
    assert version == fa.__version__
    assert {name for name, _ in served} == {"native_cpu"}
    assert {kind for _, kind in served} >= {"forward", "backward", "curvature"}
