"""The two ways into the Functions: directly, and from an operator in a traced graph.

`torch.library.register_autograd` would make torch.func.grad raise on such a graph and give zero
tangents under jvp. So each operator hands its call to the Functions instead, both at the autograd
dispatch key and at the one in front of torch.func's transforms.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from .._ops import LIBRARY, OPERATORS, Operator, call_operator
from .._problem import Problem, Tensors
from .._torch_internals import TRANSFORM_DISPATCH_KEY
from .functions import run_pass


def attention(problem: Problem) -> Tensors:
    """The forward pass, with every derivative. Tracers record it as one operator."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return call_operator(problem)
    return run_pass(problem)


def _differentiable_kernel(operator: Operator, *args: Any) -> Tensors:
    return run_pass(operator.problem(args))


for _name, _operator in OPERATORS.items():
    for _key in ("Autograd", TRANSFORM_DISPATCH_KEY):
        LIBRARY.impl(_name, partial(_differentiable_kernel, _operator), _key)
