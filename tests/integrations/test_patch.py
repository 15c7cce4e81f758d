"""`patch_flash_attn` on the real flash-attn package, over simulated kernels."""

import importlib
import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch
from torch import func

import flash_attn_func as fa
from flash_attn_func import bert_padding, flash_attn_3_interface, flash_attn_interface

from ..simulators import simulated_gpu
from ..support.hopper import hopper_module
from ..support.rotation import rotated, tables

MASK = torch.tensor([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]])


@pytest.fixture
def launches():
    with simulated_gpu("flash_attn_2") as launches:
        yield launches
        fa.patch_flash_attn().remove()


def third_party_layer():
    """Imports as a module would on loading."""
    from flash_attn import flash_attn_varlen_qkvpacked_func
    from flash_attn.bert_padding import pad_input, unpad_input

    def loss(weight, x):
        tokens, indices, offsets, longest, _ = unpad_input(x, MASK)
        qkv = (tokens @ weight).view(-1, 3, 2, 8)
        out = flash_attn_varlen_qkvpacked_func(
            qkv, offsets, longest, causal=True, deterministic=True
        )
        return pad_input(out, indices, 2, 5).float().sin().sum()

    return loss


def test_model_fails_before_the_patch_and_passes_after(launches):
    weight, xs = (0.3 * torch.randn(8, 48)).half(), torch.randn(3, 2, 5, 8).half()
    before, leaf = third_party_layer(), weight.clone().requires_grad_()
    expected = torch.stack([torch.autograd.grad(before(leaf, x), leaf)[0] for x in xs])
    with pytest.raises(RuntimeError, match="setup_context"):
        func.grad(before)(weight, xs[0])

    with fa.patch_flash_attn():
        launches.clear()
        actual = func.vmap(func.grad(third_party_layer()), (None, 0))(weight, xs)
        assert launches == ["varlen_fwd", "varlen_bwd"]
        with pytest.raises(RuntimeError, match="setup_context"):
            func.grad(before)(weight, xs[0])  # it was imported too early
    torch.testing.assert_close(actual, expected)
    with pytest.raises(RuntimeError, match="setup_context"):
        func.grad(third_party_layer())(weight, xs[0])


def namespaces():
    modules = {n: m for n, m in sys.modules.items() if n.partition(".")[0] == "flash_attn"}
    return {name: dict(vars(module)) for name, module in modules.items()}


def test_idempotent_and_reversible(launches):
    import flash_attn

    fa.patch_flash_attn().remove()  # imports every module that it patches
    original = namespaces()
    first, patched = fa.patch_flash_attn(), namespaces()
    for name in flash_attn_interface.__all__:
        assert getattr(flash_attn, name) is getattr(fa, name)
        assert getattr(flash_attn.flash_attn_interface, name) is getattr(fa, name)
    for name in bert_padding.__all__:
        assert getattr(flash_attn.bert_padding, name) is getattr(bert_padding, name)
    with fa.patch_flash_attn():
        assert namespaces() == patched
    assert namespaces() == patched
    for _ in range(2):
        first.remove()
        assert namespaces() == original
    with pytest.raises(KeyError), fa.patch_flash_attn():
        raise KeyError
    assert namespaces() == original


def test_flash_attns_own_layers_in_any_import_order(launches):
    pytest.importorskip("triton")
    mha = importlib.import_module("flash_attn.modules.mha")
    own = mha.flash_attn_qkvpacked_func
    rotary = importlib.import_module("flash_attn.layers.rotary").RotaryEmbedding(8)
    qkv = torch.randn(2, 5, 3, 2, 8)
    with fa.patch_flash_attn():
        assert mha.flash_attn_qkvpacked_func is fa.flash_attn_qkvpacked_func
        out, tangent = func.jvp(lambda x: rotary(x * 1), (qkv,), (qkv,))
    assert mha.flash_attn_qkvpacked_func is own
    turned = rotated(qkv[:, :, 1], rotary._cos_cached, rotary._sin_cached, torch.arange(5), False)
    torch.testing.assert_close((out[:, :, 1], out[:, :, 2], tangent), (turned, qkv[:, :, 2], out))


def test_patched_kvcache_still_reaches_flash_attns_kernel(launches):
    import flash_attn

    (q, k, v), rotary = torch.randn(3, 2, 1, 2, 16).half(), tables(8, 8, torch.float16)

    def step():
        caches = torch.ones(2, 2, 8, 2, 16).half()
        return flash_attn.flash_attn_with_kvcache(q, *caches, k, v, *rotary, 3), caches

    expected = step()
    with fa.patch_flash_attn():
        torch.testing.assert_close(step(), expected, atol=0, rtol=0)
    assert launches == ["fwd_kvcache"] * 2


def test_its_separate_passes_stay(launches):
    interface = importlib.import_module("flash_attn.flash_attn_interface")
    own = interface._flash_attn_backward
    with fa.patch_flash_attn():
        assert interface._flash_attn_backward is own


def test_a_library_that_prefers_flash_attn_3_stays_on_a_working_flash_attn(launches):
    with fa.patch_flash_attn():
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module("flash_attn_interface")
        with fa.patch_flash_attn(flash_attn_3=True):
            from flash_attn_interface import flash_attn_func
        assert "flash_attn_interface" not in sys.modules
    assert flash_attn_func is flash_attn_3_interface.flash_attn_func


