"""The public surface, and what importing it costs."""

import flash_attn_func as fa

from ..support.tools import run_python


def test_importing_and_calling_loads_nothing_optional():
    script = """
import sys, torch, flash_attn_func as fa
x = torch.randn(1, 4, 3, 2, 8, requires_grad=True)
fa.flash_attn_qkvpacked_func(x, dropout_p=0.1).sum().backward()
assert not torch.cuda.is_initialized()
print(*sys.modules)
"""
    unwanted = "nnscaler slapo transformers flash_attn onnx onnxscript torch.onnx torch._dynamo "
    unwanted += "flash_attn_func._backends.triton"
    assert not set(unwanted.split()) & set(run_python("-c", script).split())


def test_the_public_names():
    assert set(fa.__all__) == set(fa.reference.__all__) | {
        "attention_weights",
        "check_derivatives",
        "exact_derivatives",
        "checkpoint_operators",
        "distributed",
        "explain",
        "flex_attention",
        "flash_attn_with_kvcache",
        "merge_attention",
        "patch_flash_attn",
        "reference",
        "replace_sdpa",
        "scaled_dot_product_attention",
        "unmasked_flop_mapping",
        "use_backend",
    }
