"""The targets for an H100, each against its named peer."""

from functools import partial

import flash_attn_func as fa

from . import peers, work
from .contest import Contest, Row
from .triton_unfused import unfused
from .work import Data

BATCH, TOKENS, WIDTH = 4, 4096, 2048  # the width is heads times head dim
CHECKED_TOKENS = 1024  # the math kernel, which alone has these derivatives, needs quadratic memory


def _flash_attention_2(causal):
    """flash-attn's own build, or else the one inside torch."""
    if flash_attn := peers.flash_attn():
        return "flash-attn", partial(flash_attn, causal=causal)
    return "FlashAttention-2 in torch", partial(peers.flash_sdpa, is_causal=causal)


def _step(ours, data, causal, more_peers):
    name, flash = _flash_attention_2(causal)
    rivals = {"default SDPA": partial(peers.sdpa, is_causal=causal), name: flash}
    if more_peers and causal:
        rivals["compiled FlexAttention"] = peers.causal_flex_attention(TOKENS, data.device)
    steps = {f"{name}, step": work.step(peer, data) for name, peer in rivals.items()}
    return Contest(work.step(ours, data), steps)


def _derivative(kind, peer_kind, ours, data, causal, more_peers):
    name, flash = _flash_attention_2(causal)
    rivals = {f"{name}, {peer_kind.__name__}": peer_kind(flash, data)}
    rivals["ours, in separate passes"] = unfused()(kind(ours, data))
    small = Data((1, CHECKED_TOKENS, 4, data.shape[3]), data.device, data.dtype)
    checks = [(kind(ours, small), kind(partial(peers.math_sdpa, is_causal=causal), small))]
    if more_peers and causal and kind is work.jvp and (other := peers.causal_jvp_flash_attention()):
        rivals["jvp-flash-attention"] = kind(other, data)
        checks.append((kind(ours, small), kind(other, small)))
    return Contest(kind(ours, data), rivals, checks)


def _contest(build, dim, causal, more_peers, device, dtype):
    data = Data((BATCH, TOKENS, WIDTH // dim, dim), device, dtype)
    return build(partial(fa.flash_attn_func, causal=causal), data, causal, more_peers)


def rows(more_peers):
    """`more_peers` adds those that no target names, and that take long to compile."""
    return [
        Row(
            f"{name}, {'causal' if causal else 'full'}, {TOKENS} tokens, dim {dim}",
            target,
            partial(_contest, build, dim, causal, more_peers),
        )
        for causal in (True, False)
        for name, target, build in (
            ("step", 1.03, _step),
            ("jvp", 2.0, partial(_derivative, work.jvp, work.forward)),
            ("HVP", 3.5, partial(_derivative, work.hvp, work.step)),
        )
        for dim in (64, 128)
    ]
