"""torch's own `flex_attention` and `varlen_attn` under `replace_sdpa`."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import flash_attn_func as fa

from ..support.differences import SECOND_ORDERS, wrong_orders
from ..support.forking import run_forked
from ..support.tools import qkv, randn

try:
    from torch.nn.attention.varlen import AuxRequest, varlen_attn, varlen_attn_out
except ImportError:
    varlen_attn = None

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
needs_varlen = pytest.mark.skipif(varlen_attn is None, reason="this torch has no varlen_attn")
compiled = partial(torch.compile, backend="aot_eager", fullgraph=True)
CU = torch.tensor([0, 2, 6], dtype=torch.int32)
DISTANCE = torch.arange(6)[:, None] - torch.arange(6)
MASK = create_block_mask(lambda b, h, i, j: j <= i, None, None, 6, 6, device="cpu")


def by_flex(x, attend=flex_attention):
    return attend(x, x.sin(), x.cos(), lambda s, b, h, i, j: s + 0.25 * (i - j), MASK)


def by_varlen(x, attend=varlen_attn):
    x = x[0].transpose(0, 1)
    return attend(x, x.sin(), x.cos(), CU, CU, 4, 4, window_size=(-1, 0)).transpose(0, 1)[None]


def plain(attend, x):
    bias = 0.25 * DISTANCE.double().masked_fill(DISTANCE < 0, -torch.inf)
    if attend is by_varlen:
        bias = torch.block_diag(torch.ones(2, 2), torch.ones(4, 4)).tril().log()
    return torch.softmax(x @ x.sin().mT / 2 + bias, -1) @ x.cos()


each_function = pytest.mark.parametrize(
    "attend", [by_flex, pytest.param(by_varlen, marks=needs_varlen)]
)


class Layer(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend = attend

    def forward(self, x):
        return self.attend(x)


FORMS = {
    "block": lambda attend: fa.replace_sdpa()(attend),
    "model": lambda attend: fa.replace_sdpa(Layer(attend)),
}
each_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


@pytest.fixture
def x():
    return randn(1, 2, 6, 4)


def step(attend, x):
    leaf = x.clone().requires_grad_()
    out = attend(leaf)
    return out, torch.autograd.grad(out.sin().sum(), leaf)


@each_function
@each_form
def test_every_derivative(attend, form, x):
    ours = form(attend)
    assert_close(ours(x), plain(attend, x))
    assert not wrong_orders(lambda x: ours(x).sin().sum(), x, [*SECOND_ORDERS, "AA", "FV"])


@each_function
@each_form
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoints_rerun(attend, form, reentrant, x):
    leaf = x.clone().requires_grad_()
    form(lambda x: checkpoint(attend, x, use_reentrant=reentrant))(leaf).sin().sum().backward()
    assert_close((leaf.grad,), step(partial(plain, attend), x)[1])


@each_function
@pytest.mark.parametrize("form", ["model", "block outside", "block inside"])
def test_in_a_compiled_model(attend, form, x):
    def inside(x):
        with fa.replace_sdpa():
            return attend(x)

    torch.compiler.reset()
    if form == "model":
        ours = compiled(fa.replace_sdpa(Layer(attend)))
    elif form == "block outside":
        ours = fa.replace_sdpa()(compiled(attend))
    else:
        ours = compiled(inside, fullgraph=torch.__version__ >= "2.7")
    assert_close(step(ours, x), step(partial(plain, attend), x))
    with torch.compiler.set_stance("fail_on_recompile"):
        step(ours, x)


@each_form
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_flex_attention_that_was_compiled_by_itself(form, fullgraph, x):
    ours = form(partial(by_flex, attend=compiled(flex_attention, fullgraph=fullgraph)))
    assert_close(ours(x), plain(by_flex, x))
    assert not wrong_orders(lambda x: ours(x).sin().sum(), x, ["FR", "AA"])


def beyond_us(x, attend=flex_attention):
    return attend(x, x, x, lambda s, b, h, i, j: s + torch.lgamma(1.0 + j))


@pytest.mark.parametrize("what", ["nothing", "flex_attention", "model"])
def test_a_score_function_that_only_torch_computes_stays_with_it(what, x, monkeypatch):
    monkeypatch.setattr("flash_attn_func._warnings.warned", set())
    torch.compiler.reset()
    attend = compiled(flex_attention) if what == "flex_attention" else flex_attention
    model = fa.replace_sdpa(Layer(partial(beyond_us, attend=attend)))
    model = compiled(model, fullgraph=False) if what == "model" else model
    with pytest.warns(UserWarning, match="flex_attention to torch.*the operation lgamma"):
        out = model(x)
    bias = torch.arange(1.0, 7.0).lgamma()
    assert_close(out, torch.softmax(x @ x.mT / 2 + bias, -1) @ x)


def test_a_score_function_that_only_torch_computes_is_refused_in_forward_mode(x):
    with fa.replace_sdpa(), pytest.raises(ValueError, match="cannot use the operation lgamma"):
        torch.func.jvp(beyond_us, (x,), (x,))


def test_other_threads_and_exact_derivatives_keep_torchs(x):
    def passes(attend, block=nullcontext):
        with block(), torch.profiler.profile() as profile:
            assert_close(by_flex(x, attend), plain(by_flex, x))
        return sum(event.name.startswith("flash_attn_func::") for event in profile.events())

    graphs = []
    traced = torch.compile(flex_attention, backend=lambda graph, _: graphs.append(graph) or graph)
    assert not passes(flex_attention, fa.exact_derivatives)
    with fa.replace_sdpa(), ThreadPoolExecutor(1) as pool:
        assert passes(traced)
        assert not pool.submit(passes, traced).result()
    assert "higher_order.flex_attention" in graphs[-1].code


def test_code_traced_beside_a_model_keeps_torchs(x):
    graphs = []
    torch.compiler.reset()
    compiled(fa.replace_sdpa(Layer(by_flex)))(x)  # whose graph keeps the rerouting in place
    traced = compiled(by_flex, backend=lambda graph, _: graphs.append(graph) or graph)
    assert_close(traced(x), plain(by_flex, x))
    assert "higher_order.flex_attention" in graphs[-1].code


def test_torchs_function_is_as_it_was_afterwards(tmp_path):
    """In a new process, since a compiled graph keeps the rerouting for good."""
    script = """
