"""`RotaryEmbedding`, against flash-attn's own class."""

import copy
import importlib
import inspect

import pytest
import torch
from torch import func

import flash_attn_func as fa
from flash_attn_func.layers.rotary import RotaryEmbedding, apply_rotary_emb_qkv_

from ..simulators import simulated_gpu


@pytest.fixture
def their_class():
    """With the patch, it builds its own tables and rotates with our functions."""
    pytest.importorskip("triton")
    with simulated_gpu("flash_attn_2"), fa.patch_flash_attn():
        yield importlib.import_module("flash_attn.layers.rotary").RotaryEmbedding


def test_signatures(their_class):
    for method in ("__init__", "forward", "_update_cos_sin_cache"):
        actual, expected = (
            inspect.getfullargspec(getattr(c, method)) for c in (RotaryEmbedding, their_class)
        )
        assert (actual.args, actual.defaults) == (expected.args, expected.defaults)


@pytest.mark.parametrize("options", [{}, {"base": 50, "interleaved": True, "scale_base": 16}])
def test_a_series_of_calls(their_class, options):
    ours, theirs = RotaryEmbedding(6, **options), their_class(6, **options)
    assert type(theirs) is not RotaryEmbedding
    qkv, offsets = torch.randn(2, 5, 3, 4, 8), torch.tensor([3, 1])
    for tensors, keywords in [
        ((qkv,), {}),
        ((qkv,), {"seqlen_offset": 2}),
        ((qkv.flatten(2, 3),), {"num_heads_q": 8}),
        ((qkv[:, :, 0], qkv[:, :, 1:]), {"seqlen_offset": offsets, "max_seqlen": 12}),
        ((qkv,), {"seqlen_offset": offsets}),
        ((qkv.half(),), {}),
    ]:
        copies = [x.clone() for x in tensors]
        actual = ours(*copies, **keywords)
        torch.testing.assert_close(actual, theirs(*(x.clone() for x in tensors), **keywords))
        assert (actual if len(copies) == 1 else actual[0]) is copies[0]
    assert not ours.state_dict()


def test_frequencies_survive_a_cast_and_the_meta_device():
    qkv = torch.randn(1, 300, 3, 1, 8)
    expected = RotaryEmbedding(8, scale_base=512)(qkv.clone())
    with torch.device("meta"):
        loaded = RotaryEmbedding(8, scale_base=512)
    for buffer in loaded.to_empty(device="cpu").buffers():
        buffer.fill_(torch.nan)
    for module in (loaded, RotaryEmbedding(8, scale_base=512).bfloat16()):
        torch.testing.assert_close(module(qkv.clone()), expected)
    edited = RotaryEmbedding(8)
    edited.inv_freq.zero_()
    torch.testing.assert_close(edited(qkv.clone()), qkv)


@pytest.mark.parametrize("first_call", ["inference_mode", "vmap(grad)", "compile"])
def test_tables_outlive_the_first_call(first_call):
    module, qkv = RotaryEmbedding(8), torch.randn(2, 5, 3, 2, 8)

    def loss(x, module=module):
        return module(x * 1).sin().sum()

    {
        "inference_mode": torch.inference_mode()(loss),
        "vmap(grad)": lambda x: func.vmap(func.grad(loss))(x[None]),
        "compile": torch.compile(loss, backend="aot_eager", fullgraph=True),
    }[first_call](qkv)
    expected = func.grad(loss)(qkv, RotaryEmbedding(8))
    for later in (module, copy.deepcopy(module)):
        leaf = qkv.clone().requires_grad_()
        torch.testing.assert_close(torch.autograd.grad(loss(leaf, later), leaf)[0], expected)


def test_frequencies_that_are_learned_mapped_or_saved():
    module, qkv = RotaryEmbedding(8), torch.randn(2, 5, 3, 2, 8)
    plain, frequencies = module(qkv.clone()), torch.rand(2, 4)

    def ours(inv_freq):
        return func.functional_call(module, {"inv_freq": inv_freq}, (qkv + 0 * inv_freq[0],))

    def expected(inv_freq):
        angles = torch.arange(5)[:, None] * inv_freq
        return apply_rotary_emb_qkv_(qkv + 0 * inv_freq[0], angles.cos(), angles.sin())

    for transform in (func.vmap, lambda f: func.vmap(func.grad(lambda x: f(x).sin().sum()))):
        torch.testing.assert_close(transform(ours)(frequencies), transform(expected)(frequencies))
    torch.testing.assert_close(module(qkv.clone()), plain)

    with torch.device("meta"):
        saved = RotaryEmbedding(8)
        saved.register_buffer("inv_freq", torch.empty(4))
    saved.load_state_dict({"inv_freq": frequencies[0]}, assign=True)
    torch.testing.assert_close(saved(qkv.clone()), expected(frequencies[0]))


def by_formula(qkv, inv_freq, scale):
    """xPos with a scale_base of 4, over five positions."""
    positions = torch.arange(5)[:, None]
    angles, decay = positions * inv_freq, scale ** ((positions - 2) / 4)
    tables = [
        table * factor for factor in (decay, 1 / decay) for table in (angles.cos(), angles.sin())
    ]
    return apply_rotary_emb_qkv_(qkv.clone(), *tables)


