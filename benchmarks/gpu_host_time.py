"""The host's time for a training step that is routed as on an H100, beside SDPA's. Needs no GPU.

python -m benchmarks.gpu_host_time

CPU tensors take the route of CUDA tensors, with torch's kernels and Triton but without flash-attn.
All of our Python is counted: the choice of a back end, the probe's look-up, and Triton's launches
up to its driver, the check for large scores among them. Each of torch's attention kernels, SDPA's
own too, is an operator that only allocates its results. The cost of CUDA's launches is left out.
"""

import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import product
from unittest import mock

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend

import flash_attn_func as fa
from flash_attn_func._backends import probe, registry, selection
from flash_attn_func._backends.probe import verdicts
from flash_attn_func._backends.triton.target import why_no_triton
from flash_attn_func._backends.vendor import devices
from flash_attn_func._core import value_checks
from flash_attn_func._torch_internals.cuda_attention import OLD_FLASH

from . import timing

BATCH, LENGTH, HEADS, DIM = 2, 16, 2, 16
_CUDNN_VERSION = 92_400


def _heads_first_forward(q, *options, **keywords):
    return torch.empty_like(q), q.new_empty(q.shape[:3], dtype=torch.float32)


def _cudnn_forward(q, *options, **keywords):
    return *_heads_first_forward(q), None, None, 0, 0, None, None, None


def _flash_forward(q, k, v, offsets, key_offsets, longest, *options, **keywords):
    *batch, tokens, heads, _ = q.shape
    if OLD_FLASH and offsets is not None:
        batch, tokens = [len(offsets) - 1], longest
    lse = q.new_empty((*batch, heads, tokens), dtype=torch.float32)
    return torch.empty_like(q), lse, None, None, None


def _backward(dout, q, k, v, *options, **keywords):
    return torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)


_IDLE_KERNELS = {
    "_scaled_dot_product_flash_attention_for_cpu": _heads_first_forward,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _backward,
    "_scaled_dot_product_cudnn_attention": _cudnn_forward,
    "_scaled_dot_product_cudnn_attention_backward": _backward,
    "_flash_attention_forward": _flash_forward,
    "_flash_attention_backward": _backward,
}


@contextmanager
def _torch_as_on_an_h100():
    library, order = torch.library.Library("aten", "IMPL"), torch._C._get_sdp_priority_order()
    cudnn_first = sorted(order, key=lambda kernel: kernel != int(SDPBackend.CUDNN_ATTENTION))
    with (
        ExitStack() as stack,
        mock.patch.multiple(  # with plain functions, since a Mock takes tens of microseconds
            torch.backends.cuda,
            can_use_cudnn_attention=lambda call: True,
            is_flash_attention_available=lambda: True,
        ),
        mock.patch.multiple(torch.backends.cudnn, version=lambda: _CUDNN_VERSION),
    ):
        stack.callback(library._destroy)
        stack.callback(torch._C._set_sdp_priority_order, order)
        torch._C._set_sdp_priority_order(cudnn_first)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch announces each override
            for name, kernel in _IDLE_KERNELS.items():
                library.impl(name, kernel, "CPU")
        yield


@contextmanager
def as_on_an_h100():
    """Results are garbage in here, so every probe passes unseen. Yields Triton's launches."""
    from .triton_dry_run import dry_run

    with (
        _torch_as_on_an_h100(),
        mock.patch.dict(registry.AUTOMATIC, cpu=registry.AUTOMATIC["cuda"]),
        mock.patch.multiple(devices, capability=lambda device: (9, 0)),
        mock.patch.object(value_checks, "_ASSERTS_ARE_FINAL", ("cpu",)),
        mock.patch.multiple(verdicts, DEVICES={"cpu"}, outcomes={}, by_family={}),
        mock.patch.multiple(probe, run_trial=lambda *arguments: None),
        dry_run("sm90") as launched,
    ):
        yield launched


def as_large_calls():
    """Calls of any size then go to the vendors' kernels, with Triton's check after them."""
    return mock.patch.object(selection, "FEW_TOKENS", 0)


def _step(attend, like):
    leaves = [torch.zeros_like(like, requires_grad=True) for _ in range(3)]
    return lambda: torch.autograd.grad(attend(*leaves), leaves, like)


def steps():
    """By name: our step, SDPA's, and the target for their ratio."""
    states = torch.zeros(BATCH, LENGTH, HEADS, DIM, dtype=torch.bfloat16)
    offsets = torch.arange(BATCH + 1, dtype=torch.int32) * LENGTH
    real = torch.arange(LENGTH).expand(BATCH, 1, 1, -1) >= 3
    visible = real.expand(-1, -1, LENGTH, -1).tril()

    def flash(**options):
        return _step(partial(fa.flash_attn_func, causal=True, **options), states)

    def heads_first(attend, **options):
        return _step(partial(attend, **options), states.transpose(1, 2))

    def varlen(q, k, v):
        return fa.flash_attn_varlen_func(q, k, v, offsets, offsets, LENGTH, LENGTH, causal=True)

    drop_in = partial(heads_first, fa.scaled_dot_product_attention)
    dense = heads_first(F.scaled_dot_product_attention, is_causal=True)
    padded = heads_first(F.scaled_dot_product_attention, attn_mask=visible)
    return {
        "dense, flash_attn_func": (flash(), dense, 3.0),
        "dense, the drop-in": (drop_in(is_causal=True), dense, 3.0),
        "varlen": (_step(varlen, states.flatten(0, 1)), dense, 4.0),
        "padded causal, flash_attn_func": (flash(attn_mask=real), padded, 5.0),
        "padded causal, the drop-in": (drop_in(attn_mask=visible), padded, 5.0),
    }


def rows(match, rounds):
    """Results in the form that `timing.run_row` gives, for the rows whose name has `match`. The
    targets are for small calls, since the GPU computes for longer than the host takes on others."""
    results = []
    for is_large, (name, (ours, sdpa, target)) in product((False, True), steps().items()):
        work = f"host time as on an H100: {name}{', routed as a large call' * is_large}"
        if match not in work or why_no_triton():
            continue
        with as_on_an_h100(), as_large_calls() if is_large else nullcontext():
            ours()  # compiles Triton's kernels
            seconds, peer = timing.median_times([ours, sdpa], "cpu", 9 * rounds)
        row = {"work": work, "seconds": seconds, "peers": {"SDPA": peer}}
        results.append(row | {"target": None if is_large else target})
    return results


if __name__ == "__main__":
    for row in rows("", 3):
        ours, sdpa = row["seconds"], row["peers"]["SDPA"]
        print(f"{row['work']}: {1e6 * ours:.0f} µs, {ours / sdpa:.1f} times SDPA's")
