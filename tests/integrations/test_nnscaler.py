"""nnScaler keeps attention as one leaf, and splits it correctly. Runs where it is importable."""

import copy
import importlib
import logging
import re

import pytest
import torch
from torch import nn

import flash_attn_func as fa
from flash_attn_func import flash_attn_func
from flash_attn_func.integrations.nnscaler import register
from tests.support.cases import offsets_of
from tests.support.compare import assert_accurate
from tests.support.tools import qkv, randn

nnscaler = pytest.importorskip("nnscaler")

BATCH, LENGTH, HEADS, DIM = 4, 6, 8, 4
_attention, _sdpa = flash_attn_func, fa.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def _keep_function_apply():
    """nnScaler's tracer deletes it, and torch.func needs it for every custom Function."""
    apply = vars(torch.autograd.Function)["apply"]
    yield
    torch.autograd.Function.apply = apply


def imported_by_name(q, k, v):
    return flash_attn_func(q, k, v, causal=True)


def under_a_private_name(q, k, v):
    return _attention(q, k, v)


def sdpa_under_a_private_name(q, k, v):
    return _sdpa(q, q, q)


def merged(q, k, v):
    out, lse = fa.flash_attn_func(q, k, v, return_lse=True)
    return fa.merge_attention([out, 2 * out], [lse, lse + 1])


def with_every_option(q, k, v, scale, slopes, mask, ids, offset, sinks):
    return fa.flash_attn_func(
        q,
        k,
        v,
        0.0,
        scale,
        window_size=(3, 1),
        sinks=sinks,
        alibi_slopes=slopes,
        attn_mask=mask,
        q_segment_ids=ids,
        q_offset=offset,
        return_lse=True,
    )


def kvpacked(q, kv):
    return fa.flash_attn_kvpacked_func(q=q, kv=kv, softmax_scale=q.shape[-1] ** -0.25)


def qkvpacked(qkv):
    return fa.flash_attn_qkvpacked_func(qkv, return_attn_probs=True)


def varlen(q, k, v, offsets, slopes):
    options = {"alibi_slopes": slopes, "return_lse": True}
    return fa.flash_attn_varlen_func(q, k, v, offsets, offsets, 4, 4, **options)


def paged(q, k, v, offsets, table):
    return fa.flash_attn_varlen_func(q, k, v, offsets, offsets, 4, 4, block_table=table)


def varlen_kvpacked(q, kv, offsets):
    return fa.flash_attn_varlen_kvpacked_func(q, kv, offsets, offsets, 4, 4, causal=True)


def varlen_qkvpacked(qkv, offsets, sinks):
    return fa.flash_attn_varlen_qkvpacked_func(qkv, offsets, 4, sinks=sinks)


def heads_first(q, k, v, mask):
    return fa.scaled_dot_product_attention(q, k, v, attn_mask=mask, enable_gqa=True)


def with_listed_offsets(q, k, v):
    return fa.flash_attn_func(q, k, v, causal=True, q_offset=[0, 1, 2, 3])


def with_dmask(q, k, v):
    return fa.flash_attn_func(q, k, v, 0.5, return_attn_probs=True)


def dense(kv_heads=2):
    return qkv(LENGTH, batch=BATCH, heads=HEADS, kv_heads=kv_heads)


def packed():
    return *qkv(LENGTH, batch=None, heads=HEADS), offsets_of([2, 4])


def every_option(*mask_shape):
    integers = torch.randint(2, (BATCH, LENGTH)), torch.randint(3, (BATCH,))
    slopes = randn(BATCH, HEADS).abs()
    return *dense(), randn().abs(), slopes, randn(*mask_shape, LENGTH), *integers, randn(HEADS)


# The function, its inputs, and the axes of the first input that nnScaler may split.
CALLS = {
    "grouped heads": (imported_by_name, dense, [0, 2]),
    "one kv head": (imported_by_name, lambda: dense(1), [0, 2]),
    "mask for each head": (with_every_option, lambda: every_option(HEADS, LENGTH), [0, 2]),
    "mask for each row": (with_every_option, lambda: every_option(BATCH, 1, 1), [0, 2]),
    "kvpacked": (kvpacked, lambda: (dense()[0], randn(BATCH, 5, 2, 4, DIM)), [0, 2]),
    "qkvpacked": (qkvpacked, lambda: (randn(BATCH, LENGTH, 3, HEADS, DIM),), [0, 3]),
    "varlen": (varlen, lambda: (*packed(), randn(2, HEADS).abs()), [1]),
    "paged": (
        paged,
        lambda: (packed()[0], *randn(2, 4, 2, 2, DIM), packed()[3], torch.randperm(4).view(2, 2)),
        [1],
    ),
    "varlen kvpacked": (
        varlen_kvpacked,
        lambda: (packed()[0], randn(LENGTH, 2, 2, DIM), packed()[3]),
        [1],
    ),
    "varlen qkvpacked": (
        varlen_qkvpacked,
        lambda: (randn(LENGTH, 3, HEADS, DIM), packed()[3], randn(HEADS)),
        [2],
    ),
    "sdpa": (
        heads_first,
        lambda: (*(x.transpose(1, 2) for x in dense()), randn(HEADS, LENGTH, LENGTH)),
        [0, 1],
    ),
    "a list cannot be split": (with_listed_offsets, dense, [2]),
    "S_dmask cannot be split": (with_dmask, dense, []),
}


