"""The functions behind the saved programs in this folder.

To add a release's programs, run this file with that release installed, once for each torch.
"""

from pathlib import Path

import torch
from torch import func
from torch.fx.experimental.proxy_tensor import make_fx

import flash_attn_func as fa

FOLDER = Path(__file__).parent


def dense(attention, x, bias):
    q, k, v = x.unbind(2)
    out, lse = attention.flash_attn_func(
        q,
        k[:, :, :1],
        v[:, :, :1],
        softmax_scale=0.4,
        window_size=(3, 1),
        softcap=2.0,
        alibi_slopes=bias[0, :2],
        attn_mask=bias,
        q_segment_ids=(torch.arange(5) // 3).expand(2, 5),
        q_offset=torch.arange(2),
        return_lse=True,
    )
    return out + lse.mT[..., None]


def paged(attention, x, bias):
    q, k, v = x.unbind(2)
    offsets, table = torch.arange(3) * 4, torch.arange(2).flip(0)[:, None]
    return bias.sum() * attention.flash_attn_varlen_func(
        q.flatten(0, 1), k, v, offsets, offsets, 4, 4, causal=True, block_table=table
    )


def dropout(attention, x, bias, **replay):
    options = {"attn_mask": bias, "return_attn_probs": True}
    out, _, dmask = attention.flash_attn_qkvpacked_func(x, 0.3, **options, **replay)
    return out, dmask


def derivatives(attention, x, bias):
    """A third derivative, which calls every derivative operator."""
    q, k, v = x.unbind(2)

    def attend(q, bias):
        return attention.flash_attn_func(q, k, v, causal=True, attn_mask=bias)

    def gradient(q, bias):
        return func.vjp(attend, q, bias)[1](q)[0]

    def along(function, *direction):
        return lambda *point: func.jvp(function, point, direction)[1]

    return along(along(gradient, k, bias.cos()), v, bias.sin())(q, bias)


def mapped(attention, x, bias):
    """Per-sample gradients beside a shared mask, which 0.1.0 folded into one batch axis."""

    def loss(x):
        mask = torch.stack([bias, -bias])[:, None]
        return attention.flash_attn_qkvpacked_func(x, attn_mask=mask).square().sum()

    return func.vmap(func.grad(loss))(torch.stack([x, x.cos(), x.sin()]))


def scored(attention, x, bias):
    """Score and mask functions, with captured floats, integers and numbers."""
    groups = (torch.arange(5) // 3).int()

    def score_mod(score, b, h, i, j):
        return (score * 0.7).tanh() + bias[i, j] * (b + 2**h) + (i - j).clamp(-2, 1).float() / 4

    def mask_mod(b, h, i, j):
        return (groups[i] == groups[j]) | (j < 1)

    return attention.flash_attn_qkvpacked_func(x, score_mod=score_mod, mask_mod=mask_mod)


# By the release that saved them.
PROGRAMS = {
    "0.1.0": (dense, paged, dropout, derivatives, mapped),
    "0.2.0": (scored, derivatives, mapped),
}


def inputs():
    return torch.randn(2, 5, 3, 2, 4, dtype=torch.float64), torch.randn(5, 5, dtype=torch.float64)


class _Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, bias):
        return self.function(x, bias)


def _save(function):
    def call(x, bias):
        return function(fa, x, bias)

    # Export cannot trace torch.func, but it can trace the operators that one leaves in a graph.
    module = _Module(call)
    if function in (derivatives, mapped):
        module = make_fx(call)(*inputs())
        aten = torch.ops.aten  # torch 2.6 cannot load these unused checks
        for check in (aten.is_same_size.default, aten._has_same_storage_numel.default):
            for node in module.graph.find_nodes(op="call_function", target=check):
                module.graph.erase_node(node)
        module.recompile()
    program = torch.export.export(module, inputs(), strict=False)
    for node in program.graph.nodes:
        for key in ("stack_trace", "nn_module_stack", "torch_fn", "from_node"):
            node.meta.pop(key, None)
    torch_release = torch.__version__.partition("+")[0]
    name = f"{function.__name__}-{fa.__version__}-torch-{torch_release}.pt2"
    torch.export.save(program, FOLDER / name)


if __name__ == "__main__":
    for saved in PROGRAMS[fa.__version__]:
        _save(saved)
