"""The API pages list everything public, and each entry has an example that runs."""

import doctest
import importlib
import inspect
import pkgutil
import re

import pytest
import torch

import flash_attn_func as fa
from flash_attn_func import flash_attn_interface

from ..distributed.ranks import LOOPBACK
from ..support.tools import ROOT

TEXT = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs/api").glob("*.md"))
LISTED = [pkgutil.resolve_name(name) for name in re.findall(r"^::: (\S+)", TEXT, re.MULTILINE)]
SEPARATE_PASSES = [name for name in vars(flash_attn_interface) if name.startswith("_flash_attn_")]


def public_modules(package):
    yield package
    for found in pkgutil.iter_modules(getattr(package, "__path__", [])):
        if not found.name.startswith("_"):
            yield from public_modules(importlib.import_module(f"{package.__name__}.{found.name}"))


def public_names(module):
    extra = SEPARATE_PASSES if module is flash_attn_interface else []
    return {name: getattr(module, name) for name in [*getattr(module, "__all__", []), *extra]}


def entries():
    """Each public function and class once, as the first module and name that it has."""
    first = {}
    for module in public_modules(fa):
        for name, public in public_names(module).items():
            if callable(public):
                case = pytest.param(module, name, id=f"{module.__name__}.{name}")
                first.setdefault(public, case)
    return list(first.values())


@pytest.mark.parametrize(("module", "name"), entries())
def test_an_entry_is_listed_and_its_example_runs(module, name, monkeypatch):
    assert module in LISTED or getattr(module, name) in LISTED
    for variable, value in LOOPBACK.items():
        monkeypatch.setenv(variable, value)
    docstring, names = inspect.getdoc(getattr(module, name)), public_names(module)
    test = doctest.DocTestParser().get_doctest(docstring, {"torch": torch} | names, name, None, 0)
    assert test.examples
    assert not doctest.DocTestRunner().run(test).failed
