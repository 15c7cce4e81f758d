"""Run as a script: imports the package once for each private name given, with that name missing.

torch needs its own names, so each is hidden only while the package is imported, which is when the
package looks for it. Prints what then became of each feature, as JSON.
"""

import importlib
import json
import os
import sys
from contextlib import contextmanager
from functools import reduce
from unittest import mock

import torch
import torch.distributed
import torch.nn.attention
import torch.nn.functional as F
import torch.utils.flop_counter
from torch import func
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

# An operator would be found again, and torch cannot define our Functions without their base.
_NOT_DELETED = "torch.ops", "torch.autograd.function.BackwardCFunction"


@contextmanager
def _removed(path):
    _, *owners, name = path.split(".")
    owner = reduce(getattr, owners, torch)
    if isinstance(owner, type(os)) and name in vars(owner) and not path.startswith(_NOT_DELETED):
        value = vars(owner).pop(name)
        yield
        setattr(owner, name, value)
        return

    # What cannot be deleted, such as an attribute of a C type, is hidden from the search.
    def search(function, items, *start):
        if function is getattr and start == (torch,) and ".".join(["torch", *items]) == path:
            raise AttributeError(name)
        return reduce(function, items, *start)

    with mock.patch("functools.reduce", search):
        yield


def features(fa):
    x = torch.randn(2, 5, 2, 4, dtype=torch.float64)

    def loss(module, x):
        return module.flash_attn_func(x.sin(), x, x.cos(), causal=True).square().sum()

    def step(module):
        leaf = x.clone().requires_grad_()
        loss(module, leaf).backward()
        return leaf.grad

    def packed_step(module):
        leaf, offsets = x[0].clone().requires_grad_(), torch.tensor([0, 2, 5])
        module.flash_attn_varlen_func(
            leaf, leaf, leaf, offsets, offsets, 3, 3, softcap=2.0
        ).square().sum().backward()
        return leaf.grad

    def dropout_step(module):
        leaf = x.clone().requires_grad_()
        module.flash_attn_func(leaf, leaf, leaf, 1e-12).square().sum().backward()
        return leaf.grad

    def transforms(module):
        gradient = func.grad(lambda x: loss(module, x))
        return func.vmap(lambda u: func.jvp(gradient, (x,), (u,)))(torch.stack([x, x.cos()]))

    def learned_scale(module):
        scale = torch.tensor(0.3, dtype=x.dtype)
        return func.jacfwd(lambda s: module.flash_attn_func(x, x, x, softmax_scale=s))(scale)

    def jacobian_penalty(module):
        leaf = x.clone().requires_grad_()
        rows = module.flash_attn_func(leaf, leaf, leaf).sum((0, 1, 2))
        (jacobian,) = torch.autograd.grad(
            rows, leaf, torch.eye(4).to(x), create_graph=True, is_grads_batched=True
        )
        return torch.autograd.grad(jacobian.square().sum() + leaf.sum(), leaf)

    def blocks(module):
        leaf = x.clone().requires_grad_()
        if module is fa:
            with fa.use_backend("tiled"), fa.replace_sdpa():
                out = checkpoint(F.scaled_dot_product_attention, leaf, x, x, use_reentrant=True)
        else:
            out = F.scaled_dot_product_attention(leaf, x, x)
        out.square().sum().backward()
        return leaf.grad

    def dropout_in_a_block(module):
        with fa.use_backend("tiled"):
            return module.flash_attn_func(x, x, x, 1e-12)

    steps = step, packed_step, dropout_step
    return *steps, transforms, learned_scale, jacobian_penalty, blocks, dropout_in_a_block


def _outcomes(path):
    with _removed(path):
        fa = importlib.import_module("flash_attn_func")
        from flash_attn_func._backends import registry, selection
        from flash_attn_func._torch_internals.lookup import LOOKED_UP

        for name in registry.NAMES:
            selection.load(name)
        importlib.import_module("flash_attn_func._distributed.exact.conversions")
    outcomes = {"noticed": LOOKED_UP[path] is not None}
    x = torch.randn(1, 4, 2, 8)
    outcomes["declined"] = fa.explain(x, x, x).declined
    return outcomes | outcomes_of(features(fa), fa)


def outcomes_of(chosen, fa):
    outcomes = {}
    for feature in chosen:
        try:
            assert_close(feature(fa), feature(fa.reference))
            outcomes[feature.__name__] = "works"
        except Exception as error:
            outcomes[feature.__name__] = f"{type(error).__name__}: {error}"
    return outcomes


def each_in_a_child(outcomes_with, paths):
    # What torch imports on first use is shared by the children, and finds its names in place.
    x = torch.ones(2)
    func.jvp(func.grad(lambda x: x.sin().sum()), (x,), (x,))
    assert_close(x, x)
    for path in paths:
        if os.fork() == 0:
            try:
                outcomes = outcomes_with(path)
            except BaseException as error:
                outcomes = {"import": repr(error)}
            print(json.dumps([path, outcomes]), flush=True)
            os._exit(0)
        os.wait()


if __name__ == "__main__":
    each_in_a_child(_outcomes, sys.argv[1:])
