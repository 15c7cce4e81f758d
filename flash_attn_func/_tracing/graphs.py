"""The two ways into the Functions: directly, and from an operator in a traced graph.

`torch.library.register_autograd` would make torch.func.grad raise on such a graph and give zero
tangents under jvp. So each operator hands its call to the Functions instead, both at the autograd
dispatch key and at the one in front of torch.func's transforms.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._core.functions import run_differentiably
from .._core.operators import LIBRARY, OPERATORS, Operator, call_operator
from .._problem import Problem, Results, flatten
from .._torch_internals import TRANSFORM_DISPATCH_KEY, legacy_vmap
from .._torch_internals.onnx_export import is_exporting_to_onnx
from .._torch_internals.tracers import is_jit_tracing
from .onnx import run_in_plain_ops


def differentiable_forward(problem: Problem) -> Results:
    """A pass that a public function asks for, with every derivative. Tracers see one operator."""
    if not torch.compiler.is_compiling() and not is_jit_tracing():
        return run_differentiably(problem)
    if is_exporting_to_onnx():
        return run_in_plain_ops(problem)
    header, tensors = flatten(problem)
    return dict(zip(header.results, call_operator(header, tensors), strict=True))


def _differentiable_kernel(operator: Operator, *arguments: Any) -> Sequence[Tensor | None]:
    problem = operator.problem(arguments)
    # The ONNX exporter traces a program from torch.export again, and so arrives here.
    run = run_in_plain_ops if is_exporting_to_onnx() else run_differentiably
    return operator.returned(problem, run(problem))


for _operator in OPERATORS.values():
    _kernel = partial(_differentiable_kernel, _operator)
    LIBRARY.impl(_operator.name, _kernel, "Autograd")
    if TRANSFORM_DISPATCH_KEY:
        LIBRARY.impl(_operator.name, _kernel, TRANSFORM_DISPATCH_KEY.name)
    # Left to itself, the older vmap would loop over the operator and lose the Function's graph.
    _batched = _kernel if legacy_vmap.UNAVAILABLE is None else legacy_vmap.UNAVAILABLE
    with suppress(RuntimeError):  # a torch without that key has no such vmap
        LIBRARY.impl(_operator.name, _batched, legacy_vmap.DISPATCH_KEY)
