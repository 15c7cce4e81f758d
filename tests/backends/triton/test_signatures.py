"""How the kernels take their arguments, and which of those decide a binary."""

import ast
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from flash_attn_func._backends import triton as backend

from ...support.tools import qkv


def test_no_kernel_or_device_function_has_more_than_40_parameters():
    counts = {
        f"{path.stem}.{node.name}": len(node.args.args)
        for path in Path(backend.__file__).parent.glob("kernels/*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.FunctionDef)
    }
    assert "pullback.pullback" in counts
    assert {name: count for name, count in counts.items() if count > 40} == {}


def _others(value):
    """What might stand in this argument's place."""
    if torch.is_tensor(value):
        huge = torch.empty(2**31, dtype=torch.uint8, device="meta").view(value.dtype)
        return [None, value.double(), value.flatten()[1:], huge]
    if value is None:
        return [torch.zeros(1)]
    if isinstance(value, bool):
        return [not value]
    return [1, 16, 17] if isinstance(value, int | float) else [None]


@pytest.mark.parametrize("for_amd", [False, True])
def test_arguments_share_a_binary_only_if_they_compile_alike(for_amd):
    """Every argument of every kernel is changed in turn. Nothing is compiled."""
    triton = pytest.importorskip("triton", minversion="3.3")
    from benchmarks.triton_dry_run import differentiate
    from flash_attn_func._backends.triton import kernels, launch, target, variants

    launched, table = {}, torch.zeros(9)
    offsets = torch.tensor([0, 6], dtype=torch.int32)
    options = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "dropout_p": 0.1}
    options |= {"max_seqlen_q": 6, "max_seqlen_k": 6, "mask_mod": lambda b, h, i, j: table[i] > j}
    with (
        mock.patch.object(launch, "run", lambda kernel, _, x, *__: launched.update({kernel: x})),
        mock.patch.object(target, "of", return_value=target.Target("sm90", 132)),
    ):
        tensors = qkv(6, batch=None, dtype=torch.float16)
        differentiate("tangent", *qkv(6, dtype=torch.float16))  # with no index to check, it fuses
        differentiate("curvature", *tensors, {"alibi_slopes": torch.ones(4)}, **options)
    assert {kernel.__name__ for kernel in launched} == set(kernels.__all__)

    def described(kernel, arguments):
        parameters, given = launch.parameters_of(kernel.fn), SimpleNamespace(**arguments)
        with mock.patch.object(triton, "compile", lambda source, options: source):
            source = variants.compiled(
                kernel, parameters.in_order(given), launch.Options(), for_amd
            )
        return parameters.variant(given, for_amd), (
            source.signature,
            source.constants,
            source.attrs,
        )

    for kernel, arguments in launched.items():
        variant, source = described(kernel, arguments)
        leaves, structure = tree_flatten(arguments)
        for n, leaf in enumerate(leaves):
            for other in _others(leaf):
                changed = tree_unflatten([*leaves[:n], other, *leaves[n + 1 :]], structure)
                other_variant, other_source = described(kernel, changed)
                assert (other_variant == variant) == (other_source == source), (kernel, n, other)
