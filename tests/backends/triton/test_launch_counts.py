"""What a training step launches besides attention, in each layer after a model's first."""

from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import gpu_host_time
from flash_attn_func._torch_internals.cuda_attention import OLD_FLASH  # whose lse is padded

_ON_THE_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


class Work(TorchDispatchMode):
    """torch's operators that would launch a kernel, those inside ours included."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace != "aten":
            with self:
                return operator.redispatch(_ON_THE_CPU, *args, **(kwargs or {}))
        if not operator.is_view and "empty" not in operator.name():
            self.names.append(operator.name())
        return operator(*args, **(kwargs or {}))


def launches(name, route):
    step, _, _ = gpu_host_time.steps()[name]
    with gpu_host_time.as_on_an_h100() as launched, route():
        step()
        launched.clear()
        with Work() as work:
            step()
    return work.names, [kernel.name for kernel in launched]


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("dense, flash_attn_func", 1),
        ("dense, the drop-in", 1),
        ("varlen", 1),
        ("padded causal, flash_attn_func", 8),
        ("padded causal, the drop-in", 9),  # which copies its mask, as SDPA does
    ],
)
def test_a_small_step(name, most):
    operators, kernels = launches(name, nullcontext)
    attention = [kernel for kernel in kernels if kernel in ("forward", "pullback")]
    assert attention == ["forward", "pullback", "pullback"]
    assert len(operators + kernels) - len(attention) <= most, operators + kernels


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize(
    ("name", "most"), [("dense, flash_attn_func", 4), ("varlen", 25 if OLD_FLASH else 12)]
)
def test_a_large_step_with_its_check_for_large_scores(name, most):
    operators, kernels = launches(name, gpu_host_time.as_large_calls)
    attention = [operator for operator in operators if "attention" in operator]
    assert len(attention) == 2
    assert kernels[-2:] == ["pullback", "pullback"]
    assert len(operators + kernels) - len(attention) <= most, operators + kernels
