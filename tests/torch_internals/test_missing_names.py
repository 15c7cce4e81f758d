"""A private torch name that moves costs one feature, with a reason, and never a training step."""

import ast
import importlib
import json
import os
from pathlib import Path

import pytest

import flash_attn_func as fa
from flash_attn_func._backends import registry, selection
from flash_attn_func._torch_internals.lookup import LOOKED_UP

from ..support.forking import run_forked

for _name in registry.NAMES:
    selection.load(_name)
importlib.import_module("flash_attn_func._distributed.exact.conversions")  # as a DTensor does
PATHS = sorted(LOOKED_UP)
GROUPS = 4  # processes, so that workers can share them out


def test_this_torch_has_every_name():
    assert not {path: missing for path, missing in LOOKED_UP.items() if missing is not None}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="starts a child for each name")
@pytest.mark.parametrize("group", range(GROUPS))
def test_removing_each_name_in_turn(group):
    paths = PATHS[group::GROUPS]
    printed = run_forked(Path(__file__).with_name("without_a_name.py"), *paths)
    found = dict(map(json.loads, printed.splitlines()))
    assert list(found) == paths
    for path, outcomes in found.items():
        assert outcomes.pop("noticed", None), (path, outcomes)
        declined = outcomes.pop("declined")
        if "attention_f" in path or "attention_b" in path:
            assert sum(path in reason for reason in declined.values()) == 1, (path, declined)
        lost = {feature: outcome for feature, outcome in outcomes.items() if outcome != "works"}
        assert len(lost) <= 1, (path, lost)
        for feature, outcome in lost.items():
            assert not feature.endswith(("step", "blocks")), (path, outcome)
            assert path in outcome


def _root(node):
    while isinstance(node, ast.Attribute):
        node = node.value
    return getattr(node, "id", None)


def test_no_private_name_is_used_without_being_looked_up():
    def is_private(name):
        return name.startswith("_") and not name.endswith("__")

    uses = []
    for source in Path(fa.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(source.read_text())):
            if isinstance(node, ast.Attribute) and _root(node) in ("torch", "F", "nn", "dist"):
                names = [node.attr]
            elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("torch"):
                names = node.module.split(".") + [alias.name for alias in node.names]
            else:
                continue
            uses += [(source.name, name) for name in names if is_private(name)]
    assert uses == []
