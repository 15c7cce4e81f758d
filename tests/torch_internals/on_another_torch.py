"""Run as a script: imports the package once for each change of torch's that is given by name.

After the word `newer`, the package takes this torch for a release newer than any that we test.
Prints what became of each feature, as JSON.
"""

import importlib
import importlib.util
import os
import sys
from functools import partial, reduce
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F
from torch import func, nn
from torch.utils import checkpoint as checkpoints
from without_a_name import each_in_a_child, features, outcomes_of

_LOOKUP = "flash_attn_func._torch_internals.lookup"


def _load_lookup(version):
    """Ahead of the package, which must go on serving the release that is really there."""
    source = Path(__file__).parents[2].joinpath(*_LOOKUP.split(".")).with_suffix(".py")
    spec = importlib.util.spec_from_file_location(_LOOKUP, source)
    sys.modules[_LOOKUP] = lookup = importlib.util.module_from_spec(spec)
    with mock.patch.object(torch, "__version__", version):
        spec.loader.exec_module(lookup)
    return lookup


def _meaning(path, change):
    """The package finds `change(what torch has)` by this name. torch itself needs the original."""

    def apply(lookup):
        def search(function, names, start):
            found = reduce(function, names, start)
            return change(found) if ".".join(["torch", *names]) == path else found

        lookup.reduce = search

    return apply


def _hidden(owner, *names):
    """Only from the package, since torch uses them itself."""

    class Hiding(ModuleType):
        def __getattribute__(self, name):
            if name in names and sys._getframe(1).f_globals["__name__"].startswith("flash_attn_"):
                raise AttributeError(name)
            return super().__getattribute__(name)

    return lambda _: setattr(owner, "__class__", Hiding)


def _in_base_two(forward):
    def changed(*args, **kwargs):
        out, lse = forward(*args, **kwargs)
        return out, lse * 1.4427

    return changed


def _keep_the_first_function(_):
    checkpoints._CheckpointFrame.recompute_fn = property(
        lambda frame: frame.first, lambda frame, function: vars(frame).setdefault("first", function)
    )


CHANGES = {
    "none": lambda _: None,
    "no jit": _hidden(torch, "jit"),
    "no trace or script": _hidden(torch.jit, "trace", "script"),
    "lse in base 2": _meaning("torch._scaled_dot_product_flash_attention_for_cpu", _in_base_two),
    "softmax's backward pass": _meaning(
        "torch._softmax_backward_data", lambda old: lambda x, p, *a, **k: old(x, p.exp(), *a, **k)
    ),
    "the older vmap's order": _meaning(
        "torch._remove_batch_dim", lambda old: lambda *args: old(*args).cumsum(0)
    ),
    "the layers' namespace": _meaning("torch._C._VariableFunctions", lambda _: SimpleNamespace()),
    "the nodes that will run": _meaning(
        "torch._C._will_engine_execute_node", lambda old: lambda node: not old(node)
    ),
    "the active transforms": _meaning("torch._C._are_functorch_transforms_active", lambda _: bool),
    "a dead wrapper": _meaning("torch._C._functorch.unwrap_if_dead", lambda _: torch.detach),
    "a checkpoint's function": _keep_the_first_function,
    "Dynamo's record of Functions": _meaning(
        "torch._dynamo.variables.AutogradFunctionContextVariable", lambda _: bytes
    ),
}


class _Attention(nn.Module):
    def forward(self, x, run):
        return run(lambda x: F.scaled_dot_product_attention(x, x.sin(), x.cos(), dropout_p=0.5), x)


def _takeover_features(fa, is_newer):
    x = torch.randn(2, 2, 2, 4, dtype=torch.float64)
    rerun = partial(checkpoints.checkpoint, use_reentrant=False)

    def norm_of(module):
        if module is fa:
            return fa.exact_derivatives(nn.LayerNorm(4, elementwise_affine=False))
        return lambda x: (x - x.mean(-1, True)) * (x.var(-1, False, True) + 1e-5).rsqrt()

    def exact_norm(module):
        norm = norm_of(module)
        return func.jvp(lambda x: func.jvp(norm, (x,), (x.cos(),))[1], (x,), (x.sin(),))[1]

    def autograd_twice_in_func_grad(module):
        def second_derivative(x):
            y = norm_of(module)(x).sin().sum()
            for _ in range(2):
                y = (torch.autograd.grad(y, x, create_graph=True)[0] * x.detach().cos()).sum()
            return y

        return func.grad(second_derivative)(x)

    def dropout_gradient(attend, module):
        torch.manual_seed(0)
        leaf = x.clone().requires_grad_()
        out = attend(leaf, rerun if module is fa else lambda function, x: function(x))
        return torch.autograd.grad(out.square().sum(), leaf)

    def rerun_in_a_model(module):
        return dropout_gradient(fa.replace_sdpa(_Attention()), module)

    def rerun_in_a_block(module):
        return dropout_gradient(fa.replace_sdpa(_Attention().forward), module)

    # A tested release refuses the last, by the names of torch's nodes.
    always = exact_norm, rerun_in_a_model, rerun_in_a_block
    return (*always, autograd_twice_in_func_grad) if is_newer else always


class _Tripled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, cotangent):
        return 3 * cotangent


def _compiled_features(fa):
    x = torch.randn(1, 3, 2, 4, dtype=torch.float64)

    def compiled_score_mod(module):
        attend = partial(module.flash_attn_func, score_mod=lambda score, *_: score.tanh())
        compiled = torch.compile(lambda x: attend(x, x, x), backend="eager", fullgraph=True)
        return compiled(x) if module is fa else attend(x, x, x)

    @torch.no_grad()  # where only Dynamo can tell, and forward mode could still follow
    def refusing_a_compiled_function(module):
        def attend(x):
            return fa.flash_attn_func(x, x, x, score_mod=lambda score, *_: _Tripled.apply(score))

        try:
            (torch.compile(attend, backend="eager") if module is fa else attend)(x)
        except ValueError as error:
            return "autograd.Function" in str(error)
        return False

    return compiled_score_mod, refusing_a_compiled_function


def _outcomes(is_newer, change):
    CHANGES[change](_load_lookup("2.99.0a0" if is_newer else "2.16.9"))
    fa = importlib.import_module("flash_attn_func")
    chosen = [*features(fa), *_takeover_features(fa, is_newer)]
    if change == "none" or "Dynamo" in change:
        chosen += _compiled_features(fa)
    return outcomes_of(chosen, fa)


if __name__ == "__main__":
    os.environ["FLASH_ATTN_FUNC_NATIVE_CPU"] = "0"  # which would go round torch's kernels
    release, *changes = sys.argv[1:]
    each_in_a_child(partial(_outcomes, release == "newer"), changes)