@pytest.mark.parametrize(
    ("name", "has_tables", "compiled"),
    [
        ("inv_freq", True, False),
        ("scale", True, False),
        ("inv_freq", True, True),
        ("scale", False, True),
    ],
)
def test_kept_tables_hide_no_change_of_a_buffer(name, has_tables, compiled):
    module, qkv = RotaryEmbedding(8, scale_base=4), torch.randn(1, 5, 3, 1, 8)
    buffers, other = dict(module.named_buffers()), torch.rand(4) + 0.5
    if has_tables:
        module(qkv.clone())

    def ours(x):
        return func.functional_call(module, {name: x}, (qkv.clone(),))

    def expected(x):
        return by_formula(qkv, **buffers | {name: x})

    def with_tangent(f):
        return lambda x: func.jvp(f, (x,), (torch.ones(4),))

    for transform in (with_tangent, lambda f: func.grad(lambda x: f(x).sin().sum()), lambda f: f):
        actual = transform(ours)
        if compiled:
            torch.compiler.reset()
            actual = torch.compile(actual, backend="aot_eager", fullgraph=True)
        torch.testing.assert_close(actual(other), transform(expected)(other))
    torch.testing.assert_close(module(qkv.clone()), by_formula(qkv, **buffers))


def test_frequencies_in_float64_are_used():
    module, qkv = RotaryEmbedding(8, scale_base=4).double(), torch.randn(1, 5, 3, 1, 8).double()
    module.inv_freq = torch.rand(4).double()
    torch.testing.assert_close(module(qkv.clone()), by_formula(qkv, module.inv_freq, module.scale))


def test_a_learned_module_can_be_copied_and_averaged():
    module, qkv = RotaryEmbedding(8, scale_base=4), torch.randn(1, 5, 3, 1, 8)
    module.inv_freq = torch.nn.Parameter(module.inv_freq)
    module(qkv.clone())
    average = copy.deepcopy(module).requires_grad_(False)
    average(qkv.clone())
    average.inv_freq.mul_(0.5)
    expected = by_formula(qkv, module.inv_freq / 2, module.scale)
    torch.testing.assert_close(average(qkv.clone()), expected)


def test_frequencies_set_after_the_meta_device_are_used_or_refused():
    default, qkv = RotaryEmbedding(8, scale_base=4), torch.randn(1, 5, 3, 1, 8)
    with torch.device("meta"):
        module = RotaryEmbedding(8, scale_base=4)
    module.to_empty(device="cpu").scale.fill_(torch.nan)
    module.inv_freq.copy_(default.inv_freq / 4)
    for call in (module, torch.compile(module, backend="aot_eager", fullgraph=True)):
        with pytest.raises(
            ValueError, match="inv_freq was made on the meta device and then filled"
        ):
            call(qkv.clone())
    module.inv_freq = module.inv_freq
    expected = by_formula(qkv, default.inv_freq / 4, default.scale)
    torch.testing.assert_close(module(qkv.clone()), expected)


def test_stale_memory_does_not_pass_for_frequencies(monkeypatch):
    other, qkv = RotaryEmbedding(8, base=5e5), torch.randn(1, 5, 3, 1, 8)
    with torch.device("meta"):
        module = RotaryEmbedding(8)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "empty_like", lambda *_, **__: other.inv_freq.clone())
        module.to_empty(device="cpu")
    torch.testing.assert_close(module(qkv.clone()), RotaryEmbedding(8)(qkv.clone()))


def test_bad_arguments():
    qkv = torch.randn(2, 5, 3, 2, 8)
    with pytest.raises(ValueError, match="needs max_seqlen"):
        RotaryEmbedding(8)(qkv, seqlen_offset=torch.tensor([0, 1]))
    with pytest.raises(ValueError, match="seqlen_offsets"):
        RotaryEmbedding(8)(qkv, seqlen_offset=torch.tensor([0, 2]), max_seqlen=6)
    with pytest.raises(ValueError, match="dim must be even"):
        RotaryEmbedding(7)
    with pytest.raises(NotImplementedError, match="pos_idx_in_fp32"):
        RotaryEmbedding(8, pos_idx_in_fp32=False)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("distrusted", ["half", "meta"])
def test_compiled_transforms_use_the_frequencies_that_they_vary(distrusted, backend):
    with torch.device("meta" if distrusted == "meta" else "cpu"):
        module = RotaryEmbedding(4)
    module = module.half() if distrusted == "half" else module.to_empty(device="cpu")
    inputs = torch.randn(2, 1, 3, 3, 2, 4)
    ensemble = torch.tensor([[0.75, 0.25], [0.5, 0.125]], dtype=module.inv_freq.dtype)

    def rotated(frequencies, qkv):
        return func.functional_call(module, {"inv_freq": frequencies}, (qkv.clone(),))

    def by_formula(frequencies, qkv):
        angles = torch.arange(3.0)[:, None] * frequencies
        return apply_rotary_emb_qkv_(qkv.clone(), angles.cos(), angles.sin())

    def transformed(function):
        tangent = func.jvp(lambda x: function(x, inputs[0]), (ensemble[0],), (ensemble[1],))
        return func.vmap(function)(ensemble, inputs), *tangent

    torch.compiler.reset()
    found = torch.compile(transformed, backend=backend)(rotated)
    torch.testing.assert_close(found, transformed(by_formula))
