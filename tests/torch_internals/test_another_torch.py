"""On a torch that we have not tested, a derivative is right or is refused with a reason."""

import json
import os
from pathlib import Path

import pytest

from ..support.forking import run_forked

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="starts a child for each change")
RERUNS = {"blocks", "rerun_in_a_model", "rerun_in_a_block"}


def lost_features(release, change):
    printed = run_forked(Path(__file__).with_name("on_another_torch.py"), release, change)
    _, outcomes = json.loads(printed)
    assert "step" in outcomes, outcomes
    return {feature: outcome for feature, outcome in outcomes.items() if outcome != "works"}


@pytest.mark.parametrize("change", ["none", "no jit", "no trace or script"])
def test_a_newer_torch_loses_nothing(change):
    assert not lost_features("newer", change)


@pytest.mark.parametrize(
    ("change", "refused"),
    [
        ("lse in base 2", set()),
        ("softmax's backward pass", set()),
        ("the nodes that will run", set()),
        ("the active transforms", set()),
        ("a dead wrapper", set()),
        ("the older vmap's order", {"jacobian_penalty"}),
        ("a checkpoint's function", RERUNS),
        ("the layers' namespace", RERUNS | {"exact_norm", "autograd_twice_in_func_grad"}),
    ],
)
def test_a_changed_meaning_is_noticed(change, refused):
    assert lost_features("tested", change), "the change does no harm even when it is trusted"
    lost = lost_features("newer", change)
    assert set(lost) == refused, lost
    assert all("has changed. Upgrade flash_attn_func" in outcome for outcome in lost.values()), lost


def test_a_score_mod_is_recorded_outside_a_trace_that_cannot_be_read():
    change = "Dynamo's record of Functions"
    assert set(lost_features("tested", change)) == {"refusing_a_compiled_function"}
    assert set(lost_features("newer", change)) == {"compiled_score_mod"}  # as one graph
