"""Whole models match central differences in float64, by each way to take them over."""

import copy
import pickle

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from flash_attn_func import exact_derivatives, replace_sdpa

from ..support.differences import SECOND_ORDERS, THIRD_ORDERS, wrong_orders
from ..support.models import model_pair
from .models import OTHERS, TRANSFORMERS, build, loss_of_parameters

pytestmark = pytest.mark.filterwarnings("error:.*wrong higher derivatives")

ORDERS = [*SECOND_ORDERS, *THIRD_ORDERS, "AF", "AAA", "FJ", "RV"]


def by_route(name, route):
    model, inputs, loss = build(name, route if route == "func_attention" else "sdpa")
    model = {"replace_sdpa": replace_sdpa, "exact": exact_derivatives}.get(route, lambda m: m)(
        model
    )
    function, point = loss_of_parameters(model, inputs, loss)
    if route in ("exact", "torch"):  # with attention that has every derivative
        function = sdpa_kernel(SDPBackend.MATH)(function)
    return replace_sdpa(function) if route == "block" else function, point


ROUTES = [(name, "func_attention") for name in TRANSFORMERS]
ROUTES += [
    (name, route)
    for name in [*TRANSFORMERS, *OTHERS]
    for route in ("replace_sdpa", "block", "exact")
]


@pytest.mark.parametrize(("name", "route"), ROUTES)
def test_second_and_third_orders(name, route):
    assert not wrong_orders(*by_route(name, route), ORDERS)


@pytest.mark.parametrize("name", ["gpt2", "dit"])
def test_torch_alone_is_wrong(name):
    """Or the test above would prove nothing."""
    function, point = by_route(name, "torch")
    assert set(wrong_orders(function, point, ["RF", "FF", "AAA"])) == {"RF", "FF", "AAA"}


@pytest.mark.parametrize("name", ["gpt2", "bert", "wav2vec2"])
def test_func_attention_trains_to_the_same_bits_without_exact_layers(name):
    def step(model):
        torch.manual_seed(1)
        loss(model.train()(**inputs)).backward()
        return [p.grad for p in model.parameters()]

    model, inputs, loss = build(name, "func_attention")
    model.config.apply_spec_augment = False
    plain = exact_derivatives(copy.deepcopy(model), undo=True)
    torch.testing.assert_close(step(model), step(plain), rtol=0, atol=0)


def is_exact(model):
    body, x = model.transformer, torch.randn(1, 2, 16, dtype=torch.float64)
    parts = body.h[0], body.ln_f, lambda x: body.forward(inputs_embeds=x)[0]
    (answer,) = {not wrong_orders(lambda x, f=f: f(x).sin().sum(), x, ["RF"]) for f in parts}
    return answer


def test_func_attention_is_exact_in_its_parts_and_copies_and_only_while_it_is_chosen():
    ours, eager = (model.double() for model in model_pair("gpt2"))
    assert "forward" not in vars(ours)
    assert is_exact(ours)
    assert is_exact(pickle.loads(pickle.dumps(ours)))
    assert not is_exact(eager)
    ours.set_attn_implementation("eager")
    eager.set_attn_implementation("func_attention")
    assert (is_exact(ours), is_exact(eager)) == (False, True)


def test_the_marks_in_an_older_pickle_load_and_prepare_their_class():
    class Unprepared(type(model_pair("llama")[0].model)):
        def forward(self, input_ids, position_ids=None):
            return input_ids

    before = dict(vars(Unprepared))
    for module in ("_takeover.marking", "_transformers.positions"):
        pickle.loads(f"cflash_attn_func.integrations.{module}\n_Mark\n.".encode())(Unprepared)
    assert vars(Unprepared)["forward"] is not before["forward"]
    assert "_call_impl" in vars(Unprepared).keys() - before.keys()


def test_func_attention_follows_a_dict_that_is_handed_on():
    model, _ = model_pair("gpt2")

    class Other(type(model)):
        def forward(self, ids):
            return ids + 1

    other = object.__new__(Other)
    vars(other).update(vars(model))
    assert other(torch.tensor(1)) == 2


def test_func_attention_keeps_its_module_paths_in_an_export():
    model, ids = model_pair("bert")[0].bert.embeddings, torch.tensor([[3, 4, 5]])
    program = torch.export.export(model, (ids,), strict=True)
    stacks = [node.meta.get("nn_module_stack", {}) for node in program.graph.nodes]
    assert "LayerNorm" in {path for stack in stacks for path, _ in stack.values()}
