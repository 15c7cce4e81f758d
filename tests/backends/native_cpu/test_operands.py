"""What the kernel reads, and what it refuses to."""

import sys

import pytest
import torch
from torch import func

import flash_attn_func as fa
from flash_attn_func._backends import native_cpu, selection
from flash_attn_func._interface.arguments import dense_request
from flash_attn_func._problem import Outputs, new_results_as_wanted

from ...support.compare import tangents
from ...support.forking import run_forked
from ...support.tools import assert_like_reference, qkv, randn
from .passes import second_tangents

pytestmark = pytest.mark.usefixtures("on_native_cpu")

_UNREADABLE_KEYS = """
import ctypes, mmap, torch, flash_attn_func as fa

LENGTH, DIM = 2048, 256  # a tile of keys is a whole number of pages
def keys_without(hole):
    memory = torch.frombuffer(mmap.mmap(-1, LENGTH * DIM * 4), dtype=torch.float32)
    keys = memory.normal_().view(1, LENGTH, 1, DIM)
    start, size = keys[:, hole].data_ptr(), keys[:, hole].nbytes
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(start), ctypes.c_size_t(size), 0) == 0
    return keys

token, hole = torch.arange(LENGTH), slice(512, 1536)
used = (token < hole.start) | (token >= hole.stop)
q, k = torch.randn(1, 40, 2, DIM), keys_without(hole)
for options in (
    {"attn_mask": used},
    {"attn_mask": torch.randn(40, LENGTH).where(used, -torch.inf)},
    {"q_segment_ids": [0, 3] * 20, "kv_segment_ids": token // 512},
    {"window_size": (400, 0)},
    {"causal": True, "q_offset": torch.tensor([300])},
):
    def loss(q, k):
        return fa.flash_attn_func(q, k, k, **options).square().sum()

    with fa.use_backend("native_cpu"):
        leaves = q.requires_grad_(), k.requires_grad_()
        _, dk = torch.autograd.grad(loss(*leaves), leaves)
    print(dk.isfinite().all().item() and dk.any().item() and not dk[:, hole].any())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="protects pages through the C library")
def test_hidden_tiles_of_keys_are_never_read():
    assert run_forked("-c", _UNREADABLE_KEYS).split() == ["True"] * 5


def test_shared_keys_reach_the_kernel_in_place(monkeypatch):
    (q, k, v), seen, launch = qkv(batch=3), [], native_cpu.launch_pass

    def logged(kernel, program, problem, *rest):
        seen.append((problem.k.data_ptr(), problem.v.data_ptr(), problem.k.shape[0]))
        return launch(kernel, program, problem, *rest)

    def gradients(module):
        loss = func.grad(lambda q: module.flash_attn_func(q, k, v).square().sum())
        return func.vmap(loss)(torch.stack([q * i for i in range(7)]))

    monkeypatch.setattr(native_cpu, "launch_pass", logged)
    assert_like_reference(gradients)
    assert seen == [(k.data_ptr(), v.data_ptr(), 1)] * 2


@pytest.mark.parametrize(
    "mask_dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_mask_of_another_dtype(dtype, mask_dtype):
    tensors, mask = qkv(37, dtype=dtype), randn(37, 37).to(mask_dtype)
    assert_like_reference(lambda module: module.flash_attn_func(*tensors, attn_mask=mask))


def test_a_lazily_negated_operand():
    q, k, v = qkv()
    negated = torch.complex(v, v).conj().imag
    out = native_cpu.run_native(dense_request(q, k, negated).problem)["out"]
    torch.testing.assert_close(out, fa.reference.flash_attn_func(q, k, -v))


def test_the_dropout_mask_is_the_tiled_engines_under_vmap():
    q, k, v = qkv(20)

    def attend(backend):
        torch.manual_seed(0)
        with fa.use_backend(backend):
            return func.vmap(
                lambda q: fa.flash_attn_func(q, k, v, 0.4, return_attn_probs=True),
                randomness="different",
            )(torch.stack([q, -q]))

    torch.testing.assert_close(attend("native_cpu"), attend("tiled"))


def test_a_third_direction_goes_to_the_tiled_engine_even_when_forced():
    tensors = qkv()

    def third(module):
        return tangents(
            lambda *t: second_tangents(lambda *t: (module.flash_attn_func(*t),), t), tensors
        )

    assert_like_reference(third)
    problem = dense_request(*tensors).problem
    reason = selection.why_not("native_cpu", problem._replace(inputs=problem.inputs * 8))
    assert reason == "it has no higher kernel of this order"


@pytest.mark.parametrize(
    "change",
    [
        {"v": randn(2, 5, 2, 4)},
        {"k": randn(2, 6, 2, 3)},
        {"k": randn(3, 6, 2, 4)},
        {"k": randn(2, 6, 3, 4), "v": randn(2, 6, 3, 4)},
        {"mask": randn(2, 4, 6, 5)},
        {"mask": torch.zeros(2, 4, 6, 6, dtype=torch.int32)},
        {"slopes": randn(2, 1, 3)},
    ],
)
def test_operands_that_do_not_fit_are_an_error(change):
    """An operator can be called without the public functions' checks."""
    problem = dense_request(*qkv()).problem.with_inputs(**change)
    with pytest.raises(ValueError, match=r"forward pass do not fit together: q torch.float64 \(2,"):
        native_cpu.run_native(problem)