def test_a_flash_attn_3_that_works(launches, monkeypatch):
    theirs = hopper_module("flash_attn_interface")
    monkeypatch.setitem(sys.modules, "flash_attn_interface", theirs)
    before = dict(vars(theirs))
    with fa.patch_flash_attn():
        assert theirs.flash_attn_func is flash_attn_3_interface.flash_attn_func
        assert theirs.flash_attn_varlen_func is flash_attn_3_interface.flash_attn_varlen_func
        assert theirs.flash_attn_with_kvcache is before["flash_attn_with_kvcache"]
    assert vars(theirs) == before


def test_a_flash_attn_with_another_causal_mask_is_refused(launches, monkeypatch):
    before = namespaces()
    with monkeypatch.context() as patch:
        patch.setattr("flash_attn.__version__", "2.0.9")
        with pytest.raises(RuntimeError, match=r"flash-attn 2\.0\.9, whose causal mask"):
            fa.patch_flash_attn()
    assert namespaces() == before


def forward_that_returns_a_pair(out, lse):
    return out, lse


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("FlashAttnFunc", SimpleNamespace(forward=forward_that_returns_a_pair)),
        ("flash_attn_varlen_func", lambda q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_q: None),
    ],
)
def test_an_early_flash_attn_3_is_left_alone(monkeypatch, name, value):
    theirs = hopper_module("flash_attn_interface")
    monkeypatch.setitem(sys.modules, "flash_attn_interface", theirs)
    monkeypatch.setattr(theirs, name, value)
    before = dict(vars(theirs))
    with pytest.warns(UserWarning, match="leaves flash_attn_interface"), fa.patch_flash_attn():
        assert vars(theirs) == before


@pytest.fixture
def fa4(launches, monkeypatch):
    """Like an early release, whose parameters come in another order than ours."""

    def flash_attn_func(
        q, k, v, softmax_scale=None, causal=False, window_size=(None, None), score_mod=None,
        full_block_cnt=None,
    ):  # fmt: skip
        return "its own kernel"

    modules = [ModuleType(name) for name in ("flash_attn.cute", "flash_attn.cute.interface")]
    for module in modules:
        module.flash_attn_func = flash_attn_func
        monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setattr("flash_attn_func._warnings.warned", set())
    return modules


def test_a_flash_attn_4_that_works(fa4):
    (package, interface), (q, k, v) = fa4, torch.randn(3, 2, 5, 2, 8, dtype=torch.float64)
    own = package.flash_attn_func
    with fa.patch_flash_attn(flash_attn_4=False):
        assert package.flash_attn_func is own
    with fa.patch_flash_attn():
        attend = package.flash_attn_func
        assert attend is interface.flash_attn_func
    assert package.flash_attn_func is interface.flash_attn_func is own
    expected = fa.reference.flash_attn_func(q, k, v, 0.0, 0.3, True, return_lse=True)
    for function in (attend, torch.compile(attend, backend="eager", fullgraph=True)):
        torch.testing.assert_close(function(q, k, v, 0.3, True, score_mod=None), expected)


@pytest.mark.parametrize("name", ["score_mod", "full_block_cnt", "window_size"])
def test_what_only_flash_attn_4_computes_still_goes_to_it(fa4, name):
    with fa.patch_flash_attn(), pytest.warns(UserWarning, match=f"leaves a call with {name}"):
        assert fa4[0].flash_attn_func(0, 0, 0, **{name: (2, -1)}) == "its own kernel"


def test_a_call_left_to_flash_attn_4_refuses_a_second_derivative(fa4):
    def own(q, k, v, score_mod=None):
        return q.sin(), None

    fa4[0].flash_attn_func = fa4[1].flash_attn_func = own
    x = torch.randn(3, requires_grad=True)
    with fa.patch_flash_attn(), pytest.warns(UserWarning, match="leaves a call with score_mod"):
        out, _ = fa4[0].flash_attn_func(x, x, x, score_mod=print)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), x, retain_graph=True)[0], x.cos())
    with pytest.raises(NotImplementedError, match="FlashAttention-4 does not support create_graph"):
        torch.autograd.grad(out.sum(), x, create_graph=True)


def test_a_window_is_read_as_the_installed_flash_attn_4_reads_it(fa4):
    fa4[1]._resolve_causal_local_window = lambda causal, left, right: (False, True, left, None)
    x = torch.randn(2, 5, 2, 8, dtype=torch.float64)
    with fa.patch_flash_attn():
        out, _ = fa4[0].flash_attn_func(x, x, x, window_size=(2, -1))
    torch.testing.assert_close(out, fa.reference.flash_attn_func(x, x, x, window_size=(2, -1)))


@pytest.mark.parametrize("window", [(2, -1), (None, -1), (-1, 3), (-1, None)], ids=str)
def test_a_window_that_the_installed_flash_attn_4_moves_off_the_diagonal(fa4, window):
    fa4[1]._resolve_causal_local_window = lambda causal, left, right: (False, True, left, right)
    x = torch.randn(2, 5, 2, 8, dtype=torch.float64)
    ahead = torch.arange(5) - torch.arange(5)[:, None]
    left, right = (5 if side is None else side for side in window)
    expected = fa.reference.flash_attn_func(x, x, x, attn_mask=(-left <= ahead) & (ahead <= right))
    with fa.patch_flash_attn():
        attend = fa4[0].flash_attn_func
    for function in (attend, torch.compile(attend, backend="eager", fullgraph=True)):
        torch.testing.assert_close(function(x, x, x, window_size=window)[0], expected)
    torch.compiler.reset()
