"""What the private torch APIs behind the distributed features are relied on to do."""

import torch
from torch import func

from flash_attn_func._torch_internals import beneath_transforms, never_compiled


def test_beneath_transforms_finds_the_tensor_and_its_hidden_axes():
    x, seen = torch.randn(2, 3, 4, 5), []

    def inner(y):
        seen.append(beneath_transforms(y))
        return y.sum()

    func.vmap(func.vmap(func.grad(inner), in_dims=2), in_dims=1)(x)
    ((beneath, axes),) = seen
    assert beneath is x
    assert axes == [0, None, 1, None]
    assert beneath_transforms(x)[1] == [0, 1, 2, 3]


def test_never_compiled_keeps_dynamo_out_of_callees_too():
    def callee(x):
        return x + torch.compiler.is_dynamo_compiling()

    hidden = never_compiled(lambda x: callee(x))
    compiled = torch.compile(lambda x: (callee(x), hidden(x)), backend="eager")
    assert [int(x) for x in compiled(torch.zeros(()))] == [1, 0]