import inspect, torch, flash_attn_func as fa
x = torch.randn(1, 1, 4, 8, requires_grad=True)
class Late(torch.nn.Module):
    def forward(self, x):
        from torch.nn.attention.flex_attention import flex_attention
        return flex_attention(x, x, x)
model = fa.replace_sdpa(Late())
assert "Flex" not in model(x).grad_fn.name()
from torch.nn.attention import flex_attention as module
function = module.flex_attention
code, signature = function.__code__, inspect.signature(function)
assert code.co_filename == module.__file__
with fa.replace_sdpa():
    assert function.__code__ is not code and inspect.signature(function) == signature
assert function.__code__ is code
"""
    (tmp_path / "script.py").write_text(script)
    run_forked(tmp_path / "script.py")


@needs_varlen
@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (1, 2)], ids=str)
@pytest.mark.parametrize("keys", ["packed", "partly used", "paged"])
def test_the_options_of_varlen_attn(window, keys):
    q, (k, v) = randn(6, 4, 4), randn(2, 2, 6, 2, 4)
    used = [6, 6] if keys == "packed" else [5, 3]
    options = {"scale": 0.3, "window_size": window, "enable_gqa": True}
    options["return_aux"] = AuxRequest(lse=True)
    if keys != "packed":
        options["seqused_k"] = torch.tensor(used, dtype=torch.int32)
    given = k.flatten(0, 1), v.flatten(0, 1), CU, torch.tensor([0, 6, 12], dtype=torch.int32)
    if keys == "paged":
        given = *(x.view(4, 3, 2, 4).flip(0) for x in (k, v)), CU, None
        options["block_table"] = torch.tensor([[3, 2], [1, -1]], dtype=torch.int32)
    buffer = torch.empty_like(q)
    with fa.replace_sdpa():
        out, lse = varlen_attn(q, *given, 4, 6, **options)
        written = varlen_attn_out(buffer, q, *given, 4, 6, **options)
    assert written[0] is buffer
    assert_close(written, (out, lse))
    for b, rows in enumerate([slice(0, 2), slice(2, 6)]):
        expected = fa.reference.flash_attn_func(
            q[None, rows], k[None, b, : used[b]], v[None, b, : used[b]],
            softmax_scale=0.3, window_size=window, return_lse=True,
        )  # fmt: skip
        assert_close((out[None, rows], lse[None, :, rows]), expected)


@needs_varlen
def test_bad_arguments_of_varlen_attn():
    q, k, v = qkv(batch=None)
    with fa.replace_sdpa():
        with pytest.raises(ValueError, match="unless enable_gqa=True, got 4 and 2"):
            varlen_attn(q, k, v, CU, CU, 4, 4)
        with pytest.raises(ValueError, match="cu_seq_k is needed"):
            varlen_attn(k, k, v, CU, None, 4, 4)
        with pytest.raises(ValueError, match=r"out must be a torch\.float64 tensor of shape"):
            varlen_attn_out(k.float(), k, k, v, CU, CU, 4, 4)
        with pytest.raises(ValueError, match="block_table needs seqused_k"):
            varlen_attn(k, k[None], v[None], CU, None, 4, 4, block_table=CU[:2, None])


def test_an_argument_that_a_later_torch_adds_is_refused_unless_it_has_its_default(monkeypatch, x):
    from flash_attn_func.integrations._takeover import rerouting

    with fa.replace_sdpa():
        assert not any(rerouting._unknown.values())
        monkeypatch.setitem(rerouting._unknown, "flex_attention.flex_attention", {"scale": None})
        assert_close(by_flex(x), plain(by_flex, x))
        with pytest.raises(NotImplementedError, match=r"argument scale of .*, got 0\.5"):
            flex_attention(x, x, x, scale=0.5)