@pytest.mark.parametrize(
    ("dtype", "options", "expected"),
    [
        (torch.bfloat16, {}, "aten_cpu"),
        (torch.bfloat16, {"causal": True}, "aten_cpu"),
        (torch.bfloat16, {"window_size": (2, 0)}, "native_cpu"),
        (torch.bfloat16, {"softcap": 3.0}, "native_cpu"),
        (torch.float32, {}, "native_cpu"),
    ],
)
def test_the_choice_on_a_processor_with_amx(dtype, options, expected, monkeypatch):
    monkeypatch.setattr(native_cpu, "has_amx", lambda: True)
    tensors = qkv(dtype=dtype)
    assert fa.explain(*tensors, **options).backend == "native_cpu"  # forced
    with fa.use_backend(None):
        chosen = [choice.backend for choice in fa.explain(*tensors, **options).passes.values()]
    assert chosen == [expected, expected, "native_cpu", "native_cpu"]


def test_small_calls_of_one_shape_share_nothing_but_their_description():
    def compute(module):
        results = []
        for tensors, options in calls:
            leaves = [x.detach().requires_grad_() for x in tensors]
            out = module.flash_attn_func(*leaves, **options)
            results.append((out, torch.autograd.grad(out.square().sum(), leaves)))
        return results

    calls = [
        (tensors, {"causal": causal, "attn_mask": randn(6, 6)})
        for causal in (False, True)
        for tensors in (qkv(), qkv(), [x.mT.contiguous().mT for x in qkv()])
    ]
    assert_like_reference(compute)


@pytest.mark.parametrize("dim", [5, 16])
def test_results_are_stored_as_the_caller_wants(dim):
    """The calls are small and alike, so each would find the others' descriptions."""
    tensors = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in qkv(kv_heads=4, dim=dim)]
    forward = dense_request(*tensors).problem
    backward = forward._replace(cotangents=(Outputs(out=tensors[0]),), needs=frozenset("qkv"))
    for problem in (forward, backward):
        expected = native_cpu.run_native(problem)
        for layout in ("like_inputs", "kv", "qkv"):
            wanting = problem._replace(result_layout=layout)
            results = native_cpu.run_native(wanting)
            torch.testing.assert_close(results, expected, atol=0, rtol=0)
            for name, wanted in new_results_as_wanted(wanting).items():
                assert results[name].stride() == wanted.stride()


@pytest.mark.parametrize("dim", [5, 16])
@pytest.mark.parametrize("where", ["q", "cotangent"])
def test_nan_in_one_segment_leaves_the_others_gradients_alone(where, dim):
    q, k, v = qkv(20, batch=1, dim=dim, requires_grad=True)
    ids, cotangent = (torch.arange(20) // 10)[None], randn(*q.shape)

    def second_segment(q, cotangent):
        out = fa.flash_attn_func(q, k, v, q_segment_ids=ids)
        return [x[:, 10:] for x in torch.autograd.grad(out, (k, v), cotangent)]

    spoiled = {"q": q.detach().clone(), "cotangent": cotangent.clone()}
    spoiled[where][:, 9] = torch.nan
    torch.testing.assert_close(second_segment(**spoiled), second_segment(q, cotangent))
