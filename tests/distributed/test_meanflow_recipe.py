"""The MeanFlow recipe, run from its page, gives the gradient of an eager step with math SDPA."""

from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

from flash_attn_func import replace_sdpa

from ..support.manual import run_blocks
from .ranks import on_ranks

# Inductor would spend minutes on the rest of the model, and one rank's tracing shows enough.
COMPILERS = partial(torch.compile, backend="aot_eager", fullgraph=True), lambda function: function


def plain_loss(page):
    flux, span = page.flux, page.t - page.r
    replace_sdpa(flux, undo=True).disable_gradient_checkpointing()
    with sdpa_kernel(SDPBackend.MATH), forward_ad.dual_level():
        dual = flux(
            hidden_states=forward_ad.make_dual(page.z, page.v),
            encoder_hidden_states=page.text,
            pooled_projections=page.text.mean(1),
            timestep=forward_ad.make_dual(page.t.clone(), torch.ones_like(span)),
            guidance=forward_ad.make_dual(span, torch.ones_like(span)),
            **page.ids,
        ).sample
        u, du_dt = forward_ad.unpack_dual(dual)
    return (u - page.v + span.view(-1, 1, 1) * du_dt.detach()).square().mean()


@on_ranks(2)
def test_meanflow_with_checkpointing_compile_and_ddp():
    torch.manual_seed(dist.get_rank())  # DDP gives both ranks the first one's weights
    with mock.patch.object(torch, "compile", COMPILERS[dist.get_rank()]):
        page = run_blocks("docs/recipes.md", "MeanFlow on a diffusers model")
    parameters = [*page.flux.parameters()]
    actual = torch.cat([p.grad.flatten() for p in parameters])

    loss = plain_loss(page)
    expected = torch.cat([g.flatten() for g in torch.autograd.grad(loss, parameters)])
    dist.all_reduce(expected)
    expected /= dist.get_world_size()
    torch.testing.assert_close(page.loss, loss, rtol=1e-4, atol=0)
    assert (actual - expected).norm() < 1e-4 * expected.norm()