class Call(nn.Module):
    """Holds the floating inputs as weights, so that nnScaler plans their gradients."""

    def __init__(self, function, tensors):
        super().__init__()
        self.function, self.count = function, len(tensors)
        for i, tensor in enumerate(tensors):
            if tensor.is_floating_point():
                self.register_parameter(f"input_{i}", nn.Parameter(tensor.contiguous()))
            else:
                self.register_buffer(f"input_{i}", tensor)

    def forward(self, x):
        result = self.function(*[getattr(self, f"input_{i}") for i in range(self.count)])
        return (result[0] if isinstance(result, tuple) else result) * x


def parallelize(module, axis, directory):
    """Generate code for two devices. Returns the attention node, its parts, and the code."""
    found = []

    def policy(graph, config):
        for node in graph.select(ntype=nnscaler.ir.operator.IRFwOperation):
            ours = node.signature.startswith("flash_attn_func.")
            if ours and axis is not None:
                parts = graph.partition(node, node.algorithm("dim"), idx=0, dim=axis, num=2)
            else:
                parts = graph.replicate(node, 2)
            for device, part in enumerate(parts):
                graph.assign(part, device)
            if ours:
                found.append((node, parts))
        return graph

    config = nnscaler.ComputeConfig(2, 2, trace_strategy="cpu")
    module, inputs = copy.deepcopy(module), {"x": randn(1)}  # nnScaler empties the weights
    nnscaler.parallelize(module, inputs, policy, config, gen_savedir=directory, load_module=False)
    ((node, parts),) = found
    return node, parts, [path.read_text() for path in sorted(directory.rglob("gencode*.py"))]


def run_part(part, module):
    """Run one part on the pieces that nnScaler gives it. Returns its results, and their places."""

    def place(tensor):
        return tuple(slice(*span) for span in tensor.indmap)

    def real(value):
        if isinstance(value, nnscaler.ir.cten.IRTensor):
            whole = getattr(module, value.name)
            return whole[place(value)] if whole.dim() else whole
        return value.value if isinstance(value, nnscaler.ir.cten.IRObject) else value

    result = getattr(fa, part.name)(*map(real, part.inputs()))
    results = result if isinstance(result, tuple) else (result,)
    return zip(results[:2], map(place, part.outputs()[:2]), strict=True)


@pytest.mark.parametrize(
    ("call", "axis"),
    [(call, axis) for call, (*_, axes) in CALLS.items() for axis in axes or [None]],
)
def test_generates_code_for_each_split(call, axis, tmp_path, caplog):
    register()
    function, make_inputs, axes = CALLS[call]
    module = Call(function, make_inputs())
    with caplog.at_level(logging.WARNING):
        node, parts, programs = parallelize(module, axis, tmp_path)
    assert not [m for m in caplog.messages if "unknown" in m or "runtime function" in m]
    assert node.transform_space() == [(0, axis) for axis in axes]
    assert len(programs) == 2
    for program in programs:
        compile(program, "gencode", "exec")
        assert program.count(f"= {node.signature}(") == 1
    if axis is None:
        return

    expected = function(*[getattr(module, f"input_{i}") for i in range(module.count)])
    expected = expected[:2] if isinstance(expected, tuple) else (expected,)
    for part in parts:
        assert 2 * part.input(0).shape[axis] == node.input(0).shape[axis]
        for (result, place), whole in zip(run_part(part, module), expected, strict=True):
            assert_accurate(result, whole[place])

    # A weight that both parts read whole must have its gradient summed.
    for first, second in zip(*(part.inputs() for part in parts), strict=True):
        if getattr(first, "requires_grad", False):
            assert first.grad.valmap[1] == (2 if first.indmap == second.indmap else 1)


@pytest.mark.parametrize("function", [under_a_private_name, sdpa_under_a_private_name])
def test_a_call_that_nnscaler_cannot_find_fails_loudly(function, tmp_path):
    register()
    with pytest.raises(RuntimeError, match="Code generation failed") as failure:
        parallelize(Call(function, dense()), None, tmp_path)
    assert isinstance(failure.value.__cause__, TypeError)
    assert "through the package" in str(failure.value.__cause__)


def test_merging_becomes_operators_of_torch(tmp_path):
    register()
    *_, programs = parallelize(Call(merged, dense()), None, tmp_path)
    assert "torch.exp(" in programs[0]
    assert "merge_attention(" not in re.sub("#.*", "", programs[0])


def test_register_is_idempotent():
    register()
    operators = importlib.import_module("nnscaler.graph.parser.register").CustomizedOps.kOpMap
    before = dict(operators)
    register()
    assert operators == before
    assert sum(name.startswith("flash_attn_func.") for name in operators) == 7
