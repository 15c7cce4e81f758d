"""Puts a pass into a tracer's graph as one operator, and takes it from there to the core.

`torch.library.register_autograd` would make torch.func.grad raise on such a graph and give zero
tangents under jvp. So each operator hands its call to the Functions instead, both at the autograd
dispatch key and at the one in front of torch.func's transforms.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from .._core.functions import run_pass
from .._core.operators import LIBRARY, OPERATORS, call_operator, decode
from .._problem import Problem, Results, in_order_of, with_tokens_first
from .._torch_internals import TRANSFORM_DISPATCH_KEY, legacy_vmap
from .._torch_internals.onnx_export import is_exporting_to_onnx
from .._torch_internals.tracers import is_jit_tracing
from .onnx import run_in_plain_ops


def run_or_record(problem: Problem) -> Results:
    """A pass that a public function asks for, with every derivative."""
    if not is_compiling() and not is_jit_tracing():
        return run_pass(problem)
    record = run_in_plain_ops if is_exporting_to_onnx() else call_operator
    return in_order_of(problem, record(with_tokens_first(problem)))


def intercept_transforms(operator: str, kernel: Callable[..., Any]) -> None:
    """`kernel` gets the operator's calls on the tensors that transforms have wrapped."""
    if TRANSFORM_DISPATCH_KEY:
        LIBRARY.impl(operator, kernel, TRANSFORM_DISPATCH_KEY.name)
    # Left to itself, the older vmap would loop over the operator and lose the Function's graph.
    batched = kernel if legacy_vmap.UNAVAILABLE is None else legacy_vmap.UNAVAILABLE
    with suppress(RuntimeError):  # a torch without that key has no such vmap
        LIBRARY.impl(operator, batched, legacy_vmap.DISPATCH_KEY)


def _run_recorded(*arguments: Any) -> list[Tensor]:
    # The ONNX exporter traces a program from torch.export again, and so arrives here.
    run = run_in_plain_ops if is_exporting_to_onnx() else run_pass
    problem = decode(arguments)
    return list(map(run(problem).__getitem__, problem.result_names))


for _operator in OPERATORS:
    LIBRARY.impl(_operator.name(), _run_recorded, "Autograd")
    intercept_transforms(_operator.name(), _run_recorded)
