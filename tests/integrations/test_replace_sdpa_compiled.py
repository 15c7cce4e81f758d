"""What compiles without replace_sdpa() compiles with it, and no call of SDPA in it is missed."""

import operator

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from flash_attn_func import replace_sdpa

from ..support.graphs import compiled_in_the_block

UNFLATTEN = nn.Unflatten(1, (2, 2))


def python_methods(x, i):
    shaped = x.unflatten(1, (2, 2)), x.sin().unflatten(dim=1, sizes=(2, 2)), UNFLATTEN(x)
    return shaped, x.split(2), x.split([1, 3], dim=1), x.norm(p=1, dim=0), x.resize(16)


def operators(x, i):
    plain = x - 2, x / 3, x // 0.3, x % 0.3, x**2, x @ x, -x, x[i], x[:, None, 1:], i << 1, ~i
    reflected = 2 - x, 2 / x, 2 // x, 2 % x, 2**x, 1.5 < x, 1 << i, 8 >> i, 1 & i, 1 | i, 1 ^ i  # noqa: SIM300
    y = x + 0
    alias = y
    y -= 3
    y **= 2
    y /= 2
    return plain, reflected, alias, operator.isub(2, x)


def methods_that_operators_share(x, i):
    return x.add(x, alpha=2), x.div(0.3, rounding_mode="floor"), x.pow(exponent=2), x.eq(x.T)


def comparisons_with_other_objects(x, i):
    return x + 1, x == None, x != None, x in (None, "auto")  # noqa: E711


def numpy_arithmetic(x, i):
    a = x.numpy()
    return [torch.from_numpy(b) for b in (a * 2, 2 - a, a**2, 2**a, -a, a > 1.5, a[0] + a)]


def callables_passed_to_a_checkpoint(x, i):
    def block(layer, x, activation):
        return layer(x) * getattr(layer, "dim", 5) * (2 if activation is F.relu else 3)

    return checkpoint(block, UNFLATTEN, x, F.relu, use_reentrant=False)


@pytest.mark.filterwarnings("ignore:non-inplace resize")
@pytest.mark.parametrize(
    "function",
    [
        python_methods,
        operators,
        methods_that_operators_share,
        comparisons_with_other_objects,
        numpy_arithmetic,
        callables_passed_to_a_checkpoint,
    ],
)
def test_other_calls_are_traced_as_without_it(function):
    args = torch.rand(4, 4) + 1, torch.tensor([1, 0, 3, 2])
    torch.testing.assert_close(compiled_in_the_block(function, *args)[0], function(*args))


def attend(x):
    return F.scaled_dot_product_attention(x, x, x).sin()


def checkpointed(function, reentrant=False):
    return lambda x: checkpoint(function, x, use_reentrant=reentrant)


NESTINGS = {
    "checkpoint": checkpointed(attend),
    "reentrant checkpoint": checkpointed(attend, reentrant=True),
    "two checkpoints": checkpointed(checkpointed(attend)),
    "cond": lambda x: torch.cond(x.sum() > 0, attend, lambda x: -attend(x), (x,)),
}
if torch.__version__ >= "2.9":
    REGION = torch.compiler.nested_compile_region(attend)
    NESTINGS["nested region"] = lambda x: REGION(REGION(x))


@pytest.mark.parametrize("name", NESTINGS)
def test_attention_inside_an_operator_that_takes_functions(name):
    x = torch.rand(1, 2, 3, 4, requires_grad=True)
    actual, code = compiled_in_the_block(NESTINGS[name], x)
    assert "heads_first_attention" in code
    assert "scaled_dot_product_attention" not in code
    torch.testing.assert_close(actual, attend(attend(x)) if name == "nested region" else attend(x))
    assert not torch.overrides.has_torch_function((x,))


def test_calls_in_a_skipped_frame_are_not_compiled():
    @torch.compiler.disable(recursive=False)
    def skipped(x):
        return F.scaled_dot_product_attention(x.sin(), x.cos(), x.exp())

    graphs, x = [], torch.rand(1, 2, 3, 4)
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: skipped(x * 2), backend=lambda graph, _: graphs.append(graph.code) or graph
    )
    with replace_sdpa():
        actual = compiled(x)
    torch.testing.assert_close(actual, skipped(x * 2))
    assert not [code for code in graphs if any(name in code for name in ("sin", "cos", "exp"))]
